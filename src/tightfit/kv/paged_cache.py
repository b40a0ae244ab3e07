"""The KV cache: for each layer that attends a pool of pages, and for each sequence a track through every pool.

A page holds 64 tokens' keys and values for all heads of one layer. Forks share their full pages.
"""

from collections.abc import Hashable, Sequence
from itertools import accumulate
from typing import NamedTuple

from tightfit import ops
from tightfit.kv.block_table import BlockTable, BlockTableEntry
from tightfit.kv.cache_shape import CacheShape
from tightfit.kv.compaction import compact
from tightfit.kv.eviction import pages_for
from tightfit.kv.page_pool import PagePool
from tightfit.kv.spill import SpillFile
from tightfit.ops import PAGE_TOKENS
from tightfit.platform.arena import Region


class KVCapacity(NamedTuple):
    """What a runner can keep of its sequences."""

    pages: int
    """Over all of them. One that forks share counts once."""
    private_pages: int
    """The full pages at a sequence's end that its forks do not go on sharing, since each encodes them for itself."""
    sequences: int
    running: int
    """The most of those that a batch may want logits for."""
    can_truncate: bool
    """Whether `truncate` can go back to any length. Recurrent, encoded or bounded state can only start over."""


class KVCacheConfig(NamedTuple):
    """What a cache is given room for."""

    shape: CacheShape
    pages: int
    """In each layer, over all sequences."""
    sequences: int
    resident_layers: int
    """The layers that have room of their own. The others take turns in one room, and wait on disk."""
    stateless: bool = False
    """Whether no batch is continued, so that nothing has to wait."""

    def split(self) -> tuple[list[int], list[int]]:
        sizes = self.shape.sizes(self.pages, self.sequences)
        return sizes[: self.resident_layers], sizes[self.resident_layers :]

    @property
    def bytes(self) -> int:
        own, others = self.split()
        return sum(own) + max(others, default=0)

    @property
    def spilled_bytes(self) -> int:
        return 0 if self.stateless else sum(self.split()[1])


class KVUsage(NamedTuple):
    bytes: int = 0
    bits_per_value: float = 16.0
    """Of the pages that have left the exact window, with their scales and means."""


class _Run(NamedTuple):
    """A sequence's rows of a batch."""

    key: Hashable
    pinned: int
    first: int
    end: int
    position: int


class PagedKVCache:
    def __init__(self, backend: ops.Backend, memory: Region, room: KVCacheConfig) -> None:
        self._limit, own = room.shape.limit, room.split()[0]
        starts, self._pools = list(accumulate(own, initial=memory.start)), []
        for number, layer in enumerate(room.shape.layers):
            slots = layer.slots(room.pages, room.sequences)
            self._pools.append(PagePool(layer, backend, Region(starts[min(number, len(own))], memory.end), slots))
        self._spill = SpillFile(room.spilled_bytes) if room.spilled_bytes else None
        self._offsets = dict(enumerate(accumulate(room.split()[1], initial=0), len(own)))
        self._lengths: dict[int, int] = {}

    def for_batch(self, segments: Sequence[tuple[int | None, int, int, int]]) -> "BatchKVCache":
        """Each is (sequence, first position, tokens, system prompt's tokens). A sequence begins at its first use."""
        kept, passing, first = list[_Run](), list[_Run](), 0
        added = sum(pages_for(at + tokens) - pages_for(at) for number, at, tokens, _ in segments if number is not None)
        if added and self._pools and self._pools[0].shape.is_exact:
            self._pools[0].free_slots(
                False, added
            )  # so that a batch with no room is refused before it changes anything
        for sequence, position, tokens, system in segments:
            pinned = self._limit.sink_pages(system) if self._limit else 1
            if sequence is None:
                passing.append(_Run((None, first), pinned, first, first + tokens, position))
            elif position == self._lengths.get(sequence, 0):
                kept.append(_Run(sequence, pinned, first, first + tokens, position))
                self._lengths[sequence] = position + tokens
            else:
                raise ValueError(f"sequence {sequence} does not end at position {position}")
            first += tokens
        return BatchKVCache(self, kept, passing)

    def attend(
        self, paging: "BatchKVCache", layer: int, qkv: ops.Activation, sinks: ops.Activation | None
    ) -> ops.Activation:
        pool, spill = self._pools[layer], self._spill if layer in self._offsets else None
        attention = ops.AttentionOp(qkv, pool.shape.heads, sinks)
        pool.written.clear()
        if spill:
            tracks = (pool.block_tables[run.key] for run in paging.kept if run.key in pool.block_tables)
            spill.read(self._offsets[layer], pool.room, pool.extents(page for each in tracks for page in each.pages))
        _attend(pool, paging.kept, attention)
        if spill:
            spill.write(self._offsets[layer], pool.room, pool.extents(pool.written))
        branching = any(run.position for run in paging.passing)
        try:
            (_attend_branches if branching else _attend_passing)(pool, paging.passing, attention)
        finally:
            for run in paging.passing:
                pool.block_tables.pop(run.key, None)
        return attention.out

    def extend(self, paging: "BatchKVCache") -> list[list[ops.Span]]:
        return [
            [_extend(pool, pool.block_tables[run.key], run.first, run.end - run.first) for run in paging.kept]
            for pool in self._pools
        ]

    def fork(self, parent: int, child: int) -> None:
        self._lengths[child] = self._lengths[parent]
        for pool in self._pools:
            pool.block_tables[child] = pool.block_tables[parent].fork()

    def length(self, sequence: int) -> int:
        return self._lengths[sequence]

    def truncate(self, sequence: int, length: int) -> None:
        """Unless the cache is plain, only to nothing."""
        if not length:
            self.free(sequence)
            self._lengths[sequence] = 0
        elif length < self._lengths[sequence]:
            self._lengths[sequence] = length
            for pool in self._pools:
                pool.block_tables[sequence].cut(length)

    def move_end(self, sequence: int, tokens: int) -> None:
        """Within its last page: on, over tokens that a tape has written, or back, over tentative ones."""
        if pages_for(self._lengths[sequence] + tokens) != pages_for(self._lengths[sequence]):
            raise ValueError(f"sequence {sequence} would end in another page")
        self._lengths[sequence] += tokens
        for pool in self._pools:
            pool.block_tables[sequence].length += tokens

    def free(self, sequence: int) -> None:
        self._lengths.pop(sequence, None)
        for pool in self._pools:
            pool.block_tables.pop(sequence, None)

    def usage(self, sequence: int) -> KVUsage:
        size = bits = values = 0.0
        for pool in self._pools:
            block_table, exact, encoded = pool.block_tables[sequence], pool.shape.exact, pool.shape.encoded
            size += (len(block_table.pages) - block_table.encoded) * exact.bytes + block_table.encoded * encoded.bytes
            escaped = (
                block_table.escaped / max(1, block_table.encoded + block_table.escaped) if pool.shape.encodes else 1
            )
            bits += 16 * exact.values * escaped + 8 * encoded.bytes * (1 - escaped)
            values += exact.values
        return KVUsage(int(size), bits / values) if values else KVUsage()

    def close(self) -> None:
        if self._spill:
            self._spill.close()


