"""Runs one generation for the console, and keeps its text and speed so far for a handler to show."""

import time
from collections.abc import Sequence

from tightfit.config import SamplingParams
from tightfit.engine.async_engine import AsyncEngine
from tightfit.engine.chat_window import FittedChat, fit_chat
from tightfit.engine.generation import GenerationTask
from tightfit.engine.input_processor import Chat
from tightfit.engine.prefix_cache_scope import cache_scope
from tightfit.errors import check_integer
from tightfit.text.chat_template import Message


class LiveGeneration:
    """The state of one generation, which `collect` keeps up to date as tokens arrive."""

    def __init__(self, engine: AsyncEngine, *, api_key: str | None) -> None:
        """The caller's `api_key` decides which cached prompts may be reused."""
        self._engine = engine
        self._cache_scope = cache_scope(api_key)
        self._started_at = time.monotonic()
        self.task: GenerationTask | None = None
        """None until the engine has accepted the request."""
        self.dropped_turns = 0
        """How many of the oldest turns were left out, to fit the context."""
        self.content = ""
        self.reasoning = ""
        self.finish_reason: str | None = None
        self.tokens_per_second: float | None = None
        """The speed of decoding, which is measured from the first output on."""
        self.seconds = 0.0

    async def submit(self, messages: Sequence[Message], *, max_tokens: int, temperature: float) -> None:
        """Asks for the next message, after dropping the oldest turns if the context needs that. Then call `collect`."""
        params = SamplingParams(max_tokens=check_integer("max_tokens", max_tokens, 1), temperature=temperature)
        fitted = await self._engine.encode(lambda: self._fit_chat(messages, params))
        self.task = await self._engine.generate([self._prompt(fitted.messages)], params, cache_scope=self._cache_scope)
        self.dropped_turns = fitted.dropped_turns

    async def collect(self) -> None:
        """Takes the submitted request's outputs until it ends. Cancelling this aborts the request."""
        task = self.task
        assert task
        first_output: tuple[float, int] | None = None
        try:
            while not task.is_delivered:
                outputs = await self._engine.next_outputs(task)
                self.content += "".join(output.delta.content for output in outputs)
                self.reasoning += "".join(output.delta.reasoning for output in outputs)
                self.finish_reason = outputs[-1].finish_reason
                self.seconds = time.monotonic() - self._started_at
                if first_output is None:
                    first_output = (self.seconds, task.generated_tokens)
                    continue
                first_seconds, first_tokens = first_output
                if task.generated_tokens > first_tokens:
                    self.tokens_per_second = (task.generated_tokens - first_tokens) / (self.seconds - first_seconds)
        finally:
            self._engine.release(task)

    @property
    def filled_context(self) -> bool:
        """Whether the answer has ended for lack of context."""
        return self.task is not None and self.finish_reason == "length" and self.task.filled_context

    def _fit_chat(self, messages: Sequence[Message], params: SamplingParams) -> FittedChat:
        return fit_chat(
            messages,
            lambda kept: self._engine.count_tokens(self._prompt(kept), params),
            context=self._engine.plan.context,
            max_tokens=params.max_tokens,
        )

    def _prompt(self, messages: Sequence[Message]) -> Chat | str:
        """A model without a chat template continues the messages' joined text."""
        if self._engine.planner.prompts.expects_chat:
            return Chat(messages)
        return "".join(message["content"] for message in messages)
