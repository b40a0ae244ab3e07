"""Holds an answer to a grammar, by forbidding the tokens that would leave it."""

from collections.abc import Callable, Sequence, Set
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tightfit.errors import TightfitError
from tightfit.sizes import MB
from tightfit.text.llguidance_bindings import SPECIAL, NativeMatcher, TokenTrie
from tightfit.text.tokenizer import Tokenizer

# Resident bytes, a little above what llguidance 1.9 takes at the limits in `allowance` and `matcher`.
_LIBRARY, _PER_VOCABULARY_ENTRY, _COMPILING = 7 * MB, 240, 12 * MB
MATCHER_BYTES, MATCHER_TOKEN_BYTES = 4 * MB, 250
"""For each guided answer that is under way, and for each of its tokens."""


def grammar_bytes(vocabulary: int) -> int:
    """The most that grammars take, but for their guides."""
    return _LIBRARY + _PER_VOCABULARY_ENTRY * vocabulary + _COMPILING


class GrammarMatcher:
    def __init__(self, matcher: NativeMatcher, stop_ids: Set[int]) -> None:
        self._matcher, self._stop_ids = matcher, sorted(stop_ids)

    def apply_mask(self, logits: NDArray[np.float32]) -> None:
        """Sets forbidden tokens to -inf in `logits`, [vocabulary]. A stop is allowed where the answer is complete."""
        allowed = self._matcher.allowed()
        allowed, complete = allowed[:-1], allowed[-1]
        allowed[self._stop_ids] = complete
        if not allowed.any():
            raise TightfitError("The schema cannot be enforced: no token of this model can continue the answer.")
        np.putmask(logits[: len(allowed)], ~allowed[: len(logits)], -np.inf)
        logits[len(allowed) :] = -np.inf

    def accept_token(self, id: int) -> None:
        if id not in self._stop_ids:
            self._matcher.consume(id)


class GrammarCompiler:
    """Compiles grammars for one model. Its tokens are indexed when the first is needed."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary

    def compile(self, lark: str, stop_ids: Set[int], prefix: Sequence[int] = ()) -> Callable[[], GrammarMatcher]:
        """Refuses a bad grammar now. Each guide compiles it again, so that a request that waits holds only text.

        `prefix` is the start of the answer, where the prompt already holds it.
        """
        if not (stop_ids := {id for id in stop_ids if 0 <= id < self._vocabulary}):
            raise TightfitError("A schema cannot be enforced on a model that has no token to end an answer.")
        try:
            lark.encode()
        except UnicodeEncodeError as error:
            raise TightfitError("The schema is not valid UTF-8 text.") from error
        trie = self._trie
        NativeMatcher(trie, lark).allowed()

        def new_guide() -> GrammarMatcher:
            guide = GrammarMatcher(NativeMatcher(trie, lark), stop_ids)
            for id in prefix:
                guide.accept_token(id)
            return guide

        if prefix:
            try:
                new_guide()
            except TightfitError as error:
                raise TightfitError(
                    "The assistant's last message is not the start of what the schema allows."
                ) from error
        return new_guide

    @cached_property
    def _trie(self) -> TokenTrie:
        controls = set(self._tokenizer.special_tokens.values())

        def spell(id: int) -> bytes:
            data = self._tokenizer.token_bytes(id)
            return SPECIAL + data if id in controls else b"" if SPECIAL in data else data

        return TokenTrie(map(spell, range(self._vocabulary)))
