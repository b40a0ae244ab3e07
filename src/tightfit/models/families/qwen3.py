"""Qwen3: Qwen2 with a norm on each query and key head, in place of the biases."""

from tightfit.checkpoint.config import Config
from tightfit.models.attention import Attention
from tightfit.models.decoder import Layer, Network
from tightfit.models.families import qwen2
from tightfit.models.mlp import GatedMlp


def attention(config: Config, index: int) -> Attention:
    bias = config.flag("attention_bias")
    return Attention(config, index, qkv_bias=bias, out_bias=bias, norms="head")


def build(config: Config) -> Network:
    config = config.with_defaults(**qwen2.DEFAULTS, head_dim=128)

    def layer(index: int) -> Layer:
        return Layer(config, index, attention(config, index), GatedMlp(config, index))

    return Network(config, layer)
