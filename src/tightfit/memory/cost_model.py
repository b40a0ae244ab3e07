"""What a plan reads for a token, and so about how long the token takes."""

from typing import NamedTuple

from tightfit.memory.planner import MemoryPlan
from tightfit.memory.weight_map import WeightMap


class Bandwidth(NamedTuple):
    """A machine's, in bytes of weights a second."""

    memory: float
    """At which one token is multiplied by resident weights."""
    disk: float


ASSUMED_BANDWIDTH = Bandwidth(20e9, 2e9)


def streamed_bytes(weight_map: WeightMap, plan: MemoryPlan) -> int:
    return max(0, weight_map.dense_bytes - plan.resident_bytes) if plan.ring_bytes else 0


def routed_bytes(weight_map: WeightMap) -> int:
    """The experts that one token goes to."""
    return weight_map.expert_bytes * weight_map.experts_per_token // max(1, weight_map.expert_count)


def missing_bytes_per_token(weight_map: WeightMap, plan: MemoryPlan, dense: int = 0, slots: int = 0) -> int:
    """From the arena, and from a tier below that holds so many `dense` bytes and experts."""
    absent = weight_map.expert_count - max(plan.expert_slots, slots)
    return max(0, streamed_bytes(weight_map, plan) - dense) + routed_bytes(weight_map) * absent // max(
        1, weight_map.expert_count
    )


def read_bytes_per_token(weight_map: WeightMap, plan: MemoryPlan) -> int:
    return missing_bytes_per_token(weight_map, plan, *((plan.host.dense, plan.host.slots) if plan.host else ()))


def token_seconds(weight_map: WeightMap, plan: MemoryPlan, speeds: Bandwidth) -> float:
    """Always-used weights are read ahead, beside the arithmetic. Experts are read only once they are chosen.

    Routers have favourites: a cache of a quarter of granite's experts misses not 3/4 of the time, but about (3/4)^2.
    """
    streamed, arithmetic = (
        streamed_bytes(weight_map, plan),
        (weight_map.dense_bytes + routed_bytes(weight_map)) / speeds.memory,
    )
    missed = routed_bytes(weight_map) * (1 - plan.expert_slots / max(1, weight_map.expert_count)) ** 2
    waited_for = missed + plan.kv.spilled_bytes // 2
    return max(arithmetic, streamed / speeds.disk) + waited_for / speeds.disk
