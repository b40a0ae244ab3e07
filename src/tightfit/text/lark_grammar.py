"""The grammar of an answer, in llguidance's dialect of Lark. It allows only what the reader will take as meant."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from tightfit.errors import TightfitError
from tightfit.text import json_schemas
from tightfit.text.json_schemas import Schema
from tightfit.text.output_parser import ParserConfig
from tightfit.text.schema_limits import CHARACTERS, SchemaLimits
from tightfit.text.tokenizer import any_of
from tightfit.text.tool_calls import fill, pieces
from tightfit.text.tool_formats import HARMONY, HARMONY_MARKS
from tightfit.text.tools import Tool

# White space is fixed, or a small model would write it without end.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_SPACE, _ANY = r"/[ \n]{1,2}/?", "/(?s:.*)/"
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties", *json_schemas.DEFINITIONS}
_JSON_WORD = re.compile(r'"[^"]*"|[:,] |.')


def of_schema(schema: Schema) -> str:
    rules = _Rules({})
    return rules.finish(f"{_SPACE} {rules.json(rules.allowance.admit(schema))}")


def of_answer(expected: ParserConfig, controls: Mapping[str, int]) -> str:
    answer = _AnswerRules(expected, {text: id for text, id in controls.items() if text in expected.wording})
    return answer.finish(answer.harmony() if expected.tool_format is HARMONY else answer.ordinary())


class _Rules:
    """A mark that is one of `tokens` must be written as that token. Any other is text, cut as the model likes."""

    def __init__(self, tokens: Mapping[str, int]) -> None:
        self._tokens, self._token = tokens, any_of(tokens)
        self._names: dict[tuple[str, str], str] = {}
        self.allowance = SchemaLimits()

    def finish(self, start: str) -> str:
        return "\n".join([f"start: {start}", *(f"{name}{kind}: {body}" for (body, kind), name in self._names.items())])

    def rule(self, body: str, kind: str = "", prefix: str = "rule") -> str:
        if (body, kind) not in self._names:
            self._names[body, kind] = f"{prefix}_{len(self._names)}"
            self.allowance.spend(CHARACTERS, len(body))
        return self._names[body, kind]

    def json(self, schema: Any, lenient: bool = False) -> str:
        whole = {**(schema if isinstance(schema, dict) else {"allOf": [schema]})}
        whole["x-guidance"] = {**_STYLE, "lenient": True} if lenient else _STYLE
        try:
            return self.rule(f"%json {json.dumps(whole, ensure_ascii=False, allow_nan=False, separators=(',', ':'))}")
        except (TypeError, ValueError) as error:
            raise TightfitError(f"The schema is not JSON: {error}.") from error

    def literal(self, text: str) -> str:
        parts = enumerate(self._token.split(text))
        return " ".join(f"<[{self._tokens[part]}]>" if index % 2 else _quoted([part]) for index, part in parts if part)

    def text(self, without: Sequence[str], not_first: str = "", may_be_blank: bool = True) -> str:
        """The reader would take a mark that is spelled out for the token, so that is ruled out."""
        spelled = [mark for mark in without if mark in self._tokens]
        banned = [f"{_ANY} {_quoted(spelled)} {_ANY}"] if spelled else []
        banned += [rf"/\s*/ {_quoted([not_first])} {_ANY}"] if not_first else []
        banned += [] if may_be_blank else [r"/\s*/"]
        return self.rule(" & ".join([_ANY, *(f"~({each})" for each in banned)]), prefix="TEXT")

    def until(self, mark: str, text: str = "") -> str:
        """Any text, and then the mark."""
        text = text or self.text([mark])
        if mark in self._tokens:
            return f"{text} {self.literal(mark)}"
        return self.rule(f"{text} {_quoted([mark])}", "[lazy]")


class _AnswerRules(_Rules):
    def __init__(self, expected: ParserConfig, tokens: Mapping[str, int]) -> None:
        super().__init__(tokens)
        self._expected, self._offer, self._tool_format = expected, expected.tool_policy, expected.tool_format

    def ordinary(self) -> str:
        opening, closing, _ = self._expected.reasoning_format
        thought = f"{self.until(closing)} {_SPACE}"
        if self._expected.starts_in_reasoning:
            return f"{thought} ({self._body()})"
        if self._expected.may_reason:
            start = self.literal(opening) if opening in self._tokens else self.rule(_quoted([opening]), "[lazy]")
            return f"{_SPACE} ({start} {thought})? ({self._body()})"
        return f"{_SPACE} ({self._body()})"

    def harmony(self) -> str:
        text, schema = self.text(HARMONY_MARKS), self._offer.schema
        analysis = f"{self.literal('analysis<|message|>')} {self.until('<|end|>', text)}"
        choices = [self._calls] if self._offer.tools else []
        if not self._offer.required:
            content = text if schema is None else self.json(self.allowance.admit(schema))
            choices.append(f"{self.literal('final<|message|>')} {content}")
        again = self.literal("<|start|>assistant<|channel|>")
        return f"{self.literal('<|channel|>')} ({analysis} {again})? ({' | '.join(choices)})"

    def _body(self) -> str:
        tool_format, schema = self._tool_format, self._offer.schema
        opening = self.literal(tool_format.opening + tool_format.call_start)
        choices = [f"{self.literal(tool_format.marks[0])} {opening} {self._calls}"] if self._offer.tools else []
        if schema is not None:
            return " | ".join([*choices, self.json(self.allowance.admit(schema))])
        if self._offer.required:
            return choices[0]
        bare = (tool_format.opening + tool_format.calls[0])[0] if "" in tool_format.marks else ""
        text = self.text(tool_format.triggers, not_first=bare)
        # A model that has written its call inside the reasoning may not end there, so it writes the call again.
        choices = [self.text(tool_format.triggers, not_first=bare, may_be_blank=False)]
        choices += [f"{self.until(mark, text) if mark else ''} {opening} {self._calls}" for mark in tool_format.marks]
        if tool_format.call_start:
            choices.append(f"{self.until(tool_format.call_start, text)} {self._calls}")
        return " | ".join(choices)

    @cached_property
    def _calls(self) -> str:
        """The rule for all that follows the mark, the opening and the first `call_start`."""
        tool_format = self._tool_format
        call = self.rule(" | ".join(map(self._call, self._offer.tools.values())))
        between = self.literal(tool_format.between + tool_format.call_start)
        more = f"({between} {call})*" if tool_format.parallel and self._offer.parallel else ""
        return self.rule(f"{call} {more} {self.literal(tool_format.closing)}")

    def _call(self, tool: Tool) -> str:
        before, after = self._tool_format.calls[0].removeprefix(self._tool_format.call_start).split("ARGUMENTS")
        head = fill(before, NAME=tool.name, ID="\0")
        if head.startswith("{"):  # cut as JSON is, or the lexer would commit to a call where content begins alike
            start = " ".join(map(self.literal, _JSON_WORD.findall(head)))
        else:
            start = f" /{self._tool_format.id_pattern}/ ".join(map(self.literal, head.split("\0")))
        return f"{start} {self._arguments(tool)} {self.literal(after)}"

    def _arguments(self, tool: Tool) -> str:
        """A tool that is enforced only for another's sake may use keywords that llguidance lacks."""
        schema, lenient = self.allowance.admit(tool.parameters), not (tool.strict or self._offer.required)
        if self._tool_format.parameter:
            return self._parameters(tool, schema, lenient)
        if (
            "properties" in schema
            and schema.keys() <= _PLAIN_OBJECT
            and _required(schema) <= schema["properties"].keys()
        ):
            schema = {"additionalProperties": False, **schema}  # or a small model makes up more, without end
        return self.json({"type": "object", **schema}, lenient)

    def _parameters(self, tool: Tool, root: Schema, lenient: bool) -> str:
        schema = json_schemas.resolved(root, root)
        if (others := schema.keys() - _PLAIN_OBJECT) and not lenient:
            raise TightfitError(
                f"In this model's format, {min(others)} cannot be enforced on {tool.name}'s parameters."
            )
        properties, required = schema.get("properties", {}), _required(schema)
        if not isinstance(properties, dict):
            raise TightfitError(f"The properties of {tool.name}'s parameters must be an object.")
        unlisted = dict.fromkeys(sorted(required - properties.keys()), schema.get("additionalProperties", True))
        before, _, between, _, after = pieces(self._tool_format.parameter)
        rules = []
        for key, each in {**properties, **unlisted}.items():
            if key != key.strip() or between.split()[0] in key:
                raise TightfitError(f"This model's format cannot write the parameter {key!r:.80}.")
            start = f"{self.literal(before)} {_quoted([key])} {self.literal(between)}"
            rules.append(self.rule(f"{start} {self._value(each, root, after, lenient)}") + "?" * (key not in required))
        return " ".join(rules)

    def _value(self, schema: Any, root: Schema, after: str, lenient: bool) -> str:
        """Bare text cannot be held to a pattern or a length, so such a string is written in quotes."""
        argument, end = json_schemas.ArgumentSchema(schema, root), after.strip()
        if argument.text:
            return f"{self.until(end)} {self.literal(after.partition(end)[2])}"
        if argument.only_words and not any(end in word for word in argument.words):
            return f"{_quoted([*argument.words, *['null'] * argument.nullable])} {self.literal(after)}"
        return f"{self.json(json_schemas.detached(schema, root), lenient)} {self.literal(after)}"


def _required(schema: Schema) -> set[str]:
    required = schema.get("required", [])
    if not isinstance(required, list) or not all(isinstance(key, str) for key in required):
        raise TightfitError("A schema's required must be a list of names.")
    return set(required)


def _quoted(choices: Iterable[str]) -> str:
    quoted = [json.dumps(choice, ensure_ascii=False) for choice in choices]
    return quoted[0] if len(quoted) == 1 else f"({' | '.join(quoted)})"
