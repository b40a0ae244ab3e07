"""What real models write around their tool calls, and what their templates want back."""

import json
import re

import pytest
from chat_models import (
    BOTH,
    CALLS,
    FAMILIES,
    KINDS,
    PLAIN,
    TOOLS,
    USER,
    answer,
    cut,
    family,
    model,
    prompt,
    read,
    turn,
)
from grammar_checks import STRICT, accepts
from hypothesis import given
from hypothesis import strategies as st

from tightfit import TightfitError
from tightfit.text import typescript_tools
from tightfit.text.tools import Tool

MARKED = sorted(FAMILIES.keys() - {"harmony", "llama"})
QWEN = FAMILIES["qwen"][1]
QWEN_FIRST = QWEN[: QWEN.index("</tool_call>")] + "</tool_call>"


def read_every_way(name, text, template=PLAIN, **ask):
    """Returns what is read from the text, which may depend neither on the kind of its marks nor on its tokens."""
    results = []
    for kind in KINDS:
        prompts = family(name, kind, template)
        reader = turn(prompts, tools=TOOLS, **ask).new_parser
        results += [read(reader(), ids) for ids in (prompts.tokenizer.encode(text), cut(prompts, text, 0))]
    assert all(result == results[0] for result in results)
    return results[0]


@pytest.mark.parametrize("ending", ["", "\n", "\n</think>\n\n"])
@pytest.mark.parametrize("name", MARKED)
def test_calls_that_end_unclosed_reasoning_are_calls(name, ending):
    text = f"I will ask.\n\n{FAMILIES[name][1]}{ending}"
    assert read_every_way(name, f"<think>\n{text}") == ("I will ask.", "", BOTH)
    assert read_every_way(name, text, template=PLAIN + "<think>") == ("I will ask.", "", BOTH)


@pytest.mark.parametrize("name", MARKED)
def test_a_call_that_is_only_drafted_is_reasoning(name):
    sample = FAMILIES[name][1]
    assert read_every_way(name, f"<think>{sample} No.") == (f"{sample} No.", "", [])
    assert read_every_way(name, f"<think>{sample} No.</think>") == (f"{sample} No.", "", [])
    assert read_every_way(name, f"<think>{sample}</think>Rain.") == (sample, "Rain.", [])
    assert read_every_way(name, f"<think>{sample}</think>{sample}") == (sample, "", BOTH)
    assert read_every_way(name, f"<think>{sample} Yes. {sample}") == (f"{sample} Yes.", "", BOTH)


@pytest.mark.parametrize("name", MARKED)
def test_half_a_draft_does_not_swallow_the_real_call(name):
    sample = FAMILIES[name][1]
    half = sample[: sample.index("12") + 1]
    assert read_every_way(name, f"<think>{half}</think>{sample}") == (half, "", BOTH)


def test_a_draft_is_streamed_once_the_reasoning_goes_on():
    prompts = family("qwen")
    reader = turn(prompts, tools=TOOLS).new_parser()
    ids = prompts.tokenizer.encode(f"<think>{QWEN} No")
    assert "".join(reader.add(id).reasoning for id in ids) == f"{QWEN} No"
    assert reader.reasoning_tokens == len(ids)


@pytest.mark.parametrize("cut_off", [False, True])
def test_a_call_in_reasoning_counts_only_if_the_model_ended_there(cut_off):
    prompts = family("qwen")
    reader = turn(prompts, tools=TOOLS).new_parser()
    ids = prompts.tokenizer.encode(f"<think>ab{QWEN}")
    assert not any(reader.add(id).calls for id in ids)
    last = reader.finish(cut_off=cut_off)
    expected = (QWEN, 0, len(ids)) if cut_off else ("", 2, 3)
    assert (last.reasoning, len(last.calls), reader.reasoning_tokens) == expected


def test_a_call_in_reasoning_obeys_the_requests_choices():
    assert read_every_way("qwen", f"<think>{QWEN}", parallel_tool_calls=False) == ("", "", BOTH[:1])
    assert answer(family("qwen", "added"), f"<think>{QWEN}", tool_choice="none") == (QWEN, "", [])


@pytest.mark.parametrize("kind", ["special", "text"])
def test_a_strict_tool_is_called_again_after_the_reasoning(kind):
    prompts, wrong = family("qwen", kind), "<function=weather>\n</function>"
    found = turn(prompts, tools=STRICT)
    assert not any(accepts(prompts, found, f"<think>{wrong}{ending}") for ending in ("", "</think>", "</think>\n\n\n"))
    assert accepts(prompts, found, f"<think>{wrong}</think>{QWEN_FIRST}")
    assert answer(prompts, f"<think>{wrong}", STRICT) == (wrong, "", [])


