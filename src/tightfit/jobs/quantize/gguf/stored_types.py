"""The types of the matrices that the solver does not quantize: those that are copied, kept as floats, or rounded."""

from collections.abc import Sequence

from tightfit.errors import CheckpointError
from tightfit.formats.gguf import BLOCK_TYPES
from tightfit.formats.weight import FLOATS, Weight
from tightfit.jobs.quantize.gguf.header import TensorEntry
from tightfit.jobs.quantize.gguf.tensor_naming import short_name
from tightfit.jobs.quantize.gguf.type_mixes import is_quantizable
from tightfit.memory.layer_needs import MatrixSpec

ROUNDED = "Q8_0"
"""The type of a matrix that is rounded without calibration, where no other tensor's type is a better guide."""

_READ_TYPES = {*FLOATS.values(), "e4m3", "i8", "u8", "q8_0"}  # these have 8 bits or more
_MXFP4_GROUP = 32
_ALWAYS_F32 = ("ffn_gate_inp", "ffn_gate_inp_shexp", "indexer.proj")  # they choose experts or tokens
_LARGE_WEIGHTS = 1 << 22


def copied_type(weights: Sequence[Weight]) -> str | None:
    """Returns the type in which a tensor's `weights` are copied, or None if they have enough bits to be quantized.

    It refuses weights below 8 bits that no type of GGUF holds exactly.
    """
    types = {_copied_type(weight) for weight in weights}
    if len(types) > 1:
        raise too_small_error(next(weight for weight in weights if weight.type not in _READ_TYPES))
    return types.pop()


def kept_type(name: str, spec: MatrixSpec, weight: Weight, architecture: str) -> str | None:
    """Returns the type of a matrix that llama.cpp or the family does not quantize, or None for any other."""
    if short_name(name) in _ALWAYS_F32:
        return "F32"
    floats = weight.type.upper() if weight.type in FLOATS.values() else "F16"
    if not is_quantizable(TensorEntry(name, floats, (spec.rows, spec.columns)), architecture):
        return floats
    if spec.keep_float:
        return ROUNDED if spec.rows * spec.columns >= _LARGE_WEIGHTS else floats
    return None


def too_small_error(weight: Weight) -> CheckpointError:
    return CheckpointError(
        f"{weight.tables['data'].name} is already quantized below 8 bits ({weight.type}), and cannot be copied into a "
        "GGUF file as it is. Quantizing it again would add to its errors. Start from the original model."
    )


def _copied_type(weight: Weight) -> str | None:
    if weight.type in _READ_TYPES:
        return None
    tables = weight.tables.keys() - {"bias"}
    if weight.type in BLOCK_TYPES and tables == {"data"}:
        return weight.type.upper()
    if weight.type == "e2m1" and weight.group == _MXFP4_GROUP and tables == {"data", "scales"}:
        return "MXFP4"
    raise too_small_error(weight)
