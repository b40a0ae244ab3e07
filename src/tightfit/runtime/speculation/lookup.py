"""N-gram lookup, which expects a text to go on as it did where its last few tokens occurred before."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from tightfit.runtime.speculation.calibration import Candidates
from tightfit.runtime.speculation.draft_tree import TokenPath

_WINDOW_TOKENS = 32768  # the latest tokens, in which n-grams are looked up
_MAX_VOTES = 32  # of the latest matches of each length
_MAX_CANDIDATES = 4
# A match's vote for the token that followed it, by its length. One more vote stands for all other tokens.
_VOTES = (0.2, 0.6, 1.2, 2.0, 3.0, 4.5, 7.0, 12.0)


def look_up(tokens: Sequence[int], path: TokenPath) -> Candidates:
    """Returns the likeliest tokens after a text and then `path`."""
    text = np.asarray(tokens[-_WINDOW_TOKENS:])
    last, *earlier = reversed((*tokens[-len(_VOTES) :], *path)[-len(_VOTES) :])
    match_ends = np.flatnonzero(text[:-1] == last) + 1  # the positions that follow a match
    vote_by_end = dict.fromkeys(match_ends[-_MAX_VOTES:].tolist(), _VOTES[0])
    for length, token in enumerate(earlier, start=2):
        if not len(match_ends):
            break
        match_ends = match_ends[match_ends >= length]
        match_ends = match_ends[text[match_ends - length] == token]
        vote_by_end |= dict.fromkeys(match_ends[-_MAX_VOTES:].tolist(), _VOTES[length - 1])

    votes: defaultdict[int, float] = defaultdict(float)
    for end in sorted(vote_by_end, reverse=True):  # so that the latest wins a tie
        votes[int(text[end])] += vote_by_end[end]
    total = 1 + sum(votes.values())
    best = sorted(votes, key=votes.__getitem__, reverse=True)[:_MAX_CANDIDATES]
    return {token: votes[token] / total for token in best}