class BatchKVCache(NamedTuple):
    """A batch's view of the cache."""

    cache: PagedKVCache
    kept: list[_Run]
    passing: list[_Run]

    def attend(self, layer: int, qkv: ops.Activation, sinks: ops.Activation | None = None) -> ops.Activation:
        """Turns the queries and keys, adds keys and values to the layer's pages, and attends. It overwrites `qkv`."""
        return self.cache.attend(self, layer, qkv, sinks)

    def extend(self) -> list[list[ops.Span]]:
        """Does every layer's bookkeeping at once, for a graph that attends in place of `attend`.

        The sequences must have begun, and no encoded one may go past the end of its first token's page.
        """
        return self.cache.extend(self)


def _attend_passing(pool: PagePool, passing: Sequence[_Run], attention: ops.AttentionOp) -> None:
    """Texts that are forgotten at once use the free pages in turns. Only a plain cache has room for several."""
    groups: list[list[_Run]] = []
    free, left = sum(1 for _ in pool.free(False)) if passing and pool.shape.is_exact else 0, 0
    for run in passing:
        if (pages := pages_for(run.end - run.first)) > left:
            groups.append([])
            left = free
        groups[-1].append(run)
        left -= pages
    for runs in groups:
        _attend(pool, runs, attention)
        for run in runs:
            del pool.block_tables[run.key]


def _attend_branches(pool: PagePool, passing: Sequence[_Run], attention: ops.AttentionOp) -> None:
    """They come depth first, so one track serves them all: each cuts it back to where it branches off."""
    if not pool.shape.is_exact:
        raise ValueError("only in a plain cache may passing texts branch")
    key = passing[0].key
    block_table = pool.block_tables[key] = BlockTable()
    for run in passing:
        block_table.cut(run.position)
        _attend(pool, [run._replace(key=key)], attention)


def _attend(pool: PagePool, runs: Sequence[_Run], attention: ops.AttentionOp) -> None:
    """Unless the cache is plain, sequences go on a page at a time, since each new page ages the others."""
    while runs:
        spans, later = [], []
        for run in runs:
            block_table = pool.block_tables.get(run.key) or pool.block_tables.setdefault(
                run.key, BlockTable(run.pinned)
            )
            rows = run.end - run.first
            if not pool.shape.is_exact and rows > (left := PAGE_TOKENS - block_table.length % PAGE_TOKENS):
                rows = left
                later.append(run._replace(first=run.first + rows))
            spans.append(_extend(pool, block_table, run.first, rows))
        attention.add(spans)
        runs = later


def _extend(pool: PagePool, block_table: BlockTable, first_row: int, tokens: int) -> ops.Span:
    """Gives a track the pages for so many more tokens, and returns where attention is to write them."""
    if block_table.length % PAGE_TOKENS:
        if block_table.borrowed:
            pool.own_last_page(block_table)
        pool.written.add(block_table.pages[-1])
    if missing := pages_for(block_table.length + tokens) - len(block_table.pages):
        if not pool.shape.is_exact:
            compact(pool, block_table)
        block_table.native = None
        shift = block_table.pages[-1].shift if block_table.pages else 0
        block_table.pages += [BlockTableEntry(False, slot, shift) for slot in pool.take(False, missing)]
    block_table.length, block_table.borrowed = block_table.length + tokens, False
    return pool.native(block_table), first_row, tokens, block_table.length - tokens
