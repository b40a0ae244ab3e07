"""MLX's affine format: `weight` in uint32 words filled from the low bits, times `scales`, plus `biases`."""

from tightfit.checkpoint.config import Config
from tightfit.checkpoint.tensor_index import TensorIndex
from tightfit.formats.stored_module import StoredModule
from tightfit.formats.weight import Weight


class MlxFormat:
    def __init__(self, settings: Config) -> None:
        """`settings` has the defaults, and a section for each module that differs."""
        self._groups = set()
        for scheme in (settings, *settings.sections()):
            if scheme.text("mode", "affine") not in ("affine", "mxfp4"):
                raise scheme.unsupported("mode", "affine and mxfp4 are.")
            if scheme.integer("bits", 4) not in (4, 8):
                raise scheme.unsupported("bits", "4 and 8 are.")
            if "group_size" in scheme:
                self._groups.add(scheme.integer("group_size"))

    def read(self, module: StoredModule) -> Weight | None:
        if module.dtype("weight") != "U32":
            return None
        rows, columns = module.rows, module.columns
        bits = module.bits("weight", (0, *module.shape("weight"))[-1])
        codes = module.table("weight", (rows, columns * bits // 32), {"U32": f"u{bits}"})
        group = module.group("scales", -1, self._groups)
        scales = module.table("scales", (rows, -(-columns // group)))
        biases = module.table("biases", module.shape("scales"), {str(module.dtype("scales")): scales.type})
        return Weight(rows, columns, {"data": codes, "scales": scales, "biases": biases}, group)


def has_added_ones(index: TensorIndex) -> bool:
    """Whether Qwen3.5's norms hold 1 + w already. mlx-lm adds the 1 when it swaps the convolutions' axes."""
    convolution = index.first_ending(".linear_attn.conv1d.weight")
    return convolution is not None and len(convolution.shape) == 3 and convolution.shape[1] != 1
