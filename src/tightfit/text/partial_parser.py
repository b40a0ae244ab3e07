"""Parsing of text that is still arriving. What is decided about a part stays true of the whole."""

import json
import re
from typing import Any, NoReturn


class Unfinished(Exception):
    """Only more text can tell."""


class Mismatch(Exception):
    """No more text could make it match."""


_SPACE = re.compile(r"\s*")
_JSON = json.JSONDecoder(strict=False)  # models put real line breaks in strings
_LONGEST_ATOM = len("-Infinity")


class Cursor:
    def __init__(self, text: str, final: bool) -> None:
        self._text, self._final = text, final
        self.at = 0

    def expect(self, literal: str) -> None:
        """Models are careless of white space, so any may stand before and between the words."""
        for word in literal.split():
            self._skip_space()
            ahead = self._text[self.at : self.at + len(word)]
            if ahead != word:
                self._fail(at_end=word.startswith(ahead))
            self.at += len(word)

    def accept(self, literal: str) -> bool:
        start = self.at
        try:
            self.expect(literal)
        except Mismatch:
            self.at = start
            return False
        return True

    def expect_end(self) -> None:
        """Succeeds once the text is final, if only white space is left of it."""
        self._skip_space()
        if self.at < len(self._text) or not self._final:
            self._fail(at_end=self.at == len(self._text))

    def word(self, pattern: re.Pattern[str]) -> str:
        self._skip_space()
        match = pattern.match(self._text, self.at)
        if not match or match.end() == len(self._text):
            self._fail(at_end=(match.end() if match else self.at) == len(self._text))
        self.at = match.end()
        return match[0]

    def until(self, mark: str) -> str:
        if (end := self._text.find(mark, self.at)) < 0:
            self._fail(at_end=True)
        text, self.at = self._text[self.at : end], end + len(mark)
        return text

    def json(self) -> Any:
        self._skip_space()
        try:
            value, self.at = _JSON.raw_decode(self._text, self.at)
        except json.JSONDecodeError as error:
            self._fail(at_end=error.msg.startswith("Unterminated") or error.pos + _LONGEST_ATOM >= len(self._text))
        except (ValueError, RecursionError):  # too many digits, or too many levels
            self._fail(at_end=False)
        return value

    def _skip_space(self) -> None:
        self.at = space.end() if (space := _SPACE.match(self._text, self.at)) else self.at

    def _fail(self, at_end: bool) -> NoReturn:
        raise Unfinished if at_end and not self._final else Mismatch
