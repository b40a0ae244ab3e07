"""The planner for a GPU, which spends two budgets.

The GPU's budget holds the arena, which is planned much as it is on a CPU. The host's budget holds the process and a
cache of the weights that do not fit on the GPU, so that those come from the host's memory and not from disk.

Its KV heap has a fixed size and never spills, so the GPU's budget also sets the default context.
"""

from bisect import bisect_right
from dataclasses import replace
from functools import cache

from tightfit import ops
from tightfit.kv.options import KVOptions
from tightfit.memory.plan import HostPlan, MemoryPlan
from tightfit.memory.planner import ArenaPlanner
from tightfit.memory.slot_layout import NO_SLOTS
from tightfit.memory.weight_map import WeightMap
from tightfit.memory.weight_planner import DeviceTuning
from tightfit.memory.workload import SINGLE_USER, Workload
from tightfit.platform.arena import ALIGNMENT
from tightfit.sizes import KIB, MIB, round_up

_WEIGHT_CHUNK_BYTES = 32 * MIB  # a copy this long hides the Python that starts it
_BYTES_PER_EXPERT = 8 * KIB  # the Python objects that describe its layout on the host and on the GPU

# The default context.
_MIN_CONTEXT_TOKENS = 512
_USUAL_CONTEXT_TOKENS = 4096  # the most at the weights' expense
_AMPLE_CONTEXT_TOKENS = 32768  # the most when all the weights fit

# The transfer buffer grows beyond its minimum by up to an eighth of the host's spare memory.
_MAX_TRANSFER_BYTES = 256 * MIB
_TRANSFER_DIVISOR = 8

_MARGIN_CHUNKS_PER_BLOCK = 8  # the host caches this many chunks' slack for each block, beyond what the GPU streams


class _GpuArenaPlanner(ArenaPlanner):
    """An `ArenaPlanner` for the GPU's budget. It moves what is needed outside the arena to the plan's `host`."""

    tuning = DeviceTuning(
        resident_prefill_tokens=2048,
        streaming_prefill_tokens=8192,
        resident_chunk_bytes=_WEIGHT_CHUNK_BYTES,
        streamed_chunk_bytes=_WEIGHT_CHUNK_BYTES,
        max_ring_bytes=8 * _WEIGHT_CHUNK_BYTES,
    )
    is_on_gpu = True

    def __init__(
        self,
        gpu: ops.Gpu,
        weight_map: WeightMap,
        kv: KVOptions,
        *,
        overhead_bytes: int,
        vocab_size: int,
        remote: bool,
        stateless: bool,
        workload: Workload,
    ) -> None:
        super().__init__(
            weight_map,
            kv,
            overhead_bytes=overhead_bytes + weight_map.expert_count * _BYTES_PER_EXPERT,
            vocab_size=vocab_size,
            remote=remote,
            stateless=stateless,
            workload=workload._replace(draft_bytes=None),  # a draft model counts against the GPU, and not the host
        )
        self._gpu = gpu
        self._gpu_draft_bytes = workload.draft_bytes

        # The smallest transfer buffer holds two of the largest reads.
        embedding_bytes = weight_map.embedding.size if weight_map.embedding else 0
        chunk_bytes = max(_WEIGHT_CHUNK_BYTES, self._weights.min_chunk_bytes)
        chunk_bytes = min(chunk_bytes, max(weight_map.largest_matrix_bytes, embedding_bytes))
        largest_read_bytes = max(
            chunk_bytes + 2 * weight_map.chunk_slack_bytes,
            weight_map.largest_unsplittable_bytes,
            weight_map.all_slots.largest_bytes,
        )
        self._min_transfer_bytes = 2 * round_up(largest_read_bytes, ALIGNMENT)

    def default_context(self, budget: int, limit: int, at_least: int) -> int:
        """Returns the context to use when none is asked for: at most `limit` and, within that, at least `at_least`.

        It is the longer of two: what the KV cache's share of the budget holds, and what half of the memory holds that
        is spare once all the weights are resident.
        """
        base = self._base_plan(min(limit, max(_MIN_CONTEXT_TOKENS, at_least)))
        free_bytes = budget - base.peak_bytes
        share_bytes = min(
            self._kv_share_bytes(free_bytes + base.heap_bytes, base.context) - base.heap_bytes,
            budget - self._weights.minimum(base),
        )
        spare_bytes = free_bytes - self._weights.all_weights_bytes
        from_share = self._longest_context(base, extra_bytes=share_bytes, max_tokens=_USUAL_CONTEXT_TOKENS)
        from_spare = self._longest_context(base, extra_bytes=spare_bytes / 2, max_tokens=_AMPLE_CONTEXT_TOKENS)
        return min(limit, max(from_share, from_spare))

    def _longest_context(self, base: MemoryPlan, extra_bytes: float, max_tokens: int) -> int:
        """Returns the longest context, in whole pages, that costs at most `extra_bytes` more than that of `base`."""
        contexts = range(round_up(base.context, ops.PAGE_TOKENS), max_tokens + 1, ops.PAGE_TOKENS)
        fitting = bisect_right(
            contexts, extra_bytes, key=lambda context: self._base_plan(context).peak_bytes - base.peak_bytes
        )
        return contexts[fitting - 1] if fitting else base.context

    def _base_plan(self, context: int, *, sequences: int = 1, pages: int = 0) -> MemoryPlan:
        """Splits the base plan between the GPU and the host."""
        plan = super()._base_plan(context, sequences=sequences, pages=pages)
        host = HostPlan(
            overhead_bytes=plan.overhead_bytes - plan.kv.overhead_bytes() + plan.kv.overhead_bytes(on_gpu=True),
            repack_bytes=plan.repack_bytes,
            staging_bytes=plan.staging_bytes,
            transfer_bytes=self._min_transfer_bytes,
        )
        draft_bytes = self._gpu_draft_bytes(plan.kv.pages, plan.sequences).fixed if self._gpu_draft_bytes else 0
        return replace(
            plan, overhead_bytes=self._gpu.overhead + draft_bytes, repack_bytes=0, staging_bytes=0, host=host
        )


