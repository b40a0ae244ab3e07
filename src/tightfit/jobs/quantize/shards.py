"""Safetensors files whose headers are written first, so that data can follow in any order."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tightfit.checkpoint.safetensors import DTYPE_BYTES, write_header
from tightfit.checkpoint.tensor_index import SINGLE_FILE, shard_name
from tightfit.sizes import MB

Entry = tuple[str, str, tuple[int, ...]]
"""A tensor's name, dtype and shape."""

SHARD_BYTES = 5000 * MB


def data_bytes(entries: Iterable[Entry]) -> int:
    return sum(DTYPE_BYTES[dtype] * math.prod(shape) for _, dtype, shape in entries)


def file_bytes(entries: Sequence[Entry]) -> int:
    return len(write_header(entries)[0]) + data_bytes(entries)


def divide(modules: Iterable[Sequence[Entry]]) -> dict[str, list[Entry]]:
    """Each file's tensors. An item of `modules` stays together."""
    shards: list[list[Entry]] = []
    room = 0
    for entries in modules:
        if (size := data_bytes(entries)) > room or not shards:
            shards.append([])
            room = SHARD_BYTES
        shards[-1] += entries
        room -= size
    if len(shards) == 1:
        return {SINGLE_FILE: shards[0]}
    return {shard_name(number, len(shards)): shard for number, shard in enumerate(shards, 1)}


class Shards:
    def __init__(self, folder: Path, files: Mapping[str, Sequence[Entry]]) -> None:
        """Makes the files, at their full size. What they hold already stays."""
        self.paths = [folder / file for file in files]
        self._places: dict[str, tuple[Path, int, tuple[int, ...]]] = {}
        for path, entries in zip(self.paths, files.values(), strict=True):
            header, offsets = write_header(entries)
            path.touch()
            with path.open("r+b") as file:
                file.write(header)
                file.truncate(len(header) + data_bytes(entries))
            self._places |= {name: (path, offsets[name], shape) for name, _, shape in entries}

    def write(self, name: str, offset: int, data: memoryview) -> None:
        path, start, _ = self._places[name]
        with path.open("r+b") as file:
            file.seek(start + offset)
            file.write(data)

    def write_lines(self, name: str, index: int, first: int, lines: NDArray[Any]) -> None:
        """Rows of a matrix or, if the tensor is a stack, of the one at `index`."""
        shape = self._places[name][2]
        first += index * shape[1] if len(shape) == 3 else 0
        self.write(name, first * lines[0].nbytes, np.ascontiguousarray(lines).data)


def write_json(path: Path, value: object) -> None:
    with path.open("w", encoding="utf-8") as file:
        json.dump(value, file, indent=2)
        file.write("\n")
