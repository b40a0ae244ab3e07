"""Qwen3-MoE: Qwen3 with an MoE in most layers."""

from tightfit.checkpoint.config import Config
from tightfit.layers.interfaces import Block
from tightfit.layers.mlp import Mlp
from tightfit.layers.moe import MoeBlock, softmax_router
from tightfit.models import qwen2, qwen3
from tightfit.models.decoder import DecoderLayer, DecoderModel, transformer_layer

_DEFAULTS = qwen2.DEFAULTS | {
    "num_key_value_heads": 4,
    "max_window_layers": 0,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}


def build(config: Config) -> DecoderModel:
    config = config.with_defaults(**_DEFAULTS)
    if "num_local_experts" in config:  # another spelling, which wins
        config = config.with_values(num_experts=config.integer("num_local_experts", least=0))
    width = config.integer("moe_intermediate_size", 768)

    def mlp(index: int) -> Block:
        if is_dense(config, index):
            return Mlp(config, index)
        num_experts = config.integer("num_experts")
        router = softmax_router(config, num_experts, renormalize=False)
        return MoeBlock(config, index, num_experts=num_experts, width=width, router=router)

    def layer(index: int) -> DecoderLayer:
        return transformer_layer(config, index, qwen3.attention(config, index), mlp(index))

    return DecoderModel(config, layer)


def is_dense(config: Config, index: int) -> bool:
    """Returns whether a layer has a dense MLP in place of experts."""
    if not config.integer("num_experts", least=0) or index in config.list_of("mlp_only_layers", int):
        return True
    return (index + 1) % config.integer("decoder_sparse_step", 1) != 0
