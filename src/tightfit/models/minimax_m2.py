"""MiniMax-M2: an MoE with a sigmoid router in each layer, a QK norm over the whole projection, and partial RoPE."""

from tightfit import ops
from tightfit.checkpoint.config import Config
from tightfit.layers.attention import Attention
from tightfit.layers.moe import MoeBlock
from tightfit.models.decoder import DecoderLayer, DecoderModel, read_per_layer, transformer_layer
from tightfit.models.spellings import respell, with_setting

_DEFAULTS = {
    "max_position_embeddings": 196608,
    "rms_norm_eps": 1e-6,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_theta": 5e6,
}
_SOFTMAX_ATTENTION = 1  # in `attn_type_list`, where MiniMax-M1 has linear attention too


def build(config: Config) -> DecoderModel:
    config = respell(config.with_defaults(**_DEFAULTS), num_local_experts="num_experts")
    config.require(scoring_func="sigmoid", use_routing_bias=True, qk_norm_type="per_layer")
    config.require(layernorm_full_attention_beta=1, layernorm_linear_attention_beta=1, layernorm_mlp_beta=1)
    config.ignore("shared_moe_mode")  # there is no shared expert
    read_per_layer(config, "attn_type_list", [_SOFTMAX_ATTENTION])
    if "rotary_dim" in config:
        rotary_fraction = config.integer("rotary_dim") / config.integer("head_dim")
        config = with_setting(config, "partial_rotary_factor", rotary_fraction, source="rotary_dim")
    num_experts = config.integer("num_local_experts", 256)
    top_k = config.integer("num_experts_per_tok", 8, most=num_experts)
    router = ops.Router(top_k, renormalize=config.flag("norm_topk_prob", default=True), scoring=ops.Scoring.sigmoid)

    def layer(index: int) -> DecoderLayer:
        attention = Attention(config, index, qk_norm="projection", partial_rope=True)
        moe = MoeBlock(
            config,
            index,
            "block_sparse_moe",
            num_experts=num_experts,
            width=config.integer("intermediate_size"),
            router=router,
            correction_bias="e_score_correction_bias",
        )
        return transformer_layer(config, index, attention, moe)

    return DecoderModel(config, layer)
