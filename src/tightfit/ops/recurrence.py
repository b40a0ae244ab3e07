"""The recurrent layers, which keep a state of fixed size for each sequence in place of a KV cache."""

from collections.abc import Sequence

from tightfit.ops._native import Convolution, DeltaHeads, MambaHeads, Pooling
from tightfit.ops.operands import Activation, RecurrentShape, States
from tightfit.ops.rowwise import empty, rows


class RecurrentOp:
    """One recurrent layer for a batch. It fills `out` some rows at a time, and may overwrite its input."""

    def __init__(self, x: Activation, shape: RecurrentShape, vectors: Sequence[Activation]) -> None:
        self._x = x
        self._shape = shape
        self._vectors = vectors
        self.out = x if isinstance(shape, Convolution) else empty(x, shape.outputs)

    def add(self, tokens: slice, states: States, layer: int) -> None:
        """Runs these rows of the batch, and advances their sequences' `states`."""
        x = rows(self._x, tokens)
        out = rows(self.out, tokens)
        x.backend.recur(x, self._shape, self._vectors, states, layer, out)


class DeltaNetOp(RecurrentOp):
    """Gated DeltaNet, or delta attention with a decay for each channel. `out` has the normed and gated heads."""

    def __init__(self, x: Activation, heads: DeltaHeads, vectors: Sequence[Activation]) -> None:
        """Takes the projections [q | k | v | z | b | a] in `x`.

        `vectors` are the convolution's weights, the log of the decay, the bias of the step, and the norm's weight.
        """
        super().__init__(x, heads, vectors)


class MambaOp(RecurrentOp):
    """Mamba-2. `out` has the heads, gated and then normed by group."""

    def __init__(self, x: Activation, heads: MambaHeads, vectors: Sequence[Activation]) -> None:
        """Takes the projections [z | x | B | C | dt] in `x`.

        `vectors` are the convolution's weights, A's log, dt's bias, the norm's weight, D and, if the convolution has
        one, its bias.
        """
        super().__init__(x, heads, vectors)


class ConvolutionOp(RecurrentOp):
    """A depthwise causal convolution and then SiLU, in place: `out` is `x`."""

    def __init__(self, x: Activation, shape: Convolution, weight: Activation) -> None:
        super().__init__(x, shape, [weight])


class PoolOp(RecurrentOp):
    """Pools groups of tokens. A row of `out` has its group's value so far, so the group's last row has the result."""

    def __init__(self, x: Activation, shape: Pooling, position_bias: Activation | None = None) -> None:
        """Takes [values | gates] in `x`. `position_bias` is added to the gates, by a token's place in its group."""
        super().__init__(x, shape, [position_bias] if position_bias else [])
