"""A typed weight: what the kernels need to know of a stored matrix, whatever its format calls things."""

from collections.abc import Mapping
from typing import NamedTuple

from tightfit.platform.files import Extent
from tightfit.sizes import round_up

FLOATS = {"BF16": "bf16", "F16": "f16", "F32": "f32"}
GROUP = 32
"""Columns that share a scale come in multiples of this."""
EVERY_ROW = 1 << 40
"""The span of a table that has one line."""
LARGEST_RANK = 512


class WeightTable(NamedTuple):
    """The bytes of one of a weight's tensors, as equal lines that each serve `span` rows."""

    name: str
    type: str
    extent: Extent
    span: int = 1


class Weight(NamedTuple):
    """[rows, columns]. The types and packings are those of csrc/kernels.h and csrc/slice.h."""

    rows: int
    columns: int
    tables: Mapping[str, WeightTable]
    """`data` has the values or the codes, and codes have `scales`. A group may also have one of `biases` or
    `zero_points`, a column its `group_of`, and a row its `bias`."""
    group: int = 1
    """Columns that share a scale."""
    packing: str = "rows"
    whole: bool = False
    """Whether it cannot be cut."""
    first_row: int = 0
    """In the matrix that it was cut from."""
    adapters: tuple[tuple[int, float], ...] = ()
    """The rank and scale of each low-rank term. The first has the tables `a0` and `b0`."""

    @property
    def type(self) -> str:
        return self.tables["data"].type

    @property
    def extents(self) -> list[Extent]:
        return [table.extent for table in self.tables.values()]

    @property
    def size(self) -> int:
        return sum(table.extent.size for table in self.tables.values())

    @property
    def packed(self) -> bool:
        """Whether it must be unpacked before it is used."""
        return self.packing != "rows" or "zero_points" in self.tables or "group_of" in self.tables

    @property
    def spare_bytes(self) -> int:
        """Room that unpacking adds: the order of the columns, and an offset as wide as each scale."""
        offsets = self.tables["scales"].extent.size if "zero_points" in self.tables else 0
        return round_up(offsets + 4 * self.columns * ("group_of" in self.tables), 64)

    def line_bytes(self, table: WeightTable) -> int:
        lines = (self.first_row + self.rows - 1) // table.span - self.first_row // table.span + 1
        return table.extent.size // lines

    def cut(self, start: int, stop: int) -> "Weight":
        """Rows [start, stop)."""
        if stop - start == self.rows:
            return self
        tables, base = {}, self.first_row
        for role, table in self.tables.items():
            name, type, (file, offset, _), span = table
            first, last, line = (base + start) // span, (base + stop - 1) // span, self.line_bytes(table)
            extent = Extent(file, offset + (first - base // span) * line, (last + 1 - first) * line)
            tables[role] = WeightTable(name, type, extent, span)
        return self._replace(rows=stop - start, tables=tables, first_row=base + start)

    def in_stack(self, first: int, count: int = 1) -> "Weight":
        """Of the matrices that are stacked behind this one in the same tensors, `count` from `first` on, as one."""
        tables = {
            role: WeightTable(name, type, Extent(file, offset + first * size, count * size), span)
            for role, (name, type, (file, offset, size), span) in self.tables.items()
        }
        return Weight(count * self.rows, self.columns, tables, self.group, self.packing, self.whole, 0, self.adapters)
