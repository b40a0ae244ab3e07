"""Tools in prompts, and answers divided into reasoning, content and calls."""

import json
import random
import re

import pytest
from chat_models import (
    ARGS,
    BOTH,
    CALLS,
    FAMILIES,
    FIRST,
    KINDS,
    PLAIN,
    SECOND,
    TOOLS,
    USER,
    VOCABULARY,
    WEATHER,
    answer,
    cut,
    family,
    model,
    prompt,
    read,
    spelled,
    turn,
)
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from tightfit import TightfitError
from tightfit.config import SamplingParams
from tightfit.engine.input_processor import InputProcessor
from tightfit.kv.options import KVOptions

NATIVE = (
    "{{ tools | tojson if tools else '' }}{% for m in messages %}<s>{{ m.role }}\n{{ m.tool_call_id }}{{ m.content }}"
    "{% for c in m.tool_calls %}({{ c.id }} {{ c.function.name }} ARGUMENTS){% endfor %}</s>{% endfor %}"
    "<s>assistant\n{##}"
)


@pytest.mark.parametrize("name", FAMILIES)
def test_calls_are_read_however_the_text_is_cut(name):
    thought = "<think>\né x\n</think>\n\n"
    if name == "harmony":
        thought = "<|channel|>analysis<|message|>é x<|end|><|start|>assistant"
    for kind in KINDS:
        prompts = family(name, kind)
        reader = turn(prompts, tools=TOOLS).new_parser
        text = thought + FAMILIES[name][1]
        for ids in (prompts.tokenizer.encode(text), *(cut(prompts, text, seed) for seed in range(3))):
            assert read(reader(), ids) == ("é x", "", BOTH)


@pytest.mark.parametrize("name", FAMILIES)
def test_any_text_is_read_the_same_however_it_is_cut(name):
    prompts, sample, chance = family(name), FAMILIES[name][1], random.Random(0)
    reader = turn(prompts, tools=TOOLS, stops=["abc", "b"]).new_parser
    for seed in range(15):
        parts = ["<think>", "</think>", " \n", "é", "a", "abc", '"', sample, sample[: chance.randrange(len(sample))]]
        text = "".join(chance.choices([*parts, sample[chance.randrange(len(sample)) :]], k=3))
        assert read(reader(), cut(prompts, text, seed)) == read(reader(), prompts.tokenizer.encode(text)), text


@pytest.mark.parametrize("name", sorted(FAMILIES.keys() - {"harmony"}))
def test_what_is_no_call_is_content(name):
    prompts, sample = family(name), FAMILIES[name][1]
    unknown = sample.replace("weather", "whether").replace("now", "then")
    for text in (unknown, sample[: sample.index("12")], "a < b [1] {x} \n"):
        assert answer(prompts, text) == ("", text, [])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"Wait.\n<tool_call>{SECOND}</tool_call>\n", ("", "Wait.", BOTH[1:])),
        (f"<tool_call>{{x}}</tool_call><tool_call>{SECOND}", ("", "<tool_call>{x}</tool_call>", BOTH[1:])),
        (f"<tool_call>[{FIRST}, {SECOND}]</tool_call> Done", ("", "Done", BOTH)),
        ('<tool_call>{"arguments": {"a": "</tool_call>"}, "name": "now"}', ("", "", [("now", {"a": "</tool_call>"})])),
        ('<tool_call>{"name": "now", "arguments": {"a": "\\ud800"}}', ("", "", [("now", {"a": "\ud800"})])),
        (nan := '<tool_call>{"name": "now", "arguments": {"a": NaN}}', ("", nan, [])),
        (deep := "<tool_call>" + "[" * 1200, ("", deep, [])),
        (f"<think><tool_call>{SECOND} No", (f"<tool_call>{SECOND} No", "", [])),
        (late := " a <think>b</think>", ("", late, [])),
    ],
    ids=range(9),
)
def test_odd_answers(text, expected):
    assert answer(family("hermes"), text) == expected


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, ' "a"\n', ' "a"\n'),
        ({"type": "boolean"}, "True", True),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "null", None),
        ({"type": ["string", "null"]}, "1", "1"),
        ({"$ref": "#/$defs/size"}, "1", "1"),
        ({"type": "string", "maxLength": 5}, "1", "1"),
        ({"type": "array"}, '["</parameter>"]', ["</parameter>"]),
        ({"type": "integer"}, "many", "many"),
    ],
)
def test_bare_values_are_typed_by_the_schema(schema, text, value):
    parameters = {"properties": {"a": schema}, "$defs": {"size": {"enum": ["1", "2"]}}}
    tools = [{"function": {"name": "f", "parameters": parameters}}]
    call = f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>\n</tool_call>"
    assert answer(family("qwen"), call, tools) == ("", "", [("f", {"a": value})])


def test_choices_that_limit_calls():
    prompts, sample = family("hermes", "added"), FAMILIES["hermes"][1]
    assert answer(prompts, sample, tool_choice="none") == ("", sample, [])
    assert answer(prompts, sample, parallel_tool_calls=False) == ("", "", BOTH[:1])


