"""The operations through which tokens see other tokens: attention, and MLA's projections."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from tightfit.ops._native import HeadMatmul, Heads
from tightfit.ops.operands import Activation, AttentionOptions, Selection, Slice, Span, SpilledRange
from tightfit.ops.rowwise import add, columns, empty, pop


class PagedOp(Protocol):
    """An operation over a batch's pages. It fills `out` some rows at a time, so the pages can change in between."""

    out: Activation

    def add(self, spans: Sequence[Span]) -> None:
        """Stores these spans' rows in their pages, and computes their outputs."""

    def add_range(self, span: Span, pages: SpilledRange) -> None:
        """Does the part of `add` that concerns one range of a span's pages. The ranges must come in order."""


class AttentionOp:
    """One layer's attention for a batch, as a `PagedOp`. It overwrites `qkv`.

    `add` is `store` and then `attend`. A layer that reads another layer's pages calls only `attend`, and its `qkv` may
    end after the queries.

    Args:
        sinks: A score for each head, which takes part in its softmax and has no value.
        mask: For attention that is not causal, [tokens, 4]: a row's RoPE position, and `prefix`, `first` and `last`. It
            sees the tokens in [0, prefix) and in [first, last], which must all be stored before it attends.
        selection: The only tokens that each row sees.
        prior: The output of an `EntryAttentionOp`, whose softmaxes this goes on from.
    """

    def __init__(
        self,
        qkv: Activation,
        heads: Heads,
        sinks: Activation | None = None,
        *,
        mask: NDArray[np.int32] | None = None,
        selection: Selection | None = None,
        prior: Activation | None = None,
    ) -> None:
        self._qkv = qkv
        self._sinks = sinks
        self._options: AttentionOptions | None = None
        if mask is not None:
            mask = np.ascontiguousarray(mask, np.int32)
        if mask is not None or selection or prior:
            self._options = AttentionOptions(mask, selection, prior)
        self.out = qkv.backend.push(qkv.tokens, heads.outputs, qkv.phases)

    def add(self, spans: Sequence[Span]) -> None:
        self._qkv.backend.attend(self._qkv, spans, self._sinks, self.out, self._options)

    def add_range(self, span: Span, pages: SpilledRange) -> None:
        self._qkv.backend.attend_in_range(self._qkv, span, pages, self._sinks, self.out, self._options)

    def store(self, spans: Sequence[Span]) -> None:
        """Applies RoPE to these spans' keys, and stores their keys and values."""
        self._qkv.backend.attend(self._qkv, spans, self._sinks, self.out, self._options_with(attends=False))

    def attend(self, spans: Sequence[Span]) -> None:
        """Applies RoPE to these spans' queries, and attends to what is stored."""
        self._qkv.backend.attend(self._qkv, spans, self._sinks, self.out, self._options_with(stores=False))

    def attend_range(self, span: Span, pages: SpilledRange) -> None:
        """Does the part of `attend` that concerns one range of a span's pages. The ranges must come in order."""
        options = self._options_with(stores=False)
        self._qkv.backend.attend_in_range(self._qkv, span, pages, self._sinks, self.out, options)

    def _options_with(self, *, stores: bool = True, attends: bool = True) -> AttentionOptions:
        return (self._options or AttentionOptions())._replace(stores=stores, attends=attends)


def attend_all(
    queries: Activation,
    keys: Activation,
    values: Activation,
    *,
    heads: int,
    scale: float,
    lengths: Sequence[int] | None = None,
) -> Activation:
    """Returns attention with no cache and no positions, in which every query sees every key. All three are as wide.

    With `lengths`, the rows are consecutive texts, each of which sees only itself.
    """
    out = empty(queries, queries.width)
    out.backend.attend_all(queries, keys, values, heads=heads, scale=scale, lengths=lengths or (), out=out)
    return out


