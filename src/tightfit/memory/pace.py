"""What a plan reads for a token, and so about how long the token takes."""

from typing import NamedTuple

from tightfit.memory.catalog import Catalog
from tightfit.memory.plan import Plan


class Speeds(NamedTuple):
    """A machine's, in bytes of weights a second."""

    memory: float
    """At which one token is multiplied by resident weights."""
    disk: float


ON_PAPER = Speeds(20e9, 2e9)


def streamed_bytes(catalog: Catalog, plan: Plan) -> int:
    return max(0, catalog.dense_bytes - plan.pinned) if plan.ring else 0


def routed_bytes(catalog: Catalog) -> int:
    """The experts that one token goes to."""
    return catalog.expert_bytes * catalog.experts_per_token // max(1, catalog.expert_count)


def missing_bytes_per_token(catalog: Catalog, plan: Plan, dense: int = 0, slots: int = 0) -> int:
    """From the arena, and from a tier below that holds so many `dense` bytes and experts."""
    absent = catalog.expert_count - max(plan.slots, slots)
    return max(0, streamed_bytes(catalog, plan) - dense) + routed_bytes(catalog) * absent // max(
        1, catalog.expert_count
    )


def read_bytes_per_token(catalog: Catalog, plan: Plan) -> int:
    return missing_bytes_per_token(catalog, plan, *((plan.host.dense, plan.host.slots) if plan.host else ()))


def token_seconds(catalog: Catalog, plan: Plan, speeds: Speeds) -> float:
    """Always-used weights are read ahead, beside the arithmetic. Experts are read only once they are chosen.

    Routers have favourites: a cache of a quarter of granite's experts misses not 3/4 of the time, but about (3/4)^2.
    """
    streamed, arithmetic = streamed_bytes(catalog, plan), (catalog.dense_bytes + routed_bytes(catalog)) / speeds.memory
    missed = routed_bytes(catalog) * (1 - plan.slots / max(1, catalog.expert_count)) ** 2
    waited_for = missed + plan.kv.spilled_bytes // 2
    return max(arithmetic, streamed / speeds.disk) + waited_for / speeds.disk
