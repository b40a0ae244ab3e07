"""The text model of Qwen3-VL: Qwen3 with other defaults. For text alone, its multimodal RoPE is the ordinary one."""

from tightfit.checkpoint.config import Config
from tightfit.models import qwen3
from tightfit.models.decoder import DecoderModel

DEFAULTS = {"max_position_embeddings": 128000, "rope_theta": 5e5}


def build(config: Config) -> DecoderModel:
    return qwen3.build(config.with_defaults(**DEFAULTS))
