"""One answer from the engine, as it stands."""

import time
from collections.abc import Sequence

import gradio as gr

from tightfit.config import SamplingParams
from tightfit.engine.async_engine import AsyncEngine
from tightfit.engine.cache_scope import cache_scope
from tightfit.engine.generation import GenerationTask
from tightfit.engine.input_processor import Chat
from tightfit.errors import check_integer


class Answer:
    def __init__(self, engine: AsyncEngine, request: gr.Request) -> None:
        """`request` is the call that asks for it, whose API key decides which prompts it may reuse."""
        assert request.request
        self._engine, self._cache_scope = engine, cache_scope(request.request.state.api_key)
        self.job: GenerationTask | None = None
        """Once the engine has taken the request."""
        self.content = self.reasoning = ""
        self.finish_reason: str | None = None
        self.tokens_per_second: float | None = None
        self.seconds = 0.0

    async def run(self, turns: Sequence[tuple[str, str]], max_tokens: int, temperature: float) -> None:
        """`turns` are roles with their words. A model without a chat template continues the words."""
        if self._engine.planner.prompts.template:
            prompt: Chat | str = Chat([{"role": role, "content": words} for role, words in turns])
        else:
            prompt = "".join(words for _, words in turns)
        params = SamplingParams(max_tokens=check_integer("max_tokens", max_tokens, 1), temperature=temperature)
        began, first = time.monotonic(), None
        self.job = await self._engine.generate([prompt], params, cache_scope=self._cache_scope)
        try:
            while not self.job.is_delivered:
                events = await self._engine.next_outputs(self.job)
                self.content += "".join(event.delta.content for event in events)
                self.reasoning += "".join(event.delta.reasoning for event in events)
                self.finish_reason, self.seconds = events[-1].finish_reason, time.monotonic() - began
                seconds, tokens = first = first or (self.seconds, self.job.generated_tokens)
                if self.job.generated_tokens > tokens:
                    self.tokens_per_second = (self.job.generated_tokens - tokens) / (self.seconds - seconds)
        finally:
            self._engine.release(self.job)
