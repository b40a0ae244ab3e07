"""Decides how many draft tokens each step verifies, from their measured cost and acceptance rate.

A draft grows by one more token as long as that raises the step's expected tokens per second. When the weights stream,
a step takes as long for ten tokens as for one, and so drafts grow long.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from tightfit.runtime.batch import Batch
from tightfit.runtime.request import Request

MAX_DRAFT_TOKENS = 16
"""The most draft tokens in a batch, over all its requests."""
CONFIDENCE_LEVELS = 4
"""How many levels of confidence there are. Each has its own acceptance rate."""

_PRIOR_ACCEPTANCE_RATES = np.linspace(0.3, 0.9, CONFIDENCE_LEVELS)
_PRIOR_WEIGHT = 1.0  # in verified tokens
_ACCEPTANCE_DECAY = 1 - 1 / 256  # at each step, so that a proposer that has failed is tried again

_TIMING_DECAY = 1 - 1 / 16  # at each step
_MIN_TIMING_WEIGHT = 0.05  # of an old batch size, or the slope would be lost while the size stays the same
_MAX_SLOWDOWN = 2  # a time counts as at most this multiple of the mean, so that one stall changes little
_PROPOSAL_TIMING_WINDOW = 8  # the calls of the proposer that its moving average spans
# The time of one more token, as a share of a step's.
_INITIAL_SLOPE = 0.05  # until two batch sizes have been timed
_MIN_SLOPE = 0.01


class DraftToken(NamedTuple):
    """A token that a proposer expects the model to sample."""

    token: int
    confidence: int
    """The proposer's level of confidence in it. 0 is the lowest."""


class Proposer(Protocol):
    """Proposes draft tokens, one for each request at a time."""

    def propose(self, requests: Sequence[Request], max_tokens: int) -> list[DraftToken | None]:
        """Returns the next token of each request's draft, or None if it has none. No draft outgrows `max_tokens`."""

    def reset(self) -> None:
        """Ends the current drafts. The next ones start from the requests' own tokens."""


BatchWatcher = Callable[[Batch, Sequence[Request], Sequence[Request]], None]
"""Takes a batch before it is submitted, the request of each of its segments, and all the running requests."""


class _Timing(NamedTuple):
    """The decayed count and the mean time of the steps of one batch size."""

    weight: float
    seconds: float


class StepTimeModel:
    """Predicts a step's time from its number of tokens, by a line that is fitted to the recent steps."""

    def __init__(self) -> None:
        self._timings: dict[int, _Timing] = {}  # by batch size
        self._intercept = 0.0
        self.slope = 0.0
        """The seconds that one more token adds to a step."""

    @property
    def has_samples(self) -> bool:
        return bool(self._timings)

    def predict_seconds(self, tokens: int) -> float:
        return self._intercept + self.slope * tokens

    def add(self, tokens: int, seconds: float) -> None:
        """Records the time of one step."""
        weight, mean = self._timings.get(tokens, (0.0, seconds))
        for size, timing in self._timings.items():
            self._timings[size] = _Timing(max(_MIN_TIMING_WEIGHT, timing.weight * _TIMING_DECAY), timing.seconds)
        mean += (min(seconds, _MAX_SLOWDOWN * mean) - mean) / (weight + 1)
        self._timings[tokens] = _Timing(weight * _TIMING_DECAY + 1, mean)
        self._fit_line()

    def _fit_line(self) -> None:
        """Fits by weighted least squares. The slope is kept positive, and so low that the intercept is not negative."""
        sizes = np.array(list(self._timings))
        weights, seconds = np.array(list(self._timings.values())).T
        mean_size = weights @ sizes / weights.sum()
        mean_seconds = weights @ seconds / weights.sum()
        if len(sizes) > 1:
            deviations = sizes - mean_size
            slope = weights @ (deviations * seconds) / (weights @ deviations**2)
        else:
            slope = _INITIAL_SLOPE * mean_seconds
        self.slope = float(np.clip(slope, _MIN_SLOPE * mean_seconds, mean_seconds / mean_size))
        self._intercept = float(mean_seconds - self.slope * mean_size)


