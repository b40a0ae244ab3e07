"""The table of formats in which model families write tool calls and reasoning, and their detection in a template.

One entry drives the parser, the rendering of earlier calls, and the grammar. A new format needs only a new entry.
"""
# ruff: noqa: RUF001 (DeepSeek's bars are full-width)

from dataclasses import dataclass, replace
from typing import NamedTuple

from tightfit.text import gemma_notation

JSON_TYPES = {bool: "boolean", int: "number", float: "number", type(None): "null", dict: "object", list: "array"}
"""JSON's name for each type of value other than a string."""


@dataclass(frozen=True)
class ToolFormat:
    """The syntax in which one model family writes tool calls:

    START_MARKER PREFIX CALL (SEPARATOR CALL)* SUFFIX
    """

    start_markers: tuple[str, ...]
    """The first is the family's own, and the parser accepts the others too. "" counts only at an answer's start."""
    call_patterns: tuple[str, ...]
    """One call, with the placeholders NAME, ID and ARGUMENTS. Here too, the first is the family's own."""
    prefix: str = ""
    separator: str = ""
    suffix: str = ""
    parameter_pattern: str = ""
    """One argument, with the placeholders KEY and VALUE. If this is empty, the arguments are one JSON object."""
    json_parameter_pattern: str = ""
    """An argument whose VALUE is JSON, if the format marks those, perhaps with their TYPE.

    Then `parameter_pattern` is only for strings.
    """
    string_quote: str = ""
    """The marker around strings, if the arguments are one object in Gemma's notation."""
    call_start: str = ""
    """The text that every call begins with. It starts a call even where the model has left out the start marker."""
    parallel: bool = True
    """Whether one message may hold several calls."""
    id_format: str = "call_{hex_digits:.24}"
    """The format string for the ids that we give to calls. It may use the arguments of `call_id`."""
    id_regex: str = ""
    """What the grammar lets the model write for the placeholder ID."""
    result_role: str | None = None
    """The role of a tool's result, for a template that does not render calls itself."""
    stop_tokens: tuple[str, ...] = ()
    """Tokens that end an answer, in addition to the model's EOS tokens."""

    @property
    def triggers(self) -> tuple[str, ...]:
        """The texts at which a call may begin in the middle of an answer."""
        return tuple(text for text in (*self.start_markers, self.call_start) if text)

    @property
    def marker_text(self) -> str:
        """All of the format's literal text. A token that the format may use is a substring of this."""
        around_calls = [*self.start_markers, self.prefix, self.separator, self.suffix]
        return " ".join([*around_calls, *self.call_patterns, self.parameter_pattern, self.string_quote])

    @property
    def json_parameter_patterns(self) -> dict[str, str]:
        """`json_parameter_pattern` for each type of value. It is empty if the format does not mark JSON."""
        pattern = self.json_parameter_pattern
        return {name: pattern.replace("TYPE", name) for name in JSON_TYPES.values()} if pattern else {}

    def text_before_calls(self, trigger: str) -> str:
        """Returns the text that precedes the first call, when `trigger` (a start marker or `call_start`) begins it."""
        return trigger + self.prefix if trigger in self.start_markers else ""

    def call_id(self, name: str, index: int, hex_digits: str) -> str:
        """Returns an id for the conversation's call number `index`. `hex_digits` (24 or more) makes it unique."""
        return self.id_format.format(name=name, index=index, hex_digits=hex_digits)


_JSON_CALL = '{"name": "NAME", "arguments": ARGUMENTS}'
_JSON_LIST = ToolFormat(start_markers=(), call_patterns=(_JSON_CALL,), prefix="[", separator=", ", suffix="]")

