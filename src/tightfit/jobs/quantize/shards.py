"""Writes safetensors shards. Their headers are written first, so the tensors' data can follow in any order."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tightfit.checkpoint.safetensors import DTYPE_BYTES, write_header
from tightfit.checkpoint.tensor_index import SINGLE_FILE, shard_name
from tightfit.sizes import MB

TensorEntry = tuple[str, str, tuple[int, ...]]
"""A tensor's name, dtype and shape."""

SHARD_BYTES = 5000 * MB


def data_bytes(entries: Iterable[TensorEntry]) -> int:
    return sum(DTYPE_BYTES[dtype] * math.prod(shape) for _, dtype, shape in entries)


def file_bytes(entries: Sequence[TensorEntry]) -> int:
    """Returns the size of a file that holds these tensors, with its header."""
    header, _ = write_header(entries)
    return len(header) + data_bytes(entries)


def split_into_shards(entry_groups: Iterable[Sequence[TensorEntry]]) -> dict[str, list[TensorEntry]]:
    """Returns the tensors of each file, by its name. The tensors of one group stay in one file."""
    shards: list[list[TensorEntry]] = []
    free_bytes = 0
    for entries in entry_groups:
        size = data_bytes(entries)
        if not shards or size > free_bytes:
            shards.append([])
            free_bytes = SHARD_BYTES
        shards[-1] += entries
        free_bytes -= size
    if len(shards) == 1:
        return {SINGLE_FILE: shards[0]}
    return {shard_name(number, len(shards)): shard for number, shard in enumerate(shards, start=1)}


class _TensorLocation(NamedTuple):
    """Where in the output a tensor's data begins, and its shape."""

    path: Path
    offset: int
    shape: tuple[int, ...]


class ShardWriter:
    """A set of safetensors files, any part of whose tensors can be written at any time."""

    def __init__(self, folder: Path, files: Mapping[str, Sequence[TensorEntry]]) -> None:
        """Creates the files at their full size. Data that a stopped job wrote to them is kept."""
        self.paths = [folder / file for file in files]
        self._locations: dict[str, _TensorLocation] = {}
        for path, entries in zip(self.paths, files.values(), strict=True):
            header, offsets = write_header(entries)
            path.touch()
            with path.open("r+b") as file:
                file.write(header)
                file.truncate(len(header) + data_bytes(entries))
            for name, _, shape in entries:
                self._locations[name] = _TensorLocation(path, offsets[name], shape)

    def write(self, name: str, offset: int, data: memoryview) -> None:
        """Writes `data` at a byte offset within a tensor."""
        location = self._locations[name]
        with location.path.open("r+b") as file:
            file.seek(location.offset + offset)
            file.write(data)

    def write_rows(self, name: str, rows: NDArray[Any], *, first_row: int, stack_index: int) -> None:
        """Writes consecutive rows of a matrix or, if the tensor is a stack of matrices, of the one at `stack_index`."""
        shape = self._locations[name].shape
        if len(shape) == 3:
            first_row += stack_index * shape[1]
        self.write(name, first_row * rows[0].nbytes, np.ascontiguousarray(rows).data)


def write_json(path: Path, value: object) -> None:
    with path.open("w", encoding="utf-8") as file:
        json.dump(value, file, indent=2)
        file.write("\n")
