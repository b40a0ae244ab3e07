"""Fits a matrix to the unquantized model's outputs, as Qronos does (arXiv 2505.11695).

The matrices that are already quantized make a linear's input x drift from the original model's, x0. The best weights
for x are then not W, but those that come closest to W x0. They are W + W M, where M regresses the drift on the input:

    M = (the sum of (x0 - x) x') H^-1

GPTQ quantizes these corrected weights in place of W. So each matrix undoes what it can of the errors before it.
"""

import numpy as np

from tightfit.jobs.quantize.hessian import Hessian
from tightfit.jobs.quantize.observer import ObservedInput
from tightfit.jobs.quantize.recorded_inputs import RecordedInput
from tightfit.ops.linalg import Floats, LinearAlgebra, blocks

STRENGTH = 0.8
"""The share of the correction that is applied. All of it would fit the calibration text too closely."""
_TRIANGLE_ROWS = 64


class Drift:
    """An `InputSink` that compares a linear's input with the `original` one."""

    def __init__(self, original: RecordedInput, algebra: LinearAlgebra) -> None:
        self._original = original
        self._algebra = algebra
        self._sums = np.zeros((original.columns, original.columns), np.float32)
        """The sum of x (x0 - x)'."""

    def add(self, observed: ObservedInput) -> None:
        for block, inputs in observed.host_blocks(self._original.columns):
            drifts = self._original.subtract(observed.tokens[block], inputs)
            if observed.weights is not None:
                drifts *= np.square(np.array(observed.weights[block], np.float32))[:, None]
            self._algebra.add_matmul(self._sums, inputs, drifts, transposed=True)

    def regress(self, hessian: Hessian) -> Floats:
        """Returns M, given the finished Hessian of the same tokens. It overwrites the sums, so call it only once."""
        factor, _ = hessian.factor(self._algebra)
        _solve_in_place(factor, self._sums, self._algebra)
        _transpose_in_place(self._sums)
        self._sums *= STRENGTH
        return self._sums


def _solve_in_place(factor: Floats, x: Floats, algebra: LinearAlgebra) -> None:
    """Replaces x with H^-1 x, where `factor` holds H = U' D U."""
    row_blocks = list(blocks(len(x), _TRIANGLE_ROWS))
    inverses = [_invert_unit_triangle(factor[rows, rows]) for rows in row_blocks]
    for rows, inverse in zip(row_blocks, inverses, strict=True):
        if rows.start:
            algebra.add_matmul(x[rows], factor[: rows.start, rows], x[: rows.start], scale=-1, transposed=True)
        x[rows] = algebra.matmul(inverse, x[rows], transposed=True)
    x /= factor.diagonal()[:, None]
    for rows, inverse in zip(row_blocks[::-1], inverses[::-1], strict=True):
        if rows.stop < len(x):
            algebra.add_matmul(x[rows], factor[rows, rows.stop :], x[rows.stop :], scale=-1)
        x[rows] = algebra.matmul(inverse, x[rows])


def _invert_unit_triangle(square: Floats) -> Floats:
    """Returns the inverse of the matrix that has ones on its diagonal, and `square`'s entries above it."""
    triangle = np.triu(square, 1) + np.eye(len(square))
    return np.ascontiguousarray(np.linalg.inv(triangle), np.float32)


def _transpose_in_place(square: Floats) -> None:
    for rows in blocks(len(square)):
        for columns in blocks(rows.stop):
            below = square[rows, columns].copy()
            square[rows, columns] = square[columns, rows].T.copy()
            square[columns, rows] = below.T
