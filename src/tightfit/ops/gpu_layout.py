"""The layout of weights in GPU memory: unpacked, back to back, and with each table aligned as far as its size is."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tightfit.formats.gguf import BLOCK_TYPES
from tightfit.formats.weight import Weight

CopyRange = tuple[int, int, int]
"""A range of bytes to copy: (source offset, destination offset, size)."""

_BITS = {"f32": 32, "f16": 16, "bf16": 16, "u2": 2, "u3": 3, "u4": 4, "u5": 5, "u6": 6, "e2m1": 4, "e2m1_by_16": 4}
_GLOBAL_ROLES = ("global_scale", "global_divisor")
_MAX_ALIGNMENT = 256
_MAX_SPAN = 1 << 30  # so that the kernels' row numbers fit int32
_ORDER_ENTRY_BYTES = 4


class GpuWeightType(NamedTuple):
    """Everything about a weight that a kernel is compiled for. See `Matrix` in csrc/kernels.h."""

    type: str
    columns: int
    group: int
    """The columns that share a scale."""
    span: int
    """The rows that share a line of scales."""
    scale_type: str | None
    offset: str
    """How a group's offset is applied: `none`, `bias` or `steps`."""
    bias_type: str | None
    global_role: str | None
    """`global_scale` or `global_divisor`, if one float multiplies or divides the whole matrix."""

    @property
    def bits(self) -> int:
        """The bits of a value or a code. GGUF's blocks count as bytes, which is what the kernels widen them to."""
        return _BITS.get(self.type, 8)

    @property
    def row_bytes(self) -> int:
        if block := BLOCK_TYPES.get(self.type):
            return self.columns // block.weights * block.bytes
        return self.columns * self.bits // 8

    @property
    def groups(self) -> int:
        """The quantization groups in a row."""
        return -(-self.columns // self.group)


@dataclass(eq=False, slots=True)
class GpuWeightLayout:
    """The shape of one weight of a `GpuWeightPack`, and where its tables are in the pack."""

    weight_type: GpuWeightType
    rows: int
    column: int
    """The first column of a matmul's output that it fills."""
    skipped: int
    """The rows that share its first line of scales, but come before it."""
    adapters: tuple[tuple[int, float, str, str], ...]
    """Each adapter's rank, its scale, and the types of its A and B."""
    table_starts: dict[str, int] = field(default_factory=dict)
    """Offsets in the pack, by role: `data`, `scales`, `offsets`, `order`, `bias`, `a0`, `b0` and so on."""
    reordered: bool = False
    """Whether its columns are permuted by the `order` table. That is known once the weight is unpacked."""


class GpuSlice(NamedTuple):
    """The GPU's `Slice`: a weight of the pack that is at `start` in the GPU's arena."""

    layout: GpuWeightLayout
    start: int

    def offset_of(self, role: str) -> int:
        """Returns a table's offset in the arena, or the pack's own if the weight has no such table."""
        return self.start + self.layout.table_starts.get(role, 0)


class GpuWeightPack:
    """The layout of some weights as one range of bytes. It is never larger than the buffer that they are read into."""

    __slots__ = ("layouts", "size")

    def __init__(self, forms: list[GpuWeightLayout], size: int) -> None:
        self.layouts = forms
        self.size = size

    @classmethod
    def of(
        cls, weights: Sequence[Weight], columns: Sequence[int], places: Iterable[int], spare: int
    ) -> tuple["GpuWeightPack", list[CopyRange]]:
        """Lays out weights, and returns the pack and the copies that build it from the unpacked weights on the host.

        `columns` has each weight's first output column. `places` has the host offset of each table of each weight, and
        `spare` is the host offset of the first weight's spare bytes.
        """
        host_offsets = iter(places)
        layouts = []
        tables = []
        for weight, column in zip(weights, columns, strict=True):
            layout = _layout_of(weight, column)
            layouts.append(layout)
            for role, (source, size) in _unpacked_tables(weight, host_offsets, spare).items():
                tables.append((size, source, layout, role))
            spare += weight.unpack_extra_bytes

        # With the best aligned sizes first, every table is aligned without any padding.
        tables.sort(key=lambda table: -_alignment(table[0]))
        copies = []
        end = 0
        for size, source, layout, role in tables:
            copies.append((source, end, size))
            layout.table_starts[role] = end
            end += size
        return cls(layouts, end), copies

    def slices(self, start: int) -> list[GpuSlice]:
        """Returns each weight's slice, for a copy of the pack at `start` in the GPU's arena."""
        return [GpuSlice(layout, start) for layout in self.layouts]


def _alignment(size: int) -> int:
    """Returns the largest power of two that divides `size`, up to the most that any kernel needs."""
    return min(_MAX_ALIGNMENT, size & -size)


def _unpacked_tables(weight: Weight, host_offsets: Iterator[int], spare: int) -> dict[str, tuple[int, int]]:
    """Returns the (host offset, size) of each table that a weight has once it is unpacked, by role.

    Unpacking replaces `group_of` by `order`, and `zero_points` by `offsets`. It writes both to the spare bytes.
    """
    tables = {role: (next(host_offsets), table.extent.size) for role, table in weight.tables.items()}
    if tables.pop("group_of", None):
        order_bytes = _ORDER_ENTRY_BYTES * weight.columns
        tables["order"] = (spare, order_bytes)
        spare += order_bytes
    if tables.pop("zero_points", None):
        _, scale_bytes = tables["scales"]
        tables["offsets"] = (spare, scale_bytes)
    if "biases" in tables:
        tables["offsets"] = tables.pop("biases")
    return tables


def _layout_of(weight: Weight, column: int) -> GpuWeightLayout:
    """Returns a weight's layout, with its `table_starts` still empty."""
    tables = weight.tables
    scales = tables.get("scales")
    bias = tables.get("bias")
    span = min(scales.span, _MAX_SPAN) if scales else 1
    if "biases" in tables:
        offset = "bias"
    elif "zero_points" in tables:
        offset = "steps"
    else:
        offset = "none"
    weight_type = GpuWeightType(
        type=weight.type,
        columns=weight.columns,
        group=weight.group,
        span=span,
        scale_type=scales.type if scales else None,
        offset=offset,
        bias_type=bias.type if bias else None,
        global_role=next((role for role in _GLOBAL_ROLES if role in tables), None),
    )
    adapters = tuple(
        (rank, scale, tables[f"a{number}"].type, tables[f"b{number}"].type)
        for number, (rank, scale) in enumerate(weight.adapters)
    )
    return GpuWeightLayout(weight_type, weight.rows, column, skipped=weight.first_row % span, adapters=adapters)
