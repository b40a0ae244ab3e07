"""The notations of DeepSeek, Gemma 4 and MiniMax, the templates that we supply, and Mistral's tekken.json."""
# ruff: noqa: RUF001

import base64
import json

import pytest
from chat_models import BOTH, CALLS, FAMILIES, PLAIN, TOOLS, USER, answer, cut, family, model, prompt, read, turn
from grammar_checks import STRICT, accepts
from hypothesis import given
from hypothesis import strategies as st

from tightfit import CheckpointError
from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.engine.prompt_encoder import PromptEncoder
from tightfit.text import gemma_notation, tool_formats
from tightfit.text.builtin_templates import builtin_template
from tightfit.text.partial_parser import NeedMoreText, TextCursor
from tightfit.text.tool_parser import FunctionCall, format_calls

QUOTE = gemma_notation.QUOTE
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=6),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text('aB :,"<{é', max_size=3), inner, max_size=3),
    max_leaves=6,
)
HISTORY = [
    {"role": "system", "content": "Be brief"},
    {"role": "user", "content": "One"},
    {"role": "assistant", "content": "Yes", "reasoning_content": "old"},
    {"role": "user", "content": "Two"},
    {"role": "assistant", "content": "", "reasoning_content": "new", "tool_calls": CALLS},
    {"role": "tool", "content": "rain", "tool_call_id": "id0"},
    {"role": "tool", "content": "noon", "tool_call_id": "id1"},
]


@given(JSON_VALUES)
def test_gemmas_notation_and_json_are_read_back_and_no_beginning_is_a_mismatch(value):
    for text in (gemma_notation.format_value([value]), json.dumps([value])):
        assert gemma_notation.parse_value(TextCursor(text, final=True)) == [value]
        for length in range(len(text)):
            with pytest.raises(NeedMoreText):
                gemma_notation.parse_value(TextCursor(text[:length], final=False))


@pytest.mark.parametrize(
    ("name", "tool_format"),
    [("gemma", tool_formats.GEMMA), ("dsml", tool_formats.DSML), ("minimax", tool_formats.MINIMAX)],
)
def test_calls_are_written_as_the_model_writes_them(name, tool_format):
    assert format_calls(tool_format, [FunctionCall(*call) for call in BOTH]) == FAMILIES[name][1]


@pytest.mark.parametrize("kind", ["special", "text"])
def test_gemma_reasons_in_a_channel(kind):
    prompts = model(f"{{# <|tool_call> <|channel> <channel|> #}}{PLAIN}", kind)
    text = f"<|channel>thought\nHm.\n<channel|>{FAMILIES['gemma'][1]}"
    found = turn(prompts, tools=TOOLS, tool_choice="required")
    assert accepts(prompts, found, text)
    assert read(found.new_parser(), cut(prompts, text, seed=0)) == ("Hm.", "", BOTH)


TREE = {"type": "object", "properties": {"children": {"type": "array", "items": {"$ref": "#/$defs/tree"}}}}
PAIR = {"type": "object", "properties": {"z": {"type": "boolean"}, "A": {"type": "number"}}, "required": ["z"]}


@pytest.mark.parametrize("kind", ["special", "text"])
@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"enum": ["a", "b"]}, ["'b'"], ["'c'", "b"]),
        ({"type": ["string", "null"]}, ["'a,\"}'", "null"], ["1"]),
        ({"type": "string", "pattern": "^[0-9]$"}, ['"1"'], ["'x'", '"x"']),
        ({}, ["'a'", '{"a": [1]}'], ["a"]),
        (PAIR, ["{z:true}", "{A:-1.5,z:false}"], ["{}", "{A:1}", "{,z:true}", "{z:true,b:1}"]),
        ({"type": "array", "items": {"type": "string"}, "minItems": 1, "maxItems": 2}, ["['a']", "['a','']"], ["[]"]),
        ({"type": "array", "items": {"type": "integer"}, "maxItems": 1}, ["[]", "[1]"], ["[1,2]"]),
        ({"$ref": "#/$defs/tree"}, ["{children:[{},{children:[]}]}"], ["{children:[1]}"]),
    ],
)
def test_gemmas_values_are_held_to_their_schema(schema, valid, invalid, kind):
    prompts = family("gemma", kind)
    parameters = {"properties": {"v": schema}, "required": ["v"], "$defs": {"tree": TREE}}
    tools = [{"function": {"name": "f", "parameters": parameters}}]
    found = turn(prompts, tools=tools, tool_choice="required")
    for value in (*valid, *invalid):
        text = f"<|tool_call>call:f{{v:{value}}}<tool_call|>".replace("'", QUOTE)
        assert accepts(prompts, found, text) == (value in valid), value
        assert value in invalid or len(answer(prompts, text, tools=tools)[2]) == 1


