"""An output file that only grows, and can be resumed after a kill at any moment.

A hidden journal beside it says what the job is, and holds the size and hash of what is safely in the file. Each
addition goes into the journal first. So the file is always the hashed part and then some start of the addition:
a write that was cut short can be finished, anything else is someone's edit, and nothing is ever truncated.
"""

import fcntl
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import NamedTuple

import xxhash

from tightfit.errors import TightfitError
from tightfit.sizes import MIB

_VERSION = 1  # of the journal's format, and of the rows' format

Identity = Mapping[str, str | int | None]
"""All that decides the rows, under the names that a refusal gives."""


class _State(NamedTuple):
    job: Identity
    context: int
    rows: int = 0
    """With those of the addition."""
    size: int = 0
    hash: str = ""
    addition: str = ""


class Journal:
    def __init__(self, path: Path, file: FileIO, job: Identity, context: int) -> None:
        self.path, self._file, self._hash = path, file, xxhash.xxh3_128()
        self._journal = _journal_of(path)
        self._state, self._seen = _State(job, context), version_of(path)
        if path.stat().st_size:
            self._resume(job)

    @property
    def rows(self) -> int:
        return self._state.rows

    @property
    def context(self) -> int:
        """That the job began with."""
        return self._state.context

    def append(self, text: str, rows: int) -> None:
        """They are on disk when it returns."""
        if version_of(self.path) != self._seen:
            raise TightfitError(f"{self.path} was changed while it was being written, so the job has stopped.")
        size, hash = self._file.tell(), self._hash.hexdigest()
        self._state = self._state._replace(rows=self.rows + rows, size=size, hash=hash, addition=text)
        with _writing(self.path):
            with (fresh := self._journal.with_name(f"{self._journal.name}.new")).open("w", encoding="utf-8") as file:
                json.dump({"version": _VERSION, **self._state._asdict()}, file)
                file.flush()
                os.fsync(file)
            fresh.replace(self._journal)
            _flush_folder(self.path.parent)
            self._write(text.encode())

    def finish(self) -> None:
        """From now on, a shorter file is an edited one."""
        if self._state.addition:
            self.append("", 0)

    def _resume(self, job: Identity) -> None:
        anew = "Choose another --out, or remove that file to start over."
        try:
            saved = json.loads(self._journal.read_bytes())
            if saved.pop("version") != _VERSION:
                raise TightfitError(f"Another version of tightfit began {self.path}. Finish it with that one. {anew}")
            self._state = state = _State(**saved)
            differing, addition = [key for key in job if job[key] != state.job.get(key)], state.addition.encode()
            starts = range(0, state.size, MIB)
        except FileNotFoundError:
            raise TightfitError(f"{self.path} already exists, and is not this job's. {anew}") from None
        except (ValueError, TypeError, KeyError, AttributeError):
            raise TightfitError(f"{self._journal} is damaged, so {self.path} cannot be resumed. {anew}") from None
        if differing:
            raise TightfitError(f"{self.path} is from a job that differs in {', '.join(differing)}. {anew}")
        for start in starts:
            self._hash.update(self._file.read(min(MIB, state.size - start)))
        rest = self._file.read(len(addition) + 1)
        if self._hash.hexdigest() != state.hash or not addition.startswith(rest):
            raise TightfitError(f"{self.path} has been edited since this job wrote it. {anew}")
        self._hash.update(rest)
        self._write(addition[len(rest) :])

    def _write(self, data: bytes) -> None:
        self._hash.update(data)
        while data:
            data = data[self._file.write(data) :]
        os.fsync(self._file)
        self._seen = version_of(self.path)


@contextmanager
def journalled(out: Path, job: Identity, context: int) -> Iterator[Journal]:
    """Refuses a file that is not this job's. An empty one has nothing to lose, and begins the job."""
    path = Path(os.path.realpath(out))
    if out.exists() and not out.is_file():
        raise TightfitError(f"{out} is not a regular file, so a job could not be resumed from it.")
    with _writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        new, file = not path.exists(), FileIO(path, "a+")
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TightfitError(f"Another process is writing {path}.") from None
        try:
            with _writing(path):
                file.seek(0)
                journal = Journal(path, file, job, context)
            yield journal
        finally:
            with suppress(OSError):
                if new and not path.stat().st_size:
                    path.unlink()


def saved_identity(out: Path) -> Identity | None:
    """The job that began `out`. None if there is none to resume, or if its journal is one that `Journal` refuses."""
    path = Path(os.path.realpath(out))
    with suppress(OSError, ValueError, TypeError, KeyError):
        if path.stat().st_size:
            return dict(json.loads(_journal_of(path).read_bytes())["job"])
    return None


def _journal_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.tightfit-job")


def version_of(path: Path) -> tuple[int, ...]:
    """Changes when the file does."""
    try:
        return (stat := path.stat()).st_ino, stat.st_size, stat.st_mtime_ns
    except FileNotFoundError:
        return ()


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TightfitError(f"Cannot write {path}: {error.strerror}. Put that right, and run this again.") from error


def _flush_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
