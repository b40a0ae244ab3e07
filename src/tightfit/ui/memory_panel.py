"""Where the budget goes. The page polls this by itself, which costs far less than a Gradio event."""

from typing import NamedTuple

from fastapi import FastAPI
from starlette.responses import HTMLResponse
from starlette.routing import Route

from tightfit.engine.async_engine import AsyncEngine
from tightfit.platform import process
from tightfit.sizes import MB
from tightfit.ui import markup

_POLL = """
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


class Share(NamedTuple):
    kind: str
    label: str
    bytes: int
    used: int | None = None


def shares(engine: AsyncEngine) -> list[Share]:
    """They add up to the budget, but for crumbs. With a card, that is the card's."""
    plan, load, gpu = engine.plan, engine.stats, engine.planner.spec.device.gpu
    every = [
        Share("weights", "Resident weights", plan.resident_bytes + plan.vectors),
        Share("experts", "Expert cache", plan.expert_slots * plan.slot_bytes),
        Share("kv", "KV cache", min(plan.kv_bytes, plan.arena), load.kv_bytes + load.prefix_cache_bytes),
        Share("buffers", "Buffers", plan.buffers),
        Share("python", "Driver and reserves" if gpu else "Python and reserves", plan.peak - plan.arena),
        Share("unused", "Unused", (gpu.budget if gpu else engine.planner.budget.bytes) - plan.peak),
    ]
    return [share for share in every if share.bytes >= (MB if share.kind == "unused" else 1)]


def panel(engine: AsyncEngine) -> None:
    markup.panel(_picture(engine), js_on_load=_POLL)


def serve(app: FastAPI, engine: AsyncEngine) -> None:
    async def picture(request: object) -> HTMLResponse:
        return HTMLResponse(_picture(engine), headers={"cache-control": "no-store"})

    app.routes.insert(0, Route("/gauges", picture))  # before Gradio, which takes every path


def _picture(engine: AsyncEngine) -> str:
    return markup.render(
        "budget.html",
        shares=shares(engine),
        load=engine.stats,
        gpu=engine.planner.spec.device.gpu,
        budget=engine.planner.budget.bytes,
        resident=process.resident_bytes(),
        peak=process.peak_resident_bytes(),
    )
