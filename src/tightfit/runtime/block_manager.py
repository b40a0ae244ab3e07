"""A runner's sequences: the pages that each counts for, and the prefixes that are kept for later requests.

Pages are only counted here, by numbers that forks share, so that nothing has to be asked of a runner far away.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tightfit.kv.eviction import pages_for
from tightfit.ops import PAGE_TOKENS
from tightfit.runtime.batch import Runner
from tightfit.runtime.request import CacheOwner, Request


class CachedPrefix(NamedTuple):
    """The start of a prompt that a sequence has computed. Sampled tokens have another phase, and are never reused."""

    sequence: int
    prompt: Sequence[int]
    """The whole prompt, of which `length` tokens are computed."""
    length: int
    system: int
    owner: CacheOwner

    @classmethod
    def of(cls, request: Request) -> "CachedPrefix":
        prompt = request.tokens[: request.prompt_tokens]
        return cls(
            request.sequence, prompt, min(request.computed_tokens, len(prompt)), request.system_tokens, request.owner
        )

    def shared_with(self, other: "CachedPrefix") -> int:
        """How many of this prompt's tokens `other` may reuse, once they are computed.

        Nothing else may compare two requests' prompts. Whatever the scheduler does with a finer comparison shows in
        `cached_tokens` or in timing.
        """
        if (self.owner.cache_scope, self.system) != (other.owner.cache_scope, other.system):
            return 0
        common = common_length(self.prompt, other.prompt)
        if self.owner == other.owner or common == len(self.prompt):
            return common
        return whole_pages(common)


def shareable_marks(marks: Sequence[int], prompt_tokens: int) -> set[int]:
    """Moves a request's marks to where a copy of its state can serve other groups: a page's end, or the prompt's."""
    at_the_end = {mark for mark in marks if mark >= prompt_tokens - 1}
    return at_the_end | page_marks(marks)


def page_marks(marks: Iterable[int]) -> set[int]:
    """Returns the end of the last whole page before each mark."""
    return {whole_pages(mark) for mark in marks} - {0}


def whole_pages(tokens: int) -> int:
    return tokens - tokens % PAGE_TOKENS


def common_length(one: Sequence[int], other: Sequence[int]) -> int:
    count = min(len(one), len(other))
    differing = np.flatnonzero(np.not_equal(one[:count], other[:count]))
    return int(differing[0]) if len(differing) else count


class BlockManager:
    def __init__(self, runner: Runner) -> None:
        self._runner, self._capacity = runner, runner.capacity
        self._pages: dict[int, list[int]] = {}
        self._numbers = itertools.count()
        self.kept: dict[int, CachedPrefix] = {}
        """By sequence, the least recently used first. They give way to any request."""

    def pages(self, kept: bool) -> int:
        """In use, with or without those that only kept prefixes hold."""
        return len(self._held(self._pages if kept else self._busy()))

    def open(self, tokens: int, parent: int | None = None, length: int = 0) -> int | None:
        """A sequence with room for `tokens`, that begins as `parent`'s first `length`. None if there is no room."""
        shared = (
            []
            if parent is None
            else self._pages[parent][: max(0, length // PAGE_TOKENS - self._capacity.private_pages)]
        )
        own, busy = pages_for(tokens) - len(shared), self._busy()
        if len(busy) >= self._capacity.sequences or len(self._held(busy).union(shared)) + own > self._capacity.pages:
            return None
        if parent in self.kept and not self._capacity.can_truncate:
            self.kept[parent] = self.kept.pop(parent)
        while len(self._pages) >= self._capacity.sequences and self.kept.keys() - {parent}:
            self.free(next(each for each in self.kept if each != parent))
        if parent is not None and len(self._pages) >= self._capacity.sequences:
            sequence = self.kept.pop(parent).sequence  # there is room for no copy of it
        else:
            sequence = next(self._numbers)
        self._pages[sequence] = shared
        if parent is not None:
            if sequence != parent:
                self._runner.fork(parent, sequence)
            self._runner.truncate(sequence, length)
        self.grow(sequence, tokens)
        return sequence

    def grow(self, sequence: int, tokens: int) -> bool:
        """Says whether there is room for so many tokens."""
        pages = self._pages[sequence]
        if (missing := pages_for(tokens) - len(pages)) > 0:
            if self.pages(kept=False) + missing > self._capacity.pages:
                return False
            pages += itertools.islice(self._numbers, missing)
            while self.pages(kept=True) > self._capacity.pages:
                self.free(next(iter(self.kept)))
        return True

    def keep(self, prefix: CachedPrefix) -> None:
        """Takes over a sequence, cut back to the prefix, in place of those that it makes needless."""
        self._runner.truncate(prefix.sequence, prefix.length)
        del self._pages[prefix.sequence][pages_for(prefix.length) :]
        for other in list(self.kept.values()):
            if self._replaces(prefix, other):
                self.free(other.sequence)
        self.kept[prefix.sequence] = prefix

    def free(self, sequence: int) -> None:
        self._runner.free(sequence)
        self.kept.pop(sequence, None)
        self._pages.pop(sequence, None)

    def clear(self) -> None:
        for sequence in list(self._pages):
            self.free(sequence)

    def _replaces(self, new: CachedPrefix, old: CachedPrefix) -> bool:
        """Whether `new` holds all that `old` does, for every request that may reuse `old`.

        A shorter prompt of another group stays. If it went, its sender would learn that it begins someone else's.
        """
        if old.owner != new.owner and old.prompt != new.prompt:
            return False
        reachable = old.length <= new.length if self._capacity.can_truncate else old.length == new.length
        return reachable and old.shared_with(new) >= old.length

    def _busy(self) -> set[int]:
        return self._pages.keys() - self.kept.keys()

    def _held(self, sequences: Iterable[int]) -> set[int]:
        return set[int]().union(*(self._pages[sequence] for sequence in sequences))
