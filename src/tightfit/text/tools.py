"""A request's `tools` and `tool_choice`, parsed and validated."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tightfit.errors import TightfitError
from tightfit.text.json_schemas import ArgumentSchema, Schema, dereference

TOOL_NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")


class Tool(NamedTuple):
    """One function that the model may call."""

    name: str
    description: str
    parameters_json: str
    """The schema is kept as text, since a queued request holds its tools and objects can take thirty times as much."""
    strict: bool
    """Whether a grammar must enforce the schema on the arguments."""

    @classmethod
    def parse(cls, entry: object) -> "Tool":
        """Validates one entry of OpenAI's `tools` list."""
        function = get_function(entry)
        name = function["name"]
        description = function.get("description") or ""
        parameters = function.get("parameters") or {"type": "object", "properties": {}}
        if not isinstance(description, str) or not isinstance(parameters, Mapping):
            raise TightfitError(f"The tool {name} needs text as its description, and a JSON schema as its parameters.")
        if parameters.get("type", "object") != "object" or not isinstance(parameters.get("properties", {}), Mapping):
            raise TightfitError(f"The parameters of the tool {name} must describe an object.")
        try:
            parameters_json = json.dumps(parameters, separators=(",", ":"))
        except (TypeError, ValueError, RecursionError) as error:
            raise TightfitError(f"The parameters of the tool {name} are not JSON: {error}.") from error
        return cls(name, description, parameters_json, strict=bool(function.get("strict")))

    @property
    def parameters(self) -> Schema:
        """The JSON schema of the arguments, decoded anew on each access."""
        schema: Schema = json.loads(self.parameters_json)
        return schema

    @property
    def declaration(self) -> dict[str, Any]:
        """The tool as a chat template takes it. It has every key, since templates do not check for missing ones."""
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}

    def argument_schema(self, key: str) -> ArgumentSchema:
        """Returns what the schema says about one argument. An argument that it does not list may be anything."""
        root = self.parameters
        properties = dereference(root, root).get("properties")
        schema = properties.get(key, True) if isinstance(properties, Mapping) else True
        return ArgumentSchema(schema, root)


def get_function(entry: object) -> Mapping[str, Any]:
    """Returns the `function` object of a tool, a tool call or a `tool_choice`, after checking its name."""
    function = entry.get("function") if isinstance(entry, Mapping) else None
    if not isinstance(function, Mapping):
        raise TightfitError(f'Expected {{"type": "function", "function": {{"name": ...}}}}, not {entry!r:.80}.')
    name = function.get("name")
    if not isinstance(name, str) or not TOOL_NAME.fullmatch(name):
        raise TightfitError(f"A tool's name must be 1 to 128 letters, digits, '_', '.' or '-', not {name!r:.80}.")
    return function


class ToolPolicy(NamedTuple):
    """What a request allows the answer to be: which tools it may or must call, and which schema its content fits."""

    tools: Mapping[str, Tool]
    """The tools that may be called, by name."""
    required: bool = False
    """Whether the answer must be a call."""
    parallel: bool = True
    """Whether the answer may hold several calls."""
    schema: Schema | None = None
    """The JSON schema for an answer that is not a call, from `response_format`."""

    @classmethod
    def parse(cls, tools: Sequence[Tool], choice: object, parallel: bool, schema: Schema | None) -> "ToolPolicy":
        """Combines a request's tools, `tool_choice`, `parallel_tool_calls` and response schema."""
        by_name = {tool.name: tool for tool in tools}
        if len(by_name) < len(tools):
            raise TightfitError("Two tools have the same name. Rename one of them.")
        if choice == "auto":
            return cls(by_name, parallel=parallel, schema=schema)
        if choice == "none":
            return cls({}, parallel=parallel, schema=schema)
        if choice == "required":
            if not by_name:
                raise TightfitError('tool_choice is "required", but there are no tools.')
            return cls(by_name, required=True, parallel=parallel)
        if not isinstance(choice, Mapping):
            raise TightfitError(f'tool_choice must be "auto", "none", "required" or a function, not {choice!r:.80}.')
        name = get_function(choice)["name"]
        if name not in by_name:
            raise TightfitError(f"tool_choice names {name}, which is not among the tools.")
        return cls({name: by_name[name]}, required=True, parallel=False)

    @property
    def needs_grammar(self) -> bool:
        """Whether a grammar must constrain the answer."""
        return self.required or self.schema is not None or any(tool.strict for tool in self.tools.values())
