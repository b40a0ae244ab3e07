"""The cost model: how many bytes a plan reads for each decoded token, and about how long the token takes."""

from collections import Counter
from typing import NamedTuple

from tightfit.memory.plan import MemoryPlan
from tightfit.memory.weight_map import WeightMap


class Bandwidth(NamedTuple):
    """How fast a machine gets through weights, in bytes a second."""

    memory_bytes_per_s: float
    """In one token's matmul with resident weights."""
    disk_bytes_per_s: float


ASSUMED_BANDWIDTH = Bandwidth(memory_bytes_per_s=20e9, disk_bytes_per_s=2e9)
"""Stands in for a machine or a disk that is not measured."""

_ARITHMETIC_BYTES_PER_S = 64e9  # the weights that one thread multiplies one row by, when many rows share them


def streamed_bytes(weight_map: WeightMap, plan: MemoryPlan) -> int:
    """Returns the size of the dense weights that are not resident, which every token must bring in again."""
    if not plan.ring_bytes:
        return 0
    return max(0, weight_map.dense_bytes - plan.dense_bytes)


def routed_bytes(weight_map: WeightMap) -> int:
    """Returns the size of the experts that one token is routed to, over all layers."""
    return weight_map.expert_bytes * weight_map.experts_per_token // max(1, weight_map.expert_count)


def token_bytes_by_type(weight_map: WeightMap) -> Counter[str]:
    """Returns the size of the dense weights and the experts that one token uses, by their type."""
    totals: Counter[str] = Counter()
    for weight in weight_map.dense_weights():
        totals[weight.type] += weight.size
    for experts in weight_map.experts.values():
        for weights, count in experts.kinds:
            for weight in weights:
                totals[weight.type] += weight.size * count * experts.needs.top_k // experts.count
    return totals


def missing_bytes_per_token(
    weight_map: WeightMap, plan: MemoryPlan, host_dense_bytes: int = 0, host_expert_slots: int = 0
) -> int:
    """Returns the bytes that a token needs and that are neither in the arena nor in a host cache of the given size.

    It assumes that all experts are equally likely.
    """
    missing_dense_bytes = max(0, streamed_bytes(weight_map, plan) - host_dense_bytes)
    uncached_experts = weight_map.expert_count - max(plan.expert_slots, host_expert_slots)
    missing_expert_bytes = routed_bytes(weight_map) * uncached_experts // max(1, weight_map.expert_count)
    return missing_dense_bytes + missing_expert_bytes


def read_bytes_per_token(weight_map: WeightMap, plan: MemoryPlan) -> int:
    """Returns the bytes of weights that a token reads from the checkpoint's files."""
    if plan.host is None:
        return missing_bytes_per_token(weight_map, plan)
    return missing_bytes_per_token(
        weight_map, plan, host_dense_bytes=plan.host.dense_bytes, host_expert_slots=plan.host.slots.count
    )


def token_seconds(weight_map: WeightMap, plan: MemoryPlan, bandwidth: Bandwidth) -> float:
    """Estimates the time to decode one token of a short chat.

    Dense weights are prefetched, so their reads overlap the arithmetic. An expert is read only once the router has
    chosen it, so the token waits for that read.
    """
    compute_seconds = (weight_map.dense_bytes + routed_bytes(weight_map)) / bandwidth.memory_bytes_per_s
    streaming_seconds = streamed_bytes(weight_map, plan) / bandwidth.disk_bytes_per_s

    # Routers have favourites: with a quarter of granite's experts cached, the miss rate is not 3/4 but about (3/4)^2.
    uncached_share = 1 - plan.expert_slots / max(1, weight_map.expert_count)
    missed_expert_bytes = routed_bytes(weight_map) * uncached_share**2
    stall_seconds = missed_expert_bytes / bandwidth.disk_bytes_per_s
    return max(compute_seconds, streaming_seconds) + stall_seconds


def rows_that_hide_reads(weight_map: WeightMap, *, threads: int) -> int:
    """Returns how many answers must share a pass for their arithmetic to take as long as reading every weight."""
    read_seconds = (weight_map.dense_bytes + weight_map.expert_bytes) / ASSUMED_BANDWIDTH.disk_bytes_per_s
    return round(read_seconds / _row_seconds(weight_map, threads))


def decode_pass_seconds(weight_map: WeightMap, plan: MemoryPlan, *, rows: int, state_bytes: int, threads: int) -> float:
    """Estimates the time of a pass that decodes `rows` answers, whose `state_bytes` displace weights if they must."""
    displaced_bytes = max(0, state_bytes - plan.heap_bytes - plan.spare_bytes - plan.embedding_bytes)
    resident_bytes = max(0, plan.dense_bytes + plan.slots.bytes - displaced_bytes)
    read_bytes = max(0, weight_map.dense_bytes - resident_bytes)
    used_bytes: float = weight_map.dense_bytes
    if expert_bytes := weight_map.expert_bytes:
        used_share = 1 - (1 - routed_bytes(weight_map) / expert_bytes) ** rows
        cached_bytes = max(0, resident_bytes - weight_map.dense_bytes)
        used_bytes += used_share * expert_bytes
        read_bytes += round(used_share * max(0, expert_bytes - cached_bytes))
    return max(
        rows * _row_seconds(weight_map, threads),
        used_bytes / ASSUMED_BANDWIDTH.memory_bytes_per_s,
        read_bytes / ASSUMED_BANDWIDTH.disk_bytes_per_s,
    )


def _row_seconds(weight_map: WeightMap, threads: int) -> float:
    return (weight_map.dense_bytes + routed_bytes(weight_map)) / (threads * _ARITHMETIC_BYTES_PER_S)
