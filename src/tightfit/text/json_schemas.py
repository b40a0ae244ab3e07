"""Following a JSON schema's references, and what a tool's schema says about an argument."""

import json
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

Schema = Mapping[str, Any]

NOTES = {"title", "description", "default", "examples", "$comment", "deprecated", "$id", "$schema", "x-guidance"}
DEFINITIONS = {"$defs", "definitions"}
_MOST_STEPS = 64


def target(reference: str, root: Schema) -> Any:
    schema: Any = root
    for key in reference.split("/")[1:]:
        level = {str(index): each for index, each in enumerate(schema)} if isinstance(schema, list) else schema
        schema = level.get(unquote(key).replace("~1", "/").replace("~0", "~")) if isinstance(level, Mapping) else None
    return schema


def resolved(schema: Any, root: Schema) -> Schema:
    """What a lone `$ref` points to. Any other schema is itself, and `true` is the empty one."""
    for _ in range(_MOST_STEPS):
        if not isinstance(schema, Mapping) or schema.keys() - NOTES - DEFINITIONS != {"$ref"}:
            break
        schema = target(str(schema["$ref"]), root)
    return schema if isinstance(schema, Mapping) else {} if schema is True else {"not": {}}


def detached(schema: Any, root: Schema) -> Any:
    """A part of `root` that stands alone: it takes along whatever it may refer to."""
    if '"$ref"' not in json.dumps(schema):
        return schema
    whole = json.dumps({"allOf": [schema], "$defs": {"root": root}})
    return json.loads(whole.replace('"$ref": "#', '"$ref": "#/$defs/root'))


class ArgumentSchema:
    """Some dialects write strings bare, so only the schema tells the text `12` from the number."""

    def __init__(self, schema: Any, root: Schema) -> None:
        alternatives = list(_alternatives(schema, root))
        self.text = {"type": "string"} in alternatives
        """Any text will do."""
        self.nullable = {"type": "null"} in alternatives
        self.words = [word for each in alternatives for word in _words(each)]
        """The strings that it lists as its values."""
        self.only_words = bool(self.words) and all(_words(each) or each == {"type": "null"} for each in alternatives)
        self.only_strings = bool(alternatives) and all(each.get("type") == "string" for each in alternatives)


def _alternatives(schema: Any, root: Schema) -> Iterator[Schema]:
    """With one type each, and without notes."""
    pending = [schema]
    for _ in range(_MOST_STEPS):
        if not pending:
            return
        each = {key: value for key, value in resolved(pending.pop(), root).items() if key not in NOTES}
        if each.keys() == {"anyOf"} and isinstance(each["anyOf"], list):
            pending += each["anyOf"]
        elif isinstance(each.get("type"), list) and "enum" not in each:
            pending += [{**each, "type": type} for type in each["type"]]
        else:
            yield each
    yield {}


def _words(schema: Schema) -> list[str]:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    plain = len(schema.keys() - {"type"}) == 1 and schema.get("type", "string") == "string"
    return values if plain and isinstance(values, list) and all(isinstance(each, str) for each in values) else []
