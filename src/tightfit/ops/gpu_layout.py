"""How weights lie on a card: unpacked, and with each table aligned as far as its size is."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tightfit.formats.weight import Weight

Run = tuple[int, int, int]
"""Bytes to copy: from, to, and how many."""

_BITS = {"f32": 32, "f16": 16, "bf16": 16, "u4": 4, "e2m1": 4}


class GpuWeightType(NamedTuple):
    """All that a kernel is compiled for. See `MatrixSpec` in csrc/kernels.h."""

    type: str
    columns: int
    group: int
    span: int
    scale_type: str | None
    offset: str
    bias_type: str | None

    @property
    def bits(self) -> int:
        return _BITS.get(self.type, 8)

    @property
    def groups(self) -> int:
        return -(-self.columns // self.group)


@dataclass(eq=False, slots=True)
class GpuWeightLayout:
    """One weight of an image."""

    kind: GpuWeightType
    rows: int
    column: int
    skipped: int
    """Rows that share the first line of scales, and are not here."""
    adapters: tuple[tuple[int, float, str, str], ...]
    """Each one's rank, scale, and the types of A and B."""
    places: dict[str, int] = field(default_factory=dict)
    """By role: `data`, `scales`, `offsets`, `order`, `bias`, `a0`, `b0` and so on."""
    reordered: bool = False
    """Whether `order` counts. That is known once the weight is unpacked."""


class GpuSlice(NamedTuple):
    form: GpuWeightLayout
    start: int

    def at(self, role: str) -> int:
        return self.start + self.form.places.get(role, 0)


class GpuWeightPack:
    """It is never larger than the room that its weights are read into."""

    __slots__ = ("forms", "size")

    def __init__(self, forms: list[GpuWeightLayout], size: int) -> None:
        self.forms, self.size = forms, size

    @classmethod
    def of(
        cls, weights: Sequence[Weight], columns: Sequence[int], places: Iterable[int], spare: int
    ) -> tuple["GpuWeightPack", list[Run]]:
        """With the runs that make it from unpacked weights, whose extents and spare room are at these places."""
        forms, tables, found = [], [], iter(places)
        for weight, column in zip(weights, columns, strict=True):
            forms.append(form := _form(weight, column))
            own = {role: (next(found), table.extent.size) for role, table in weight.tables.items()}
            if own.pop("group_of", None):
                own["order"] = spare, 4 * weight.columns
            if own.pop("zero_points", None):
                own["offsets"] = spare + 4 * weight.columns * ("order" in own), own["scales"][1]
            if "biases" in own:
                own["offsets"] = own.pop("biases")
            tables += [(size, place, form, role) for role, (place, size) in own.items()]
            spare += weight.spare_bytes
        runs, end = [], 0
        for size, place, form, role in sorted(tables, key=lambda table: -min(256, table[0] & -table[0])):
            runs.append((place, end, size))
            form.places[role], end = end, end + size
        return cls(forms, end), runs

    def slices(self, start: int) -> list[GpuSlice]:
        return [GpuSlice(form, start) for form in self.forms]


def _form(weight: Weight, column: int) -> GpuWeightLayout:
    tables = weight.tables
    scales, bias = tables.get("scales"), tables.get("bias")
    span = min(scales.span, 1 << 30) if scales else 1
    offset = "bias" if "biases" in tables else "steps" if "zero_points" in tables else "none"
    kind = GpuWeightType(
        weight.type, weight.columns, weight.group, span, scales and scales.type, offset, bias and bias.type
    )
    terms = tuple((*term, tables[f"a{n}"].type, tables[f"b{n}"].type) for n, term in enumerate(weight.adapters))
    return GpuWeightLayout(kind, weight.rows, column, weight.first_row % span, terms)
