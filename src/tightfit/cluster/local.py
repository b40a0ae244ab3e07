"""`--cluster local:N`: a head in this process, and workers that end with it."""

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
from tightfit.cluster.simulated import MOST_WORKERS, budgets
from tightfit.cluster.workers import Workers
from tightfit.errors import TightfitError, check_integer
from tightfit.memory.budget import Budget, attainable
from tightfit.platform.folders import temporary_directory
from tightfit.sizes import MB, format_size, parse_size

_CLIENT_BYTES = 200 * MB  # a client with its tokenizer and the head

_log = logging.getLogger("tightfit")


def _within_headroom(asked: list[int]) -> list[int]:
    """Scales the workers' budgets down if together they pass what the machine or its container has left.

    No worker could tell this by itself, since they all start before any takes its share.
    """
    limit = attainable(whole_process=True)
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


class LocalWorkers(Workers):
    library_bytes = Workers.library_bytes + 16 * MB

    def __init__(self, workers: str, memory: int | str | None, disk: int | str | None, threads: int | None) -> None:
        if re.fullmatch(r"\s*\d{1,9}\s*", workers):
            count = check_integer("The number of workers", int(workers), 1, MOST_WORKERS)
            shared = Budget(None, whole_process=True).bytes // count
            asked = [shared if memory is None else parse_size(memory)] * count
        else:
            asked = budgets(workers or "none")
        self._budgets = _within_headroom(asked)
        self._flags = [] if disk is None else ["--disk", str(parse_size(disk))]
        self._flags += [] if threads is None else ["--threads", str(threads)]
        self._owned, self._head = ExitStack(), AsyncExitStack()
        self._secret = Path(self._owned.enter_context(temporary_directory()), "cluster.pem")
        # In a process of its own, since the library would stay in this one's budget.
        made = run(self._command("init"), env=self._environment, capture_output=True, text=True)
        if made.returncode:
            raise TightfitError(made.stderr.strip().removeprefix("tightfit: "))
        super().__init__("127.0.0.1", self._secret)

    def close(self) -> None:
        self._owned.close()
        super().close()

    @property
    def _environment(self) -> dict[str, str]:
        return os.environ | {secret.VARIABLE: str(self._secret)}

    def _command(self, *arguments: str) -> list[str]:
        return [sys.executable, "-P", "-m", "tightfit", "cluster", *arguments]

    async def _start(self) -> None:
        scheduler = await self._head.enter_async_context(daemons.head("127.0.0.1", 0, self._security))
        self.head = scheduler.address
        started = [self._spawn(number, budget) for number, budget in enumerate(self._budgets, 1)]
        while len(scheduler.workers) < len(started):
            for process, log in started:
                if process.poll() is not None:
                    log.seek(0)
                    reason = log.read().strip().removeprefix("tightfit: ") or f"Its status was {process.returncode}."
                    raise TightfitError(f"A local worker did not start. {reason}")
            await asyncio.sleep(0.02)
        await super()._start()

    def _spawn(self, number: int, budget: int) -> tuple[Popen[bytes], IO[str]]:
        flags = ["--name", f"worker-{number}", "--memory", str(budget), "--until-input-ends", *self._flags]
        log = self._owned.enter_context(TemporaryFile("w+", dir=self._secret.parent))  # noqa: SIM115
        command = self._command("join", self.head, *flags)
        # In a session of its own, so that Ctrl-C stops an answer and not the workers.
        process = Popen(command, stdin=PIPE, stdout=log, stderr=log, env=self._environment, start_new_session=True)
        self._owned.enter_context(process)
        self._owned.callback(process.kill)
        return process, log

    async def _stop(self) -> None:
        await super()._stop()
        await self._head.aclose()
