"""The text model of Qwen3-VL-MoE: Qwen3-MoE with other defaults."""

from tightfit.checkpoint.config import Config
from tightfit.models import qwen3_moe, qwen3_vl
from tightfit.models.decoder import DecoderModel

_DEFAULTS = qwen3_vl.DEFAULTS | {
    "num_key_value_heads": 16,
    "num_experts": 60,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1408,
    "norm_topk_prob": True,
}


def build(config: Config) -> DecoderModel:
    return qwen3_moe.build(config.with_defaults(**_DEFAULTS))
