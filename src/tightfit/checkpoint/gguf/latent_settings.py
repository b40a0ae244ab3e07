"""Reads the settings of GGUF's architectures with latent attention (MLA)."""

from tightfit.checkpoint.config import Config
from tightfit.checkpoint.gguf.architecture_rope import read_latent_mscale
from tightfit.checkpoint.gguf.common_settings import (
    SIGMOID_GATING,
    SOFTMAX_GATING,
    Settings,
    count_layers,
    decoder,
    grouped_experts,
    sigmoid_experts,
)
from tightfit.checkpoint.gguf.model_files import GgufModel

_DEEPSEEK_V3_VOCABULARY = 129280
_DEEPSEEK_V3_EXPERTS = 256
_GLM_4_7_FLASH_LAYERS = (47, 48)
_GLM_4_7_FLASH_VOCABULARY = 154880
_GLM_5_2_CONTEXT = 1 << 20
_MISTRAL4_QUERY_GROWTH = 0.1  # which the converter leaves out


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
    return settings | latent_attention(keys) | _rope_with_mscale(keys, settings["rope_parameters"])


def deepseek32(gguf: GgufModel, keys: Config) -> Settings:
    return deepseek2(gguf, keys) | indexer(keys) | {"model_type": "deepseek_v32"}


def glm_dsa(gguf: GgufModel, keys: Config) -> Settings:
    keys = keys.with_defaults(expert_gating_func=SIGMOID_GATING)
    settings: Settings = deepseek2(gguf, keys) | indexer(keys) | {"model_type": "glm_moe_dsa"}
    # The first files of GLM-5.2 do not say which layers share an indexer. Its context tells it from GLM-5 and 5.1.
    if "indexer_types" not in settings and settings["max_position_embeddings"] >= _GLM_5_2_CONTEXT:
        layers = range(settings["num_hidden_layers"])
        settings["indexer_types"] = ["shared" if max(layer - 2, 0) % 4 else "full" for layer in layers]
    return settings


def mistral4(gguf: GgufModel, keys: Config) -> Settings:
    """Mistral Small 4: DeepSeek-V3 with a softmax router, and queries that grow with their position."""
    keys.require(expert_gating_func=SOFTMAX_GATING)
    settings = decoder(gguf, keys, "mistral4") | grouped_experts(keys) | latent_attention(keys)
    settings |= _rope_with_mscale(keys, settings["rope_parameters"])
    rope = settings["rope_parameters"]
    rope["llama_4_scaling_beta"] = keys.number("attention.temperature_scale", _MISTRAL4_QUERY_GROWTH)
    keys.require(**{"attention.temperature_length": rope["original_max_position_embeddings"]})
    return settings


def latent_attention(keys: Config, *, least_rope_dim: int = 1) -> Settings:
    """Returns the sizes of MLA's heads and latents."""
    # A file that has `kv_b` in halves describes the latent as its one KV head, and the real heads under other keys.
    keys.ignore("attention.head_count_kv")
    key_dim = keys.integer("attention.key_length_mla", keys.integer("attention.key_length"))
    rope_dim = keys.integer("rope.dimension_count", least=least_rope_dim, most=key_dim - 1)
    value_dim = keys.integer("attention.value_length", key_dim - rope_dim)
    return {
        "q_lora_rank": keys.integer("attention.q_lora_rank", 0) or None,
        "kv_lora_rank": keys.integer("attention.kv_lora_rank"),
        "qk_rope_head_dim": rope_dim,
        "qk_nope_head_dim": key_dim - rope_dim,
        "v_head_dim": keys.integer("attention.value_length_mla", value_dim),
    }


def indexer(keys: Config) -> Settings:
    """Returns the settings of DeepSeek's indexer. A file may mark the layers that have one of their own."""
    settings: Settings = {
        "index_n_heads": keys.integer("attention.indexer.head_count"),
        "index_head_dim": keys.integer("attention.indexer.key_length"),
        "index_topk": keys.integer("attention.indexer.top_k"),
    }
    if has_own := keys.list_of("attention.indexer.types", bool):
        settings["indexer_types"] = ["full" if flag else "shared" for flag in has_own[: count_layers(keys)]]
    return settings


def _rope_with_mscale(keys: Config, rope: Settings) -> Settings:
    mscale = read_latent_mscale(keys)
    return {"rope_parameters": rope | mscale if rope["rope_type"] == "yarn" else rope}
