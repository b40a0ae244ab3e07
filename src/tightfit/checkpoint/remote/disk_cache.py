"""Keeps blocks of one commit's files on disk, under a cap that all commits share.

Every block is checked against its hash whenever it is read, so readers hold no lock: whatever is evicted under them,
half written or damaged is just a miss.

To make room, other commits give way first. Then go the experts with the lowest decayed count of uses, held as a
`score`: the count's logarithm, on a clock that advances by one each half-life. Always-used weights never make way for
more of the same commit, since under a cycle whatever they made way for would be evicted before its turn.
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

import numpy as np
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from tightfit.checkpoint.remote.cache_index import CacheIndex, cost
from tightfit.errors import TightfitError
from tightfit.platform.files import BLOCK, LONGEST_READ, open_direct
from tightfit.sizes import MB, MIB, format_size, round_up

_MOST_BLOCKS = LONGEST_READ // BLOCK  # in an entry
_SUM_BYTES = 8
_BOOKKEEPING = MIB  # folders, and an index that is empty
_HALF_LIFE = 4  # caps' worth of reading
_IDLE_SECONDS = 600  # after which a commit's always-used weights give way to another's experts
_REMEMBERED = 1 << 18  # scores of what is not in the cache


def _number(text: str) -> int:
    return xxh3_64_intdigest(text.encode()) >> 2


def _sums(file: int, first: int, blocks: Sequence[memoryview]) -> bytes:
    """Seeded by where each block belongs, so that the right bytes of another place do not pass."""
    return b"".join(xxh3_64_digest(block, file + number) for number, block in enumerate(blocks, first))


def _cut(sums: bytes, start: int, stop: int) -> bytes:
    return sums[_SUM_BYTES * start : _SUM_BYTES * stop]


def _runs(missing: Sequence[bool]) -> list[range]:
    runs = (list(run) for absent, run in groupby(range(len(missing)), missing.__getitem__) if absent)
    return [range(run[0], run[-1] + 1) for run in runs]


class DiskCache:
    """Until `claim`, it takes only room that is free, so a job that is just planned or is refused evicts nothing."""

    def __init__(self, folder: Path, repo: str, commit: str, cap: int, beside: int = 0) -> None:
        """`beside` is what else counts against the cap."""
        self._ledger, self._repo, self._commit = CacheIndex(folder), repo, commit
        self._model = _number(f"{repo}@{commit}")
        self.room = cap - beside - _BOOKKEEPING
        if (short := cost(_MOST_BLOCKS) - self.room) > 0:
            raise TightfitError(
                f"A disk cache of {format_size(cap)} is too small for one read. "
                f"The smallest that works is --disk {round_up(cap + short, MB) // MB}MB."
            )
        self._claimed = False
        self._remembered = np.full(_REMEMBERED, -np.inf)  # by a hash of the place, so a favourite returns as one

    def available(self) -> int:
        """The most that the disk could hold of it."""
        return self._ledger.transact(self._used) + shutil.disk_usage(self._ledger.folder).free

    def over_cap(self) -> bool:
        return self._ledger.transact(self._used) > self.room

    def claim(self, may_fetch: int) -> None:
        """Brings the cache under its cap, if the disk has room for what it may then grow to."""

        def work(index: sqlite3.Connection) -> None:
            self._ledger.reconcile(index)
            used, free = self._used(index), shutil.disk_usage(self._ledger.folder).free
            own = index.execute("SELECT total(bytes) FROM models WHERE id = ?", (self._model,)).fetchone()[0]
            if min(self.room - used, may_fetch - own) > free:
                raise TightfitError(
                    f"The disk has {format_size(free)} free, which is less than the cache may grow by. Make room, use "
                    f"--disk {format_size(0.9 * (used + free))} or less, or set HF_HOME to a folder on a larger disk."
                )
            self._evict(index, used - self.room, chain(self._victims(index, True), self._worst(index, self._model, 1)))

        self._ledger.transact(work)
        self._claimed = True

    def load(self, name: str, first: int, blocks: Sequence[memoryview], always: bool) -> list[range]:
        """Fills what it can of a file's blocks from `first` on, and returns the places in `blocks` that are left."""
        file, missing = self._file(name), [True] * len(blocks)
        for entry, start, low, high, sums in self._ledger.transact(
            partial(self._use, file, first, len(blocks), always)
        ):
            part = blocks[low - first : high - first]
            if self._read(entry, (low - start) * BLOCK, part) and _sums(file, low, part) == sums:
                missing[low - first : high - first] = [False] * len(part)
            else:
                self._ledger.transact(partial(self._ledger.remove, entries=[entry]))
        return _runs(missing)

    def store(
        self, name: str, first: int, blocks: Sequence[memoryview], always: bool, intact: Callable[[], bool]
    ) -> bool:
        """Keeps blocks if they are worth their room. `intact` says that their memory has not been given back."""
        file = self._file(name)
        sums = _sums(file, first, blocks)

        def work(index: sqlite3.Connection) -> bool:
            missing, clock = [True] * len(blocks), self._tick(index, len(blocks))
            for _, start, count, *_ in self._overlapping(index, file, first, len(blocks)):  # fetched by another thread
                for number in range(max(start, first), min(start + count, first + len(blocks))):
                    missing[number - first] = False
            parts = (run[at : at + _MOST_BLOCKS] for run in _runs(missing) for at in range(0, len(run), _MOST_BLOCKS))
            for part in parts:
                start, place = first + part.start, (file + first + part.start) % _REMEMBERED
                score = self._remembered[place] = float(np.logaddexp2(self._remembered[place], clock))
                victims = self._victims(index, always, np.inf if always else score) if self._claimed else iter(())
                if not self._evict(index, self._used(index) + cost(len(part)) - self.room, victims):
                    return False
                row = self._model, file, start, len(part), always, score, _cut(sums, part.start, part.stop)
                entry = index.execute("INSERT INTO entries VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", row).lastrowid or 0
                index.commit()
                self._write(entry, blocks[part.start : part.stop])
            return True

        return intact() and self._ledger.transact(work)

    def _file(self, name: str) -> int:
        return _number(f"{self._repo}@{self._commit}/{name}")

    def _use(
        self, file: int, first: int, count: int, always: bool, index: sqlite3.Connection
    ) -> list[tuple[int, int, int, int, bytes]]:
        """Counts a use of each entry that overlaps. Gives its id and first block, and the overlap's ends and sums."""
        found = []
        for entry, start, size, score, sums in self._overlapping(index, file, first, count):
            low, high = max(start, first), min(start + size, first + count)
            clock = self._tick(index, high - low)
            share = (high - low) / size  # neighbours have a block in common, and that is hardly a use
            score = float(np.logaddexp2(score, clock + np.log2(share)))
            update = "UPDATE entries SET score = ?, always = always OR ? WHERE id = ?"
            index.execute(update, (score, always and share > 0.5, entry))
            found.append((entry, start, low, high, _cut(sums, low - start, high - start)))
        return found

    def _tick(self, index: sqlite3.Connection, blocks: int) -> float:
        """Advances this commit's clock by a read."""
        row = index.execute("SELECT clock FROM models WHERE id = ?", (self._model,)).fetchone()
        if row is None:
            index.execute("INSERT INTO models VALUES (?, ?, ?, 0, 0, 0)", (self._model, self._repo, self._commit))
        clock = float(row[0] if row else 0) + blocks * BLOCK / (_HALF_LIFE * self.room)
        index.execute("UPDATE models SET clock = ?, used = ? WHERE id = ?", (clock, time.time(), self._model))
        return clock

    @staticmethod
    def _overlapping(
        index: sqlite3.Connection, file: int, first: int, count: int
    ) -> list[tuple[int, int, int, float, bytes]]:
        query = "SELECT id, first, blocks, score, sums FROM entries WHERE file = ? AND first > ? AND first < ?"
        rows = index.execute(query, (file, first - _MOST_BLOCKS, first + count))
        return [row for row in rows if max(row[1], first) < min(row[1] + row[2], first + count)]

    @staticmethod
    def _used(index: sqlite3.Connection) -> int:
        return int(index.execute("SELECT total(bytes) FROM models").fetchone()[0])

    def _victims(self, index: sqlite3.Connection, always: bool, below: float = np.inf) -> Iterator[tuple[int, ...]]:
        """What may make way for a newcomer, the least useful first."""
        others = index.execute("SELECT id, used FROM models WHERE id != ? AND bytes ORDER BY used", (self._model,))
        for model, used in others.fetchall():
            yield from self._worst(index, model, 0)
            if always or used < time.time() - _IDLE_SECONDS:
                yield from self._worst(index, model, 1)
        yield from self._worst(index, self._model, 0, below)

    @staticmethod
    def _worst(index: sqlite3.Connection, model: int, always: int, below: float = np.inf) -> Iterator[tuple[int, ...]]:
        query = "SELECT id, blocks, file + first, score FROM entries WHERE model = ? AND always = ? AND score <= ?"
        yield from index.execute(f"{query} ORDER BY score", (model, always, below))

    def _evict(self, index: sqlite3.Connection, excess: int, victims: Iterator[tuple[int, ...]]) -> bool:
        """Frees `excess` bytes, or else nothing."""
        chosen = []
        while excess > 0 and (victim := next(victims, None)):
            entry, blocks, place, score = victim
            self._remembered[int(place) % _REMEMBERED] = score
            chosen.append(entry)
            excess -= cost(blocks)
        self._ledger.remove(index, chosen if excess <= 0 else ())
        return excess <= 0

    def _read(self, entry: int, offset: int, blocks: Sequence[memoryview]) -> bool:
        try:
            with open(self._ledger.path(entry), "rb", buffering=0, opener=open_direct) as file:
                return os.preadv(file.fileno(), blocks, offset) == len(blocks) * BLOCK
        except OSError:
            return False

    def _write(self, entry: int, blocks: Sequence[memoryview]) -> None:
        with open(self._ledger.path(entry), "wb", buffering=0, opener=open_direct) as file:
            if os.writev(file.fileno(), blocks) < len(blocks) * BLOCK:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
