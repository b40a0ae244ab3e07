"""Writes tools as the TypeScript declarations that Kimi-K2.5 was trained on. Its template takes them as `tools_ts_str`.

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
_ROOT_INTERFACE = "parameters"  # the name that a tool's parameters get if they refer to themselves
_SCALAR_TYPES = {"string": "string", "number": "number", "integer": "number", "boolean": "boolean", "null": "null"}
_UNION_MEMBER_TYPES = _SCALAR_TYPES | {"object": "{}", "array": "Array<any>"}
# The keywords of each type that are written as a comment.
_CONSTRAINT_KEYWORDS = {
    "string": ("maxLength", "minLength", "pattern"),
    "number": ("maximum", "minimum"),
    "integer": ("maximum", "minimum"),
    "array": ("maxItems", "minItems"),
}


def declare(tools: Sequence[Tool]) -> str | None:
    """Writes the tools as TypeScript. If a schema has no such form it returns None, and the template writes JSON."""
    try:
        functions = "\n".join(_DeclarationWriter(tool).write() for tool in tools)
    except (LookupError, TypeError, AttributeError):  # a keyword is missing, or has a value of the wrong type
        return None
    return f"# Tools\n\n## functions\nnamespace functions {{\n{functions}\n}}\n"


class _DeclarationWriter:
    """A writer of one tool's declaration: an interface for each of its `$defs`, and then its function type."""

    def __init__(self, tool: Tool) -> None:
        self._tool = tool
        self._root = tool.parameters
        # Both of these are found while the types are written.
        self._definitions: dict[str, Schema] = {}
        self._is_recursive = False

    def write(self) -> str:
        lines = []
        argument_type = self._object_type(self._root, indent="")
        if self._is_recursive:
            names = sorted(self._root.get("properties", {}))
            fields = [self._field(self._root, name, _INDENT) for name in names]
            lines.append(f"interface {_ROOT_INTERFACE} {_in_braces(fields, indent='')}")
            argument_type = _ROOT_INTERFACE
        for name, schema in list(self._definitions.items()):
            comment = _comment(schema.get("description"), indent="")
            lines.append(f"{comment}interface {name} {self._type(schema, indent='')}")
        comment = _comment(self._tool.description, indent="")
        lines.append(f"{comment}type {self._tool.name} = (_: {argument_type}) => any;")
        return "\n".join(lines)

    def _type(self, schema: Any, indent: str) -> str:
        """Returns the TypeScript type for a schema. `indent` is that of the line on which the type begins."""
        if schema is True or schema == {}:
            return "any"
        if schema is False:
            return "null"
        if "$ref" in schema:
            return self._interface_name(schema["$ref"])
        if "anyOf" in schema:
            return " | ".join(self._type(choice, indent) for choice in schema["anyOf"])
        if "enum" in schema:
            return " | ".join(f'"{value}"' if isinstance(value, str) else str(value) for value in schema["enum"])
        if isinstance(schema["type"], list):
            return " | ".join(_UNION_MEMBER_TYPES[type_name] for type_name in schema["type"])
        if schema["type"] == "object":
            return self._object_type(schema, indent)
        if schema["type"] == "array":
            return self._array_type(schema.get("items") or True, indent)
        return _SCALAR_TYPES[schema["type"]]

    def _interface_name(self, reference: str) -> str:
        """Returns the name of the interface that a `$ref` points to."""
        if reference == "#":
            self._is_recursive = True
            return _ROOT_INTERFACE
        name = reference.removeprefix("#/$defs/")
        if name not in self._definitions:
            raise LookupError(reference)
        return name

    def _object_type(self, schema: Schema, indent: str) -> str:
        """Returns an object type, with its required fields first and each group in alphabetical order."""
        self._definitions.update(sorted(schema.get("$defs", {}).items()))
        field_indent = indent + _INDENT
        required = set(schema.get("required", ()))
        names = sorted(schema.get("properties", {}), key=lambda name: (name not in required, name))
        fields = [self._field(schema, name, field_indent) for name in names]
        additional = schema.get("additionalProperties")
        if additional is not None:
            value_type = "never" if additional is False else self._type(additional, field_indent)
            fields.append(f"{field_indent}[k: string]: {value_type}")
        return _in_braces(fields, indent)

    def _field(self, parent: Schema, name: str, indent: str) -> str:
        """Returns one property of the object schema `parent`, with its comment lines."""
        schema = parent["properties"][name]
        comments = _schema_comments(schema, indent)
        default = schema.get("default") if isinstance(schema, dict) else None
        if default is not None:
            text = default if isinstance(default, bool) else json.dumps(default, ensure_ascii=False, sort_keys=True)
            comments += _comment(f"Default: {text}", indent)
        optional = "" if name in parent.get("required", ()) else "?"
        return f"{comments}{indent}{name}{optional}: {self._type(schema, indent)}"

    def _array_type(self, item_schema: Any, indent: str) -> str:
        item_indent = indent + _INDENT
        if comments := _schema_comments(item_schema, item_indent):
            return f"Array<\n{comments}{item_indent}{self._type(item_schema, item_indent)}\n{indent}>"
        return f"Array<{self._type(item_schema, indent)}>"


def _schema_comments(schema: Any, indent: str) -> str:
    """Returns comment lines with a schema's description, and with its constraints if it has one simple type."""
    if isinstance(schema, bool):
        return ""
    has_simple_type = isinstance(schema.get("type"), str) and not schema.keys() & {"$ref", "anyOf", "enum"}
    keywords = _CONSTRAINT_KEYWORDS.get(schema["type"], ()) if has_simple_type else ()
    constraints = ", ".join(f"{keyword}: {schema[keyword]}" for keyword in keywords if keyword in schema)
    return _comment(schema.get("description"), indent) + _comment(constraints, indent)


def _comment(text: str | None, indent: str) -> str:
    """Returns `text` as `//` comment lines, each with its line break. An empty line stays empty."""
    if not text:
        return ""
    return "".join(f"{indent}// {line}\n" if line else "\n" for line in text.split("\n"))


def _in_braces(fields: Sequence[str], indent: str) -> str:
    if not fields:
        return "{}"
    body = ",\n".join(fields)
    return f"{{\n{body}\n{indent}}}"
