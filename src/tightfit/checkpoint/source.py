"""Where a checkpoint's files are."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

from tightfit.errors import CheckpointError
from tightfit.platform.file_versions import FileVersions
from tightfit.platform.files import FileSet, LocalFiles

T = TypeVar("T")

FREE_DISK = 1 << 62
"""As the cap of a disk cache: most of what the disk has room for."""


class RemoteShards(NamedTuple):
    """Of some files, those that are not on this machine, and the disk that there is for them."""

    bytes: int = 0
    free: int = 0
    """With what the disk cache takes already, if that is where they go."""
    cap: int | None = None
    """The disk cache's. Without one, they are downloaded whole."""
    room: int | None = None
    """What the cap leaves for weights."""


class CheckpointSource(Protocol):
    """Files by their names inside the checkpoint."""

    name: str
    subfolder: str | None
    versions: FileVersions
    """Of its files on this machine, as each was when it was first read."""

    @property
    def commit(self) -> str | None:
        """On the Hub, like the `subfolder`."""

    @property
    def bytes_fetched(self) -> int:
        """Of shards, over the network, so far."""

    def cancel_requests(self) -> None:
        """Stops waiting for the network, for good, so that the process can exit during an outage."""

    def files(self) -> list[str]: ...

    def stamp(self, files: Sequence[str]) -> str:
        """A text that changes when any of these does."""

    def size(self, file: str) -> int | None:
        """None if there is no such file."""

    def read_prefix(self, file: str, size: int) -> bytes:
        """Up to `size` bytes from the file's start, without fetching the rest."""

    def map_files(self, read: Callable[[str], T], files: Sequence[str]) -> Iterator[T]:
        """`map`, several files at a time if that is faster."""

    def remote_shards(self, files: Sequence[str]) -> RemoteShards: ...

    def paths(self, files: Sequence[str]) -> list[Path]:
        """The files on this machine, downloaded if they must be."""

    def open_shards(self, files: Sequence[str]) -> FileSet:
        """The files, ready for reads: downloaded, or to be fetched by the range."""


class LocalFolder:
    bytes_fetched = 0
    commit: str | None = None
    subfolder: str | None = None

    def __init__(self, path: Path, versions: FileVersions | None = None) -> None:
        self.name = str(path)
        self.path = path
        self.versions = versions or FileVersions()

    def cancel_requests(self) -> None:
        """A folder makes none."""

    def files(self) -> list[str]:
        found: list[str] = []
        folders = [self.path]
        while folders:
            for path in folders.pop().iterdir():
                if path.is_file():
                    found.append(path.relative_to(self.path).as_posix())
                elif path.is_dir() and not path.is_symlink() and not path.name.startswith("."):
                    folders.append(path)
        return sorted(found)

    def stamp(self, files: Sequence[str]) -> str:
        return str([(stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, self.paths(files))])

    def size(self, file: str) -> int | None:
        path = self.path / file
        return path.stat().st_size if os.path.isfile(path) else None

    def read_prefix(self, file: str, size: int) -> bytes:
        try:
            with (self.path / file).open("rb") as stream:
                data = stream.read(size)
                self.versions.check(self.path / file, stream.fileno())
                return data
        except OSError as error:
            raise CheckpointError(f"Cannot read {self.path / file}: {error.strerror}.") from error

    def map_files(self, read: Callable[[str], T], files: Sequence[str]) -> Iterator[T]:
        return map(read, files)

    def remote_shards(self, files: Sequence[str]) -> RemoteShards:
        return RemoteShards()

    def paths(self, files: Sequence[str]) -> list[Path]:
        return [self.path / file for file in files]

    def open_shards(self, files: Sequence[str]) -> FileSet:
        return LocalFiles(self.paths(files), self.versions)
