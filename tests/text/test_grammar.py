"""Schemas and forced calls: whatever a model would like to write, the guide leaves it only valid answers."""
# ruff: noqa: RUF001

import gc
import json
import re
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from chat_models import FAMILIES, PLAIN, TOOLS, family, model, read, turn
from grammar_checks import STRICT, accepts, allowed

from tightfit import TightfitError
from tightfit.config import SamplingParams
from tightfit.engine.input_processor import InputProcessor

SCHEMA = {
    "type": "object",
    "properties": {"tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "minItems": 1, "maxItems": 2}},
    "required": ["tags"],
    "additionalProperties": False,
    "$defs": {"tag": {"enum": ["<think>", "<tool_call>", "<|end|>"]}},
}
ENDS = ['"', "</think>", "<|end|>", "</parameter>", "</arg_value>", "</｜DSML｜parameter>", '<|"|>']


def babble(prompts, found, seed):
    """Samples at random. Where nearly anything goes, it often tries to close the value or the thought."""
    guide, ids, chance, wish = found.new_matcher(), [], np.random.default_rng(seed), []
    while not ids or ids[-1] not in found.stop_ids:
        choices = allowed(guide)
        if not wish and len(choices) > 99 and chance.random() < 0.8:
            wish = prompts.tokenizer.encode(ENDS[chance.integers(len(ENDS))])
        id, *wish = wish if wish and wish[0] in choices else [choices[chance.integers(len(choices))]]
        guide.accept_token(id)
        ids.append(id)
        assert len(ids) < 3000
    return read(found.new_parser(), ids)


def test_a_mask_that_was_computed_ahead_is_the_one_for_that_token():
    found = turn(family(next(iter(FAMILIES)), "special"), schema=SCHEMA)
    plain, prefetching = found.new_matcher(), found.new_matcher()
    chance = np.random.default_rng(0)
    for step in range(1000):
        prefetching.prefetch_mask()
        choices = allowed(plain)
        if step % 3:  # a mask that nobody takes must not be used for a later token
            assert allowed(prefetching) == choices
        id = choices[chance.integers(len(choices))]
        plain.accept_token(id)
        prefetching.accept_token(id)
        assert allowed(prefetching) == allowed(plain)
        if id in found.stop_ids:
            break
    assert step > 5


@pytest.mark.parametrize("kind", ["special", "text"])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_required_call_fits_its_tool(name, kind):
    prompts = family(name, kind)
    found = turn(prompts, tools=TOOLS, tool_choice="required")
    for seed in range(2):
        _, content, calls = babble(prompts, found, seed)
        assert calls and not content
        for tool, arguments in calls:
            if tool == "weather":
                assert isinstance(arguments.pop("city"), str) and arguments.pop("days", 1) in range(1, 10)
            assert not arguments


@pytest.mark.parametrize("kind", ["special", "text"])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_strict_tool_is_enforced_once_a_call_begins(name, kind):
    prompts, sample = family(name, kind), FAMILIES[name][1]
    sample = re.split(r"; |<\|end\|>", sample)[0]  # some families make one call at a time
    found = turn(prompts, tools=STRICT)
    assert accepts(prompts, found, sample)
    assert accepts(prompts, found, "<|channel|>final<|message|>" * (name == "harmony") + "No <tool> {is} needed.")
    assert not accepts(prompts, found, sample.replace("3", "0"))
    if name not in ("harmony", "llama"):
        assert accepts(prompts, found, f"<think>a</think>Wait.{sample}")
        assert not accepts(prompts, found, f"Wait.{sample.replace('city', 'town')}")


@pytest.mark.parametrize("kind", ["special", "text"])
@pytest.mark.parametrize(("name", "ending"), [("hermes", ""), ("hermes", "<think>"), ("llama", ""), ("harmony", "")])
def test_content_fits_the_schema_or_is_a_call(name, ending, kind):
    prompts, called = family(name, kind, PLAIN + ending), set()
    found = turn(prompts, tools=TOOLS[1:], schema=SCHEMA)
    for seed in range(8):
        _, content, calls = babble(prompts, found, seed)
        called.add(bool(calls))
        assert not content if calls else {*json.loads(content)["tags"]} <= {*SCHEMA["$defs"]["tag"]["enum"]}
    assert called == {False, True}


@pytest.mark.parametrize("name", ["qwen", "glm", "minimax", "dsml", "gemma"])
def test_values_that_are_written_bare(name):
    properties = {
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "size": {"enum": ["1", "true"]},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "minItems": 1, "maxItems": 1},
        "flag": {"type": "boolean"},
    }
    parameters = {"properties": properties, "required": [*properties], "$defs": {"tag": {"const": "</parameter>"}}}
    tools = [TOOLS[0], {"function": {"name": "f", "parameters": parameters}}]
    found = turn(family(name), tools=tools, tool_choice={"type": "function", "function": {"name": "f"}})
    for seed in range(4):
        [(tool, values)] = babble(family(name), found, seed)[2]
        assert tool == "f" and re.fullmatch("[0-9]{2}", values["code"]) and values["size"] in ("1", "true")
        assert values["tags"] == ["</parameter>"] and isinstance(values["flag"], bool)


