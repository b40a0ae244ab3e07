"""A conversation in OpenAI's shape, put as one chat template takes it. What that would drop is written as text."""

import hashlib
import json
import re
import secrets
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import groupby, takewhile
from typing import Any

from tightfit.errors import TightfitError
from tightfit.text import assistant_prefill, reasoning, tool_calls, typescript
from tightfit.text.chat_template import ChatTemplate, Message, map_texts
from tightfit.text.tool_calls import FunctionCall
from tightfit.text.tool_formats import HARMONY, HERMES, THINK
from tightfit.text.tools import Tool, function_of

Draft = dict[str, Any]

_INSTRUCTIONS = """\
You can call these tools:

{tools}

To call one, answer in this form:
{example}
Once you have its result, or if no tool helps, answer in plain words."""

_PROBE = "xylophone"
_INSTRUCTING = ("system", "developer")
_USER = {"role": "user", "content": "Hello"}


def parse_messages(messages: Sequence[Message]) -> list[Draft]:
    """Without empty fields, and with each call's arguments as an object: an escape in them could hide a control."""
    drafts = [{key: value for key, value in message.items() if value is not None} for message in messages]
    for draft in drafts:
        for text in [draft.pop(name) for name in reasoning.FIELDS if name in draft]:
            if not isinstance(text, str):
                raise TightfitError(f"A message's reasoning must be text, not {text!r:.80}.")
            if text and draft.setdefault("reasoning_content", text) != text:
                raise TightfitError(f"A message has different texts in two of {', '.join(reasoning.FIELDS)}.")
        if not isinstance(listed := draft.pop("tool_calls", []), list | tuple):
            raise TightfitError(f"tool_calls must be a list, not {listed!r:.80}.")
        if listed:
            draft["tool_calls"] = [_parsed_call(call) for call in listed]
    return drafts


