"""Streaming parsers that split a model's output into reasoning, content and tool calls.

`ChatParser` is the detokenizer, the reasoning parser and the streaming half of the tool parser in one state machine.
"""

import codecs
import re
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

from tightfit.text import tool_parser
from tightfit.text.detokenizer import Detokenizer
from tightfit.text.partial_parser import NeedMoreText, ParseMismatch, TextCursor
from tightfit.text.stop_strings import StopMatcher, partition_at_marker
from tightfit.text.tokenizer import Tokenizer
from tightfit.text.tool_formats import HARMONY, HARMONY_MARKERS, ReasoningFormat, ToolFormat
from tightfit.text.tool_parser import FunctionCall
from tightfit.text.tools import TOOL_NAME, ToolPolicy

_CALL_ID_RANDOM_BYTES = 12


class ToolCall(NamedTuple):
    """A tool call, as a client receives it."""

    id: str
    name: str
    arguments: str
    """The text of a JSON object, or only its beginning if the call is unfinished."""


class ToolCallDelta(NamedTuple):
    """The next piece of a tool call's arguments, which is never empty."""

    index: int  # type: ignore[assignment]  # it hides the method of tuples
    """Counts the calls that the answer has begun. A piece with a new index begins a call."""
    id: str
    name: str
    arguments: str


class OutputDelta(NamedTuple):
    """The output that one token adds to an answer."""

    content: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    """The calls that are now complete."""
    call_deltas: tuple[ToolCallDelta, ...] = ()
    """All calls in pieces, as they are written. Those of a complete call join to its arguments.

    A piece cannot be taken back. So a call that is then cut off, or turns out malformed, stays unfinished: its pieces
    are not valid JSON, and what the model wrote follows as content.
    """


class OutputParser(Protocol):
    """A parser that turns the tokens of one answer into `OutputDelta`s."""

    has_tool_calls: bool
    """Whether a tool call has been emitted."""
    reasoning_tokens: int
    """How many of the tokens so far were reasoning."""

    @property
    def stopped(self) -> bool:
        """Whether generation should end, because a stop string has matched or the one allowed call is complete."""

    @property
    def stop_string(self) -> str | None:
        """The stop string that has matched, if any."""

    @property
    def holds_text(self) -> bool:
        """Whether some text is held back, which `finish` may still return."""

    @property
    def can_close_reasoning(self) -> bool:
        """Whether the answer is inside its reasoning, at a place where the closing marker could come."""

    def add(self, id: int) -> OutputDelta:
        """Consumes one token, and returns the new output that is safe to emit."""

    def finish(self, cut_off: bool = False) -> OutputDelta:
        """Returns what was held back, now that no token will follow. `cut_off` says that the model had not ended."""


class TextParser:
    """The `OutputParser` for a raw completion, whose output is all content."""

    has_tool_calls = False
    reasoning_tokens = 0
    can_close_reasoning = False

    def __init__(self, detokenizer: Detokenizer) -> None:
        self._detokenizer = detokenizer

    @property
    def stopped(self) -> bool:
        return self._detokenizer.stopped

    @property
    def stop_string(self) -> str | None:
        return self._detokenizer.stop_string

    @property
    def holds_text(self) -> bool:
        return self._detokenizer.has_pending_text

    def add(self, id: int) -> OutputDelta:
        return OutputDelta(self._detokenizer.add(id))

    def finish(self, cut_off: bool = False) -> OutputDelta:
        return OutputDelta(self._detokenizer.finish())


@dataclass(frozen=True)
class ParserConfig:
    """What the request and its prompt determine about a chat answer. The parser and the grammar both follow it."""

    tool_policy: ToolPolicy
    tool_format: ToolFormat
    reasoning_format: ReasoningFormat
    may_reason: bool = False
    """Whether a grammar lets the answer begin with reasoning."""
    starts_in_reasoning: bool = False
    """Whether the prompt has already opened the reasoning."""
    earlier_calls: int = 0
    """The number of tool calls in the conversation so far. Some formats number their call ids."""
    continues_message: bool = False
    """Whether the prompt ends inside the assistant's message: in its reasoning or else in its content."""

    @property
    def marker_text(self) -> str:
        """The markers that matter in this answer, joined. A token is one of them if it is a substring of this."""
        uses_tool_format = self.tool_policy.tools or self.tool_format is HARMONY
        tool_markers = self.tool_format.marker_text if uses_tool_format else ""
        return " ".join([*self.reasoning_format.markers, tool_markers])


