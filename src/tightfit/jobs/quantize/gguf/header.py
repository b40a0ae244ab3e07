"""Writes the headers of a GGUF file or of its splits. They are written first, so the data can follow in any order."""

import struct
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from tightfit.checkpoint.gguf.header import MAGIC
from tightfit.checkpoint.gguf.tensor_types import TENSOR_TYPES, TYPES_BY_NAME
from tightfit.sizes import MB, round_up

MAX_FILE_BYTES = 50_000 * MB
"""The size above which a model is split. It is the Hub's customary limit for one file."""

ValueType = Literal[
    "uint8", "int8", "uint16", "int16", "uint32", "int32", "float32", "bool", "string", "uint64", "int64", "float64"
]
# Apart from `string`, these are also numpy's names for the types.
_VALUE_TYPE_IDS: dict[ValueType, int] = {
    "uint8": 0,
    "int8": 1,
    "uint16": 2,
    "int16": 3,
    "uint32": 4,
    "int32": 5,
    "float32": 6,
    "bool": 7,
    "string": 8,
    "uint64": 10,
    "int64": 11,
    "float64": 12,
}
_ARRAY_TYPE_ID = 9
_TENSOR_TYPE_IDS = {tensor_type.name: type_id for type_id, tensor_type in TENSOR_TYPES.items()}

_VERSION = 3
_ALIGNMENT = 32  # the default, so `general.alignment` is left out
_STRINGS_PER_CHUNK = 8192


class PackedStrings:
    """A long array of strings, encoded as GGUF stores it and then compressed.

    A vocabulary is read before a job is planned and written after, and a list would take 15 times the memory.
    """

    def __init__(self, strings: Iterable[bytes]) -> None:
        self.count = 0
        self.encoded_bytes = 0
        self._chunks: list[bytes] = []
        remaining = iter(strings)
        while chunk := [_encode_string(string) for string in islice(remaining, _STRINGS_PER_CHUNK)]:
            data = b"".join(chunk)
            self.count += len(chunk)
            self.encoded_bytes += len(data)
            self._chunks.append(zlib.compress(data, level=1))

    @property
    def resident_bytes(self) -> int:
        return sum(map(len, self._chunks))

    def encoded_chunks(self) -> Iterator[bytes]:
        return map(zlib.decompress, self._chunks)


class MetadataValue(NamedTuple):
    """A value with its type, which llama.cpp checks. For an array, `type` is that of the items."""

    type: ValueType
    value: str | int | float | Sequence[Any] | NDArray[Any] | PackedStrings


Metadata = dict[str, MetadataValue]


class TensorEntry(NamedTuple):
    """A tensor of a GGUF file. `dtype` is a name such as F32 or Q4_K, and `shape` is in numpy's order."""

    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        """The bytes of its data, without padding."""
        return TYPES_BY_NAME[self.dtype].size(self.shape)


class _DataLocation(NamedTuple):
    """Where in the output a tensor's data lies."""

    path: Path
    offset: int
    size: int


class TensorFiles:
    """GGUF files at their full size, any part of whose tensors can be written at any time."""

    def __init__(self, paths: list[Path], locations: Mapping[str, _DataLocation]) -> None:
        self.paths = paths
        self._locations = locations

    def write(self, name: str, offset: int, data: bytes | memoryview | NDArray[Any]) -> None:
        """Writes `data` at a byte offset within a tensor."""
        location = self._locations[name]
        view = np.ascontiguousarray(data).data if isinstance(data, np.ndarray) else memoryview(data)
        if offset < 0 or offset + view.nbytes > location.size:
            raise ValueError(f"{view.nbytes} bytes at {offset} lie outside the {location.size} bytes of {name}")
        with location.path.open("r+b") as file:
            file.seek(location.offset + offset)
            file.write(view)


class _Split:
    """The contents of one file."""

    def __init__(self, metadata: Metadata, entries: Sequence[TensorEntry]) -> None:
        self._metadata = metadata
        self._entries = entries
        header_bytes = sum(map(_part_bytes, self._header_parts()))
        self._data_start = round_up(header_bytes, _ALIGNMENT)
        self.file_bytes = self._data_start + sum(map(_padded_size, entries))

    def create(self, path: Path) -> dict[str, _DataLocation]:
        """Writes the header and gives the file its full size. Returns where each tensor's data belongs."""
        path.touch()
        with path.open("r+b") as file:
            file.writelines(self.header_chunks())
            file.write(bytes(self._data_start - file.tell()))
            file.truncate(self.file_bytes)
        return {
            entry.name: _DataLocation(path, self._data_start + offset, entry.size) for entry, offset in self._offsets()
        }

    def header_chunks(self) -> Iterator[bytes]:
        for part in self._header_parts():
            yield from part.encoded_chunks() if isinstance(part, PackedStrings) else [part]

    def _offsets(self) -> Iterator[tuple[TensorEntry, int]]:
        offset = 0
        for entry in self._entries:
            yield entry, offset
            offset += _padded_size(entry)

    def _header_parts(self) -> Iterator[bytes | PackedStrings]:
        yield MAGIC + struct.pack("<IQQ", _VERSION, len(self._entries), len(self._metadata))
        for key, value in self._metadata.items():
            yield _encode_string(key.encode())
            yield from _encode_value(value)
        for entry, offset in self._offsets():
            yield _encode_tensor(entry, offset)


