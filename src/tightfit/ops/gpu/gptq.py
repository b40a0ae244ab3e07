"""GPTQ on a GPU, for a stack of matrices at once.

GPTQ takes a matrix's columns one after another, so only many matrices together can keep a GPU busy.
csrc/kernels/rounding.h explains the method, and this follows it step for step.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tightfit.ops.device import Gpu
from tightfit.ops.gpu.arena import DTYPES, empty_cache, rows_per_block, to_device
from tightfit.ops.linalg import Floats, QuantGrid, QuantizedRows, blocks
from tightfit.ops.operands import Activation

_MIN_INVERTIBLE = 1e-30


class ErrorFeedback(NamedTuple):
    """The factored Hessians that say how each column's error is fed to the columns before it."""

    factors: Tensor
    """U of H = U' D U, with D on its diagonal, [matrices, columns, columns]."""
    orders: Tensor
    """The weights' column for each column of a factor, [matrices, columns]."""


class RoundedStack(NamedTuple):
    """A stack of quantized matrices. The first three fields are as in `QuantizedRows`, with a leading dimension."""

    codes: Tensor
    scales: Tensor
    offsets: Tensor
    errors: Tensor
    """The weights minus the values that the codes stand for."""

    def codes_of(self, matrix: int, rows: slice) -> QuantizedRows:
        """Returns some rows of one matrix, on the host."""
        return QuantizedRows(
            codes=_to_host(self.codes[matrix, rows]),
            scales=_to_host(self.scales[matrix, rows]),
            offsets=_to_host(self.offsets[matrix, rows]),
        )

    def errors_of(self, matrix: int) -> Floats:
        """Returns one matrix's errors, on the host."""
        return _to_host(self.errors[matrix])

    def copy_from(self, other: "RoundedStack", matrices: Sequence[int]) -> None:
        """Overwrites these matrices with those of `other`."""
        for matrix in matrices:
            for ours, theirs in zip(self, other, strict=True):
                ours[matrix] = theirs[matrix]


class HessianStack:
    """The Hessians of `count` matrices that have the same number of columns, in GPU memory."""

    def __init__(self, gpu: Gpu, count: int, columns: int) -> None:
        self._device = torch.device(gpu.name)
        self._sums = torch.zeros(count, columns, columns, dtype=torch.float32, device=self._device)

    def add(self, number: int, x: Activation, rows: Sequence[int] | None, weights: Sequence[float] | None) -> None:
        """Adds x' x to one Hessian: for all tokens, or for `rows`, each times its weight."""
        x.backend.replayable = False
        sums = self._sums[number]
        columns = len(sums)
        tokens = x.tokens if rows is None else len(rows)
        for block in blocks(tokens, rows_per_block(columns)):
            selected = block if rows is None else to_device(rows[block], np.int64, self._device)
            inputs = x.array[selected, :columns]
            if weights is not None:
                inputs = inputs * to_device(weights[block], np.float32, self._device)[:, None]
            sums.addmm_(inputs.T, inputs)

    def diagonals(self) -> Floats:
        """Returns every Hessian's diagonal, on the host."""
        return _to_host(_diagonals(self._sums))

    def sums(self, number: int) -> Floats:
        """Returns one Hessian, on the host."""
        return self._sums[number].cpu().numpy()

    def factor(self, numbers: slice, ridges: Floats, orders: NDArray[np.int32]) -> tuple[ErrorFeedback, list[bool]]:
        """Factors some Hessians, with `ridges` added to their diagonals and their columns in `orders`.

        Also returns, for each, whether it failed because it was not positive definite.
        """
        order = to_device(orders, np.int64, self._device)
        sums = self._sums[numbers]
        sums = sums.gather(1, order[..., None].expand_as(sums))
        sums = sums.gather(2, order[:, None].expand_as(sums))
        _diagonals(sums).add_(to_device(ridges, np.float32, self._device).gather(1, order))
        factors, failed = torch.linalg.cholesky_ex(sums, upper=True)
        roots = _diagonals(factors).clone()
        factors.div_(roots[..., None])
        _diagonals(factors).copy_(roots.square())
        return ErrorFeedback(factors, order), failed.bool().tolist()

    def upload_weights(self, count: int, rows: int, matrices: Iterable[Iterable[tuple[int, Floats]]]) -> Tensor:
        """Uploads weights as [count, rows, columns]. Each matrix comes as blocks of (first row, values)."""
        weights = self._sums.new_empty(count, rows, self._sums.shape[1])
        for matrix, row_blocks in zip(weights, matrices, strict=True):
            for first, values in row_blocks:
                matrix[first : first + len(values)] = torch.from_numpy(values)
        return weights

    def quadratic(self, numbers: slice, x: Tensor) -> list[float]:
        """Returns tr(x H x') for each of these Hessians and its matrix in `x`."""
        return (x @ self._sums[numbers]).mul_(x).sum((1, 2)).tolist()

    def empty_cache(self) -> None:
        """Returns torch's cached memory to the driver, so that the gaps in it do not count against the budget."""
        empty_cache(self._device)

    def close(self) -> None:
        del self._sums
        self.empty_cache()


