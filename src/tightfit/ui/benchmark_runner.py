"""Runs the console's benchmarks one at a time, in the memory that the model gives up for them."""

import json
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from tightfit.engine.async_engine import AsyncEngine, QueueFullError, ShuttingDownError
from tightfit.errors import TightfitError
from tightfit.jobs.bench.context_lengths import parse_contexts
from tightfit.jobs.bench.job import KVCacheBenchmark, caches_to_compare
from tightfit.sizes import MB, round_up
from tightfit.ui.handler_helpers import check_text

_POLL_SECONDS = 0.1


@dataclass
class BenchmarkState:
    """The progress and results of one benchmark. The benchmark's thread writes them, and the event loop reads them."""

    rows: list[dict[str, Any]] = field(default_factory=list)
    started_at: float | None = None
    """None while the benchmark waits for running requests to end."""
    fraction_done: float | None = None
    """None if the benchmark does not report its progress."""
    is_finished: bool = False
    cancelled: threading.Event = field(default_factory=threading.Event)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started_at if self.started_at else 0


BenchmarkFunction = Callable[[BenchmarkState, list[int]], None]
"""Measures at these context lengths, and writes the results into the state."""


class BenchmarkRunner:
    """Runs one benchmark at a time with the model unloaded. Its other public methods are the benchmarks."""

    def __init__(self, engine: AsyncEngine) -> None:
        self._engine = engine
        self._is_running = False

    async def run(
        self, benchmark: BenchmarkFunction, state: BenchmarkState, contexts_text: str, *, argument_name: str
    ) -> None:
        """Runs a benchmark at comma-separated context lengths. Cancelling this stops it.

        `argument_name` is what an error's message calls `contexts_text`.
        """
        contexts = parse_contexts(check_text(argument_name, contexts_text), argument_name)
        if self._is_running:
            raise QueueFullError("A benchmark is already running. Try again when it has ended.")

        def work() -> None:
            self._raise_if_stopped(state)
            state.started_at = time.monotonic()
            benchmark(state, contexts)

        self._is_running = True
        try:
            await self._engine.run_exclusively(work)
            state.is_finished = True
        finally:
            self._is_running = False
            state.cancelled.set()

    def compare_kv_caches(self, state: BenchmarkState, contexts: list[int]) -> None:
        """Compares the KV caches, as `tightfit bench` does."""
        planner = self._engine.planner
        bench = KVCacheBenchmark(planner, contexts, caches_to_compare(spec=planner.spec))
        finished_steps = 0

        def advance(next_steps: int) -> None:
            nonlocal finished_steps
            self._raise_if_stopped(state)
            state.fraction_done = finished_steps / bench.steps
            finished_steps += next_steps

        for row in bench.run(advance):
            state.rows.append(json.loads(json.dumps(asdict(row))))  # makes its keys strings, as `--json` has them

    def profile_phase_attention(self, state: BenchmarkState, contexts: list[int]) -> None:
        """Profiles phase attention in a child process, since torch never gives its memory back.

        The child gets what is left of the budget once the server has unloaded the model.
        """
        planner = self._engine.planner
        plan = self._engine.plan
        server_bytes = round_up(plan.host.overhead_bytes if plan.host else plan.peak_bytes - plan.arena_bytes, MB)
        arguments = [
            "bench",
            "--phase",
            "--json",
            f"--contexts={','.join(map(str, contexts))}",
            f"--memory={max(MB, planner.budget.bytes - server_bytes)}",
            f"--threads={planner.spec.device.threads}",
        ]
        status, stdout, stderr = self._run_tightfit(state, arguments)
        if minimum := re.search(r"--memory (\d+)MB", stderr):
            remedy = f"That holds torch beside this server, with --context {plan.context}."
            raise planner.budget.too_small_error(int(minimum[1]) * MB + server_bytes, remedy)
        if status:
            last_line = stderr.strip().rpartition("\n")[2]
            cause = last_line.removeprefix("tightfit: ")
            raise TightfitError(cause or f"The profile's process ended with status {status}.")
        state.rows = json.loads(stdout)["results"]

    def _run_tightfit(self, state: BenchmarkState, arguments: Sequence[str]) -> tuple[int, str, str]:
        """Returns a command's exit status, standard output and standard error. Stopping the benchmark kills it."""
        command = [sys.executable, "-P", "-m", "tightfit", *arguments]
        with subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        ) as child:
            try:
                while True:
                    self._raise_if_stopped(state)
                    with suppress(subprocess.TimeoutExpired):
                        stdout, stderr = child.communicate(timeout=_POLL_SECONDS)
                        return child.returncode, stdout, stderr
            finally:
                child.kill()

    def _raise_if_stopped(self, state: BenchmarkState) -> None:
        if self._engine.is_closing:
            raise ShuttingDownError("The server is shutting down.")
        if state.cancelled.is_set():
            raise TightfitError("The benchmark was stopped.")
