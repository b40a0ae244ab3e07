"""Replays the last decode step's graph, for as long as the same sequences go on.

With resident weights, each token runs the same operations on the same addresses, shifted by one slot. When a sequence
begins a page, or pages move, a CPU's graph is rebound to the new block tables. So the layers' Python seldom runs.
"""

from collections.abc import Callable
from itertools import chain

from tightfit import ops
from tightfit.kv.paged_cache import BatchKVCache, PagedKVCache
from tightfit.runtime.batch import Batch, Segment


class DecodeReplay:
    """The graph of the last decode step. Whatever else changes a sequence must invalidate it."""

    def __init__(self, kv_cache: PagedKVCache) -> None:
        self._kv_cache = kv_cache
        self._kv_version = 0  # when the graph was last bound
        self._graph: Callable[[int], None] | None = None
        self._bound_tables: list[ops.Pages] = []
        """The block tables that a CPU's graph reads, by layer and then by sequence. It does not keep them alive."""
        self._expected_segments: list[Segment] = []
        self._shift = 0  # the steps since the graph was captured

    @staticmethod
    def can_capture(batch: Batch) -> bool:
        """Whether the batch has exactly one sampled token for each of its sequences."""
        if len(batch.segments) != len(batch.decode) or not all(batch.decode):
            return False
        return all(segment.sequence is not None and segment.position for segment in batch.segments)

    def store(self, batch: Batch, graph: Callable[[int], None]) -> None:
        """Stores the graph that ran `batch`. It takes the number of tokens by which the sequences have moved on."""
        self._graph = graph
        self._kv_version = self._kv_cache.version
        self._shift = 0
        self._expect_step_after(batch)
        if isinstance(graph, ops.CpuDecodeGraph):
            pools = self._kv_cache.pools
            tables = [pool.block_tables[segment.sequence].native for pool in pools for segment in batch.segments]
            self._bound_tables = tables
            if any(table is None for table in tables):  # it changed after attention had read it
                self.invalidate()

    def can_replay(self, batch: Batch) -> bool:
        """Whether `batch` is the very next step of the stored graph's sequences, in pages that are as they were."""
        if not self._is_next_step(batch) or self._kv_version != self._kv_cache.version:
            return False
        return all(segment.position % ops.PAGE_TOKENS for segment in batch.segments)

    def can_rebind(self, batch: Batch, kv_cache: BatchKVCache) -> bool:
        """Whether `batch` is that next step in other pages, which the graph can read."""
        if not self._is_next_step(batch) or not isinstance(self._graph, ops.CpuDecodeGraph):
            return False
        return kv_cache.keeps_native_tables and not self._kv_cache.is_spilling

    def rebind(self, kv_cache: BatchKVCache) -> None:
        """Gives the next step its pages in every layer, and points the graph to them. `replay` must follow."""
        assert isinstance(self._graph, ops.CpuDecodeGraph)
        spans = list(chain.from_iterable(kv_cache.append_slots()))
        next_shift = self._shift + 1
        pairs = zip(self._bound_tables, spans, strict=True)
        self._graph.rebind([(before, after, position - next_shift) for before, (after, _, _, position) in pairs])
        self._bound_tables = [table for table, _, _, _ in spans]
        self._kv_version = self._kv_cache.version

    def replay(self, batch: Batch) -> None:
        """Runs that next step by replaying the graph."""
        assert self._graph
        self._shift += 1
        self._graph(self._shift)
        self._expect_step_after(batch)

    def invalidate(self) -> None:
        self._graph = None
        self._bound_tables = []

    def _is_next_step(self, batch: Batch) -> bool:
        return self._graph is not None and batch.segments == self._expected_segments and all(batch.decode)

    def _expect_step_after(self, batch: Batch) -> None:
        self._expected_segments = [
            Segment(sequence, position + 1, 1, system_tokens) for sequence, position, _, system_tokens in batch.segments
        ]
