"""Sizes, read layouts, the decayed cache and container limits."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tightfit import TightfitError
from tightfit.memory.lfu_policy import DecayedCache
from tightfit.platform import process
from tightfit.platform.arena import Arena
from tightfit.platform.async_reader import AsyncReader, max_read_bytes, plan_reads
from tightfit.platform.files import Extent, LocalFiles, ReadPriority
from tightfit.sizes import format_size, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("1GB", 10**9),
        ("1GiB", 2**30),
        (" 1.5 gb ", 15 * 10**8),
        ("300M", 3 * 10**8),
        (".5Mi", 2**19),
        ("42", 42),
        (7, 7),
    ],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    "text",
    ["", "GB", "-1GB", "1,5GB", "1GBs", "1e9", "1 G B", "1iB", "9" * 5000, 1.5, True],
    ids=lambda text: repr(text)[:9],
)
def test_misspelled_sizes(text):
    with pytest.raises(TightfitError, match="size"):
        parse_size(text)


@given(st.integers(0, 10**15))
def test_a_printed_size_reads_back(size):
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.005)


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 50_000), st.integers(1, 20_000)), min_size=1, max_size=8))
def test_extents_arrive_where_their_layout_says(tmp_path_factory, ranges):
    paths = [tmp_path_factory.getbasetemp() / name for name in "ab"]
    data = [bytes((index * step + index // 251) % 256 for index in range(70_001)) for step in (3, 7)]
    for path, content in zip(paths, data, strict=True):
        path.write_bytes(content)
    extents = [Extent(*numbers) for numbers in ranges]
    layout = plan_reads(extents)
    assert layout.size <= sum(max_read_bytes(extent.size) for extent in extents)
    arena = Arena(layout.size)
    reader = AsyncReader(LocalFiles(paths), arena)
    reader.read(layout, 0, ReadPriority.NOW).wait()
    reader.close()
    for (file, offset, size), place in zip(extents, layout.offsets, strict=True):
        assert arena.bytes[place : place + size].tobytes() == data[file][offset : offset + size]


def test_neighbours_share_a_read():
    assert len(plan_reads([Extent(0, 5000, 100), Extent(0, 10, 4990), Extent(0, 90_000, 1)]).reads) == 2


def visit(cache, keys):
    hits = 0
    for key in keys:
        cache.use(key, 1)
        hits += key in cache.slot_of or cache.claim(key) is None
        cache.release(key)
    cache.advance(1)
    return hits


def test_the_cache_keeps_favourites_through_a_cycle_and_then_follows_a_change():
    cache = DecayedCache(np.zeros(100), 5, half_life=4)
    for favourites in ([0, 1, 2, 3], [4, 5, 6, 7]):
        for step in range(2000):  # long enough for the counts to be rescaled
            hits = visit(cache, [*favourites, *(10 + (3 * step + i) % 90 for i in range(3))])
        assert hits == 4  # "least recently used" would have none


def test_held_slots_are_never_claimed():
    cache = DecayedCache(np.zeros(9), 2, half_life=1)
    cache.evict(0, hold=True)
    assert [cache.claim(5), cache.claim(6)] == [1, None]


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/box\n",
            "sys/fs/cgroup/pod/box/memory.max": "max",
            "sys/fs/cgroup/pod/memory.max": "900",
            "sys/fs/cgroup/pod/memory.current": "500",
            "sys/fs/cgroup/pod/memory.stat": "anon 400\ninactive_file 100\n",
            "sys/fs/cgroup/pod/cpu.max": "50000 100000",
        },
        {
            "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "900",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "500",
            "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 100\n",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "100000",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
        },
    ],
    ids=["v2", "v1"],
)
def test_a_containers_limits_count(files, tmp_path):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (process.available_bytes(tmp_path), process.usable_cores(tmp_path)) == (500, 1)
