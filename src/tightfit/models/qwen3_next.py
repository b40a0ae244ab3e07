"""Qwen3-Next: Qwen3.5-MoE's predecessor, whose DeltaNet projections are fused and interleaved by key head."""

from tightfit.checkpoint.config import Config
from tightfit.layers.interfaces import Block
from tightfit.layers.mlp import Mlp
from tightfit.models import qwen3_5, qwen3_5_moe, qwen3_moe
from tightfit.models.decoder import DecoderModel


def build(config: Config) -> DecoderModel:
    config = config.with_defaults(num_key_value_heads=2, num_experts=512, num_experts_per_tok=10)

    def mlp(index: int) -> Block:
        return Mlp(config, index) if qwen3_moe.is_dense(config, index) else qwen3_5_moe.moe(config, index)

    return qwen3_5.build_with_mlp(config, mlp, interleaved=True)
