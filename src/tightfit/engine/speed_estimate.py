"""Estimates how fast a plan will decode, from a short probe of this machine's memory and disk."""

import math
from typing import NamedTuple

from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.engine.memory_planner import MemoryPlanner
from tightfit.formats.gguf import BLOCK_TYPES
from tightfit.memory import bandwidth_probe
from tightfit.memory.cost_model import ASSUMED_BANDWIDTH, Bandwidth, read_bytes_per_token, token_seconds
from tightfit.memory.planner import MemoryPlan
from tightfit.sizes import MB

_MIN_PROBE_BYTES = 16 * MB
# These are unpacked before they are multiplied, so the probe of 4-bit weights is nearer to their speed than bf16's.
_PACKED_TYPES = {"u2", "u3", "u4", "u5", "u6", "e2m1", *BLOCK_TYPES} - {"q8_0"}
_DISK_BOUND_SLOWDOWN = 1.5  # a plan is limited by the disk if reading makes a token take this many times as long


class SpeedEstimate(NamedTuple):
    """A plan's expected decode speed, and the bandwidths behind it. With a GPU, every field is None."""

    tokens_per_s: float | None = None
    """For one answer near the start of a text, without speculative decoding."""
    limited_by: str | None = None
    """`memory` or `disk`."""
    memory_bytes_per_s: float | None = None
    disk_bytes_per_s: float | None = None
    """None if it was not measured, because nothing streams or the weights are not on this machine."""


def estimate_speed(planner: MemoryPlanner, plan: MemoryPlan) -> SpeedEstimate:
    """Measures the bandwidths within the budget, and returns the speed that the cost model gives for them."""
    if plan.host:  # only a plan for a GPU has one
        return SpeedEstimate()
    weight_map = planner.spec.weight_map
    checkpoint = planner.spec.checkpoint
    probe_bytes = max(_MIN_PROBE_BYTES, min(planner.budget.bytes - plan.overhead_bytes, plan.arena_bytes))

    has_packed_weights = bool(weight_map.types & _PACKED_TYPES)
    memory_speed = bandwidth_probe.memory_speed(planner.spec.device, probe_bytes, has_packed_weights)
    disk_speed = None
    if read_bytes_per_token(weight_map, plan) and not checkpoint.remote_shards.bytes:
        disk_speed = _measure_disk_speed(checkpoint, probe_bytes)

    seconds = token_seconds(weight_map, plan, Bandwidth(memory_speed, disk_speed or ASSUMED_BANDWIDTH.disk_bytes_per_s))
    compute_seconds = token_seconds(weight_map, plan, Bandwidth(memory_speed, math.inf))
    return SpeedEstimate(
        tokens_per_s=1 / seconds,
        limited_by="disk" if seconds > _DISK_BOUND_SLOWDOWN * compute_seconds else "memory",
        memory_bytes_per_s=memory_speed,
        disk_bytes_per_s=disk_speed,
    )


def _measure_disk_speed(checkpoint: Checkpoint, probe_bytes: int) -> float:
    largest_shard = max(checkpoint.tensors.files, key=lambda file: checkpoint.source.size(file) or 0)
    return bandwidth_probe.disk_speed(checkpoint.source.paths([largest_shard])[0], probe_bytes)