class Speculator:
    """Asks a proposer for as many draft tokens as are worth verifying."""

    def __init__(self, proposer: Proposer, *, watch: BatchWatcher | None = None) -> None:
        """`watch` is for a proposer that needs outputs of the model's own batches, and may add to what they ask for."""
        self._proposer = proposer
        self.watch = watch
        self.step_times = StepTimeModel()
        # Decayed counts of draft tokens, by level of confidence.
        self._accepted = np.zeros(CONFIDENCE_LEVELS)
        self._verified = np.zeros(CONFIDENCE_LEVELS)
        self._proposal_seconds = 0.0  # for one more token of each request

    def propose_drafts(
        self, limits: Mapping[Request, int], tokens: int, max_total: int
    ) -> dict[Request, list[DraftToken]]:
        """Returns each request's draft, within its limit, for a step that has `tokens` and takes `max_total` more."""
        self._accepted *= _ACCEPTANCE_DECAY
        self._verified *= _ACCEPTANCE_DECAY
        drafts: dict[Request, list[DraftToken]] = {request: [] for request in limits}
        if self.step_times.has_samples:
            try:
                self._extend_drafts(drafts, limits, tokens=tokens, max_total=max_total)
            finally:
                self._proposer.reset()
        return drafts

    def record_acceptance(self, draft: Sequence[DraftToken], accepted: int) -> None:
        """Records that a draft's first `accepted` tokens were right. Those after the first wrong one say nothing."""
        for draft_token in draft[:accepted]:
            self._accepted[draft_token.confidence] += 1
        for draft_token in draft[: accepted + 1]:
            self._verified[draft_token.confidence] += 1

    def _extend_drafts(
        self, drafts: Mapping[Request, list[DraftToken]], limits: Mapping[Request, int], *, tokens: int, max_total: int
    ) -> None:
        """Extends the drafts in rounds of one token each, until no further token pays for its time.

        A token pays if its chance of being accepted exceeds the tokens that the step yields on average in that time.
        """
        rates = (self._accepted + _PRIOR_ACCEPTANCE_RATES * _PRIOR_WEIGHT) / (self._verified + _PRIOR_WEIGHT)
        prior_accepted = _PRIOR_ACCEPTANCE_RATES.mean() * _PRIOR_WEIGHT
        mean_rate = (self._accepted.sum() + prior_accepted) / (self._verified.sum() + _PRIOR_WEIGHT)
        verify_seconds = self.step_times.slope
        step_seconds = self.step_times.predict_seconds(tokens)
        expected_tokens = float(len(drafts))
        tokens_left = max_total
        chances = dict.fromkeys(drafts, 1.0)  # for each draft that is still growing, that all of it is accepted

        while True:
            # Before a token is proposed, its confidence is unknown, and proposing it is part of its cost.
            token_seconds = verify_seconds + self._proposal_seconds / max(1, len(chances))
            break_even = token_seconds * expected_tokens / step_seconds
            growing = [
                request
                for request, chance in chances.items()
                if len(drafts[request]) < limits[request] and chance * mean_rate > break_even
            ]
            growing = sorted(growing, key=chances.__getitem__, reverse=True)[:tokens_left]
            if not growing:
                return

            proposals = self._timed_proposal(growing, max_total, is_first_round=not drafts[growing[0]])
            next_chances = {}
            for request, proposal in zip(growing, proposals, strict=True):
                if proposal is None:
                    continue
                chance = chances[request] * rates[proposal.confidence]
                if chance > verify_seconds * expected_tokens / step_seconds:
                    drafts[request].append(proposal)
                    next_chances[request] = chance
                    expected_tokens += chance
                    step_seconds += verify_seconds
                    tokens_left -= 1
            chances = next_chances
            step_seconds += self._proposal_seconds

    def _timed_proposal(
        self, requests: Sequence[Request], max_tokens: int, *, is_first_round: bool
    ) -> list[DraftToken | None]:
        """Calls the proposer, and updates the moving average of its time."""
        began = time.perf_counter()
        proposals = self._proposer.propose(requests, max_tokens)
        seconds = time.perf_counter() - began
        if mean := self._proposal_seconds:
            self._proposal_seconds += (min(seconds, _MAX_SLOWDOWN * mean) - mean) / _PROPOSAL_TIMING_WINDOW
        elif not is_first_round:  # a first round may have a whole prompt to prefill, which says little about the next
            self._proposal_seconds = seconds
        return proposals
