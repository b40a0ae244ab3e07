"""Direct, parallel, coalesced reads from files into the arena.

`plan_reads` turns the byte ranges that are wanted into a few aligned reads, and `AsyncReader` runs those on threads.
"""

import queue
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tightfit.platform.arena import ALIGNMENT
from tightfit.platform.files import CACHE_BLOCK_BYTES, MAX_REQUEST_BYTES, Extent, FileSet, ReadPriority
from tightfit.platform.read_pacer import ReadPacer
from tightfit.platform.time_slices import use_short_time_slices
from tightfit.sizes import KIB, round_up

MAX_EXTRA_THREADS = 28
"""With the four of local files, that is a thread for each read of eight experts with four tensors each."""
EXTRA_THREAD_BYTES = 64 * KIB
"""What a thread that only reads adds to the resident size."""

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
    """A group of reads, queued or in flight. Only one thread may wait on it.

    The caller's side takes no lock. It only sets `is_cancelled`, and only the pool's threads change the counts. They
    raise `in_flight` before they look at that flag or lower `unread_bytes`, so a future that seems ready is.
    """

    def __init__(self, reads: list[tuple[Extent, int]], priority: ReadPriority) -> None:
        """`reads` has each extent, and its address in the arena."""
        self.priority = priority
        self.unread = deque(reads)
        self.unread_bytes = sum(extent.size for extent, _ in reads)
        """What no thread has begun to read."""
        self.in_flight = 0
        self.is_cancelled = False
        self.error: Exception | None = None
        self._has_ended = False
        self._latch = threading.Lock()  # held until the last read ends
        self._latch.acquire()

    @property
    def has_work(self) -> bool:
        """Whether any read is still to be started."""
        return self.unread_bytes > 0 and not self.is_cancelled

    @property
    def ready(self) -> bool:
        """Whether it will write no more to the arena."""
        return not self.has_work and not self.in_flight

    def next_size(self, request_bytes: int) -> int:
        """Returns the size of the next read: about `request_bytes`, or somewhat more if that leaves no short tail."""
        (_, offset, size), _ = self.unread[0]
        skipped_bytes = offset % CACHE_BLOCK_BYTES
        is_short = skipped_bytes + size <= min(request_bytes * 3 // 2, MAX_REQUEST_BYTES)
        return size if is_short else request_bytes - skipped_bytes

    def start_one(self, taken_bytes: int) -> tuple[Extent, int] | None:
        """Returns the next read and its address, or None if it was cancelled. The caller holds the reader's lock."""
        self.in_flight += 1
        if self.is_cancelled:
            self.finish_one()
            return None
        (file, offset, size), address = self.unread.popleft()
        if taken_bytes < size:
            self.unread.appendleft((Extent(file, offset + taken_bytes, size - taken_bytes), address + taken_bytes))
        self.unread_bytes -= taken_bytes
        return Extent(file, offset, taken_bytes), address

    def finish_one(self) -> None:
        """Records that a read has ended. The caller holds the reader's lock."""
        self.in_flight -= 1
        if self.ready and not self._has_ended:
            self._has_ended = True
            self._latch.release()

    def cancel(self) -> None:
        """Drops the reads that have not begun. The others go on writing to the arena until it is `ready`."""
        self.is_cancelled = True

    def join(self) -> bool:
        """Blocks until it is `ready`, and returns whether everything was read."""
        if not self.ready:
            self._latch.acquire()
        return not self.unread_bytes and not self.error

    def wait(self) -> None:
        """Blocks until every read has ended, and raises if one of them failed."""
        self.join()
        if self.error:
            raise self.error


class _Request(NamedTuple):
    """What one thread reads at a time."""

    extent: Extent
    address: int
    future: ReadFuture
    started: float


class AsyncReader:
    """A pool of threads that serves the most urgent read first, and the oldest among equals.

    A `ReadPacer` decides how large each request is, and how many are in flight.

    Ctrl-C can land inside the Python code of an Event or a Queue and leave its lock held for ever. So the caller's
    side uses only operations that are a single call into C.
    """

    def __init__(self, files: FileSet, arena: ReadDestination, *, extra_threads: int = 0) -> None:
        """`extra_threads` are beyond those that `files` asks for, for a disk that gains from a deeper queue."""
        self._files = files
        self._memory = arena.bytes.data
        self._pacer = ReadPacer(min_depth=files.threads, splits_requests=extra_threads > 0)
        self._queues: dict[ReadPriority, deque[ReadFuture]] = {priority: deque() for priority in ReadPriority}
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()  # idle threads block on this
        self._lock = threading.Lock()  # only the pool's threads take it
        self._certain_bytes = 0
        self._speculative_bytes = 0
        self._closed = False
        self._threads = [
            threading.Thread(target=self._serve, name="tightfit-read", daemon=True)
            for _ in range(files.threads + extra_threads)
        ]
        files.open()
        for thread in self._threads:
            thread.start()

    @property
    def bytes_read(self) -> int:
        """The bytes of all reads so far. A certain one counts once it is queued, and any other as far as it got."""
        return self._certain_bytes + self._speculative_bytes

    def read(self, layout: ReadLayout, destination: int, priority: ReadPriority) -> ReadFuture:
        """Queues a layout's reads into the arena at `destination`. Long reads are split among the threads."""
        future = ReadFuture(
            [(extent, destination + offset) for extent, offset in layout.reads if extent.size], priority
        )
        if priority.is_certain:
            self._certain_bytes += layout.size
        self._enqueue(future, priority)
        return future

    def expedite(self, future: ReadFuture) -> None:
        """Makes what is left of a group of reads urgent."""
        if future.has_work:
            self._enqueue(future, ReadPriority.NOW)  # its old queue drops it once it has no work

    def wait_idle(self) -> None:
        """Blocks until nothing is writing to the arena."""
        while any(self._queues.values()) or self._pacer.reads_in_flight:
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

    def _enqueue(self, future: ReadFuture, priority: ReadPriority) -> None:
        self._queues[priority].append(future)
        if self._pacer.admits(self._pacer.request_bytes(priority), priority):  # or else the next read to end starts it
            self._wake(1)

    def _wake(self, threads: int) -> None:
        """Wakes threads, until `threads` wake-ups are pending."""
        for _ in range(threads - self._wakeups.qsize()):
            self._wakeups.put(None)

    def _serve(self) -> None:
        """Runs one thread of the pool, until the reader is closed."""
        use_short_time_slices()
        request = None
        while True:
            with self._lock:
                if request:
                    self._pacer.finish(request.extent.size, started=request.started, now=time.perf_counter())
                    request.future.finish_one()
                if self._closed:
                    return
                request = self._start_request()
                if request and self._next_in_line():
                    self._wake(1)  # that thread wakes the next in turn
            if request is None:
                self._wakeups.get()
                continue
            extent, address, future, _ = request
            try:
                into = self._memory[address : address + round_up(extent.size, ALIGNMENT)]
                self._files.read(extent, into, future.priority)
            except Exception as error:
                future.error = error

    def _next_in_line(self) -> tuple[ReadFuture, int] | None:
        """Returns the most urgent future that has work, and the size of its next read, if that may start."""
        for priority, futures in self._queues.items():
            while futures and not futures[0].has_work:
                futures.popleft()
            if futures:
                size = futures[0].next_size(self._pacer.request_bytes(priority))
                return (futures[0], size) if self._pacer.admits(size, priority) else None
        return None

    def _start_request(self) -> _Request | None:
        """Takes a request from a future, which stays queued meanwhile, so that `wait_idle` cannot miss it."""
        while next_in_line := self._next_in_line():
            future, size = next_in_line
            if read := future.start_one(size):
                extent, address = read
                if not future.priority.is_certain:
                    self._speculative_bytes += round_up(extent.size, ALIGNMENT)
                now = time.perf_counter()
                self._pacer.start(extent.size, now=now)
                return _Request(extent, address, future, started=now)
        return None
