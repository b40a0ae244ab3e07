"""A tool call's arguments are streamed as they are written, and the pieces join to the whole answer's."""

import json
import random

import pytest
from chat_models import FAMILIES, K3_MARKS, PLAIN, USER, cut, family, model, prompt, turn
from hypothesis import given
from hypothesis import strategies as st

from tightfit.engine.answer_buffer import AnswerBuffer
from tightfit.engine.output_processor import RequestOutput
from tightfit.text.output_parser import ToolCall
from tightfit.text.partial_json import parse_json_start
from tightfit.text.tool_parser import FunctionCall, format_calls

FORMATS = [*FAMILIES, "kimi-k3"]
PROPERTIES = {"text": {"type": "string"}, "note": {"type": ["string", "null"]}, "data": {"type": "array"}}
TOOLS = [{"function": {"name": name, "parameters": {"properties": PROPERTIES}}} for name in ("write", "write_all")]
PARTS = ["a", " ", "\n", '"', "\\", "}", "]", "<", "</", "é", "😀", "nul", "1", ","]
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda values: st.lists(values) | st.dictionaries(st.text(), values),
    max_leaves=8,
)


def encoder(name):
    return model(f"{{# {' '.join(K3_MARKS)} #}}{PLAIN}") if name == "kimi-k3" else family(name)


def written(prompts, calls):
    return format_calls(prompts.template.tool_format, calls)


def parse(prompts, ids, *, cut_off=False):
    """Returns each token's delta, and the whole answer."""
    parser = turn(prompts, tools=TOOLS).new_parser()
    deltas = [*map(parser.add, ids), parser.finish(cut_off)]
    whole = AnswerBuffer(max_bytes_in_memory=1 << 20)
    for delta in deltas:
        whole.add(RequestOutput(0, delta))
    return deltas, whole


def streamed_calls(deltas):
    """Joins the pieces, as the client of a stream does."""
    calls = {}
    for piece in (piece for delta in deltas for piece in delta.call_deltas):
        earlier = calls[piece.index].arguments if piece.index in calls else ""
        calls[piece.index] = ToolCall(piece.id, piece.name, earlier + piece.arguments)
    return list(calls.values())


def random_call(chance):
    def text():
        return "".join(chance.choices(PARTS, k=chance.randrange(6)))

    values = {
        "data": [1.5, -20, {"k": [text(), None, True]}, []],
        "note": chance.choice([None, text()]),
        "text": text(),
    }
    keys = sorted(chance.sample(list(values), chance.randrange(4)))
    return FunctionCall(chance.choice(["write", "write_all"]), {key: values[key] for key in keys})


@pytest.mark.parametrize("name", FORMATS)
def test_the_pieces_join_to_the_calls(name):
    prompts, chance = encoder(name), random.Random(0)
    for seed in range(20):
        calls = [random_call(chance) for _ in range(chance.randint(1, 2))]
        deltas, whole = parse(prompts, cut(prompts, written(prompts, calls), seed))
        assert streamed_calls(deltas) == whole.tool_calls
        assert [(call.name, json.loads(call.arguments)) for call in streamed_calls(deltas)] == calls


@pytest.mark.parametrize("name", FORMATS)
def test_a_string_is_streamed_as_it_is_written(name):
    prompts = encoder(name)
    ids = prompts.tokenizer.encode(written(prompts, [FunctionCall("write", {"text": "Z" * 20})]))
    deltas, _ = parse(prompts, ids)
    (letter,) = prompts.tokenizer.encode("Z")
    pieces = [delta.call_deltas[0].arguments for id, delta in zip(ids, deltas, strict=False) if id == letter]
    assert [piece[-1] for piece in pieces] == ["Z"] * 20


@pytest.mark.parametrize("name", FORMATS)
def test_a_damaged_call_never_looks_complete(name):
    prompts, chance = encoder(name), random.Random(1)
    unfinished_calls = 0
    for seed in range(25):
        text = written(prompts, [random_call(chance), random_call(chance)])
        end = chance.randrange(len(text))
        damaged = text[:end] + chance.choice(["", text[end + 1 :], "?" + text[end:]])
        deltas, whole = parse(prompts, cut(prompts, damaged, seed), cut_off=True)
        assert [call for call in streamed_calls(deltas) if call in whole.tool_calls] == whole.tool_calls
        for call in set(streamed_calls(deltas)) - set(whole.tool_calls):
            unfinished_calls += 1
            with pytest.raises(json.JSONDecodeError):
                json.loads(call.arguments)
            assert call.arguments.startswith("{") and (whole.content or whole.tool_calls)
    assert unfinished_calls


def test_a_key_that_is_repeated_with_another_value_begins_the_call_again():
    prompts = family("hermes")
    text = '<tool_call>{"name": "write", "arguments": {"text": "a", "text": "b"}}'
    deltas, whole = parse(prompts, prompts.tokenizer.encode(text))
    assert [call.arguments for call in whole.tool_calls] == ['{"text": "b"}']
    assert [call.arguments for call in streamed_calls(deltas)] == ['{"text": "a', '{"text": "b"}']


def test_a_call_in_reasoning_is_not_streamed_before_it_counts():
    prompts = family("hermes")
    ids = prompts.tokenizer.encode("<think>" + written(prompts, [FunctionCall("write", {"text": "abc"})]))
    *deltas, last = parse(prompts, ids)[0]
    assert not any(delta.call_deltas for delta in deltas)
    assert [piece.arguments for piece in last.call_deltas] == ['{"text": "abc"}']


def test_an_unfinished_call_can_be_sent_back():
    call = {"id": "a", "function": {"name": "write", "arguments": '{"text": "ab'}}
    messages = [*USER, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "Not JSON."}]
    assert json.dumps({"invalid_json": '{"text": "ab'}) in prompt(family("hermes"), messages, tools=TOOLS)


@given(JSON_VALUES, st.booleans(), st.sampled_from([None, 1]))
def test_the_start_of_json_is_the_start_of_its_value(value, ensure_ascii, indent):
    text = json.dumps({"a": value}, ensure_ascii=ensure_ascii, indent=indent)
    whole = FunctionCall("f", {"a": value}).arguments_json
    for end in range(1, len(text)):
        assert whole.startswith(FunctionCall("f", parse_json_start(text[:end])).open_arguments_json)
    assert parse_json_start(text) == {"a": value}
