"""Converts a conversation to HTML and back. The server stores none: the page's HTML is its only copy.

Paragraphs are left open, as HTML allows. A growing answer then only appends, and Gradio sends just the new part.
"""

import html
import re

_PARAGRAPH = re.compile(r'<p class="(user|reasoning|assistant)">([^<]*)')


def paragraphs(*, user: str, reasoning: str = "", assistant: str = "") -> str:
    """Returns the HTML of one exchange, with a paragraph for each of its texts that is not empty."""
    texts = {"user": user, "reasoning": reasoning, "assistant": assistant}
    return "".join(f'<p class="{kind}">{html.escape(text, quote=False)}' for kind, text in texts.items() if text)


def count_user_messages(history_html: str) -> int:
    return history_html.count('<p class="user">')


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
