"""Mixtral: Mistral with an MoE in each layer."""

from tightfit.checkpoint.config import Config
from tightfit.layers.attention import Attention
from tightfit.layers.moe import MoeBlock, softmax_router
from tightfit.models.decoder import DecoderLayer, DecoderModel, transformer_layer


def build(config: Config) -> DecoderModel:
    config = config.with_defaults(
        max_position_embeddings=131072, rms_norm_eps=1e-5, num_key_value_heads=8, rope_theta=1e6, num_experts_per_tok=2
    )
    num_experts = config.integer("num_local_experts", 8)
    width = config.integer("intermediate_size")
    router = softmax_router(config, num_experts)

    def layer(index: int) -> DecoderLayer:
        moe = MoeBlock(config, index, "block_sparse_moe", num_experts=num_experts, width=width, router=router)
        return transformer_layer(config, index, Attention(config, index), moe)

    return DecoderModel(config, layer)
