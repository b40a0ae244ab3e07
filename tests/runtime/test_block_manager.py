"""The index of hashed pages and the reference counts agree with scans over all prompts and all tables."""

import random
from os.path import commonprefix
from unittest.mock import Mock

import pytest

from tightfit.runtime.block_manager import BlockManager, CachedPrefix
from tightfit.runtime.request import SOLE_OWNER, CacheOwner, Request


def manager_of(*, can_truncate, pages=40, sequences=12):
    capacity = Mock(pages=pages, sequences=sequences, private_pages=0 if can_truncate else 2, can_truncate=can_truncate)
    capacity.idle_pages = None
    return BlockManager(Mock(capacity=capacity))


def reusable_by_the_rules(cached: Request, wanted: Request) -> int:
    if (cached.owner.cache_scope, cached.system_tokens) != (wanted.owner.cache_scope, wanted.system_tokens):
        return 0
    common = len(commonprefix([cached.tokens.tolist(), wanted.tokens.tolist()]))
    if cached.owner != wanted.owner and common < cached.prompt_tokens:
        common -= common % 64
    return min(common, cached.computed_tokens)


def longest_and_longest_whole(matches):
    """`matches` are pairs of the tokens that can be reused of a prefix, and its length."""
    longest = max((tokens for tokens, _ in matches), default=0)
    return longest, max((tokens for tokens, length in matches if tokens == length), default=0)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("can_truncate", [True, False])
def test_the_index_finds_what_a_scan_would_and_the_counts_are_those_of_the_tables(can_truncate, seed):
    draw = random.Random(seed)
    owners = [SOLE_OWNER, *(CacheOwner.new_group(scope) for scope in (b"", b"", b"", b"other"))]
    manager = manager_of(can_truncate=can_truncate)
    requests, active = {}, []
    for _ in range(400):
        prompt = [7] * draw.choice([0, 30, 64, 100, 128, 200]) + [draw.randrange(2)] * draw.choice([1, 5, 28, 90])
        request = Request(prompt, owner=draw.choice(owners), system_tokens=draw.choice([0] * 9 + [5]))
        wanted = CachedPrefix.from_request(request)
        cached = [each for sequence, each in requests.items() if sequence in manager.prefix_cache]
        found = {
            each.sequence: (min(each.shareable_tokens(wanted), each.length), each.length)
            for each in manager.prefix_cache.candidates(wanted)
        }
        scanned = [(reusable_by_the_rules(each, request), each.computed_tokens) for each in cached]
        compared = slice(1 if can_truncate else 2)
        assert longest_and_longest_whole(found.values())[compared] == longest_and_longest_whole(scanned)[compared]

        parent = max(found, key=found.get, default=None)
        request.sequence = manager.allocate(len(prompt), parent, found[parent][0] if found else 0)
        if request.sequence is not None:
            request.computed_tokens = draw.choice([len(prompt), draw.randint(1, len(prompt))])
            requests[request.sequence] = request
            active.append(request)
        while len(active) > draw.randrange(4):
            manager.cache_prefix(CachedPrefix.from_request(active.pop(0)))

        tables = manager._block_tables
        assert manager.count_pages(include_cached=True) == len({id(page) for each in tables.values() for page in each})
        active_pages = {id(page) for each in active for page in tables[each.sequence]}
        assert manager.count_pages(include_cached=False) == len(active_pages)
        assert manager.count_pages(include_cached=True) <= 40


def test_a_lookup_among_many_conversations_compares_one():
    manager = manager_of(can_truncate=True, pages=1000, sequences=200)
    for number in range(200):
        request = Request([7] * 128 + [number] * 100, owner=CacheOwner.new_group(b""), computed_tokens=228)
        request.sequence = manager.allocate(228)
        manager.cache_prefix(CachedPrefix.from_request(request))

    for ending, shared in (([150] * 110, 228), ([999] * 110, 128)):
        wanted = CachedPrefix.from_request(Request([7] * 128 + ending, owner=CacheOwner.new_group(b"")))
        assert [each.shareable_tokens(wanted) for each in manager.prefix_cache.candidates(wanted)] == [shared]


def test_the_oldest_cached_prompts_go_when_all_have_too_many_tokens():
    manager = manager_of(can_truncate=True)
    manager.max_cached_tokens = 350
    for token in range(6):
        request = Request([token] * 100, computed_tokens=100, sequence=manager.allocate(100))
        manager.cache_prefix(CachedPrefix.from_request(request))
    assert manager.prefix_cache.tokens == 300 and request.sequence in manager.prefix_cache
