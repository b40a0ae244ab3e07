"""The paged KV cache: one store of pages for all the layers that attend, and a block table for each layer and sequence.

A page holds the keys and values of 64 tokens, for all the heads of one layer. Each layer has block tables of its own,
because layers may differ in which pages they encode, evict or free. A fork shares its parent's pages, and a shared page
that is only partly full is copied before it is written.

The cache's region is the heap, followed by the window for spilled pages if it is too small to hold every page. The
cache uses only as much of the region as `reserve` last said, and the rest is its owner's to lend.

A batch's segments are of two kinds. A stateful segment continues a numbered sequence, whose pages outlive the batch. A
stateless segment is never continued, so it needs pages only while one layer attends to it. Only a stateless segment may
have a mask. Consecutive segments of one sequence are the branches of a tree, which attend one after another and
overwrite each other's keys and values.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from tightfit import ops
from tightfit.errors import TightfitError
from tightfit.kv.block_table import BlockTable
from tightfit.kv.cache_config import MAX_NATIVE_ENTRIES, KVCacheConfig
from tightfit.kv.cache_shape import SLIDING_SPAN_PAGES
from tightfit.kv.eviction import RECENT_PAGES, pages_for
from tightfit.kv.layer_attention import LayerAttention, SegmentRows, append_tokens
from tightfit.kv.masks import MaskRun, TokenMask, token_mask
from tightfit.kv.page_pool import PagePool
from tightfit.kv.page_store import CACHE_FULL, PageStore
from tightfit.kv.recurrent_state import Segments
from tightfit.kv.slab_heap import SlabHeap
from tightfit.kv.spill_window import SpillWindow, window_bytes
from tightfit.ops import PAGE_TOKENS
from tightfit.platform.arena import ALIGNMENT, Region
from tightfit.sizes import round_up

_EXACT_BITS_PER_VALUE = 16.0
_LONG_SEQUENCE_KEY = (None, None)


class MaskedPass(Enum):
    """The two passes in which a long sequence, whose tokens see later ones, goes through a layer."""

    STORE = auto()
    """Stores the keys and values. Attention's output is zeros."""
    ATTEND = auto()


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
    """Whether `truncate` can go back to any length. Recurrent, sliding, encoded or limited state cannot."""
    idle_pages: int | None = None
    """The most pages that only cached prefixes may hold, if those take memory from the weights."""


class KVUsage(NamedTuple):
    """What one sequence holds in the cache."""

    bytes: int = 0
    bits_per_value: float = _EXACT_BITS_PER_VALUE
    """The rate of the pages that have left the exact window, counting their scales and means."""


class _Branch(NamedTuple):
    """A segment that goes back into its sequence, which an earlier segment of the batch has extended."""

    rows: SegmentRows
    dropped_tokens: int


