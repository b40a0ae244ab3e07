"""The disk cache, which keeps blocks of remote files under a cap that all cached commits share.

Every block is checked against its checksum whenever it is read. So readers hold no lock while they read: a block that
is evicted under them, half written or damaged is just a miss.

Other commits' entries are evicted first. Then go this commit's experts, those with the lowest decayed count of uses
first. That count is stored as a `score`: its base-2 logarithm, on a clock that advances by one each half-life, so that
no stored score has to be updated as time passes.

Weights that every token uses are never evicted for more of the same commit. They are read in a cycle, so whatever
replaced them would itself be evicted before its next use.
"""

import errno
import os
import shutil
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from tightfit.checkpoint.remote.cache_index import CacheIndex, entry_bytes
from tightfit.errors import TightfitError
from tightfit.platform.files import CACHE_BLOCK_BYTES, MAX_REQUEST_BYTES, open_direct
from tightfit.sizes import MB, MIB, format_size, round_up

_MAX_ENTRY_BLOCKS = MAX_REQUEST_BYTES // CACHE_BLOCK_BYTES
_CHECKSUM_BYTES = 8
_FIXED_OVERHEAD = MIB  # the folders, and an empty index
_HALF_LIFE_CAPACITIES = 4  # counts halve each time that this many times the capacity has been read
_IDLE_SECONDS = 600  # after this, a commit's always-used weights may be evicted for another commit's experts
_GHOST_SLOTS = 1 << 18
_SUGGESTED_DISK_SHARE = 0.9


class _CacheHit(NamedTuple):
    """The part of an entry that a read needs: the blocks [start, stop) of the remote file."""

    entry: int
    entry_start: int
    """The entry's own first block."""
    start: int
    stop: int
    checksums: bytes


_Victim = tuple[int, int, int, float]
"""An entry that may be evicted: its id, its number of blocks, its key among the ghost scores, and its score."""