class MlaOp:
    """The two per-head matmuls of multi-head latent attention, in its absorbed form.

    The keys' up-projection is absorbed into the queries, and the values' is applied after attention. So every head
    attends to the same latents, which are never expanded.

    A `joined` weight has both projections, as [heads, nope_dim + value_dim, rank]. Otherwise there is a weight of
    [heads, rank, nope_dim] for the keys, and one of [heads, value_dim, rank] for the values.
    """

    def __init__(self, heads: int, nope_dim: int, rope_dim: int, rank: int, value_dim: int) -> None:
        self._heads = heads
        self._nope_dim = nope_dim
        self._rank = rank
        self._latent_dim = rank + rope_dim
        self._value_dim = value_dim
        self.output_width = heads * value_dim
        joined_rows = nope_dim + value_dim
        # The arguments are: heads, inputs, outputs, first_row, row_stride, transposed.
        self._separate_keys = HeadMatmul(heads, nope_dim, rank, 0, rank, False)
        self._joined_keys = HeadMatmul(heads, nope_dim, rank, 0, joined_rows, True)
        self._separate_values = HeadMatmul(heads, rank, value_dim, 0, value_dim, False)
        self._joined_values = HeadMatmul(heads, rank, value_dim, nope_dim, joined_rows, False)

    def absorb_queries(self, queries: Activation, latents: Activation, weight: Slice, joined: bool) -> Activation:
        """Projects queries [tokens, heads, nope_dim + rope_dim] into the latent space, and appends the latents.

        Returns attention's input, [tokens, heads + 1, rank + rope_dim].
        """
        backend = queries.backend
        heads = self._heads
        tokens = queries.tokens
        out = backend.push(tokens, (heads + 1) * self._latent_dim, queries.phases)
        out_by_head = out.array.reshape(tokens, heads + 1, -1)
        queries_by_head = queries.array.reshape(tokens, heads, -1)
        backend.copy(out_by_head[:, :heads, self._rank :], queries_by_head[:, :, self._nope_dim :])
        backend.copy(out_by_head[:, heads], latents.array)
        shape = self._joined_keys if joined else self._separate_keys
        backend.matmul_by_head(queries, shape, weight, columns(out, 0, heads * self._latent_dim))
        return out

    def project_values(self, attended: Activation, weight: Slice, joined: bool) -> Activation:
        """Projects attention's output [tokens, heads, rank] to values [tokens, heads, value_dim]."""
        out = attended.backend.push(attended.tokens, self.output_width, attended.phases)
        shape = self._joined_values if joined else self._separate_values
        out.backend.matmul_by_head(attended, shape, weight, out)
        return out

    def add_key_term(
        self, absorbed: Activation, queries: Activation, factors: Iterator[Slice], *, lora_rank: int, scale: float
    ) -> None:
        """Adds the keys' part of a joined weight's LoRA term to `absorbed`. It takes B, and then A, from `factors`."""
        backend = queries.backend
        through_b = HeadMatmul(self._heads, self._nope_dim, lora_rank, 0, self._nope_dim + self._value_dim, True)
        low_rank = backend.push(queries.tokens, self._heads * lora_rank, queries.phases)
        backend.matmul_by_head(queries, through_b, next(factors), low_rank)

        a = next(factors)  # which every head shares
        through_a = HeadMatmul(1, lora_rank, self._rank, 0, lora_rank, True)
        term = backend.push(queries.tokens, self._rank, queries.phases)
        for head in range(self._heads):
            backend.matmul_by_head(columns(low_rank, head * lora_rank, lora_rank), through_a, a, term)
            backend.add(columns(absorbed, head * self._latent_dim, self._rank), term, scale)
        pop(absorbed)

    def add_value_term(
        self, values: Activation, attended: Activation, factors: Iterator[Slice], *, lora_rank: int, scale: float
    ) -> None:
        """Adds the values' part of a joined weight's LoRA term to `values`. It takes A, and then B, from `factors`."""
        backend = values.backend
        a = next(factors)
        through_a = HeadMatmul(1, self._rank, lora_rank, 0, lora_rank, False)
        low_rank = backend.push(values.tokens, self._heads * lora_rank, values.phases)
        for head in range(self._heads):
            latents = columns(attended, head * self._rank, self._rank)
            backend.matmul_by_head(latents, through_a, a, columns(low_rank, head * lora_rank, lora_rank))

        joined_rows = self._nope_dim + self._value_dim
        through_b = HeadMatmul(self._heads, lora_rank, self._value_dim, self._nope_dim, joined_rows, False)
        term = backend.push(values.tokens, values.width, values.phases)
        backend.matmul_by_head(low_rank, through_b, next(factors), term)
        add(values, term, scale)
