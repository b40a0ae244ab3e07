"""Occupies most of the machine's memory for a while, so that the page cache cannot hide a model's size. Linux only."""

import mmap
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

_BLOCK_BYTES = 256 << 20
_TOLERANCE_BYTES = 4 << 20


@contextmanager
def occupy_memory(free_bytes: int, *, uncached: Iterable[Path]) -> Iterator[None]:
    """Drops the files from the page cache, and occupies all available memory but `free_bytes`."""
    if psutil.swap_memory().total:
        raise SystemExit("The streamed rows need a machine without swap. Turn it off, or pass --only int4 bf16.")
    Path("/proc/self/oom_score_adj").write_text("1000")  # should memory run out, the benchmark is what ends
    for path in uncached:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with ExitStack() as blocks:
        while (excess := psutil.virtual_memory().available - free_bytes) > _TOLERANCE_BYTES:
            size = min(_BLOCK_BYTES, excess // 2)
            blocks.enter_context(mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_POPULATE))
        yield
