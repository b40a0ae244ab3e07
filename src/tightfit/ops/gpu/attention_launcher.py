"""Launches the attention kernels."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from triton import next_power_of_2

from tightfit.ops._native import Heads
from tightfit.ops.backend import Span
from tightfit.ops.gpu.arena import BLOCK_FLOATS, uploaded
from tightfit.ops.gpu.graph_recorder import GraphRecorder
from tightfit.ops.gpu.kernels import attention
from tightfit.ops.gpu.row_maps import Phases
from tightfit.ops.gpu.torch_attention import PageFormat

_PREFILL_QUERIES, _DECODE_QUERIES = 64, 16
_SPLITS = 16  # one token has too few queries to fill a card, so its pages are dealt out among so many programs
_MOST_DIMS = 128


class _Tables(NamedTuple):
    """A layer's tables for the kernels, one after another, as int32."""

    numbers: Tensor
    sizes: tuple[int, int, int]
    """Of the tokens, the prefill blocks and the decode blocks. The sequences' pages come after those."""

    def split(self) -> Sequence[Tensor]:
        return self.numbers.split_with_sizes([*self.sizes, len(self.numbers) - sum(self.sizes)])


_TablesFor = Callable[[Sequence[Span], Phases], _Tables]


def _tables(
    spans: Sequence[tuple[tuple[int, ...], int, int, int]], phases: Phases, sharing: int, device: torch.device
) -> _Tables:
    tokens, lines, prefill, decode = list[int](), list[int](), list[int](), list[int]()
    for own, first, count, position in spans:
        for sampled, run in groupby(range(first, first + count), phases.decode.__getitem__):
            starts = [(row, position + row - first, len(lines)) for row in run]
            tokens += (number for start in starts for number in start)
            blocks, step = (decode, _DECODE_QUERIES) if sampled else (prefill, _PREFILL_QUERIES)
            queries = sharing * (1 if sampled else len(starts))
            for start in starts if sampled else starts[:1]:
                blocks += (n for begin in range(0, queries, step) for n in (*start, begin, min(begin + step, queries)))
        lines += own
    numbers = uploaded(tokens + prefill + decode + lines, np.int32, device)
    return _Tables(numbers, sizes=(len(tokens), len(prefill), len(decode)))


class FixedTables:
    """Each layer's tables at an address of their own, which a graph can keep while their contents change."""

    def __init__(self, tables_for: _TablesFor, most_pages: int) -> None:
        self._tables_for, self.most_pages = tables_for, most_pages
        self._layers: list[tuple[Tensor, Phases]] = []

    def add_layer(self, spans: Sequence[Span], phases: Phases) -> _Tables:
        tables = self._tables_for(spans, phases)
        fixed = tables.numbers.new_empty(sum(tables.sizes) + self.most_pages)
        fixed[: len(tables.numbers)] = tables.numbers
        self._layers.append((fixed, phases))
        return tables._replace(numbers=fixed)

    def bind(self, spans: Sequence[Sequence[Span]]) -> None:
        for (fixed, phases), own in zip(self._layers, spans, strict=True):
            numbers = self._tables_for(own, phases).numbers
            fixed[: len(numbers)] = numbers


class AttentionLauncher:
    def __init__(self, device: torch.device, recorder: GraphRecorder) -> None:
        self._recorder, self._partials = recorder, torch.empty(2 * BLOCK_FLOATS, dtype=torch.float32, device=device)
        self._tables = lru_cache(128)(partial(_tables, device=device))  # most layers have the same
        self._frequencies = cache(lambda heads: uploaded(heads.frequencies, np.float32, device))
        self._fixed: FixedTables | None = None

    @contextmanager
    def fixed_tables(self, most_pages: int) -> Iterator[FixedTables]:
        """Collects the tables of the layers that attend inside this block, while a graph is recorded."""
        self._fixed = FixedTables(self._tables_for, most_pages)
        try:
            yield self._fixed
        finally:
            self._fixed = None

    def attend(self, qkv: Tensor, phases: Phases, spans: Sequence[Span], sinks: Tensor | None, out: Tensor) -> None:
        (heads, (exact, encoded), codings, _), launch, shift = spans[0][0], self._recorder.launch, self._recorder.shift
        shape, sharing, dim = _shape(heads), heads.queries // heads.kv, next_power_of_2(heads.dim)
        tables = self._fixed.add_layer(spans, phases) if self._fixed else self._tables_for(spans, phases)
        tokens, prefill, decode, lines = tables.split()
        turning = qkv, tokens, lines, shift, self._frequencies(heads), heads.amplitude, exact
        grid = len(tokens) // 3, heads.queries + heads.kv
        launch(attention.turn_and_append, grid, *turning, shape, exact.shape[2], dim, num_warps=1)

        halves, records = (
            (*PageFormat.exact(heads.dim), *map(PageFormat.of, codings)),
            (exact.shape[2], encoded.shape[2]),
        )
        shared = lines, shift, heads.scale, exact, encoded if len(encoded) else None, sinks, self._partials, out
        dims = min(_MOST_DIMS, max(16, dim))
        stages = 2 if dim <= dims else 1  # two stages of a wider head pass the shared memory of an RTX 30 or 40

        def attend(blocks: Tensor, queries: int, splits: int) -> None:
            grid = len(blocks) // 5, heads.kv * -(-shape.value_dim // dims), splits
            settings = shape, *halves, records, queries, dims, splits
            launch(attention.attend, grid, qkv, blocks, *shared, *settings, num_stages=stages)

        if len(prefill):
            attend(prefill, _PREFILL_QUERIES, 1)
        kept = min(_DECODE_QUERIES, sharing)
        step = 5 * (len(self._partials) // (heads.kv * kept * _SPLITS * (shape.value_dim + 2)))
        for first in range(0, len(decode), step):
            attend(blocks := decode[first : first + step], _DECODE_QUERIES, _SPLITS)
            merging = qkv, blocks, sinks, self._partials, out, shape, _DECODE_QUERIES, next_power_of_2(shape.value_dim)
            launch(attention.merge, (len(blocks) // 5, heads.kv, kept), *merging, _SPLITS)

    def _tables_for(self, spans: Sequence[Span], phases: Phases) -> _Tables:
        heads = spans[0][0].heads
        return self._tables(tuple((pages.lines, *rest) for pages, *rest in spans), phases, heads.queries // heads.kv)


@lru_cache(256)
def _shape(heads: Heads) -> attention.AttentionShape:
    return attention.AttentionShape.of(heads)
