"""The prompt cache's folder: named entries under a cap, which any number of processes may share.

    lock            held by whichever process is writing. It contains an upper bound on the entries' total size
    partial         the entry that is being written
    MODEL/NAME      a finished entry. Its modification time is that of its last use

An entry gets its name only when it is whole, and never changes afterwards, so reading takes no lock. It is added to the
bound before it is written, so wherever a process is killed, the bound covers all the space in use. Nothing is synced,
since checksums find what a power cut damages.
"""

import errno
import heapq
import mmap
import os
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

from tightfit.errors import TightfitError
from tightfit.kv.sequence_export import ExportedPart
from tightfit.platform.files import open_direct
from tightfit.platform.folders import cache_folder
from tightfit.platform.private_files import PRIVATE_FILE_MODE, locked_file, make_private_folder
from tightfit.runtime.prompt_cache.entry_file import EntryReader, UnusableEntryError, file_bytes, write_entry
from tightfit.sizes import MB, MIB

BUFFER_BYTES = 2 * MIB
_LOCK_TIMEOUT_SECONDS = 10
_MIN_FREE_DISK_BYTES = 256 * MB  # which is left for others, such as the KV cache's spill file
_SLACK_DIVISOR = 16  # an eviction frees this part of the cap more than it must, so that few writes need a scan
_EVICTIONS_PER_SCAN = 4096
_MAX_FOLDER_NAME = 240
_BOUND_DIGITS = 20
_RECENCY_STEP_NS = 1000


class CachedPrompts(NamedTuple):
    """A summary of what the cache has of one model. Its fields are keys of `tightfit cache list --json`."""

    model: str
    bytes: int
    last_used: float


class _EntryFile(NamedTuple):
    """An entry as a scan finds it. The least recently used sorts first."""

    used_ns: int
    size: int
    path: str


def default_folder() -> Path | None:
    """Returns the prompt cache's folder, or None if the user has no home folder."""
    root = cache_folder()
    return root / "prompts" if root else None


class PromptStore:
    """One model's entries. The cap is on the whole folder, so they may push out those of other models."""

    def __init__(self, root: Path, model: str, *, cap_bytes: int) -> None:
        self.root = root
        self._folder = root / _folder_name(model)
        self._cap_bytes = cap_bytes
        self._buffer = memoryview(mmap.mmap(-1, BUFFER_BYTES, flags=mmap.MAP_PRIVATE))

    def __contains__(self, name: bytes) -> bool:
        return os.path.isfile(self._path(name))

    def trim(self) -> None:
        """Measures the folder, and evicts entries if it is over the cap. Raises `OSError` if it cannot be written."""
        with _locked(self.root) as lock:
            _write_bound(lock, _evict(self.root, max_bytes=self._cap_bytes, keep=set()))

    @contextmanager
    def open(self, name: bytes) -> Iterator[EntryReader]:
        """Yields the reader of an entry, which must be read to its end. Only one may be open at a time.

        An entry that cannot be read or verified is removed, and raises `UnusableEntryError`.
        """
        try:
            descriptor = open_direct(self._path(name), os.O_RDONLY)
            try:
                reader = EntryReader(descriptor, self._buffer, name=name)
                yield reader
            finally:
                os.close(descriptor)
            if reader.remaining:
                raise UnusableEntryError("it is too long")
        except (OSError, UnusableEntryError) as error:
            self.remove(name)
            raise UnusableEntryError(f"{self._path(name)}: {error}") from error

    def remove(self, name: bytes) -> None:
        with suppress(OSError):
            os.unlink(self._path(name))

    def save(self, entries: Mapping[bytes, ExportedPart], *, in_part: bool) -> None:
        """Writes those of `entries` that are missing, in their order. Raises `OSError` if that fails.

        If they are larger than the cap, it keeps the first ones if they are of use `in_part`, and otherwise none.
        """
        names = []
        total_bytes = 0
        for name, payload in entries.items():
            total_bytes += file_bytes(payload.size)
            if total_bytes <= self._cap_bytes:
                names.append(name)
        if len(names) < len(entries) and not in_part:
            return
        try:
            if not all(name in self for name in names):
                self._write_missing({name: entries[name] for name in names})
        finally:
            self.touch(names)

    def touch(self, names: Sequence[bytes]) -> None:
        """Marks entries as just used. The later ones, which are of no use without the earlier, are evicted first."""
        now = time.time_ns()
        for index, name in enumerate(names):
            used = now - index * _RECENCY_STEP_NS
            with suppress(OSError):  # another process has evicted it
                os.utime(self._path(name), ns=(used, used))

    def _write_missing(self, entries: Mapping[bytes, ExportedPart]) -> None:
        with _locked(self.root) as lock:
            missing = [name for name in entries if name not in self]
            new_bytes = sum(file_bytes(entries[name].size) for name in missing)
            used_bytes = _read_bound(lock)
            if used_bytes is None or used_bytes + new_bytes > self._cap_bytes:
                max_bytes = self._cap_bytes - self._cap_bytes // _SLACK_DIVISOR - new_bytes
                used_bytes = _evict(self.root, max_bytes=max_bytes, keep={self._path(name) for name in entries})
            _write_bound(lock, used_bytes + new_bytes)
            make_private_folder(self._folder)
            for name in missing:
                self._write(name, entries[name])

    def _write(self, name: bytes, payload: ExportedPart) -> None:
        if shutil.disk_usage(self.root).free < file_bytes(payload.size) + _MIN_FREE_DISK_BYTES:
            raise OSError(errno.ENOSPC, "the disk is nearly full")
        partial = self.root / "partial"
        try:
            descriptor = open_direct(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode=PRIVATE_FILE_MODE)
            try:
                write_entry(descriptor, self._buffer, name=name, size=payload.size, pieces=payload.pieces())
            finally:
                os.close(descriptor)
            partial.replace(self._path(name))
        finally:
            partial.unlink(missing_ok=True)

    def _path(self, name: bytes) -> str:
        return os.path.join(self._folder, name.hex())


