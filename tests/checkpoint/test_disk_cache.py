"""What the disk cache keeps, and that it gives only the right bytes."""

import mmap
import random
import sqlite3
import time
from contextlib import closing

import pytest
from hub_server import disk_usage
from hypothesis import given, settings
from hypothesis import strategies as st

from tightfit import TightfitError
from tightfit.checkpoint.remote.cache_index import CacheIndex, entry_bytes
from tightfit.checkpoint.remote.disk_cache import DiskCache
from tightfit.checkpoint.remote.remote_files import CachedRanges
from tightfit.platform.files import CACHE_BLOCK_BYTES

DATA = random.Random(0).randbytes(400 * CACHE_BLOCK_BYTES - 1234)
UNIT = 8  # blocks


class Link:
    def __init__(self):
        self.blocks = 0

    def fetch(self, file, offset, buffers, cancelled):
        self.blocks += len(buffers)
        for number, buffer in enumerate(buffers):
            part = DATA[offset + number * CACHE_BLOCK_BYTES : offset + (number + 1) * CACHE_BLOCK_BYTES]
            buffer[: len(part)] = part


class User:
    def __init__(self, folder, units=10, commit="a"):
        self.link, self.cap = Link(), (1 << 20) + units * entry_bytes(UNIT)
        self.ranges = CachedRanges(self.link, DiskCache(folder, "org/model", commit, self.cap))
        self.ranges.cache.reserve(0)

    def read(self, offset, size, always=False):
        """Whether it was all in the cache."""
        before, into = self.link.blocks, memoryview(mmap.mmap(-1, size))
        self.ranges.read("file", offset, into, always)
        assert into.tobytes() == DATA[offset : offset + size]
        return self.link.blocks == before

    def hits(self, units, always=False):
        return [unit for unit in units if self.read(unit * UNIT * CACHE_BLOCK_BYTES, UNIT * CACHE_BLOCK_BYTES, always)]


READS = st.tuples(st.integers(0, len(DATA) // 4096), st.integers(1, 100 * CACHE_BLOCK_BYTES), st.booleans())


@settings(max_examples=25)
@given(st.lists(READS, max_size=12), st.sampled_from([9, 20, 70]))
def test_any_reads_are_right_and_keep_the_cap(tmp_path_factory, reads, units):
    folder = tmp_path_factory.mktemp("cache")
    user, reads = User(folder, units), [(4096 * at, min(size, len(DATA) - 4096 * at), on) for at, size, on in reads]
    for read in reads:
        user.read(*read)
        assert disk_usage(folder) <= user.cap
    assert units < 70 or (user.link.blocks <= 400 and all(User(folder, units).read(*read) for read in reads))
    CacheIndex(folder).clear()


def test_always_used_weights_come_first_and_a_cycle_keeps_what_fits(tmp_path):
    user = User(tmp_path)
    for _ in range(5):
        user.hits(range(20, 30))
    assert user.hits(range(12), always=True) == []
    user.hits([20] * 9)
    assert user.hits(range(12), always=True) == list(range(10))


def test_favourites_outlast_a_cycle_longer_than_the_cache(tmp_path):
    user, others = User(tmp_path), random.Random(0)
    for _ in range(8):
        hits = user.hits([*range(6), *others.sample(range(6, 49), 12)])
    assert hits[:6] == list(range(6))
    for _ in range(12):  # until their counts have decayed
        hits = user.hits(range(10, 19))
    assert hits == list(range(10, 19))


def test_a_smaller_cap_keeps_the_most_useful_of_an_earlier_run(tmp_path):
    user = User(tmp_path, 30)
    user.hits([29], always=True), user.hits([*range(20, 28)] * 3 + [*range(20)])
    user = User(tmp_path, 9)
    assert disk_usage(tmp_path) <= user.cap and user.hits(range(20, 30)) == [*range(20, 28), 29]


def test_another_commit_gives_way_but_keeps_its_always_used_weights_while_in_use(tmp_path, monkeypatch):
    old, new = User(tmp_path, commit="a"), User(tmp_path, commit="b")
    old.hits(range(4), always=True), old.hits(range(4, 10))
    assert new.hits(range(10)) == [] and old.hits(range(4), always=True) == [0, 1, 2, 3]
    later = time.time() + 3600
    monkeypatch.setattr(time, "time", lambda: later)
    new.hits(range(10))
    assert new.hits(range(10)) == list(range(10))


def test_any_damage_to_the_index_is_survived(tmp_path):
    chance, index = random.Random(0), tmp_path / "index.sqlite"
    for _ in range(60):
        User(tmp_path).hits(chance.sample(range(20), 3))
        data = bytearray(index.read_bytes())
        written = [at for at in range(64, len(data)) if data[at]]  # past the format's version
        for at in chance.sample(written, 4):
            data[at] = chance.randrange(256)
        index.write_bytes(data)
        user = User(tmp_path)
        user.hits(chance.sample(range(20), 6))
        assert disk_usage(tmp_path) <= user.cap


def test_a_later_format_is_left_alone(tmp_path):
    User(tmp_path).hits([0])
    with closing(sqlite3.connect(tmp_path / "index.sqlite")) as index:
        assert index.execute("PRAGMA user_version").fetchone() == (1,)
        index.execute("PRAGMA user_version = 2")
    with pytest.raises(TightfitError, match=r"has format 2.*cache clear"):
        User(tmp_path)
    assert CacheIndex(tmp_path).clear() == UNIT * CACHE_BLOCK_BYTES and User(tmp_path).hits([0, 0]) == [0]
