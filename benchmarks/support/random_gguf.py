"""Writes a random Q4_0 GGUF file in the shape of a published model, which tightfit and llama.cpp both run."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray
from tokenizers import pre_tokenizers

from benchmarks.support.shapes import BRANCH_GAIN, INT4_STD

BLOCK_WEIGHTS = 32
GGUF_KEYS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "num_hidden_layers": "block_count",
    "intermediate_size": "feed_forward_length",
    "moe_intermediate_size": "expert_feed_forward_length",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
}

_random = np.random.default_rng(0)


def random_q4_0(*shape: int, gain: float) -> NDArray[np.uint8]:
    """Returns the blocks of a matrix that maps inputs of unit size to outputs of about `gain`."""
    *rows, columns = shape
    blocks = (*rows, columns // BLOCK_WEIGHTS)
    std = gain / columns**0.5 / INT4_STD
    scales = (std * _random.standard_normal((*blocks, 1), np.float32)).astype(np.float16)
    codes = _random.integers(1 << 64, size=(*blocks, 2), dtype=np.uint64)
    return np.concatenate([scales.view(np.uint8), codes.view(np.uint8)], axis=-1).reshape(*rows, -1)


def random_tensors(config: dict[str, Any]) -> Iterator[tuple[str, NDArray[Any]]]:
    """Yields each tensor by GGUF's name. Every layer has a copy of the same matrices, and a router of its own."""
    hidden_size = config["hidden_size"]
    head_dim = config["head_dim"]
    q_size = head_dim * config["num_attention_heads"]
    kv_size = head_dim * config["num_key_value_heads"]
    experts = config.get("num_experts")
    mlp_size = config["moe_intermediate_size" if experts else "intermediate_size"]
    stack = [experts] if experts else []
    suffix = "_exps" if experts else ""
    layer_tensors: dict[str, NDArray[Any]] = {
        "attn_q": random_q4_0(q_size, hidden_size, gain=1),
        "attn_k": random_q4_0(kv_size, hidden_size, gain=1),
        "attn_v": random_q4_0(kv_size, hidden_size, gain=1),
        "attn_output": random_q4_0(hidden_size, q_size, gain=BRANCH_GAIN),
        f"ffn_gate{suffix}": random_q4_0(*stack, mlp_size, hidden_size, gain=1),
        f"ffn_up{suffix}": random_q4_0(*stack, mlp_size, hidden_size, gain=1),
        f"ffn_down{suffix}": random_q4_0(*stack, hidden_size, mlp_size, gain=BRANCH_GAIN),
        "attn_norm": np.ones(hidden_size, np.float32),
        "ffn_norm": np.ones(hidden_size, np.float32),
        "attn_q_norm": np.ones(head_dim, np.float32),
        "attn_k_norm": np.ones(head_dim, np.float32),
    }

    yield "token_embd", random_q4_0(config["vocab_size"], hidden_size, gain=hidden_size**0.5)
    yield "output", random_q4_0(config["vocab_size"], hidden_size, gain=2)
    yield "output_norm", np.ones(hidden_size, np.float32)
    for layer in range(config["num_hidden_layers"]):
        for name, tensor in layer_tensors.items():
            yield f"blk.{layer}.{name}", tensor
        if experts:
            router = _random.standard_normal((experts, hidden_size), np.float32) / hidden_size**0.5
            yield f"blk.{layer}.ffn_gate_inp", router


def add_tokenizer(writer: gguf.GGUFWriter, *, vocab_size: int) -> None:
    """Adds a vocabulary of single bytes and one merge, and fills it up with unused tokens."""
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab", "<|endoftext|>"]
    unused = range(len(tokens), vocab_size)
    types = [gguf.TokenType.NORMAL] * (len(tokens) - 1) + [gguf.TokenType.CONTROL]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(tokens + [f"[PAD{token_id}]" for token_id in unused])
    writer.add_token_types(types + [gguf.TokenType.UNUSED] * len(unused))
    writer.add_token_merges(["a b"])
    writer.add_eos_token_id(len(tokens) - 1)


def write_gguf(path: Path, config: dict[str, Any]) -> Path:
    """Writes the file, unless it is there."""
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    architecture = config["model_type"].replace("_", "")
    unfinished = path.with_suffix(".partial")
    writer = gguf.GGUFWriter(unfinished, architecture)
    for setting, key in GGUF_KEYS.items():
        if setting in config:
            writer.add_uint32(f"{architecture}.{key}", config[setting])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(1e-6)
    add_tokenizer(writer, vocab_size=config["vocab_size"])
    for name, tensor in random_tensors(config):
        block_type = gguf.GGMLQuantizationType.Q4_0 if tensor.dtype == np.uint8 else None
        writer.add_tensor(f"{name}.weight", tensor, raw_dtype=block_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return unfinished.rename(path)
