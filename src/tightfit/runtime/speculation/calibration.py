"""Turns a proposer's own probabilities into the rates at which the model accepts its tokens."""

import math
from bisect import bisect
from collections.abc import Mapping

Candidates = Mapping[int, float]
"""The tokens that may come next, each with its probability."""

_LEVELS = (0.04, 0.12, 0.3, 0.6, 0.85)  # the probabilities at which one level of confidence ends and the next begins
_DECAY = 1 - 1 / 256  # at each step, so that a proposer that has failed is tried again
# How much is assumed before anything has been counted, in accepted tokens.
_OVERALL_PRIOR = 1.0
_LEVEL_PRIOR = 8.0
_FORGIVEN_MISSES = 4  # for each token that was right
_MAX_TOTAL = 0.98


class Calibration:
    """Compares the tokens that were right with those that a proposer expected to be, at each level of confidence."""

    def __init__(self) -> None:
        self._expected = [0.0] * (len(_LEVELS) + 1)
        self._accepted = [0.0] * (len(_LEVELS) + 1)

    @property
    def reliability(self) -> float:
        """The tokens that were right, for each one that was expected to be.

        The benefit of the doubt fades exponentially while nothing is right, so a useless proposer is soon left alone.
        """
        accepted = sum(self._accepted)
        expected = sum(self._expected)
        doubt = math.exp(min(0, _OVERALL_PRIOR + _FORGIVEN_MISSES * accepted - expected))
        return (accepted + _OVERALL_PRIOR * doubt) / (expected + _OVERALL_PRIOR)

    def calibrate(self, candidates: Candidates) -> dict[int, float]:
        """Returns each candidate's chance of being the token that the model samples."""
        prior_accepted = _LEVEL_PRIOR * self.reliability
        chances = {}
        for token, probability in candidates.items():
            level = bisect(_LEVELS, probability)
            ratio = (self._accepted[level] + prior_accepted) / (self._expected[level] + _LEVEL_PRIOR)
            chances[token] = probability * ratio
        excess = max(1, sum(chances.values()) / _MAX_TOTAL)
        return {token: chance / excess for token, chance in chances.items()}

    def record(self, candidates: Candidates, sampled: int) -> None:
        for token, probability in candidates.items():
            level = bisect(_LEVELS, probability)
            self._expected[level] += probability
            self._accepted[level] += token == sampled

    def decay(self) -> None:
        self._expected = [count * _DECAY for count in self._expected]
        self._accepted = [count * _DECAY for count in self._accepted]
