"""Quantizes a layer, one matrix after another in the order of their use.

Calibration runs on the output itself, as far as it is written. So each matrix is fitted to what the quantized ones
before it give, at the speed of the integer kernels, and the source is read only once.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from tightfit import ops
from tightfit.formats.resolver import WeightResolver
from tightfit.jobs.quantize.calibration import Chunk
from tightfit.jobs.quantize.contents import Contents
from tightfit.jobs.quantize.hessian import Hessian
from tightfit.jobs.quantize.passes import Pass, Spill, branches
from tightfit.jobs.quantize.report import LayerReport, LayerTally, Solved
from tightfit.jobs.quantize.solver import Solver, bad_input, solver_bytes
from tightfit.jobs.quantize.tap import Tap
from tightfit.jobs.quantize.targets import DOWN, GATE_UP, ByExpert, Target
from tightfit.models.decoder import DecoderModel, ResidualBranch
from tightfit.ops.linalg import blocks
from tightfit.platform import process
from tightfit.sizes import KIB, MIB

_WORTH_OF_A_TOKEN_ID = 8  # in tokens, however often it recurs
_HESSIANS_SHARE = 0.75  # of the spare room; the rest lets more tokens share each read
_CARD_HESSIANS_SHARE = 0.4  # where the rest also lets more matrices be solved together


class Bench(NamedTuple):
    """What a layer is quantized with."""

    solver: Solver
    written: WeightResolver | None
    """The output, if there are tokens to run through it."""
    room: int
    advance: Callable[[int], None]


class Layers:
    def __init__(self, contents: Contents, decoder: DecoderModel, device: ops.Device, chunks: Sequence[Chunk]) -> None:
        self._contents, self._recipe = contents, contents.recipe
        self._decoder, self._device, self._chunks = decoder, device, chunks
        self._sites: dict[tuple[int, str], ByExpert] = {}
        for target in contents.targets.all:
            if site := target.site:
                self._sites.setdefault(site[:2], defaultdict(list))[site.expert].append(target)
        self.count = 1 + max((block for block, _ in self._sites), default=-1)
        """The head is the last, if it is quantized on its own."""
        self._worth = _WORTH_OF_A_TOKEN_ID * len(np.unique(np.concatenate(chunks))) if chunks else 0

    def minimum(self) -> int:
        return max(
            (self._minimum(block, branch) for block in range(self.count) for branch in self._of(block)), default=0
        )

    def gpu_minimum(self) -> int:
        gpu, least = self._device.gpu, 0
        for block, branch in ((each, half) for each in range(self.count) for half in self._of(each)):
            groups = (next(iter(by_expert.values())) for _, by_expert in self._steps(block, branch))
            solving = [self._gpu_minimum(gpu, branch, targets) for targets in groups if gpu]
            least = max(least, self._pass(branch, self._contents.weight_map.formats).gpu_minimum, *solving)
        return least

    def quantize(self, block: int, bench: Bench, before: Spill, after: Spill) -> LayerReport | None:
        """The layer takes the states `before`, which stay as they are, and leaves its own in `after`."""
        began, tally, halves = time.monotonic(), LayerTally(), self._of(block)
        for branch in halves:
            running = self._pass(branch, bench.written) if bench.written else None
            for linear, by_expert in self._steps(block, branch):
                if (gpu := self._device.gpu) and bench.written:
                    solved = self._solve_on(gpu, branch, linear, by_expert, bench, before)
                else:
                    solved = self._solve(self._gather(running, before, linear, by_expert, bench.room), by_expert, bench)
                for each in solved:
                    self._count(each, tally)
                    bench.advance(each.target.source.size)
            if running and (block + 1 < self.count or branch is not halves[-1]):
                running.run(bench.room, before, after)
                before = after
        return tally.report(block if block < len(self._decoder.layers) else "head", time.monotonic() - began)

    def _of(self, block: int) -> Sequence[ResidualBranch]:
        return branches(self._decoder, block)

    def _steps(self, block: int, branch: ResidualBranch) -> list[tuple[str, ByExpert]]:
        linears = [*branch.needs.linears, *([GATE_UP, DOWN] if branch.needs.experts else [])]
        return [(linear, self._sites[block, linear]) for linear in linears if (block, linear) in self._sites]

    def _gather(
        self, running: Pass | None, states: Spill, linear: str, by_expert: ByExpert, room: int
    ) -> Iterator[Hessian | None]:
        """Each expert's Hessian. One pass over the tokens makes as many as fit."""
        if running is None:
            yield from [None] * len(by_expert)
            return
        experts, targets = list(by_expert), next(iter(by_expert.values()))
        columns = targets[0].source.columns
        each, room = Hessian.bytes_for(columns), room - _gathering_bytes(columns)
        spare = room - each - max(running.minimum, self._solver_bytes(targets))
        for batch in blocks(len(experts), 1 + max(0, int(_HESSIANS_SHARE * spare)) // each):
            hessians = {expert: Hessian(columns) for expert in experts[batch]}
            running.run(room - len(hessians) * each, states, None, partial(Tap, linear, hessians))
            process.return_freed_memory()
            yield from map(hessians.pop, experts[batch])

    def _solve(self, gathered: Iterator[Hessian | None], by_expert: ByExpert, bench: Bench) -> Iterator[Solved]:
        for expert, targets in by_expert.items():
            if (hessian := next(gathered)) and not hessian.finish(self._recipe.damp, self._worth):
                raise bad_input(targets[0])
            tokens = hessian.tokens if hessian else None
            for target, errors in bench.solver.solve(targets, hessian, self._recipe.trusts(expert, tokens or 0)):
                yield Solved(target, errors, tokens)
            del hessian  # before the next are gathered

    def _solve_on(
        self, gpu: ops.Gpu, branch: ResidualBranch, linear: str, by_expert: ByExpert, bench: Bench, states: Spill
    ) -> Iterator[Solved]:
        """One pass over the tokens makes as many Hessians as fit, and their matrices are solved together."""
        from tightfit.jobs.quantize.stacks import Stack

        assert bench.written
        experts, targets = list(by_expert), next(iter(by_expert.values()))
        each, least = Hessian.bytes_for(targets[0].source.columns), self._gpu_minimum(gpu, branch, targets)
        for batch in blocks(len(experts), 1 + int(_CARD_HESSIANS_SHARE * (gpu.budget - least)) // each):
            some, held = {expert: by_expert[expert] for expert in experts[batch]}, len(experts[batch]) * each
            with Stack(gpu.beside(held), some, self._contents) as stack:
                running = self._pass(branch, bench.written, held)
                running.run(bench.room, states, None, partial(Tap, linear, stack.hessians))
                yield from stack.solve(bench.solver, self._worth)

    def _count(self, solved: Solved, tally: LayerTally) -> None:
        target, errors, tokens = solved
        tally.add(target.unit, target.output.grid.bits, errors)
        if tokens is not None and target.site and (expert := target.site.expert) is not None:
            tally.count(expert, tokens, fell_back=self._recipe.gptq and not self._recipe.trusts(expert, tokens))

    def _pass(self, branch: ResidualBranch, formats: WeightResolver, beside: int = 0) -> Pass:
        return Pass(self._decoder, branch, formats, self._device.beside(beside), self._chunks)

    def _gpu_minimum(self, gpu: ops.Gpu, branch: ResidualBranch, targets: list[Target]) -> int:
        from tightfit.jobs.quantize.stacks import least_bytes

        running = self._pass(branch, self._contents.weight_map.formats).gpu_minimum
        solving = gpu.overhead + max(least_bytes(target, self._contents) for target in targets)
        return Hessian.bytes_for(targets[0].source.columns) + max(running + (running - gpu.overhead) // 8, solving)

    def _minimum(self, block: int, branch: ResidualBranch) -> int:
        """The output does not exist yet. The source stands in for it, with a margin for its further tables."""
        groups = [next(iter(by_expert.values())) for _, by_expert in self._steps(block, branch)]
        if not self._chunks:
            return max(map(self._solver_bytes, groups), default=0)
        running = self._pass(branch, self._contents.weight_map.formats).minimum
        running += running // 8 + 4 * MIB
        widest = max((targets[0].source.columns for targets in groups), default=0)
        if rank := self._recipe.rank:
            running += 32 * rank * widest + self._device.threads * ops.adapter_bytes(widest)
        solving = max(map(self._solver_bytes, groups), default=0)
        return Hessian.bytes_for(widest) + _gathering_bytes(widest) + max(running, solving)

    def _solver_bytes(self, targets: list[Target]) -> int:
        return max(solver_bytes(target, self._recipe, self._device.threads) for target in targets)


def _gathering_bytes(columns: int) -> int:
    """A block of an expert's tokens, or of a Hessian's rows."""
    return 2 * KIB * columns
