"""GPTQ on many matrices at once. Its columns must be taken in turn, so only a stack of them can fill a card.

csrc/kernels/rounding.h explains the method, and this follows it step for step.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tightfit.ops.backend import Activation
from tightfit.ops.device import Gpu
from tightfit.ops.gpu.arena import BLOCK_FLOATS, DTYPES, give_back, uploaded
from tightfit.ops.linalg import Floats, QuantGrid, QuantizedRows, blocks


class ErrorFeedback(NamedTuple):
    factors: Tensor
    """U of H = U' D U, with D on its diagonal, [matrices, columns, columns]."""
    orders: Tensor


class RoundedStack(NamedTuple):
    """As `QuantizedRows`, for a stack of matrices, with the weights less what the codes stand for."""

    codes: Tensor
    scales: Tensor
    offsets: Tensor
    errors: Tensor

    def codes_of(self, matrix: int, rows: slice) -> QuantizedRows:
        return QuantizedRows(*(each[matrix, rows].contiguous().cpu().numpy() for each in self[:3]))

    def errors_of(self, matrix: int) -> Floats:
        return self.errors[matrix].contiguous().cpu().numpy()

    def take(self, other: "RoundedStack", matrices: Sequence[int]) -> None:
        for matrix in matrices:
            for ours, theirs in zip(self, other, strict=True):
                ours[matrix] = theirs[matrix]


