"""Structured output: holds an answer to a grammar, by masking the logits of the tokens that the grammar forbids."""

import threading
from collections.abc import Callable, Sequence, Set
from contextlib import suppress
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from tightfit.errors import TightfitError
from tightfit.sizes import MB
from tightfit.text.grammar_builder import Grammar
from tightfit.text.llguidance_bindings import SPECIAL_TOKEN_PREFIX, NativeMatcher, TokenTrie
from tightfit.text.tokenizer import Tokenizer

# Resident memory, a little above what llguidance 1.9 takes for the largest grammar that has no `GrammarExtras`.
_LIBRARY_BYTES = 7 * MB
_BYTES_PER_VOCAB_ENTRY = 240
COMPILATION_BYTES = 12 * MB
"""The peak memory of compiling a grammar."""
MATCHER_BYTES = 4 * MB
"""The memory of each running request that has a grammar."""
MATCHER_TOKEN_BYTES = 250
"""The memory that such a request adds with each generated token."""


def index_bytes(vocab_size: int) -> int:
    """Returns the memory of the library and its index of the vocabulary, which stay from the first grammar on."""
    return _LIBRARY_BYTES + _BYTES_PER_VOCAB_ENTRY * vocab_size


class GrammarMatcher:
    """One request's state in its grammar. For each token, call `apply_mask`, sample, and call `accept_token`."""

    def __init__(self, matcher: NativeMatcher, stop_ids: Set[int]) -> None:
        self._matcher = matcher
        self._stop_ids = sorted(stop_ids)
        self._prefetcher: threading.Thread | None = None
        self._next_mask: NDArray[np.bool_] | None = None

    def prefetch_mask(self) -> None:
        """Starts to compute the next mask on a thread of its own, so that the model's next step hides its time."""
        self.wait_for_prefetch()
        prefetcher = threading.Thread(target=self._compute_next_mask, name="tightfit-grammar")
        with suppress(RuntimeError):  # the process may have no more threads, and `apply_mask` then does the work
            prefetcher.start()
            self._prefetcher = prefetcher

    def wait_for_prefetch(self) -> None:
        """Returns once no other thread uses the matcher. Call it before the matcher's memory is given back."""
        if self._prefetcher:
            self._prefetcher.join()
            self._prefetcher = None

    def apply_mask(self, logits: NDArray[np.float32]) -> None:
        """Sets the forbidden tokens to -inf in `logits`, [vocab_size]. A complete answer allows the stop tokens."""
        mask = self._take_next_mask()
        if mask is None:
            mask = self._matcher.compute_mask()
        allowed = mask[:-1]
        is_complete = mask[-1]  # the trie's extra token, which stands for the end of the text
        allowed[self._stop_ids] = is_complete
        if not allowed.any():
            raise TightfitError("The schema cannot be enforced: no token of this model can continue the answer.")
        np.putmask(logits[: len(allowed)], ~allowed[: len(logits)], -np.inf)
        logits[len(allowed) :] = -np.inf

    def accept_token(self, id: int) -> None:
        """Advances the grammar past a token. It raises if the grammar forbids the token."""
        self._take_next_mask()  # which is about to be out of date
        if id not in self._stop_ids:
            self._matcher.consume_token(id)

    def _compute_next_mask(self) -> None:
        with suppress(TightfitError):  # `apply_mask` meets the same error, on the thread that can report it
            self._next_mask = self._matcher.compute_mask()

    def _take_next_mask(self) -> NDArray[np.bool_] | None:
        self.wait_for_prefetch()
        mask = self._next_mask
        self._next_mask = None
        return mask


class GrammarCompiler:
    """A compiler of Lark grammars for one model. It indexes the vocabulary when the first grammar is compiled."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size

    def compile(self, grammar: Grammar, stop_ids: Set[int], prefix: Sequence[int] = ()) -> Callable[[], GrammarMatcher]:
        """Validates a grammar now, and returns a function that creates matchers for it.

        Each matcher compiles the grammar again, so that a queued request holds only its text.
        `prefix` is the start of the answer, if the prompt already holds it.
        A large grammar is validated only by its matchers, since its memory is not borrowed until then.
        """
        stop_ids = {id for id in stop_ids if 0 <= id < self._vocab_size}
        if not stop_ids:
            raise TightfitError("A schema cannot be enforced on a model that has no token to end an answer.")
        try:
            grammar.lark.encode()
        except UnicodeEncodeError as error:
            raise TightfitError("The schema is not valid UTF-8 text.") from error
        trie = self._trie

        def create_matcher(*, validate: bool = False) -> GrammarMatcher:
            native_matcher = NativeMatcher(trie, grammar)
            if validate:
                native_matcher.compute_mask()  # raises if the grammar is invalid
            matcher = GrammarMatcher(native_matcher, stop_ids)
            try:
                for id in prefix:
                    matcher.accept_token(id)
            except TightfitError as error:
                raise TightfitError(
                    "The assistant's last message is not the start of what the schema allows."
                ) from error
            return matcher

        if grammar.extras.memory_bytes:
            return partial(create_matcher, validate=True)
        create_matcher(validate=True)
        return create_matcher

    @cached_property
    def _trie(self) -> TokenTrie:
        special_ids = set(self._tokenizer.special_tokens.values())

        def trie_bytes(id: int) -> bytes:
            data = self._tokenizer.token_bytes(id)
            if id in special_ids:
                return SPECIAL_TOKEN_PREFIX + data
            if SPECIAL_TOKEN_PREFIX in data:
                return b""  # valid UTF-8 never holds this byte, and llguidance would take it for the prefix
            return data

        return TokenTrie(map(trie_bytes, range(self._vocab_size)))
