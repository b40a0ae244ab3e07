"""The back end for NVIDIA cards: Triton kernels where they matter, and all of a step recorded for a graph."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from triton import next_power_of_2

from tightfit.ops._native import DeltaHeads, Gate, HeadProduct, Router
from tightfit.ops.backend import Activation, DecodeGraph, Slices, Span
from tightfit.ops.cpu import CpuBackend
from tightfit.ops.device import Gpu
from tightfit.ops.gpu.arena import room_on, uploaded
from tightfit.ops.gpu.attention_launcher import AttentionLauncher, FixedTables
from tightfit.ops.gpu.expert_slots import ExpertLayer, ExpertSlots
from tightfit.ops.gpu.graph_recorder import GraphRecorder
from tightfit.ops.gpu.kernels import rowwise
from tightfit.ops.gpu.matmul_launcher import TILE_TOKENS, MatmulLaunch, MatmulLauncher
from tightfit.ops.gpu.row_maps import Phases, RowEntries, RowMap
from tightfit.ops.gpu.torch_backend import TorchBackend
from tightfit.ops.gpu_layout import GpuSlice
from tightfit.platform.arena import Region

_BLOCK = 1024
_LEAST_GRAPH_PAGES = 1024
_GRAPH_PAGES_MARGIN = 2  # so that growing sequences seldom need a new graph

_Cached = tuple[ExpertSlots, ExpertLayer]


class TritonBackend(TorchBackend):
    captures_graphs = True

    def __init__(self, gpu: Gpu, size: int, host: CpuBackend) -> None:
        super().__init__(gpu, size, host)
        self._recorder = recorder = GraphRecorder(self.device)
        self._do, self._launch = recorder.do, recorder.launch
        self._products, self._paging = MatmulLauncher(self.memory, recorder), AttentionLauncher(self.device, recorder)
        self._choices = lru_cache(16)(self._make_choices)

    def close(self) -> None:
        self._recorder.close()
        del self._paging, self._products, self._choices
        super().close()

    @contextmanager
    def active(self) -> Iterator[None]:
        with room_on(self.gpu), torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
            yield

    def capture(self, work: Callable[[], None], pages: int) -> DecodeGraph | None:
        self.repeatable = True
        with self._paging.fixed_tables(most_pages=max(_LEAST_GRAPH_PAGES, _GRAPH_PAGES_MARGIN * pages)) as tables:
            replay = self._recorder.record(work)
        return _CudaDecodeGraph(tables, replay) if self.repeatable else None

    def expert_slots(
        self, *, slot_starts: Sequence[int], host_starts: Sequence[int], counts: NDArray[np.float64], most_experts: int
    ) -> ExpertSlots:
        return ExpertSlots(
            self.memory,
            self._recorder,
            self.link,
            slot_starts=slot_starts,
            host_starts=host_starts,
            counts=counts,
            most_experts=most_experts,
        )

    def copy(self, to: Tensor, values: Tensor) -> None:
        self._do(partial(super().copy, to, values))

    def clip(self, x: Activation, limit: float) -> None:
        self._do(partial(super().clip, x, limit))

    def matmul_by_head(self, x: Activation, shape: HeadProduct, weight: GpuSlice, out: Activation) -> None:
        self._do(partial(super().matmul_by_head, x, shape, weight, out))

    def delta_net(
        self, x: Activation, heads: DeltaHeads, vectors: Sequence[Activation], states: Any, layer: int, out: Activation
    ) -> None:
        self._do(partial(super().delta_net, x, heads, vectors, states, layer, out))

    def add(self, y: Activation, x: Activation, scale: float) -> None:
        self._add(y.array, x.array, float(scale), None)

    def add_gated(self, y: Activation, x: Activation, gate: Activation) -> None:
        self._add(y.array, x.array, 1.0, gate.array)

    def gate(self, x: Activation, how: Gate, interleaved: bool) -> None:
        width = x.width // 2
        block = next_power_of_2(width) if interleaved else _BLOCK
        settings = how.sharpness, how.limit, how.kind.name, width, interleaved, block
        self._launch(rowwise.gate, _grid(x.tokens, width, block), x.array, x.array.stride(0), *settings)

    def attend(self, qkv: Activation, spans: Sequence[Span], sinks: Activation | None, out: Activation) -> None:
        self._paging.attend(qkv.array, qkv.phases, spans, sinks.array if sinks else None, out.array)

    def bank(
        self, gate_up: Slices, down: Slices, how: Gate, interleaved: bool, cached: _Cached | None = None
    ) -> "_TritonFusedMoe | None":
        """If the experts are `cached`, their slices' places count from the start of whichever slot has them."""
        first, second = self._products.launches(gate_up), self._products.launches(down)
        special = any(each.form.adapters or each.form.reordered for own in (*gate_up, *down) for each in own)
        return (
            _TritonFusedMoe(self, first, second, how, interleaved, cached) if first and second and not special else None
        )

    def _add(self, y: Tensor, x: Tensor, scale: float, gates: Tensor | None) -> None:
        self._launch(rowwise.add, _grid(*y.shape), y, y.stride(0), x, x.stride(0), scale, gates, y.shape[1], _BLOCK)

    def _rms_norm(self, x: Tensor, weight: Tensor, eps: float, stride: int, out: Tensor) -> None:
        block, grid = next_power_of_2(size := weight.shape[1]), (len(x), x.shape[1] // stride)
        arguments = x, x.stride(0), weight, eps, out, out.stride(0), size, stride, block
        self._launch(rowwise.rms_norm, grid, *arguments, num_warps=min(16, max(1, block // 256)))

    def _multiply(self, x: Tensor, rows: RowMap, slices: Slices, out: Tensor, first_column: int) -> None:
        launches = self._products.launches(slices, first_column)
        for launch in launches or ():
            for entries in rows.by_phase(TILE_TOKENS):
                self._products.matmul(x, entries, launch, self.top, out)
        if not launches or any(each.form.adapters for own in slices for each in own):
            self._do(partial(self._each_slice, x, rows, slices, out, first_column, adapters_only=bool(launches)))

    def _choose(self, router: Router, logits: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        (tokens, count), groups = logits.shape, (router.groups, router.top_groups)
        experts, weights = (logits.new_empty(tokens, router.top, dtype=type) for type in (torch.int32, torch.float32))
        settings = count, router.top, router.sigmoid, router.renormalize, *groups, next_power_of_2(count)
        self._launch(rowwise.route, (tokens,), logits, bias, router.scale, experts, weights, *settings, num_warps=1)
        return experts, weights

    def _combine(self, choices: Tensor, weights: Tensor, out: Tensor) -> None:
        self._launch(rowwise.combine, _grid(*out.shape), choices, weights, out, out.shape[1], weights.shape[1], _BLOCK)

    def _make_choices(self, tokens: int, top: int) -> tuple[Tensor, Tensor]:
        """Each choice's token, and its own number."""
        numbers = np.arange(tokens * top)
        return uploaded(numbers // top, np.int32, self.device), uploaded(numbers, np.int32, self.device)


def _grid(tokens: int, width: int, block: int = _BLOCK) -> tuple[int, int]:
    return tokens, -(-width // block)


class _CudaDecodeGraph:
    """A `DecodeGraph`."""

    def __init__(self, tables: FixedTables, replay: Callable[[int], None]) -> None:
        self.most_pages, self.bind, self._replay = tables.most_pages, tables.bind, replay

    def __call__(self, shift: int) -> None:
        self._replay(shift)


class _TritonFusedMoe:
    """The router's kernel writes the groups that the products read, so the host never waits for it."""

    def __init__(
        self,
        backend: TritonBackend,
        gate_up: list[MatmulLaunch],
        down: list[MatmulLaunch],
        how: Gate,
        interleaved: bool,
        cached: _Cached | None,
    ) -> None:
        self._backend, self._gate_up, self._down, self._gate = backend, gate_up, down, (how, interleaved)
        self._cached = cached

    def suits(self, phases: Phases) -> bool:
        if self._cached:
            slots, layer = self._cached
            if min(len(phases.decode) * layer.top_k, layer.experts) > slots.usable:
                return False
        return phases.all_decode

    def __call__(
        self,
        routed: tuple[Router, Activation, Activation | None],
        x: Activation,
        both: Activation,
        choices: Activation,
        scratch: Region,
        out: Activation,
    ) -> None:
        (router, logits, bias), backend = routed, self._backend
        experts, weights = backend._choose(router, logits.array, bias.array if bias else None)
        tokens, rows = backend._choices(x.tokens, router.top)
        starts = None
        if self._cached:
            slots, layer = self._cached
            starts = slots.fetch(layer, experts)
        multiply = partial(backend._products.matmul, scratch=scratch.start, starts=starts)
        for launch in self._gate_up:
            multiply(x.array, RowEntries(True, tokens, rows, experts), launch, out=both.array)
        backend.gate(both, *self._gate)
        for launch in self._down:
            multiply(both.array, RowEntries(True, rows, rows, experts), launch, out=choices.array)
        backend._combine(choices.array, weights, out.array)
