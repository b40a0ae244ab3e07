"""Single rows of the language-model head, for callers that compare a few tokens and never need it whole."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tightfit import ops
from tightfit.base.arena import Region
from tightfit.base.files import Priority
from tightfit.formats.weight import Weight
from tightfit.memory.loader import Loader


def parts(head: Weight) -> list[Weight]:
    """The head without its adapters, and then each adapter's A and B, as weights of their own."""
    tables = dict(head.tables)
    terms = [
        Weight(rows, columns, {"data": tables.pop(f"{half}{number}")._replace(span=1)})
        for number, (rank, _) in enumerate(head.adapters)
        for half, rows, columns in (("a", rank, head.columns), ("b", head.rows, rank))
    ]
    return [head._replace(tables=tables, adapters=()), *terms]


def read_rows(head: Weight, ids: Sequence[int], loader: Loader, staging: Region) -> NDArray[np.float32]:
    """[ids, width], with what its adapters add."""

    def floats(weight: Weight, rows: Sequence[int]) -> NDArray[np.float32]:
        out = np.empty((len(rows), weight.columns), np.float32)
        for at, row in enumerate(loader.rows([weight.cut(id, id + 1) for id in rows], staging, Priority.NOW)):
            ops.expand(row, 0, ops.Activation(loader.backend, out), at)
        return out

    base, *terms = parts(head)
    rows = floats(base, ids)
    for (rank, scale), a, b in zip(head.adapters, terms[::2], terms[1::2], strict=True):
        for index, column in enumerate(floats(b, ids).T * np.float32(scale)):
            rows += column[:, None] * floats(a, range(rank)[index : index + 1])
    return rows
