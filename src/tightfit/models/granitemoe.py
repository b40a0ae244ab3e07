"""Granite MoE: Granite with an MoE in each layer."""

from functools import partial

from tightfit.checkpoint.config import Config
from tightfit.layers.mlp import Mlp
from tightfit.layers.moe import MoeBlock, softmax_router
from tightfit.models import granite
from tightfit.models.decoder import DecoderModel


def build(config: Config) -> DecoderModel:
    config = config.with_defaults(**granite.DEFAULTS)
    return granite.build_with_blocks(config, partial(granite.attention, config), partial(moe, config))


def moe(config: Config, index: int, *, shared_expert: Mlp | None = None) -> MoeBlock:
    """Returns Granite's MoE block, which Granite 4 has too."""
    num_experts = config.integer("num_local_experts", 8)
    return MoeBlock(
        config,
        index,
        "block_sparse_moe",
        num_experts=num_experts,
        width=config.integer("intermediate_size"),
        router=softmax_router(config.with_defaults(num_experts_per_tok=2), num_experts),
        router_name="router.layer",
        shared_expert=shared_expert,
    )
