"""Models of disks that a machine may not have, and a way to slow its own down to one of them."""

import heapq
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple
from unittest.mock import patch

from tightfit.platform.files import Extent, LocalFiles, ReadPriority


class DiskModel(NamedTuple):
    """A disk whose channels each serve one request at a time, in the order of their arrival."""

    channels: int
    channel_bytes_per_s: float
    latency_seconds: float
    """What each request takes of its channel's time before its first byte."""

    @property
    def bytes_per_s(self) -> float:
        return self.channels * self.channel_bytes_per_s


DISKS = {
    "deep": DiskModel(channels=16, channel_bytes_per_s=100e6, latency_seconds=1e-4),
    "slow": DiskModel(channels=1, channel_bytes_per_s=150e6, latency_seconds=4e-3),
}
"""An NVMe drive that only a deep queue fills, scaled down so that an ordinary disk can stand in, and a hard disk."""


class DiskQueue:
    """Says when each request to a model of a disk ends."""

    def __init__(self, model: DiskModel) -> None:
        self._model = model
        self._free_at = [0.0] * model.channels

    def submit(self, size: int, *, now: float) -> float:
        end = max(now, self._free_at[0]) + self._model.latency_seconds + size / self._model.channel_bytes_per_s
        heapq.heapreplace(self._free_at, end)
        return end


@contextmanager
def simulate_disk(name: str | None) -> Iterator[None]:
    """Makes each read of a local file last as long as it would on one of `DISKS`. Without a name it does nothing."""
    if name is None:
        yield
        return
    disk = DiskQueue(DISKS[name])
    lock = threading.Lock()
    read = LocalFiles.read

    def read_slowly(files: LocalFiles, extent: Extent, into: memoryview, priority: ReadPriority) -> None:
        with lock:
            end = disk.submit(extent.size, now=time.perf_counter())
        read(files, extent, into, priority)
        time.sleep(max(0, end - time.perf_counter()))

    with patch.object(LocalFiles, "read", read_slowly):
        yield
