"""A tokenizer and chat templates for each tool format, with helpers that parse answers."""
# ruff: noqa: RUF001

import json
import random
import re
import tempfile
from functools import cache
from pathlib import Path

import tiny
from tokenizers import Tokenizer, pre_tokenizers

from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.config import SamplingParams
from tightfit.engine.input_processor import Chat, InputProcessor
from tightfit.engine.prompt_encoder import PromptEncoder

PLAIN = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}<s>assistant\n{##}"
PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer", "minimum": 1, "maximum": 9}}
WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": PROPERTIES, "required": ["city"]}}
TOOLS = [{"type": "function", "function": function} for function in (WEATHER, {"name": "now"})]
USER = [{"role": "user", "content": "Hi"}]
ARGS = '{"city": "12", "days": 3}'
BOTH = [("weather", {"city": "12", "days": 3}), ("now", {})]
FIRST, SECOND = f'{{"name": "weather", "arguments": {ARGS}}}', '{"name": "now", "arguments": {}}'
BEGIN, SEP, END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
DSML = (
    '<｜DSML｜tool_calls>\n<｜DSML｜invoke name="weather">\n<｜DSML｜parameter name="city" string="true">12'
    '</｜DSML｜parameter>\n<｜DSML｜parameter name="days" string="false">3</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
    '<｜DSML｜invoke name="now">\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>'
)
# What marks a dialect's template, and BOTH calls as its models write them.
FAMILIES = {
    "hermes": ("<tool_call>", f"<tool_call>\n{FIRST}\n</tool_call>\n<tool_call>\n{SECOND}\n</tool_call>"),
    "qwen": (
        "<tool_call><parameter=",
        "<tool_call>\n<function=weather>\n<parameter=city>\n12\n</parameter>\n<parameter=days>\n3\n</parameter>\n"
        "</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
    ),
    "glm": (
        "<tool_call><arg_key>",
        "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>12</arg_value>\n<arg_key>days</arg_key>\n"
        "<arg_value>3</arg_value>\n</tool_call>\n<tool_call>now\n</tool_call>",
    ),
    "glm-4.7": (
        "<tool_call>{function-name}<arg_key>",
        "<tool_call>weather<arg_key>city</arg_key><arg_value>12</arg_value><arg_key>days</arg_key>"
        "<arg_value>3</arg_value></tool_call><tool_call>now</tool_call>",
    ),
    "llama": ('<|start_header_id|>ipython "parameters"', f"{FIRST}; {SECOND}".replace("arguments", "parameters")),
    "mistral-list": ("[TOOL_CALLS]", f"[TOOL_CALLS][{FIRST}, {SECOND}]"),
    "mistral": ("[TOOL_CALLS][ARGS]", f"[TOOL_CALLS]weather[ARGS]{ARGS}[TOOL_CALLS]now[ARGS]{{}}"),
    "mistral-ids": (
        "[TOOL_CALLS][CALL_ID]",
        f"[TOOL_CALLS]weather[CALL_ID]abcdefghi[ARGS]{ARGS}[TOOL_CALLS]now[CALL_ID]123456789[ARGS]{{}}",
    ),
    "deepseek-3": (
        "<｜tool▁calls▁begin｜>```json",
        f"<｜tool▁calls▁begin｜>{BEGIN}function{SEP}weather\n```json\n{ARGS}\n```{END}\n"
        f"{BEGIN}function{SEP}now\n```json\n{{}}\n```{END}<｜tool▁calls▁end｜>",
    ),
    "deepseek-3.1": (
        "<｜tool▁calls▁begin｜>",
        f"<｜tool▁calls▁begin｜>{BEGIN}weather{SEP}{ARGS}{END}{BEGIN}now{SEP}{{}}{END}<｜tool▁calls▁end｜>",
    ),
    "dsml": ("<｜DSML｜tool_calls>", DSML),
    "dsml-3.2": ("<｜DSML｜function_calls>", DSML.replace("tool_calls", "function_calls")),
    "minimax": (
        "<minimax:tool_call>",
        '<minimax:tool_call>\n<invoke name="weather">\n<parameter name="city">12</parameter>\n<parameter name="days">3'
        '</parameter>\n</invoke>\n<invoke name="now">\n</invoke>\n</minimax:tool_call>',
    ),
    "gemma": (
        "<|tool_call>",
        '<|tool_call>call:weather{city:<|"|>12<|"|>,days:3}<tool_call|><|tool_call>call:now{}<tool_call|>',
    ),
    "kimi": (
        "<|tool_calls_section_begin|>",
        f"<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>{ARGS}"
        "<|tool_call_end|><|tool_call_begin|>functions.now:1<|tool_call_argument_begin|>{}<|tool_call_end|>"
        "<|tool_calls_section_end|>",
    ),
    "granite": ("<|tool_call|><|start_of_role|>", f"<|tool_call|>[{FIRST}, {SECOND}]"),
    "nemotron": ("<TOOLCALL>", f"<TOOLCALL>[{FIRST}, {SECOND}]</TOOLCALL>"),
    "phi": ("<|/tool|>", f"<|tool_call|>[{FIRST}, {SECOND}]<|/tool_call|>"),
    "harmony": (
        "<|channel|><|message|>",
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGS}<|end|>"
        "<|start|>assistant to=functions.now<|channel|>commentary json<|message|>{}",
    ),
}
MARK = re.compile(r"<(?!/?(?:function|parameter|invoke|｜DSML))[^<>\s]+>|｜DSML｜|\[[A-Z_]+]")
K3_MARKS = ("<|open|>", "<|sep|>", "<|close|>")
MARKS = sorted({*MARK.findall(str(FAMILIES)), "<think>", "</think>", "<|call|>", "<|channel>", "<channel|>", *K3_MARKS})
KINDS = ("special", "added", "text")
MERGED = [">\n", "\n<", '"}', "}}", "}]", "call", "><", ": ", ', "', "think", "é"]
VOCABULARY = 340
FOLDERS = tempfile.TemporaryDirectory()


