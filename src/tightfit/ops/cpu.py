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
    Coding,
    CpuAttentionOptions,
    CpuDecodeGraph,
    CpuEntryPages,
    CpuExpertBank,
    CpuRouting,
    Entries,
    Gate,
    HeadMatmul,
    Heads,
    Machine,
    Matmul,
    Memory,
    Packing,
    Pages,
    Phases,
    RowMap,
    Rows,
    Slice,
    States,
    Type,
)
from tightfit.ops.backend import (
    Activation,
    Array,
    AttentionOptions,
    Backend,
    EntryAttentionBatch,
    IndexBatch,
    Parts,
    RecurrentShape,
    RouterInputs,
    Slices,
    Span,
    SpilledRange,
    StateSpan,
)
from tightfit.ops.device import Device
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


def _native(x: Activation | None) -> Rows | None:
    return x.native if x else None


def _native_options(options: AttentionOptions | None) -> CpuAttentionOptions | None:
    if options is None:
        return None
    groups, ratio, tail = options.selection or (None, 1, False)
    return CpuAttentionOptions(
        mask=options.mask,
        selection=_native(groups),
        ratio=ratio,
        tail=tail,
        prior=_native(options.prior),
        stores=options.stores,
        attends=options.attends,
    )


class CpuBackend(Backend):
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
        return graph.replay if self.replayable else None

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
        self.replayable = False
        to[:] = values

    def phases(self, decode: Sequence[bool]) -> Phases:
        return Phases(decode)

    def gather_rows(self, x: Activation, rows: Sequence[int], out: Activation) -> None:
        self.replayable = False
        np.take(x.array, rows, axis=0, out=out.array, mode="clip")  # the default mode buffers the result

    def dequantize_rows(self, slice: Slice, rows: Sequence[int], out: Activation, tokens: Sequence[int]) -> None:
        self.replayable = False
        for row, token in zip(rows, tokens, strict=True):
            self.machine.dequantize(slice, row, out.native, token)

    def copy_rows(self, y: Activation, x: Activation) -> None:
        self.machine.copy(y.native, x.native)

    def multiply(self, y: Activation, x: Activation) -> None:
        self.machine.multiply(y.native, x.native)

    def add(self, y: Activation, x: Activation, scale: float) -> None:
        self.machine.add(y.native, x.native, scale)

    def add_gated(self, y: Activation, x: Activation, gate: Activation) -> None:
        self.machine.add_gated(y.native, x.native, gate.native)

    def scale(self, x: Activation, factor: float) -> None:
        self.machine.scale(x.native, factor)

    def clip(self, x: Activation, limit: float) -> None:
        self.replayable = False
        np.clip(x.array, -limit, limit, out=x.array)

    def soft_cap(self, x: Activation, cap: float) -> None:
        self.machine.soft_cap(x.native, cap)

    def softmax(self, x: Activation) -> None:
        self.machine.softmax(x.native)

    def rms_norm(
        self, x: Activation, weight: Activation | None, eps: float, *, size: int, stride: int, out: Activation
    ) -> None:
        self.machine.rms_norm(x.native, _native(weight), eps, stride, out.native, size)

    def layer_norm(
        self, x: Activation, weight: Activation, bias: Activation | None, eps: float, out: Activation
    ) -> None:
        self.machine.layer_norm(x.native, weight.native, _native(bias), eps, out.native)

    def gate(self, x: Activation, how: Gate, interleaved: bool) -> None:
        self.machine.gate(how, interleaved, x.native)

    def sum_streams(self, x: Activation, weights: Activation | None, scale: float, out: Activation) -> None:
        self.machine.sum_streams(x.native, _native(weights), scale, out.native)

    def dot_streams(self, a: Activation, b: Activation, scale: float, out: Activation) -> None:
        self.machine.dot_streams(a.native, b.native, scale, out.native)

    def add_to_streams(self, y: Activation, x: Activation, weights: Activation, mixing: Activation | None) -> None:
        self.machine.add_to_streams(y.native, x.native, weights.native, _native(mixing))

    def hyper_weights(
        self, x: Activation, base: Activation, scales: Activation, streams: int, iterations: int, eps: float
    ) -> None:
        self.machine.hyper_weights(x.native, base.native, scales.native, streams, iterations, eps)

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
        return CpuRouting(router, logits.native, logits.phases, _native(bias), _native(expert_scales), _native(experts))

    def combine(self, chosen: CpuRouting, expert_outputs: Activation, out: Activation) -> None:
        # It is not captured, but `route` comes first and has cleared `replayable`.
        chosen.combine(self.machine, expert_outputs.native, out.native)

    def fused_moe(self, gate_up: Slices, down: Slices, how: Gate, interleaved: bool) -> "_CpuFusedMoe":
        return _CpuFusedMoe(self, CpuExpertBank(gate_up, down, how, interleaved))

    def pages(
        self, heads: Heads, exact: Array, encoded: Array, keys: Coding, values: Coding, table: NDArray[np.int32]
    ) -> Pages:
        return Pages(heads, exact, encoded, keys, values, table)

    def attend(
        self,
        qkv: Activation,
        spans: Sequence[Span],
        sinks: Activation | None,
        out: Activation,
        options: AttentionOptions | None,
    ) -> None:
        if options and options.mask is not None:
            self.replayable = False  # a mask names its positions, which a replay would not shift
        self.machine.attention(qkv.native, qkv.phases, spans, out.native, _native(sinks), _native_options(options))

    def attend_all(
        self,
        queries: Activation,
        keys: Activation,
        values: Activation,
        *,
        heads: int,
        scale: float,
        lengths: Sequence[int],
        out: Activation,
    ) -> None:
        self.replayable = False
        self.machine.attend_all(queries.native, keys.native, values.native, heads, scale, lengths, out.native)

    def attend_in_range(
        self,
        qkv: Activation,
        span: Span,
        pages: SpilledRange,
        sinks: Activation | None,
        out: Activation,
        options: AttentionOptions | None,
    ) -> None:
        self.replayable = False
        self.machine.attention_in_range(
            qkv.native,
            qkv.phases,
            span,
            first_page=pages.first_page,
            offsets=pages.offsets,
            window=pages.window,
            carried=Rows(pages.carried),
            out=out.native,
            sinks=_native(sinks),
            options=_native_options(options),
        )

    def entry_pages(self, entries: Entries, pool: Array, slots: NDArray[np.int32]) -> CpuEntryPages:
        return CpuEntryPages(entries, pool, slots)

    def index_entries(self, batch: IndexBatch, spans: Sequence[Span], pages: SpilledRange | None) -> None:
        self.machine.index_entries(
            queries=batch.queries.native,
            keys=batch.keys.native,
            head_weights=_native(batch.head_weights),
            work=batch.work.native,
            out=batch.out.native,
            spans=spans,
            pages=self._uncaptured_range(pages),
        )

    def attend_entries(self, batch: EntryAttentionBatch, spans: Sequence[Span], pages: SpilledRange | None) -> None:
        self.machine.attend_entries(
            queries=batch.queries.native,
            keys=batch.keys.native,
            scale=batch.scale,
            sinks=_native(batch.sinks),
            selection=_native(batch.selection),
            out=batch.out.native,
            spans=spans,
            pages=self._uncaptured_range(pages),
        )

    def encode_evenly(self, pages: Pages, page: int, keys: bool, records: NDArray[np.uint8]) -> float:
        return self.machine.encode_evenly(pages, page, keys, records)

    def states(self, pool: Array, spans: Sequence[StateSpan]) -> States:
        return States(pool, spans)

    def recur(
        self,
        x: Activation,
        shape: RecurrentShape,
        vectors: Sequence[Activation],
        states: Any,
        layer: int,
        out: Activation,
    ) -> None:
        self.machine.recur(shape, x.native, [vector.native for vector in vectors], states, layer, out.native)

    def _uncaptured_range(self, pages: SpilledRange | None) -> tuple[int, NDArray[np.int64], NDArray[np.uint8]] | None:
        """Returns a range as the kernels on entries take it. A step that reads one cannot be replayed."""
        if pages is None:
            return None
        self.replayable = False
        return pages.first_page, pages.offsets, pages.window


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
            _native(bias),
            x.phases,
            x.native,
            gate_up.native,
            expert_outputs.native,
            self._backend.memory,
            scratch.start,
            scratch.size,
            out.native,
            expert_scales=_native(expert_scales),
            experts=_native(experts),
        )
