"""The solver on a GPU: does `MatrixSolver`'s work for as many experts at once as the GPU's memory holds."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from typing import Self

import numpy as np

from tightfit import ops
from tightfit.jobs.quantize.hessian import RIDGE_GROWTH, Hessian, activation_order, compute_ridge
from tightfit.jobs.quantize.module_targets import GPTQ_CLIPS, ROUNDING_CLIPS, ModuleTarget
from tightfit.jobs.quantize.observer import ObservedInput
from tightfit.jobs.quantize.recipe import Recipe
from tightfit.jobs.quantize.report import MatrixErrors, SolvedMatrix
from tightfit.jobs.quantize.solver import (
    MatrixSolver,
    non_finite_input_error,
    non_finite_weight_error,
)
from tightfit.jobs.quantize.source_reader import rows_per_block
from tightfit.jobs.quantize.targets import QuantTarget, TargetsByExpert
from tightfit.ops.gpu import gptq
from tightfit.ops.gpu.arena import explain_out_of_memory
from tightfit.ops.linalg import ROW_PANEL, Floats, QuantGrid, blocks

# These include a margin, since torch cannot use all the gaps that it leaves in its memory.
_FACTOR_COPIES = 5
_WEIGHT_COPIES = 10
_BYTES_PER_TRIAL_VALUE = 8
_EXTRA_TRIAL_VALUES = 8  # a clip is tried on a group's weights, and has its own scale, offset, loss and temporaries

_MAX_EXPERTS_PER_BATCH = 256
"""The most experts that are solved as one batch."""


def min_solver_bytes(target: QuantTarget) -> int:
    """Returns the least GPU memory that solving a matrix takes, besides its Hessian.

    A matrix can be solved a few rows at a time, unless it cannot be split or gets an adapter.
    """
    needs_all_rows = target.source.unsplittable or target.has_adapter
    rows = target.source.rows if needs_all_rows else ROW_PANEL
    return _factor_bytes(target) + rows * _row_bytes(target)


def _grid(target: QuantTarget) -> QuantGrid:
    assert isinstance(target, ModuleTarget)  # a GGUF's blocks are solved on the CPU alone
    return target.module.grid


def _factor_bytes(target: QuantTarget) -> int:
    return _FACTOR_COPIES * Hessian.bytes_for(target.source.columns)


def _row_bytes(target: QuantTarget) -> int:
    """Returns the GPU memory for each of a matrix's rows that is being solved."""
    grid = _grid(target)
    trial_values = len(GPTQ_CLIPS[grid.bits]) * (grid.group + _EXTRA_TRIAL_VALUES)
    return _WEIGHT_COPIES * 4 * target.source.columns + _BYTES_PER_TRIAL_VALUE * trial_values


class _GpuHessian:
    """The `InputSink` for one Hessian of a `HessianStack`."""

    def __init__(self, stack: gptq.HessianStack, index: int) -> None:
        self._stack = stack
        self._index = index
        self.tokens = 0

    def add(self, observed: ObservedInput) -> None:
        self._stack.add(self._index, observed.x, observed.rows, observed.weights)
        self.tokens += len(observed.tokens)


