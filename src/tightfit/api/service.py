"""A model that answers many requests at once. One thread runs the scheduler, and one turns text into tokens."""

import asyncio
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from threading import Semaphore
from typing import Any, TypeVar

from tightfit.api.blueprint import Blueprint
from tightfit.api.job import Job
from tightfit.api.task import DecisionTask, Task
from tightfit.api.turn import Ask, prepare
from tightfit.api.worker import Load, Worker
from tightfit.errors import TightfitError, check_integer
from tightfit.jobs.decide.questions import Record
from tightfit.memory.planner import MemoryPlan

T = TypeVar("T")


class Busy(TightfitError):
    """Every place is taken."""


class Closing(TightfitError):
    """The service takes no more requests."""


class Service:
    """But for `__init__` and `close`, it is used on one event loop."""

    def __init__(self, name: str, blueprint: Blueprint, plan: MemoryPlan, places: int, guides: int) -> None:
        """There are `places` for answers, be they running or waiting. So many as `guides` may follow a grammar."""
        self.name, self.blueprint, self.plan, self.places = name, blueprint, plan, places
        self.closing, self._guides = False, Semaphore(guides)
        self.tasks: set[Task] = set()
        self.totals = Counter[str]()
        """Of the tasks' totals, `preemptions` and `read_bytes`."""
        self._worker, self._encoder = Worker(blueprint, plan, self.totals), ThreadPoolExecutor(1, "encoder")

    @property
    def load(self) -> Load:
        return self._worker.load

    @property
    def taken(self) -> int:
        return sum(task.places for task in self.tasks)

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
        sampling: Mapping[str, Any],
        max_tokens: int | None = None,
        *,
        cache_scope: bytes,
        n: int = 1,
        alternatives: int | None = None,
    ) -> Job:
        """`n` answers to each ask, the second with the next seed, and so on. The caller must close the job.

        `sampling` holds settings of a `Sampler`. The model has defaults for the rest. Only requests with the same
        `cache_scope` reuse each other's prompts.
        """
        self.check_room(n * len(asks))
        blueprint, context = self.blueprint, self.plan.context
        blueprint.require_head()
        sampler = blueprint.prompts.sampler(**sampling)
        for id in sampler.logit_bias:
            check_integer("A token id in logit_bias", id, 0, blueprint.decoder.vocab_size - 1)
        samplers = [replace(sampler, seed=(sampler.seed + index) % (1 << 64)) for index in range(n)]
        job = Job(self._guides, cache_scope)

        def add(ask: Ask) -> None:
            turn = prepare(blueprint.prompts, ask, context, blueprint.kv.limit)
            job.add(turn, samplers, min(max_tokens or context, context - len(turn.ids)), alternatives)

        for ask in asks:
            await self.encode(partial(add, ask))
        self._add(job)
        return job

    async def decide(self, state: object, questions: object, *, cache_scope: bytes) -> DecisionTask:
        """The caller must close the task."""
        self.check_room()
        case = await self.encode(lambda: self.blueprint.decider.case(Record.of(state, questions), self.plan.context))
        self._add(task := DecisionTask(case, self.blueprint.decoder.hidden_size, cache_scope))
        return task

    async def encode(self, work: Callable[[], T]) -> T:
        """Runs `work` on the tokenizer's thread. The plan has room to encode one text at a time."""
        return await asyncio.wrap_future(self._encoder.submit(work))

    async def alone(self, work: Callable[[], T]) -> T:
        """Runs `work` with the model's memory and tokenizer, once running answers have ended. Later requests wait."""
        future: Future[T] = Future()
        self._worker.add_chore(lambda: self._encoder.submit(work).result(), future)
        return await asyncio.wrap_future(future)

    def close(self) -> None:
        self.blueprint.checkpoint.source.cancel_requests()
        self._worker.stop()
        self._encoder.shutdown(cancel_futures=True)

    def _add(self, task: Task) -> None:
        self.check_room(task.places)
        self.tasks.add(task)
        task.on_close = partial(self._forget, task)
        self._worker.add(task)

    def _forget(self, task: Task) -> None:
        self.tasks.remove(task)
        task.on_close = lambda: None
        self.totals.update(task.totals())
