"""Reads the source checkpoint once: a matrix as blocks of float32 rows, or any tensor as blocks of its stored bytes."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tightfit import ops
from tightfit.checkpoint.safetensors import TensorInfo
from tightfit.formats.weight import Weight
from tightfit.memory.weight_chunks import (
    WeightChunk,
    chunk_slack_bytes,
    footprint_bytes,
    max_footprint_bytes,
    repack_scratch_bytes,
)
from tightfit.memory.weight_source import FileWeightSource, PrefetchRing
from tightfit.ops.linalg import ROW_PANEL, Floats, LinearAlgebra, blocks
from tightfit.platform.arena import ALIGNMENT, Arena
from tightfit.platform.async_reader import AsyncReader, plan_reads
from tightfit.platform.files import Extent, FileSet, ReadPriority
from tightfit.sizes import MIB, round_up

_BLOCK_BYTES = 4 * MIB
_MAX_PANELS = 16
_CHUNKS_IN_RING = 3


class SourceBuffers(NamedTuple):
    """The sizes of the two parts of a `SourceReader`'s arena."""

    repack_bytes: int
    ring_bytes: int

    @property
    def total_bytes(self) -> int:
        return self.repack_bytes + self.ring_bytes


def rows_per_block(weight: Weight, threads: int) -> int:
    """Returns how many of a matrix's rows are held as float32 at once: enough for each thread to quantize a panel."""
    rows = max(_BLOCK_BYTES // (4 * weight.columns), ROW_PANEL * min(threads, _MAX_PANELS))
    return min(weight.rows, rows - rows % ROW_PANEL)


def plan_source_buffers(weights: Iterable[Weight], threads: int) -> SourceBuffers:
    """Returns the sizes of buffers through which any of `weights` can be read."""
    repack_bytes = 0
    ring_bytes = _BLOCK_BYTES
    for weight in weights:
        chunk = weight if weight.needs_unpacking else weight.slice_rows(0, rows_per_block(weight, threads))
        num_chunks = 1 if weight.needs_unpacking else _CHUNKS_IN_RING
        repack_bytes = max(repack_bytes, repack_scratch_bytes(weight))
        ring_bytes = max(ring_bytes, num_chunks * (max_footprint_bytes([chunk]) + chunk_slack_bytes(weight)))
    return SourceBuffers(round_up(repack_bytes, ALIGNMENT), round_up(ring_bytes, ALIGNMENT))


class SourceReader:
    """A streaming reader of the source's tensors, with an arena and threads of its own. `algebra` uses the threads."""

    def __init__(self, files: FileSet, buffers: SourceBuffers, device: ops.Device) -> None:
        self._threads = device.threads
        self._arena = Arena(buffers.total_bytes)
        self._backend = ops.CpuBackend(self._arena, device)
        self._reader = AsyncReader(files, self._arena)
        repack_region = self._arena.allocate(buffers.repack_bytes)
        self._ring_region = self._arena.allocate(buffers.ring_bytes)
        weight_source = FileWeightSource(self._reader, self._backend, repack_region)
        self._ring = PrefetchRing(weight_source, self._ring_region, ReadPriority.NOW)
        self.algebra = LinearAlgebra(self._backend.machine)

    def close(self) -> None:
        self._reader.close()
        del self.algebra
        self._backend.close()
        self._arena.release()

    def read_bytes(self, tensor: TensorInfo) -> Iterator[tuple[int, memoryview]]:
        """Yields a tensor's stored bytes as (offset, data). Each block is valid only until the next is taken."""
        file, offset, size = tensor.extent
        buffer = self._ring_region
        for block in blocks(size, buffer.size - 2 * ALIGNMENT):  # a read is widened to the alignment at both ends
            length = block.stop - block.start
            layout = plan_reads([Extent(file, offset + block.start, length)])
            self._reader.read(layout, buffer.start, ReadPriority.NOW).wait()
            start = buffer.start + layout.offsets[0]
            yield block.start, self._arena.bytes.data[start : start + length]

    def read_rows(self, weight: Weight) -> Iterator[tuple[int, Floats]]:
        """Yields a matrix as (first row, float32 values). A matrix that is stored transposed is read whole first."""
        block_rows = rows_per_block(weight, self._threads)
        parts: Iterable[Weight] = [weight]
        if not weight.needs_unpacking:
            parts = (weight.slice_rows(block.start, block.stop) for block in blocks(weight.rows, block_rows))
        chunks = (WeightChunk(part, part.first_row - weight.first_row, footprint_bytes([part])) for part in parts)
        for chunk, loaded in self._ring.stream(chunks):
            first_row = chunk.column  # a weight's rows are the columns of its matmul's output
            for block in blocks(chunk.weight.rows, block_rows):
                values = np.empty((block.stop - block.start, weight.columns), np.float32)
                self.algebra.dequantize_rows(loaded, block.start, values)
                yield first_row + block.start, values
