"""From a matrix of the source to its codes in the output."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from tightfit.jobs.quantize.compensation import compensate, compensation_bytes
from tightfit.jobs.quantize.contents import Contents
from tightfit.jobs.quantize.hessian import Hessian
from tightfit.jobs.quantize.recipe import Recipe
from tightfit.jobs.quantize.report import Errors
from tightfit.jobs.quantize.shards import Shards
from tightfit.jobs.quantize.source import SourceReader, block_rows
from tightfit.jobs.quantize.targets import Target
from tightfit.jobs.quantize.workspace import NotFinite
from tightfit.jobs.quantize.writers.writer import narrowed
from tightfit.ops.linalg import Floats, QuantizedRows, rounding_bytes

ROUNDING_CLIPS = (1, 0.96, 0.92, 0.88, 0.84, 0.8)
GPTQ_CLIPS = {4: np.linspace(1.07, 0.78, 24).tolist(), 8: np.linspace(1.02, 0.99, 6).tolist()}
_BLOCK_COPIES = 5  # the weights, their errors, the codes, and the codes on their way to being packed

Feedback = tuple[Floats, NDArray[np.int32]]


def solver_bytes(target: Target, recipe: Recipe, threads: int) -> int:
    """The most that a matrix takes, beside its Hessian and the source's arena."""
    rows, columns = target.source.rows, target.source.columns
    size = _BLOCK_COPIES * 4 * columns * block_rows(target.source, threads)
    size += threads * rounding_bytes(columns, target.output.grid.group)
    if target.site:
        size += Hessian.bytes_for(columns) * recipe.gptq
        size += compensation_bytes(rows, columns, recipe.rank) * (target.output.role != "head")
    return size


def not_finite(target: Target) -> NotFinite:
    return NotFinite(f"{target.source.tables['data'].name} holds a NaN or an infinity, and cannot be quantized.")


def bad_input(target: Target) -> NotFinite:
    return NotFinite(f"The input of {target.source_module} is not finite. The model's weights are damaged.")


class Solver:
    def __init__(self, contents: Contents, source: SourceReader, shards: Shards) -> None:
        self._contents, self.source, self._shards = contents, source, shards

    def solve(
        self, targets: Sequence[Target], hessian: Hessian | None, trusted: bool
    ) -> Iterator[tuple[Target, Errors]]:
        """Writes matrices that share their input. A Hessian that is not `trusted` only measures the result."""
        gptq = trusted and self._contents.recipe.gptq
        for group in sorted({target.output.grid.group for target in targets}):
            feedback = hessian.factor(group, self.source.algebra) if hessian and gptq else None
            for target in targets:
                if target.output.grid.group == group:
                    yield target, self._solve(target, hessian, feedback, trusted)
            del feedback  # before the next is made

    def write(self, target: Target, first: int, codes: QuantizedRows) -> None:
        for name, line, lines in self._contents.writer.encode(target.output, target.first_row + first, codes):
            self._shards.write_lines(name, target.place, line, lines)

    def compensate(self, target: Target, errors: Floats, hessian: Hessian | None, trusted: bool) -> float:
        """Writes its adapter, and gives the error that this makes up for."""
        pair = compensate(errors, hessian if trusted else None, self._contents.recipe.rank, self.source.algebra)
        for (name, _, _), half in zip(self._contents.adapter_entries(target.output), pair, strict=True):
            self._shards.write_lines(name, target.place, 0, narrowed(half, "bf16"))
        return self.source.algebra.quadratic(
            pair[0], hessian.sums if hessian else None
        )  # as B's columns are orthonormal

    def _solve(self, target: Target, hessian: Hessian | None, feedback: Feedback | None, trusted: bool) -> Errors:
        algebra, output, sums = self.source.algebra, target.output, hessian.sums if hessian else None
        adapter = self._contents.adapter_entries(output)
        errors = np.empty((target.source.rows if adapter else 0, target.source.columns), np.float32)
        signal = error = rounding = 0.0
        for first, values in self.source.rows(target.source):
            signal += algebra.quadratic(values, sums)
            if feedback:
                self._round(target, plain := values.copy(), None)
                rounding += algebra.quadratic(plain, sums)
            codes = self._round(target, values, feedback)
            error += algebra.quadratic(values, sums)
            self.write(target, first, codes)
            if adapter:
                errors[first : first + len(values)] = values
        made_up = self.compensate(target, errors, hessian, trusted) if adapter else 0.0
        return Errors(signal, error, rounding if feedback else error, max(0.0, error - made_up))

    def _round(self, target: Target, values: Floats, feedback: Feedback | None) -> QuantizedRows:
        grid = target.output.grid
        clips = GPTQ_CLIPS[grid.bits] if feedback else ROUNDING_CLIPS
        codes = self.source.algebra.round(values, grid, clips, *feedback or ())
        if codes is None:
            raise not_finite(target)
        return codes
