"""Reads the settings of GGUF's Gemma architectures."""

from tightfit.checkpoint.config import Config
from tightfit.checkpoint.conventions import CONVENTIONS_KEY
from tightfit.checkpoint.gguf.architecture_rope import fraction_of
from tightfit.checkpoint.gguf.common_settings import (
    Settings,
    decoder,
    grouped_query_decoder,
    per_layer,
    sliding_layer_types,
)
from tightfit.checkpoint.gguf.model_files import GgufModel
from tightfit.errors import CheckpointError

_GEMMA2_27B_LAYERS = 46
_GEMMA3_27B_LAYERS = 62
_GEMMA3_SCALED_CONTEXT = 131072
_HUGE = 1e20


def gemma2(gguf: GgufModel, keys: Config) -> Settings:
    settings = grouped_query_decoder(gguf, keys, "gemma2")
    keys.require(**{"rope.freq_base_swa": settings["rope_parameters"]["rope_theta"]})
    return settings | {
        "sliding_window": keys.integer("attention.sliding_window", 4096),
        "layer_types": sliding_layer_types(keys, period=2),
        "query_pre_attn_scalar": _query_scalar(settings, layers_of_27b=_GEMMA2_27B_LAYERS),
        "attn_logit_softcapping": keys.number("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": keys.number("final_logit_softcapping", 30.0),
        CONVENTIONS_KEY: {"norms_include_one": True},
    }


def gemma3(gguf: GgufModel, keys: Config) -> Settings:
    keys = _with_ollama_gemma3_defaults(gguf, keys)
    settings = grouped_query_decoder(gguf, keys, "gemma3_text")
    window = keys.integer("attention.sliding_window", 0)
    sliding_theta = keys.number("rope.freq_base_swa", keys.number("rope.local.freq_base", 10000.0))
    return settings | {
        "sliding_window": window,
        "layer_types": sliding_layer_types(keys, period=6 if window else 1),
        "rope_parameters": {
            "full_attention": settings["rope_parameters"],
            "sliding_attention": {"rope_theta": sliding_theta},
        },
        "query_pre_attn_scalar": _query_scalar(settings, layers_of_27b=_GEMMA3_27B_LAYERS),
        CONVENTIONS_KEY: {"norms_include_one": True},
    }


def gemma4(gguf: GgufModel, keys: Config) -> Settings:
    layer_types = sliding_layer_types(keys, period=6)
    widths = per_layer(gguf, "feed_forward_length")
    settings = decoder(gguf, keys.with_values(feed_forward_length=widths[0]), "gemma4_text")
    shared_layers = keys.integer("attention.shared_kv_layers", 0, most=len(widths) - 1)
    borrowers_widen = len(set(widths)) > 1
    doubled = [widths[0]] * (len(widths) - shared_layers) + [2 * widths[0]] * shared_layers
    if borrowers_widen and widths != doubled:
        raise keys.unsupported("feed_forward_length", "Only the layers that share KV may differ, by twice the width.")

    settings |= _gemma4_heads(gguf, keys, layer_types) | {
        "layer_types": layer_types,
        "sliding_window": keys.integer("attention.sliding_window"),
        "rope_parameters": _gemma4_rope(keys, settings["rope_parameters"]),
        "num_kv_shared_layers": shared_layers,
        "use_double_wide_mlp": borrowers_widen,
        "hidden_size_per_layer_input": keys.integer("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": settings["vocab_size"],
    }
    if "final_logit_softcapping" in keys:
        settings["final_logit_softcapping"] = keys.number("final_logit_softcapping")
    if "expert_count" in keys:
        settings |= {
            "enable_moe_block": True,
            "num_experts": keys.integer("expert_count"),
            "top_k_experts": keys.integer("expert_used_count"),
            "moe_intermediate_size": keys.integer("expert_feed_forward_length"),
        }
    return settings


def _gemma4_heads(gguf: GgufModel, keys: Config, layer_types: list[str]) -> Settings:
    """Returns the sizes of the heads, which depend on a layer's type. The tensors show whether keys serve as values."""
    full_dim = keys.integer("attention.key_length")
    sliding_dim = keys.integer("attention.key_length_swa")
    for suffix, head_dim in (("", full_dim), ("_swa", sliding_dim)):
        keys.require(**{f"attention.value_length{suffix}": head_dim, f"rope.dimension_count{suffix}": head_dim})
    keys.ignore("attention.head_count_kv")
    kv_heads = per_layer(gguf, "attention.head_count_kv")
    names = {tensor.name for tensor in gguf.tensors}
    full_layers = [layer for layer, kind in enumerate(layer_types) if kind == "full_attention"]
    return {
        "head_dim": sliding_dim,
        "num_key_value_heads": kv_heads[0],
        "attention_k_eq_v": not any(f"blk.{layer}.attn_v.weight" in names for layer in full_layers),
        "per_layer_config": {
            str(layer): {"head_dim": full_dim if layer in full_layers else sliding_dim, "num_key_value_heads": heads}
            for layer, heads in enumerate(kv_heads)
        },
    }


def _gemma4_rope(keys: Config, rope: Settings) -> Settings:
    """Returns each layer type's RoPE. In the full layers, a pair that is not rotated has a huge frequency divisor."""
    divisors = rope.pop("frequency_divisors", [])
    rotated = divisors.count(1.0)
    if rope["rope_type"] != "default" or not rotated or any(divisor < _HUGE for divisor in divisors[rotated:]):
        raise CheckpointError(f"{keys.name}: rope_freqs.weight does not describe Gemma 4's proportional RoPE.")
    fraction = fraction_of(rotated, len(divisors))
    return {
        "full_attention": {**rope, "rope_type": "proportional", "partial_rotary_factor": fraction},
        "sliding_attention": {"rope_theta": keys.number("rope.freq_base_swa", 10000.0)},
    }


def _query_scalar(settings: Settings, *, layers_of_27b: int) -> int:
    """Returns `query_pre_attn_scalar`, which no file states. It is the head size, except in the models of 27B."""
    if settings["num_hidden_layers"] == layers_of_27b:
        return int(settings["hidden_size"] // settings["num_attention_heads"])
    return int(settings["head_dim"])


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
