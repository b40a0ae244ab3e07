"""Selects the matrices that a safetensors output quantizes, and gives each its bits, its group size and its place."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tightfit.errors import TightfitError
from tightfit.formats.weight import FLOATS, GROUP, Weight
from tightfit.jobs.quantize.recipe import UNCHANGED_BITS, Recipe
from tightfit.jobs.quantize.source_matrices import EXPERTS_DOWN, Role, SourceMatrix, source_matrices
from tightfit.jobs.quantize.targets import FactoredHessian, QuantTarget
from tightfit.jobs.quantize.writers.format_writer import FormatWriter, QuantizedModule
from tightfit.memory.layer_needs import MatrixSpec
from tightfit.memory.weight_map import WeightMap
from tightfit.ops.linalg import Floats, LinearAlgebra, QuantGrid, QuantizedRows, blocks, rounding_bytes

ROUNDING_CLIPS = (1, 0.96, 0.92, 0.88, 0.84, 0.8)
"""The shares of a group's range that round-to-nearest tries for its scale."""
GPTQ_CLIPS = {4: np.linspace(1.07, 0.78, 24).tolist(), 8: np.linspace(1.02, 0.99, 6).tolist()}
"""The same for GPTQ, by the number of bits."""

_DEFAULT_HEAD_BITS = 8
_PROMOTED_GROUP_SIZE = 128  # 8 bits gain little from small groups, and --size has a better use for their scales' bytes


@dataclass(frozen=True, kw_only=True, eq=False)
class ModuleTarget(QuantTarget):
    """A matrix that becomes some rows of a module of integers and scales, in safetensors."""

    module: QuantizedModule
    stack_index: int
    """Which of `module`'s matrices it goes into, if that is a stack."""
    first_row: int
    """Where in that matrix it begins."""

    @property
    def precision(self) -> dict[str, Any]:
        return {"bits": self.module.grid.bits}

    @property
    def column_groups(self) -> tuple[int, ...]:
        return (self.module.grid.group,)

    @property
    def thread_bytes(self) -> int:
        return rounding_bytes(self.source.columns, self.module.grid.group)

    def quantize(
        self, values: Floats, factored: FactoredHessian | None, algebra: LinearAlgebra
    ) -> QuantizedRows | None:
        grid = self.module.grid
        if factored:
            return algebra.round(values, grid, GPTQ_CLIPS[grid.bits], factor=factored.factor, order=factored.order)
        return algebra.round(values, grid, ROUNDING_CLIPS)


class _PlacedMatrix(NamedTuple):
    """A matrix of the source and its place in the output, before it is known whether it is quantized."""

    source: SourceMatrix
    output_spec: MatrixSpec
    """It differs from the source's if the output's format lays experts out differently."""
    first_row: int = 0


