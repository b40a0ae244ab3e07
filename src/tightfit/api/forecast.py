"""How fast a plan will decode, from a short probe of this machine."""

from typing import NamedTuple

from tightfit.api.blueprint import Blueprint
from tightfit.base.sizes import MB
from tightfit.memory import probe
from tightfit.memory.pace import ON_PAPER, Speeds, read_bytes_per_token, token_seconds
from tightfit.memory.plan import Plan

_LEAST_ROOM = 16 * MB


class Forecast(NamedTuple):
    """Nothing is known of a GPU's."""

    tokens_per_s: float | None = None
    """For one answer near the start of a text, without a draft."""
    limited_by: str | None = None
    """`memory` or `disk`."""
    memory_bytes_per_s: float | None = None
    disk_bytes_per_s: float | None = None
    """None if it was not measured: nothing streams, or the weights are not on this machine."""


def forecast(blueprint: Blueprint, plan: Plan) -> Forecast:
    if plan.host:
        return Forecast()
    catalog, checkpoint = blueprint.catalog, blueprint.checkpoint
    room = max(_LEAST_ROOM, min(blueprint.budget.bytes - plan.overhead, plan.arena))
    memory, disk = probe.memory_speed(blueprint.device, room, bool(catalog.types & {"u4", "e2m1"})), None
    if read_bytes_per_token(catalog, plan) and not checkpoint.absent.bytes:
        largest = max(checkpoint.tensors.files, key=lambda file: checkpoint.source.size(file) or 0)
        disk = probe.disk_speed(checkpoint.source.paths([largest])[0], room)
    seconds = token_seconds(catalog, plan, Speeds(memory, disk or ON_PAPER.disk))
    arithmetic = token_seconds(catalog, plan, Speeds(memory, float("inf")))
    return Forecast(1 / seconds, "disk" if seconds > 1.5 * arithmetic else "memory", memory, disk)
