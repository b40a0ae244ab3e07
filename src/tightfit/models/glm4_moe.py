"""GLM-4.5: DeepSeek-V3's MoE, with grouped-query attention and partial RoPE."""

from tightfit.checkpoint.config import Config
from tightfit.layers.attention import Attention
from tightfit.models import deepseek_v3
from tightfit.models.decoder import DecoderLayer, DecoderModel, transformer_layer


def build(config: Config) -> DecoderModel:
    config = config.with_defaults(
        max_position_embeddings=131072,
        rms_norm_eps=1e-5,
        num_key_value_heads=8,
        partial_rotary_factor=0.5,
        first_k_dense_replace=1,
        n_routed_experts=128,
        moe_intermediate_size=1408,
        routed_scaling_factor=1.0,
    )
    bias = config.flag("attention_bias")
    use_qk_norm = config.flag("use_qk_norm")

    def layer(index: int) -> DecoderLayer:
        attention = Attention(config, index, qkv_bias=bias, qk_norm="head" if use_qk_norm else None, partial_rope=True)
        return transformer_layer(config, index, attention, deepseek_v3.mlp(config, index))

    return DecoderModel(config, layer)
