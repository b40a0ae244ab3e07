"""Measures a model's perplexity, and how far its logits or hidden states are from those of a reference."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tightfit.errors import TightfitError

Row = NDArray[np.float32]
"""One token's logits or hidden state."""

_MIN_NORM = 1e-30
_MAX_LOSS = 700  # the exponential of much more overflows a float


@dataclass(frozen=True)
class DivergenceScores:
    """Means over the scored tokens. A score that does not apply is None."""

    chunks: int
    tokens: int
    perplexity: float | None
    reference_perplexity: float | None
    kl: float | None
    """The KL divergence of the model's distribution from the reference's, in nats."""
    kl_standard_error: float | None
    top1: float | None
    """The share of positions at which both have the same likeliest token."""
    cosine: float | None
    """The cosine similarity of their hidden states, which are compared if either model has no head."""
    relative_error: float | None
    """The norm of the hidden states' difference, over the norm of the reference's."""


class DivergenceAccumulator:
    """Adds up the scores of one token after another."""

    def __init__(self) -> None:
        self._sums: dict[str, float] = defaultdict(float)
        self._tokens = 0

    def add_logits(self, target: int, logits: Row, reference: Row | None = None) -> None:
        """Scores one position, at which the text's next token is `target`."""
        logprobs = _log_softmax(logits)
        if reference is None:
            self._add(loss=-logprobs[target])
            return
        reference_logprobs = _log_softmax(reference)
        kl = (np.exp(reference_logprobs) * (reference_logprobs - logprobs)).sum()
        self._add(
            loss=-logprobs[target],
            reference_loss=-reference_logprobs[target],
            kl=kl,
            kl_squared=kl**2,
            top1=reference_logprobs.argmax() == logprobs.argmax(),
        )

    def add_hidden_states(self, state: Row, reference: Row) -> None:
        """Scores one position by its hidden states."""
        actual = state.astype(np.float64)
        expected = reference.astype(np.float64)
        self._add(
            cosine=(actual * expected).sum() / (_norm(actual) * _norm(expected)),
            relative_error=_norm(actual - expected) / _norm(expected),
        )

    def scores(self, chunks: int) -> DivergenceScores:
        """Returns the means so far. `chunks` is the number of pieces of text that the tokens came from."""
        means = {name: total / self._tokens for name, total in self._sums.items()}
        kl_standard_error = None
        if "kl" in means:
            variance = max(0, means["kl_squared"] - means["kl"] ** 2)
            kl_standard_error = math.sqrt(variance / self._tokens)
        return DivergenceScores(
            chunks=chunks,
            tokens=self._tokens,
            perplexity=_perplexity(means.get("loss")),
            reference_perplexity=_perplexity(means.get("reference_loss")),
            kl=means.get("kl"),
            kl_standard_error=kl_standard_error,
            top1=means.get("top1"),
            cosine=means.get("cosine"),
            relative_error=means.get("relative_error"),
        )

    def _add(self, **values: float) -> None:
        if not all(map(math.isfinite, values.values())):
            raise TightfitError("A model's outputs are not finite. Its weights are probably damaged.")
        self._tokens += 1
        for name, value in values.items():
            self._sums[name] += float(value)


def _log_softmax(logits: Row) -> NDArray[np.float64]:
    with np.errstate(invalid="ignore"):  # the caller reports values that are not finite
        shifted: NDArray[np.float64] = logits.astype(np.float64) - logits.max()
        shifted -= np.log(np.exp(shifted).sum())
    return shifted


def _norm(vector: NDArray[np.float64]) -> float:
    return max(math.sqrt((vector**2).sum()), _MIN_NORM)


def _perplexity(mean_loss: float | None) -> float | None:
    return None if mean_loss is None else math.exp(min(mean_loss, _MAX_LOSS))
