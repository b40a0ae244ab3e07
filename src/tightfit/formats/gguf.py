"""Reads GGUF's quantized matrices. A row is a whole number of blocks, and each block holds its own scales."""

from typing import NamedTuple

from tightfit.formats.stored_module import StoredModule
from tightfit.formats.weight import EVERY_ROW, Weight


class BlockSize(NamedTuple):
    weights: int
    bytes: int


BLOCK_TYPES = {
    "q8_0": BlockSize(32, 34),
    "q4_0": BlockSize(32, 18),
    "q4_1": BlockSize(32, 20),
    "q5_0": BlockSize(32, 22),
    "q5_1": BlockSize(32, 24),
    "q2_k": BlockSize(256, 84),
    "q3_k": BlockSize(256, 110),
    "q4_k": BlockSize(256, 144),
    "q5_k": BlockSize(256, 176),
    "q6_k": BlockSize(256, 210),
    "iq4_nl": BlockSize(32, 18),
    "iq4_xs": BlockSize(256, 136),
    "mxfp4": BlockSize(32, 17),
    "nvfp4": BlockSize(64, 36),
    "iq3_s": BlockSize(256, 110),
    "iq3_xxs": BlockSize(256, 98),
    "iq2_s": BlockSize(256, 82),
    "iq2_xs": BlockSize(256, 74),
    "iq2_xxs": BlockSize(256, 66),
    "iq1_s": BlockSize(256, 50),
    "iq1_m": BlockSize(256, 56),
    "tq1_0": BlockSize(256, 54),
    "tq2_0": BlockSize(256, 66),
}
"""The block of each type that the kernels compute on. A type's name is GGUF's, in lower case."""

_TYPE_OF_DTYPE = {type.upper(): type for type in BLOCK_TYPES}


class GgufFormat:
    """The `WeightFormat` of GGUF's block types."""

    def read(self, module: StoredModule) -> Weight | None:
        if module.dtype("weight") not in _TYPE_OF_DTYPE:
            return None
        tables = {"data": module.table("weight", (module.rows, module.columns), _TYPE_OF_DTYPE)}
        if "global_scale" in module.tensors:  # NVFP4 may have a scale for the whole matrix
            tables["global_scale"] = module.table("global_scale", (), {"F32": "f32"}, span=EVERY_ROW)
        return Weight(module.rows, module.columns, tables)