def finite(weights: Tensor) -> list[bool]:
    """Returns whether each matrix has only finite values."""
    return weights.isfinite().flatten(1).all(1).tolist()


def round_to_nearest(weights: Tensor, grid: QuantGrid, clips: Sequence[float]) -> RoundedStack:
    """Quantizes by rounding to the nearest code. Each group takes the clip with the least squared error."""
    groups = torch.unflatten(weights, 2, (-1, grid.group))
    low, high = groups.aminmax(dim=3, keepdim=True)
    scales, offsets = _scales_and_offsets(low, high, weights.new_tensor(clips).view(-1, 1, 1, 1, 1), grid)

    def codes_and_errors(scale: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
        codes = _nearest_codes(groups, _reciprocal(scale), offset, grid)
        return codes, torch.addcmul(offset, codes, scale).neg_().add_(groups)

    def loss(scale: Tensor, offset: Tensor) -> Tensor:
        errors = codes_and_errors(scale, offset)[1]
        return errors.square_().sum(3, keepdim=True)

    losses = [loss(scale, offset) for scale, offset in zip(scales, offsets, strict=True)]
    best = torch.stack(losses).argmin(0, keepdim=True)
    scale = scales.gather(0, best)[0]
    offset = offsets.gather(0, best)[0]
    codes, errors = codes_and_errors(scale, offset)
    return RoundedStack(_signed(codes.flatten(2), grid), scale[..., 0], offset[..., 0], errors.flatten(2))


def round_with_feedback(
    feedback: ErrorFeedback, weights: Tensor, grid: QuantGrid, clips: Sequence[float]
) -> RoundedStack:
    """Quantizes with GPTQ, from the last column to the first.

    Every clip is tried on a whole group at once, and each row keeps its best.
    """
    factors, orders = feedback
    count, rows, columns = weights.shape
    size = grid.group
    column_order = orders[..., None].expand(-1, -1, rows)
    # [matrices, columns, rows], in the factors' order. Each group's weights are overwritten by their errors.
    panel = weights.mT.gather(1, column_order)
    codes = torch.empty_like(panel, dtype=torch.int8)
    scales = panel.new_empty(count, columns // size, rows)
    offsets = panel.new_empty(count, columns // size, rows)
    clip_shares = panel.new_tensor(clips)[:, None]
    trial_errors = panel.new_empty(count, size, len(clips), rows)
    trial_codes = torch.empty_like(trial_errors, dtype=torch.uint8)

    for start in reversed(range(0, columns, size)):
        group = slice(start, start + size)
        later = slice(start + size, None)
        # The group's weights, plus the feedback of all later groups.
        targets = torch.baddbmm(panel[:, group], factors[:, group, later], panel[:, later])
        low, high = targets.aminmax(dim=1, keepdim=True)
        scale, offset = _scales_and_offsets(low, high, clip_shares, grid)
        inverse = _reciprocal(scale)
        losses = torch.zeros_like(scale)
        group_factors = factors[:, group, group]
        for k in reversed(range(size)):
            within_group = group_factors[:, k, None, k + 1 :] @ trial_errors[:, k + 1 :].flatten(2)
            target = within_group.view_as(scale).add_(targets[:, k, None])
            code = _nearest_codes(target, inverse, offset, grid)
            trial_codes[:, k] = code
            value = torch.addcmul(offset, code, scale)
            torch.sub(panel[:, start + k, None], value, out=trial_errors[:, k])
            losses.addcmul_(target.sub_(value).square_(), group_factors[:, k, k, None, None])
        best = losses.argmin(1, keepdim=True)
        scales[:, start // size] = scale.gather(1, best)[:, 0]
        offsets[:, start // size] = offset.gather(1, best)[:, 0]
        best_by_column = best[:, None].expand(-1, size, -1, -1)
        panel[:, group] = trial_errors.gather(2, best_by_column)[:, :, 0]
        codes[:, group] = _signed(trial_codes.gather(2, best_by_column)[:, :, 0], grid)

    group_order = (orders[:, ::size, None] // size).expand(-1, -1, rows)
    return RoundedStack(
        codes=_restore_order(codes, column_order),
        scales=_restore_order(scales, group_order),
        offsets=_restore_order(offsets, group_order),
        errors=_restore_order(panel, column_order),
    )


def _restore_order(values: Tensor, order: Tensor) -> Tensor:
    """Converts [matrices, columns, rows] in the factors' order to [matrices, rows, columns] in the weights' own."""
    return torch.empty_like(values).scatter_(1, order, values).mT


def _scales_and_offsets(low: Tensor, high: Tensor, clips: Tensor, grid: QuantGrid) -> tuple[Tensor, Tensor]:
    """Returns the scales and offsets that cover [low, high] with each clip, as they will read back once stored."""
    max_code = 2**grid.bits - 1
    dtype = DTYPES[grid.scale_type]

    def as_stored(values: Tensor) -> Tensor:
        return values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype).float()

    if grid.offset != "bias":  # the range must include 0
        low = low.clamp(max=0)
        high = high.clamp(min=0)
    if grid.offset == "none":
        # There is one more code below zero than above. The scale's sign gives it to the longer side.
        zero_code = (max_code + 1) / 2
        scale = as_stored(torch.where(high > -low, -high, -low) / zero_code * clips)
        return scale, scale * -zero_code
    step = high / max_code - low / max_code
    scale = as_stored(step * clips)
    if grid.offset == "bias":
        return scale, as_stored(low / 2 + high / 2 - scale * (max_code / 2))
    zero_point = (-low * _reciprocal(step)).clamp_(0, max_code).round_()
    return scale, -scale * zero_point


def _reciprocal(values: Tensor) -> Tensor:
    """Returns 1 / values, or 0 where they are nearly 0."""
    return torch.where(values.abs() > _MIN_INVERTIBLE, values.reciprocal(), 0)


def _nearest_codes(values: Tensor, inverse_scale: Tensor, offset: Tensor, grid: QuantGrid) -> Tensor:
    """Returns unsigned codes, as floats."""
    return (values - offset).mul_(inverse_scale).clamp_(0, 2**grid.bits - 1).round_()


def _signed(codes: Tensor, grid: QuantGrid) -> Tensor:
    """Returns unsigned codes minus half their range, as int8."""
    return codes.short().sub(2 ** (grid.bits - 1)).to(torch.int8)


def _diagonals(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=1, dim2=2)


def _to_host(values: Tensor) -> NDArray[Any]:
    return values.contiguous().cpu().numpy()
