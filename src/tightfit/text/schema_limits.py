"""Limits on the size of the JSON schemas in one grammar, which are checked before llguidance compiles it.

llguidance's own limits apply too late to protect the memory budget: 21 kB of `allOf` made it take 600 MB.

The limits admit the largest schema that OpenAI's API does: 5,000 properties in ten levels, 1,000 values of enums, and
120,000 characters of names and values. Far smaller ones are the rule, so only those have memory set aside.
"""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tightfit.errors import TightfitError
from tightfit.text.json_schemas import ANNOTATION_KEYWORDS, DEFINITION_KEYWORDS, Schema, lookup_ref

# The quantities that are limited. Each is named by the words that follow its limit in the error message.
GRAMMAR_CHARS = "characters, without descriptions"
_PATTERN_CHARS = "characters of patterns"
_EXPANDED_CHARS = "characters once allOf and the like are multiplied out"
_VALUES = "values"
_PROPERTIES = "properties"
_PATTERN_PROPERTIES = "patternProperties"
_REFS = "$refs"
_COUNTED_ITEMS = "items that minItems, maxItems and the like count"
_BOUNDED_VALUES = "numbers and strings that have bounds"
_LIMITS = {
    GRAMMAR_CHARS: 600_000,
    _PATTERN_CHARS: 1_000,
    _EXPANDED_CHARS: 100_000,
    _VALUES: 50_000,
    _PROPERTIES: 5_000,
    _PATTERN_PROPERTIES: 8,
    _REFS: 5_000,
    _COUNTED_ITEMS: 2_000,
    _BOUNDED_VALUES: 5_000,
}
_MAX_DEPTH = 64  # levels of JSON, of which an object inside an object takes two
_MAX_REF_ROUNDS = 2 * _MAX_DEPTH  # one finds a reference, and another that it is finite
_MAX_OPTIONAL_PROPERTIES = 400  # in one object, where the parser must follow them all at once

# Up to these totals, a grammar fits in `COMPILATION_BYTES` and `MATCHER_BYTES`.
_ORDINARY_TOTALS = {GRAMMAR_CHARS: 20_000, _VALUES: 10_000, _PROPERTIES: 400, _REFS: 200}
# What a larger one takes for each of these, a little above the peak that was measured with llguidance 1.9.
_BYTES = {GRAMMAR_CHARS: 40, _VALUES: 1000, _PROPERTIES: 6000, _BOUNDED_VALUES: 12_000}
_LEXER_FUEL_PER_BOUNDED_VALUE = 130
_SYMBOLS_PER_VALUE = 4
_BOUND_KEYWORDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minLength", "maxLength"}

# The flag (?i) makes each class of Unicode letters far larger, so such a pattern counts several times.
_CASE_INSENSITIVE_FLAG = re.compile(r"\(\?[a-zA-Z]*i")
_CASE_INSENSITIVE_FACTOR = 8

_COUNT_BOUNDS = (("minItems", "maxItems"), ("minProperties", "maxProperties"))
_SCHEMA_MAP_KEYWORDS = {"properties", "patternProperties", *DEFINITION_KEYWORDS}  # each maps names to schemas
_DATA_KEYWORDS = {"const", "enum"}
_COMBINING_KEYWORDS = {"$ref", "allOf", "anyOf", "oneOf"}


class _SchemaSize(NamedTuple):
    """An estimate of a schema's size once its references are inlined."""

    characters: int
    alternatives: int
    """The number of branches that `anyOf`, `enum` and the like split it into."""


_MINIMAL_SIZE = _SchemaSize(characters=5, alternatives=1)


class GrammarExtras(NamedTuple):
    """What a large grammar needs beyond an ordinary one, for which all are 0."""

    memory_bytes: int = 0
    lexer_fuel: int = 0
    """This and `symbols` are added to llguidance's own limits."""
    symbols: int = 0