def list_prompts(root: Path) -> list[CachedPrompts]:
    """Returns what is cached of each model, the most recently used first."""
    models = []
    with _explain_errors(root):
        for folder in _model_folders(root):
            total_bytes = 0
            last_used_ns = 0
            for file in _entry_files([folder]):
                total_bytes += file.size
                last_used_ns = max(last_used_ns, file.used_ns)
            if total_bytes:
                models.append(CachedPrompts(unquote(folder.name), bytes=total_bytes, last_used=last_used_ns / 1e9))
    return sorted(models, key=lambda model: -model.last_used)


def clear_prompts(root: Path, models: Iterable[str] | None = None) -> int:
    """Removes the entries of some models, as `list_prompts` names them, or of all. Returns the bytes that it freed."""
    if not root.is_dir():
        return 0
    with _explain_errors(root), _locked(root):
        folders = _model_folders(root)
        if models is not None:
            names = set(models)
            folders = [folder for folder in folders if unquote(folder.name) in names]
        freed_bytes = sum(file.size for file in _entry_files(folders))
        for folder in folders:
            shutil.rmtree(folder)
        return freed_bytes


def _folder_name(model: str) -> str:
    """Returns a name that shows the model's. It is only a label: the entries' own names tell models apart."""
    return quote(model, safe="", errors="replace")[-_MAX_FOLDER_NAME:]


@contextmanager
def _locked(root: Path) -> Iterator[int]:
    """Yields the locked file's descriptor, after removing what a writer that was killed has left."""
    make_private_folder(root)
    with locked_file(root / "lock", timeout_seconds=_LOCK_TIMEOUT_SECONDS) as lock:
        (root / "partial").unlink(missing_ok=True)
        yield lock


@contextmanager
def _explain_errors(root: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TightfitError(f"Cannot use the prompt cache in {root}: {error.strerror}.") from error


def _read_bound(lock: int) -> int | None:
    digits = os.pread(lock, _BOUND_DIGITS, 0)
    return int(digits) if len(digits) == _BOUND_DIGITS and digits.isdigit() else None


def _write_bound(lock: int, size: int) -> None:
    os.pwrite(lock, str(size).zfill(_BOUND_DIGITS).encode(), 0)


def _evict(root: Path, *, max_bytes: int, keep: set[str]) -> int:
    """Removes the least recently used entries down to `max_bytes`, but no path in `keep`. Returns what is left."""
    folders = _model_folders(root)
    used_bytes = sum(file.size for file in _entry_files(folders))
    while used_bytes > max_bytes:
        oldest = heapq.nsmallest(_EVICTIONS_PER_SCAN, (file for file in _entry_files(folders) if file.path not in keep))
        if not oldest:
            break
        for file in oldest:
            if used_bytes > max_bytes:
                Path(file.path).unlink(missing_ok=True)
                used_bytes -= file.size
    return used_bytes


def _model_folders(root: Path) -> list[Path]:
    if not root.is_dir():
        return []
    return [path for path in root.iterdir() if path.is_dir() and not path.is_symlink()]


def _entry_files(folders: Iterable[Path]) -> Iterator[_EntryFile]:
    """Yields the files in these folders. Those that another process removes meanwhile are skipped."""
    for folder in folders:
        with suppress(FileNotFoundError), os.scandir(folder) as files:
            for file in files:
                with suppress(FileNotFoundError):
                    if file.is_file(follow_symlinks=False):
                        status = file.stat()
                        yield _EntryFile(used_ns=status.st_mtime_ns, size=status.st_size, path=file.path)
