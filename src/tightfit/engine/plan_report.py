"""A plan in a user's terms: what is resident, streamed and cached, and what a token reads."""

from dataclasses import dataclass

from tightfit.checkpoint.source import RemoteShards
from tightfit.engine.memory_planner import MemoryPlanner
from tightfit.memory.cost_model import missing_bytes_per_token, read_bytes_per_token, streamed_bytes
from tightfit.memory.planner import MemoryPlan
from tightfit.memory.weight_map import WeightMap


@dataclass(frozen=True)
class GpuReport:
    name: str
    budget_bytes: int
    minimum_bytes: int
    peak_bytes: int
    overhead_bytes: int
    """The driver, and torch's temporaries."""
    copy_bytes_per_token: int
    """From the host to the card, if all experts were equally likely."""
    host_weight_bytes: int
    host_buffer_bytes: int


@dataclass(frozen=True)
class Report:
    """If the budget is too small, the sizes are those at the minimum.

    With a `gpu`, the weights, the KV cache, the buffers and the draft are there. The budget, the minimum, the peak and
    the overhead are always the host's.
    """

    fits: bool
    budget_bytes: int
    minimum_bytes: int
    minimum_context: int
    """The context at the minimum: the one asked for, or else the shortest that is chosen by default."""
    peak_bytes: int
    context: int
    chunk_tokens: int
    threads: int
    instruction_set: str
    weight_bytes: int
    resident_bytes: int
    """Always-used weights that stay in memory."""
    streamed_bytes: int
    """Always-used weights that are read again for every token."""
    experts: int
    cached_experts: int
    expert_cache_bytes: int
    kv_bytes: int
    """In memory, with any recurrent state."""
    kv_spilled_bytes: int
    """On disk, once the context is full. Each token reads what is there."""
    buffer_bytes: int
    draft_bytes: int
    overhead_bytes: int
    read_bytes_per_token: int
    """If all experts were equally likely. They are not, so a warm cache reads less."""
    remote_bytes: int
    """Of the shards, those that are not on this machine."""
    disk_bytes: int | None
    """The disk cache's cap. Without one, the remote bytes are downloaded first."""
    fits_disk: bool
    cold_fetch_bytes_per_token: int
    """What the first token would fetch into an empty disk cache."""
    warm_fetch_bytes_per_token: int
    """What a token would fetch once the caches are full, if all experts were equally likely."""
    gpu: GpuReport | None


def shown_plan(planner: MemoryPlanner) -> MemoryPlan:
    """If the budget is too small, the one at the minimum."""
    return (planner.plan if planner.fits(planner.min_context()) else planner.smallest_plan)(planner.context())


def report(planner: MemoryPlanner) -> Report:
    plan, least = shown_plan(planner), planner.min_context()
    context, minimum = plan.context, planner.minimum(least)
    gpu, host, gpu_report = planner.spec.device.gpu, plan.host, None
    draft = planner.draft.arena_bytes(plan.kv.pages, plan.sequences) if planner.draft else 0
    weight_map = planner.spec.weight_map
    table = weight_map.embedding.size if weight_map.embedding and not weight_map.tied else 0
    vectors = sum(vector.size for vector in weight_map.all_vectors())
    streamed = streamed_bytes(weight_map, plan)
    weight_bytes, absent = (
        weight_map.dense_bytes + weight_map.expert_bytes + table + vectors,
        planner.spec.checkpoint.remote_shards,
    )
    cold, warm = _fetches(weight_map, plan, streamed, absent, min(1, absent.bytes / weight_bytes))
    if gpu and host:
        sizes = gpu.budget, planner.gpu_minimum(least), plan.peak, plan.peak - plan.arena - draft
        kept = host.dense + host.expert_bytes
        gpu_report = GpuReport(gpu.label, *sizes, missing_bytes_per_token(weight_map, plan), kept, host.arena - kept)
    return Report(
        fits=planner.fits(least),
        budget_bytes=planner.budget.bytes,
        minimum_bytes=planner.budget.with_tolerance(minimum),
        minimum_context=least,
        peak_bytes=(host or plan).peak,
        context=context,
        chunk_tokens=plan.chunk_tokens,
        threads=planner.spec.device.threads,
        instruction_set=planner.spec.device.instruction_set,
        weight_bytes=weight_bytes,
        resident_bytes=plan.resident_bytes + plan.vectors,
        streamed_bytes=streamed,
        experts=weight_map.expert_count,
        cached_experts=plan.expert_slots,
        expert_cache_bytes=plan.expert_slots * plan.slot_bytes,
        kv_bytes=plan.kv_bytes,
        kv_spilled_bytes=plan.kv.spilled_bytes,
        buffer_bytes=plan.buffers,
        draft_bytes=draft,
        overhead_bytes=host.overhead if host else plan.peak - plan.arena - draft,
        read_bytes_per_token=read_bytes_per_token(weight_map, plan),
        remote_bytes=absent.bytes,
        disk_bytes=absent.cap,
        fits_disk=min(absent.bytes, absent.cap or absent.bytes) <= absent.free,
        cold_fetch_bytes_per_token=cold,
        warm_fetch_bytes_per_token=warm,
        gpu=gpu_report,
    )


def _fetches(
    weight_map: WeightMap, plan: MemoryPlan, streamed: int, absent: RemoteShards, share: float
) -> tuple[int, int]:
    """By a cold token and by a warm one, when a `share` of the weights is remote."""
    routed = weight_map.expert_bytes * weight_map.experts_per_token / max(1, weight_map.expert_count)
    cold = share * (weight_map.dense_bytes + routed)
    if absent.room is None or not share:
        return int(cold), 0
    # Always-used weights come first. Memory and disk favour the same experts, so only the larger counts.
    room = absent.room / share
    on_disk = min(1, room / weight_map.dense_bytes)
    held = max(
        plan.expert_slots / max(1, weight_map.expert_count),
        (room - weight_map.dense_bytes) / max(1, weight_map.expert_bytes),
    )
    return int(cold), int(share * (streamed * (1 - on_disk) + routed * max(0, 1 - held)))
