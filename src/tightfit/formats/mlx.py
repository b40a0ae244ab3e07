"""Reads MLX's affine format, in which a value is code * scale + bias. mxfp4.py and nvfp4.py read its other modes.

A row's codes are one stream of bits, which fills uint32 words from the low end. A code may span two words.
"""

from tightfit.checkpoint.config import Config
from tightfit.checkpoint.tensor_index import TensorIndex
from tightfit.formats.stored_module import WORD_BITS, StoredModule, list_widths
from tightfit.formats.weight import Weight

_MODES = ("affine", "mxfp4", "nvfp4")
_BITS = (2, 3, 4, 5, 6, 8)


class MlxFormat:
    """The `WeightFormat` of MLX, whose modules have `weight`, `scales` and `biases`."""

    def __init__(self, settings: Config) -> None:
        """`settings` has the defaults, and a section for each module that differs from them."""
        self._group_sizes: set[int] = set()
        for scheme in (settings, *settings.sections()):
            if scheme.text("mode", "affine") not in _MODES:
                raise scheme.unsupported("mode", f"These are supported: {', '.join(_MODES)}.")
            if scheme.integer("bits", 4) not in _BITS:
                raise scheme.unsupported("bits", f"{list_widths(_BITS)} bits are supported.")
            if "group_size" in scheme:
                self._group_sizes.add(scheme.integer("group_size"))

    def read(self, module: StoredModule) -> Weight | None:
        if module.dtype("weight") != "U32":
            return None
        rows, columns = module.rows, module.columns
        bits = module.infer_bits("weight", axis=-1, supported=_BITS)
        codes = module.table("weight", (rows, columns * bits // WORD_BITS), {"U32": f"u{bits}"})
        group_size = module.infer_group_size("scales", axis=-1, declared=self._group_sizes)
        scales_shape = (rows, -(-columns // group_size))
        scales = module.table("scales", scales_shape)
        same_type_as_scales = {module.tensors["scales"].dtype: scales.type}
        biases = module.table("biases", scales_shape, same_type_as_scales)
        return Weight(rows, columns, {"data": codes, "scales": scales, "biases": biases}, group=group_size)


def norms_include_one(index: TensorIndex) -> bool:
    """Returns whether Qwen3.5's norms already hold 1 + w.

    mlx-lm adds the 1 when it swaps the convolutions' axes, so a convolution's shape shows whether it has.
    """
    convolution = index.first_with_suffix(".linear_attn.conv1d.weight")
    return convolution is not None and len(convolution.shape) == 3 and convolution.shape[1] != 1