HERMES = ToolFormat(
    start_markers=("<tool_call>",),
    call_patterns=(_JSON_CALL,),
    prefix="\n",
    separator="\n</tool_call>\n<tool_call>\n",
    suffix="\n</tool_call>",
)
SMOLLM = replace(HERMES, result_role="tool")
QWEN_XML = replace(
    HERMES,
    call_patterns=("<function=NAME>\nARGUMENTS</function>",),
    parameter_pattern="<parameter=KEY>\nVALUE\n</parameter>\n",
    call_start="<function=",
)
GLM = ToolFormat(
    start_markers=("<tool_call>",),
    call_patterns=("NAME\nARGUMENTS</tool_call>",),
    separator="\n<tool_call>",
    parameter_pattern="<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>\n",
    stop_tokens=("<|observation|>",),
)
GLM_COMPACT = replace(
    GLM,
    call_patterns=("NAMEARGUMENTS</tool_call>",),
    separator="<tool_call>",
    parameter_pattern="<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>",
)
LLAMA = ToolFormat(
    start_markers=("", "<|python_tag|>"),
    call_patterns=('{"name": "NAME", "parameters": ARGUMENTS}',),
    separator="; ",
    parallel=False,
    stop_tokens=("<|eom_id|>",),
)
MISTRAL_LIST = replace(_JSON_LIST, start_markers=("[TOOL_CALLS]",), id_format="{hex_digits:.9}")
MISTRAL_SPACED_LIST = replace(MISTRAL_LIST, prefix=" [")
MISTRAL = ToolFormat(
    start_markers=("[TOOL_CALLS]",),
    call_patterns=("NAME[ARGS]ARGUMENTS", "NAME[CALL_ID]ID[ARGS]ARGUMENTS"),
    separator="[TOOL_CALLS]",
    id_format="{hex_digits:.9}",
    id_regex="[A-Za-z0-9]{9}",
)
MISTRAL_WITH_IDS = replace(MISTRAL, call_patterns=("NAME[CALL_ID]ID[ARGS]ARGUMENTS", "NAME[ARGS]ARGUMENTS"))
DEEPSEEK = ToolFormat(
    start_markers=("<｜tool▁calls▁begin｜>",),
    call_patterns=("<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>ARGUMENTS<｜tool▁call▁end｜>",),
    suffix="<｜tool▁calls▁end｜>",
    call_start="<｜tool▁call▁begin｜>",
    result_role="tool",
)
DEEPSEEK_FENCED = replace(
    DEEPSEEK,
    call_patterns=("<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\nARGUMENTS\n```<｜tool▁call▁end｜>",),
    separator="\n",
)
DSML = ToolFormat(
    start_markers=("<｜DSML｜tool_calls>",),
    call_patterns=('<｜DSML｜invoke name="NAME">\nARGUMENTS</｜DSML｜invoke>',),
    prefix="\n",
    separator="\n",
    suffix="\n</｜DSML｜tool_calls>",
    parameter_pattern='<｜DSML｜parameter name="KEY" string="true">VALUE</｜DSML｜parameter>\n',
    json_parameter_pattern='<｜DSML｜parameter name="KEY" string="false">VALUE</｜DSML｜parameter>\n',
    call_start="<｜DSML｜invoke",
)
DSML_FUNCTIONS = replace(DSML, start_markers=("<｜DSML｜function_calls>",), suffix="\n</｜DSML｜function_calls>")
MINIMAX = ToolFormat(
    start_markers=("<minimax:tool_call>",),
    call_patterns=('<invoke name="NAME">\nARGUMENTS</invoke>',),
    prefix="\n",
    separator="\n",
    suffix="\n</minimax:tool_call>",
    parameter_pattern='<parameter name="KEY">VALUE</parameter>\n',
    call_start="<invoke",
)
GEMMA = ToolFormat(
    start_markers=("<|tool_call>",),
    call_patterns=("call:NAMEARGUMENTS<tool_call|>",),
    separator="<|tool_call>",
    string_quote=gemma_notation.QUOTE,
    stop_tokens=("<|tool_response>",),
)
KIMI = ToolFormat(
    start_markers=("<|tool_calls_section_begin|>",),
    call_patterns=("<|tool_call_begin|>functions.NAME:ID<|tool_call_argument_begin|>ARGUMENTS<|tool_call_end|>",),
    suffix="<|tool_calls_section_end|>",
    call_start="<|tool_call_begin|>",
    id_format="functions.{name}:{index}",
    id_regex="[0-9]{1,4}",
    result_role="tool",
)
KIMI_K3 = ToolFormat(
    start_markers=("<|open|>tools<|sep|>",),
    call_patterns=('<|open|>call tool="NAME" index="ID"<|sep|>ARGUMENTS<|close|>call<|sep|>',),
    suffix="<|close|>tools<|sep|>",
    parameter_pattern='<|open|>argument key="KEY" type="string"<|sep|>VALUE<|close|>argument<|sep|>',
    json_parameter_pattern='<|open|>argument key="KEY" type="TYPE"<|sep|>VALUE<|close|>argument<|sep|>',
    id_regex="[0-9]{1,4}",
    stop_tokens=("<|end_of_msg|>",),
)
GRANITE = replace(_JSON_LIST, start_markers=("<|tool_call|>", "<tool_call>", ""), result_role="tool_response")
NEMOTRON = replace(_JSON_LIST, start_markers=("<TOOLCALL>",), suffix="]</TOOLCALL>")
PHI = replace(
    _JSON_LIST,
    start_markers=("<|tool_call|>", "functools", ""),
    suffix="]<|/tool_call|>",
    result_role="tool_response",
)
HARMONY = ToolFormat(
    start_markers=("<|channel|>",),
    call_patterns=("commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS",),
    separator="<|end|><|start|>assistant<|channel|>",
    parallel=False,
    stop_tokens=("<|call|>", "<|return|>"),
)
HARMONY_MARKERS = ("<|end|>", "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>")
"""The tokens that frame a message in Harmony, which is gpt-oss's format."""

