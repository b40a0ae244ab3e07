"""OLMoE: an MoE in each layer, and a QK norm over the whole projection, not over each head."""

from tightfit.checkpoint.config import Config
from tightfit.layers.attention import Attention
from tightfit.layers.moe import MoeBlock, softmax_router
from tightfit.models.decoder import DecoderLayer, DecoderModel, transformer_layer


def build(config: Config) -> DecoderModel:
    config = config.with_defaults(max_position_embeddings=4096, rms_norm_eps=1e-5, num_experts_per_tok=8)
    bias = config.flag("attention_bias")
    clip_qkv = config.number("clip_qkv") if "clip_qkv" in config else None
    num_experts = config.integer("num_experts", 64)
    width = config.integer("intermediate_size")
    router = softmax_router(config, num_experts, renormalize=False)

    def layer(index: int) -> DecoderLayer:
        attention = Attention(config, index, qkv_bias=bias, out_bias=bias, qk_norm="projection", clip_qkv=clip_qkv)
        moe = MoeBlock(config, index, num_experts=num_experts, width=width, router=router)
        return transformer_layer(config, index, attention, moe)

    return DecoderModel(config, layer)
