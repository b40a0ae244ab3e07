"""`FileSet`, the interface for reading byte ranges of numbered files, and its implementation for local files."""

import errno
import fcntl
import os
from collections.abc import Sequence
from contextlib import ExitStack
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple, Protocol

from tightfit.errors import CheckpointError
from tightfit.platform.file_versions import FileVersions
from tightfit.sizes import KIB, MIB

CACHE_BLOCK_BYTES = 64 * KIB
"""The disk cache's block size. A long read is split on block boundaries, so that no two parts share a block."""
MAX_REQUEST_BYTES = 4 * MIB
"""The most that one thread reads at a time."""


class Extent(NamedTuple):
    """A byte range of a file. `file` is the file's index in a `FileSet`."""

    file: int
    offset: int
    size: int


class ReadPriority(IntEnum):
    """How urgent a read is. Lower values are served first."""

    NOW = 0
    """A read on demand, of what the current token turned out to need: an expert, or a row of the embedding."""
    AHEAD = 1
    """A prefetch, such as of the weights that every token uses."""
    LIKELY = 2
    """A prefetch that is seldom wrong. The disk gets as many at once as it gains from."""
    SPECULATIVE = 3
    """A prefetch that is often wrong. The disk gets few at once, so that the rest can be cancelled."""

    @property
    def is_certain(self) -> bool:
        """Whether what is read is sure to be used."""
        return self <= ReadPriority.AHEAD


class FileSet(Protocol):
    """A numbered list of files, local or remote. Any thread may read from it between `open` and `close`."""

    threads: int
    """The number of concurrent reads that keeps the network or an ordinary disk busy."""

    def open(self) -> None: ...

    def read(self, extent: Extent, into: memoryview, priority: ReadPriority) -> None:
        """Reads an extent. Its offset, and the address and length of `into`, must be aligned for direct reads."""

    def close(self) -> None: ...


class LocalFiles:
    """A `FileSet` of files on this machine, read with direct I/O."""

    threads = 4

    def __init__(self, paths: Sequence[Path | None], versions: FileVersions | None = None) -> None:
        """A path of None holds the index of a file that is not on this machine.

        A read fails if its file has changed since `versions` first saw it or, without `versions`, since `open`.
        """
        self.paths = paths
        self._versions = versions or FileVersions()
        self._descriptors: dict[int, int] = {}

    def open(self) -> None:
        try:
            for index, path in enumerate(self.paths):
                if path:
                    self._descriptors[index] = open_direct(path, os.O_RDONLY)
                    self._versions.check(path, self._descriptors[index])
        except OSError as error:
            self.close()
            raise CheckpointError(f"Cannot open {error.filename}: {error.strerror}.") from error
        except CheckpointError:
            self.close()
            raise

    def read(self, extent: Extent, into: memoryview, priority: ReadPriority) -> None:
        path = self.paths[extent.file]
        assert path
        done = 0
        while done < extent.size:
            try:
                descriptor = self._descriptors[extent.file]
                count = os.preadv(descriptor, [into[done:]], extent.offset + done)
                self._versions.check(path, descriptor)
            except OSError as error:
                raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from error
            if not count:
                raise CheckpointError(f"{path} ends before byte {extent.offset + extent.size:,}: it was cut short.")
            done += count

    def close(self) -> None:
        while self._descriptors:
            _, descriptor = self._descriptors.popitem()
            os.close(descriptor)


class JoinedFiles:
    """A `FileSet` that concatenates two others: the `count` files of `first`, and then those of `rest`."""

    def __init__(self, first: FileSet, count: int, rest: FileSet) -> None:
        self.threads = first.threads
        self._first = first
        self._count = count
        self._rest = rest

    def open(self) -> None:
        with ExitStack() as undo:
            self._rest.open()
            undo.callback(self._rest.close)
            self._first.open()
            undo.pop_all()

    def read(self, extent: Extent, into: memoryview, priority: ReadPriority) -> None:
        if extent.file < self._count:
            self._first.read(extent, into, priority)
        else:
            self._rest.read(extent._replace(file=extent.file - self._count), into, priority)

    def close(self) -> None:
        self._first.close()
        self._rest.close()


def open_direct(path: str | Path, flags: int, mode: int = 0o666) -> int:
    """Opens a file for direct I/O where the filesystem allows. That bypasses the page cache, which no budget counts."""
    try:
        return os.open(path, flags | getattr(os, "O_DIRECT", 0), mode)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return os.open(path, flags, mode)


def use_direct_io(descriptor: int) -> None:
    """Makes an open file's reads and writes direct, where the filesystem allows."""
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, fcntl.fcntl(descriptor, fcntl.F_GETFL) | getattr(os, "O_DIRECT", 0))
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
