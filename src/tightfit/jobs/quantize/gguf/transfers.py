"""Describes how the source's weights reach a GGUF file's tensors."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tightfit.formats.weight import Weight
from tightfit.jobs.quantize.gguf.row_orders import Rows
from tightfit.ops.linalg import Floats

Blocks = NDArray[np.uint8]
"""Rows as a GGUF file stores them, [rows, the bytes of a row]."""


class RowPlacement(NamedTuple):
    """Where some rows go: the row `source_rows[i]` becomes the row `rows[i]` of `tensor`, or of one of its experts."""

    tensor: str
    source_rows: Rows
    rows: Rows

    def runs(self, first_row: int, blocks: Blocks) -> Iterator[tuple[int, Blocks]]:
        """Takes the source's rows from `first_row` on. Yields each run that they form in the tensor, with its start."""
        stop_row = first_row + len(blocks)
        if isinstance(self.source_rows, range) and isinstance(self.rows, range):
            start = max(first_row, self.source_rows.start)
            stop = min(stop_row, self.source_rows.stop)
            if start < stop:
                yield self.rows[start - self.source_rows.start], blocks[start - first_row : stop - first_row]
            return

        source_rows = np.asarray(self.source_rows)
        is_given = (first_row <= source_rows) & (source_rows < stop_row)
        rows = np.asarray(self.rows)[is_given]
        if len(rows):
            starts = np.flatnonzero(np.diff(rows) != 1) + 1
            runs = np.split(blocks[source_rows[is_given] - first_row], starts)
            yield from zip(rows[[0, *starts]].tolist(), runs, strict=True)


class WeightTransfer(NamedTuple):
    """A weight that the writer itself brings into the file. By default it is streamed, and rounded to its type."""

    weight: Weight
    placements: tuple[RowPlacement, ...]
    """Their tensors all have one type."""
    first_row: int = 0
    """It is added to the placements' rows, to select an expert or a part of a table."""
    is_copy: bool = False
    """Whether its codes and scales are kept as they are."""
    compute: Callable[..., Floats] | None = None
    """Turns all the values of `weight`, and then those of the `operands`, into the rows that are placed."""
    operands: tuple[Weight, ...] = ()
