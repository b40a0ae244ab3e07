"""What a model's outputs, and a reference's, add up to."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tightfit.errors import TightfitError

Row = NDArray[np.float32]


@dataclass(frozen=True)
class Scores:
    """Means over the scored tokens. What does not apply is None."""

    chunks: int
    tokens: int
    perplexity: float | None
    reference_perplexity: float | None
    kl: float | None
    """Of the model's distribution from the reference's, in nats."""
    kl_standard_error: float | None
    top1: float | None
    """The share of tokens for which both have the same favourite."""
    cosine: float | None
    """Between the two's hidden states, if either has no head."""
    relative_error: float | None
    """The length of their difference, over that of the reference's."""


class DivergenceTally:
    def __init__(self) -> None:
        self._sums: dict[str, float] = defaultdict(float)
        self._tokens = 0

    def add_logits(self, target: int, ours: Row, theirs: Row | None = None) -> None:
        q = _log_softmax(ours)
        if theirs is None:
            return self._add(loss=-q[target])
        p = _log_softmax(theirs)
        kl = (np.exp(p) * (p - q)).sum()
        self._add(loss=-q[target], their_loss=-p[target], kl=kl, kl_squared=kl**2, top1=p.argmax() == q.argmax())

    def add_states(self, ours: Row, theirs: Row) -> None:
        a, b = ours.astype(np.float64), theirs.astype(np.float64)
        length_a, length_b, gap = (max(math.sqrt((each**2).sum()), 1e-30) for each in (a, b, a - b))
        self._add(cosine=(a * b).sum() / (length_a * length_b), error=gap / length_b)

    def scores(self, chunks: int) -> Scores:
        mean = {name: total / self._tokens for name, total in self._sums.items()}
        ours, theirs = (math.exp(min(mean[name], 700)) if name in mean else None for name in ("loss", "their_loss"))
        spread = math.sqrt(max(0, mean["kl_squared"] - mean["kl"] ** 2) / self._tokens) if "kl" in mean else None
        rest = map(mean.get, ("top1", "cosine", "error"))
        return Scores(chunks, self._tokens, ours, theirs, mean.get("kl"), spread, *rest)

    def _add(self, **values: float) -> None:
        if not all(map(math.isfinite, values.values())):
            raise TightfitError("A model's outputs are not finite. Its weights are probably damaged.")
        self._tokens += 1
        for name, value in values.items():
            self._sums[name] += float(value)


def _log_softmax(logits: Row) -> NDArray[np.float64]:
    with np.errstate(invalid="ignore"):  # what is not finite is reported by the caller
        shifted: NDArray[np.float64] = logits.astype(np.float64) - logits.max()
        shifted -= np.log(np.exp(shifted).sum())
    return shifted