@cache
def model(template, kind="special", tokenizer=None):
    """Marks are tokens of this `kind`."""
    if tokenizer is None:
        tokenizer = json.loads(tiny.byte_tokenizer().to_str())
        vocabulary, spell = tokenizer["model"]["vocab"], pre_tokenizers.ByteLevel(False, use_regex=False)
        vocabulary |= {spell.pre_tokenize_str(text)[0][0]: id for id, text in enumerate(MERGED, len(vocabulary))}
        tokenizer = Tokenizer.from_str(json.dumps(tokenizer))
        {"special": tokenizer.add_special_tokens, "added": tokenizer.add_tokens, "text": len}[kind](MARKS)
    folder = Path(tempfile.mkdtemp(dir=FOLDERS.name))
    tokenizer.save(str(folder / "tokenizer.json"))
    source = [{"name": name, "template": text} for name, text in template] if isinstance(template, tuple) else template
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>", "chat_template": source}))
    (folder / "config.json").write_text("{}")
    return PromptEncoder(Checkpoint(folder), VOCABULARY)


def family(name, kind="special", template=PLAIN):
    return model(f"{{# {FAMILIES[name][0]} </think> #}}{template}", kind)


def turn(prompts, messages=USER, *, context=4000, kv_limit=None, schema=None, template=None, stops=None, **options):
    """Processes a chat. The options are those of `SamplingParams`, three of them under shorter names."""
    response_format = None if schema is None else {"type": "json_schema", "schema": schema}
    params = SamplingParams(response_format=response_format, chat_template_kwargs=template, stop=stops, **options)
    return InputProcessor(prompts, context=context, kv_limit=kv_limit).process(Chat(messages), params)


def spelled(prompts, ids):
    return b"".join(map(prompts.tokenizer.token_bytes, ids)).decode()


def prompt(prompts, messages=USER, **ask):
    return spelled(prompts, turn(prompts, messages, **ask).ids)


@cache
def ids_by_bytes(prompts):
    return {prompts.tokenizer.token_bytes(id): id for id in range(2, VOCABULARY)}


def cut(prompts, text, seed):
    """One of the ways in which a model could write the text."""
    tokens = ids_by_bytes(prompts)
    data, ids, chance = text.encode(), [], random.Random(seed)
    while data:
        token = chance.choice([data[:size] for size in range(1, min(len(data), 40) + 1) if data[:size] in tokens])
        ids, data = [*ids, tokens[token]], data[len(token) :]
    return ids


def read(reader, ids):
    deltas = [*(reader.add(id) for id in ids if not reader.stopped), reader.finish()]
    calls = [(call.name, json.loads(call.arguments)) for delta in deltas for call in delta.calls]
    return "".join(delta.reasoning for delta in deltas), "".join(delta.content for delta in deltas), calls


def answer(prompts, text, tools=TOOLS, **ask):
    return read(turn(prompts, tools=tools, **ask).new_parser(), prompts.tokenizer.encode(text))


CALLS = [
    {"id": f"id{number}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    for number, (name, arguments) in enumerate(BOTH)
]
