"""The disk cache's folder, and the SQLite index of what is in it.

    lock            held with `flock` by whichever process is using the index or writing an entry
    index.sqlite    its `user_version` is the format's version
    entries/ID      consecutive blocks of one file of one commit

The table `models` has a row for each cached commit:

    revision        the commit's hash
    bytes           what its entries count against the cap; triggers keep it up to date
    clock           advances as the commit is read, so that scores decay
    used            the Unix time of its last read

The table `entries` has a row for each file in entries/:

    file            a hash of the repo, the commit and the file's path
    first, blocks   the number of its first block in that file, and how many blocks it has
    always          whether every token uses it
    score           the logarithm of its decayed count of uses
    sums            the checksum of each block

An entry's row is committed before its file is written, and its file is removed before its row. So wherever a process
is killed, the rows account for all the space in use.
"""

import os
import shutil
import sqlite3
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

from filelock import lock_descriptor

from tightfit.errors import TightfitError
from tightfit.platform.files import CACHE_BLOCK_BYTES
from tightfit.sizes import KIB

T = TypeVar("T")

VERSION = 1
_LOCK_POLL_SECONDS = 0.001  # a token may be waiting, and filelock's default is 50 ms
# An entry's row, that row in the journal, its name in the folder, and the filesystem's map of its blocks.
_ENTRY_OVERHEAD = 6 * KIB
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
    UPDATE models SET bytes = bytes + new.blocks * {CACHE_BLOCK_BYTES} + {_ENTRY_OVERHEAD} WHERE id = new.model;
END;
CREATE TRIGGER removed AFTER DELETE ON entries BEGIN
    UPDATE models SET bytes = bytes - old.blocks * {CACHE_BLOCK_BYTES} - {_ENTRY_OVERHEAD} WHERE id = old.model;
END;
PRAGMA user_version = {VERSION};
COMMIT;
"""
# Nothing is synced, since checksums and `reconcile` repair what a power cut damages. Unlike a write-ahead log, a
# persistent journal needs no shared memory.
_PRAGMAS = f"PRAGMA synchronous = OFF; PRAGMA journal_mode = PERSIST; PRAGMA journal_size_limit = {256 * KIB};"
_MODEL_BYTES_QUERY = (
    f"SELECT total(blocks * {CACHE_BLOCK_BYTES} + {_ENTRY_OVERHEAD}) FROM entries WHERE model = models.id"
)
# These are the disk's fault. Any other error means that the index is damaged.
_DISK_ERROR_CODES = {
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_READONLY,
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_PERM,
}
_PRIMARY_CODE_MASK = 0xFF  # of SQLite's extended error codes


def entry_bytes(blocks: int) -> int:
    """Returns the bytes that an entry of this many blocks counts against the cap."""
    return blocks * CACHE_BLOCK_BYTES + _ENTRY_OVERHEAD


def names_model(name: str, cached_name: str) -> bool:
    """Returns whether the user's `name` means a cached model. A repo's id means each of its GGUF types too."""
    return name.lower() in (cached_name.lower(), cached_name.lower().partition(":")[0])


def default_folder() -> Path:
    """Returns the disk cache's folder, which is among huggingface_hub's assets."""
    from huggingface_hub import constants

    return hub_folder(constants.HF_ASSETS_CACHE) / "tightfit"


def hub_folder(setting: str) -> Path:
    """Returns one of huggingface_hub's folders, or raises where that library would make a folder named `~`."""
    if setting.startswith("~"):
        raise TightfitError("There is no home folder to keep downloads in. Set HF_HOME to a folder for them.")
    return Path(setting)


class CachedModel(NamedTuple):
    """A summary of what the cache has of one commit. Its fields are the keys of `tightfit cache list --json`."""

    repo: str
    commit: str
    bytes: int
    always_used_bytes: int
    last_used: float


