"""Replays the last decode step's graph, for as long as the same sequences go on within the same KV cache pages.

With resident weights, each token of a page runs the same operations on the same addresses, shifted by one slot. So the
layers' Python runs only once a page.
"""

from collections.abc import Callable

from tightfit.kv.paged_cache import PagedKVCache
from tightfit.ops import PAGE_TOKENS
from tightfit.runtime.batch import Batch, Segment


class DecodeReplay:
    """The graph of the last decode step. Whatever else changes a sequence must invalidate it."""

    def __init__(self, kv_cache: PagedKVCache) -> None:
        self._kv_cache = kv_cache
        self._kv_version = 0  # when the graph was stored
        self._graph: Callable[[int], None] | None = None
        self._expected_segments: list[Segment] = []
        self._shift = 0  # the steps since the graph was captured

    @staticmethod
    def can_capture(batch: Batch) -> bool:
        """Whether the batch has exactly one sampled token for each of its sequences."""
        if len(batch.segments) != len(batch.decode) or not all(batch.decode):
            return False
        return all(segment.sequence is not None and segment.position for segment in batch.segments)

    def store(self, batch: Batch, graph: Callable[[int], None] | None) -> None:
        """Stores the graph that ran `batch`. It takes the number of tokens by which the sequences have moved on."""
        self._graph = graph
        self._kv_version = self._kv_cache.version
        self._shift = 0
        self._expect_step_after(batch)

    def can_replay(self, batch: Batch) -> bool:
        """Whether `batch` is the very next step of the stored graph's sequences, and none of their pages has moved."""
        if self._graph is None or self._kv_version != self._kv_cache.version:
            return False
        return batch.segments == self._expected_segments and all(batch.decode)

    def replay(self, batch: Batch) -> None:
        """Runs that next step by replaying the graph."""
        assert self._graph
        self._shift += 1
        self._graph(self._shift)
        self._expect_step_after(batch)

    def invalidate(self) -> None:
        self._graph = None

    def _expect_step_after(self, batch: Batch) -> None:
        """Notes the segments of the next step. If one of them begins a new page, the graph is of no more use."""
        self._expected_segments = [
            Segment(sequence, position + 1, 1, system_tokens) for sequence, position, _, system_tokens in batch.segments
        ]
        if any(segment.position % PAGE_TOKENS == 0 for segment in self._expected_segments):
            self.invalidate()
