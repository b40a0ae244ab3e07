"""Builds the index through which an encoder finds the entries of an I-quant's grid that are near a vector."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from tightfit.formats.gguf import load_grid
from tightfit.ops._native import GridIndex
from tightfit.ops.linalg import blocks

_LISTED = 8  # entries for each combination of cells. Four times as many lower the loss by under 2%.
_CELLS_AT_ONCE = 64


@cache
def grid_index(type: str, *, even_signs: bool) -> GridIndex:
    """Returns the index of a type's grid. `GridIndex` in csrc/encoder_kernels.h describes it."""
    grid = load_grid(type.lower()).astype(np.int32)
    width = grid.shape[1]
    magnitudes = np.flatnonzero(np.bincount(grid.ravel()))
    pitch = int(magnitudes[1] - magnitudes[0])  # The magnitudes are close to the odd multiples of half of this.
    places = 16 // width * np.arange(width)
    fields = ((magnitudes.searchsorted(grid) + 1) << places).sum(axis=1)
    words = (np.arange(len(grid)) << 16 | fields).astype(np.uint32)
    return GridIndex(
        width=width,
        even_signs=even_signs,
        cells=len(magnitudes),
        pitch=pitch,
        lists=words[_nearest_entries(grid, cells=len(magnitudes), pitch=pitch)],
        magnitudes=magnitudes.tolist(),
    )


def _nearest_entries(grid: NDArray[np.int32], *, cells: int, pitch: int) -> NDArray[np.int16]:
    """Returns the entries nearest to the center of each combination of cells, the nearest first.

    Distances are integers, and so are the same on every machine. Centers are taken a little low, which favors the
    smaller of two entries that would be equally near.
    """
    entries, width = grid.shape
    doubled_centers = pitch * (2 * np.arange(cells) + 1) - 1
    squares = ((doubled_centers[:, None, None] - 2 * grid.T) ** 2).astype(np.int32)  # [cells, width, entries]
    nearest = np.empty((cells**width, _LISTED), np.int16)
    for block in blocks(len(nearest), _CELLS_AT_ONCE):
        coordinates = np.unravel_index(np.arange(block.start, block.stop), (cells,) * width)
        distances = sum(squares[cell, column] for column, cell in enumerate(coordinates))
        keys = np.sort(distances * entries + np.arange(entries, dtype=np.int32), axis=1)
        nearest[block] = keys[:, :_LISTED] % entries
    return nearest