def test_white_space_is_bounded_and_only_a_stop_ends_the_answer():
    prompts = model(PLAIN)
    schema = {"type": "object", "x-guidance": {"whitespace_pattern": " +"}}
    found = InputProcessor(prompts, context=9).process("a", SamplingParams(response_format=schema))
    assert accepts(prompts, found, ' {"a": [1, 2]}')
    assert not any(accepts(prompts, found, text) for text in ("   {}", "{  }", "{} ", "{", "[]"))
    guide = found.new_matcher()
    for id in prompts.tokenizer.encode("{}"):
        guide.accept_token(id)
    assert allowed(guide) == [1]
    with pytest.raises(TightfitError):
        found.new_matcher().accept_token(prompts.tokenizer.encode("x")[0])


def test_there_is_no_thinking_where_the_prompt_has_closed_it():
    prompts = family("hermes", template=PLAIN + "<think></think>")
    assert not accepts(prompts, turn(prompts, schema={}), "<think></think>1")


def nested(levels):
    return {"type": "array", "items": nested(levels - 1)} if levels else {}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "pattern": "("}, "cannot be enforced"),
        ({"$ref": "#"}, "without end"),
        ({"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}, "without end"),
        ({"$ref": "#/$defs/none"}, "not lead to a schema"),
        ({"$ref": "#/const", "const": {"maxItems": 10**9}}, "not lead to a schema"),
        ({"$ref": "other.json"}, "none is fetched"),
        ({"const": "\ud800"}, "UTF-8"),
        ({"const": float("nan")}, "not JSON"),
        ({"type": "array", "maxItems": 10**9}, "limit of 2,000 items"),
        ({"allOf": [{"anyOf": [{"minLength": 1}, {"minLength": 2}]}] * 20}, "multiplied out"),
        ({"pattern": "a" * 2000}, "characters of patterns"),
        ({"enum": [f"word{n}" for n in range(99_999)]}, "past the limit"),
        ({"properties": {f"p{n}": {} for n in range(401)}}, "400 optional properties"),
        ({"const": dict.fromkeys(map(str, range(30_000)))}, "5,000 properties"),
        ({"prefixItems": [True] * 30_000}, "5,000 properties"),
        (nested(70), "nested deeper"),
    ],
)
def test_schemas_that_are_refused(schema, message):
    with pytest.raises(TightfitError, match=message):
        turn(model(PLAIN), schema=schema)


def test_a_schema_may_refer_to_itself():
    schema = {"type": "object", "properties": {"a": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}}, "required": ["a"]}
    assert accepts(model(PLAIN), turn(model(PLAIN), schema=schema), '{"a": {"a": null}}')


def test_names_are_not_taken_for_keywords():
    schema = {"properties": {"title": {"const": {"$ref": "a", "title": 1}}}, "required": ["title"], "type": "object"}
    found = turn(model(PLAIN), schema={**schema, "description": "long" * 99_999})
    assert accepts(model(PLAIN), found, '{"title": {"$ref": "a", "title": 1}}')
    assert not accepts(model(PLAIN), found, '{"title": 1}')


def test_a_waiting_answer_holds_no_parsed_schema():
    prompts, bulky = model(PLAIN), json.dumps({"type": "object", "examples": [{}] * 300})
    turn(prompts, tools=TOOLS, schema={})
    tracemalloc.start()
    tools = [{"function": {"name": "f", "parameters": json.loads(bulky)}}]
    found = turn(prompts, tools=tools, schema=json.loads(bulky))._replace(ids=[])
    del tools
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert found.new_matcher and held < 15_000


def test_llguidance_is_imported_only_for_a_grammar():
    assert turn(model(PLAIN), tools=TOOLS).new_matcher is None
    code = "import sys, tightfit.engine.input_processor; sys.exit('llguidance' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_long_counted_string_outlasts_the_lexers_table():
    assert accepts(model(PLAIN), turn(model(PLAIN), schema={"type": "string", "maxLength": 1500}), f'"{"a" * 1500}"')
