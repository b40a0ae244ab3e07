"""The window through which attention reads spilled pages, a range at a time and ahead of the arithmetic."""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import cycle
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tightfit import ops
from tightfit.kv.cache_shape import SLIDING_SPAN_PAGES, SPILLING_SPAN_PAGES, CacheShape, LayerShape
from tightfit.kv.page_store import PageNumbers, PageStore
from tightfit.platform.arena import ALIGNMENT, Region
from tightfit.platform.async_reader import AsyncReader, ReadFuture, plan_reads
from tightfit.platform.files import ReadPriority
from tightfit.sizes import KIB, MIB, round_up

_BUFFERS = 4  # attention runs on one while the others are read
_CARRIED_PAGES = 2  # the softmaxes get at least as much memory as this many pages
_CARRIED_DIVISOR = 4  # and up to a quarter of what the window has beyond its minimum
_EFFICIENT_READ_BYTES = 256 * KIB
_MAX_EXTRA_BYTES = 12 * MIB
_EXTRA_DIVISOR = 8  # the window gets an eighth of what the cache has beyond its minimum


def window_bytes(shape: CacheShape, spare_bytes: int = 0) -> int:
    """Returns the size of the window, in a cache that has `spare_bytes` more than its minimum."""
    # Small pages are read several at a time, if that takes no more memory than one page of every layer.
    page_row_bytes = shape.largest_page_bytes * len(shape.layers)
    least_bytes = max(shape.largest_page_bytes, min(_EFFICIENT_READ_BYTES, page_row_bytes // _BUFFERS))
    extra_bytes = min(_MAX_EXTRA_BYTES, spare_bytes // _EXTRA_DIVISOR)
    buffer_bytes = round_up(least_bytes, ALIGNMENT) + extra_bytes // (_BUFFERS * ALIGNMENT) * ALIGNMENT
    return _carried_bytes(shape) + _BUFFERS * buffer_bytes


def _carried_bytes(shape: CacheShape, extra_bytes: int = 0) -> int:
    """Returns the memory of the softmaxes. The more tokens attend at once, the less often a prompt reads its pages."""
    row_bytes = max((4 * layer.carried_floats for layer in shape.layers), default=0)
    decode_row_bytes = max((4 * layer.decode_carried_floats for layer in shape.layers), default=0)
    least_bytes = round_up(max(decode_row_bytes, _CARRIED_PAGES * shape.largest_page_bytes), ALIGNMENT)
    whole_span_bytes = round_up(SLIDING_SPAN_PAGES * ops.PAGE_TOKENS * row_bytes, ALIGNMENT)
    share_bytes = extra_bytes // (_CARRIED_DIVISOR * ALIGNMENT) * ALIGNMENT
    return max(least_bytes, min(least_bytes + share_bytes, whole_span_bytes))


class _PendingRange(NamedTuple):
    first_page: int
    offsets: NDArray[np.int64]
    reads: ReadFuture


class SpillWindow:
    """Buffers for spilled pages, and the softmaxes that queries carry from one range of pages to the next.

    It holds nothing between two calls of `attend`.
    """

    def __init__(self, backend: ops.Backend, region: Region, shape: CacheShape, store: PageStore) -> None:
        """`region` is the whole cache's. Call `move` before it is used."""
        self.bytes: NDArray[np.uint8] = backend.array(region.start, (region.size,), "uint8")
        self.span_pages = SPILLING_SPAN_PAGES
        """The most pages that one call of attention may write. They must all fit in the heap."""
        self._shape = shape
        self._store = store
        self._reader: AsyncReader | None = None

    def move(self, part: Region) -> None:
        """Puts the window in this part of the cache's region."""
        extra_bytes = part.size - window_bytes(self._shape)  # the heap has several times this beyond its own minimum
        self.span_pages = min(SLIDING_SPAN_PAGES, SPILLING_SPAN_PAGES + extra_bytes // self._shape.largest_page_bytes)
        self._buffers_start = part.start + _carried_bytes(self._shape, extra_bytes)
        self._buffer_bytes = (part.end - self._buffers_start) // (_BUFFERS * ALIGNMENT) * ALIGNMENT
        self._carried = self.bytes[part.start : self._buffers_start].view(np.float32)

    def max_rows(self, layer: LayerShape, *, decode: bool) -> int:
        """Returns the most tokens that can attend at once. `decode` is whether any of them is in decode."""
        return len(self._carried) // (layer.decode_carried_floats if decode else layer.carried_floats)

    def attend(
        self,
        run_range: Callable[[ops.Span, ops.SpilledRange], None],
        span: ops.Span,
        layer: LayerShape,
        pages: PageNumbers,
        first_page: int,
    ) -> None:
        """Attends a span to the `pages` that it sees, which begin at the index `first_page` of its block table."""
        _, _, rows, _ = span
        row_floats = min(layer.decode_carried_floats, len(self._carried) // rows)
        carried = self._carried[: rows * row_floats].reshape(rows, -1)
        pending: deque[_PendingRange] = deque()

        def attend_to_oldest() -> None:
            first, offsets, reads = pending.popleft()
            reads.wait()
            run_range(span, ops.SpilledRange(first, offsets, window=self.bytes, carried=carried))

        try:
            for buffer, part in zip(cycle(range(_BUFFERS)), self._split(pages)):
                if len(pending) == _BUFFERS:
                    attend_to_oldest()
                address = self._buffers_start + buffer * self._buffer_bytes
                pending.append(self._read(pages[part], first_page + part.start, address))
            while pending:
                attend_to_oldest()
        except BaseException:
            self.wait_idle()
            raise

    def wait_idle(self) -> None:
        """Blocks until no read is writing to the window."""
        if self._reader:
            self._reader.wait_idle()

    def close(self) -> None:
        if self._reader:
            self._reader.close()

    def _split(self, pages: PageNumbers) -> Iterator[slice]:
        """Cuts pages into ranges whose spilled pages fit one buffer."""
        store = self._store
        sizes = np.take(store.files.slot_bytes, store.kinds(pages)) * (store.heap_slots(pages) < 0)
        ends = np.cumsum(sizes)
        start = 0
        while start < len(pages):
            stop = int(np.searchsorted(ends, ends[start] - sizes[start] + self._buffer_bytes, side="right"))
            yield slice(start, stop)
            start = stop

    def _read(self, pages: PageNumbers, first_page: int, address: int) -> _PendingRange:
        """Starts reading the spilled pages of a range into the buffer at `address`."""
        if self._reader is None:
            self._reader = AsyncReader(self._store.files, self)
        is_spilled = self._store.heap_slots(pages) < 0
        layout = plan_reads([self._store.extent(page) for page in pages[is_spilled].tolist()])
        offsets = np.full(len(pages), -1, np.int64)
        offsets[is_spilled] = address + np.array(layout.offsets, np.int64)
        return _PendingRange(first_page, offsets, self._reader.read(layout, address, ReadPriority.NOW))
