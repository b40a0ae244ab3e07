"""Writes a stand-in's tensors as sparse safetensors files, with its config and a tokenizer."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import ml_dtypes
import numpy as np

from benchmarks.standin.tensors import Tensor
from benchmarks.standin.tokenizer import write_tokenizer

_DTYPE_ORDER = ["I64", "F32", "I32", "BF16", "F8_E8M0", "F8_E4M3", "I8", "U8"]
_FILLED_DTYPES = {"I64": np.int64, "F32": np.float32, "BF16": ml_dtypes.bfloat16}


def write_checkpoint(
    folder: Path, *, config: Mapping[str, Any], shards: Sequence[Iterable[Tensor]], vocab_size: int
) -> None:
    """Writes a new folder. The metadata of its index has the `touched_size`: the bytes that one token uses."""
    folder.mkdir(parents=True)
    random = np.random.default_rng(0)
    files: dict[str, str] = {}
    total_bytes = 0
    touched_bytes = 0.0
    for number, shard in enumerate(shards, 1):
        tensors = list(shard)
        path = folder / f"model-{number:05}-of-{len(shards):06}.safetensors"
        with path.open("wb") as file:
            write_shard(file, tensors, random)
        files |= {tensor.name: path.name for tensor in tensors}
        total_bytes += sum(tensor.bytes for tensor in tensors)
        touched_bytes += sum(tensor.bytes * tensor.touched_share for tensor in tensors)
    index = {"metadata": {"total_size": total_bytes, "touched_size": round(touched_bytes)}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    write_tokenizer(folder, vocab_size)
    print(f"Wrote {folder}: {len(files):,} tensors, {total_bytes:,} bytes. A token touches {touched_bytes:,.0f}.")


def write_shard(file: BinaryIO, tensors: Sequence[Tensor], random: np.random.Generator) -> None:
    """Writes in the order of safetensors' own writer, which stores an expert's codes far from its scales."""
    header: dict[str, dict[str, Any]] = {}
    size = 0
    for tensor in sorted(tensors, key=lambda tensor: (_DTYPE_ORDER.index(tensor.dtype), tensor.name)):
        offsets = [size, size + tensor.bytes]
        header[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": offsets}
        size += tensor.bytes
    text = json.dumps({"__metadata__": {"format": "pt"}, **header}, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    data_start = file.write(len(text).to_bytes(8, "little") + text)
    file.truncate(data_start + size)

    for tensor in tensors:
        if tensor.fill:
            row_bytes = tensor.bytes // tensor.shape[0]
            for row, values in tensor.fill(random).items():
                file.seek(data_start + header[tensor.name]["data_offsets"][0] + row * row_bytes)
                file.write(values.astype(_FILLED_DTYPES[tensor.dtype]).tobytes())
