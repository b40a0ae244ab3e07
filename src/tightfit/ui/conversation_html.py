"""Converts a conversation to HTML and back. The server stores none: the page's HTML is its only copy.

Paragraphs are left open, as HTML allows. A growing answer then only appends, and Gradio sends just the new part.
"""

import html
import re

_PARAGRAPH = re.compile(r'<p class="(user|reasoning|assistant)">([^<]*)')
_TURN_START = '<p class="user">'
_MAX_DROPPED_CHARACTERS = 30_000  # the page sends its HTML with each message, and a request's body has a limit


def paragraphs(*, user: str, reasoning: str = "", assistant: str = "") -> str:
    """Returns the HTML of one exchange, with a paragraph for each of its texts that is not empty."""
    texts = {"user": user, "reasoning": reasoning, "assistant": assistant}
    return "".join(_paragraph(kind, text) for kind, text in texts.items() if text)


def notice(text: str) -> str:
    """Returns the HTML of a remark for the user, which the model is never given."""
    return _paragraph("notice", text)


def drop_turns(history_html: str, turns: int) -> str:
    """Marks the oldest turns that `parse_history` still returns as dropped. Only the latest such text stays in view."""
    earlier, *live_turns = history_html.split(_TURN_START)
    dropped = _PARAGRAPH.sub(r'<p class="\1 dropped">\2', _TURN_START.join([earlier, *live_turns[:turns]]))
    _, paragraph_start, visible = dropped[-_MAX_DROPPED_CHARACTERS:].partition("<p ")
    return _TURN_START.join([paragraph_start + visible, *live_turns[turns:]])


def parse_history(history_html: str) -> list[dict[str, str]]:
    """Returns the conversation as chat messages, with each answer's reasoning apart in `reasoning_content`.

    An answer that was stopped before its first word becomes an empty message, so that the roles alternate.
    """
    messages: list[dict[str, str]] = []
    for kind, escaped_text in _PARAGRAPH.findall(history_html):
        text = html.unescape(escaped_text)
        if kind == "user":
            messages.append({"role": "user", "content": text})
            messages.append({"role": "assistant", "content": ""})
        elif messages:
            field = "reasoning_content" if kind == "reasoning" else "content"
            messages[-1][field] = text
    return messages


def _paragraph(kind: str, text: str) -> str:
    return f'<p class="{kind}">{html.escape(text, quote=False)}'
