"""Chooses the size of reads, and how many are in flight, from how long the disk has taken over earlier ones.

A read that the system has been given can be neither cancelled nor overtaken. So reads get only the depth that keeps the
disk busy. By Little's law that is its throughput times the duration of one read, and some more for the time that a
thread takes to issue the next. While the disk has capacity to spare, more depth raises the throughput, which raises the
depth again.
"""

import math

from tightfit.platform.files import MAX_REQUEST_BYTES, ReadPriority
from tightfit.sizes import KIB

_MIN_REQUEST_BYTES = 256 * KIB
_MIN_EFFICIENCY = 0.9  # a smaller request must be this nearly as fast as the best, which it is not if the disk seeks
_REQUEST_SECONDS = 2e-3  # a request that takes longer is split, so that a disk with many channels can use them all
_SPECULATIVE_REQUEST_SECONDS = 1e-3

_MARGIN_SECONDS = {
    ReadPriority.NOW: 3e-4,
    ReadPriority.AHEAD: 8e-3,  # two of the scheduler's time slices, for when arithmetic has every core
    ReadPriority.LIKELY: 3e-4,
    ReadPriority.SPECULATIVE: 3e-4,
}
"""How much more of the disk's time the reads in flight may cover, so that it has work until a thread next runs."""
_THROUGHPUT_SECONDS = 0.25  # older reads count half each time that the disk has been busy for this long


class ReadPacer:
    """Measures one reader's disk, and says what may be read next. It is not thread-safe, and it has no clock."""

    def __init__(self, *, min_depth: int, splits_requests: bool) -> None:
        """`min_depth` reads that are certain to be used may always be in flight.

        Without `splits_requests` they are as large as can be, as suits a reader with no threads to spare.
        """
        self.reads_in_flight = 0
        self._bytes_in_flight = 0
        self._min_depth = min_depth
        self._splits_requests = splits_requests
        self._best_speeds: dict[int, float] = {}
        """By size class: the bytes a second of the fastest single read, which is one that waited for no other."""
        self._request_bytes = MAX_REQUEST_BYTES
        self._speculative_request_bytes = MAX_REQUEST_BYTES
        self._busy_seconds = 0.0
        self._busy_bytes = 0.0
        self._counted_until = 0.0

    @property
    def throughput(self) -> float:
        """The bytes a second that the disk has lately read while it had work, or 0 before the first read."""
        return self._busy_bytes / self._busy_seconds if self._busy_seconds else 0.0

    def request_bytes(self, priority: ReadPriority) -> int:
        """Returns how much one request should read. It is a power of two."""
        return self._speculative_request_bytes if priority is ReadPriority.SPECULATIVE else self._request_bytes

    def admits(self, size: int, priority: ReadPriority) -> bool:
        """Returns whether one more read may start."""
        min_depth = self._min_depth if priority.is_certain else 1
        seconds = self._seconds_alone(size)
        if priority is not ReadPriority.SPECULATIVE:
            seconds *= 2  # so that the depth soon grows to what the disk can take
        max_bytes = self.throughput * (seconds + _MARGIN_SECONDS[priority])
        return self.reads_in_flight < min_depth or self._bytes_in_flight < max_bytes

    def start(self, size: int, *, now: float) -> None:
        if not self.reads_in_flight:
            self._counted_until = now
        self.reads_in_flight += 1
        self._bytes_in_flight += size

    def finish(self, size: int, *, started: float, now: float) -> None:
        self.reads_in_flight -= 1
        self._bytes_in_flight -= size
        if self._busy_seconds > _THROUGHPUT_SECONDS:
            self._busy_seconds /= 2
            self._busy_bytes /= 2
        self._busy_seconds += now - self._counted_until
        self._busy_bytes += size
        self._counted_until = now

        size_class = _size_class(size)
        if now > started and size / (now - started) > self._best_speeds.get(size_class, 0):
            self._best_speeds[size_class] = size / (now - started)
            self._speculative_request_bytes = self._size_for(_SPECULATIVE_REQUEST_SECONDS)
            if self._splits_requests:
                self._request_bytes = self._size_for(_REQUEST_SECONDS)

    def _seconds_alone(self, size: int) -> float:
        """Returns how long a read of this size takes if the disk has no other."""
        speed = self._best_speeds.get(_size_class(size)) or max(self._best_speeds.values(), default=math.inf)
        return size / speed

    def _size_for(self, seconds: float) -> int:
        """Halves the largest request until it takes `seconds`, or until that would cost speed."""
        best_speed = max(self._best_speeds.values())
        size = MAX_REQUEST_BYTES
        while size > _MIN_REQUEST_BYTES and size > best_speed * seconds:
            half = size // 2
            if half not in self._best_speeds:
                return half if max(self._best_speeds) > half else size  # it is tried once a larger one has been
            if self._best_speeds[half] < _MIN_EFFICIENCY * best_speed:
                break
            size = half
        return size


def _size_class(size: int) -> int:
    """Returns the nearest power of two."""
    return 1 << round(math.log2(size))
