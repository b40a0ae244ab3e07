"""`tightfit plan` for a cluster."""

import json
from contextlib import AbstractContextManager, closing

from tightfit.cli.tables import table
from tightfit.cluster.client import ClusterClient
from tightfit.cluster.connect import connect
from tightfit.cluster.placement import Share, spelled
from tightfit.cluster.planner import ClusterPlanner
from tightfit.cluster.simulated import SimulatedWorkers
from tightfit.config import EngineConfig
from tightfit.engine.memory_planner import MemoryPlanner
from tightfit.errors import BudgetError, TightfitError
from tightfit.memory.cost_model import ASSUMED_BANDWIDTH, read_bytes_per_token
from tightfit.platform import process
from tightfit.sizes import format_size

_HOP_SECONDS = 0.002


def connect_or_simulate(config: EngineConfig, workers: str | None) -> AbstractContextManager[ClusterClient | None]:
    """Connects to `--cluster`, or else simulates the `--workers`."""
    if workers is None:
        return connect(config)
    if config.cluster is not None:
        raise TightfitError("--workers plans on paper, and --cluster for workers that exist. Use one of them.")
    return closing(SimulatedWorkers(workers, process.thread_count(config.threads)))


def show(model: str, planner: MemoryPlanner, as_json: bool) -> None:
    cluster_planner = planner.arena_planner
    assert isinstance(cluster_planner, ClusterPlanner)
    plan = planner.smallest_plan(planner.context())
    try:
        shares = cluster_planner.shares(plan)
    except BudgetError as error:
        print(json.dumps({"fits": False, "minimum_bytes": error.minimum_bytes}) if as_json else error)
        return
    machines = {share.offer.machine for share in shares}
    busiest = max(sum(share.seconds for share in shares if share.offer.machine == each) for each in machines)
    alone, together = 1 / sum(share.seconds + _HOP_SECONDS for share in shares), 1 / busiest
    client = planner.minimum(plan.context)
    if as_json:
        totals = {"tokens_per_s": alone, "pipelined_tokens_per_s": together, "client_minimum_bytes": client}
        workers = [_named(share) | _sizes(share) | {"seconds_per_token": share.seconds} for share in shares]
        print(json.dumps({"fits": True, "context": plan.context, **totals, "workers": workers}))
        return
    rows = [
        [*_named(share).values(), *map(format_size, _sizes(share).values()), f"{1000 * share.seconds:,.0f}"]
        for share in shares
    ]
    print(f"{model}, with a context of {plan.context:,} tokens:\n")
    print(table(["Worker", "Layers", "Budget", "Weights", "Peak, at most", "Read for a token", "ms a token"], rows))
    many = f", and {together:.3g} in all with {len(machines)} answers at once" * (len(machines) > 1)
    print(f"\nExpect {alone:.3g} tokens a second for one answer{many}.")
    if all(share.offer.speeds == ASSUMED_BANDWIDTH for share in shares):
        memory, disk = map(format_size, ASSUMED_BANDWIDTH)
        print(f"That assumes {memory}/s from memory, {disk}/s from disk, and {1000 * _HOP_SECONDS:g} ms a hop.")
    print(f"The client needs {format_size(client)}.")


def _named(share: Share) -> dict[str, str]:
    return {"name": share.offer.name, "layers": spelled(share.layers)}


def _sizes(share: Share) -> dict[str, int]:
    return {
        "budget_bytes": share.offer.budget_bytes,
        "weight_bytes": share.weight_map.dense_bytes + share.weight_map.expert_bytes,
        "peak_bytes": share.plan.peak,
        "read_bytes_per_token": read_bytes_per_token(share.weight_map, share.plan),
    }
