"""The capacity of a KV cache, and the memory that follows from it."""

from typing import NamedTuple

from tightfit.kv.cache_shape import SLIDING_SPAN_PAGES, SPILLING_SPAN_PAGES, CacheShape, LayerShape
from tightfit.kv.eviction import pages_for
from tightfit.kv.spill_window import window_bytes
from tightfit.platform.arena import ALIGNMENT
from tightfit.sizes import KIB, round_up

MAX_NATIVE_ENTRIES = 1 << 16
"""The most entries that the CPU keeps of block tables in the kernels' form, which a decode graph needs. A step that
attends to more pages than this takes so long that replaying it would gain nothing."""

# Memory outside the arena.
_BYTES_PER_PAGE = 18  # in the page store and in a spill file's list
_BYTES_PER_SLOT = 5  # in the heap's allocator
_BYTES_PER_ENTRY = 5  # a page's number in one block table
_BYTES_PER_LIMITED_ENTRY = 96  # that, its shift and its salience
_BYTES_PER_NATIVE_ENTRY = 24
_BYTES_PER_GPU_ENTRY = 64
_TEMPORARY_BYTES_PER_ENTRY = 64  # while one table is converted, freed or cut into ranges
_BYTES_PER_BLOCK_TABLE = 1536
_COPIED_PAGES = 2  # one on its way to or from the disk, and one that is copied on write
_SPILL_THREAD_BYTES = 256 * KIB


class KVCacheConfig(NamedTuple):
    """What a KV cache must be able to hold. Whatever does not fit its memory goes to disk."""

    shape: CacheShape
    pages: int
    """In each layer, over all sequences. A page that forks share counts once, as does one behind a sliding window."""
    sequences: int
    stateless: bool = False
    """Whether no batch is ever continued, so that only one layer at a time has pages."""
    context: int | None = None
    """The most tokens in one sequence, if that is less than `pages` hold."""

    @property
    def sequence_pages(self) -> int:
        """The most pages in one block table."""
        pages = min(self.pages, pages_for(self.context)) if self.context else self.pages
        return min(pages, self.shape.limit.pages) if self.shape.limit else pages

    def slides(self, layer: LayerShape) -> bool:
        """Returns whether a layer frees pages, which it does if a sequence can outgrow its sliding window."""
        return not self.stateless and layer.sliding_pages is not None and layer.sliding_pages < self.sequence_pages

    @property
    def can_truncate(self) -> bool:
        """Whether a sequence keeps all its pages as they were written, so that it can go back to any length."""
        return self.shape.is_exact and not any(map(self.slides, self.shape.layers))

    @property
    def min_bytes(self) -> int:
        """The least memory that works, with spilling. It does not grow with the capacity."""
        if self.stateless or not self.shape.layers:
            return self.max_bytes
        return min(self.max_bytes, self.min_spilling_bytes)

    @property
    def min_spilling_bytes(self) -> int:
        """The heap that holds the pages which one call of attention writes, and the smallest window."""
        slabs = self.shape.slabs
        written_slabs = max(slabs.slabs_for(layer.exact_kind, SPILLING_SPAN_PAGES) for layer in self.shape.layers)
        return round_up(written_slabs * slabs.slab_bytes, ALIGNMENT) + window_bytes(self.shape)

    @property
    def max_bytes(self) -> int:
        """The memory with which nothing ever spills."""
        return round_up(max(map(self.shape.slabs.bytes_for, self._peak_counts()), default=0), ALIGNMENT)

    @property
    def max_pages(self) -> int:
        """The most pages at once, in all layers."""
        return max(map(sum, self._peak_counts()), default=0)

    def overhead_bytes(self, *, on_gpu: bool = False) -> int:
        """Returns what the cache takes outside the arena, however much of it is spilled."""
        shape = self.shape
        if not shape.layers:
            return 0
        tables = self.sequences * (1 if self.stateless else len(shape.layers))
        entries = tables * self.sequence_pages  # forks share pages, but not entries
        max_bytes = self.max_bytes
        total = self.max_pages * _BYTES_PER_PAGE + tables * _BYTES_PER_BLOCK_TABLE
        total += sum(max_bytes // size for size in shape.slabs.page_bytes) * _BYTES_PER_SLOT
        total += entries * (_BYTES_PER_LIMITED_ENTRY if shape.limit else _BYTES_PER_ENTRY)
        total += self.sequence_pages * _TEMPORARY_BYTES_PER_ENTRY
        if on_gpu:
            total += entries * _BYTES_PER_GPU_ENTRY
        else:
            native_entries = max(min(entries, MAX_NATIVE_ENTRIES), self.sequences * self.sequence_pages)
            total += native_entries * _BYTES_PER_NATIVE_ENTRY
        if not self.stateless:
            total += _COPIED_PAGES * shape.largest_page_bytes + _SPILL_THREAD_BYTES
        return total + shape.compaction_bytes(self.sequences)

    def _peak_counts(self) -> list[list[int]]:
        """Returns the pages of each kind in every case that may be the largest.

        Those are the stateless segments of each layer, and the sequences of all the layers together.
        """
        shape = self.shape
        distinct_layers = {(layer.exact_kind, layer.encoded_kind): layer for layer in shape.layers}.values()
        cases = [
            shape.count_by_kind([(layer, layer.slot_counts(self.pages, self.sequences))]) for layer in distinct_layers
        ]
        if self.stateless or not shape.layers:
            return cases

        held = []
        passing = {}  # by kind: the pages of a chunk that a sliding layer has yet to free
        for layer in shape.layers:
            exact, encoded = layer.slot_counts(self.pages, self.sequences)
            if self.slides(layer):
                assert layer.sliding_pages
                most = self.sequences * layer.sliding_pages
                if layer.is_exact:
                    passing[layer.exact_kind] = (
                        layer,
                        (min(self.sequences * SLIDING_SPAN_PAGES, max(0, exact - most)), 0),
                    )
                exact = min(exact, most)
                encoded = min(encoded, most)
            held.append((layer, (exact, encoded)))
        return [*cases, shape.count_by_kind([*held, *passing.values()])]
