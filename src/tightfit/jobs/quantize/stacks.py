"""`Solver`'s work on a card, for as many experts at once as it has room for."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from typing import Self

import numpy as np

from tightfit import ops
from tightfit.jobs.quantize.contents import Contents
from tightfit.jobs.quantize.hessian import Hessian, ridge_for, rounding_order
from tightfit.jobs.quantize.report import Errors, Solved
from tightfit.jobs.quantize.solver import GPTQ_CLIPS, ROUNDING_CLIPS, Solver, bad_input, not_finite
from tightfit.jobs.quantize.source import block_rows
from tightfit.jobs.quantize.targets import ByExpert, Target
from tightfit.ops.gpu import gptq
from tightfit.ops.gpu.arena import room_on
from tightfit.ops.linalg import ROW_PANEL, Floats, blocks

# With a margin, since torch cannot use all the gaps that it leaves.
_FACTOR_COPIES, _WEIGHT_COPIES, _TRIAL_BYTES = 5, 10, 8
_MOST_TOGETHER = 256


def _bytes(target: Target, rows: int) -> int:
    columns, grid = target.source.columns, target.output.grid
    row = _WEIGHT_COPIES * 4 * columns + _TRIAL_BYTES * len(GPTQ_CLIPS[grid.bits]) * (grid.group + 8)
    return _FACTOR_COPIES * Hessian.bytes_for(columns) + rows * row


def least_bytes(target: Target, contents: Contents) -> int:
    """Beside its Hessian. A matrix may be taken some rows at a time, unless it is to be compensated."""
    whole = target.source.whole or contents.adapter_entries(target.output)
    return _bytes(target, target.source.rows if whole else ROW_PANEL)


class _Sums:
    def __init__(self, stack: gptq.HessianStack, number: int) -> None:
        self._stack, self._number, self.tokens = stack, number, 0

    def add(self, x: ops.Activation, rows: Sequence[int] | None = None, weights: Sequence[float] | None = None) -> None:
        self._stack.add(self._number, x, rows, weights)
        self.tokens += x.tokens if rows is None else len(rows)


class Stack(ExitStack):
    def __init__(self, gpu: ops.Gpu, by_expert: ByExpert, contents: Contents) -> None:
        """`gpu` has the Hessians' room reserved."""
        super().__init__()
        self._gpu, self._by_expert, self._contents = gpu, by_expert, contents
        self._targets = list(by_expert.values())

    def __enter__(self) -> Self:
        with room_on(self._gpu):
            self._stack = gptq.HessianStack(self._gpu, len(self._targets), self._targets[0][0].source.columns)
        self.enter_context(closing(self._stack))
        self.enter_context(room_on(self._gpu))
        self.hessians = {expert: _Sums(self._stack, number) for number, expert in enumerate(self._by_expert)}
        return self

    def solve(self, solver: Solver, most_tokens: int) -> Iterator[Solved]:
        recipe, self._diagonals = self._contents.recipe, self._stack.diagonals()
        self._tokens = [each.tokens for each in self.hessians.values()]
        self._trusted = [recipe.trusts(expert, each.tokens) for expert, each in self.hessians.items()]
        self._ridges = np.empty_like(self._diagonals)
        for number, targets in enumerate(self._targets):
            ridge = ridge_for(self._diagonals[number], min(self._tokens[number], most_tokens), recipe.damp)
            if ridge is None:
                raise bad_input(targets[0])
            self._ridges[number] = ridge
        room = self._gpu.budget - self._gpu.overhead
        largest = max(_bytes(target, target.source.rows) for target in self._targets[0])
        count = -(-len(self._targets) // max(1, min(_MOST_TOGETHER, room // largest)))
        for numbers in blocks(len(self._targets), -(-len(self._targets) // count)):
            by_group = defaultdict[int, list[Sequence[Target]]](list)
            for alike in zip(*self._targets[numbers], strict=True):
                by_group[alike[0].output.grid.group].append(alike)
            for group, stacks in by_group.items():
                feedback = self._factor(numbers, group) if recipe.gptq and any(self._trusted[numbers]) else None
                for matrices in stacks:
                    self._stack.tidy()
                    yield from self._solve(solver, numbers, matrices, feedback, room)
                del feedback

    def _factor(self, numbers: slice, group: int) -> gptq.ErrorFeedback:
        ridges = self._ridges[numbers]
        orders = np.stack([rounding_order(each, group) for each in self._diagonals[numbers] + ridges])
        while True:
            self._stack.tidy()
            feedback, failed = self._stack.factor(numbers, ridges, orders)
            if not any(failed):
                return feedback
            ridges[failed] *= 10
            del feedback

    def _solve(
        self, solver: Solver, numbers: slice, targets: Sequence[Target], feedback: gptq.ErrorFeedback | None, room: int
    ) -> Iterator[Solved]:
        """The same matrix of each of some experts."""
        first, stack, trusted = targets[0], self._stack, self._trusted[numbers]
        grid, rows, fixed = first.output.grid, first.source.rows, _bytes(first, 0)
        fitting = (room // len(targets) - fixed) // (_bytes(first, 1) - fixed)
        totals, made_up = np.zeros((3, len(targets))), np.zeros(len(targets))
        for part in blocks(rows, rows if fitting >= rows else fitting - fitting % ROW_PANEL):
            sources = (solver.source.rows(target.source.cut(part.start, part.stop)) for target in targets)
            weights = stack.stack(len(targets), part.stop - part.start, sources)
            if not all(finite := gptq.finite(weights)):
                raise not_finite(targets[finite.index(False)])
            rounded = plain = gptq.round_plainly(weights, grid, ROUNDING_CLIPS)
            if feedback:
                rounded = gptq.round_with(feedback, weights, grid, GPTQ_CLIPS[grid.bits])
                rounded.take(plain, [at for at, each in enumerate(trusted) if not each])
            totals += [stack.quadratic(numbers, x) for x in (weights, rounded.errors, plain.errors)]
            for at, target in enumerate(targets):
                for block in blocks(part.stop - part.start, block_rows(target.source, 1)):
                    solver.write(target, part.start + block.start, rounded.codes_of(at, block))
                if self._contents.adapter_entries(target.output):
                    made_up[at] = self._compensate(solver, target, numbers.start + at, rounded.errors_of(at))
            del weights, rounded, plain
        for target, tokens, (signal, error, rounding), less in zip(
            targets, self._tokens[numbers], totals.T.tolist(), made_up.tolist(), strict=True
        ):
            yield Solved(target, Errors(signal, error, rounding, max(0.0, error - less)), tokens)

    def _compensate(self, solver: Solver, target: Target, number: int, errors: Floats) -> float:
        hessian = Hessian(errors.shape[1])
        hessian.sums, hessian.ridge = self._stack.sums(number), self._ridges[number]
        return solver.compensate(target, errors, hessian, self._trusted[number])