class DiskCache:
    """One commit's view of the disk cache.

    Until `reserve` is called, it fills only free capacity, so a job that is just planned or refused evicts nothing.
    """

    def __init__(self, folder: Path, repo: str, commit: str, cap: int, other_bytes: int = 0) -> None:
        """`other_bytes` are kept outside the cache but count against the cap, like the tokenizer's files."""
        self._index = CacheIndex(folder)
        self._repo = repo
        self._commit = commit
        self._model_id = _hash_id(f"{repo}@{commit}")
        self.capacity = cap - other_bytes - _FIXED_OVERHEAD
        """The bytes that the cap leaves for entries."""
        shortfall = entry_bytes(_MAX_ENTRY_BLOCKS) - self.capacity
        if shortfall > 0:
            raise TightfitError(
                f"A disk cache of {format_size(cap)} is too small for one read. "
                f"The smallest that works is --disk {round_up(cap + shortfall, MB) // MB}MB."
            )
        self._may_evict = False
        # The scores of entries that are not in the cache, by a hash of their file and first block. With them, an
        # expert that was evicted or turned away keeps its history.
        self._ghost_scores = np.full(_GHOST_SLOTS, -np.inf)

    def available_bytes(self) -> int:
        """Returns the size that the cache could reach on this disk: what it takes now, and the free space."""
        return self._index.transact(_used_bytes) + shutil.disk_usage(self._index.folder).free

    def is_over_cap(self) -> bool:
        return self._index.transact(_used_bytes) > self.capacity

    def reserve(self, may_fetch: int) -> None:
        """Brings the cache under its cap, and allows eviction from now on.

        `may_fetch` is the size of the commit's remote files. Raises if the disk cannot hold what the cache may grow to.
        """

        def work(db: sqlite3.Connection) -> None:
            self._index.reconcile(db)
            used = _used_bytes(db)
            free = shutil.disk_usage(self._index.folder).free
            (already_cached,) = db.execute("SELECT total(bytes) FROM models WHERE id = ?", (self._model_id,)).fetchone()
            growth = min(self.capacity - used, may_fetch - already_cached)
            if growth > free:
                suggested = format_size(_SUGGESTED_DISK_SHARE * (used + free))
                raise TightfitError(
                    f"The disk has {format_size(free)} free, which is less than the cache may grow by. Make room, use "
                    f"--disk {suggested} or less, or set HF_HOME to a folder on a larger disk."
                )
            # If the cap has shrunk, even this commit's always-used weights may have to go.
            victims = chain(self._victims(db, always=True), _lowest_scores(db, self._model_id, always=True))
            self._evict(db, used - self.capacity, victims)

        self._index.transact(work)
        self._may_evict = True

    def load(self, name: str, first: int, blocks: Sequence[memoryview], always: bool) -> list[range]:
        """Fills `blocks` with what the cache has of a file, from block `first` on. Returns the indexes still missing.

        Here and below, `always` says that every token uses these blocks.
        """
        file = self._file_id(name)
        is_missing = [True] * len(blocks)
        hits = self._index.transact(partial(self._record_use, file=file, first=first, count=len(blocks), always=always))
        for hit in hits:
            wanted = slice(hit.start - first, hit.stop - first)
            buffers = blocks[wanted]
            was_read = self._read_entry(hit.entry, (hit.start - hit.entry_start) * CACHE_BLOCK_BYTES, buffers)
            if was_read and _checksums(file, hit.start, buffers) == hit.checksums:
                is_missing[wanted] = [False] * len(buffers)
            else:
                self._index.transact(partial(self._index.remove, entries=[hit.entry]))
        return _true_runs(is_missing)

    def store(
        self, name: str, first: int, blocks: Sequence[memoryview], always: bool, is_intact: Callable[[], bool]
    ) -> bool:
        """Caches blocks of a file, unless that would evict more useful ones. Returns whether all are now cached.

        `is_intact` is asked after the blocks are hashed. It says that their memory has not been released meanwhile.
        """
        file = self._file_id(name)
        checksums = _checksums(file, first, blocks)

        def work(db: sqlite3.Connection) -> bool:
            clock = self._advance_clock(db, len(blocks))
            for part in _plan_entries(db, file, first, len(blocks)):
                start = first + part.start
                slot = (file + start) % _GHOST_SLOTS
                score = float(np.logaddexp2(self._ghost_scores[slot], clock))
                self._ghost_scores[slot] = score

                excess = _used_bytes(db) + entry_bytes(len(part)) - self.capacity
                victims: Iterator[_Victim] = iter(())
                if self._may_evict:
                    victims = self._victims(db, always=always, max_score=np.inf if always else score)
                if not self._evict(db, excess, victims):
                    return False

                part_checksums = _slice_checksums(checksums, part.start, part.stop)
                row = (self._model_id, file, start, len(part), always, score, part_checksums)
                entry = db.execute("INSERT INTO entries VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", row).lastrowid or 0
                db.commit()  # before the file exists, so that no file is ever unaccounted for
                self._write_entry(entry, blocks[part.start : part.stop])
            return True

        return is_intact() and self._index.transact(work)

    def _file_id(self, name: str) -> int:
        return _hash_id(f"{self._repo}@{self._commit}/{name}")

    def _record_use(self, db: sqlite3.Connection, file: int, first: int, count: int, always: bool) -> list[_CacheHit]:
        """Finds the entries that have any of `count` blocks from `first` on, and raises their scores."""
        hits = []
        for entry, entry_start, entry_blocks, score, checksums in _overlapping_entries(db, file, first, count):
            start = max(entry_start, first)
            stop = min(entry_start + entry_blocks, first + count)
            clock = self._advance_clock(db, stop - start)
            # A use counts by the share of the entry that it reads, since neighbouring tensors have a block in common.
            share = (stop - start) / entry_blocks
            score = float(np.logaddexp2(score, clock + np.log2(share)))
            update = "UPDATE entries SET score = ?, always = always OR ? WHERE id = ?"
            db.execute(update, (score, always and share > 0.5, entry))
            hit_checksums = _slice_checksums(checksums, start - entry_start, stop - entry_start)
            hits.append(_CacheHit(entry, entry_start, start, stop, hit_checksums))
        return hits

    def _advance_clock(self, db: sqlite3.Connection, blocks: int) -> float:
        """Advances this commit's clock by a read of this many blocks, and returns it."""
        row = db.execute("SELECT clock FROM models WHERE id = ?", (self._model_id,)).fetchone()
        if row is None:
            db.execute("INSERT INTO models VALUES (?, ?, ?, 0, 0, 0)", (self._model_id, self._repo, self._commit))
        clock = float(row[0]) if row else 0.0
        clock += blocks * CACHE_BLOCK_BYTES / (_HALF_LIFE_CAPACITIES * self.capacity)
        db.execute("UPDATE models SET clock = ?, used = ? WHERE id = ?", (clock, time.time(), self._model_id))
        return clock

    def _victims(self, db: sqlite3.Connection, *, always: bool, max_score: float = np.inf) -> Iterator[_Victim]:
        """Yields the entries that may be evicted for a new one, the least useful first.

        `always` describes the new entry. Of this commit's experts, only those that score at most `max_score` may go.
        """
        others = db.execute("SELECT id, used FROM models WHERE id != ? AND bytes ORDER BY used", (self._model_id,))
        for model, last_used in others.fetchall():
            yield from _lowest_scores(db, model, always=False)
            if always or last_used < time.time() - _IDLE_SECONDS:
                yield from _lowest_scores(db, model, always=True)
        yield from _lowest_scores(db, self._model_id, always=False, max_score=max_score)

    def _evict(self, db: sqlite3.Connection, excess: int, victims: Iterator[_Victim]) -> bool:
        """Frees at least `excess` bytes. If the victims do not add up to that, evicts nothing and returns False."""
        chosen = []
        while excess > 0:
            victim = next(victims, None)
            if victim is None:
                return False
            entry, blocks, ghost_key, score = victim
            self._ghost_scores[int(ghost_key) % _GHOST_SLOTS] = score
            chosen.append(entry)
            excess -= entry_bytes(blocks)
        self._index.remove(db, chosen)
        return True

    def _read_entry(self, entry: int, offset: int, blocks: Sequence[memoryview]) -> bool:
        """Reads blocks from an entry's file, and returns whether all of them were there."""
        try:
            with open(self._index.entry_path(entry), "rb", buffering=0, opener=open_direct) as file:
                return os.preadv(file.fileno(), blocks, offset) == len(blocks) * CACHE_BLOCK_BYTES
        except OSError:
            return False

    def _write_entry(self, entry: int, blocks: Sequence[memoryview]) -> None:
        with open(self._index.entry_path(entry), "wb", buffering=0, opener=open_direct) as file:
            if os.writev(file.fileno(), blocks) < len(blocks) * CACHE_BLOCK_BYTES:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _used_bytes(db: sqlite3.Connection) -> int:
    return int(db.execute("SELECT total(bytes) FROM models").fetchone()[0])


