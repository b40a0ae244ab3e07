"""Reads the settings of GGUF's architectures with latent attention (MLA)."""

from tightfit.checkpoint.config import Config
from tightfit.checkpoint.gguf.architecture_rope import read_latent_mscale
from tightfit.checkpoint.gguf.common_settings import (
    SIGMOID_GATING,
    SOFTMAX_GATING,
    Settings,
    decoder,
    sigmoid_experts,
)
from tightfit.checkpoint.gguf.model_files import GgufModel

_DEEPSEEK_V3_VOCABULARY = 129280
_DEEPSEEK_V3_EXPERTS = 256
_GLM_4_7_FLASH_LAYERS = (47, 48)
_GLM_4_7_FLASH_VOCABULARY = 154880


def deepseek2(gguf: GgufModel, keys: Config) -> Settings:
    """DeepSeek-V3, Kimi K2 and the others with MLA and a sigmoid router."""
    settings = decoder(gguf, keys, "deepseek_v3")
    is_deepseek_v3 = (
        settings["vocab_size"] == _DEEPSEEK_V3_VOCABULARY and keys.integer("expert_count") == _DEEPSEEK_V3_EXPERTS
    )
    if is_deepseek_v3 and "expert_group_count" not in keys:  # the first files of V3 and R1 leave out its groups
        keys = keys.with_defaults(expert_group_count=8, expert_group_used_count=4)
    is_glm_4_7_flash = (
        settings["num_hidden_layers"] in _GLM_4_7_FLASH_LAYERS and settings["vocab_size"] == _GLM_4_7_FLASH_VOCABULARY
    )
    settings |= sigmoid_experts(keys, gating=SIGMOID_GATING if is_glm_4_7_flash else SOFTMAX_GATING)
    mscale = read_latent_mscale(keys)
    if settings["rope_parameters"]["rope_type"] == "yarn":
        settings["rope_parameters"] |= mscale

    # A file that has `kv_b` in halves describes the latent as its one KV head, and the real heads under other keys.
    keys.ignore("attention.head_count_kv")
    key_dim = keys.integer("attention.key_length_mla", keys.integer("attention.key_length"))
    rope_dim = keys.integer("rope.dimension_count", most=key_dim - 1)
    return settings | {
        "q_lora_rank": keys.integer("attention.q_lora_rank", 0) or None,
        "kv_lora_rank": keys.integer("attention.kv_lora_rank"),
        "qk_rope_head_dim": rope_dim,
        "qk_nope_head_dim": key_dim - rope_dim,
        "v_head_dim": keys.integer("attention.value_length_mla", keys.integer("attention.value_length")),
    }
