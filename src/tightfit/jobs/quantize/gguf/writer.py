"""Fills the tensors of a GGUF model's files, a block of rows at a time and in any order."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from tightfit.checkpoint.safetensors import TensorInfo
from tightfit.errors import CheckpointError
from tightfit.formats.weight import Weight, WeightTable
from tightfit.jobs.quantize.gguf.header import TensorFiles
from tightfit.jobs.quantize.gguf.tensor_plan import TensorPlan
from tightfit.jobs.quantize.gguf.transfers import Blocks, RowPlacement, WeightTransfer
from tightfit.jobs.quantize.source_matrices import SourceMatrix
from tightfit.jobs.quantize.source_reader import SourceReader, rows_per_block
from tightfit.memory.row_reader import INTEGER_TYPES
from tightfit.ops.block_encoding import encode_blocks, encoding_bytes
from tightfit.ops.linalg import Floats, blocks
from tightfit.sizes import MIB

_COPIED_BYTES = 2 * MIB
_ROUNDED_BYTES = 64 * MIB  # a table is streamed in parts of this size, after each of which a job may note its progress
_COPIES_OF_A_BLOCK = 4  # as it was read, rearranged, encoded and put in order
_MXFP4_CODE_BYTES = 16


class GgufWriter:
    """The open files of a GGUF model. Writing anything again is harmless, so a stopped job may repeat itself."""

    def __init__(
        self, files: TensorFiles, plan: TensorPlan, types: Mapping[str, str], rope_tensors: Mapping[str, list[float]]
    ) -> None:
        self.paths = files.paths
        self._files = files
        self._plan = plan
        self._types = types
        self._rope_tensors = rope_tensors

    def write_rows(self, matrix: SourceMatrix, first_row: int, blocks: Blocks) -> None:
        """Writes rows of one of the solver's matrices. They are in the source's order, and their columns in GGUF's."""
        placements = self._plan.placements(matrix)
        expert_start = (matrix.expert or 0) * len(placements[0].rows)
        self._place(placements, first_row, blocks, rows_before=expert_start)

    def write_others(self, source: SourceReader, advance: Callable[[int], None], *, done_bytes: int = 0) -> None:
        """Writes every tensor that is not the solver's, and calls `advance` with the source's bytes as they are done.

        `done_bytes` is the sum of what an earlier call gave to `advance`. That part is not written or reported again.
        """
        for name, factors in self._rope_tensors.items():
            self._files.write(name, 0, np.array(factors, "<f4"))
        position = 0
        for transfer in self._plan.transfers:
            size = transfer.weight.size
            total_rows = transfer.weight.rows
            for rows in blocks(total_rows, _rows_per_part(transfer)):
                part_bytes = size * rows.stop // total_rows - size * rows.start // total_rows
                position += part_bytes
                if position > done_bytes:
                    for first_row, data in self._read(source, transfer, rows):
                        self._place(transfer.placements, first_row, data, rows_before=transfer.first_row)
                    advance(part_bytes)

    def _read(self, source: SourceReader, transfer: WeightTransfer, rows: slice) -> Iterator[tuple[int, Blocks]]:
        """Yields some rows of a transfer as the file stores them, a block at a time, each with its first row."""
        weight = transfer.weight.slice_rows(rows.start, rows.stop)
        if transfer.is_copy:
            yield rows.start, _copy_rows(source, weight)
            return
        values = source.read_rows(weight)
        if transfer.compute:
            operands = (_read_whole(source, operand) for operand in (weight, *transfer.operands))
            values = iter([(0, np.ascontiguousarray(transfer.compute(*operands)))])
        type = self._types[transfer.placements[0].tensor]
        for first_row, block in values:
            encoded = encode_blocks(source.algebra, block, type)
            if encoded is None:
                raise CheckpointError(f"{weight.tables['data'].name} has values that are not finite.")
            yield rows.start + first_row, encoded

    def _place(self, placements: tuple[RowPlacement, ...], first_row: int, data: Blocks, *, rows_before: int) -> None:
        row_bytes = data.shape[1]
        for placement in placements:
            for row, run in placement.runs(first_row, data):
                self._files.write(placement.tensor, (rows_before + row) * row_bytes, run)


def transfer_bytes(transfer: WeightTransfer, type: str, threads: int) -> int:
    """Returns the memory that writing a transfer takes, beside the buffers of the `SourceReader`."""
    weight = transfer.weight
    if transfer.is_copy:
        return _COPIES_OF_A_BLOCK * max(_COPIED_BYTES, weight.size // weight.rows)
    rows = weight.rows if transfer.compute else rows_per_block(weight, threads)
    return _COPIES_OF_A_BLOCK * 4 * rows * weight.columns + threads * encoding_bytes(weight.columns, type)


def _rows_per_part(transfer: WeightTransfer) -> int:
    weight = transfer.weight
    if transfer.compute or weight.needs_unpacking:
        return weight.rows
    return max(1, (_COPIED_BYTES if transfer.is_copy else _ROUNDED_BYTES) * weight.rows // weight.size)


def _read_whole(source: SourceReader, weight: Weight) -> Floats:
    return np.concatenate([values for _, values in source.read_rows(weight)])


def _copy_rows(source: SourceReader, weight: Weight) -> Blocks:
    """Returns a weight's stored values as GGUF lays them out."""
    data = _read_table(source, weight.tables["data"]).reshape(weight.rows, -1)
    if weight.type in INTEGER_TYPES:
        return data.view(INTEGER_TYPES[weight.type]).astype("<i4").view(np.uint8)
    if weight.type == "e2m1":
        return _mxfp4_blocks(data, _read_table(source, weight.tables["scales"]))
    return data


def _read_table(source: SourceReader, table: WeightTable) -> NDArray[np.uint8]:
    data = np.empty(table.extent.size, np.uint8)
    for offset, block in source.read_bytes(TensorInfo(table.name, "U8", data.shape, table.extent)):
        data[offset : offset + len(block)] = np.frombuffer(block, np.uint8)
    return data


def _mxfp4_blocks(codes: Blocks, scales: NDArray[np.uint8]) -> Blocks:
    """Returns GGUF's blocks: a scale, and then bytes that hold the codes i and i + 16 instead of 2i and 2i + 1."""
    halves = codes.reshape(-1, 2, _MXFP4_CODE_BYTES // 2)
    first, second = halves[:, 0], halves[:, 1]
    result = np.empty((len(halves), 1 + _MXFP4_CODE_BYTES), np.uint8)
    result[:, 0] = scales
    result[:, 1::2] = (first & 0x0F) | (second << 4)
    result[:, 2::2] = (first >> 4) | (second & 0xF0)
    return result.reshape(len(codes), -1)
