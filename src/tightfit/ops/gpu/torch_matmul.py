"""Products in plain torch: some rows of a weight are decoded to float32, and multiplied."""

import torch
from torch import Tensor

from tightfit.ops._native import HeadProduct
from tightfit.ops.gpu.arena import BLOCK_FLOATS, GpuArena
from tightfit.ops.gpu_layout import GpuSlice
from tightfit.ops.linalg import blocks

_ZEROS = {"u4": 8, "u8": 128}
_E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


class TorchMatmul:
    def __init__(self, memory: GpuArena) -> None:
        self._memory, codes = memory, torch.arange(256, dtype=torch.uint8)
        values = {
            "u4": codes[:16],
            "u8": codes,
            "i8": codes.view(torch.int8),
            "e4m3": codes.view(torch.float8_e4m3fn),
            "e2m1": torch.tensor([*_E2M1, *(-each for each in _E2M1)]),
            "e8m0": (codes.int() << 23).view(torch.float32),
        }
        self._values = {type: table.float().to(memory.device) for type, table in values.items()}

    def decode(self, slice: GpuSlice, rows: Tensor) -> Tensor:
        """[rows, columns], without the bias and the adapters."""
        form, kind = slice.form, slice.form.kind
        if kind.scale_type is None:
            return self._table(slice, "data", form.rows, kind.columns, kind.type)[rows].float()
        codes = self._table(slice, "data", form.rows, kind.columns * kind.bits // 8, "uint8")[rows].int()
        codes = torch.stack([codes & 15, codes >> 4], -1).flatten(1) if kind.bits == 4 else codes
        values = self._values[kind.type][codes]

        def by_column(role: str) -> Tensor:
            lines = (form.skipped + form.rows - 1) // kind.span + 1
            stored = self._table(slice, role, lines, kind.groups, str(kind.scale_type))[
                (rows + form.skipped) // kind.span
            ]
            numbers = self._values["e8m0"][stored.int()] if kind.scale_type == "e8m0" else stored.float()
            return numbers[..., None].expand(-1, -1, kind.group).flatten(1)[:, : kind.columns]

        if kind.offset == "bias":
            values = values * by_column("scales") + by_column("offsets")
        else:
            values -= _ZEROS.get(kind.type, 0)
            values = (values + by_column("offsets") if kind.offset == "steps" else values) * by_column("scales")
        if not form.reordered:
            return values
        return torch.empty_like(values).index_copy_(
            1, self._table(slice, "order", 1, kind.columns, "i32")[0].long(), values
        )

    def matmul(self, x: Tensor, sources: Tensor, slice: GpuSlice, out: Tensor, targets: Tensor) -> None:
        """`out` has a column for each of the slice's rows."""
        form, kind = slice.form, slice.form.kind
        for rows in blocks(form.rows, max(1, BLOCK_FLOATS // kind.columns)):
            matrix = self.decode(slice, torch.arange(rows.start, rows.stop, device=x.device))
            bias = self._table(slice, "bias", 1, form.rows, kind.bias_type)[0, rows].float() if kind.bias_type else None
            for tokens in blocks(len(sources), max(1, BLOCK_FLOATS // max(matrix.shape))):
                out[targets[tokens], rows] = torch.nn.functional.linear(x[sources[tokens]], matrix, bias)

    def adapt(self, x: Tensor, sources: Tensor, slice: GpuSlice, out: Tensor, targets: Tensor) -> None:
        for a, b in self._adapters(slice):
            for tokens in blocks(len(sources), max(1, BLOCK_FLOATS // max(len(b), x.shape[1]))):
                out[targets[tokens]] += x[sources[tokens]] @ a.T @ b.T

    def matmul_by_head(self, x: Tensor, shape: HeadProduct, slice: GpuSlice, out: Tensor) -> None:
        height = shape.inputs if shape.transposed else shape.outputs
        inputs = x.view(len(x), shape.heads, -1)[..., : shape.inputs].transpose(0, 1)
        outputs = out.view(len(x), shape.heads, -1)[..., : shape.outputs].transpose(0, 1)
        for heads in blocks(shape.heads, max(1, BLOCK_FLOATS // (shape.inputs * shape.outputs))):
            firsts = torch.arange(heads.start, heads.stop, device=x.device) * shape.row_stride + shape.first_row
            rows = (firsts[:, None] + torch.arange(height, device=x.device)).flatten()
            matrices = self.decode(slice, rows)
            for a, b in self._adapters(slice):
                matrices += b[rows] @ a
            matrices = matrices.view(len(firsts), height, -1)
            for tokens in blocks(len(x), max(1, BLOCK_FLOATS // (len(firsts) * max(shape.inputs, shape.outputs)))):
                outputs[heads, tokens] = inputs[heads, tokens] @ (matrices if shape.transposed else matrices.mT)

    def _adapters(self, slice: GpuSlice) -> list[tuple[Tensor, Tensor]]:
        """Each one's A, times its scale, and B."""
        form = slice.form
        return [
            (
                self._table(slice, f"a{number}", rank, form.kind.columns, a_type).float() * scale,
                self._table(slice, f"b{number}", form.rows, rank, b_type).float(),
            )
            for number, (rank, scale, a_type, b_type) in enumerate(form.adapters)
        ]

    def _table(self, slice: GpuSlice, role: str, lines: int, width: int, type: str) -> Tensor:
        return self._memory.view(slice.at(role), (lines, width), type)
