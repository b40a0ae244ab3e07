"""The layer-wise loop of GPTQ: collects each linear's statistics and solves its matrices, in the order of their use.

The calibration tokens pass through two models side by side. One is the output, as far as it has been written, so each
matrix is fitted to the inputs that it will really get. The other is the source, whose outputs it is fitted to.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tightfit import ops
from tightfit.formats.resolver import WeightResolver
from tightfit.jobs.quantize.branch_pass import TABLE_MARGIN_BYTES, BranchPass, HiddenStateFile, branches_of, with_margin
from tightfit.jobs.quantize.calibration import Chunk
from tightfit.jobs.quantize.hessian import Hessian
from tightfit.jobs.quantize.input_statistics import InputStatistics, StatisticsCollector, statistics_bytes
from tightfit.jobs.quantize.recorded_inputs import RecordedInput, start_recordings
from tightfit.jobs.quantize.report import LayerReport, LayerTally, SolvedMatrix
from tightfit.jobs.quantize.solver import MatrixSolver, solver_bytes
from tightfit.jobs.quantize.source_matrices import EXPERTS_DOWN, EXPERTS_GATE_UP
from tightfit.jobs.quantize.targets import Layout, QuantTarget, TargetsByExpert
from tightfit.layers.residual import ResidualBranch
from tightfit.models.decoder import DecoderModel
from tightfit.ops.linalg import blocks

_MAX_EFFECTIVE_TOKENS_PER_ID = 8
"""However often a token id recurs, it counts as at most this many tokens when a Hessian is damped."""
_GPU_HESSIANS_SHARE = 0.4
"""The share of a GPU's spare memory that holds further Hessians. The rest lets more matrices be solved together."""
_RECORDING_BYTES_PER_COLUMN = 1024  # two copies of a block of tokens
_INDEX_BYTES_PER_ROW = 8  # an int32, and its copy while the index grows
_ADAPTER_BYTES_PER_ENTRY = 32  # for each of rank * columns


class SolverContext(NamedTuple):
    """What a `LayerQuantizer` works with while a checkpoint is being written."""

    solver: MatrixSolver
    recordings_folder: Path
    available_bytes: int
    advance: Callable[[int], None]
    """Reports progress, in bytes of the source."""


class HiddenStates(NamedTuple):
    """The calibration tokens' hidden states between two branches, in both models."""

    quantized: HiddenStateFile
    original: HiddenStateFile


