"""What a back end must do, and the stack of activations that all of them keep in their memory."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tightfit.ops._native import Coding, DeltaHeads, Gate, HeadProduct, Heads, Router
from tightfit.platform.arena import Region
from tightfit.sizes import round_up

# Each of these is of the back end's own making, and opaque to all else.
Array: TypeAlias = Any
"""In its memory. It can be indexed and assigned to as numpy's can."""
Slice: TypeAlias = Any
"""Rows of a weight, and the first column of a product's output that they fill."""
Phases: TypeAlias = Any
"""Whether each token is in the decode phase. Its `identity` is a `RowMap`."""
RowMap: TypeAlias = Any
"""Which input row goes to which output row, in groups that share their weights."""
Pages: TypeAlias = Any
States: TypeAlias = Any

Slices = Sequence[Sequence[Slice]]
"""For each group of rows, such as an expert's."""
Parts = Iterable[Slices]
"""A product's weights, as they arrive."""
Span = tuple[Pages, int, int, int]
"""A sequence's pages, its first row, its rows, and the first one's position."""
Stretch = tuple[int, int, int | None, int]
"""A sequence's rows, their first position, its slot if it is kept, and the rows at the end that are tentative."""

_MOST_VIEWS = 256


def activation_bytes(tokens: int, width: int) -> int:
    return round_up(4 * tokens * width, 64)


class Activation:
    """float32 [tokens, width], with each token's phase. Only `ops` looks inside."""

    __slots__ = ("array", "backend", "end", "phases", "rows", "tokens", "views", "width")
    phases: Phases

    def __init__(self, backend: "Backend", array: Array, end: int = 0) -> None:
        """`array` may also be a numpy array of the caller's, for the result of a product or a norm."""
        self.backend = backend
        self.array = array
        self.rows = backend.rows(array)
        self.tokens, self.width = array.shape
        self.end = end
        self.views: dict[tuple[int, int], Activation] = {}


class ExpertChoices(Protocol):
    """Each token's experts. Its choice of a rank is row token * top + rank of the experts' output."""

    def loads(self) -> list[tuple[int, int]]: ...

    def choices(self, expert: int, /) -> tuple[list[int], list[float]]: ...

    def wave(self, experts: Sequence[int], /) -> tuple[RowMap, RowMap]:
        """Maps from tokens to the wave's rows, and from those to the choices."""


class FusedMoe(Protocol):
    """Routes, runs the experts as one wave through `both` into `choices`, and adds them up."""

    def suits(self, phases: Phases) -> bool: ...

    def __call__(
        self,
        routed: tuple[Router, Activation, Activation | None],
        x: Activation,
        both: Activation,
        choices: Activation,
        scratch: Region,
        out: Activation,
    ) -> None: ...


class DecodeGraph(Protocol):
    """A recorded decode step that can be pointed at other sequences, with as many tokens in all."""

    most_pages: int
    """The most KV pages that those sequences may have between them in a layer."""

    def bind(self, spans: Sequence[Sequence[Span]]) -> None:
        """Sets the sequences' pages and positions, for each layer that attends."""

    def __call__(self, shift: int, /) -> None:
        """Runs the step, for tokens that are `shift` positions past those that were last bound."""


class Backend(ABC):
    """csrc/ and `_native.pyi` define the arithmetic of each operation."""

    captures_graphs = False
    """Whether it has `capture`, which then takes the place of `record`."""

    def __init__(self) -> None:
        self.top = self.limit = 0
        self.repeatable = True
        """An operation that a tape cannot record clears this."""
        self._views: dict[tuple[int, int, int], Activation] = {}

    def begin(self, scratch: Region) -> None:
        """Starts a batch, with an empty stack in `scratch`."""
        self.top, self.limit = scratch

    def new(self, tokens: int, width: int, phases: Phases) -> Activation:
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
        """An activation at a fixed place in the memory."""
        return Activation(
            self, self.array(offset, (tokens, width), "float32"), offset + activation_bytes(tokens, width)
        )

    def active(self) -> AbstractContextManager[object]:
        """Surrounds a batch."""
        return nullcontext()

    def record(self, work: Callable[[], None]) -> Callable[[int], None] | None:
        """Does the work and, if it can, gives a way to do it again for tokens that are so many positions further on."""
        work()
        return None

    def capture(self, work: Callable[[], None], pages: int) -> DecodeGraph | None:
        """Does a decode step over so many KV pages, and returns its graph unless some operation cannot be recorded."""
        raise NotImplementedError

    def rows(self, array: Array) -> Any:
        """An activation's array as the kernels take it."""
        return array

    def bank(self, gate_up: Slices, down: Slices, how: Gate, interleaved: bool) -> FusedMoe | None:
        return None

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def array(self, offset: int, shape: tuple[int, ...], type: str) -> Array: ...

    @abstractmethod
    def write(self, to: Array, values: NDArray[Any]) -> None: ...

    @abstractmethod
    def read(self, array: Array) -> NDArray[Any]:
        """A copy."""

    @abstractmethod
    def phases(self, decode: Sequence[bool]) -> Phases: ...

    @abstractmethod
    def take(self, x: Activation, rows: Sequence[int], out: Activation) -> None: ...

    @abstractmethod
    def expand(self, slice: Slice, rows: Sequence[int], out: Activation, tokens: Sequence[int]) -> None: ...

    @abstractmethod
    def add(self, y: Activation, x: Activation, scale: float) -> None: ...

    @abstractmethod
    def add_gated(self, y: Activation, x: Activation, gate: Activation) -> None: ...

    @abstractmethod
    def clip(self, x: Activation, limit: float) -> None: ...

    @abstractmethod
    def rms_norm(self, x: Activation, weight: Activation, eps: float, stride: int, out: Activation) -> None: ...

    @abstractmethod
    def gate(self, x: Activation, how: Gate, interleaved: bool) -> None: ...

    @abstractmethod
    def matmul(self, x: Activation, rows: RowMap, parts: Parts, out: Activation) -> None:
        """It may use what is above the stack."""

    @abstractmethod
    def matmul_by_head(self, x: Activation, shape: HeadProduct, weight: Slice, out: Activation) -> None: ...

    @abstractmethod
    def copy(self, to: Array, values: Array) -> None: ...

    @abstractmethod
    def route(self, router: Router, logits: Activation, bias: Activation | None) -> ExpertChoices: ...

    @abstractmethod
    def combine(self, chosen: Any, choices: Activation, out: Activation) -> None:
        """`chosen` is what `route` gave."""

    @abstractmethod
    def pages(
        self, heads: Heads, exact: Array, encoded: Array, keys: Coding, values: Coding, table: NDArray[np.int32]
    ) -> Pages: ...

    @abstractmethod
    def attend(self, qkv: Activation, spans: Sequence[Span], sinks: Activation | None, out: Activation) -> None: ...

    @abstractmethod
    def encode_evenly(self, pages: Pages, page: int, keys: bool, records: NDArray[np.uint8]) -> float: ...

    @abstractmethod
    def states(self, pool: Array, stretches: Sequence[Stretch]) -> States: ...

    @abstractmethod
    def delta_net(
        self,
        x: Activation,
        heads: DeltaHeads,
        vectors: Sequence[Activation],
        states: States,
        layer: int,
        out: Activation,
    ) -> None: ...
