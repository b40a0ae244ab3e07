"""Plain floating-point tensors."""

import math

from tightfit.checkpoint.safetensors import TensorInfo
from tightfit.errors import CheckpointError
from tightfit.formats.stored_module import StoredModule
from tightfit.formats.weight import FLOATS, Weight, WeightTable


def read(module: StoredModule, by_input: bool = False) -> Weight:
    """`by_input` says that the tensor is [columns, rows]."""
    rows, columns = module.rows, module.columns
    if scales := module.tensors.get("weight_scale_inv"):
        raise CheckpointError(
            f"{scales.name} is for FP8, but its weight is {module.dtype('weight')}: is it scaled yet?"
        )
    if not by_input:
        return Weight(rows, columns, {"data": module.table("weight", (rows, columns))})
    if columns % 2:
        raise CheckpointError(f"{module.name} is stored transposed with an odd width, which is not supported.")
    return Weight(rows, columns, {"data": module.table("weight", (columns, rows))}, packing="columns", whole=True)


def read_vector(tensor: TensorInfo, shape: tuple[int, ...]) -> Weight:
    """As one row. Dimensions of 1 may stand anywhere, since they move no byte."""
    if tensor.dtype not in FLOATS:
        raise CheckpointError(f"{tensor.name} is {tensor.dtype}, which is not supported here. BF16, F16 and F32 are.")
    if [size for size in tensor.shape if size != 1] != [size for size in shape if size != 1]:
        raise CheckpointError(
            f"{tensor.name} has the shape {list(tensor.shape)}, but config.json implies {list(shape)}."
        )
    return Weight(1, math.prod(shape), {"data": WeightTable(tensor.name, FLOATS[tensor.dtype], tensor.extent)})
