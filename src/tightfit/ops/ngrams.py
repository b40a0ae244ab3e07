"""Hashes the n-grams that end at each token to rows of an embedding table. It runs on the host, as lookups do."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


def ngram_rows(
    tokens: Sequence[int],
    preceding: Sequence[Sequence[int]],
    *,
    multipliers: Sequence[int],
    sizes: Sequence[int],
    offsets: Sequence[int],
    eos: int,
) -> NDArray[np.int64]:
    """Returns each token's row for each head, [tokens, heads]. Each n from 2 up has an equal share of the heads.

    An n-gram does not reach back past an `eos` or past the sequence's start, and is padded with `eos` there.

    Args:
        preceding: For each token, those before it in its sequence, the latest first. Only the first few matter.
        multipliers: One for each place in the longest n-gram, the newest token's first.
        sizes: The rows that each head has.
        offsets: The first row of each head.
    """
    reach = len(multipliers) - 1
    padding = [eos] * reach
    ngrams = [[token, *before, *padding][: 1 + reach] for token, before in zip(tokens, preceding, strict=True)]
    history = np.array(ngrams, np.int64)
    hashes = history[:, 0] * multipliers[0]
    is_cut = np.zeros(len(tokens), np.bool_)
    by_length = []
    for back in range(1, reach + 1):
        earlier = history[:, back]
        is_cut |= earlier == eos
        hashes = hashes ^ np.where(is_cut, eos, earlier) * multipliers[back]
        by_length.append(hashes)
    by_head = np.stack(by_length, axis=1).repeat(len(sizes) // reach, axis=1)
    rows: NDArray[np.int64] = by_head % np.asarray(sizes, np.int64) + np.asarray(offsets, np.int64)
    return rows
