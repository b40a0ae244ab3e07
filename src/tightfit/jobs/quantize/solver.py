"""The solver on the CPU: quantizes a matrix of the source by GPTQ or round-to-nearest, and writes its codes."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np

from tightfit.jobs.quantize.hessian import Hessian
from tightfit.jobs.quantize.lora_compensation import compensate, compensation_bytes
from tightfit.jobs.quantize.recipe import Recipe
from tightfit.jobs.quantize.report import MatrixErrors
from tightfit.jobs.quantize.source_reader import SourceReader, rows_per_block
from tightfit.jobs.quantize.targets import Codes, FactoredHessian, Output, QuantTarget
from tightfit.jobs.quantize.workspace import NonFiniteError
from tightfit.ops.linalg import Floats

_BLOCK_COPIES = 5  # the weights, their errors, the codes, and the codes on their way to being packed
_MIN_MEASURED_ROWS = 128
"""A taller matrix's errors are estimated from evenly spaced rows, since measuring one costs as much as solving it."""


def solver_bytes(target: QuantTarget, recipe: Recipe, threads: int) -> int:
    """Returns the most memory that solving a matrix takes, besides its input's statistics and the source's buffers."""
    rows = target.source.rows
    columns = target.source.columns
    size = _BLOCK_COPIES * 4 * columns * rows_per_block(target.source, threads)
    size += threads * target.thread_bytes
    if target.site and recipe.gptq:
        size += Hessian.bytes_for(columns)  # for its factor
    if target.has_adapter:
        size += compensation_bytes(rows, columns, recipe.rank)
    return size


def non_finite_weight_error(target: QuantTarget) -> NonFiniteError:
    return NonFiniteError(f"{target.source.tables['data'].name} holds a NaN or an infinity, and cannot be quantized.")


def non_finite_input_error(target: QuantTarget) -> NonFiniteError:
    return NonFiniteError(f"The input of {target.source_module} is not finite. The model's weights are damaged.")


class MatrixSolver:
    """Reads matrices from the source, quantizes them a block of rows at a time, and writes them to the output."""

    def __init__(self, recipe: Recipe, source: SourceReader, output: Output) -> None:
        self.source = source
        self.output = output
        self._recipe = recipe

    def solve(
        self,
        targets: Sequence[QuantTarget],
        hessian: Hessian | None,
        *,
        trusted: bool,
        correction: Floats | None = None,
    ) -> Iterator[tuple[QuantTarget, MatrixErrors]]:
        """Quantizes and writes matrices that share their input, and yields the errors of each.

        A Hessian that is not `trusted` has too few tokens to steer GPTQ or the adapter. It only measures the errors.
        `correction` is the M of `Drift`.
        """
        use_gptq = trusted and self._recipe.gptq
        for _, group in groupby(targets, key=_factor_key):
            alike = list(group)
            factored = None
            if hessian and use_gptq:
                factored = hessian.factor(self.source.algebra, alike[0].column_groups, alike[0].column_order)
            for target in alike:
                row_blocks = self.read_rows(target, correction if factored else None)
                yield target, self._solve_matrix(target, row_blocks, hessian, factored, trusted=trusted)
            del factored  # frees it before the next is made

    def read_rows(self, target: QuantTarget, correction: Floats | None) -> Iterator[tuple[int, Floats]]:
        """Yields the weights to quantize, as (first row, values)."""
        for first_row, values in self.source.read_rows(target.source):
            if correction is not None:
                self.source.algebra.add_matmul(values, values.copy(), correction)
            yield first_row, values

    def write_adapter(self, target: QuantTarget, errors: Floats, hessian: Hessian | None, *, trusted: bool) -> float:
        """Fits a LoRA adapter to a matrix's errors and writes it. Returns how much of the error it removes."""
        algebra = self.source.algebra
        lora_a, lora_b = compensate(errors, hessian if trusted else None, self._recipe.rank, algebra)
        self.output.write_adapter(target, lora_a, lora_b)
        # B's columns are orthonormal, so B A has the same norm as A.
        return algebra.quadratic(lora_a, hessian.sums if hessian else None)

    def _solve_matrix(
        self,
        target: QuantTarget,
        row_blocks: Iterator[tuple[int, Floats]],
        hessian: Hessian | None,
        factored: FactoredHessian | None,
        *,
        trusted: bool,
    ) -> MatrixErrors:
        algebra = self.source.algebra
        sums = hessian.sums if hessian else None
        all_errors = np.empty((target.source.rows if target.has_adapter else 0, target.source.columns), np.float32)
        # An odd stride samples both of two kinds of rows that alternate.
        stride = 1 if target.has_adapter else max(1, target.source.rows // _MIN_MEASURED_ROWS - 1) | 1
        signal = error = rounding_error = 0.0

        def measure(rows: Floats) -> float:
            return algebra.quadratic(rows, sums) if len(rows) else 0.0

        for first_row, values in row_blocks:
            sample = values[-first_row % stride :: stride]  # a view, which holds errors once `values` does
            signal += measure(sample)
            if factored and len(sample):  # the report compares GPTQ with round-to-nearest
                rounded = sample.copy()
                self._quantize_in_place(target, rounded, factored=None)
                rounding_error += measure(rounded)
            self.output.write_codes(target, first_row, self._quantize_in_place(target, values, factored))
            error += measure(sample)
            if target.has_adapter:
                all_errors[first_row : first_row + len(values)] = values
        removed = self.write_adapter(target, all_errors, hessian, trusted=trusted) if target.has_adapter else 0.0
        return MatrixErrors(
            signal=signal,
            error=error,
            rounding=rounding_error if factored else error,
            compensated=max(0.0, error - removed),
        )

    def _quantize_in_place(self, target: QuantTarget, values: Floats, factored: FactoredHessian | None) -> Codes:
        codes = target.quantize(values, factored, self.source.algebra)
        if codes is None:
            raise non_finite_weight_error(target)
        return codes


def _factor_key(target: QuantTarget) -> object:
    """Returns a value that is equal for matrices with one input that can share a factor."""
    return target.column_groups, id(target.column_order)
