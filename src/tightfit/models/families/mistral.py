"""Mistral: Llama without biases, and perhaps with a sliding window on every layer."""

from tightfit.checkpoint.config import Config
from tightfit.models.attention import Attention
from tightfit.models.decoder import Layer, Network
from tightfit.models.mlp import GatedMlp


def build(config: Config) -> Network:
    config = config.with_defaults(
        max_position_embeddings=131072, rms_norm_eps=1e-6, num_key_value_heads=8, sliding_window=4096
    )

    def layer(index: int) -> Layer:
        return Layer(config, index, Attention(config, index), GatedMlp(config, index))

    return Network(config, layer)
