"""The benchmarks, run one at a time in the memory that the model gives up for them."""

import json
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from tightfit.engine.async_engine import AsyncEngine, QueueFullError, ShuttingDownError
from tightfit.errors import TightfitError
from tightfit.jobs.bench.job import Bench, caches, parse_contexts
from tightfit.sizes import MB, round_up
from tightfit.ui.watching import text

_POLL_SECONDS = 0.1


@dataclass
class Trial:
    """Another thread fills it in, and the event loop reads it."""

    rows: list[dict[str, Any]] = field(default_factory=list)
    began: float | None = None
    """None while answers that were running end."""
    done: float | None = None
    """The share, where it is known."""
    finished: bool = False
    abandoned: threading.Event = field(default_factory=threading.Event)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.began if self.began else 0


Measure = Callable[[Trial, list[int]], None]


class Laboratory:
    def __init__(self, engine: AsyncEngine) -> None:
        self._engine, self._occupied = engine, False

    async def run(self, measure: Measure, trial: Trial, name: str, lengths: str) -> None:
        """`name` is what the user knows `lengths` by. Cancelling this stops the measurement."""
        contexts = parse_contexts(text(name, lengths), name)
        if self._occupied:
            raise QueueFullError("A benchmark is already running. Try again when it has ended.")

        def work() -> None:
            self._check(trial)
            trial.began = time.monotonic()
            measure(trial, contexts)

        self._occupied = True
        try:
            await self._engine.run_exclusively(work)
            trial.finished = True
        finally:
            self._occupied = False
            trial.abandoned.set()

    def caches(self, trial: Trial, contexts: list[int]) -> None:
        planner = self._engine.planner
        bench, steps = Bench(planner, contexts, caches(on_gpu=planner.spec.device.gpu is not None)), 0

        def advance(coming: int) -> None:
            nonlocal steps
            self._check(trial)
            trial.done, steps = steps / bench.steps, steps + coming

        for row in bench.run(advance):
            trial.rows.append(json.loads(json.dumps(asdict(row))))  # with its keys as text, as `--json` has them

    def phase(self, trial: Trial, contexts: list[int]) -> None:
        """In a child process, since torch's memory is never given back."""
        planner, plan = self._engine.planner, self._engine.plan
        held = round_up(plan.host.overhead if plan.host else plan.peak - plan.arena, MB)
        options = {
            "contexts": ",".join(map(str, contexts)),
            "memory": max(MB, planner.budget.bytes - held),
            "threads": planner.spec.device.threads,
        }
        flags = (f"--{name}={value}" for name, value in options.items())
        status, output, errors = self._command(trial, "bench", "--phase", "--json", *flags)
        if least := re.search(r"--memory (\d+)MB", errors):
            remedy = f"That holds torch beside this server, with --context {plan.context}."
            raise planner.budget.too_small_error(int(least[1]) * MB + held, remedy)
        if status:
            cause = errors.strip().rpartition("\n")[2].removeprefix("tightfit: ")
            raise TightfitError(cause or f"The profile's process ended with status {status}.")
        trial.rows = json.loads(output)["results"]

    def _command(self, trial: Trial, *arguments: str) -> tuple[int, str, str]:
        command, pipe = [sys.executable, "-P", "-m", "tightfit", *arguments], subprocess.PIPE
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, text=True) as child:
            try:
                while True:
                    self._check(trial)
                    with suppress(subprocess.TimeoutExpired):
                        output, errors = child.communicate(timeout=_POLL_SECONDS)
                        return child.returncode, output, errors
            finally:
                child.kill()

    def _check(self, trial: Trial) -> None:
        if self._engine.is_closing:
            raise ShuttingDownError("The server is shutting down.")
        if trial.abandoned.is_set():
            raise TightfitError("The benchmark was stopped.")
