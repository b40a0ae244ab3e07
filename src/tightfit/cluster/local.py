"""The cluster that `--cluster local:N` starts: a head in this process, and worker processes that end with it."""

import asyncio
import logging
import os
import re
import sys
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path
from subprocess import PIPE, Popen, run
from tempfile import TemporaryFile
from typing import IO

from tightfit.cluster import daemons, secret
from tightfit.cluster.dask_transport import DaskClusterClient
from tightfit.cluster.dry_run_workers import MAX_WORKERS, parse_budgets
from tightfit.cluster.startup_log import STARTUP_LOG
from tightfit.errors import TightfitError, check_integer
from tightfit.memory.budget import Budget, max_attainable_budget
from tightfit.platform.folders import temporary_directory
from tightfit.sizes import MB, format_size, parse_size

_CLIENT_BYTES = 200 * MB  # a client with its tokenizer and the head
_START_POLL_SECONDS = 0.02

_log = logging.getLogger("tightfit")


def _within_headroom(asked: list[int]) -> list[int]:
    """Scales the workers' budgets down if together they exceed what the machine or its container has left.

    No worker could tell this by itself, since they all start before any takes its share.
    """
    limit = max_attainable_budget(whole_process=True)
    for_workers = max(limit.bytes - _CLIENT_BYTES, limit.bytes // 2)
    if sum(asked) <= for_workers:
        return asked
    _log.warning(
        "This %s has only %s of memory left for the workers, so they share that, and not %s.",
        limit.limited_by,
        format_size(for_workers),
        format_size(sum(asked)),
    )
    return [budget * for_workers // sum(asked) for budget in asked]


def _requested_budgets(workers: str, memory: int | str | None) -> list[int]:
    """Returns a budget for each worker. With only a count, each gets `memory`, or a share of what is available."""
    if not re.fullmatch(r"\s*\d{1,9}\s*", workers):
        return parse_budgets(workers or "none")
    count = check_integer("The number of workers", int(workers), 1, MAX_WORKERS)
    equal_share = Budget(None, whole_process=True).bytes // count
    return [equal_share if memory is None else parse_size(memory)] * count


def _cluster_command(*arguments: str) -> list[str]:
    return [sys.executable, "-P", "-m", "tightfit", "cluster", *arguments]


class LocalClusterClient(DaskClusterClient):
    """A client that starts its own head and workers on loopback, with a temporary secret."""

    library_bytes = DaskClusterClient.library_bytes + 16 * MB  # the head runs in this process

    def __init__(self, workers: str, *, memory: int | str | None, disk: int | str | None, threads: int | None) -> None:
        """`workers` is the text after `local:`, which is a count or a list of budgets. The rest apply to each one."""
        self._budgets = _within_headroom(_requested_budgets(workers, memory))
        STARTUP_LOG.info("starting workers on this machine, with %s.", ", ".join(map(format_size, self._budgets)))
        self._worker_flags = []
        if disk is not None:
            self._worker_flags += ["--disk", str(parse_size(disk))]
        if threads is not None:
            self._worker_flags += ["--threads", str(threads)]
        self._resources = ExitStack()
        self._head_context = AsyncExitStack()

        self._secret_path = Path(self._resources.enter_context(temporary_directory()), "cluster.pem")
        # Another process writes the secret, since importing `cryptography` here would count against this budget.
        init = run(_cluster_command("init"), env=self._environment, capture_output=True, text=True)
        if init.returncode:
            raise TightfitError(init.stderr.strip().removeprefix("tightfit: "))
        super().__init__("127.0.0.1", self._secret_path)

    def close(self) -> None:
        self._resources.close()
        super().close()

    @property
    def _environment(self) -> dict[str, str]:
        return os.environ | {secret.PATH_VARIABLE: str(self._secret_path)}

    async def _start(self) -> None:
        head = daemons.run_head(host="127.0.0.1", port=0, security=self._security)
        scheduler = await self._head_context.enter_async_context(head)
        self.head = scheduler.address
        started = [self._spawn_worker(number, budget) for number, budget in enumerate(self._budgets, 1)]
        while len(scheduler.workers) < len(started):
            for process, log in started:
                if process.poll() is not None:
                    log.seek(0)
                    reason = log.read().strip().removeprefix("tightfit: ") or f"Its status was {process.returncode}."
                    raise TightfitError(f"A local worker did not start. {reason}")
            await asyncio.sleep(_START_POLL_SECONDS)
        await super()._start()

    def _spawn_worker(self, number: int, budget: int) -> tuple[Popen[bytes], IO[str]]:
        """Starts a worker, and returns it with its log. It exits when this process closes its stdin, or dies."""
        flags = ["--name", f"worker-{number}", "--memory", str(budget), "--until-input-ends", *self._worker_flags]
        log = self._resources.enter_context(TemporaryFile("w+", dir=self._secret_path.parent))  # noqa: SIM115
        command = _cluster_command("join", self.head, *flags)
        # It gets its own process session, so that Ctrl-C stops an answer and not the workers.
        process = Popen(command, stdin=PIPE, stdout=log, stderr=log, env=self._environment, start_new_session=True)
        self._resources.enter_context(process)
        self._resources.callback(process.kill)
        return process, log

    async def _stop(self) -> None:
        await super()._stop()
        await self._head_context.aclose()
