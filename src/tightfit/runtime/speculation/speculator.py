"""Decides how many guessed tokens are worth checking, from what guesses have cost and how often they were right.

One more guess is taken while the tokens that it is expected to add, for the time that it adds, beat the step's
average. Where the weights stream, a step takes as long for ten tokens as for one, and so drafts grow long.
"""

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from tightfit.runtime.request import Request

MAX_DRAFT_TOKENS = 16
"""In a batch."""
GRADES = 4

_HOPE, _HOPE_WEIGHT = np.linspace(0.3, 0.9, GRADES), 1.0  # by grade, until there is evidence
_KEPT_EVIDENCE = 1 - 1 / 256  # at each step, so that a source which has failed is tried again
_KEPT_TIMES = 1 - 1 / 16
_FIRST_SLOPE = 0.05  # of a step's time for each further token, until two sizes have been seen


class DraftToken(NamedTuple):
    token: int
    grade: int
    """How sure its source is, from 0 to GRADES - 1."""


class Proposer(Protocol):
    def guess(self, requests: Sequence[Request], most: int) -> list[DraftToken | None]:
        """For each, the token after those that it has guessed since the last `stop`, of `most` at the very most."""

    def stop(self) -> None: ...


class StepTimes:
    """The time of a step by its tokens: a line through recent ones, and the latest of the smallest size."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[float, float]] = {}  # weight and seconds
        self.slope = self._base = 0.0

    def __bool__(self) -> bool:
        return bool(self._seen)

    def __call__(self, tokens: int) -> float:
        return self._base + self.slope * tokens

    def add(self, tokens: int, seconds: float) -> None:
        weight, mean = self._seen.get(tokens, (0.0, seconds))
        # An old size keeps some weight, or the slope would be lost while the size stays the same.
        self._seen = {size: (max(0.05, each * _KEPT_TIMES), at) for size, (each, at) in self._seen.items()}
        self._seen[tokens] = weight * _KEPT_TIMES + 1, mean + (min(seconds, 2 * mean) - mean) / (weight + 1)
        sizes, (weights, times) = np.array(list(self._seen)), np.array(list(self._seen.values())).T
        size, average = weights @ sizes / weights.sum(), weights @ times / weights.sum()
        spread = weights @ (sizes - size) ** 2
        slope = weights @ ((sizes - size) * times) / spread if len(sizes) > 1 else _FIRST_SLOPE * average
        self.slope = float(np.clip(slope, 0.01 * average, average / size))
        self._base = float(average - self.slope * size)


class Speculator:
    def __init__(self, source: Proposer) -> None:
        self._source, self.times = source, StepTimes()
        self._right, self._tried = np.zeros(GRADES), np.zeros(GRADES)
        self._guessing_seconds = 0.0  # for one token of each request

    def draft(self, rooms: Mapping[Request, int], tokens: int, most: int) -> dict[Request, list[DraftToken]]:
        """For requests with room for so many guesses, in a step that has `tokens` and takes `most` more."""
        drafts: dict[Request, list[DraftToken]] = {request: [] for request in rooms}
        self._right *= _KEPT_EVIDENCE
        self._tried *= _KEPT_EVIDENCE
        if not self.times:
            return drafts
        chances = (self._right + _HOPE * _HOPE_WEIGHT) / (self._tried + _HOPE_WEIGHT)
        usual = (self._right.sum() + _HOPE.mean() * _HOPE_WEIGHT) / (self._tried.sum() + _HOPE_WEIGHT)
        reach = dict.fromkeys(rooms, 1.0)  # the chance that all its guesses so far are right
        expected, seconds, slope, longest = float(len(rooms)), self.times(tokens), self.times.slope, most
        try:
            while True:
                cost = (slope + self._guessing_seconds / max(1, len(reach))) * expected / seconds
                going = [each for each in reach if len(drafts[each]) < rooms[each] and reach[each] * usual > cost]
                if not (going := sorted(going, key=reach.__getitem__, reverse=True)[:most]):
                    return drafts
                before, reach = reach, {}
                for request, guess in zip(going, self._guess(going, longest, bool(drafts[going[0]])), strict=True):
                    if guess and (chance := before[request] * chances[guess.grade]) > slope * expected / seconds:
                        drafts[request].append(guess)
                        reach[request], expected, seconds, most = chance, expected + chance, seconds + slope, most - 1
                seconds += self._guessing_seconds
        finally:
            self._source.stop()

    def score(self, draft: Sequence[DraftToken], accepted: int) -> None:
        """Guesses after the first wrong one say nothing."""
        for number, guess in enumerate(draft[: accepted + 1]):
            self._right[guess.grade] += number < accepted
            self._tried[guess.grade] += 1

    def _guess(self, requests: Sequence[Request], most: int, going_on: bool) -> list[DraftToken | None]:
        """A first guess may have a whole prompt to read, which says little about the next."""
        began = time.perf_counter()
        guesses = self._source.guess(requests, most)
        seconds, usual = time.perf_counter() - began, self._guessing_seconds
        if usual or going_on:
            self._guessing_seconds = usual + (min(seconds, 2 * usual) - usual) / 8 if usual else seconds
        return guesses