@pytest.mark.parametrize(
    ("is_string", "text", "value", "fits"),
    [("true", "null", "null", True), ("false", "null", None, True), ("false", "[1]", [1], False)],
)
def test_dsml_says_which_values_are_strings(is_string, text, value, fits):
    prompts = family("dsml")
    tools = [{"function": {"name": "f", "parameters": {"properties": {"v": {"type": ["string", "null"]}}}}}]
    call = (
        f'<｜DSML｜tool_calls>\n<｜DSML｜invoke name="f">\n<｜DSML｜parameter name="v" string="{is_string}">{text}'
        "</｜DSML｜parameter>\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>"
    )
    assert answer(prompts, call, tools=tools) == ("", "", [("f", {"v": value})])
    assert accepts(prompts, turn(prompts, tools=tools, tool_choice="required"), call) == fits


def test_a_user_cannot_write_the_dsml_token():
    prompts = family("dsml", "added")
    ids = turn(prompts, [{"role": "user", "content": "<｜DSML｜invoke"}]).ids
    assert prompts.tokenizer.added_tokens["｜DSML｜"] not in ids


def test_minimaxs_response_tags_are_content():
    prompts = model(f"{{# <minimax:tool_call> </think> <response> #}}{PLAIN}")
    assert answer(prompts, "<think>a</think><response>b</response>") == ("a", "<response>b</response>", [])


def test_smollm3_gets_results_in_its_own_role():
    assert "<s>tool\nrain</s>" in prompt(model(f"{{# xml_tools <tool_call> #}}{PLAIN}"), HISTORY)


def test_reasoning_goes_to_a_template_that_takes_it_as_a_part():
    template = (
        "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
        "[THINK]{{ m.content[0].thinking }}[/THINK]{{ m.content[1].text }}{% endif %};{% endfor %}"
    )
    assert prompt(model(template), HISTORY[:4]) == "Be brief;One;[THINK]old[/THINK]Yes;Two;"


def builtin(model_type, folder):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return model(builtin_template(Checkpoint(folder)))


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("length", [2, 4, 7])
@pytest.mark.parametrize("tools", [None, TOOLS])
def test_deepseek_v32s_prompt_is_that_of_mlx_lm(thinking, length, tools, tmp_path):
    reference = pytest.importorskip("mlx_lm.chat_templates.deepseek_v32")
    complete = {"description": "", "parameters": {"type": "object", "properties": {}}}
    declared = [{"function": {"name": "", **complete, **tool["function"]}} for tool in tools or ()]
    expected = reference.apply_chat_template(
        HISTORY[:length], add_generation_prompt=True, enable_thinking=thinking, tools=declared
    )
    found = prompt(builtin("deepseek_v32", tmp_path), HISTORY[:length], tools=tools, template={"thinking": thinking})
    assert found == expected


def test_deepseek_v4s_prompt(tmp_path):
    prompts = builtin("deepseek_v4", tmp_path)
    assert prompt(prompts, USER) == "<｜begin▁of▁sentence｜><｜User｜>Hi<｜Assistant｜></think>"
    text = prompt(prompts, HISTORY, tools=TOOLS, template={"thinking": True})
    calls = FAMILIES["dsml"][1].replace('"now">\n', '"now">\n\n')
    assert text.startswith("<｜begin▁of▁sentence｜>Be brief\n\n## Tools\n")
    assert text.endswith(
        "tool calls.\n<｜User｜>One<｜Assistant｜><think>old</think>Yes<｜end▁of▁sentence｜><｜User｜>Two"
        f"<｜Assistant｜><think>new</think>\n\n{calls}<｜end▁of▁sentence｜>"
        "<｜User｜><tool_result>rain</tool_result>\n\n<tool_result>noon</tool_result><｜Assistant｜><think>"
    )
    assert "old" not in prompt(prompts, HISTORY[:4], template={"thinking": True})


K3_THOUGHT = "Hm.<|close|>think<|sep|><|open|>response<|sep|>"
K3_END = "<|close|>response<|sep|>{}<|close|>message<|sep|>"
K3_CALLS = (
    '<|open|>tools<|sep|><|open|>call tool="weather" index="1"<|sep|>'
    '<|open|>argument key="city" type="string"<|sep|>12<|close|>argument<|sep|>'
    '<|open|>argument key="days" type="number"<|sep|>3<|close|>argument<|sep|><|close|>call<|sep|>'
    '<|open|>call tool="now" index="2"<|sep|><|close|>call<|sep|><|close|>tools<|sep|>'
)


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize(
    ("options", "content", "calls", "fits"),
    [
        ({"tools": STRICT}, "Wait.", K3_CALLS, True),
        ({"tools": STRICT}, "No.", "", True),
        ({"tools": TOOLS, "tool_choice": "required"}, "", K3_CALLS, True),
        ({"tools": TOOLS, "tool_choice": "required"}, "No.", "", False),
        ({"schema": {"type": "array"}}, "[1]", "", True),
        ({"schema": {"type": "array"}}, "1", "", False),
    ],
    ids=range(6),
)
def test_kimi_k3_wraps_each_part_of_an_answer(options, content, calls, fits, thinking, tmp_path):
    prompts = builtin("kimi_k3", tmp_path)
    found = turn(prompts, template={"thinking": thinking}, **options)
    text = (K3_THOUGHT if thinking else "") + content + K3_END.format(calls)
    expected = ("Hm." if thinking else "", content, BOTH if calls else [])
    assert all(read(found.new_parser(), cut(prompts, text, seed)) == expected for seed in range(3))
    assert accepts(prompts, found, text) == fits


