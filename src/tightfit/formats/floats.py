"""Reads unquantized tensors: bf16, f16 and f32."""

import math

from tightfit.checkpoint.safetensors import TensorInfo
from tightfit.errors import CheckpointError
from tightfit.formats import gguf
from tightfit.formats.stored_module import StoredModule
from tightfit.formats.weight import FLOATS, Weight, WeightTable


def read(module: StoredModule, *, transposed: bool = False) -> Weight:
    """Returns a module's float matrix. `transposed` says that it is stored as [columns, rows]."""
    rows, columns = module.rows, module.columns
    if scales := module.tensors.get("weight_scale_inv"):
        raise CheckpointError(
            f"{scales.name} is for FP8, but its weight is {module.dtype('weight')}, which may already be scaled. "
            "If it is, remove the scales. Otherwise use the original FP8 checkpoint."
        )
    if not transposed:
        return Weight(rows, columns, {"data": module.table("weight", (rows, columns))})
    if columns % 2:
        raise CheckpointError(f"{module.name} is stored transposed with an odd width, which is not supported.")
    return Weight(
        rows, columns, {"data": module.table("weight", (columns, rows))}, packing="columns", unsplittable=True
    )


def read_vector(tensor: TensorInfo, shape: tuple[int, ...], *, may_be_padded: bool = False) -> Weight:
    """Returns a small tensor as one row. Its shape may differ from `shape` by axes of length 1, which move no byte.

    It holds floats, or GGUF's blocks, since llama.cpp quantizes some small tables as if they were matrices.
    If it `may_be_padded`, it may also be longer along its one axis, and then its first values count.
    """
    if may_be_padded and len(tensor.shape) == 1 and tensor.shape > shape:
        size = tensor.extent.size // tensor.shape[0] * shape[0]
        tensor = tensor._replace(shape=shape, extent=tensor.extent._replace(size=size))
    type = FLOATS.get(tensor.dtype) or gguf.block_type(tensor.dtype)
    if type is None:
        raise CheckpointError(
            f"{tensor.name} is {tensor.dtype}, which is not supported here. BF16, F16 and F32 are supported."
        )
    if _squeeze(tensor.shape) != _squeeze(shape):
        raise CheckpointError(
            f"{tensor.name} has the shape {list(tensor.shape)}, but the config implies {list(shape)}."
        )
    data = WeightTable(tensor.name, type, tensor.extent)
    return Weight(rows=1, columns=math.prod(shape), tables={"data": data})


def _squeeze(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]
