"""Arithmetic on plain float32 matrices, mostly for quantizing. No result depends on threads or on batching."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tightfit.ops import _native
from tightfit.ops._native import ROW_PANEL, Rows, rounding_bytes
from tightfit.ops.backend import Activation
from tightfit.ops.cpu import CpuBackend
from tightfit.ops.device import Device

__all__ = [
    "ROW_PANEL",
    "Floats",
    "LinearAlgebra",
    "QuantGrid",
    "QuantizedRows",
    "add_squares",
    "blocks",
    "rounding_bytes",
]

Floats = NDArray[np.float32]
_BLOCK = 256


class QuantGrid(NamedTuple):
    """The values that a group's codes can stand for. See csrc/kernels.h."""

    bits: int
    group: int
    offset: Literal["none", "bias", "steps"]
    scale_type: str


class QuantizedRows(NamedTuple):
    """value = (code + half the codes' range) * scale + offset"""

    codes: NDArray[np.int8]
    """[rows, columns]"""
    scales: Floats
    offsets: Floats
    """[rows, groups], like the scales."""


def blocks(size: int, step: int = _BLOCK) -> Iterator[slice]:
    return (slice(first, min(first + step, size)) for first in range(0, size, step))


def add_squares(
    sums: Floats, x: Activation, rows: Sequence[int] | None = None, weights: Sequence[float] | None = None
) -> None:
    """Adds x' x to the upper triangle of `sums`: for all tokens, or for some `rows`, each times its weight."""
    assert isinstance(x.backend, CpuBackend)
    values = x.array[:, : len(sums)]
    for block in blocks(len(rows)) if rows is not None else [slice(None)]:
        part = values if rows is None else values[rows[block]]
        if weights is not None:
            part *= np.array(weights[block], np.float32)[:, None]
        x.backend.machine.add_product(Rows(sums), Rows(part), Rows(part), 1, True, True)


class LinearAlgebra:
    def __init__(self, machine: _native.Machine) -> None:
        self._machine = machine

    @classmethod
    def on(cls, device: Device) -> "LinearAlgebra":
        """For a caller that has no back end."""
        return cls(_native.Machine(device.instruction_set, device.threads))

    def expand(self, slice: _native.Slice, first: int, out: Floats) -> None:
        """Decodes rows of a weight."""
        self._machine.expand_rows(slice, first, Rows(out))

    def add_product(self, c: Floats, a: Floats, b: Floats, scale: float = 1, transposed: bool = False) -> Floats:
        """c += scale * a b, or scale * a' b."""
        self._machine.add_product(Rows(c), Rows(a), Rows(b), scale, transposed, False)
        return c

    def product(self, a: Floats, b: Floats, transposed: bool = False) -> Floats:
        return self.add_product(np.zeros((a.shape[transposed], b.shape[1]), np.float32), a, b, 1, transposed)

    def quadratic(self, x: Floats, h: Floats | None) -> float:
        """tr(x H x'), at half the work since H is symmetric. None stands for the identity."""
        if h is None:
            return float(np.einsum("ij,ij->i", x, x).sum(dtype=np.float64))
        total = 0.0
        for block in blocks(len(h)):
            right = self.product(x[:, block], h[block, block])
            if before := block.start:
                self.add_product(right, x[:, :before], h[:before, block], 2)
            total += float(np.einsum("ij,ij->i", right, x[:, block]).sum(dtype=np.float64))
        return total

    def factor(self, h: Floats) -> bool:
        """Replaces the upper triangle of H = U' D U by U, with D on its diagonal. False if H is not definite."""
        return self._machine.factor(Rows(h))

    def round(
        self,
        weights: Floats,
        grid: QuantGrid,
        clips: Sequence[float],
        factor: Floats | None = None,
        order: NDArray[np.int32] | None = None,
    ) -> QuantizedRows | None:
        """Leaves the errors in the weights' place. None if a weight is not finite.

        With the `factor` of a Hessian whose columns are in this `order`, each column's error is fed to those before it.
        """
        rows, columns = weights.shape
        scales, offsets = np.empty((2, rows, columns // grid.group), np.float32)
        found = QuantizedRows(np.empty(weights.shape, np.int8), scales, offsets)
        native = _native.Grid(grid.bits, grid.group, _native.Offset[grid.offset], _native.Type[grid.scale_type])
        order = np.arange(columns, dtype=np.int32) if order is None else order
        feedback = None if factor is None else Rows(factor)
        finite = self._machine.round(
            native, clips, Rows(weights), feedback, order, found.codes, Rows(scales), Rows(offsets)
        )
        return found if finite else None
