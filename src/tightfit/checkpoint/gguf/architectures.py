"""Translates a GGUF model's metadata and tensor names into those of transformers."""

import re

from tightfit.checkpoint.config import Config
from tightfit.checkpoint.gguf.model_files import GgufModel
from tightfit.checkpoint.safetensors import TensorInfo

_MODULES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


def translate(gguf: GgufModel) -> tuple[Config, list[TensorInfo]]:
    """Returns a config as transformers would have it, and the tensors under their canonical names."""
    metadata = gguf.metadata
    metadata.require(**{"general.architecture": "llama"})
    tensors = [tensor._replace(name=_canonical_name(tensor.name)) for tensor in gguf.tensors]
    heads = metadata.integer("llama.attention.head_count")
    values = {
        "model_type": "llama",
        "vocab_size": metadata.integer("llama.vocab_size", gguf.array_length("tokenizer.ggml.tokens")),
        "hidden_size": metadata.integer("llama.embedding_length"),
        "intermediate_size": metadata.integer("llama.feed_forward_length"),
        "num_hidden_layers": metadata.integer("llama.block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": metadata.integer("llama.attention.head_count_kv", heads),
        "max_position_embeddings": metadata.integer("llama.context_length"),
        "rms_norm_eps": metadata.number("llama.attention.layer_norm_rms_epsilon"),
        "rope_theta": metadata.number("llama.rope.freq_base", 10000),
        "tie_word_embeddings": all(tensor.name != "lm_head.weight" for tensor in tensors),
    }
    return Config(values, gguf.name), tensors


def _canonical_name(name: str) -> str:
    match = re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)", name)
    if not match or match[2] not in _MODULES:
        return name
    layer, module, kind = match.groups()
    prefix = f"model.layers.{layer}." if layer else ""
    return f"{prefix}{_MODULES[module]}.{kind}"
