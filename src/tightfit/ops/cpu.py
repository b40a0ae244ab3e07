"""The CPU back end, on which nearly every operation is one call into csrc/."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tightfit.errors import CheckpointError
from tightfit.formats.gguf import GRID_TYPES, load_grid
from tightfit.formats.weight import Weight, WeightTable
from tightfit.ops._native import (
    BadGroups,
    CpuDecodeGraph,
    CpuExpertBank,
    CpuRouting,
    Gate,
    HeadMatmul,
    Machine,
    Matmul,
    Memory,
    Packing,
    Phases,
    RowMap,
    Rows,
    Slice,
    Type,
)
from tightfit.ops.cpu_rowwise import CpuRowOperations, native_or_none
from tightfit.ops.cpu_sequences import CpuSequenceOperations
from tightfit.ops.device import Device
from tightfit.ops.operands import Activation, Array, Parts, RouterInputs, Slices
from tightfit.platform.arena import Arena, Region
from tightfit.platform.files import Extent

_TYPES = {type.name: type for type in Type}
_PACKINGS = {packing.name: packing for packing in Packing}
_ABSENT_TABLE = WeightTable("", "f32", Extent(0, 0, 0))


@cache
def native_grid(type: str) -> Memory | None:
    """Returns an I-quant's grid as the kernels read it, or None for any other type."""
    if type not in GRID_TYPES:
        return None
    grid = load_grid(type)
    if type in ("iq1_s", "iq1_m"):
        grid = 8 * grid  # An IQ1 weight is its grid value plus or minus 1/8, so the kernels count in eighths.
    return Memory(grid.view(np.uint8).ravel())


