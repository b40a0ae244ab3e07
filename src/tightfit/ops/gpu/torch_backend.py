"""Every operation in plain torch: the back end for any device, and the twin of each Triton kernel."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from tightfit.ops._native import Coding, DeltaHeads, Gate, GateKind, HeadProduct, Heads, Router
from tightfit.ops.backend import Activation, Backend, Parts, Slices, Span, Stretch
from tightfit.ops.cpu import CpuBackend
from tightfit.ops.device import Gpu
from tightfit.ops.gpu import torch_attention, torch_delta_net
from tightfit.ops.gpu.arena import BLOCK_FLOATS, GpuArena, room_on, uploaded
from tightfit.ops.gpu.row_maps import GpuExpertChoices, Phases, RowMap, choose
from tightfit.ops.gpu.torch_attention import GpuPages
from tightfit.ops.gpu.torch_matmul import TorchMatmul
from tightfit.ops.gpu.transfers import CudaTransfers, HostTransfers
from tightfit.ops.gpu_layout import GpuSlice
from tightfit.ops.linalg import blocks

_LOGIT_FLOATS = 4 * BLOCK_FLOATS


class TorchBackend(Backend):
    def __init__(self, gpu: Gpu, size: int, host: CpuBackend) -> None:
        """The `host` encodes KV pages, so that they are the same bytes on any device."""
        super().__init__()
        self.gpu, self.memory, self._host = gpu, GpuArena(gpu, size), host
        self.device, self._weights = self.memory.device, TorchMatmul(self.memory)
        self.link = (CudaTransfers if self.device.type == "cuda" else HostTransfers)(self.memory.bytes)
        self._phases = lru_cache(16)(partial(Phases, device=self.device))

    def close(self) -> None:
        self.link.close()
        self.memory.release()

    def active(self) -> AbstractContextManager[object]:
        return room_on(self.gpu)

    def array(self, offset: int, shape: tuple[int, ...], type: str) -> Tensor:
        return self.memory.view(offset, shape, type)

    def write(self, to: Tensor, values: NDArray[Any]) -> None:
        to.copy_(torch.from_numpy(np.require(values, requirements=["C", "W"])), non_blocking=to.is_cuda)

    def read(self, array: Tensor) -> NDArray[Any]:
        return array.to("cpu", copy=True).numpy()

    def copy(self, to: Tensor, values: Tensor) -> None:
        to.copy_(values)

    def phases(self, decode: Sequence[bool]) -> Phases:
        return self._phases(tuple(decode))

    def take(self, x: Activation, rows: Sequence[int], out: Activation) -> None:
        torch.index_select(x.array, 0, uploaded(rows, np.int64, self.device), out=out.array)

    def expand(self, slice: GpuSlice, rows: Sequence[int], out: Activation, tokens: Sequence[int]) -> None:
        for block in _blocks(len(rows), out.width):
            sources, targets = uploaded([rows[block], tokens[block]], np.int64, self.device)
            out.array.index_copy_(0, targets, self._weights.decode(slice, sources))

    def add(self, y: Activation, x: Activation, scale: float) -> None:
        y.array.add_(x.array, alpha=scale)

    def add_gated(self, y: Activation, x: Activation, gate: Activation) -> None:
        y.array.addcmul_(x.array, gate.array.sigmoid())

    def clip(self, x: Activation, limit: float) -> None:
        x.array.clamp_(-limit, limit)

    def rms_norm(self, x: Activation, weight: Activation, eps: float, stride: int, out: Activation) -> None:
        if isinstance(out.array, Tensor):
            return self._rms_norm(x.array, weight.array, eps, stride, out.array)
        above = self.array(self.top, (x.tokens, x.width), "float32")
        self._rms_norm(x.array, weight.array, eps, stride, above)
        torch.from_numpy(out.array).copy_(above)

    def gate(self, x: Activation, how: Gate, interleaved: bool) -> None:
        for both in (x.array[rows] for rows in _blocks(x.tokens, x.width)):
            gate, up = (both[:, ::2], both[:, 1::2]) if interleaved else both.chunk(2, 1)
            if how.kind == GateKind.clamped:
                gate = gate.clamp(max=how.limit)
                gate, up = gate * (how.sharpness * gate).sigmoid(), up.clamp(-how.limit, how.limit) + 1
            else:
                gate = functional.silu(gate) if how.kind == GateKind.silu else functional.gelu(gate, approximate="tanh")
            both[:, : x.width // 2] = gate * up

    def matmul(self, x: Activation, rows: RowMap, parts: Parts, out: Activation) -> None:
        for slices in parts:
            if isinstance(out.array, Tensor):
                self._multiply(x.array, rows, slices, out.array, 0)
            else:
                self._multiply_to_host(x, slices[0], torch.from_numpy(out.array))

    def matmul_by_head(self, x: Activation, shape: HeadProduct, weight: GpuSlice, out: Activation) -> None:
        self._weights.matmul_by_head(x.array, shape, weight, out.array)

    def route(self, router: Router, logits: Activation, bias: Activation | None) -> GpuExpertChoices:
        self.repeatable = False
        return GpuExpertChoices(*self._choose(router, logits.array, bias.array if bias else None), logits.phases)

    def combine(self, chosen: GpuExpertChoices, choices: Activation, out: Activation) -> None:
        self._combine(choices.array, chosen.weights, out.array)

    def pages(
        self, heads: Heads, exact: Tensor, encoded: Tensor, keys: Coding, values: Coding, table: NDArray[np.int32]
    ) -> GpuPages:
        return GpuPages(heads, (exact, encoded), (keys, values), tuple((2 * table[:, 1] + table[:, 0]).tolist()))

    def attend(self, qkv: Activation, spans: Sequence[Span], sinks: Activation | None, out: Activation) -> None:
        for pages, first, count, position in spans:
            rows = slice(first, first + count)
            torch_attention.attend(qkv.array[rows], pages, position, sinks.array if sinks else None, out.array[rows])

    def encode_evenly(self, pages: GpuPages, page: int, keys: bool, records: NDArray[np.uint8]) -> float:
        shelves = self.read(pages.shelves[0][pages.lines[page] // 2])[None], records.reshape(1, pages.heads.kv, -1)
        alone = self._host.pages(pages.heads, *shelves, *pages.codings, np.zeros((1, 3), np.int32))
        return self._host.encode_evenly(alone, 0, keys, records)

    def states(self, pool: Tensor, stretches: Sequence[Stretch]) -> tuple[Tensor, Sequence[Stretch]]:
        return pool, stretches

    def delta_net(
        self, x: Activation, heads: DeltaHeads, vectors: Sequence[Activation], states: Any, layer: int, out: Activation
    ) -> None:
        pool, stretches = states
        torch_delta_net.delta_net(x.array, heads, [each.array for each in vectors], pool, stretches, layer, out.array)

    def _rms_norm(self, x: Tensor, weight: Tensor, eps: float, stride: int, out: Tensor) -> None:
        size = weight.shape[1]
        x, out = (each.view(len(x), -1, stride)[..., :size] for each in (x, out))
        for rows in _blocks(len(x), x[0].numel()):
            out[rows] = functional.rms_norm(x[rows], [size], weight[0], eps)

    def _multiply(self, x: Tensor, rows: RowMap, slices: Slices, out: Tensor, first_column: int) -> None:
        self._each_slice(x, rows, slices, out, first_column, adapters_only=False)

    def _each_slice(
        self, x: Tensor, rows: RowMap, slices: Slices, out: Tensor, first_column: int, adapters_only: bool
    ) -> None:
        for (sources, targets), own in zip(rows.by_group, slices, strict=True):
            for each in own:
                columns = out.narrow(1, each.form.column - first_column, each.form.rows)
                if not adapters_only:
                    self._weights.matmul(x, sources, each, columns, targets)
                self._weights.adapt(x, sources, each, columns, targets)

    def _multiply_to_host(self, x: Activation, slices: Sequence[GpuSlice], out: Tensor) -> None:
        """Logits can be larger than all the card's free memory, so they come down for some tokens at a time."""
        first, end = slices[0].form.column, slices[-1].form.column + slices[-1].form.rows
        step = max(1, min(x.tokens, _LOGIT_FLOATS // (end - first)))
        buffer = x.array.new_empty(step, end - first)
        for tokens in blocks(x.tokens, step):
            rows, part = self.phases(x.phases.decode[tokens].tolist()).identity, buffer[: tokens.stop - tokens.start]
            self._multiply(x.array[tokens], rows, [slices], part, first)
            out[tokens, first:end] = part

    def _choose(self, router: Router, logits: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        return choose(router, logits, bias)

    def _combine(self, choices: Tensor, weights: Tensor, out: Tensor) -> None:
        out.zero_()
        for rank in range(top := weights.shape[1]):
            out.addcmul_(choices[rank::top], weights[:, rank, None])


def _blocks(rows: int, width: int) -> Iterator[slice]:
    return blocks(rows, max(1, BLOCK_FLOATS // width))
