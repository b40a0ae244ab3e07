"""Reads GGUF's quantized matrices. A row is a whole number of blocks, and each block holds its own scales."""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tightfit.checkpoint.gguf.tensor_types import GRID_DTYPES, TYPES_BY_NAME
from tightfit.formats.stored_module import StoredModule
from tightfit.formats.weight import EVERY_ROW, Weight


class BlockSize(NamedTuple):
    """The weights in one block of a type, and the bytes that it takes."""

    weights: int
    bytes: int


# fmt: off
_DTYPES = (
    "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4",
    "NVFP4", "IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S", "IQ1_M", "TQ1_0", "TQ2_0",
)
# fmt: on
BLOCK_TYPES = {
    dtype.lower(): BlockSize(TYPES_BY_NAME[dtype].block_weights, TYPES_BY_NAME[dtype].block_bytes) for dtype in _DTYPES
}
"""The block of each type that the kernels compute on. A type's name is GGUF's, in lower case."""

GRID_TYPES = frozenset(dtype.lower() for dtype in GRID_DTYPES)
"""The types whose codes number the entries of a grid."""

_TYPE_OF_DTYPE = {type.upper(): type for type in BLOCK_TYPES}


@cache
def load_grid(type: str) -> NDArray[np.int8]:
    """Returns the grid of one of `GRID_TYPES`, as [entries, weights in an entry]."""
    from gguf import quants  # Importing it takes 8 MB, which only a model with I-quants should pay.

    quant = getattr(quants, type.upper())
    quant.init_grid()
    return np.reshape(quant.grid, quant.grid_shape).astype(np.int8)


def block_type(dtype: str) -> str | None:
    """Returns the kernels' name for one of GGUF's block types, ready for use, or None for any other dtype."""
    type = _TYPE_OF_DTYPE.get(dtype)
    if type in GRID_TYPES:
        load_grid(type)  # This imports `gguf`, which must happen before the planner measures the process.
    return type


class GgufFormat:
    """The `WeightFormat` of GGUF's block types."""

    def read(self, module: StoredModule) -> Weight | None:
        if block_type(module.dtype("weight") or "") is None:
            return None
        tables = {"data": module.table("weight", (module.rows, module.columns), _TYPE_OF_DTYPE)}
        if "global_scale" in module.tensors:  # NVFP4 may have a scale for the whole matrix
            tables["global_scale"] = module.table("global_scale", (), {"F32": "f32"}, span=EVERY_ROW)
        return Weight(module.rows, module.columns, tables)
