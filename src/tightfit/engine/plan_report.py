"""The figures that `tightfit plan` shows: what is resident, streamed and cached, and what a token reads.

The fields of the reports are the keys of that command's JSON.
"""

from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass

from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.checkpoint.source import RemoteShards
from tightfit.engine.memory_planner import MemoryPlanner
from tightfit.memory.cost_model import missing_bytes_per_token, read_bytes_per_token, streamed_bytes
from tightfit.memory.plan import MemoryPlan
from tightfit.memory.weight_map import WeightMap


@dataclass(frozen=True)
class GpuReport:
    """How a plan uses the GPU's memory, and what the host keeps for it."""

    name: str
    budget_bytes: int
    minimum_bytes: int
    peak_bytes: int
    overhead_bytes: int
    """The driver, and torch's temporaries."""
    copy_bytes_per_token: int
    """From the host to the GPU, if all experts were equally likely."""
    host_weight_bytes: int
    host_buffer_bytes: int


@dataclass(frozen=True)
class PlanReport:
    """How a plan spends the budget during a short chat. If the budget is too small, the sizes are those at the minimum.

    With a `gpu`, the weights, the KV cache, the buffers and the draft are in its memory. The budget, the minimum, the
    peak and the overhead are always the host's.
    """

    fits: bool
    budget_bytes: int
    minimum_bytes: int
    minimum_context: int
    """The context at the minimum. It differs from `context` only on a GPU or with a KV limit."""
    peak_bytes: int
    context: int
    chunk_tokens: int
    threads: int
    instruction_set: str
    weight_bytes: int
    gguf_types: dict[str, int] | None
    """For a GGUF model, the bytes of each tensor type, the largest first. A file's name does not tell them."""
    resident_bytes: int
    """Always-used weights that stay in memory."""
    streamed_bytes: int
    """Always-used weights that are read again for every token."""
    experts: int
    cached_experts: int
    expert_cache_bytes: int
    kv_bytes: int
    """The KV cache that is in memory, with any recurrent state."""
    kv_spilled_bytes: int
    """The KV cache that is on disk once the context is full. Each token reads it."""
    streams_from_tokens: int | None
    """The length of a sequence from which its KV cache takes memory from the weights, or None if it never does."""
    spills_from_tokens: int | None
    """The length from which a part of it is on disk, or None if that never happens."""
    spare_bytes: int
    """What the KV cache, a long prompt or a loan can take before any weight must make way."""
    buffer_bytes: int
    draft_bytes: int
    overhead_bytes: int
    read_bytes_per_token: int
    """From disk, if all experts were equally likely. They are not, so a warm cache reads less."""
    remote_bytes: int
    """The shards that are not on this machine."""
    disk_bytes: int | None
    """The disk cache's cap. Without one, the remote shards are downloaded first."""
    fits_disk: bool
    cold_fetch_bytes_per_token: int
    """What the first token would fetch into an empty disk cache."""
    warm_fetch_bytes_per_token: int
    """What a token would fetch once the caches are full, if all experts were equally likely."""
    gpu: GpuReport | None


def plan_to_report(planner: MemoryPlanner) -> MemoryPlan:
    """Returns the plan for the budget or, if that is too small, the plan at the minimum."""
    if planner.fits(planner.min_context()):
        return planner.plan(planner.context())
    return planner.smallest_plan(planner.context())


