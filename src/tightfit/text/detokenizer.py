"""Text from tokens as they come, never showing half a character or the start of a stop string."""

import codecs
from collections.abc import Sequence

from tightfit.text.stop_strings import StopMatcher
from tightfit.text.tokenizer import Tokenizer

CONTEXT_TOKENS = 4
"""How much of a prompt's end matters: a character has at most four bytes."""


class Detokenizer:
    """An incremental detokenizer. It works on bytes, since one character may span several tokens."""

    def __init__(self, tokenizer: Tokenizer | None, stops: Sequence[str], before: Sequence[int] = ()) -> None:
        """`before` is the prompt that the text continues. Without a tokenizer, the text is empty."""
        self._tokenizer, self._stops = tokenizer, StopMatcher(stops)
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._at_start = True
        for id in before[-CONTEXT_TOKENS:]:
            self._decode(id)

    @property
    def stopped(self) -> bool:
        return self._stops.met

    @property
    def holding(self) -> bool:
        undecoded, _ = self._utf8.getstate()
        return bool(undecoded or self._stops.held)

    def add(self, id: int) -> str:
        """Returns the text that is now certain."""
        if self._tokenizer and id in self._tokenizer.hidden_ids:
            return self._stops.add_hidden(self._tokenizer.token_bytes(id).decode())
        return self._stops.add(self._decode(id))

    def finish(self) -> str:
        """Returns what was held back, now that no token will follow."""
        return self._stops.add(self._utf8.decode(b"", final=True), final=True)

    def _decode(self, id: int) -> str:
        if self._tokenizer is None or id in self._tokenizer.hidden_ids:
            return ""
        data = self._tokenizer.token_bytes(id)
        if data and self._at_start:
            self._at_start = False
            data = self._tokenizer.first_token_bytes(id)
        return self._utf8.decode(data)
