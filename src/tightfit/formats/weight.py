"""`Weight`, the description of a stored matrix that the kernels need, in the same terms for every format."""

from collections.abc import Mapping
from typing import NamedTuple

from tightfit.platform.files import Extent
from tightfit.sizes import round_up

FLOATS = {"BF16": "bf16", "F16": "f16", "F32": "f32"}
"""The kernels' name for each of safetensors' float dtypes."""
GROUP = 32
"""A quantization group, which is a run of columns that share a scale, has a multiple of this many columns."""
EVERY_ROW = 1 << 40
"""The `span` of a table whose single line serves every row."""
MAX_LORA_RANK = 512
"""The largest rank of a LoRA adapter."""

_COLUMN_INDEX_BYTES = 4
_UNPACK_ALIGNMENT = 64


class WeightTable(NamedTuple):
    """One of the tensors that make up a weight, such as its codes or its scales.

    Its bytes are a series of lines of equal size, and each line serves `span` consecutive rows of the weight. For
    example, the scales of 128x128 FP8 blocks have a span of 128.
    """

    name: str
    type: str
    extent: Extent
    span: int = 1


class Weight(NamedTuple):
    """A stored [rows, columns] matrix: its type, its layout and where its bytes are. It holds no data.

    The types and packings are those of csrc/weight_types.h and csrc/slice.h.
    """

    rows: int
    columns: int
    tables: Mapping[str, WeightTable]
    """The tensors, by role:

    data            the floats, the quantized codes, or GGUF's blocks of codes and scales
    scales          for codes, the scale of each group
    global_scale    optional, for NVFP4: a float that multiplies every scale. A `global_divisor` divides them
    biases          optional: an offset for each group
    zero_points     optional, in place of `biases`: the code of zero in each group
    group_of        optional: the group of each column, if the columns were reordered
    bias            optional: the layer's bias, one for each row
    a0, b0, ...     the matrices of each LoRA adapter
    """
    group: int = 1
    """The number of columns that share a scale."""
    packing: str = "rows"
    """The order in which `data` is stored. The kernels compute on `rows`, and any other is unpacked to that."""
    unsplittable: bool = False
    """Whether it must be loaded whole, and cannot be sliced by rows."""
    first_row: int = 0
    """For a slice, the number of its first row in the full matrix."""
    adapters: tuple[tuple[int, float], ...] = ()
    """The rank and the scale of each LoRA term. The first has the tables `a0` and `b0`."""

    @property
    def type(self) -> str:
        return self.tables["data"].type

    @property
    def extents(self) -> list[Extent]:
        return [table.extent for table in self.tables.values()]

    @property
    def size(self) -> int:
        """The stored bytes of all its tables."""
        return sum(table.extent.size for table in self.tables.values())

    @property
    def needs_unpacking(self) -> bool:
        """Whether it must be unpacked before the kernels can use it."""
        return self.packing != "rows" or "zero_points" in self.tables or "group_of" in self.tables

    @property
    def unpack_extra_bytes(self) -> int:
        """The bytes that unpacking adds to `size`."""
        extra = 0
        if "zero_points" in self.tables:  # each becomes an offset as wide as its scale
            extra += self.tables["scales"].extent.size
        if "group_of" in self.tables:  # the order of the columns is kept
            extra += _COLUMN_INDEX_BYTES * self.columns
        return round_up(extra, _UNPACK_ALIGNMENT)

    def line_bytes(self, table: WeightTable) -> int:
        """Returns the size of one line of one of its tables."""
        first_line = self.first_row // table.span
        last_line = (self.first_row + self.rows - 1) // table.span
        return table.extent.size // (last_line - first_line + 1)

    def slice_rows(self, start: int, stop: int) -> "Weight":
        """Returns the rows [start, stop), with the lines of each table that serve them."""
        if stop - start == self.rows:
            return self
        first_row = self.first_row + start
        last_row = self.first_row + stop - 1
        tables = {}
        for role, table in self.tables.items():
            name, type, (file, offset, _), span = table
            line_bytes = self.line_bytes(table)
            skipped_lines = first_row // span - self.first_row // span
            lines = last_row // span - first_row // span + 1
            extent = Extent(file, offset + skipped_lines * line_bytes, lines * line_bytes)
            tables[role] = WeightTable(name, type, extent, span)
        return self._replace(rows=stop - start, tables=tables, first_row=first_row)

    def slice_stack(self, first: int, count: int = 1) -> "Weight":
        """Returns `count` matrices of a stack from number `first` on, as one taller matrix.

        A stack is a set of matrices, usually experts, that share tensors with a leading axis. `self` is its first.
        """
        tables = {}
        for role, (name, type, (file, offset, size), span) in self.tables.items():
            tables[role] = WeightTable(name, type, Extent(file, offset + first * size, count * size), span)
        # This runs for each expert that is read, and the constructor is faster than `_replace`.
        return Weight(
            count * self.rows, self.columns, tables, self.group, self.packing, self.unsplittable, 0, self.adapters
        )
