"""llama.cpp, for comparison: converts a llama or granitemoe checkpoint to GGUF, and generates from token ids."""

import ctypes
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

_quiet = llama_cpp.llama_log_callback(lambda level, text, data: None)
llama_cpp.llama_log_set(_quiet, None)
llama_cpp.llama_backend_init()


def convert_to_gguf(checkpoint: Path, *, bf16: Path, q4: Path) -> None:
    """Writes the checkpoint as two GGUF files, in BF16 and in Q4_0. They have no tokenizer."""
    import gguf

    config = json.loads((checkpoint / "config.json").read_text())
    family = config["model_type"]
    writer = gguf.GGUFWriter(bf16, family)
    writer.add_tokenizer_model("none")
    integers = {
        "vocab_size": "vocab_size",
        "context_length": "max_position_embeddings",
        "embedding_length": "hidden_size",
        "block_count": "num_hidden_layers",
        "feed_forward_length": "intermediate_size",
        "expert_count": "num_local_experts",
        "expert_used_count": "num_experts_per_tok",
        "attention.head_count": "num_attention_heads",
        "attention.head_count_kv": "num_key_value_heads",
    }
    floats = {
        "attention.layer_norm_rms_epsilon": "rms_norm_eps",
        "attention.scale": "attention_multiplier",
        "rope.freq_base": "rope_theta",
        "embedding_scale": "embedding_multiplier",
        "residual_scale": "residual_multiplier",
        "logit_scale": "logits_scaling",
    }
    for keys, add in ((integers, writer.add_uint32), (floats, writer.add_float32)):
        for gguf_key, config_key in keys.items():
            if config_key in config:
                add(f"{family}.{gguf_key}", config[config_key])
    for name, values in _gguf_tensors(checkpoint, config):
        if values.ndim == 1 or "gate_inp" in name:
            writer.add_tensor(name, values.astype(np.float32))
        else:
            writer.add_tensor(name, values.copy().view(np.uint8), raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0
    partial = q4.with_suffix(".partial")
    if llama_cpp.llama_model_quantize(bytes(bf16), bytes(partial), ctypes.byref(options)):
        raise RuntimeError(f"llama.cpp could not quantize {bf16}")
    partial.rename(q4)


def _gguf_tensors(checkpoint: Path, config: dict[str, Any]) -> Iterator[tuple[str, NDArray[Any]]]:
    """Yields each tensor under its GGUF name, and in llama.cpp's layout."""
    import gguf
    import ml_dtypes  # noqa: F401  (gives numpy a bfloat16)
    from safetensors import safe_open

    architecture = gguf.MODEL_ARCH.GRANITE_MOE if config["model_type"] == "granitemoe" else gguf.MODEL_ARCH.LLAMA
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    half_dim = config["hidden_size"] // config["num_attention_heads"] // 2
    with safe_open(checkpoint / "model.safetensors", "np") as file:
        for key in file.keys():  # noqa: SIM118  (not a dict)
            values = file.get_tensor(key)
            if "input_linear" in key:
                width = config["intermediate_size"]
                block = f"blk.{key.split('.')[2]}"
                yield f"{block}.ffn_gate_exps.weight", values[:, :width]
                yield f"{block}.ffn_up_exps.weight", values[:, width:]
                continue
            if "q_proj" in key or "k_proj" in key:  # llama.cpp's RoPE rotates adjacent dimensions together
                values = values[np.arange(len(values)).reshape(-1, 2, half_dim).transpose(0, 2, 1).ravel()]
            yield names.get_name(key, try_suffixes=(".weight",)), values


class LlamaCpp:
    """A GGUF model in llama.cpp, through its C interface."""

    def __init__(self, path: Path, *, context: int, threads: int) -> None:
        model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        if not model:
            raise RuntimeError(f"llama.cpp could not load {path}")
        options = llama_cpp.llama_context_default_params()
        options.n_ctx = options.n_batch = context
        options.n_threads = options.n_threads_batch = threads
        self._context = llama_cpp.llama_init_from_model(model, options)
        self._vocab_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def generate(self, ids: list[int], count: int) -> Iterator[int]:
        """Yields the greedy continuation of a prompt, from an empty KV cache."""
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), True)
        for _ in range(count):
            tokens = (llama_cpp.llama_token * len(ids))(*ids)
            if llama_cpp.llama_decode(self._context, llama_cpp.llama_batch_get_one(tokens, len(ids))):
                raise RuntimeError("llama.cpp could not decode")
            logits = llama_cpp.llama_get_logits_ith(self._context, -1)
            ids = [int(np.ctypeslib.as_array(logits, (self._vocab_size,)).argmax())]
            yield ids[0]

    def logits(self, ids: list[int], first: int) -> NDArray[np.float32]:
        """Returns the logits of the positions from `first` on, from an empty KV cache."""
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), True)
        tokens = (llama_cpp.llama_token * len(ids))(*ids)
        batch = llama_cpp.llama_batch_get_one(tokens, len(ids))
        batch.logits = (ctypes.c_int8 * len(ids))(*(position >= first for position in range(len(ids))))
        if llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError("llama.cpp could not decode")
        shape = (len(ids) - first, self._vocab_size)
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), shape).copy()

    def close(self) -> None:
        model = llama_cpp.llama_get_model(self._context)
        llama_cpp.llama_free(self._context)
        llama_cpp.llama_model_free(model)
