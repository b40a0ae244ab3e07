"""The measured time of a step, by its number of tokens.

While the disk or the memory limits a step, more tokens are free. Past some knee the cores limit it, and each token adds
the same time. So the model is a flat line that bends upward. A few noisy steps cannot show where it bends, and so every
likely knee is fitted, and the fits are averaged by how well they explain the steps.
"""

from typing import NamedTuple

import numpy as np

_KNEES = np.array([1, 2, 4, 8, 12, 16, 20, 24, 28, 32, 40, 48, 64])[:, None]  # in tokens
_NOISE = 0.06  # the standard deviation of a step's time, as a share of it
_MIN_SLOPE = 0.003  # the time of one more token, as a share of a step's
_MAX_SLOWDOWN = 2  # a time counts as at most this multiple of its size's mean, so that one stall changes little

# A batch size that is no longer used fades quickly, and then slowly. It is tried again once it has been forgotten.
_FAST_DECAY = 1 - 1 / 16
_SLOW_DECAY = 1 - 1 / 256
_FADED_WEIGHT = 0.1
_FORGOTTEN_WEIGHT = 1e-4

_GROWTH_FACTOR = 3
_GROWTH_TOKENS = 5


class _Timing(NamedTuple):
    """The decayed count and the mean time of the steps of one batch size."""

    weight: float
    seconds: float


class StepTimeModel:
    """Predicts a step's time from its number of tokens."""

    def __init__(self) -> None:
        self._timings: dict[int, _Timing] = {}  # by batch size

    @property
    def has_samples(self) -> bool:
        return bool(self._timings)

    @property
    def max_tokens(self) -> int:
        """The largest batch to try next, which is not far beyond those that were timed lately."""
        timed = [size for size, timing in self._timings.items() if timing.weight > _FADED_WEIGHT / 2]
        return _GROWTH_FACTOR * max(timed) + _GROWTH_TOKENS

    def add(self, tokens: int, seconds: float) -> None:
        """Records the time of one step."""
        for size, timing in self._timings.items():
            decay = _FAST_DECAY if timing.weight > _FADED_WEIGHT else _SLOW_DECAY
            self._timings[size] = _Timing(timing.weight * decay, timing.seconds)
        self._timings = {size: timing for size, timing in self._timings.items() if timing.weight > _FORGOTTEN_WEIGHT}
        weight, mean = self._timings.get(tokens, (0.0, seconds))
        mean += (min(seconds, _MAX_SLOWDOWN * mean) - mean) / (weight + 1)
        self._timings[tokens] = _Timing(weight + 1, mean)

    def predict_seconds(self, tokens: range) -> list[float]:
        """Returns the time of a step for each of these batch sizes. It rises with the size, and ever more steeply."""
        sizes = np.array(list(self._timings))
        weights, seconds = np.array(list(self._timings.values())).T
        mean_seconds = weights @ seconds / weights.sum()
        deviations = seconds / mean_seconds - 1

        # For each knee, a Bayesian linear regression on the tokens beyond it. A priori, a step takes about twice as
        # long for twice the knee's tokens.
        beyond = np.maximum(0, sizes - _KNEES) / _KNEES
        mean_beyond = (beyond @ weights / weights.sum())[:, None]
        precisions = 1 + (beyond - mean_beyond) ** 2 @ weights / _NOISE**2
        slopes = np.maximum(0, (beyond - mean_beyond) @ (weights * deviations) / _NOISE**2 / precisions)
        log_evidence = (slopes**2 * precisions - np.log(precisions)) / 2
        shares = np.exp(log_evidence - log_evidence.max())

        wanted = np.array(tokens)
        fitted = (shares * slopes) @ (np.maximum(0, wanted - _KNEES) / _KNEES - mean_beyond) / shares.sum()
        shortest = seconds.min() / mean_seconds / sizes.max()  # so that no line reaches 0
        relative = np.maximum(shortest, 1 + fitted) + _MIN_SLOPE * (wanted - wanted[0])
        return list(map(float, mean_seconds * relative))
