"""The disk cache's folder, and the SQLite index of what is in it.

    lock            held by whichever thread of whichever process is using the index or writing an entry
    index.sqlite    its `user_version` is the format's version
    entries/ID      consecutive blocks of one file of one commit

An entry's row is committed before its file is written, and its file is removed before its row. So wherever a process
is killed, the rows account for all the space in use.
"""

import fcntl
import os
import shutil
import sqlite3
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

from tightfit.errors import TightfitError
from tightfit.platform.files import BLOCK
from tightfit.sizes import KIB

T = TypeVar("T")

VERSION = 1
_PER_ENTRY = 6 * KIB  # its row, that row in the journal, its name in the folder and the filesystem's map of it
_SCHEMA = f"""
PRAGMA auto_vacuum = FULL;
BEGIN;
CREATE TABLE models (id INTEGER PRIMARY KEY, repo TEXT, revision TEXT, bytes INTEGER, clock REAL, used REAL);
CREATE TABLE entries (
    id INTEGER PRIMARY KEY AUTOINCREMENT, model INTEGER, file INTEGER, first INTEGER, blocks INTEGER,
    always INTEGER, score REAL, sums BLOB
);
CREATE INDEX by_place ON entries (file, first);
CREATE INDEX by_worth ON entries (model, always, score);
CREATE TRIGGER added AFTER INSERT ON entries BEGIN
    UPDATE models SET bytes = bytes + new.blocks * {BLOCK} + {_PER_ENTRY} WHERE id = new.model;
END;
CREATE TRIGGER removed AFTER DELETE ON entries BEGIN
    UPDATE models SET bytes = bytes - old.blocks * {BLOCK} - {_PER_ENTRY} WHERE id = old.model;
END;
PRAGMA user_version = {VERSION};
COMMIT;
"""
# Hashes and `reconcile` make up for a power cut. Unlike a write-ahead log, this journal needs no shared memory.
_SETTINGS = f"PRAGMA synchronous = OFF; PRAGMA journal_mode = PERSIST; PRAGMA journal_size_limit = {256 * KIB};"
_TOTAL = f"SELECT total(blocks * {BLOCK} + {_PER_ENTRY}) FROM entries WHERE model = models.id"
_OF_THE_DISK = {
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_READONLY,
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_PERM,
}


def cost(blocks: int) -> int:
    """What an entry counts against the cap."""
    return blocks * BLOCK + _PER_ENTRY


def default_folder() -> Path:
    from huggingface_hub import constants

    return cache_path(constants.HF_ASSETS_CACHE) / "tightfit"


def cache_path(setting: str) -> Path:
    """Returns one of huggingface_hub's folders. Without a home, that library would make a folder named `~`."""
    if setting.startswith("~"):
        raise TightfitError("There is no home folder to keep downloads in. Set HF_HOME to a folder for them.")
    return Path(setting)


class CachedModel(NamedTuple):
    """What the cache has of one commit."""

    repo: str
    commit: str
    bytes: int
    always_used_bytes: int
    last_used: float


