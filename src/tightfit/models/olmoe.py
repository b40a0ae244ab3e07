"""OLMoE: experts in every layer, and a norm over the whole of the queries and of the keys."""

from tightfit.checkpoint.config import Config
from tightfit.layers.attention import Attention
from tightfit.layers.mlp import MixtureOfExperts, softmax_router
from tightfit.models.decoder import DecoderLayer, DecoderModel


def build(config: Config) -> DecoderModel:
    config = config.with_defaults(max_position_embeddings=4096, rms_norm_eps=1e-5, num_experts_per_tok=8)
    bias, clip = config.flag("attention_bias"), config.number("clip_qkv") if "clip_qkv" in config else None
    count, width = config.integer("num_experts", 64), config.integer("intermediate_size")
    router = softmax_router(config, count, renormalize=False)

    def layer(index: int) -> DecoderLayer:
        attention = Attention(config, index, qkv_bias=bias, out_bias=bias, norms="projection", clip=clip)
        return DecoderLayer(
            config, index, attention, MixtureOfExperts(config, index, count=count, width=width, router=router)
        )

    return DecoderModel(config, layer)
