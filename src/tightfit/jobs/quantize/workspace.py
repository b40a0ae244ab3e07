"""The hidden folder in which a job builds its checkpoint, and the journal from which a stopped job resumes.

journal.json   what the job is, and how far it has come
model/         the checkpoint, or the GGUF files
others         hidden states, and the draft that --size makes
"""

import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import lock_descriptor

from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.checkpoint.config import Config
from tightfit.checkpoint.source import LocalFolder
from tightfit.errors import CheckpointError, TightfitError
from tightfit.jobs.quantize.shards import write_json
from tightfit.sizes import format_size

_JOURNAL_VERSION = 2
"""Version 1 had fewer hidden states beside it. `CheckpointWriter` computes them again."""
_STAT_BLOCK_BYTES = 512


class NonFiniteError(CheckpointError):
    """The source holds or produces a NaN or an infinity. It cannot be quantized, so there is nothing to resume."""


class Workspace:
    """A job's hidden folder, beside its destination. The checkpoint is moved out of it only once it is complete."""

    def __init__(self, destination: Path, checkpoint: Checkpoint, *, is_folder: bool = True) -> None:
        """Refuses a destination that cannot be written without harm to other files, or to the source `checkpoint`.

        Unless it `is_folder`, the files that are built in `model` go beside it, and so one of them may be it.
        """
        out = Path(os.path.realpath(os.path.expanduser(destination)))
        self.out = out
        self._is_folder = is_folder
        if not is_folder:
            self.require_new_files([out.name])
        elif os.path.lexists(out) and (not out.is_dir() or any(out.iterdir())):
            raise TightfitError(f"{out} already exists. Choose a new folder, or remove that one.")
        elif out == Path.cwd() or os.path.ismount(out):  # the finished folder replaces it by a rename
            raise TightfitError(f"{out} is the current folder or a mount point. Choose a new folder inside it.")
        self.folder = out.with_name(f".{out.name}.tightfit-partial")
        self.model = self.folder / "model"
        self.draft = self.folder / "draft"
        self._journal = self.folder / "journal.json"
        if isinstance(checkpoint.source, LocalFolder):
            source = checkpoint.source.path.resolve()
            if (is_folder and out.is_relative_to(source)) or source.is_relative_to(self.folder):
                raise TightfitError(f"Writing {out} would change the source. Choose a new folder outside it.")
        self.saved: dict[str, Any] = {}
        """The progress that the journal records, from this run or from one that stopped."""
        self._identity: Mapping[str, Any] = {}

    @property
    def resumable(self) -> bool:
        return self._journal.exists()

    def require_new_files(self, names: Sequence[str]) -> None:
        """Refuses files of `model` that would replace others beside the destination, unless that is a folder."""
        for name in () if self._is_folder else names:
            if os.path.lexists(path := self.out.with_name(name)):
                raise TightfitError(f"{path} already exists. Choose another name, or remove that one.")

    def check(self, identity: Mapping[str, Any], disk_bytes: int) -> None:
        """Loads the progress of a stopped job, which must have this `identity`, and checks that the disk has space."""
        self._identity = identity
        self.saved = self._read_progress() if self.resumable else {}
        existing_parent = next(parent for parent in self.folder.parents if parent.exists())
        free_bytes = shutil.disk_usage(existing_parent).free
        # What a stopped job has written is part of `disk_bytes`.
        free_bytes += sum(_STAT_BLOCK_BYTES * path.lstat().st_blocks for path in self.folder.rglob("*"))
        if disk_bytes > free_bytes:
            raise TightfitError(
                f"{self.out} needs {format_size(disk_bytes)} of disk, and {format_size(free_bytes)} is free."
            )

    def save(self, key: str, progress: object, *, written: Iterable[Path] = ()) -> None:
        """Records `progress` in the journal, once the `written` files that hold it are safely on disk."""
        self.saved[key] = progress
        new_journal = self._journal.with_suffix(".new")
        write_json(new_journal, {"version": _JOURNAL_VERSION, "job": self._identity, "progress": self.saved})
        _fsync([*written, new_journal])
        new_journal.replace(self._journal)
        _fsync([self.folder])

    def remove_draft(self) -> None:
        shutil.rmtree(self.draft, ignore_errors=True)

    @contextmanager
    def building(self) -> Iterator[None]:
        """Locks the folder while the caller fills `model`, and then moves that to the destination.

        After a failure, the folder stays only if it has progress to resume from.
        """
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with _locked(self.folder):
                self.check(self._identity, disk_bytes=0)  # another process may have worked here since the last check
                try:
                    self._prepare()
                    yield
                    _fsync([*self.model.rglob("*"), self.model])
                    self._publish()
                except BaseException as error:
                    if isinstance(error, NonFiniteError) or not self.resumable:
                        shutil.rmtree(self.folder, ignore_errors=True)
                    raise
                shutil.rmtree(self.folder, ignore_errors=True)
        except OSError as error:
            raise TightfitError(f"Cannot write {self.out}: {error.strerror}.") from error

    def _publish(self) -> None:
        if self._is_folder:
            self.model.rename(self.out)
            return
        names = sorted(path.name for path in self.model.iterdir())
        self.require_new_files(names)
        # A job that finds no `model` starts over, so it can never take the splits that are left for a whole model.
        finished = self.model.rename(self.folder / "finished")
        try:
            for name in reversed(names):  # the first split, by which the model is opened, comes last
                (finished / name).rename(self.out.with_name(name))
        except BaseException:  # puts them all back, so that the job can resume
            for name in names:
                if not (finished / name).exists():
                    self.out.with_name(name).rename(finished / name)
            finished.rename(self.model)
            raise

    def _read_progress(self) -> dict[str, Any]:
        """Returns the journal's progress. Refuses the journal of another job, or of a later release."""
        journal = Config.read(self._journal)
        start_over = f"remove {self.folder} to start over."
        if journal.values.get("version") not in (1, _JOURNAL_VERSION):
            raise TightfitError(f"A later tightfit began {self.out}. Finish it with that one, or {start_over}")
        stopped_job = journal.section("job").values
        differing = [key for key, value in self._identity.items() if value != stopped_job.get(key)]
        if differing:
            raise TightfitError(
                f"A stopped job for {self.out} differs in {', '.join(differing)}. Resume it as it was, or {start_over}"
            )
        return dict(journal.section("progress").values)

    def _prepare(self) -> None:
        """Empties the folder unless there is progress to resume from, and creates `model`."""
        if not self.model.is_dir():
            self.saved = {}
        if not self.saved:
            for path in self.folder.iterdir():
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink()
        self.model.mkdir(exist_ok=True)


def _fsync(paths: Iterable[Path]) -> None:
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
    """Holds an flock on the folder itself. Earlier releases lock the same way, and would not see a lock file."""
    with _opened(folder) as descriptor:  # closing it releases the lock
        if not lock_descriptor(descriptor, blocking=False):
            raise TightfitError(f"Another process is writing {folder}. Wait for it to finish, or stop it.")
        yield
