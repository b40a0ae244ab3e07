"""The paged KV cache: a pool of pages for each layer that attends, and a block table in each pool for each sequence.

A page holds the keys and values of 64 tokens, for all the heads of one layer. Each layer has block tables of its own,
because layers may differ in which pages they encode or evict. A fork shares its parent's pages, and a shared page that
is only partly full is copied before it is written.

A batch's segments are of two kinds. A stateful segment continues a numbered sequence, whose pages outlive the batch. A
stateless segment is never continued, so it needs pages only while one layer attends to it.
"""

from collections.abc import Hashable, Sequence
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

_EXACT_BITS_PER_VALUE = 16.0


class KVCapacity(NamedTuple):
    """How much state a runner can keep for its sequences, which is what the scheduler must stay within."""

    pages: int
    """The total over all sequences. A page that forks share counts once."""
    private_pages: int
    """The full pages at a sequence's end that its forks will stop sharing, because each encodes its own copy."""
    sequences: int
    running: int
    """The most sequences that one batch may want logits for."""
    can_truncate: bool
    """Whether `truncate` can go back to any length. Recurrent, encoded or limited state can only start over."""


class KVCacheConfig(NamedTuple):
    """The size of a KV cache, as the planner chose it."""

    shape: CacheShape
    pages: int
    """In each layer, over all sequences."""
    sequences: int
    resident_layers: int
    """How many layers, from the first, have memory of their own. The rest share one buffer, and spill to disk."""
    stateless: bool = False
    """Whether no batch is ever continued, so that the layers that share the buffer have nothing to spill."""

    def layer_bytes(self) -> tuple[list[int], list[int]]:
        """Returns the sizes of the resident layers' pools, and those of the other layers' pools."""
        sizes = self.shape.layer_bytes(self.pages, self.sequences)
        return sizes[: self.resident_layers], sizes[self.resident_layers :]

    @property
    def bytes(self) -> int:
        """What the cache takes in the arena: the resident layers, and the shared buffer."""
        resident, spilled = self.layer_bytes()
        return sum(resident) + max(spilled, default=0)

    @property
    def spilled_bytes(self) -> int:
        """What the cache takes on disk."""
        if self.stateless:
            return 0
        _, spilled = self.layer_bytes()
        return sum(spilled)


class KVUsage(NamedTuple):
    """What one sequence holds in the cache."""

    bytes: int = 0
    bits_per_value: float = _EXACT_BITS_PER_VALUE
    """The rate of the pages that have left the exact window, counting their scales and means."""


class _SegmentRows(NamedTuple):
    """The rows of a batch that belong to one segment."""

    key: Hashable
    """Its key in `PagePool.block_tables`."""
    sink_pages: int
    first_row: int
    end_row: int
    position: int
    """The position of its first token in its text."""


