"""A request to the service: its answers are made on the engine's thread, and taken on the event loop's."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tightfit.api.turn import Turn
from tightfit.base.errors import TightfitError
from tightfit.engine.request import Request
from tightfit.engine.sampling import Odds, Sampler, odds
from tightfit.text.grammar import Guide
from tightfit.text.reply import Delta

BACKLOG = 64
"""Events that may wait to be taken. A job with more is paused."""


class Event(NamedTuple):
    """A token of an answer, its end, or both."""

    choice: int
    delta: Delta
    odds: Odds | None = None
    finish_reason: str | None = None
    """`stop`, `length` or `tool_calls`."""


class Choice:
    """One answer."""

    def __init__(
        self, index: int, turn: Turn, sampler: Sampler, max_tokens: int, alternatives: int | None, events: deque[Event]
    ) -> None:
        """With a number of `alternatives`, each token comes with its odds."""
        self.request = Request(
            turn.ids, max_tokens, self._choose, turn.stop_ids, shares=True, marks=set(turn.marks), system=turn.system
        )
        self.reader, self.tokens = turn.reader(), 0
        self.error: TightfitError | None = None
        self._index, self._sampler, self._alternatives, self._events = index, sampler, alternatives, events
        self._new_guide = turn.guide
        self._guide: Guide | None = None

    def _choose(self, logits: NDArray[np.float32], history: Sequence[int], prompt_tokens: int) -> int:
        """A failure here is this answer's alone, so it must not reach the batch."""
        try:
            own = None if self._alternatives is None else logits.copy()
            if self._new_guide:
                self._guide = self._guide or self._new_guide()
                self._guide.mask(logits)
            token = self._sampler(logits, history, prompt_tokens)
            if token in self.request.stop_ids:
                return token
            if self._guide:
                self._guide.take(token)
            self.tokens += 1
            chances = None if own is None else odds(own, token, self._alternatives or 0)
            self._events.append(Event(self._index, self.reader.add(token), chances))
            if self.reader.stopped:
                self.request.finish_reason = "stop"
            return token
        except TightfitError as error:
            self.error, self.request.finish_reason = error, "cancelled"
            return 0

    def finish(self) -> None:
        delta, reason = self.reader.finish(), self.request.finish_reason
        reason = "stop" if self.reader.stopped else reason
        reason = "tool_calls" if self.reader.called and reason == "stop" else reason
        self._events.append(Event(self._index, delta, finish_reason=reason))

    def release(self) -> None:
        """Lets go of the grammar's memory, and breaks the cycle through the request."""
        self._guide = self._new_guide = self.request.choose = None


class Job:
    """An asynchronous iterator of lists of events. It holds its places in the service until it is closed."""

    def __init__(self, wake_engine: Callable[[], None], on_close: Callable[["Job"], None]) -> None:
        self.choices: list[Choice] = []
        self.prompts: list[Request] = []
        """The first request for each prompt."""
        self.began = time.monotonic()
        self.first_token_seconds: float | None = None
        self.error: Exception | None = None
        self.changed = asyncio.Event()
        self._events: deque[Event] = deque()
        self._wake_engine, self._on_close = wake_engine, on_close
        self._ended = 0

    def add(self, turn: Turn, samplers: Sequence[Sampler], max_tokens: int, alternatives: int | None) -> None:
        """An answer to `turn` from each sampler."""
        for sampler in samplers:
            self.choices.append(Choice(len(self.choices), turn, sampler, max_tokens, alternatives, self._events))
        self.prompts.append(self.choices[-len(samplers)].request)

    @property
    def finished(self) -> bool:
        """Whether the end of every answer has been taken."""
        return self._ended == len(self.choices)

    @property
    def backlog(self) -> int:
        return len(self._events)

    @property
    def prompt_tokens(self) -> int:
        return sum(request.prompt_tokens for request in self.prompts)

    @property
    def cached_tokens(self) -> int:
        return sum(request.cached for request in self.prompts)

    @property
    def generated_tokens(self) -> int:
        return sum(choice.tokens for choice in self.choices)

    @property
    def reasoning_tokens(self) -> int:
        return sum(choice.reader.reasoning_tokens for choice in self.choices)

    @property
    def kv_bytes(self) -> int:
        return sum(choice.request.usage.bytes for choice in self.choices)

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
        if self.first_token_seconds is None:
            self.first_token_seconds = time.monotonic() - self.began
        self._wake_engine()
        return events

    def close(self) -> None:
        for choice in self.choices:
            choice.request.finish_reason = choice.request.finish_reason or "cancelled"
        self._on_close(self)
        self._wake_engine()