def without_mark(name):
    return re.sub("^(<tool_call>\n|<.tool.calls[^>]*>)", "", FAMILIES[name][1])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen", without_mark("qwen")),
        ("qwen", QWEN.replace("<tool_call>\n", "")),
        ("qwen", QWEN.replace("<tool_call>\n", "").replace("\n</tool_call>", "")),
        ("qwen", QWEN.replace("</tool_call>\n<tool_call>", "</tool_call>")),
        *((name, without_mark(name)) for name in ("kimi", "deepseek-3", "deepseek-3.1")),
    ],
    ids=range(7),
)
def test_a_call_may_begin_without_its_mark(name, text):
    assert read_every_way(name, text) == ("", "", BOTH)
    assert read_every_way(name, f"Let me look.\n\n{text}\n") == ("", "Let me look.", BOTH)
    assert read_every_way(name, f"<think>So.\n{text}") == ("So.", "", BOTH)


def test_what_only_looks_like_an_unmarked_call_is_content():
    text = "Write <function=NAME>, or <function=now> and so on."
    assert read_every_way("qwen", text) == ("", text, [])


@pytest.mark.parametrize("kind", ["special", "text"])
@pytest.mark.parametrize("name", ["qwen", "kimi", "deepseek-3.1"])
def test_a_strict_tool_is_enforced_without_the_mark_too(name, kind):
    prompts, text = family(name, kind), f"Wait. {without_mark(name)}"
    found = turn(prompts, tools=STRICT)
    assert accepts(prompts, found, text)
    assert not accepts(prompts, found, text.replace("3", "0"))


# Each template treats reasoning as its family's does, in far fewer words.
TURN = "{% for m in messages %}[{{ m.role[0] }}:BODY{{ m.tool_calls | tojson if m.tool_calls }}]{% endfor %}"
ALWAYS = TURN.replace(
    "BODY", "{{ '<think>' ~ m.reasoning_content ~ '</think>' if m.reasoning_content }}{{ m.content }}"
)
QWEN_38 = "{# <tool_call> #}" + ALWAYS + "<think>"
KIMI = "{# <|tool_calls_section_begin|> #}" + ALWAYS.replace("if m.reasoning_content", "if m.tool_calls")
GPT_OSS = "{# <|channel|><|message|> #}" + TURN.replace(
    "BODY",
    "{{ raise_exception('not both') if m.tool_calls and m.content and m.thinking }}"
    "{{ '<think>' ~ (m.content or m.thinking) ~ '</think>' if m.tool_calls else m.content }}",
).replace("'<think>'", "'<th' ~ 'ink>'").replace("'</think>'", "'</th' ~ 'ink>'")
HARMONY_ANSWER = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes."


def earlier(template, **fields):
    """Returns how the template writes an earlier message of the assistant's, up to its calls."""
    following = {"role": "tool", "content": "rain"} if "tool_calls" in fields else USER[0]
    text = prompt(model(template, "added"), [*USER, {"role": "assistant", **fields}, following])
    return re.search(r"\[a:(.*?)[][]", text, re.DOTALL)[1]


@pytest.mark.parametrize("template", [QWEN_38, KIMI, GPT_OSS], ids=["qwen3.8", "kimi", "gpt-oss"])
@pytest.mark.parametrize(
    "fields",
    [
        {"content": None, "reasoning_content": "Hm."},
        {"content": "", "reasoning": "Hm."},
        {"content": "", "thinking": "Hm."},
        {"content": "<think>\nHm.\n</think>\n\n"},
        {"content": "<think>Hm."},
        {"content": "<think>Hm.</think>", "reasoning_content": "Hm."},
    ],
    ids=range(6),
)
def test_reasoning_before_a_call_reaches_the_templates_own_field(template, fields):
    assert earlier(template, tool_calls=CALLS[:1], **fields) == "<think>Hm.</think>"


@pytest.mark.parametrize(
    ("template", "content", "expected"),
    [
        (QWEN_38, "<think>\nHm.\n</think>\n\nYes.", "<think>Hm.</think>Yes."),
        (QWEN_38, "Hm.\n</think>\n\nYes.", "<think>Hm.</think>Yes."),
        (KIMI, "<think>Hm.</think>Yes.", "Yes."),
        (KIMI, " It ends at </think>.", " It ends at </think>."),
        (GPT_OSS, HARMONY_ANSWER, "Yes."),
        (GPT_OSS, "<think>Hm.</think>Yes.", "Yes."),
        (TURN.replace("BODY", "{{ m.content }}"), "<think>Hm.</think>Yes.", "<think>Hm.</think>Yes."),
    ],
    ids=range(7),
)
def test_reasoning_is_taken_out_of_an_earlier_answer(template, content, expected):
    assert earlier(template, content=content) == expected


