"""A GPU's recorded decode steps, one for each batch size, which serve any sequences at any positions."""

from collections import OrderedDict
from collections.abc import Callable, Hashable

from tightfit import ops
from tightfit.kv.eviction import pages_for
from tightfit.kv.paged_cache import BatchKVCache
from tightfit.memory.weight_store import WeightStore
from tightfit.runtime.batch import Batch

_MOST_GRAPHS = 24
_MOST_TOKENS = 256


class DecodeGraphCache:
    def __init__(self, store: WeightStore) -> None:
        self._store = store
        self._graphs: OrderedDict[Hashable, ops.DecodeGraph] = OrderedDict()  # the last that was used comes last

    def suits(self, batch: Batch) -> bool:
        """Whether all the tokens are sampled or drafted ones, which each layer attends to in one call."""
        if not all(batch.decode) or len(batch.decode) > _MOST_TOKENS:
            return False
        encoded = not self._store.plan.kv.shape.is_exact
        for sequence, position, tokens, _ in batch.segments:
            if sequence is None or position == 0:
                return False
            if encoded and position % ops.PAGE_TOKENS + tokens > ops.PAGE_TOKENS:
                return False
        return True

    def run(self, batch: Batch, paging: BatchKVCache, forward: Callable[[], None]) -> ops.DecodeGraph | None:
        """Replays the graph for this size of batch, or else calls `forward` and records it if that can be done."""
        shape = len(batch.decode), self._store.states.layout(batch.segments, batch.tentative)
        pages = sum(pages_for(position + tokens) for _, position, tokens, _ in batch.segments)
        graph = self._graphs.pop(shape, None)
        if graph and pages <= graph.most_pages:
            graph.bind(paging.extend())
            graph(0)
        else:
            graph = self._store.backend.capture(forward, pages)
        if graph:
            self._graphs[shape] = graph
        if len(self._graphs) > _MOST_GRAPHS:
            self._graphs.popitem(last=False)
        return graph

    def clear(self) -> None:
        self._graphs.clear()
