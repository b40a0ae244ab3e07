"""Qwen3 with a mixture of experts in most layers."""

from tightfit.checkpoint.config import Config
from tightfit.models.block import FeedForward
from tightfit.models.decoder import Layer, Network
from tightfit.models.families import qwen2, qwen3
from tightfit.models.mlp import GatedMlp, MixtureOfExperts, softmax_router


def build(config: Config) -> Network:
    config = config.with_defaults(
        **qwen2.DEFAULTS | {"num_key_value_heads": 4, "num_experts_per_tok": 8, "max_window_layers": 0}
    )
    width = config.count("moe_intermediate_size", 768)
    count = config.count("num_local_experts", config.count("num_experts", 128, least=0), least=0)

    def mlp(index: int) -> FeedForward:
        if (
            not count
            or index in config.several("mlp_only_layers", int)
            or (index + 1) % config.count("decoder_sparse_step", 1)
        ):
            return GatedMlp(config, index)
        router = softmax_router(config, count, renormalize=False)
        return MixtureOfExperts(config, index, count=count, width=width, router=router)

    return Network(config, lambda index: Layer(config, index, qwen3.attention(config, index), mlp(index)))
