"""Earlier reasoning in a conversation, and the names of how hard a model should think."""

import re
from collections.abc import Callable
from typing import Any

from tightfit.text.tool_formats import ReasoningFormat

FIELDS = ("reasoning_content", "reasoning", "thinking")
"""The names that clients and templates give to a message's reasoning. The first is the one used here."""

_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_HARMONY_MESSAGE = re.compile(
    r"(?:<\|start\|>)?(?:assistant)?<\|channel\|>(?P<channel>analysis|commentary|final)<\|message\|>"
    r"(?P<text>.*?)(?:<\|end\|>|<\|return\|>|\Z)",
    re.DOTALL,
)


def move_out_of_content(message: dict[str, Any], thinking: ReasoningFormat, prompt_opens: bool) -> dict[str, Any]:
    """Returns an assistant's message with the reasoning that its content begins with in `reasoning_content`.

    Where the generation prompt opens the reasoning, an answer that was kept as it came has only the closing mark.
    """
    content, given = message["content"].lstrip(), message.get("reasoning_content", "")
    if content.startswith("<|channel|>"):
        reasoning, content = _split_harmony(content)
    elif content.startswith(thinking.opening) or (prompt_opens and not given and thinking.closing in content):
        reasoning, _, content = content.removeprefix(thinking.opening).partition(thinking.closing)
    else:
        return message
    reasoning = reasoning.strip()
    if given and given.strip() != reasoning:
        reasoning = f"{given}\n\n{reasoning}".rstrip()
    return {**message, "reasoning_content": reasoning, "content": content.lstrip()}


def _split_harmony(text: str) -> tuple[str, str]:
    """Returns the analysis messages of a gpt-oss answer, and all the rest of it."""
    reasoning: list[str] = []
    content: list[str] = []
    at = 0
    while message := _HARMONY_MESSAGE.match(text, at):
        (reasoning if message["channel"] == "analysis" else content).append(message["text"])
        at = message.end()
    return "\n\n".join(reasoning), "\n\n".join(filter(None, [*content, text[at:]]))


def nearest_effort(effort: object, is_accepted: Callable[[str], bool]) -> object:
    """Returns the nearest effort that a template accepts. Qwen3.8, for one, has `xhigh` and no `high`.

    Of two that are as near, the one further from `medium` is taken. An unknown name is left for the template to refuse.
    """
    if effort not in _EFFORTS:
        return effort
    wanted, medium = _EFFORTS.index(effort), _EFFORTS.index("medium")
    levels = sorted(range(len(_EFFORTS)), key=lambda level: (abs(level - wanted), -abs(level - medium)))
    return next((_EFFORTS[level] for level in levels if is_accepted(_EFFORTS[level])), effort)
