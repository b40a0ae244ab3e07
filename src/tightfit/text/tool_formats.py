"""How each family writes tool calls and reasoning. One row serves for reading, for writing and for the grammar."""
# ruff: noqa: RUF001 (DeepSeek's bars are full-width)

from dataclasses import dataclass, replace
from typing import NamedTuple


@dataclass(frozen=True)
class ToolFormat:
    """Calls are written as: a mark, `opening`, the calls with `between` them, and `closing`."""

    marks: tuple[str, ...]
    """The first is the family's own, and the others are met too. An empty one counts only as an answer begins."""
    calls: tuple[str, ...]
    """The same for one call, around NAME, ID and ARGUMENTS."""
    opening: str = ""
    between: str = ""
    closing: str = ""
    parameter: str = ""
    """An argument, around KEY and VALUE. Without it, the arguments are a JSON object."""
    call_start: str = ""
    """The first words of every call. They begin one even where the model has left out the mark before them."""
    parallel: bool = True
    id: str = "call_{noise:.24}"
    id_pattern: str = ""
    result_role: str | None = None
    """For a template that writes no calls itself."""
    stop_tokens: tuple[str, ...] = ()

    @property
    def triggers(self) -> tuple[str, ...]:
        """The texts at which a call may begin in the middle of an answer."""
        return tuple(filter(None, (*self.marks, self.call_start)))

    def lead(self, trigger: str) -> str:
        """Returns what stands before the first call, when this mark or `call_start` begins it."""
        return trigger + self.opening if trigger in self.marks else ""

    @property
    def wording(self) -> str:
        """Holds every token that the dialect may use."""
        return " ".join([*self.marks, *self.calls, self.opening, self.between, self.closing, self.parameter])


_OBJECT = '{"name": "NAME", "arguments": ARGUMENTS}'
_LIST = ToolFormat(marks=(), calls=(_OBJECT,), opening="[", between=", ", closing="]")

HERMES = ToolFormat(
    marks=("<tool_call>",),
    calls=(_OBJECT,),
    opening="\n",
    between="\n</tool_call>\n<tool_call>\n",
    closing="\n</tool_call>",
)
QWEN_XML = replace(
    HERMES,
    calls=("<function=NAME>\nARGUMENTS</function>",),
    parameter="<parameter=KEY>\nVALUE\n</parameter>\n",
    call_start="<function=",
)
GLM = ToolFormat(
    marks=("<tool_call>",),
    calls=("NAME\nARGUMENTS</tool_call>",),
    between="\n<tool_call>",
    parameter="<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>\n",
    stop_tokens=("<|observation|>",),
)
GLM_COMPACT = replace(
    GLM, calls=("NAMEARGUMENTS</tool_call>",), between="<tool_call>", parameter=GLM.parameter.replace("\n", "")
)
LLAMA = ToolFormat(
    marks=("", "<|python_tag|>"),
    calls=('{"name": "NAME", "parameters": ARGUMENTS}',),
    between="; ",
    parallel=False,
    stop_tokens=("<|eom_id|>",),
)
MISTRAL_LIST = replace(_LIST, marks=("[TOOL_CALLS]",), id="{noise:.9}")
MISTRAL = ToolFormat(
    marks=("[TOOL_CALLS]",),
    calls=("NAME[ARGS]ARGUMENTS", "NAME[CALL_ID]ID[ARGS]ARGUMENTS"),
    between="[TOOL_CALLS]",
    id="{noise:.9}",
    id_pattern="[A-Za-z0-9]{9}",
)
DEEPSEEK = ToolFormat(
    marks=("<｜tool▁calls▁begin｜>",),
    calls=("<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>ARGUMENTS<｜tool▁call▁end｜>",),
    closing="<｜tool▁calls▁end｜>",
    call_start="<｜tool▁call▁begin｜>",
    result_role="tool",
)
DEEPSEEK_FENCED = replace(
    DEEPSEEK,
    calls=("<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\nARGUMENTS\n```<｜tool▁call▁end｜>",),
    between="\n",
)
KIMI = ToolFormat(
    marks=("<|tool_calls_section_begin|>",),
    calls=("<|tool_call_begin|>functions.NAME:ID<|tool_call_argument_begin|>ARGUMENTS<|tool_call_end|>",),
    closing="<|tool_calls_section_end|>",
    call_start="<|tool_call_begin|>",
    id="functions.{name}:{number}",
    id_pattern="[0-9]{1,4}",
    result_role="tool",
)
GRANITE = replace(_LIST, marks=("<|tool_call|>", "<tool_call>", ""), result_role="tool_response")
PHI = replace(_LIST, marks=("<|tool_call|>", "functools", ""), closing="]<|/tool_call|>", result_role="tool_response")
HARMONY_MARKS = ("<|end|>", "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>")
HARMONY = ToolFormat(
    marks=("<|channel|>",),
    calls=("commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS",),
    between="<|end|><|start|>assistant<|channel|>",
    parallel=False,
    stop_tokens=("<|call|>", "<|return|>"),
)

# The first row whose texts are all in a chat template names its dialect.
_DIALECTS = {
    ("<|channel|>", "<|message|>"): HARMONY,
    KIMI.marks: KIMI,
    (*DEEPSEEK.marks, "```json"): DEEPSEEK_FENCED,
    DEEPSEEK.marks: DEEPSEEK,
    ("[CALL_ID]",): replace(MISTRAL, calls=MISTRAL.calls[::-1]),
    ("[TOOL_CALLS]", "[ARGS]"): MISTRAL,
    ("[TOOL_CALLS] [",): replace(MISTRAL_LIST, opening=" ["),
    ("[TOOL_CALLS]",): MISTRAL_LIST,
    ("<|/tool|>",): PHI,
    ("<|tool_call|>", "<|start_of_role|>"): GRANITE,
    ("{function-name}<arg_key>",): GLM_COMPACT,
    ("<tool_call>", "<arg_key>"): GLM,
    ("<tool_call>", "<parameter="): QWEN_XML,
    ("<tool_call>",): HERMES,
    ("<|start_header_id|>ipython", '"parameters"'): LLAMA,
}


class ReasoningFormat(NamedTuple):
    """The marks around reasoning, which comes before all else."""

    opening: str
    closing: str
    wrappers: tuple[str, ...] = ()
    """Marks around the answer that follows."""

    @property
    def marks(self) -> tuple[str, ...]:
        return (self.opening, self.closing, *self.wrappers)


THINK = ReasoningFormat("<think>", "</think>")
_THINKINGS = {
    ("[THINK]",): ReasoningFormat("[THINK]", "[/THINK]"),
    ("Here is my thought process:",): ReasoningFormat("Here is my thought process:", "Here is my response:"),
    ("</think>", "<response>"): THINK._replace(wrappers=("<response>", "</response>")),
    ("</think>",): THINK,
    ("<think>",): THINK,
}


def find_tool_format(template: str) -> ToolFormat | None:
    return next(
        (tool_format for signs, tool_format in _DIALECTS.items() if all(sign in template for sign in signs)), None
    )


def find_reasoning_format(template: str) -> ReasoningFormat | None:
    return next((marks for signs, marks in _THINKINGS.items() if all(sign in template for sign in signs)), None)
