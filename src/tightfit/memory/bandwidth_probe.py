"""Short benchmarks of a machine's memory and disk `Bandwidth`. Each takes a fraction of a second and bounded memory."""

import random
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing
from itertools import accumulate
from pathlib import Path
from statistics import fmean, median

from tightfit import ops
from tightfit.formats.gguf import BLOCK_TYPES
from tightfit.formats.weight import GROUP, Weight, WeightTable
from tightfit.platform.arena import ALIGNMENT, Arena, Region
from tightfit.platform.async_reader import AsyncReader, ReadFuture, max_read_bytes, plan_reads
from tightfit.platform.files import Extent, LocalFiles, ReadPriority
from tightfit.sizes import MIB, round_up

_MAX_PROBE_BYTES = 256 * MIB  # well beyond the processor's caches
_SCRATCH_BYTES = MIB  # besides the matmul's output
_COLUMNS = 2048
_CACHE_LINE_BYTES = 64
_MAX_MATRICES = 1024
_MAX_QUEUED_READS = 64
_REPEATS = 7
_OPERATION_REPEATS = 15
_MEMORY_SECONDS = 0.15  # so that slow types are repeated less
_DISK_SECONDS = 0.4  # reads are repeated for this long, because one alone can be off by half

_NARROW_BITS = {"u2": 2, "u3": 3, "u4": 4, "u5": 5, "u6": 6}


def probed_type(weight_type: str) -> str:
    """Returns the type that is timed in place of this one. Memory alone limits those of 8 bits and more."""
    if weight_type in BLOCK_TYPES or weight_type in _NARROW_BITS:
        return weight_type
    return "u4" if weight_type.startswith("e2m1") else "bf16"


