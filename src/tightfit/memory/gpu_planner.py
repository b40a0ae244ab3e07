"""How two budgets are spent. The card's holds the arena, and the host's holds what the card has no room for."""

from dataclasses import replace
from functools import cache

from tightfit import ops
from tightfit.kv.options import KVOptions
from tightfit.memory.planner import SINGLE_USER, ArenaPlanner, HostPlan, MemoryPlan, Workload
from tightfit.memory.weight_map import WeightMap
from tightfit.platform.arena import ALIGNMENT
from tightfit.sizes import KIB, MIB, round_up

_PIECE = 32 * MIB  # a copy this long hides the Python that starts it
_AMPLE_TRANSIT = 256 * MIB
_PER_EXPERT = 8 * KIB  # Python objects that say how it lies in either memory


class _GpuArenaPlanner(ArenaPlanner):
    """Its budget is the card's. What is needed outside the arena goes to the plan's `host`."""

    resident_chunk, usual_piece, largest_ring, resident_piece = 2048, _PIECE, 8 * _PIECE, _PIECE

    def __init__(
        self,
        gpu: ops.Gpu,
        weight_map: WeightMap,
        kv: KVOptions,
        overhead: int,
        vocabulary: int,
        remote: bool,
        passing: bool,
        workload: Workload,
    ) -> None:
        overhead += weight_map.expert_count * _PER_EXPERT
        super().__init__(weight_map, kv, overhead, vocabulary, remote, passing, workload._replace(draft_bytes=None))
        self._gpu, self._companion = gpu, workload.draft_bytes
        tables = [weight.size for weight in (weight_map.embedding,) if weight]
        piece = min(max(_PIECE, self._least_piece), max(weight_map.largest_matrix, *tables, 0))
        self._transit = 2 * round_up(
            max(piece + 2 * weight_map.slack, weight_map.largest_whole, weight_map.slot_bytes), ALIGNMENT
        )

    def _fixed(self, context: int, sequences: int = 1, resident: int | None = None, pages: int = 0) -> MemoryPlan:
        """The KV cache never spills."""
        plan = super()._fixed(context, sequences, None, pages)
        host = HostPlan(plan.overhead, plan.repack_bytes, plan.staging, self._transit)
        draft = self._companion(plan.kv.pages, plan.sequences) if self._companion else 0
        return replace(plan, overhead=self._gpu.overhead + draft, repack_bytes=0, staging=0, host=host)


class GpuPlanner:
    """A `ArenaPlanner` whose budget is the host's. If the card is too small, it plans for the smallest that is not."""

    def __init__(
        self,
        gpu: ops.Gpu,
        weight_map: WeightMap,
        kv: KVOptions,
        overhead: int,
        vocabulary: int,
        remote: bool = False,
        passing: bool = False,
        workload: Workload = SINGLE_USER,
    ) -> None:
        kv.require_gpu_support()
        self._gpu, self._weight_map = gpu, weight_map
        self._planner = _GpuArenaPlanner(gpu, weight_map, kv, overhead, vocabulary, remote, passing, workload)
        self._on_gpu = cache(self._plan_card)

    def gpu_minimum(self, context: int) -> int:
        return self._planner.minimum(context)

    def minimum(self, context: int, spilling: bool = True) -> int:
        return self._on_gpu(context)[1].peak

    def default_context(self, budget: int, limit: int, at_least: int = 0) -> int:
        least, context = (self._planner.default_context(each, limit, at_least) for each in (0, self._gpu.budget))
        while context > least and self.minimum(context) > budget:
            context = max(least, context // 2)
        return context

    def plan(self, budget: int, context: int) -> MemoryPlan:
        """What the card streams comes first, then experts, and last what the card lends to long prompts."""
        weight_map, (plan, host) = self._weight_map, self._on_gpu(context)
        free = budget - host.peak

        def take(wanted: int, unit: int = ALIGNMENT) -> int:
            nonlocal free
            taken = max(0, min(round_up(wanted, unit), free // unit * unit))
            free -= taken
            return taken

        transit = host.transit + take(min(_AMPLE_TRANSIT - host.transit, free // 8, weight_map.dense_bytes))
        margin = len(weight_map.linears) * 8 * weight_map.slack + 2 * (plan.piece_bytes or 0)  # pinning leaves gaps
        dense = (
            take(min(weight_map.dense_bytes, weight_map.dense_bytes - plan.resident_bytes + margin) + margin)
            if plan.ring_bytes
            else 0
        )
        cached = 0 < plan.expert_slots < weight_map.expert_count
        experts = take(weight_map.expert_count * plan.slot_bytes, plan.slot_bytes) if cached else 0
        keeps_all = bool(plan.ring_bytes) and free >= plan.resident_bytes
        dense += take(plan.resident_bytes) if keeps_all else 0
        slots = experts // plan.slot_bytes if experts else 0
        return replace(plan, host=HostPlan(*host[:3], transit, dense, experts, slots, keeps_all))

    def _plan_card(self, context: int) -> tuple[MemoryPlan, HostPlan]:
        plan = self._planner.plan(max(self._gpu.budget, self.gpu_minimum(context)), context)
        assert plan.host
        return plan, plan.host


def planner_for(
    device: ops.Device,
    weight_map: WeightMap,
    kv: KVOptions,
    overhead: int,
    vocabulary: int,
    remote: bool = False,
    passing: bool = False,
    workload: Workload = SINGLE_USER,
) -> ArenaPlanner | GpuPlanner:
    shared = weight_map, kv, overhead, vocabulary, remote, passing, workload
    return GpuPlanner(device.gpu, *shared) if device.gpu else ArenaPlanner(*shared)
