"""The embedding table, which is used by the row and so need not be in memory at all."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence

from tightfit import ops
from tightfit.formats.weight import Weight
from tightfit.memory.row_reader import RowReader
from tightfit.memory.weight_chunks import WeightChunk


class EmbeddingTable:
    def __init__(self, weight: Weight, pieces: Sequence[WeightChunk], reader: RowReader) -> None:
        """`pieces` are the table's own or a tied head's, if it has any. Rows in those that are loaded cost no read."""
        self._weight, self._pieces, self._reader = weight, pieces, reader
        self._starts = [piece.column for piece in pieces]

    def rows(self, ids: Sequence[int], out: ops.Activation) -> None:
        loaded, missing = defaultdict[WeightChunk, list[int]](list), defaultdict[int, list[int]](list)  # their tokens
        for token, id in enumerate(ids):
            piece = self._pieces[bisect_right(self._starts, id) - 1] if self._pieces else None
            (loaded[piece] if piece and piece.loaded else missing[id]).append(token)
        for piece, tokens in loaded.items():
            ops.expand(piece.loaded, [ids[token] - piece.column for token in tokens], out, tokens)
        wanted = sorted(missing)
        for id, row in zip(wanted, self._reader.of(self._weight, wanted), strict=True):
            for token in missing[id]:
                ops.fill(out, token, row)
