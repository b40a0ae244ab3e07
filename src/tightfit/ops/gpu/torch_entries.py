"""Indexers and attention over compressed tokens, in eager torch. csrc/entries.h gives the layout of their pages."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tightfit.ops._native import PAGE_TOKENS, Entries
from tightfit.ops.gpu.arena import rows_per_block, to_device
from tightfit.ops.gpu.torch_attention import FLOAT16_MAX, Softmax, apply_rope, is_chosen
from tightfit.ops.linalg import blocks
from tightfit.ops.operands import EntryAttentionBatch, IndexBatch, Span
from tightfit.sizes import round_up

_ENTRIES_AT_ONCE = 1024


class GpuEntryPages(NamedTuple):
    """One sequence's pages of entries in one layer."""

    entries: Entries
    pool: Tensor
    """[slots, 1, bytes]"""
    slots: NDArray[np.int32]

    def store(self, keys: Tensor, position: int) -> None:
        """Stores the rows of `keys` that complete a group. The first row is at `position`."""
        ratio = self.entries.ratio
        numbers = np.arange(position // ratio, (position + len(keys)) // ratio)
        last_rows = keys[(ratio - 1 - position) % ratio :: ratio]
        rotated = self.rotate(last_rows[:, None], to_device(numbers * ratio, np.int64, keys.device))[:, 0]
        self._rows()[self._places(numbers)] = rotated.clamp(-FLOAT16_MAX, FLOAT16_MAX).half()

    def read(self, count: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields the first `count` entries in blocks: their numbers, and their values [entries, dim]."""
        for block in blocks(count, _ENTRIES_AT_ONCE):
            numbers = torch.arange(block.start, block.stop, device=self.pool.device)
            yield numbers, self._rows()[self._places(np.arange(block.start, block.stop))].float()

    def rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        return apply_rope(x, self.entries, positions, start=self.entries.first_rotated)

    def _rows(self) -> Tensor:
        """Returns a view of the pool as [slots, entries, dim]."""
        dim = self.entries.dim
        stride = round_up(dim, 16)
        return self.pool[:, 0].view(torch.float16).unfold(1, dim, stride)

    def _places(self, numbers: NDArray[np.integer]) -> tuple[Tensor, Tensor]:
        """Returns the slots of these entries, and their rows there."""
        pages, tokens = divmod((numbers + 1) * self.entries.ratio - 1, PAGE_TOKENS)
        slots, rows = to_device([self.slots[pages], tokens // self.entries.ratio], np.int64, self.pool.device)
        return slots, rows


class _Chunk(NamedTuple):
    """Some consecutive tokens of one sequence."""

    rows: slice
    queries: Tensor
    """[tokens, heads, dim], rotated."""
    complete_groups: Tensor
    """[tokens, 1]"""
    entries: Iterator[tuple[Tensor, Tensor]]
    """Those that its last token sees."""


def _store_and_divide(queries: Tensor, keys: Tensor, spans: Sequence[Span], kept: int = 0) -> Iterator[_Chunk]:
    """Stores the spans' entries, and yields their tokens in chunks whose scores and `kept` floats fit the workspace."""
    heads = queries.shape[1] // keys.shape[1]
    for pages, first, count, position in spans:
        ratio = pages.entries.ratio
        for block in blocks(count, rows_per_block(heads * _ENTRIES_AT_ONCE + kept)):
            rows = slice(first + block.start, first + block.stop)
            pages.store(keys[rows], position + block.start)
            positions = torch.arange(position + block.start, position + block.stop, device=queries.device)
            rotated = pages.rotate(torch.unflatten(queries[rows], 1, (heads, -1)), positions)
            yield _Chunk(rows, rotated, (positions[:, None] + 1) // ratio, pages.read((position + block.stop) // ratio))


def index_entries(batch: IndexBatch, spans: Sequence[Span]) -> None:
    top = batch.out.width
    for rows, queries, complete_groups, entries in _store_and_divide(batch.queries.array, batch.keys.array, spans, top):
        best_scores = queries.new_full((len(queries), top), -torch.inf)
        best = torch.full_like(best_scores, torch.inf)  # which sorts last, and then becomes -1
        for numbers, keys in entries:
            by_head = (queries @ keys.T).relu_()
            if batch.head_weights:
                by_head *= batch.head_weights.array[rows, :, None]
            scores = by_head.sum(1).masked_fill_(numbers >= complete_groups, -torch.inf)
            best_scores, order = torch.hstack([best_scores, scores]).sort(descending=True, stable=True)
            best_scores = best_scores[:, :top]
            best = torch.hstack([best, numbers.float().expand_as(scores)]).gather(1, order[:, :top])
        batch.out.array[rows] = best.sort().values.nan_to_num_(posinf=-1)


def attend_entries(batch: EntryAttentionBatch, spans: Sequence[Span]) -> None:
    width = batch.queries.width
    for rows, queries, complete_groups, entries in _store_and_divide(batch.queries.array, batch.keys.array, spans):
        softmax = Softmax.start(queries, batch.sinks.array[..., None] if batch.sinks else None)
        for numbers, keys in entries:
            seen = numbers < complete_groups
            if batch.selection:
                seen &= is_chosen(batch.selection.array[rows], numbers)
            softmax = softmax.add((queries @ keys.T * batch.scale).masked_fill_(~seen[:, None], -torch.inf), keys)
        batch.out.array[rows, :width] = softmax.sums.expand_as(queries).flatten(1)
        batch.out.array[rows, width:] = torch.cat([softmax.peak, softmax.total], dim=2).flatten(1)
