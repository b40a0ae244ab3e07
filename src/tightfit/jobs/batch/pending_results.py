"""Keeps the results that wait for an earlier record, in a hidden file beside the output.

So one slow record costs no memory however many pass it, and a job that is stopped loses none of their answers.
"""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from tightfit.errors import TightfitError
from tightfit.jobs.records.journal import JobIdentity

_FORMAT_VERSION = 1
# A commit waits for no disk. A power cut may lose the latest results, which are then computed again.
_SCHEMA = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA cache_size = -512;
CREATE TABLE IF NOT EXISTS job (identity TEXT);
CREATE TABLE IF NOT EXISTS results (record INTEGER PRIMARY KEY, result TEXT);
"""


class PendingResults:
    """Results as JSON, by the index of their record."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self.discarded_before = 0
        """The records before this index are in the output."""

    def __len__(self) -> int:
        return int(self._database.execute("SELECT count(*) FROM results").fetchone()[0])

    def __contains__(self, index: int) -> bool:
        return self._database.execute("SELECT 1 FROM results WHERE record = ?", (index,)).fetchone() is not None

    def add(self, results: Iterable[tuple[int, str]]) -> None:
        with self._database:
            self._database.executemany("INSERT INTO results VALUES (?, ?)", results)

    def consecutive_from(self, index: int) -> Iterator[str]:
        """Yields the results from `index` up to the first that is missing."""
        while row := self._database.execute("SELECT result FROM results WHERE record = ?", (index,)).fetchone():
            yield row[0]
            index += 1

    def discard_before(self, index: int) -> None:
        self.discarded_before = index
        with self._database:
            self._database.execute("DELETE FROM results WHERE record < ?", (index,))


@contextmanager
def open_pending_results(output: Path, identity: JobIdentity) -> Iterator[PendingResults]:
    """Opens the results that wait for `output`, whose lock the caller must hold. An empty file is removed at the end.

    A file that is damaged, or is of another job or version, is started afresh.
    """
    path = output.with_name(f".{output.name}.tightfit-pending")
    stamp = json.dumps({"version": _FORMAT_VERSION, "job": identity}, sort_keys=True)
    is_empty = False
    try:
        if path.exists() and not _is_usable(path, stamp):
            path.unlink()
            path.with_name(f"{path.name}-wal").unlink(missing_ok=True)
        with closing(sqlite3.connect(path)) as database:
            database.executescript(_SCHEMA)
            with database:
                database.execute("INSERT INTO job SELECT ? WHERE NOT EXISTS (SELECT 1 FROM job)", (stamp,))
            results = PendingResults(database)
            try:
                yield results
            finally:
                is_empty = not results
    except sqlite3.Error as error:
        raise TightfitError(f"Cannot write {path}: {error}. Put that right, and run this again.") from error
    finally:
        if is_empty:
            path.unlink(missing_ok=True)


def _is_usable(path: Path, stamp: str) -> bool:
    with closing(sqlite3.connect(path)) as database:
        try:
            database.executescript(_SCHEMA)
            is_intact = database.execute("PRAGMA quick_check").fetchone() == ("ok",)
            is_this_jobs = database.execute("SELECT identity FROM job").fetchone() == (stamp,)
            return bool(is_intact and is_this_jobs)
        except sqlite3.OperationalError:  # such as a full disk, which says nothing against the file
            raise
        except sqlite3.DatabaseError:
            return False
