"""DeepSeek-V3 and Kimi K2: latent attention, and after a few dense layers, sigmoid-routed and shared experts."""

from tightfit import ops
from tightfit.checkpoint.config import Config
from tightfit.models.block import FeedForward
from tightfit.models.decoder import Layer, Network
from tightfit.models.latent_attention import LatentAttention
from tightfit.models.mlp import GatedMlp, MixtureOfExperts

_DEFAULTS = {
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


def build(config: Config) -> Network:
    config = config.with_defaults(**_DEFAULTS)

    def layer(index: int) -> Layer:
        return Layer(config, index, LatentAttention(config, index), mlp(config, index))

    return Network(config, layer, layer_types=("full_attention",))


def mlp(config: Config, index: int) -> FeedForward:
    if index < config.count("first_k_dense_replace", 0, least=0):
        return GatedMlp(config, index)
    config.require(scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1)
    count, width = config.count("n_routed_experts"), config.count("moe_intermediate_size")
    groups = config.count("n_group", 1)
    top_groups = config.count("topk_group", groups, most=groups)
    if top_groups < groups and (count % groups or count < 2 * groups):
        raise config.unsupported("n_group", f"It must divide the {count} experts into groups of two or more.")
    top = config.count("num_experts_per_tok", 8, most=count * top_groups // groups)
    scale, shared = config.number("routed_scaling_factor"), config.count("n_shared_experts", 1, least=0)
    return MixtureOfExperts(
        config,
        index,
        count=count,
        width=width,
        router=ops.Router(top, config.flag("norm_topk_prob", True), True, scale, groups, top_groups),
        choice_bias=True,
        shared=GatedMlp(config, index, "mlp.shared_experts", width=shared * width) if shared else None,
    )