class GpuPlanner:
    """A planner with the methods of `ArenaPlanner`, in which every budget is the host's. The GPU's is `gpu.budget`.

    If the GPU's budget is too small, it plans for the smallest one that works. Refusing that is up to the caller.
    """

    def __init__(
        self,
        gpu: ops.Gpu,
        weight_map: WeightMap,
        kv: KVOptions,
        overhead_bytes: int,
        vocab_size: int,
        remote: bool = False,
        stateless: bool = False,
        workload: Workload = SINGLE_USER,
    ) -> None:
        kv.require_gpu_support()
        self._gpu = gpu
        self._weight_map = weight_map
        self._arena_planner = _GpuArenaPlanner(
            gpu,
            weight_map,
            kv,
            overhead_bytes=overhead_bytes,
            vocab_size=vocab_size,
            remote=remote,
            stateless=stateless,
            workload=workload,
        )
        self._gpu_plan = cache(self._make_gpu_plan)

    def gpu_minimum(self, context: int) -> int:
        """Returns the smallest budget for the GPU, in bytes."""
        return self._arena_planner.minimum(context)

    def minimum(self, context: int) -> int:
        """Returns the smallest budget for the host, in bytes."""
        _, host = self._gpu_plan(context)
        return host.peak_bytes

    def default_context(self, budget: int, *, limit: int, at_least: int) -> int:
        """Returns the default context for the GPU's budget, halved until the host's `budget` holds it too."""
        shortest = self._arena_planner.default_context(budget=0, limit=limit, at_least=at_least)
        context = self._arena_planner.default_context(budget=self._gpu.budget, limit=limit, at_least=at_least)
        while context > shortest and self.minimum(context) > budget:
            context = max(shortest, context // 2)
        return context

    def plan(self, budget: int, context: int) -> MemoryPlan:
        """Returns the GPU's plan, with the host's budget spent on its `host`.

        After the transfer buffer, the host caches first the dense weights that the GPU streams, then experts, and last
        the GPU's resident weights, which must be copied again after a long prompt has borrowed their memory.
        """
        weight_map = self._weight_map
        plan, host = self._gpu_plan(context)
        free_bytes = budget - host.peak_bytes

        def take(wanted_bytes: int) -> int:
            """Takes as many whole aligned blocks as are wanted and free, and returns their size."""
            nonlocal free_bytes
            taken_bytes = max(0, min(round_up(wanted_bytes, ALIGNMENT), free_bytes // ALIGNMENT * ALIGNMENT))
            free_bytes -= taken_bytes
            return taken_bytes

        more_transfer_bytes = take(
            min(_MAX_TRANSFER_BYTES - host.transfer_bytes, free_bytes // _TRANSFER_DIVISOR, weight_map.dense_bytes)
        )

        dense_bytes = 0
        if plan.ring_bytes:
            # Resident chunks leave gaps in the GPU's arena, so a little more streams than the plan's sizes say.
            margin_bytes = len(weight_map.linears) * _MARGIN_CHUNKS_PER_BLOCK * weight_map.chunk_slack_bytes
            margin_bytes += 2 * (plan.weight_chunk_bytes or 0)
            streamed_bytes = min(weight_map.dense_bytes, weight_map.dense_bytes - plan.resident_bytes + margin_bytes)
            dense_bytes = take(streamed_bytes + margin_bytes)

        slots = NO_SLOTS
        if 0 < plan.expert_slots < weight_map.expert_count:
            slots = weight_map.all_slots.scaled_to_fit(free_bytes, min_largest=1)
            free_bytes -= slots.bytes

        caches_resident_weights = plan.ring_bytes > 0 and free_bytes >= plan.resident_bytes
        if caches_resident_weights:
            dense_bytes += take(plan.resident_bytes)

        host = host._replace(
            transfer_bytes=host.transfer_bytes + more_transfer_bytes,
            dense_bytes=dense_bytes,
            slots=slots,
            caches_resident_weights=caches_resident_weights,
        )
        return replace(plan, host=host)

    def _make_gpu_plan(self, context: int) -> tuple[MemoryPlan, HostPlan]:
        """Returns the plan for the GPU's budget, and the least that it needs on the host."""
        gpu_budget = max(self._gpu.budget, self.gpu_minimum(context))
        plan = self._arena_planner.plan(gpu_budget, context)
        assert plan.host
        return plan, plan.host


def planner_for(
    device: ops.Device,
    weight_map: WeightMap,
    kv: KVOptions,
    overhead_bytes: int,
    vocab_size: int,
    remote: bool = False,
    stateless: bool = False,
    workload: Workload = SINGLE_USER,
) -> ArenaPlanner | GpuPlanner:
    """Returns the planner for a device. `ArenaPlanner` describes the other arguments."""
    if device.gpu:
        return GpuPlanner(
            device.gpu,
            weight_map,
            kv,
            overhead_bytes,
            vocab_size,
            remote=remote,
            stateless=stateless,
            workload=workload,
        )
    return ArenaPlanner(
        weight_map, kv, overhead_bytes, vocab_size, remote=remote, stateless=stateless, workload=workload
    )
