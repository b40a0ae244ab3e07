"""The elastic region: the low end of an arena, where the KV heap, a batch's scratch and the hole displace weights."""

from collections.abc import Callable

from tightfit.kv.paged_cache import PagedKVCache
from tightfit.kv.recurrent_state import Segments
from tightfit.memory.hole import ArenaHole
from tightfit.memory.plan import BYTES_PER_BATCH_TOKEN, MemoryPlan
from tightfit.platform.arena import ALIGNMENT, Arena
from tightfit.sizes import round_up

_DECODE_HEAP_GROWTH = 3  # the scratch of a decode step lies at most this many times as high as the heap's top


class ElasticRegion:
    """Lays out the heap, the scratch and the hole, in that order. Use it only between batches."""

    def __init__(
        self, plan: MemoryPlan, arena: Arena, kv: PagedKVCache, hole: ArenaHole, scratch_bytes: Callable[[int], int]
    ) -> None:
        """`scratch_bytes` gives the scratch for a batch of so many tokens."""
        self.version = 0
        """It rises whenever the scratch moves, after which no earlier graph may be replayed."""
        self._plan = plan
        self._arena = arena
        self._kv = kv
        self._hole = hole
        self._scratch_bytes = scratch_bytes
        self._heap_top = 0
        self._scratch_start = 0
        self._is_decode = False
        """Whether the latest batch has one token of each sequence, as a step that is replayed does."""
        self._batch_tokens = 1
        self._table_tokens = 0
        self._table_bytes = 0
        """For block tables of up to `_table_tokens`. It never falls, because it is small."""

    def place_batch(self, tokens: int, segments: Segments | None) -> int:
        """Provides a batch's KV pages and its scratch, and returns the address of the scratch.

        `segments` is None for a step that goes on in the same pages as the last one.
        """
        if segments is not None:
            self._grow_tables(max(position + count for _, position, count, _ in segments))
            if not self._is_decode:
                self._scratch_start = 0  # no graph depends on it, so it is placed afresh
            self._is_decode = tokens == len(segments)
        self._batch_tokens = tokens
        self._place(segments)
        return self._scratch_start

    def place_loans(self) -> None:
        """Makes the hole as large as the loans now need. The latest batch keeps its scratch."""
        self._place(segments=None)

    def withhold(self, size: int) -> None:
        """Makes the hole take `size` bytes from the weights, on top of all that it pays for."""
        self._hole.withheld_bytes = size
        self.place_loans()

    def _grow_tables(self, tokens: int) -> None:
        if tokens > self._table_tokens:
            self._table_bytes = min(self._plan.max_table_bytes, self._plan.table_bytes(2 * tokens))
            self._table_tokens = 2 * tokens

    def _place(self, segments: Segments | None) -> None:
        loan_bytes = self._hole.read_loans()
        heap_limit = self._plan.heap_limit(loan_bytes + self._table_bytes)
        self._kv.set_end(heap_limit)
        if segments is not None:
            self._heap_top = round_up(self._kv.reserve(segments), ALIGNMENT)
        elif self._heap_top > heap_limit:
            self._heap_top = heap_limit
        bookkeeping_bytes = self._table_bytes + self._batch_tokens * BYTES_PER_BATCH_TOKEN
        free_end = self._hole.free_end - loan_bytes - bookkeeping_bytes - self._scratch_bytes(self._batch_tokens)
        scratch_start = self._choose_scratch_start(highest=min(heap_limit, free_end))
        self.version += scratch_start != self._scratch_start
        self._scratch_start = scratch_start
        self._hole.place(self._hole_start(), loan_bytes=loan_bytes, bookkeeping_bytes=bookkeeping_bytes)

    def _choose_scratch_start(self, *, highest: int) -> int:
        """Returns the heap's top or, in decode, an address above it that stays the same while the heap grows.

        Up to `highest`, the scratch displaces no weight.
        """
        if not self._is_decode or highest <= self._heap_top:
            return self._heap_top
        highest = min(highest, _DECODE_HEAP_GROWTH * self._heap_top)
        if self._heap_top <= self._scratch_start <= highest:
            return self._scratch_start
        return (self._heap_top + highest) // 2 // ALIGNMENT * ALIGNMENT

    def _hole_start(self) -> int:
        """Returns the lowest address that the hole may have."""
        scratch_end = self._scratch_start + self._scratch_bytes(self._batch_tokens)
        if not self._kv.is_spilling:
            return scratch_end
        # Spilled pages are read into the heap's top, so the hole keeps out of that huge page if the plan has room.
        largest_scratch_end = self._heap_top + self._scratch_bytes(self._plan.chunk_tokens)
        return max(scratch_end, min(self._arena.next_huge_page(self._heap_top), largest_scratch_end))
