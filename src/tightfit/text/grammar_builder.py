"""`GrammarBuilder`, which collects rules in llguidance's variant of Lark. Beyond standard Lark, it uses:

%json {...}    any JSON text that fits the schema
<[123]>        the token with this id
A & ~B         text that matches A and does not match B
name[lazy]:    a rule that ends at its first possible match
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tightfit.errors import TightfitError
from tightfit.text.schema_limits import GRAMMAR_CHARS, GrammarExtras, SchemaLimits
from tightfit.text.special_tokens import compile_trie_regex

# White space is fixed or bounded, because a small model would otherwise write it without end.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY_TEXT = "/(?s:.*)/"
_BLANK_TEXT = r"/\s*/"


class Grammar(NamedTuple):
    """A grammar's text, and what compiling it takes if it is large."""

    lark: str
    extras: GrammarExtras


class GrammarBuilder:
    """A collection of named Lark rules. Each method returns a Lark expression, and adds the rules that it needs.

    A marker in `marker_ids` must be generated as that one token. Any other is text, which may be tokenized freely.
    """

    def __init__(self, marker_ids: Mapping[str, int]) -> None:
        self.limits = SchemaLimits()
        self._marker_ids = marker_ids
        self._marker_regex = compile_trie_regex(marker_ids)
        self._rule_names: dict[tuple[str, str], str] = {}
        """The name of each rule, by its body and its attributes."""

    def finish(self, start: str) -> Grammar:
        """Returns the grammar whose start rule is the expression `start`."""
        lines = [f"start: {start}"]
        for (body, attributes), name in self._rule_names.items():
            lines.append(f"{name}{attributes}: {body}")
        return Grammar("\n".join(lines), self.limits.extras)

    def rule(self, body: str, *, lazy: bool = False, terminal: bool = False) -> str:
        """Returns the name of a rule with this body, and adds the rule if it is new."""
        key = (body, "[lazy]" if lazy else "")
        if key not in self._rule_names:
            prefix = "TEXT" if terminal else "rule"  # in Lark, an upper-case name is a terminal
            self._rule_names[key] = f"{prefix}_{len(self._rule_names)}"
            self.limits.charge(GRAMMAR_CHARS, len(body))
        return self._rule_names[key]

    def json_value(self, schema: Any, lenient: bool = False) -> str:
        """Matches JSON that fits `schema`. With `lenient`, keywords that llguidance lacks are ignored, not refused."""
        styled = dict(schema) if isinstance(schema, dict) else {"allOf": [schema]}
        styled["x-guidance"] = {**_JSON_STYLE, "lenient": True} if lenient else _JSON_STYLE
        try:
            text = json.dumps(styled, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        except (TypeError, ValueError) as error:
            raise TightfitError(f"The schema is not JSON: {error}.") from error
        return self.rule(f"%json {text}")

    def literal(self, text: str) -> str:
        """Matches exactly `text`, with each marker token in it as that token."""
        terms = []
        for index, part in enumerate(self._marker_regex.split(text)):
            is_marker = index % 2 == 1
            if part:
                terms.append(f"<[{self._marker_ids[part]}]>" if is_marker else quote(part))
        return " ".join(terms)

    def free_text(self, without: Sequence[str], not_starting_with: str = "", may_be_blank: bool = True) -> str:
        """Matches any text that does not spell out a marker token in `without`.

        The output parser would take a marker that is spelled out for the token itself.
        """
        excluded = []
        if marker_tokens := sorted({token for marker in without for token in self._marker_regex.findall(marker)}):
            excluded.append(f"{_ANY_TEXT} {one_of(marker_tokens)} {_ANY_TEXT}")
        if not_starting_with:
            excluded.append(f"{_BLANK_TEXT} {quote(not_starting_with)} {_ANY_TEXT}")
        if not may_be_blank:
            excluded.append(_BLANK_TEXT)
        negations = [f"~({expression})" for expression in excluded]
        return self.rule(" & ".join([_ANY_TEXT, *negations]), terminal=True)

    def text_until(self, marker: str, text: str = "") -> str:
        """Matches free text and then `marker`. `text` may give the expression for the free text."""
        text = text or self.free_text(without=[marker])
        token = self._marker_regex.search(marker)
        if token is None:
            return self.rule(f"{text} {quote(marker)}", lazy=True)
        if before_token := marker[: token.start()]:  # the lexer would take it as part of the free text, so it must be
            text = self.rule(f"{text} {quote(before_token)}", terminal=True)
        return f"{text} {self.literal(marker[token.start() :])}"

    def opening_marker(self, marker: str) -> str:
        """Matches `marker` where free text could begin instead."""
        return self.literal(marker) if self._marker_regex.match(marker) else self.rule(quote(marker), lazy=True)


def quote(text: str) -> str:
    """Returns `text` as a Lark string literal."""
    return json.dumps(text, ensure_ascii=False)


def one_of(texts: Iterable[str]) -> str:
    """Returns the Lark expression that matches any one of `texts`."""
    literals = [quote(text) for text in texts]
    return literals[0] if len(literals) == 1 else f"({' | '.join(literals)})"
