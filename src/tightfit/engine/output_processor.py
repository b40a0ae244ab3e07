"""Turns one answer's logits into tokens, and its tokens into text, reasoning and tool calls."""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tightfit.engine.input_processor import ProcessedInput
from tightfit.runtime.request import Request
from tightfit.runtime.sampler import Sampler, TokenLogprobs, token_logprobs
from tightfit.text.output_parser import OutputDelta
from tightfit.text.reasoning_budget import ReasoningCloser
from tightfit.text.structured_output import GrammarMatcher


class RequestOutput(NamedTuple):
    """One token of an answer, the answer's end, or only the logprobs of a token that is not part of the answer."""

    choice: int
    """Which of the task's answers it belongs to."""
    delta: OutputDelta
    token_id: int | None = None
    logprobs: TokenLogprobs | None = None
    finish_reason: str | None = None
    """`stop`, `length` or `tool_calls`. The delta is then the text that had been held back."""
    holds_text: bool = False
    """Whether text is held back after this token, as when a character or a stop string is incomplete."""
    stop_string: str | None = None
    """With `finish_reason`: the stop string that ended the answer, if one did."""


class OutputProcessor:
    """Owns one answer's request. It runs on the engine's thread, and appends each `RequestOutput` to `outputs`."""

    def __init__(
        self,
        processed: ProcessedInput,
        *,
        index: int,
        sampler: Sampler,
        max_tokens: int,
        top_logprobs: int | None,
        outputs: deque[RequestOutput],
        scores_prompt: bool = False,
    ) -> None:
        """With `scores_prompt`, the logprobs also cover the prompt from its second token on, and the end token."""
        self.request = Request(
            processed.ids,
            max_tokens=max_tokens,
            select_token=self._select_token if max_tokens else None,
            score_token=self._add_logprobs if scores_prompt else None,
            stop_ids=processed.stop_ids,
            sampler=sampler,
            system_tokens=processed.system_tokens,
        )
        self.request.tokens = self._prompt_ids = processed.ids  # which all answers share, until `start`
        self.parser = processed.new_parser()
        self.grammar_prefix_tokens = processed.grammar_prefix_tokens
        self.extra_grammar_bytes = processed.extra_grammar_bytes
        self.scores_prompt = scores_prompt
        self.generated_tokens = 0
        self._index = index
        self._sampler = sampler
        self._top_logprobs = top_logprobs
        self._outputs = outputs
        self._new_matcher = processed.new_matcher
        self._matcher: GrammarMatcher | None = None
        budget = processed.reasoning_budget
        self._reasoning_closer = ReasoningCloser(budget, self.parser) if budget else None

    @property
    def needs_grammar(self) -> bool:
        return self._new_matcher is not None

    def start(self) -> None:
        """Gives the request its own copy of the prompt, to which the scheduler appends."""
        self.request.tokens = self._prompt_ids[:]

    def compile_grammar(self) -> None:
        """Creates the matcher, if the answer has a grammar and no matcher yet. Its memory must have been borrowed."""
        if self._new_matcher and not self._matcher:
            self._matcher = self._new_matcher()

    def finish(self) -> None:
        """Appends the last output, and frees the request's tokens. The scheduler must have retired it."""
        self.request.tokens = self._prompt_ids
        with suppress(AttributeError):
            del self.request.page_hashes
        reason = self.request.finish_reason
        delta = self.parser.finish(cut_off=reason == "length")
        if self.parser.stopped:
            reason = "stop"
        if self.parser.has_tool_calls and reason == "stop":
            reason = "tool_calls"
        self._outputs.append(
            RequestOutput(self._index, delta, finish_reason=reason, stop_string=self.parser.stop_string)
        )

    def release(self) -> None:
        """Frees the matcher, and breaks the reference cycle through the request."""
        if self._matcher:
            self._matcher.wait_for_prefetch()
        self._matcher = self._new_matcher = self.request.select_token = self.request.score_token = None

    def _add_logprobs(self, logits: NDArray[np.float32], token_id: int) -> None:
        logprobs = token_logprobs(logits, token_id, self._top_logprobs or 0)
        self._outputs.append(RequestOutput(self._index, OutputDelta(), logprobs=logprobs))

    def _select_token(self, logits: NDArray[np.float32], history: Sequence[int], prompt_tokens: int) -> int:
        raw_logits = None if self._top_logprobs is None else logits.copy()
        self.compile_grammar()
        if self._matcher:
            self._matcher.apply_mask(logits)
        token_id = self._reasoning_closer.next_forced_id() if self._reasoning_closer else None
        if token_id is None:
            token_id = self._sampler(logits, history, prompt_tokens)
        if token_id in self.request.stop_ids:
            if self.scores_prompt and raw_logits is not None:
                # lm-evaluation-harness takes the last entry for the generated token, and would lose the prompt's last.
                self._add_logprobs(raw_logits, token_id)
            return token_id

        if self._matcher:
            self._matcher.accept_token(token_id)
        self.generated_tokens += 1
        delta = self.parser.add(token_id)
        logprobs = None if raw_logits is None else token_logprobs(raw_logits, token_id, self._top_logprobs or 0)
        self._outputs.append(RequestOutput(self._index, delta, token_id, logprobs, holds_text=self.parser.holds_text))
        if self.parser.stopped:
            self.request.finish_reason = "stop"
        elif self._matcher and self.generated_tokens < self.request.max_tokens:
            self._matcher.prefetch_mask()
        return token_id
