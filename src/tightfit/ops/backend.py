"""`Backend`, the operations that every device implements, and the objects that some of them return."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tightfit.ops._native import (
    Coding,
    Entries,
    Gate,
    HeadMatmul,
    Heads,
)
from tightfit.ops.operands import (
    Activation,
    Array,
    AttentionOptions,
    EntryAttentionBatch,
    IndexBatch,
    Pages,
    Parts,
    Phases,
    RecurrentShape,
    RouterInputs,
    RowMap,
    Slice,
    Slices,
    Span,
    SpilledRange,
    States,
    StateSpan,
    activation_bytes,
)
from tightfit.platform.arena import Region

_MAX_CACHED_ACTIVATIONS = 256


class ExpertChoices(Protocol):
    """The experts that a router chose for each token.

    A token's choice of a given rank is row `token * top_k + rank` of the experts' outputs.
    """

    def loads(self) -> list[tuple[int, int]]:
        """Returns (expert, its number of tokens) for each expert that has any."""

    def choices(self, expert: int, /) -> tuple[list[int], list[float]]:
        """Returns the tokens that go to an expert, and the routing weight of each."""

    def wave(self, experts: Sequence[int], /) -> tuple[RowMap, RowMap]:
        """Returns a map that gathers tokens into the wave's rows, and one that scatters those to the outputs."""


class FusedMoe(Protocol):
    """A whole MoE layer as one operation: it routes, runs the experts as one wave, and adds up their outputs."""

    def supports(self, phases: Phases) -> bool:
        """Returns whether it can run a batch of tokens that have these phases."""

    def __call__(
        self,
        router_inputs: RouterInputs,
        x: Activation,
        gate_up: Activation,
        expert_outputs: Activation,
        scratch: Region,
        out: Activation,
    ) -> None:
        """Fills `out`. `gate_up` and `expert_outputs` are buffers with a row for each (token, expert) pair."""


class DecodeGraph(Protocol):
    """A captured decode step, which can be replayed for any sequences that have as many tokens in all."""

    max_pages: int
    """The most KV pages that those sequences may have between them in a layer."""

    def bind(self, spans: Sequence[Sequence[Span]]) -> None:
        """Sets the sequences' pages and positions, for each attention layer."""

    def __call__(self, shift: int, /) -> None:
        """Replays the step, for tokens that are `shift` positions past those that were last bound."""


