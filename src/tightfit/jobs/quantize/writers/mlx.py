"""Writes MLX's affine format, under the names that mlx-lm loads. `formats/mlx.py` has the reader."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tightfit.errors import TightfitError
from tightfit.formats.weight import Weight
from tightfit.jobs.quantize.recipe import Recipe
from tightfit.jobs.quantize.shards import TensorEntry
from tightfit.jobs.quantize.source_matrices import Role
from tightfit.jobs.quantize.writers.format_writer import (
    SAFETENSORS_DTYPES,
    WORD_BITS,
    FormatWriter,
    QuantizedModule,
    TensorRows,
    has_fp8,
    pack_codes,
    to_float_type,
    to_unsigned,
)
from tightfit.memory import expert_layouts
from tightfit.memory.layer_needs import MatrixSpec
from tightfit.memory.weight_map import WeightMap
from tightfit.ops.linalg import QuantGrid, QuantizedRows

_GROUP_SIZES = (128, 64, 32)


class MlxWriter(FormatWriter):
    """MLX's format: codes packed into uint32, with a scale and a bias for each group, and stacked experts."""

    expert_layout = expert_layouts.MLX

    def __init__(self, weight_map: WeightMap, recipe: Recipe) -> None:
        super().__init__(weight_map, recipe)
        if self.group_size not in _GROUP_SIZES:
            raise TightfitError(f"--format mlx takes a --group-size of 32, 64 or 128, not {self.group_size}.")
        if any(experts.needs.bias for experts in weight_map.experts.values()):
            raise TightfitError("--format mlx cannot be written for experts with biases. Leave out --format.")
        if any(experts.needs.projections == 1 for experts in weight_map.experts.values()):
            raise TightfitError("--format mlx cannot be written for experts without a gate. Leave out --format.")

    def largest_group_size(self, columns: int, limit: int) -> int | None:
        return next((size for size in _GROUP_SIZES if size <= limit and columns % size == 0), None)

    def can_quantize(self, matrix: MatrixSpec, role: Role) -> bool:
        """Leaves out MLA's fused up-projection. mlx-lm splits it as it loads, and would round its halves again."""
        return not matrix.unsplittable

    def grid(self, symmetric: QuantGrid, role: Role) -> QuantGrid:
        return symmetric._replace(offset="bias")

    def entries(self, module: QuantizedModule) -> list[TensorEntry]:
        name, _, grid, *_ = module
        scale_dtype = SAFETENSORS_DTYPES[grid.scale_type]
        scale_shape = module.blocked_shape(columns=grid.group)
        return [
            (f"{name}.weight", "U32", module.blocked_shape(columns=WORD_BITS // grid.bits)),
            (f"{name}.scales", scale_dtype, scale_shape),
            (f"{name}.biases", scale_dtype, scale_shape),
        ]

    def encode(self, module: QuantizedModule, first_row: int, codes: QuantizedRows) -> Iterator[TensorRows]:
        name, _, grid, *_ = module
        yield f"{name}.weight", first_row, pack_codes(to_unsigned(codes.codes, grid.bits), grid.bits)
        yield f"{name}.scales", first_row, to_float_type(codes.scales, grid.scale_type)
        yield f"{name}.biases", first_row, to_float_type(codes.offsets, grid.scale_type)

    def config(self, modules: Sequence[QuantizedModule], unquantized: Mapping[str, Weight]) -> dict[str, Any]:
        default_scheme = {"group_size": self.group_size, "bits": self.recipe.layer_bits}
        settings: dict[str, Any] = {**default_scheme, "mode": "affine"}
        for module in modules:
            scheme = {"group_size": module.grid.group, "bits": module.grid.bits}
            if scheme != default_scheme:
                settings[self._mlx_lm_name(module.name)] = scheme
        for_transformers = self.config_refused_by_transformers() if has_fp8(unquantized) else settings
        return {"quantization": settings, "quantization_config": for_transformers}

    def notes(self, modules: Sequence[QuantizedModule], unquantized: Mapping[str, Weight]) -> Iterator[str]:
        if has_fp8(unquantized):
            yield "Run this checkpoint with tightfit only. mlx-lm does not load the FP8 weights that were left."
        if self.recipe.rank:
            yield "mlx-lm runs this checkpoint without its adapter, which is in PEFT's format."

    def _mlx_lm_name(self, module: str) -> str:
        """Returns a module's name once mlx-lm has loaded it. It differs in multimodal models and in Qwen3.5."""
        config = self.weight_map.formats.checkpoint.config
        if "text_config" not in config and not config.text("model_type").startswith("qwen3_5"):
            return module
        bare_name = re.sub(r"^(model\.|language_model\.)*", "", module)
        return "language_model.lm_head" if bare_name == "lm_head" else f"language_model.model.{bare_name}"


WRITER = MlxWriter
