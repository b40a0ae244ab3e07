"""Reads the source once: some rows at a time as float32, or some bytes at a time as they are."""

from collections.abc import Iterable, Iterator

import numpy as np

from tightfit import ops
from tightfit.checkpoint.safetensors import TensorInfo
from tightfit.formats.weight import Weight
from tightfit.memory.weight_chunks import WeightChunk, room_anywhere, room_of, slack, workshop_bytes
from tightfit.memory.weight_source import FileWeightSource, PrefetchRing
from tightfit.ops.linalg import ROW_PANEL, Floats, LinearAlgebra, blocks
from tightfit.platform.arena import ALIGNMENT, Arena
from tightfit.platform.async_reader import AsyncReader, plan_reads
from tightfit.platform.files import Extent, FileSet, ReadPriority
from tightfit.sizes import MIB, round_up

_BLOCK_BYTES = 4 * MIB
_MOST_PANELS = 16
_RING_PIECES = 3


def block_rows(weight: Weight, threads: int) -> int:
    """How many rows are in hand at once: enough for each thread to round some."""
    rows = max(_BLOCK_BYTES // (4 * weight.columns), ROW_PANEL * min(threads, _MOST_PANELS))
    return min(weight.rows, rows - rows % ROW_PANEL)


def arena_sizes(weights: Iterable[Weight], threads: int) -> tuple[int, int]:
    """Of the workshop and the ring."""
    workshop, ring = 0, _BLOCK_BYTES
    for weight in weights:
        piece = weight if weight.packed else weight.cut(0, block_rows(weight, threads))
        workshop = max(workshop, workshop_bytes(weight))
        ring = max(ring, (room_anywhere([piece]) + slack(weight)) * (1 if weight.packed else _RING_PIECES))
    return round_up(workshop, ALIGNMENT), round_up(ring, ALIGNMENT)


class SourceReader:
    def __init__(self, files: FileSet, sizes: tuple[int, int], device: ops.Device) -> None:
        self._arena, self._threads = Arena(sum(sizes)), device.threads
        self._backend, self._reader = ops.CpuBackend(self._arena, device), AsyncReader(files, self._arena)
        workshop, self._room = map(self._arena.take, sizes)
        self._ring = PrefetchRing(FileWeightSource(self._reader, self._backend, workshop), self._room, ReadPriority.NOW)
        self.algebra = LinearAlgebra(self._backend.machine)

    def close(self) -> None:
        self._reader.close()
        del self.algebra
        self._backend.close()
        self._arena.release()

    def bytes(self, tensor: TensorInfo) -> Iterator[tuple[int, memoryview]]:
        """(offset, data). Each is valid until the next is taken."""
        file, offset, size = tensor.extent
        for block in blocks(size, self._room.size - 2 * ALIGNMENT):
            length = block.stop - block.start
            layout = plan_reads([Extent(file, offset + block.start, length)])
            self._reader.read(layout, self._room.start, ReadPriority.NOW).wait()
            yield block.start, self._arena.bytes.data[self._room.start + layout.places[0] :][:length]

    def rows(self, weight: Weight) -> Iterator[tuple[int, Floats]]:
        """(first row, values). A weight that is stored transposed is read whole."""
        step = block_rows(weight, self._threads)
        cuts = (weight.cut(block.start, block.stop) for block in blocks(weight.rows, step))
        parts = [weight] if weight.packed else cuts
        pieces = (WeightChunk(part, part.first_row - weight.first_row, room_of([part])) for part in parts)
        for piece, slice in self._ring.stream(pieces):
            for block in blocks(piece.weight.rows, step):
                values = np.empty((block.stop - block.start, weight.columns), np.float32)
                self.algebra.expand(slice, block.start, values)
                yield piece.column + block.start, values
