"""Reasoning in a request: separates it from the content of earlier messages, and maps `reasoning_effort` levels."""

import re
from collections.abc import Callable
from typing import Any

from tightfit.text.tool_formats import ReasoningFormat

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
"""The names that clients and templates give to a message's reasoning. The first is the one used here."""

_EFFORT_LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")
_HARMONY_MESSAGE = re.compile(
    r"(?:<\|start\|>)?(?:assistant)?<\|channel\|>(?P<channel>analysis|commentary|final)<\|message\|>"
    r"(?P<text>.*?)(?:<\|end\|>|<\|return\|>|\Z)",
    re.DOTALL,
)


def extract_reasoning(
    message: dict[str, Any], reasoning_format: ReasoningFormat, prompt_opens_reasoning: bool
) -> dict[str, Any]:
    """Returns an assistant's message with the reasoning at the start of its content moved to `reasoning_content`.

    If the generation prompt opens the reasoning, an answer that a client kept verbatim has only the closing marker.
    """
    content = message["content"].lstrip()
    existing = message.get("reasoning_content", "")
    was_opened_by_prompt = prompt_opens_reasoning and not existing and reasoning_format.closing in content
    if content.startswith("<|channel|>"):
        reasoning, content = _split_harmony(content)
    elif content.startswith(reasoning_format.opening) or was_opened_by_prompt:
        reasoning, _, content = content.removeprefix(reasoning_format.opening).partition(reasoning_format.closing)
    else:
        return message
    reasoning = reasoning.strip()
    if existing and existing.strip() != reasoning:
        reasoning = f"{existing}\n\n{reasoning}".rstrip()
    return {**message, "reasoning_content": reasoning, "content": content.lstrip()}


def with_thinking_part(message: dict[str, Any]) -> dict[str, Any]:
    """Returns a message whose content is a list of parts, with its reasoning first, if it has any reasoning."""
    if not message.get("reasoning_content"):
        return message
    thinking = {"type": "thinking", "thinking": message["reasoning_content"]}
    return {**message, "content": [thinking, {"type": "text", "text": message["content"]}]}


def _split_harmony(text: str) -> tuple[str, str]:
    """Returns the analysis messages of a gpt-oss answer, and all the rest of it."""
    reasoning: list[str] = []
    content: list[str] = []
    offset = 0
    while message := _HARMONY_MESSAGE.match(text, offset):
        if message["channel"] == "analysis":
            reasoning.append(message["text"])
        else:
            content.append(message["text"])
        offset = message.end()
    content.append(text[offset:])
    return "\n\n".join(reasoning), "\n\n".join(part for part in content if part)


def nearest_effort(effort: object, is_accepted: Callable[[str], bool]) -> object:
    """Returns the nearest effort level that a template accepts. Qwen3.8, for one, has `xhigh` and no `high`.

    A tie goes to the level that is further from `medium`. An unknown name is left for the template to refuse.
    """
    if effort not in _EFFORT_LEVELS:
        return effort
    wanted = _EFFORT_LEVELS.index(effort)
    medium = _EFFORT_LEVELS.index("medium")

    def preference(level: str) -> tuple[int, int]:
        index = _EFFORT_LEVELS.index(level)
        return abs(index - wanted), -abs(index - medium)

    for level in sorted(_EFFORT_LEVELS, key=preference):
        if is_accepted(level):
            return level
    return effort
