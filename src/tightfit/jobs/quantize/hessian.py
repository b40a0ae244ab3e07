"""What the inputs of a matrix have been, and what GPTQ may believe of them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tightfit import ops
from tightfit.ops.linalg import Floats, LinearAlgebra, add_squares, blocks

_SHRINKAGE = 0.5
_LEAST_DAMP = 1e-6


def ridge_for(diagonal: Floats, tokens: int, damp: float) -> Floats | None:
    """None if the diagonal is not finite. `tokens` is what the text is worth, given how it repeats itself.

    From n tokens, each of the K² correlations is off by about 1 / sqrt(n), and GPTQ would fit that noise. So the
    diagonal grows with K / n, and with few tokens GPTQ tends to plain rounding.
    """
    exact = diagonal.astype(np.float64)
    if not np.isfinite(mean := exact.mean() or 1):
        return None
    ridge = _SHRINKAGE * len(exact) / max(1, tokens) * (exact + np.median(exact)) / 2 + max(damp, _LEAST_DAMP) * mean
    return np.where(exact > 0, ridge, mean).astype(np.float32)  # an input that was never active keeps its weights


def rounding_order(diagonal: Floats, group: int) -> NDArray[np.int32]:
    """The groups, and the columns in each, are rounded in order of falling diagonal."""
    diagonal = diagonal.reshape(-1, group)
    groups = diagonal.max(1).argsort(kind="stable")
    order: NDArray[np.int32] = (groups[:, None] * group + diagonal[groups].argsort(kind="stable")).astype(np.int32)
    return order.ravel()


class Hessian:
    """H, the sum of x x' over tokens. An error D in the matrix costs tr(D H D')."""

    def __init__(self, columns: int) -> None:
        self.sums = np.zeros((columns, columns), np.float32)
        self.ridge = np.zeros(columns, np.float32)
        """Added to the diagonal wherever H decides something."""
        self.tokens = 0

    @staticmethod
    def bytes_for(columns: int) -> int:
        return 4 * columns * (columns + 1)

    def add(self, x: ops.Activation, rows: Sequence[int] | None = None, weights: Sequence[float] | None = None) -> None:
        """An expert's error reaches the output times the router's weight, so its tokens count by that."""
        add_squares(self.sums, x, rows, weights)
        self.tokens += x.tokens if rows is None else len(rows)

    def finish(self, damp: float, most_tokens: int) -> bool:
        """False if it is not finite."""
        sums = self.sums
        for block in blocks(len(sums)):
            sums[block, : block.start] = sums[: block.start, block].T
            sums[block, block] = np.triu(sums[block, block]) + np.triu(sums[block, block], 1).T
        ridge = ridge_for(sums.diagonal(), min(self.tokens, most_tokens), damp)
        self.ridge[:] = 0 if ridge is None else ridge
        return ridge is not None

    def times(self, x: Floats, algebra: LinearAlgebra) -> Floats:
        return algebra.add_product(self.ridge[:, None] * x, self.sums, x)

    def factor(self, group: int, algebra: LinearAlgebra) -> tuple[Floats, NDArray[np.int32]]:
        """For `LinearAlgebra.round`."""
        order = rounding_order(self.sums.diagonal() + self.ridge, group)
        factor = np.empty_like(self.sums)
        while True:
            for block in blocks(len(order), 64):
                np.take(self.sums[order[block]], order, axis=1, out=factor[block], mode="clip")
            factor.ravel()[:: len(order) + 1] += self.ridge[order]
            if algebra.factor(factor):
                return factor, order
            self.ridge *= 10
