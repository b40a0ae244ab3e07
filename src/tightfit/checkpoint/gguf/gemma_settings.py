"""Reads the settings of GGUF's Gemma architectures."""

from tightfit.checkpoint.config import Config
from tightfit.checkpoint.conventions import CONVENTIONS_KEY
from tightfit.checkpoint.gguf.common_settings import (
    Settings,
    grouped_query_decoder,
    sliding_layer_types,
)
from tightfit.checkpoint.gguf.model_files import GgufModel

_GEMMA3_27B_LAYERS = 62
_GEMMA3_SCALED_CONTEXT = 131072


def gemma3(gguf: GgufModel, keys: Config) -> Settings:
    keys = _with_ollama_gemma3_defaults(gguf, keys)
    settings = grouped_query_decoder(gguf, keys, "gemma3_text")
    window = keys.integer("attention.sliding_window", 0)
    sliding_theta = keys.number("rope.freq_base_swa", keys.number("rope.local.freq_base", 10000.0))
    query_scalar = settings["head_dim"]
    if settings["num_hidden_layers"] == _GEMMA3_27B_LAYERS:
        query_scalar = settings["hidden_size"] // settings["num_attention_heads"]
    return settings | {
        "sliding_window": window,
        "layer_types": sliding_layer_types(keys, period=6 if window else 1),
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
