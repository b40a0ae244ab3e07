"""The experts that layers are expected to choose, and how far each prediction can be trusted.

A router's best expert is nearly always the same a layer early, and its last often is not. So accuracy is measured for
each part of the ranking, and decides how a prediction is read.
"""

from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from tightfit.platform.files import ReadPriority

_MAX_PER_LAYER = 8
_RANK_BANDS = 8
_ACCURACY_WINDOW = 50  # a band's accuracy is a moving average over about this many predictions
_MIN_ACCURACY = 0.6  # a wrong prefetch costs the disk's time and another expert's slot
_LIKELY_ACCURACY = 0.85  # from here on, a full queue at the disk gains more than cancelling would save


class _Prediction(NamedTuple):
    expert: int
    band: int
    """Which of `_RANK_BANDS` equal parts of the ranking it is in."""


class ExpertPredictions:
    """The predictions for layers that have yet to route. Experts go by their numbers within a layer."""

    def __init__(self) -> None:
        self._by_layer: dict[int, list[_Prediction]] = {}
        self._accuracies = [1.0] * _RANK_BANDS

    def add(self, layer: int, ranking: Sequence[int], *, is_cached: Callable[[int], bool]) -> None:
        """Notes the first uncached experts of a layer's `ranking`, which has the likeliest first."""
        uncached = [
            _Prediction(expert, band=rank * _RANK_BANDS // len(ranking))
            for rank, expert in enumerate(ranking)
            if not is_cached(expert)
        ]
        self._by_layer[layer] = uncached[:_MAX_PER_LAYER]

    def worth_reading(self, layer: int) -> list[tuple[int, ReadPriority]]:
        """Returns the experts to prefetch for a layer, and the priority of each."""
        prefetches = []
        for expert, band in self._by_layer.get(layer, ()):
            if self._accuracies[band] >= _LIKELY_ACCURACY:
                prefetches.append((expert, ReadPriority.LIKELY))
            elif self._accuracies[band] >= _MIN_ACCURACY:
                prefetches.append((expert, ReadPriority.SPECULATIVE))
        return prefetches

    def score(self, layer: int, routed: Container[int]) -> None:
        """Compares a layer's predictions with its routing, and forgets them.

        Those that were not worth reading count too, so that prefetching resumes when they improve.
        """
        for expert, band in self._by_layer.pop(layer, ()):
            outcome = 1.0 if expert in routed else 0.0
            self._accuracies[band] += (outcome - self._accuracies[band]) / _ACCURACY_WINDOW

    def clear(self) -> None:
        """Forgets the predictions, but not how accurate they have been."""
        self._by_layer.clear()
