"""Schemas as large as OpenAI allows are enforced, inside the budget."""

import json
import re

import pytest
from chat_models import PLAIN, family, model, turn
from grammar_checks import accepts, allowed
from serving import PLAIN_COMPLETIONS, serving, smallest_budget

import tightfit
from tightfit.engine.grammar_slots import GRAMMAR_SLOT_BYTES, GrammarSlots
from tightfit.memory.loans import MemoryLoans
from tightfit.runtime.request import Request

pytestmark = PLAIN_COMPLETIONS


def strict_object(properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def wide(count, value=lambda number: {"type": "string"}):
    """With 5,000 properties, the names have 120,000 characters."""
    return strict_object({f"{number:04}".ljust(24, "x"): value(number) for number in range(count)})


def test_ten_levels_and_a_thousand_values():
    values = [f"{number:015}" for number in range(1000)]
    schema, value = {"enum": values}, values[777]
    for _ in range(10):
        schema = strict_object({"a": {"anyOf": [{"type": "array", "items": schema}, {"type": "null"}]}})
        value = {"a": [value]}
    prompts = model(PLAIN)
    found = turn(prompts, schema=schema)
    assert accepts(prompts, found, json.dumps(value))
    assert not accepts(prompts, found, json.dumps(value).replace("0777", "1777"))
    tools = [{"function": {"name": "f", "parameters": schema}}]
    assert turn(prompts, tools=tools, tool_choice="required", context=1 << 16).new_matcher


@pytest.mark.parametrize("name", ["hermes", "qwen", "gemma"])
def test_a_tool_that_has_too_many_parameters_for_an_ordinary_grammar(name):
    schema = strict_object({f"p{number}": {"type": "integer"} for number in range(450)})
    tools = [{"function": {"name": "f", "parameters": schema}}]
    prompts = family(name, template="{{ tools[0].function.name }}" + PLAIN)
    found = turn(prompts, tools=tools, tool_choice="required", context=1 << 16)
    assert found.extra_grammar_bytes and allowed(found.new_matcher())


def test_an_ordinary_schema_needs_no_more_memory():
    assert turn(model(PLAIN), schema=wide(100)).extra_grammar_bytes == 0


def test_a_large_grammar_takes_the_slots_of_others():
    slots = GrammarSlots(MemoryLoans(1 << 30), count=4, max_running=4, vocab_size=100)
    large, small = Request([1], max_tokens=9), Request([1], max_tokens=9)
    with pytest.raises(tightfit.TightfitError, match="budget lacks"):
        slots.acquire(large, extra_bytes=3 * GRAMMAR_SLOT_BYTES + 1)
    assert slots.acquire(large, extra_bytes=3 * GRAMMAR_SLOT_BYTES) and not slots.acquire(small)
    large.cancel()
    slots.release_finished()
    assert slots.acquire(small)


def test_python_plans_again_for_a_large_schema(checkpoints):
    with tightfit.load(checkpoints("llama")) as loaded:
        assert (
            loaded.generate("Hi", response_format=wide(1000), max_tokens=8, temperature=0).text.strip()[:6] == '{"0000'
        )


@pytest.mark.slow
def test_the_largest_schema_is_refused_with_a_budget_that_holds_it(checkpoints):
    """The first refusal is for the memory to parse it, and the second for its grammar's."""
    folder, flags = checkpoints("llama"), ["--context", 1024, "--threads", 1]
    described = {"type": "integer", "description": "A number. " * 25}
    schema = wide(5000, lambda number: {**described, "minimum": number, "maximum": 77 * number + 1000})
    body = {"prompt": "Hi", "max_tokens": 60, "n": 2, "json_schema": schema}
    budget = smallest_budget(folder, *flags)
    for status in (413, 400):
        with serving(folder, *flags, "--memory", budget) as server:
            response = server.http.post("/v1/completions", json=body)
            assert response.status_code == status and server.peak() <= budget
        budget = int(re.search(r"large a schema.*--memory (\d+)MB", response.text)[1]) * 10**6
    with serving(folder, *flags, "--memory", budget) as server:
        for choice in server.http.post("/v1/completions", json=body).json()["choices"]:
            assert re.match(r'\s*{"0000x{20}": \d+, "0001', choice["text"])
        assert server.peak() <= budget
