"""The back end in eager torch. It runs on any device, and is the reference for each Triton kernel."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tightfit.ops._native import Coding, Entries, Gate, HeadMatmul, Heads, Pooling
from tightfit.ops.backend import Backend
from tightfit.ops.cpu import CpuBackend
from tightfit.ops.device import Gpu
from tightfit.ops.gpu import torch_attention, torch_entries, torch_recurrence, torch_rowwise
from tightfit.ops.gpu.arena import BLOCK_FLOATS, GpuArena, explain_out_of_memory, rows_per_block, to_device
from tightfit.ops.gpu.row_maps import GpuExpertChoices, GpuPhases, GpuRowMap
from tightfit.ops.gpu.torch_attention import GpuPages
from tightfit.ops.gpu.torch_entries import GpuEntryPages
from tightfit.ops.gpu.torch_matmul import TorchMatmul
from tightfit.ops.gpu.torch_routing import choose_experts
from tightfit.ops.gpu.transfers import CudaTransfers, HostTransfers
from tightfit.ops.gpu_layout import GpuSlice
from tightfit.ops.linalg import blocks
from tightfit.ops.operands import (
    Activation,
    AttentionOptions,
    EntryAttentionBatch,
    IndexBatch,
    Parts,
    RecurrentShape,
    RouterInputs,
    Slices,
    Span,
    SpilledRange,
    StateSpan,
)

_LOGIT_BUFFER_FLOATS = 4 * BLOCK_FLOATS
_CACHED_PHASES = 16


class TorchBackend(Backend):
    """The back end that computes in a GPU's arena with eager torch.

    An activation's array is a tensor in the arena, or a numpy array on the host if the caller gave one for the result.
    `TritonBackend` overrides the operations that have kernels.
    """

    def __init__(self, gpu: Gpu, size: int, host: CpuBackend) -> None:
        """Allocates an arena of `size` bytes. The `host` encodes KV pages, so they are the same bytes on any device."""
        super().__init__()
        self.gpu = gpu
        self.memory = GpuArena(gpu, size)
        self.device = self.memory.device
        self._host = host
        self._eager = TorchMatmul(self.memory)
        transfers_class = CudaTransfers if self.device.type == "cuda" else HostTransfers
        self.transfers = transfers_class(self.memory.bytes)
        self._cached_phases = lru_cache(_CACHED_PHASES)(partial(GpuPhases, device=self.device))

    def close(self) -> None:
        self.transfers.close()
        self.memory.release()

    def active(self) -> AbstractContextManager[object]:
        return explain_out_of_memory(self.gpu)

    def array(self, offset: int, shape: tuple[int, ...], type: str) -> Tensor:
        return self.memory.view(offset, shape, type)

    def write(self, to: Tensor, values: NDArray[Any]) -> None:
        contiguous_and_writable = np.require(values, requirements=["C", "W"])
        to.copy_(torch.from_numpy(contiguous_and_writable), non_blocking=to.is_cuda)

    def read(self, array: Tensor) -> NDArray[Any]:
        return array.to("cpu", copy=True).numpy()

    def copy(self, to: Tensor, values: Tensor) -> None:
        self._run(to.copy_, values)

    def phases(self, decode: Sequence[bool]) -> GpuPhases:
        return self._cached_phases(tuple(decode))

    def gather_rows(self, x: Activation, rows: Sequence[int], out: Activation) -> None:
        self.replayable = False
        torch.index_select(x.array, 0, to_device(rows, np.int64, self.device), out=out.array)

    def dequantize_rows(self, slice: GpuSlice, rows: Sequence[int], out: Activation, tokens: Sequence[int]) -> None:
        self.replayable = False
        for block in blocks(len(rows), rows_per_block(out.width)):
            sources, targets = to_device([rows[block], tokens[block]], np.int64, self.device)
            out.array.index_copy_(0, targets, self._eager.dequantize(slice, sources))

    def copy_rows(self, y: Activation, x: Activation) -> None:
        self._run(self._tensor_of(y).copy_, x.array)

    def multiply(self, y: Activation, x: Activation) -> None:
        self._run(torch_rowwise.multiply, y.array, x.array)

    def add(self, y: Activation, x: Activation, scale: float) -> None:
        y.array.add_(x.array, alpha=scale)

    def add_gated(self, y: Activation, x: Activation, gate: Activation) -> None:
        y.array.addcmul_(x.array, gate.array.sigmoid())

    def scale(self, x: Activation, factor: float) -> None:
        self._run(self._tensor_of(x).mul_, factor)

    def clip(self, x: Activation, limit: float) -> None:
        self._run(x.array.clamp_, -limit, limit)

    def soft_cap(self, x: Activation, cap: float) -> None:
        self._run(torch_rowwise.soft_cap, self._tensor_of(x), cap)

    def softmax(self, x: Activation) -> None:
        self._run(torch_rowwise.softmax, x.array)

    def rms_norm(
        self, x: Activation, weight: Activation | None, eps: float, *, size: int, stride: int, out: Activation
    ) -> None:
        self._write_result(out, partial(self._rms_norm, x.array, _array(weight), eps, size, stride))

    def layer_norm(
        self, x: Activation, weight: Activation, bias: Activation | None, eps: float, out: Activation
    ) -> None:
        self._write_result(out, partial(self._run, torch_rowwise.layer_norm, x.array, weight.array, _array(bias), eps))

    def gate(self, x: Activation, how: Gate, interleaved: bool) -> None:
        self._run(torch_rowwise.gate, x.array, how, interleaved)

    def sum_streams(self, x: Activation, weights: Activation | None, scale: float, out: Activation) -> None:
        self._run(torch_rowwise.sum_streams, x.array, _array(weights), scale, out.array)

    def dot_streams(self, a: Activation, b: Activation, scale: float, out: Activation) -> None:
        self._run(torch_rowwise.dot_streams, a.array, b.array, scale, out.array)

    def add_to_streams(self, y: Activation, x: Activation, weights: Activation, mixing: Activation | None) -> None:
        self._run(torch_rowwise.add_to_streams, y.array, x.array, weights.array, _array(mixing))

    def hyper_weights(
        self, x: Activation, base: Activation, scales: Activation, streams: int, iterations: int, eps: float
    ) -> None:
        self._run(torch_rowwise.hyper_weights, x.array, base.array, scales.array, streams, iterations, eps)

    def matmul(self, x: Activation, rows: GpuRowMap, parts: Parts, out: Activation) -> None:
        for slices in parts:
            if isinstance(out.array, Tensor):
                self._matmul(x.array, rows, slices, out.array, first_column=0)
            else:
                self._matmul_to_host(x, slices[0], torch.from_numpy(out.array))

    def matmul_by_head(self, x: Activation, shape: HeadMatmul, weight: GpuSlice, out: Activation) -> None:
        self._run(self._eager.matmul_by_head, x.array, shape, weight, out.array)

    def route(self, inputs: RouterInputs) -> GpuExpertChoices:
        self.replayable = False  # Python reads the choices, and decides what runs next
        experts, weights = self._choose_experts(inputs)
        return GpuExpertChoices(experts, weights, inputs.logits.phases)

    def combine(self, chosen: GpuExpertChoices, expert_outputs: Activation, out: Activation) -> None:
        self._combine(expert_outputs.array, chosen.weights, out.array)

    def pages(
        self, heads: Heads, exact: Tensor, encoded: Tensor, keys: Coding, values: Coding, table: NDArray[np.int32]
    ) -> GpuPages:
        is_encoded = table[:, 0]
        slots = table[:, 1]
        block_table = tuple((2 * slots + is_encoded).tolist())
        return GpuPages(heads, pools=(exact, encoded), codings=(keys, values), block_table=block_table)

    def attend(
        self,
        qkv: Activation,
        spans: Sequence[Span],
        sinks: Activation | None,
        out: Activation,
        options: AttentionOptions | None,
    ) -> None:
        self.replayable = False  # its positions and pages are those of this batch
        torch_attention.attend(qkv.array, spans, _array(sinks), out.array, options or AttentionOptions())

    def attend_all(
        self,
        queries: Activation,
        keys: Activation,
        values: Activation,
        *,
        heads: int,
        scale: float,
        lengths: Sequence[int],
        out: Activation,
    ) -> None:
        self.replayable = False
        torch_attention.attend_all(
            queries.array, keys.array, values.array, heads=heads, scale=scale, lengths=lengths, out=out.array
        )

    def entry_pages(self, entries: Entries, pool: Tensor, slots: NDArray[np.int32]) -> GpuEntryPages:
        return GpuEntryPages(entries, pool, slots.copy())

    def index_entries(self, batch: IndexBatch, spans: Sequence[Span], pages: SpilledRange | None) -> None:
        assert pages is None, "a GPU's cache does not spill"
        self.replayable = False
        torch_entries.index_entries(batch, spans)

    def attend_entries(self, batch: EntryAttentionBatch, spans: Sequence[Span], pages: SpilledRange | None) -> None:
        assert pages is None, "a GPU's cache does not spill"
        self.replayable = False
        torch_entries.attend_entries(batch, spans)

    def encode_evenly(self, pages: GpuPages, page: int, keys: bool, records: NDArray[np.uint8]) -> float:
        """Copies the page to the host, and encodes it there as the only page of a sequence."""
        key_coding, value_coding = pages.codings
        on_host = self._host.pages(
            heads=pages.heads,
            exact=self.read(pages.exact_records(page))[None],
            encoded=records.reshape(1, pages.heads.kv, -1),
            keys=key_coding,
            values=value_coding,
            table=np.zeros((1, 3), np.int32),
        )
        return self._host.encode_evenly(on_host, page=0, keys=keys, records=records)

    def states(self, pool: Tensor, spans: Sequence[StateSpan]) -> tuple[Tensor, Sequence[StateSpan]]:
        return pool, spans

    def recur(
        self,
        x: Activation,
        shape: RecurrentShape,
        vectors: Sequence[Activation],
        states: Any,
        layer: int,
        out: Activation,
    ) -> None:
        if isinstance(shape, Pooling):
            self.replayable = False  # its groups begin at positions, which a replay would not shift
        pool, spans = states
        arrays = [vector.array for vector in vectors]
        self._run(torch_recurrence.recur, x.array, shape, arrays, pool, spans, layer, out.array)

    def _run(self, function: Callable[..., object], *arguments: object) -> None:
        """Runs a step that neither waits for the GPU nor uploads anything, so that a decode graph could hold it."""
        function(*arguments)

    def _tensor_of(self, x: Activation) -> Tensor:
        """Returns an activation's tensor, which shares the caller's memory if it is an array on the host."""
        if isinstance(x.array, Tensor):
            return x.array
        self.replayable = False  # a graph cannot hold work on the host
        return torch.from_numpy(x.array)

    def _write_result(self, out: Activation, write: Callable[[Tensor], None]) -> None:
        """Has `write` fill `out`. If that is an array on the host, it goes through the memory above the stack."""
        if isinstance(out.array, Tensor):
            write(out.array)
            return
        self.replayable = False  # a graph cannot wait for a copy to the host
        above_stack = self.array(self.stack_top, (out.tokens, out.width), "float32")
        write(above_stack)
        torch.from_numpy(out.array).copy_(above_stack)

    def _rms_norm(self, x: Tensor, weight: Tensor | None, eps: float, size: int, stride: int, out: Tensor) -> None:
        self._run(torch_rowwise.rms_norm, x, weight, eps, size, stride, out)

    def _matmul(self, x: Tensor, rows: GpuRowMap, slices: Slices, out: Tensor, first_column: int) -> None:
        """Multiplies by one part of the weights. `out` holds the output's columns from `first_column` on."""
        self._eager_matmul(x, rows, slices, out, first_column, is_done=lambda _: False)

    def _eager_matmul(
        self,
        x: Tensor,
        rows: GpuRowMap,
        slices: Slices,
        out: Tensor,
        first_column: int,
        is_done: Callable[[GpuSlice], bool],
    ) -> None:
        """Multiplies slice by slice. Where `is_done` says that a kernel has, it only adds the adapters' terms."""
        for (sources, targets), group_slices in zip(rows.by_group, slices, strict=True):
            for slice in group_slices:
                columns = out.narrow(1, slice.layout.column - first_column, slice.layout.rows)
                if not is_done(slice):
                    self._eager.matmul(x, sources, slice, columns, targets)
                self._eager.add_adapters(x, sources, slice, columns, targets)

    def _matmul_to_host(self, x: Activation, slices: Sequence[GpuSlice], out: Tensor) -> None:
        """Computes logits a few tokens at a time, since all of them can be larger than the GPU's free memory."""
        self.replayable = False  # a graph cannot wait for a copy to the host
        first_column = slices[0].layout.column
        end_column = slices[-1].layout.column + slices[-1].layout.rows
        width = end_column - first_column
        step = max(1, min(x.tokens, _LOGIT_BUFFER_FLOATS // width))
        buffer = x.array.new_empty(step, width)
        for tokens in blocks(x.tokens, step):
            rows = self.phases(x.phases.decode[tokens].tolist()).identity
            logits = buffer[: tokens.stop - tokens.start]
            self._matmul(x.array[tokens], rows, [slices], logits, first_column)
            out[tokens, first_column:end_column] = logits

    def _choose_experts(self, inputs: RouterInputs) -> tuple[Tensor, Tensor]:
        """Returns each token's experts and their weights, both [tokens, top_k]."""
        logits = inputs.logits.array
        experts = logits.new_empty(len(logits), inputs.router.top, dtype=torch.int32)
        weights = logits.new_empty(experts.shape)
        self._run(choose_experts, inputs, experts, weights)
        return experts, weights

    def _combine(self, expert_outputs: Tensor, weights: Tensor, out: Tensor) -> None:
        top_k = weights.shape[1]
        out.zero_()
        for rank in range(top_k):
            out.addcmul_(expert_outputs[rank::top_k], weights[:, rank, None])


def _array(x: Activation | None) -> Tensor | None:
    return x.array if x else None
