"""The hidden folder that a job works in. The checkpoint inside it gets its name only once it is whole.

journal.json   what the job is, and how far it has come
model/         the checkpoint
others         hidden states, and the draft that --size makes
"""

import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.checkpoint.config import Config
from tightfit.checkpoint.source import LocalFolder
from tightfit.errors import CheckpointError, TightfitError
from tightfit.jobs.quantize.shards import write_json
from tightfit.sizes import format_size

_VERSION = 1


class NotFinite(CheckpointError):
    """The source cannot be quantized, so there is nothing to resume."""


class Workspace:
    def __init__(self, asked: Path, checkpoint: Checkpoint) -> None:
        """Refuses a destination that cannot be written without harm."""
        self.out = out = Path(os.path.realpath(os.path.expanduser(asked)))
        if os.path.lexists(out) and (not out.is_dir() or any(out.iterdir())):
            raise TightfitError(f"{out} already exists. Choose a new folder, or remove that one.")
        if out == Path.cwd() or os.path.ismount(out):  # the finished folder takes its place by a rename
            raise TightfitError(f"{out} is the current folder or a mount point. Choose a new folder inside it.")
        self.folder = out.with_name(f".{out.name}.tightfit-partial")
        self.model, self.draft, self._journal = (self.folder / name for name in ("model", "draft", "journal.json"))
        source = checkpoint.source.path.resolve() if isinstance(checkpoint.source, LocalFolder) else None
        if source and (out.is_relative_to(source) or source.is_relative_to(self.folder)):
            raise TightfitError(f"Writing {out} would change the source. Choose a new folder outside it.")
        self.saved: dict[str, Any] = {}
        """What the job has said of its progress, in this run or in one that stopped."""
        self._job: Mapping[str, Any] = {}

    @property
    def resumable(self) -> bool:
        return self._journal.exists()

    def check(self, job: Mapping[str, Any], size: int) -> None:
        """Refuses to go on with a job other than this one, or to begin one that needs more than the free disk."""
        self._job, self.saved = job, {}
        if self.resumable:
            journal, anew = Config.read(self._journal), f"remove {self.folder} to start over."
            if journal.values.get("version") != _VERSION:
                raise TightfitError(f"A later tightfit began {self.out}. Finish it with that one, or {anew}")
            before = journal.section("job").values
            if differing := [key for key in job if job[key] != before.get(key)]:
                raise TightfitError(
                    f"A stopped job for {self.out} differs in {', '.join(differing)}. Resume it as it was, or {anew}"
                )
            self.saved = dict(journal.section("progress").values)
        free = shutil.disk_usage(next(filter(Path.exists, self.folder.parents))).free
        free += sum(512 * path.lstat().st_blocks for path in self.folder.rglob("*"))
        if size > free:
            raise TightfitError(f"{self.out} needs {format_size(size)} of disk, and {format_size(free)} is free.")

    def save(self, written: Iterable[Path], key: str, progress: object) -> None:
        """Records progress, once the files that hold it are safely on disk."""
        self.saved[key] = progress
        fresh = self._journal.with_suffix(".new")
        write_json(fresh, {"version": _VERSION, "job": self._job, "progress": self.saved})
        _flush([*written, fresh])
        fresh.replace(self._journal)
        _flush([self.folder])

    def drop_draft(self) -> None:
        shutil.rmtree(self.draft, ignore_errors=True)

    @contextmanager
    def building(self) -> Iterator[None]:
        """On success, `model` becomes the output. A failure leaves the folder only if there is progress to resume."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with _locked(self.folder):
                self.check(self._job, 0)  # another process may have been at work since
                try:
                    if not self.model.is_dir():
                        self.saved = {}
                    for path in () if self.saved else self.folder.iterdir():
                        shutil.rmtree(path) if path.is_dir() else path.unlink()
                    self.model.mkdir(exist_ok=True)
                    yield
                    _flush([*self.model.rglob("*"), self.model])
                    self.model.rename(self.out)
                except BaseException as error:
                    if isinstance(error, NotFinite) or not self.resumable:
                        shutil.rmtree(self.folder, ignore_errors=True)
                    raise
                shutil.rmtree(self.folder, ignore_errors=True)
        except OSError as error:
            raise TightfitError(f"Cannot write {self.out}: {error.strerror}.") from error


def _flush(paths: Iterable[Path]) -> None:
    for path in paths:
        with _opened(path) as descriptor:
            os.fsync(descriptor)


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with _opened(folder) as descriptor:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise TightfitError(f"Another process is writing {folder}.") from error
        yield
