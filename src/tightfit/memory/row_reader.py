"""Single rows of weights, as float32: for norms, for the embedding, and for a head that is never needed whole."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from tightfit import ops
from tightfit.formats.weight import Weight
from tightfit.memory.weight_chunks import room_anywhere
from tightfit.memory.weight_source import FileWeightSource
from tightfit.platform.arena import Region
from tightfit.platform.files import ReadPriority

_ROWS_AT_ONCE = 256


def without_adapters(weight: Weight) -> list[Weight]:
    """The weight alone, and then each adapter's A and B, as weights of their own."""
    tables = dict(weight.tables)
    terms = [
        Weight(rows, columns, {"data": tables.pop(f"{half}{number}")._replace(span=1)})
        for number, (rank, _) in enumerate(weight.adapters)
        for half, rows, columns in (("a", rank, weight.columns), ("b", weight.rows, rank))
    ]
    return [weight._replace(tables=tables, adapters=()), *terms]


class RowReader:
    def __init__(self, loader: FileWeightSource, staging: Region) -> None:
        self._loader, self._staging = loader, staging

    def whole(self, rows: Sequence[Weight], priority: ReadPriority = ReadPriority.NOW) -> Iterator[NDArray[np.float32]]:
        """Weights of one row each, several in flight at once."""
        loader, room = self._loader, max((room_anywhere([row]) for row in rows), default=1)
        step = self._staging.size // room
        for first in range(0, len(rows), step):
            batch = rows[first : first + step]
            loads = [loader.load([row], [0], self._staging.start + at * room, priority) for at, row in enumerate(batch)]
            for row, loading in zip(batch, loads, strict=True):
                out = np.empty((1, row.columns), np.float32)
                ops.expand(loading.wait()[0], [0], ops.Activation(loader.backend, out), [0])
                yield out[0]

    def of(self, weight: Weight, ids: Sequence[int]) -> Iterator[NDArray[np.float32]]:
        for first in range(0, len(ids), _ROWS_AT_ONCE):
            yield from self.whole([weight.cut(id, id + 1) for id in ids[first : first + _ROWS_AT_ONCE]])

    def adapted(self, weight: Weight, ids: Sequence[int]) -> NDArray[np.float32]:
        """[ids, columns], with what its adapters add."""

        def matrix(part: Weight) -> NDArray[np.float32]:
            return np.fromiter(self.of(part, ids), (np.float32, (part.columns,)), len(ids))

        base, *terms = without_adapters(weight)
        rows = matrix(base)
        for (rank, scale), a, b in zip(weight.adapters, terms[::2], terms[1::2], strict=True):
            for column, row in zip(matrix(b).T * np.float32(scale), self.of(a, range(rank)), strict=True):
                rows += column[:, None] * row
        return rows
