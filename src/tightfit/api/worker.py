"""The thread that runs a service's scheduler."""

import asyncio
import logging
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from tightfit.api.blueprint import Blueprint
from tightfit.api.task import Task
from tightfit.errors import TightfitError
from tightfit.memory.planner import MemoryPlan
from tightfit.platform import process
from tightfit.runtime.model_runner import ModelRunner

_STEP_TOKENS = 256  # enough arithmetic to hide the reading of a dense model's weights

_log = logging.getLogger("tightfit")


class Load(NamedTuple):
    running: int = 0
    waiting: int = 0
    kv_bytes: int = 0
    """The part of the cache that running requests hold."""
    kept_bytes: int = 0
    """The further part that holds earlier prompts."""


class Worker:
    def __init__(self, blueprint: Blueprint, plan: MemoryPlan, totals: Counter[str]) -> None:
        """It counts `preemptions` and `read_bytes` into `totals`."""
        self._blueprint, self._plan, self._totals, self.load = blueprint, plan, totals, Load()
        self._arrivals: deque[Task] = deque()
        self._chores: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._active: list[Task] = []
        self._wake, self._stopped = threading.Event(), False
        self._open()
        self._thread = threading.Thread(target=self._work, name="engine", daemon=True)
        self._thread.start()

    def add(self, task: Task) -> None:
        self._loop, task.wake_engine = asyncio.get_running_loop(), self._wake.set
        self._arrivals.append(task)
        self._wake.set()

    def add_chore(self, work: Callable[[], Any], future: Future[Any]) -> None:
        self._chores.append((work, future))
        self._wake.set()

    def stop(self) -> None:
        """After the step that is under way."""
        self._stopped = True
        self._wake.set()
        self._thread.join()

    def _open(self) -> None:
        weight_map, plan = self._blueprint.weight_map, self._plan
        sparsity = weight_map.sparsity if plan.expert_slots < weight_map.expert_count else 1
        with ExitStack() as opened:
            self._runner, self._scheduler = self._blueprint.engine(plan, opened, _STEP_TOKENS * max(1, sparsity // 4))
            self._owned = opened.pop_all()
        if self._blueprint.budget.is_explicit and isinstance(self._runner, ModelRunner):
            self._runner.store.touch_pages()
        self._ready, self._counted = True, Counter[str]()

    def _close(self) -> None:
        if self._ready:
            self._ready = False
            self._scheduler.block_manager.clear()
            self._owned.close()

    def _work(self) -> None:
        while not self._stopped:
            self._wake.clear()
            try:
                worked = self._turn()
            except Exception as error:
                self._fail(error)
                worked = True
            self._count()
            if not self._collect() and not worked:
                self._wake.wait()
        self._close()

    def _turn(self) -> bool:
        if self._chores and not self._active:
            self._run_chore(*self._chores.popleft())
            return True
        while self._arrivals and not self._chores:
            self._active.append(self._arrivals.popleft())
        if self._active and not self._ready:
            self._open()
        for task in self._active:
            with _failing_alone(task):
                if task.closed:
                    task.cancel()
                else:
                    task.feed(self._scheduler)
        return self._scheduler.step()

    def _run_chore(self, work: Callable[[], Any], future: Future[Any]) -> None:
        if not future.set_running_or_notify_cancel():
            return
        self._close()
        process.return_freed_memory()
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)
        if not self._chores:
            self._open()

    def _fail(self, error: Exception) -> None:
        """Handles an error of the engine's own, outside any batch. Tasks that only waited are none the worse."""
        _log_error(error)
        running = set(self._scheduler.running)
        hit = [task for task in self._active if running.intersection(task.requests)]
        for task in hit or self._active:
            task.error = error

    def _count(self) -> None:
        scheduler, capacity = self._scheduler, self._plan.capacity
        counted = Counter(preemptions=scheduler.preemptions, read_bytes=self._runner.io_counters().bytes_read)
        self._totals.update(counted - self._counted)
        self._counted = counted
        held, every = (
            self._plan.kv_bytes * scheduler.block_manager.pages(kept) // capacity.pages for kept in (False, True)
        )
        self.load = Load(len(scheduler.running), len(scheduler.waiting), held, every - held)

    def _collect(self) -> bool:
        """Says whether any task has ended."""
        before, self._active = self._active, []
        for task in before:
            with _failing_alone(task):
                if task.closed or task.error or task.collect(self._runner.head_rows):
                    task.cancel()
                else:
                    self._active.append(task)
        if (changed := [task for task in before if task.has_news or task.error]) and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(_notify, changed)
        return len(self._active) < len(before)


@contextmanager
def _failing_alone(task: Task) -> Iterator[None]:
    """Makes an error in the block the end of `task`, and of no other."""
    try:
        yield
    except Exception as error:
        _log_error(error)
        task.error = error
        task.cancel()


def _log_error(error: Exception) -> None:
    _log.error("%s", error, exc_info=None if isinstance(error, TightfitError) else error)


def _notify(tasks: list[Task]) -> None:
    for task in tasks:
        task.changed.set()
