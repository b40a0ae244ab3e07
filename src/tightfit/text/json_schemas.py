"""JSON Schema helpers: following `$ref`s, and finding the types that a tool's argument may have."""

import json
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from tightfit.errors import TightfitError

Schema = Mapping[str, Any]

ANNOTATION_KEYWORDS = {
    "title",
    "description",
    "default",
    "examples",
    "$comment",
    "deprecated",
    "$id",
    "$schema",
    "x-guidance",
}
"""The keywords that do not affect which values are valid."""
DEFINITION_KEYWORDS = {"$defs", "definitions"}
SIMPLE_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties", *DEFINITION_KEYWORDS}

_MAX_STEPS = 64  # ends the walk through a schema whose references form a cycle


def lookup_ref(reference: str, root: Schema) -> Any:
    """Returns the part of `root` that a JSON pointer such as `#/$defs/name` points to, or None if there is none."""
    node: Any = root
    for segment in reference.split("/")[1:]:
        if isinstance(node, list):
            node = {str(index): item for index, item in enumerate(node)}
        if not isinstance(node, Mapping):
            return None
        key = unquote(segment).replace("~1", "/").replace("~0", "~")
        node = node.get(key)
    return node


def dereference(schema: Any, root: Schema) -> Schema:
    """Follows a schema that is only a `$ref` to its target. Any other schema is returned as it is.

    The result is always an object: `true` becomes `{}`, and `false` or a broken reference becomes `{"not": {}}`.
    """
    for _ in range(_MAX_STEPS):
        if not isinstance(schema, Mapping) or schema.keys() - ANNOTATION_KEYWORDS - DEFINITION_KEYWORDS != {"$ref"}:
            break
        schema = lookup_ref(str(schema["$ref"]), root)
    if isinstance(schema, Mapping):
        return schema
    return {} if schema is True else {"not": {}}


def make_standalone(schema: Any, root: Schema) -> Any:
    """Returns a subschema of `root` as a schema of its own. If it has references, a copy of `root` comes along."""
    if '"$ref"' not in json.dumps(schema):
        return schema
    bundle = json.dumps({"allOf": [schema], "$defs": {"root": root}})
    return json.loads(bundle.replace('"$ref": "#', '"$ref": "#/$defs/root'))


def lists_all_properties(schema: Schema) -> bool:
    """Returns whether this is a simple object schema whose `properties` include every required key."""
    if not isinstance(schema.get("properties"), Mapping) or not schema.keys() <= SIMPLE_OBJECT_KEYWORDS:
        return False
    return bool(required_keys(schema) <= schema["properties"].keys())


def required_keys(schema: Schema) -> set[str]:
    """Returns the keys that an object's schema requires."""
    required = schema.get("required", [])
    if not isinstance(required, list) or not all(isinstance(key, str) for key in required):
        raise TightfitError("A schema's required must be a list of names.")
    return set(required)


class ArgumentSchema:
    """A summary of the values that one argument of a tool may have.

    Some tool formats write strings without quotes, so only the schema tells the string `12` from the number.
    """

    def __init__(self, schema: Any, root: Schema) -> None:
        alternatives = list(_alternatives(schema, root))
        self.alternatives = alternatives
        """Schemas of one type each, of which a value must fit one."""
        non_null = [option for option in alternatives if option != {"type": "null"}]
        self.accepts_any_string = {"type": "string"} in alternatives
        self.nullable = {"type": "null"} in alternatives
        self.enum_strings = [value for option in alternatives for value in _enum_strings(option)]
        """The strings that an `enum` or a `const` lists."""
        self.only_enum_strings = bool(self.enum_strings) and all(_enum_strings(option) for option in non_null)
        """Whether every valid value other than null is in `enum_strings`."""
        self.only_strings = bool(alternatives) and all(option.get("type") == "string" for option in alternatives)
        """Whether every valid value is a string."""


def _alternatives(schema: Any, root: Schema) -> Iterator[Schema]:
    """Expands `anyOf` and lists of types, and yields schemas that have one type each and no annotations."""
    pending = [schema]
    for _ in range(_MAX_STEPS):
        if not pending:
            return
        annotated = dereference(pending.pop(), root)
        option = {key: value for key, value in annotated.items() if key not in ANNOTATION_KEYWORDS}
        if option.keys() == {"anyOf"} and isinstance(option["anyOf"], list):
            pending += option["anyOf"]
        elif isinstance(option.get("type"), list) and "enum" not in option:
            pending += [{**option, "type": type_name} for type_name in option["type"]]
        else:
            yield option
    yield {}  # the walk was cut short, so any value may be valid


def _enum_strings(schema: Schema) -> list[str]:
    """Returns the values of a schema that is only an `enum` or a `const` of strings, and [] for any other schema."""
    has_one_constraint = len(schema.keys() - {"type"}) == 1
    if not has_one_constraint or schema.get("type", "string") != "string":
        return []
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(values, list) and all(isinstance(value, str) for value in values):
        return values
    return []