class TargetSelection:
    """The matrices that a recipe quantizes, and those that it leaves alone. The `promoted_units` get 8 bits."""

    def __init__(
        self, weight_map: WeightMap, recipe: Recipe, writer: FormatWriter, promoted_units: Collection[str] = ()
    ) -> None:
        self._weight_map = weight_map
        self._recipe = recipe
        self._writer = writer
        self._promoted_units = promoted_units
        self._bits_by_role = _bits_by_role(weight_map, recipe, writer)
        self._misfits: dict[tuple[int, int | None], dict[str, None]] = {}
        """The modules whose width the group size does not divide, in order, by (width, group size used instead)."""

        self.all: list[ModuleTarget] = []
        self.unquantized: dict[str, Weight] = {}
        """The linear modules that stay as they are, by name."""
        for placed in _placed_matrices(weight_map, writer):
            self._select(placed)
        if not self.all:
            raise TightfitError(f"Nothing can be quantized: no matrix has a width that {GROUP} divides.")
        self.modules = list(dict.fromkeys(target.module for target in self.all))
        self.notes = list(self._misfit_notes())

    def _select(self, placed: _PlacedMatrix) -> None:
        """Adds a matrix to `all` or to `unquantized`."""
        matrix = placed.source
        spec = matrix.spec
        name = self._weight_map.formats.stored_name(spec.module)
        bits = self._bits_by_role[matrix.role]
        if bits != UNCHANGED_BITS and not spec.keep_float and self._writer.can_quantize(spec, matrix.role):
            group_size = self._writer.largest_group_size(spec.columns, self._writer.group_size)
            if group_size != self._writer.group_size:
                self._misfits.setdefault((spec.columns, group_size), {})[name] = None
            if group_size is not None:
                self.all.append(self._make_target(placed, bits, group_size))
                return
            if placed.output_spec != spec:
                raise TightfitError(
                    f"--format {self._recipe.format} cannot hold experts that are {spec.columns:,} wide. "
                    "Leave out --format."
                )
        if matrix.role in ("head", "tied"):
            self.unquantized["lm_head"] = matrix.weight
        elif matrix.role != "embedding":
            self.unquantized[name] = matrix.weight

    def _make_target(self, placed: _PlacedMatrix, bits: int, group_size: int) -> ModuleTarget:
        spec, weight, role, site, unit = placed.source
        output_spec = placed.output_spec
        if unit in self._promoted_units or (bits == 8 and self._recipe.size is not None):
            bits = 8
            group_size = max(group_size, self._writer.largest_group_size(spec.columns, _PROMOTED_GROUP_SIZE) or 0)

        scale_type = weight.type if weight.type in FLOATS.values() else "bf16"
        symmetric_grid = QuantGrid(bits=bits, group=group_size, offset="none", scale_type=scale_type)
        shape: tuple[int, ...] = (output_spec.rows, output_spec.columns)
        if output_spec.stack:
            shape = (output_spec.stack, *shape)
        stored_name = self._weight_map.formats.stored_name
        module = QuantizedModule(
            name=stored_name(output_spec.module),
            shape=shape,
            grid=self._writer.grid(symmetric_grid, role),
            role=role,
            canonical_name=output_spec.module,
        )
        return ModuleTarget(
            source=weight,
            source_module=stored_name(spec.module),
            role=role,
            site=site,
            unit=unit,
            has_adapter=self._recipe.rank > 0 and "model.layers." in module.canonical_name,
            module=module,
            stack_index=(placed.source.expert or 0) if output_spec.stack else 0,
            first_row=placed.first_row,
        )

    def _misfit_notes(self) -> Iterator[str]:
        for (columns, group_size), modules in self._misfits.items():
            first, *others = modules
            names = f"{first} and {len(others)} more" if others else first
            outcome = f"used groups of {group_size}" if group_size else "left unquantized"
            yield f"{self._writer.group_size} does not divide the width {columns:,} of {names}: {outcome}."


def _bits_by_role(weight_map: WeightMap, recipe: Recipe, writer: FormatWriter) -> dict[Role, int]:
    only_experts = recipe.only == "experts" or writer.only_experts
    if only_experts and not weight_map.experts:
        flag = "--only experts" if recipe.only else f"--format {recipe.format}"
        raise TightfitError(f"This model has no experts. Leave out {flag}.")
    head_bits = recipe.head_bits
    embedding_bits = recipe.embedding_bits
    if weight_map.tied and head_bits and embedding_bits and head_bits != embedding_bits:
        raise TightfitError("This model's head is its embedding, so --head-bits and --embedding-bits must agree.")
    default_head_bits = UNCHANGED_BITS if only_experts else _DEFAULT_HEAD_BITS
    return {
        "layer": UNCHANGED_BITS if only_experts else recipe.layer_bits,
        "expert": recipe.layer_bits,
        "head": head_bits or default_head_bits,
        "tied": head_bits or embedding_bits or default_head_bits,
        "embedding": embedding_bits or UNCHANGED_BITS,
    }


def _placed_matrices(weight_map: WeightMap, writer: FormatWriter) -> Iterator[_PlacedMatrix]:
    """Yields every matrix in the order of its use. A tied head comes as the embedding, which is written first."""
    rows_before = 0  # of the current expert's gate and up
    for matrix in sorted(source_matrices(weight_map), key=lambda matrix: matrix.role != "tied"):
        if matrix.role == "tied":
            yield _PlacedMatrix(matrix._replace(site=None), matrix.spec)
        elif matrix.site is None or matrix.site.expert is None:
            yield _PlacedMatrix(matrix, matrix.spec)
        else:
            experts = weight_map.experts[matrix.site.block]
            *gate_up_specs, down_spec = experts.matrices(matrix.site.expert, writer.expert_layout)
            if matrix.site.linear == EXPERTS_DOWN:
                yield _PlacedMatrix(matrix, down_spec)
                rows_before = 0
                continue
            # Gate and up are split or fused, as the output's layout has them.
            output_rows = gate_up_specs[0].rows
            for rows in blocks(matrix.weight.rows, output_rows):
                index, first_row = divmod(rows_before, output_rows)
                part = matrix._replace(weight=matrix.weight.slice_rows(rows.start, rows.stop))
                yield _PlacedMatrix(part, gate_up_specs[index], first_row)
                rows_before += part.weight.rows
