"""DeepSeek-V3 and Kimi K2: latent attention, and after a few dense layers, sigmoid-routed and shared experts."""

from tightfit import ops
from tightfit.checkpoint.config import Config
from tightfit.layers.block import MlpBlock
from tightfit.layers.mla import LatentAttention
from tightfit.layers.mlp import GatedMlp, MixtureOfExperts
from tightfit.models.decoder import DecoderLayer, DecoderModel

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


def build(config: Config) -> DecoderModel:
    config = config.with_defaults(**_DEFAULTS)

    def layer(index: int) -> DecoderLayer:
        return DecoderLayer(config, index, LatentAttention(config, index), mlp(config, index))

    return DecoderModel(config, layer, layer_types=("full_attention",))


def mlp(config: Config, index: int) -> MlpBlock:
    if index < config.integer("first_k_dense_replace", 0, least=0):
        return GatedMlp(config, index)
    config.require(scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1)
    count, width = config.integer("n_routed_experts"), config.integer("moe_intermediate_size")
    groups = config.integer("n_group", 1)
    top_groups = config.integer("topk_group", groups, most=groups)
    if top_groups < groups and (count % groups or count < 2 * groups):
        raise config.unsupported("n_group", f"It must divide the {count} experts into groups of two or more.")
    top = config.integer("num_experts_per_tok", 8, most=count * top_groups // groups)
    scale, shared = config.number("routed_scaling_factor"), config.integer("n_shared_experts", 1, least=0)
    return MixtureOfExperts(
        config,
        index,
        count=count,
        width=width,
        router=ops.Router(top, config.flag("norm_topk_prob", True), True, scale, groups, top_groups),
        choice_bias=True,
        shared=GatedMlp(config, index, "mlp.shared_experts", width=shared * width) if shared else None,
    )
