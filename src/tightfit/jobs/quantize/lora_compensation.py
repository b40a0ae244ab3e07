"""Finds the LoRA adapter that best compensates for a matrix's quantization error (CLoQ, arXiv 2501.18475)."""

import numpy as np

from tightfit.jobs.quantize.hessian import Hessian
from tightfit.jobs.quantize.writers.format_writer import to_float_type
from tightfit.ops.linalg import Floats, LinearAlgebra

_OVERSAMPLING = 16  # vectors that are iterated beyond the rank
_ITERATIONS = 8
_BYTES_PER_VECTOR_ENTRY = 32  # over all the copies that an iteration makes


def compensation_bytes(rows: int, columns: int, rank: int) -> int:
    """Returns the memory for a matrix's errors and for the vectors that `compensate` iterates."""
    if not rank:
        return 0
    error_bytes = 4 * rows * columns
    return error_bytes + _BYTES_PER_VECTOR_ENTRY * (rows + columns) * (rank + _OVERSAMPLING)


def compensate(errors: Floats, hessian: Hessian | None, rank: int, algebra: LinearAlgebra) -> tuple[Floats, Floats]:
    """Returns LoRA's A [rank, columns] and B [rows, rank] for the errors D. With no `hessian`, H is the identity.

    B holds the top eigenvectors of D H D', rounded to bf16, and A = B' D. They are found by subspace iteration, so
    D H D' itself, which is [rows, rows], is never formed.
    """

    def apply(vectors: Floats) -> Floats:
        """Returns D H D' vectors."""
        projected = algebra.matmul(errors, vectors, transposed=True)
        weighted = hessian.matmul(projected, algebra) if hessian else projected
        return algebra.matmul(errors, weighted)

    num_vectors = min(rank + _OVERSAMPLING, *errors.shape)
    basis = np.random.default_rng(0).standard_normal((len(errors), num_vectors), np.float32)
    for _ in range(_ITERATIONS):
        basis = np.ascontiguousarray(np.linalg.qr(apply(basis)).Q)

    eigenvectors = np.linalg.eigh(algebra.matmul(basis, apply(basis), transposed=True)).eigenvectors
    top = eigenvectors[:, ::-1][:, :rank]  # eigh sorts by rising eigenvalue
    missing = rank - top.shape[1]  # if the matrix is smaller than the rank
    lora_b = algebra.matmul(basis, np.pad(top, ((0, 0), (0, missing))).copy())
    lora_b = _round_to_bf16(lora_b)
    lora_a = algebra.matmul(lora_b, errors, transposed=True)
    return lora_a, lora_b


def _round_to_bf16(values: Floats) -> Floats:
    return (to_float_type(values, "bf16").astype(np.uint32) << 16).view(np.float32)
