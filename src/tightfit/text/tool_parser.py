"""The tool parser, which reads tool calls in any `ToolFormat`, and its inverse, which writes them.

The parsing functions work on partial text, so they raise `NeedMoreText` or `ParseMismatch` as `TextCursor` does.
Once a call's name is known and its arguments have begun, the `partial` of the former is the `FunctionCall` so far.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from tightfit.text import gemma_notation
from tightfit.text.json_schemas import ArgumentSchema
from tightfit.text.partial_parser import NeedMoreText, ParseMismatch, TextCursor
from tightfit.text.tool_formats import JSON_TYPES, ToolFormat
from tightfit.text.tools import TOOL_NAME, Tool

_PLACEHOLDER = re.compile("(NAME|ID(?!])|ARGUMENTS|KEY|VALUE)")  # the ID in Mistral's [CALL_ID] is literal text
_PYTHON_LITERALS = {"True": True, "False": False, "None": None}  # Qwen's templates write these
_NULLS = ("null", "None")
_CALL_OBJECT_KEYS = {"name", "arguments", "parameters", "id", "type"}


class FunctionCall(NamedTuple):
    """A tool's name, and the decoded arguments of one call to it."""

    name: str
    arguments: Mapping[str, Any]

    @property
    def arguments_json(self) -> str:
        """The arguments as JSON text. It raises ValueError for a number that JSON cannot hold, such as NaN."""
        text = json.dumps(self.arguments, ensure_ascii=False, allow_nan=False)
        return text.encode(errors="backslashreplace").decode()  # half of a surrogate pair stays an escape

    @property
    def open_arguments_json(self) -> str:
        """For a call that is still being written: text that its `arguments_json` will begin with. It is not JSON."""
        return self.arguments_json.rstrip('"]}')


class ParameterTags(NamedTuple):
    """The literal texts of a pattern for one argument."""

    before_key: str
    after_key: str
    after_value: str

    @classmethod
    def of(cls, pattern: str) -> "ParameterTags":
        return cls(*split_pattern(pattern)[::2])

    @property
    def key_end(self) -> str:
        """The marker that ends the key."""
        return self.after_key.split()[0]

    @property
    def value_start(self) -> str:
        """What else comes before the value."""
        return self.after_key.removeprefix(self.key_end)

    @property
    def value_end(self) -> str:
        """The marker that ends the value."""
        return self.after_value.strip()


def split_pattern(pattern: str) -> list[str]:
    """Splits a `ToolFormat`'s pattern into literal texts, with the name of a placeholder between each two."""
    return _PLACEHOLDER.split(pattern)


def fill_pattern(pattern: str, **values: str) -> str:
    """Replaces each placeholder in a `ToolFormat`'s pattern with the value of that name."""
    return _PLACEHOLDER.sub(lambda placeholder: values[placeholder[0]], pattern)


def format_calls(tool_format: ToolFormat, calls: Sequence[FunctionCall]) -> str:
    """Returns the text with which a model would make these calls."""
    pattern = tool_format.call_patterns[0]
    texts = [
        fill_pattern(pattern, NAME=call.name, ID=str(index), ARGUMENTS=_format_arguments(tool_format, call))
        for index, call in enumerate(calls)
    ]
    return tool_format.start_markers[0] + tool_format.prefix + tool_format.separator.join(texts) + tool_format.suffix


def _format_arguments(tool_format: ToolFormat, call: FunctionCall) -> str:
    if tool_format.string_quote:
        return gemma_notation.format_value(call.arguments)
    if not tool_format.parameter_pattern:
        return call.arguments_json
    parameters = []
    for key, value in call.arguments.items():
        if isinstance(value, str):
            parameters.append(fill_pattern(tool_format.parameter_pattern, KEY=key, VALUE=value))
        else:
            type_name = JSON_TYPES.get(type(value), "number")
            pattern = tool_format.json_parameter_patterns.get(type_name, tool_format.parameter_pattern)
            parameters.append(fill_pattern(pattern, KEY=key, VALUE=json.dumps(value, ensure_ascii=False)))
    return "".join(parameters)


