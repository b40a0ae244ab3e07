"""Renders Markdown for a terminal while it streams.

Text is written once, and never erased or moved. So nothing flickers, and an answer may be taller than the window.
A marker is held back only until it is clear what it means. A line of code is shown as it comes, and is written over in
colour when it ends. The result does not depend on how the text was cut into pieces.

rich's Markdown would parse and draw the whole answer again for each token, and takes several times the memory.
"""

import re
from collections.abc import Callable

from tightfit.cli.terminal_text import BOLD, CYAN, DIM, ITALIC, styled, without_controls

Highlight = Callable[[str], str]
"""Returns the next line of a block of code, with colours."""

_MAX_HELD_CHARACTERS = 200
_MAX_CODE_LINE_CHARACTERS = 1000  # a longer line is not highlighted
_RULE_COLUMNS = 40

# A line's start is held for as long as it matches this.
_UNDECIDED_START = re.compile(r"[ \t]*(?:[-*+_#> ]*|`{1,2}|~{1,2}|`{3,}[^`]*|~{3,}.*)")
_OPENING_FENCE = re.compile(r"[ \t]*(?P<marks>`{3,}(?=[^`]*$)|~{3,})[ \t]*(?P<language>[\w+#-]*).*")
_RULE = re.compile(r" {0,3}([-*_])(?: *\1){2,} *")
_BLOCK_MARKER = re.compile(r"(?P<indent>[ \t]*)(?:(?P<heading>#{1,6})|(?P<bullet>[-*+])|>) ")

_INLINE_MARKER = re.compile(r"`+|\*+|\\[*`]?")
_CODE_SPAN = re.compile(rf"(`+)(?!`)(.{{1,{_MAX_HELD_CHARACTERS}}}?)(?<!`)\1(?!`)")
_EMPHASIS = re.compile(rf"(\*{{1,3}})(?![\s*])(.{{1,{_MAX_HELD_CHARACTERS}}}?)(?<![\s*])\1(?![A-Za-z0-9*])")
_EMPHASIS_STYLES = {"*": (ITALIC,), "**": (BOLD,), "***": (BOLD, ITALIC)}
# After one of these, an asterisk multiplies or is a wildcard, as in `a*b` and `src/*`.
_OPERAND_END = re.compile(r"[A-Za-z0-9_)\]/.]")


class MarkdownStream:
    """Turns the pieces of one answer into the text for a terminal that is `columns` wide."""

    def __init__(self, *, columns: int, highlighter: Callable[[str], Highlight | None] | None) -> None:
        """`highlighter` is given the language of each block of code."""
        self._columns = columns
        self._highlighter = highlighter
        self._line_start = ""
        self._prose: _ProseLine | None = None
        self._code: _CodeBlock | None = None

    def feed(self, text: str) -> str:
        """Returns what can be shown now."""
        *lines, unfinished = without_controls(text).split("\n")
        ended = [f"{self._add(line)}{self.finish()}\n" for line in lines]
        return "".join(ended) + self._add(unfinished)

    def finish(self) -> str:
        """Ends the line, and returns what was held back of it."""
        if self._code:
            shown = self._code.end_line()
            if self._code.is_closed:
                self._code = None
            return shown
        shown = ""
        if self._prose is None:
            line, self._line_start = self._line_start, ""
            if fence := _OPENING_FENCE.fullmatch(line):
                highlight = self._highlighter(fence["language"].lower()) if self._highlighter else None
                self._code = _CodeBlock(fence["marks"], highlight, columns=self._columns)
                return styled(line, DIM)
            if _RULE.fullmatch(line):
                return styled("─" * min(_RULE_COLUMNS, self._columns), DIM)
            self._prose, shown = _begin_prose(line)
        shown += self._prose.add("", is_last=True)
        self._prose = None
        return shown

    def _add(self, text: str) -> str:
        """Adds text that has no line break."""
        if self._code:
            return self._code.add(text)
        if self._prose:
            return self._prose.add(text)
        line = self._line_start + text
        if len(line) <= _MAX_HELD_CHARACTERS and _UNDECIDED_START.fullmatch(line):
            self._line_start = line
            return ""
        self._line_start = ""
        self._prose, shown = _begin_prose(line)
        return shown