class PagedKVCache:
    """The keys and values of every sequence, in every layer that attends. Layers are numbered among those."""

    def __init__(self, backend: ops.Backend, memory: Region, config: KVCacheConfig) -> None:
        self._limit = config.shape.limit
        self._lengths: dict[int, int] = {}
        """Each sequence's length in tokens, including any that were evicted."""
        self._pools: list[PagePool] = []
        self._spill_offsets: dict[int, int] = {}
        """Where each layer that is not resident begins in the spill file."""

        address = memory.start
        spill_offset = 0
        for layer, shape in enumerate(config.shape.layers):
            slot_counts = shape.slot_counts(config.pages, config.sequences)
            self._pools.append(PagePool(shape, backend, Region(address, memory.end), slot_counts))
            pool_bytes = shape.pool_bytes(config.pages, config.sequences)
            if layer < config.resident_layers:
                address += pool_bytes
            else:  # all the remaining layers get this same address
                self._spill_offsets[layer] = spill_offset
                spill_offset += pool_bytes
        self._spill = SpillFile(config.spilled_bytes) if config.spilled_bytes else None

    def for_batch(self, segments: Sequence[tuple[int | None, int, int, int]]) -> "BatchKVCache":
        """Advances each sequence by its segment, and returns the batch's view of the cache.

        A segment is (sequence, first position, tokens, tokens of its system prompt), with a sequence of None if it is
        stateless. A sequence begins when it is first used.
        """
        self._check_capacity(segments)
        stateful: list[_SegmentRows] = []
        stateless: list[_SegmentRows] = []
        first_row = 0
        for sequence, position, tokens, system_tokens in segments:
            sink_pages = self._limit.sink_pages(system_tokens) if self._limit else 1
            end_row = first_row + tokens
            if sequence is None:
                temporary_key = (None, first_row)
                stateless.append(_SegmentRows(temporary_key, sink_pages, first_row, end_row, position))
            elif position == self._lengths.get(sequence, 0):
                stateful.append(_SegmentRows(sequence, sink_pages, first_row, end_row, position))
                self._lengths[sequence] = position + tokens
            else:
                raise ValueError(f"Sequence {sequence} does not end at position {position}, where its segment begins.")
            first_row = end_row
        return BatchKVCache(self, stateful, stateless)

    def attend(
        self, batch: "BatchKVCache", layer: int, qkv: ops.Activation, sinks: ops.Activation | None
    ) -> ops.Activation:
        """Runs one layer's attention for a batch. See `BatchKVCache.attend`."""
        pool = self._pools[layer]
        spill = self._spill if layer in self._spill_offsets else None
        attention = ops.AttentionOp(qkv, pool.shape.heads, sinks)

        # A spilled layer reads the pages of the batch's sequences, and writes back only those that change.
        pool.dirty_pages.clear()
        if spill:
            spill.read(self._spill_offsets[layer], pool.memory, pool.byte_ranges(_pages_of(pool, batch.stateful)))
        _attend_segments(pool, batch.stateful, attention)
        if spill:
            spill.write(self._spill_offsets[layer], pool.memory, pool.byte_ranges(pool.dirty_pages))

        if batch.stateless:
            _attend_stateless(pool, batch.stateless, attention)
        return attention.out

    def append_slots(self, batch: "BatchKVCache") -> list[list[ops.Span]]:
        """Gives a batch its pages in every layer. See `BatchKVCache.append_slots`."""
        return [
            [
                _append_tokens(pool, pool.block_tables[rows.key], rows.first_row, rows.end_row - rows.first_row)
                for rows in batch.stateful
            ]
            for pool in self._pools
        ]

    def fork(self, parent: int, child: int) -> None:
        """Starts `child` as a copy of `parent` that shares its pages."""
        self._lengths[child] = self._lengths[parent]
        for pool in self._pools:
            pool.block_tables[child] = pool.block_tables[parent].fork()

    def length(self, sequence: int) -> int:
        return self._lengths[sequence]

    def truncate(self, sequence: int, length: int) -> None:
        """Shortens a sequence to `length` tokens. Unless the cache is exact, it can only be shortened to 0."""
        if length == 0:
            self.free(sequence)
            self._lengths[sequence] = 0
        elif length < self._lengths[sequence]:
            self._lengths[sequence] = length
            for pool in self._pools:
                pool.block_tables[sequence].truncate(length)

    def move_end(self, sequence: int, tokens: int) -> None:
        """Moves a sequence's end within its last page, without touching the page.

        It moves forward over tokens that a replayed decode step writes, or back over tentative tokens.
        """
        if pages_for(self._lengths[sequence] + tokens) != pages_for(self._lengths[sequence]):
            raise ValueError(f"Moving the end of sequence {sequence} by {tokens} tokens would leave its last page.")
        self._lengths[sequence] += tokens
        for pool in self._pools:
            pool.block_tables[sequence].length += tokens

    def free(self, sequence: int) -> None:
        """Forgets a sequence, which frees the pages that no other sequence shares."""
        self._lengths.pop(sequence, None)
        for pool in self._pools:
            pool.block_tables.pop(sequence, None)

    def usage(self, sequence: int) -> KVUsage:
        """Returns the size of a sequence's pages, and their rate as a mean over the layers."""
        if not self._pools:
            return KVUsage()
        total_bytes = 0
        bits = 0.0  # of one average page in each layer
        value_count = 0
        for pool in self._pools:
            table = pool.block_tables[sequence]
            exact = pool.shape.exact
            encoded = pool.shape.encoded
            exact_pages = len(table.pages) - table.encoded_pages
            total_bytes += exact_pages * exact.bytes + table.encoded_pages * encoded.bytes

            exact_share = 1.0  # of the pages that have left the window
            if pool.shape.encodes:
                exact_share = table.escaped_pages / max(1, table.encoded_pages + table.escaped_pages)
            bits += _EXACT_BITS_PER_VALUE * exact.value_count * exact_share + 8 * encoded.bytes * (1 - exact_share)
            value_count += exact.value_count
        return KVUsage(total_bytes, bits / value_count)

    def close(self) -> None:
        if self._spill:
            self._spill.close()

    def _check_capacity(self, segments: Sequence[tuple[int | None, int, int, int]]) -> None:
        """Refuses a batch whose new pages an exact cache cannot hold, before the batch has changed anything."""
        new_pages = 0
        for sequence, position, tokens, _ in segments:
            if sequence is not None:
                new_pages += pages_for(position + tokens) - pages_for(position)
        if new_pages and self._pools and self._pools[0].shape.is_exact:
            self._pools[0].require_free_slots(encoded=False, count=new_pages)


