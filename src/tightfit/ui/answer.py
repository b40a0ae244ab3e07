"""One answer from the service, as it stands."""

import time
from collections.abc import Sequence
from contextlib import closing

import gradio as gr

from tightfit.api.cache_scope import cache_scope
from tightfit.api.job import Job
from tightfit.api.service import Service
from tightfit.api.turn import Ask
from tightfit.errors import check_integer


class Answer:
    def __init__(self, service: Service, request: gr.Request) -> None:
        """`request` is the call that asks for it, whose API key decides which prompts it may reuse."""
        assert request.request
        self._service, self._cache_scope = service, cache_scope(request.request.state.api_key)
        self.job: Job | None = None
        """Once the service has taken the request."""
        self.content = self.reasoning = ""
        self.finish_reason: str | None = None
        self.tokens_per_second: float | None = None
        self.seconds = 0.0

    async def run(self, turns: Sequence[tuple[str, str]], max_tokens: int, temperature: float) -> None:
        """`turns` are roles with their words. A model without a chat template continues the words."""
        if self._service.blueprint.prompts.template:
            ask = Ask(messages=[{"role": role, "content": words} for role, words in turns])
        else:
            ask = Ask(prompt="".join(words for _, words in turns))
        longest = check_integer("max_tokens", max_tokens, 1)
        began, first = time.monotonic(), None
        self.job = await self._service.start(
            [ask], {"temperature": temperature}, longest, cache_scope=self._cache_scope
        )
        with closing(self.job):
            async for events in self.job:
                self.content += "".join(event.delta.content for event in events)
                self.reasoning += "".join(event.delta.reasoning for event in events)
                self.finish_reason, self.seconds = events[-1].finish_reason, time.monotonic() - began
                seconds, tokens = first = first or (self.seconds, self.job.generated_tokens)
                if self.job.generated_tokens > tokens:
                    self.tokens_per_second = (self.job.generated_tokens - tokens) / (self.seconds - seconds)
