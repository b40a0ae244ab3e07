"""Reading single rows of weights as float32: norms, embeddings, and rows of a head that is never needed whole."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from tightfit import ops
from tightfit.formats.weight import Weight
from tightfit.memory.weight_chunks import chunk_slack_bytes, max_footprint_bytes, plan_weight_reads, row_bytes
from tightfit.memory.weight_source import FileWeightSource
from tightfit.platform.arena import Region
from tightfit.platform.files import ReadPriority

INTEGER_TYPES = {"I32": "int32", "I64": "int64"}
"""numpy's name for each dtype that a table of whole numbers may have."""

ROWS_AT_ONCE = 256  # bounds the Python objects that describe them


def split_adapters(weight: Weight) -> list[Weight]:
    """Returns a weight without its adapters, followed by each adapter's A and B as weights of their own."""
    tables = dict(weight.tables)
    factors = []
    for index, (rank, _) in enumerate(weight.adapters):
        a = tables.pop(f"a{index}")._replace(span=1)
        b = tables.pop(f"b{index}")._replace(span=1)
        factors.append(Weight(rank, weight.columns, {"data": a}))
        factors.append(Weight(weight.rows, rank, {"data": b}))
    return [weight._replace(tables=tables, adapters=()), *factors]


class RowReader:
    """Reads rows from the checkpoint through the staging buffer, and converts them to float32."""

    def __init__(self, file_source: FileWeightSource, staging: Region) -> None:
        self._file_source = file_source
        self._staging = staging

    def read_vectors(
        self, vectors: Sequence[Weight], priority: ReadPriority = ReadPriority.NOW
    ) -> Iterator[NDArray[np.float32]]:
        """Yields the values of weights that have one row each. As many are in flight as the staging buffer holds."""
        if not vectors:
            return
        source = self._file_source
        stride_bytes = max(max_footprint_bytes([vector]) for vector in vectors)
        group_size = self._staging.size // stride_bytes
        for start in range(0, len(vectors), group_size):
            group = vectors[start : start + group_size]
            reads = [
                source.load([vector], [0], self._staging.start + index * stride_bytes, priority)
                for index, vector in enumerate(group)
            ]
            for vector, read in zip(group, reads, strict=True):
                (weight_slice,) = read.wait()
                out = np.empty((1, vector.columns), np.float32)
                ops.dequantize_rows(weight_slice, [0], ops.Activation(source.backend, out), [0])
                yield out[0]

    def read_rows(self, weight: Weight, ids: Sequence[int]) -> Iterator[NDArray[np.float32]]:
        """Yields the rows `ids` of a weight."""
        for start in range(0, len(ids), ROWS_AT_ONCE):
            yield from self.read_vectors([weight.slice_rows(row, row + 1) for row in ids[start : start + ROWS_AT_ONCE]])

    def read_integers(self, weight: Weight, row: int) -> list[int]:
        """Returns one row of a table of whole numbers."""
        source = self._file_source
        layout = plan_weight_reads([weight.slice_rows(row, row + 1)])
        source.reader.read(layout, self._staging.start, ReadPriority.NOW).wait()
        (offset,) = layout.offsets
        values = source.backend.array(self._staging.start + offset, (weight.columns,), INTEGER_TYPES[weight.type])
        return list(map(int, values))

    def read_leading_rows(self, weight: Weight, count: int) -> Iterator[NDArray[np.float32]]:
        """Yields a weight's first `count` rows, in blocks that each take one read."""
        block_rows = max(1, (self._staging.size - chunk_slack_bytes(weight)) // row_bytes(weight))
        for start in range(0, count, block_rows):
            block = weight.slice_rows(start, min(start + block_rows, count))
            (weight_slice,) = self._file_source.load([block], [0], self._staging.start, ReadPriority.NOW).wait()
            out = np.empty((block.rows, block.columns), np.float32)
            rows = range(block.rows)
            ops.dequantize_rows(weight_slice, rows, ops.Activation(self._file_source.backend, out), rows)
            yield out

    def read_adapted_rows(self, weight: Weight, ids: Sequence[int]) -> NDArray[np.float32]:
        """Returns the rows `ids` of a weight with its adapters added in, as [ids, columns]."""
        base, *factors = split_adapters(weight)
        rows = self._read_matrix(base, ids)
        for (rank, scale), a, b in zip(weight.adapters, factors[::2], factors[1::2], strict=True):
            # This adds scale * B[ids] @ A, and holds only one row of A at a time.
            b_columns = self._read_matrix(b, ids).T * np.float32(scale)
            for b_column, a_row in zip(b_columns, self.read_rows(a, range(rank)), strict=True):
                rows += b_column[:, None] * a_row
        return rows

    def _read_matrix(self, weight: Weight, ids: Sequence[int]) -> NDArray[np.float32]:
        return np.fromiter(self.read_rows(weight, ids), (np.float32, (weight.columns,)), len(ids))