def _overlapping_entries(
    db: sqlite3.Connection, file: int, first: int, count: int
) -> list[tuple[int, int, int, float, bytes]]:
    """Returns (id, first block, blocks, score, checksums) of each entry with any of `count` blocks from `first` on."""
    stop = first + count
    query = "SELECT id, first, blocks, score, sums FROM entries WHERE file = ? AND first > ? AND first < ?"
    entries = []
    for row in db.execute(query, (file, first - _MAX_ENTRY_BLOCKS, stop)):
        entry_start, entry_blocks = row[1:3]
        if max(entry_start, first) < min(entry_start + entry_blocks, stop):
            entries.append(row)
    return entries


def _plan_entries(db: sqlite3.Connection, file: int, first: int, count: int) -> Iterator[range]:
    """Divides `count` blocks into new entries, without those that another thread has cached meanwhile.

    The ranges count from `first`.
    """
    is_missing = [True] * count
    for _, entry_start, entry_blocks, _, _ in _overlapping_entries(db, file, first, count):
        for block in range(max(entry_start, first), min(entry_start + entry_blocks, first + count)):
            is_missing[block - first] = False
    for run in _true_runs(is_missing):
        for offset in range(0, len(run), _MAX_ENTRY_BLOCKS):
            yield run[offset : offset + _MAX_ENTRY_BLOCKS]


def _lowest_scores(db: sqlite3.Connection, model: int, *, always: bool, max_score: float = np.inf) -> Iterator[_Victim]:
    """Yields a commit's always-used entries, or else its experts' entries, from the lowest score up to `max_score`."""
    query = "SELECT id, blocks, file + first, score FROM entries WHERE model = ? AND always = ? AND score <= ?"
    yield from db.execute(f"{query} ORDER BY score", (model, always, max_score))


def _hash_id(text: str) -> int:
    """Hashes a name to 62 bits, so that it fits SQLite's signed integers even with a block number added."""
    return xxh3_64_intdigest(text.encode()) >> 2


def _checksums(file: int, first: int, blocks: Sequence[memoryview]) -> bytes:
    """Hashes each block. The seed is the block's position, so that valid bytes from elsewhere do not pass."""
    return b"".join(xxh3_64_digest(block, file + number) for number, block in enumerate(blocks, first))


def _slice_checksums(checksums: bytes, start: int, stop: int) -> bytes:
    return checksums[_CHECKSUM_BYTES * start : _CHECKSUM_BYTES * stop]


def _true_runs(flags: Sequence[bool]) -> list[range]:
    """Returns the ranges of consecutive indexes whose flag is set."""
    runs = []
    start = 0
    for flag, group in groupby(flags):
        stop = start + len(list(group))
        if flag:
            runs.append(range(start, stop))
        start = stop
    return runs
