"""The spill file, which holds the KV pages of the layers that do not fit in memory."""

import os
import shutil
from collections.abc import Callable
from tempfile import TemporaryFile

import numpy as np
from numpy.typing import NDArray

from tightfit.errors import TightfitError
from tightfit.platform.folders import temporary_folder
from tightfit.sizes import format_size

ByteRanges = list[tuple[int, int]]
"""Pairs of (start, end)."""

_REMEDY = (
    "Free some disk, set TMPDIR to a folder that has space, or use more --memory or a smaller cache (--kv affine4)."
)


class SpillFile:
    """A temporary file with an image of each spilled layer's pool. It has no name, so it cannot outlive the process."""

    def __init__(self, size_bytes: int) -> None:
        """Refuses at once if the disk has less than `size_bytes` free."""
        self._folder = temporary_folder()
        try:
            free_bytes = shutil.disk_usage(self._folder).free
            if free_bytes < size_bytes:
                raise self._error(f"it needs {format_size(size_bytes)} and {format_size(free_bytes)} is free")
            self._file = TemporaryFile(buffering=0, dir=self._folder)  # noqa: SIM115
        except OSError as error:
            raise self._error(error.strerror) from error

    def read(self, file_offset: int, memory: NDArray[np.uint8], ranges: ByteRanges) -> None:
        """Reads `ranges` of a pool's `memory` from its image, which begins at `file_offset`."""
        self._transfer(os.preadv, file_offset, memory, ranges)

    def write(self, file_offset: int, memory: NDArray[np.uint8], ranges: ByteRanges) -> None:
        """Writes `ranges` of a pool's `memory` to its image, which begins at `file_offset`."""
        self._transfer(os.pwritev, file_offset, memory, ranges)

    def close(self) -> None:
        self._file.close()

    def _transfer(
        self,
        system_call: Callable[[int, list[memoryview], int], int],
        file_offset: int,
        memory: NDArray[np.uint8],
        ranges: ByteRanges,
    ) -> None:
        try:
            for start, end in ranges:
                while start < end:
                    moved_bytes = system_call(self._file.fileno(), [memory.data[start:end]], file_offset + start)
                    if moved_bytes == 0:
                        raise self._error("the file was cut short")
                    start += moved_bytes
        except OSError as error:
            raise self._error(error.strerror) from error

    def _error(self, reason: str | None) -> TightfitError:
        return TightfitError(
            f"The KV cache does not fit in memory, and cannot go to {self._folder}: {reason}. {_REMEDY}"
        )