def test_kimi_k3s_prompt(tmp_path):
    text = prompt(builtin("kimi_k3", tmp_path), HISTORY, tools=TOOLS, reasoning_effort="low")
    assert "`thinking_effort=low`" in text
    assert K3_THOUGHT.replace("Hm.", "new") + K3_END.format(K3_CALLS) in text
    assert '<|open|>message role="tool" tool="now" index="2"<|sep|>noon<|close|>' in text


MARKERS = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"]


def tekken(folder, version=13, **changes):
    """Writes a tekken.json of 32 special tokens, the bytes, `ab`, and a token that is beyond the model's size."""
    tokens = [*(bytes([byte]) for byte in range(256)), b"ab", b"abc"]
    sizes = {"default_num_special_tokens": 32, "default_vocab_size": 32 + 257}
    values = {
        "config": {"pattern": r"\w+|\W", **sizes, "version": f"v{version}"},
        "vocab": [{"rank": rank, "token_bytes": base64.b64encode(token).decode()} for rank, token in enumerate(tokens)],
    }
    if version > 7:
        values["special_tokens"] = [{"rank": rank, "token_str": text} for rank, text in enumerate(MARKERS)]
    (folder / "tekken.json").write_text(json.dumps(values | changes))
    (folder / "config.json").write_text("{}")
    return PromptEncoder(Checkpoint(folder), sizes["default_vocab_size"])


def test_tekken_alone_is_a_tokenizer(tmp_path):
    prompts = tekken(tmp_path)
    assert prompts.tokenizer.encode("abc") == [1, 32 + 256, 32 + ord("c")]
    assert prompts.tokenizer.decode(prompts.tokenizer.encode("é ab")) == "é ab"
    assert prompts.stop_ids == {2}
    assert turn(prompts, [{"role": "user", "content": "[INST]"}]).ids.count(MARKERS.index("[INST]")) == 1


ARGUMENTS = json.dumps(BOTH[0][1])
RESULT_WITH_ID = "[TOOL_RESULTS]5feceb66f[TOOL_CONTENT]rain[/TOOL_RESULTS]"


@pytest.mark.parametrize(
    ("version", "after_tools"),
    [
        (7, f'[TOOL_CALLS][{{"name": "weather", "arguments": {ARGUMENTS}, "id": "5feceb66f"}}]</s>{RESULT_WITH_ID}'),
        (11, f"[THINK]new[/THINK][TOOL_CALLS]weather[CALL_ID]5feceb66f[ARGS]{ARGUMENTS}</s>{RESULT_WITH_ID}"),
        (13, f"[THINK]new[/THINK][TOOL_CALLS]weather[ARGS]{ARGUMENTS}</s>[TOOL_RESULTS]rain[/TOOL_RESULTS]"),
    ],
)
def test_tekkens_version_gives_the_prompt_format(version, after_tools, tmp_path):
    messages = [*HISTORY[:4], {**HISTORY[4], "tool_calls": CALLS[:1]}, HISTORY[5]]
    text = prompt(tekken(tmp_path, version), messages, tools=TOOLS)
    assert text.startswith("<s>[SYSTEM_PROMPT]Be brief[/SYSTEM_PROMPT]")
    assert f"[/AVAILABLE_TOOLS][INST]{'One' if version == 13 else 'Two'}[/INST]" in text
    assert text.endswith(f"[INST]Two[/INST]{after_tools}")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"vocab": [{"rank": 0, "token_bytes": "AA=="}]}, "ranks have gaps"),
        ({"vocab": [{"rank": 0, "token_bytes": "*"}]}, "is damaged"),
        ({"vocab": [{"rank": 0}]}, "vocab"),
        ({"config": {}}, "has no default_num_special_tokens"),
        ({"special_tokens": [{"rank": 1, "token_str": "<s>"}]}, "lacks <s> or </s>"),
    ],
)
def test_a_damaged_tekken_is_refused(changes, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        tekken(tmp_path, **changes)
