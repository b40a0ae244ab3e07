"""Granite with a mixture of experts in each layer."""

from tightfit.checkpoint.config import Config
from tightfit.layers.mlp import MixtureOfExperts, softmax_router
from tightfit.models import granite
from tightfit.models.decoder import DecoderModel


def build(config: Config) -> DecoderModel:
    config = config.with_defaults(num_experts_per_tok=2)
    count, width = config.integer("num_local_experts", 8), config.integer("intermediate_size")
    router = softmax_router(config, count)

    def experts(index: int) -> MixtureOfExperts:
        return MixtureOfExperts(
            config, index, "block_sparse_moe", count=count, width=width, router=router, router_name="router.layer"
        )

    return granite.build_with(config, experts)
