"""Short benchmarks of a machine's memory and disk `Bandwidth`. Each takes a fraction of a second and bounded memory."""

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

_MAX_PROBE_BYTES = 256 * MIB  # well beyond the processor's caches
_SCRATCH_BYTES = MIB  # besides the matmul's output
_COLUMNS = 2048
_REPEATS = 7
_DISK_SECONDS = 0.4  # reads are repeated for this long, because one alone can be off by half

# The tables of a weight, by role: their type, and their bytes for each row.
_BF16_TABLES = {"data": ("bf16", 2 * _COLUMNS)}
_INT4_TABLES = {"data": ("u4", _COLUMNS // 2), "scales": ("bf16", 2 * _COLUMNS // GROUP)}


def memory_speed(device: ops.Device, max_bytes: int, nibbles: bool = False) -> float:
    """Returns the bytes of resident weights a second that one token's matmul gets through.

    The weights are bf16, or 4-bit if `nibbles`. The probe allocates at most about `max_bytes`.
    """
    formats = _INT4_TABLES if nibbles else _BF16_TABLES
    row_bytes = sum(table_row_bytes for _, table_row_bytes in formats.values())
    rows = max(1, (min(max_bytes, _MAX_PROBE_BYTES) - _SCRATCH_BYTES) // (row_bytes + 4))  # a float32 of output each
    weight_bytes = rows * row_bytes
    scratch = Region(weight_bytes, weight_bytes + 4 * rows + _SCRATCH_BYTES)
    tables = {
        role: WeightTable("", dtype, Extent(0, 0, rows * table_row_bytes))
        for role, (dtype, table_row_bytes) in formats.items()
    }

    arena = Arena(scratch.end)
    arena.touch(Region(0, weight_bytes))
    with closing(ops.CpuBackend(arena, device)) as backend:
        table_addresses = iter([0, tables["data"].extent.size])
        parts = [[[backend.slice(Weight(rows, _COLUMNS, tables, GROUP), table_addresses)]]]

        def matmul() -> None:
            backend.begin(scratch)
            decode_token = ops.start(backend, _COLUMNS, [True])
            ops.linear(decode_token, rows, parts)

        seconds = median(_seconds_to_run(matmul) for _ in range(_REPEATS))
    arena.release()
    return weight_bytes / seconds


def disk_speed(path: Path, max_bytes: int) -> float:
    """Returns the bytes a second at which the start of a file is read. It allocates at most about `max_bytes`."""
    read_bytes = min(max_bytes, _MAX_PROBE_BYTES, path.stat().st_size)
    arena = Arena(read_bytes + ALIGNMENT)
    arena.touch(Region(0, read_bytes))
    with closing(AsyncReader(LocalFiles([path]), arena)) as reader:

        def read() -> None:
            reader.read(plan_reads([Extent(0, 0, read_bytes)]), 0, ReadPriority.NOW).wait()

        seconds: list[float] = []
        while len(seconds) < _REPEATS and sum(seconds) < _DISK_SECONDS:
            seconds.append(_seconds_to_run(read))
    arena.release()
    return read_bytes / median(seconds)


def _seconds_to_run(work: Callable[[], None]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
