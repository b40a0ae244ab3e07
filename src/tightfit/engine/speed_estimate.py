"""Estimates how fast a plan will decode, from a short probe of this machine's memory and disk."""

import math
from collections import Counter
from typing import NamedTuple

from tightfit import ops
from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.engine.memory_planner import MemoryPlanner
from tightfit.memory import bandwidth_probe
from tightfit.memory.cost_model import (
    ASSUMED_BANDWIDTH,
    Bandwidth,
    read_bytes_per_token,
    token_bytes_by_type,
    token_seconds,
)
from tightfit.memory.plan import MemoryPlan
from tightfit.memory.weight_map import WeightMap
from tightfit.sizes import MB

_MIN_PROBE_BYTES = 16 * MB
_MAX_PROBED_TYPES = 4  # a GGUF file may have a dozen, and each takes a few tenths of a second
_PROBED_SHARE = 0.9  # once the types that were timed make up this much of a token's weights, the rest are not
_DISK_BOUND_SLOWDOWN = 1.5  # a plan is limited by the disk if reading makes a token take this many times as long


class SpeedEstimate(NamedTuple):
    """A plan's expected decode speed, and the bandwidths behind it. With a GPU, every field is None."""

    tokens_per_s: float | None = None
    """For one answer near the start of a text, without speculative decoding."""
    limited_by: str | None = None
    """`disk`, or else `memory`, which includes the time to unpack quantized weights."""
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

    memory_speed = _measure_memory_speed(weight_map, planner.spec.device, probe_bytes)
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


def _measure_memory_speed(weight_map: WeightMap, device: ops.Device, probe_bytes: int) -> float:
    """Returns the bytes a second for a token's own mix of weight types, from a probe of the commonest ones."""
    token_bytes: Counter[str] = Counter()
    for weight_type, size_bytes in token_bytes_by_type(weight_map).items():
        token_bytes[bandwidth_probe.probed_type(weight_type)] += size_bytes

    timed_bytes = 0
    seconds = 0.0
    for weight_type, size_bytes in token_bytes.most_common(_MAX_PROBED_TYPES):
        seconds += size_bytes / bandwidth_probe.memory_speed(device, probe_bytes, weight_type)
        timed_bytes += size_bytes
        if timed_bytes >= _PROBED_SHARE * token_bytes.total():
            break
    return timed_bytes / seconds


def _measure_disk_speed(checkpoint: Checkpoint, probe_bytes: int) -> float:
    largest_shard = max(checkpoint.tensors.files, key=lambda file: checkpoint.source.size(file) or 0)
    return bandwidth_probe.disk_speed(checkpoint.source.paths([largest_shard])[0], probe_bytes)