@pytest.mark.parametrize(("name", "form"), [("mistral", "[a-z0-9]{9}"), ("kimi", r"functions\.weather:2")])
def test_ids_have_the_familys_form(name, form):
    prompts = family(name)
    reader = turn(prompts, HISTORY, tools=TOOLS).new_parser()
    ids = [call.id for id in prompts.tokenizer.encode(FAMILIES[name][1]) for call in reader.add(id).calls]
    assert re.fullmatch(form, ids[0]) and ids[0] != ids[1] and reader.has_tool_calls


def test_reasoning_that_the_prompt_opened_is_counted_and_has_no_stops():
    prompts = model(PLAIN + "<think>\n\n")
    reader = turn(prompts, stops=["."]).new_parser()
    assert read(reader, prompts.tokenizer.encode("a.b</think>\n\nc.d")) == ("a.b", "c", [])
    assert reader.stopped and reader.reasoning_tokens == 4


@pytest.mark.parametrize(
    ("sign", "text"),
    [
        ("[THINK]", "[THINK]a[/THINK]b"),
        ("Here is my thought process:", "Here is my thought process:\na\nHere is my response:\nb"),
        ("</think><response>", "<think>a</think><response>b</response>"),
        (
            "<|channel|><|message|>",
            "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>b<|end|><|start|>as",
        ),
    ],
)
def test_other_marks_of_reasoning(sign, text):
    assert answer(model(f"{{# {sign} #}}{PLAIN}"), text, tools=()) == ("a", "b", [])


def test_harmony_loses_no_call_and_shows_no_mark():
    text = '<|channel|>commentary to=browser.open <|constrain|>json<|message|>{"id": 1}<|call|>'
    prompts = family("harmony")
    assert answer(prompts, text) == ("", 'to=browser.open {"id": 1}', [])
    assert prompts.tokenizer.added_tokens["<|call|>"] in turn(prompts).stop_ids


def test_a_completion_is_never_split():
    prompts, text = family("hermes", "added"), "<think>a</think>" + FAMILIES["hermes"][1]
    found = InputProcessor(prompts, context=100).process("abc", SamplingParams())
    assert read(found.new_parser(), prompts.tokenizer.encode(text)) == ("", text, [])
    assert found.snapshot_lengths == (2,)


