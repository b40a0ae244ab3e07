"""The arena, which is the one allocation that holds weights, KV pages and activations, and its allocators."""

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
"""A direct read's file offset, length and destination address must all be multiples of this."""


class Region(NamedTuple):
    """The byte offsets [start, end) of a part of an arena."""

    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start


class BumpAllocator:
    """An allocator that hands out aligned regions of `size` bytes front to back, and never frees them.

    It only counts offsets, so the bytes may be anywhere: in host memory or on a GPU.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._taken = 0

    def allocate(self, size: int) -> Region:
        """Allocates the next `size` bytes, rounded up to `ALIGNMENT`."""
        region = Region(self._taken, self._taken + round_up(size, ALIGNMENT))
        if region.end > self._size:
            raise MemoryError(f"The memory plan gave the arena {self._size:,} bytes, but {region.end:,} are needed.")
        self._taken = region.end
        return region


class RingAllocator:
    """A ring buffer's allocator, for allocations that are freed in the order in which they were made."""

    def __init__(self, region: Region) -> None:
        self._region = region
        self.allocations: deque[Region] = deque()
        """The live allocations, oldest first. The owner frees the oldest with `popleft`."""

    def allocate(self, size: int) -> int | None:
        """Allocates `size` contiguous bytes and returns their offset, or None if no gap is large enough."""
        start, end = self._region
        if not self.allocations:
            gaps = [(start, end)]
        else:
            oldest_start = self.allocations[0].start
            newest_end = self.allocations[-1].end
            if oldest_start < newest_end:
                gaps = [(newest_end, end), (start, oldest_start)]
            else:  # the allocations have wrapped around
                gaps = [(newest_end, oldest_start)]
        for gap_start, gap_end in gaps:
            if gap_end - gap_start >= size:
                self.allocations.append(Region(gap_start, gap_start + size))
                return gap_start
        return None


class Arena(BumpAllocator):
    """An anonymous memory mapping with a bump allocator. Its pages count as resident only once they are touched."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        try:
            self._mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except (OSError, OverflowError) as error:
            raise TightfitError(f"The system would not give {format_size(size)}. Use a smaller --memory.") from error
        self._advise_huge_pages(Region(0, size), allowed=True)
        self.bytes: NDArray[np.uint8] = np.frombuffer(self._mapping, np.uint8)

    def touch(self, region: Region) -> None:
        """Makes an unused region resident, by writing a zero to each of its pages."""
        self.bytes[region.start : region.end : mmap.PAGESIZE] = 0

    def move_hole(self, hole: Region) -> None:
        """Gives the whole pages of `hole` back to the system. They stay away for as long as nothing touches them.

        Huge pages are forbidden there, or a write beside the hole would bring a part of it back, and so would the
        kernel's own merging of pages. They are allowed again in any earlier hole.
        """
        start = round_up(hole.start, mmap.PAGESIZE)
        end = max(start, hole.end - hole.end % mmap.PAGESIZE)
        if start < end:
            self._advise_huge_pages(Region(start, end), allowed=False)
            self._mapping.madvise(mmap.MADV_DONTNEED, start, end - start)
        self._advise_huge_pages(Region(0, start), allowed=True)
        self._advise_huge_pages(Region(end, self._size), allowed=True)

    def release(self) -> None:
        """Returns the pages to the system at once, even if something still holds a view of them."""
        self._mapping.madvise(mmap.MADV_DONTNEED)

    def _advise_huge_pages(self, region: Region, *, allowed: bool) -> None:
        if sys.platform == "linux" and region.size > 0:
            advice = mmap.MADV_HUGEPAGE if allowed else mmap.MADV_NOHUGEPAGE
            with contextlib.suppress(OSError):  # the kernel was built without huge pages
                self._mapping.madvise(advice, region.start, region.size)
