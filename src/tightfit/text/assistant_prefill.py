"""Assistant prefill (`continue_final_message`): the last message is the assistant's, and the model continues it."""

from collections.abc import Sequence
from typing import Protocol

from tightfit.errors import TightfitError
from tightfit.text.chat_template import ChatTemplate, Message
from tightfit.text.tool_formats import HARMONY

# Appended to the last message, to find its end in the rendered text. Escaped text never has these two in this order.
_END_SENTINEL = "\ufdd0\ufdd2"
_HARMONY_ANALYSIS_HEADER = "<|channel|>analysis<|message|>"


class RenderFunction(Protocol):
    """A function that renders escaped messages, and ends with the generation prompt unless they are `finished`."""

    def __call__(self, messages: Sequence[Message], *, finished: bool) -> str: ...


def can_continue(message: Message) -> bool:
    """Returns whether this is an assistant's message that calls no tool."""
    return message["role"] == "assistant" and not message.get("tool_calls")


def is_empty(message: Message) -> bool:
    """Returns whether the message has neither content nor reasoning."""
    return not message["content"] and not message.get("reasoning_content")


def is_reasoning(message: Message, template: ChatTemplate) -> bool:
    """Returns whether the message breaks off inside its reasoning."""
    if not message["content"]:
        return not is_empty(message)
    if template.reasoning_format is None or not _content_opens_reasoning(message, template):
        return False
    return template.reasoning_format.closing not in message["content"]


def render_prefill(messages: Sequence[Message], template: ChatTemplate, render: RenderFunction) -> str:
    """Renders escaped messages up to the last character of the last one, which is left open."""
    *earlier, last = messages
    if last["content"] and not _content_opens_reasoning(last, template):
        with_sentinel = {**last, "content": last["content"] + _END_SENTINEL}
        text, sentinel, _ = render([*earlier, with_sentinel], finished=True).rpartition(_END_SENTINEL)
        if not sentinel:
            raise TightfitError("The chat template leaves out the assistant's last message, so it cannot be continued.")
        return text

    prompt = render(earlier, finished=False)
    return prompt if is_empty(last) else _append_reasoning(prompt, last, template)


def _append_reasoning(prompt: str, message: Message, template: ChatTemplate) -> str:
    """Appends a message that begins with reasoning to the generation prompt.

    The template cannot be given such a message, because it would drop the reasoning or close it.
    """
    if not message["content"] and template.tool_format is HARMONY:
        return f"{prompt}{_HARMONY_ANALYSIS_HEADER}{message['reasoning_content']}"
    if template.reasoning_format is None:
        raise TightfitError("The assistant's last message has only reasoning, and this model does not reason.")
    opening = template.reasoning_format.opening
    closing = template.reasoning_format.closing
    for marker in (closing, opening):  # a generation prompt may open the reasoning, or close it to turn it off
        if prompt.rstrip().endswith(marker):
            prompt = prompt.rstrip().removesuffix(marker)
    prefill = message["content"].lstrip() or f"{opening}\n{message['reasoning_content']}"
    return f"{prompt}{prefill}"


def _content_opens_reasoning(message: Message, template: ChatTemplate) -> bool:
    reasoning_format = template.reasoning_format
    return reasoning_format is not None and message["content"].lstrip().startswith(reasoning_format.opening)
