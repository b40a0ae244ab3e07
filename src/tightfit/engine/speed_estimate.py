"""Estimates how fast a plan will decode, from a short probe of this machine's memory and disk."""

import math
from collections import Counter
from contextlib import closing
from typing import NamedTuple

from tightfit.engine.memory_planner import MemoryPlanner
from tightfit.memory.bandwidth_probe import MatmulProbe, StreamProbe, probed_type, shares_when_both_run
from tightfit.memory.cost_model import (
    ASSUMED_BANDWIDTH,
    NO_OVERHEADS,
    Bandwidth,
    Overheads,
    matmuls_per_token,
    mean_read_bytes,
    read_bytes_per_token,
    routed_bytes,
    streamed_bytes,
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
    probe_bytes = max(_MIN_PROBE_BYTES, min(planner.budget.bytes - plan.overhead_bytes, plan.arena_bytes))

    memory_speed = _measure_memory_speed(planner, plan, probe_bytes)
    disk_speed = None
    overheads = NO_OVERHEADS
    if read_bytes_per_token(weight_map, plan) and not planner.spec.checkpoint.remote_shards.bytes:
        disk_speed, overheads = _measure_streaming(planner, plan, probe_bytes)

    bandwidth = Bandwidth(memory_speed, disk_speed or ASSUMED_BANDWIDTH.disk_bytes_per_s)
    seconds = token_seconds(weight_map, plan, bandwidth, overheads)
    compute_seconds = token_seconds(weight_map, plan, Bandwidth(memory_speed, math.inf), overheads)
    return SpeedEstimate(
        tokens_per_s=1 / seconds,
        limited_by="disk" if seconds > _DISK_BOUND_SLOWDOWN * compute_seconds else "memory",
        memory_bytes_per_s=memory_speed,
        disk_bytes_per_s=disk_speed,
    )


def _measure_memory_speed(planner: MemoryPlanner, plan: MemoryPlan, probe_bytes: int) -> float:
    """Returns the bytes a second for a token's own mix of weight types, from a probe of the commonest ones."""
    token_bytes = _bytes_by_probed_type(planner.spec.weight_map)
    timed_bytes = 0
    seconds = 0.0
    for weight_type, size_bytes in token_bytes.most_common(_MAX_PROBED_TYPES):
        with closing(_matmul_probe(planner, plan, weight_type, probe_bytes)) as matmuls:
            seconds += size_bytes / matmuls.speed()
        timed_bytes += size_bytes
        if timed_bytes >= _PROBED_SHARE * token_bytes.total():
            break
    return timed_bytes / seconds


def _measure_streaming(planner: MemoryPlanner, plan: MemoryPlan, probe_bytes: int) -> tuple[float, Overheads]:
    """Returns the disk's bytes a second with this plan's reads and threads, and what else streaming costs."""
    weight_map = planner.spec.weight_map
    source = planner.spec.checkpoint.source
    largest_shard = max(planner.spec.checkpoint.tensors.files, key=lambda file: source.size(file) or 0)
    (path,) = source.paths([largest_shard])
    ((weight_type, _),) = _bytes_by_probed_type(weight_map).most_common(1)
    ring_bytes = min(plan.lending_ring_bytes or probe_bytes, probe_bytes // 2)
    stream = StreamProbe(
        path,
        ring_bytes,
        read_bytes=mean_read_bytes(weight_map, plan),
        extra_threads=plan.extra_read_threads,
        as_experts=not streamed_bytes(weight_map, plan),
    )
    with closing(stream), closing(_matmul_probe(planner, plan, weight_type, probe_bytes - ring_bytes)) as matmuls:
        disk_speed = stream.speed()
        compute_share, disk_share = shares_when_both_run(matmuls, stream, disk_bytes_per_s=disk_speed)
        return disk_speed, Overheads(matmuls.operation_seconds(), compute_share, disk_share)


def _matmul_probe(planner: MemoryPlanner, plan: MemoryPlan, weight_type: str, probe_bytes: int) -> MatmulProbe:
    """Returns a probe whose matmuls are of this plan's mean size, since threads start and end with each."""
    weight_map = planner.spec.weight_map
    matrix_bytes = int((weight_map.dense_bytes + routed_bytes(weight_map)) / matmuls_per_token(weight_map, plan))
    return MatmulProbe(planner.spec.device, probe_bytes, weight_type, matrix_bytes=matrix_bytes)


def _bytes_by_probed_type(weight_map: WeightMap) -> Counter[str]:
    token_bytes: Counter[str] = Counter()
    for weight_type, size_bytes in token_bytes_by_type(weight_map).items():
        token_bytes[probed_type(weight_type)] += size_bytes
    return token_bytes
