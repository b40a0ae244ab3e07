"""Selects the matrices to quantize, gives each its bits and group size, and says where in the output it goes."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from tightfit.errors import TightfitError
from tightfit.formats.weight import FLOATS, GROUP, Weight
from tightfit.jobs.quantize.recipe import UNCHANGED_BITS, Recipe
from tightfit.jobs.quantize.writers.format_writer import FormatWriter, QuantizedModule, Role
from tightfit.memory.expert_layouts import StoredExperts
from tightfit.memory.layer_needs import MatrixSpec
from tightfit.memory.weight_map import WeightMap
from tightfit.ops.linalg import QuantGrid

EXPERTS_GATE_UP = "experts.gate_up"
EXPERTS_DOWN = "experts.down"

_DEFAULT_HEAD_BITS = 8
_PROMOTED_GROUP_SIZE = 128  # 8 bits gain little from small groups, and --size has a better use for their scales' bytes


class InputSite(NamedTuple):
    """The point in the forward pass at which a matrix takes its input."""

    block: int
    linear: str
    """Its name in the block's needs, or EXPERTS_GATE_UP or EXPERTS_DOWN."""
    expert: int | None = None


class QuantTarget(NamedTuple):
    """A matrix of the source that is quantized, and the rows of the output that it becomes."""

    source: Weight
    source_module: str
    site: InputSite | None
    """None for an embedding, which takes no input."""
    unit: str
    """The name under which it is reported and gets its bits. All a layer's experts share two: gate_up and down."""
    module: QuantizedModule
    stack_index: int = 0
    """Which of `module`'s matrices it goes into, if that is a stack."""
    first_row: int = 0
    """Where in that matrix it begins."""


TargetsByExpert = dict[int | None, list[QuantTarget]]
"""The matrices of one linear, grouped by the input that they share. Those of a dense linear are under None."""


class _SourceMatrix(NamedTuple):
    """A matrix of the source, before it is known whether it is quantized."""

    spec: MatrixSpec
    weight: Weight
    role: Role
    site: InputSite | None
    output_spec: MatrixSpec
    """It differs from `spec` if the output's format lays experts out differently."""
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

        self.all: list[QuantTarget] = []
        self.unquantized: dict[str, Weight] = {}
        """The linear modules that stay as they are, by name."""
        for matrix in _source_matrices(weight_map, writer):
            self._select(matrix)
        if not self.all:
            raise TightfitError(f"Nothing can be quantized: no matrix has a width that {GROUP} divides.")
        self.modules = list(dict.fromkeys(target.module for target in self.all))
        self.notes = list(self._misfit_notes())

    def _select(self, matrix: _SourceMatrix) -> None:
        """Adds a matrix to `all` or to `unquantized`."""
        spec = matrix.spec
        name = self._weight_map.formats.stored_name(spec.module)
        bits = self._bits_by_role[matrix.role]
        if bits != UNCHANGED_BITS and not spec.keep_float and self._writer.can_quantize(spec, matrix.role):
            group_size = self._writer.largest_group_size(spec.columns, self._writer.group_size)
            if group_size != self._writer.group_size:
                self._misfits.setdefault((spec.columns, group_size), {})[name] = None
            if group_size is not None:
                self.all.append(self._make_target(matrix, bits, group_size))
                return
            if matrix.output_spec != spec:
                raise TightfitError(
                    f"--format {self._recipe.format} cannot hold experts that are {spec.columns:,} wide. "
                    "Leave out --format."
                )
        if matrix.role in ("head", "tied"):
            self.unquantized["lm_head"] = matrix.weight
        elif matrix.role != "embedding":
            self.unquantized[name] = matrix.weight

    def _make_target(self, matrix: _SourceMatrix, bits: int, group_size: int) -> QuantTarget:
        spec, weight, role, site, output_spec, first_row = matrix
        unit = spec.module
        expert = 0
        if site and site.expert is not None:
            unit = f"{self._weight_map.experts[site.block].needs.module}.{site.linear}"
            expert = site.expert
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
        tables_except_bias = {kind: table for kind, table in weight.tables.items() if kind != "bias"}
        return QuantTarget(
            source=weight._replace(tables=tables_except_bias),
            source_module=stored_name(spec.module),
            site=site,
            unit=unit,
            module=module,
            stack_index=expert if output_spec.stack else 0,
            first_row=first_row,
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
        "layer": UNCHANGED_BITS if only_experts else recipe.bits,
        "expert": recipe.bits,
        "head": head_bits or default_head_bits,
        "tied": head_bits or embedding_bits or default_head_bits,
        "embedding": embedding_bits or UNCHANGED_BITS,
    }


def _source_matrices(weight_map: WeightMap, writer: FormatWriter) -> Iterator[_SourceMatrix]:
    """Yields every matrix in the order of its use. A tied head comes once, as the embedding."""
    role: Role
    if weight_map.needs.embedding and weight_map.embedding:
        (spec,) = weight_map.stored_weights((weight_map.needs.embedding,))
        role = "tied" if weight_map.tied else "embedding"
        yield _SourceMatrix(spec, weight_map.embedding, role, site=None, output_spec=spec)
    for block, needs in enumerate(weight_map.needs.blocks):
        role = "head" if needs is weight_map.needs.head else "layer"
        if role == "head" and weight_map.tied:
            break
        for linear, weights in weight_map.linears[block].items():
            for spec, weight in zip(weight_map.stored_weights(needs.linears[linear]), weights, strict=True):
                yield _SourceMatrix(spec, weight, role, site=InputSite(block, linear), output_spec=spec)
        if experts := weight_map.experts.get(block):
            for expert in range(experts.count):
                yield from _expert_matrices(experts, writer, block=block, expert=expert)


def _expert_matrices(
    experts: StoredExperts, writer: FormatWriter, *, block: int, expert: int
) -> Iterator[_SourceMatrix]:
    """Yields one expert's matrices. Gate and up are split or fused, as the output's layout has them."""
    *specs, down_spec = experts.matrices(expert)
    *weights, down_weight = experts.weights(expert)
    *output_specs, down_output_spec = experts.matrices(expert, writer.expert_layout)
    if len(specs) < len(output_specs):  # fused in the source, and separate in the output
        (fused,) = weights
        intermediate_size = experts.needs.intermediate_size
        specs = specs * 2
        weights = [fused.slice_rows(0, intermediate_size), fused.slice_rows(intermediate_size, 2 * intermediate_size)]

    site = InputSite(block, EXPERTS_GATE_UP, expert)
    rows_before = 0
    for spec, weight in zip(specs, weights, strict=True):
        index, first_row = divmod(rows_before, output_specs[0].rows)
        yield _SourceMatrix(spec, weight, "expert", site=site, output_spec=output_specs[index], first_row=first_row)
        rows_before += weight.rows
    down_site = InputSite(block, EXPERTS_DOWN, expert)
    yield _SourceMatrix(down_spec, down_weight, "expert", site=down_site, output_spec=down_output_spec)
