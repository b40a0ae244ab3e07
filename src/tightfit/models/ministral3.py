"""Ministral 3 and Devstral 2: Mistral with YaRN, and queries that grow with the logarithm of their position."""

from tightfit.checkpoint.config import Config
from tightfit.layers.attention import Attention
from tightfit.layers.mlp import Mlp
from tightfit.models.decoder import DecoderLayer, DecoderModel, transformer_layer
from tightfit.models.spellings import with_default_rope

YARN = {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
_DEFAULT_ROPE = {**YARN, "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16384}


def build(config: Config) -> DecoderModel:
    config = config.with_defaults(
        max_position_embeddings=262144, rms_norm_eps=1e-5, num_key_value_heads=8, head_dim=128
    )
    config = with_default_rope(config, _DEFAULT_ROPE)

    def layer(index: int) -> DecoderLayer:
        return transformer_layer(config, index, Attention(config, index, query_growth=True), Mlp(config, index))

    return DecoderModel(config, layer)
