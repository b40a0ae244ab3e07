"""Qwen3 with a mixture of experts in most layers."""

from tightfit.checkpoint.config import Config
from tightfit.layers.block import MlpBlock
from tightfit.layers.mlp import GatedMlp, MixtureOfExperts, softmax_router
from tightfit.models import qwen2, qwen3
from tightfit.models.decoder import DecoderLayer, DecoderModel


def build(config: Config) -> DecoderModel:
    config = config.with_defaults(
        **qwen2.DEFAULTS | {"num_key_value_heads": 4, "num_experts_per_tok": 8, "max_window_layers": 0}
    )
    width = config.integer("moe_intermediate_size", 768)
    count = config.integer("num_local_experts", config.integer("num_experts", 128, least=0), least=0)

    def mlp(index: int) -> MlpBlock:
        if (
            not count
            or index in config.list_of("mlp_only_layers", int)
            or (index + 1) % config.integer("decoder_sparse_step", 1)
        ):
            return GatedMlp(config, index)
        router = softmax_router(config, count, renormalize=False)
        return MixtureOfExperts(config, index, count=count, width=width, router=router)

    return DecoderModel(config, lambda index: DecoderLayer(config, index, qwen3.attention(config, index), mlp(index)))
