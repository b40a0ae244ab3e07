"""Reads the stacked INT4 experts of Sarvam's Prism.

A value is (code - 8) * scale. The codes are in the bytes of `qweight`: byte j of a group holds codes j and j + 64.
"""

from tightfit.checkpoint.config import Config
from tightfit.formats.stored_module import StoredModule
from tightfit.formats.weight import Weight

GROUP_SIZE = 128


class StackedInt4Format:
    """The `WeightFormat` of stacked INT4, which is symmetric and has groups of 128 columns."""

    def __init__(self, settings: Config) -> None:
        settings.require(bits=4, num_bits=4, group_size=GROUP_SIZE, symmetric=True)

    def read(self, module: StoredModule) -> Weight | None:
        if module.dtype("qweight") != "U8":
            return None
        rows, columns = module.rows, module.columns
        if columns % GROUP_SIZE:
            raise module.division_error("qweight", f"groups of {GROUP_SIZE}")
        tables = {
            "data": module.table("qweight", (rows, columns // 2), {"U8": "u4"}),
            "scales": module.table("scales", (rows, columns // GROUP_SIZE)),
        }
        return Weight(rows, columns, tables, group=GROUP_SIZE, packing="split")
