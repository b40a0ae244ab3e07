"""Linear algebra on float32 numpy matrices, mostly for GPTQ. No result depends on the threads or on batching."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tightfit.ops._native import ROW_PANEL, Grid, Machine, Offset, Rows, Slice, Type, rounding_bytes
from tightfit.ops.cpu import CpuBackend
from tightfit.ops.device import Device
from tightfit.ops.operands import Activation

__all__ = [
    "ROW_PANEL",
    "Floats",
    "LinearAlgebra",
    "QuantGrid",
    "QuantizedRows",
    "accumulate_hessian",
    "blocks",
    "rounding_bytes",
]

Floats = NDArray[np.float32]
_BLOCK = 256


class QuantGrid(NamedTuple):
    """A quantization grid: the values that a group's codes can stand for. See `Grid` in csrc/kernels.h."""

    bits: int
    group: int
    offset: Literal["none", "bias", "steps"]
    scale_type: str


class QuantizedRows(NamedTuple):
    """Quantized rows of a weight, where value = (code + half the codes' range) * scale + offset."""

    codes: NDArray[np.int8]
    """[rows, columns]"""
    scales: Floats
    """[rows, groups]"""
    offsets: Floats
    """[rows, groups]"""


def blocks(size: int, step: int = _BLOCK) -> Iterator[slice]:
    """Yields consecutive slices of at most `step` items that cover `range(size)`."""
    return (slice(first, min(first + step, size)) for first in range(0, size, step))


def accumulate_hessian(
    sums: Floats, x: Activation, rows: Sequence[int] | None = None, weights: Sequence[float] | None = None
) -> None:
    """Adds x' x to the upper triangle of a Hessian's `sums`: for all tokens, or for `rows`, each times its weight."""
    backend = x.backend
    assert isinstance(backend, CpuBackend)
    backend.replayable = False
    values = x.array[:, : len(sums)]
    for block in [slice(None)] if rows is None else blocks(len(rows)):
        inputs = values if rows is None else values[rows[block]]
        if weights is not None:
            inputs *= np.array(weights[block], np.float32)[:, None]
        backend.machine.add_matmul(Rows(sums), Rows(inputs), Rows(inputs), 1, True, True)  # transposed, upper


class LinearAlgebra:
    """Matmul, factorization and quantization of numpy matrices, on the native kernels and their threads."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine

    @classmethod
    def on(cls, device: Device) -> "LinearAlgebra":
        """Returns one with threads of its own, for a caller that has no back end."""
        return cls(Machine(device.instruction_set, device.threads))

    def dequantize_rows(self, slice: Slice, first: int, out: Floats) -> None:
        """Dequantizes as many rows of a weight as `out` has, from row `first` on."""
        self.machine.dequantize_rows(slice, first, Rows(out))

    def add_matmul(self, c: Floats, a: Floats, b: Floats, scale: float = 1, transposed: bool = False) -> Floats:
        """Computes c += scale * a b, or scale * a' b if `transposed`, and returns `c`."""
        self.machine.add_matmul(Rows(c), Rows(a), Rows(b), scale, transposed, False)  # not only the upper half
        return c

    def matmul(self, a: Floats, b: Floats, transposed: bool = False) -> Floats:
        """Returns a b, or a' b if `transposed`."""
        rows = a.shape[1] if transposed else a.shape[0]
        return self.add_matmul(np.zeros((rows, b.shape[1]), np.float32), a, b, transposed=transposed)

    def quadratic(self, x: Floats, h: Floats | None) -> float:
        """Returns tr(x H x'), at half the work since H is symmetric. None stands for the identity."""
        if h is None:
            return _sum_of_products(x, x)
        total = 0.0
        for block in blocks(len(h)):
            weighted = self.matmul(x[:, block], h[block, block])
            if block.start:
                self.add_matmul(weighted, x[:, : block.start], h[: block.start, block], scale=2)
            total += _sum_of_products(weighted, x[:, block])
        return total

    def factor(self, h: Floats) -> bool:
        """Factors H = U' D U in place: its upper triangle becomes U, with D on the diagonal.

        Returns False if H is not positive definite.
        """
        return self.machine.factor(Rows(h))

    def round(
        self,
        weights: Floats,
        grid: QuantGrid,
        clips: Sequence[float],
        factor: Floats | None = None,
        order: NDArray[np.int32] | None = None,
    ) -> QuantizedRows | None:
        """Quantizes `weights`, and overwrites them with their errors. Returns None if a weight is not finite.

        `clips` are the shares of a group's range to try. Given the `factor` of a Hessian whose columns are in `order`,
        this is GPTQ: each column's error is fed to the columns before it.
        """
        rows, columns = weights.shape
        codes = np.empty(weights.shape, np.int8)
        scales, offsets = np.empty((2, rows, columns // grid.group), np.float32)
        finite = self.machine.round(
            grid=Grid(grid.bits, grid.group, Offset[grid.offset], Type[grid.scale_type]),
            clips=clips,
            weights=Rows(weights),
            factor=None if factor is None else Rows(factor),
            order=np.arange(columns, dtype=np.int32) if order is None else order,
            codes=codes,
            scales=Rows(scales),
            offsets=Rows(offsets),
        )
        return QuantizedRows(codes, scales, offsets) if finite else None


def _sum_of_products(a: Floats, b: Floats) -> float:
    """Returns the sum of a * b: in float32 along each row, and in float64 over the rows."""
    return float(np.einsum("ij,ij->i", a, b).sum(dtype=np.float64))
