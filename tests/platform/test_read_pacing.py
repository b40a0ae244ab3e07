"""The depth and size of reads on models of disks, in simulated time, and reads that are cancelled or expedited."""

import heapq
import os
import queue
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from benchmarks.support.simulated_disk import DISKS, DiskModel, DiskQueue
from tightfit.platform.arena import Arena
from tightfit.platform.async_reader import EXTRA_THREAD_BYTES, MAX_EXTRA_THREADS, AsyncReader, plan_reads
from tightfit.platform.files import MAX_REQUEST_BYTES, Extent, LocalFiles, ReadPriority
from tightfit.platform.read_pacer import ReadPacer
from tightfit.platform.time_slices import use_short_time_slices
from tightfit.sizes import KIB, MIB

NVME = DiskModel(channels=16, channel_bytes_per_s=450e6, latency_seconds=8e-5)
SATA = DiskModel(channels=1, channel_bytes_per_s=550e6, latency_seconds=1e-4)
WAKING_SECONDS = 5e-5


def simulate(model, priority, *, extent_bytes, threads, max_bytes_in_flight=64 * MIB):
    """Returns the share of the disk's speed that a backlog of reads gets, and the disk's time that is in flight."""
    pacer = ReadPacer(min_depth=4, splits_requests=threads > 4)
    disk = DiskQueue(model)
    in_flight = []
    ended = []
    now = 0
    while len(ended) < 4000:
        size = min(extent_bytes, pacer.request_bytes(priority))
        bytes_in_flight = sum(size for _, size, _ in in_flight)
        if len(in_flight) < threads and bytes_in_flight + size <= max_bytes_in_flight and pacer.admits(size, priority):
            pacer.start(size, now=now)
            heapq.heappush(in_flight, (disk.submit(size, now=now) + WAKING_SECONDS, size, now))
        else:
            now, size, started = heapq.heappop(in_flight)
            pacer.finish(size, started=started, now=now)
            ended.append(size)
    return sum(ended) / now / model.bytes_per_s, bytes_in_flight / model.bytes_per_s


@pytest.mark.parametrize("priority", [ReadPriority.NOW, ReadPriority.AHEAD])
@pytest.mark.parametrize("extent_bytes", [512 * KIB, 4 * MIB])
@pytest.mark.parametrize("model", [NVME, DISKS["deep"]])
def test_a_disk_with_a_deep_queue_is_filled(model, extent_bytes, priority):
    with_four, _ = simulate(model, priority, extent_bytes=extent_bytes, threads=4)
    paced, _ = simulate(model, priority, extent_bytes=extent_bytes, threads=32, max_bytes_in_flight=48 * MIB)
    assert with_four < 0.26 and paced > 0.85


@pytest.mark.parametrize("priority", ReadPriority)
@pytest.mark.parametrize("model", [SATA, DISKS["slow"]])
def test_a_slow_disk_keeps_its_speed_and_a_short_queue(model, priority):
    largest_reads = 1 / (1 + model.latency_seconds * model.bytes_per_s / MAX_REQUEST_BYTES)
    share, queued_seconds = simulate(model, priority, extent_bytes=4 * MIB, threads=32)
    assert share > 0.9 * largest_reads
    most_reads = 2 if priority is ReadPriority.SPECULATIVE else 4
    assert queued_seconds <= most_reads * MAX_REQUEST_BYTES / model.bytes_per_s


class GatedFiles:
    """A file that one thread reads, and only as often as the test allows."""

    threads = 1

    def __init__(self):
        self.started = queue.SimpleQueue()
        self.gate = threading.Semaphore(0)

    def open(self):
        pass

    def read(self, extent, into, priority):
        self.started.put(extent.offset // MIB)
        self.gate.acquire()

    def close(self):
        pass


def test_the_rest_of_a_cancelled_read_is_dropped_and_an_expedited_one_overtakes():
    files = GatedFiles()
    with closing(AsyncReader(files, Arena(64 * MIB))) as reader:

        def read(offset_mib, size_mib, priority):
            return reader.read(plan_reads([Extent(0, offset_mib * MIB, size_mib * MIB)]), offset_mib * MIB, priority)

        wrong = read(0, 12, ReadPriority.SPECULATIVE)
        assert files.started.get() == 0
        unstarted = read(20, 1, ReadPriority.SPECULATIVE)
        right = read(30, 1, ReadPriority.SPECULATIVE)
        read(40, 1, ReadPriority.AHEAD)
        wrong.cancel()
        unstarted.cancel()
        reader.expedite(right)
        assert unstarted.ready and not wrong.ready

        files.gate.release(3)
        assert right.join() and not wrong.join() and not unstarted.join()
        reader.wait_idle()
        assert [files.started.get(), files.started.get()] == [30, 40] and files.started.empty()
        assert reader.bytes_read == 6 * MIB


def test_a_read_that_has_ended_is_whole_or_says_so_and_writes_no_more(tmp_path):
    choices = random.Random(0)
    data = choices.randbytes(8 * MIB)
    path = tmp_path / "file"
    path.write_bytes(data)
    arena = Arena(16 * MIB)
    with closing(AsyncReader(LocalFiles([path]), arena, extra_threads=8)) as reader:
        for _ in range(40):
            reads = []
            for address in range(0, 16 * MIB, 2 * MIB):
                extents = [Extent(0, choices.randrange(7 * MIB), choices.randrange(1, 400 * KIB)) for _ in range(4)]
                layout = plan_reads(extents)
                reads.append((address, extents, layout, reader.read(layout, address, choices.choice([*ReadPriority]))))
            for address, extents, layout, future in choices.sample(reads, len(reads)):
                choices.choice([future.cancel, lambda future=future: reader.expedite(future)])()
                if future.join():
                    for (_, offset, size), place in zip(extents, layout.offsets, strict=True):
                        assert arena.bytes[address + place :][:size].tobytes() == data[offset : offset + size]
                else:
                    assert future.is_cancelled
                arena.bytes[address : address + 2 * MIB] = 0
            reader.wait_idle()
            assert not arena.bytes.any()


MEASURE_EXTRA_THREADS = """
import sys
from pathlib import Path
from tightfit.platform import process
from tightfit.platform.arena import Arena
from tightfit.platform.async_reader import MAX_EXTRA_THREADS, AsyncReader, plan_reads
from tightfit.platform.files import Extent, LocalFiles, ReadPriority

arena = Arena(1 << 16)
before = process.private_bytes()
reader = AsyncReader(LocalFiles([Path(sys.argv[1])]), arena, extra_threads=MAX_EXTRA_THREADS)
for _ in range(200):
    reader.read(plan_reads([Extent(0, 0, 4096)]), 0, ReadPriority.NOW)
reader.wait_idle()
print(process.private_bytes() - before)
"""


def test_extra_threads_take_what_they_declare(tmp_path):
    """In a new process, since this one's heap may grow by a whole huge page at any time."""
    path = tmp_path / "file"
    path.write_bytes(bytes(64 * KIB))
    added_bytes = int(subprocess.check_output([sys.executable, "-c", MEASURE_EXTRA_THREADS, path]))
    assert added_bytes < MAX_EXTRA_THREADS * EXTRA_THREAD_BYTES


def test_a_reading_thread_needs_none_of_the_scheduling_functions_that_musl_lacks(monkeypatch):
    for name in ("sched_getscheduler", "sched_setscheduler", "sched_getparam"):
        monkeypatch.delattr(os, name, raising=False)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(os.nice, 3).result()
        nice = pool.submit(os.nice, 0).result()
        pool.submit(use_short_time_slices).result()
        assert pool.submit(os.nice, 0).result() == nice