class MatmulProbe:
    """Multiplies one token by a cycle of matrices, as a model does. Use it in `closing`."""

    def __init__(self, device: ops.Device, max_bytes: int, weight_type: str, *, matrix_bytes: int) -> None:
        """It allocates at most about `max_bytes`, in matrices of at most about `matrix_bytes`."""
        formats = _probe_tables(probed_type(weight_type))
        row_bytes = sum(table_row_bytes for _, table_row_bytes in formats.values())
        total_rows = max(1, (min(max_bytes, _MAX_PROBE_BYTES) - _SCRATCH_BYTES) // (row_bytes + 4))  # and its output
        self._rows = min(total_rows, max(1, matrix_bytes // row_bytes))
        self.matrix_bytes = self._rows * row_bytes
        stride_bytes = round_up(self.matrix_bytes, _CACHE_LINE_BYTES)
        weight_bytes = min(total_rows // self._rows, _MAX_MATRICES) * stride_bytes
        self._scratch = Region(weight_bytes, weight_bytes + 4 * self._rows + _SCRATCH_BYTES)
        tables = {
            role: WeightTable("", dtype, Extent(0, 0, self._rows * table_row_bytes))
            for role, (dtype, table_row_bytes) in formats.items()
        }
        weight = Weight(self._rows, _COLUMNS, tables, group=GROUP if "scales" in tables else 1)
        table_sizes = [table.extent.size for table in tables.values()]

        self._arena = Arena(self._scratch.end)
        self._arena.touch(Region(0, weight_bytes))
        self._backend = ops.CpuBackend(self._arena, device)
        self._matrices = deque(
            self._backend.slice(weight, accumulate(table_sizes, initial=address))
            for address in range(0, weight_bytes, stride_bytes)
        )
        self._first_row = self._backend.slice(weight.slice_rows(0, 1), accumulate(table_sizes, initial=0))

    def multiply(self) -> None:
        """Multiplies by the next matrix."""
        self._matrices.rotate()
        self._multiply_by(self._matrices[0], rows=self._rows)

    def speed(self) -> float:
        """Returns the bytes of weights a second in a decode graph, which runs no Python between two matmuls."""

        def multiply_all() -> None:
            for _ in range(len(self._matrices)):
                self.multiply()

        replay = self._backend.record(multiply_all)
        assert replay
        seconds = _median_seconds(lambda: replay(0), max_seconds=_MEMORY_SECONDS)
        return len(self._matrices) * self.matrix_bytes / seconds

    def operation_seconds(self) -> float:
        """Returns the time of a tiny matmul that Python issues after a large one has swept the processor's caches."""
        seconds = []
        for _ in range(_OPERATION_REPEATS):
            self.multiply()
            seconds.append(_seconds_of(lambda: self._multiply_by(self._first_row, rows=1)))
        return median(seconds)

    def close(self) -> None:
        self._backend.close()
        self._arena.release()

    def _multiply_by(self, matrix: ops.Slice, *, rows: int) -> None:
        self._backend.begin(self._scratch)
        decode_token = ops.start(self._backend, _COLUMNS, [True])
        ops.linear(decode_token, rows, [[[matrix]]])


class StreamProbe:
    """Streams pieces from all over a file through a ring, as a model does. Use it in `closing`.

    Hardly a piece is read twice if the file is large, since a disk may have a cache of its own.
    """

    def __init__(self, path: Path, ring_bytes: int, *, read_bytes: int, extra_threads: int, as_experts: bool) -> None:
        """Dense weights are read in order, through a deep queue. Experts are scattered, and get a shallow one."""
        self._as_experts = as_experts
        self._file_bytes = path.stat().st_size
        self._read_bytes = min(read_bytes, ring_bytes, self._file_bytes)
        stride_bytes = max_read_bytes(self._read_bytes)
        reads = min(max(1, ring_bytes // stride_bytes), _MAX_QUEUED_READS)
        self._addresses = range(0, reads * stride_bytes, stride_bytes)
        self._arena = Arena(self._addresses.stop)
        self._arena.touch(Region(0, self._addresses.stop))
        self._reader = AsyncReader(LocalFiles([path]), self._arena, extra_threads=extra_threads)
        self._offset = random.randrange(self._file_bytes)

    def speed(self, meanwhile: Callable[[], object] | None = None) -> float:
        """Returns the bytes a second. It calls `meanwhile` again and again, where it would otherwise wait."""
        start = time.perf_counter()
        ring = deque((address, self._start_read(address)) for address in self._addresses)
        reads = len(ring)
        while ring:
            address, future = ring.popleft()
            while meanwhile and not future.ready:
                meanwhile()
            future.wait()
            if time.perf_counter() - start < _DISK_SECONDS:
                ring.append((address, self._start_read(address)))
                reads += 1
        return reads * self._read_bytes / (time.perf_counter() - start)

    def close(self) -> None:
        self._reader.close()
        self._arena.release()

    def _start_read(self, address: int) -> ReadFuture:
        step_bytes = random.randrange(self._file_bytes) if self._as_experts else self._read_bytes
        self._offset = (self._offset + step_bytes) % (self._file_bytes - self._read_bytes + 1)
        priority = ReadPriority.LIKELY if self._as_experts else ReadPriority.AHEAD
        return self._reader.read(plan_reads([Extent(0, self._offset, self._read_bytes)]), address, priority)


def memory_speed(device: ops.Device, max_bytes: int, weight_type: str = "bf16") -> float:
    """Returns the bytes of resident weights a second that one token's matmul gets through.

    That depends on their type, since unpacking can take longer than reading. It allocates at most about `max_bytes`.
    """
    with closing(MatmulProbe(device, max_bytes, weight_type, matrix_bytes=max_bytes)) as probe:
        return probe.speed()


def shares_when_both_run(matmuls: MatmulProbe, stream: StreamProbe, *, disk_bytes_per_s: float) -> tuple[float, float]:
    """Returns the shares of their speeds that arithmetic and reading keep while they run at the same time.

    They compete for the memory, and reading takes cores too: in the kernel, or in the host of a virtual disk.
    """
    seconds_alone = _median_seconds(matmuls.multiply, max_seconds=_MEMORY_SECONDS)
    seconds: list[float] = []
    disk_share = stream.speed(meanwhile=lambda: seconds.append(_seconds_of(matmuls.multiply))) / disk_bytes_per_s
    compute_share = seconds_alone / fmean(seconds) if seconds else 1
    return min(1, compute_share), min(1, disk_share)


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


def _median_seconds(work: Callable[[], object], *, max_seconds: float) -> float:
    """Times several runs of `work`. It starts no further one after `max_seconds`."""
    seconds: list[float] = []
    while len(seconds) < _REPEATS and sum(seconds) < max_seconds:
        seconds.append(_seconds_of(work))
    return median(seconds)


def _seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
