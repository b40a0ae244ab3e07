"""Parses the keys and values of a GGUF header. Long arrays are only located, to be read when they are needed."""

from collections import deque
from typing import Any, NamedTuple

import numpy as np

from tightfit.checkpoint.gguf.field_reader import FieldReader
from tightfit.sizes import MB, format_size

_STRING = 8
_ARRAY = 9
_NUMBER_DTYPES: dict[int, np.dtype[Any]] = {
    0: np.dtype("u1"),
    1: np.dtype("i1"),
    2: np.dtype("<u2"),
    3: np.dtype("<i2"),
    4: np.dtype("<u4"),
    5: np.dtype("<i4"),
    6: np.dtype("<f4"),
    7: np.dtype(bool),
    10: np.dtype("<u8"),
    11: np.dtype("<i8"),
    12: np.dtype("<f8"),
}

_MAX_KEY_BYTES = 512
_MAX_SHORT_ARRAY_LENGTH = 1024
_MAX_ARRAY_LENGTH = 1 << 22
_MAX_KEPT_BYTES = 4 * MB
_BYTES_PER_KEPT_ITEM = 64  # roughly what Python takes for an item of a list
# These hold a whole second tokenizer as one string. llama.cpp does not read them either.
_SKIPPED_KEYS = ("tokenizer.huggingface.json", "tokenizer.rwkv.world")


class ArrayLocation(NamedTuple):
    """Where an array's items lie in the file. Without a `dtype`, they are strings."""

    dtype: np.dtype[Any] | None
    length: int
    start: int
    stop: int


class MetadataParser:
    """Collects a header's `values`, which are its scalars and short arrays, and the location of all its `arrays`."""

    def __init__(self, reader: FieldReader) -> None:
        self.values: dict[str, Any] = {}
        self.arrays: dict[str, ArrayLocation] = {}
        self._reader = reader
        self._kept_bytes = 0

    def read_entry(self) -> None:
        """Reads the next key and its value."""
        reader = self._reader
        key = read_name(reader, "a metadata key", _MAX_KEY_BYTES)
        if key in self.values or key in self.arrays:
            raise reader.damaged(f"it has the key {key} twice")
        value_type = reader.uint32()
        if value_type == _ARRAY:
            self._read_array(key)
        elif value_type != _STRING:
            self.values[key] = self._read_numbers(self._dtype(key, value_type), 1)[0]
        elif key in _SKIPPED_KEYS:
            reader.skip(reader.uint64())
        else:
            self.values[key] = self._read_text(key)

    def _read_array(self, key: str) -> None:
        reader = self._reader
        item_type = reader.uint32()
        dtype = None if item_type == _STRING else self._dtype(key, item_type)
        length = reader.uint64()
        if length > _MAX_ARRAY_LENGTH:
            raise reader.damaged(f"it claims {length:,} items for {key}")

        start = reader.position
        if length <= _MAX_SHORT_ARRAY_LENGTH:
            self._count_kept(length * _BYTES_PER_KEPT_ITEM)
            if dtype is None:
                self.values[key] = [self._read_text(key) for _ in range(length)]
            else:
                self.values[key] = self._read_numbers(dtype, length)
        elif dtype is None:
            deque(reader.strings(length, key), maxlen=0)
        else:
            reader.skip(length * dtype.itemsize)
        self.arrays[key] = ArrayLocation(dtype=dtype, length=length, start=start, stop=reader.position)

    def _read_text(self, key: str) -> str:
        text = self._reader.string(key, _MAX_KEPT_BYTES)
        self._count_kept(len(text))
        return text.decode(errors="replace")

    def _read_numbers(self, dtype: np.dtype[Any], count: int) -> list[Any]:
        """Reads numbers as Python's. A float32 becomes its shortest decimal, which is what config.json had."""
        numbers = np.frombuffer(self._reader.read(count * dtype.itemsize), dtype)
        if dtype == np.float32:
            return [float(str(number)) for number in numbers]
        return list(numbers.tolist())

    def _dtype(self, key: str, value_type: int) -> np.dtype[Any]:
        if value_type not in _NUMBER_DTYPES:
            raise self._reader.damaged(f"{key} has the unknown value type {value_type}")
        return _NUMBER_DTYPES[value_type]

    def _count_kept(self, size: int) -> None:
        self._kept_bytes += size
        if self._kept_bytes > _MAX_KEPT_BYTES:
            raise self._reader.damaged(f"it has more than {format_size(_MAX_KEPT_BYTES)} of settings")


def read_name(reader: FieldReader, what: str, max_bytes: int) -> str:
    """Reads a key or a tensor's name, which must be safe to print. `what` says which, for an error."""
    name = reader.string(what, max_bytes).decode(errors="surrogateescape")
    if not name or not name.isprintable():
        raise reader.damaged(f"{name!r:.80} is not valid as {what}")
    return name
