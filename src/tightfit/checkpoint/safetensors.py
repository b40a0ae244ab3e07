"""Safetensors headers: eight bytes of little-endian length, then JSON whose offsets count from its own end."""

import json
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tightfit.checkpoint.config import parse_object, refuse_lfs_pointer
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
_LARGEST_HEADER = 100 * MB
_LONGEST_NAME = 512
_LARGEST_NUMBER = 1 << 62


class TensorInfo(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    extent: Extent


Kind = tuple[str, tuple[int, ...]]
"""A dtype and a shape."""


class SafetensorsHeader(NamedTuple):
    """A file's tensors, in arrays."""

    names: list[str]
    records: NDArray[np.int64]
    """For each: the number of its kind, its offset in the file and its size."""


def read_header(source: CheckpointSource, file: str) -> bytes:
    """A file's JSON."""
    where = f"{source.name}/{file}"
    size = source.size(file)
    if size is None:
        raise CheckpointError(f"{where} is missing. Download it again.")
    start = source.read_prefix(file, 64)
    refuse_lfs_pointer(start, where)
    length = int.from_bytes(start[:8], "little")
    if length > _LARGEST_HEADER:
        raise CheckpointError(f"{where} is not a safetensors file: it claims a header of {length:,} bytes.")
    if 8 + length > size:
        raise CheckpointError(f"{where} is truncated: it ends inside its header. Download it again.")
    return source.read_prefix(file, 8 + length)[8:]


def parse_header(source: CheckpointSource, file: str, text: bytes, kinds: dict[Kind, int]) -> SafetensorsHeader:
    """The tensors of a file, checked against each other and against its size. New kinds are added to `kinds`."""
    where, size = f"{source.name}/{file}", source.size(file) or 0
    header = parse_object(text, f"The header of {where}")
    header.pop("__metadata__", None)
    names, records = list(header), _records(header, kinds, where)
    records[:, 1] += 8 + len(text)
    filled = np.flatnonzero(records[:, 2])
    filled = filled[records[filled, 1].argsort(kind="stable")]
    starts, ends = records[filled, 1], records[filled, 1] + records[filled, 2]
    for at in np.flatnonzero(starts[1:] < ends[:-1])[:1]:
        raise CheckpointError(f"{where} is damaged: {names[filled[at + 1]]} overlaps {names[filled[at]]}.")
    if (end := int(ends.max(initial=0))) > size:
        raise CheckpointError(f"{where} is truncated: it has {size:,} of {end:,} bytes. Download it again.")
    return SafetensorsHeader(names, records)


def read_tensors(source: CheckpointSource, file: str) -> list[TensorInfo]:
    """Those of a file that stands alone, and so is file 0 of their extents."""
    kinds: dict[Kind, int] = {}
    names, records = parse_header(source, file, read_header(source, file), kinds)
    by_number = list(kinds)
    return [
        TensorInfo(name, by_number[kind][0], by_number[kind][1], Extent(0, offset, size))
        for name, (kind, offset, size) in zip(names, records.tolist(), strict=True)
    ]


def _records(header: dict[str, Any], kinds: dict[Kind, int], where: str) -> NDArray[np.int64]:
    """A header has thousands of tensors of a few kinds, so each kind is checked once."""
    known: dict[Kind, tuple[int, int]] = {}
    numbers: list[int] = []
    for name, entry in header.items():
        try:
            kind, (start, end) = (entry["dtype"], tuple(entry["shape"])), entry["data_offsets"]
            if not (type(start) is type(end) is int and 0 <= start <= end < _LARGEST_NUMBER):
                raise ValueError
            if len(name) > _LONGEST_NAME or not name.isprintable():
                raise ValueError
            number, size = known.get(kind) or known.setdefault(kind, _add_kind(kind, kinds, f"{where}: {name}"))
        except (KeyError, TypeError, ValueError):
            raise CheckpointError(f"{where} is damaged: its entry for {name!r:.120} is not a tensor.") from None
        if size != end - start:
            raise CheckpointError(
                f"{where} is damaged: {name} is {kind[0]} {list(kind[1])}, but has {end - start:,} bytes."
            )
        numbers += (number, start, size)
    return np.array(numbers, np.int64).reshape(-1, 3)


def _add_kind(kind: Kind, kinds: dict[Kind, int], tensor: str) -> tuple[int, int]:
    """Its number, and its size in bytes."""
    dtype, shape = kind
    if len(shape) > 8 or not all(type(size) is int and 0 <= size < _LARGEST_NUMBER for size in shape):
        raise ValueError
    if dtype not in DTYPE_BYTES:
        raise CheckpointError(f"{tensor} has the dtype {dtype!r:.40}, which is not supported.")
    return kinds.setdefault(kind, len(kinds)), math.prod(shape) * DTYPE_BYTES[dtype]


def write_header(tensors: Iterable[tuple[str, str, tuple[int, ...]]]) -> tuple[bytes, dict[str, int]]:
    """The header for these (name, dtype, shape), and each one's offset in the file.

    The data begins on a block boundary. Wider dtypes go first, which aligns every tensor to its own.
    """
    entries: dict[str, Any] = {}
    end = 0
    for name, dtype, shape in sorted(tensors, key=lambda tensor: -DTYPE_BYTES[tensor[1]]):
        start, end = end, end + math.prod(shape) * DTYPE_BYTES[dtype]
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps({"__metadata__": {"format": "pt"}, **entries}, separators=(",", ":")).encode()
    base = round_up(8 + len(text), ALIGNMENT)
    header = (base - 8).to_bytes(8, "little") + text.ljust(base - 8)
    return header, {name: base + entry["data_offsets"][0] for name, entry in entries.items()}
