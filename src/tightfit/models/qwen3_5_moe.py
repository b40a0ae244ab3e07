"""Qwen3.5-MoE: Qwen3.5 with an MoE in each layer, and a shared expert that has a gate of its own."""

from tightfit.checkpoint.config import Config
from tightfit.layers.mlp import Mlp
from tightfit.layers.moe import MoeBlock, softmax_router
from tightfit.models import qwen3_5
from tightfit.models.decoder import DecoderModel


def build(config: Config) -> DecoderModel:
    config = config.with_defaults(num_key_value_heads=2, num_experts=256, num_experts_per_tok=8)
    return qwen3_5.build_with_mlp(config, lambda index: moe(config, index))


def moe(config: Config, index: int) -> MoeBlock:
    """Returns Qwen3.5's MoE block, which Qwen3-Next and Qwen4 have too."""
    num_experts = config.integer("num_experts")
    shared_width = config.integer("shared_expert_intermediate_size", 512)
    return MoeBlock(
        config,
        index,
        num_experts=num_experts,
        width=config.integer("moe_intermediate_size", 512),
        router=softmax_router(config, num_experts),
        shared_expert=Mlp(config, index, "mlp.shared_expert", width=shared_width),
        shared_expert_gate=True,
    )
