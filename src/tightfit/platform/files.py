"""Files that extents count through, and those of them that are on this machine."""

import errno
import os
from collections.abc import Sequence
from contextlib import ExitStack
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple, Protocol

from tightfit.errors import CheckpointError
from tightfit.platform.file_versions import FileVersions
from tightfit.sizes import KIB, MIB

BLOCK = 64 * KIB
"""The unit of the disk cache. A long read is divided between blocks, so that its parts have none in common."""
LONGEST_READ = 4 * MIB


class Extent(NamedTuple):
    file: int
    offset: int
    size: int


class ReadPriority(IntEnum):
    NOW = 0
    """What this token turned out to need: an expert, or a row of the embedding."""
    AHEAD = 1
    """What every token uses, and so can be read before it is needed."""


class FileSet(Protocol):
    """Any thread may read, between `open` and `close`."""

    threads: int
    """How many reads at once keep it busy."""

    def open(self) -> None: ...

    def read(self, extent: Extent, into: memoryview, priority: ReadPriority) -> None:
        """The offset, and the address and length of `into`, are aligned for direct reads."""

    def close(self) -> None: ...


class LocalFiles:
    threads = 4

    def __init__(self, paths: Sequence[Path | None], versions: FileVersions | None = None) -> None:
        """A path of None stands for a file that is elsewhere.

        A read fails if its file is no longer the one in `versions` or, without those, the one that was first opened.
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
        done, path = 0, self.paths[extent.file]
        assert path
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
            os.close(self._descriptors.popitem()[1])


class JoinedFiles:
    """The `count` files of `first`, and then those of `rest`."""

    def __init__(self, first: FileSet, count: int, rest: FileSet) -> None:
        self.threads, self._first, self._count, self._rest = first.threads, first, count, rest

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


def open_direct(path: str | Path, flags: int) -> int:
    """Opens so as to bypass the page cache, which no budget counts, where the filesystem allows."""
    try:
        return os.open(path, flags | getattr(os, "O_DIRECT", 0), 0o666)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return os.open(path, flags, 0o666)
