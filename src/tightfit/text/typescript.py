"""Tools as the TypeScript declarations that Kimi-K2.5 was trained on. Its template takes them as `tools_ts_str`.

The checkpoint writes them with Python code of its own, which is never run. The layout here is the same, down to
Python's spelling of `True` and `None`.
"""

import json
from collections.abc import Sequence
from typing import Any

from tightfit.text.json_schemas import Schema
from tightfit.text.tools import Tool

TEMPLATE_VARIABLE = "tools_ts_str"

_INDENT = "  "
_ROOT_NAME = "parameters"  # of a tool's parameters, where they refer to themselves
_SCALARS = {"string": "string", "number": "number", "integer": "number", "boolean": "boolean", "null": "null"}
_UNION_MEMBERS = _SCALARS | {"object": "{}", "array": "Array<any>"}
_CONSTRAINTS = {
    "string": ("maxLength", "minLength", "pattern"),
    "number": ("maximum", "minimum"),
    "integer": ("maximum", "minimum"),
    "array": ("maxItems", "minItems"),
}


def declare(tools: Sequence[Tool]) -> str | None:
    """Writes the tools as TypeScript. If a schema has no such form it returns None, and the template writes JSON."""
    try:
        functions = "\n".join(_Declaration(tool).text() for tool in tools)
    except (LookupError, TypeError, AttributeError):  # a keyword is missing, or has a value of the wrong type
        return None
    return f"# Tools\n\n## functions\nnamespace functions {{\n{functions}\n}}\n"


class _Declaration:
    """Writes one tool: an interface for each of its definitions, and then its function type."""

    def __init__(self, tool: Tool) -> None:
        self._tool, self._root = tool, tool.parameters
        self._definitions: dict[str, Schema] = {}
        self._is_recursive = False

    def text(self) -> str:
        argument, lines = self._object(self._root, ""), []
        if self._is_recursive:
            fields = [self._field(self._root, name, _INDENT) for name in sorted(self._root.get("properties", {}))]
            lines.append(f"interface {_ROOT_NAME} {_braced(fields, '')}")
            argument = _ROOT_NAME
        for name, schema in list(self._definitions.items()):
            lines.append(f"{_comment(schema.get('description'), '')}interface {name} {self._type(schema, '')}")
        lines.append(f"{_comment(self._tool.description, '')}type {self._tool.name} = (_: {argument}) => any;")
        return "\n".join(lines)

    def _type(self, schema: Any, indent: str) -> str:
        if schema is True or schema == {}:
            return "any"
        if schema is False:
            return "null"
        if "$ref" in schema:
            return self._reference(schema["$ref"])
        if "anyOf" in schema:
            return " | ".join(self._type(each, indent) for each in schema["anyOf"])
        if "enum" in schema:
            return " | ".join(f'"{each}"' if isinstance(each, str) else str(each) for each in schema["enum"])
        if isinstance(schema["type"], list):
            return " | ".join(_UNION_MEMBERS[each] for each in schema["type"])
        if schema["type"] == "object":
            return self._object(schema, indent)
        if schema["type"] == "array":
            return self._array(schema.get("items") or True, indent)
        return _SCALARS[schema["type"]]

    def _reference(self, reference: str) -> str:
        if reference == "#":
            self._is_recursive = True
            return _ROOT_NAME
        name = reference.removeprefix("#/$defs/")
        if name not in self._definitions:
            raise LookupError(reference)
        return name

    def _object(self, schema: Schema, indent: str) -> str:
        self._definitions.update(sorted(schema.get("$defs", {}).items()))
        inner, required = indent + _INDENT, set(schema.get("required", ()))
        names = sorted(schema.get("properties", {}), key=lambda name: (name not in required, name))
        fields = [self._field(schema, name, inner) for name in names]
        if (others := schema.get("additionalProperties")) is not None:
            fields.append(f"{inner}[k: string]: {'never' if others is False else self._type(others, inner)}")
        return _braced(fields, indent)

    def _field(self, parent: Schema, name: str, indent: str) -> str:
        schema = parent["properties"][name]
        comments = _notes(schema, indent)
        if isinstance(schema, dict) and (default := schema.get("default")) is not None:
            shown = default if isinstance(default, bool) else json.dumps(default, ensure_ascii=False, sort_keys=True)
            comments += _comment(f"Default: {shown}", indent)
        optional = "" if name in parent.get("required", ()) else "?"
        return f"{comments}{indent}{name}{optional}: {self._type(schema, indent)}"

    def _array(self, item: Any, indent: str) -> str:
        inner = indent + _INDENT
        if comments := _notes(item, inner):
            return f"Array<\n{comments}{inner}{self._type(item, inner)}\n{indent}>"
        return f"Array<{self._type(item, indent)}>"


def _notes(schema: Any, indent: str) -> str:
    """Comment lines with a schema's description, and with the limits of a plain type."""
    if isinstance(schema, bool):
        return ""
    is_plain = isinstance(schema.get("type"), str) and not schema.keys() & {"$ref", "anyOf", "enum"}
    keys = _CONSTRAINTS.get(schema["type"], ()) if is_plain else ()
    limits = ", ".join(f"{key}: {schema[key]}" for key in keys if key in schema)
    return _comment(schema.get("description"), indent) + _comment(limits, indent)


def _comment(text: str | None, indent: str) -> str:
    if not text:
        return ""
    return "".join(f"{indent}// {line}\n" if line else "\n" for line in text.split("\n"))


def _braced(fields: Sequence[str], indent: str) -> str:
    body = ",\n".join(fields)
    return f"{{\n{body}\n{indent}}}" if fields else "{}"
