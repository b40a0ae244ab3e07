"""Limits on the schemas in one grammar. llguidance's own come too late: 21 kB of `allOf` took it 600 MB."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from tightfit.errors import TightfitError
from tightfit.text.json_schemas import DEFINITIONS, NOTES, Schema, target

CHARACTERS = "characters, without descriptions"
_PATTERNS, _JOINED = "characters of patterns", "characters once allOf and the like are multiplied out"
_ITEMS = "items that minItems, maxItems and the like count"
_LIMITS = {
    CHARACTERS: 20_000,
    _PATTERNS: 1_000,
    _JOINED: 100_000,
    "values": 10_000,
    "properties": 400,
    "patternProperties": 8,
    "$refs": 200,
    _ITEMS: 2_000,
}
_COUNTS = (("minItems", "maxItems"), ("minProperties", "maxProperties"))
_DEEPEST = 32  # levels of JSON, of which an object inside an object takes two
_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
_IGNORES_CASE = re.compile(r"\(\?[a-zA-Z]*i")  # which makes each class of Unicode letters far larger
_APPLIED = {"$ref", "allOf", "anyOf", "oneOf"}


class _SchemaSize(NamedTuple):
    characters: int
    alternatives: int


class SchemaLimits:
    def __init__(self) -> None:
        self._spent: Counter[str] = Counter()
        self._counted: list[Schema] = []

    def spend(self, what: str, amount: float) -> None:
        if self._spent[what] + amount > _LIMITS[what]:
            raise TightfitError(f"The schema is past the limit of {_LIMITS[what]:,} {what}.")
        self._spent[what] += int(amount)

    def admit(self, schema: Schema) -> Schema:
        """Without its notes."""
        self._counted = []
        essence: Schema = self._essence(schema, 0)
        counted = {*map(id, [*self._counted, True, False])}
        for reference in (each["$ref"] for each in self._counted if "$ref" in each):
            if id(target(reference, essence)) not in counted:
                raise TightfitError(f"The $ref {reference!r:.80} does not lead to a schema.")
        try:
            self._weigh(essence, essence, {})
        except RecursionError as error:
            raise TightfitError("The schema's $refs are nested too deeply.") from error
        if not _can_end(essence):
            raise TightfitError("No value fits the schema: it requires itself, without end.")
        return essence

    def _essence(self, value: Any, depth: int, names: bool = False, data: bool = False) -> Any:
        """`names` says that the keys at this level are no keywords, and `data` that none below is."""
        self.spend("values", 1)
        if depth > _DEEPEST:
            raise TightfitError(f"The schema is nested deeper than the limit of {_DEEPEST} levels.")
        if isinstance(value, list | tuple):
            return [self._essence(item, depth + 1, data=data) for item in value]
        if not isinstance(value, Mapping):
            return value
        if names or data:
            return {key: self._essence(each, depth + 1, data=data) for key, each in value.items()}
        self._count(value)
        essence = {
            key: self._essence(each, depth + 1, names=key in _NAMED_SCHEMAS, data=key in ("const", "enum"))
            for key, each in value.items()
            if key not in NOTES
        }
        self._counted.append(essence)
        return essence

    def _count(self, schema: Schema) -> None:
        if not re.match("#(/|$)", str(reference := schema.get("$ref", "#"))):
            raise TightfitError(f"The schema refers to {reference!r:.80}. A $ref must begin with #/: none is fetched.")
        self.spend("$refs", "$ref" in schema)
        for pattern in (str(schema.get("pattern", "")), *_named(schema, "patternProperties")):
            self.spend(_PATTERNS, len(pattern) * (8 if _IGNORES_CASE.search(pattern) else 1))
        self.spend("properties", len({*_named(schema, "properties"), *map(str, _listed(schema.get("required")))}))
        self.spend("patternProperties", len(_named(schema, "patternProperties")))
        for bounds in _COUNTS:
            counts = [count for key in bounds if isinstance(count := schema.get(key), int | float)]
            self.spend(_ITEMS, max([0, *counts]))

    def _weigh(self, schema: Any, root: Schema, known: dict[str, _SchemaSize]) -> _SchemaSize:
        """Where several schemas apply at once, the compiler copies them for each combination of their alternatives."""
        if not isinstance(schema, Mapping):
            return _SchemaSize(5, 1)
        parts = [self._weigh(each, root, known) for each in _listed(schema.get("allOf"))]
        for key in schema.keys() & {"anyOf", "oneOf"}:
            choices = [self._weigh(each, root, known) for each in _listed(schema[key])]
            parts.append(_SchemaSize(sum(size for size, _ in choices), max(1, sum(ways for _, ways in choices))))
        if "$ref" in schema:
            if (reference := schema["$ref"]) not in known:
                known[reference] = _SchemaSize(5, 1)  # for where it refers to itself
                known[reference] = self._weigh(target(reference, root), root, known)
            parts.append(known[reference])
        if own := {key: schema[key] for key in schema.keys() - _APPLIED - DEFINITIONS}:
            nested = [*_named(own, "properties").values(), *_named(own, "patternProperties").values()]
            nested += [own.get(key) for key in ("items", "additionalItems", "additionalProperties")]
            nested += [*_listed(own.get("items")), *_listed(own.get("prefixItems"))]
            inner = [self._weigh(each, root, known) for each in nested]
            ways = max(len(_listed(own.get("enum"))), len(_listed(own.get("type"))), *(ways for _, ways in inner))
            parts.append(_SchemaSize(len(str(own)) + sum(size for size, _ in inner), ways))
        weight = _SchemaSize(sum(size for size, _ in parts), math.prod(ways for _, ways in parts))
        if len(parts) > 1 or "patternProperties" in own or ("enum" in own and own.keys() - {"enum", "type"}):
            self.spend(_JOINED, weight.characters * weight.alternatives)
        return weight


def _can_end(root: Schema) -> bool:
    """Goes round until no more references are found to have a finite value."""
    met: set[str] = set()
    finite: set[str] = set()

    def ends(schema: Any) -> bool:
        if not isinstance(schema, Mapping):
            return True
        needed = [*_listed(schema.get("allOf"))]
        if schema.get("type") == "object" and isinstance(properties := schema.get("properties"), Mapping):
            needed += [properties.get(str(key)) for key in _listed(schema.get("required"))]
        if schema.get("type") == "array" and schema.get("minItems") and "prefixItems" not in schema:
            needed.append(schema.get("items"))
        choices = [list(map(ends, each)) for key in ("anyOf", "oneOf") if (each := _listed(schema.get(key)))]
        if "$ref" in schema:
            met.add(reference := str(schema["$ref"]))
            choices.append([reference in finite])
        return all([*map(ends, needed), *map(any, choices)])

    while not ends(root):
        before = len(met), len(finite)
        finite.update([reference for reference in met - finite if ends(target(reference, root))])
        if before == (len(met), len(finite)):
            return False
    return True


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _named(schema: Schema, key: str) -> Schema:
    return value if isinstance(value := schema.get(key), Mapping) else {}
