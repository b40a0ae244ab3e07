"""Reads the beginning of a JSON value that is still being written, so that a tool call's arguments can be streamed."""

import json
import re
from typing import Any

JSON_DECODER = json.JSONDecoder(strict=False)  # models put real line breaks in strings
NOTHING: Any = object()
"""Stands for a value of which nothing is certain yet. None would be JSON's null."""

_WHITE_SPACE = re.compile(r"\s*")
_STRING_START = re.compile(r'"(?:[^"\\]++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+')
_HIGH_SURROGATE_AT_END = re.compile(r"[\ud800-\udbff]\Z")
_DELIMITER = re.compile(r"\s*([,:\]}])")
_MAX_DEPTH = 32


def parse_json_start(text: str, offset: int = 0, depth: int = 0) -> Any:
    """Returns what is certain of the value at `offset`, with its strings, arrays and objects closed where it ends.

    A number or a word counts only once a delimiter follows it, and a key only once its value has begun.
    """
    offset = _skip_white_space(text, offset)
    if string := _STRING_START.match(text, offset):
        return _HIGH_SURROGATE_AT_END.sub("", JSON_DECODER.decode(string[0] + '"'))  # its other half may follow
    if depth < _MAX_DEPTH and text.startswith("[", offset):
        return _parse_array_start(text, offset + 1, depth + 1)
    if depth < _MAX_DEPTH and text.startswith("{", offset):
        return _parse_object_start(text, offset + 1, depth + 1)
    return NOTHING


def _parse_array_start(text: str, offset: int, depth: int) -> list[Any]:
    items = []
    delimiter = ","
    while delimiter == ",":
        item, delimiter, offset = _parse_item(text, offset, depth)
        if item is not NOTHING:
            items.append(item)
    return items


def _parse_object_start(text: str, offset: int, depth: int) -> dict[str, Any]:
    members = {}
    delimiter = ","
    while delimiter == ",":
        key, delimiter, offset = _parse_item(text, offset, depth)
        if delimiter != ":" or not isinstance(key, str):
            break
        value, delimiter, offset = _parse_item(text, offset, depth)
        if value is not NOTHING:
            members[key] = value
    return members


def _parse_item(text: str, offset: int, depth: int) -> tuple[Any, str, int]:
    """Returns a value, the delimiter after it, and the offset after that. An incomplete one has no delimiter."""
    try:
        value, end = JSON_DECODER.raw_decode(text, _skip_white_space(text, offset))
    except (ValueError, RecursionError):
        pass
    else:
        if delimiter := _DELIMITER.match(text, end):
            return value, delimiter[1], delimiter.end()
    return parse_json_start(text, offset, depth), "", len(text)


def _skip_white_space(text: str, offset: int) -> int:
    space = _WHITE_SPACE.match(text, offset)
    return space.end() if space else offset
