"""Builds the index through which an encoder finds the entries of an I-quant's grid that are near a vector."""

from functools import cache

import numpy as np

from tightfit.formats.gguf import load_grid
from tightfit.ops._native import GridIndex
from tightfit.ops.linalg import blocks

NEIGHBORS = 32
"""How many entries are listed for each cell."""

_CELLS_AT_ONCE = 64


@cache
def grid_index(type: str, *, even_signs: bool) -> GridIndex:
    """Returns the index of a type's grid. `GridIndex` in csrc/encoder_kernels.h describes it."""
    grid = load_grid(type.lower()).astype(np.int32)
    entries, width = grid.shape
    magnitudes = np.flatnonzero(np.bincount(grid.ravel()))
    cells = len(magnitudes)
    pitch = int(magnitudes[1] - magnitudes[0])  # The magnitudes are close to the odd multiples of half of this.

    fields = (magnitudes.searchsorted(grid) + 1) << (16 // width * np.arange(width))
    words = (np.arange(entries) << 16 | fields.sum(axis=1)).astype(np.uint32)

    # Distances are integers, and so are the same on every machine. Of two equally near entries, the smaller is first.
    centers = pitch * (2 * np.arange(cells) + 1) - 1
    squares = ((centers[:, None, None] - 2 * grid.T) ** 2 * entries).astype(np.int32)  # [cells, width, entries]
    lists = np.empty((cells**width, NEIGHBORS), np.uint32)
    for block in blocks(len(lists), _CELLS_AT_ONCE):
        coordinates = np.unravel_index(np.arange(block.start, block.stop), (cells,) * width)
        keys = np.tile(np.arange(entries, dtype=np.int32), (block.stop - block.start, 1))
        for column, cell in enumerate(coordinates):
            keys += squares[cell, column]
        keys.sort(axis=1)
        lists[block] = words[keys[:, :NEIGHBORS] % entries]
    return GridIndex(
        width=width, even_signs=even_signs, cells=cells, pitch=pitch, lists=lists, magnitudes=magnitudes.tolist()
    )
