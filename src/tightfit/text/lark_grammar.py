"""Builds the grammar for structured output and tool calls.

The grammar allows only answers that the output parser reads back as they were meant.
"""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from tightfit.errors import TightfitError
from tightfit.text.gemma_grammar import GemmaValueRules
from tightfit.text.grammar_builder import Grammar, GrammarBuilder, one_of, quote
from tightfit.text.json_schemas import (
    SIMPLE_OBJECT_KEYWORDS,
    ArgumentSchema,
    Schema,
    dereference,
    lists_all_properties,
    make_standalone,
    required_keys,
)
from tightfit.text.output_parser import ParserConfig
from tightfit.text.tool_formats import HARMONY, HARMONY_MARKERS
from tightfit.text.tool_parser import ParameterTags, fill_pattern
from tightfit.text.tools import Tool

_OPTIONAL_SPACE = r"/[ \n]{1,2}/?"  # bounded, because a small model would otherwise write it without end
_JSON_LEXEME = re.compile(r'"[^"]*"|[:,] |.')
_ID_SENTINEL = "\0"


def build_schema_grammar(schema: Schema) -> Grammar:
    """Returns the grammar for JSON that fits `schema`."""
    builder = GrammarBuilder(marker_ids={})
    value = builder.json_value(builder.limits.validate(schema))
    return builder.finish(start=f"{_OPTIONAL_SPACE} {value}")


def build_answer_grammar(config: ParserConfig, special_tokens: Mapping[str, int]) -> Grammar:
    """Returns the grammar for a whole chat answer: free reasoning, and then what the tool policy allows."""
    marker_text = config.marker_text
    marker_ids = {token: id for token, id in special_tokens.items() if token in marker_text}
    builder = _AnswerGrammarBuilder(config, marker_ids)
    if config.tool_format is HARMONY:
        return builder.finish(builder.harmony_answer())
    if config.reasoning_format.always_wrapped:
        return builder.finish(builder.wrapped_answer())
    return builder.finish(builder.standard_answer())


class _AnswerGrammarBuilder(GrammarBuilder):
    """A `GrammarBuilder` with the rules for a chat answer: its reasoning, its content and its tool calls."""

    def __init__(self, config: ParserConfig, marker_ids: Mapping[str, int]) -> None:
        super().__init__(marker_ids)
        self._config = config
        self._policy = config.tool_policy
        self._tool_format = config.tool_format

    def standard_answer(self) -> str:
        """Matches an answer whose content has no markers around it."""
        reasoning_format = self._config.reasoning_format
        reasoning = f"{self.text_until(reasoning_format.closing)} {_OPTIONAL_SPACE}"
        if self._config.starts_in_reasoning:
            return f"{reasoning} ({self._after_reasoning()})"
        if not self._config.may_reason:
            return f"{_OPTIONAL_SPACE} ({self._after_reasoning()})"
        opening = self.opening_marker(reasoning_format.opening)
        return f"{_OPTIONAL_SPACE} ({opening} {reasoning})? ({self._after_reasoning()})"

    def wrapped_answer(self) -> str:
        """Matches a Kimi K3 answer. Its prompt has opened the reasoning or else the content, and calls follow that."""
        reasoning_format = self._config.reasoning_format
        content_start, content_end, answer_end = reasoning_format.content_wrappers
        reasoning = ""
        if self._config.starts_in_reasoning:
            reasoning = f"{self.text_until(reasoning_format.closing)} {self.literal(content_start)}"
        calls = ""
        if self._policy.tools:
            calls = f"{self.literal(self._tool_format.start_markers[0])} {self._prefix_and_calls()}"

        choices = []
        if self._policy.schema is not None:
            choices.append(f"{self.json_value(self.limits.validate(self._policy.schema))} {self.literal(content_end)}")
        elif not self._policy.required:
            choices.append(f"{self.text_until(content_end)} ({calls})?" if calls else self.text_until(content_end))
        if calls:
            choices.append(f"{self.literal(content_end)} {calls}")
        return f"{reasoning} ({' | '.join(choices)}) {self.literal(answer_end)}"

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
        if lists_all_properties(schema):
            schema = {"additionalProperties": False, **schema}  # or a small model makes up more, without end
        schema = {"type": "object", **schema}
        if self._tool_format.string_quote:
            return GemmaValueRules(self, root=schema, lenient=lenient).value(schema)
        return self.json_value(schema, lenient)

    def _tagged_parameters(self, tool: Tool, root: Schema, lenient: bool) -> str:
        """Matches arguments that are written one by one in the format's `parameter_pattern`, in the schema's order."""
        schema = dereference(root, root)
        unsupported = schema.keys() - SIMPLE_OBJECT_KEYWORDS
        if unsupported and not lenient:
            raise TightfitError(
                f"In this model's format, {min(unsupported)} cannot be enforced on {tool.name}'s parameters."
            )
        required = required_keys(schema)
        listed = schema.get("properties", {})
        if not isinstance(listed, dict):
            raise TightfitError(f"The properties of {tool.name}'s parameters must be an object.")
        properties = dict(listed)
        for key in sorted(required - listed.keys()):
            properties[key] = schema.get("additionalProperties", True)

        tags = ParameterTags.of(self._tool_format.parameter_pattern)
        parameters = []
        for key, value_schema in properties.items():
            if key != key.strip() or tags.key_end in key:
                raise TightfitError(f"This model's format cannot write the parameter {key!r:.80}. Rename it.")
            value = self._tagged_value(value_schema, root=root, tags=tags, lenient=lenient)
            parameter = self.rule(f"{self.literal(tags.before_key)} {quote(key)} ({value})")
            parameters.append(parameter if key in required else f"{parameter}?")
        return " ".join(parameters)

    def _tagged_value(self, schema: Any, root: Schema, tags: ParameterTags, lenient: bool) -> str:
        """Matches all of one argument that follows its key.

        Strings have no quotes in these formats. But unquoted text cannot be held to a pattern or a length, so a string
        with such a constraint is written as JSON.
        """
        argument = ArgumentSchema(schema, root)
        json_patterns = sorted(set(self._tool_format.json_parameter_patterns.values()))
        before_value = self.literal(tags.after_key)
        after_value = self.literal(tags.after_value)

        choices = []
        if argument.accepts_any_string:
            _, _, after_marker = tags.after_value.partition(tags.value_end)
            choices.append(f"{before_value} {self.text_until(tags.value_end)} {self.literal(after_marker)}")
        elif argument.only_enum_strings and not any(tags.value_end in value for value in argument.enum_strings):
            null = ["null"] if argument.nullable and not json_patterns else []
            choices.append(f"{before_value} {one_of([*argument.enum_strings, *null])} {after_value}")
        # Where the tag says which values are strings, the others cannot be written as unquoted text.
        if not choices or (json_patterns and not argument.only_strings):
            value = self.json_value(make_standalone(schema, root), lenient)
            before_json = " | ".join(self.literal(ParameterTags.of(pattern).after_key) for pattern in json_patterns)
            choices.append(f"{self.rule(before_json) if before_json else before_value} {value} {after_value}")
        return " | ".join(choices)
