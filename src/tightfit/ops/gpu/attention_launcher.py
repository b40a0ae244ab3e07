"""Builds the index tables that the Triton attention kernels read, and launches the kernels."""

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
from tightfit.ops.gpu.arena import BLOCK_FLOATS, to_device
from tightfit.ops.gpu.graph_recorder import GraphRecorder
from tightfit.ops.gpu.kernels import attention
from tightfit.ops.gpu.row_maps import GpuPhases
from tightfit.ops.gpu.torch_attention import PageFormat
from tightfit.ops.operands import Span

# The most queries in a block.
_PREFILL_QUERIES = 64
_DECODE_QUERIES = 16
# One token has too few queries to fill a GPU, so in decode its pages are split among this many programs.
_DECODE_SPLITS = 16
# The fewest and the most dimensions that a program takes at a time.
_MIN_TILE_DIMS = 16
_MAX_TILE_DIMS = 128
# The integers that describe a token, and a block of queries. See kernels/attention.py.
_TOKEN_FIELDS = 3
_BLOCK_FIELDS = 5
_CACHED_TABLES = 128
_CACHED_SHAPES = 256


class _AttentionTables(NamedTuple):
    """A layer's four tables in one int32 tensor: tokens, prefill blocks, decode blocks and block tables."""

    entries: Tensor
    sizes: tuple[int, int, int]
    """The lengths of the first three. The sequences' block tables take the rest."""

    def split(self) -> Sequence[Tensor]:
        return self.entries.split_with_sizes([*self.sizes, len(self.entries) - sum(self.sizes)])


_TableBuilder = Callable[[Sequence[Span], GpuPhases], _AttentionTables]


def _build_tables(
    spans: Sequence[tuple[tuple[int, ...], int, int, int]], phases: GpuPhases, group_size: int, device: torch.device
) -> _AttentionTables:
    """Returns the tables for spans of (block table, first row, rows, position of the first row).

    `group_size` is the number of query heads that share a KV head.
    """
    tokens: list[int] = []
    prefill_blocks: list[int] = []
    decode_blocks: list[int] = []
    block_tables: list[int] = []
    for block_table, first_row, rows, position in spans:
        for decode, same_phase in groupby(range(first_row, first_row + rows), phases.decode.__getitem__):
            entries = [(row, position + row - first_row, len(block_tables)) for row in same_phase]
            for entry in entries:
                tokens += entry
            if decode:  # each token has blocks of its own
                for entry in entries:
                    decode_blocks += _query_blocks(entry, group_size, _DECODE_QUERIES)
            else:
                prefill_blocks += _query_blocks(entries[0], group_size * len(entries), _PREFILL_QUERIES)
        block_tables += block_table
    return _AttentionTables(
        entries=to_device(tokens + prefill_blocks + decode_blocks + block_tables, np.int32, device),
        sizes=(len(tokens), len(prefill_blocks), len(decode_blocks)),
    )


def _query_blocks(first_token: tuple[int, int, int], queries: int, block_size: int) -> list[int]:
    """Returns the fields of the blocks that cover `queries` queries, from a token's first on."""
    fields: list[int] = []
    for begin in range(0, queries, block_size):
        fields += (*first_token, begin, min(begin + block_size, queries))
    return fields


class FixedTables:
    """Each layer's tables at a fixed address, which a CUDA graph can keep while their contents change."""

    def __init__(self, build_tables: _TableBuilder, max_pages: int) -> None:
        self.max_pages = max_pages
        self._build_tables = build_tables
        self._layers: list[tuple[Tensor, GpuPhases]] = []

    def add_layer(self, spans: Sequence[Span], phases: GpuPhases) -> _AttentionTables:
        """Returns the next layer's tables, with capacity for `max_pages` pages."""
        tables = self._build_tables(spans, phases)
        fixed = tables.entries.new_empty(sum(tables.sizes) + self.max_pages)
        fixed[: len(tables.entries)] = tables.entries
        self._layers.append((fixed, phases))
        return tables._replace(entries=fixed)

    def bind(self, spans: Sequence[Sequence[Span]]) -> None:
        """Overwrites each layer's tables with those for its new spans."""
        for (fixed, phases), layer_spans in zip(self._layers, spans, strict=True):
            entries = self._build_tables(layer_spans, phases).entries
            fixed[: len(entries)] = entries