def _parsed_call(call: Any) -> Draft:
    function = function_of(call)
    name, arguments = function["name"], function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        json.dumps(arguments, allow_nan=False)
    except (TypeError, ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise TightfitError(f"The arguments of an earlier call to {name} are not a JSON object.")
    return {"id": str(call.get("id", "")), "type": "function", "function": {"name": name, "arguments": arguments}}


def leading_instructions(messages: Sequence[Message]) -> list[Message]:
    """The instructions before the first user's words."""
    return list(takewhile(lambda message: message["role"] in _INSTRUCTING, messages))


class ChatRenderer:
    """What a template can write is found by trying it, since its source may mention what it then ignores."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template, self.tool_format = template, template.tool_format or HERMES

    def render(
        self, messages: Sequence[Message], tools: Sequence[Tool], variables: Mapping[str, Any], continue_final: bool
    ) -> str:
        """`messages` come from `parsed`. Shields go on first: the marks that are added after that are ours.

        With `continue_final`, a last message of the assistant's is left open. Otherwise a new turn begins.
        """
        render = partial(self._render, tools=tools, variables=self._with_known_effort(variables))
        if continue_final and assistant_prefill.can_continue(messages[-1]):
            shielded = self.template.escape([*map(self._with_reasoning_apart, messages[:-1]), messages[-1]])
            return assistant_prefill.render_open(shielded, self.template, render)
        return render(self.template.escape([*map(self._with_reasoning_apart, messages)]), finished=False)

    def _render(
        self, messages: Sequence[Message], *, tools: Sequence[Tool], variables: Mapping[str, Any], finished: bool
    ) -> str:
        shield = self.template.tokenizer.escape
        drafts = self._with_known_roles([dict(message) for message in messages])
        drafts = self._with_speakers_named(drafts)
        if any("tool_calls" in draft or draft["role"] == "tool" for draft in drafts):
            self._rename_calls(drafts)
            drafts = list(_in_order(drafts, self.tool_format.parallel))
            drafts = self._with_own_calls(drafts) if self._arguments_as else self._with_calls_as_text(drafts)
        drafts = [self._with_own_reasoning_field(draft) for draft in drafts]
        declared = map_texts([tool.declaration for tool in tools], shield)
        if declared and not self._takes_tools:
            drafts, declared = self._with_tools([each["function"] for each in declared], drafts), []
        if declared and typescript.TEMPLATE_VARIABLE in self.template.source:
            variables = {typescript.TEMPLATE_VARIABLE: typescript.declare(tools), **variables}
        run = partial(self.template.run, tools=declared, variables=map_texts(variables, shield), finished=finished)
        return run(_with_instructions_kept(drafts, run))

    def _with_known_effort(self, variables: Mapping[str, Any]) -> Mapping[str, Any]:
        if "reasoning_effort" not in variables:
            return variables
        effort = reasoning.nearest_effort(
            variables["reasoning_effort"], lambda name: bool(self._try(_USER, variables={"reasoning_effort": name}))
        )
        return {**variables, "reasoning_effort": effort}

    def _with_reasoning_apart(self, message: Message) -> Message:
        """A template that has a field for reasoning would write reasoning in the content as part of the answer."""
        if message["role"] != "assistant" or self._reasoning_field is None:
            return message
        return reasoning.move_out_of_content(
            dict(message), self.template.reasoning_format or THINK, self._opens_reasoning
        )

    def _with_own_reasoning_field(self, draft: Draft) -> Draft:
        if "reasoning_content" not in draft or self._reasoning_field is None:
            return draft
        text = draft["reasoning_content"]
        if self.tool_format is HARMONY and "tool_calls" in draft:
            # gpt-oss's template writes the content before a call as reasoning, and refuses to be given both.
            return {**draft, "content": "", self._reasoning_field: _joined([{"content": text}, draft])}
        return {**draft, self._reasoning_field: text}

    def _with_known_roles(self, drafts: list[Draft]) -> list[Draft]:
        """Many templates take one system message and no more, so a developer's joins it."""
        first = leading_instructions(drafts)
        if len({draft["role"] for draft in first}) > 1:
            drafts = [{"role": "system", "content": _joined(first)}, *drafts[len(first) :]]
        if "'developer'" in self.template.source.replace('"', "'"):
            return drafts
        return [{**draft, "role": "system"} if draft["role"] == "developer" else draft for draft in drafts]

    def _with_speakers_named(self, drafts: list[Draft]) -> list[Draft]:
        """Puts a message's `name` before its text, unless the template writes it.

        A lone assistant is not named, since the model would then begin its own answers with that name.
        """
        assistants = {str(draft["name"]) for draft in drafts if draft["role"] == "assistant" and draft.get("name")}
        roles = ("user", "assistant") if len(assistants) > 1 else ("user",)
        for draft in drafts:
            if draft["role"] in roles and draft.get("name") and draft["content"] and not self._writes_names:
                draft["content"] = f"{draft['name']}: {draft['content']}"
        return drafts

    def _rename_calls(self, drafts: list[Draft]) -> None:
        """A client may bring ids from another model, and Mistral's templates refuse those."""
        if self.tool_format.id == HERMES.id:
            return
        renamed: dict[str, str] = {}
        number = 0
        for draft in drafts:
            for call in draft.get("tool_calls", ()):
                noise = hashlib.sha256(str(number).encode()).hexdigest()
                id = self.tool_format.id.format(name=call["function"]["name"], number=number, noise=noise)
                renamed[call["id"]], call["id"], number = id, id, number + 1
            if "tool_call_id" in draft:
                draft["tool_call_id"] = renamed.get(str(draft["tool_call_id"]), draft["tool_call_id"])

    def _with_own_calls(self, drafts: list[Draft]) -> list[Draft]:
        for draft in drafts:
            for call in draft.get("tool_calls", ()) if self._arguments_as is str else ():
                call["function"]["arguments"] = FunctionCall(**call["function"]).json
        return drafts

    def _with_calls_as_text(self, drafts: list[Draft]) -> list[Draft]:
        for draft in drafts:
            if listed := draft.pop("tool_calls", None):
                text = tool_calls.write(self.tool_format, [FunctionCall(**call["function"]) for call in listed])
                draft["content"] = f"{draft['content']}\n{text}" if draft["content"] else text
        if self._result_role:
            return [{**draft, "role": self._result_role} if draft["role"] == "tool" else draft for draft in drafts]
        return list(_results_as_users(drafts))

    def _with_tools(self, functions: list[Draft], drafts: list[Draft]) -> list[Draft]:
        system, rest = (
            (drafts[0], drafts[1:]) if leading_instructions(drafts) else ({"role": "system", "content": ""}, drafts)
        )
        if self._system_holds_tools:
            content = system["content"] or "You are an assistant that has tools."
            return [{**system, "content": content, "tools": json.dumps(functions, ensure_ascii=False)}, *rest]
        text = _INSTRUCTIONS.format(
            tools="\n".join(json.dumps(function, ensure_ascii=False) for function in functions),
            example=tool_calls.write(self.tool_format, [FunctionCall("tool_name", {"parameter": "value"})]),
        )
        return [{**system, "content": _joined([system, {"content": text}])}, *rest]

    def _try(self, *messages: Message, tools: Sequence[Draft] = (), variables: Draft | None = None) -> str:
        try:
            return self.template.run(messages, tools, variables)
        except TightfitError:
            return ""

    @cached_property
    def _takes_tools(self) -> bool:
        """A template that would ask for calls in a format that we cannot read is not given them."""
        return self.template.tool_format is not None and _PROBE in self._try(_USER, tools=[_tool(_PROBE)])

    @cached_property
    def _writes_names(self) -> bool:
        return _PROBE in self._try({**_USER, "name": _PROBE})

    @cached_property
    def _system_holds_tools(self) -> bool:
        return _PROBE in self._try({"role": "system", "content": "", "tools": _PROBE}, _USER)

    @cached_property
    def _arguments_as(self) -> type | None:
        """The type of arguments that the template writes properly, if it writes calls at all."""
        for arguments in ({"key": _PROBE}, json.dumps({"key": _PROBE})) if self.template.tool_format else ():
            if (_PROBE if self.tool_format.parameter else f'"{_PROBE}"') in self._try_call(arguments):
                return type(arguments)
        return None

    def _try_call(self, arguments: object, **fields: str) -> str:
        """Renders a call with its result. `fields` go into the assistant's message."""
        call = {"id": "a" * 9, "type": "function", "function": {"name": "tool", "arguments": arguments}}
        return self._try(
            _USER,
            {"role": "assistant", "content": "", "tool_calls": [call], **fields},
            {"role": "tool", "content": "", "tool_call_id": call["id"]},
            tools=[_tool("tool")],
        )

    @cached_property
    def _reasoning_field(self) -> str | None:
        """The field from which the template writes earlier reasoning. Some write it only before a call."""
        arguments = "{}" if self._arguments_as is str else {}
        for name in reasoning.FIELDS:
            before_call = self._try_call(arguments, **{name: _PROBE})
            before_answer = self._try(_USER, {"role": "assistant", "content": "Yes", name: _PROBE})
            if _PROBE in before_call or _PROBE in before_answer:
                return name
        return None

    @cached_property
    def _opens_reasoning(self) -> bool:
        """Whether the generation prompt ends with the mark that opens reasoning."""
        return self._try(_USER).rstrip().endswith((self.template.reasoning_format or THINK).opening)

    @cached_property
    def _result_role(self) -> str | None:
        role, answer = self.tool_format.result_role, {"role": "assistant", "content": "Wait"}
        return role if role and _PROBE in self._try(_USER, answer, {"role": role, "content": _PROBE}) else None


def _tool(name: str) -> Draft:
    return Tool.parse({"function": {"name": name}}).declaration


def _joined(messages: Sequence[Message]) -> str:
    return "\n\n".join(message["content"] for message in messages if message["content"])


def _with_instructions_kept(drafts: list[Draft], run: Callable[[list[Draft]], str]) -> list[Draft]:
    """Returns the first arrangement in which the template writes every system message.

    They stay where they are, or are joined at the start, or else go in front of the first user's words.
    """
    instructions = [draft for draft in drafts if draft["role"] in _INSTRUCTING]
    if not instructions or _writes_all(drafts, instructions, run):
        return drafts
    rest = [draft for draft in drafts if draft["role"] not in _INSTRUCTING]
    system = {**instructions[0], "content": _joined(instructions)}
    if "tools" in system or _writes_all([system, *rest], [system], run):
        return [system, *rest]
    if rest and rest[0]["role"] == "user":
        return [{**rest[0], "content": _joined([system, rest[0]])}, *rest[1:]]
    return [{"role": "user", "content": system["content"]}, *rest]


def _writes_all(drafts: list[Draft], wanted: list[Draft], run: Callable[[list[Draft]], str]) -> bool:
    """Tries the template on the conversation, with a word added to each `wanted` message."""
    word = f"{_PROBE}{secrets.token_hex(8)}"
    words = {id(draft): f"{word}x{number}x" for number, draft in enumerate(wanted)}
    try:
        text = run([{**draft, "content": draft["content"] + words.get(id(draft), "")} for draft in drafts])
    except TightfitError:
        return False
    return set(re.findall(rf"{word}x\d+x", text)) == set(words.values())


def _in_order(drafts: list[Draft], parallel: bool) -> Iterator[Draft]:
    """Most templates write no ids, so results must keep their calls' order, or each follow its own call."""
    waiting = deque(drafts)
    while waiting:
        draft, results = waiting.popleft(), []
        listed = draft.get("tool_calls", ())
        while listed and waiting and waiting[0]["role"] == "tool":
            results.append(waiting.popleft())
        places = {call["id"]: place for place, call in enumerate(listed)}
        results.sort(key=lambda result: places.get(str(result.get("tool_call_id")), len(places)))
        if parallel or not listed:
            yield from (draft, *results)
            continue
        for place, call in enumerate(listed):
            yield {**({"role": "assistant", "content": ""} if place else draft), "tool_calls": [call]}
            yield from results[place : place + 1]
        yield from results[len(listed) :]


def _results_as_users(drafts: list[Draft]) -> Iterator[Draft]:
    """Results join each other and a user's words beside them, since some templates want the roles to alternate."""
    for _, run in groupby(drafts, key=lambda draft: draft["role"] in ("tool", "user")):
        group = list(run)
        if results := [draft for draft in group if draft["role"] == "tool"]:
            for result in results:
                result["content"] = f"The tool returned: {result['content']}"  # small models echo a tag
            group = [{"role": "user", "content": _joined(group)}]
        yield from group
