"""Renders a conversation in OpenAI's format with any chat template.

Templates differ in the roles and fields that they support, and silently drop the rest. So the messages are first
adapted to the template, and whatever it would drop (tools, calls, results, names, system messages) is written into
their content as text.
"""

import hashlib
import json
import re
import secrets
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby, takewhile
from typing import Any

from tightfit.errors import TightfitError
from tightfit.text import assistant_prefill, typescript_tools
from tightfit.text.chat_template import ChatTemplate, Message, map_texts
from tightfit.text.request_reasoning import REASONING_FIELDS, extract_reasoning, nearest_effort, with_thinking_part
from tightfit.text.template_capabilities import PROBE_WORD, TemplateCapabilities
from tightfit.text.tool_formats import HARMONY, HERMES, THINK
from tightfit.text.tool_parser import FunctionCall, format_calls
from tightfit.text.tools import Tool, get_function

MessageDict = dict[str, Any]
"""Our own copy of a message, which may be changed in place."""

_SYSTEM_ROLES = ("system", "developer")
_MAX_TOOLS_DEPTH = 67  # the deepest schema, inside a list of tools
_TOOL_INSTRUCTIONS = """\
You can call these tools:

{tools}

To call one, answer in this form:
{example}
Once you have its result, or if no tool helps, answer in plain words."""


def parse_messages(messages: Sequence[Message]) -> list[MessageDict]:
    """Validates the reasoning and the tool calls in messages, and returns copies in one canonical form.

    The copies have no empty fields, and hold their reasoning in `reasoning_content`. Each call's arguments are
    decoded to an object, because a JSON escape sequence could hide a special token from `Tokenizer.escape`.
    """
    return [_parse_message(message) for message in messages]


def _parse_message(message: Message) -> MessageDict:
    parsed = {key: value for key, value in message.items() if value is not None}

    reasoning_texts = [parsed.pop(field) for field in REASONING_FIELDS if field in parsed]
    for text in reasoning_texts:
        if not isinstance(text, str):
            raise TightfitError(f"A message's reasoning must be text, not {text!r:.80}.")
        if not text:
            continue
        if parsed.get("reasoning_content", text) != text:
            raise TightfitError(
                f"A message has different texts in two of {', '.join(REASONING_FIELDS)}. Send only one of them."
            )
        parsed["reasoning_content"] = text

    calls = parsed.pop("tool_calls", [])
    if not isinstance(calls, list | tuple):
        raise TightfitError(f"tool_calls must be a list, not {calls!r:.80}.")
    if calls:
        parsed["tool_calls"] = [_parse_earlier_call(call) for call in calls]
    return parsed


