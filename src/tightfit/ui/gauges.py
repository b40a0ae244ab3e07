"""Where the budget goes. The page polls this by itself, which costs far less than a Gradio event."""

from typing import NamedTuple

from fastapi import FastAPI
from starlette.responses import HTMLResponse
from starlette.routing import Route

from tightfit.api.service import Service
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


def shares(service: Service) -> list[Share]:
    """They add up to the budget, but for crumbs. With a card, that is the card's."""
    plan, load, gpu = service.plan, service.load, service.blueprint.device.gpu
    every = [
        Share("weights", "Resident weights", plan.resident_bytes + plan.vectors),
        Share("experts", "Expert cache", plan.expert_slots * plan.slot_bytes),
        Share("kv", "KV cache", min(plan.kv_bytes, plan.arena), load.kv_bytes + load.kept_bytes),
        Share("buffers", "Buffers", plan.buffers),
        Share("python", "Driver and reserves" if gpu else "Python and reserves", plan.peak - plan.arena),
        Share("unused", "Unused", (gpu.budget if gpu else service.blueprint.budget.bytes) - plan.peak),
    ]
    return [share for share in every if share.bytes >= (MB if share.kind == "unused" else 1)]


def panel(service: Service) -> None:
    markup.panel(_picture(service), js_on_load=_POLL)


def serve(app: FastAPI, service: Service) -> None:
    async def picture(request: object) -> HTMLResponse:
        return HTMLResponse(_picture(service), headers={"cache-control": "no-store"})

    app.routes.insert(0, Route("/gauges", picture))  # before Gradio, which takes every path


def _picture(service: Service) -> str:
    return markup.render(
        "budget.html",
        shares=shares(service),
        load=service.load,
        gpu=service.blueprint.device.gpu,
        budget=service.blueprint.budget.bytes,
        resident=process.resident_bytes(),
        peak=process.peak_resident_bytes(),
    )