class GpuSolver(ExitStack):
    """A context that holds some experts' `hessians` on a GPU, and solves their matrices in batches.

    A dense linear counts as a single expert. Private methods take `experts` as a slice of those in `by_expert`.

    Args:
        gpu: It has the Hessians' memory reserved already.
        host_solver: Reads the source, fits the adapters and writes the output.
    """

    def __init__(self, gpu: ops.Gpu, by_expert: TargetsByExpert, recipe: Recipe, host_solver: MatrixSolver) -> None:
        super().__init__()
        self._gpu = gpu
        self._by_expert = by_expert
        self._targets = list(by_expert.values())
        self._recipe = recipe
        self._host_solver = host_solver
        self._available_bytes = gpu.budget - gpu.overhead

    def __enter__(self) -> Self:
        columns = self._targets[0][0].source.columns
        with explain_out_of_memory(self._gpu):
            self._stack = gptq.HessianStack(self._gpu, len(self._targets), columns)
        self.enter_context(closing(self._stack))
        self.enter_context(explain_out_of_memory(self._gpu))
        self.hessians = {expert: _GpuHessian(self._stack, index) for index, expert in enumerate(self._by_expert)}
        return self

    def solve(self, max_effective_tokens: int) -> Iterator[SolvedMatrix]:
        """Quantizes and writes every matrix, once the `hessians` have been collected."""
        self._finish_hessians(max_effective_tokens)
        for experts in blocks(len(self._targets), self._experts_per_batch()):
            use_gptq = self._recipe.gptq and any(self._trusted[experts])
            # A stack is the same matrix of each expert. Stacks that have one group size share their factors.
            stacks_by_group_size = defaultdict[int, list[Sequence[QuantTarget]]](list)
            for targets in zip(*self._targets[experts], strict=True):
                stacks_by_group_size[_grid(targets[0]).group].append(targets)
            for group_size, stacks in stacks_by_group_size.items():
                feedback = self._factor(experts, group_size) if use_gptq else None
                for stack in stacks:
                    self._stack.empty_cache()
                    yield from self._solve_stack(experts, stack, feedback)
                del feedback  # frees it before the next is made

    def _finish_hessians(self, max_effective_tokens: int) -> None:
        """Works out each Hessian's ridge, and whether it has enough tokens to be trusted."""
        recipe = self._recipe
        self._diagonals = self._stack.diagonals()
        self._tokens = [hessian.tokens for hessian in self.hessians.values()]
        self._trusted = [recipe.has_enough_tokens(expert, hessian.tokens) for expert, hessian in self.hessians.items()]
        self._ridges = np.empty_like(self._diagonals)
        for index, targets in enumerate(self._targets):
            ridge = compute_ridge(self._diagonals[index], min(self._tokens[index], max_effective_tokens), recipe.damp)
            if ridge is None:
                raise non_finite_input_error(targets[0])
            self._ridges[index] = ridge

    def _experts_per_batch(self) -> int:
        """Returns the size that splits the experts evenly into the fewest batches that fit."""
        expert_bytes = max(
            _factor_bytes(target) + target.source.rows * _row_bytes(target) for target in self._targets[0]
        )
        max_experts = max(1, min(_MAX_EXPERTS_PER_BATCH, self._available_bytes // expert_bytes))
        num_batches = math.ceil(len(self._targets) / max_experts)
        return math.ceil(len(self._targets) / num_batches)

    def _factor(self, experts: slice, group_size: int) -> gptq.ErrorFeedback:
        """Factors some experts' Hessians. The ridge of any that is not positive definite is raised until it is."""
        ridges = self._ridges[experts]
        orders = np.stack([activation_order(diagonal, (group_size,)) for diagonal in self._diagonals[experts] + ridges])
        while True:
            self._stack.empty_cache()
            feedback, failed = self._stack.factor(experts, ridges, orders)
            if not any(failed):
                return feedback
            ridges[failed] *= RIDGE_GROWTH
            del feedback  # frees it before the next attempt

    def _solve_stack(
        self, experts: slice, targets: Sequence[QuantTarget], feedback: gptq.ErrorFeedback | None
    ) -> Iterator[SolvedMatrix]:
        """Quantizes and writes the same matrix of each of some experts, as many rows at a time as fit."""
        grid = _grid(targets[0])
        untrusted = [index for index, trusted in enumerate(self._trusted[experts]) if not trusted]
        totals = np.zeros((3, len(targets)))  # each matrix's signal, error and rounding error
        removed_by_adapter = [0.0] * len(targets)
        for rows in blocks(targets[0].source.rows, self._rows_at_once(targets)):
            reader = self._host_solver.source
            sources = (reader.read_rows(target.source.slice_rows(rows.start, rows.stop)) for target in targets)
            weights = self._stack.upload_weights(len(targets), rows.stop - rows.start, sources)
            is_finite = gptq.finite(weights)
            if not all(is_finite):
                raise non_finite_weight_error(targets[is_finite.index(False)])

            nearest = gptq.round_to_nearest(weights, grid, ROUNDING_CLIPS)
            quantized = nearest
            if feedback:
                quantized = gptq.round_with_feedback(feedback, weights, grid, GPTQ_CLIPS[grid.bits])
                quantized.copy_from(nearest, untrusted)
            totals += [self._stack.quadratic(experts, x) for x in (weights, quantized.errors, nearest.errors)]

            for index, target in enumerate(targets):
                for block in blocks(rows.stop - rows.start, rows_per_block(target.source, threads=1)):
                    self._host_solver.output.write_codes(
                        target, rows.start + block.start, quantized.codes_of(index, block)
                    )
                if target.has_adapter:
                    removed = self._write_adapter(target, experts.start + index, quantized.errors_of(index))
                    removed_by_adapter[index] = removed
            del weights, quantized, nearest  # frees them before the next rows are uploaded

        for index, target in enumerate(targets):
            signal, error, rounding = totals[:, index].tolist()
            compensated = max(0.0, error - removed_by_adapter[index])
            errors = MatrixErrors(signal=signal, error=error, rounding=rounding, compensated=compensated)
            yield SolvedMatrix(target, errors, self._tokens[experts.start + index])

    def _rows_at_once(self, targets: Sequence[QuantTarget]) -> int:
        """Returns how many rows of each matrix of a stack fit in memory: all of them, or else whole panels."""
        target = targets[0]
        rows = (self._available_bytes // len(targets) - _factor_bytes(target)) // _row_bytes(target)
        return target.source.rows if rows >= target.source.rows else rows - rows % ROW_PANEL

    def _write_adapter(self, target: QuantTarget, index: int, errors: Floats) -> float:
        """Copies a Hessian to the host and fits the adapter there. Returns how much of the error that removes."""
        hessian = Hessian(errors.shape[1])
        hessian.sums = self._stack.sums(index)
        hessian.ridge = self._ridges[index]
        return self._host_solver.write_adapter(target, errors, hessian, trusted=self._trusted[index])
