"""A model that answers many requests at once. One thread runs the scheduler, and one turns text into tokens."""

import asyncio
import logging
import threading
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

from tightfit.api.blueprint import Blueprint
from tightfit.api.job import BACKLOG, Choice, Job
from tightfit.api.turn import Ask, prepare
from tightfit.base import process
from tightfit.base.errors import TightfitError, whole_number
from tightfit.engine.sampling import Sampler
from tightfit.engine.scheduler import Scheduler
from tightfit.memory.plan import Plan

T = TypeVar("T")

_STEP_TOKENS = 256  # enough arithmetic to hide the reading of a dense model's weights

_log = logging.getLogger("tightfit")


class Busy(TightfitError):
    """Every place is taken."""


class Closing(TightfitError):
    """The service takes no more requests."""


class Load(NamedTuple):
    running: int = 0
    waiting: int = 0
    kv_bytes: int = 0
    """The part of the cache that running requests hold."""
    kept_bytes: int = 0
    """The further part that holds earlier prompts."""


class Service:
    """But for `__init__` and `close`, it is used on one event loop."""

    def __init__(self, name: str, blueprint: Blueprint, plan: Plan, places: int) -> None:
        """There are `places` for answers, be they running or waiting."""
        self.name, self.blueprint, self.plan, self.places = name, blueprint, plan, places
        self.closing = False
        self.jobs: set[Job] = set()
        self.load = Load()
        self.totals = Counter[str]()
        """Of `prompt_tokens`, `cached_tokens`, `generated_tokens`, `preemptions` and `read_bytes`."""
        self._arrivals: deque[Job] = deque()
        self._chores: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._active: dict[Choice, Job] = {}
        self._wake, self._stopped = threading.Event(), False
        self._open()
        self._encoder = ThreadPoolExecutor(1, "encoder")
        self._thread = threading.Thread(target=self._work, name="engine", daemon=True)
        self._thread.start()

    @property
    def taken(self) -> int:
        return sum(len(job.choices) for job in self.jobs)

    def check_room(self, answers: int = 1) -> None:
        if self.closing:
            raise Closing("The server is shutting down.")
        if answers > self.places:
            raise TightfitError(f"That asks for {answers} answers, and this server has places for {self.places}.")
        if self.taken + answers > self.places:
            raise Busy(f"The queue is full: {self.taken} answers are running or waiting. Try again shortly.")

    async def start(
        self,
        asks: Sequence[Ask],
        sampler: Sampler,
        max_tokens: int | None = None,
        *,
        n: int = 1,
        alternatives: int | None = None,
        ignore_eos: bool = False,
    ) -> Job:
        """`n` answers to each ask, the second with the next seed, and so on. The caller must close the job."""
        self.check_room(n * len(asks))
        blueprint, context = self.blueprint, self.plan.context
        for id in sampler.logit_bias:
            whole_number("A token id in logit_bias", id, 0, blueprint.network.vocabulary - 1)
        samplers = [replace(sampler, seed=(sampler.seed + index) % (1 << 64)) for index in range(n)]
        job = Job(self._wake.set, self._forget)

        def add(ask: Ask) -> None:
            turn = prepare(blueprint.prompts, ask, context, blueprint.kv.limit)
            turn = turn._replace(stop_ids=set()) if ignore_eos and not turn.guide else turn
            job.add(turn, samplers, min(max_tokens or context, context - len(turn.ids)), alternatives)

        for ask in asks:
            await self.encode(partial(add, ask))
        self.check_room(len(job.choices))
        self._loop = asyncio.get_running_loop()
        self.jobs.add(job)
        self._arrivals.append(job)
        self._wake.set()
        return job

    async def encode(self, work: Callable[[], T]) -> T:
        """Runs `work` on the tokenizer's thread. The plan has room to encode one text at a time."""
        return await asyncio.wrap_future(self._encoder.submit(work))

    async def alone(self, work: Callable[[], T]) -> T:
        """Runs `work` with the model's memory, once running answers have ended. Later requests wait for it."""
        future: Future[T] = Future()
        self._chores.append((work, future))
        self._wake.set()
        return await asyncio.wrap_future(future)

    def close(self) -> None:
        """After the step that is under way."""
        self._stopped = True
        self._wake.set()
        self._encoder.shutdown(cancel_futures=True)
        self._thread.join()

    def _forget(self, job: Job) -> None:
        if job in self.jobs:
            self.jobs.remove(job)
            self.totals.update(
                prompt_tokens=job.prompt_tokens, cached_tokens=job.cached_tokens, generated_tokens=job.generated_tokens
            )

    # The rest runs on the engine's thread.

    def _open(self) -> None:
        catalog, plan = self.blueprint.catalog, self.plan
        stage = self.blueprint.stage(plan)
        if self.blueprint.budget.given:
            stage.store.claim()
        sparsity = catalog.expert_count // catalog.experts_per_token if plan.slots < catalog.expert_count else 1
        self._store, self._scheduler = stage.store, Scheduler(stage, _STEP_TOKENS * max(1, sparsity // 4))
        self._ready, self._counted = True, Counter[str]()

    def _work(self) -> None:
        while not self._stopped:
            self._wake.clear()
            try:
                worked = self._turn()
            except Exception as error:
                _log.error("%s", error, exc_info=not isinstance(error, TightfitError))
                self._fail(error)
                worked = True
            self._report()
            if not worked:
                self._wake.wait()
        self._store.close()

    def _turn(self) -> bool:
        if self._chores and not self._active:
            self._run_chore(*self._chores.popleft())
            return True
        while self._arrivals and not self._chores:
            job = self._arrivals.popleft()
            self._active.update(dict.fromkeys(job.choices, job))
            if not self._ready:
                self._open()
            for choice in job.choices:
                self._scheduler.add(choice.request)
        for choice, job in self._active.items():
            choice.request.paused = job.backlog > BACKLOG
        return self._scheduler.step() or any(choice.request.finish_reason for choice in self._active)

    def _run_chore(self, work: Callable[[], T], future: Future[T]) -> None:
        if not future.set_running_or_notify_cancel():
            return
        if self._ready:
            self._ready = False
            self._scheduler.sequences.clear()
            self._store.close()
        process.return_freed_memory()
        try:
            future.set_result(self._encoder.submit(work).result())
        except Exception as error:
            future.set_exception(error)
        if not self._chores:
            self._open()

    def _fail(self, error: Exception) -> None:
        """Requests that only waited are none the worse for a failed step."""
        waiting = set(self._scheduler.waiting if self._scheduler.running else ())
        for choice, job in self._active.items():
            if choice.request not in waiting and not choice.request.finish_reason:
                job.error, choice.request.finish_reason = error, "cancelled"

    def _report(self) -> None:
        """Counts come first, so that whoever sees an answer end sees them too."""
        scheduler, capacity = self._scheduler, self.plan.capacity
        counted = Counter(preemptions=scheduler.preemptions, read_bytes=self._store.reader.bytes_read)
        self.totals.update(counted - self._counted)
        self._counted = counted
        held, every = (self.plan.kept * scheduler.sequences.pages(kept) // capacity.pages for kept in (False, True))
        self.load = Load(len(scheduler.running), len(scheduler.waiting), held, every - held)

        changed = set[Job]()
        for choice, job in list(self._active.items()):
            if reason := choice.request.finish_reason:
                del self._active[choice]
                job.error = job.error or choice.error
                if reason != "cancelled":
                    choice.finish()
                choice.release()
            if job.backlog or job.error:
                changed.add(job)
        if changed and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(_notify, changed)


def _notify(jobs: set[Job]) -> None:
    for job in jobs:
        job.changed.set()
