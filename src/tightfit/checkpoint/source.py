"""`CheckpointSource`, the interface to a checkpoint's files, and its implementation for a local folder."""

import os
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

from tightfit.errors import CheckpointError
from tightfit.platform.file_versions import FileVersions
from tightfit.platform.files import FileSet, LocalFiles

T = TypeVar("T")

AUTO_DISK_CAP = 1 << 62
"""Given as a disk cache's cap, this lets the cache take most of the disk's free space."""


class RemoteShards(NamedTuple):
    """How much of a checkpoint is not on this machine, and how much disk there is for it."""

    bytes: int = 0
    """The bytes that are not on this machine."""
    free_disk_bytes: int = 0
    """The disk's free space. If the shards go to the disk cache, it includes what that cache already takes."""
    cap: int | None = None
    """The disk cache's cap. Without one, the shards are downloaded whole."""
    weight_capacity: int | None = None
    """The bytes that the cap leaves for weights."""


class CheckpointSource(Protocol):
    """The files of a checkpoint, in a folder or on the Hub. They are named by their paths inside the checkpoint."""

    name: str
    subfolder: str | None
    """The checkpoint's subfolder in its Hub repo, if any."""
    versions: FileVersions
    """The version that each local file had when it was first read."""

    @property
    def commit(self) -> str | None:
        """The hash of the Hub commit, or None for a local folder."""

    @property
    def bytes_fetched(self) -> int:
        """The bytes of shards that have come over the network so far."""

    def cancel_requests(self) -> None:
        """Stops waiting for the network, for good, so that the process can exit during an outage."""

    def files(self) -> list[str]: ...

    def location(self, file: str) -> str:
        """Returns how a message names a file."""

    def narrowed(self, files: Sequence[str], name: str) -> "CheckpointSource":
        """Returns a view, called `name`, that has only these files. What lies beside a GGUF model is no part of it."""

    def fingerprint(self, files: Sequence[str]) -> str:
        """Returns a fingerprint that changes when any of these files does."""

    def size(self, file: str) -> int | None:
        """Returns a file's size in bytes, or None if there is no such file."""

    def read_range(self, file: str, offset: int, size: int) -> bytes:
        """Reads up to `size` bytes of a file's header, without fetching the rest."""

    def map_files(self, read: Callable[[str], T], files: Sequence[str]) -> Iterator[T]:
        """Yields `read(file)` for each file in order. Several are read at a time if that is faster."""

    def remote_shards(self, files: Sequence[str]) -> RemoteShards:
        """Measures the part of these files that is not on this machine."""

    def paths(self, files: Sequence[str]) -> list[Path]:
        """Returns the files' local paths, after downloading those that are not on this machine."""

    def open_shards(self, files: Sequence[str]) -> FileSet:
        """Returns the files for reading. Remote ones are downloaded now, or else fetched by the range later."""


class LocalFolder:
    """A `CheckpointSource` for a folder on this machine."""

    bytes_fetched = 0
    commit: str | None = None
    subfolder: str | None = None

    def __init__(self, path: Path, versions: FileVersions | None = None) -> None:
        self.name = str(path)
        self.path = path
        self.versions = versions or FileVersions()
        self._only_files: Sequence[str] | None = None

    def cancel_requests(self) -> None:
        """Does nothing, since a folder makes no requests."""

    def files(self) -> list[str]:
        """Lists the files at any depth. Hidden or unreadable subfolders, and links to folders, are skipped."""
        if self._only_files is not None:
            return [file for file in self._only_files if self.size(file) is not None]
        found: list[str] = []
        folders = [self.path]
        while folders:
            for path in folders.pop().iterdir():
                if path.is_file():
                    found.append(path.relative_to(self.path).as_posix())
                elif _should_enter(path):
                    folders.append(path)
        return sorted(found)

    def location(self, file: str) -> str:
        return str(self.path / file)

    def narrowed(self, files: Sequence[str], name: str) -> "LocalFolder":
        view = copy(self)
        view.name = name
        view._only_files = files
        return view

    def fingerprint(self, files: Sequence[str]) -> str:
        return str([(stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, self.paths(files))])

    def size(self, file: str) -> int | None:
        if self._only_files is not None and file not in self._only_files:
            return None
        path = self.path / file
        return path.stat().st_size if os.path.isfile(path) else None

    def read_range(self, file: str, offset: int, size: int) -> bytes:
        path = self.path / file
        try:
            with path.open("rb") as stream:
                stream.seek(offset)
                data = stream.read(size)
                self.versions.check(path, stream.fileno())
                return data
        except OSError as error:
            raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from error

    def map_files(self, read: Callable[[str], T], files: Sequence[str]) -> Iterator[T]:
        return map(read, files)

    def remote_shards(self, files: Sequence[str]) -> RemoteShards:
        return RemoteShards()

    def paths(self, files: Sequence[str]) -> list[Path]:
        return [self.path / file for file in files]

    def open_shards(self, files: Sequence[str]) -> FileSet:
        return LocalFiles(self.paths(files), self.versions)


def _should_enter(path: Path) -> bool:
    is_visible_folder = path.is_dir() and not path.is_symlink() and not path.name.startswith(".")
    return is_visible_folder and os.access(path, os.R_OK | os.X_OK)
