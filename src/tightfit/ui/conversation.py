"""A conversation is kept by its page alone, as the very HTML that shows it.

Paragraphs are left open, as HTML allows. A growing answer then only appends, and Gradio sends just the new part.
"""

import html
import re

_PARAGRAPH = re.compile(r'<p class="(user|assistant)">([^<]*)')


def paragraphs(**words_by_role: str) -> str:
    return "".join(f'<p class="{role}">{html.escape(words, False)}' for role, words in words_by_role.items() if words)


def messages(shown: str) -> int:
    """How many the user has sent."""
    return shown.count('<p class="user">')


def turns(shown: str) -> list[tuple[str, str]]:
    """Without reasoning. An answer that was stopped before its first word is empty, so that the roles alternate."""
    found: list[tuple[str, str]] = []
    for role, words in _PARAGRAPH.findall(shown):
        if role == "user":
            found += [(role, html.unescape(words)), ("assistant", "")]
        elif found:
            found[-1] = role, html.unescape(words)
    return found