_KIMI_K3_MARKERS = ("<|open|>", "<|sep|>", "<|close|>")

# A chat template has the format of the first entry whose texts all occur in its source.
_TOOL_FORMAT_SIGNATURES = {
    ("<|channel|>", "<|message|>"): HARMONY,
    KIMI.start_markers: KIMI,
    _KIMI_K3_MARKERS: KIMI_K3,
    ("｜DSML｜", "function_calls>"): DSML_FUNCTIONS,
    ("｜DSML｜", "tool_calls>"): DSML,
    MINIMAX.start_markers: MINIMAX,
    GEMMA.start_markers: GEMMA,
    (*DEEPSEEK.start_markers, "```json"): DEEPSEEK_FENCED,
    DEEPSEEK.start_markers: DEEPSEEK,
    ("[CALL_ID]",): MISTRAL_WITH_IDS,
    ("[TOOL_CALLS]", "[ARGS]"): MISTRAL,
    ("[TOOL_CALLS] [",): MISTRAL_SPACED_LIST,
    ("[TOOL_CALLS]",): MISTRAL_LIST,
    ("<|/tool|>",): PHI,
    ("<|tool_call|>", "<|start_of_role|>"): GRANITE,
    ("{function-name}<arg_key>",): GLM_COMPACT,
    ("<tool_call>", "<arg_key>"): GLM,
    ("<tool_call>", "<parameter="): QWEN_XML,
    ("<tool_call>", "xml_tools"): SMOLLM,
    ("<tool_call>",): HERMES,
    NEMOTRON.start_markers: NEMOTRON,
    ("<|start_header_id|>ipython", '"parameters"'): LLAMA,
}


class ReasoningFormat(NamedTuple):
    """The markers around a model's reasoning, which is the first part of its answer."""

    opening: str
    closing: str
    content_wrappers: tuple[str, ...] = ()
    """Markers around the content that follows the reasoning. The parser drops them."""
    always_wrapped: bool = False
    """Whether every answer has three wrappers: those before and after its content, and one after any calls."""

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.opening, self.closing, *self.content_wrappers)


THINK = ReasoningFormat("<think>", "</think>")

_REASONING_FORMAT_SIGNATURES = {
    _KIMI_K3_MARKERS: ReasoningFormat(
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        content_wrappers=("<|open|>response<|sep|>", "<|close|>response<|sep|>", "<|close|>message<|sep|>"),
        always_wrapped=True,
    ),
    ("[THINK]",): ReasoningFormat("[THINK]", "[/THINK]"),
    ("Here is my thought process:",): ReasoningFormat("Here is my thought process:", "Here is my response:"),
    ("<|channel>", "<channel|>"): ReasoningFormat("<|channel>thought", "<channel|>"),
    MINIMAX.start_markers: THINK,  # its <response> is a tool's result
    ("</think>", "<response>"): THINK._replace(content_wrappers=("<response>", "</response>")),
    ("</think>",): THINK,
    ("<think>",): THINK,
}


def find_tool_format(template: str) -> ToolFormat | None:
    """Detects the tool format from a chat template's source. Returns None if it shows no known format."""
    for signature, tool_format in _TOOL_FORMAT_SIGNATURES.items():
        if all(text in template for text in signature):
            return tool_format
    return None


def find_reasoning_format(template: str) -> ReasoningFormat | None:
    """Detects the reasoning format from a chat template's source. Returns None if it shows no known format."""
    for signature, reasoning_format in _REASONING_FORMAT_SIGNATURES.items():
        if all(text in template for text in signature):
            return reasoning_format
    return None
