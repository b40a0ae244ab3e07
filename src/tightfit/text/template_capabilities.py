"""Detects which parts of a conversation a chat template can render, by running it on small probe conversations."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from tightfit.errors import TightfitError
from tightfit.text.chat_template import ChatTemplate, Message
from tightfit.text.request_reasoning import REASONING_FIELDS, with_thinking_part
from tightfit.text.tool_formats import HERMES, THINK
from tightfit.text.tools import Tool

PROBE_WORD = "xylophone"
"""A word that no template writes by itself. If it is in the output, the field that held it was rendered."""

_USER_MESSAGE = {"role": "user", "content": "Hello"}
_PROBE_CALL_ID = "a" * 9  # Mistral's templates accept only ids of nine characters


class TemplateCapabilities:
    """What one chat template supports. Each property is probed when it is first needed.

    Searching the template's source would not do, since a template may mention a field that it then ignores.
    """

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    @cached_property
    def supports_tools(self) -> bool:
        """Whether the template renders `tools`. It counts as False if we could not parse the calls that it asks for."""
        if self._template.tool_format is None:
            return False
        return PROBE_WORD in self._try_render([_USER_MESSAGE], tools=[_tool_declaration(PROBE_WORD)])

    @cached_property
    def supports_tools_in_system_message(self) -> bool:
        """Whether the template renders a `tools` field of the system message."""
        system_message = {"role": "system", "content": "", "tools": PROBE_WORD}
        return PROBE_WORD in self._try_render([system_message, _USER_MESSAGE])

    @cached_property
    def supports_names(self) -> bool:
        """Whether the template renders a message's `name`."""
        return PROBE_WORD in self._try_render([{**_USER_MESSAGE, "name": PROBE_WORD}])

    @cached_property
    def arguments_type(self) -> type | None:
        """The type that a tool call's arguments must have to be rendered properly: `dict`, or `str` for JSON text.

        It is None if the template does not render tool calls at all.
        """
        tool_format = self._template.tool_format
        if tool_format is None:
            return None
        quote = "" if tool_format.parameter_pattern else tool_format.string_quote or '"'
        expected = f"{quote}{PROBE_WORD}{quote}"
        as_object = {"key": PROBE_WORD}
        for arguments in (as_object, json.dumps(as_object)):
            if expected in self._try_render_call(arguments, extra_fields={}):
                return type(arguments)
        return None

    @cached_property
    def tool_result_role(self) -> str | None:
        """The tool format's role for a tool's result, or None if the template does not render that role."""
        role = (self._template.tool_format or HERMES).result_role
        if not role:
            return None
        messages = [_USER_MESSAGE, {"role": "assistant", "content": "Wait"}, {"role": role, "content": PROBE_WORD}]
        return role if PROBE_WORD in self._try_render(messages) else None

    @cached_property
    def reasoning_field(self) -> str | None:
        """The message field from which the template renders earlier reasoning. Some render it only before a call."""
        arguments = "{}" if self.arguments_type is str else {}
        for field in REASONING_FIELDS:
            with_call = self._try_render_call(arguments, extra_fields={field: PROBE_WORD})
            with_answer = self._try_render([_USER_MESSAGE, {"role": "assistant", "content": "Yes", field: PROBE_WORD}])
            if PROBE_WORD in with_call or PROBE_WORD in with_answer:
                return field
        return None

    @cached_property
    def supports_thinking_parts(self) -> bool:
        """Whether the template renders earlier reasoning only from a part of the content, as Ministral's does."""
        answer = with_thinking_part({"role": "assistant", "content": "Yes", "reasoning_content": PROBE_WORD})
        rendered = self._try_render([_USER_MESSAGE, answer])
        opening = (self._template.reasoning_format or THINK).opening
        return self.reasoning_field is None and opening + PROBE_WORD in rendered

    @cached_property
    def prompt_opens_reasoning(self) -> bool:
        """Whether the generation prompt ends with the marker that opens reasoning."""
        reasoning_format = self._template.reasoning_format or THINK
        return self._try_render([_USER_MESSAGE]).rstrip().endswith(reasoning_format.opening)

    def accepts_reasoning_effort(self, effort: str) -> bool:
        return bool(self._try_render([_USER_MESSAGE], variables={"reasoning_effort": effort}))

    def _try_render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] = (),
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """Returns the rendered conversation, or "" if the template refuses it or fails."""
        try:
            return self._template.render_escaped(messages, tools, variables)
        except TightfitError:
            return ""

    def _try_render_call(self, arguments: object, extra_fields: Mapping[str, str]) -> str:
        """Renders a tool call and its result. `extra_fields` go into the assistant's message."""
        call = {"id": _PROBE_CALL_ID, "type": "function", "function": {"name": "tool", "arguments": arguments}}
        messages: list[Message] = [
            _USER_MESSAGE,
            {"role": "assistant", "content": "", "tool_calls": [call], **extra_fields},
            {"role": "tool", "content": "", "tool_call_id": _PROBE_CALL_ID},
        ]
        return self._try_render(messages, tools=[_tool_declaration("tool")])


def _tool_declaration(name: str) -> dict[str, Any]:
    return Tool.parse({"function": {"name": name}}).declaration
