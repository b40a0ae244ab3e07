"""A conversation whose last message is the assistant's, which the answer continues."""

from collections.abc import Sequence
from typing import Protocol

from tightfit.errors import TightfitError
from tightfit.text.chat_template import ChatTemplate, Message
from tightfit.text.tool_formats import HARMONY

_CUT = "\ufdd0\ufdd2"  # noncharacters, in an order that shielded text never has
_ANALYSIS = "<|channel|>analysis<|message|>"


class Render(Protocol):
    def __call__(self, messages: Sequence[Message], *, finished: bool) -> str: ...


def can_continue(message: Message) -> bool:
    """Says whether this is a message of the assistant's that calls no tool."""
    return message["role"] == "assistant" and not message.get("tool_calls")


def is_empty(message: Message) -> bool:
    return not message["content"] and not message.get("reasoning_content")


def is_reasoning(message: Message, template: ChatTemplate) -> bool:
    """Says whether the message breaks off inside its reasoning."""
    if not message["content"]:
        return not is_empty(message)
    thinking = template.reasoning_format
    return thinking is not None and _opens_reasoning(message, template) and thinking.closing not in message["content"]


def render_open(messages: Sequence[Message], template: ChatTemplate, render: Render) -> str:
    """Renders shielded messages up to the last character of the last one.

    Templates drop or close the reasoning in a message, so that is appended to the generation prompt instead.
    """
    *earlier, last = messages
    if last["content"] and not _opens_reasoning(last, template):
        text, cut, _ = render([*earlier, {**last, "content": last["content"] + _CUT}], finished=True).rpartition(_CUT)
        if not cut:
            raise TightfitError("The chat template leaves out the assistant's last message, so it cannot be continued.")
        return text

    prompt = render(earlier, finished=False)
    if is_empty(last):
        return prompt
    if not last["content"] and template.tool_format is HARMONY:
        return f"{prompt}{_ANALYSIS}{last['reasoning_content']}"
    if template.reasoning_format is None:
        raise TightfitError("The assistant's last message has only reasoning, and this model does not reason.")
    opening, closing, _ = template.reasoning_format
    reasoning = last["content"].lstrip() or f"{opening}\n{last['reasoning_content']}"
    for mark in (closing, opening):  # a generation prompt may open the reasoning, or close it to turn it off
        if prompt.rstrip().endswith(mark):
            prompt = prompt.rstrip().removesuffix(mark)
    return f"{prompt}{reasoning}"


def _opens_reasoning(message: Message, template: ChatTemplate) -> bool:
    return template.reasoning_format is not None and message["content"].lstrip().startswith(
        template.reasoning_format.opening
    )
