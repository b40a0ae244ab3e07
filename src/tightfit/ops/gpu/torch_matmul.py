"""Matmuls in eager torch: a block of a weight's rows is dequantized to float32, and then multiplied."""

import operator
from collections.abc import Callable

import torch
from torch import Tensor

from tightfit.formats.gguf import BLOCK_TYPES
from tightfit.ops._native import HeadMatmul
from tightfit.ops.gpu.arena import GpuArena, rows_per_block
from tightfit.ops.gpu.torch_decoders import DECODERS
from tightfit.ops.gpu_layout import GpuSlice
from tightfit.ops.linalg import blocks

_ZERO_CODES = {"u4": 8, "u8": 128}
_GLOBAL_OPERATIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "global_scale": operator.mul,
    "global_divisor": operator.truediv,
}


class TorchMatmul:
    """Dequantizes and multiplies weights in the GPU's arena, in blocks whose temporaries fit the workspace."""

    def __init__(self, memory: GpuArena) -> None:
        self._memory = memory

    def dequantize(self, slice: GpuSlice, rows: Tensor) -> Tensor:
        """Returns these rows of a weight as float32 [rows, columns], without its bias and its adapters."""
        layout = slice.layout
        weight_type = layout.weight_type
        if weight_type.type not in DECODERS:
            return self._table(slice, "data", (layout.rows, weight_type.columns), weight_type.type)[rows].float()

        data = self._table(slice, "data", (layout.rows, weight_type.row_bytes), "uint8")[rows]
        decode = DECODERS[weight_type.type]
        if block := BLOCK_TYPES.get(weight_type.type):
            values = decode(data.view(-1, block.bytes)).view(len(rows), weight_type.columns)
            return self._apply_global_scale(slice, values)

        values = decode(data)
        if weight_type.offset == "bias":
            values = values * self._per_column(slice, "scales", rows) + self._per_column(slice, "offsets", rows)
        else:
            values -= _ZERO_CODES.get(weight_type.type, 0)
            if weight_type.offset == "steps":
                values += self._per_column(slice, "offsets", rows)
            values = values * self._per_column(slice, "scales", rows)
        if not layout.reordered:
            return values
        order = self._table(slice, "order", (weight_type.columns,), "i32").long()
        return torch.empty_like(values).index_copy_(1, order, values)

    def matmul(self, x: Tensor, sources: Tensor, slice: GpuSlice, out: Tensor, targets: Tensor) -> None:
        """Computes out[targets] = x[sources] @ weight.T + bias. `out` has a column for each of the slice's rows."""
        layout = slice.layout
        weight_type = layout.weight_type
        for rows in blocks(layout.rows, rows_per_block(weight_type.columns)):
            matrix = self.dequantize(slice, torch.arange(rows.start, rows.stop, device=x.device))
            bias = None
            if weight_type.bias_type:
                bias = self._table(slice, "bias", (layout.rows,), weight_type.bias_type)[rows].float()
            for tokens in blocks(len(sources), rows_per_block(max(matrix.shape))):
                out[targets[tokens], rows] = torch.nn.functional.linear(x[sources[tokens]], matrix, bias)

    def add_adapters(self, x: Tensor, sources: Tensor, slice: GpuSlice, out: Tensor, targets: Tensor) -> None:
        """Adds the terms of the slice's adapters to what `matmul` wrote."""
        for a, b in self._adapters(slice):
            for tokens in blocks(len(sources), rows_per_block(max(len(b), x.shape[1]))):
                out[targets[tokens]] += x[sources[tokens]] @ a.T @ b.T

    def matmul_by_head(self, x: Tensor, shape: HeadMatmul, slice: GpuSlice, out: Tensor) -> None:
        """Multiplies each head's columns of `x` by that head's rows of the weight, with its adapters merged in."""
        rows_per_head = shape.inputs if shape.transposed else shape.outputs
        inputs = x.view(len(x), shape.heads, -1)[..., : shape.inputs].transpose(0, 1)
        outputs = out.view(len(x), shape.heads, -1)[..., : shape.outputs].transpose(0, 1)
        for heads in blocks(shape.heads, rows_per_block(shape.inputs * shape.outputs)):
            head_count = heads.stop - heads.start
            first_rows = torch.arange(heads.start, heads.stop, device=x.device) * shape.row_stride + shape.first_row
            rows = (first_rows[:, None] + torch.arange(rows_per_head, device=x.device)).flatten()
            matrices = self.dequantize(slice, rows)
            for a, b in self._adapters(slice):
                matrices += b[rows] @ a
            matrices = matrices.view(head_count, rows_per_head, -1)
            if not shape.transposed:
                matrices = matrices.mT
            for tokens in blocks(len(x), rows_per_block(head_count * max(shape.inputs, shape.outputs))):
                outputs[heads, tokens] = inputs[heads, tokens] @ matrices

    def _per_column(self, slice: GpuSlice, role: str, rows: Tensor) -> Tensor:
        """Returns the `scales` or `offsets` of these rows as float32, repeated for each column of their groups."""
        layout = slice.layout
        weight_type = layout.weight_type
        lines = (layout.skipped + layout.rows - 1) // weight_type.span + 1
        scale_type = str(weight_type.scale_type)
        table = self._table(slice, role, (lines, weight_type.groups), scale_type)
        stored = table[(rows + layout.skipped) // weight_type.span]
        by_group = self._apply_global_scale(slice, DECODERS.get(scale_type, Tensor.float)(stored))
        return by_group[..., None].expand(-1, -1, weight_type.group).flatten(1)[:, : weight_type.columns]

    def _apply_global_scale(self, slice: GpuSlice, values: Tensor) -> Tensor:
        """Multiplies or divides by the float that serves the whole matrix, if it has one."""
        role = slice.layout.weight_type.global_role
        if role is None:
            return values
        return _GLOBAL_OPERATIONS[role](values, self._table(slice, role, (1,), "f32"))

    def _adapters(self, slice: GpuSlice) -> list[tuple[Tensor, Tensor]]:
        """Returns each adapter's A, times its scale, and its B."""
        layout = slice.layout
        adapters = []
        for number, (rank, scale, a_type, b_type) in enumerate(layout.adapters):
            a = self._table(slice, f"a{number}", (rank, layout.weight_type.columns), a_type)
            b = self._table(slice, f"b{number}", (layout.rows, rank), b_type)
            adapters.append((a.float() * scale, b.float()))
        return adapters

    def _table(self, slice: GpuSlice, role: str, shape: tuple[int, ...], type: str) -> Tensor:
        return self._memory.view(slice.offset_of(role), shape, type)
