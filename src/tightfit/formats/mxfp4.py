"""Reads MXFP4 weights: 4-bit floats (E2M1), the low nibble first, with a power-of-two scale (E8M0) for each 32."""

from tightfit.formats.stored_module import StoredModule
from tightfit.formats.weight import Weight

_GROUP_SIZE = 32
_SCALE_TYPES = {"U8": "e8m0", "F8_E8M0": "e8m0"}


class Mxfp4Format:
    """The `WeightFormat` of MXFP4. Its writers store the same bytes, under different names, dtypes and shapes."""

    def read(self, module: StoredModule) -> Weight | None:
        rows, columns = module.rows, module.columns
        codes_shape: tuple[int, ...]
        if "blocks" in module.tensors:  # gpt-oss
            codes_kind, scales_kind = "blocks", "scales"
            codes_dtype = "U8"
            codes_shape = (rows, columns // _GROUP_SIZE, _GROUP_SIZE // 2)
        elif module.dtype("weight") == "U32" and module.dtype("scales") in _SCALE_TYPES:  # MLX
            codes_kind, scales_kind = "weight", "scales"
            codes_dtype = "U32"
            codes_shape = (rows, columns // 8)
        elif module.dtype("weight_packed") == "U8":  # compressed-tensors
            codes_kind, scales_kind = "weight_packed", "weight_scale"
            codes_dtype = "U8"
            codes_shape = (rows, columns // 2)
        elif module.dtype("weight") == "I8" and module.dtype("scale") == "F8_E8M0":  # DeepSeek-V4
            codes_kind, scales_kind = "weight", "scale"
            codes_dtype = "I8"
            codes_shape = (rows, columns // 2)
        else:
            return None
        group_size = module.infer_group_size(scales_kind, axis=-1, declared=[_GROUP_SIZE])
        tables = {
            "data": module.table(codes_kind, codes_shape, {codes_dtype: "e2m1"}),
            "scales": module.table(scales_kind, (rows, columns // group_size), _SCALE_TYPES),
        }
        return Weight(rows, columns, tables, group=group_size)