class BatchKVCache(NamedTuple):
    """One batch's view of the cache, which is what the attention blocks use."""

    cache: PagedKVCache
    stateful: list[_SegmentRows]
    stateless: list[_SegmentRows]

    def attend(self, layer: int, qkv: ops.Activation, sinks: ops.Activation | None = None) -> ops.Activation:
        """Applies RoPE, appends the keys and values to the layer's pages, and attends. Overwrites `qkv`.

        `sinks` are the model's learned attention sinks, which have nothing to do with sink pages.
        """
        return self.cache.attend(self, layer, qkv, sinks)

    def append_slots(self) -> list[list[ops.Span]]:
        """Does the bookkeeping of `attend` for every layer at once, for a decode graph that does the arithmetic.

        Returns each layer's spans. Every sequence must already have begun. In an encoded cache, no segment may go past
        the end of the page that its first token is in.
        """
        return self.cache.append_slots(self)


def _pages_of(pool: PagePool, segments: Sequence[_SegmentRows]) -> list[BlockTableEntry]:
    """Returns the pages that the segments' sequences already have."""
    pages: list[BlockTableEntry] = []
    for rows in segments:
        if rows.key in pool.block_tables:
            pages += pool.block_tables[rows.key].pages
    return pages


def _attend_stateless(pool: PagePool, segments: Sequence[_SegmentRows], attention: ops.AttentionOp) -> None:
    """Attends to stateless segments, and frees their pages again even if that fails."""
    try:
        if any(rows.position > 0 for rows in segments):
            _attend_branches(pool, segments, attention)
        else:
            _attend_in_groups(pool, segments, attention)
    finally:
        for rows in segments:
            pool.block_tables.pop(rows.key, None)


def _attend_in_groups(pool: PagePool, segments: Sequence[_SegmentRows], attention: ops.AttentionOp) -> None:
    """Attends to independent stateless segments in groups that each fit in the free pages, one group after another.

    Only an exact cache is sized to hold several at once. In any other, each segment is a group of its own.
    """
    free_pages = sum(1 for _ in pool.free_slots(encoded=False)) if pool.shape.is_exact else 0
    groups: list[list[_SegmentRows]] = []
    pages_left = 0
    for rows in segments:
        pages = pages_for(rows.end_row - rows.first_row)
        if pages > pages_left:
            groups.append([])
            pages_left = free_pages
        groups[-1].append(rows)
        pages_left -= pages

    for group in groups:
        _attend_segments(pool, group, attention)
        for rows in group:
            del pool.block_tables[rows.key]


def _attend_branches(pool: PagePool, segments: Sequence[_SegmentRows], attention: ops.AttentionOp) -> None:
    """Attends to stateless segments that form a tree, in which a segment continues an earlier one.

    They come depth first, so one block table serves them all: each truncates it to the position where it branches off.
    """
    if not pool.shape.is_exact:
        raise ValueError("Stateless segments may branch only in an exact KV cache.")
    key = segments[0].key
    block_table = pool.block_tables[key] = BlockTable()
    for rows in segments:
        block_table.truncate(rows.position)
        _attend_segments(pool, [rows._replace(key=key)], attention)


def _attend_segments(pool: PagePool, segments: Sequence[_SegmentRows], attention: ops.AttentionOp) -> None:
    """Appends the segments' tokens to their block tables, and attends.

    An exact cache does that in one call. Any other takes each segment one page at a time, because beginning a page
    compacts the older ones, and a query must see them as they were when its own page began.
    """
    while segments:
        spans = []
        unfinished = []
        for rows in segments:
            block_table = pool.block_tables.get(rows.key)
            if block_table is None:
                block_table = pool.block_tables[rows.key] = BlockTable(rows.sink_pages)
            tokens = rows.end_row - rows.first_row
            if not pool.shape.is_exact:
                tokens_left_in_page = PAGE_TOKENS - block_table.length % PAGE_TOKENS
                if tokens > tokens_left_in_page:
                    tokens = tokens_left_in_page
                    unfinished.append(rows._replace(first_row=rows.first_row + tokens))
            spans.append(_append_tokens(pool, block_table, rows.first_row, tokens))
        attention.add(spans)
        segments = unfinished


def _append_tokens(pool: PagePool, block_table: BlockTable, first_row: int, tokens: int) -> ops.Span:
    """Gives a block table the pages for `tokens` more tokens, and returns the span in which attention writes them."""
    position = block_table.length
    if position % PAGE_TOKENS:  # they begin in a page that is partly full
        if block_table.may_share_last_page:
            pool.copy_last_page_if_shared(block_table)
        pool.dirty_pages.add(block_table.pages[-1])

    new_pages = pages_for(position + tokens) - len(block_table.pages)
    if new_pages:
        if not pool.shape.is_exact:
            compact(pool, block_table)
            position = block_table.length  # eviction shortens the table
        block_table.native = None
        shift = block_table.pages[-1].shift if block_table.pages else 0
        slots = pool.allocate(encoded=False, count=new_pages)
        block_table.pages += [BlockTableEntry(encoded=False, slot=slot, shift=shift) for slot in slots]

    block_table.length = position + tokens
    block_table.may_share_last_page = False
    return pool.native_table(block_table), first_row, tokens, position
