"""Reads NVFP4 weights: 4-bit floats (E2M1), the low nibble first, with an FP8 scale (E4M3) for each 16.

A float32 scale for the whole matrix brings the others into FP8's range. NVIDIA's Model Optimizer multiplies by it,
compressed-tensors divides by it, and MLX usually has none.
"""

from tightfit.errors import CheckpointError
from tightfit.formats.stored_module import StoredModule
from tightfit.formats.weight import EVERY_ROW, GROUP, Weight, WeightTable

GROUP_SIZE = 16

_SCALE_TYPES = {"F8_E4M3": "e4m3", "U8": "e4m3"}
_MLX_CODES_PER_WORD = 8


class Nvfp4Format:
    """The `WeightFormat` of NVFP4. Its writers store the same codes and scales, under different names and dtypes."""

    def read(self, module: StoredModule) -> Weight | None:
        if _is_marked(module, codes_kind="weight", global_kind="weight_scale_2"):  # Model Optimizer
            tables = _byte_tables(module, codes_kind="weight")
            tables["global_scale"] = _global_table(module, "weight_scale_2")
        elif _is_marked(module, codes_kind="weight_packed", global_kind="weight_global_scale"):  # compressed-tensors
            tables = _byte_tables(module, codes_kind="weight_packed")
            tables["global_divisor"] = _global_table(module, "weight_global_scale")
        elif _is_from_mlx(module):
            tables = _mlx_tables(module)
        else:
            return None
        return Weight(module.rows, module.columns, tables, group=GROUP_SIZE)


def _is_marked(module: StoredModule, *, codes_kind: str, global_kind: str) -> bool:
    """Returns whether a module has bytes of codes, and either of the scales that only NVFP4 has beside those."""
    has_own_scale = global_kind in module.tensors or module.dtype("weight_scale") == "F8_E4M3"
    return module.dtype(codes_kind) == "U8" and has_own_scale


def _is_from_mlx(module: StoredModule) -> bool:
    """Returns whether a module is in MLX's nvfp4 mode, which only the number of its scales tells from mxfp4."""
    if module.dtype("weight") != "U32" or module.dtype("scales") != "U8":
        return False
    return module.length("scales", axis=-1) * GROUP_SIZE == module.columns


def _byte_tables(module: StoredModule, *, codes_kind: str) -> dict[str, WeightTable]:
    return {
        "data": module.table(codes_kind, (module.rows, module.columns // 2), {"U8": "e2m1_by_16"}),
        "scales": _scales_table(module, "weight_scale"),
    }


def _mlx_tables(module: StoredModule) -> dict[str, WeightTable]:
    if global_scale := module.tensors.get("global_scale"):  # it holds the largest weight, and not a factor
        raise CheckpointError(
            f"{global_scale.name} is MLX's global scale for NVFP4, which is not supported. "
            "Use a checkpoint that was quantized without it."
        )
    return {
        "data": module.table("weight", (module.rows, module.columns // _MLX_CODES_PER_WORD), {"U32": "e2m1_by_16"}),
        "scales": _scales_table(module, "scales"),
    }


def _scales_table(module: StoredModule, kind: str) -> WeightTable:
    if module.columns % GROUP:
        raise CheckpointError(f"{module.name} is NVFP4 with {module.columns} columns, not a multiple of {GROUP}.")
    return module.table(kind, (module.rows, module.columns // GROUP_SIZE), _SCALE_TYPES)


def _global_table(module: StoredModule, kind: str) -> WeightTable:
    shape = module.shape(kind)
    if shape not in ((), (1,)) or not module.has_stack_axis(kind):
        tensor = module.tensors[kind]
        raise CheckpointError(
            f"{tensor.name} has the shape {list(tensor.shape)}. Only one global scale for each matrix is supported."
        )
    return module.table(kind, shape, {"F32": "f32"}, span=EVERY_ROW)
