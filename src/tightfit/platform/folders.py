"""Where tightfit keeps its own files: the user's cache folder, and a temporary folder that is on a disk."""

import io
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from tightfit.errors import TightfitError
from tightfit.sizes import MB, format_size

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_USUAL_FOLDERS = ("/var/tmp", "/tmp")  # the first is on a disk on most systems, and the second often is not
_MEMORY_FILESYSTEMS = ("tmpfs", "ramfs", "devtmpfs")
_SMALL_FILES_BYTES = MB


class TemporaryFolderError(TightfitError):
    """The temporary folder is full, missing or read-only."""

    def __init__(self, message: str) -> None:
        super().__init__(f"{message} Set TMPDIR to a folder on a disk that has room.")


def cache_folder() -> Path | None:
    """Returns tightfit's folder in the user's cache, or None if the user has no home folder."""
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return None if root.startswith("~") else Path(root, "tightfit")


def temporary_folder() -> Path:
    """Returns `TMPDIR`, or else the first of the usual folders that can be written.

    A folder that is held in memory is passed over, since its files would take memory that no budget counts.
    """
    if folder := _folder_on_disk():
        return folder
    raise TemporaryFolderError("Every temporary folder is read-only or held in memory, where it would pass the budget.")


class TemporaryFile(io.FileIO):
    """An unbuffered file in the temporary folder. It has no name, so it is gone however the process ends."""

    def __init__(self, size: int = 0) -> None:
        """`size` is the free space to check for, where it is known beforehand."""
        self._folder = temporary_folder()
        with _naming(self._folder):
            _require_room(self._folder, size)
            with tempfile.TemporaryFile(dir=self._folder) as file:
                super().__init__(os.dup(file.fileno()), "r+")

    def write(self, data: "ReadableBuffer") -> int:
        """Writes all of `data`, or raises an error that names the folder."""
        rest = whole = memoryview(data).cast("B")
        with _naming(self._folder):
            while rest:
                rest = rest[super().write(rest) :]
        return len(whole)


def temporary_directory() -> tempfile.TemporaryDirectory[str]:
    """Makes a private directory for a few small files. They may be held in memory if there is no disk for them."""
    folder = _folder_on_disk() or Path(tempfile.gettempdir())
    with _naming(folder):
        _require_room(folder, _SMALL_FILES_BYTES)
        return tempfile.TemporaryDirectory(prefix="tightfit-", dir=folder)


def _folder_on_disk() -> Path | None:
    asked = os.environ.get("TMPDIR")
    if asked and not _in_memory(asked):
        return Path(asked)
    usable = (folder for folder in _USUAL_FOLDERS if os.access(folder, os.W_OK | os.X_OK) and not _in_memory(folder))
    return next(map(Path, usable), None)


def _in_memory(folder: str) -> bool:
    filesystems = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    path = Path(os.path.realpath(folder))
    nearest = next((filesystems[each] for each in (path, *path.parents) if each in filesystems), None)
    return nearest in _MEMORY_FILESYSTEMS


def _require_room(folder: Path, size: int) -> None:
    free = shutil.disk_usage(folder).free
    if free < size:
        raise TemporaryFolderError(
            f"The temporary folder {folder} has {format_size(free)} free, and {format_size(size)} is needed."
        )


@contextmanager
def _naming(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TemporaryFolderError(f"Cannot write to the temporary folder {folder}: {error.strerror}.") from error