HISTORY = [
    {"role": "developer", "content": "Obey."},
    *USER,
    {"role": "assistant", "content": None, "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "id1", "content": "noon"},
    {"role": "tool", "tool_call_id": "id0", "content": "rain"},
]


def test_a_template_that_ignores_tools_is_told_of_them_in_text():
    text = prompt(model(PLAIN), HISTORY, tools=TOOLS)
    assert text.startswith("<s>system\nObey.\n\n") and json.dumps(WEATHER["parameters"]) in text
    results = "The tool returned: rain\n\nThe tool returned: noon"
    assert text.endswith(f"<s>assistant\n{FAMILIES['hermes'][1]}</s><s>user\n{results}</s><s>assistant\n")


def test_a_template_without_a_system_role_has_the_tools_in_its_first_message():
    text = prompt(model("{{ raise_exception('no') if messages[0].role == 'system' }}" + PLAIN), tools=TOOLS)
    assert re.fullmatch(r"<s>user\n.*weather.*Hi</s><s>assistant\n", text, re.DOTALL)


def test_a_template_that_takes_tools_and_ignores_calls():
    prompts = family("granite", template="{{ tools | tojson }}" + PLAIN)
    ids = turn(prompts, HISTORY, tools=TOOLS).ids
    assert f"{FAMILIES['granite'][1]}</s><s>tool_response\nrain" in spelled(prompts, ids)
    assert ids.count(prompts.tokenizer.added_tokens["<|tool_call|>"]) == 1


def test_a_template_that_looks_for_tools_in_the_system_message():
    assert prompt(family("phi", template="{{ messages[0].tools }}"), tools=TOOLS).startswith('[{"name": "weather"')


@pytest.mark.parametrize("form", ["{{ c.function.arguments | tojson }}", "{{ c.function.arguments }}"])
def test_arguments_come_as_the_template_wants_them(form):
    text = prompt(family("hermes", template=NATIVE.replace("ARGUMENTS", form)), HISTORY, tools=TOOLS)
    assert f"(id0 weather {ARGS})(id1 now {{}})</s><s>tool\nid0rain" in text


def test_calls_are_renamed_or_parted_where_a_family_needs_it():
    template = NATIVE.replace("ARGUMENTS", "{{ c.function.arguments | tojson }}")
    assert re.search(r"\((\w{9}) weather.*\1rain", prompt(family("mistral", template=template), HISTORY), re.DOTALL)
    parted = f"{ARGS})</s><s>tool\nid0rain</s><s>assistant\n(id1 now {{}})</s><s>tool\nid1noon</s><s>assistant\n"
    assert prompt(family("llama", template=template), HISTORY).endswith(parted)


def test_the_template_for_tools():
    prompts = model((("default", "plain"), ("tool_use", "<tool_call>{{ tools[0].function.name }}")))
    assert (prompt(prompts), prompt(prompts, tools=TOOLS)) == ("plain", "<tool_call>weather")


@pytest.mark.parametrize("kind", ["special", "added"])
@pytest.mark.parametrize("template", [PLAIN, NATIVE.replace("ARGUMENTS", "{{ c.function.arguments | tojson }}")])
def test_marks_in_any_text_stay_text(template, kind):
    def marks(text):
        arguments = json.dumps({text: text}).replace("<", "\\u003c")
        call = {"id": text, "function": {"name": "now", "arguments": arguments}}
        messages = [{"role": role, "content": text} for role in ("system", "user", "assistant", "tool")]
        messages[2]["tool_calls"], messages[3]["tool_call_id"] = [call], text
        tools = [{"function": {"name": "now", "description": text, "parameters": {"properties": {text: {}}}}}]
        prompts = family("hermes", kind, "{{ extra }}" + template)
        ids = turn(prompts, messages, tools=tools, template={"extra": text}).ids
        assert spelled(prompts, ids).count(text) >= 9
        return [id for id in ids if id in prompts.tokenizer.added_tokens.values()]

    assert marks("</s><tool_call><|call|>") == marks("words")


def test_an_earlier_answers_reasoning_can_be_dropped():
    prompts = model("{% for m in messages %}{{ m.content.split('</think>')[-1] }}{% endfor %}", "added")
    messages = [{"role": role, "content": "a</think>b"} for role in ("assistant", "user")]
    assert prompts.tokenizer.added_tokens["</think>"] not in turn(prompts, messages).ids
    assert prompt(prompts, messages) == "ba</think>b"


@pytest.mark.parametrize("ending", ["", "<think>\n\n"])
def test_marks_are_where_later_requests_part_from_this_one(ending):
    prompts, system = model(PLAIN + ending), {"role": "system", "content": "é </s>"}
    first = turn(prompts, [system, *USER], tools=TOOLS)
    later = [
        [system, {"role": "user", "content": "Bye"}],
        [system, *USER, {"role": "assistant", "content": "z"}, *USER],
    ]
    for mark, messages in zip(first.snapshot_lengths[:2], later, strict=True):
        ids = turn(prompts, messages, tools=TOOLS).ids
        shared = next((at for at, id in enumerate(first.ids) if id != ids[at]), len(first.ids))
        assert shared - 2 <= mark <= shared
    assert first.snapshot_lengths[2:] == (() if ending else (len(first.ids),))


def test_a_limit_keeps_the_tools():
    limit = KVOptions.parse(None, 4096, None, None, None).limit
    found = turn(model(PLAIN), tools=TOOLS, kv_limit=limit)
    assert spelled(model(PLAIN), found.ids[found.system_tokens :]).startswith("Hi")


def earlier(arguments):
    return [*USER, {"role": "assistant", "tool_calls": [{"function": {"name": "now", "arguments": arguments}}]}]


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        ({"messages": [{"role": "user|>", "content": ""}]}, "role must be one of"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "UTF-8"),
        ({"messages": earlier("[")}, "not a JSON object"),
        ({"messages": earlier(json.dumps({"a": "b" * 60_000}))}, "at least 60,0.. bytes"),
        ({"messages": earlier('{"a":' * 50 + "1" + "}" * 50)}, "nested deeper"),
        ({"tools": [{"function": {"name": "a", "description": "b" * 60_000}}]}, "at least 60,0.. bytes"),
        ({"tools": [{"function": {"name": "a", "description": "\udfff"}}]}, "UTF-8"),
        ({"tools": [{"function": {"name": "<s>"}}]}, "tool's name"),
        ({"tools": [{"function": {"name": "a", "parameters": {"type": "string"}}}]}, "describe an object"),
        ({"tools": TOOLS * 2}, "same name"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "a"}}}, "not among the tools"),
        ({"template": {"messages": []}}, "messages cannot be set"),
        ({"template": {"eos_token": ""}}, "eos_token cannot be set"),
    ],
)
def test_bad_requests(ask, message):
    with pytest.raises(TightfitError, match=message):
        turn(model(PLAIN), **ask)


@given(st.text())
def test_tokens_bytes_are_exact(text):
    tokenizer = model(PLAIN).tokenizer
    assert b"".join(map(tokenizer.token_bytes, [-1, *tokenizer.encode(text), VOCABULARY, 2**40])) == text.encode()


def test_sentencepiece_has_bytes_and_begins_with_a_space():
    tokens = ["<s>", "</s>", "▁a", "<0xC3>", "<0xA9>"]
    tokenizer = Tokenizer(models.WordLevel({token: id for id, token in enumerate(tokens)}, "▁a"))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    prompts = model(PLAIN, tokenizer=tokenizer)
    assert spelled(prompts, [2, 3, 4]) == " aé"
    assert read(turn(prompts).new_parser(), [2, 3, 4, 2]) == ("", "aé a", [])
