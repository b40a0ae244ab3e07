"""The block manager, which allocates KV cache pages to sequences, and its prefix cache.

A page is what vLLM calls a block: the keys and values of `PAGE_TOKENS` tokens. The runner owns the pages' memory. Here
they are only counted, by ids that forks share, so the scheduler never has to ask a remote runner what is free.
"""

import itertools
from collections import OrderedDict
from collections.abc import Iterable, Sequence, ValuesView
from typing import NamedTuple

import numpy as np

from tightfit.kv.eviction import pages_for
from tightfit.ops import PAGE_TOKENS
from tightfit.runtime.batch import Runner
from tightfit.runtime.request import CacheOwner, Request


class CachedPrefix(NamedTuple):
    """The start of a prompt that a sequence has computed.

    Sampled tokens are never reused: the decode kernels computed them, and a later prompt would get prefill's bits.
    """

    sequence: int
    prompt: Sequence[int]
    """The whole prompt, of which the first `length` tokens are computed."""
    length: int
    system_tokens: int
    owner: CacheOwner

    @classmethod
    def from_request(cls, request: Request) -> "CachedPrefix":
        """Returns the part of a request's prompt that is computed so far."""
        return cls(
            sequence=request.sequence,
            prompt=request.tokens[: request.prompt_tokens],
            length=min(request.computed_tokens, request.prompt_tokens),
            system_tokens=request.system_tokens,
            owner=request.owner,
        )

    def shareable_tokens(self, other: "CachedPrefix") -> int:
        """Returns how many of this prompt's tokens `other` may reuse, once they are computed.

        This must be the only comparison of two requests' prompts. Whatever the scheduler did with a finer one would
        show in `cached_tokens` or in timing, and so leak one client's prompt to another.
        """
        if self.owner.cache_scope != other.owner.cache_scope or self.system_tokens != other.system_tokens:
            return 0
        common = common_prefix_length(self.prompt, other.prompt)
        if self.owner == other.owner or common == len(self.prompt):
            return common
        return _round_down_to_page(common)


class PrefixCache:
    """The prompts whose sequences are kept for later requests, by sequence, the least recently used first."""

    def __init__(self, *, can_truncate: bool) -> None:
        """If the KV cache `can_truncate`, a cached prefix also serves every shorter one."""
        self._can_truncate = can_truncate
        self._prefixes: OrderedDict[int, CachedPrefix] = OrderedDict()

    def __contains__(self, sequence: int) -> bool:
        return sequence in self._prefixes

    def values(self) -> ValuesView[CachedPrefix]:
        return self._prefixes.values()

    def add(self, prefix: CachedPrefix) -> None:
        self._prefixes[prefix.sequence] = prefix

    def discard(self, sequence: int) -> None:
        self._prefixes.pop(sequence, None)

    def touch(self, sequence: int) -> None:
        """Makes a cached sequence the most recently used."""
        self._prefixes.move_to_end(sequence)

    def least_recently_used(self, *, excluding: int | None = None) -> int | None:
        """Returns the sequence to evict next, or None if there is none."""
        return next((sequence for sequence in self._prefixes if sequence != excluding), None)

    def superseded_by(self, new: CachedPrefix) -> list[int]:
        """Returns the cached sequences that are of no more use once `new` is cached."""
        return [old.sequence for old in self._prefixes.values() if self._supersedes(new, old)]

    def _supersedes(self, new: CachedPrefix, old: CachedPrefix) -> bool:
        """Whether `new` holds all that `old` does, for every request that may reuse `old`.

        A shorter prompt of another group stays. If it went, its sender would learn that it begins someone else's.
        """
        if old.owner != new.owner and old.prompt != new.prompt:
            return False
        is_reachable = old.length <= new.length if self._can_truncate else old.length == new.length
        return is_reachable and old.shareable_tokens(new) >= old.length


