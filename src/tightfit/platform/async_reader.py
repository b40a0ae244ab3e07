"""Direct, parallel, coalesced reads from files into the arena."""

import queue
import threading
import time
from collections import deque
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from tightfit.platform.arena import ALIGNMENT, Arena
from tightfit.platform.files import BLOCK, LONGEST_READ, Extent, FileSet, ReadPriority
from tightfit.sizes import round_up

_CLOSING_SECONDS = 0.2


class ReadLayout(NamedTuple):
    """How some extents lie in memory once read: each read is rounded outward, and neighbours share one."""

    reads: list[tuple[Extent, int]]
    """Each read, aligned at its start, and where it goes."""
    places: list[int]
    """Where each extent's first byte lands."""
    size: int


def plan_reads(extents: Sequence[Extent]) -> ReadLayout:
    reads: list[tuple[Extent, int]] = []
    places = [0] * len(extents)
    size = 0
    for index in sorted(range(len(extents)), key=extents.__getitem__):
        file, offset, length = extents[index]
        start, end, place = offset - offset % ALIGNMENT, offset + length, size
        if reads:
            last, last_place = reads[-1]
            if last.file == file and start <= round_up(last.offset + last.size, ALIGNMENT):
                reads.pop()
                start, end, place = last.offset, max(end, last.offset + last.size), last_place
        reads.append((Extent(file, start, end - start), place))
        places[index] = place + offset - start
        size = place + round_up(end - start, ALIGNMENT)
    return ReadLayout(reads, places, size)


def max_read_bytes(size: int) -> int:
    """The room that `size` bytes can take in a layout, wherever in a file they are."""
    return round_up(size, ALIGNMENT) + ALIGNMENT


class ReadFuture:
    """Reads in flight, for one thread to wait on."""

    def __init__(self, reads: int) -> None:
        self.remaining = reads
        self.error: Exception | None = None
        self._latch = threading.Lock()
        self._latch.acquire()

    def count_one(self) -> None:
        self.remaining -= 1
        if not self.remaining:
            self._latch.release()

    def wait(self) -> None:
        if self.remaining:
            self._latch.acquire()
        if self.error:
            raise self.error


class AsyncReader:
    """Threads that serve the most urgent read first, and the oldest among equals.

    Ctrl-C can land inside the Python of an Event or a Queue and leave its lock held for ever. So the caller's side
    uses only operations that are one call into C.
    """

    def __init__(self, files: FileSet, arena: Arena) -> None:
        self.bytes_read = 0
        self._files = files
        self._memory = arena.bytes.data
        self._lanes: list[deque[tuple[Extent, int, ReadPriority, ReadFuture]]] = [deque() for _ in ReadPriority]
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._lock = threading.Lock()  # among the reading threads
        self._busy = 0
        self._closed = False
        self._threads = [
            threading.Thread(target=self._serve, name="tightfit-read", daemon=True) for _ in range(files.threads)
        ]
        files.open()
        for thread in self._threads:
            thread.start()

    def read(self, layout: ReadLayout, destination: int, priority: ReadPriority) -> ReadFuture:
        parts = [
            (Extent(file, start, stop - start), destination + place + start - offset)
            for (file, offset, size), place in layout.reads
            for start, stop in pairwise(
                [offset, *range(offset - offset % BLOCK + LONGEST_READ, offset + size, LONGEST_READ), offset + size]
            )
        ]
        ticket = ReadFuture(len(parts))
        self.bytes_read += layout.size
        self._lanes[priority].extend([(extent, place, priority, ticket) for extent, place in parts])
        self._wake(len(parts))
        return ticket

    def wait_idle(self) -> None:
        """Returns once nothing is writing to the arena."""
        while any(self._lanes) or self._busy:
            self._wake(1)
            time.sleep(2e-4)

    def close(self) -> None:
        """Drops the reads that have not begun. One that has stalled is left to end by itself."""
        self._closed = True
        self._wake(len(self._threads))
        deadline = time.monotonic() + _CLOSING_SECONDS
        for thread in self._threads:
            if thread is not threading.current_thread():  # the garbage collector may close from any thread
                thread.join(max(0, deadline - time.monotonic()))
        self._files.close()

    def _wake(self, threads: int) -> None:
        for _ in range(min(threads, len(self._threads) - self._bell.qsize())):
            self._bell.put(None)

    def _serve(self) -> None:
        while not self._closed:
            work = self._take()
            if work is None:
                self._bell.get()
                continue
            extent, place, priority, ticket = work
            try:
                self._files.read(extent, self._memory[place : place + round_up(extent.size, ALIGNMENT)], priority)
            except Exception as error:
                ticket.error = error
            with self._lock:
                ticket.count_one()
                self._busy -= 1

    def _take(self) -> tuple[Extent, int, ReadPriority, ReadFuture] | None:
        with self._lock:
            for lane in self._lanes:
                if lane:
                    self._busy += 1  # first, so that `settle` never sees a read in neither place
                    return lane.popleft()
        return None
