"""Plans and loads a range of layers for an offline job, such as `eval`, whose batches keep no state."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from typing import Protocol

from tightfit import ops
from tightfit.kv.options import EXACT_KV, KVOptions
from tightfit.memory.gpu_planner import GpuPlanner, planner_for
from tightfit.memory.plan import MemoryPlan
from tightfit.memory.weight_map import WeightMap
from tightfit.memory.workload import Workload
from tightfit.models.decoder import DecoderModel
from tightfit.runtime.batch import Runner
from tightfit.runtime.model_runner import ModelRunner

# The batch sizes that keep the hardware busy.
_SATURATING_CPU_TOKENS = 512
_SATURATING_GPU_TOKENS = 4096
_BATCH_SHARE = 0.75  # of the memory above the minimum. It goes to a larger batch, so that more tokens share each read
_FLOAT_BYTES = 4


class OfflinePlanner(Protocol):
    """Chooses a batch size for some layers, and loads a runner for them, in this process or on a cluster.

    `budget` is the bytes that this process has for them, `tokens` is a batch size, and `sizes` are the candidates.
    """

    sparsity: int
    """How many experts an MoE layer has for each one that a token uses."""

    def minimum(self, tokens: int) -> int:
        """Returns the smallest budget for this batch size."""

    def is_resident(self, budget: int, tokens: int) -> bool:
        """Whether all the weights stay in memory."""

    def best_batch_size(self, budget: int, sizes: range) -> int:
        """Returns the batch size that is expected to be fastest."""

    def max_batch_size(self, budget: int, sizes: range) -> int:
        """Returns the largest batch size that still leaves some memory for the weights."""

    def load_runner(
        self, budget: int, tokens: int, advance: Callable[[int], None] = ...
    ) -> AbstractContextManager[Runner]:
        """Loads a runner for a `with` block. `advance` is called with the tokens that have passed each layer."""


class LocalOfflinePlanner:
    """The `OfflinePlanner` for layers that run in this process. It loads a `ModelRunner`."""

    def __init__(
        self,
        decoder: DecoderModel,
        layers: range,
        weight_map: WeightMap,
        device: ops.Device,
        outside: int,
        lazy: bool = False,
        kv: KVOptions = EXACT_KV,
        longest_sequence: int = 0,
    ) -> None:
        """The caller holds `outside` floats for each token of a batch. If `lazy`, only the experts in use are read.

        A sequence with a mask may have `longest_sequence` tokens, even if a batch has fewer.
        """
        self._decoder = decoder
        self._layers = layers
        self._weight_map = weight_map
        self._device = device
        self._caller_bytes_per_token = _FLOAT_BYTES * outside
        self.sparsity = weight_map.sparsity
        self._planner = planner_for(
            device,
            weight_map,
            kv,
            overhead_bytes=device.threads * weight_map.thread_bytes,
            vocab_size=0,
            remote=lazy or weight_map.formats.checkpoint.is_remote,
            stateless=True,
            workload=Workload(longest_masked=longest_sequence),
        )

    def gpu_minimum(self, tokens: int) -> int:
        """Returns the least GPU memory for this batch size, or 0 without a GPU."""
        return self._planner.gpu_minimum(tokens) if isinstance(self._planner, GpuPlanner) else 0

    def minimum(self, tokens: int) -> int:
        """Returns the least host memory for this batch size. A GPU that is too small is refused."""
        if gpu := self._device.gpu:
            gpu.require(self.gpu_minimum(tokens))
        return self._planner.minimum(tokens) + tokens * self._caller_bytes_per_token

    def plan(self, budget: int, tokens: int) -> MemoryPlan:
        return self._planner.plan(budget - tokens * self._caller_bytes_per_token, tokens)

    def is_resident(self, budget: int, tokens: int) -> bool:
        return self.plan(budget, tokens).is_resident(self._weight_map)

    def best_batch_size(self, budget: int, sizes: range) -> int:
        """Prefers resident weights: with a batch that just keeps the hardware busy, or else with the smallest.

        If the weights must stream either way, it returns the largest batch size.
        """
        largest = self.max_batch_size(budget, sizes)
        saturating_tokens = _SATURATING_GPU_TOKENS if self._device.gpu else _SATURATING_CPU_TOKENS
        index = min(len(sizes) - 1, bisect_left(sizes, saturating_tokens))
        for size in (min(largest, sizes[index]), sizes[0]):
            if self.is_resident(budget, size):
                return size
        return largest

    def max_batch_size(self, budget: int, sizes: range) -> int:
        host_limit = _batch_memory_limit(self.minimum(sizes[0]), budget)
        if gpu := self._device.gpu:
            gpu_limit = _batch_memory_limit(self.gpu_minimum(sizes[0]), gpu.budget)
            sizes = sizes[: bisect_right(sizes, gpu_limit, key=self.gpu_minimum)]
        return sizes[bisect_right(sizes, host_limit, key=self.minimum) - 1]

    @contextmanager
    def load_runner(
        self, budget: int, tokens: int, advance: Callable[[int], None] = lambda tokens: None
    ) -> Iterator[ModelRunner]:
        runner = ModelRunner.load(
            self._decoder,
            self._layers,
            weight_map=self._weight_map,
            plan=self.plan(budget, tokens),
            device=self._device,
            on_layer_done=advance,
        )
        with closing(runner):
            yield runner


def _batch_memory_limit(minimum: int, budget: int) -> float:
    """Returns how far a larger batch may raise the `minimum` of the smallest one."""
    return minimum + _BATCH_SHARE * (budget - minimum)
