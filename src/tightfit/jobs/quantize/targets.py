"""Which matrices get how many bits, and where in the output each goes."""

from collections.abc import Collection, Iterator
from itertools import accumulate
from typing import NamedTuple

from tightfit.errors import TightfitError
from tightfit.formats.weight import FLOATS, GROUP, Weight
from tightfit.jobs.quantize.recipe import UNCHANGED_BITS, Recipe
from tightfit.jobs.quantize.writers.writer import Output, Role, Writer
from tightfit.memory.expert_layouts import StoredExperts
from tightfit.memory.needs import MatrixSpec
from tightfit.memory.weight_map import WeightMap
from tightfit.ops.linalg import QuantGrid

GATE_UP, DOWN = "experts.gate_up", "experts.down"
_WIDENED_GROUP = 128  # 8 bits have little use for small groups, and --size has a better one for their bytes


class Site(NamedTuple):
    """Where in the forward pass a matrix takes its input."""

    block: int
    linear: str
    """Its name in the block's needs, or GATE_UP or DOWN."""
    expert: int | None = None


class Target(NamedTuple):
    """A matrix of the source, and the rows of the output that it becomes."""

    source: Weight
    source_module: str
    site: Site | None
    """None for an embedding, which takes no input."""
    unit: str
    """What is reported and given its bits as one: a matrix, or the same half of all a layer's experts."""
    output: Output
    place: int = 0
    """In the output's stack."""
    first_row: int = 0


ByExpert = dict[int | None, list[Target]]
"""The matrices that take one input. Those of a plain linear are under None."""


class _Found(NamedTuple):
    matrix: MatrixSpec
    weight: Weight
    role: Role
    site: Site | None
    into: MatrixSpec
    first_row: int = 0


class Targets:
    def __init__(self, weight_map: WeightMap, recipe: Recipe, writer: Writer, widened: Collection[str] = ()) -> None:
        """The `widened` units get 8 bits."""
        self.all: list[Target] = []
        self.left: dict[str, Weight] = {}
        """Linear modules that stay as they are."""
        bits_by_role, name = _bits_by_role(weight_map, recipe, writer), weight_map.formats.stored_name
        odd: dict[tuple[int, int | None], dict[str, None]] = {}
        for matrix, weight, role, site, into, first_row in _find(weight_map, writer):
            expert = site.expert if site else None
            unit = f"{weight_map.experts[site.block].needs.module}.{site.linear}" if site and role == "expert" else None
            unit = unit or matrix.module
            bits, group = bits_by_role[role], writer.group_for(matrix.columns, writer.group)
            wanted = bits != UNCHANGED_BITS and not matrix.keep_float and writer.takes(matrix, role)
            if wanted and group != writer.group:
                odd.setdefault((matrix.columns, group), {})[name(matrix.module)] = None
            if wanted and group is None and into != matrix:
                raise TightfitError(f"--format {recipe.format} cannot hold experts that are {matrix.columns:,} wide.")
            if not wanted or group is None:
                if role != "embedding":
                    self.left["lm_head" if role in ("head", "tied") else name(matrix.module)] = weight
                continue
            if unit in widened or (bits == 8 and recipe.size is not None):
                bits, group = 8, max(group, writer.group_for(matrix.columns, _WIDENED_GROUP) or 0)
            scale_type = weight.type if weight.type in FLOATS.values() else "bf16"
            shape = (into.stack, into.rows, into.columns) if into.stack else (into.rows, into.columns)
            output = Output(
                name(into.module), shape, writer.grid(QuantGrid(bits, group, "none", scale_type), role), role
            )
            source = weight._replace(tables={kind: table for kind, table in weight.tables.items() if kind != "bias"})
            place = (expert or 0) if into.stack else 0
            self.all.append(Target(source, name(matrix.module), site, unit, output, place, first_row))
        if not self.all:
            raise TightfitError(f"Nothing can be quantized: no matrix has a width that {GROUP} divides.")
        self.outputs = list(dict.fromkeys(target.output for target in self.all))
        self.notes = [
            f"{writer.group} does not divide the width {columns:,} of {next(iter(modules))}"
            + (f" and {len(modules) - 1} more" if len(modules) > 1 else "")
            + (f": used groups of {group}." if group else ": left unquantized.")
            for (columns, group), modules in odd.items()
        ]


def _bits_by_role(weight_map: WeightMap, recipe: Recipe, writer: Writer) -> dict[Role, int]:
    only_experts = recipe.only == "experts" or writer.only_experts
    if only_experts and not weight_map.experts:
        flag = "--only experts" if recipe.only else f"--format {recipe.format}"
        raise TightfitError(f"This model has no experts. Leave out {flag}.")
    head, embedding = recipe.head_bits, recipe.embedding_bits
    if weight_map.tied and head and embedding and head != embedding:
        raise TightfitError("This model's head is its embedding, so --head-bits and --embedding-bits must agree.")
    usual = UNCHANGED_BITS if only_experts else 8
    return {
        "layer": UNCHANGED_BITS if only_experts else recipe.bits,
        "expert": recipe.bits,
        "head": head or usual,
        "tied": head or embedding or usual,
        "embedding": embedding or UNCHANGED_BITS,
    }


def _find(weight_map: WeightMap, writer: Writer) -> Iterator[_Found]:
    """Every matrix, in the order of its use. A tied head comes once, as the embedding."""
    if weight_map.needs.embedding and weight_map.embedding:
        (matrix,) = weight_map.stored_weights((weight_map.needs.embedding,))
        yield _Found(matrix, weight_map.embedding, "tied" if weight_map.tied else "embedding", None, matrix)
    for number, block in enumerate(weight_map.needs.blocks):
        role: Role = "head" if block is weight_map.needs.head else "layer"
        if role == "head" and weight_map.tied:
            break
        for name, weights in weight_map.linears[number].items():
            for matrix, weight in zip(weight_map.stored_weights(block.linears[name]), weights, strict=True):
                yield _Found(matrix, weight, role, Site(number, name), matrix)
        if experts := weight_map.experts.get(number):
            for expert in range(experts.count):
                yield from _of_expert(experts, Site(number, GATE_UP, expert), expert, writer)


def _of_expert(experts: StoredExperts, site: Site, expert: int, writer: Writer) -> Iterator[_Found]:
    """Gate and up are parted or joined, as the output's layout has them."""
    (*matrices, down), (*weights, down_weight) = experts.matrices(expert), experts.weights(expert)
    *targets, down_target = experts.matrices(expert, writer.expert_layout)
    if len(matrices) < len(targets):
        width = experts.needs.width
        matrices, weights = matrices * 2, [weights[0].cut(0, width), weights[0].cut(width, 2 * width)]
    firsts = accumulate((weight.rows for weight in weights), initial=0)
    for matrix, weight, first in zip(matrices, weights, firsts, strict=False):
        number, first_row = divmod(first, targets[0].rows)
        yield _Found(matrix, weight, "expert", site, targets[number], first_row)
    yield _Found(down, down_weight, "expert", site._replace(linear=DOWN), down_target)
