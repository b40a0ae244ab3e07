"""Workers that exist only on paper, for `plan --workers`."""

import re
from collections.abc import Collection, Mapping, Sequence

from tightfit.cluster.client import DASK_BYTES, ClusterClient
from tightfit.cluster.identity import ModelName
from tightfit.cluster.link import Link
from tightfit.cluster.messages import Offer
from tightfit.errors import TightfitError, check_integer
from tightfit.memory.budget import declared_overhead
from tightfit.memory.cost_model import ASSUMED_BANDWIDTH
from tightfit.sizes import MB, parse_size

MOST_WORKERS = 1024

_COUNT = re.compile(r"\s*(\d{1,9})\s*[xX*\xd7]")
_INDEX_BYTES = 24 * MB  # enough for the largest published model's tensors


def budgets(text: str) -> list[int]:
    """Of `16x48GB`, or `2x8GB,16GB`."""
    found: list[int] = []
    for part in text.split(","):
        count, size = (int(match[1]), part[match.end() :]) if (match := _COUNT.match(part)) else (1, part)
        check_integer("The number of workers", count and len(found) + count, 1, MOST_WORKERS)
        if not size.strip() or (budget := parse_size(size)) < MB:
            raise TightfitError(f"Give the workers with their budgets, as in 3x8GB or 8GB,16GB, and not {text!r:.40}.")
        found += [budget] * count
    return found


class SimulatedWorkers(ClusterClient):
    chained, library_bytes = False, DASK_BYTES

    def __init__(self, workers: str, threads: int) -> None:
        self._budgets, self._threads = budgets(workers), threads
        super().__init__()

    async def survey(self, model: ModelName | None, but: Collection[str] = ()) -> Mapping[str, Offer | TightfitError]:
        on_hub, digits = bool(model and model.revision), len(str(len(self._budgets)))
        tables = DASK_BYTES + _INDEX_BYTES
        overhead = declared_overhead(threads=self._threads, on_hub=on_hub, remote=on_hub, tables=tables)
        names = (f"worker-{number:0{digits}}" for number in range(1, len(self._budgets) + 1))
        return {
            name: Offer(
                name=name,
                machine=name,
                budget_bytes=budget,
                overhead_bytes=overhead,
                threads=self._threads,
                speeds=ASSUMED_BANDWIDTH,
                remote=on_hub,
            )
            for name, budget in zip(names, self._budgets, strict=True)
        }

    def route(self, offers: Sequence[Offer], most_bytes: int) -> list[Link]:
        raise TightfitError("Workers on paper run nothing.")
