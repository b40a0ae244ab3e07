"""GLM-4.7-Flash: DeepSeek-V3 with other defaults."""

from tightfit.checkpoint.config import Config
from tightfit.models import deepseek_v3
from tightfit.models.decoder import DecoderModel

_DEFAULTS = {
    "max_position_embeddings": 202752,
    "rms_norm_eps": 1e-5,
    "first_k_dense_replace": 1,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1536,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.8,
}


def build(config: Config) -> DecoderModel:
    return deepseek_v3.build(config.with_defaults(**_DEFAULTS))
