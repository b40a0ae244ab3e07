"""Detects that a file's contents changed while a job was using it."""

import mmap
import os
from pathlib import Path

import xxhash

from tightfit.errors import CheckpointError
from tightfit.sizes import KIB

_MAX_SAMPLES = 32
_SAMPLE_BYTES = 16 * KIB


class FileChangedError(CheckpointError):
    """A file no longer holds what it held when the job first read it."""


class FileVersions:
    """A record of each file's size and times at its first read, against which later reads are checked."""

    def __init__(self) -> None:
        self._known: dict[Path, os.stat_result] = {}
        self._sample_hashes: dict[Path, int] = {}
        self.error: FileChangedError | None = None
        """The change that was found, if any. The job cannot recover from it."""

    def check(self, path: Path, descriptor: int) -> None:
        """Raises if the open file is not the version that `path` first had.

        Call it after reading: a writer updates the file's times before its bytes.
        """
        now = os.fstat(descriptor)
        if path not in self._known:
            self._sample_hashes[path] = _hash_samples(descriptor, now.st_size)
        before = self._known.setdefault(path, now)
        if (now.st_size, now.st_mtime_ns) == (before.st_size, before.st_mtime_ns):
            if now.st_ctime_ns == before.st_ctime_ns:
                return
            # Only ctime moved. chmod, a hard link or a rename does that harmlessly, but so does a `cp -p` that
            # overwrites the file and restores its mtime. Samples of the contents tell the two apart.
            if _hash_samples(descriptor, now.st_size) == self._sample_hashes[path]:
                self._known[path] = now
                return
        how = "was cut short" if now.st_size < before.st_size else "changed"
        self.error = FileChangedError(f"{path} {how} while it was in use. Start again to load it as it is now.")
        raise FileChangedError(*self.error.args)


class UncheckedVersions(FileVersions):
    """A `FileVersions` that checks nothing, for files that the job itself is still writing."""

    def check(self, path: Path, descriptor: int) -> None:
        """Accepts any change."""


def _hash_samples(descriptor: int, size: int) -> int:
    """Hashes blocks from all over a file. They are aligned, since the file may be open for direct reads."""
    blocks = size // _SAMPLE_BYTES + 1
    stride = -(-blocks // _MAX_SAMPLES)
    digest = xxhash.xxh3_64()
    with mmap.mmap(-1, _SAMPLE_BYTES) as buffer:
        for block in range(0, blocks, stride):
            count = os.preadv(descriptor, [buffer], block * _SAMPLE_BYTES)
            digest.update(buffer[:count])
    return digest.intdigest()
