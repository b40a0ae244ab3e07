"""The block manager, which allocates KV cache pages to sequences, and its prefix cache.

A page is what vLLM calls a block: the keys and values of `PAGE_TOKENS` tokens. The runner owns the pages' memory. Here
they are only counted, with a reference count each, so the scheduler never has to ask a remote runner what is free.
"""

import itertools
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from tightfit.kv.eviction import pages_for
from tightfit.ops import PAGE_TOKENS
from tightfit.runtime.batch import Runner
from tightfit.runtime.page_hashes import common_pages
from tightfit.runtime.request import CacheOwner, Request

Key = TypeVar("Key")

MAX_CACHED_TOKENS = 1 << 20
"""The most tokens that the prefix cache's prompts may have together, at any budget."""


class CachedPrefix(NamedTuple):
    """The start of a prompt that a sequence has computed.

    Sampled tokens are never reused: the decode kernels computed them, and a later prompt would get prefill's bits.
    """

    sequence: int
    tokens: Sequence[int]
    """The whole prompt, and perhaps sampled tokens after it."""
    prompt_tokens: int
    page_hashes: Sequence[bytes]
    """Those of the whole prompt. They also cover its cache scope and the length of its system prompt."""
    length: int
    """How many of the prompt's tokens are computed."""
    owner: CacheOwner

    @classmethod
    def from_request(cls, request: Request) -> "CachedPrefix":
        """Returns the part of a request's prompt that is computed so far."""
        return cls(
            sequence=request.sequence,
            tokens=request.tokens,
            prompt_tokens=request.prompt_tokens,
            page_hashes=request.page_hashes,
            length=min(request.computed_tokens, request.prompt_tokens),
            owner=request.owner,
        )

    @property
    def computed_hashes(self) -> Sequence[bytes]:
        """The `page_hashes` up to the last whole page that is computed."""
        return self.page_hashes[: self.length // PAGE_TOKENS + 1]

    def shareable_tokens(self, other: "CachedPrefix") -> int:
        """Returns how many of this prompt's tokens `other` may reuse, once they are computed.

        This must be the only comparison of two requests' prompts that is finer than whole pages. Whatever the scheduler
        did with another would show in `cached_tokens` or in timing, and so leak one client's prompt to another.
        """
        pages = common_pages(self.page_hashes, other.page_hashes)
        if pages < 0:
            return 0
        start = pages * PAGE_TOKENS
        next_page = slice(start, min(start + PAGE_TOKENS, self.prompt_tokens, other.prompt_tokens))
        common = start + common_prefix_length(self.tokens[next_page], other.tokens[next_page])
        if self.owner == other.owner or common == self.prompt_tokens:
            return common
        return start


class PrefixCache:
    """The prompts whose sequences are kept for later requests, indexed by the hashes of their pages."""

    def __init__(self, *, can_truncate: bool) -> None:
        """If the KV cache `can_truncate`, a cached prefix also serves every shorter one."""
        self._can_truncate = can_truncate
        self._prefixes: OrderedDict[int, CachedPrefix] = OrderedDict()  # by sequence, the least recently used first

        # These list sequences: under each of their `computed_hashes`, under the last of those, and under their owner.
        self._by_page: dict[bytes, list[int]] = {}
        self._by_last_page: dict[bytes, list[int]] = {}
        self._by_owner: dict[CacheOwner, list[int]] = {}

    def __contains__(self, sequence: int) -> bool:
        return sequence in self._prefixes

    def __len__(self) -> int:
        return len(self._prefixes)

    @property
    def tokens(self) -> int:
        """The lengths of its prompts, added up."""
        return sum(prefix.prompt_tokens for prefix in self._prefixes.values())

    def add(self, prefix: CachedPrefix) -> None:
        self._prefixes[prefix.sequence] = prefix._replace(tokens=prefix.tokens[: prefix.prompt_tokens])
        hashes = prefix.computed_hashes
        for page_hash in hashes:
            self._by_page.setdefault(page_hash, []).append(prefix.sequence)
        self._by_last_page.setdefault(hashes[-1], []).append(prefix.sequence)
        self._by_owner.setdefault(prefix.owner, []).append(prefix.sequence)

    def remove(self, sequence: int) -> None:
        prefix = self._prefixes.pop(sequence)
        hashes = prefix.computed_hashes
        for page_hash in hashes:
            _unlist(self._by_page, page_hash, sequence)
        _unlist(self._by_last_page, hashes[-1], sequence)
        _unlist(self._by_owner, prefix.owner, sequence)

    def touch(self, sequence: int) -> None:
        """Makes a cached sequence the most recently used."""
        self._prefixes.move_to_end(sequence)

    def least_recently_used(self, *, excluding: int | None = None) -> int | None:
        """Returns the sequence to evict next, or None if there is none."""
        return next((sequence for sequence in self._prefixes if sequence != excluding), None)

    def candidates(self, wanted: CachedPrefix) -> list[CachedPrefix]:
        """Returns a few cached prefixes, which include one that shares the most with a prompt, and its best snapshot.

        Any holder of the prompt's last cached page has all of its whole pages. More can come only from a holder that
        has the same owner, or that ends in the next page. A snapshot may also end in any earlier page.
        """
        hashes = wanted.page_hashes
        known = bisect_left(hashes, True, key=lambda page_hash: page_hash not in self._by_page)
        if not known:
            return []
        holders = self._by_page[hashes[known - 1]]
        own_holders = set(self._by_owner.get(wanted.owner, ())).intersection(holders)
        last_pages = hashes[known - 1 : known] if self._can_truncate else hashes[:known]
        sequences = {holders[0], *own_holders, *self._ending_after(last_pages)}
        return [self._prefixes[sequence] for sequence in sorted(sequences)]

    def superseded_by(self, new: CachedPrefix) -> list[int]:
        """Returns the cached sequences that are of no more use once `new` is cached."""
        sequences = self._ending_after(new.computed_hashes)
        return [sequence for sequence in sequences if self._supersedes(new, self._prefixes[sequence])]

    def unrelated_to(self, prefix: CachedPrefix) -> list[int]:
        """Returns the sequences whose whole pages do not all begin `prefix`, the least recently used first."""
        related = set(self._ending_after(prefix.computed_hashes))
        return [sequence for sequence in self._prefixes if sequence not in related]

    def _ending_after(self, page_hashes: Iterable[bytes]) -> list[int]:
        """Returns the sequences whose last whole page is one of these."""
        return [sequence for page_hash in page_hashes for sequence in self._by_last_page.get(page_hash, ())]

    def _supersedes(self, new: CachedPrefix, old: CachedPrefix) -> bool:
        """Whether `new` holds all that `old` does, for every request that may reuse `old`.

        A shorter prompt of another group stays. If it went, its sender would learn that it begins someone else's.
        """
        shareable = old.shareable_tokens(new)
        is_same_prompt = shareable == old.prompt_tokens == new.prompt_tokens
        if old.owner != new.owner and not is_same_prompt:
            return False
        is_reachable = old.length <= new.length if self._can_truncate else old.length == new.length
        return is_reachable and shareable >= old.length


@dataclass(slots=True)
class _Page:
    """How many block tables have a page: in all, and those of active sequences."""

    references: int = 0
    active_references: int = 0


class BlockManager:
    """Allocates a runner's sequences and KV cache pages.

    A sequence is either active, when a request runs on it, or in the prefix cache. Cached sequences are evicted
    whenever an active one needs their pages, so only active ones can make an allocation fail.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._capacity = runner.capacity
        self._block_tables: dict[int, list[_Page]] = {}  # by sequence
        self._unused_sequences = itertools.count()
        self._used_pages = 0
        self._active_pages = 0
        self.max_cached_tokens = MAX_CACHED_TOKENS
        """The most tokens in all cached prompts, each of which holds its own ids. The newest stays in any case."""
        self.prefix_cache = PrefixCache(can_truncate=runner.capacity.can_truncate)

    def count_pages(self, include_cached: bool) -> int:
        """Counts the pages in use, with or without those that only the prefix cache holds."""
        return self._used_pages if include_cached else self._active_pages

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
            self._drop_block_table(parent)
        else:
            sequence = next(self._unused_sequences)
        self._block_tables[sequence] = shared_pages
        self._count_references(shared_pages, total=1, active=1)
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
        if self._active_pages + missing_pages > self._capacity.pages:
            return False
        new_pages = [_Page() for _ in range(missing_pages)]
        block_table += new_pages
        self._count_references(new_pages, total=1, active=1)
        while self._used_pages > self._capacity.pages:
            victim = self.prefix_cache.least_recently_used()
            assert victim is not None  # since the active sequences fit
            self.free(victim)
        return True

    def cache_prefix(self, prefix: CachedPrefix) -> None:
        """Truncates a sequence to `prefix` and moves it to the prefix cache, in place of those that it supersedes."""
        self._runner.truncate(prefix.sequence, prefix.length)
        block_table = self._block_tables[prefix.sequence]
        kept_pages = pages_for(prefix.length)
        self._count_references(block_table[kept_pages:], total=-1, active=-1)
        del block_table[kept_pages:]
        for sequence in self.prefix_cache.superseded_by(prefix):
            self.free(sequence)
        self._count_references(block_table, total=0, active=-1)
        while self.prefix_cache and self.prefix_cache.tokens + prefix.prompt_tokens > self.max_cached_tokens:
            victim = self.prefix_cache.least_recently_used()
            assert victim is not None
            self.free(victim)
        self.prefix_cache.add(prefix)
        self._evict_idle_pages(keep=prefix)

    def free(self, sequence: int) -> None:
        self._runner.free(sequence)
        if sequence in self._block_tables:
            self._drop_block_table(sequence)

    def evict_cached(self, *, keep: int) -> None:
        """Frees the cached prefixes, but for the `keep` that were used last."""
        while len(self.prefix_cache) > keep:
            victim = self.prefix_cache.least_recently_used()
            assert victim is not None
            self.free(victim)

    def clear(self) -> None:
        """Frees every sequence, active or cached. It trusts no count, since an interrupt may have left one wrong."""
        for sequence in self._block_tables:
            self._runner.free(sequence)
        self._block_tables = {}
        self._used_pages = 0
        self._active_pages = 0
        self.prefix_cache = PrefixCache(can_truncate=self._capacity.can_truncate)

    def _drop_block_table(self, sequence: int) -> None:
        is_cached = sequence in self.prefix_cache
        if is_cached:
            self.prefix_cache.remove(sequence)
        self._count_references(self._block_tables.pop(sequence), total=-1, active=0 if is_cached else -1)

    def _count_references(self, pages: Iterable[_Page], *, total: int, active: int) -> None:
        """Adds to the reference counts of some pages, and keeps the numbers of used and active pages up to date."""
        for page in pages:
            self._used_pages += bool(page.references + total) - bool(page.references)
            self._active_pages += bool(page.active_references + active) - bool(page.active_references)
            page.references += total
            page.active_references += active

    def _shareable_pages(self, parent: int, length: int) -> list[_Page]:
        """Returns the pages that a fork of the first `length` tokens of `parent` goes on sharing with it."""
        count = max(0, length // PAGE_TOKENS - self._capacity.private_pages)
        return self._block_tables[parent][:count]

    def _can_allocate(self, tokens: int, shared_pages: Sequence[_Page]) -> bool:
        active_sequences = len(self._block_tables) - len(self.prefix_cache)
        if active_sequences >= self._capacity.sequences:
            return False
        # A sequence that shares a page shares all those before it, so the active pages come first.
        already_active = bisect_left(shared_pages, True, key=lambda page: not page.active_references)
        return self._active_pages + pages_for(tokens) - already_active <= self._capacity.pages

    def _evict_for_new_sequence(self, parent: int | None) -> None:
        """Evicts cached sequences until one more fits, or only `parent` is left."""
        while not self._has_free_sequence():
            victim = self.prefix_cache.least_recently_used(excluding=parent)
            if victim is None:
                return
            self.free(victim)

    def _evict_idle_pages(self, *, keep: CachedPrefix) -> None:
        """Evicts the oldest prefixes while the cache holds more than `idle_pages`.

        The newest stays whatever its size, and so do those that begin it, since a chat's next turn needs one of them.
        """
        idle_pages = self._capacity.idle_pages
        if idle_pages is None or self._used_pages - self._active_pages <= idle_pages:
            return
        for sequence in self.prefix_cache.unrelated_to(keep):
            self.free(sequence)
            if self._used_pages - self._active_pages <= idle_pages:
                return

    def _has_free_sequence(self) -> bool:
        return len(self._block_tables) < self._capacity.sequences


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


def _unlist(index: dict[Key, list[int]], key: Key, sequence: int) -> None:
    index[key].remove(sequence)
    if not index[key]:
        del index[key]
