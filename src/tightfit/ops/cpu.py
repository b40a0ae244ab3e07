"""The CPU back end: each operation is one call into csrc/."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tightfit.errors import CheckpointError
from tightfit.formats.weight import Weight, WeightTable
from tightfit.ops import _native
from tightfit.ops._native import Coding, DeltaHeads, Gate, HeadProduct, Heads, Router
from tightfit.ops.backend import Activation, Array, Backend, Parts, Slices, Span, Stretch
from tightfit.ops.device import Device
from tightfit.platform.arena import Arena, Region
from tightfit.platform.files import Extent

_TYPES = {type.name: type for type in _native.Type}
_PACKINGS = {packing.name: packing for packing in _native.Packing}
_ABSENT = WeightTable("", "f32", Extent(0, 0, 0))


class CpuBackend(Backend):
    def __init__(self, arena: Arena, device: Device) -> None:
        super().__init__()
        self.machine = _native.Machine(device.instruction_set, device.threads)
        self.memory = _native.Memory(arena.bytes)
        self._bytes = arena.bytes

    def close(self) -> None:
        """Ends the threads."""
        del self.machine

    def record(self, work: Callable[[], None]) -> Callable[[int], None] | None:
        tape, self.repeatable = _native.Tape(), True
        try:
            self.machine.record(tape)
            work()
        finally:
            self.machine.record(None)
        return tape.play if self.repeatable else None

    def slice(self, weight: Weight, places: Iterator[int], column: int = 0, spare: int = 0) -> _native.Slice:
        """`weight`, whose extents are at the next `places` in the arena, to fill an output from `column` on."""
        rows, columns, tables, group, packing, _, first_row, adapters = weight
        at = dict(zip(tables, places, strict=False))
        scales, bias = tables.get("scales", _ABSENT), tables.get("bias", _ABSENT)
        terms = [(at.pop(f"a{number}"), at.pop(f"b{number}")) for number in range(len(adapters))]
        slice = _native.Slice(
            self.memory,
            _TYPES[weight.type],
            rows,
            columns,
            column=column,
            scale_type=_TYPES[scales.type],
            group=group,
            span=scales.span,
            first_row=first_row,
            bias_type=_TYPES[bias.type],
            packing=_PACKINGS[packing],
            spare=spare,
            **at,
        )
        for number, (a, b) in enumerate(terms):
            a_type, b_type = (_TYPES[tables[f"{half}{number}"].type] for half in "ab")
            slice.add_adapter(self.memory, *adapters[number], a_type, a, b_type, b)
        return slice

    def unpack(self, weight: Weight, slice: _native.Slice, workshop: Region) -> None:
        """Rearranges a packed weight's bytes where they lie, unless that is done."""
        try:
            self.machine.unpack(slice, self.memory, workshop.start, workshop.size)
        except _native.BadGroups as error:
            raise CheckpointError(f"{weight.tables['group_of'].name} is damaged: it {error}.") from None

    def array(self, offset: int, shape: tuple[int, ...], type: str) -> NDArray[Any]:
        return np.ndarray(shape, type, self._bytes.data, offset)

    def rows(self, array: Array) -> _native.Rows:
        return _native.Rows(array)

    def write(self, to: Array, values: NDArray[Any]) -> None:
        to[:] = values

    def read(self, array: Array) -> NDArray[Any]:
        return np.array(array, order="C")

    def copy(self, to: Array, values: Array) -> None:
        self.repeatable, to[:] = False, values

    def phases(self, decode: Sequence[bool]) -> _native.Phases:
        return _native.Phases(decode)

    def take(self, x: Activation, rows: Sequence[int], out: Activation) -> None:
        np.take(x.array, rows, axis=0, out=out.array, mode="clip")  # the default mode buffers the result

    def expand(self, slice: _native.Slice, rows: Sequence[int], out: Activation, tokens: Sequence[int]) -> None:
        for row, token in zip(rows, tokens, strict=True):
            self.machine.expand(slice, row, out.rows, token)

    def add(self, y: Activation, x: Activation, scale: float) -> None:
        self.machine.add(y.rows, x.rows, scale)

    def add_gated(self, y: Activation, x: Activation, gate: Activation) -> None:
        self.machine.add_gated(y.rows, x.rows, gate.rows)

    def clip(self, x: Activation, limit: float) -> None:
        self.repeatable = False
        np.clip(x.array, -limit, limit, out=x.array)

    def rms_norm(self, x: Activation, weight: Activation, eps: float, stride: int, out: Activation) -> None:
        self.machine.rms_norm(x.rows, weight.rows, eps, stride, out.rows)

    def gate(self, x: Activation, how: Gate, interleaved: bool) -> None:
        self.machine.gate(how, interleaved, x.rows)

    def matmul(self, x: Activation, rows: _native.RowMap, parts: Parts, out: Activation) -> None:
        product = _native.Product(self.machine, rows, x.rows, out.rows, self.memory, self.top, self.limit - self.top)
        for slices in parts:
            product.run(slices)

    def matmul_by_head(self, x: Activation, shape: HeadProduct, weight: _native.Slice, out: Activation) -> None:
        self.repeatable, scratch = False, (self.memory, self.top, self.limit - self.top)
        self.machine.multiply_by_head(shape, weight, x.phases.identity, x.rows, out.rows, *scratch)

    def route(self, router: Router, logits: Activation, bias: Activation | None) -> _native.Routing:
        self.repeatable = False
        return _native.Routing(router, logits.rows, logits.phases, bias.rows if bias else None)

    def combine(self, chosen: _native.Routing, choices: Activation, out: Activation) -> None:
        chosen.combine(self.machine, choices.rows, out.rows)

    def bank(self, gate_up: Slices, down: Slices, how: Gate, interleaved: bool) -> "_CpuFusedMoe":
        return _CpuFusedMoe(self, _native.Bank(gate_up, down, how, interleaved))

    def pages(
        self, heads: Heads, exact: Array, encoded: Array, keys: Coding, values: Coding, table: NDArray[np.int32]
    ) -> _native.Pages:
        return _native.Pages(heads, exact, encoded, keys, values, table)

    def attend(self, qkv: Activation, spans: Sequence[Span], sinks: Activation | None, out: Activation) -> None:
        self.machine.attention(qkv.rows, qkv.phases, spans, out.rows, sinks.rows if sinks else None)

    def encode_evenly(self, pages: _native.Pages, page: int, keys: bool, records: NDArray[np.uint8]) -> float:
        return self.machine.encode_evenly(pages, page, keys, records)

    def states(self, pool: Array, stretches: Sequence[Stretch]) -> _native.States:
        return _native.States(pool, stretches)

    def delta_net(
        self, x: Activation, heads: DeltaHeads, vectors: Sequence[Activation], states: Any, layer: int, out: Activation
    ) -> None:
        convolution, log_decay, step_bias, norm = (vector.rows for vector in vectors)
        self.machine.delta_net(heads, x.rows, convolution, log_decay, step_bias, norm, states, layer, out.rows)


class _CpuFusedMoe:
    def __init__(self, backend: CpuBackend, native: _native.Bank) -> None:
        self._backend, self._native = backend, native

    def suits(self, phases: _native.Phases) -> bool:
        return True

    def __call__(
        self,
        routed: tuple[Router, Activation, Activation | None],
        x: Activation,
        both: Activation,
        choices: Activation,
        scratch: Region,
        out: Activation,
    ) -> None:
        (router, logits, bias), backend = routed, self._backend
        routing = router, logits.rows, bias.rows if bias else None, x.phases
        room = backend.memory, scratch.start, scratch.size
        backend.machine.mixture(self._native, *routing, x.rows, both.rows, choices.rows, *room, out.rows)
