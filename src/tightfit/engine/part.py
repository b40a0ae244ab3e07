"""Some of a model, for jobs whose batches will not be continued."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from typing import Protocol

from tightfit import ops
from tightfit.base import process
from tightfit.engine.batch import Runner
from tightfit.engine.stage import Stage
from tightfit.kv.options import PLAIN, KvOptions
from tightfit.memory.card_plan import CardPlanner, planner_for
from tightfit.memory.catalog import Catalog
from tightfit.memory.plan import Plan
from tightfit.memory.store import Store
from tightfit.models.decoder import Network

_BUSY_TOKENS, _BUSY_CARD_TOKENS = 512, 4096
_BATCH_SHARE = 0.75  # of the room above the minimum, for more tokens to share each read


class Layers(Protocol):
    """Here or on a cluster. `room` is the memory that this process has for them, and `tokens` the size of a batch."""

    sparsity: int

    def minimum(self, tokens: int) -> int: ...

    def resident(self, room: int, tokens: int) -> bool: ...

    def batch_size(self, room: int, sizes: range) -> int: ...

    def largest(self, room: int, sizes: range) -> int: ...

    def running(
        self, room: int, tokens: int, advance: Callable[[int], None] = ...
    ) -> AbstractContextManager[Runner]: ...


class Part:
    """`Layers` in this process."""

    def __init__(
        self,
        network: Network,
        layers: range,
        catalog: Catalog,
        device: ops.Device,
        outside: int,
        lazy: bool = False,
        kv: KvOptions = PLAIN,
    ) -> None:
        """`outside` counts each token's floats that the caller holds. If `lazy`, only the experts in use are read."""
        self._network, self._layers, self._catalog, self._device = network, layers, catalog, device
        self._checkpoint, self._token_bytes = catalog.formats.checkpoint, 4 * outside
        self.sparsity = catalog.sparsity
        overhead, remote = device.threads * catalog.thread_bytes, lazy or self._checkpoint.remote
        self._planner = planner_for(device, catalog, kv, overhead, 0, remote, passing=True)

    def card_minimum(self, tokens: int) -> int:
        return self._planner.card_minimum(tokens) if isinstance(self._planner, CardPlanner) else 0

    def minimum(self, tokens: int) -> int:
        """Of the host's memory. A card that is too small is refused."""
        if card := self._device.card:
            card.require(self.card_minimum(tokens))
        return self._planner.minimum(tokens) + tokens * self._token_bytes

    def plan(self, room: int, tokens: int) -> Plan:
        return self._planner.plan(room - tokens * self._token_bytes, tokens)

    def resident(self, room: int, tokens: int) -> bool:
        return self.plan(room, tokens).resident(self._catalog)

    def batch_size(self, room: int, sizes: range) -> int:
        """Just enough to keep the threads busy if the weights are then resident, and else nearly the largest."""
        largest, busy = self.largest(room, sizes), _BUSY_CARD_TOKENS if self._device.card else _BUSY_TOKENS
        enough = min(largest, sizes[min(len(sizes) - 1, bisect_left(sizes, busy))])
        return next((size for size in (enough, sizes[0]) if self.resident(room, size)), largest)

    def largest(self, room: int, sizes: range) -> int:
        """That still leaves the weights some room."""
        least = self.minimum(sizes[0])
        if card := self._device.card:
            fewest = self.card_minimum(sizes[0])
            sizes = sizes[: bisect_right(sizes, fewest + _BATCH_SHARE * (card.budget - fewest), key=self.card_minimum)]
        return sizes[bisect_right(sizes, least + _BATCH_SHARE * (room - least), key=self.minimum) - 1]

    @contextmanager
    def running(self, room: int, tokens: int, advance: Callable[[int], None] = lambda tokens: None) -> Iterator[Stage]:
        plan, shards = self.plan(room, tokens), self._checkpoint.shards()
        process.return_freed_memory()
        with closing(Store(self._catalog, plan, shards, self._device)) as store:
            yield Stage(self._network, self._layers, store, advance)