class _ProseLine:
    """Renders the emphasis and the code spans of one line. A marker that is never closed is shown as it was written.

    Underscores are left alone, since a model writes far more names like `__init__` than emphasis with them.
    """

    def __init__(self, *styles: str) -> None:
        self._styles = styles
        self._held = ""
        self._previous_character = ""

    def add(self, text: str, *, is_last: bool = False) -> str:
        self._held += text
        shown = []
        while self._held and (step := self._render_start(is_last=is_last)):
            length, rendered = step
            shown.append(rendered)
            self._previous_character = self._held[length - 1]
            self._held = self._held[length:]
        return "".join(shown)

    def _render_start(self, *, is_last: bool) -> tuple[int, str] | None:
        """Renders the start of the held text, and returns its length too. None means that it must wait for more."""
        held = self._held

        def literal(length: int) -> tuple[int, str]:
            return length, styled(held[:length], *self._styles)

        marker = _INLINE_MARKER.search(held)
        if marker is None or marker.start():
            return literal(marker.start() if marker else len(held))
        if marker.end() == len(held) and not is_last:
            return None
        if held[0] == "\\":
            return marker.end(), styled(marker[0][-1], *self._styles)
        is_code = held[0] == "`"
        if not is_code and (_OPERAND_END.match(self._previous_character) or held[marker.end() :][:1].isspace()):
            return literal(marker.end())

        span = (_CODE_SPAN if is_code else _EMPHASIS).match(held)
        if span and (is_last or span.end() < len(held)):  # the next character might have been a further marker
            if is_code:
                return span.end(), styled(span[2], *self._styles, CYAN)
            return span.end(), _ProseLine(*self._styles, *_EMPHASIS_STYLES[span[1]]).add(span[2], is_last=True)
        may_close = not is_last and len(held) <= _MAX_HELD_CHARACTERS + 2 * marker.end()
        return None if may_close else literal(marker.end())


def _begin_prose(text: str) -> tuple[_ProseLine, str]:
    """Returns the line that begins with `text`, and what can be shown of it now."""
    marker = _BLOCK_MARKER.match(text[:_MAX_HELD_CHARACTERS])
    line = _ProseLine(BOLD) if marker and marker["heading"] else _ProseLine()
    if marker is None:
        return line, line.add(text)
    prefix = marker["indent"]
    if not marker["heading"]:
        prefix += "• " if marker["bullet"] else styled("│ ", DIM)
    return line, prefix + line.add(text[marker.end() :])


class _CodeBlock:
    """The lines of a fenced block. Every character is kept, so that the code can be copied from the terminal."""

    def __init__(self, fence: str, highlight: Highlight | None, *, columns: int) -> None:
        self._closing_fence = re.compile(rf"[ \t]*{fence}+[ \t]*")
        self._highlight = highlight
        self._columns = columns
        self._line = ""
        self._shown_characters = 0
        self.is_closed = False

    def add(self, text: str) -> str:
        """Shows the line while it fits one row, to whose start a carriage return can go back. The rest waits."""
        is_shown_whole = self._shown_characters > _MAX_CODE_LINE_CHARACTERS
        if is_shown_whole:
            return text
        self._line += text
        if len(self._line) <= _MAX_CODE_LINE_CHARACTERS and _most_columns(self._line) >= self._columns:
            return ""
        unshown = self._line[self._shown_characters :]
        self._shown_characters = len(self._line)
        return unshown

    def end_line(self) -> str:
        line, self._line = self._line, ""
        self._shown_characters = 0
        if len(line) > _MAX_CODE_LINE_CHARACTERS:
            return ""
        if self._closing_fence.fullmatch(line):
            self.is_closed = True
            return "\r" + styled(line, DIM)
        return "\r" + (self._highlight(line) if self._highlight else line)


def _most_columns(text: str) -> int:
    """Returns the most that text can take of a row. A character outside ASCII may be twice as wide."""
    return len(text) + 7 * text.count("\t") + sum(not character.isascii() for character in text)
