"""Collects what the solver needs to know of a linear's input: its Hessian, and its drift from the original's."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tightfit.jobs.quantize.branch_pass import BranchPass, HiddenStateFile
from tightfit.jobs.quantize.drift import Drift
from tightfit.jobs.quantize.hessian import Hessian
from tightfit.jobs.quantize.observer import ObservedInput
from tightfit.jobs.quantize.recorded_inputs import RecordedInput
from tightfit.jobs.quantize.solver import non_finite_input_error
from tightfit.jobs.quantize.source_matrices import EXPERTS_GATE_UP
from tightfit.jobs.quantize.targets import QuantTarget
from tightfit.ops.linalg import Floats, LinearAlgebra, blocks
from tightfit.platform import process
from tightfit.sizes import KIB

_HESSIANS_SHARE = 0.75
"""The share of spare memory that holds further Hessians. The rest lets more tokens share each read of a weight."""
_ACCUMULATION_BYTES_PER_COLUMN = 3 * KIB  # blocks of an expert's tokens, or of a Hessian's rows


class InputStatistics(NamedTuple):
    """What is known of the input of a linear, or of one expert."""

    hessian: Hessian
    correction: Floats | None
    """The M of `Drift`, if the input was compared with the original model's."""


def statistics_bytes(linear: str, columns: int, *, compares: bool) -> int:
    """Returns the least memory for a linear's statistics. If it `compares`, they include its drift."""
    squares = 1
    if compares:
        squares += 2 if linear == EXPERTS_GATE_UP else 1  # experts also keep the Hessian of all their tokens
    return squares * Hessian.bytes_for(columns) + _ACCUMULATION_BYTES_PER_COLUMN * columns


class _Accumulator:
    """An `InputSink` for both of an input's statistics."""

    def __init__(self, columns: int, original: RecordedInput | None, algebra: LinearAlgebra) -> None:
        self.hessian = Hessian(columns)
        self.drift = Drift(original, algebra) if original else None

    def add(self, observed: ObservedInput) -> None:
        self.hessian.add(observed)
        if self.drift:
            self.drift.add(observed)


class StatisticsCollector(NamedTuple):
    """Runs the calibration tokens through a branch, as far as a linear, as often as its statistics need."""

    branch_pass: BranchPass
    inputs: HiddenStateFile
    originals: Mapping[tuple[str, int | None], RecordedInput]
    """The original model's inputs, by linear and expert."""
    algebra: LinearAlgebra
    damp: float
    max_effective_tokens: int

    def collect(
        self, linear: str, experts: Sequence[int | None], *, target: QuantTarget, available_bytes: int, solve_bytes: int
    ) -> Iterator[InputStatistics]:
        """Yields each expert's statistics, or a dense linear's. A pass collects as many as fit in memory.

        Args:
            target: One of the linear's matrices.
            solve_bytes: The memory that the caller needs while it uses one of the results.
        """
        columns = target.source.columns
        compares = (linear, None) in self.originals or (linear, experts[0]) in self.originals
        available_bytes -= statistics_bytes(linear, columns, compares=compares)
        pooled = None
        if linear == EXPERTS_GATE_UP and compares:
            # All of a layer's experts take the same input, so its drift is estimated once, from every token.
            pooled = self._finish(self._accumulate(linear, [None], columns, available_bytes)[None], target, pooled=None)

        expert_bytes = Hessian.bytes_for(columns) * (2 if (linear, experts[0]) in self.originals else 1)
        spare_bytes = available_bytes - max(self.branch_pass.min_host_bytes, solve_bytes)
        further_experts = max(0, int(_HESSIANS_SHARE * spare_bytes)) // expert_bytes
        for batch in blocks(len(experts), 1 + further_experts):
            pass_bytes = available_bytes - (len(experts[batch]) - 1) * expert_bytes
            accumulators = self._accumulate(linear, experts[batch], columns, pass_bytes)
            for expert in experts[batch]:
                yield self._finish(accumulators.pop(expert), target, pooled=pooled)

    def _accumulate(
        self, linear: str, experts: Sequence[int | None], columns: int, pass_bytes: int
    ) -> dict[int | None, _Accumulator]:
        accumulators = {
            expert: _Accumulator(columns, self.originals.get((linear, expert)), self.algebra) for expert in experts
        }
        sinks = {(linear, expert): accumulator for expert, accumulator in accumulators.items()}
        self.branch_pass.observe(pass_bytes, inputs=self.inputs, linear=linear, sinks=sinks)
        process.return_freed_memory()
        return accumulators

    def _finish(
        self, accumulator: _Accumulator, target: QuantTarget, *, pooled: InputStatistics | None
    ) -> InputStatistics:
        hessian = accumulator.hessian
        if pooled:
            hessian.shrink_toward(pooled.hessian)
        if not hessian.finish(self.damp, self.max_effective_tokens):
            raise non_finite_input_error(target)
        if pooled:
            return InputStatistics(hessian, pooled.correction)
        return InputStatistics(hessian, accumulator.drift.regress(hessian) if accumulator.drift else None)
