"""A model's answer, divided as it comes into reasoning, content and tool calls."""

import codecs
import re
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

from tightfit.text import tool_calls
from tightfit.text.detokenizer import Detokenizer
from tightfit.text.partial_parser import Cursor, Mismatch, Unfinished
from tightfit.text.stop_strings import StopMatcher, partition
from tightfit.text.tokenizer import Tokenizer
from tightfit.text.tool_formats import HARMONY, HARMONY_MARKS, ReasoningFormat, ToolFormat
from tightfit.text.tools import NAME, ToolPolicy


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str
    """A JSON object."""


class OutputDelta(NamedTuple):
    content: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()


class OutputParser(Protocol):
    called: bool
    reasoning_tokens: int

    @property
    def stopped(self) -> bool:
        """A stop string was met, or the one allowed call is done."""

    def add(self, id: int) -> OutputDelta:
        """What is now certain. A call comes whole."""

    def finish(self, cut_off: bool = False) -> OutputDelta:
        """Returns what was held back, now that no token will follow. `cut_off` says that the model had not ended."""


class TextParser:
    """For a completion, which is all content."""

    called, reasoning_tokens = False, 0

    def __init__(self, detokenizer: Detokenizer) -> None:
        self._detokenizer = detokenizer

    @property
    def stopped(self) -> bool:
        return self._detokenizer.stopped

    def add(self, id: int) -> OutputDelta:
        return OutputDelta(self._detokenizer.add(id))

    def finish(self, cut_off: bool = False) -> OutputDelta:
        return OutputDelta(self._detokenizer.finish())


@dataclass(frozen=True)
class ParserConfig:
    """What is known of an answer before it begins."""

    tool_policy: ToolPolicy
    tool_format: ToolFormat
    reasoning_format: ReasoningFormat
    may_reason: bool = False
    starts_in_reasoning: bool = False
    """The prompt has opened the reasoning."""
    earlier_calls: int = 0
    continues: bool = False
    """The prompt ends inside the assistant's message: in its reasoning if it `thinks`, and else in its content."""

    @property
    def wording(self) -> str:
        calling = self.tool_policy.tools or self.tool_format is HARMONY
        return " ".join([*self.reasoning_format.marks, self.tool_format.wording if calling else ""])


class _Spacing:
    """Holds white space back until it is known not to border on a mark."""

    def __init__(self, trims: bool) -> None:
        self.trims = trims
        """Whether space at the very start goes."""
        self._begun = False
        self._held = ""

    def add(self, text: str, hold: bool = True) -> str:
        text = self._held + text
        if self.trims and not self._begun:
            text = text.lstrip()
        shown = text.rstrip() if hold else text
        self._held, self._begun = text[len(shown) :], self._begun or bool(shown)
        return shown


