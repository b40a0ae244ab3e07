"""The low-rank term that best makes up for a matrix's error (CLoQ, arXiv 2501.18475)."""

import numpy as np

from tightfit.jobs.quantize.hessian import Hessian
from tightfit.jobs.quantize.writers.writer import narrowed
from tightfit.ops.linalg import Floats, LinearAlgebra

_SPARE_VECTORS, _ITERATIONS = 16, 8


def compensation_bytes(rows: int, columns: int, rank: int) -> int:
    """The errors, and some copies of the vectors being iterated."""
    return 4 * rows * columns + 32 * (rows + columns) * (rank + _SPARE_VECTORS) if rank else 0


def compensate(errors: Floats, hessian: Hessian | None, rank: int, algebra: LinearAlgebra) -> tuple[Floats, Floats]:
    """A [rank, columns] and B [rows, rank]: B has the top eigenvectors of D H D' in bf16, and A = B' D.

    They are found by subspace iteration, so that D H D' itself, [rows, rows], is never formed.
    """

    def times(vectors: Floats) -> Floats:
        inner = algebra.product(errors, vectors, transposed=True)
        return algebra.product(errors, hessian.times(inner, algebra) if hessian else inner)

    shape = len(errors), min(rank + _SPARE_VECTORS, *errors.shape)
    basis = np.random.default_rng(0).standard_normal(shape, np.float32)
    for _ in range(_ITERATIONS):
        basis = np.ascontiguousarray(np.linalg.qr(times(basis)).Q)
    rotation = np.linalg.eigh(algebra.product(basis, times(basis), transposed=True)).eigenvectors[:, ::-1][:, :rank]
    b = algebra.product(basis, np.pad(rotation, ((0, 0), (0, rank - rotation.shape[1]))).copy())
    b = (narrowed(b, "bf16").astype(np.uint32) << 16).view(np.float32)
    return algebra.product(b, errors, transposed=True), b
