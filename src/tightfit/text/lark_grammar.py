"""Builds the grammar for structured output and tool calls, in llguidance's variant of Lark.

The grammar allows only answers that the output parser reads back as they were meant. Beyond standard Lark, it uses:

    %json {...}    any JSON text that fits the schema
    <[123]>        the token with this id
    A & ~B         text that matches A and does not match B
    name[lazy]:    a rule that ends at its first possible match
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from tightfit.errors import TightfitError
from tightfit.text.json_schemas import DEFINITION_KEYWORDS, ArgumentSchema, Schema, dereference, make_standalone
from tightfit.text.output_parser import ParserConfig
from tightfit.text.schema_limits import GRAMMAR_CHARS, SchemaLimits
from tightfit.text.special_tokens import compile_trie_regex
from tightfit.text.tool_formats import HARMONY, HARMONY_MARKERS
from tightfit.text.tool_parser import fill_pattern, split_pattern
from tightfit.text.tools import Tool

# White space is fixed or bounded, because a small model would otherwise write it without end.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_OPTIONAL_SPACE = r"/[ \n]{1,2}/?"

_ANY_TEXT = "/(?s:.*)/"
_BLANK_TEXT = r"/\s*/"
_SIMPLE_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties", *DEFINITION_KEYWORDS}
_JSON_LEXEME = re.compile(r'"[^"]*"|[:,] |.')
_ID_SENTINEL = "\0"


def build_schema_grammar(schema: Schema) -> str:
    """Returns the grammar for JSON that fits `schema`."""
    builder = _GrammarBuilder(marker_ids={})
    value = builder.json_value(builder.limits.validate(schema))
    return builder.finish(start=f"{_OPTIONAL_SPACE} {value}")


def build_answer_grammar(config: ParserConfig, special_tokens: Mapping[str, int]) -> str:
    """Returns the grammar for a whole chat answer: free reasoning, and then what the tool policy allows."""
    marker_text = config.marker_text
    marker_ids = {token: id for token, id in special_tokens.items() if token in marker_text}
    builder = _AnswerGrammarBuilder(config, marker_ids)
    start = builder.harmony_answer() if config.tool_format is HARMONY else builder.standard_answer()
    return builder.finish(start)


class _GrammarBuilder:
    """A collection of named Lark rules. Each method returns a Lark expression, and adds the rules that it needs.

    A marker in `marker_ids` must be generated as that one token. Any other is text, which may be tokenized freely.
    """

    def __init__(self, marker_ids: Mapping[str, int]) -> None:
        self.limits = SchemaLimits()
        self._marker_ids = marker_ids
        self._marker_regex = compile_trie_regex(marker_ids)
        self._rule_names: dict[tuple[str, str], str] = {}
        """The name of each rule, by its body and its attributes."""

    def finish(self, start: str) -> str:
        """Returns the text of the grammar whose start rule is the expression `start`."""
        lines = [f"start: {start}"]
        for (body, attributes), name in self._rule_names.items():
            lines.append(f"{name}{attributes}: {body}")
        return "\n".join(lines)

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
                terms.append(f"<[{self._marker_ids[part]}]>" if is_marker else _quote(part))
        return " ".join(terms)

    def free_text(self, without: Sequence[str], not_starting_with: str = "", may_be_blank: bool = True) -> str:
        """Matches any text that does not spell out a marker token in `without`.

        The output parser would take a marker that is spelled out for the token itself.
        """
        excluded = []
        if marker_tokens := [marker for marker in without if marker in self._marker_ids]:
            excluded.append(f"{_ANY_TEXT} {_one_of(marker_tokens)} {_ANY_TEXT}")
        if not_starting_with:
            excluded.append(f"{_BLANK_TEXT} {_quote(not_starting_with)} {_ANY_TEXT}")
        if not may_be_blank:
            excluded.append(_BLANK_TEXT)
        negations = [f"~({expression})" for expression in excluded]
        return self.rule(" & ".join([_ANY_TEXT, *negations]), terminal=True)

    def text_until(self, marker: str, text: str = "") -> str:
        """Matches free text and then `marker`. `text` may give the expression for the free text."""
        text = text or self.free_text(without=[marker])
        if marker in self._marker_ids:
            return f"{text} {self.literal(marker)}"
        return self.rule(f"{text} {_quote(marker)}", lazy=True)


class _AnswerGrammarBuilder(_GrammarBuilder):
    """A `_GrammarBuilder` with the rules for a chat answer: its reasoning, its content and its tool calls."""

    def __init__(self, config: ParserConfig, marker_ids: Mapping[str, int]) -> None:
        super().__init__(marker_ids)
        self._config = config
        self._policy = config.tool_policy
        self._tool_format = config.tool_format

    def standard_answer(self) -> str:
        """Matches an answer in any format but Harmony."""
        reasoning_format = self._config.reasoning_format
        reasoning = f"{self.text_until(reasoning_format.closing)} {_OPTIONAL_SPACE}"
        if self._config.starts_in_reasoning:
            return f"{reasoning} ({self._after_reasoning()})"
        if not self._config.may_reason:
            return f"{_OPTIONAL_SPACE} ({self._after_reasoning()})"
        if reasoning_format.opening in self._marker_ids:
            opening = self.literal(reasoning_format.opening)
        else:
            opening = self.rule(_quote(reasoning_format.opening), lazy=True)
        return f"{_OPTIONAL_SPACE} ({opening} {reasoning})? ({self._after_reasoning()})"

    def harmony_answer(self) -> str:
        """Matches a gpt-oss answer: an optional analysis message, and then a tool call or a final message."""
        text = self.free_text(without=HARMONY_MARKERS)
        analysis = f"{self.literal('analysis<|message|>')} {self.text_until('<|end|>', text)}"
        choices = []
        if self._policy.tools:
            choices.append(self._calls)
        if not self._policy.required:
            schema = self._policy.schema
            content = text if schema is None else self.json_value(self.limits.validate(schema))
            choices.append(f"{self.literal('final<|message|>')} {content}")
        next_header = self.literal("<|start|>assistant<|channel|>")
        return f"{self.literal('<|channel|>')} ({analysis} {next_header})? ({' | '.join(choices)})"

    def _after_reasoning(self) -> str:
        """Matches the part of an answer that follows the reasoning."""
        if self._policy.schema is None and not self._policy.required:
            return self._text_or_calls()
        choices = []
        if self._policy.tools:
            choices.append(f"{self.literal(self._tool_format.start_markers[0])} {self._prefix_and_calls()}")
        if self._policy.schema is not None:
            choices.append(self.json_value(self.limits.validate(self._policy.schema)))
        return " | ".join(choices)

    def _text_or_calls(self) -> str:
        """Matches free text, and valid calls from the point at which the model begins one. Strict tools need this."""
        tool_format = self._tool_format
        prefix_and_calls = self._prefix_and_calls()

        # If a call needs no start marker, then text must not begin with a call's first character.
        first_char = ""
        if "" in tool_format.start_markers:
            first_char = (tool_format.prefix + tool_format.call_patterns[0])[0]
        text = self.free_text(tool_format.triggers, not_starting_with=first_char)
        # The answer cannot be blank, so a model that wrote its call inside the reasoning has to write it again.
        non_blank_text = self.free_text(tool_format.triggers, not_starting_with=first_char, may_be_blank=False)

        choices = [non_blank_text]
        for marker in tool_format.start_markers:
            up_to_marker = self.text_until(marker, text) if marker else ""
            choices.append(f"{up_to_marker} {prefix_and_calls}")
        if tool_format.call_start:
            choices.append(f"{self.text_until(tool_format.call_start, text)} {self._calls}")
        return " | ".join(choices)

    def _prefix_and_calls(self) -> str:
        """Matches everything that follows a start marker."""
        return f"{self.literal(self._tool_format.prefix + self._tool_format.call_start)} {self._calls}"

    @cached_property
    def _calls(self) -> str:
        """The rule for the calls and the suffix. It begins just after the first call's `call_start`."""
        tool_format = self._tool_format
        call = self.rule(" | ".join(self._call(tool) for tool in self._policy.tools.values()))
        more_calls = ""
        if tool_format.parallel and self._policy.parallel:
            separator = self.literal(tool_format.separator + tool_format.call_start)
            more_calls = f"({separator} {call})*"
        return self.rule(f"{call} {more_calls} {self.literal(tool_format.suffix)}")

    def _call(self, tool: Tool) -> str:
        """Matches one call to `tool`, without its `call_start`."""
        pattern = self._tool_format.call_patterns[0].removeprefix(self._tool_format.call_start)
        before_arguments, after_arguments = pattern.split("ARGUMENTS")
        header_text = fill_pattern(before_arguments, NAME=tool.name, ID=_ID_SENTINEL)
        if header_text.startswith("{"):
            # Use JSON's own lexemes. Otherwise the lexer would commit to a call where JSON content begins alike.
            header = " ".join(self.literal(lexeme) for lexeme in _JSON_LEXEME.findall(header_text))
        else:
            call_id = f" /{self._tool_format.id_regex}/ "
            header = call_id.join(self.literal(part) for part in header_text.split(_ID_SENTINEL))
        return f"{header} {self._arguments(tool)} {self.literal(after_arguments)}"

    def _arguments(self, tool: Tool) -> str:
        """Matches arguments that fit the tool's schema."""
        schema = self.limits.validate(tool.parameters)
        # A tool that is in the grammar only because of another tool or a schema may use keywords that llguidance lacks.
        lenient = not (tool.strict or self._policy.required)
        if self._tool_format.parameter_pattern:
            return self._tagged_parameters(tool, schema, lenient)
        if _lists_all_properties(schema):
            schema = {"additionalProperties": False, **schema}  # or a small model makes up more, without end
        return self.json_value({"type": "object", **schema}, lenient)

    def _tagged_parameters(self, tool: Tool, root: Schema, lenient: bool) -> str:
        """Matches arguments that are written one by one in the format's `parameter_pattern`, in the schema's order."""
        schema = dereference(root, root)
        unsupported = schema.keys() - _SIMPLE_OBJECT_KEYWORDS
        if unsupported and not lenient:
            raise TightfitError(
                f"In this model's format, {min(unsupported)} cannot be enforced on {tool.name}'s parameters."
            )
        required = _required_keys(schema)
        listed = schema.get("properties", {})
        if not isinstance(listed, dict):
            raise TightfitError(f"The properties of {tool.name}'s parameters must be an object.")
        properties = dict(listed)
        for key in sorted(required - listed.keys()):
            properties[key] = schema.get("additionalProperties", True)

        before_key, _, after_key, _, after_value = split_pattern(self._tool_format.parameter_pattern)
        key_end = after_key.split()[0]
        parameters = []
        for key, value_schema in properties.items():
            if key != key.strip() or key_end in key:
                raise TightfitError(f"This model's format cannot write the parameter {key!r:.80}. Rename it.")
            value = self._tagged_value(value_schema, root=root, after_value=after_value, lenient=lenient)
            parameter = self.rule(f"{self.literal(before_key)} {_quote(key)} {self.literal(after_key)} {value}")
            parameters.append(parameter if key in required else f"{parameter}?")
        return " ".join(parameters)

    def _tagged_value(self, schema: Any, root: Schema, after_value: str, lenient: bool) -> str:
        """Matches one argument's value and the text after it.

        Strings have no quotes in these formats. But unquoted text cannot be held to a pattern or a length, so a string
        with such a constraint is written as JSON.
        """
        argument = ArgumentSchema(schema, root)
        end_marker = after_value.strip()
        if argument.accepts_any_string:
            _, _, after_marker = after_value.partition(end_marker)
            return f"{self.text_until(end_marker)} {self.literal(after_marker)}"
        if argument.only_enum_strings and not any(end_marker in value for value in argument.enum_strings):
            values = [*argument.enum_strings, "null"] if argument.nullable else argument.enum_strings
            return f"{_one_of(values)} {self.literal(after_value)}"
        return f"{self.json_value(make_standalone(schema, root), lenient)} {self.literal(after_value)}"


def _lists_all_properties(schema: Schema) -> bool:
    """Returns whether this is a simple object schema whose `properties` include every required key."""
    if "properties" not in schema or not schema.keys() <= _SIMPLE_OBJECT_KEYWORDS:
        return False
    return bool(_required_keys(schema) <= schema["properties"].keys())


def _required_keys(schema: Schema) -> set[str]:
    required = schema.get("required", [])
    if not isinstance(required, list) or not all(isinstance(key, str) for key in required):
        raise TightfitError("A schema's required must be a list of names.")
    return set(required)


def _quote(text: str) -> str:
    """Returns `text` as a Lark string literal."""
    return json.dumps(text, ensure_ascii=False)


def _one_of(texts: Iterable[str]) -> str:
    """Returns the Lark expression that matches any one of `texts`."""
    literals = [_quote(text) for text in texts]
    return literals[0] if len(literals) == 1 else f"({' | '.join(literals)})"
