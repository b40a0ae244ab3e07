"""Llama, and the many models that share its layout."""

from tightfit.checkpoint.config import Config
from tightfit.layers.attention import Attention
from tightfit.layers.mlp import Mlp
from tightfit.models.decoder import DecoderLayer, DecoderModel, transformer_layer


def build(config: Config) -> DecoderModel:
    config = config.with_defaults(max_position_embeddings=2048, rms_norm_eps=1e-6)
    bias = config.flag("attention_bias")

    def layer(index: int) -> DecoderLayer:
        attention = Attention(config, index, qkv_bias=bias, out_bias=bias)
        return transformer_layer(config, index, attention, Mlp(config, index, bias=config.flag("mlp_bias")))

    return DecoderModel(config, layer)