class CacheIndex:
    """The index of a disk cache, which any number of threads and processes may share."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._database_path = folder / "index.sqlite"
        self._entries_folder = folder / "entries"
        self._thread_lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None
        self._inode = 0  # of the file that the connection has open
        self._disconnect = weakref.finalize(self, lambda: None)

    def entry_path(self, entry: int) -> str:
        return f"{self._entries_folder}/{entry}"

    def transact(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Runs `work` in a transaction, under the lock. If the index is damaged, empties the cache and tries again."""
        with self._locked():
            try:
                return self._run_transaction(work)
            except (sqlite3.DatabaseError, TypeError, ValueError) as error:  # garbage values raise the last two
                if getattr(error, "sqlite_errorcode", 0) & _PRIMARY_CODE_MASK in _DISK_ERROR_CODES:
                    raise
            self._wipe()
            return self._run_transaction(work)

    def remove(self, db: sqlite3.Connection, entries: Iterable[int]) -> None:
        """Removes entries' files and rows. Call it inside `transact`."""
        for entry in entries:
            with suppress(FileNotFoundError):
                os.unlink(self.entry_path(entry))
            db.execute("DELETE FROM entries WHERE id = ?", (entry,))

    def reconcile(self, db: sqlite3.Connection) -> None:
        """Makes the totals true again after a power cut or damage, which can lose rows and leave their files."""
        if db.execute("PRAGMA integrity_check(1)").fetchall() != [("ok",)]:
            raise sqlite3.DatabaseError("the index is damaged")
        for file in os.scandir(self._entries_folder):
            blocks = file.stat().st_size / CACHE_BLOCK_BYTES
            has_row = db.execute("SELECT 1 FROM entries WHERE id = ? AND blocks >= ?", (file.name, blocks)).fetchone()
            if not has_row:
                os.unlink(file)
        orphans = db.execute("SELECT id FROM entries WHERE model NOT IN (SELECT id FROM models)")
        self.remove(db, [entry for (entry,) in orphans])
        db.execute(f"UPDATE models SET bytes = ({_MODEL_BYTES_QUERY})")
        db.execute("DELETE FROM models WHERE NOT bytes")

    def cached_models(self) -> list[CachedModel]:
        """Lists the cached commits, the most recently used first."""
        if not self._database_path.exists():
            return []
        always_used_bytes = f"CAST(({_MODEL_BYTES_QUERY} AND always) AS INTEGER)"
        query = f"SELECT repo, revision, bytes, {always_used_bytes}, used FROM models WHERE bytes"
        rows = self.transact(lambda db: db.execute(query).fetchall())
        return sorted(map(CachedModel._make, rows), key=lambda model: -model.last_used)

    def clear(self, repo: str | None = None, *, with_types: bool = True) -> int:
        """Removes the entries of a `REPO` or `REPO:TYPE`, or else everything, whatever the format's version.

        `with_types` makes a `REPO` stand for each of its GGUF types too. Returns the bytes freed.
        """

        def is_named(cached_name: str) -> bool:
            return names_model(repo or "", cached_name) if with_types else cached_name == repo

        def remove_repo(db: sqlite3.Connection) -> None:
            rows = db.execute("SELECT entries.id, repo FROM entries JOIN models ON model = models.id")
            self.remove(db, [entry for entry, cached_name in rows if is_named(cached_name)])

        if not self.folder.exists():
            return 0
        bytes_before = self._bytes_on_disk()
        if repo is None:
            with self._locked():
                self._wipe()
        else:
            self.transact(remove_repo)
        return max(0, bytes_before - self._bytes_on_disk())

    def _bytes_on_disk(self) -> int:
        with self._locked():
            if not self._entries_folder.is_dir():
                return 0
            return sum(file.stat().st_size for file in os.scandir(self._entries_folder))

    def _run_transaction(self, work: Callable[[sqlite3.Connection], T]) -> T:
        with self._connect() as db:
            return work(db)

    def _connect(self) -> sqlite3.Connection:
        """Returns the connection. It is opened again if the file is new, as after another process cleared the cache."""
        with suppress(FileNotFoundError):
            if self._connection and self._database_path.stat().st_ino == self._inode:
                return self._connection
        self._disconnect()
        self._connection = None
        db = sqlite3.connect(self._database_path, check_same_thread=False)
        self._disconnect = weakref.finalize(self, db.close)
        self._disconnect.atexit = False  # at exit, a thread may still be using the connection
        db.executescript(_PRAGMAS)
        (version,) = db.execute("PRAGMA user_version").fetchone()
        if not version:
            shutil.rmtree(self._entries_folder, ignore_errors=True)
            db.executescript(_SCHEMA)
        elif version != VERSION:
            raise TightfitError(
                f"The disk cache in {self.folder} has format {version}, and this tightfit reads format {VERSION}. "
                "Upgrade tightfit, or run `tightfit cache clear`."
            )
        self._entries_folder.mkdir(exist_ok=True)
        self._inode = self._database_path.stat().st_ino
        self._connection = db
        return db

    def _wipe(self) -> None:
        """Deletes the entries and the index. The lock file stays, since other processes may be waiting on it."""
        shutil.rmtree(self._entries_folder, ignore_errors=True)
        for path in (self.folder / "index.sqlite-journal", self._database_path):
            path.unlink(missing_ok=True)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Excludes other threads and processes, and turns errors of the disk into errors for the user.

        filelock waits by polling, so threads queue on a mutex first, and only a wait for another process polls.
        Every read takes this lock, and locking our own descriptor costs a tenth of what a `FileLock` does.
        """
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with self._thread_lock, open(self.folder / "lock", "ab", buffering=0) as lock_file:
                lock_descriptor(lock_file.fileno(), poll_interval=_LOCK_POLL_SECONDS)  # closing the file releases it
                yield
        except (OSError, sqlite3.Error) as error:
            reason = getattr(error, "strerror", None) or error
            raise TightfitError(
                f"Cannot use the disk cache in {self.folder}: {reason}. "
                "If the disk is full, make room or use a smaller --disk; or set HF_HOME to a folder elsewhere."
            ) from error
