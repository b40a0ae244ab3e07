"""Parsing primitives for text that is still being generated.

Each step succeeds, or raises `NeedMoreText`, or raises `ParseMismatch`. A success or a mismatch holds whatever text
comes later. After `NeedMoreText`, the caller parses again from the start once it has more.
"""

import json
import re
from typing import Any, NoReturn

from tightfit.text.partial_json import JSON_DECODER, NOTHING, parse_json_start
from tightfit.text.stop_strings import partition_at_marker

_WHITE_SPACE = re.compile(r"\s*")
_LONGEST_JSON_LITERAL = len("-Infinity")


class NeedMoreText(Exception):
    """Raised when the text so far may still turn out to match."""

    def __init__(self, partial: Any = NOTHING) -> None:
        super().__init__()
        self.partial = partial
        """The beginning of what the step will return if it succeeds. Later text only adds to the end of it."""

    def within_object(self, members: dict[str, Any], key: str | None) -> "NeedMoreText":
        """Returns the error of the object that has these `members`, and in which the value of `key` was being read."""
        return NeedMoreText(members if key is None or self.partial is NOTHING else members | {key: self.partial})


class ParseMismatch(Exception):
    """Raised when the text cannot match, whatever follows."""


class TextCursor:
    """An offset into a partial text, with methods that parse from there and advance it."""

    def __init__(self, text: str, final: bool) -> None:
        """`final` says that no more text will come, so that running out of text is a mismatch."""
        self._text = text
        self._final = final
        self.offset = 0

    def expect(self, literal: str) -> None:
        """Consumes `literal`. Any white space may stand before and between its words, since models are careless."""
        for word in literal.split():
            self._skip_white_space()
            ahead = self._text[self.offset : self.offset + len(word)]
            if ahead != word:
                self._fail(ran_out=word.startswith(ahead))
            self.offset += len(word)

    def accept(self, literal: str) -> bool:
        """Consumes `literal` if it comes next, and returns whether it did."""
        start = self.offset
        try:
            self.expect(literal)
        except ParseMismatch:
            self.offset = start
            return False
        return True

    def expect_end(self) -> None:
        """Succeeds once the text is final, if only white space is left of it."""
        self._skip_white_space()
        at_end = self.offset == len(self._text)
        if not (at_end and self._final):
            self._fail(ran_out=at_end)

    def read_word(self, pattern: re.Pattern[str]) -> str:
        """Consumes and returns a match of `pattern`. Another character must follow, to show that the word is whole."""
        self._skip_white_space()
        match = pattern.match(self._text, self.offset)
        if not match:
            self._fail(ran_out=self.offset == len(self._text))
        if match.end() == len(self._text):
            self._fail(ran_out=True)
        self.offset = match.end()
        return match[0]

    def read_until(self, marker: str) -> str:
        """Returns the text up to the next `marker`, and consumes both."""
        end = self._text.find(marker, self.offset)
        if end < 0:
            certain, _, _ = partition_at_marker(self._text[self.offset :], [marker])
            self._fail(ran_out=True, partial=certain)
        text = self._text[self.offset : end]
        self.offset = end + len(marker)
        return text

    def read_json(self) -> Any:
        """Consumes and returns one JSON value."""
        self._skip_white_space()
        try:
            value, self.offset = JSON_DECODER.raw_decode(self._text, self.offset)
        except json.JSONDecodeError as error:
            inside_string = error.msg.startswith("Unterminated")
            near_end = error.pos + _LONGEST_JSON_LITERAL >= len(self._text)  # `tru` may still become `true`
            self._fail(ran_out=inside_string or near_end, partial=parse_json_start(self._text, self.offset))
        except (ValueError, RecursionError):  # too many digits, or too many levels
            self._fail(ran_out=False)
        return value

    def _skip_white_space(self) -> None:
        if space := _WHITE_SPACE.match(self._text, self.offset):
            self.offset = space.end()

    def _fail(self, ran_out: bool, partial: Any = NOTHING) -> NoReturn:
        """`ran_out` says that the step failed only because the text ended."""
        if ran_out and not self._final:
            raise NeedMoreText(partial)
        raise ParseMismatch