class CacheIndex:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._index, self._entries = folder / "index.sqlite", folder / "entries"
        self._connection: sqlite3.Connection | None = None
        self._inode = 0
        self._disconnect = weakref.finalize(self, lambda: None)

    def path(self, entry: int) -> str:
        return f"{self._entries}/{entry}"

    def transact(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Runs `work` alone. If the index proves to be damaged, the cache starts again from nothing."""
        with self._locked():
            try:
                return self._attempt(work)
            except (sqlite3.DatabaseError, TypeError, ValueError) as error:  # the last two, of values that are garbage
                if getattr(error, "sqlite_errorcode", 0) & 0xFF in _OF_THE_DISK:
                    raise
            self._wipe()
            return self._attempt(work)

    def remove(self, index: sqlite3.Connection, entries: Iterable[int]) -> None:
        for entry in entries:
            with suppress(FileNotFoundError):
                os.unlink(self.path(entry))
            index.execute("DELETE FROM entries WHERE id = ?", (entry,))

    def reconcile(self, index: sqlite3.Connection) -> None:
        """Makes the totals true again after a power cut or damage, which can lose rows and leave their files."""
        if index.execute("PRAGMA integrity_check(1)").fetchall() != [("ok",)]:
            raise sqlite3.DatabaseError("the index is damaged")
        for file in os.scandir(self._entries):
            query = "SELECT 1 FROM entries WHERE id = ? AND blocks >= ?"
            if not index.execute(query, (file.name, file.stat().st_size / BLOCK)).fetchone():
                os.unlink(file)
        strays = index.execute("SELECT id FROM entries WHERE model NOT IN (SELECT id FROM models)")
        self.remove(index, [entry for (entry,) in strays])
        index.execute(f"UPDATE models SET bytes = ({_TOTAL})")
        index.execute("DELETE FROM models WHERE NOT bytes")

    def holdings(self) -> list[CachedModel]:
        """The most recently used first."""
        query = f"SELECT repo, revision, bytes, CAST(({_TOTAL} AND always) AS INTEGER), used FROM models WHERE bytes"
        rows = self.transact(lambda index: index.execute(query).fetchall()) if self._index.exists() else []
        return sorted(map(CachedModel._make, rows), key=lambda holding: -holding.last_used)

    def clear(self, repo: str | None = None) -> int:
        """Removes one repo's entries or, whatever the format's version, all. Returns the bytes that they took."""

        def remove_repo(index: sqlite3.Connection) -> None:
            query = "SELECT entries.id FROM entries JOIN models ON model = models.id WHERE repo = ? COLLATE NOCASE"
            self.remove(index, [entry for (entry,) in index.execute(query, (repo,))])

        if not self.folder.exists():
            return 0
        before = self._size()
        if repo is None:
            with self._locked():
                self._wipe()
        else:
            self.transact(remove_repo)
        return max(0, before - self._size())

    def _size(self) -> int:
        with self._locked():
            return sum(file.stat().st_size for file in os.scandir(self._entries)) if self._entries.is_dir() else 0

    def _attempt(self, work: Callable[[sqlite3.Connection], T]) -> T:
        with self._connect() as index:
            return work(index)

    def _connect(self) -> sqlite3.Connection:
        """Anew if the file is, as after another process has cleared the cache."""
        with suppress(FileNotFoundError):
            if self._connection and self._index.stat().st_ino == self._inode:
                return self._connection
        self._disconnect()
        self._connection, index = None, sqlite3.connect(self._index, check_same_thread=False)
        self._disconnect = weakref.finalize(self, index.close)
        self._disconnect.atexit = False  # when a thread may still be using it
        index.executescript(_SETTINGS)
        (version,) = index.execute("PRAGMA user_version").fetchone()
        if not version:
            shutil.rmtree(self._entries, ignore_errors=True)
            index.executescript(_SCHEMA)
        elif version != VERSION:
            raise TightfitError(
                f"The disk cache in {self.folder} has format {version}, and this tightfit reads format {VERSION}. "
                "Upgrade tightfit, or run `tightfit cache clear`."
            )
        self._entries.mkdir(exist_ok=True)
        self._connection, self._inode = index, self._index.stat().st_ino
        return index

    def _wipe(self) -> None:
        shutil.rmtree(self._entries, ignore_errors=True)
        for path in (self._index.with_name("index.sqlite-journal"), self._index):
            path.unlink(missing_ok=True)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with open(self.folder / "lock", "ab", buffering=0) as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                yield
        except (OSError, sqlite3.Error) as error:
            reason = getattr(error, "strerror", None) or error
            raise TightfitError(
                f"Cannot use the disk cache in {self.folder}: {reason}. "
                "If the disk is full, make room or use a smaller --disk; or set HF_HOME to a folder elsewhere."
            ) from error