class GgufSplits:
    """The files that hold a model: one, or if it is large, splits that are named and numbered as llama.cpp's are."""

    def __init__(self, file_name: str, metadata: Metadata, entries: Sequence[TensorEntry]) -> None:
        """The tensors stay in the order of `entries`. Nothing is written yet."""
        whole = _Split(metadata, entries)
        groups = [entries] if whole.file_bytes <= MAX_FILE_BYTES else _group_into_splits(metadata, entries)
        if len(groups) == 1:
            self._splits = {file_name: whole}
        else:
            self._splits = {}
            for number, group in enumerate(groups):
                position = _split_position(number, split_count=len(groups), tensor_count=len(entries))
                name = f"{Path(file_name).stem}-{number + 1:05}-of-{len(groups):05}.gguf"
                self._splits[name] = _Split(metadata | position if number == 0 else position, group)
        self.files = list(self._splits)
        self.total_bytes = sum(split.file_bytes for split in self._splits.values())

    def create(self, folder: Path) -> TensorFiles:
        """Creates the files at their full size. Data that a stopped job wrote to them is kept."""
        locations: dict[str, _DataLocation] = {}
        for file, split in self._splits.items():
            locations |= split.create(folder / file)
        return TensorFiles([folder / file for file in self.files], locations)


def fingerprint(metadata: Metadata) -> str:
    """Returns a hash of the metadata. Its size decides where the data lies, so a job resumes only with the same."""
    digest = xxhash.xxh3_128()
    for chunk in _Split(metadata, []).header_chunks():
        digest.update(chunk)
    return digest.hexdigest()


def resident_bytes(metadata: Metadata) -> int:
    """Returns the memory that the metadata's long arrays hold."""
    values = [value for _, value in metadata.values()]
    packed_bytes = sum(value.resident_bytes for value in values if isinstance(value, PackedStrings))
    return packed_bytes + sum(value.nbytes for value in values if isinstance(value, np.ndarray))


def _group_into_splits(metadata: Metadata, entries: Sequence[TensorEntry]) -> list[Sequence[TensorEntry]]:
    """Fills each file up to `MAX_FILE_BYTES`. A tensor that is larger than that gets a file of its own."""
    position = _split_position(0, split_count=0, tensor_count=0)
    groups: list[list[TensorEntry]] = [[]]
    used_bytes = _Split(metadata | position, []).file_bytes
    for entry in entries:
        size = round_up(len(_encode_tensor(entry, offset=0)), _ALIGNMENT) + _padded_size(entry)
        if groups[-1] and used_bytes + size > MAX_FILE_BYTES:
            groups.append([])
            used_bytes = _Split(position, []).file_bytes
        groups[-1].append(entry)
        used_bytes += size
    return list(groups)


def _split_position(number: int, *, split_count: int, tensor_count: int) -> Metadata:
    return {
        "split.no": MetadataValue("uint16", number),
        "split.count": MetadataValue("uint16", split_count),
        "split.tensors.count": MetadataValue("int32", tensor_count),
    }


def _padded_size(entry: TensorEntry) -> int:
    return round_up(entry.size, _ALIGNMENT)


def _part_bytes(part: bytes | PackedStrings) -> int:
    return part.encoded_bytes if isinstance(part, PackedStrings) else len(part)


def _encode_string(text: bytes) -> bytes:
    return len(text).to_bytes(8, "little") + text


def _encode_value(typed_value: MetadataValue) -> Iterator[bytes | PackedStrings]:
    value_type, value = typed_value
    type_id = _VALUE_TYPE_IDS[value_type]
    if isinstance(value, PackedStrings):
        yield struct.pack("<IIQ", _ARRAY_TYPE_ID, type_id, value.count)
        yield value
        return

    items: Sequence[Any] | NDArray[Any]
    if isinstance(value, str | int | float | np.generic):
        items = [value]
        yield struct.pack("<I", type_id)
    else:
        items = value
        yield struct.pack("<IIQ", _ARRAY_TYPE_ID, type_id, len(items))
    if value_type == "string":
        yield b"".join(_encode_string(item.encode()) for item in items)
    else:
        yield np.asarray(items, np.dtype(value_type).newbyteorder("<")).tobytes()


def _encode_tensor(entry: TensorEntry, offset: int) -> bytes:
    """Encodes a tensor's description. Its offset counts from the start of the data."""
    block_weights = TYPES_BY_NAME[entry.dtype].block_weights
    if entry.shape[-1] % block_weights:
        raise ValueError(f"{entry.name} has rows of {entry.shape[-1]}, but {entry.dtype} has blocks of {block_weights}")
    rank = len(entry.shape)
    fields = struct.pack(f"<I{rank}QIQ", rank, *reversed(entry.shape), _TENSOR_TYPE_IDS[entry.dtype], offset)
    return _encode_string(entry.name.encode()) + fields
