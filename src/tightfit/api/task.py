"""What the service is asked to do. A task is worked on by the engine's thread, and awaited on the event loop's."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

from tightfit.jobs.decide.case import DecisionCase, HeadRows
from tightfit.jobs.decide.questions import Decision
from tightfit.jobs.decide.scheduled import ScheduledDecision
from tightfit.runtime.request import CacheOwner, Request
from tightfit.runtime.scheduler import Scheduler


class Task(ABC):
    places, prompt_tokens, cached_tokens, generated_tokens = 1, 0, 0, 0

    def __init__(self) -> None:
        self.began = time.monotonic()
        self.first_token_seconds: float | None = None
        self.error: Exception | None = None
        self.closed = self.finished = False
        """It is finished once its caller has all that there is."""
        self.changed = asyncio.Event()
        self.on_close: Callable[[], None] = lambda: None
        self.wake_engine: Callable[[], None] = lambda: None

    def totals(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in ("prompt_tokens", "cached_tokens", "generated_tokens")}

    def close(self) -> None:
        """Gives its places back, and ends whatever is still under way."""
        self.closed = True
        self.on_close()
        self.wake_engine()

    # The rest is for the engine's thread.

    @property
    @abstractmethod
    def requests(self) -> Iterable[Request]:
        """Those that are under way."""

    @property
    @abstractmethod
    def has_news(self) -> bool: ...

    @abstractmethod
    def feed(self, scheduler: Scheduler) -> None:
        """Before each step."""

    @abstractmethod
    def collect(self, head: HeadRows) -> bool:
        """After each step. Says whether the engine's part is done."""

    def cancel(self) -> None:
        for request in self.requests:
            request.finish_reason = request.finish_reason or "cancelled"


class DecisionTask(Task):
    def __init__(self, case: DecisionCase, width: int, cache_scope: bytes) -> None:
        super().__init__()
        self._deciding = ScheduledDecision(case, width, CacheOwner.new_group(cache_scope))
        self._decision: Decision | None = None

    async def result(self) -> Decision:
        await self.changed.wait()
        if self._decision is None:
            assert self.error
            raise self.error
        self.prompt_tokens, self.finished = self._decision.input_tokens, True
        return self._decision

    @property
    def requests(self) -> Iterable[Request]:
        return self._deciding.requests

    @property
    def has_news(self) -> bool:
        return self._decision is not None

    def feed(self, scheduler: Scheduler) -> None:
        self._deciding.feed(scheduler)

    def collect(self, head: HeadRows) -> bool:
        self._deciding.collect(head)
        if self._deciding.done:
            self._decision = self._deciding.case.decision()
        return self._deciding.done