class HessianStack:
    """A stack of them, for matrices that are as wide."""

    def __init__(self, gpu: Gpu, count: int, columns: int) -> None:
        self._device = torch.device(gpu.name)
        self._sums = torch.zeros(count, columns, columns, dtype=torch.float32, device=self._device)

    def add(self, number: int, x: Activation, rows: Sequence[int] | None, weights: Sequence[float] | None) -> None:
        sums = self._sums[number]
        for block in blocks(x.tokens if rows is None else len(rows), max(1, BLOCK_FLOATS // len(sums))):
            part = x.array[block if rows is None else uploaded(rows[block], np.int64, self._device), : len(sums)]
            part = part if weights is None else part * uploaded(weights[block], np.float32, self._device)[:, None]
            sums.addmm_(part.T, part)

    def diagonals(self) -> Floats:
        return self._sums.diagonal(0, 1, 2).contiguous().cpu().numpy()

    def sums(self, number: int) -> Floats:
        return self._sums[number].cpu().numpy()

    def factor(self, numbers: slice, ridges: Floats, orders: NDArray[np.int32]) -> tuple[ErrorFeedback, list[bool]]:
        """With whether each was not definite."""
        order, sums = uploaded(orders, np.int64, self._device), self._sums[numbers]
        sums = sums.gather(1, order[..., None].expand_as(sums)).gather(2, order[:, None].expand_as(sums))
        sums.diagonal(0, 1, 2).add_(uploaded(ridges, np.float32, self._device).gather(1, order))
        factors, failed = torch.linalg.cholesky_ex(sums, upper=True)
        roots = factors.diagonal(0, 1, 2).clone()
        factors.div_(roots[..., None]).diagonal(0, 1, 2).copy_(roots.square())
        return ErrorFeedback(factors, order), failed.bool().tolist()

    def stack(self, count: int, rows: int, matrices: Iterable[Iterable[tuple[int, Floats]]]) -> Tensor:
        """Weights, each as its blocks of rows."""
        weights = self._sums.new_empty(count, rows, self._sums.shape[1])
        for matrix, parts in zip(weights, matrices, strict=True):
            for first, values in parts:
                matrix[first : first + len(values)] = torch.from_numpy(values)
        return weights

    def quadratic(self, numbers: slice, x: Tensor) -> list[float]:
        """Each tr(x H x')."""
        return (x @ self._sums[numbers]).mul_(x).sum((1, 2)).tolist()

    def tidy(self) -> None:
        give_back(self._device)

    def close(self) -> None:
        del self._sums
        self.tidy()


def finite(weights: Tensor) -> list[bool]:
    return weights.isfinite().flatten(1).all(1).tolist()


def round_plainly(weights: Tensor, grid: QuantGrid, clips: Sequence[float]) -> RoundedStack:
    """Each group takes the clip with the least squared error."""
    groups = torch.unflatten(weights, 2, (-1, grid.group))
    low, high = groups.aminmax(dim=3, keepdim=True)
    scales, offsets = _levels(low, high, weights.new_tensor(clips).view(-1, 1, 1, 1, 1), grid)

    def rounded(scale: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
        codes = _nearest(groups, _reciprocal(scale), offset, grid)
        return codes, torch.addcmul(offset, codes, scale).neg_().add_(groups)

    losses = [rounded(*levels)[1].square_().sum(3, keepdim=True) for levels in zip(scales, offsets, strict=True)]
    best = torch.stack(losses).argmin(0, keepdim=True)
    scale, offset = scales.gather(0, best)[0], offsets.gather(0, best)[0]
    codes, errors = rounded(scale, offset)
    return RoundedStack(_signed(codes.flatten(2), grid), scale[..., 0], offset[..., 0], errors.flatten(2))


def round_with(feedback: ErrorFeedback, weights: Tensor, grid: QuantGrid, clips: Sequence[float]) -> RoundedStack:
    """From the last column to the first. Every clip is tried on a whole group at once, and each row keeps its best."""
    (factors, orders), (count, rows, columns), size = feedback, weights.shape, grid.group
    by_column = orders[..., None].expand(-1, -1, rows)
    panel = weights.mT.gather(1, by_column)  # [matrices, columns, rows]: weights, which become their errors
    codes = torch.empty_like(panel, dtype=torch.int8)
    scales, offsets = (panel.new_empty(count, columns // size, rows) for _ in range(2))
    shares, errors = panel.new_tensor(clips)[:, None], panel.new_empty(count, size, len(clips), rows)
    tried = torch.empty_like(errors, dtype=torch.uint8)
    for start in reversed(range(0, columns, size)):
        group, later = slice(start, start + size), slice(start + size, None)
        targets = torch.baddbmm(panel[:, group], factors[:, group, later], panel[:, later])
        scale, offset = _levels(*targets.aminmax(dim=1, keepdim=True), shares, grid)
        inverse, losses, own = _reciprocal(scale), torch.zeros_like(scale), factors[:, group, group]
        for k in reversed(range(size)):
            target = (own[:, k, None, k + 1 :] @ errors[:, k + 1 :].flatten(2)).view_as(scale).add_(targets[:, k, None])
            tried[:, k] = code = _nearest(target, inverse, offset, grid)
            value = torch.addcmul(offset, code, scale)
            torch.sub(panel[:, start + k, None], value, out=errors[:, k])
            losses.addcmul_(target.sub_(value).square_(), own[:, k, k, None, None])
        best = losses.argmin(1, keepdim=True)
        scales[:, start // size], offsets[:, start // size] = scale.gather(1, best)[:, 0], offset.gather(1, best)[:, 0]
        best = best[:, None].expand(-1, size, -1, -1)
        panel[:, group], codes[:, group] = (
            errors.gather(2, best)[:, :, 0],
            _signed(tried.gather(2, best)[:, :, 0], grid),
        )

    def restored(values: Tensor, places: Tensor) -> Tensor:
        return torch.empty_like(values).scatter_(1, places, values).mT

    by_group = (orders[:, ::size, None] // size).expand(-1, -1, rows)
    return RoundedStack(
        restored(codes, by_column), restored(scales, by_group), restored(offsets, by_group), restored(panel, by_column)
    )


def _levels(low: Tensor, high: Tensor, clips: Tensor, grid: QuantGrid) -> tuple[Tensor, Tensor]:
    """Scales and offsets, as a reader will find them."""
    top, dtype = 2**grid.bits - 1, DTYPES[grid.scale_type]

    def stored(values: Tensor) -> Tensor:
        return values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype).float()

    if grid.offset != "bias":
        low, high = low.clamp(max=0), high.clamp(min=0)
    if grid.offset == "none":
        scale = stored(torch.where(high > -low, -high, -low) / ((top + 1) / 2) * clips)
        return scale, scale * -((top + 1) / 2)
    scale = stored((step := high / top - low / top) * clips)
    if grid.offset == "bias":
        return scale, stored(low / 2 + high / 2 - scale * (top / 2))
    return scale, -scale * (-low * _reciprocal(step)).clamp_(0, top).round_()


def _reciprocal(values: Tensor) -> Tensor:
    return torch.where(values.abs() > 1e-30, values.reciprocal(), 0)


def _nearest(values: Tensor, inverse: Tensor, offset: Tensor, grid: QuantGrid) -> Tensor:
    return (values - offset).mul_(inverse).clamp_(0, 2**grid.bits - 1).round_()


def _signed(codes: Tensor, grid: QuantGrid) -> Tensor:
    return codes.short().sub(1 << grid.bits - 1).to(torch.int8)
