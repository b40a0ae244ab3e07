"""MXFP4: 4-bit floats, the low nibble first, with a power of two for each 32. Its writers differ only in names."""

from tightfit.formats.stored_module import StoredModule
from tightfit.formats.weight import GROUP, Weight

_POWERS = {"U8": "e8m0", "F8_E8M0": "e8m0"}


class Mxfp4Format:
    def read(self, module: StoredModule) -> Weight | None:
        rows, columns = module.rows, module.columns
        shape: tuple[int, ...]
        if module.dtype("blocks"):  # gpt-oss
            codes, dtype, shape, scales = "blocks", "U8", (rows, columns // GROUP, GROUP // 2), "scales"
        elif module.dtype("weight") == "U32" and module.dtype("scales") in _POWERS:  # MLX
            codes, dtype, shape, scales = "weight", "U32", (rows, columns // 8), "scales"
        elif module.dtype("weight_packed") == "U8":  # compressed-tensors
            codes, dtype, shape, scales = "weight_packed", "U8", (rows, columns // 2), "weight_scale"
        else:
            return None
        group = module.group(scales, -1, [GROUP])
        tables = {
            "data": module.table(codes, shape, {dtype: "e2m1"}),
            "scales": module.table(scales, (rows, columns // group), _POWERS),
        }
        return Weight(rows, columns, tables, group)