class SchemaLimits:
    """The running totals of all schemas in one grammar, which are checked against the limits as they grow."""

    def __init__(self) -> None:
        self._totals: Counter[str] = Counter()
        self._subschemas: list[Schema] = []
        """Every schema object that has been counted within the schema that is being validated."""

    @property
    def extras(self) -> GrammarExtras:
        totals = self._totals
        if all(totals[quantity] <= total for quantity, total in _ORDINARY_TOTALS.items()):
            return GrammarExtras()
        return GrammarExtras(
            memory_bytes=sum(totals[quantity] * size for quantity, size in _BYTES.items()),
            lexer_fuel=totals[_BOUNDED_VALUES] * _LEXER_FUEL_PER_BOUNDED_VALUE,
            symbols=totals[_VALUES] * _SYMBOLS_PER_VALUE,
        )

    def charge(self, quantity: str, amount: float) -> None:
        """Adds `amount` to the total of `quantity`, and raises if that exceeds its limit."""
        limit = _LIMITS[quantity]
        if self._totals[quantity] + amount > limit:
            raise TightfitError(f"The schema is past the limit of {limit:,} {quantity}. Use a simpler one.")
        self._totals[quantity] += int(amount)

    def validate(self, schema: Schema) -> Schema:
        """Counts a schema against the limits, checks its references, and returns a copy without annotations."""
        self._subschemas = []
        stripped: Schema = self._strip_and_count(schema, depth=0)
        self._check_references(stripped)
        try:
            self._measure(stripped, root=stripped, ref_sizes={})
        except RecursionError as error:
            raise TightfitError("The schema's $refs are nested too deeply.") from error
        if not _has_finite_value(stripped):
            raise TightfitError("No value fits the schema: it requires itself, without end.")
        return stripped

    def _strip_and_count(self, value: Any, depth: int, keys_are_names: bool = False, is_data: bool = False) -> Any:
        """Returns a copy of any part of a schema without annotations, and counts what is in it.

        `keys_are_names` says that the keys at this level are not keywords, and `is_data` that no key below it is.
        """
        self.charge(_VALUES, 1)
        if depth > _MAX_DEPTH:
            raise TightfitError(f"The schema is nested deeper than the limit of {_MAX_DEPTH} levels.")
        if isinstance(value, list | tuple):
            return [self._strip_and_count(item, depth + 1, is_data=is_data) for item in value]
        if not isinstance(value, Mapping):
            return value
        if is_data:  # llguidance makes a property of each key, and overflows its stack if there are too many
            self.charge(_PROPERTIES, len(value))
        if keys_are_names or is_data:
            return {key: self._strip_and_count(item, depth + 1, is_data=is_data) for key, item in value.items()}

        self._count_keywords(value)
        stripped = {}
        for keyword, item in value.items():
            if keyword not in ANNOTATION_KEYWORDS:
                stripped[keyword] = self._strip_and_count(
                    item, depth + 1, keys_are_names=keyword in _SCHEMA_MAP_KEYWORDS, is_data=keyword in _DATA_KEYWORDS
                )
        self._subschemas.append(stripped)
        return stripped

    def _count_keywords(self, schema: Schema) -> None:
        """Counts the keywords of one schema object, without those of its subschemas."""
        if "$ref" in schema:
            reference = schema["$ref"]
            if not re.match("#(/|$)", str(reference)):
                raise TightfitError(
                    f"The schema refers to {reference!r:.80}. A $ref must begin with #/: none is fetched."
                )
            self.charge(_REFS, 1)

        pattern_properties = _get_mapping(schema, "patternProperties")
        for pattern in (str(schema.get("pattern", "")), *pattern_properties):
            factor = _CASE_INSENSITIVE_FACTOR if _CASE_INSENSITIVE_FLAG.search(pattern) else 1
            self.charge(_PATTERN_CHARS, factor * len(pattern))

        required = {str(name) for name in _get_list(schema, "required")}
        optional = _get_mapping(schema, "properties").keys() - required
        if len(optional) > _MAX_OPTIONAL_PROPERTIES:
            raise TightfitError(
                f"The schema is past the limit of {_MAX_OPTIONAL_PROPERTIES} optional properties in one object. "
                "Make them required, and allow null."
            )
        self.charge(_PROPERTIES, len(required) + len(optional))
        self.charge(_PROPERTIES, len(_get_list(schema, "prefixItems")) + len(_get_list(schema, "items")))  # as costly
        self.charge(_BOUNDED_VALUES, not _BOUND_KEYWORDS.isdisjoint(schema))
        self.charge(_PATTERN_PROPERTIES, len(pattern_properties))

        for keywords in _COUNT_BOUNDS:
            bounds = [schema[keyword] for keyword in keywords if isinstance(schema.get(keyword), int | float)]
            self.charge(_COUNTED_ITEMS, max([0, *bounds]))

    def _check_references(self, root: Schema) -> None:
        """Raises unless each `$ref` leads to a counted schema. A `$ref` into a `const` would evade the limits."""
        valid_targets = {id(schema) for schema in (*self._subschemas, True, False)}
        for schema in self._subschemas:
            if "$ref" in schema and id(lookup_ref(schema["$ref"], root)) not in valid_targets:
                raise TightfitError(f"The $ref {schema['$ref']!r:.80} does not lead to a schema.")

    def _measure(self, schema: Any, root: Schema, ref_sizes: dict[str, _SchemaSize]) -> _SchemaSize:
        """Estimates a schema's size, and counts what llguidance's compiler will multiply out.

        Where several schemas apply to one value, the compiler copies them for each combination of their alternatives.
        `ref_sizes` caches the size of each reference's target.
        """
        if not isinstance(schema, Mapping):
            return _MINIMAL_SIZE

        # The sizes of all the schemas that a value must fit at once.
        parts = [self._measure(part, root, ref_sizes) for part in _get_list(schema, "allOf")]
        for keyword in schema.keys() & {"anyOf", "oneOf"}:
            choices = [self._measure(choice, root, ref_sizes) for choice in _get_list(schema, keyword)]
            alternatives = max(1, sum(choice.alternatives for choice in choices))
            parts.append(_SchemaSize(_total_characters(choices), alternatives))
        if "$ref" in schema:
            reference = schema["$ref"]
            if reference not in ref_sizes:
                ref_sizes[reference] = _MINIMAL_SIZE  # this is used wherever the target refers to itself
                ref_sizes[reference] = self._measure(lookup_ref(reference, root), root, ref_sizes)
            parts.append(ref_sizes[reference])
        own = {keyword: schema[keyword] for keyword in schema.keys() - _COMBINING_KEYWORDS - DEFINITION_KEYWORDS}
        if own:
            children = [self._measure(child, root, ref_sizes) for child in _child_schemas(own)]
            alternatives = max(
                len(_get_list(own, "enum")),
                len(_get_list(own, "type")),
                *(child.alternatives for child in children),
            )
            parts.append(_SchemaSize(len(str(own)) + _total_characters(children), alternatives))

        size = _SchemaSize(_total_characters(parts), math.prod(part.alternatives for part in parts))
        has_constrained_enum = "enum" in own and bool(own.keys() - {"enum", "type"})
        if len(parts) > 1 or "patternProperties" in own or has_constrained_enum:
            self.charge(_EXPANDED_CHARS, size.characters * size.alternatives)
        return size


