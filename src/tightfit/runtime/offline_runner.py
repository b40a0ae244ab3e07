"""Some of a model, for jobs whose batches will not be continued."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from typing import Protocol

from tightfit import ops
from tightfit.kv.options import EXACT_KV, KVOptions
from tightfit.memory.gpu_planner import GpuPlanner, planner_for
from tightfit.memory.planner import MemoryPlan
from tightfit.memory.weight_map import WeightMap
from tightfit.models.decoder import DecoderModel
from tightfit.runtime.batch import Runner
from tightfit.runtime.model_runner import ModelRunner

_BUSY_TOKENS, _BUSY_CARD_TOKENS = 512, 4096
_BATCH_SHARE = 0.75  # of the room above the minimum, for more tokens to share each read


class OfflinePlanner(Protocol):
    """Here or on a cluster. `room` is the memory that this process has for them, and `tokens` the size of a batch."""

    sparsity: int

    def minimum(self, tokens: int) -> int: ...

    def resident(self, room: int, tokens: int) -> bool: ...

    def batch_size(self, room: int, sizes: range) -> int: ...

    def largest(self, room: int, sizes: range) -> int: ...

    def running(
        self, room: int, tokens: int, advance: Callable[[int], None] = ...
    ) -> AbstractContextManager[Runner]: ...


class OfflineRunner:
    """`OfflinePlanner` in this process."""

    def __init__(
        self,
        decoder: DecoderModel,
        layers: range,
        weight_map: WeightMap,
        device: ops.Device,
        outside: int,
        lazy: bool = False,
        kv: KVOptions = EXACT_KV,
    ) -> None:
        """`outside` counts each token's floats that the caller holds. If `lazy`, only the experts in use are read."""
        self._decoder, self._layers, self._weight_map, self._device = decoder, layers, weight_map, device
        self._checkpoint, self._token_bytes = weight_map.formats.checkpoint, 4 * outside
        self.sparsity = weight_map.sparsity
        overhead, remote = device.threads * weight_map.thread_bytes, lazy or self._checkpoint.is_remote
        self._planner = planner_for(device, weight_map, kv, overhead, 0, remote, passing=True)

    def gpu_minimum(self, tokens: int) -> int:
        return self._planner.gpu_minimum(tokens) if isinstance(self._planner, GpuPlanner) else 0

    def minimum(self, tokens: int) -> int:
        """Of the host's memory. A card that is too small is refused."""
        if gpu := self._device.gpu:
            gpu.require(self.gpu_minimum(tokens))
        return self._planner.minimum(tokens) + tokens * self._token_bytes

    def plan(self, room: int, tokens: int) -> MemoryPlan:
        return self._planner.plan(room - tokens * self._token_bytes, tokens)

    def resident(self, room: int, tokens: int) -> bool:
        return self.plan(room, tokens).is_resident(self._weight_map)

    def batch_size(self, room: int, sizes: range) -> int:
        """Just enough to keep the threads busy if the weights are then resident, and else nearly the largest."""
        largest, busy = self.largest(room, sizes), _BUSY_CARD_TOKENS if self._device.gpu else _BUSY_TOKENS
        enough = min(largest, sizes[min(len(sizes) - 1, bisect_left(sizes, busy))])
        return next((size for size in (enough, sizes[0]) if self.resident(room, size)), largest)

    def largest(self, room: int, sizes: range) -> int:
        """That still leaves the weights some room."""
        least = self.minimum(sizes[0])
        if gpu := self._device.gpu:
            fewest = self.gpu_minimum(sizes[0])
            sizes = sizes[: bisect_right(sizes, fewest + _BATCH_SHARE * (gpu.budget - fewest), key=self.gpu_minimum)]
        return sizes[bisect_right(sizes, least + _BATCH_SHARE * (room - least), key=self.minimum) - 1]

    @contextmanager
    def running(
        self, room: int, tokens: int, advance: Callable[[int], None] = lambda tokens: None
    ) -> Iterator[ModelRunner]:
        plan = self.plan(room, tokens)
        runner = ModelRunner.load(
            self._decoder,
            self._layers,
            weight_map=self._weight_map,
            plan=plan,
            device=self._device,
            on_layer_done=advance,
        )
        with closing(runner):
            yield runner
