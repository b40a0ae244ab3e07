"""Short benchmarks of a machine's memory and disk `Bandwidth`. Each takes a fraction of a second and bounded memory."""

import time
from collections.abc import Callable
from contextlib import closing
from itertools import accumulate
from pathlib import Path
from statistics import median

from tightfit import ops
from tightfit.formats.gguf import BLOCK_TYPES
from tightfit.formats.weight import GROUP, Weight, WeightTable
from tightfit.platform.arena import ALIGNMENT, Arena, Region
from tightfit.platform.async_reader import AsyncReader, plan_reads
from tightfit.platform.files import Extent, LocalFiles, ReadPriority
from tightfit.sizes import MIB

_MAX_PROBE_BYTES = 256 * MIB  # well beyond the processor's caches
_SCRATCH_BYTES = MIB  # besides the matmul's output
_COLUMNS = 2048
_REPEATS = 7
_MEMORY_SECONDS = 0.15  # so that slow types are repeated less
_DISK_SECONDS = 0.4  # reads are repeated for this long, because one alone can be off by half

_NARROW_BITS = {"u2": 2, "u3": 3, "u4": 4, "u5": 5, "u6": 6}


def probed_type(weight_type: str) -> str:
    """Returns the type that is timed in place of this one. Memory alone limits those of 8 bits and more."""
    if weight_type in BLOCK_TYPES or weight_type in _NARROW_BITS:
        return weight_type
    return "u4" if weight_type.startswith("e2m1") else "bf16"


def memory_speed(device: ops.Device, max_bytes: int, weight_type: str = "bf16") -> float:
    """Returns the bytes of resident weights a second that one token's matmul gets through.

    That depends on their type, since unpacking can take longer than reading. It allocates at most about `max_bytes`.
    """
    formats = _probe_tables(probed_type(weight_type))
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
        table_addresses = accumulate((table.extent.size for table in tables.values()), initial=0)
        weight = Weight(rows, _COLUMNS, tables, group=GROUP if "scales" in tables else 1)
        parts = [[[backend.slice(weight, table_addresses)]]]

        def matmul() -> None:
            backend.begin(scratch)
            decode_token = ops.start(backend, _COLUMNS, [True])
            ops.linear(decode_token, rows, parts)

        seconds = _median_seconds(matmul, max_seconds=_MEMORY_SECONDS)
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

        seconds = _median_seconds(read, max_seconds=_DISK_SECONDS)
    arena.release()
    return read_bytes / seconds


def _probe_tables(weight_type: str) -> dict[str, tuple[str, int]]:
    """Returns the tables of a weight by role: their type, and their bytes for each row."""
    if block := BLOCK_TYPES.get(weight_type):
        return {"data": (weight_type, _COLUMNS // block.weights * block.bytes)}
    if bits := _NARROW_BITS.get(weight_type):
        per_group = ("bf16", 2 * _COLUMNS // GROUP)
        tables = {"data": (weight_type, _COLUMNS * bits // 8), "scales": per_group}
        return tables if weight_type == "u4" else {**tables, "biases": per_group}  # only MLX has the other widths
    return {"data": ("bf16", 2 * _COLUMNS)}


def _median_seconds(work: Callable[[], None], *, max_seconds: float) -> float:
    """Times several runs of `work`. It starts no further one after `max_seconds`."""
    seconds: list[float] = []
    while len(seconds) < _REPEATS and sum(seconds) < max_seconds:
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return median(seconds)