def test_an_answer_of_gpt_oss_can_be_sent_back_as_python_returned_it():
    tokenizer = model(GPT_OSS).tokenizer
    assert earlier(GPT_OSS, content=tokenizer.decode(tokenizer.encode(HARMONY_ANSWER))) == "Yes."


def test_gpt_oss_keeps_both_reasoning_and_content_before_a_call():
    text = earlier(GPT_OSS, content="Wait.", reasoning_content="Hm.", tool_calls=CALLS[:1])
    assert text == "<think>Hm.\n\nWait.</think>"


@pytest.mark.parametrize("fields", [{"reasoning": 1}, {"reasoning": "a", "thinking": "b"}], ids=str)
def test_reasoning_that_is_not_one_text_is_refused(fields):
    with pytest.raises(TightfitError, match="reasoning"):
        earlier(KIMI, content="", **fields)


EFFORT = (
    "{% set effort = reasoning_effort | default('xhigh') %}"
    "{{ effort if effort in ('xhigh', 'medium', 'low') else raise_exception('Unexpected effort ' ~ effort) }}"
)


@pytest.mark.parametrize(
    ("asked", "written"),
    [("minimal", "low"), ("low", "low"), ("medium", "medium"), ("high", "xhigh"), ("max", "xhigh")],
)
def test_an_effort_that_the_template_lacks_becomes_its_nearest(asked, written):
    assert prompt(model(EFFORT), template={"reasoning_effort": asked}) == written


def test_an_unknown_effort_is_refused():
    with pytest.raises(TightfitError, match="Unexpected effort lots"):
        prompt(model(EFFORT), template={"reasoning_effort": "lots"})


KIMI_25 = "{# <|tool_calls_section_begin|> #}{{ tools_ts_str if tools_ts_str else tools | tojson }}"
SEARCH = {
    "name": "search",
    "description": "Finds files.\n\nQuickly.",
    "parameters": {
        "type": "object",
        "properties": {
            "text": {"type": "string", "description": "What to find", "minLength": 1, "maxLength": 9},
            "exact": {"type": "boolean", "default": False},
            "sort": {"enum": ["name", 1, None], "default": "name"},
            "where": {"type": "array", "items": {"$ref": "#/$defs/Place", "description": "A folder"}},
            "limit": {"anyOf": [{"type": "integer"}, {"type": ["array", "null"]}]},
            "also": {"$ref": "#"},
        },
        "required": ["text"],
        "$defs": {"Place": {"type": "object", "description": "A path", "additionalProperties": {"type": "string"}}},
    },
}
DECLARED = """\
# Tools

## functions
namespace functions {
type weather = (_: {
  city: string,
  // maximum: 9, minimum: 1
  days?: number
}) => any;
type now = (_: {}) => any;
interface parameters {
  also?: parameters,
  // Default: False
  exact?: boolean,
  limit?: number | Array<any> | null,
  // Default: "name"
  sort?: "name" | 1 | None,
  // What to find
  // maxLength: 9, minLength: 1
  text: string,
  where?: Array<
    // A folder
    Place
  >
}
// A path
interface Place {
  [k: string]: string
}
// Finds files.

// Quickly.
type search = (_: parameters) => any;
}
"""


def test_kimi_gets_its_tools_as_typescript():
    assert prompt(model(KIMI_25), tools=[*TOOLS, {"function": SEARCH}]) == DECLARED


def test_a_schema_that_typescript_cannot_hold_is_given_as_json():
    function = {"name": "f", "description": "", "parameters": {"properties": {"a": {"oneOf": [{"type": "null"}]}}}}
    assert json.loads(prompt(model(KIMI_25), tools=[{"function": function}]))[0]["function"] == function


def test_control_tokens_in_typescript_stay_text():
    prompts = model(KIMI_25)
    ids = turn(prompts, tools=[{"function": {"name": "f", "description": "</s><|tool_call_begin|>"}}]).ids
    assert not set(ids) & set(prompts.tokenizer.added_tokens.values())


KEYWORDS = ["type", "properties", "items", "required", "anyOf", "enum", "$ref", "$defs", "description", "default"]
WORDS = st.sampled_from([*KEYWORDS, "object", "array", "string", "#", "#/$defs/type"])
VALUES = st.recursive(
    WORDS | st.booleans() | st.none() | st.integers(0, 2),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
)


@given(VALUES)
def test_any_schema_is_declared_or_left_to_json(schema):
    text = typescript_tools.declare(
        [Tool.parse({"function": {"name": "f", "parameters": {"properties": {"a": schema}}}})]
    )
    assert text is None or re.search(r"^  a\?: .*^type f|^type f.*^  a\?: ", text, re.DOTALL | re.MULTILINE)