class ChatParser:
    """A machine whose states are methods. Each uses up some text and names the next, or raises `Unfinished`.

    It sees text, with the marks' tokens spelled out, so it does not matter how the model cut that into tokens.
    """

    def __init__(self, tokenizer: Tokenizer, expected: ParserConfig, stops: Sequence[str]) -> None:
        self.called, self.reasoning_tokens = False, 0
        self._tokenizer, self._expected, self._wording = tokenizer, expected, expected.wording
        self._offer, self._tool_format, self._thinking = (
            expected.tool_policy,
            expected.tool_format,
            expected.reasoning_format,
        )
        self._utf8, self._first = codecs.getincrementaldecoder("utf-8")("replace"), True
        self._text, self._final, self._done = "", False, False
        self._state: Callable[[], None] = self._reason if expected.starts_in_reasoning else self._begin
        self._stops, self._number = StopMatcher(stops), expected.earlier_calls
        self._thought, self._said = _Spacing(trims=True), _Spacing(trims=self._offer.schema is not None)
        self._wrappers: tuple[str, ...] = ()
        self._triggers = self._tool_format.triggers if self._offer.tools else ()
        # A grammar checks no call inside the reasoning. Instead it has the model close that and then answer.
        self._triggers_in_reasoning = () if self._offer.enforced else self._triggers
        self._trigger, self._reasoning_before_trigger = "", 0
        self._cut_off = False
        self._delta = OutputDelta()
        if expected.continues:
            self._first = self._thought.trims = self._said.trims = False
            if not expected.starts_in_reasoning:
                self._state = self._content if self._offer.schema is None else self._verbatim

    @property
    def stopped(self) -> bool:
        return self._done or self._stops.met

    def add(self, id: int) -> OutputDelta:
        reasoned = self._is_reasoning
        data = self._spell(id)
        self._advance(self._utf8.decode(data))
        if not data and not reasoned and id in self._tokenizer.hidden_ids:
            self._say_hidden(self._tokenizer.token_bytes(id).decode())
        self.reasoning_tokens += reasoned or self._is_reasoning
        delta, self._delta = self._delta, OutputDelta()
        return delta

    def finish(self, cut_off: bool = False) -> OutputDelta:
        self._final, self._cut_off = True, cut_off
        self._advance(self._utf8.decode(b"", final=True))
        rest = self._stops.add("" if self.called else self._said.add("", hold=False), final=True)
        delta, self._delta = self._delta, OutputDelta()
        return delta._replace(content=delta.content + rest)

    @property
    def _is_reasoning(self) -> bool:
        return self._state in (self._reason, self._call_in_reasoning)

    def _spell(self, id: int) -> bytes:
        data = self._tokenizer.token_bytes(id)
        if id in self._tokenizer.hidden_ids and data.decode(errors="replace") not in self._wording:
            return b""
        if self._first:
            data = self._tokenizer.first_token_bytes(id)
        self._first = False
        return data

    def _advance(self, text: str) -> None:
        self._text += text
        with suppress(Unfinished):
            while self._text and not self.stopped:
                self._state()

    def _begin(self) -> None:
        self._state = self._reason if self._accept(self._thinking.opening) else self._answer

    def _reason(self) -> None:
        mark = self._pass_until([self._thinking.closing, *self._triggers_in_reasoning], self._think)
        if mark == self._thinking.closing:
            self._said.trims, self._wrappers, self._state = True, self._thinking.wrappers, self._answer
            return
        self._trigger, self._reasoning_before_trigger = mark, self.reasoning_tokens
        self._text, self._state = mark + self._text, self._call_in_reasoning

    def _call_in_reasoning(self) -> None:
        """Calls inside the reasoning are real if the model ends its answer with them. Otherwise they were a draft."""
        try:
            found = self._read_last_calls()
        except Mismatch:
            self._think(self._trigger)
            self._text, self._state = self._text.removeprefix(self._trigger), self._reason
            return
        self._text, self.reasoning_tokens = "", self._reasoning_before_trigger
        self._add_calls(found)

    def _read_last_calls(self) -> list[tool_calls.FunctionCall]:
        """Reads calls that nothing follows but, perhaps, the mark that closes the reasoning."""
        if self._cut_off:
            raise Mismatch
        inside, closing, after = partition(self._text, [self._thinking.closing], self._final)
        cursor = Cursor(inside, final=self._final or closing is not None)
        cursor.expect(self._tool_format.lead(self._trigger))
        found = tool_calls.read_to_end(cursor, self._tool_format, self._offer.tools)
        Cursor(after, self._final).expect_end()
        return found

    def _answer(self) -> None:
        """Under a schema, a call can come only here: further on, a mark is text in a string."""
        marks = self._tool_format.marks if self._offer.tools else ()
        if not any(self._read_calls(self._tool_format.lead(mark)) for mark in marks):
            self._state = self._content if self._offer.schema is None else self._verbatim

    def _content(self) -> None:
        mark = self._pass_until([*self._triggers, *self._wrappers], self._say)
        if mark not in self._wrappers:
            self._text, self._state = mark + self._text, partial(self._first_call, mark)

    def _verbatim(self) -> None:
        self._pass_until((), self._say)

    def _first_call(self, mark: str) -> None:
        if not self._read_calls(self._tool_format.lead(mark)):
            self._say(mark)
            self._text, self._state = self._text[len(mark) :], self._content

    def _next_call(self) -> None:
        if not self._read_calls(self._tool_format.between):
            cursor = Cursor(self._text, self._final)
            tool_calls.accept_closing(cursor, self._tool_format)
            self._text, self._state = self._text[cursor.at :], self._content

    def _accept(self, literal: str) -> bool:
        cursor = Cursor(self._text, self._final)
        accepted = cursor.accept(literal)
        self._text = self._text[cursor.at :]
        return accepted

    def _pass_until(self, marks: Sequence[str], sink: Callable[[str], None]) -> str:
        text, mark, self._text = partition(self._text, marks, self._final)
        sink(text)
        if mark is None:
            raise Unfinished
        return mark

    def _read_calls(self, lead: str) -> bool:
        cursor = Cursor(self._text, self._final)
        try:
            cursor.expect(lead)
            found = tool_calls.read(cursor, self._tool_format, self._offer.tools)
        except Mismatch:
            return False
        self._text, self._state = self._text[cursor.at :], self._next_call
        self._add_calls(found)
        return True

    def _add_calls(self, found: Sequence[tool_calls.FunctionCall]) -> None:
        for call in found if self._offer.parallel else found[:1]:
            self._call(call)

    def _think(self, text: str) -> None:
        self._delta = self._delta._replace(reasoning=self._delta.reasoning + self._thought.add(text))

    def _say(self, text: str) -> None:
        text = self._stops.add(self._said.add(text, hold=bool(self._offer.tools)))
        self._delta = self._delta._replace(content=self._delta.content + text)

    def _say_hidden(self, token: str) -> None:
        """A special token is not shown, but a stop string may hold it."""
        if self._stops.mentions(token):
            text = self._stops.add(self._said.add("", hold=False)) + self._stops.add_hidden(token)
            self._delta = self._delta._replace(content=self._delta.content + text)

    def _call(self, call: tool_calls.FunctionCall) -> None:
        id = self._tool_format.id.format(name=call.name, number=self._number, noise=secrets.token_hex(12))
        self._delta = self._delta._replace(calls=(*self._delta.calls, ToolCall(id, call.name, call.json)))
        self._number += 1
        self.called, self._said.trims, self._done = True, True, not self._offer.parallel