class Backend(ABC):
    """The operations of one device, and a stack of activations in its memory.

    csrc/ and `_native.pyi` define the arithmetic of each operation.

    While a decode step is being captured, each operation on activations must either add itself to the graph or clear
    `replayable`. Otherwise a replay would silently skip it. `read`, `write` and `encode_evenly` do neither, because
    the KV cache uses them to maintain its pages, which a replay must not repeat.
    """

    captures_graphs = False
    """Whether the back end implements `capture`, which callers then use instead of `record`."""

    def __init__(self) -> None:
        self.stack_top = 0
        self.stack_limit = 0
        self.replayable = True
        """Whether every operation since the capture began has been captured."""
        self._activations: dict[tuple[int, int, int], Activation] = {}  # by (offset, tokens, width)

    def begin(self, scratch: Region) -> None:
        """Starts a batch, with an empty stack in `scratch`."""
        self.stack_top, self.stack_limit = scratch

    def push(self, tokens: int, width: int, phases: Phases) -> Activation:
        """Pushes an uninitialised activation. Every layer asks for the same few, so their objects are cached."""
        key = (self.stack_top, tokens, width)
        activation = self._activations.get(key)
        if activation is None:
            if len(self._activations) > _MAX_CACHED_ACTIVATIONS:
                self._activations.clear()
            activation = self.activation_at(self.stack_top, tokens, width)
            self._activations[key] = activation
        if activation.end > self.stack_limit:
            raise MemoryError("a block used more scratch than it declared")
        self.stack_top = activation.end
        activation.phases = phases
        return activation

    def activation_at(self, offset: int, tokens: int, width: int) -> Activation:
        """Returns an activation at a fixed offset in the arena, without pushing it."""
        array = self.array(offset, (tokens, width), "float32")
        return Activation(self, array, offset + activation_bytes(tokens, width))

    def active(self) -> AbstractContextManager[object]:
        """Returns the context that a batch must run in."""
        return nullcontext()

    def record(self, work: Callable[[], None]) -> Callable[[int], None] | None:
        """Runs a decode step, and returns a function that replays it, or None if it cannot be replayed.

        The function takes the number of positions that the same sequences have advanced since, within the same pages.
        """
        work()
        return None

    def capture(self, work: Callable[[], None], pages: int) -> DecodeGraph | None:
        """Runs a decode step over `pages` KV pages, and returns its graph, or None if it cannot be replayed."""
        raise NotImplementedError

    def attend_in_range(
        self,
        qkv: Activation,
        span: Span,
        pages: SpilledRange,
        sinks: Activation | None,
        out: Activation,
        options: AttentionOptions | None,
    ) -> None:
        """Does the part of `attend` that concerns one range of pages. Only a back end whose cache spills has it.

        The ranges must come in order, from the first page that the span sees to its last.
        """
        raise NotImplementedError

    def native_view(self, array: Array) -> Any:
        """Returns an activation's array in the form that the kernels take."""
        return array

    def fused_moe(self, gate_up: Slices, down: Slices, how: Gate, interleaved: bool) -> FusedMoe | None:
        """Returns a fused MoE layer over each expert's slices, or None if the back end has none for them."""
        return None

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def array(self, offset: int, shape: tuple[int, ...], type: str) -> Array:
        """Returns a view of the arena from `offset` on."""

    @abstractmethod
    def write(self, to: Array, values: NDArray[Any]) -> None:
        """Copies `values` from the host."""

    @abstractmethod
    def read(self, array: Array) -> NDArray[Any]:
        """Returns a copy on the host."""

    @abstractmethod
    def copy(self, to: Array, values: Array) -> None:
        """Copies within the back end's memory."""

    @abstractmethod
    def phases(self, decode: Sequence[bool]) -> Phases:
        """Returns the phases of a batch, given whether each token is in decode."""

    @abstractmethod
    def gather_rows(self, x: Activation, rows: Sequence[int], out: Activation) -> None:
        """Computes out = x[rows]."""

    @abstractmethod
    def dequantize_rows(self, slice: Slice, rows: Sequence[int], out: Activation, tokens: Sequence[int]) -> None:
        """Computes out[tokens] = slice[rows]."""

    @abstractmethod
    def copy_rows(self, y: Activation, x: Activation) -> None:
        """Computes y = x. Here and in the next two, `x` may have one row, which serves all."""

    @abstractmethod
    def add(self, y: Activation, x: Activation, scale: float) -> None:
        """Computes y += scale * x."""

    @abstractmethod
    def multiply(self, y: Activation, x: Activation) -> None:
        """Computes y *= x. Each column of `x` serves an equal run of those of `y`."""

    @abstractmethod
    def add_gated(self, y: Activation, x: Activation, gate: Activation) -> None:
        """Computes y += sigmoid(gate) * x, where `gate` is [tokens, 1]."""

    @abstractmethod
    def scale(self, x: Activation, factor: float) -> None:
        """Computes x *= factor, in float32."""

    @abstractmethod
    def clip(self, x: Activation, limit: float) -> None:
        """Clamps `x` to [-limit, limit], in place."""

    @abstractmethod
    def soft_cap(self, x: Activation, cap: float) -> None:
        """Computes x = cap * tanh(x / cap)."""

    @abstractmethod
    def softmax(self, x: Activation) -> None:
        """Applies a softmax to each row, in place."""

    @abstractmethod
    def rms_norm(
        self, x: Activation, weight: Activation | None, eps: float, *, size: int, stride: int, out: Activation
    ) -> None:
        """Norms `size` columns at every `stride`th column. `weight` has `size` columns, or as many as `x`."""

    @abstractmethod
    def layer_norm(
        self, x: Activation, weight: Activation, bias: Activation | None, eps: float, out: Activation
    ) -> None:
        """Gives each row a mean of 0 and a variance of 1, and applies the weight and the bias."""

    @abstractmethod
    def gate(self, x: Activation, how: Gate, interleaved: bool) -> None:
        """Overwrites the left half of `x` with f(gate) * up or, if `how` has no gate, all of it with f(x)."""

    @abstractmethod
    def sum_streams(self, x: Activation, weights: Activation | None, scale: float, out: Activation) -> None:
        """See `ops.sum_streams`."""

    @abstractmethod
    def dot_streams(self, a: Activation, b: Activation, scale: float, out: Activation) -> None:
        """See `ops.dot_streams`."""

    @abstractmethod
    def add_to_streams(self, y: Activation, x: Activation, weights: Activation, mixing: Activation | None) -> None:
        """See `ops.add_to_streams`."""

    @abstractmethod
    def hyper_weights(
        self, x: Activation, base: Activation, scales: Activation, streams: int, iterations: int, eps: float
    ) -> None:
        """Turns a hyper-connection's logits into its weights, in place. See csrc/streams.h."""

    @abstractmethod
    def matmul(self, x: Activation, rows: RowMap, parts: Parts, out: Activation) -> None:
        """Multiplies each group of rows by its slices. It may use the memory above the stack as scratch."""

    @abstractmethod
    def matmul_by_head(self, x: Activation, shape: HeadMatmul, weight: Slice, out: Activation) -> None:
        """Multiplies each head's columns by that head's rows of `weight`."""

    @abstractmethod
    def route(self, inputs: RouterInputs) -> ExpertChoices:
        """Chooses each token's experts."""

    @abstractmethod
    def combine(self, chosen: Any, expert_outputs: Activation, out: Activation) -> None:
        """Writes each token's weighted sum of its experts' outputs. `chosen` is what `route` returned."""

    @abstractmethod
    def pages(
        self, heads: Heads, exact: Array, encoded: Array, keys: Coding, values: Coding, table: NDArray[np.int32]
    ) -> Pages:
        """Returns a sequence's pages. The pools are [slots, heads, bytes], and `table` is [(encoded, slot, shift)].

        A slot of -1 is a page that is spilled, or behind a sliding window.
        """

    @abstractmethod
    def attend(
        self,
        qkv: Activation,
        spans: Sequence[Span],
        sinks: Activation | None,
        out: Activation,
        options: AttentionOptions | None,
    ) -> None:
        """Applies RoPE, appends the keys and values to each span's pages, and attends. It may overwrite `qkv`."""

    @abstractmethod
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
        """See `ops.attend_all`."""

    @abstractmethod
    def entry_pages(self, entries: Entries, pool: Array, slots: NDArray[np.int32]) -> Pages:
        """Returns a sequence's pages of entries. `pool` is [slots, 1, bytes], and a slot of -1 is a spilled page."""

    @abstractmethod
    def index_entries(self, batch: IndexBatch, spans: Sequence[Span], pages: SpilledRange | None) -> None:
        """Runs an `IndexerOp`. As in `attend_in_range`, only a back end whose cache spills is given `pages`."""

    @abstractmethod
    def attend_entries(self, batch: EntryAttentionBatch, spans: Sequence[Span], pages: SpilledRange | None) -> None:
        """Runs an `EntryAttentionOp`, on all the spans' pages or on one range."""

    @abstractmethod
    def encode_evenly(self, pages: Pages, page: int, keys: bool, records: NDArray[np.uint8]) -> float:
        """Quantizes an exact page's keys or values to evenly spaced codes, and returns about the squared error."""

    @abstractmethod
    def states(self, pool: Array, spans: Sequence[StateSpan]) -> States:
        """Returns a batch's recurrent states, which are in `pool` [slots, layers, floats]."""

    @abstractmethod
    def recur(
        self,
        x: Activation,
        shape: RecurrentShape,
        vectors: Sequence[Activation],
        states: States,
        layer: int,
        out: Activation,
    ) -> None:
        """Runs a recurrent layer, and advances the sequences' states in `layer`. See `ops.recurrence`."""
