"""`Activation`, the values that operations work on, and the other arguments that every back end takes."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tightfit.ops._native import (
    Convolution,
    DeltaHeads,
    MambaHeads,
    Pooling,
    Router,
)
from tightfit.sizes import round_up

if TYPE_CHECKING:
    from tightfit.ops.backend import Backend

# Each back end has its own class for each of these types. They are opaque to everything else.
Array: TypeAlias = Any
"""An array in the back end's memory. It can be indexed and assigned to as a numpy array can."""
Slice: TypeAlias = Any
"""Consecutive rows of a weight, and the first column of a matmul's output that they fill."""
Phases: TypeAlias = Any
"""Whether each token is in prefill or in decode. Its `identity` is the `RowMap` of an ordinary matmul."""
RowMap: TypeAlias = Any
"""Which input row goes to which output row of a matmul, in groups that share their weights."""
Pages: TypeAlias = Any
"""One sequence's KV pages in one layer: its block table, and the pools that the table points into."""
States: TypeAlias = Any
"""The recurrent states of a batch's sequences: the pair of their pool and their `StateSpan`s."""

Slices = Sequence[Sequence[Slice]]
"""A list of slices for each group of a `RowMap`, such as the rows that go to one expert."""
Parts = Iterable[Slices]
"""A matmul's weights, in parts as they arrive from disk."""
Span = tuple[Pages, int, int, int]
"""A sequence's share of a batch, for attention: (pages, first row, rows, position of the first row)."""
StateSpan = tuple[int, int, int | None, int]
"""A sequence's share of a batch, for a recurrent layer: (rows, position of the first row, slot, tentative rows).

The slot is None if the state is not kept. The tentative rows come last, and leave the state as it was.
"""
RecurrentShape = Convolution | DeltaHeads | MambaHeads | Pooling
"""The shape of a recurrent layer, whose class says what the layer computes."""

_FLOAT_BYTES = 4
_ALIGNMENT = 64


def activation_bytes(tokens: int, width: int) -> int:
    """Returns the bytes that an activation takes on the stack."""
    return round_up(_FLOAT_BYTES * tokens * width, _ALIGNMENT)


class Activation:
    """A float32 matrix [tokens, width] on a back end, with each token's phase. Only `ops` looks inside one."""

    __slots__ = ("array", "backend", "column_views", "end", "native", "phases", "tokens", "width")
    phases: Phases

    def __init__(self, backend: "Backend", array: Array, end: int = 0) -> None:
        """Wraps `array`, which ends at the offset `end` on the stack.

        For the result of a matmul or a norm, `array` may also be a numpy array of the caller's.
        """
        self.backend = backend
        self.array = array
        self.native = backend.native_view(array)
        self.tokens, self.width = array.shape
        self.end = end
        self.column_views: dict[tuple[int, int], Activation] = {}  # by (first column, columns)


class RouterInputs(NamedTuple):
    """A router, and what it reads for a batch."""

    router: Router
    logits: Activation
    bias: Activation | None = None
    """A vector that affects which experts are chosen, but not their weights."""
    expert_scales: Activation | None = None
    """A vector that multiplies each expert's final weight."""
    experts: Activation | None = None
    """[tokens, top_k]: each token's experts, if they are given and the logits only weight them."""


class Selection(NamedTuple):
    """The tokens that an indexer chose for each row to attend to."""

    groups: Activation
    """[tokens, top]: ascending numbers of groups of `ratio` tokens, as `IndexerOp` gives them."""
    ratio: int = 1
    tail: bool = False
    """Whether a row also sees the tokens after its last complete group."""


class AttentionOptions(NamedTuple):
    """What few layers add to attention. `AttentionOp` describes the fields."""

    mask: NDArray[np.int32] | None = None
    selection: Selection | None = None
    prior: Activation | None = None
    stores: bool = True
    attends: bool = True


class IndexBatch(NamedTuple):
    """The activations of an `IndexerOp`."""

    queries: Activation
    keys: Activation
    head_weights: Activation | None
    work: Activation
    out: Activation


class EntryAttentionBatch(NamedTuple):
    """The activations and the scale of an `EntryAttentionOp`."""

    queries: Activation
    keys: Activation
    scale: float
    sinks: Activation | None
    selection: Activation | None
    out: Activation


class SpilledRange(NamedTuple):
    """Consecutive pages of one sequence, of which those that are spilled have been read into `window`."""

    first_page: int
    offsets: NDArray[np.int64]
    """Of each page in `window`, or -1 if it is not spilled."""
    window: NDArray[np.uint8]
    carried: NDArray[np.float32]
    """[rows, floats]: where the queries keep their softmaxes from one range to the next."""
