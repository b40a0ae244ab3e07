"""Sarvam's MLA models: DeepSeek-V3 with other defaults, and other names in the config."""

from tightfit.checkpoint.config import Config
from tightfit.models import deepseek_v3
from tightfit.models.decoder import DecoderModel


def build(config: Config) -> DecoderModel:
    config.require(score_function="sigmoid")
    config.ignore("use_qk_norm")  # here it means the norm of the latent, which MLA always has
    config = config.with_defaults(
        n_routed_experts=config.integer("num_experts", 128),
        n_shared_experts=config.integer("num_shared_experts", 1, least=0),
        first_k_dense_replace=1,
        q_lora_rank=None,
        n_group=1,  # the published config has no groups, and transformers and vLLM read that as one
        topk_group=1,
    )
    return deepseek_v3.build(config)
