"""Sticky routing, which prefers the experts that a sequence has used lately, so that fewer are read from disk.

The idea is that of arXiv 2412.00099, but the preference follows from the sequence's own tokens, and never from the
expert cache. So the budget still changes no answer.

Each token's choice depends on the one before it. The choices are made on the host, in the same way for every back end,
which then weights the chosen experts by their own scores. Such a step is not captured as a decode graph.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tightfit.ops._native import Router, Scoring
from tightfit.ops.operands import Activation, RouterInputs, States
from tightfit.ops.rowwise import empty, export, fill, rows

# An expert's use rate is the share of a sequence's tokens that chose it, in a moving average. These constants gave the
# fewest reads for a given loss with granite-3.1-1b-a400m.
_HALF_LIFE_TOKENS = 10
_DECAY = 2 ** (-1 / _HALF_LIFE_TOKENS)
_UNPREFERRED_RATE = 0.25  # an expert that is used less than this is unlikely to be cached
_PREFERRED_RATE = 0.5  # from here on, it gets the whole margin
_BLOCK_ROWS = 16  # few enough that the host's temporary arrays do not count against the budget

Floats = NDArray[np.float32]
Experts = NDArray[np.intp]


class _Chooser(NamedTuple):
    """A router's choice of experts, on the host. Without a preference, it is that of csrc/routing.cpp."""

    router: Router
    bias: Floats | None
    margin: float

    def own_choices(self, logits: Floats, use_rates: Floats) -> Experts:
        """Returns the experts [tokens, top_k] that the router itself picks, and updates `use_rates` after each."""
        router = self.router
        if router.scoring == Scoring.softmax and router.top_groups >= router.groups:
            chosen = _best(logits, router.top)
        else:
            chosen = _best(self._selection_scores(self._scores(logits)), router.top)
        for experts in chosen:
            _count_use(use_rates, experts)
        return chosen

    def sticky_choices(self, logits: Floats, use_rates: Floats) -> Experts:
        """Returns the experts [tokens, top_k] of consecutive tokens, and updates `use_rates` after each.

        A preferred expert gains up to `margin` times the mean score of the experts that the router itself picks.
        """
        scores = self._scores(logits)
        selection_scores = self._selection_scores(scores)
        chosen = _best(selection_scores, self.router.top)
        for token, token_scores in enumerate(scores):
            largest_bonus = self.margin * token_scores[chosen[token]].mean()
            preference = ((use_rates - _UNPREFERRED_RATE) / (_PREFERRED_RATE - _UNPREFERRED_RATE)).clip(0, 1)
            chosen[token] = _best(selection_scores[token] + largest_bonus * preference, self.router.top)
            _count_use(use_rates, chosen[token])
        return chosen

    def _scores(self, logits: Floats) -> Floats:
        """Returns the scores by which experts are weighted. Those of a softmax are not divided by their total."""
        scores: Floats
        if self.router.scoring == Scoring.softmax:
            scores = np.exp(logits - logits.max(axis=1, keepdims=True))
        elif self.router.scoring == Scoring.sigmoid:
            scores = np.exp(-np.logaddexp(0, -logits))
        else:
            scores = np.sqrt(np.logaddexp(0, logits))
        return scores

    def _selection_scores(self, scores: Floats) -> Floats:
        """Adds any bias, and masks the experts outside the `top_groups` groups whose two best sum highest."""
        router = self.router
        if self.bias is not None and router.scoring != Scoring.softmax:
            scores = scores + self.bias
        if router.top_groups >= router.groups:
            return scores
        grouped = scores.reshape(len(scores), router.groups, -1).copy()
        strengths = np.sort(grouped)[..., -2:].sum(axis=-1)
        weak_groups = _best(strengths, router.groups)[:, router.top_groups :]
        np.put_along_axis(grouped, weak_groups[..., None], -np.inf, axis=1)
        return grouped.reshape(scores.shape)


class StickyChoiceOp:
    """Fills `out` [tokens, top_k] with each token's experts. It is a recurrence, whose state is each one's use rate.

    A token in prefill gets the router's own choice, which counts towards the rates too.
    """

    def __init__(self, inputs: RouterInputs, decode: Sequence[bool], *, margin: float, is_prediction: bool) -> None:
        """`decode` has each token's phase. A prediction, which is for prefetching, leaves the state as it was."""
        bias = export(inputs.bias) if inputs.bias else None
        self._chooser = _Chooser(inputs.router, bias, margin)
        self._logits = inputs.logits
        self._decode = decode
        self._is_prediction = is_prediction
        self.out: Activation = empty(inputs.logits, inputs.router.top)

    @staticmethod
    def state_bytes(num_experts: int) -> int:
        return num_experts * np.dtype(np.float32).itemsize

    def add(self, tokens: slice, states: States, layer: int) -> None:
        """Chooses for these rows of the batch, and advances their sequences' `states`."""
        backend = self._logits.backend
        pool, spans = states
        first_row = tokens.start or 0
        for span_rows, position, slot, tentative_rows in spans:
            end_row = first_row + span_rows
            first_decode_row = end_row - sum(self._decode[first_row:end_row])
            first_tentative_row = end_row - tentative_rows
            if slot is None or position == 0:
                use_rates = np.zeros(self._logits.width, np.float32)
            else:
                use_rates = backend.read(pool[slot, layer])

            self._choose(range(first_row, first_decode_row), self._chooser.own_choices, use_rates)
            self._choose(range(first_decode_row, first_tentative_row), self._chooser.sticky_choices, use_rates)
            if slot is not None and not self._is_prediction:
                backend.write(pool[slot, layer], use_rates.copy())
            self._choose(range(first_tentative_row, end_row), self._chooser.sticky_choices, use_rates)
            first_row = end_row

    def _choose(self, tokens: range, choose: Callable[[Floats, Floats], Experts], use_rates: Floats) -> None:
        """Fills these rows of `out`, a block at a time."""
        for start in tokens[::_BLOCK_ROWS]:
            block = slice(start, min(start + _BLOCK_ROWS, tokens.stop))
            chosen = choose(export(rows(self._logits, block)), use_rates)
            fill(self.out, block, chosen.astype(np.float32))


def _count_use(use_rates: Floats, experts: Experts) -> None:
    use_rates *= _DECAY
    use_rates[experts] += 1 - _DECAY


def _best(scores: Floats, count: int) -> Experts:
    """Returns the indices of the `count` highest scores along the last axis, highest first. The lower wins a tie."""
    return np.argsort(-scores, kind="stable")[..., :count]
