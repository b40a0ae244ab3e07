"""Simulated workers, on which `plan --workers` places layers without any cluster."""

import re
from collections.abc import Collection, Sequence

from tightfit.cluster.client import DASK_BYTES, ClusterClient, Discovery
from tightfit.cluster.fingerprints import ModelName
from tightfit.cluster.messages import NodeInfo
from tightfit.cluster.node_connection import Transport
from tightfit.errors import TightfitError, check_integer
from tightfit.memory.budget import declared_overhead
from tightfit.memory.cost_model import ASSUMED_BANDWIDTH
from tightfit.sizes import MB, parse_size

MAX_WORKERS = 1024

_COUNT_PREFIX = re.compile(r"\s*(\d{1,9})\s*[xX*\xd7]")
_INDEX_BYTES = 24 * MB  # enough for the largest published model's tensors


def parse_budgets(text: str) -> list[int]:
    """Returns one budget for each worker in a list such as `16x48GB` or `2x8GB,16GB`."""
    budgets: list[int] = []
    for entry in text.split(","):
        match = _COUNT_PREFIX.match(entry)
        count = int(match[1]) if match else 1
        size = entry[match.end() :] if match else entry
        total = len(budgets) + count if count else 0  # a count of 0 is refused wherever it stands
        check_integer("The number of workers", total, 1, MAX_WORKERS)
        budget = parse_size(size) if size.strip() else 0
        if budget < MB:
            raise TightfitError(f"Give the workers with their budgets, as in 3x8GB or 8GB,16GB, and not {text!r:.40}.")
        budgets += [budget] * count
    return budgets


class SimulatedWorkers(ClusterClient):
    """A client whose workers do not exist. Each is described as a machine of its own, with assumed speeds."""

    is_relay_chain = False
    library_bytes = DASK_BYTES

    def __init__(self, workers: str, threads: int) -> None:
        self._budgets = parse_budgets(workers)
        self._threads = threads
        super().__init__()

    async def discover(self, model: ModelName | None, exclude: Collection[str] = ()) -> Discovery:
        on_hub = bool(model and model.revision)
        table_bytes = DASK_BYTES + _INDEX_BYTES
        overhead_bytes = declared_overhead(threads=self._threads, on_hub=on_hub, remote=on_hub, tables=table_bytes)
        digits = len(str(len(self._budgets)))
        nodes = {}
        for number, budget in enumerate(self._budgets, 1):
            name = f"worker-{number:0{digits}}"
            nodes[name] = NodeInfo(
                name=name,
                machine=name,
                budget_bytes=budget,
                overhead_bytes=overhead_bytes,
                threads=self._threads,
                bandwidth=ASSUMED_BANDWIDTH,
                remote=on_hub,
            )
        return nodes

    def transports(self, nodes: Sequence[NodeInfo], max_response_bytes: int) -> list[Transport]:
        raise TightfitError("Simulated workers cannot run a model. Use --cluster for that.")
