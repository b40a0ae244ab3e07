"""Embedding tables, which are used one row at a time and so need not be in memory at all."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate

import numpy as np
from numpy.typing import ArrayLike

from tightfit import ops
from tightfit.errors import CheckpointError
from tightfit.formats.weight import Weight
from tightfit.memory.row_reader import ROWS_AT_ONCE, RowReader
from tightfit.memory.weight_chunks import WeightChunk


class DiskTable:
    """A table that is never resident, however large the budget. Its `parts` hold its rows, one part after another."""

    def __init__(self, parts: Sequence[Weight], reader: RowReader) -> None:
        self._parts = parts
        self._reader = reader
        *self._first_rows, self._rows = accumulate((part.rows for part in parts), initial=0)
        self.name = parts[0].tables["data"].name

    def rows(self, ids: ArrayLike, out: ops.Activation) -> None:
        """Writes rows of the table to `out`. `ids` is [tokens], or [tokens, n] for n rows that lie side by side."""
        ids_by_token = np.reshape(ids, (out.tokens, -1))
        tokens_at_once = max(1, ROWS_AT_ONCE // ids_by_token.shape[1])
        for start in range(0, out.tokens, tokens_at_once):
            group = ids_by_token[start : start + tokens_at_once]
            values = self._reader.read_vectors([self._row(row) for row in group.ravel().tolist()])
            for token, token_ids in enumerate(group, start):
                ops.fill(out, token, np.concatenate([next(values) for _ in token_ids]))

    def leading_rows(self, out: ops.Activation) -> None:
        """Fills `out` with the first rows of a table that has one part. That takes far fewer reads than `rows`."""
        (weight,) = self._parts
        start = 0
        for block in self._reader.read_leading_rows(weight, out.tokens):
            ops.fill(out, slice(start, start + len(block)), block)
            start += len(block)

    def indices(self, ids: Sequence[int], out: ops.Activation, *, below: int) -> None:
        """Writes rows of a table of whole numbers to `out`. A row must have distinct indices `below` a limit."""
        read: dict[int, list[int]] = {}
        for token, row in enumerate(ids):
            if row not in read:
                read[row] = self._reader.read_integers(self._parts[0], row)
                if len({index for index in read[row] if 0 <= index < below}) < out.width:
                    raise CheckpointError(
                        f"{self.name} has {read[row]} in row {row}, which must be distinct and 0 to {below - 1}."
                    )
            ops.fill(out, token, np.array(read[row], np.float32))

    @cached_property
    def first_integers(self) -> list[int]:
        """The first row of a table of whole numbers."""
        return self._reader.read_integers(self._parts[0], 0)

    def _row(self, row: int) -> Weight:
        if not 0 <= row < self._rows:
            raise CheckpointError(f"The table of {self.name} has {self._rows:,} rows, but its hashes need row {row:,}.")
        part = bisect_right(self._first_rows, row) - 1
        row -= self._first_rows[part]
        return self._parts[part].slice_rows(row, row + 1)


class EmbeddingTable:
    """Looks up token embeddings: in memory where their rows are resident, and otherwise in the checkpoint."""

    def __init__(
        self, weight: Weight, chunks: Sequence[WeightChunk], reader: RowReader, extra: Mapping[str, Sequence[Weight]]
    ) -> None:
        """`chunks` are the table's own if it is resident, or else those of a tied head. There may be none."""
        self.extra = {name: DiskTable(parts, reader) for name, parts in extra.items()}
        """The embedding's other tables."""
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
