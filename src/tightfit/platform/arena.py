"""The arena, which is the one allocation that holds weights, KV pages and activations, and its allocators."""

import contextlib
import mmap
import sys
from collections import deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tightfit.errors import TightfitError
from tightfit.platform import topology
from tightfit.sizes import MIB, format_size, round_up

ALIGNMENT = 4096
"""A direct read's file offset, length and destination address must all be multiples of this."""

_HUGE_PAGE_BYTES = 2 * MIB
_MADV_COLLAPSE = 25  # from Linux 6.1 on; `mmap` has no name for it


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
    """An anonymous memory mapping with a bump allocator. Its pages count as resident only once they are touched.

    It keeps to huge pages where it can, because a virtual disk may read into those five times as fast as into small
    ones. It ends where a huge page does, so that the buffers at its top are wholly in them.
    """

    def __init__(self, size: int) -> None:
        super().__init__(size)
        try:
            self._mapping = mmap.mmap(-1, size + 2 * _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except (OSError, OverflowError) as error:
            raise TightfitError(f"The system would not give {format_size(size)}. Use a smaller --memory.") from error
        mapped = np.frombuffer(self._mapping, np.uint8)
        topology.interleave(mapped.ctypes.data, len(mapped))
        self._end = round_up(size, mmap.PAGESIZE)
        self._offset = -(mapped.ctypes.data + self._end) % _HUGE_PAGE_BYTES  # of the arena in the mapping
        self.bytes: NDArray[np.uint8] = mapped[self._offset : self._offset + size]
        self._hole = Region(0, 0)
        self._advise_huge_pages(Region(-self._offset, len(mapped) - self._offset), allowed=False)
        self._advise_huge_pages(Region(0, self._end), allowed=True)

    def next_huge_page(self, address: int) -> int:
        """Returns the first address from this one on at which a huge page begins."""
        return address + (self._end - address) % _HUGE_PAGE_BYTES

    def touch(self, region: Region) -> None:
        """Makes an unused region resident, by writing a zero to each of its pages."""
        self.bytes[region.start : region.end : mmap.PAGESIZE] = 0

    def move_hole(self, hole: Region) -> None:
        """Gives the whole pages of `hole` back to the system. They stay away for as long as nothing touches them.

        Huge pages are forbidden there, or a write beside the hole would bring a part of it back, and so would the
        kernel's own merging of pages. They are allowed again in the earlier hole, and those that it broke up are
        put together.
        """
        start = round_up(hole.start, mmap.PAGESIZE)
        end = max(start, hole.end - hole.end % mmap.PAGESIZE)
        if start < end:
            self._advise_huge_pages(Region(start, end), allowed=False)
            self._mapping.madvise(mmap.MADV_DONTNEED, self._offset + start, end - start)
        self._advise_huge_pages(Region(0, start), allowed=True)
        self._advise_huge_pages(Region(end, self._end), allowed=True)

        earlier = self._hole
        self._hole = Region(start, end)
        for edge in earlier if earlier.size else ():
            page_end = self.next_huge_page(edge)
            page = Region(page_end - _HUGE_PAGE_BYTES, page_end)
            if page.start >= 0 and edge < page.end and (page.end <= start or end <= page.start):
                self._advise(page, _MADV_COLLAPSE)

    def release(self) -> None:
        """Returns the pages to the system at once, even if something still holds a view of them."""
        self._mapping.madvise(mmap.MADV_DONTNEED)

    def _advise_huge_pages(self, region: Region, *, allowed: bool) -> None:
        if sys.platform == "linux":
            self._advise(region, mmap.MADV_HUGEPAGE if allowed else mmap.MADV_NOHUGEPAGE)

    def _advise(self, region: Region, advice: int) -> None:
        """Gives Linux advice about huge pages, which it may be unable to take."""
        if sys.platform == "linux" and region.size > 0:
            with contextlib.suppress(OSError):
                self._mapping.madvise(advice, self._offset + region.start, region.size)
