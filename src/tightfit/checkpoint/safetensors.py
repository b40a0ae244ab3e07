"""Reads, checks and writes the headers of safetensors files.

A file begins with its header's length in eight little-endian bytes. The header is JSON, and the offsets in it count
from its own end.
"""

import json
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tightfit.checkpoint.config import LFS_PROBE_BYTES, parse_object, refuse_lfs_pointer
from tightfit.checkpoint.source import CheckpointSource
from tightfit.errors import CheckpointError
from tightfit.platform.arena import ALIGNMENT
from tightfit.platform.files import Extent
from tightfit.sizes import MB, round_up

DTYPE_BYTES = {
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0"), 1),
    **dict.fromkeys(("U16", "I16", "F16", "BF16"), 2),
    **dict.fromkeys(("U32", "I32", "F32"), 4),
    **dict.fromkeys(("U64", "I64", "F64", "C64"), 8),
}
_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100 * MB
_MAX_NAME_LENGTH = 512
_MAX_DIMENSIONS = 8
_NUMBER_LIMIT = 1 << 62  # below it, sums of offsets fit an int64


class TensorInfo(NamedTuple):
    """A stored tensor's description, and where its bytes are."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    extent: Extent


TensorKind = tuple[str, tuple[int, ...]]
"""A dtype and a shape. A checkpoint has many tensors of few kinds, so kinds are numbered and stored once."""


class SafetensorsHeader(NamedTuple):
    """One file's tensors, in a compact form."""

    names: list[str]
    records: NDArray[np.int64]
    """[tensors, 3]: the number of each tensor's kind, its offset in the file, and its size in bytes."""


def read_header(source: CheckpointSource, file: str) -> bytes:
    """Reads the JSON text of a file's header, and none of its tensors."""
    location = f"{source.name}/{file}"
    file_size = source.size(file)
    if file_size is None:
        raise CheckpointError(f"{location} is missing. Download it again.")
    start = source.read_range(file, 0, LFS_PROBE_BYTES)
    refuse_lfs_pointer(start, location)
    length = int.from_bytes(start[:_LENGTH_BYTES], "little")
    if length > _MAX_HEADER_BYTES:
        raise CheckpointError(f"{location} is not a safetensors file: it claims a header of {length:,} bytes.")
    if _LENGTH_BYTES + length > file_size:
        raise CheckpointError(f"{location} is truncated: it ends inside its header. Download it again.")
    return source.read_range(file, 0, _LENGTH_BYTES + length)[_LENGTH_BYTES:]


def parse_header(source: CheckpointSource, file: str, text: bytes, kinds: dict[TensorKind, int]) -> SafetensorsHeader:
    """Parses a header, and checks that its tensors neither overlap nor pass the file's end.

    `kinds` maps each kind to its number. Kinds that are new are added to it.
    """
    location = f"{source.name}/{file}"
    file_size = source.size(file) or 0
    header = parse_object(text, f"The header of {location}")
    header.pop("__metadata__", None)
    names = list(header)
    records = _parse_entries(header, kinds, location)
    records[:, 1] += _LENGTH_BYTES + len(text)

    offsets = records[:, 1]
    sizes = records[:, 2]
    nonempty = np.flatnonzero(sizes)
    order = nonempty[offsets[nonempty].argsort(kind="stable")]
    starts = offsets[order]
    ends = starts + sizes[order]
    overlaps = np.flatnonzero(starts[1:] < ends[:-1])
    if len(overlaps):
        earlier, later = order[overlaps[0] : overlaps[0] + 2]
        raise CheckpointError(f"{location} is damaged: {names[later]} overlaps {names[earlier]}.")
    end = int(ends.max(initial=0))
    if end > file_size:
        raise CheckpointError(f"{location} is truncated: it has {file_size:,} of {end:,} bytes. Download it again.")
    return SafetensorsHeader(names, records)


def read_tensors(source: CheckpointSource, file: str) -> list[TensorInfo]:
    """Lists the tensors of a file that is not one of a set of shards. Their extents are in file 0."""
    kinds: dict[TensorKind, int] = {}
    names, records = parse_header(source, file, read_header(source, file), kinds)
    kinds_by_number = list(kinds)
    tensors = []
    for name, (kind, offset, size) in zip(names, records.tolist(), strict=True):
        dtype, shape = kinds_by_number[kind]
        tensors.append(TensorInfo(name, dtype, shape, Extent(0, offset, size)))
    return tensors


def _parse_entries(header: dict[str, Any], kinds: dict[TensorKind, int], location: str) -> NDArray[np.int64]:
    """Checks each entry and returns the records, with offsets that still count from the header's end."""
    checked: dict[TensorKind, tuple[int, int]] = {}  # so that each kind is checked once
    fields: list[int] = []
    for name, entry in header.items():
        try:
            kind = (entry["dtype"], tuple(entry["shape"]))
            start, end = entry["data_offsets"]
            if not (type(start) is type(end) is int and 0 <= start <= end < _NUMBER_LIMIT):
                raise ValueError
            if len(name) > _MAX_NAME_LENGTH or not name.isprintable():
                raise ValueError
            if kind not in checked:
                checked[kind] = _add_kind(kind, kinds, f"{location}: {name}")
        except (KeyError, TypeError, ValueError):
            raise CheckpointError(f"{location} is damaged: its entry for {name!r:.120} is not a tensor.") from None
        number, size = checked[kind]
        if size != end - start:
            dtype, shape = kind
            raise CheckpointError(
                f"{location} is damaged: {name} is {dtype} {list(shape)}, but has {end - start:,} bytes."
            )
        fields += (number, start, size)
    return np.array(fields, np.int64).reshape(-1, 3)


def _add_kind(kind: TensorKind, kinds: dict[TensorKind, int], tensor: str) -> tuple[int, int]:
    """Checks a kind and adds it to `kinds`. Returns its number, and the bytes in a tensor of that kind."""
    dtype, shape = kind
    if len(shape) > _MAX_DIMENSIONS or not all(type(size) is int and 0 <= size < _NUMBER_LIMIT for size in shape):
        raise ValueError
    if dtype not in DTYPE_BYTES:
        raise CheckpointError(f"{tensor} has the dtype {dtype!r:.40}, which is not supported.")
    number = kinds.setdefault(kind, len(kinds))
    return number, math.prod(shape) * DTYPE_BYTES[dtype]


def write_header(tensors: Iterable[tuple[str, str, tuple[int, ...]]]) -> tuple[bytes, dict[str, int]]:
    """Returns the header for tensors given as (name, dtype, shape), and each tensor's offset in the file.

    The header is padded so that the data is aligned for direct reads. Wider dtypes go first, which aligns every tensor
    to the size of its elements.
    """
    entries: dict[str, Any] = {}
    start = 0
    for name, dtype, shape in sorted(tensors, key=lambda tensor: -DTYPE_BYTES[tensor[1]]):
        end = start + math.prod(shape) * DTYPE_BYTES[dtype]
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
        start = end
    text = json.dumps({"__metadata__": {"format": "pt"}, **entries}, separators=(",", ":")).encode()
    data_start = round_up(_LENGTH_BYTES + len(text), ALIGNMENT)
    padded_length = data_start - _LENGTH_BYTES
    header = padded_length.to_bytes(_LENGTH_BYTES, "little") + text.ljust(padded_length)
    return header, {name: data_start + entry["data_offsets"][0] for name, entry in entries.items()}
