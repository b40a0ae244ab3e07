"""Granite MoE: Granite with an MoE in each layer."""

from tightfit.checkpoint.config import Config
from tightfit.layers.moe import MoeBlock, softmax_router
from tightfit.models import granite
from tightfit.models.decoder import DecoderModel


def build(config: Config) -> DecoderModel:
    config = config.with_defaults(num_experts_per_tok=2)
    num_experts = config.integer("num_local_experts", 8)
    width = config.integer("intermediate_size")
    router = softmax_router(config, num_experts)

    def moe(index: int) -> MoeBlock:
        return MoeBlock(
            config,
            index,
            "block_sparse_moe",
            num_experts=num_experts,
            width=width,
            router=router,
            router_name="router.layer",
        )

    return granite.build_with_mlp(config, moe)
