"""Splitting weights into chunks, which are the units that are read, and the memory that a chunk takes.

A chunk takes more than its stored bytes. Direct reads are of whole aligned blocks, and unpacking some formats adds
tables. The total is its footprint.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tightfit import ops
from tightfit.formats.weight import Weight
from tightfit.platform.arena import ALIGNMENT
from tightfit.platform.async_reader import ReadLayout, max_read_bytes, plan_reads
from tightfit.sizes import MIB, round_up

_PANEL_ROWS = 64  # prefill wastes least on chunks whose rows are a multiple of this
_REPACK_STEP_BYTES = MIB


@dataclass(eq=False, slots=True)
class WeightChunk:
    """Consecutive rows of a matrix, which are read together and are either resident or streamed.

    Matrices are split only by output rows, so the way that they are split cannot change a sum.
    """

    weight: Weight
    column: int
    """Where its outputs begin among those of its linear."""
    footprint_bytes: int
    """What it takes in the arena."""
    address: int | None = None
    """Where it stays in the arena if it is resident, or None if it streams."""
    loaded: ops.Slice | None = None
    """Set while its data is at `address`."""


def split_weights(weights: Sequence[Weight], chunk_bytes: int | None) -> list[WeightChunk]:
    """Splits the matrices of a linear into chunks that take at most `chunk_bytes`, plus their `chunk_slack_bytes`.

    A matrix that cannot be split is one chunk, however large. So is every matrix if `chunk_bytes` is None.
    """
    chunks = []
    column = 0
    for weight in weights:
        chunk_rows = weight.rows if chunk_bytes is None or weight.unsplittable else chunk_bytes // row_bytes(weight)
        if _PANEL_ROWS < chunk_rows < weight.rows:
            chunk_rows -= chunk_rows % _PANEL_ROWS
        for start in range(0, weight.rows, chunk_rows):
            rows = weight.slice_rows(start, min(start + chunk_rows, weight.rows))
            chunks.append(WeightChunk(rows, column=column + start, footprint_bytes=footprint_bytes([rows])))
        column += weight.rows
    return chunks


def plan_weight_reads(weights: Sequence[Weight]) -> ReadLayout:
    """Returns the reads that fetch these weights, and where each of their tables lands."""
    return plan_reads([extent for weight in weights for extent in weight.extents])


def footprint_bytes(weights: Sequence[Weight]) -> int:
    """Returns what these weights take in the arena: the blocks that are read, and the tables that unpacking adds."""
    return plan_weight_reads(weights).size + _unpacked_table_bytes(weights)


def max_footprint_bytes(weights: Sequence[Weight]) -> int:
    """Returns the largest footprint that weights of these sizes can have, however they are aligned in their files."""
    read_bytes = sum(max_read_bytes(extent.size) for weight in weights for extent in weight.extents)
    return read_bytes + _unpacked_table_bytes(weights)


def row_bytes(weight: Weight) -> int:
    """Returns what each row adds to a chunk."""
    stored_bytes = sum(-(-weight.line_bytes(table) // table.span) for table in weight.tables.values())
    if "zero_points" in weight.tables:  # unpacking turns them into offsets as wide as the scales
        return stored_bytes + weight.line_bytes(weight.tables["scales"])
    return stored_bytes


def chunk_slack_bytes(weight: Weight) -> int:
    """Returns the most that a chunk of this weight takes beyond the `row_bytes` of its rows."""
    alignment_bytes = 2 * ALIGNMENT * len(weight.tables)  # a partial block at each end of each table
    shared_line_bytes = sum(2 * weight.line_bytes(table) for table in weight.tables.values() if table.span > 1)
    column_order_bytes = ALIGNMENT + 4 * weight.columns if weight.needs_unpacking else 0
    return round_up(alignment_bytes + shared_line_bytes + column_order_bytes, ALIGNMENT)


def repack_scratch_bytes(weight: Weight) -> int:
    """Returns the scratch in which a weight's codes are rearranged after they are read, or 0 if they need not be.

    A weight that cannot be split is rearranged all at once, and any other some rows at a time.
    """
    if weight.packing == "rows" and "group_of" not in weight.tables:
        return 0
    code_bytes = weight.tables["data"].extent.size
    if weight.unsplittable:
        return code_bytes
    return min(code_bytes, max(_REPACK_STEP_BYTES, code_bytes // weight.rows))


def _unpacked_table_bytes(weights: Sequence[Weight]) -> int:
    return round_up(sum(weight.unpack_extra_bytes for weight in weights), ALIGNMENT)
