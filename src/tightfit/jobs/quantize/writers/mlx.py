"""Writes what `formats/mlx.py` reads, under the names that mlx-lm loads."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tightfit.errors import TightfitError
from tightfit.formats.weight import Weight
from tightfit.jobs.quantize.recipe import Recipe
from tightfit.jobs.quantize.shards import Entry
from tightfit.jobs.quantize.writers.writer import (
    DTYPES,
    Lines,
    Output,
    Role,
    Writer,
    has_fp8,
    narrowed,
    packed,
    unsigned,
)
from tightfit.memory import expert_layouts
from tightfit.memory.needs import MatrixSpec
from tightfit.memory.weight_map import WeightMap
from tightfit.ops.linalg import QuantGrid, QuantizedRows

_GROUPS = (128, 64, 32)


class MlxWriter(Writer):
    expert_layout = expert_layouts.MLX

    def __init__(self, weight_map: WeightMap, recipe: Recipe) -> None:
        super().__init__(weight_map, recipe)
        if self.group not in _GROUPS:
            raise TightfitError(f"--format mlx takes a --group-size of 32, 64 or 128, not {self.group}.")
        if any(experts.needs.bias for experts in weight_map.experts.values()):
            raise TightfitError("--format mlx cannot be written for experts with biases. Leave out --format.")

    def group_for(self, columns: int, most: int) -> int | None:
        return next((size for size in _GROUPS if size <= most and columns % size == 0), None)

    def takes(self, matrix: MatrixSpec, role: Role) -> bool:
        """mlx-lm takes latent attention's joined matrix apart as it loads, and would round its halves again."""
        return not matrix.unsplittable

    def grid(self, symmetric: QuantGrid, role: Role) -> QuantGrid:
        return symmetric._replace(offset="bias")

    def entries(self, output: Output) -> list[Entry]:
        name, _, grid, _ = output
        numbers = DTYPES[grid.scale_type], output.shape_by(grid.group)
        codes = f"{name}.weight", "U32", output.shape_by(32 // grid.bits)
        return [codes, (f"{name}.scales", *numbers), (f"{name}.biases", *numbers)]

    def encode(self, output: Output, first_row: int, codes: QuantizedRows) -> Iterator[Lines]:
        name, _, grid, _ = output
        yield f"{name}.weight", first_row, packed(unsigned(codes.codes, grid.bits), grid.bits)
        yield f"{name}.scales", first_row, narrowed(codes.scales, grid.scale_type)
        yield f"{name}.biases", first_row, narrowed(codes.offsets, grid.scale_type)

    def config(self, outputs: Sequence[Output], left: Mapping[str, Weight]) -> dict[str, Any]:
        usual = {"group_size": self.group, "bits": self.recipe.bits}
        schemes = {self._as_loaded(name): {"group_size": grid.group, "bits": grid.bits} for name, _, grid, _ in outputs}
        settings = {**usual, "mode": "affine", **{name: each for name, each in schemes.items() if each != usual}}
        repeated = self.refused_by_transformers() if has_fp8(left) else settings
        return {"quantization": settings, "quantization_config": repeated}

    def notes(self, outputs: Sequence[Output], left: Mapping[str, Weight]) -> Iterator[str]:
        if has_fp8(left):
            yield "Run this checkpoint with tightfit only. mlx-lm does not load the FP8 weights that were left."
        if self.recipe.rank:
            yield "mlx-lm runs this checkpoint without its adapter, which is in PEFT's format."

    def _as_loaded(self, module: str) -> str:
        config = self.weight_map.formats.checkpoint.config
        if "text_config" not in config and not config.text("model_type").startswith("qwen3_5"):
            return module
        plain = re.sub(r"^(model\.|language_model\.)*", "", module)
        return f"language_model.{plain}" if plain == "lm_head" else f"language_model.model.{plain}"


WRITER = MlxWriter
