"""GPTQ's Hessian of a matrix's inputs: how it is accumulated, damped, ordered and factored."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tightfit.jobs.quantize.observer import ObservedInput
from tightfit.jobs.quantize.targets import FactoredHessian
from tightfit.ops.linalg import Floats, LinearAlgebra, accumulate_hessian, blocks

RIDGE_GROWTH = 10
"""Multiplies the ridge each time that a Hessian turns out not to be positive definite."""

_SHRINKAGE = 0.5
_MIN_SHRINKAGE = 0.2
_MIN_PRIOR_SHARE = 0.1
_MIN_DAMP = 1e-6
_ROWS_PERMUTED_AT_ONCE = 64


def compute_ridge(diagonal: Floats, effective_tokens: int, damp: float) -> Floats | None:
    """Returns the damping to add to a Hessian's diagonal, or None if the diagonal is not finite.

    From n tokens, each of the K² correlations between K columns is off by about 1 / sqrt(n), and GPTQ would fit that
    noise. So the ridge grows with K / n, and with few tokens GPTQ tends to round-to-nearest. `effective_tokens` is n,
    discounted for how much the text repeats itself. However many tokens there are, some ridge stays, since other
    kinds of text have other correlations.
    """
    exact = diagonal.astype(np.float64)
    mean = exact.mean() or 1
    if not np.isfinite(mean):
        return None
    shrinkage = _MIN_SHRINKAGE + _SHRINKAGE * len(exact) / max(1, effective_tokens)
    ridge = shrinkage * (exact + np.median(exact)) / 2 + max(damp, _MIN_DAMP) * mean
    return np.where(exact > 0, ridge, mean).astype(np.float32)  # an input that was never active keeps its weights


def activation_order(diagonal: Floats, column_groups: Sequence[int]) -> NDArray[np.int32]:
    """Returns the columns by rising diagonal, with each group kept together: GPTQ's "act order".

    `column_groups` has the sizes of groups that lie within each other, the largest first. The solver works from the end
    of this order, so the most active groups, and columns in each, are rounded first.
    """
    keys = [diagonal]  # the least significant comes first
    for size in reversed(column_groups):
        keys.append(np.arange(len(diagonal), dtype=np.float32) // size)
        keys.append(diagonal.reshape(-1, size).max(axis=1).repeat(size))
    return np.lexsort(keys).astype(np.int32)


class Hessian:
    """H, the sum of x x' over a matrix's input tokens x. An error D in the matrix costs tr(D H D')."""

    def __init__(self, columns: int) -> None:
        self.sums = np.zeros((columns, columns), np.float32)
        """H itself. Only its upper triangle is filled in until `finish`."""
        self.ridge = np.zeros(columns, np.float32)
        """The damping. It is added to the diagonal wherever H decides something, but not where H only measures."""
        self.tokens = 0

    @staticmethod
    def bytes_for(columns: int) -> int:
        return 4 * columns * (columns + 1)

    def add(self, observed: ObservedInput) -> None:
        accumulate_hessian(self.sums, observed.x, observed.rows, observed.weights)
        self.tokens += len(observed.tokens)

    def shrink_toward(self, prior: "Hessian") -> None:
        """Adds a finished Hessian of like inputs, as if it came from some more tokens. Call it before `finish`."""
        prior_trace = prior.sums.trace(dtype=np.float64)
        if self.tokens and prior_trace:
            share = _MIN_PRIOR_SHARE + len(self.sums) / self.tokens
            scale = np.float32(share * self.sums.trace(dtype=np.float64) / prior_trace)
            for block in blocks(len(self.sums)):
                self.sums[block] += scale * prior.sums[block]

    def finish(self, damp: float, max_effective_tokens: int) -> bool:
        """Fills in the lower triangle and sets the ridge. Returns False if the Hessian is not finite."""
        sums = self.sums
        for block in blocks(len(sums)):
            sums[block, : block.start] = sums[: block.start, block].T
            sums[block, block] = np.triu(sums[block, block]) + np.triu(sums[block, block], 1).T
        ridge = compute_ridge(sums.diagonal(), min(self.tokens, max_effective_tokens), damp)
        self.ridge[:] = 0 if ridge is None else ridge
        return ridge is not None

    def matmul(self, x: Floats, algebra: LinearAlgebra) -> Floats:
        """Returns the damped Hessian times `x`."""
        return algebra.add_matmul(self.ridge[:, None] * x, self.sums, x)

    def factor(
        self,
        algebra: LinearAlgebra,
        column_groups: Sequence[int] | None = None,
        column_order: NDArray[np.intp] | None = None,
    ) -> FactoredHessian:
        """Factors the damped Hessian, whose ridge is raised until it is positive definite.

        The columns are in their activation order if there are `column_groups`. With `column_order`, the result is for a
        matrix whose columns have been rearranged so.
        """
        columns = np.arange(len(self.sums)) if column_order is None else column_order
        order = np.arange(len(columns), dtype=np.int32)
        if column_groups is not None:
            order = activation_order((self.sums.diagonal() + self.ridge)[columns], column_groups)
        columns = columns[order]
        factor = np.empty_like(self.sums)
        diagonal = factor.ravel()[:: len(columns) + 1]
        while True:
            for block in blocks(len(columns), _ROWS_PERMUTED_AT_ONCE):
                np.take(self.sums[columns[block]], columns, axis=1, out=factor[block], mode="clip")
            diagonal += self.ridge[columns]
            if algebra.factor(factor):
                return FactoredHessian(factor, order)
            self.ridge *= RIDGE_GROWTH
