"""Translates a GGUF model into transformers' terms: a config, and tensors under their canonical names.

Where llama.cpp has a setting in its code and not in the file, the config gets llama.cpp's value, unless the original
model is known to have another.
"""

from collections.abc import Callable

from tightfit.checkpoint.config import Config
from tightfit.checkpoint.conventions import CONVENTIONS_KEY
from tightfit.checkpoint.gguf import gemma_settings, hybrid_settings, latent_settings, stream_settings
from tightfit.checkpoint.gguf.architecture_keys import read_keys, refuse_unread
from tightfit.checkpoint.gguf.common_settings import (
    SIGMOID_GATING,
    Settings,
    granite_multipliers,
    grouped_query_decoder,
    sigmoid_experts,
    sliding_layer_types,
    softmax_experts,
)
from tightfit.checkpoint.gguf.model_files import GgufModel
from tightfit.checkpoint.gguf.tensor_names import canonical_tensors
from tightfit.checkpoint.safetensors import TensorInfo
from tightfit.errors import CheckpointError


def translate(gguf: GgufModel) -> tuple[Config, list[TensorInfo]]:
    """Returns a config as transformers would have it, and the tensors under their canonical names."""
    settings = read_settings(gguf)
    return Config(settings, gguf.name), canonical_tensors(gguf, Config(settings, gguf.name))


def read_settings(gguf: GgufModel) -> Settings:
    """Returns the values of the model's config, and refuses metadata that has no place in one."""
    architecture = gguf.metadata.text("general.architecture")
    if architecture not in ARCHITECTURES:
        raise CheckpointError(
            f"{gguf.name} has the architecture {architecture!r:.80}, which is not supported. "
            f"The supported architectures are: {', '.join(ARCHITECTURES)}."
        )
    keys = read_keys(gguf, architecture)
    settings = ARCHITECTURES[architecture](gguf, keys)
    refuse_unread(gguf, keys)
    return settings


def _llama(gguf: GgufModel, keys: Config) -> Settings:
    """Llama, Mistral and Mixtral."""
    settings = grouped_query_decoder(gguf, keys, "llama")
    settings["sliding_window"] = keys.integer("attention.sliding_window", 0)
    settings[CONVENTIONS_KEY] = {"adjacent_rope_pairs": True}
    if "expert_count" in keys:
        settings |= {"model_type": "mixtral", **softmax_experts(keys, "num_local_experts")}
    return settings


def _mistral3(gguf: GgufModel, keys: Config) -> Settings:
    """Mistral Small 3, and Ministral 3, whose queries grow with their position."""
    settings = _llama(gguf, keys)
    rope = settings["rope_parameters"]
    if "rope.scaling.yarn_log_multiplier" in keys:  # here it is `mscale_all_dim` itself
        rope |= {"mscale": 1.0, "mscale_all_dim": keys.number("rope.scaling.yarn_log_multiplier")}
    if "attention.temperature_scale" in keys:
        keys.require(expert_count=None)
        rope["llama_4_scaling_beta"] = keys.number("attention.temperature_scale")
        settings["model_type"] = "ministral3"
    return settings


def _smollm3(gguf: GgufModel, keys: Config) -> Settings:
    settings = grouped_query_decoder(gguf, keys, "smollm3") | {CONVENTIONS_KEY: {"adjacent_rope_pairs": True}}
    if has_rope := keys.list_of("attention.rope_pattern", bool):
        settings["no_rope_layers"] = [int(flag) for flag in has_rope]
    return settings


def _minimax_m2(gguf: GgufModel, keys: Config) -> Settings:
    keys.require(expert_gating_func=SIGMOID_GATING)
    return grouped_query_decoder(gguf, keys, "minimax_m2") | {
        "intermediate_size": keys.integer("expert_feed_forward_length"),
        "num_local_experts": keys.integer("expert_count"),
        "num_experts_per_tok": keys.integer("expert_used_count"),
    }


def _granite(gguf: GgufModel, keys: Config) -> Settings:
    keys.require(**{"rope.scaling.finetuned": True})  # for Granite, false means that there is no RoPE
    settings = grouped_query_decoder(gguf, keys, "granite")
    settings |= granite_multipliers(keys, settings["head_dim"])
    settings[CONVENTIONS_KEY] = {"adjacent_rope_pairs": True}
    if "expert_count" in keys:
        settings |= {"model_type": "granitemoe", **softmax_experts(keys, "num_local_experts")}
    return settings