def _total_characters(sizes: Sequence[_SchemaSize]) -> int:
    return sum(size.characters for size in sizes)


def _child_schemas(schema: Schema) -> list[Any]:
    """Returns the schemas for an object's properties and an array's items, with None for one that is absent."""
    return [
        *_get_mapping(schema, "properties").values(),
        *_get_mapping(schema, "patternProperties").values(),
        schema.get("items"),
        schema.get("additionalItems"),
        schema.get("additionalProperties"),
        *_get_list(schema, "items"),
        *_get_list(schema, "prefixItems"),
    ]


def _has_finite_value(root: Schema) -> bool:
    """Returns False if the schema requires itself without end, so that no finite value fits it.

    This is a fixed-point iteration: it repeats until no more references are found to have a finite value.
    """
    seen_refs: set[str] = set()
    finite_refs: set[str] = set()

    def is_finite(schema: Any) -> bool:
        if not isinstance(schema, Mapping):
            return True
        # Nothing here short-circuits, because every reference must be seen.
        conditions = list(map(is_finite, _mandatory_subschemas(schema)))
        for keyword in ("anyOf", "oneOf"):
            if choices := list(map(is_finite, _get_list(schema, keyword))):
                conditions.append(any(choices))
        if "$ref" in schema:
            reference = str(schema["$ref"])
            seen_refs.add(reference)
            conditions.append(reference in finite_refs)
        return all(conditions)

    for _ in range(_MAX_REF_ROUNDS):
        if is_finite(root):
            return True
        counts_before = (len(seen_refs), len(finite_refs))
        newly_finite = [reference for reference in seen_refs - finite_refs if is_finite(lookup_ref(reference, root))]
        finite_refs.update(newly_finite)
        if (len(seen_refs), len(finite_refs)) == counts_before:
            return False
    raise TightfitError("The schema's $refs are nested too deeply.")


def _mandatory_subschemas(schema: Schema) -> list[Any]:
    """Returns the subschemas that every value uses: `allOf`, required properties, and a non-empty array's items."""
    mandatory = list(_get_list(schema, "allOf"))
    if schema.get("type") == "object":
        properties = _get_mapping(schema, "properties")
        mandatory += [properties.get(str(name)) for name in _get_list(schema, "required")]
    if schema.get("type") == "array" and schema.get("minItems") and "prefixItems" not in schema:
        mandatory.append(schema.get("items"))
    return mandatory


def _get_list(schema: Schema, keyword: str) -> list[Any]:
    """Returns a keyword's value if it is a list, and otherwise an empty list."""
    value = schema.get(keyword)
    return value if isinstance(value, list) else []


def _get_mapping(schema: Schema, keyword: str) -> Schema:
    """Returns a keyword's value if it is an object, and otherwise an empty object."""
    value = schema.get(keyword)
    return value if isinstance(value, Mapping) else {}
