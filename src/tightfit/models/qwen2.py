"""Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values."""

from tightfit.checkpoint.config import Config
from tightfit.layers.attention import Attention
from tightfit.layers.mlp import Mlp
from tightfit.models.decoder import DecoderLayer, DecoderModel, transformer_layer

DEFAULTS = {
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "use_sliding_window": False,
    "max_window_layers": 28,
}


def build(config: Config) -> DecoderModel:
    config = config.with_defaults(**DEFAULTS)

    def layer(index: int) -> DecoderLayer:
        attention = Attention(config, index, qkv_bias=True)
        return transformer_layer(config, index, attention, Mlp(config, index))

    return DecoderModel(config, layer)
