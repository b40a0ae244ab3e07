"""An append-only output file with a write-ahead journal, so that a job can resume after a kill at any moment.

The journal is a hidden file beside the output. It holds the job's identity, and the size and hash of what is safely
in the output. Each addition goes into the journal first. So the output is always the hashed part followed by a prefix
of the addition: an interrupted write can be finished, anything else is someone's edit, and nothing is ever truncated.
"""

import fcntl
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import NamedTuple

import xxhash

from tightfit.errors import TightfitError
from tightfit.sizes import KIB, MIB

_FORMAT_VERSION = 1  # covers both the journal's format and the rows' format
_ADDITION_CHARS = 128 * KIB
_START_OVER = "Choose another --out, or remove that file to start over."

JobIdentity = Mapping[str, str | int | None]
"""Everything that determines a job's rows. The keys are worded so that an error message can quote them."""


class _JournalState(NamedTuple):
    """The contents of a journal. The field names are the keys of its JSON."""

    job: JobIdentity
    context: int
    rows: int = 0
    """The number of rows in the output, with those of the addition."""
    size: int = 0
    """The bytes in the output before the addition."""
    hash: str = ""
    """The hash of those bytes."""
    addition: str = ""
    """The text that was appended last. It may not have reached the output in full."""


class OutputJournal:
    """An open output file and its journal. Opening one that is not empty checks it and finishes its last write."""

    def __init__(self, path: Path, file: FileIO, *, identity: JobIdentity, context: int) -> None:
        self.path = path
        self._file = file
        self._hash = xxhash.xxh3_128()
        self._journal_path = _journal_path(path)
        self._state = _JournalState(job=identity, context=context)
        self._known_version = file_version(path)
        if path.stat().st_size:
            self._resume(identity)

    @property
    def rows(self) -> int:
        return self._state.rows

    @property
    def context(self) -> int:
        """The context that the job began with."""
        return self._state.context

    def append(self, text: str, rows: int) -> None:
        """Appends `text`, which holds `rows` rows. They are on disk when this returns."""
        if file_version(self.path) != self._known_version:
            raise TightfitError(f"{self.path} was changed while it was being written, so the job has stopped.")
        self._state = self._state._replace(
            rows=self.rows + rows, size=self._file.tell(), hash=self._hash.hexdigest(), addition=text
        )
        with _explain_write_errors(self.path):
            self._save_state()
            self._write(text.encode())

    def append_rows(self, rows: Iterable[str], *, header: str) -> None:
        """Appends rows, a bounded amount of text at a time. The `header` goes before the output's first row."""
        text = "" if self.rows else header
        count = 0
        for row in rows:
            text += row
            count += 1
            if len(text) >= _ADDITION_CHARS:
                self.append(text, count)
                text = ""
                count = 0
        if count:
            self.append(text, count)

    def finish(self) -> None:
        """Marks the last addition as written. From now on, a shorter output counts as an edited one."""
        if self._state.addition:
            self.append("", rows=0)

    def _save_state(self) -> None:
        """Replaces the journal atomically."""
        temporary = self._journal_path.with_name(f"{self._journal_path.name}.new")
        with temporary.open("w", encoding="utf-8") as file:
            json.dump({"version": _FORMAT_VERSION, **self._state._asdict()}, file)
            file.flush()
            os.fsync(file)
        temporary.replace(self._journal_path)
        _fsync_folder(self.path.parent)

    def _resume(self, identity: JobIdentity) -> None:
        """Checks that the output is this job's and is unedited, and writes what is missing of the last addition."""
        try:
            saved = json.loads(self._journal_path.read_bytes())
            if saved.pop("version") != _FORMAT_VERSION:
                raise TightfitError(
                    f"Another version of tightfit began {self.path}. Finish it with that one. {_START_OVER}"
                )
            state = _JournalState(**saved)
            # The fields are first used here, so that one of the wrong type is reported as damage.
            differing = [key for key in identity if identity[key] != state.job.get(key)]
            addition = state.addition.encode()
            block_offsets = range(0, state.size, MIB)
        except FileNotFoundError:
            raise TightfitError(f"{self.path} already exists, and is not this job's. {_START_OVER}") from None
        except (ValueError, TypeError, KeyError, AttributeError):
            raise TightfitError(
                f"{self._journal_path} is damaged, so {self.path} cannot be resumed. {_START_OVER}"
            ) from None
        if differing:
            raise TightfitError(f"{self.path} is from a job that differs in {', '.join(differing)}. {_START_OVER}")
        self._state = state

        for offset in block_offsets:
            self._hash.update(self._file.read(min(MIB, state.size - offset)))
        written = self._file.read(len(addition) + 1)  # the extra byte reveals anything after the addition
        if self._hash.hexdigest() != state.hash or not addition.startswith(written):
            raise TightfitError(f"{self.path} has been edited since this job wrote it. {_START_OVER}")
        self._hash.update(written)
        self._write(addition[len(written) :])

    def _write(self, data: bytes) -> None:
        self._hash.update(data)
        while data:
            count = self._file.write(data)
            data = data[count:]
        os.fsync(self._file)
        self._known_version = file_version(self.path)


@contextmanager
def open_journal(out: Path, job: JobIdentity, context: int) -> Iterator[OutputJournal]:
    """Opens and locks `out`, and refuses it if another job wrote it. A missing or empty file begins the job."""
    path = Path(os.path.realpath(out))
    if out.exists() and not out.is_file():
        raise TightfitError(f"{out} is not a regular file, so a job could not be resumed from it.")
    with _explain_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        is_new = not path.exists()
        file = FileIO(path, "a+")
    with file:
        try:
            # Every release locks the output itself with flock, so different releases exclude each other too.
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TightfitError(f"Another process is writing {path}. Wait for it, or choose another --out.") from None
        try:
            with _explain_write_errors(path):
                file.seek(0)
                journal = OutputJournal(path, file, identity=job, context=context)
            yield journal
        finally:
            with suppress(OSError):
                if is_new and not path.stat().st_size:
                    path.unlink()


def refuse_output_among(sources: Iterable[Path | None], out: Path) -> None:
    """Refuses an output that is one of the files which the job reads."""
    for source in sources:
        if source and out.exists() and source.exists() and out.samefile(source):
            raise TightfitError(f"--out is {source}, which this job reads. Choose another file.")


def records_changed_error(records: Path) -> TightfitError:
    return TightfitError(f"{records} was changed while it was being read, so the job has stopped.")


def saved_identity(out: Path) -> JobIdentity | None:
    """Returns the identity of the job that began `out`, or None if there is no such job or its journal is damaged."""
    path = Path(os.path.realpath(out))
    with suppress(OSError, ValueError, TypeError, KeyError):
        if path.stat().st_size:
            return dict(json.loads(_journal_path(path).read_bytes())["job"])
    return None


def file_version(path: Path) -> tuple[int, ...]:
    """Returns a value that changes whenever the file does."""
    try:
        stat = path.stat()
    except FileNotFoundError:
        return ()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


def _journal_path(output: Path) -> Path:
    return output.with_name(f".{output.name}.tightfit-job")


@contextmanager
def _explain_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TightfitError(f"Cannot write {path}: {error.strerror}. Put that right, and run this again.") from error


def _fsync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