class LayerQuantizer:
    """Quantizes a model one block at a time. A block is a decoder layer or, after the last of those, the head.

    Args:
        follows_original: Whether the source runs too, so that each matrix is corrected for the drift of its input.
    """

    def __init__(
        self,
        layout: Layout,
        decoder: DecoderModel,
        device: ops.Device,
        chunks: Sequence[Chunk],
        *,
        follows_original: bool,
    ) -> None:
        self._source_weights = layout.weight_map.formats
        self._recipe = layout.recipe
        self._decoder = decoder
        self._device = device
        self._chunks = chunks
        self._follows_original = follows_original
        self._targets: dict[tuple[int, str], TargetsByExpert] = {}  # by (block, linear)
        for target in layout.targets:
            if site := target.site:
                by_expert = self._targets.setdefault((site.block, site.linear), defaultdict(list))
                by_expert[site.expert].append(target)
        self.num_blocks = 1 + max((block for block, _ in self._targets), default=-1)
        """The head counts only if it is fitted to its input."""

    @cached_property
    def _max_effective_tokens(self) -> int:
        """It is not known at first, since the model may have yet to write the chunks."""
        distinct_ids = np.unique(np.concatenate([chunk.ids for chunk in self._chunks]))
        return _MAX_EFFECTIVE_TOKENS_PER_ID * len(distinct_ids)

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

    def recording_bytes(self) -> int:
        """Returns the most disk that the original model's inputs take, for any one branch."""
        most_columns = max(map(sum, self._recorded_rows()), default=0)
        return 4 * most_columns * sum(map(len, self._chunks))

    def recording_index_bytes(self) -> int:
        """Returns the most memory that the token numbers of those inputs take, while a branch is solved."""
        most_rows = max(map(len, self._recorded_rows()), default=0)
        return _INDEX_BYTES_PER_ROW * most_rows * sum(map(len, self._chunks))

    def quantize(
        self, block: int, context: SolverContext, *, inputs: HiddenStates, outputs: HiddenStates
    ) -> LayerReport | None:
        """Quantizes a block, and writes the hidden states that it then produces to `outputs`.

        `inputs` is left unchanged, so a stopped job can repeat the block. Returns None if it had nothing to quantize.
        """
        start_time = time.monotonic()
        tally = LayerTally()
        weights = context.solver.output.begin_block(block) if self._chunks else None
        branches = branches_of(self._decoder, block)
        for branch in branches:
            is_last_branch = block + 1 == self.num_blocks and branch is branches[-1]
            originals = {}
            if self._follows_original:
                originals = self._run_original(block, branch, context, inputs=inputs.original, outputs=outputs.original)
            for linear, by_expert in self._linears(block, branch):
                if weights is None:
                    results = self._solve_on_cpu(by_expert, iter(()), context.solver)
                elif self._device.gpu:
                    results = self._solve_on_gpu(
                        branch, linear, by_expert, weights, context=context, inputs=inputs.quantized
                    )
                else:
                    statistics = self._collect(
                        self._pass(branch, weights),
                        linear,
                        by_expert,
                        context=context,
                        inputs=inputs.quantized,
                        originals=originals,
                    )
                    results = self._solve_on_cpu(by_expert, statistics, context.solver)
                    del statistics  # so that what it holds is freed with the last result
                for solved in results:
                    self._record(solved, tally)
                    context.advance(solved.target.source.size)
            if weights and not is_last_branch:
                branch_pass = self._pass(branch, weights)
                branch_pass.forward(context.available_bytes, inputs=inputs.quantized, outputs=outputs.quantized)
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

    def _recorded_columns(self, block: int, branch: ResidualBranch) -> dict[tuple[str, int | None], int]:
        """Returns the width of each input that is compared with the original model's, by linear and expert."""
        columns: dict[tuple[str, int | None], int] = {}
        for linear, by_expert in self._linears(block, branch) if self._follows_original else []:
            target = _first_targets(by_expert)[0]
            if target.role != "tied":  # correcting it as a head would spoil it as an embedding
                experts = by_expert if linear == EXPERTS_DOWN else [None]
                columns |= {(linear, expert): target.source.columns for expert in experts}
        return columns

    def _recorded_rows(self) -> Iterator[list[int]]:
        """Yields, for each branch, the width of each row that is recorded for one token."""
        for block, branch in self._all_branches():
            columns = {linear: width for (linear, _), width in self._recorded_columns(block, branch).items()}
            widths = list(columns.values())
            if branch.needs.experts and EXPERTS_DOWN in columns:
                widths += [columns[EXPERTS_DOWN]] * (branch.needs.experts.top_k - 1)
            yield widths

    def _run_original(
        self,
        block: int,
        branch: ResidualBranch,
        context: SolverContext,
        *,
        inputs: HiddenStateFile,
        outputs: HiddenStateFile,
    ) -> dict[tuple[str, int | None], RecordedInput]:
        """Runs a branch of the source, and returns the inputs that its linears had."""
        recordings = start_recordings(context.recordings_folder, self._recorded_columns(block, branch))
        source_pass = self._source_pass(branch)
        pass_bytes = context.available_bytes - self._recording_host_bytes(block, branch)
        if block < len(self._decoder.layers):
            source_pass.forward(pass_bytes, inputs=inputs, outputs=outputs, sinks=recordings)
        elif recordings:  # the head is one linear, and the pass stops there, since it has nowhere to put logits
            [(head, _)] = recordings
            source_pass.observe(pass_bytes, inputs=inputs, linear=head, sinks=recordings)
        return recordings

    def _recording_host_bytes(self, block: int, branch: ResidualBranch) -> int:
        return _RECORDING_BYTES_PER_COLUMN * max(self._recorded_columns(block, branch).values(), default=0)

    def _collect(
        self,
        branch_pass: BranchPass,
        linear: str,
        by_expert: TargetsByExpert,
        *,
        context: SolverContext,
        inputs: HiddenStateFile,
        originals: Mapping[tuple[str, int | None], RecordedInput],
    ) -> Iterator[InputStatistics]:
        collector = StatisticsCollector(
            branch_pass,
            inputs,
            originals,
            context.solver.source.algebra,
            damp=self._recipe.damp,
            max_effective_tokens=self._max_effective_tokens,
        )
        targets = _first_targets(by_expert)
        return collector.collect(
            linear,
            list(by_expert),
            target=targets[0],
            available_bytes=context.available_bytes,
            solve_bytes=self._solver_bytes(targets),
        )

    def _solve_on_cpu(
        self, by_expert: TargetsByExpert, statistics: Iterator[InputStatistics], solver: MatrixSolver
    ) -> Iterator[SolvedMatrix]:
        """Solves and writes a linear's matrices, one after another. Without `statistics`, they are only rounded."""
        for expert, targets in by_expert.items():
            hessian, correction = next(statistics, (None, None))
            tokens = hessian.tokens if hessian else None
            trusted = self._recipe.has_enough_tokens(expert, tokens or 0)
            for target, errors in solver.solve(targets, hessian, trusted=trusted, correction=correction):
                yield SolvedMatrix(target, errors, tokens)
            del hessian, correction  # frees them before the next are collected

    def _solve_on_gpu(
        self,
        branch: ResidualBranch,
        linear: str,
        by_expert: TargetsByExpert,
        weights: WeightResolver,
        *,
        context: SolverContext,
        inputs: HiddenStateFile,
    ) -> Iterator[SolvedMatrix]:
        """Solves and writes a linear's matrices. A pass collects as many Hessians as fit, which are solved together."""
        from tightfit.jobs.quantize.gpu_solver import GpuSolver  # imports torch

        gpu = self._device.gpu
        assert gpu
        experts = list(by_expert)
        targets = _first_targets(by_expert)
        hessian_bytes = Hessian.bytes_for(targets[0].source.columns)
        spare_bytes = gpu.budget - self._min_gpu_bytes_for(gpu, branch, targets)
        experts_per_pass = 1 + int(_GPU_HESSIANS_SHARE * spare_bytes) // hessian_bytes
        for batch in blocks(len(experts), experts_per_pass):
            batch_targets = {expert: by_expert[expert] for expert in experts[batch]}
            reserved_bytes = len(batch_targets) * hessian_bytes
            with GpuSolver(gpu.with_reserved(reserved_bytes), batch_targets, self._recipe, context.solver) as solver:
                branch_pass = self._pass(branch, weights, reserved_gpu_bytes=reserved_bytes)
                sinks = {(linear, expert): hessian for expert, hessian in solver.hessians.items()}
                branch_pass.observe(context.available_bytes, inputs=inputs, linear=linear, sinks=sinks)
                yield from solver.solve(self._max_effective_tokens)

    def _record(self, solved: SolvedMatrix, tally: LayerTally) -> None:
        target, errors, tokens = solved
        tally.add_matrix(target, errors)
        expert = target.site.expert if target.site else None
        if expert is not None and tokens is not None:
            fell_back = self._recipe.gptq and not self._recipe.has_enough_tokens(expert, tokens)
            tally.add_expert(expert, tokens, fell_back=fell_back)

    def _pass(self, branch: ResidualBranch, weights: WeightResolver, *, reserved_gpu_bytes: int = 0) -> BranchPass:
        device = self._device.with_reserved(reserved_gpu_bytes)
        return BranchPass(self._decoder, branch, weights=weights, device=device, chunks=self._chunks)

    def _source_pass(self, branch: ResidualBranch) -> BranchPass:
        """Returns a pass through the source. It also stands in for the output when memory is planned."""
        return self._pass(branch, self._source_weights)

    def _min_gpu_bytes_for(self, gpu: ops.Gpu, branch: ResidualBranch, targets: list[QuantTarget]) -> int:
        """Returns the GPU memory for one Hessian, plus the larger of collecting it and solving its `targets`."""
        from tightfit.jobs.quantize.gpu_solver import min_solver_bytes  # imports torch

        pass_bytes = gpu.overhead + with_margin(self._source_pass(branch).min_gpu_bytes - gpu.overhead)
        solve_bytes = gpu.overhead + max(min_solver_bytes(target) for target in targets)
        return Hessian.bytes_for(targets[0].source.columns) + max(pass_bytes, solve_bytes)

    def _min_host_bytes_for(self, block: int, branch: ResidualBranch) -> int:
        """Returns the memory for a branch's largest statistics, plus the larger of a pass and the solver."""
        targets_by_linear = [_first_targets(by_expert) for _, by_expert in self._linears(block, branch)]
        solve_bytes = max(map(self._solver_bytes, targets_by_linear), default=0)
        if not self._chunks:
            return solve_bytes
        pass_bytes = with_margin(self._source_pass(branch).min_host_bytes) + TABLE_MARGIN_BYTES
        columns = max((targets[0].source.columns for targets in targets_by_linear), default=0)
        if self._recipe.rank:
            pass_bytes += _ADAPTER_BYTES_PER_ENTRY * self._recipe.rank * columns
            pass_bytes += self._device.threads * ops.adapter_bytes(columns)
        statistics = (
            statistics_bytes(linear, _first_targets(by_expert)[0].source.columns, compares=self._follows_original)
            for linear, by_expert in self._linears(block, branch)
        )
        return max(statistics, default=0) + max(pass_bytes, solve_bytes)

    def _solver_bytes(self, targets: list[QuantTarget]) -> int:
        return max(solver_bytes(target, self._recipe, self._device.threads) for target in targets)


def _first_targets(by_expert: TargetsByExpert) -> list[QuantTarget]:
    """Returns the first expert's matrices, whose shapes stand for those of all."""
    return next(iter(by_expert.values()))
