"""The tools that a request offers, checked."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tightfit.errors import TightfitError
from tightfit.text.json_schemas import ArgumentSchema, Schema, resolved

NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")


class Tool(NamedTuple):
    name: str
    description: str
    parameters_json: str
    """A waiting answer holds its tools, and as objects they can take thirty times as much."""
    strict: bool

    @classmethod
    def parse(cls, entry: object) -> "Tool":
        function = function_of(entry)
        description, parameters = function.get("description") or "", function.get("parameters") or {}
        if not isinstance(description, str) or not isinstance(parameters, Mapping):
            raise TightfitError(f"The tool {function['name']} needs text as its description, and a JSON schema.")
        if parameters.get("type", "object") != "object" or not isinstance(parameters.get("properties", {}), Mapping):
            raise TightfitError(f"The parameters of the tool {function['name']} must describe an object.")
        try:
            text = json.dumps(parameters or {"type": "object", "properties": {}}, separators=(",", ":"))
        except (TypeError, ValueError, RecursionError) as error:
            raise TightfitError(f"The parameters of the tool {function['name']} are not JSON: {error}.") from error
        return cls(function["name"], description, text, bool(function.get("strict")))

    @property
    def parameters(self) -> Schema:
        schema: Schema = json.loads(self.parameters_json)
        return schema

    @property
    def declaration(self) -> dict[str, Any]:
        """With every key, since templates do not ask whether one is there."""
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}

    def argument(self, key: str) -> ArgumentSchema:
        root = self.parameters
        properties = resolved(root, root).get("properties")
        return ArgumentSchema(properties.get(key, True) if isinstance(properties, Mapping) else True, root)


def function_of(entry: object) -> Mapping[str, Any]:
    """Tools, calls and `tool_choice` all name a function in this way."""
    function = entry.get("function") if isinstance(entry, Mapping) else None
    if not isinstance(function, Mapping):
        raise TightfitError(f'Expected {{"type": "function", "function": {{"name": ...}}}}, not {entry!r:.80}.')
    if not isinstance(name := function.get("name"), str) or not NAME.fullmatch(name):
        raise TightfitError(f"A tool's name has up to 128 letters, digits and marks of _.-, unlike {name!r:.80}.")
    return function


class ToolPolicy(NamedTuple):
    """What an answer may be."""

    tools: Mapping[str, Tool]
    """Those that may be called."""
    required: bool = False
    parallel: bool = True
    schema: Schema | None = None
    """For an answer that is no call."""

    @classmethod
    def parse(cls, tools: Sequence[Tool], choice: object, parallel: bool, schema: Schema | None) -> "ToolPolicy":
        named = {tool.name: tool for tool in tools}
        if len(named) < len(tools):
            raise TightfitError("Two tools have the same name.")
        if choice in ("auto", "none"):
            return cls(named if choice == "auto" else {}, False, parallel, schema)
        if choice == "required":
            if not named:
                raise TightfitError('tool_choice is "required", but there are no tools.')
            return cls(named, True, parallel)
        if not isinstance(choice, Mapping):
            raise TightfitError(f'tool_choice must be "auto", "none", "required" or a function, not {choice!r:.80}.')
        if (name := function_of(choice)["name"]) not in named:
            raise TightfitError(f"tool_choice names {name}, which is not among the tools.")
        return cls({name: named[name]}, True, parallel=False)

    @property
    def enforced(self) -> bool:
        return self.required or self.schema is not None or any(tool.strict for tool in self.tools.values())
