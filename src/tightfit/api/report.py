"""A plan in a user's terms: what is resident, streamed and cached, and what a token reads."""

from dataclasses import dataclass

from tightfit.api.blueprint import Blueprint
from tightfit.checkpoint.source import Absent
from tightfit.memory.catalog import Catalog
from tightfit.memory.pace import missing_bytes_per_token, read_bytes_per_token, streamed_bytes
from tightfit.memory.plan import Plan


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


def shown_plan(blueprint: Blueprint) -> Plan:
    """If the budget is too small, the one at the minimum."""
    return (blueprint.plan if blueprint.fits(blueprint.least_context()) else blueprint.smallest_plan)(
        blueprint.context()
    )


def report(blueprint: Blueprint) -> Report:
    plan, least = shown_plan(blueprint), blueprint.least_context()
    context, minimum = plan.context, blueprint.minimum(least)
    card, host, gpu = blueprint.device.card, plan.host, None
    draft = blueprint.draft.bytes(plan.kv.pages, plan.sequences) if blueprint.draft else 0
    catalog = blueprint.catalog
    table = catalog.embedding.size if catalog.embedding and not catalog.tied else 0
    vectors = sum(vector.size for vector in catalog.all_vectors())
    streamed = streamed_bytes(catalog, plan)
    weight_bytes, absent = catalog.dense_bytes + catalog.expert_bytes + table + vectors, blueprint.checkpoint.absent
    cold, warm = _fetches(catalog, plan, streamed, absent, min(1, absent.bytes / weight_bytes))
    if card and host:
        sizes = card.budget, blueprint.card_minimum(least), plan.peak, plan.peak - plan.arena - draft
        kept = host.dense + host.expert_bytes
        gpu = GpuReport(card.label, *sizes, missing_bytes_per_token(catalog, plan), kept, host.arena - kept)
    return Report(
        fits=blueprint.fits(least),
        budget_bytes=blueprint.budget.bytes,
        minimum_bytes=blueprint.budget.reliable(minimum),
        minimum_context=least,
        peak_bytes=(host or plan).peak,
        context=context,
        chunk_tokens=plan.chunk_tokens,
        threads=blueprint.device.threads,
        instruction_set=blueprint.device.instruction_set,
        weight_bytes=weight_bytes,
        resident_bytes=plan.pinned + plan.vectors,
        streamed_bytes=streamed,
        experts=catalog.expert_count,
        cached_experts=plan.slots,
        expert_cache_bytes=plan.slots * plan.slot_bytes,
        kv_bytes=plan.kept,
        kv_spilled_bytes=plan.kv.spilled_bytes,
        buffer_bytes=plan.buffers,
        draft_bytes=draft,
        overhead_bytes=host.overhead if host else plan.peak - plan.arena - draft,
        read_bytes_per_token=read_bytes_per_token(catalog, plan),
        remote_bytes=absent.bytes,
        disk_bytes=absent.cap,
        fits_disk=min(absent.bytes, absent.cap or absent.bytes) <= absent.free,
        cold_fetch_bytes_per_token=cold,
        warm_fetch_bytes_per_token=warm,
        gpu=gpu,
    )


def _fetches(catalog: Catalog, plan: Plan, streamed: int, absent: Absent, share: float) -> tuple[int, int]:
    """By a cold token and by a warm one, when a `share` of the weights is remote."""
    routed = catalog.expert_bytes * catalog.experts_per_token / max(1, catalog.expert_count)
    cold = share * (catalog.dense_bytes + routed)
    if absent.room is None or not share:
        return int(cold), 0
    # Always-used weights come first. Memory and disk favour the same experts, so only the larger counts.
    room = absent.room / share
    on_disk = min(1, room / catalog.dense_bytes)
    held = max(plan.slots / max(1, catalog.expert_count), (room - catalog.dense_bytes) / max(1, catalog.expert_bytes))
    return int(cold), int(share * (streamed * (1 - on_disk) + routed * max(0, 1 - held)))
