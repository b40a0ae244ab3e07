"""DeepSeek-V3 and Kimi K2: MLA, and after a few dense layers, an MoE with a sigmoid router and shared experts."""

from typing import Literal

from tightfit import ops
from tightfit.checkpoint.config import Config
from tightfit.layers.interfaces import Block
from tightfit.layers.mla import LatentAttention
from tightfit.layers.mlp import Mlp, read_act_fn
from tightfit.layers.moe import ExpertLatent, MoeBlock
from tightfit.models.decoder import DecoderLayer, DecoderModel, read_per_layer, transformer_layer

DEFAULTS = {
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-6,
    "first_k_dense_replace": 3,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 256,
    "moe_intermediate_size": 2048,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
}


def build(config: Config) -> DecoderModel:
    config = config.with_defaults(**DEFAULTS)

    def layer(index: int) -> DecoderLayer:
        return transformer_layer(config, index, LatentAttention(config, index), mlp(config, index))

    return DecoderModel(config, layer, layer_types=("full_attention",))


def mlp(
    config: Config,
    index: int,
    moe_name: str = "mlp",
    *,
    scoring: Literal["sigmoid", "softmax"] = "sigmoid",
    limit: float = 0,
    latent: ExpertLatent | None = None,
) -> Block:
    """Returns a dense MLP or an MoE, as `mlp_layer_types` or else `first_k_dense_replace` says.

    `limit` is that of `read_act_fn`. Only a sigmoid router has a correction bias.
    """
    act_fn = read_act_fn(config, limit=limit)
    dense_layers = config.integer("first_k_dense_replace", 0, least=0)
    mlp_types = read_per_layer(config, "mlp_layer_types", ["dense", "sparse"])
    is_dense = mlp_types[index] == "dense" if mlp_types else index < dense_layers
    if is_dense:
        return Mlp(config, index, act_fn=act_fn)

    config.require(scoring_func=scoring, topk_method="noaux_tc", moe_layer_freq=1)
    num_experts = config.integer("n_routed_experts")
    width = config.integer("moe_intermediate_size")
    shared_width = width * config.integer("n_shared_experts", 1, least=0)
    shared = None
    if shared_width:
        shared = Mlp(config, index, f"{moe_name}.shared_experts", width=shared_width, act_fn=act_fn)
    return MoeBlock(
        config,
        index,
        moe_name,
        num_experts=num_experts,
        width=width,
        router=grouped_router(config, num_experts, ops.Scoring[scoring]),
        correction_bias="gate.e_score_correction_bias" if scoring == "sigmoid" else None,
        act_fn=act_fn,
        shared_expert=shared,
        latent=latent,
    )


def grouped_router(config: Config, num_experts: int, scoring: ops.Scoring) -> ops.Router:
    """Returns the router that picks the best groups of experts first, and then the top k within them."""
    groups = config.integer("n_group", 1)
    top_groups = config.integer("topk_group", groups, most=groups)
    if top_groups < groups and (num_experts % groups or num_experts < 2 * groups):
        raise config.unsupported("n_group", f"It must divide the {num_experts} experts into groups of two or more.")
    top_k = config.integer("num_experts_per_tok", 8, most=num_experts * top_groups // groups)
    scale = config.number("routed_scaling_factor")
    renormalize = config.flag("norm_topk_prob", default=True)
    return ops.Router(
        top_k, renormalize=renormalize, scoring=scoring, scale=scale, groups=groups, top_groups=top_groups
    )