def parse_calls(cursor: TextCursor, tool_format: ToolFormat, tools: Mapping[str, Tool]) -> list[FunctionCall]:
    """Parses one call, or the several that a model put in a JSON list of its own accord."""
    is_json_object = tool_format.call_patterns[0].startswith("{")
    if is_json_object:
        try:
            value = cursor.read_json()
        except NeedMoreText as error:
            raise _incomplete_call_object(error.partial, tools) from None
        objects = value if isinstance(value, list) and value else [value]
        return [_call_from_object(item, tools) for item in objects]

    start = cursor.offset
    for pattern in tool_format.call_patterns:
        cursor.offset = start
        with suppress(ParseMismatch):
            return [_parse_by_pattern(cursor, pattern, tool_format, tools)]
    raise ParseMismatch


def parse_calls_to_end(cursor: TextCursor, tool_format: ToolFormat, tools: Mapping[str, Tool]) -> list[FunctionCall]:
    """Parses one call after another up to the end of the text. Anything else between or after them is a mismatch."""
    calls = parse_calls(cursor, tool_format, tools)
    while True:
        has_separator = bool(tool_format.separator.strip()) and cursor.accept(tool_format.separator)
        if not has_separator:
            # This group of calls is over. Either the text ends, or the model begins another group.
            skip_suffix(cursor, tool_format)
            with suppress(ParseMismatch):
                cursor.expect_end()
                return calls
            for marker in tool_format.start_markers:
                if marker:
                    cursor.accept(tool_format.text_before_calls(marker))
        calls += parse_calls(cursor, tool_format, tools)


def skip_suffix(cursor: TextCursor, tool_format: ToolFormat) -> None:
    """Consumes as much of the format's suffix as is there. Phi often leaves out the marker after its list's `]`."""
    for word in tool_format.suffix.replace("]", "] ").split():
        if not cursor.accept(word):
            return


def validate_call(name: object, arguments: object, tools: Mapping[str, Tool]) -> FunctionCall:
    """Returns the call if it names one of `tools` and its arguments are a JSON object. Otherwise it is a mismatch."""
    if not isinstance(name, str) or name not in tools or not isinstance(arguments, dict):
        raise ParseMismatch
    call = FunctionCall(name, arguments)
    try:
        _ = call.arguments_json
    except (ValueError, RecursionError) as error:
        raise ParseMismatch from error
    return call


def incomplete_call(name: object, arguments: object, tools: Mapping[str, Tool]) -> NeedMoreText:
    """Returns the error for a call that is still being written. It holds the call, if that is valid so far."""
    try:
        return NeedMoreText(validate_call(name, arguments, tools))
    except ParseMismatch:
        return NeedMoreText()


def _incomplete_call_object(value: object, tools: Mapping[str, Tool]) -> NeedMoreText:
    """Like `incomplete_call`, for the beginning of a call that is a JSON object, or the first of a list of them."""
    if isinstance(value, list) and value:
        value = value[0]
    if not isinstance(value, dict) or not value.keys() <= _CALL_OBJECT_KEYS:
        return NeedMoreText()
    if next(reversed(value), None) == "name":  # which may be the start of a longer one
        return NeedMoreText()
    return incomplete_call(value.get("name"), value.get("arguments", value.get("parameters")), tools)


def _call_from_object(value: object, tools: Mapping[str, Tool]) -> FunctionCall:
    """Converts a JSON object such as `{"name": ..., "arguments": ...}` to a call."""
    if not isinstance(value, dict) or not value.keys() <= _CALL_OBJECT_KEYS:
        raise ParseMismatch
    arguments: Any = value.get("arguments", value.get("parameters", {}))
    with suppress(TypeError, ValueError, RecursionError):
        arguments = json.loads(arguments)  # some models write them as a JSON string, as the API does
    return validate_call(value.get("name"), arguments, tools)


