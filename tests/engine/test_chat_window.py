"""An interactive chat drops its oldest turns to fit the context."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tightfit.engine.chat_window import describe_full_context, fit_chat
from tightfit.engine.prompt_encoder import ContextLengthError

CONTEXT = 1000
ROLES = {False: ["user", "assistant"], True: ["user", "assistant", "tool", "tool", "assistant"]}


def message(role, tokens):
    return {"role": role, "content": "x" * tokens}


def count_tokens(messages):
    tokens = sum(len(each["content"]) for each in messages)
    if tokens >= CONTEXT:
        raise ContextLengthError(f"It has {tokens} tokens.")
    return tokens


def fit(messages, max_tokens=None):
    return fit_chat(messages, count_tokens, context=CONTEXT, max_tokens=max_tokens)


@given(
    system_tokens=st.lists(st.integers(1, 200), max_size=2),
    shapes=st.lists(st.tuples(st.booleans(), st.integers(1, 200)), max_size=12),
    last_tokens=st.integers(1, 599),
    max_tokens=st.none() | st.integers(1, 2000),
)
def test_whole_turns_are_dropped_and_an_answer_fits(system_tokens, shapes, last_tokens, max_tokens):
    system = [message("system", tokens) for tokens in system_tokens]
    turns = [[message(role, tokens) for role in ROLES[has_tools]] for has_tools, tokens in shapes]
    last = message("user", last_tokens)
    whole = [*system, *itertools.chain(*turns), last]

    kept, dropped_turns = fit(whole, max_tokens)

    assert kept == [*system, *itertools.chain(*turns[dropped_turns:]), last]
    answer_tokens = min(max_tokens or CONTEXT, CONTEXT // 4, (CONTEXT - count_tokens([*system, last])) // 2)
    assert count_tokens(kept) + answer_tokens <= CONTEXT
    assert bool(dropped_turns) == (sum(len(each["content"]) for each in whole) + answer_tokens > CONTEXT)


def test_a_drop_lasts_for_several_turns():
    messages, dropped_at = [message("system", 50)], []
    for turn in range(60):
        messages, dropped_turns = fit([*messages, message("user", 10)])
        messages.append(message("assistant", 40))
        if dropped_turns:
            dropped_at.append(turn)
    assert dropped_at == [14, 22, 30, 38, 46, 54]


def test_a_message_that_cannot_fit_alone_is_refused():
    with pytest.raises(ContextLengthError, match=r"even without the earlier turns\. It has 1000 tokens"):
        fit([message("system", 400), message("user", 5), message("assistant", 5), message("user", 600)])


def test_a_larger_context_is_offered_only_if_the_model_has_one():
    assert "--context" in describe_full_context(64, model_limit=128)
    assert "--context" not in describe_full_context(128, model_limit=128)