class CpuBackend(CpuRowOperations, CpuSequenceOperations):
    """The back end that computes in the host's arena, with the native kernels and a pool of threads."""

    def __init__(self, arena: Arena, device: Device) -> None:
        super().__init__()
        self.machine = Machine(device.instruction_set, device.threads)
        self.memory = Memory(arena.bytes)
        self._bytes = arena.bytes

    def close(self) -> None:
        """Ends the threads."""
        del self.machine

    def record(self, work: Callable[[], None]) -> Callable[[int], None] | None:
        graph = CpuDecodeGraph()
        self.replayable = True
        try:
            self.machine.capture(graph)
            work()
        finally:
            self.machine.capture(None)
        return graph if self.replayable else None

    def slice(self, weight: Weight, places: Iterator[int], column: int = 0, spare: int = 0) -> Slice:
        """Returns the slice of a weight that is in the arena, which fills a matmul's output from `column` on.

        The next values of `places` are the offsets of the weight's tables. `spare` is the offset of its spare bytes,
        where unpacking writes the column order and the zero points.
        """
        tables = weight.tables
        offsets = dict(zip(tables, places, strict=False))
        scales = tables.get("scales", _ABSENT_TABLE)
        bias = tables.get("bias", _ABSENT_TABLE)
        adapter_offsets = [(offsets.pop(f"a{n}"), offsets.pop(f"b{n}")) for n in range(len(weight.adapters))]
        slice = Slice(
            self.memory,
            _TYPES[weight.type],
            weight.rows,
            weight.columns,
            column=column,
            scale_type=_TYPES[scales.type],
            group=weight.group,
            span=scales.span,
            first_row=weight.first_row,
            bias_type=_TYPES[bias.type],
            packing=_PACKINGS[weight.packing],
            spare=spare,
            grid=native_grid(weight.type),
            **offsets,
        )
        for number, (a_offset, b_offset) in enumerate(adapter_offsets):
            rank, scale = weight.adapters[number]
            a_type = _TYPES[tables[f"a{number}"].type]
            b_type = _TYPES[tables[f"b{number}"].type]
            slice.add_adapter(self.memory, rank, scale, a_type, a_offset, b_type, b_offset)
        return slice

    def unpack(self, weight: Weight, slice: Slice, repack_buffer: Region) -> None:
        """Repacks a GPTQ, AWQ or other packed weight in place into the kernels' layout, unless that is done."""
        try:
            self.machine.unpack(slice, self.memory, repack_buffer.start, repack_buffer.size)
        except BadGroups as error:
            raise CheckpointError(f"{weight.tables['group_of'].name} is damaged: it {error}.") from None

    def array(self, offset: int, shape: tuple[int, ...], type: str) -> NDArray[Any]:
        return np.ndarray(shape, type, self._bytes.data, offset)

    def native_view(self, array: Array) -> Rows:
        return Rows(array)

    def write(self, to: Array, values: NDArray[Any]) -> None:
        to[:] = values

    def read(self, array: Array) -> NDArray[Any]:
        return np.array(array, order="C")

    def copy(self, to: Array, values: Array) -> None:
        if to.ndim == 2:
            self.machine.copy(Rows(to), Rows(values))
            return
        if to.shape[0] > to.shape[1]:  # so that the loop is the shorter one
            to, values = to.swapaxes(0, 1), values.swapaxes(0, 1)
        for to_matrix, matrix in zip(to, values, strict=True):
            self.machine.copy(Rows(to_matrix), Rows(matrix))

    def phases(self, decode: Sequence[bool]) -> Phases:
        return Phases(decode)

    def gather_rows(self, x: Activation, rows: Sequence[int], out: Activation) -> None:
        self.replayable = False
        np.take(x.array, rows, axis=0, out=out.array, mode="clip")  # the default mode buffers the result

    def dequantize_rows(self, slice: Slice, rows: Sequence[int], out: Activation, tokens: Sequence[int]) -> None:
        self.replayable = False
        for row, token in zip(rows, tokens, strict=True):
            self.machine.dequantize(slice, row, out.native, token)

    def matmul(self, x: Activation, rows: RowMap, parts: Parts, out: Activation) -> None:
        scratch_bytes = self.stack_limit - self.stack_top
        matmul = Matmul(self.machine, rows, x.native, out.native, self.memory, self.stack_top, scratch_bytes)
        for slices in parts:
            matmul.run(slices)

    def matmul_by_head(self, x: Activation, shape: HeadMatmul, weight: Slice, out: Activation) -> None:
        scratch_bytes = self.stack_limit - self.stack_top
        self.machine.matmul_by_head(
            shape, weight, x.phases.identity, x.native, out.native, self.memory, self.stack_top, scratch_bytes
        )

    def route(self, inputs: RouterInputs) -> CpuRouting:
        self.replayable = False  # Python reads the choices, and decides what runs next
        router, logits, bias, expert_scales, experts = inputs
        return CpuRouting(
            router,
            logits.native,
            logits.phases,
            native_or_none(bias),
            native_or_none(expert_scales),
            native_or_none(experts),
        )

    def combine(self, chosen: CpuRouting, expert_outputs: Activation, out: Activation) -> None:
        # It is not captured, but `route` comes first and has cleared `replayable`.
        chosen.combine(self.machine, expert_outputs.native, out.native)

    def fused_moe(self, gate_up: Slices, down: Slices, how: Gate, interleaved: bool) -> "_CpuFusedMoe":
        return _CpuFusedMoe(self, CpuExpertBank(gate_up, down, how, interleaved))


class _CpuFusedMoe:
    """The CPU's `FusedMoe`. It routes inside the native call, so a decode graph can capture it."""

    def __init__(self, backend: CpuBackend, experts: CpuExpertBank) -> None:
        self._backend = backend
        self._experts = experts

    def supports(self, phases: Phases) -> bool:
        return True

    def __call__(
        self,
        router_inputs: RouterInputs,
        x: Activation,
        gate_up: Activation,
        expert_outputs: Activation,
        scratch: Region,
        out: Activation,
    ) -> None:
        router, logits, bias, expert_scales, experts = router_inputs
        self._backend.machine.fused_moe(
            self._experts,
            router,
            logits.native,
            native_or_none(bias),
            x.phases,
            x.native,
            gate_up.native,
            expert_outputs.native,
            self._backend.memory,
            scratch.start,
            scratch.size,
            out.native,
            expert_scales=native_or_none(expert_scales),
            experts=native_or_none(experts),
        )
