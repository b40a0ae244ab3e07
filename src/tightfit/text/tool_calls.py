"""Tool calls in a dialect, read and written."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from tightfit.text.json_schemas import ArgumentSchema
from tightfit.text.partial_parser import Cursor, Mismatch
from tightfit.text.tool_formats import ToolFormat
from tightfit.text.tools import NAME, Tool

_SLOTS = re.compile("(NAME|ID(?!])|ARGUMENTS|KEY|VALUE)")
_PYTHON = {"True": True, "False": False, "None": None}  # as Qwen's templates write them


class FunctionCall(NamedTuple):
    name: str
    arguments: Mapping[str, Any]

    @property
    def json(self) -> str:
        """Raises ValueError for a number that JSON lacks."""
        text = json.dumps(self.arguments, ensure_ascii=False, allow_nan=False)
        return text.encode(errors="backslashreplace").decode()  # half of a surrogate pair stays an escape


def pieces(form: str) -> list[str]:
    """Literal texts, with the name of a slot between each two."""
    return _SLOTS.split(form)


def fill(form: str, **slots: str) -> str:
    return _SLOTS.sub(lambda slot: slots[slot[0]], form)


def write(tool_format: ToolFormat, calls: Sequence[FunctionCall]) -> str:
    def arguments(call: FunctionCall) -> str:
        if not tool_format.parameter:
            return call.json
        return "".join(
            fill(
                tool_format.parameter,
                KEY=key,
                VALUE=each if isinstance(each, str) else json.dumps(each, ensure_ascii=False),
            )
            for key, each in call.arguments.items()
        )

    texts = (
        fill(tool_format.calls[0], NAME=call.name, ID=str(n), ARGUMENTS=arguments(call)) for n, call in enumerate(calls)
    )
    return tool_format.marks[0] + tool_format.opening + tool_format.between.join(texts) + tool_format.closing


def read(cursor: Cursor, tool_format: ToolFormat, tools: Mapping[str, Tool]) -> list[FunctionCall]:
    """One call, or the several that a model put in a list of its own accord."""
    if tool_format.calls[0].startswith("{"):
        value = cursor.json()
        return [_from_object(each, tools) for each in (value if isinstance(value, list) and value else [value])]
    start = cursor.at
    for form in tool_format.calls:
        with suppress(Mismatch):
            cursor.at = start
            return [_read_form(cursor, form, tool_format.parameter, tools)]
    raise Mismatch


def read_to_end(cursor: Cursor, tool_format: ToolFormat, tools: Mapping[str, Tool]) -> list[FunctionCall]:
    """Reads one call after another up to the end of the text. Anything else between or after them is a mismatch."""
    found = read(cursor, tool_format, tools)
    while True:
        is_followed = bool(tool_format.between.strip()) and cursor.accept(tool_format.between)
        if not is_followed:
            accept_closing(cursor, tool_format)
            with suppress(Mismatch):
                cursor.expect_end()
                return found
            for mark in filter(None, tool_format.marks):
                cursor.accept(tool_format.lead(mark))
        found += read(cursor, tool_format, tools)


def accept_closing(cursor: Cursor, tool_format: ToolFormat) -> None:
    """Passes as much as there is of what follows the last call. Phi often leaves out the mark after its list."""
    for word in tool_format.closing.replace("]", "] ").split():
        if not cursor.accept(word):
            return


def checked(name: object, arguments: object, tools: Mapping[str, Tool]) -> FunctionCall:
    if not isinstance(name, str) or name not in tools or not isinstance(arguments, dict):
        raise Mismatch
    call = FunctionCall(name, arguments)
    try:
        _ = call.json
    except (ValueError, RecursionError) as error:
        raise Mismatch from error
    return call


def _from_object(value: object, tools: Mapping[str, Tool]) -> FunctionCall:
    if not isinstance(value, dict) or value.keys() - {"name", "arguments", "parameters", "id", "type"}:
        raise Mismatch
    arguments: Any = value.get("arguments", value.get("parameters", {}))
    with suppress(TypeError, ValueError, RecursionError):
        arguments = json.loads(arguments)  # some models quote them, as the API does
    return checked(value.get("name"), arguments, tools)


def _read_form(cursor: Cursor, form: str, parameter: str, tools: Mapping[str, Tool]) -> FunctionCall:
    name, arguments = "", None
    for piece in pieces(form):
        match piece:
            case "NAME":
                if (name := cursor.word(NAME)) not in tools:
                    raise Mismatch
            case "ID":
                cursor.word(NAME)
            case "ARGUMENTS":
                arguments = _read_parameters(cursor, parameter, tools[name]) if parameter else cursor.json()
            case _:
                cursor.expect(piece)
    return checked(name, arguments, tools)


def _read_parameters(cursor: Cursor, form: str, tool: Tool) -> dict[str, Any]:
    before, _, between, _, after = pieces(form)
    key_end, *value_start = between.split()
    arguments = {}
    while cursor.accept(before):
        key = cursor.until(key_end).strip()
        cursor.expect(" ".join(value_start))
        arguments[key] = _read_value(cursor, after.strip(), tool.argument(key), padded=after.startswith("\n"))
    return arguments


def _read_value(cursor: Cursor, end: str, argument: ArgumentSchema, padded: bool) -> Any:
    start = cursor.at
    text = cursor.until(end)
    text = text.removeprefix("\n").removesuffix("\n") if padded else text
    if argument.nullable and text in ("null", "None") and text not in argument.words:
        return None
    if argument.text or text in argument.words:
        return text
    stop, cursor.at = cursor.at, start
    with suppress(Mismatch):  # read anew, since a string in the JSON may hold `end`
        value = cursor.json()
        cursor.expect(end)
        if isinstance(value, str) or not argument.only_strings:
            return value
    cursor.at = stop
    return text if argument.only_strings else _PYTHON.get(text.strip(), text)
