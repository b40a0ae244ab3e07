"""The embedding table, which is used one row at a time and so need not be in memory at all."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence

from tightfit import ops
from tightfit.formats.weight import Weight
from tightfit.memory.row_reader import RowReader
from tightfit.memory.weight_chunks import WeightChunk


class EmbeddingTable:
    """Looks up token embeddings: in memory where their rows are resident, and otherwise in the checkpoint."""

    def __init__(self, weight: Weight, chunks: Sequence[WeightChunk], reader: RowReader) -> None:
        """`chunks` are the table's own if it is resident, or else those of a tied head. There may be none."""
        self._weight = weight
        self._chunks = chunks
        self._reader = reader
        self._first_ids = [chunk.column for chunk in chunks]

    def rows(self, ids: Sequence[int], out: ops.Activation) -> None:
        """Writes the embedding of each token id to its row of `out`. An id that repeats is read only once."""
        rows_by_chunk: defaultdict[WeightChunk, list[int]] = defaultdict(list)
        rows_by_missing_id: defaultdict[int, list[int]] = defaultdict(list)
        for row, token_id in enumerate(ids):
            chunk = self._chunks[bisect_right(self._first_ids, token_id) - 1] if self._chunks else None
            if chunk and chunk.loaded:
                rows_by_chunk[chunk].append(row)
            else:
                rows_by_missing_id[token_id].append(row)

        for chunk, rows in rows_by_chunk.items():
            ops.dequantize_rows(chunk.loaded, [ids[row] - chunk.column for row in rows], out, rows)

        missing_ids = sorted(rows_by_missing_id)
        for token_id, embedding in zip(missing_ids, self._reader.read_rows(self._weight, missing_ids), strict=True):
            for row in rows_by_missing_id[token_id]:
                ops.fill(out, row, embedding)
