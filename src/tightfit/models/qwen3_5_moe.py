"""Qwen3.5 with a mixture of experts in each layer, and a shared expert that has a gate of its own."""

from tightfit.checkpoint.config import Config
from tightfit.layers.mlp import GatedMlp, MixtureOfExperts, softmax_router
from tightfit.models import qwen3_5
from tightfit.models.decoder import DecoderModel


def build(config: Config) -> DecoderModel:
    config = config.with_defaults(num_key_value_heads=2, num_experts_per_tok=8)
    count, shared = config.integer("num_experts", 256), config.integer("shared_expert_intermediate_size", 512)

    def experts(index: int) -> MixtureOfExperts:
        return MixtureOfExperts(
            config,
            index,
            count=count,
            width=config.integer("moe_intermediate_size", 512),
            router=softmax_router(config, count),
            shared=GatedMlp(config, index, "mlp.shared_expert", width=shared),
            shared_gate=True,
        )

    return qwen3_5.build_with(config, experts)
