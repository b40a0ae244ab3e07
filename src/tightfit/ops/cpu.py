"""The CPU back end: its threads, its view of the arena, and the stack that activations live on."""

import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tightfit.base.arena import Arena, Region
from tightfit.base.errors import CheckpointError, TightfitError
from tightfit.base.files import Extent
from tightfit.base.sizes import round_up
from tightfit.formats.weight import Table, Weight
from tightfit.ops import _native

_TYPES = {type.name: type for type in _native.Type}
_PACKINGS = {packing.name: packing for packing in _native.Packing}
_ABSENT = Table("", "f32", Extent(0, 0, 0))
_MOST_VIEWS = 256


def instruction_set(sensitive: bool = False) -> str:
    """The fastest that this CPU runs, or the one that TIGHTFIT_ISA names.

    avx512bf16 rounds a prompt's activations to bfloat16. A router turns so small an error into another expert, and a
    decision head into another probability, so such `sensitive` models do not get it by default.
    """
    supported = _native.instruction_sets()
    fastest = next(name for name in supported if not (sensitive and name == "avx512bf16"))
    chosen = os.environ.get("TIGHTFIT_ISA", "").strip().lower() or fastest
    if chosen not in supported:
        raise TightfitError(f"TIGHTFIT_ISA is {chosen!r}, but this CPU runs only {', '.join(supported)}.")
    return chosen


class Cpu(NamedTuple):
    instruction_set: str
    threads: int


def activation_bytes(tokens: int, width: int) -> int:
    return round_up(4 * tokens * width, 64)


class Activation:
    """float32 [tokens, width], with each token's phase. Only `ops` looks inside."""

    __slots__ = ("array", "backend", "end", "phases", "rows", "tokens", "views", "width")
    phases: _native.Phases

    def __init__(self, backend: "Backend", array: NDArray[np.float32], end: int = 0) -> None:
        self.backend = backend
        self.array = array
        self.rows = _native.Rows(array)
        self.tokens, self.width = array.shape
        self.end = end
        self.views: dict[tuple[int, int], Activation] = {}


class Backend:
    def __init__(self, arena: Arena, cpu: Cpu) -> None:
        self.machine = _native.Machine(*cpu)
        self.memory = _native.Memory(arena.bytes)
        self.top = self.limit = 0
        self.repeatable = True
        """An operation that a tape cannot record clears this."""
        self._bytes = arena.bytes
        self._views: dict[tuple[int, int, int], Activation] = {}

    def close(self) -> None:
        """Ends the threads."""
        del self.machine

    def begin(self, scratch: Region) -> None:
        """Starts a batch, with an empty stack in `scratch`."""
        self.top, self.limit = scratch

    def record(self, work: Callable[[], None]) -> Callable[[int], None] | None:
        """Does the work, and gives a way to do it again for tokens that are so many positions further on."""
        tape, self.repeatable = _native.Tape(), True
        try:
            self.machine.record(tape)
            work()
        finally:
            self.machine.record(None)
        return tape.play if self.repeatable else None

    def new(self, tokens: int, width: int, phases: _native.Phases) -> Activation:
        """Pushes an uninitialised activation. Every layer asks for the same few, so their objects are kept."""
        key = (self.top, tokens, width)
        view = self._views.get(key)
        if view is None:
            if len(self._views) > _MOST_VIEWS:
                self._views.clear()
            view = self._views[key] = self.place(*key)
        if view.end > self.limit:
            raise MemoryError("a block used more scratch than it declared")
        self.top, view.phases = view.end, phases
        return view

    def place(self, offset: int, tokens: int, width: int) -> Activation:
        """An activation at a fixed place in the arena."""
        array = np.ndarray((tokens, width), np.float32, self._bytes.data, offset)
        return Activation(self, array, offset + activation_bytes(tokens, width))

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
