"""Writes GGUF files with the `gguf` package, which is independent of tightfit's parser."""

from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np


class Blocks(NamedTuple):
    """A tensor that is already encoded. `data` is uint8, and its last axis is a row's bytes."""

    type: str
    data: np.ndarray


def decode_blocks(type, data):
    """Returns the floats that the `gguf` package makes of blocks. Random ones may hold infinities and NaNs."""
    with np.errstate(all="ignore"):
        return gguf.quants.dequantize(data, gguf.GGMLQuantizationType[type.upper()])


def quantized(values, type_name):
    """Encodes floats in a type for which the `gguf` package has an encoder, such as BF16, Q8_0 or Q4_0."""
    data = gguf.quants.quantize(np.asarray(values, np.float32), gguf.GGMLQuantizationType[type_name])
    return Blocks(type_name, data.view(np.uint8))


def write_gguf(path, architecture, metadata, tensors, *, alignment=None, tensors_per_split=0, big_endian=False):
    """Writes a GGUF file, and returns its path, or that of its first split.

    `metadata` maps whole keys to values. An int becomes uint32 (int32 in an array), and a float becomes float32.
    `tensors` maps GGUF's names to numpy arrays or to `Blocks`.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    endianess = gguf.GGUFEndian.BIG if big_endian else gguf.GGUFEndian.LITTLE
    writer = gguf.GGUFWriter(path, architecture, endianess=endianess, split_max_tensors=tensors_per_split)
    if alignment:
        writer.add_custom_alignment(alignment)
    for key, value in metadata.items():
        is_count = type(value) is int and value >= 0
        writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        if isinstance(tensor, Blocks):
            writer.add_tensor(name, tensor.data, raw_dtype=gguf.GGMLQuantizationType[tensor.type])
        else:
            writer.add_tensor(name, np.ascontiguousarray(tensor))
    first = writer.format_shard_names(path)[0]
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return first


def read_gguf(path):
    """Returns the architecture, the other metadata and the tensors of a file of floats, as `write_gguf` takes them."""
    reader = gguf.GGUFReader(path)
    metadata = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    tensors = {tensor.name: np.array(tensor.data) for tensor in reader.tensors}
    return metadata.pop("general.architecture"), metadata, tensors
