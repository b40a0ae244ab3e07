"""GLM-5: DeepSeek-V3.2 with other defaults. Since GLM-5.2, several layers share one indexer's choice."""

from tightfit.checkpoint.config import Config
from tightfit.models import deepseek_v32
from tightfit.models.decoder import DecoderModel

_DEFAULTS = {
    "max_position_embeddings": 202752,
    "rms_norm_eps": 1e-5,
    "q_lora_rank": 2048,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "n_group": 1,
    "topk_group": 1,
    "index_n_heads": 32,
    "indexer_rope_interleave": True,
}


def build(config: Config) -> DecoderModel:
    return deepseek_v32.build(config.with_defaults(**_DEFAULTS))
