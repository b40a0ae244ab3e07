"""`TransposedFiles`, which reorders some ranges of files as they are read, so that no reordered copy is needed."""

import math
import mmap
import threading
from bisect import bisect_right
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tightfit.platform.arena import ALIGNMENT
from tightfit.platform.files import Extent, FileSet, ReadPriority
from tightfit.sizes import KIB, round_up

_WINDOW_BYTES = 32 * KIB  # bounds what a read takes outside the arena


class Transposition(NamedTuple):
    """An extent that is a series of [rows, columns] grids of items. Each grid is read as [columns, rows]."""

    extent: Extent
    rows: int
    columns: int
    item_bytes: int

    @property
    def grid_bytes(self) -> int:
        return self.rows * self.columns * self.item_bytes


class TransposedFiles:
    """A `FileSet` that reads another as if `transpositions`, which must not overlap, had been applied to it."""

    def __init__(self, files: FileSet, transpositions: Iterable[Transposition]) -> None:
        self.threads = files.threads
        self._files = files
        self._windows = threading.Semaphore(files.threads)  # bounds their memory, however many threads read
        self._transpositions = sorted(transpositions)
        self._ends = [(extent.file, extent.offset + extent.size) for extent, *_ in self._transpositions]

    def open(self) -> None:
        self._files.open()

    def read(self, extent: Extent, into: memoryview, priority: ReadPriority) -> None:
        self._files.read(extent, into, priority)
        first = bisect_right(self._ends, (extent.file, extent.offset))
        for transposition in self._transpositions[first:]:
            if transposition.extent.file != extent.file or transposition.extent.offset >= extent.offset + extent.size:
                break
            with self._windows:
                self._read_transposed(transposition, extent, into, priority)

    def close(self) -> None:
        self._files.close()

    def _read_transposed(
        self, transposition: Transposition, wanted: Extent, into: memoryview, priority: ReadPriority
    ) -> None:
        """Reads the grids that overlap `wanted` a window at a time, and moves their bytes to their places in `into`."""
        (file, origin, size), rows, columns, item_bytes = transposition
        grid_bytes = transposition.grid_bytes
        start = origin + max(0, wanted.offset - origin) // grid_bytes * grid_bytes
        stop = origin + min(size, round_up(wanted.offset + wanted.size - origin, grid_bytes))

        unit = math.gcd(item_bytes, origin, ALIGNMENT)  # no item, window or read begins inside a unit
        destination = np.frombuffer(into, f"V{unit}", round_up(wanted.size, unit) // unit)
        window = mmap.mmap(-1, _WINDOW_BYTES, mmap.MAP_PRIVATE)  # a mapping is aligned for direct reads
        window_units = np.frombuffer(window, f"V{unit}")
        for window_start in range(start - start % ALIGNMENT, stop, _WINDOW_BYTES):
            window_stop = min(stop, window_start + _WINDOW_BYTES)
            self._files.read(Extent(file, window_start, window_stop - window_start), memoryview(window), priority)

            offsets = np.arange(max(start, window_start), window_stop, unit)
            item = (offsets - origin) // item_bytes % (rows * columns)
            transposed_item = item % columns * rows + item // columns
            places = (offsets + (transposed_item - item) * item_bytes - wanted.offset) // unit
            is_wanted = (places >= 0) & (places < len(destination))
            destination[places[is_wanted]] = window_units[(offsets[is_wanted] - window_start) // unit]
