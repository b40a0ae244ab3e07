"""The solver on the CPU: quantizes a matrix of the source by GPTQ or round-to-nearest, and writes its codes."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from tightfit.jobs.quantize.hessian import Hessian
from tightfit.jobs.quantize.lora_compensation import compensate, compensation_bytes
from tightfit.jobs.quantize.output_layout import OutputLayout
from tightfit.jobs.quantize.recipe import Recipe
from tightfit.jobs.quantize.report import MatrixErrors
from tightfit.jobs.quantize.shards import ShardWriter
from tightfit.jobs.quantize.source_reader import SourceReader, rows_per_block
from tightfit.jobs.quantize.targets import QuantTarget
from tightfit.jobs.quantize.workspace import NonFiniteError
from tightfit.jobs.quantize.writers.format_writer import to_float_type
from tightfit.ops.linalg import Floats, QuantizedRows, rounding_bytes

ROUNDING_CLIPS = (1, 0.96, 0.92, 0.88, 0.84, 0.8)
"""The shares of a group's range that round-to-nearest tries for its scale."""
GPTQ_CLIPS = {4: np.linspace(1.07, 0.78, 24).tolist(), 8: np.linspace(1.02, 0.99, 6).tolist()}
"""The same for GPTQ, by the number of bits."""
_BLOCK_COPIES = 5  # the weights, their errors, the codes, and the codes on their way to being packed

_FactoredHessian = tuple[Floats, NDArray[np.int32]]
"""A Hessian's factor and the order of its columns, by which GPTQ feeds each column's error to the others."""


def solver_bytes(target: QuantTarget, recipe: Recipe, threads: int) -> int:
    """Returns the most memory that solving a matrix takes, besides its Hessian and the source's buffers."""
    rows = target.source.rows
    columns = target.source.columns
    size = _BLOCK_COPIES * 4 * columns * rows_per_block(target.source, threads)
    size += threads * rounding_bytes(columns, target.module.grid.group)
    if target.site and recipe.gptq:
        size += Hessian.bytes_for(columns)  # for its factor
    if target.site and target.module.role != "head":
        size += compensation_bytes(rows, columns, recipe.rank)
    return size


def non_finite_weight_error(target: QuantTarget) -> NonFiniteError:
    return NonFiniteError(f"{target.source.tables['data'].name} holds a NaN or an infinity, and cannot be quantized.")


def non_finite_input_error(target: QuantTarget) -> NonFiniteError:
    return NonFiniteError(f"The input of {target.source_module} is not finite. The model's weights are damaged.")


class MatrixSolver:
    """Reads matrices from the source, quantizes them a block of rows at a time, and writes them to the output."""

    def __init__(self, layout: OutputLayout, source: SourceReader, shards: ShardWriter) -> None:
        self.source = source
        self._layout = layout
        self._shards = shards

    def solve(
        self, targets: Sequence[QuantTarget], hessian: Hessian | None, *, trusted: bool
    ) -> Iterator[tuple[QuantTarget, MatrixErrors]]:
        """Quantizes and writes matrices that share their input, and yields the errors of each.

        A Hessian that is not `trusted` has too few tokens to steer GPTQ or the adapter. It only measures the errors.
        """
        use_gptq = trusted and self._layout.recipe.gptq
        for group_size in sorted({target.module.grid.group for target in targets}):
            factored = hessian.factor(group_size, self.source.algebra) if hessian and use_gptq else None
            for target in targets:
                if target.module.grid.group == group_size:
                    yield target, self._solve_matrix(target, hessian, factored, trusted=trusted)
            del factored  # frees it before the next is made

    def write_codes(self, target: QuantTarget, first_row: int, codes: QuantizedRows) -> None:
        """Writes a matrix's quantized rows from `first_row` on, in the output's format."""
        for name, tensor_row, rows in self._layout.writer.encode(target.module, target.first_row + first_row, codes):
            self._shards.write_rows(name, rows, first_row=tensor_row, stack_index=target.stack_index)

    def write_adapter(self, target: QuantTarget, errors: Floats, hessian: Hessian | None, *, trusted: bool) -> float:
        """Fits a LoRA adapter to a matrix's errors and writes it. Returns how much of the error it removes."""
        algebra = self.source.algebra
        lora_a, lora_b = compensate(errors, hessian if trusted else None, self._layout.recipe.rank, algebra)
        for (name, _, _), values in zip(self._layout.adapter_entries(target.module), (lora_a, lora_b), strict=True):
            self._shards.write_rows(name, to_float_type(values, "bf16"), first_row=0, stack_index=target.stack_index)
        # B's columns are orthonormal, so B A has the same norm as A.
        return algebra.quadratic(lora_a, hessian.sums if hessian else None)

    def _solve_matrix(
        self, target: QuantTarget, hessian: Hessian | None, factored: _FactoredHessian | None, *, trusted: bool
    ) -> MatrixErrors:
        algebra = self.source.algebra
        sums = hessian.sums if hessian else None
        has_adapter = bool(self._layout.adapter_entries(target.module))
        all_errors = np.empty((target.source.rows if has_adapter else 0, target.source.columns), np.float32)
        signal = error = rounding_error = 0.0
        for first_row, values in self.source.read_rows(target.source):
            signal += algebra.quadratic(values, sums)
            if factored:  # the report compares GPTQ with round-to-nearest
                rounded = values.copy()
                self._quantize_in_place(target, rounded, factored=None)
                rounding_error += algebra.quadratic(rounded, sums)
            codes = self._quantize_in_place(target, values, factored)
            error += algebra.quadratic(values, sums)
            self.write_codes(target, first_row, codes)
            if has_adapter:
                all_errors[first_row : first_row + len(values)] = values
        removed = self.write_adapter(target, all_errors, hessian, trusted=trusted) if has_adapter else 0.0
        return MatrixErrors(
            signal=signal,
            error=error,
            rounding=rounding_error if factored else error,
            compensated=max(0.0, error - removed),
        )

    def _quantize_in_place(
        self, target: QuantTarget, values: Floats, factored: _FactoredHessian | None
    ) -> QuantizedRows:
        """Returns the codes of `values`, and overwrites them with their errors. Given `factored`, this is GPTQ."""
        grid = target.module.grid
        if factored:
            factor, order = factored
            codes = self.source.algebra.round(values, grid, GPTQ_CLIPS[grid.bits], factor=factor, order=order)
        else:
            codes = self.source.algebra.round(values, grid, ROUNDING_CLIPS)
        if codes is None:
            raise non_finite_weight_error(target)
        return codes
