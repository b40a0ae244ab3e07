"""Grammar rules for values that fit a JSON schema, in the notation of gemma_notation.py."""

import json
from typing import Any

from tightfit.text.gemma_notation import QUOTE, format_key
from tightfit.text.grammar_builder import GrammarBuilder, one_of, quote
from tightfit.text.json_schemas import ArgumentSchema, Schema, lists_all_properties, make_standalone, required_keys

_MAX_DEPTH = 6  # also ends a schema that refers to itself
_SIMPLE_ARRAY_KEYWORDS = {"type", "items", "minItems", "maxItems"}


class GemmaValueRules:
    """The rules for the values inside one tool's arguments.

    Strings, enums, and objects and arrays with no further constraint are in the model's own notation. Any other value
    is JSON, which the parser reads too, and which llguidance can hold to the whole schema.
    """

    def __init__(self, builder: GrammarBuilder, root: Schema, lenient: bool) -> None:
        self._builder = builder
        self._root = root
        self._lenient = lenient
        self._rule_of_schema: dict[tuple[str, int], str] = {}

    def value(self, schema: Any, depth: int = 0) -> str:
        """Matches a value that fits `schema`."""
        key = (json.dumps(schema), depth)
        if key not in self._rule_of_schema:
            options = ArgumentSchema(schema, self._root).alternatives
            if depth >= _MAX_DEPTH or not options:
                rule = self._json(schema)
            elif {} in options:  # anything at all, or too many alternatives to list
                rule = self._json(schema) if schema else f"{self._string()} | {self._json(schema)}"
            else:
                rule = " | ".join(self._option(option, depth) for option in options)
            self._rule_of_schema[key] = self._builder.rule(rule)
        return self._rule_of_schema[key]

    def _option(self, schema: Schema, depth: int) -> str:
        """Matches a value of one type."""
        summary = ArgumentSchema(schema, self._root)
        if summary.accepts_any_string:
            return self._string()
        if summary.only_enum_strings and not any(QUOTE in text for text in summary.enum_strings):
            marker = self._builder.literal(QUOTE)
            return f"{marker} {one_of(summary.enum_strings)} {marker}"
        if schema.get("type") == "object" and lists_all_properties(schema) and not schema.get("additionalProperties"):
            return self._object(schema, depth)
        if _is_simple_array(schema):
            return self._array(schema, depth)
        return self._json(schema)

    def _string(self) -> str:
        return f"{self._builder.literal(QUOTE)} {self._builder.text_until(QUOTE)}"

    def _object(self, schema: Schema, depth: int) -> str:
        """Matches the listed properties, in the alphabetical order in which the chat template shows them."""
        required = required_keys(schema)
        # Going backwards, `rest` matches the later members with a comma before each, and `firsts` has each way in
        # which the members may begin.
        rest = ""
        firsts: list[str] = []
        for key in sorted(schema["properties"], key=str.lower, reverse=True):
            member = f"{quote(format_key(key) + ':')} {self.value(schema['properties'][key], depth + 1)}"
            if key in required:
                firsts = []
            firsts.append(f"{member} {rest}")
            rest = self._builder.rule(f'("," {member}){"" if key in required else "?"} {rest}')
        members = f"({' | '.join(firsts)}){'' if required else '?'}" if firsts else ""
        return f'"{{" {members} "}}"'

    def _array(self, schema: Schema, depth: int) -> str:
        item = self.value(schema["items"], depth + 1)
        least = schema.get("minItems", 0)
        most_commas = schema["maxItems"] - 1 if "maxItems" in schema else ""
        more_items = "" if most_commas == 0 else f'("," {item}){{{max(least - 1, 0)},{most_commas}}}'
        return f'"[" ({item} {more_items}){"" if least else "?"} "]"'

    def _json(self, schema: Any) -> str:
        return self._builder.json_value(make_standalone(schema, self._root), self._lenient)


def _is_simple_array(schema: Schema) -> bool:
    """Returns whether this is an array of one kind of item, with at most bounds on its length, that may hold some."""
    if schema.get("type") != "array" or not schema.keys() <= _SIMPLE_ARRAY_KEYWORDS:
        return False
    least = schema.get("minItems", 0)
    most = schema.get("maxItems", max(least, 1) if type(least) is int else None)
    has_valid_bounds = type(least) is int and type(most) is int and 0 <= least <= most and most > 0
    return has_valid_bounds and isinstance(schema.get("items"), dict)
