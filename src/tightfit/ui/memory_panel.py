"""The panel that shows where the memory budget goes. The page polls it, which costs far less than a Gradio event."""

from typing import NamedTuple

from fastapi import APIRouter
from starlette.responses import HTMLResponse

from tightfit.engine.async_engine import AsyncEngine
from tightfit.platform import process
from tightfit.sizes import MB
from tightfit.ui import html_templates

_POLL_JS = """
const refresh = async () => {
  if (element.offsetParent && !document.hidden) {
    const response = await fetch(`${location.origin}${location.pathname}gauges`).catch(() => null);
    element.classList.toggle("stale", !response?.ok);
    if (response?.ok) props.value = await response.text();
  }
  setTimeout(refresh, 1000);
};
setTimeout(refresh);
"""


class BudgetSegment(NamedTuple):
    """One part of the memory budget, as the panel's bar shows it."""

    kind: str
    """Its CSS class."""
    label: str
    bytes: int
    used_bytes: int | None = None
    """How much of it is in use now, if that varies."""


def build_panel(engine: AsyncEngine) -> None:
    """Adds the panel to the page that is being built."""
    html_templates.panel(_render(engine), js_on_load=_POLL_JS)


def build_router(engine: AsyncEngine) -> APIRouter:
    """Returns the route `/gauges`, from which the panel fetches its HTML."""
    router = APIRouter()

    @router.get("/gauges")
    async def gauges() -> HTMLResponse:
        return HTMLResponse(_render(engine), headers={"cache-control": "no-store"})

    return router


def _render(engine: AsyncEngine) -> str:
    return html_templates.render(
        "budget.html",
        segments=_budget_segments(engine),
        stats=engine.stats,
        gpu=engine.planner.spec.device.gpu,
        budget=engine.planner.budget.bytes,
        resident=process.resident_bytes(),
        peak=process.peak_resident_bytes(),
    )


def _budget_segments(engine: AsyncEngine) -> list[BudgetSegment]:
    """Returns the parts of the budget, or of the GPU's if there is one. Less than 1 MB of unused memory is left out."""
    plan = engine.plan
    stats = engine.stats
    gpu = engine.planner.spec.device.gpu
    kv_used_bytes = stats.kv_bytes + stats.prefix_cache_bytes
    # The KV cache grows into the spare memory, and then at the expense of experts and resident weights.
    kv_bytes = plan.kv_bytes + plan.spare_bytes
    state_bytes = plan.kv_bytes - plan.heap_bytes
    kv_used_bytes = min(kv_used_bytes, plan.max_heap_bytes + state_bytes)
    lent_bytes = max(0, kv_used_bytes - kv_bytes)
    lent_slot_bytes = min(lent_bytes, plan.slots.bytes)
    weight_bytes = plan.resident_bytes + plan.vector_bytes - (lent_bytes - lent_slot_bytes)
    segments = [
        BudgetSegment("weights", "Resident weights", weight_bytes),
        BudgetSegment("experts", "Expert cache", plan.slots.bytes - lent_slot_bytes),
        BudgetSegment("kv", "KV cache", min(kv_bytes + lent_bytes, plan.arena_bytes), used_bytes=kv_used_bytes),
        BudgetSegment("buffers", "Buffers", plan.buffer_bytes),
        BudgetSegment(
            "python", "Driver and reserves" if gpu else "Python and reserves", plan.peak_bytes - plan.arena_bytes
        ),
    ]
    budget_bytes = gpu.budget if gpu else engine.planner.budget.bytes
    unused_bytes = budget_bytes - plan.peak_bytes
    if unused_bytes >= MB:
        segments.append(BudgetSegment("unused", "Unused", unused_bytes))
    return [segment for segment in segments if segment.bytes > 0]
