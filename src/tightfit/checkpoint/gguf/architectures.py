"""Translates a GGUF model into transformers' terms: a config, and tensors under their canonical names.

Where llama.cpp has a setting in its code and not in the file, the config gets llama.cpp's value, unless the original
model is known to have another.
"""

from collections.abc import Callable
from typing import Any

from tightfit.checkpoint.config import Config
from tightfit.checkpoint.conventions import CONVENTIONS_KEY
from tightfit.checkpoint.gguf.architecture_keys import read_keys, refuse_unread
from tightfit.checkpoint.gguf.architecture_rope import read_latent_mscale, read_rope, rotary_fraction
from tightfit.checkpoint.gguf.model_files import GgufModel
from tightfit.checkpoint.gguf.tensor_names import canonical_tensors
from tightfit.checkpoint.safetensors import TensorInfo
from tightfit.errors import CheckpointError

Settings = dict[str, Any]
"""Some of a config's values, under transformers' names."""

_MAX_LAYERS = 1024
_SOFTMAX_GATING = 1
_SIGMOID_GATING = 2
_GEMMA3_27B_LAYERS = 62
_GEMMA3_SCALED_CONTEXT = 131072
_DEEPSEEK_V3_VOCABULARY = 129280
_DEEPSEEK_V3_EXPERTS = 256
_GLM_4_7_FLASH_LAYERS = (47, 48)
_GLM_4_7_FLASH_VOCABULARY = 154880


def translate(gguf: GgufModel) -> tuple[Config, list[TensorInfo]]:
    """Returns a config as transformers would have it, and the tensors under their canonical names."""
    architecture = gguf.metadata.text("general.architecture")
    if architecture not in ARCHITECTURES:
        raise CheckpointError(
            f"{gguf.name} has the architecture {architecture!r:.80}, which is not supported. "
            f"The supported architectures are: {', '.join(ARCHITECTURES)}."
        )
    keys = read_keys(gguf, architecture)
    settings = ARCHITECTURES[architecture](gguf, keys)
    refuse_unread(gguf, keys)
    return Config(settings, gguf.name), canonical_tensors(gguf, Config(settings, gguf.name))


def _llama(gguf: GgufModel, keys: Config) -> Settings:
    """Llama, Mistral and Mixtral."""
    settings = _grouped_query_decoder(gguf, keys, "llama")
    settings["sliding_window"] = keys.integer("attention.sliding_window", 0)
    settings[CONVENTIONS_KEY] = {"adjacent_rope_pairs": True}
    if "expert_count" in keys:
        settings |= {"model_type": "mixtral", **_softmax_experts(keys, "num_local_experts")}
    return settings


def _granite(gguf: GgufModel, keys: Config) -> Settings:
    keys.require(**{"rope.scaling.finetuned": True})  # for Granite, false means that there is no RoPE
    settings = _grouped_query_decoder(gguf, keys, "granite")
    settings |= {
        "attention_multiplier": keys.number("attention.scale", settings["head_dim"] ** -0.5),
        "embedding_multiplier": keys.number("embedding_scale", 1.0),
        "residual_multiplier": keys.number("residual_scale", 1.0),
        "logits_scaling": keys.number("logit_scale"),
        CONVENTIONS_KEY: {"adjacent_rope_pairs": True},
    }
    if "expert_count" in keys:
        settings |= {"model_type": "granitemoe", **_softmax_experts(keys, "num_local_experts")}
    return settings


def _qwen2(gguf: GgufModel, keys: Config) -> Settings:
    return _grouped_query_decoder(gguf, keys, "qwen2")


def _qwen3(gguf: GgufModel, keys: Config) -> Settings:
    return _grouped_query_decoder(gguf, keys, "qwen3")


def _qwen3_moe(gguf: GgufModel, keys: Config) -> Settings:
    settings = _grouped_query_decoder(gguf, keys, "qwen3_moe") | _softmax_experts(keys, "num_experts")
    settings["moe_intermediate_size"] = keys.integer("expert_feed_forward_length")
    return settings


