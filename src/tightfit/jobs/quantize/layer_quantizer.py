"""The layer-wise loop of GPTQ: collects each linear's Hessian and solves its matrices, in the order of their use.

Calibration runs on the output itself, as far as it has been written. So each matrix is fitted to the inputs that the
quantized matrices before it produce, the passes run at the speed of the integer kernels, and the source is read once.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tightfit import ops
from tightfit.formats.resolver import WeightResolver
from tightfit.jobs.quantize.branch_pass import TABLE_MARGIN_BYTES, BranchPass, HiddenStateFile, branches_of, with_margin
from tightfit.jobs.quantize.calibration import Chunk
from tightfit.jobs.quantize.hessian import Hessian
from tightfit.jobs.quantize.output_layout import OutputLayout
from tightfit.jobs.quantize.report import LayerReport, LayerTally, SolvedMatrix
from tightfit.jobs.quantize.solver import MatrixSolver, non_finite_input_error, solver_bytes
from tightfit.jobs.quantize.targets import EXPERTS_DOWN, EXPERTS_GATE_UP, QuantTarget, TargetsByExpert
from tightfit.layers.residual import ResidualBranch
from tightfit.models.decoder import DecoderModel
from tightfit.ops.linalg import blocks
from tightfit.platform import process
from tightfit.sizes import KIB

_MAX_EFFECTIVE_TOKENS_PER_ID = 8
"""However often a token id recurs, it counts as at most this many tokens when a Hessian is damped."""
_HESSIANS_SHARE = 0.75
"""The share of spare memory that holds further Hessians. The rest lets more tokens share each read of a weight."""
_GPU_HESSIANS_SHARE = 0.4
"""The same on a GPU, where the rest also lets more matrices be solved together."""
_ACCUMULATION_BYTES_PER_COLUMN = 2 * KIB  # a block of an expert's tokens, or of a Hessian's rows
_ADAPTER_BYTES_PER_ENTRY = 32  # for each of rank * columns


class SolverContext(NamedTuple):
    """What a `LayerQuantizer` works with while a checkpoint is being written."""

    solver: MatrixSolver
    output_weights: WeightResolver | None
    """The weights that have been written so far. None if there are no calibration tokens to run through them."""
    available_bytes: int
    advance: Callable[[int], None]
    """Reports progress, in bytes of the source."""


class LayerQuantizer:
    """Quantizes a model one block at a time. A block is a decoder layer or, after the last of those, the head."""

    def __init__(
        self, layout: OutputLayout, decoder: DecoderModel, device: ops.Device, chunks: Sequence[Chunk]
    ) -> None:
        self._layout = layout
        self._recipe = layout.recipe
        self._decoder = decoder
        self._device = device
        self._chunks = chunks
        self._targets: dict[tuple[int, str], TargetsByExpert] = {}  # by (block, linear)
        for target in layout.targets.all:
            if site := target.site:
                by_expert = self._targets.setdefault((site.block, site.linear), defaultdict(list))
                by_expert[site.expert].append(target)
        self.num_blocks = 1 + max((block for block, _ in self._targets), default=-1)
        """The head counts only if it is quantized on its own, and not as a tied embedding."""
        distinct_ids = len(np.unique(np.concatenate([chunk.ids for chunk in chunks]))) if chunks else 0
        self._max_effective_tokens = _MAX_EFFECTIVE_TOKENS_PER_ID * distinct_ids

    def min_host_bytes(self) -> int:
        return max((self._min_host_bytes_for(block, branch) for block, branch in self._all_branches()), default=0)

    def min_gpu_bytes(self) -> int:
        gpu = self._device.gpu
        min_bytes = 0
        for block, branch in self._all_branches():
            min_bytes = max(min_bytes, self._source_pass(branch).min_gpu_bytes)
            if gpu:
                for _, by_expert in self._linears(block, branch):
                    min_bytes = max(min_bytes, self._min_gpu_bytes_for(gpu, branch, _first_targets(by_expert)))
        return min_bytes

    def quantize(
        self, block: int, context: SolverContext, *, inputs: HiddenStateFile, outputs: HiddenStateFile
    ) -> LayerReport | None:
        """Quantizes a block, and writes the hidden states that it then produces to `outputs`.

        `inputs` is left unchanged, so a stopped job can repeat the block. Returns None if it had nothing to quantize.
        """
        start_time = time.monotonic()
        tally = LayerTally()
        branches = branches_of(self._decoder, block)
        for branch in branches:
            branch_pass = self._pass(branch, context.output_weights) if context.output_weights else None
            for linear, by_expert in self._linears(block, branch):
                if self._device.gpu and context.output_weights:
                    results = self._solve_on_gpu(branch, linear, by_expert, context=context, inputs=inputs)
                else:
                    results = self._solve_on_cpu(branch_pass, linear, by_expert, context=context, inputs=inputs)
                for solved in results:
                    self._record(solved, tally)
                    context.advance(solved.target.source.size)
            is_last_branch = block + 1 == self.num_blocks and branch is branches[-1]
            if branch_pass and not is_last_branch:
                branch_pass.forward(context.available_bytes, inputs=inputs, outputs=outputs)
                inputs = outputs
        layer = block if block < len(self._decoder.layers) else "head"
        return tally.report(layer, seconds=time.monotonic() - start_time)

    def _all_branches(self) -> list[tuple[int, ResidualBranch]]:
        return [(block, branch) for block in range(self.num_blocks) for branch in branches_of(self._decoder, block)]

    def _linears(self, block: int, branch: ResidualBranch) -> list[tuple[str, TargetsByExpert]]:
        """Returns the name and the targets of each of a branch's linears that is quantized, in the order of use."""
        linears = list(branch.needs.linears)
        if branch.needs.experts:
            linears += [EXPERTS_GATE_UP, EXPERTS_DOWN]
        return [(linear, self._targets[block, linear]) for linear in linears if (block, linear) in self._targets]

    def _solve_on_cpu(
        self,
        branch_pass: BranchPass | None,
        linear: str,
        by_expert: TargetsByExpert,
        *,
        context: SolverContext,
        inputs: HiddenStateFile,
    ) -> Iterator[SolvedMatrix]:
        """Solves and writes a linear's matrices, one after another. Without a `branch_pass`, they are only rounded."""
        hessians: Iterator[Hessian] = iter(())
        if branch_pass:
            hessians = self._collect_hessians(
                branch_pass, linear, by_expert, inputs=inputs, available_bytes=context.available_bytes
            )
        for expert, targets in by_expert.items():
            hessian = next(hessians, None)
            if hessian and not hessian.finish(self._recipe.damp, self._max_effective_tokens):
                raise non_finite_input_error(targets[0])
            tokens = hessian.tokens if hessian else None
            trusted = self._recipe.has_enough_tokens(expert, tokens or 0)
            for target, errors in context.solver.solve(targets, hessian, trusted=trusted):
                yield SolvedMatrix(target, errors, tokens)
            del hessian  # frees it before the next are collected

    def _collect_hessians(
        self,
        branch_pass: BranchPass,
        linear: str,
        by_expert: TargetsByExpert,
        *,
        inputs: HiddenStateFile,
        available_bytes: int,
    ) -> Iterator[Hessian]:
        """Yields each expert's Hessian, or a dense linear's only one. A pass collects as many as fit in memory."""
        experts = list(by_expert)
        targets = _first_targets(by_expert)
        columns = targets[0].source.columns
        hessian_bytes = Hessian.bytes_for(columns)
        available_bytes -= _ACCUMULATION_BYTES_PER_COLUMN * columns
        spare_bytes = available_bytes - hessian_bytes - max(branch_pass.min_host_bytes, self._solver_bytes(targets))
        experts_per_pass = 1 + max(0, int(_HESSIANS_SHARE * spare_bytes)) // hessian_bytes
        for batch in blocks(len(experts), experts_per_pass):
            hessians = {expert: Hessian(columns) for expert in experts[batch]}
            pass_bytes = available_bytes - len(hessians) * hessian_bytes
            branch_pass.observe(pass_bytes, inputs=inputs, linear=linear, hessians=hessians)
            process.return_freed_memory()
            for expert in experts[batch]:
                yield hessians.pop(expert)

    def _solve_on_gpu(
        self,
        branch: ResidualBranch,
        linear: str,
        by_expert: TargetsByExpert,
        *,
        context: SolverContext,
        inputs: HiddenStateFile,
    ) -> Iterator[SolvedMatrix]:
        """Solves and writes a linear's matrices. A pass collects as many Hessians as fit, which are solved together."""
        from tightfit.jobs.quantize.gpu_solver import GpuSolver  # imports torch

        gpu = self._device.gpu
        assert gpu and context.output_weights
        experts = list(by_expert)
        targets = _first_targets(by_expert)
        hessian_bytes = Hessian.bytes_for(targets[0].source.columns)
        spare_bytes = gpu.budget - self._min_gpu_bytes_for(gpu, branch, targets)
        experts_per_pass = 1 + int(_GPU_HESSIANS_SHARE * spare_bytes) // hessian_bytes
        for batch in blocks(len(experts), experts_per_pass):
            batch_targets = {expert: by_expert[expert] for expert in experts[batch]}
            reserved_bytes = len(batch_targets) * hessian_bytes
            with GpuSolver(gpu.with_reserved(reserved_bytes), batch_targets, self._layout, context.solver) as solver:
                branch_pass = self._pass(branch, context.output_weights, reserved_gpu_bytes=reserved_bytes)
                branch_pass.observe(context.available_bytes, inputs=inputs, linear=linear, hessians=solver.hessians)
                yield from solver.solve(self._max_effective_tokens)

    def _record(self, solved: SolvedMatrix, tally: LayerTally) -> None:
        target, errors, tokens = solved
        tally.add_matrix(target.unit, target.module.grid.bits, errors)
        expert = target.site.expert if target.site else None
        if expert is not None and tokens is not None:
            fell_back = self._recipe.gptq and not self._recipe.has_enough_tokens(expert, tokens)
            tally.add_expert(expert, tokens, fell_back=fell_back)

    def _pass(self, branch: ResidualBranch, weights: WeightResolver, *, reserved_gpu_bytes: int = 0) -> BranchPass:
        device = self._device.with_reserved(reserved_gpu_bytes)
        return BranchPass(self._decoder, branch, weights=weights, device=device, chunks=self._chunks)

    def _source_pass(self, branch: ResidualBranch) -> BranchPass:
        """Returns a pass to plan memory by. The output does not exist yet, so the source stands in for it."""
        return self._pass(branch, self._layout.weight_map.formats)

    def _min_gpu_bytes_for(self, gpu: ops.Gpu, branch: ResidualBranch, targets: list[QuantTarget]) -> int:
        """Returns the GPU memory for one Hessian, plus the larger of collecting it and solving its `targets`."""
        from tightfit.jobs.quantize.gpu_solver import min_solver_bytes  # imports torch

        pass_bytes = gpu.overhead + with_margin(self._source_pass(branch).min_gpu_bytes - gpu.overhead)
        solve_bytes = gpu.overhead + max(min_solver_bytes(target, self._layout) for target in targets)
        return Hessian.bytes_for(targets[0].source.columns) + max(pass_bytes, solve_bytes)

    def _min_host_bytes_for(self, block: int, branch: ResidualBranch) -> int:
        """Returns the memory for a branch's largest Hessian, plus the larger of a pass and the solver."""
        targets_by_linear = [_first_targets(by_expert) for _, by_expert in self._linears(block, branch)]
        solve_bytes = max(map(self._solver_bytes, targets_by_linear), default=0)
        if not self._chunks:
            return solve_bytes
        pass_bytes = with_margin(self._source_pass(branch).min_host_bytes) + TABLE_MARGIN_BYTES
        columns = max((targets[0].source.columns for targets in targets_by_linear), default=0)
        if self._recipe.rank:
            pass_bytes += _ADAPTER_BYTES_PER_ENTRY * self._recipe.rank * columns
            pass_bytes += self._device.threads * ops.adapter_bytes(columns)
        return Hessian.bytes_for(columns) + _ACCUMULATION_BYTES_PER_COLUMN * columns + max(pass_bytes, solve_bytes)

    def _solver_bytes(self, targets: list[QuantTarget]) -> int:
        return max(solver_bytes(target, self._recipe, self._device.threads) for target in targets)


def _first_targets(by_expert: TargetsByExpert) -> list[QuantTarget]:
    """Returns the first expert's matrices, whose shapes stand for those of all."""
    return next(iter(by_expert.values()))
