"""How fast a plan will decode, from a short probe of this machine."""

from typing import NamedTuple

from tightfit.engine.memory_planner import MemoryPlanner
from tightfit.memory import bandwidth_probe
from tightfit.memory.cost_model import ASSUMED_BANDWIDTH, Bandwidth, read_bytes_per_token, token_seconds
from tightfit.memory.planner import MemoryPlan
from tightfit.sizes import MB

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


def forecast(planner: MemoryPlanner, plan: MemoryPlan) -> Forecast:
    if plan.host:
        return Forecast()
    weight_map, checkpoint = planner.spec.weight_map, planner.spec.checkpoint
    room = max(_LEAST_ROOM, min(planner.budget.bytes - plan.overhead, plan.arena))
    memory, disk = (
        bandwidth_probe.memory_speed(planner.spec.device, room, bool(weight_map.types & {"u4", "e2m1"})),
        None,
    )
    if read_bytes_per_token(weight_map, plan) and not checkpoint.remote_shards.bytes:
        largest = max(checkpoint.tensors.files, key=lambda file: checkpoint.source.size(file) or 0)
        disk = bandwidth_probe.disk_speed(checkpoint.source.paths([largest])[0], room)
    seconds = token_seconds(weight_map, plan, Bandwidth(memory, disk or ASSUMED_BANDWIDTH.disk))
    arithmetic = token_seconds(weight_map, plan, Bandwidth(memory, float("inf")))
    return Forecast(1 / seconds, "disk" if seconds > 1.5 * arithmetic else "memory", memory, disk)
