"""Reads and writes the notation of Gemma 4's arguments: JSON, but with bare keys and a marker around strings.

    {city:<|"|>Oslo<|"|>,days:[1,2]}

Nothing inside a string is escaped. The reader also takes JSON's own strings and quoted keys, so it reads all of JSON.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from tightfit.text.partial_json import NOTHING
from tightfit.text.partial_parser import NeedMoreText, ParseMismatch, TextCursor

QUOTE = '<|"|>'
BARE_KEY = re.compile(r'[^\s:,{}\[\]<"][^:,{}\[\]<"]*')

_SCALAR = re.compile(r"[\w.+-]+")
_MAX_DEPTH = 64


def format_value(value: Any) -> str:
    """Returns a JSON value as the chat template writes it, with the keys of objects sorted."""
    if isinstance(value, str):
        return f"{QUOTE}{value}{QUOTE}"
    if isinstance(value, Mapping):
        members = [f"{format_key(key)}:{format_value(value[key])}" for key in sorted(value, key=str.lower)]
        return "{" + ",".join(members) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(format_value, value)) + "]"
    return json.dumps(value)


def format_key(key: str) -> str:
    """Returns a key bare if it would be read back so, and otherwise as a JSON string."""
    return key if BARE_KEY.fullmatch(key) and key == key.strip() else json.dumps(key, ensure_ascii=False)


def parse_value(cursor: TextCursor, depth: int = 0) -> Any:
    """Consumes and returns one value."""
    if depth > _MAX_DEPTH:
        raise ParseMismatch
    if cursor.accept("{"):
        return _parse_members(cursor, depth + 1)
    if cursor.accept("["):
        return _parse_elements(cursor, depth + 1)
    if (text := _parse_string(cursor)) is not None:
        return text
    word = cursor.read_word(_SCALAR)
    try:
        return None if word == "None" else json.loads(word)  # the template writes null as Python does
    except ValueError as error:
        raise ParseMismatch from error


def _parse_members(cursor: TextCursor, depth: int) -> dict[str, Any]:
    members: dict[str, Any] = {}
    key = None
    try:
        for _ in _items(cursor, closing="}"):
            key = _parse_string(cursor)
            if key is None:
                key = cursor.read_word(BARE_KEY).strip()
            cursor.expect(":")
            members[key] = parse_value(cursor, depth)
            key = None
    except NeedMoreText as error:
        raise error.within_object(members, key) from None
    return members


def _parse_elements(cursor: TextCursor, depth: int) -> list[Any]:
    elements = []
    try:
        for _ in _items(cursor, closing="]"):
            elements.append(parse_value(cursor, depth))
    except NeedMoreText as error:
        raise NeedMoreText(elements if error.partial is NOTHING else [*elements, error.partial]) from None
    return elements


def _items(cursor: TextCursor, closing: str) -> Iterator[None]:
    """Yields where each item of an object or an array begins, and consumes the commas and the closing bracket."""
    if cursor.accept(closing):
        return
    yield
    while cursor.accept(","):
        yield
    cursor.expect(closing)


def _parse_string(cursor: TextCursor) -> str | None:
    """Consumes and returns a string in either kind of quotes, or returns None if none comes next."""
    if cursor.accept(QUOTE):
        return cursor.read_until(QUOTE)
    if cursor.accept('"'):
        cursor.offset -= 1
        return str(cursor.read_json())
    return None
