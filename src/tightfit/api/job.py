"""The task of answering: tokens are chosen on the engine's thread, and taken as events on the event loop's."""

import time
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import replace
from threading import Semaphore
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tightfit.api.task import Task
from tightfit.api.turn import Turn
from tightfit.errors import TightfitError
from tightfit.jobs.decide.case import HeadRows
from tightfit.runtime.block_manager import shareable_marks
from tightfit.runtime.request import CacheOwner, Request
from tightfit.runtime.sampler import Sampler, TokenLogprobs, token_logprobs
from tightfit.runtime.scheduler import Scheduler
from tightfit.text.grammar import GrammarMatcher
from tightfit.text.output_parser import OutputDelta

_BACKLOG = 64  # events that may wait to be taken, before their job is paused


class Event(NamedTuple):
    """A token of an answer, its end, or both."""

    choice: int
    delta: OutputDelta
    odds: TokenLogprobs | None = None
    finish_reason: str | None = None
    """`stop`, `length` or `tool_calls`."""


class Choice:
    """One answer."""

    def __init__(
        self, index: int, turn: Turn, sampler: Sampler, max_tokens: int, alternatives: int | None, events: deque[Event]
    ) -> None:
        """With a number of `alternatives`, each token comes with its odds."""
        self.request = Request(
            turn.ids, max_tokens, self._choose, turn.stop_ids, use_prefix_cache=True, system_tokens=turn.system
        )
        self.request.snapshot_lengths = shareable_marks(turn.marks, len(turn.ids))
        self.request.sampler = sampler
        self.reader, self.tokens = turn.reader(), 0
        self._index, self._sampler, self._alternatives, self._events = index, sampler, alternatives, events
        self._new_guide = turn.guide
        self._guide: GrammarMatcher | None = None
        self._permits: Semaphore | None = None

    def may_run(self, guides: Semaphore) -> bool:
        """A grammar takes megabytes, so an answer that follows one first needs one of the `guides`."""
        if self._new_guide and not self._permits and guides.acquire(blocking=False):
            self._permits = guides
        return bool(self._permits or not self._new_guide)

    def _choose(self, logits: NDArray[np.float32], history: Sequence[int], prompt_tokens: int) -> int:
        own = None if self._alternatives is None else logits.copy()
        if self._new_guide:
            self._guide = self._guide or self._new_guide()
            self._guide.apply_mask(logits)
        token = self._sampler(logits, history, prompt_tokens)
        if token in self.request.stop_ids:
            return token
        if self._guide:
            self._guide.accept_token(token)
        self.tokens += 1
        chances = None if own is None else token_logprobs(own, token, self._alternatives or 0)
        self._events.append(Event(self._index, self.reader.add(token), chances))
        if self.reader.stopped:
            self.request.finish_reason = "stop"
        return token

    def finish(self) -> None:
        delta, reason = self.reader.finish(), self.request.finish_reason
        reason = "stop" if self.reader.stopped else reason
        reason = "tool_calls" if self.reader.called and reason == "stop" else reason
        self._events.append(Event(self._index, delta, finish_reason=reason))

    def release(self) -> None:
        """Lets go of the grammar's memory, and breaks the cycle through the request."""
        if self._permits:
            self._permits.release()
        self._guide = self._new_guide = self._permits = self.request.choose = None


class Job(Task):
    """An asynchronous iterator of lists of events."""

    def __init__(self, guides: Semaphore, cache_scope: bytes) -> None:
        super().__init__()
        self._owner = CacheOwner.new_group(cache_scope)
        self._guides = guides
        self.choices: list[Choice] = []
        self._prompts: list[Request] = []  # the first request for each
        self._events: deque[Event] = deque()
        self._under_way: list[Choice] | None = None
        self._ended = 0

    def add(self, turn: Turn, samplers: Sequence[Sampler], max_tokens: int, alternatives: int | None) -> None:
        """An answer to `turn` from each sampler."""
        for sampler in samplers:
            if sampler.min_tokens and turn.guide:
                raise TightfitError("min_tokens cannot be kept under a schema or a forced tool, which decide the end.")
            sampler = replace(sampler, banned=[*sampler.banned, *turn.banned], stop_ids=turn.stop_ids)
            self.choices.append(Choice(len(self.choices), turn, sampler, max_tokens, alternatives, self._events))
            self.choices[-1].request.owner = self._owner
        self._prompts.append(self.choices[-len(samplers)].request)
        self.places, self.prompt_tokens = len(self.choices), self.prompt_tokens + len(turn.ids)

    @property
    def reasoning_tokens(self) -> int:
        return sum(choice.reader.reasoning_tokens for choice in self.choices)

    @property
    def kv_bytes(self) -> int:
        return sum(choice.request.kv_usage.bytes for choice in self.choices)

    def totals(self) -> dict[str, int]:
        requests = [choice.request for choice in self.choices]
        drafted, accepted = (
            sum(each.drafted_tokens for each in requests),
            sum(each.accepted_tokens for each in requests),
        )
        return super().totals() | {"drafted_tokens": drafted, "accepted_tokens": accepted}

    def __aiter__(self) -> "Job":
        return self

    async def __anext__(self) -> list[Event]:
        """All that has happened since the last call. Cancelling it loses nothing."""
        while not self._events:
            if self.error:
                raise self.error
            if self.finished:
                raise StopAsyncIteration
            self.changed.clear()
            await self.changed.wait()
        events = [self._events.popleft() for _ in range(len(self._events))]
        self._ended += sum(event.finish_reason is not None for event in events)
        self.finished = self._ended == len(self.choices)
        self.cached_tokens = sum(request.cached_tokens for request in self._prompts)
        self.generated_tokens = sum(choice.tokens for choice in self.choices)
        if self.first_token_seconds is None:
            self.first_token_seconds = time.monotonic() - self.began
        self.wake_engine()
        return events

    @property
    def requests(self) -> Iterable[Request]:
        return (choice.request for choice in self._under_way or ())

    @property
    def has_news(self) -> bool:
        return bool(self._events)

    def feed(self, scheduler: Scheduler) -> None:
        if self._under_way is None:
            self._under_way = list(self.choices)
            for request in self.requests:
                scheduler.add(request)
        for choice in self._under_way:
            choice.request.paused = len(self._events) > _BACKLOG or not choice.may_run(self._guides)

    def collect(self, head: HeadRows) -> bool:
        if self._under_way is None:
            return False
        for choice in [choice for choice in self._under_way if choice.request.finish_reason]:
            if choice.request.error:
                raise choice.request.error
            choice.finish()
            choice.release()
            self._under_way.remove(choice)
        return not self._under_way

    def cancel(self) -> None:
        super().cancel()
        for choice in self.choices:
            choice.release()
