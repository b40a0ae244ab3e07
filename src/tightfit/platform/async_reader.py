"""Direct, parallel, coalesced reads from files into the arena.

`plan_reads` turns the byte ranges that are wanted into a few aligned reads, and `AsyncReader` runs those on threads.
"""

import queue
import threading
import time
from collections import deque
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tightfit.platform.arena import ALIGNMENT
from tightfit.platform.files import CACHE_BLOCK_BYTES, MAX_REQUEST_BYTES, Extent, FileSet, ReadPriority
from tightfit.sizes import round_up

_CLOSE_TIMEOUT_SECONDS = 0.2
_IDLE_POLL_SECONDS = 2e-4


class ReadDestination(Protocol):
    """An arena, or a part of one that is aligned for direct reads."""

    bytes: NDArray[np.uint8]


class ReadLayout(NamedTuple):
    """The reads that fetch some extents, and where the bytes land. Offsets in memory count from the destination."""

    reads: list[tuple[Extent, int]]
    """Each read, which starts on an aligned file offset, and its offset in memory."""
    offsets: list[int]
    """The offset in memory of each extent's first byte, in the order in which the extents were given."""
    size: int
    """The bytes of memory that the reads fill, with their padding."""


def plan_reads(extents: Sequence[Extent]) -> ReadLayout:
    """Rounds each extent outward to the alignment of direct reads, and merges those that then touch or overlap."""
    reads: list[tuple[Extent, int]] = []
    memory_offsets = [0] * len(extents)
    total_bytes = 0
    for index in sorted(range(len(extents)), key=extents.__getitem__):
        file, offset, size = extents[index]
        start = offset - offset % ALIGNMENT
        end = offset + size
        destination = total_bytes
        if reads:
            previous, previous_destination = reads[-1]
            previous_end = previous.offset + previous.size
            if previous.file == file and start <= round_up(previous_end, ALIGNMENT):
                reads.pop()
                start = previous.offset
                end = max(end, previous_end)
                destination = previous_destination
        reads.append((Extent(file, start, end - start), destination))
        memory_offsets[index] = destination + offset - start
        total_bytes = destination + round_up(end - start, ALIGNMENT)
    return ReadLayout(reads, memory_offsets, total_bytes)


def max_read_bytes(size: int) -> int:
    """Returns the most memory that an extent of `size` bytes can take in a layout, whatever its file offset."""
    return round_up(size, ALIGNMENT) + ALIGNMENT


class ReadFuture:
    """A group of reads in flight. Only one thread may wait on it."""

    def __init__(self, reads: int) -> None:
        self.remaining = reads
        self.error: Exception | None = None
        self._latch = threading.Lock()  # held until the last read ends
        self._latch.acquire()

    def finish_one(self) -> None:
        """Records that a read has ended. The caller holds the reader's lock."""
        self.remaining -= 1
        if not self.remaining:
            self._latch.release()

    def wait(self) -> None:
        """Blocks until every read has ended, and raises if one of them failed."""
        if self.remaining:
            self._latch.acquire()
        if self.error:
            raise self.error


_QueuedRead = tuple[Extent, int, ReadPriority, ReadFuture]
"""What to read, its address in the arena, its priority, and the future that it belongs to."""


class AsyncReader:
    """A pool of threads that serves the most urgent read first, and the oldest among equals.

    Ctrl-C can land inside the Python code of an Event or a Queue and leave its lock held for ever. So the caller's
    side uses only operations that are a single call into C.
    """

    def __init__(self, files: FileSet, arena: ReadDestination) -> None:
        self.bytes_read = 0
        self._files = files
        self._memory = arena.bytes.data
        self._queues: list[deque[_QueuedRead]] = [deque() for _ in ReadPriority]
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()  # idle threads block on this
        self._lock = threading.Lock()  # only the pool's threads take it
        self._in_progress = 0
        self._closed = False
        self._threads = [
            threading.Thread(target=self._serve, name="tightfit-read", daemon=True) for _ in range(files.threads)
        ]
        files.open()
        for thread in self._threads:
            thread.start()

    def read(self, layout: ReadLayout, destination: int, priority: ReadPriority) -> ReadFuture:
        """Queues a layout's reads into the arena at `destination`. Long reads are split among the threads."""
        requests = []
        for (file, offset, size), memory_offset in layout.reads:
            end = offset + size
            split_points = range(offset - offset % CACHE_BLOCK_BYTES + MAX_REQUEST_BYTES, end, MAX_REQUEST_BYTES)
            for start, stop in pairwise([offset, *split_points, end]):
                address = destination + memory_offset + start - offset
                requests.append((Extent(file, start, stop - start), address))
        future = ReadFuture(len(requests))
        self.bytes_read += layout.size
        # Extending by a list is a single call into C, so Ctrl-C leaves all of the requests queued or none.
        self._queues[priority].extend([(extent, address, priority, future) for extent, address in requests])
        self._wake(len(requests))
        return future

    def wait_idle(self) -> None:
        """Blocks until nothing is writing to the arena."""
        while any(self._queues) or self._in_progress:
            self._wake(1)  # in case Ctrl-C came between queuing a read and waking a thread
            time.sleep(_IDLE_POLL_SECONDS)

    def close(self) -> None:
        """Drops the reads that have not begun, and closes the files. A stalled read is left to end by itself."""
        self._closed = True
        self._wake(len(self._threads))
        deadline = time.monotonic() + _CLOSE_TIMEOUT_SECONDS
        for thread in self._threads:
            if thread is not threading.current_thread():  # the garbage collector may close from any thread
                thread.join(max(0, deadline - time.monotonic()))
        self._files.close()

    def _wake(self, threads: int) -> None:
        """Wakes up to `threads` threads. No more wake-ups are left pending than there are threads."""
        for _ in range(min(threads, len(self._threads) - self._wakeups.qsize())):
            self._wakeups.put(None)

    def _serve(self) -> None:
        """Runs one thread of the pool, until the reader is closed."""
        while not self._closed:
            request = self._next_request()
            if request is None:
                self._wakeups.get()
                continue
            extent, address, priority, future = request
            try:
                self._files.read(extent, self._memory[address : address + round_up(extent.size, ALIGNMENT)], priority)
            except Exception as error:
                future.error = error
            with self._lock:
                future.finish_one()
                self._in_progress -= 1

    def _next_request(self) -> _QueuedRead | None:
        with self._lock:
            for requests in self._queues:
                if requests:
                    # Count it first, so that `wait_idle` never finds a read neither queued nor in progress.
                    self._in_progress += 1
                    return requests.popleft()
        return None
