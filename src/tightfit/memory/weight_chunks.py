"""Cutting weights into the units that are read, and the room that those take."""

from collections.abc import Sequence
from dataclasses import dataclass

from tightfit import ops
from tightfit.formats.weight import Weight
from tightfit.platform.arena import ALIGNMENT
from tightfit.platform.async_reader import ReadLayout, max_read_bytes, plan_reads
from tightfit.sizes import MIB, round_up

_PANEL_ROWS = 64  # prefill wastes least on slices that are a multiple of this


@dataclass(eq=False, slots=True)
class WeightChunk:
    """Rows of a matrix: the unit that is read, and that is pinned or streamed."""

    weight: Weight
    column: int
    """Where its outputs begin among those of its linear."""
    size: int
    """The room it takes in the arena."""
    address: int | None = None
    loaded: ops.Slice | None = None
    """Set while it is at home."""


def cut(weights: Sequence[Weight], piece_bytes: int | None) -> list[WeightChunk]:
    """A linear as whole matrices or, as far as they can be cut, as pieces of `piece_bytes` and their `slack`."""
    pieces, column = [], 0
    for weight in weights:
        step = weight.rows if piece_bytes is None or weight.whole else piece_bytes // row_bytes(weight)
        if _PANEL_ROWS < step < weight.rows:
            step -= step % _PANEL_ROWS
        for start in range(0, weight.rows, step):
            part = weight.cut(start, min(start + step, weight.rows))
            pieces.append(WeightChunk(part, column + start, room_of([part])))
        column += weight.rows
    return pieces


def layout_of(weights: Sequence[Weight]) -> ReadLayout:
    return plan_reads([extent for weight in weights for extent in weight.extents])


def room_of(weights: Sequence[Weight]) -> int:
    """What is read, and after it the spare room."""
    return layout_of(weights).size + _spare_room(weights)


def room_anywhere(weights: Sequence[Weight]) -> int:
    """Room for weights of these sizes, wherever in their files they are."""
    return sum(max_read_bytes(extent.size) for weight in weights for extent in weight.extents) + _spare_room(weights)


def row_bytes(weight: Weight) -> int:
    """What each row adds to a piece."""
    offsets = weight.line_bytes(weight.tables["scales"]) if "zero_points" in weight.tables else 0
    return offsets + sum(-(-weight.line_bytes(table) // table.span) for table in weight.tables.values())


def slack(weight: Weight) -> int:
    """What a piece may take beyond its rows: blocks at each extent's ends, lines that rows share, and the order."""
    shared = sum(2 * weight.line_bytes(table) for table in weight.tables.values() if table.span > 1)
    spare = ALIGNMENT + 4 * weight.columns if weight.packed else 0
    return round_up(2 * ALIGNMENT * len(weight.tables) + shared + spare, ALIGNMENT)


def workshop_bytes(weight: Weight) -> int:
    """Room to rearrange the codes in: all at once if they cannot be cut, and else some rows at a time."""
    if weight.packing == "rows" and "group_of" not in weight.tables:
        return 0
    size = weight.tables["data"].extent.size
    return size if weight.whole else min(size, max(MIB, size // weight.rows))


def _spare_room(weights: Sequence[Weight]) -> int:
    return round_up(sum(weight.spare_bytes for weight in weights), ALIGNMENT)
