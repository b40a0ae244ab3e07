"""The one allocation that holds weights, KV pages and activations."""

import contextlib
import mmap
import sys
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tightfit.base.errors import TightfitError
from tightfit.base.sizes import format_size, round_up

ALIGNMENT = 4096
"""What direct reads ask of their offset, length and destination."""


class Region(NamedTuple):
    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start


class Arena:
    """A mapping of fixed size, handed out front to back. Pages count as resident once they are touched."""

    def __init__(self, size: int) -> None:
        try:
            self._mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except (OSError, OverflowError) as error:
            raise TightfitError(f"The system would not give {format_size(size)}. Use a smaller --memory.") from error
        if sys.platform == "linux":
            with contextlib.suppress(OSError):  # a kernel built without huge pages
                self._mapping.madvise(mmap.MADV_HUGEPAGE)
        self.bytes: NDArray[np.uint8] = np.frombuffer(self._mapping, np.uint8)
        self._taken = 0

    def take(self, size: int) -> Region:
        region = Region(self._taken, self._taken + round_up(size, ALIGNMENT))
        if region.end > len(self.bytes):
            raise MemoryError("the plan left too little room in the arena")
        self._taken = region.end
        return region

    def touch(self, region: Region) -> None:
        """Makes an unused region resident."""
        self.bytes[region.start : region.end : mmap.PAGESIZE] = 0

    def release(self) -> None:
        """Gives the pages back at once, whoever still holds a view of them."""
        self._mapping.madvise(mmap.MADV_DONTNEED)