class AttentionLauncher:
    """Launches the kernels of paged attention: RoPE and the cache's update, attention, and the merge of splits."""

    def __init__(self, device: torch.device, recorder: GraphRecorder) -> None:
        self._recorder = recorder
        self._partials = torch.empty(2 * BLOCK_FLOATS, dtype=torch.float32, device=device)
        # Most layers have the same tables.
        self._cached_tables = lru_cache(_CACHED_TABLES)(partial(_build_tables, device=device))
        # A layer with no RoPE still needs an address for its frequencies.
        self._frequencies = cache(lambda heads: to_device(heads.frequencies or [0], np.float32, device))
        self._fixed: FixedTables | None = None

    @contextmanager
    def fixed_tables(self, max_pages: int) -> Iterator[FixedTables]:
        """Collects the tables of the layers that attend inside this block, while a graph is captured."""
        self._fixed = FixedTables(self._tables_for, max_pages)
        try:
            yield self._fixed
        finally:
            self._fixed = None

    def attend(self, qkv: Tensor, phases: GpuPhases, spans: Sequence[Span], sinks: Tensor | None, out: Tensor) -> None:
        """Runs one layer's attention for all the spans, which share their heads, pools and codings."""
        pages = spans[0][0]
        heads = pages.heads
        exact_pool, encoded_pool = pages.pools
        shape = _kernel_shape(heads)
        padded_dim = next_power_of_2(heads.dim)
        launch = self._recorder.launch
        shift = self._recorder.shift
        tables = self._fixed.add_layer(spans, phases) if self._fixed else self._tables_for(spans, phases)
        tokens, prefill_blocks, decode_blocks, block_tables = tables.split()

        launch(
            attention.rotate_and_append,
            (len(tokens) // _TOKEN_FIELDS, heads.queries + heads.kv),
            qkv,
            tokens,
            block_tables,
            shift,
            self._frequencies(heads),
            heads.amplitude,
            exact_pool,
            HEADS=shape,
            RECORD=exact_pool.shape[2],
            BLOCK=padded_dim,
            num_warps=1,
        )

        exact_keys, exact_values = PageFormat.exact(heads.dim)
        encoded_keys, encoded_values = map(PageFormat.of, pages.codings)
        tile_dims = min(_MAX_TILE_DIMS, max(_MIN_TILE_DIMS, padded_dim))
        value_tiles = -(-shape.value_dim // tile_dims)
        # Two stages of a wider head would pass the shared memory of an RTX 30 or 40.
        stages = 2 if padded_dim <= tile_dims else 1

        def launch_attend(blocks: Tensor, queries: int, splits: int) -> None:
            launch(
                attention.attend,
                (len(blocks) // _BLOCK_FIELDS, heads.kv * value_tiles, splits),
                qkv,
                blocks,
                block_tables,
                shift,
                heads.scale,
                exact_pool,
                encoded_pool if len(encoded_pool) else None,
                sinks,
                self._partials,
                out,
                HEADS=shape,
                EXACT_KEYS=exact_keys,
                EXACT_VALUES=exact_values,
                KEYS=encoded_keys,
                VALUES=encoded_values,
                RECORDS=(exact_pool.shape[2], encoded_pool.shape[2]),
                QUERIES=queries,
                DIMS=tile_dims,
                SPLITS=splits,
                num_stages=stages,
            )

        if len(prefill_blocks):
            launch_attend(prefill_blocks, _PREFILL_QUERIES, splits=1)

        # Decode takes as many blocks at a time as `_partials` holds. A partial is a query's sums, maximum and total.
        block_queries = min(_DECODE_QUERIES, heads.queries // heads.kv)
        floats_per_block = heads.kv * block_queries * _DECODE_SPLITS * (shape.value_dim + 2)
        step = _BLOCK_FIELDS * (len(self._partials) // floats_per_block)
        for first in range(0, len(decode_blocks), step):
            blocks = decode_blocks[first : first + step]
            launch_attend(blocks, _DECODE_QUERIES, splits=_DECODE_SPLITS)
            launch(
                attention.merge,
                (len(blocks) // _BLOCK_FIELDS, heads.kv, block_queries),
                qkv,
                blocks,
                sinks,
                self._partials,
                out,
                HEADS=shape,
                QUERIES=_DECODE_QUERIES,
                DIMS=next_power_of_2(shape.value_dim),
                SPLITS=_DECODE_SPLITS,
            )

    def _tables_for(self, spans: Sequence[Span], phases: GpuPhases) -> _AttentionTables:
        heads = spans[0][0].heads
        hashable_spans = tuple((pages.block_table, first, rows, position) for pages, first, rows, position in spans)
        return self._cached_tables(hashable_spans, phases, heads.queries // heads.kv)


@lru_cache(_CACHED_SHAPES)
def _kernel_shape(heads: Heads) -> attention.AttentionShape:
    return attention.AttentionShape.of(heads)
