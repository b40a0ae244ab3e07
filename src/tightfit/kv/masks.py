"""Attention masks that are not causal, with rotary positions that may repeat, as plain data."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

TokenMask = NDArray[np.int32]
"""A mask as the kernels take it, [tokens, 4]: each token's rotary position, and the `prefix`, `first` and `last` by
which it sees the tokens below `prefix` and those from `first` to `last`."""


class MaskRun(NamedTuple):
    """Consecutive tokens of one sequence that have the same mask. `end` and `gap` are indices in that sequence."""

    tokens: int
    position: int
    """The rotary position of its first token. The others count on from there."""
    end: int | None = None
    """Each of its tokens sees all the tokens before this index, later ones too. None makes the run causal."""
    gap: tuple[int, int] = (0, 0)
    """The start and the stop of earlier tokens that it does not see."""


def slice_mask(mask: Sequence[MaskRun], start: int, stop: int) -> Iterator[MaskRun]:
    """Yields the runs of the tokens from `start` to `stop`, cut to fit."""
    first = 0
    for run in mask:
        skipped = max(0, start - first)
        tokens = min(run.tokens, stop - first) - skipped
        if tokens > 0:
            yield run._replace(tokens=tokens, position=run.position + skipped)
        first += run.tokens


def check_mask(mask: Sequence[MaskRun], lengths: Sequence[int]) -> None:
    """Refuses a mask that does not describe consecutive sequences of these lengths."""
    runs = iter(mask)
    for length in lengths:
        first = 0
        while first < length:
            run = next(runs, None)
            if run is None:
                raise ValueError("The mask has fewer tokens than its batch.")
            _check_run(run, first=first, length=length)
            first += run.tokens
    if next(runs, None):
        raise ValueError("The mask has more tokens than its batch.")


def token_mask(mask: Sequence[MaskRun], spans: Sequence[range]) -> TokenMask:
    """Expands the runs of a batch. `spans` has, for each of its segments, the indices in their own sequence."""
    indices = np.concatenate([np.arange(span.start, span.stop) for span in spans])
    rows = np.empty((len(indices), 4), np.int32)
    first_row = 0
    for run in mask:
        own = slice(first_row, first_row + run.tokens)
        rows[own, 0] = np.arange(run.position, run.position + run.tokens)
        rows[own, 1:3] = run.gap
        rows[own, 3] = indices[own] if run.end is None else run.end - 1
        first_row = own.stop
    return rows


def _check_run(run: MaskRun, *, first: int, length: int) -> None:
    stop = first + run.tokens
    gap_start, gap_stop = run.gap
    if not first < stop <= length or run.position < 0:
        raise ValueError(f"{run} does not lie within a sequence of {length} tokens.")
    end = stop if run.end is None else run.end
    if not (stop <= end <= length and 0 <= gap_start <= gap_stop <= first):
        raise ValueError(f"{run} must see its own tokens, and none beyond its sequence.")
