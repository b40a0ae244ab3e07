"""Rounds a checkpoint's float matrices to GGUF's blocks while they are read. It is for drafts, which change no answer.

Each rounded matrix has a place in a file that does not exist. Reading a part of that file reads the floats of those
blocks, and rounds them. Nothing is written to disk.
"""

from bisect import bisect_right
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.formats.gguf import BLOCK_TYPES
from tightfit.formats.resolver import WeightResolver
from tightfit.formats.weight import FLOATS, GROUP, Weight, WeightTable
from tightfit.platform.arena import ALIGNMENT
from tightfit.platform.files import Extent, FileSet, ReadPriority
from tightfit.sizes import round_up

RoundedType = Literal["q8_0", "q4_1"]

_Q8_0 = np.dtype([("step", "<f2"), ("codes", "i1", GROUP)])
_Q4_1 = np.dtype([("step", "<f2"), ("low", "<f2"), ("codes", "u1", GROUP // 2)])
_SMALLEST_STEP = 1e-30  # to divide by, where a group's values are all equal
_ROUNDED_FILE = 1 << 30  # its number, which no real file has
_BLOCKS_AT_ONCE = 4096
_THREADS = 2

WORKING_BYTES = _THREADS * _BLOCKS_AT_ONCE * GROUP * 4 * 6
"""The memory that rounding takes: six float32 copies of what each thread has in hand."""


class _RoundedMatrix(NamedTuple):
    """A matrix's floats in the checkpoint, and the place of its blocks in the file of rounded matrices."""

    floats: WeightTable
    blocks: Extent


class RoundingResolver(WeightResolver):
    """A `WeightResolver` whose float matrices are rounded. They must be read through `open_shards`."""

    def __init__(self, checkpoint: Checkpoint, type: RoundedType) -> None:
        super().__init__(checkpoint)
        self._type = type
        self._matrices: dict[WeightTable, _RoundedMatrix] = {}  # by their floats, so that a tied head is rounded once
        self._file_bytes = 0

    def matrix(self, name: str, rows: int, columns: int, stack: int | None = None, *args: Any, **kwargs: Any) -> Weight:
        """Returns a module's weight. A stack, or a matrix whose rows are not whole blocks, stays as it is stored."""
        weight = super().matrix(name, rows, columns, stack, *args, **kwargs)
        if weight.type not in FLOATS.values() or weight.needs_unpacking or stack or columns % GROUP:
            return weight
        floats = weight.tables["data"]
        if floats not in self._matrices:
            blocks = Extent(_ROUNDED_FILE, self._file_bytes, rows * columns // GROUP * BLOCK_TYPES[self._type].bytes)
            self._matrices[floats] = _RoundedMatrix(floats, blocks)
            self._file_bytes += round_up(blocks.size, ALIGNMENT)
        data = WeightTable(floats.name, self._type, self._matrices[floats].blocks)
        return weight._replace(tables={**weight.tables, "data": data})

    def open_shards(self) -> FileSet:
        """Returns the checkpoint's files, and that of the matrices that have been looked up."""
        return _RoundedFiles(self.checkpoint.open_shards(), list(self._matrices.values()), self._type)


class _RoundedFiles:
    """A `FileSet` that adds the file of rounded matrices to a checkpoint's."""

    threads = _THREADS

    def __init__(self, shards: FileSet, matrices: list[_RoundedMatrix], type: RoundedType) -> None:
        self._shards = shards
        self._matrices = matrices
        self._block_bytes = BLOCK_TYPES[type].bytes
        self._round = _ROUNDERS[type]

    def open(self) -> None:
        self._shards.open()

    def read(self, extent: Extent, into: memoryview, priority: ReadPriority) -> None:
        if extent.file != _ROUNDED_FILE:
            self._shards.read(extent, into, priority)
            return
        position = extent.offset
        end = extent.offset + extent.size
        while position < end:
            index = bisect_right(self._matrices, position, key=lambda matrix: matrix.blocks.offset) - 1
            floats, blocks = self._matrices[index]
            first, skipped_bytes = divmod(position - blocks.offset, self._block_bytes)
            wanted_bytes = min(end, blocks.offset + blocks.size) - position
            if wanted_bytes <= 0:  # the padding after a matrix
                position = round_up(position + 1, ALIGNMENT)
                continue
            count = min(_BLOCKS_AT_ONCE, -(-(skipped_bytes + wanted_bytes) // self._block_bytes))
            groups = self._read_groups(floats, first, count, priority)
            with np.errstate(all="ignore"):  # damaged weights are reported when their logits are sampled
                rounded = self._round(np.ascontiguousarray(groups.T))
            part = rounded.view(np.uint8)[skipped_bytes:][:wanted_bytes]
            into[position - extent.offset :][: len(part)] = part.data
            position += len(part)

    def close(self) -> None:
        self._shards.close()

    def _read_groups(self, floats: WeightTable, first: int, count: int, priority: ReadPriority) -> NDArray[np.float32]:
        """Returns some groups of a matrix's values, as [count, GROUP]."""
        group_bytes = GROUP * (4 if floats.type == "f32" else 2)
        start = floats.extent.offset + first * group_bytes
        lead_bytes = start % ALIGNMENT
        extent = Extent(floats.extent.file, start - lead_bytes, lead_bytes + count * group_bytes)
        buffer = np.empty(round_up(extent.size, ALIGNMENT) + ALIGNMENT, np.uint8)
        aligned = buffer[-buffer.ctypes.data % ALIGNMENT :][: round_up(extent.size, ALIGNMENT)]
        self._shards.read(extent, aligned.data, priority)
        stored = aligned[lead_bytes : extent.size]
        if floats.type == "bf16":
            return (stored.view("<u2").astype(np.uint32) << 16).view(np.float32).reshape(count, GROUP)
        return stored.view("<f4" if floats.type == "f32" else "<f2").astype(np.float32).reshape(count, GROUP)


def _round_to_q8_0(columns: NDArray[np.float32]) -> NDArray[np.void]:
    blocks = np.empty(columns.shape[1], _Q8_0)
    steps = np.abs(columns).max(axis=0) / 127
    blocks["step"] = steps
    blocks["codes"] = np.rint(columns / np.maximum(steps, _SMALLEST_STEP)).T
    return blocks


def _round_to_q4_1(columns: NDArray[np.float32]) -> NDArray[np.void]:
    blocks = np.empty(columns.shape[1], _Q4_1)
    lows = columns.min(axis=0)
    steps = (columns.max(axis=0) - lows) / 15
    codes = np.rint((columns - lows) / np.maximum(steps, _SMALLEST_STEP)).astype(np.uint8)
    blocks["step"] = steps
    blocks["low"] = lows
    blocks["codes"] = (codes[: GROUP // 2] | codes[GROUP // 2 :] << 4).T
    return blocks


_ROUNDERS = {"q8_0": _round_to_q8_0, "q4_1": _round_to_q4_1}
"""Each takes groups as the columns of an array, along which numpy reduces fastest, and returns their blocks."""
