"""GGUF's tensor types by id: those of llama.cpp with their block sizes, and the names of those that forks add."""

import math
from typing import NamedTuple


class TensorType(NamedTuple):
    """A way to store weights. A row of a tensor is a whole number of blocks."""

    name: str
    block_weights: int
    block_bytes: int

    def size(self, shape: tuple[int, ...]) -> int:
        """Returns the bytes in a tensor of this shape, which is counted in weights."""
        return math.prod(shape) // self.block_weights * self.block_bytes


TENSOR_TYPES = {
    0: TensorType("F32", 1, 4),
    1: TensorType("F16", 1, 2),
    2: TensorType("Q4_0", 32, 18),
    3: TensorType("Q4_1", 32, 20),
    6: TensorType("Q5_0", 32, 22),
    7: TensorType("Q5_1", 32, 24),
    8: TensorType("Q8_0", 32, 34),
    9: TensorType("Q8_1", 32, 36),
    10: TensorType("Q2_K", 256, 84),
    11: TensorType("Q3_K", 256, 110),
    12: TensorType("Q4_K", 256, 144),
    13: TensorType("Q5_K", 256, 176),
    14: TensorType("Q6_K", 256, 210),
    15: TensorType("Q8_K", 256, 292),
    16: TensorType("IQ2_XXS", 256, 66),
    17: TensorType("IQ2_XS", 256, 74),
    18: TensorType("IQ3_XXS", 256, 98),
    19: TensorType("IQ1_S", 256, 50),
    20: TensorType("IQ4_NL", 32, 18),
    21: TensorType("IQ3_S", 256, 110),
    22: TensorType("IQ2_S", 256, 82),
    23: TensorType("IQ4_XS", 256, 136),
    24: TensorType("I8", 1, 1),
    25: TensorType("I16", 1, 2),
    26: TensorType("I32", 1, 4),
    27: TensorType("I64", 1, 8),
    28: TensorType("F64", 1, 8),
    29: TensorType("IQ1_M", 256, 56),
    30: TensorType("BF16", 1, 2),
    34: TensorType("TQ1_0", 256, 54),
    35: TensorType("TQ2_0", 256, 66),
    39: TensorType("MXFP4", 32, 17),
    40: TensorType("NVFP4", 64, 36),
    41: TensorType("Q1_0", 128, 18),
    42: TensorType("Q2_0", 64, 18),
    43: TensorType("F8_E4M3", 1, 1),
}
TYPES_BY_NAME = {tensor_type.name: tensor_type for tensor_type in TENSOR_TYPES.values()}

GRID_DTYPES = frozenset({"IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"})
"""The types whose codes number the entries of a grid. The grids are not in the file, but in the `gguf` package."""
GRID_LIBRARY_BYTES = 8_000_000
"""The resident memory that importing that package adds."""

REUSED_TYPES = frozenset(TENSOR_TYPES[type_id].name for type_id in (41, 42, 43))
"""The types whose ids forks also give to types of their own. Only a tensor's size tells them apart."""
UNSUPPORTED_TYPES = frozenset({"Q8_1", "Q8_K", "Q1_0", "Q2_0", "F8_E4M3"})
"""The quantized types of llama.cpp for which there are no kernels."""

_RETIRED_TYPES = {4: "Q4_2", 5: "Q4_3", 31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8"}
_BITNET_TYPES = {36: "I2_S", 37: "TL1", 38: "TL2"}
# fmt: off
_IK_LLAMA_TYPES = {
    97: "Q8_0_X4", 98: "Q8_1_X4", 99: "Q8_2_X4", 133: "Q6_0", 134: "IQ1_BN", 135: "IQ2_BN", 136: "Q8_K64",
    137: "IQ2_K", 138: "IQ3_K", 139: "IQ4_K", 140: "IQ5_K", 141: "IQ6_K", 142: "IQ2_TN", 143: "IQ1_TN",
    144: "IQ4_KS", 145: "IQ2_KS", 146: "IQ4_KSS", 147: "Q8_K16", 148: "Q8_K32", 149: "Q8_KR8", 150: "Q8_K128",
    151: "Q8_KV", 152: "IQ5_KS", 153: "IQ2_KT", 154: "IQ3_KT", 155: "IQ4_KT", 156: "IQ3_KS", 157: "IQ2_KL",
    158: "IQ1_KT", 202: "Q4_0_R8", 206: "Q5_0_R4", 208: "Q8_0_R8", 210: "Q2_K_R4", 211: "Q3_K_R4", 212: "Q4_K_R4",
    213: "Q5_K_R4", 214: "Q6_K_R4", 216: "IQ2_XXS_R4", 217: "IQ2_XS_R4", 218: "IQ3_XXS_R4", 219: "IQ1_S_R4",
    220: "IQ4_NL_R4", 221: "IQ3_S_R4", 222: "IQ2_S_R4", 223: "IQ4_XS_R8", 229: "IQ1_M_R4", 230: "BF16_R16",
    233: "Q6_0_R4", 335: "IQ2_BN_R4", 337: "IQ2_K_R4", 338: "IQ3_K_R4", 339: "IQ4_K_R4", 340: "IQ5_K_R4",
    344: "IQ4_KS_R4", 352: "IQ5_KS_R4", 353: "MXFP4_R8", 397: "Q8_K_R16", 398: "Q8_KV_R8", 399: "Q8_K_R8",
}
# fmt: on


def describe_foreign_type(type_id: int) -> str:
    """Returns words that name a type which is not in `TENSOR_TYPES`, and say where it comes from."""
    if type_id in _IK_LLAMA_TYPES:
        return f"{_IK_LLAMA_TYPES[type_id]}, which belongs to the fork ik_llama.cpp"
    if type_id in _BITNET_TYPES:
        return f"{_BITNET_TYPES[type_id]}, which belongs to the fork bitnet.cpp"
    if type_id in _RETIRED_TYPES:
        return f"{_RETIRED_TYPES[type_id]}, which llama.cpp has retired"
    return f"{type_id}, which is unknown"