def _parse_earlier_call(call: Any) -> dict[str, Any]:
    function = get_function(call)
    name = function["name"]
    arguments = function.get("arguments") or {}
    try:
        if isinstance(arguments, str):
            arguments = _decode_arguments(arguments)
        json.dumps(arguments, allow_nan=False)  # raises for a value that JSON cannot hold
    except (TypeError, ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise TightfitError(f"The arguments of an earlier call to {name} are not a JSON object.")
    return {"id": str(call.get("id", "")), "type": "function", "function": {"name": name, "arguments": arguments}}


def _decode_arguments(text: str) -> Any:
    """Decodes an earlier call's arguments. Clients send back unfinished ones too, which the model is shown as such."""
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        if not text.startswith("{"):
            raise
        return {"invalid_json": text}


def leading_system_messages(messages: Sequence[Message]) -> list[Message]:
    """Returns the system and developer messages that the conversation begins with."""
    return list(takewhile(lambda message: message["role"] in _SYSTEM_ROLES, messages))


class ChatRenderer:
    """A chat template, with the steps that adapt a conversation to what the template supports."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self.tool_format = template.tool_format or HERMES
        """A model whose template has no tool format is asked to write calls in the Hermes format."""
        self._capabilities = TemplateCapabilities(template)

    def render(
        self, messages: Sequence[Message], tools: Sequence[Tool], variables: Mapping[str, Any], continue_final: bool
    ) -> str:
        """Renders messages from `parse_messages`, and returns text for `Tokenizer.encode_rendered`.

        With `continue_final`, a last message of the assistant's is left open. Otherwise a new turn begins.
        The messages are escaped before they are adapted, so that the markers that we add stay special tokens.
        """
        render_escaped = partial(self._adapt_and_render, tools=tools, variables=self._adapt_effort(variables))
        if continue_final and assistant_prefill.can_continue(messages[-1]):
            earlier = [self._extract_reasoning(message) for message in messages[:-1]]
            escaped = self.template.escape([*earlier, messages[-1]])
            return assistant_prefill.render_prefill(escaped, self.template, render_escaped)
        escaped = self.template.escape([self._extract_reasoning(message) for message in messages])
        return render_escaped(escaped, finished=False)

    def _adapt_and_render(
        self, messages: Sequence[Message], *, tools: Sequence[Tool], variables: Mapping[str, Any], finished: bool
    ) -> str:
        """Adapts escaped messages to the template, and renders them. The tools and variables are escaped here."""
        adapted = self._adapt_developer_role([dict(message) for message in messages])
        self._write_speaker_names(adapted)
        if any("tool_calls" in message or message["role"] == "tool" for message in adapted):
            adapted = self._adapt_tool_history(adapted)
        adapted = [self._adapt_reasoning_field(message) for message in adapted]

        escape = self.template.tokenizer.escape
        declarations = map_texts([tool.declaration for tool in tools], escape, max_depth=_MAX_TOOLS_DEPTH)
        if declarations and not self._capabilities.supports_tools:
            adapted = self._put_tools_in_system_message(adapted, declarations)
            declarations = []
        if declarations and typescript_tools.TEMPLATE_VARIABLE in self.template.source:
            variables = {typescript_tools.TEMPLATE_VARIABLE: typescript_tools.declare(tools), **variables}

        render = partial(self._render, tools=declarations, variables=map_texts(variables, escape), finished=finished)
        return render(_arrange_system_messages(adapted, render))

    def _render(
        self, messages: list[MessageDict], *, tools: list[dict[str, Any]], variables: Mapping[str, Any], finished: bool
    ) -> str:
        """Renders adapted messages. Only here may a content become a list of parts."""
        has_reasoning = any("reasoning_content" in message for message in messages)
        if has_reasoning and self._capabilities.supports_thinking_parts:
            messages = [with_thinking_part(message) for message in messages]
        return self.template.render_escaped(messages, tools, variables, finished)

    # Reasoning

    def _adapt_effort(self, variables: Mapping[str, Any]) -> Mapping[str, Any]:
        """Replaces `reasoning_effort` with the nearest level that the template accepts."""
        if "reasoning_effort" not in variables:
            return variables
        effort = nearest_effort(variables["reasoning_effort"], self._capabilities.accepts_reasoning_effort)
        return {**variables, "reasoning_effort": effort}

    def _extract_reasoning(self, message: Message) -> Message:
        """Moves reasoning out of an assistant's content, if the template has a field for it.

        Such a template would otherwise render that reasoning as part of the answer.
        """
        if message["role"] != "assistant" or self._capabilities.reasoning_field is None:
            return message
        return extract_reasoning(
            dict(message),
            self.template.reasoning_format or THINK,
            prompt_opens_reasoning=self._capabilities.prompt_opens_reasoning,
        )

    def _adapt_reasoning_field(self, message: MessageDict) -> MessageDict:
        """Copies `reasoning_content` to the field from which the template reads reasoning."""
        if "reasoning_content" not in message:
            return message
        field = self._capabilities.reasoning_field
        if field is None:
            return message
        reasoning = message["reasoning_content"]
        if self.tool_format is HARMONY and "tool_calls" in message:
            # gpt-oss's template renders the content before a call as reasoning, and refuses to be given both.
            return {**message, "content": "", field: _join_paragraphs([reasoning, message["content"]])}
        return {**message, field: reasoning}

    # Roles and names

    def _adapt_developer_role(self, messages: list[MessageDict]) -> list[MessageDict]:
        """Turns developer messages into system messages, unless the template knows that role.

        A conversation that begins with both roles gets one system message, since many templates take no more.
        """
        leading = leading_system_messages(messages)
        if len({message["role"] for message in leading}) > 1:
            messages = [{"role": "system", "content": _join_contents(leading)}, *messages[len(leading) :]]
        if "'developer'" in self.template.source.replace('"', "'"):
            return messages
        return _replace_role(messages, old="developer", new="system")

    def _write_speaker_names(self, messages: list[MessageDict]) -> None:
        """Puts each message's `name` before its content, unless the template renders names itself.

        A lone assistant is not named, since the model would then begin its own answers with that name.
        """
        named = [message for message in messages if message.get("name")]
        assistant_names = {str(message["name"]) for message in named if message["role"] == "assistant"}
        roles = ("user", "assistant") if len(assistant_names) > 1 else ("user",)
        for message in named:
            if message["role"] in roles and message["content"] and not self._capabilities.supports_names:
                message["content"] = f"{message['name']}: {message['content']}"

    # Tools

    def _adapt_tool_history(self, messages: list[MessageDict]) -> list[MessageDict]:
        """Puts earlier tool calls and their results in a form that the template renders."""
        self._rewrite_call_ids(messages)
        messages = list(_order_tool_results(messages, parallel=self.tool_format.parallel))
        arguments_type = self._capabilities.arguments_type
        if arguments_type is None:
            return self._write_calls_as_text(messages)
        if arguments_type is str:
            for message in messages:
                for call in message.get("tool_calls", ()):
                    call["function"]["arguments"] = FunctionCall(**call["function"]).arguments_json
        return messages

    def _rewrite_call_ids(self, messages: list[MessageDict]) -> None:
        """Gives earlier calls and their results ids in the model's own format, if it has one.

        A client may bring ids from another model, and Mistral's templates refuse those.
        """
        if self.tool_format.id_format == HERMES.id_format:
            return
        new_ids: dict[str, str] = {}
        index = 0
        for message in messages:
            for call in message.get("tool_calls", ()):
                digest = hashlib.sha256(str(index).encode()).hexdigest()
                new_id = self.tool_format.call_id(name=call["function"]["name"], index=index, hex_digits=digest)
                new_ids[call["id"]] = new_id
                call["id"] = new_id
                index += 1
            if "tool_call_id" in message:
                old_id = message["tool_call_id"]
                message["tool_call_id"] = new_ids.get(str(old_id), old_id)

    def _write_calls_as_text(self, messages: list[MessageDict]) -> list[MessageDict]:
        """Writes earlier calls into their message's content, and gives results a role that the template renders."""
        for message in messages:
            if calls := message.pop("tool_calls", None):
                text = format_calls(self.tool_format, [FunctionCall(**call["function"]) for call in calls])
                message["content"] = f"{message['content']}\n{text}" if message["content"] else text
        if result_role := self._capabilities.tool_result_role:
            return _replace_role(messages, old="tool", new=result_role)
        return list(_results_as_user_messages(messages))

    def _put_tools_in_system_message(
        self, messages: list[MessageDict], declarations: list[dict[str, Any]]
    ) -> list[MessageDict]:
        """Describes the tools in the first system message, for a template that does not render `tools`."""
        if not leading_system_messages(messages):
            messages = [{"role": "system", "content": ""}, *messages]
        system, *rest = messages
        functions = [declaration["function"] for declaration in declarations]
        if self._capabilities.supports_tools_in_system_message:
            content = system["content"] or "You are an assistant that has tools."
            return [{**system, "content": content, "tools": json.dumps(functions, ensure_ascii=False)}, *rest]
        instructions = _TOOL_INSTRUCTIONS.format(
            tools="\n".join(json.dumps(function, ensure_ascii=False) for function in functions),
            example=format_calls(self.tool_format, [FunctionCall("tool_name", {"parameter": "value"})]),
        )
        return [{**system, "content": _join_paragraphs([system["content"], instructions])}, *rest]


def _join_paragraphs(texts: Sequence[str]) -> str:
    return "\n\n".join(text for text in texts if text)


def _join_contents(messages: Sequence[Message]) -> str:
    return _join_paragraphs([message["content"] for message in messages])


def _replace_role(messages: list[MessageDict], old: str, new: str) -> list[MessageDict]:
    return [{**message, "role": new} if message["role"] == old else message for message in messages]


def _arrange_system_messages(
    messages: list[MessageDict], render: Callable[[list[MessageDict]], str]
) -> list[MessageDict]:
    """Returns the first arrangement in which the template renders every system message.

    They stay where they are, or are joined into one at the start, or else go in front of the first user's content.
    """
    system_messages = [message for message in messages if message["role"] in _SYSTEM_ROLES]
    if not system_messages or _renders_all(messages, system_messages, render):
        return messages

    rest = [message for message in messages if message["role"] not in _SYSTEM_ROLES]
    system = {**system_messages[0], "content": _join_contents(system_messages)}
    if "tools" in system or _renders_all([system, *rest], [system], render):
        return [system, *rest]

    if rest and rest[0]["role"] == "user":
        return [{**rest[0], "content": _join_contents([system, rest[0]])}, *rest[1:]]
    return [{"role": "user", "content": system["content"]}, *rest]


def _renders_all(
    messages: list[MessageDict], wanted: list[MessageDict], render: Callable[[list[MessageDict]], str]
) -> bool:
    """Returns whether the template renders each `wanted` message, by appending a unique tag to each and looking."""
    tag_prefix = f"{PROBE_WORD}{secrets.token_hex(8)}"
    tags = {id(message): f"{tag_prefix}x{index}x" for index, message in enumerate(wanted)}
    tagged = [{**message, "content": message["content"] + tags.get(id(message), "")} for message in messages]
    try:
        text = render(tagged)
    except TightfitError:
        return False
    return set(re.findall(rf"{tag_prefix}x\d+x", text)) == set(tags.values())


def _order_tool_results(messages: list[MessageDict], parallel: bool) -> Iterator[MessageDict]:
    """Yields the messages with tool results in the order of their calls, since most templates render no call ids.

    Without `parallel`, each call gets a message of its own, which its result follows.
    """
    remaining = deque(messages)
    while remaining:
        message = remaining.popleft()
        calls = message.get("tool_calls", ())
        if not calls:
            yield message
            continue

        results = []
        while remaining and remaining[0]["role"] == "tool":
            results.append(remaining.popleft())
        call_indices = {call["id"]: index for index, call in enumerate(calls)}
        results.sort(key=lambda result: call_indices.get(str(result.get("tool_call_id")), len(call_indices)))

        if parallel:
            yield message
            yield from results
            continue
        for index, call in enumerate(calls):
            fields = message if index == 0 else {"role": "assistant", "content": ""}
            yield {**fields, "tool_calls": [call]}
            if index < len(results):
                yield results[index]
        yield from results[len(calls) :]


def _results_as_user_messages(messages: list[MessageDict]) -> Iterator[MessageDict]:
    """Yields the messages with tool results turned into user messages.

    Adjacent results and user messages are merged into one, since some templates require the roles to alternate.
    """
    for _, adjacent in groupby(messages, key=lambda message: message["role"] in ("tool", "user")):
        group = list(adjacent)
        results = [message for message in group if message["role"] == "tool"]
        if not results:
            yield from group
            continue
        for result in results:
            result["content"] = f"The tool returned: {result['content']}"  # not a tag, which small models echo
        yield {"role": "user", "content": _join_contents(group)}