class HarmonyParser(ChatParser):
    """gpt-oss answers in several messages, each with a header that names its channel and perhaps a tool."""

    _HEADER_MARKS = re.compile("|".join(map(re.escape, ("<|start|>assistant", *HARMONY_MARKS))))
    _ADDRESSEE = re.compile(rf"to=(?:functions\.)?({NAME.pattern})")
    _LONGEST_HEADER = 400

    def _begin(self) -> None:
        header, mark, _ = self._text[: self._LONGEST_HEADER].partition("<|message|>")
        if not mark:
            if not self._final and len(self._text) < self._LONGEST_HEADER:
                raise Unfinished
            self._state = self._headless
            return
        self._text = self._text[len(header + mark) :]
        words = self._HEADER_MARKS.sub(" ", header).split()
        if addressee := self._ADDRESSEE.search(" ".join(words)):
            self._state = partial(self._arguments, addressee)
        elif "analysis" in words:
            self._state = self._reason
        else:
            self._state = self._content if self._offer.schema is None else self._verbatim

    def _headless(self) -> None:
        """A header that was cut off says nothing. Other text is content, from a model that forgot its header."""
        if len(self._text) < self._LONGEST_HEADER and self._text.startswith(HARMONY_MARKS) and "to=" not in self._text:
            self._text = ""
        self._state = self._unmarked

    def _unmarked(self) -> None:
        self._pass_until(HARMONY_MARKS, self._say)

    def _reason(self) -> None:
        self._end_message(self._pass_until(HARMONY_MARKS, self._think))

    def _content(self) -> None:
        self._end_message(self._pass_until(HARMONY_MARKS, self._say))

    def _arguments(self, addressee: re.Match[str]) -> None:
        cursor = Cursor(self._text, self._final)
        try:
            self._call(tool_calls.checked(addressee[1], cursor.json(), self._offer.tools))
            self._text = self._text[cursor.at :]
        except Mismatch:
            self._say(f"{addressee[0]} ")
        self._state = self._content

    def _end_message(self, mark: str) -> None:
        self._text, self._state = mark + self._text, self._begin


def chat_parser(tokenizer: Tokenizer, expected: ParserConfig, stops: Sequence[str]) -> OutputParser:
    return (HarmonyParser if expected.tool_format is HARMONY else ChatParser)(tokenizer, expected, stops)
