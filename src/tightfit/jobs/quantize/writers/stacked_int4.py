"""Writes what `formats/stacked_int4.py` reads."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tightfit.errors import TightfitError
from tightfit.formats.stacked_int4 import GROUP_SIZE
from tightfit.formats.weight import Weight
from tightfit.jobs.quantize.recipe import UNCHANGED_BITS, Recipe
from tightfit.jobs.quantize.shards import Entry
from tightfit.jobs.quantize.writers.writer import Lines, Output, Role, Writer, unsigned
from tightfit.memory import expert_layouts
from tightfit.memory.weight_map import WeightMap
from tightfit.ops.linalg import QuantGrid, QuantizedRows


class StackedInt4Writer(Writer):
    usual_group, only_experts, expert_layout = GROUP_SIZE, True, expert_layouts.PRISM

    def __init__(self, weight_map: WeightMap, recipe: Recipe) -> None:
        super().__init__(weight_map, recipe)
        unsuited = {
            "--bits": recipe.bits != 4,
            "--group-size": self.group != GROUP_SIZE,
            "--asymmetric": recipe.asymmetric,
            "--head-bits": recipe.head_bits not in (None, UNCHANGED_BITS),
            "--embedding-bits": recipe.embedding_bits not in (None, UNCHANGED_BITS),
            "--size": recipe.size is not None,
            "--rank": recipe.rank > 0,
        }
        for flag in filter(unsuited.get, unsuited):
            raise TightfitError(
                f"--format stacked-int4 holds only experts, of 4 bits in symmetric groups of {GROUP_SIZE}. "
                f"Leave out {flag}."
            )
        if any(experts.needs.bias for experts in weight_map.experts.values()):
            raise TightfitError("--format stacked-int4 has no place for experts' biases. Leave out --format.")

    def group_for(self, columns: int, most: int) -> int | None:
        return None if columns % GROUP_SIZE else GROUP_SIZE

    def grid(self, symmetric: QuantGrid, role: Role) -> QuantGrid:
        return symmetric._replace(scale_type="f32")

    def entries(self, output: Output) -> list[Entry]:
        codes = f"{output.name}_qweight", "U8", output.shape_by(2)
        return [codes, (f"{output.name}_scales", "F32", output.shape_by(GROUP_SIZE))]

    def encode(self, output: Output, first_row: int, codes: QuantizedRows) -> Iterator[Lines]:
        halves = unsigned(codes.codes, 4).reshape(len(codes.codes), -1, 2, GROUP_SIZE // 2)
        yield f"{output.name}_qweight", first_row, halves[:, :, 0] | halves[:, :, 1] << 4
        yield f"{output.name}_scales", first_row, codes.scales

    def config(self, outputs: Sequence[Output], left: Mapping[str, Weight]) -> dict[str, Any]:
        return {
            "quantization": {"routed_experts": {"bits": 4, "group_size": GROUP_SIZE, "symmetric": True}},
            "quantization_config": self.refused_by_transformers(),  # or it would load random experts
        }

    def notes(self, outputs: Sequence[Output], left: Mapping[str, Weight]) -> Iterator[str]:
        yield "transformers and mlx-lm do not read stacked-int4."


WRITER = StackedInt4Writer
