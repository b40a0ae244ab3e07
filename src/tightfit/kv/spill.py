"""The spill files, which hold the KV pages that do not fit in memory."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from tempfile import TemporaryFile
from typing import IO

import numpy as np
from numpy.typing import NDArray

from tightfit.errors import TightfitError
from tightfit.platform.arena import ALIGNMENT, Arena
from tightfit.platform.files import Extent, ReadPriority, use_direct_io
from tightfit.platform.folders import temporary_folder
from tightfit.sizes import round_up

_REMEDY = (
    "Free some disk, set TMPDIR to a folder that has space, or use more --memory or a smaller cache (--kv affine4)."
)
_FREE = 0
_USED = 1


class SpillFiles:
    """A `FileSet` with a temporary file for each kind of page, which is an array of slots.

    A file is made when its first page spills, and grows and shrinks with its pages. It has no name, so it cannot
    outlive the process. Reads and writes are direct, since the page cache is memory that no budget counts.
    """

    threads = 4

    def __init__(self, page_bytes: Sequence[int]) -> None:
        self._page_bytes = page_bytes
        self.slot_bytes = [round_up(size, ALIGNMENT) for size in page_bytes]
        """By kind."""
        self._states = [bytearray() for _ in page_bytes]  # by kind and slot
        self._files: dict[int, IO[bytes]] = {}  # by kind

    @property
    def file_bytes(self) -> int:
        """The size of the files."""
        return sum(len(states) * size for states, size in zip(self._states, self.slot_bytes, strict=True))

    def extent(self, kind: int, slot: int) -> Extent:
        return Extent(kind, slot * self.slot_bytes[kind], self.slot_bytes[kind])

    def write_page(self, kind: int, page: NDArray[np.uint8]) -> int:
        """Writes a page to the lowest free slot, and returns the slot."""
        slot = self._states[kind].find(_FREE)
        if slot < 0:
            slot = len(self._states[kind])
        self.occupy(kind, slot)
        _, offset, size = self.extent(kind, slot)
        source = page.reshape(-1)
        if source.size != size or source.ctypes.data % ALIGNMENT:  # a direct write needs whole, aligned blocks
            self._buffer[: source.size] = source
            source = self._buffer
        with _explain_errors():
            descriptor = self._file(kind).fileno()
            done = 0
            while done < size:
                done += os.pwritev(descriptor, [source.data[done:size]], offset + done)
        return slot

    def read_page(self, kind: int, slot: int) -> NDArray[np.uint8]:
        """Returns a page's bytes, which are valid until the next page is read or written."""
        extent = self.extent(kind, slot)
        self.read(extent, self._buffer.data[: extent.size], ReadPriority.NOW)
        return self._buffer[: self._page_bytes[kind]]

    def occupy(self, kind: int, slot: int) -> None:
        states = self._states[kind]
        states.extend(bytes(max(0, slot + 1 - len(states))))
        states[slot] = _USED

    def release(self, kind: int, slot: int) -> None:
        self._states[kind][slot] = _FREE

    def clear(self) -> None:
        """Frees every slot, but leaves its bytes until `trim`."""
        self._states = [bytearray(len(states)) for states in self._states]

    def trim(self) -> None:
        """Gives the free slots at the end of each file back to the filesystem."""
        for kind, states in enumerate(self._states):
            slots = states.rfind(_USED) + 1
            if slots < len(states):
                if kind in self._files:
                    os.ftruncate(self._files[kind].fileno(), slots * self.slot_bytes[kind])
                del states[slots:]

    def open(self) -> None:
        """Does nothing, because each file is opened when it is made."""

    def read(self, extent: Extent, into: memoryview, priority: ReadPriority) -> None:
        with _explain_errors():
            descriptor = self._files[extent.file].fileno()
            done = 0
            while done < extent.size:
                count = os.preadv(descriptor, [into[done:]], extent.offset + done)
                if not count:
                    raise OSError(None, "the file was cut short")
                done += count

    def close(self) -> None:
        while self._files:
            _, file = self._files.popitem()
            file.close()

    @cached_property
    def _buffer(self) -> NDArray[np.uint8]:
        """Memory for one page that is aligned for direct I/O, which the heap's slots need not be."""
        return Arena(max(self.slot_bytes)).bytes

    def _file(self, kind: int) -> IO[bytes]:
        if kind not in self._files:
            self._files[kind] = TemporaryFile(buffering=0, dir=temporary_folder())  # noqa: SIM115
            use_direct_io(self._files[kind].fileno())
        return self._files[kind]


@contextmanager
def _explain_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TightfitError(
            f"The KV cache does not fit in memory, and cannot go to {temporary_folder()}: {error.strerror}. {_REMEDY}"
        ) from error
