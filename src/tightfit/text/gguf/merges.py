"""Byte-pair encoding's loop, and the two ways in which a file ranks pairs: by a list of merges, or by scores."""

from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterable
from heapq import heappop, heappush

import numpy as np
from numpy.typing import NDArray

from tightfit.text.gguf.vocabulary import Vocabulary

PairRank = Callable[[bytes, bytes], float | None]
"""Returns the rank of two adjacent symbols, or None if they do not merge."""


def merge_symbols(symbols: list[bytes], rank: PairRank) -> list[bytes]:
    """Merges adjacent symbols until no pair is left: the lowest rank first, and the leftmost among equals.

    `symbols` is used up. A heap keeps the time at n log n, since a word may be a whole paragraph of Chinese.
    """
    count = len(symbols)
    previous = array("i", range(-1, count))
    following = array("i", range(1, count + 1))
    pairs: list[tuple[float, int, int]] = []  # a rank, the left symbol's index, and the merged length

    def offer(left: int, right: int) -> None:
        if left >= 0 and right < count and (pair_rank := rank(symbols[left], symbols[right])) is not None:
            heappush(pairs, (pair_rank, left, len(symbols[left]) + len(symbols[right])))

    for left in range(count - 1):
        offer(left, left + 1)
    while pairs:
        _, left, length = heappop(pairs)
        right = following[left]
        if not symbols[left] or right == count or len(symbols[left]) + len(symbols[right]) != length:
            continue  # one of the two has since been merged with another
        symbols[left] += symbols[right]
        symbols[right] = b""
        after = following[right]
        following[left] = after
        previous[after] = left
        offer(previous[left], left)
        offer(left, after)
    return [symbol for symbol in symbols if symbol]


class MergeRanks:
    """Ranks a pair by its place in a list of merges.

    A merge is known by the token that it makes and the length of its left part. Sorted arrays hold those in 12 bytes
    a merge, where a dict would take over a hundred.
    """

    BYTES_PER_MERGE = 12
    SORTING_BYTES_PER_MERGE = 24

    def __init__(self, merges: Iterable[bytes], vocabulary: Vocabulary) -> None:
        """Each merge is two tokens with a space between them. One that makes no ordinary token is never used."""
        self._ids = ids = vocabulary.ordinary_ids
        keys = array("q")
        for merge in merges:
            left, _, right = merge.partition(b" ")
            if not (left and right):
                raise ValueError(f"{merge!r:.40} is not two tokens")
            keys.append(ids.get(left + right, -1) << 32 | len(left))
        order = np.argsort(keys, kind="stable")
        self._keys = np.asarray(keys)[order].data
        self._ranks = order.astype(np.int32).data

    def __call__(self, left: bytes, right: bytes) -> int | None:
        id = self._ids.get(left + right)
        if id is None:
            return None
        key = id << 32 | len(left)
        index = bisect_left(self._keys, key)
        return self._ranks[index] if index < len(self._keys) and self._keys[index] == key else None


class ScoreRanks:
    """Ranks a pair by the score of the token that it makes, as SentencePiece does. The highest score merges first."""

    def __init__(self, scores: NDArray[np.float32], vocabulary: Vocabulary) -> None:
        self._ids = vocabulary.ordinary_ids
        self._ranks = (-scores.astype(np.float32)).data

    def __call__(self, left: bytes, right: bytes) -> float | None:
        id = self._ids.get(left + right)
        return None if id is None else self._ranks[id]