class _WhiteSpaceTrimmer:
    """A streaming filter that holds back trailing white space, which is dropped if only a marker follows it."""

    def __init__(self, strip_leading: bool) -> None:
        self.strip_leading = strip_leading
        """Whether white space at the very start is dropped too."""
        self._has_emitted = False
        self.pending = ""

    def add(self, text: str, hold_trailing: bool = True) -> str:
        """Consumes `text`, and returns the text to emit."""
        text = self.pending + text
        if self.strip_leading and not self._has_emitted:
            text = text.lstrip()
        emitted = text.rstrip() if hold_trailing else text
        self.pending = text[len(emitted) :]
        if emitted:
            self._has_emitted = True
        return emitted

    def flush(self) -> str:
        """Returns the white space that was held back."""
        return self.add("", hold_trailing=False)


class ChatParser:
    """The `OutputParser` for a chat answer: optional reasoning, and then content and tool calls.

    It is a state machine whose states are the `_state_*` methods. Each consumes text from the buffer and sets the next
    state, or raises `NeedMoreText` and runs again after the next token. The usual path is:

        start -> reasoning -> answer_start -> content -> first_call -> after_call -> content

    The buffer holds text, with marker tokens spelled out, so it does not matter how the model tokenized its answer.
    """

    def __init__(self, tokenizer: Tokenizer, config: ParserConfig, stops: Sequence[str]) -> None:
        self.has_tool_calls = False
        self.reasoning_tokens = 0

        self._tokenizer = tokenizer
        self._policy = config.tool_policy
        self._tool_format = config.tool_format
        self._reasoning_format = config.reasoning_format
        self._marker_text = config.marker_text
        self._triggers = self._tool_format.triggers if self._policy.tools else ()
        # A grammar does not check calls inside the reasoning. It makes the model close the reasoning and then answer.
        self._triggers_in_reasoning = () if self._policy.needs_grammar else self._triggers

        # Input
        begins_message = not config.continues_message
        self._is_first_token = begins_message
        self._utf8_decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._buffer = ""
        self._final = False
        """Whether no more tokens will come."""
        self._cut_off = False

        # Output
        self._delta = OutputDelta()
        self._reasoning_trimmer = _WhiteSpaceTrimmer(strip_leading=begins_message)
        self._content_trimmer = _WhiteSpaceTrimmer(strip_leading=begins_message and self._policy.schema is not None)
        self._stop_matcher = StopMatcher(stops)
        self._earlier_calls = config.earlier_calls
        self._begun_calls = 0
        self._open_call: ToolCall | None = None
        """What has been emitted of the call that is being written."""
        self._call_limit_reached = False

        # State
        self._content_wrappers: tuple[str, ...] = ()
        """The markers to drop from the content. In most formats they count only after reasoning."""
        if config.reasoning_format.always_wrapped:
            self._content_wrappers = config.reasoning_format.content_wrappers
        self._pending_trigger = ""
        """The trigger of the possible call inside the reasoning that is being parsed."""
        self._reasoning_tokens_at_trigger = 0
        self._state: Callable[[], None]
        if config.starts_in_reasoning:
            self._state = self._state_reasoning
        elif config.continues_message:
            self._enter_content()
        else:
            self._state = self._state_start

    @property
    def stopped(self) -> bool:
        return self._call_limit_reached or self._stop_matcher.stopped

    @property
    def stop_string(self) -> str | None:
        return self._stop_matcher.stop_string

    @property
    def holds_text(self) -> bool:
        partial_character, _ = self._utf8_decoder.getstate()
        return bool(partial_character or self._buffer or self._content_trimmer.pending or self._stop_matcher.pending)

    @property
    def can_close_reasoning(self) -> bool:
        partial_character, _ = self._utf8_decoder.getstate()
        _, closing, start_of_closing = partition_at_marker(self._buffer, [self._reasoning_format.closing])
        return self._is_reasoning and not (partial_character or closing or start_of_closing)

    def add(self, id: int) -> OutputDelta:
        was_reasoning = self._is_reasoning
        data = self._token_bytes(id)
        self._feed(self._utf8_decoder.decode(data))
        if not data and not was_reasoning and id in self._tokenizer.hidden_ids:
            self._match_hidden_token(self._tokenizer.token_bytes(id).decode())
        if was_reasoning or self._is_reasoning:
            self.reasoning_tokens += 1
        delta = self._delta
        self._delta = OutputDelta()
        return delta

    def finish(self, cut_off: bool = False) -> OutputDelta:
        self._final = True
        self._cut_off = cut_off
        self._feed(self._utf8_decoder.decode(b"", final=True))
        trailing_space = "" if self.has_tool_calls else self._content_trimmer.flush()
        rest = self._stop_matcher.add(trailing_space, final=True)
        delta = self._delta
        self._delta = OutputDelta()
        return delta._replace(content=delta.content + rest)

    @property
    def _is_reasoning(self) -> bool:
        return self._state in (self._state_reasoning, self._state_call_in_reasoning)

    def _token_bytes(self, id: int) -> bytes:
        """Returns the bytes that a token adds to the buffer. A hidden token adds none, unless it is a marker."""
        data = self._tokenizer.token_bytes(id)
        if id in self._tokenizer.hidden_ids and data.decode(errors="replace") not in self._marker_text:
            return b""
        if self._is_first_token:
            self._is_first_token = False
            return self._tokenizer.first_token_bytes(id)
        return data

    def _feed(self, text: str) -> None:
        """Appends `text` to the buffer, and runs the state machine as far as the text allows."""
        self._buffer += text
        try:
            while self._buffer and not self.stopped:
                self._state()
        except NeedMoreText as error:
            if isinstance(error.partial, FunctionCall) and not self._is_reasoning:  # where it may be only a draft
                self._emit_incomplete_call(error.partial)

    # States

    def _state_start(self) -> None:
        """Decides whether the answer begins with reasoning."""
        cursor = TextCursor(self._buffer, self._final)
        if cursor.accept(self._reasoning_format.opening):
            self._buffer = self._buffer[cursor.offset :]
            self._state = self._state_reasoning
        else:
            self._state = self._state_answer_start

    def _state_reasoning(self) -> None:
        """Emits reasoning up to its closing marker, or up to what may be a tool call."""
        closing = self._reasoning_format.closing
        marker = self._emit_until([closing, *self._triggers_in_reasoning], self._emit_reasoning)
        if marker == closing:
            self._content_trimmer.strip_leading = True
            self._content_wrappers = self._reasoning_format.content_wrappers
            self._state = self._state_answer_start
            return
        self._pending_trigger = marker
        self._reasoning_tokens_at_trigger = self.reasoning_tokens
        self._buffer = marker + self._buffer
        self._state = self._state_call_in_reasoning

    def _state_call_in_reasoning(self) -> None:
        """Emits calls inside the reasoning if the model ends its answer with them. Otherwise they stay reasoning."""
        try:
            calls = self._parse_trailing_calls()
        except ParseMismatch:
            self._emit_reasoning(self._pending_trigger)
            self._buffer = self._buffer.removeprefix(self._pending_trigger)
            self._state = self._state_reasoning
            return
        self._buffer = ""
        self.reasoning_tokens = self._reasoning_tokens_at_trigger
        self._emit_calls(calls)

    def _state_answer_start(self) -> None:
        """Decides whether the part after the reasoning begins with a call. Under a schema, only here can one begin."""
        if self._policy.tools:
            for marker in self._tool_format.start_markers:
                if self._try_calls(preceded_by=self._tool_format.text_before_calls(marker)):
                    return
        self._enter_content()

    def _state_content(self) -> None:
        """Emits content up to what may be a tool call."""
        marker = self._emit_until([*self._triggers, *self._content_wrappers], self._emit_content)
        if marker not in self._content_wrappers:
            self._buffer = marker + self._buffer
            self._state = partial(self._state_first_call, marker)

    def _state_json_content(self) -> None:
        """Emits all the rest as content. Under a schema, a marker can only be text inside a JSON string."""
        self._emit_until((), self._emit_content)

    def _state_first_call(self, trigger: str) -> None:
        """Emits the call that begins at `trigger`. If no valid call follows, the trigger is content."""
        if not self._try_calls(preceded_by=self._tool_format.text_before_calls(trigger)):
            self._emit_content(trigger)
            self._buffer = self._buffer[len(trigger) :]
            self._state = self._state_content

    def _state_after_call(self) -> None:
        """Emits another call, or else skips the format's suffix and returns to content."""
        if not self._try_calls(preceded_by=self._tool_format.separator):
            cursor = TextCursor(self._buffer, self._final)
            tool_parser.skip_suffix(cursor, self._tool_format)
            self._buffer = self._buffer[cursor.offset :]
            self._state = self._state_content

    def _enter_content(self) -> None:
        is_bare_json = self._policy.schema is not None and not self._reasoning_format.always_wrapped
        self._state = self._state_json_content if is_bare_json else self._state_content

    # Parsing

    def _emit_until(self, markers: Sequence[str], emit: Callable[[str], None]) -> str:
        """Emits the buffer up to the first of `markers`, and consumes and returns that marker.

        If no marker is there yet, it emits what cannot be the start of one, and raises `NeedMoreText`.
        """
        text, marker, self._buffer = partition_at_marker(self._buffer, markers, self._final)
        emit(text)
        if marker is None:
            raise NeedMoreText
        return marker

    def _try_calls(self, preceded_by: str) -> bool:
        """Emits the calls that follow `preceded_by` at the start of the buffer, and returns whether there were any."""
        cursor = TextCursor(self._buffer, self._final)
        try:
            cursor.expect(preceded_by)
            calls = tool_parser.parse_calls(cursor, self._tool_format, self._policy.tools)
        except ParseMismatch:
            return False
        self._buffer = self._buffer[cursor.offset :]
        self._state = self._state_after_call
        self._emit_calls(calls)
        return True

    def _parse_trailing_calls(self) -> list[FunctionCall]:
        """Parses the buffer as calls that nothing follows, except perhaps the marker that closes the reasoning."""
        if self._cut_off:
            raise ParseMismatch
        inside, closing, after = partition_at_marker(self._buffer, [self._reasoning_format.closing], self._final)
        cursor = TextCursor(inside, final=self._final or closing is not None)
        cursor.expect(self._tool_format.text_before_calls(self._pending_trigger))
        calls = tool_parser.parse_calls_to_end(cursor, self._tool_format, self._policy.tools)
        TextCursor(after, self._final).expect_end()
        return calls

    # Output

    def _emit_reasoning(self, text: str) -> None:
        text = self._reasoning_trimmer.add(text)
        self._delta = self._delta._replace(reasoning=self._delta.reasoning + text)

    def _emit_content(self, text: str) -> None:
        self._open_call = None
        text = self._content_trimmer.add(text, hold_trailing=bool(self._policy.tools))
        text = self._stop_matcher.add(text)
        self._delta = self._delta._replace(content=self._delta.content + text)

    def _match_hidden_token(self, token: str) -> None:
        """Passes a special token to the stop matcher. The token is not shown, but a stop string may hold it."""
        if self._stop_matcher.occurs_in_stops(token):
            text = self._stop_matcher.add(self._content_trimmer.flush())
            text += self._stop_matcher.add_hidden_token(token)
            self._delta = self._delta._replace(content=self._delta.content + text)

    def _emit_incomplete_call(self, call: FunctionCall) -> None:
        """Emits what is new of a call's arguments. A key that the model repeats may change them, which has to wait."""
        arguments = call.open_arguments_json
        if self._open_call is None or self._continues_open_call(call.name, arguments):
            self._emit_call_delta(call.name, arguments)

    def _continues_open_call(self, name: str, arguments: str) -> bool:
        call = self._open_call
        return call is not None and name == call.name and arguments.startswith(call.arguments)

    def _emit_call_delta(self, name: str, arguments: str) -> ToolCall:
        """Extends the open call to these `arguments`, or else begins a new one. Returns the call so far."""
        call = self._open_call
        if call is None or not self._continues_open_call(name, arguments):
            index = self._earlier_calls + self._begun_calls
            hex_digits = secrets.token_hex(_CALL_ID_RANDOM_BYTES)
            call = ToolCall(self._tool_format.call_id(name=name, index=index, hex_digits=hex_digits), name, "")
            self._begun_calls += 1
        if piece := arguments[len(call.arguments) :]:
            call_delta = ToolCallDelta(self._begun_calls - 1, call.id, name, piece)
            self._delta = self._delta._replace(call_deltas=(*self._delta.call_deltas, call_delta))
        self._open_call = call._replace(arguments=arguments)
        return self._open_call

    def _emit_calls(self, calls: Sequence[FunctionCall]) -> None:
        """Emits complete calls. Without parallel calls, only the first counts and the answer ends."""
        if not self._policy.parallel:
            calls = calls[:1]
            self._call_limit_reached = True
        for call in calls:
            tool_call = self._emit_call_delta(call.name, call.arguments_json)
            self._open_call = None
            self._delta = self._delta._replace(calls=(*self._delta.calls, tool_call))
        self.has_tool_calls = True
        self._content_trimmer.strip_leading = True


