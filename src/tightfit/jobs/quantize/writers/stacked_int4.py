"""Writes the stacked-int4 format for routed experts. `formats/stacked_int4.py` has the reader."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tightfit.errors import TightfitError
from tightfit.formats.stacked_int4 import GROUP_SIZE
from tightfit.formats.weight import Weight
from tightfit.jobs.quantize.recipe import UNCHANGED_BITS, Recipe
from tightfit.jobs.quantize.shards import TensorEntry
from tightfit.jobs.quantize.source_matrices import Role
from tightfit.jobs.quantize.writers.format_writer import FormatWriter, QuantizedModule, TensorRows, to_unsigned
from tightfit.memory import expert_layouts
from tightfit.memory.weight_map import WeightMap
from tightfit.ops.linalg import QuantGrid, QuantizedRows

_CODES_PER_BYTE = 2


class StackedInt4Writer(FormatWriter):
    """A format that stacks each layer's experts as symmetric 4-bit codes with float32 scales, and leaves the rest."""

    default_group_size = GROUP_SIZE
    only_experts = True
    expert_layout = expert_layouts.PRISM

    def __init__(self, weight_map: WeightMap, recipe: Recipe) -> None:
        super().__init__(weight_map, recipe)
        conflicts = {
            "--bits": recipe.layer_bits != 4,
            "--group-size": self.group_size != GROUP_SIZE,
            "--asymmetric": recipe.asymmetric,
            "--head-bits": recipe.head_bits not in (None, UNCHANGED_BITS),
            "--embedding-bits": recipe.embedding_bits not in (None, UNCHANGED_BITS),
            "--size": recipe.size is not None,
            "--rank": recipe.rank > 0,
        }
        for flag, is_conflict in conflicts.items():
            if is_conflict:
                raise TightfitError(
                    f"--format stacked-int4 holds only experts, of 4 bits in symmetric groups of {GROUP_SIZE}. "
                    f"Leave out {flag}."
                )
        if any(experts.needs.bias for experts in weight_map.experts.values()):
            raise TightfitError("--format stacked-int4 has no place for experts' biases. Leave out --format.")
        if any(experts.needs.projections == 1 for experts in weight_map.experts.values()):
            raise TightfitError("--format stacked-int4 holds only experts with a gate. Leave out --format.")

    def largest_group_size(self, columns: int, limit: int) -> int | None:
        return None if columns % GROUP_SIZE else GROUP_SIZE

    def grid(self, symmetric: QuantGrid, role: Role) -> QuantGrid:
        return symmetric._replace(scale_type="f32")

    def entries(self, module: QuantizedModule) -> list[TensorEntry]:
        return [
            (f"{module.name}_qweight", "U8", module.blocked_shape(columns=_CODES_PER_BYTE)),
            (f"{module.name}_scales", "F32", module.blocked_shape(columns=GROUP_SIZE)),
        ]

    def encode(self, module: QuantizedModule, first_row: int, codes: QuantizedRows) -> Iterator[TensorRows]:
        # The first half of a group goes into its bytes' low nibbles, and the second half into their high ones.
        halves = to_unsigned(codes.codes, bits=4).reshape(len(codes.codes), -1, 2, GROUP_SIZE // 2)
        yield f"{module.name}_qweight", first_row, halves[:, :, 0] | halves[:, :, 1] << 4
        yield f"{module.name}_scales", first_row, codes.scales

    def config(self, modules: Sequence[QuantizedModule], unquantized: Mapping[str, Weight]) -> dict[str, Any]:
        return {
            "quantization": {"routed_experts": {"bits": 4, "group_size": GROUP_SIZE, "symmetric": True}},
            "quantization_config": self.config_refused_by_transformers(),  # or it would load random experts
        }

    def notes(self, modules: Sequence[QuantizedModule], unquantized: Mapping[str, Weight]) -> Iterator[str]:
        yield "transformers and mlx-lm do not read stacked-int4."


WRITER = StackedInt4Writer
