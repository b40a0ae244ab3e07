"""A GPU's captured decode graphs. There is one for each batch size, and it serves any sequences at any positions."""

from collections import OrderedDict
from collections.abc import Callable, Hashable

from tightfit import ops
from tightfit.kv.eviction import pages_for
from tightfit.kv.paged_cache import BatchKVCache
from tightfit.memory.weight_store import WeightStore
from tightfit.runtime.batch import Batch

_MAX_GRAPHS = 24
_MAX_GRAPH_TOKENS = 256


class DecodeGraphCache:
    """An LRU cache of decode graphs, by the batch's size and the layout of its recurrent states."""

    def __init__(self, store: WeightStore) -> None:
        self._store = store
        self._graphs: OrderedDict[Hashable, ops.DecodeGraph] = OrderedDict()  # the least recently used first

    def can_capture(self, batch: Batch) -> bool:
        """Whether the batch has only sampled and draft tokens, and each layer can attend to them in one call."""
        if not all(batch.decode) or len(batch.decode) > _MAX_GRAPH_TOKENS:
            return False
        if not self._store.plan.kv.shape.is_uniform:  # a graph binds one table of keys and values to each attention
            return False
        for sequence, position, tokens, _ in batch.segments:
            if sequence is None or position == 0:
                return False
            crosses_page = position % ops.PAGE_TOKENS + tokens > ops.PAGE_TOKENS
            if crosses_page and not self._store.plan.kv.can_truncate:
                return False
        return True

    def run(self, batch: Batch, kv_cache: BatchKVCache, forward: Callable[[], None]) -> ops.DecodeGraph | None:
        """Replays the graph for this size of batch, or else calls `forward` and captures it.

        Returns the graph, or None if the step could not be captured.
        """
        key = len(batch.decode), self._store.states.graph_key(batch.segments, batch.tentative)
        pages = sum(pages_for(position + tokens) for _, position, tokens, _ in batch.segments)
        graph = self._graphs.pop(key, None)
        if graph and pages <= graph.max_pages:
            graph.bind(kv_cache.append_slots())
            graph(0)
        else:
            graph = self._store.backend.capture(forward, pages)
        if graph:
            self._graphs[key] = graph
        if len(self._graphs) > _MAX_GRAPHS:
            self._graphs.popitem(last=False)
        return graph

    def clear(self) -> None:
        self._graphs.clear()
