"""The interfaces that a decoder layer's blocks implement, and the context that they run in.

A block holds no weights. It declares them by name in its `needs`, from which memory is planned, and each call gets a
`LayerWeights` handle that knows them by those names.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from tightfit import ops
from tightfit.kv.paged_cache import BatchKVCache
from tightfit.kv.recurrent_state import BatchStates, BranchingStates
from tightfit.memory.layer_needs import BlockNeeds
from tightfit.memory.layer_weights import LayerWeights


def split_state(state: ops.Activation, hidden_size: int) -> tuple[ops.Activation, ops.Activation]:
    """Returns views of the hidden states and of the carried columns in `state`, [tokens, state_width]."""
    if state.width == hidden_size:
        return state, state  # nothing reads the carried columns of a model that has none
    return ops.columns(state, 0, hidden_size), ops.columns(state, hidden_size, state.width - hidden_size)


@dataclass(slots=True)
class EmbeddingContext:
    """A batch's tokens, and the columns that the embedding fills for them."""

    hidden: ops.Activation
    carried: ops.Activation
    """They start as zeros."""
    token_ids: Sequence[int]
    positions: Sequence[int]
    preceding_ids: Sequence[Sequence[int]]
    """For each token, up to the embedding's `lookback` earlier ids of its sequence, the latest first."""


@dataclass(slots=True)
class ForwardContext:
    """The state of one batch on its way through the layers."""

    hidden: ops.Activation
    """The residual stream, [tokens, hidden_size]. Each layer adds to it in place."""
    carried: ops.Activation
    """[tokens, carried_width]: what the embedding or a layer leaves for a later layer."""
    kv_cache: BatchKVCache
    states: BatchStates | BranchingStates
    """The recurrent states of the batch's sequences, for the layers that have no KV cache."""
    segment_lengths: Sequence[int]
    """The batch's rows are segments of these lengths, each of which has consecutive tokens of one sequence."""
    decode: Sequence[bool] = ()
    """Whether each token is in decode. It may be empty if none is."""


class Carried(NamedTuple):
    """Some of the carried columns. A family gives each range to the parts that write and read it."""

    first: int
    width: int

    def of(self, context: EmbeddingContext | ForwardContext) -> ops.Activation:
        return ops.columns(context.carried, self.first, self.width)


class Block(Protocol):
    """The core of a residual branch, such as attention, a recurrence, an MLP or an MoE."""

    needs: BlockNeeds

    def __call__(self, x: ops.Activation, forward_context: ForwardContext, weights: LayerWeights) -> ops.Activation: ...


class ExpertsBlock(Block, Protocol):
    """A block that has routed experts."""

    def rank_experts(self, x: ops.Activation, forward_context: ForwardContext, weights: LayerWeights) -> list[int]:
        """Runs only the router, and returns the experts that it picks for `x`, the most heavily weighted first."""


class Indexer(Protocol):
    """A part of an attention block, which chooses the earlier tokens that each token attends to."""

    needs: BlockNeeds

    def scratch_bytes(self, tokens: int) -> int:
        """Returns what it adds to its block's activations."""

    def __call__(
        self, x: ops.Activation, query_source: ops.Activation, forward_context: ForwardContext, weights: LayerWeights
    ) -> ops.Selection:
        """Returns each token's choice. `x` is the block's input, and `query_source` what its queries are made from."""


class Norm(Protocol):
    """A normalization of each token's row."""

    needs: BlockNeeds

    def __call__(self, x: ops.Activation, weights: LayerWeights, into: Any = None) -> ops.Activation:
        """Returns the normed `x` as a new activation, or writes it `into` an array of the caller's."""

    def in_place(self, x: ops.Activation, weights: LayerWeights) -> ops.Activation:
        """Norms `x` in place, and returns it."""


def scratch_needs(hidden_size: int, *, activation_widths: tuple[int, ...], widest_matmul_input: int) -> BlockNeeds:
    """Returns the scratch memory that one residual branch needs.

    That covers its normed input, an activation of each of `activation_widths`, its output, and the copy of a matmul's
    input that the kernels prepare. `widest_matmul_input` is the widest of the activations that a matmul takes in.
    """
    prepared_width = max(hidden_size, widest_matmul_input)

    def scratch_bytes(tokens: int) -> int:
        activations = sum(ops.activation_bytes(tokens, width) for width in (hidden_size, *activation_widths))
        return activations + ops.matmul_bytes(tokens, prepared_width, hidden_size)

    return BlockNeeds(scratch=(scratch_bytes,))
