"""`tightfit plan` for a cluster: prints which layers each worker would get, and the speed to expect."""

import json
from contextlib import AbstractContextManager, closing

from tightfit.cli.tables import format_table
from tightfit.cluster.client import ClusterClient
from tightfit.cluster.connect import connect
from tightfit.cluster.dry_run_workers import SimulatedWorkers
from tightfit.cluster.placement import StageAssignment, format_layers
from tightfit.cluster.planner import ClusterPlanner
from tightfit.config import EngineConfig
from tightfit.engine.memory_planner import MemoryPlanner
from tightfit.errors import BudgetError, TightfitError
from tightfit.memory.cost_model import ASSUMED_BANDWIDTH, read_bytes_per_token
from tightfit.platform import process
from tightfit.sizes import format_size

_HOP_SECONDS = 0.002
_HEADING = ("Worker", "Layers", "Budget", "Weights", "Peak, at most", "Read for a token", "ms a token")


def connect_or_simulate(config: EngineConfig, workers: str | None) -> AbstractContextManager[ClusterClient | None]:
    """Connects to `--cluster`, or else simulates the `--workers`."""
    if workers is None:
        return connect(config)
    if config.cluster is not None:
        raise TightfitError("--workers plans on paper, and --cluster for workers that exist. Use one of them.")
    return closing(SimulatedWorkers(workers, process.thread_count(config.threads)))


def print_placement(model: str, planner: MemoryPlanner, *, as_json: bool) -> None:
    """Prints each worker's layers and memory, or else the memory that the cluster lacks."""
    cluster_planner = planner.arena_planner
    assert isinstance(cluster_planner, ClusterPlanner)
    plan = planner.smallest_plan(planner.context())
    try:
        stages = cluster_planner.assign_stages(plan)
    except BudgetError as error:
        print(json.dumps({"fits": False, "minimum_bytes": error.minimum_bytes}) if as_json else error)
        return

    # One sequence waits for every stage in turn. Many at once wait only for the busiest machine.
    machines = {stage.node.machine for stage in stages}
    machine_seconds = [
        sum(stage.seconds_per_token for stage in stages if stage.node.machine == machine) for machine in machines
    ]
    tokens_per_s = 1 / sum(stage.seconds_per_token + _HOP_SECONDS for stage in stages)
    pipelined_tokens_per_s = 1 / max(machine_seconds)
    client_bytes = planner.minimum(plan.context)

    if as_json:
        workers = [
            _identity(stage) | _sizes(stage) | {"seconds_per_token": stage.seconds_per_token} for stage in stages
        ]
        summary = {
            "fits": True,
            "context": plan.context,
            "tokens_per_s": tokens_per_s,
            "pipelined_tokens_per_s": pipelined_tokens_per_s,
            "client_minimum_bytes": client_bytes,
            "workers": workers,
        }
        print(json.dumps(summary))
        return

    print(f"{model}, with a context of {plan.context:,} tokens:\n")
    print(format_table(_HEADING, [_table_row(stage) for stage in stages]))
    speed = f"Expect {tokens_per_s:.3g} tokens a second for one answer"
    if len(machines) > 1:
        speed += f", and {pipelined_tokens_per_s:.3g} in all with {len(machines)} answers at once"
    print(f"\n{speed}.")
    if all(stage.node.bandwidth == ASSUMED_BANDWIDTH for stage in stages):
        memory, disk = map(format_size, ASSUMED_BANDWIDTH)
        print(f"That assumes {memory}/s from memory, {disk}/s from disk, and {1000 * _HOP_SECONDS:g} ms a hop.")
    print(f"The client needs {format_size(client_bytes)}.")


def _table_row(stage: StageAssignment) -> list[str]:
    sizes = [format_size(size) for size in _sizes(stage).values()]
    return [*_identity(stage).values(), *sizes, f"{1000 * stage.seconds_per_token:,.0f}"]


def _identity(stage: StageAssignment) -> dict[str, str]:
    return {"name": stage.node.name, "layers": format_layers(stage.layers)}


def _sizes(stage: StageAssignment) -> dict[str, int]:
    return {
        "budget_bytes": stage.node.budget_bytes,
        "weight_bytes": stage.weight_map.dense_bytes + stage.weight_map.expert_bytes,
        "peak_bytes": stage.plan.peak_bytes,
        "read_bytes_per_token": read_bytes_per_token(stage.weight_map, stage.plan),
    }
