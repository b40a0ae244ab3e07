"""The one allocation that holds weights, KV pages and activations."""

import contextlib
import mmap
import sys
from collections import deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tightfit.errors import TightfitError
from tightfit.sizes import format_size, round_up

ALIGNMENT = 4096
"""What direct reads ask of their offset, length and destination."""


class Region(NamedTuple):
    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start


class BumpAllocator:
    """So many bytes, wherever they are, handed out front to back."""

    def __init__(self, size: int) -> None:
        self._size, self._taken = size, 0

    def take(self, size: int) -> Region:
        region = Region(self._taken, self._taken + round_up(size, ALIGNMENT))
        if region.end > self._size:
            raise MemoryError("the plan left too little room in the arena")
        self._taken = region.end
        return region


class RingAllocator:
    """Room in a region for things that leave in the order that they came."""

    def __init__(self, region: Region) -> None:
        self._region = region
        self.taken: deque[Region] = deque()

    def take(self, size: int) -> int | None:
        start, end = self._region
        gaps = [(start, end)]
        if self.taken:
            oldest, newest = self.taken[0].start, self.taken[-1].end
            gaps = [(newest, end), (start, oldest)] if oldest < newest else [(newest, oldest)]
        place = next((low for low, high in gaps if high - low >= size), None)
        if place is not None:
            self.taken.append(Region(place, place + size))
        return place


class Arena(BumpAllocator):
    """A mapping. Its pages count as resident once they are touched."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        try:
            self._mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except (OSError, OverflowError) as error:
            raise TightfitError(f"The system would not give {format_size(size)}. Use a smaller --memory.") from error
        if sys.platform == "linux":
            with contextlib.suppress(OSError):  # a kernel built without huge pages
                self._mapping.madvise(mmap.MADV_HUGEPAGE)
        self.bytes: NDArray[np.uint8] = np.frombuffer(self._mapping, np.uint8)

    def touch(self, region: Region) -> None:
        """Makes an unused region resident."""
        self.bytes[region.start : region.end : mmap.PAGESIZE] = 0

    def release(self) -> None:
        """Gives the pages back at once, whoever still holds a view of them."""
        self._mapping.madvise(mmap.MADV_DONTNEED)
