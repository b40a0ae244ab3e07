"""Ends an answer's reasoning once it has used its budget of tokens, by writing the closing marker for the model."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple, Self

from tightfit.text.output_parser import OutputParser, ParserConfig
from tightfit.text.tokenizer import Tokenizer
from tightfit.text.tool_formats import HARMONY

# gpt-oss chooses its next channel itself, so that it can call a tool. If it reasons again, it is made to answer.
_HARMONY_CLOSINGS = ("<|end|><|start|>assistant<|channel|>", "<|end|><|start|>assistant<|channel|>final<|message|>")


class ReasoningBudget(NamedTuple):
    """How long a request's answers may reason, and the tokens that end their reasoning."""

    tokens: int
    closings: Sequence[Sequence[int]]
    """The tokens to force the first time, the second time, and so on. The last are for any time after that."""

    @classmethod
    def for_answer(cls, tokens: int, config: ParserConfig, tokenizer: Tokenizer) -> Self:
        texts = _HARMONY_CLOSINGS if config.tool_format is HARMONY else [config.reasoning_format.closing]
        return cls(tokens, [tokenizer.encode_continuation(text, parse_special=True) for text in texts])


class ReasoningCloser:
    """Holds one answer to a `ReasoningBudget`. It depends only on the tokens so far, as sampling does."""

    def __init__(self, budget: ReasoningBudget, parser: OutputParser) -> None:
        self._max_tokens = budget.tokens
        self._closings = deque(budget.closings)
        self._parser = parser
        self._forced_ids: deque[int] = deque()

    def next_forced_id(self) -> int | None:
        """Returns the token that must come next, or None if the model may choose. Call it once for each token."""
        is_used_up = self._parser.reasoning_tokens >= self._max_tokens
        if is_used_up and not self._forced_ids and self._parser.can_close_reasoning:
            self._forced_ids += self._closings[0]
            if len(self._closings) > 1:
                self._closings.popleft()
        return self._forced_ids.popleft() if self._forced_ids else None