class HarmonyParser(ChatParser):
    """The `ChatParser` for gpt-oss, which answers in several messages.

    Each message has a header that names its channel and perhaps a tool, and the machine starts over at each header:

        <|channel|>analysis<|message|>REASONING<|end|><|start|>assistant<|channel|>final<|message|>CONTENT
    """

    _HEADER_MARKERS = re.compile("|".join(map(re.escape, ("<|start|>assistant", *HARMONY_MARKERS))))
    _RECIPIENT = re.compile(rf"to=(?:functions\.)?({TOOL_NAME.pattern})")
    _MAX_HEADER_CHARS = 400

    def _state_start(self) -> None:
        """Parses a message's header, and picks the state for its body."""
        header, marker, _ = self._buffer[: self._MAX_HEADER_CHARS].partition("<|message|>")
        if not marker:
            if not self._final and len(self._buffer) < self._MAX_HEADER_CHARS:
                raise NeedMoreText
            self._state = self._state_missing_header
            return
        self._buffer = self._buffer[len(header) + len(marker) :]
        words = self._HEADER_MARKERS.sub(" ", header).split()
        if recipient := self._RECIPIENT.search(" ".join(words)):
            self._state = partial(self._state_arguments, recipient)
        elif "analysis" in words:
            self._state = self._state_reasoning
        else:
            self._enter_content()

    def _state_missing_header(self) -> None:
        """Drops a header that was cut off. Any other text is content, from a model that forgot its header."""
        is_cut_off_header = len(self._buffer) < self._MAX_HEADER_CHARS and self._buffer.startswith(HARMONY_MARKERS)
        if is_cut_off_header and "to=" not in self._buffer:
            self._buffer = ""
        self._state = self._state_unframed_content

    def _state_unframed_content(self) -> None:
        """Emits all the rest as content, without Harmony's markers."""
        self._emit_until(HARMONY_MARKERS, self._emit_content)

    def _state_reasoning(self) -> None:
        self._emit_message_body(self._emit_reasoning)

    def _state_content(self) -> None:
        self._emit_message_body(self._emit_content)

    def _state_arguments(self, recipient: re.Match[str]) -> None:
        """Emits a call to the header's recipient. An invalid call becomes content, so that it is not lost."""
        cursor = TextCursor(self._buffer, self._final)
        try:
            call = tool_parser.validate_call(recipient[1], cursor.read_json(), self._policy.tools)
        except NeedMoreText as error:
            raise tool_parser.incomplete_call(recipient[1], error.partial, self._policy.tools) from None
        except ParseMismatch:
            self._emit_content(f"{recipient[0]} ")
        else:
            self._emit_calls([call])
            self._buffer = self._buffer[cursor.offset :]
        self._state = self._state_content

    def _emit_message_body(self, emit: Callable[[str], None]) -> None:
        """Emits text up to the next marker, which begins the next header."""
        marker = self._emit_until(HARMONY_MARKERS, emit)
        self._buffer = marker + self._buffer
        self._state = self._state_start


def create_chat_parser(tokenizer: Tokenizer, config: ParserConfig, stops: Sequence[str]) -> OutputParser:
    """Creates the parser for one chat answer in the model's format."""
    parser_class = HarmonyParser if config.tool_format is HARMONY else ChatParser
    return parser_class(tokenizer, config, stops)