def _qwen3_5(gguf: GgufModel, keys: Config) -> Settings:
    keys.require(**{"ssm.v_head_reordered": True})  # only ollama's files state it
    settings = _grouped_query_decoder(gguf, keys, "qwen3_5_text")
    value_heads = keys.integer("ssm.time_step_rank")
    period = keys.integer("full_attention_interval", 4)
    return settings | {
        "layer_types": _layer_types(keys, "attention.recurrent_layers", period=period, other="linear_attention"),
        "linear_conv_kernel_dim": keys.integer("ssm.conv_kernel"),
        "linear_num_key_heads": keys.integer("ssm.group_count"),
        "linear_key_head_dim": keys.integer("ssm.state_size"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": keys.integer("ssm.inner_size") // value_heads,
        CONVENTIONS_KEY: {"tiled_value_heads": True, "norms_include_one": True, "exponentiated_decay": True},
    }


def _qwen3_5_moe(gguf: GgufModel, keys: Config) -> Settings:
    return {
        **_qwen3_5(gguf, keys),
        **_softmax_experts(keys, "num_experts"),
        "model_type": "qwen3_5_moe_text",
        "moe_intermediate_size": keys.integer("expert_feed_forward_length"),
        "shared_expert_intermediate_size": keys.integer("expert_shared_feed_forward_length"),
    }


def _olmoe(gguf: GgufModel, keys: Config) -> Settings:
    settings = _grouped_query_decoder(gguf, keys, "olmoe") | _softmax_experts(keys, "num_experts", renormalize=False)
    if "attention.clamp_kqv" in keys:
        settings["clip_qkv"] = keys.number("attention.clamp_kqv")
    return settings


def _phi3(gguf: GgufModel, keys: Config) -> Settings:
    return _grouped_query_decoder(gguf, keys, "phi3") | {"sliding_window": keys.integer("attention.sliding_window", 0)}


def _gemma3(gguf: GgufModel, keys: Config) -> Settings:
    keys = _with_ollama_gemma3_defaults(gguf, keys)
    settings = _grouped_query_decoder(gguf, keys, "gemma3_text")
    window = keys.integer("attention.sliding_window", 0)
    sliding_theta = keys.number("rope.freq_base_swa", keys.number("rope.local.freq_base", 10000.0))
    query_scalar = settings["head_dim"]
    if settings["num_hidden_layers"] == _GEMMA3_27B_LAYERS:
        query_scalar = settings["hidden_size"] // settings["num_attention_heads"]
    return settings | {
        "sliding_window": window,
        "layer_types": _sliding_layer_types(keys, period=6 if window else 1),
        "rope_parameters": {
            "full_attention": settings["rope_parameters"],
            "sliding_attention": {"rope_theta": sliding_theta},
        },
        "query_pre_attn_scalar": query_scalar,
        CONVENTIONS_KEY: {"norms_include_one": True},
    }


def _with_ollama_gemma3_defaults(gguf: GgufModel, keys: Config) -> Config:
    """Adds what ollama's own files of Gemma 3 leave to its code. Keys that llama.cpp never writes reveal them."""
    has_ollama_rope = "rope.global.freq_base" in keys or "rope.local.freq_base" in keys
    has_ollama_vision = any(key.startswith(("vision.", "mm.")) for key in keys.values)
    if not (has_ollama_rope or has_ollama_vision or "tokenizer.ggml.add_padding_token" in gguf.metadata):
        return keys
    if "rope.global.freq_base" in keys:  # its first files state a cap that Gemma 3 does not have
        keys.ignore("final_logit_softcapping")
    defaults = {
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": keys.number("rope.global.freq_base", 1e6),
        "rope.scaling.factor": 8.0 if keys.integer("context_length") >= _GEMMA3_SCALED_CONTEXT else 1.0,
    }
    return keys.with_defaults(**defaults)


def _gpt_oss(gguf: GgufModel, keys: Config) -> Settings:
    if "rope.scaling.factor" in keys:  # ollama's files leave the type out
        keys = keys.with_defaults(**{"rope.scaling.type": "yarn"})
    if keys.values.get("rope.scaling.type") == "yarn":  # older files leave out what every published gpt-oss has
        keys = keys.with_defaults(**{"rope.scaling.yarn_truncate": False})
    settings = _grouped_query_decoder(gguf, keys, "gpt_oss") | _softmax_experts(keys, "num_local_experts")
    keys.require(**{"rope.freq_base_swa": settings["rope_parameters"]["rope_theta"]})
    return settings | {
        "intermediate_size": keys.integer("expert_feed_forward_length", settings["intermediate_size"]),
        "sliding_window": keys.integer("attention.sliding_window"),
        "layer_types": _sliding_layer_types(keys, period=2),
    }


def _glm4_moe(gguf: GgufModel, keys: Config) -> Settings:
    settings = _grouped_query_decoder(gguf, keys, "glm4_moe") | _sigmoid_experts(keys, gating=_SIGMOID_GATING)
    settings["use_qk_norm"] = any(tensor.name == "blk.0.attn_q_norm.weight" for tensor in gguf.tensors)
    return settings


def _deepseek2(gguf: GgufModel, keys: Config) -> Settings:
    """DeepSeek-V3, Kimi K2 and the others with MLA and a sigmoid router."""
    settings = _decoder(gguf, keys, "deepseek_v3")
    is_deepseek_v3 = (
        settings["vocab_size"] == _DEEPSEEK_V3_VOCABULARY and keys.integer("expert_count") == _DEEPSEEK_V3_EXPERTS
    )
    if is_deepseek_v3 and "expert_group_count" not in keys:  # the first files of V3 and R1 leave out its groups
        keys = keys.with_defaults(expert_group_count=8, expert_group_used_count=4)
    is_glm_4_7_flash = (
        settings["num_hidden_layers"] in _GLM_4_7_FLASH_LAYERS and settings["vocab_size"] == _GLM_4_7_FLASH_VOCABULARY
    )
    settings |= _sigmoid_experts(keys, gating=_SIGMOID_GATING if is_glm_4_7_flash else _SOFTMAX_GATING)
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


def _decoder(gguf: GgufModel, keys: Config, model_type: str) -> Settings:
    """Returns the settings that every architecture has."""
    keys.require(**{"attention.causal": True})
    shapes = {tensor.name: tensor.shape for tensor in gguf.tensors}
    if not shapes.get("token_embd.weight"):
        raise CheckpointError(f"{gguf.name} has no matrix token_embd.weight.")
    return {
        "model_type": model_type,
        "vocab_size": shapes["token_embd.weight"][0],
        "hidden_size": keys.integer("embedding_length"),
        "intermediate_size": keys.integer("feed_forward_length", 0) or None,  # an MoE may have no dense MLP
        "num_hidden_layers": _num_layers(keys),
        "num_nextn_predict_layers": keys.integer("nextn_predict_layers", 0),
        "num_attention_heads": keys.integer("attention.head_count"),
        "max_position_embeddings": keys.integer("context_length"),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "rope_parameters": read_rope(gguf, keys),
        "tie_word_embeddings": "output.weight" not in shapes,
    }


def _grouped_query_decoder(gguf: GgufModel, keys: Config, model_type: str) -> Settings:
    """Returns the settings that every architecture without MLA has."""
    settings = _decoder(gguf, keys, model_type)
    num_heads = settings["num_attention_heads"]
    head_dim = keys.integer("attention.key_length", max(1, settings["hidden_size"] // num_heads))
    keys.require(**{"attention.value_length": head_dim})
    settings["rope_parameters"]["partial_rotary_factor"] = rotary_fraction(keys, head_dim)
    return settings | {"head_dim": head_dim, "num_key_value_heads": keys.integer("attention.head_count_kv", num_heads)}


def _num_layers(keys: Config) -> int:
    """Returns the number of layers, without those for multi-token prediction, which GGUF counts too."""
    blocks = keys.integer("block_count", most=_MAX_LAYERS)
    return blocks - keys.integer("nextn_predict_layers", 0, most=blocks - 1)


def _softmax_experts(keys: Config, count_name: str, *, renormalize: bool = True) -> Settings:
    """Returns the settings of an MoE with a softmax router. `count_name` is the family's for the number of experts."""
    keys.require(
        expert_gating_func=_SOFTMAX_GATING, expert_weights_scale=1, expert_group_count=1, expert_group_used_count=1
    )
    renormalize = keys.flag("norm_top_k_prob", renormalize)  # ollama's name for it
    return {
        count_name: keys.integer("expert_count"),
        "num_experts_per_tok": keys.integer("expert_used_count"),
        "norm_topk_prob": keys.flag("expert_weights_norm", renormalize),
    }


def _sigmoid_experts(keys: Config, *, gating: int) -> Settings:
    """Returns the settings of DeepSeek-V3's MoE. `gating` is the function of a file that states none."""
    if keys.integer("expert_gating_func", gating) != _SIGMOID_GATING:
        raise CheckpointError(
            f"{keys.name}: expert_gating_func is not {_SIGMOID_GATING}, the sigmoid router of DeepSeek-V3. "
            "Others, such as DeepSeek-V2's softmax router, are not supported."
        )
    groups = keys.integer("expert_group_count", 1)
    return {
        "first_k_dense_replace": keys.integer("leading_dense_block_count", 0),
        "n_routed_experts": keys.integer("expert_count"),
        "n_shared_experts": keys.integer("expert_shared_count", 0),
        "num_experts_per_tok": keys.integer("expert_used_count"),
        "moe_intermediate_size": keys.integer("expert_feed_forward_length"),
        "n_group": groups,
        "topk_group": keys.integer("expert_group_used_count", groups),
        "routed_scaling_factor": keys.number("expert_weights_scale", 1.0),
        "norm_topk_prob": keys.flag("expert_weights_norm"),
    }


def _sliding_layer_types(keys: Config, *, period: int) -> list[str]:
    """Returns `layer_types` for a pattern of sliding windows, which is either a period or a flag for each layer."""
    key = "attention.sliding_window_pattern"
    if not isinstance(keys.values.get(key), list):
        period = keys.integer(key, period)
        keys = keys.with_values(**{key: None})
    return _layer_types(keys, key, period=period, other="sliding_attention")


def _layer_types(keys: Config, flags_key: str, *, period: int, other: str) -> list[str]:
    """Returns `layer_types`. The array `flags_key` marks the layers of the `other` type.

    Without that array, the last of every `period` layers has full attention.
    """
    num_layers = _num_layers(keys)
    flags = keys.list_of(flags_key, bool) or [(layer + 1) % period != 0 for layer in range(num_layers)]
    if len(flags) < num_layers:
        raise keys.unsupported(flags_key, f"It must have an item for each of the {num_layers} layers.")
    return [other if flag else "full_attention" for flag in flags[:num_layers]]


ARCHITECTURES: dict[str, Callable[[GgufModel, Config], Settings]] = {
    "deepseek2": _deepseek2,
    "gemma3": _gemma3,
    "glm4moe": _glm4_moe,
    "gpt-oss": _gpt_oss,
    "gptoss": _gpt_oss,  # ollama's name
    "granite": _granite,
    "granitemoe": _granite,
    "llama": _llama,
    "olmoe": _olmoe,
    "phi3": _phi3,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5_moe,
    "qwen3moe": _qwen3_moe,
}
"""For each `general.architecture`, the function that reads its settings."""