def build_plan_report(planner: MemoryPlanner) -> PlanReport:
    """Describes the plan for the budget. It reads no weights."""
    plan = plan_to_report(planner)
    min_context = planner.min_context()
    weight_map = planner.spec.weight_map
    weight_bytes = _total_weight_bytes(weight_map)
    draft_bytes = planner.draft.arena_bytes(plan.kv.pages, plan.sequences).fixed if planner.draft else 0
    full_heap_bytes = plan.sequence_bytes(plan.context)
    free_heap_bytes = plan.heap_bytes + plan.spare_bytes + plan.embedding_bytes
    remote = planner.spec.checkpoint.remote_shards
    remote_share = min(1, remote.bytes / weight_bytes)
    needed_disk_bytes = min(remote.bytes, remote.cap or remote.bytes)
    return PlanReport(
        fits=planner.fits(min_context),
        budget_bytes=planner.budget.bytes,
        minimum_bytes=planner.budget.with_tolerance(planner.minimum(min_context)),
        minimum_context=min_context,
        peak_bytes=(plan.host or plan).peak_bytes,
        context=plan.context,
        chunk_tokens=plan.chunk_tokens,
        threads=planner.spec.device.threads,
        instruction_set=planner.spec.device.instruction_set,
        weight_bytes=weight_bytes,
        gguf_types=_gguf_types(planner.spec.checkpoint),
        resident_bytes=plan.resident_bytes + plan.vector_bytes,
        streamed_bytes=streamed_bytes(weight_map, plan),
        experts=weight_map.expert_count,
        cached_experts=plan.expert_slots,
        expert_cache_bytes=plan.slots.bytes,
        kv_bytes=plan.kv_bytes,
        kv_spilled_bytes=max(0, full_heap_bytes - plan.max_unspilled_bytes),
        streams_from_tokens=_first_length_past(plan, free_heap_bytes)
        if free_heap_bytes < plan.max_heap_bytes
        else None,
        spills_from_tokens=_first_length_past(plan, plan.max_unspilled_bytes),
        spare_bytes=plan.spare_bytes,
        buffer_bytes=plan.buffer_bytes,
        draft_bytes=draft_bytes,
        overhead_bytes=plan.host.overhead_bytes if plan.host else plan.peak_bytes - plan.arena_bytes - draft_bytes,
        read_bytes_per_token=read_bytes_per_token(weight_map, plan),
        remote_bytes=remote.bytes,
        disk_bytes=remote.cap,
        fits_disk=needed_disk_bytes <= remote.free_disk_bytes,
        cold_fetch_bytes_per_token=int(remote_share * (weight_map.dense_bytes + _routed_bytes(weight_map))),
        warm_fetch_bytes_per_token=_warm_fetch_bytes(weight_map, plan, remote=remote, remote_share=remote_share),
        gpu=_gpu_report(planner, plan, draft_bytes=draft_bytes),
    )


def _first_length_past(plan: MemoryPlan, heap_bytes: int) -> int | None:
    """Returns the length of the shortest sequence whose pages take more than `heap_bytes`, if the context has one."""
    fitting_tokens = bisect_right(range(1, plan.context + 1), heap_bytes, key=plan.sequence_bytes)
    return fitting_tokens + 1 if fitting_tokens < plan.context else None


def _gpu_report(planner: MemoryPlanner, plan: MemoryPlan, *, draft_bytes: int) -> GpuReport | None:
    gpu = planner.spec.device.gpu
    if not gpu or not plan.host:
        return None
    host_weight_bytes = plan.host.dense_bytes + plan.host.slots.bytes
    return GpuReport(
        name=gpu.label,
        budget_bytes=gpu.budget,
        minimum_bytes=planner.gpu_minimum(planner.min_context()),
        peak_bytes=plan.peak_bytes,
        overhead_bytes=plan.peak_bytes - plan.arena_bytes - draft_bytes,
        copy_bytes_per_token=missing_bytes_per_token(planner.spec.weight_map, plan),
        host_weight_bytes=host_weight_bytes,
        host_buffer_bytes=plan.host.arena_bytes - host_weight_bytes,
    )


def _total_weight_bytes(weight_map: WeightMap) -> int:
    embedding_bytes = weight_map.embedding.size if weight_map.embedding and not weight_map.tied else 0
    vector_bytes = sum(vector.size for vector in weight_map.all_vectors())
    return weight_map.dense_bytes + weight_map.expert_bytes + embedding_bytes + vector_bytes


def _gguf_types(checkpoint: Checkpoint) -> dict[str, int] | None:
    if not checkpoint.gguf:
        return None
    totals: Counter[str] = Counter()
    for tensor in checkpoint.gguf.tensors:
        totals[tensor.dtype] += tensor.extent.size
    return dict(totals.most_common())


def _routed_bytes(weight_map: WeightMap) -> float:
    """Returns the size of the experts that one token uses."""
    return weight_map.expert_bytes * weight_map.experts_per_token / max(1, weight_map.expert_count)


def _warm_fetch_bytes(weight_map: WeightMap, plan: MemoryPlan, *, remote: RemoteShards, remote_share: float) -> int:
    """Returns what a token fetches once the caches are full, when `remote_share` of the weights is remote."""
    if remote.weight_capacity is None or not remote_share:
        return 0
    # The disk cache holds only remote weights, so it covers more of the model than its own size.
    covered_bytes = remote.weight_capacity / remote_share
    # Always-used weights come first.
    dense_on_disk = min(1, covered_bytes / weight_map.dense_bytes)
    experts_on_disk = (covered_bytes - weight_map.dense_bytes) / max(1, weight_map.expert_bytes)
    experts_in_memory = plan.expert_slots / max(1, weight_map.expert_count)
    # Memory and disk favour the same experts, so only the larger share counts.
    expert_miss_rate = max(0, 1 - max(experts_in_memory, experts_on_disk))
    dense_miss_bytes = streamed_bytes(weight_map, plan) * (1 - dense_on_disk)
    return int(remote_share * (dense_miss_bytes + _routed_bytes(weight_map) * expert_miss_rate))
