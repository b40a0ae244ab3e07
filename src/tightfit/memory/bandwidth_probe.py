"""Measures a machine's `Bandwidth`, in a fraction of a second and in so much `room`."""

import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from statistics import median

from tightfit import ops
from tightfit.formats.weight import GROUP, Weight, WeightTable
from tightfit.platform.arena import ALIGNMENT, Arena, Region
from tightfit.platform.async_reader import AsyncReader, plan_reads
from tightfit.platform.files import Extent, LocalFiles, ReadPriority
from tightfit.sizes import MIB

_LARGEST = 256 * MIB  # well beyond the processor's caches
_COLUMNS, _TURNS = 2048, 7
_DISK_SECONDS = 0.4  # one read alone can be off by half
_FLOAT_LINES = {"data": ("bf16", 2 * _COLUMNS)}


def memory_speed(device: ops.Device, room: int, nibbles: bool = False) -> float:
    """With bf16 weights, or with 4-bit ones."""
    lines = {"data": ("u4", _COLUMNS // 2), "scales": ("bf16", _COLUMNS // 16)} if nibbles else _FLOAT_LINES
    line = sum(size for _, size in lines.values())
    rows = max(1, (min(room, _LARGEST) - MIB) // (line + 4))
    size, scratch = rows * line, 4 * rows + MIB
    arena = Arena(size + scratch)
    arena.touch(Region(0, size))
    with closing(ops.CpuBackend(arena, device)) as backend:
        tables = {role: WeightTable("", type, Extent(0, 0, rows * each)) for role, (type, each) in lines.items()}
        parts = [[[backend.slice(Weight(rows, _COLUMNS, tables, GROUP), iter([0, tables["data"].extent.size]))]]]

        def multiply() -> None:
            backend.begin(Region(size, size + scratch))
            ops.linear(ops.start(backend, _COLUMNS, [True]), rows, parts)

        seconds = median(_timed(multiply) for _ in range(_TURNS))
    arena.release()
    return size / seconds


def disk_speed(path: Path, room: int) -> float:
    size = min(room, _LARGEST, path.stat().st_size)
    arena = Arena(size + ALIGNMENT)
    arena.touch(Region(0, size))
    with closing(AsyncReader(LocalFiles([path]), arena)) as reader:
        seconds: list[float] = []
        while len(seconds) < _TURNS and sum(seconds) < _DISK_SECONDS:
            seconds.append(_timed(lambda: reader.read(plan_reads([Extent(0, 0, size)]), 0, ReadPriority.NOW).wait()))
    arena.release()
    return size / median(seconds)


def _timed(work: Callable[[], None]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began