class BlockManager:
    """Allocates a runner's sequences and KV cache pages.

    A sequence is either active, when a request runs on it, or in the prefix cache. Cached sequences are evicted
    whenever an active one needs their pages, so only active ones can make an allocation fail.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._capacity = runner.capacity
        self._block_tables: dict[int, list[int]] = {}  # each sequence's page ids
        self._unused_ids = itertools.count()  # for sequences and pages alike
        self.prefix_cache = PrefixCache(can_truncate=runner.capacity.can_truncate)

    def count_pages(self, include_cached: bool) -> int:
        """Counts the pages in use, with or without those that only the prefix cache holds."""
        return len(self._pages_of(self._block_tables if include_cached else self._active_sequences()))

    def allocate(self, tokens: int, parent: int | None = None, length: int = 0) -> int | None:
        """Allocates a sequence with pages for `tokens`, which starts as the first `length` tokens of `parent`.

        Returns None if the active sequences leave too few pages, or no free sequence.
        """
        shared_pages = [] if parent is None else self._shareable_pages(parent, length)
        if not self._can_allocate(tokens, shared_pages):
            return None
        if parent is not None and parent in self.prefix_cache and not self._capacity.can_truncate:
            self.prefix_cache.touch(parent)
        self._evict_for_new_sequence(parent)

        if parent is not None and not self._has_free_sequence():
            sequence = parent  # no copy fits, so the request takes the cached sequence itself
            self.prefix_cache.discard(parent)
        else:
            sequence = next(self._unused_ids)
        self._block_tables[sequence] = shared_pages
        if parent is not None:
            if sequence != parent:
                self._runner.fork(parent, sequence)
            self._runner.truncate(sequence, length)
        self.ensure_capacity(sequence, tokens)
        return sequence

    def ensure_capacity(self, sequence: int, tokens: int) -> bool:
        """Gives a sequence pages for `tokens` in all, and evicts cached prefixes for them. Returns whether they fit."""
        block_table = self._block_tables[sequence]
        missing_pages = pages_for(tokens) - len(block_table)
        if missing_pages <= 0:
            return True
        if self.count_pages(include_cached=False) + missing_pages > self._capacity.pages:
            return False
        block_table.extend(itertools.islice(self._unused_ids, missing_pages))
        while self.count_pages(include_cached=True) > self._capacity.pages:
            victim = self.prefix_cache.least_recently_used()
            assert victim is not None  # since the active sequences fit
            self.free(victim)
        return True

    def cache_prefix(self, prefix: CachedPrefix) -> None:
        """Truncates a sequence to `prefix` and moves it to the prefix cache, in place of those that it supersedes."""
        self._runner.truncate(prefix.sequence, prefix.length)
        del self._block_tables[prefix.sequence][pages_for(prefix.length) :]
        for sequence in self.prefix_cache.superseded_by(prefix):
            self.free(sequence)
        self.prefix_cache.add(prefix)

    def free(self, sequence: int) -> None:
        self._runner.free(sequence)
        self.prefix_cache.discard(sequence)
        self._block_tables.pop(sequence, None)

    def clear(self) -> None:
        """Frees every sequence, active or cached."""
        for sequence in list(self._block_tables):
            self.free(sequence)

    def _shareable_pages(self, parent: int, length: int) -> list[int]:
        """Returns the pages that a fork of the first `length` tokens of `parent` goes on sharing with it."""
        count = max(0, length // PAGE_TOKENS - self._capacity.private_pages)
        return self._block_tables[parent][:count]

    def _can_allocate(self, tokens: int, shared_pages: Sequence[int]) -> bool:
        active = self._active_sequences()
        if len(active) >= self._capacity.sequences:
            return False
        new_pages = pages_for(tokens) - len(shared_pages)
        return len(self._pages_of(active).union(shared_pages)) + new_pages <= self._capacity.pages

    def _evict_for_new_sequence(self, parent: int | None) -> None:
        """Evicts cached sequences until one more fits, or only `parent` is left."""
        while not self._has_free_sequence():
            victim = self.prefix_cache.least_recently_used(excluding=parent)
            if victim is None:
                return
            self.free(victim)

    def _has_free_sequence(self) -> bool:
        return len(self._block_tables) < self._capacity.sequences

    def _active_sequences(self) -> list[int]:
        return [sequence for sequence in self._block_tables if sequence not in self.prefix_cache]

    def _pages_of(self, sequences: Iterable[int]) -> set[int]:
        return set[int]().union(*(self._block_tables[sequence] for sequence in sequences))


def shareable_snapshot_lengths(lengths: Sequence[int], prompt_tokens: int) -> set[int]:
    """Moves snapshot lengths to where a snapshot can serve other groups too: a page's end, or the prompt's."""
    at_prompt_end = {length for length in lengths if length >= prompt_tokens - 1}
    return at_prompt_end | page_aligned_lengths(lengths)


def page_aligned_lengths(lengths: Iterable[int]) -> set[int]:
    """Rounds each length down to whole pages, and drops those that are shorter than a page."""
    return {_round_down_to_page(length) for length in lengths} - {0}


def common_prefix_length(one: Sequence[int], other: Sequence[int]) -> int:
    """Returns the length of the longest common prefix of two lists of tokens."""
    length = min(len(one), len(other))
    differing = np.flatnonzero(np.not_equal(one[:length], other[:length]))
    return int(differing[0]) if len(differing) else length


def _round_down_to_page(tokens: int) -> int:
    return tokens - tokens % PAGE_TOKENS
