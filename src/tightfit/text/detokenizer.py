"""The incremental detokenizer. It never emits half a character, or what may be the start of a stop string."""

import codecs
from collections.abc import Sequence

from tightfit.text.stop_strings import StopMatcher
from tightfit.text.tokenizer import Tokenizer

CONTEXT_TOKENS = 4
"""How many tokens at a prompt's end can affect the text that follows, since a character has at most four bytes."""


class Detokenizer:
    """An incremental detokenizer. It works on bytes, since one character may span several tokens."""

    def __init__(self, tokenizer: Tokenizer | None, stops: Sequence[str], before: Sequence[int] = ()) -> None:
        """`before` is the prompt that the output continues. Without a tokenizer, the output text is empty."""
        self._tokenizer = tokenizer
        self._stop_matcher = StopMatcher(stops)
        self._utf8_decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._at_start = True
        for id in before[-CONTEXT_TOKENS:]:
            self._decode(id)

    @property
    def stopped(self) -> bool:
        """Whether a stop string has matched."""
        return self._stop_matcher.stopped

    @property
    def stop_string(self) -> str | None:
        return self._stop_matcher.stop_string

    @property
    def has_pending_text(self) -> bool:
        """Whether part of a character, or the possible start of a stop string, is being held back."""
        undecoded, _ = self._utf8_decoder.getstate()
        return bool(undecoded or self._stop_matcher.pending)

    def add(self, id: int) -> str:
        """Consumes one token, and returns the new text that is safe to emit."""
        if self._tokenizer and id in self._tokenizer.hidden_ids:
            return self._stop_matcher.add_hidden_token(self._tokenizer.token_bytes(id).decode())
        return self._stop_matcher.add(self._decode(id))

    def finish(self) -> str:
        """Returns the text that was held back, now that no token will follow."""
        rest = self._utf8_decoder.decode(b"", final=True)
        return self._stop_matcher.add(rest, final=True)

    def _decode(self, id: int) -> str:
        """Returns the characters that this token completes."""
        if self._tokenizer is None or id in self._tokenizer.hidden_ids:
            return ""
        data = self._tokenizer.token_bytes(id)
        if data and self._at_start:
            self._at_start = False
            data = self._tokenizer.first_token_bytes(id)
        return self._utf8_decoder.decode(data)
