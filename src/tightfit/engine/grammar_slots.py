"""Borrows the memory that grammars take, for as long as they are compiled and followed."""

from collections.abc import Iterator
from contextlib import contextmanager

from tightfit.errors import TightfitError
from tightfit.memory.loans import MemoryLoans
from tightfit.platform import process
from tightfit.runtime.request import Request
from tightfit.sizes import format_size, round_up
from tightfit.text.structured_output import COMPILATION_BYTES, MATCHER_BYTES, MATCHER_TOKEN_BYTES, index_bytes

_STEP_TOKENS = 512  # a matcher's loan grows by this many at a time

GRAMMAR_SLOT_BYTES = MATCHER_BYTES + 4096 * MATCHER_TOKEN_BYTES
"""The reserve for each request that follows a grammar. Shorter answers leave some of theirs to longer ones."""


def slots_for_grammar(extra_bytes: int) -> int:
    """Returns the `count` of slots that a grammar needs. What a large one takes more comes from those of others."""
    return 1 + -(-extra_bytes // GRAMMAR_SLOT_BYTES)


class GrammarSlots:
    """Decides which requests may follow a grammar now. It is used between steps, under the engine's lock.

    A matcher grows with its answer, so those under way could use up the memory before any has ended. The oldest
    therefore has a reserve for a whole context, and never waits. The others share the rest.
    """

    def __init__(self, loans: MemoryLoans, *, count: int, max_running: int, vocab_size: int) -> None:
        """The plan must have the reserve of `MemoryPlanner.with_grammars(count)`."""
        self.count = count
        self.max_running = max_running
        self._vocab_size = vocab_size
        self._loan = loans.borrow(0)
        self._index_bytes = 0  # from the first grammar on, since the library cannot be unloaded
        self._compilations = 0
        self._matcher_bytes: dict[Request, int] = {}  # the oldest first
        self._extra_bytes: dict[Request, int] = {}  # the part of those that is for a large grammar

    def hold_index(self) -> None:
        """Borrows for the library and its index of the vocabulary, for good."""
        self._index_bytes = index_bytes(self._vocab_size)
        self._resize_loan()

    @contextmanager
    def compiling(self) -> Iterator[None]:
        try:
            self.begin_compilation()
            yield
        finally:
            self.end_compilation()

    def begin_compilation(self) -> None:
        """Borrows what compiling a request's grammar takes. `end_compilation` must follow, even if this fails."""
        self._compilations += 1
        self.hold_index()

    def end_compilation(self) -> None:
        self._compilations -= 1
        self._resize_loan()

    def acquire(self, request: Request, *, prefix_tokens: int = 0, extra_bytes: int = 0) -> bool:
        """Returns whether the request's matcher has the memory for another step. It keeps that until it has ended.

        `prefix_tokens` is how much of the answer the prompt holds already. `extra_bytes` is for a large grammar.
        """
        if extra_bytes and slots_for_grammar(extra_bytes) > self.count:
            raise TightfitError(f"So large a schema takes {format_size(extra_bytes)}, which the budget lacks.")
        held_bytes = self._matcher_bytes.get(request, 0)
        tokens = round_up(prefix_tokens + request.generated_tokens + 1, _STEP_TOKENS)
        size = MATCHER_BYTES + extra_bytes + min(tokens, prefix_tokens + request.max_tokens) * MATCHER_TOKEN_BYTES
        if size <= held_bytes:
            return True
        if not held_bytes and len(self._matcher_bytes) >= min(self.count, self.max_running):
            return False
        oldest = next(iter(self._matcher_bytes), request)
        shared_bytes = sum(self._matcher_bytes.values()) - self._matcher_bytes.get(oldest, 0)
        shared_bytes += self._extra_bytes.get(oldest, 0)
        if request is not oldest and shared_bytes - held_bytes + size > (self.count - 1) * GRAMMAR_SLOT_BYTES:
            return False
        self._matcher_bytes[request] = size
        self._extra_bytes[request] = extra_bytes
        self._resize_loan()
        return True

    def release_finished(self) -> None:
        """Gives back the memory of the requests that have ended, whose matchers must have been freed."""
        self._matcher_bytes = {
            request: size for request, size in self._matcher_bytes.items() if not request.finish_reason
        }
        self._extra_bytes = {request: self._extra_bytes[request] for request in self._matcher_bytes}
        self._resize_loan()

    def _resize_loan(self) -> None:
        size = self._index_bytes + sum(self._matcher_bytes.values())
        if self._compilations or self._matcher_bytes:  # a matcher may compile its grammar again at any token
            size += COMPILATION_BYTES
        if size < self._loan.size:
            process.return_freed_memory()
        if size != self._loan.size:
            self._loan.resize(size)