class PagedKVCache:
    """The keys and values of every sequence, in every layer that attends. Layers are numbered among those."""

    def __init__(self, backend: ops.Backend, region: Region, config: KVCacheConfig) -> None:
        """`region` must have at least `config.min_bytes`. With `config.max_bytes`, nothing ever spills."""
        if region.size < config.min_bytes:
            raise ValueError(f"A KV cache needs at least {config.min_bytes:,} bytes, and was given {region.size:,}.")
        self.config = config
        self._backend = backend
        self._whole_region = region
        self._region = region
        self._can_truncate = config.can_truncate
        self._max_bytes = config.max_bytes
        self._lengths: dict[int, int] = {}
        """Each sequence's length in tokens, including any that were evicted."""
        self._reserved_end = region.start
        self._may_shrink = False
        """Whether less may be needed than was reserved."""
        self._is_changing = False
        """If this is set between calls, one of them was cut short."""
        self._last_batch_sequences: set[Hashable] = set()

        shape = config.shape
        self._usable_slabs = self._heap_bytes(region.size) // shape.slabs.slab_bytes
        heap = SlabHeap(shape.slabs, slabs=self._usable_slabs)
        self.store = PageStore(backend, region.start, heap, config.max_pages)
        self.pools = [PagePool(layer, backend, self.store, slides=config.slides(layer)) for layer in shape.layers]
        self._window: SpillWindow | None = None
        self._place_window()

    @property
    def version(self) -> int:
        """A number that rises whenever a page moves, after which no earlier decode graph may be replayed."""
        return self.store.version

    @property
    def is_spilling(self) -> bool:
        """Whether the batch that was last reserved for may have to read or write the disk."""
        return self.store.may_spill

    @property
    def spilled_bytes(self) -> int:
        """What the cache takes on disk now."""
        return self.store.files.file_bytes

    def reserve(self, segments: Segments = ()) -> int:
        """Returns the address that the cache stays below until the next call, in which time it runs these segments.

        It moves pages down if that lowers the heap's top, but touches nothing above the address that it last returned.
        Decode steps all get the same address until one of them begins a page.
        """
        segments = _merge_branches(segments)
        store = self.store
        heap = store.heap
        with self._changing():
            more_pages = self._max_new_pages(segments)
            if store.spilled_count:
                for table in self._tables_of(segments):
                    kinds = store.kinds(store.spilled(table.held_pages()))
                    more_pages = (more_pages + np.bincount(kinds, minlength=len(more_pages))).tolist()
            if segments and not any(more_pages) and not self._may_shrink:
                return self._reserved_end

            store.compact()
            slabs = heap.slabs_with(more_pages)
            store.may_spill = slabs > self._usable_slabs and self._region.size < self._max_bytes
            heap.slab_limit = min(slabs, self._usable_slabs)
            if store.may_spill:
                self._reserved_end = self._region.end
            else:
                self._reserved_end = self._region.start + round_up(heap.slab_limit * heap.layout.slab_bytes, ALIGNMENT)
            self._may_shrink = store.may_spill or any(tokens > 1 for _, _, tokens, _ in segments)
            return self._reserved_end

    def set_end(self, end: int) -> None:
        """Ends the region at this address, within its first size and `min_bytes`. Pages that no longer fit spill now.

        It touches nothing above the address that `reserve` last returned. If that is above `end`, call `reserve` again.
        """
        if end == self._region.end and not self._is_changing:
            return
        with self._changing():
            heap = self.store.heap
            slabs = min(heap.slabs, self._heap_bytes(end - self._region.start) // heap.layout.slab_bytes)
            if slabs < heap.slab_limit:
                self.store.shrink(slabs)
                heap.slab_limit = slabs
            self._usable_slabs = slabs
            self._may_shrink = True
            self._region = Region(self._region.start, end)
            self._place_window()

    def for_batch(self, segments: Segments, mask: Sequence[MaskRun] = ()) -> "BatchKVCache":
        """Advances each sequence by its segment, and returns the batch's view of the cache. `reserve` comes first.

        A segment is (sequence, first position, tokens, tokens of its system prompt), with a sequence of None if it is
        stateless. A sequence begins when it is first used. With a `mask`, all must be stateless.
        """
        limit = self.config.shape.limit
        stateful: list[SegmentRows] = []
        stateless: list[SegmentRows] = []
        branches: list[_Branch] = []
        with self._changing():
            self._check_capacity(_merge_branches(segments))
            first_row = 0
            for sequence, position, tokens, system_tokens in segments:
                sink_pages = limit.sink_pages(system_tokens) if limit else 1
                end_row = first_row + tokens
                if sequence is None:
                    temporary_key = (None, first_row)
                    stateless.append(SegmentRows(temporary_key, sink_pages, first_row, end_row, position))
                elif stateful and stateful[-1].key == sequence and 0 < position <= self._lengths[sequence]:
                    rows = SegmentRows(sequence, sink_pages, first_row, end_row, position)
                    branches.append(_Branch(rows, dropped_tokens=self._lengths[sequence] - position))
                    self._lengths[sequence] = position + tokens
                elif position == self._lengths.get(sequence, 0):
                    stateful.append(SegmentRows(sequence, sink_pages, first_row, end_row, position))
                    self._lengths[sequence] = position + tokens
                else:
                    raise ValueError(
                        f"Sequence {sequence} does not end at position {position}, where its segment begins."
                    )
                first_row = end_row
            if self.store.spilled_count or self.store.may_spill:
                self._bring_back(self._tables_of(_merge_branches(segments)))

        sequences = {rows.key for rows in stateful}
        for sequence_key in self._last_batch_sequences - sequences:
            for pool in self.pools:
                _drop_native_table(pool, sequence_key)
        self._last_batch_sequences = sequences
        table_pages = sum(min(pages_for(rows.position + rows.tokens), self.config.sequence_pages) for rows in stateful)
        keeps_native_tables = self._backend.captures_graphs or table_pages * len(self.pools) <= MAX_NATIVE_ENTRIES
        rows_mask = token_mask(mask, [range(rows.tokens) for rows in stateless]) if mask else None
        return BatchKVCache(self, stateful, stateless, keeps_native_tables, mask=rows_mask, branches=branches)

    def for_piece(self, first: int, mask: Sequence[MaskRun], masked_pass: MaskedPass) -> "BatchKVCache":
        """Returns the view for a piece of a sequence that has a mask and is longer than a batch.

        The piece begins at the token `first`. Give `reserve` the whole sequence as a stateless segment, take all the
        pieces through one layer in each pass, and then call `free_pieces`.
        """
        tokens = sum(run.tokens for run in mask)
        rows = SegmentRows(_LONG_SEQUENCE_KEY, sink_pages=1, first_row=0, end_row=tokens, position=first)
        rows_mask = token_mask(mask, [range(first, first + tokens)])
        return BatchKVCache(self, [], [rows], keeps_native_tables=True, mask=rows_mask, masked_pass=masked_pass)

    def free_pieces(self) -> None:
        with self._changing():
            for pool in self.pools:
                pool.free(_LONG_SEQUENCE_KEY)
            self.store.files.trim()

    def pool_of(self, state_index: int) -> PagePool:
        """Returns the pool of a state, given its number among the specs that the cache was made for."""
        return self.pools[self.config.shape.layer_of_spec[state_index]]

    def run(self, batch: "BatchKVCache", pool: PagePool, operation: ops.PagedOp) -> ops.Activation:
        """Runs an operation on one pool's pages for a batch. See `BatchKVCache.run`."""
        attention = LayerAttention(pool, operation, self._window if self.is_spilling else None, batch.mask)
        self._is_changing = True  # without `_changing`, which would cost every layer of every token a generator
        attention.attend_stateful(batch.stateful)
        for branch, dropped_tokens in batch.branches:
            block_table = pool.block_tables[branch.key]
            pool.truncate(block_table, block_table.length - dropped_tokens)
            attention.attend_stateful([branch])
        if batch.masked_pass is MaskedPass.STORE:
            attention.store(batch.stateless)
            ops.fill(operation.out, slice(None), np.zeros(operation.out.width, np.float32))
        elif batch.masked_pass is MaskedPass.ATTEND:
            attention.attend_to_stored(batch.stateless)
        elif batch.stateless:
            attention.attend_stateless(batch.stateless, max_pages=self.config.pages)
        self._is_changing = False

        if self.is_spilling or not batch.keeps_native_tables:
            self._backend.replayable = False
            for rows in batch.stateful:
                _drop_native_table(pool, rows.key)
        return operation.out

    def append_slots(self, batch: "BatchKVCache") -> list[list[ops.Span]]:
        """Gives a batch its pages in every layer. See `BatchKVCache.append_slots`."""
        with self._changing():
            return [
                [
                    append_tokens(pool, pool.block_tables[rows.key], rows.first_row, rows.tokens, slides=pool.slides)
                    for rows in batch.stateful
                ]
                for pool in self.pools
            ]

    @contextmanager
    def importing(self, sequence: int, length: int) -> Iterator[list[BlockTable]]:
        """Extends a sequence to `length` tokens with pages that the caller has. Yields its table in each layer.

        The caller fills in the tables, with pages from `PagePool.add_page`. If it raises, the sequence must be freed.
        Before this, `reserve` must be given a segment of the new tokens.
        """
        with self._changing():
            yield [pool.block_tables.setdefault(sequence, BlockTable()) for pool in self.pools]
            self._lengths[sequence] = length

    def fork(self, parent: int, child: int) -> None:
        """Starts `child` as a copy of `parent` that shares its pages."""
        length = self._lengths[parent]
        with self._changing():
            for pool in self.pools:
                pool.free(child)
                pool.fork(parent, child)
            self._lengths[child] = length

    def length(self, sequence: int) -> int:
        return self._lengths[sequence]

    def truncate(self, sequence: int, length: int) -> None:
        """Shortens a sequence to `length` tokens. Unless the cache `can_truncate`, it can only be shortened to 0."""
        if length == 0:
            self.free(sequence)
            self._lengths[sequence] = 0
        elif length < self._lengths[sequence]:
            with self._changing():
                self._may_shrink = True
                self._lengths[sequence] = length
                for pool in self.pools:
                    pool.truncate(pool.block_tables[sequence], length)
                self.store.files.trim()

    def move_end(self, sequence: int, tokens: int) -> None:
        """Moves a sequence's end within its last page, without touching the page.

        It moves forward over tokens that a replayed decode step writes, or back over tentative tokens.
        """
        if pages_for(self._lengths[sequence] + tokens) != pages_for(self._lengths[sequence]):
            raise ValueError(f"Moving the end of sequence {sequence} by {tokens} tokens would leave its last page.")
        self._lengths[sequence] += tokens
        for pool in self.pools:
            pool.block_tables[sequence].length += tokens

    def free(self, sequence: int) -> None:
        """Forgets a sequence, which frees the pages that no other sequence shares."""
        with self._changing():
            self._may_shrink = True
            self._lengths.pop(sequence, None)
            for pool in self.pools:
                pool.free(sequence)
            self.store.files.trim()

    def usage(self, sequence: int) -> KVUsage:
        """Returns the size of a sequence's pages, and their rate as a mean over the layers."""
        if not self.pools:
            return KVUsage()
        total_bytes = 0
        bits = 0.0  # of one average page in each layer
        value_count = 0
        for pool in self.pools:
            table = pool.block_tables[sequence]
            exact = pool.shape.exact
            encoded = pool.shape.encoded
            encoded_pages = pool.count_encoded(table) if pool.shape.encodes else 0
            exact_pages = len(table.pages) - table.freed_pages - encoded_pages
            total_bytes += exact_pages * exact.bytes + encoded_pages * encoded.bytes

            exact_share = 1.0  # of the pages that have left the window
            if pool.shape.encodes:
                escaped_pages = sum(index >= table.freed_pages for index in table.escaped)
                exact_share = escaped_pages / max(1, encoded_pages + escaped_pages)
            bits += _EXACT_BITS_PER_VALUE * exact.value_count * exact_share + 8 * encoded.bytes * (1 - exact_share)
            value_count += exact.value_count
        return KVUsage(total_bytes, bits / value_count)

    def close(self) -> None:
        if self._window:
            self._window.close()
        self.store.files.close()

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Surrounds a change to the pages. If the last one was cut short, it first frees whatever that left behind."""
        if self._is_changing:
            self._recover()
        self._is_changing = True
        yield
        self._is_changing = False

    def _heap_bytes(self, region_bytes: int) -> int:
        """Returns what a region leaves for pages. One that cannot hold them all ends in the window."""
        config = self.config
        if region_bytes >= config.max_bytes:
            return config.max_bytes
        return region_bytes - window_bytes(config.shape, spare_bytes=region_bytes - config.min_bytes)

    def _place_window(self) -> None:
        size = self._region.size
        if size < self._max_bytes:
            self._window = self._window or SpillWindow(self._backend, self._whole_region, self.config.shape, self.store)
            self._window.move(Region(self._heap_bytes(size), size))

    def _recover(self) -> None:
        if self._window:
            self._window.wait_idle()
        self._may_shrink = True
        self._place_window()
        for pool in self.pools:
            pool.block_tables = {key: table for key, table in pool.block_tables.items() if key in self._lengths}
        self.store.rebuild(table.held_pages() for pool in self.pools for table in pool.block_tables.values())

    def _tables_of(self, segments: Segments) -> list[BlockTable]:
        """Returns the block tables that the segments' sequences already have, in all layers."""
        tables = (pool.block_tables.get(sequence) for pool in self.pools for sequence, _, _, _ in segments)
        return [table for table in tables if table]

    def _max_new_pages(self, segments: Segments) -> list[int]:
        """Returns the most pages of each kind that the heap may gain, at any moment while it runs these segments."""
        shape = self.config.shape
        held = []
        passing = np.zeros((len(self.pools), 2), np.int64)  # the pages that each layer frees before the next begins
        for sequence, position, tokens, _ in segments:
            if sequence is None:
                for layer, pool in enumerate(self.pools):
                    passing[layer] += pool.shape.max_new_pages(0, position + tokens)
                continue
            if position % PAGE_TOKENS and self._shares_last_page(sequence):
                held += [(layer_shape, (1, 0)) for layer_shape in shape.layers]
            if pages_for(position + tokens) == pages_for(position):
                continue
            for layer, pool in enumerate(self.pools):
                exact, encoded = pool.shape.max_new_pages(position, tokens)
                if pool.slides and (most := pool.shape.sliding_pages):
                    passing[layer, 0] += min(SLIDING_SPAN_PAGES, max(0, exact - most))
                    exact = min(exact, most)
                    encoded = min(encoded, most)
                held.append((pool.shape, (exact, encoded)))

        counts = shape.count_by_kind(held)
        if passing.any():
            passing = passing.clip(max=self.config.pages)
            by_layer = [
                shape.count_by_kind([(layer_shape, (exact, encoded))])
                for layer_shape, (exact, encoded) in zip(shape.layers, passing.tolist(), strict=True)
            ]
            counts = (counts + np.max(by_layer, axis=0)).tolist()
        return counts

    def _shares_last_page(self, sequence: int) -> bool:
        """Returns whether another sequence has the same last page, which is so in all layers or in none."""
        table = self.pools[0].block_tables.get(sequence) if self.pools else None
        return bool(table and table.pages and self.store.is_shared(table.pages[-1]))

    def _bring_back(self, tables: Sequence[BlockTable]) -> None:
        """Moves these tables' spilled pages into the heap, as far as it has free slots or other sequences' pages."""
        store = self.store
        began = store.tick()
        for table in tables:
            store.touch(table.held_pages(), began)
        spilled = (page for table in tables for page in store.spilled(table.held_pages()).tolist())
        for page in spilled:
            if not store.make_resident(page, displacing_before=began):
                break
        # The newest pages will be written or encoded, so they are the last to spill.
        newest = store.tick()
        for table in tables:
            store.touch(table.held_pages()[-RECENT_PAGES:], newest)
        store.files.trim()

    def _check_capacity(self, segments: Segments) -> None:
        """Refuses a batch whose new pages an exact cache cannot hold, before the batch has changed anything."""
        new_pages = 0
        for sequence, position, tokens, _ in segments:
            if sequence is not None:
                new_pages += pages_for(position + tokens) - pages_for(position)
        if new_pages and self.pools and self._can_truncate:
            free_pages = self.config.pages - self.store.page_count // len(self.pools)
            if new_pages > free_pages:
                raise TightfitError(CACHE_FULL)


class BatchKVCache(NamedTuple):
    """One batch's view of the cache, which is what the attention blocks use."""

    cache: PagedKVCache
    stateful: list[SegmentRows]
    stateless: list[SegmentRows]
    keeps_native_tables: bool
    """Whether its block tables are short enough to keep in the kernels' form."""
    mask: TokenMask | None = None
    masked_pass: MaskedPass | None = None
    """For a piece of a long sequence: which half of attention it gets."""
    branches: Sequence[_Branch] = ()
    """The segments that follow those in `stateful`, in their order."""

    def attend(
        self,
        state_index: int,
        qkv: ops.Activation,
        sinks: ops.Activation | None = None,
        *,
        selection: ops.Selection | None = None,
        prior: ops.Activation | None = None,
    ) -> ops.Activation:
        """Applies RoPE, appends the keys and values to the layer's pages, and attends. Overwrites `qkv`.

        `sinks` are the model's learned attention sinks, which have nothing to do with sink pages. With a `selection`,
        a token sees only those that an indexer chose. `prior` is attention to another cache, whose softmax goes on.
        """
        pool = self.cache.pool_of(state_index)
        operation = ops.AttentionOp(qkv, pool.shape.heads, sinks, mask=self.mask, selection=selection, prior=prior)
        return self.cache.run(self, pool, operation)

    def run(self, state_index: int, operation: ops.PagedOp) -> ops.Activation:
        """Gives the batch's tokens their pages in one state, runs an operation on those, and returns its output."""
        return self.cache.run(self, self.cache.pool_of(state_index), operation)

    def append_slots(self) -> list[list[ops.Span]]:
        """Does the bookkeeping of `attend` for every layer at once, for a decode graph that does the arithmetic.

        Returns each layer's spans. Every sequence must already have begun. Unless the cache `can_truncate`, no
        segment may go past the end of the page that its first token is in.
        """
        return self.cache.append_slots(self)


def _merge_branches(segments: Segments) -> Segments:
    """Returns one segment for each tree, which reaches as far as its longest branch and so needs as many pages."""
    merged: list[tuple[int | None, int, int, int]] = []
    for sequence, position, tokens, system_tokens in segments:
        if sequence is not None and merged and merged[-1][0] == sequence:
            _, start, longest, _ = merged[-1]
            merged[-1] = (sequence, start, max(longest, position + tokens - start), system_tokens)
        else:
            merged.append((sequence, position, tokens, system_tokens))
    return merged


def _drop_native_table(pool: PagePool, sequence: Hashable) -> None:
    if block_table := pool.block_tables.get(sequence):
        block_table.native = None
