"""Mixtral: Mistral with a mixture of experts in each layer."""

from tightfit.checkpoint.config import Config
from tightfit.layers.attention import Attention
from tightfit.layers.mlp import MixtureOfExperts, softmax_router
from tightfit.models.decoder import DecoderLayer, DecoderModel


def build(config: Config) -> DecoderModel:
    config = config.with_defaults(
        max_position_embeddings=131072, rms_norm_eps=1e-5, num_key_value_heads=8, rope_theta=1e6, num_experts_per_tok=2
    )
    count, width = config.integer("num_local_experts", 8), config.integer("intermediate_size")
    router = softmax_router(config, count)

    def layer(index: int) -> DecoderLayer:
        experts = MixtureOfExperts(config, index, "block_sparse_moe", count=count, width=width, router=router)
        return DecoderLayer(config, index, Attention(config, index), experts)

    return DecoderModel(config, layer)
