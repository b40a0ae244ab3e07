"""Runs one layer's attention for a batch's segments, and gives their block tables the pages that they write."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from tightfit import ops
from tightfit.kv.block_table import BlockTable
from tightfit.kv.cache_shape import SLIDING_SPAN_PAGES
from tightfit.kv.compaction import compact
from tightfit.kv.eviction import pages_for
from tightfit.kv.masks import TokenMask
from tightfit.kv.page_pool import PagePool
from tightfit.kv.spill_window import SpillWindow
from tightfit.ops import PAGE_TOKENS


class SegmentRows(NamedTuple):
    """The rows of a batch that belong to one segment."""

    key: Hashable
    """Its key in `PagePool.block_tables`."""
    sink_pages: int
    first_row: int
    end_row: int
    position: int
    """The position of its first token in its text."""

    @property
    def tokens(self) -> int:
        return self.end_row - self.first_row


class LayerAttention:
    """One layer's attention for one batch. With a `window`, pages may be spilled, or may spill on the way."""

    def __init__(
        self, pool: PagePool, attention: ops.PagedOp, window: SpillWindow | None, mask: TokenMask | None
    ) -> None:
        """`mask` is the one that `attention` was given."""
        self._mask = mask
        self._pool = pool
        self._attention = attention
        self._window = window

    @property
    def _halves(self) -> ops.AttentionOp:
        """The operation as one that can store and attend apart, as it is wherever pages are shared or masked."""
        assert isinstance(self._attention, ops.AttentionOp)
        return self._attention

    def attend_stateful(self, segments: Sequence[SegmentRows]) -> None:
        if self._pool.shape.is_shared and segments and self._is_stored(segments[0]):
            self.attend_to_stored(segments)
        else:
            self._attend(segments, slides=self._pool.slides)

    def attend_stateless(self, segments: Sequence[SegmentRows], max_pages: int) -> None:
        """Attends to segments that are never continued, with at most `max_pages` at once, and frees their pages."""
        if any(rows.position > 0 for rows in segments):
            self._attend_branches(segments)
            return
        # Only an exact cache is sized to hold several at once. In any other, each segment is a group of its own.
        groups: list[list[SegmentRows]] = []
        pages_left = 0
        for rows in segments:
            if pages_for(rows.tokens) > pages_left:
                groups.append([])
                pages_left = max_pages if self._pool.shape.is_exact else 0
            groups[-1].append(rows)
            pages_left -= pages_for(rows.tokens)

        for group in groups:
            if self._mask is None:
                self._attend(group, slides=False)
            else:
                self.store(group)
                self.attend_to_stored(group)
            for rows in group:
                self._pool.free(rows.key)

    def store(self, segments: Sequence[SegmentRows]) -> None:
        """Appends the segments' keys and values to an exact cache, and does not attend."""
        for rows in segments:
            block_table = self._pool.block_tables.setdefault(rows.key, BlockTable())
            first_row = rows.first_row
            while first_row < rows.end_row:
                tokens = self._span_tokens(block_table, rows._replace(first_row=first_row), slides=False)
                self._halves.store([append_tokens(self._pool, block_table, first_row, tokens, slides=False)])
                first_row += tokens

    def attend_to_stored(self, segments: Sequence[SegmentRows]) -> None:
        """Attends segments whose keys and values are stored already, with all the others that they see."""
        pool = self._pool
        spans = []
        for rows in segments:
            block_table = pool.block_tables[rows.key]
            pages = pool.native_table(block_table)
            if self._window and len(pool.store.spilled(block_table.held_pages())):
                self._attend_to_spilled(self._window, block_table, rows)
            else:
                spans.append((pages, rows.first_row, rows.tokens, rows.position))
        if spans:
            self._halves.attend(spans)

    def _attend_to_spilled(self, window: SpillWindow, block_table: BlockTable, rows: SegmentRows) -> None:
        pool = self._pool
        max_rows = self._max_window_rows(window, rows)
        for first_row in range(rows.first_row, rows.end_row, max_rows):
            tokens = min(max_rows, rows.end_row - first_row)
            position = rows.position + first_row - rows.first_row
            end = position + tokens
            if self._mask is not None:
                end = 1 + int(self._mask[first_row : first_row + tokens, -1].max())
            span = (pool.native_table(block_table), first_row, tokens, position)
            pages = block_table.held_pages()[: pages_for(end)]
            window.attend(self._halves.attend_range, span, pool.shape, pages, first_page=0)

    def _is_stored(self, rows: SegmentRows) -> bool:
        """Returns whether an earlier layer has stored a segment's tokens."""
        block_table = self._pool.block_tables.get(rows.key)
        return block_table is not None and block_table.length > rows.position

    def _attend_branches(self, segments: Sequence[SegmentRows]) -> None:
        """Attends to stateless segments that form a tree, in which a segment continues an earlier one.

        They come depth first, so one block table serves them all: each truncates it to where it branches off.
        """
        pool = self._pool
        if not pool.shape.is_exact:
            raise ValueError("Stateless segments may branch only in an exact KV cache.")
        key = segments[0].key
        block_table = pool.block_tables[key] = BlockTable()
        for rows in segments:
            pool.truncate(block_table, rows.position)
            self._attend([rows._replace(key=key)], slides=False)
        pool.free(key)

    def _attend(self, segments: Sequence[SegmentRows], *, slides: bool) -> None:
        """Appends the segments' tokens to their block tables and attends, in as few calls as the layer allows."""
        pool = self._pool
        while segments:
            spans = []
            unfinished = []
            block_tables = []
            for rows in segments:
                block_table = pool.block_tables.get(rows.key)
                if block_table is None:
                    block_table = pool.block_tables[rows.key] = BlockTable(rows.sink_pages)
                block_tables.append(block_table)
                tokens = self._span_tokens(block_table, rows, slides=slides)
                if tokens < rows.tokens:
                    unfinished.append(rows._replace(first_row=rows.first_row + tokens))
                span = append_tokens(pool, block_table, rows.first_row, tokens, slides=slides)
                if self._window:  # it cannot wait, since the next segment's pages may displace its own
                    self._attend_through_window(self._window, block_table, span)
                else:
                    spans.append(span)
            if spans:
                self._attention.add(spans)
            if slides:
                for block_table in block_tables:
                    pool.free_pages_behind_window(block_table, block_table.length - 1)
            segments = unfinished

    def _span_tokens(self, block_table: BlockTable, rows: SegmentRows, *, slides: bool) -> int:
        """Returns how many of a segment's next `rows` can attend in one call."""
        shape = self._pool.shape
        tokens = rows.tokens
        if self._window:
            tokens = min(tokens, self._max_window_rows(self._window, rows))
        if not shape.is_exact:
            # Beginning a page compacts the older ones, and a query must see them as they were when its own page began.
            max_pages = 1
        elif self._window:
            max_pages = self._window.span_pages
        elif slides:
            max_pages = SLIDING_SPAN_PAGES
        else:
            return tokens
        return min(tokens, max_pages * PAGE_TOKENS - block_table.length % PAGE_TOKENS)

    def _max_window_rows(self, window: SpillWindow, rows: SegmentRows) -> int:
        decode = self._attention.out.phases.has_decode(rows.first_row, rows.end_row)
        return window.max_rows(self._pool.shape, decode=decode)

    def _attend_through_window(self, window: SpillWindow, block_table: BlockTable, span: ops.Span) -> None:
        pool = self._pool
        _, _, _, position = span
        first_page = pool.shape.first_page_seen(position)
        pages = block_table.held_pages()[first_page - block_table.freed_pages :]
        if len(pool.store.spilled(pages)):
            window.attend(self._attention.add_range, span, pool.shape, pages, first_page)
        else:
            self._attention.add([span])


def append_tokens(pool: PagePool, block_table: BlockTable, first_row: int, tokens: int, *, slides: bool) -> ops.Span:
    """Gives a block table the pages for `tokens` more tokens, and returns the span in which attention writes them."""
    position = block_table.length
    if position % PAGE_TOKENS:  # they begin in a page that is partly full
        pool.make_last_page_writable(block_table)

    new_pages = pages_for(position + tokens) - len(block_table.pages)
    if new_pages:
        if slides:
            pool.free_pages_behind_window(block_table, position)
        if not pool.shape.is_exact:
            compact(pool, block_table)
            position = block_table.length  # eviction shortens the table
        pool.append_pages(block_table, new_pages)

    block_table.length = position + tokens
    return pool.native_table(block_table), first_row, tokens, position