def _qwen2(gguf: GgufModel, keys: Config) -> Settings:
    return grouped_query_decoder(gguf, keys, "qwen2")


def _qwen3(gguf: GgufModel, keys: Config) -> Settings:
    return grouped_query_decoder(gguf, keys, "qwen3")


def _qwen3_moe(gguf: GgufModel, keys: Config) -> Settings:
    settings = grouped_query_decoder(gguf, keys, "qwen3_moe") | softmax_experts(keys, "num_experts")
    settings["moe_intermediate_size"] = keys.integer("expert_feed_forward_length")
    return settings


def _olmoe(gguf: GgufModel, keys: Config) -> Settings:
    settings = grouped_query_decoder(gguf, keys, "olmoe") | softmax_experts(keys, "num_experts", renormalize=False)
    if "attention.clamp_kqv" in keys:
        settings["clip_qkv"] = keys.number("attention.clamp_kqv")
    return settings


def _phi3(gguf: GgufModel, keys: Config) -> Settings:
    return grouped_query_decoder(gguf, keys, "phi3") | {"sliding_window": keys.integer("attention.sliding_window", 0)}


def _gpt_oss(gguf: GgufModel, keys: Config) -> Settings:
    if "rope.scaling.factor" in keys:  # ollama's files leave the type out
        keys = keys.with_defaults(**{"rope.scaling.type": "yarn"})
    if keys.values.get("rope.scaling.type") == "yarn":  # older files leave out what every published gpt-oss has
        keys = keys.with_defaults(**{"rope.scaling.yarn_truncate": False})
    settings = grouped_query_decoder(gguf, keys, "gpt_oss") | softmax_experts(keys, "num_local_experts")
    keys.require(**{"rope.freq_base_swa": settings["rope_parameters"]["rope_theta"]})
    return settings | {
        "intermediate_size": keys.integer("expert_feed_forward_length", settings["intermediate_size"]),
        "sliding_window": keys.integer("attention.sliding_window"),
        "layer_types": sliding_layer_types(keys, period=2),
    }


def _glm4_moe(gguf: GgufModel, keys: Config) -> Settings:
    settings = grouped_query_decoder(gguf, keys, "glm4_moe") | sigmoid_experts(keys, gating=SIGMOID_GATING)
    settings["use_qk_norm"] = any(tensor.name == "blk.0.attn_q_norm.weight" for tensor in gguf.tensors)
    return settings


ARCHITECTURES: dict[str, Callable[[GgufModel, Config], Settings]] = {
    "deepseek2": latent_settings.deepseek2,
    "deepseek32": latent_settings.deepseek32,
    "deepseek4": stream_settings.deepseek4,
    "gemma2": gemma_settings.gemma2,
    "gemma3": gemma_settings.gemma3,
    "gemma4": gemma_settings.gemma4,
    "glm-dsa": latent_settings.glm_dsa,
    "glm4moe": _glm4_moe,
    "glm5-next": stream_settings.glm5_next,
    "gpt-oss": _gpt_oss,
    "gptoss": _gpt_oss,  # ollama's name
    "granite": _granite,
    "granitehybrid": hybrid_settings.granite_hybrid,
    "granitemoe": _granite,
    "kimi-k3": hybrid_settings.kimi_k3,
    "kimi-linear": hybrid_settings.kimi_linear,
    "llama": _llama,
    "minimax-m2": _minimax_m2,
    "mistral3": _mistral3,
    "mistral4": latent_settings.mistral4,
    "nemotron_h": hybrid_settings.nemotron_h,
    "nemotron_h_moe": hybrid_settings.nemotron_h,
    "olmoe": _olmoe,
    "phi3": _phi3,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen35": hybrid_settings.qwen3_5,
    "qwen35moe": hybrid_settings.qwen3_5_moe,
    "qwen3moe": _qwen3_moe,
    "qwen3next": hybrid_settings.qwen3_next,
    "qwen3vl": _qwen3,
    "qwen3vlmoe": _qwen3_moe,
    "qwen4exp": stream_settings.qwen4_exp,
    "smollm3": _smollm3,
}
"""For each `general.architecture`, the function that reads its settings."""
