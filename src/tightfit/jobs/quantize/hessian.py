"""GPTQ's Hessian of a matrix's inputs: how it is accumulated, damped, ordered and factored."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tightfit import ops
from tightfit.ops.linalg import Floats, LinearAlgebra, accumulate_hessian, blocks

RIDGE_GROWTH = 10
"""Multiplies the ridge each time that a Hessian turns out not to be positive definite."""

_SHRINKAGE = 0.5
_MIN_DAMP = 1e-6
_ROWS_PERMUTED_AT_ONCE = 64


def compute_ridge(diagonal: Floats, effective_tokens: int, damp: float) -> Floats | None:
    """Returns the damping to add to a Hessian's diagonal, or None if the diagonal is not finite.

    From n tokens, each of the K² correlations between K columns is off by about 1 / sqrt(n), and GPTQ would fit that
    noise. So the ridge grows with K / n, and with few tokens GPTQ tends to round-to-nearest. `effective_tokens` is n,
    discounted for how much the text repeats itself.
    """
    exact = diagonal.astype(np.float64)
    mean = exact.mean() or 1
    if not np.isfinite(mean):
        return None
    shrinkage = _SHRINKAGE * len(exact) / max(1, effective_tokens)
    ridge = shrinkage * (exact + np.median(exact)) / 2 + max(damp, _MIN_DAMP) * mean
    return np.where(exact > 0, ridge, mean).astype(np.float32)  # an input that was never active keeps its weights


def activation_order(diagonal: Floats, group_size: int) -> NDArray[np.int32]:
    """Returns the columns by rising diagonal, with each group kept together: GPTQ's "act order".

    The solver works from the end of this order, so the most active groups, and columns in each, are rounded first.
    """
    by_group = diagonal.reshape(-1, group_size)
    groups = by_group.max(axis=1).argsort(kind="stable")
    within_groups = by_group[groups].argsort(kind="stable")
    order: NDArray[np.int32] = (groups[:, None] * group_size + within_groups).astype(np.int32)
    return order.ravel()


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

    def add(self, x: ops.Activation, rows: Sequence[int] | None = None, weights: Sequence[float] | None = None) -> None:
        """Accumulates all the tokens of `x`, or its `rows`, each times its weight.

        An expert's error reaches the output times the routing weight, so its tokens are weighted by that.
        """
        accumulate_hessian(self.sums, x, rows, weights)
        self.tokens += x.tokens if rows is None else len(rows)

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

    def factor(self, group_size: int, algebra: LinearAlgebra) -> tuple[Floats, NDArray[np.int32]]:
        """Returns the damped Hessian's factor and the order of its columns, as `LinearAlgebra.round` takes them.

        The ridge is raised until the Hessian is positive definite.
        """
        order = activation_order(self.sums.diagonal() + self.ridge, group_size)
        factor = np.empty_like(self.sums)
        diagonal = factor.ravel()[:: len(order) + 1]
        while True:
            for block in blocks(len(order), _ROWS_PERMUTED_AT_ONCE):
                np.take(self.sums[order[block]], order, axis=1, out=factor[block], mode="clip")
            diagonal += self.ridge[order]
            if algebra.factor(factor):
                return factor, order
            self.ridge *= RIDGE_GROWTH