def _parse_by_pattern(
    cursor: TextCursor, pattern: str, tool_format: ToolFormat, tools: Mapping[str, Tool]
) -> FunctionCall:
    """Parses one call that follows `pattern`, which is one of the format's `call_patterns`."""
    name = ""
    arguments = None
    try:
        for part in split_pattern(pattern):
            match part:
                case "NAME":
                    name = cursor.read_word(TOOL_NAME)
                    if name not in tools:
                        raise ParseMismatch
                case "ID":
                    cursor.read_word(TOOL_NAME)  # ids use the same characters as names
                case "ARGUMENTS" if tool_format.parameter_pattern:
                    arguments = _parse_parameters(cursor, tool_format, tools[name])
                case "ARGUMENTS" if tool_format.string_quote:
                    arguments = gemma_notation.parse_value(cursor)
                case "ARGUMENTS":
                    arguments = cursor.read_json()
                case _:
                    cursor.expect(part)
    except NeedMoreText as error:
        raise incomplete_call(name, error.partial if arguments is None else arguments, tools) from None
    return validate_call(name, arguments, tools)


def _parse_parameters(cursor: TextCursor, tool_format: ToolFormat, tool: Tool) -> dict[str, Any]:
    """Parses arguments that are written one by one in XML-like tags, as Qwen3-Coder and GLM write them."""
    tags = ParameterTags.of(tool_format.parameter_pattern)
    json_starts = [ParameterTags.of(pattern).value_start for pattern in tool_format.json_parameter_patterns.values()]
    arguments: dict[str, Any] = {}
    key = None
    try:
        while cursor.accept(tags.before_key):
            key = cursor.read_until(tags.key_end).strip()
            if not json_starts:
                cursor.expect(tags.value_start)
                padded = tags.after_value.startswith("\n")
                arguments[key] = _parse_value(cursor, tags.value_end, tool.argument_schema(key), padded=padded)
            elif cursor.accept(tags.value_start):  # the tag says that it is a string
                arguments[key] = cursor.read_until(tags.value_end)
            elif any(cursor.accept(start) for start in json_starts):
                arguments[key] = _parse_value(cursor, tags.value_end, ArgumentSchema(True, {}), padded=False)
            else:
                raise ParseMismatch
            key = None
    except NeedMoreText as error:
        raise error.within_object(arguments, key) from None
    return arguments


def _parse_value(cursor: TextCursor, end_marker: str, schema: ArgumentSchema, padded: bool) -> Any:
    """Parses one argument up to `end_marker`. Strings have no quotes here, so the schema decides the value's type.

    `padded` says that the format puts a line break on each side of the value.
    """
    start = cursor.offset
    try:
        text = _unpad(cursor.read_until(end_marker), padded=padded)
    except NeedMoreText as error:
        # Only a string's type is certain before its end. Anything else becomes a string if it is not valid JSON.
        text = _unpad(error.partial, padded=padded)
        may_be_null = schema.nullable and any(word.startswith(text) for word in _NULLS)
        raise (NeedMoreText(text) if schema.accepts_any_string and not may_be_null else NeedMoreText()) from None
    if schema.nullable and text in _NULLS and text not in schema.enum_strings:
        return None
    if schema.accepts_any_string or text in schema.enum_strings:
        return text

    # Parse the value again as JSON from its start, since a string inside the JSON may hold `end_marker`.
    end_of_text = cursor.offset
    cursor.offset = start
    try:
        value = cursor.read_json()
        cursor.expect(end_marker)
        if isinstance(value, str) or not schema.only_strings:
            return value
    except NeedMoreText:
        raise NeedMoreText from None
    except ParseMismatch:
        pass

    cursor.offset = end_of_text
    return text if schema.only_strings else _PYTHON_LITERALS.get(text.strip(), text)


def _unpad(text: str, *, padded: bool) -> str:
    return text.removeprefix("\n").removesuffix("\n") if padded else text
