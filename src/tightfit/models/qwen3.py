"""Qwen3: Qwen2 with a norm on each query and key head, in place of the biases."""

from tightfit.checkpoint.config import Config
from tightfit.layers.attention import Attention
from tightfit.layers.mlp import Mlp
from tightfit.models import qwen2
from tightfit.models.decoder import DecoderLayer, DecoderModel, transformer_layer


def attention(config: Config, index: int) -> Attention:
    """Returns Qwen3's attention block, which Qwen3-MoE has too."""
    bias = config.flag("attention_bias")
    return Attention(config, index, qkv_bias=bias, out_bias=bias, qk_norm="head")


def build(config: Config) -> DecoderModel:
    config = config.with_defaults(**qwen2.DEFAULTS, head_dim=128)

    def layer(index: int) -> DecoderLayer:
        return transformer_layer(config, index, attention(config, index), Mlp(config, index))

    return DecoderModel(config, layer)
