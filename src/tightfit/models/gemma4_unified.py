"""The text model of Gemma 4 Unified: Gemma 4 with other defaults, and no per-layer inputs."""

from tightfit.checkpoint.config import Config
from tightfit.models import gemma4
from tightfit.models.decoder import DecoderModel


def build(config: Config) -> DecoderModel:
    defaults = {"max_position_embeddings": 262144, "sliding_window": 1024, "hidden_size_per_layer_input": 0}
    return gemma4.build(config.with_defaults(**defaults))
