"""Mistral and Ministral: Llama without biases, and with an optional sliding window on some or all layers."""

from tightfit.checkpoint.config import Config
from tightfit.layers.attention import Attention
from tightfit.layers.mlp import Mlp
from tightfit.models.decoder import DecoderLayer, DecoderModel, transformer_layer


def build(config: Config) -> DecoderModel:
    config = config.with_defaults(
        max_position_embeddings=131072, rms_norm_eps=1e-6, num_key_value_heads=8, sliding_window=4096
    )

    def layer(index: int) -> DecoderLayer:
        return transformer_layer(config, index, Attention(config, index), Mlp(config, index))

    return DecoderModel(config, layer)
