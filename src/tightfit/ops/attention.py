"""The operations through which tokens see earlier tokens."""

from collections.abc import Sequence

from tightfit.ops import _native
from tightfit.ops.backend import Activation, Slice, Span, States
from tightfit.ops.rowwise import columns, rows


class AttentionOp:
    """Fills `out`, some rows at a time, so that the cache can change in between."""

    def __init__(self, qkv: Activation, heads: _native.Heads, sinks: Activation | None) -> None:
        self._qkv, self._sinks = qkv, sinks
        self.out = qkv.backend.new(qkv.tokens, heads.outputs, qkv.phases)

    def add(self, spans: Sequence[Span]) -> None:
        """Turns queries and keys, stores them, and attends."""
        self._qkv.backend.attend(self._qkv, spans, self._sinks, self.out)


class DeltaNetOp:
    """Gated DeltaNet: fills `out` with the gated and normed heads, some rows at a time."""

    def __init__(self, x: Activation, heads: _native.DeltaHeads, vectors: Sequence[Activation]) -> None:
        """`x` has the projections [q | k | v | z | b | a], and is overwritten.

        `vectors` are the convolution, the log of the decay, the bias of the step, and the norm.
        """
        self._x, self._heads, self._vectors = x, heads, vectors
        self.out = x.backend.new(x.tokens, heads.outputs, x.phases)

    def add(self, tokens: slice, states: States, layer: int) -> None:
        x, out = rows(self._x, tokens), rows(self.out, tokens)
        x.backend.delta_net(x, self._heads, self._vectors, states, layer, out)


class MlaOp:
    """Latent attention's two products. With them every head attends to the same latents, which are never expanded.

    A `joined` weight is [heads, plain + value, rank]. Otherwise there is one of [heads, rank, plain] for the keys,
    and one of [heads, value, rank] for the values.
    """

    def __init__(self, heads: int, plain: int, rotary: int, rank: int, value: int) -> None:
        self._heads, self._plain, self._rank, self._dim, self._value = heads, plain, rank, rank + rotary, value
        product, both = _native.HeadProduct, plain + value
        self._keys = product(heads, plain, rank, 0, rank, False), product(heads, plain, rank, 0, both, True)
        self._values = product(heads, rank, value, 0, value, False), product(heads, rank, value, plain, both, False)

    def fold(self, queries: Activation, latents: Activation, weight: Slice, joined: bool) -> Activation:
        """From queries [tokens, heads, plain + rotary] to [tokens, heads + 1, rank + rotary], the latents last."""
        heads, tokens = self._heads, queries.tokens
        out = queries.backend.new(tokens, (heads + 1) * self._dim, queries.phases)
        by_head = out.array.reshape(tokens, heads + 1, -1)
        out.backend.copy(
            by_head[:, :heads, self._rank :], queries.array.reshape(tokens, heads, -1)[:, :, self._plain :]
        )
        out.backend.copy(by_head[:, heads], latents.array)
        out.backend.matmul_by_head(queries, self._keys[joined], weight, columns(out, 0, heads * self._dim))
        return out

    def unfold(self, mixed: Activation, weight: Slice, joined: bool) -> Activation:
        """From [tokens, heads, rank] to [tokens, heads, value]."""
        out = mixed.backend.new(mixed.tokens, self._heads * self._value, mixed.phases)
        out.backend.matmul_by_head(mixed, self._values[joined], weight, out)
        return out
