"""Keeps an interactive chat inside the context, by dropping its oldest turns.

A turn is a user's message and all that follows it up to the next one, so a tool's result stays with its call.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tightfit.engine.prompt_encoder import ContextLengthError
from tightfit.text.chat_template import Message

_DEFAULT_ANSWER_TOKENS = 2048


class FittedChat(NamedTuple):
    """The messages that the model is given, and how many turns were dropped from before them."""

    messages: list[Message]
    dropped_turns: int = 0


def fit_chat(
    messages: Sequence[Message],
    count_tokens: Callable[[Sequence[Message]], int],
    *,
    context: int,
    max_tokens: int | None,
) -> FittedChat:
    """Drops turns if the chat leaves too few tokens for an answer. The system prompt and the last turn always stay.

    After a drop, all that follows the system prompt is computed again. So the earlier turns are cut to half of the
    tokens that they may take, and the next several turns reuse their prefix.

    `count_tokens` returns the length of a chat's prompt, or raises `ContextLengthError`. That error is passed on if the
    last turn cannot fit even alone.
    """
    turn_starts = [index for index, message in enumerate(messages) if message["role"] == "user"]
    earlier_turns = len(turn_starts) - 1
    if earlier_turns < 1:
        return FittedChat(list(messages))

    def without(turns: int) -> list[Message]:
        return [*messages[: turn_starts[0]], *messages[turn_starts[turns] :]]

    def tokens_without(turns: int) -> float:
        try:
            return count_tokens(without(turns))
        except ContextLengthError:
            return math.inf

    try:
        fixed_tokens = count_tokens(without(earlier_turns))
    except ContextLengthError as error:
        raise ContextLengthError(f"This message does not fit, even without the earlier turns. {error}") from error

    free_tokens = context - fixed_tokens
    answer_tokens = min(max_tokens or _DEFAULT_ANSWER_TOKENS, context // 4, free_tokens // 2)
    history_tokens = free_tokens - answer_tokens
    if tokens_without(0) <= fixed_tokens + history_tokens:
        return FittedChat(list(messages))
    target_tokens = fixed_tokens + history_tokens // 2
    dropped_turns = bisect_left(range(earlier_turns), True, key=lambda turns: tokens_without(turns) <= target_tokens)
    return FittedChat(without(dropped_turns), dropped_turns)


def describe_drop(turns: int, *, context: int) -> str:
    """Returns the sentence that tells a user that turns were dropped."""
    dropped = "the oldest turn was" if turns == 1 else f"the {turns:,} oldest turns were"
    return f"To fit the context of {context:,} tokens, {dropped} dropped."


def describe_full_context(context: int, *, model_limit: int) -> str:
    """Returns the sentences that tell a user that an answer ended for lack of context."""
    text = f"The answer was cut off, because it filled the context of {context:,} tokens."
    remedy = "That is the model's limit." if context == model_limit else "A larger --context lets it go on."
    return f"{text} {remedy}"
