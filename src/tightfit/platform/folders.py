"""The folders for tightfit's own files: the user's cache, config and data, and a temporary folder on a disk."""

import io
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from tightfit.errors import TightfitError
from tightfit.sizes import MB, format_size

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_DEFAULT_TEMPORARY_FOLDERS = ("/var/tmp", "/tmp")  # the first is on a disk on most systems, and the second often is not
_MEMORY_FILESYSTEMS = ("tmpfs", "ramfs", "devtmpfs")
_SMALL_FILES_BYTES = MB


class TemporaryFolderError(TightfitError):
    """The temporary folder is full, missing or read-only."""

    def __init__(self, message: str) -> None:
        super().__init__(f"{message} Set TMPDIR to a folder on a disk that has free space.")


def cache_folder() -> Path | None:
    """Returns tightfit's folder in the user's cache, or None if the user has no home folder."""
    from platformdirs import user_cache_dir

    return _user_folder(user_cache_dir, "XDG_CACHE_HOME")


def config_folder() -> Path | None:
    """Returns tightfit's folder among the user's settings, or None if the user has no home folder."""
    from platformdirs import user_config_dir

    return _user_folder(user_config_dir, "XDG_CONFIG_HOME")


def data_folder() -> Path | None:
    """Returns tightfit's folder among the user's data, or None if the user has no home folder."""
    from platformdirs import user_data_dir

    return _user_folder(user_data_dir, "XDG_DATA_HOME")


def _user_folder(find: Callable[[str], str], variable: str) -> Path | None:
    """Returns the folder that a function of platformdirs finds for tightfit. The folder is not created."""
    root = os.environ.get(variable)
    if root and not os.path.isabs(root):
        # platformdirs ignores a relative or `~/` setting, which would lose the files that are already there.
        folder = os.path.join(os.path.expanduser(root), "tightfit")
    else:
        try:
            folder = find("tightfit")
        except RuntimeError:  # there is no home folder; older versions of platformdirs leave the `~` instead
            return None
    return None if folder.startswith("~") else Path(folder)


def temporary_folder() -> Path:
    """Returns `TMPDIR`, or else the first of /var/tmp and /tmp that is writable.

    A folder that is held in memory is skipped, since its files would take memory that no budget counts.
    """
    if folder := _folder_on_disk():
        return folder
    raise TemporaryFolderError(
        "Every temporary folder is read-only or held in memory, where its files would exceed the budget."
    )


class TemporaryFile(io.FileIO):
    """An unbuffered file in the temporary folder. It has no name, so it is gone however the process ends."""

    def __init__(self, size: int = 0) -> None:
        """`size` is the free space to check for, where it is known beforehand."""
        self._folder = temporary_folder()
        with _explain_errors(self._folder):
            _require_free_space(self._folder, size)
            with tempfile.TemporaryFile(dir=self._folder) as file:
                super().__init__(os.dup(file.fileno()), "r+")

    def write(self, data: "ReadableBuffer") -> int:
        """Writes all of `data`, or raises an error that names the folder."""
        view = memoryview(data).cast("B")
        written = 0
        with _explain_errors(self._folder):
            while written < len(view):
                written += super().write(view[written:])
        return written


def temporary_directory() -> tempfile.TemporaryDirectory[str]:
    """Makes a private directory for a few small files. They may be held in memory if there is no disk for them."""
    folder = _folder_on_disk() or Path(tempfile.gettempdir())
    with _explain_errors(folder):
        _require_free_space(folder, _SMALL_FILES_BYTES)
        return tempfile.TemporaryDirectory(prefix="tightfit-", dir=folder)


def _folder_on_disk() -> Path | None:
    requested = os.environ.get("TMPDIR")
    if requested and not _in_memory(requested):
        return Path(requested)
    for folder in _DEFAULT_TEMPORARY_FOLDERS:
        if os.access(folder, os.W_OK | os.X_OK) and not _in_memory(folder):
            return Path(folder)
    return None


def _in_memory(folder: str) -> bool:
    """Returns whether the nearest mount point above the folder is a filesystem that lives in memory."""
    filesystems = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    path = Path(os.path.realpath(folder))
    for ancestor in (path, *path.parents):
        if ancestor in filesystems:
            return filesystems[ancestor] in _MEMORY_FILESYSTEMS
    return False


def _require_free_space(folder: Path, size: int) -> None:
    free = shutil.disk_usage(folder).free
    if free < size:
        raise TemporaryFolderError(
            f"The temporary folder {folder} has {format_size(free)} free, and {format_size(size)} is needed."
        )


@contextmanager
def _explain_errors(folder: Path) -> Iterator[None]:
    """Turns an OSError into an error that names the temporary folder."""
    try:
        yield
    except OSError as error:
        raise TemporaryFolderError(f"Cannot write to the temporary folder {folder}: {error.strerror}.") from error
