"""The file in which layers that do not fit wait for their turn. It has no name, so nothing outlives the process."""

import os
import shutil
from collections.abc import Callable
from tempfile import TemporaryFile

import numpy as np
from numpy.typing import NDArray

from tightfit.errors import TightfitError
from tightfit.platform.folders import temporary_folder
from tightfit.sizes import format_size

Extents = list[tuple[int, int]]
"""(start, end)"""

_REMEDY = (
    "Free some disk, set TMPDIR to a folder that has room, or use more --memory or a smaller cache (--kv affine4)."
)


class SpillFile:
    def __init__(self, size: int) -> None:
        self._folder = temporary_folder()
        try:
            free = shutil.disk_usage(self._folder).free
            if free < size:
                raise self._failure(f"it needs {format_size(size)} and {format_size(free)} is free")
            self._file = TemporaryFile(buffering=0, dir=self._folder)  # noqa: SIM115
        except OSError as error:
            raise self._failure(error.strerror) from error

    def read(self, offset: int, room: NDArray[np.uint8], extents: Extents) -> None:
        self._move(os.preadv, offset, room, extents)

    def write(self, offset: int, room: NDArray[np.uint8], extents: Extents) -> None:
        self._move(os.pwritev, offset, room, extents)

    def close(self) -> None:
        self._file.close()

    def _move(
        self, call: Callable[[int, list[memoryview], int], int], offset: int, room: NDArray[np.uint8], extents: Extents
    ) -> None:
        try:
            for start, end in extents:
                while start < end:
                    moved = call(self._file.fileno(), [room.data[start:end]], offset + start)
                    if not moved:
                        raise self._failure("the file was cut short")
                    start += moved
        except OSError as error:
            raise self._failure(error.strerror) from error

    def _failure(self, reason: str | None) -> TightfitError:
        return TightfitError(
            f"The KV cache does not fit in memory, and cannot go to {self._folder}: {reason}. {_REMEDY}"
        )
