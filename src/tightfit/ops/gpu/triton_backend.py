"""The back end for NVIDIA GPUs: Triton kernels where they matter, and whole decode steps captured as CUDA graphs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import lru_cache, partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from triton import next_power_of_2

from tightfit.ops._native import Gate, GateKind, Scoring
from tightfit.ops.backend import DecodeGraph
from tightfit.ops.cpu import CpuBackend
from tightfit.ops.device import Gpu
from tightfit.ops.gpu.arena import explain_out_of_memory, to_device
from tightfit.ops.gpu.attention_launcher import AttentionLauncher, FixedTables
from tightfit.ops.gpu.expert_slots import ExpertLayer, ExpertSlots
from tightfit.ops.gpu.graph_recorder import GraphRecorder
from tightfit.ops.gpu.kernels import rowwise
from tightfit.ops.gpu.matmul_launcher import TILE_TOKENS, MatmulLaunch, MatmulLauncher, has_kernel
from tightfit.ops.gpu.row_maps import GpuPhases, GpuRowMap, RowEntries
from tightfit.ops.gpu.torch_backend import TorchBackend
from tightfit.ops.operands import Activation, AttentionOptions, RouterInputs, Slices, Span
from tightfit.platform.arena import Region

_BLOCK_COLUMNS = 1024  # that one program of an elementwise kernel takes
_NORM_COLUMNS_PER_WARP = 256
_CACHED_CHOICE_ROWS = 16
# A graph's tables hold more pages than it was captured with, so that growing sequences seldom need a new graph.
_LEAST_GRAPH_PAGES = 1024
_GRAPH_PAGES_MARGIN = 2

_CachedExperts = tuple[ExpertSlots, ExpertLayer]
"""The GPU's expert cache, and the layer whose experts are to be fetched through it."""


class TritonBackend(TorchBackend):
    """The back end that launches Triton kernels, and falls back on eager torch for the rarer operations.

    Both kinds go through the `GraphRecorder`, so that a captured step includes them.
    """

    captures_graphs = True

    def __init__(self, gpu: Gpu, size: int, host: CpuBackend) -> None:
        super().__init__(gpu, size, host)
        self._recorder = GraphRecorder(self.device)
        self._matmuls = MatmulLauncher(self.memory, self._recorder)
        self._attention = AttentionLauncher(self.device, self._recorder)
        self._choice_rows = lru_cache(_CACHED_CHOICE_ROWS)(self._upload_choice_rows)

    def close(self) -> None:
        self._recorder.close()
        del self._attention, self._matmuls, self._choice_rows
        super().close()

    @contextmanager
    def active(self) -> Iterator[None]:
        on_device = torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()
        with explain_out_of_memory(self.gpu), on_device:
            yield

    def capture(self, work: Callable[[], None], pages: int) -> DecodeGraph | None:
        self.replayable = True
        max_pages = max(_LEAST_GRAPH_PAGES, _GRAPH_PAGES_MARGIN * pages)
        with self._attention.fixed_tables(max_pages) as tables:
            replay = self._recorder.record(work)
        return _CudaDecodeGraph(tables, replay) if self.replayable else None

    def expert_slots(
        self, *, slot_starts: Sequence[int], host_starts: Sequence[int], counts: NDArray[np.float64], most_experts: int
    ) -> ExpertSlots:
        """Returns an empty expert cache on this GPU. `ExpertSlots` describes the arguments."""
        return ExpertSlots(
            self.memory,
            self._recorder,
            self.transfers,
            slot_starts=slot_starts,
            host_starts=host_starts,
            counts=counts,
            most_experts=most_experts,
        )

    def _run(self, function: Callable[..., object], *arguments: object) -> None:
        self._recorder.run(partial(function, *arguments))

    # These have Triton kernels, and fall back on eager torch for the settings that their kernels lack.

    def add(self, y: Activation, x: Activation, scale: float) -> None:
        self._add(y.array, x.array.expand_as(y.array), float(scale), gates=None)

    def add_gated(self, y: Activation, x: Activation, gate: Activation) -> None:
        self._add(y.array, x.array, scale=1.0, gates=gate.array)

    def gate(self, x: Activation, how: Gate, interleaved: bool) -> None:
        if not _has_gate_kernel(how):
            super().gate(x, how, interleaved)
            return
        width = x.width // 2
        # Interleaved inputs are overwritten by other columns' results, so one program must take the whole row.
        block = next_power_of_2(width) if interleaved else _BLOCK_COLUMNS
        self._recorder.launch(
            rowwise.gate,
            _elementwise_grid(x.tokens, width, block),
            x.array,
            x.array.stride(0),
            how.sharpness,
            how.limit,
            KIND=how.kind.name,
            WIDTH=width,
            INTERLEAVED=interleaved,
            BLOCK=block,
        )

    def attend(
        self,
        qkv: Activation,
        spans: Sequence[Span],
        sinks: Activation | None,
        out: Activation,
        options: AttentionOptions | None,
    ) -> None:
        if options or spans[0][0].heads.rotated_values or not qkv.array.is_contiguous():
            super().attend(qkv, spans, sinks, out, options)
        else:
            self._attention.attend(qkv.array, qkv.phases, spans, sinks.array if sinks else None, out.array)

    def fused_moe(
        self, gate_up: Slices, down: Slices, how: Gate, interleaved: bool, cached: _CachedExperts | None = None
    ) -> "_TritonFusedMoe | None":
        """Returns a fused MoE layer, or None if some expert has an adapter, is reordered or does not suit the kernels.

        If the experts are `cached`, their slices' offsets count from the start of whichever slot holds them.
        """
        for expert_slices in (*gate_up, *down):
            if any(slice.layout.adapters or slice.layout.reordered or not has_kernel(slice) for slice in expert_slices):
                return None
        gate_up_launches = self._matmuls.plan(gate_up)
        down_launches = self._matmuls.plan(down)
        return _TritonFusedMoe(self, gate_up_launches, down_launches, how, interleaved, cached)

    def _add(self, y: Tensor, x: Tensor, scale: float, gates: Tensor | None) -> None:
        tokens, width = y.shape
        self._recorder.launch(
            rowwise.add,
            _elementwise_grid(tokens, width),
            y,
            y.stride(0),
            x,
            x.stride(0),
            scale,
            gates,
            0 if gates is None else gates.stride(0),
            WIDTH=width,
            BLOCK=_BLOCK_COLUMNS,
        )

    def _rms_norm(self, x: Tensor, weight: Tensor | None, eps: float, size: int, stride: int, out: Tensor) -> None:
        if weight is None or weight.shape[1] != size:
            super()._rms_norm(x, weight, eps, size, stride, out)
            return
        tokens, width = x.shape
        block = next_power_of_2(size)
        self._recorder.launch(
            rowwise.rms_norm,
            (tokens, width // stride),
            x,
            x.stride(0),
            weight,
            eps,
            out,
            out.stride(0),
            SIZE=size,
            STRIDE=stride,
            BLOCK=block,
            num_warps=min(16, max(1, block // _NORM_COLUMNS_PER_WARP)),
        )

    def _matmul(self, x: Tensor, rows: GpuRowMap, slices: Slices, out: Tensor, first_column: int) -> None:
        """Launches the kernels. Eager torch adds any adapters, and multiplies weights that the kernels cannot take."""
        for launch in self._matmuls.plan(slices, first_column):
            for entries in rows.by_phase(TILE_TOKENS):
                self._matmuls.matmul(x, entries, launch, scratch=self.stack_top, out=out)
        if any(slice.layout.adapters or not has_kernel(slice) for group_slices in slices for slice in group_slices):
            self._recorder.run(partial(self._eager_matmul, x, rows, slices, out, first_column, is_done=has_kernel))

    def _choose_experts(self, inputs: RouterInputs) -> tuple[Tensor, Tensor]:
        if not _has_router_kernel(inputs):
            return super()._choose_experts(inputs)
        router = inputs.router
        logits = inputs.logits.array
        tokens, expert_count = logits.shape
        experts = logits.new_empty(tokens, router.top, dtype=torch.int32)
        weights = logits.new_empty(tokens, router.top, dtype=torch.float32)
        self._recorder.launch(
            rowwise.route,
            (tokens,),
            logits,
            inputs.bias.array if inputs.bias else None,
            router.scale,
            experts,
            weights,
            EXPERTS=expert_count,
            TOP_K=router.top,
            SIGMOID=router.scoring == Scoring.sigmoid,
            RENORMALIZE=router.renormalize,
            GROUPS=router.groups,
            TOP_GROUPS=router.top_groups,
            BLOCK=next_power_of_2(expert_count),
            num_warps=1,
        )
        return experts, weights

    def _combine(self, expert_outputs: Tensor, weights: Tensor, out: Tensor) -> None:
        tokens, width = out.shape
        self._recorder.launch(
            rowwise.combine,
            _elementwise_grid(tokens, width),
            expert_outputs,
            weights,
            out,
            WIDTH=width,
            TOP_K=weights.shape[1],
            BLOCK=_BLOCK_COLUMNS,
        )

    def _upload_choice_rows(self, tokens: int, top_k: int) -> tuple[Tensor, Tensor]:
        """Returns, for each (token, rank) choice, its token's row and its own."""
        choice_rows = np.arange(tokens * top_k)
        token_rows = choice_rows // top_k
        return to_device(token_rows, np.int32, self.device), to_device(choice_rows, np.int32, self.device)


def _has_gate_kernel(how: Gate) -> bool:
    if how.limit:
        return how.gated and how.kind == GateKind.clamped
    return how.gated and how.kind in (GateKind.silu, GateKind.gelu)


def _has_router_kernel(inputs: RouterInputs) -> bool:
    router = inputs.router
    if inputs.expert_scales or inputs.experts or not inputs.logits.array.is_contiguous():
        return False
    is_grouped = router.top_groups < router.groups
    return router.scoring == Scoring.sigmoid or (router.scoring == Scoring.softmax and not is_grouped)


def _elementwise_grid(tokens: int, width: int, block: int = _BLOCK_COLUMNS) -> tuple[int, int]:
    """Returns a launch grid with a program for each block of each row."""
    return tokens, -(-width // block)


class _CudaDecodeGraph:
    """The GPU's `DecodeGraph`: recorded launches, and the attention tables that point them at sequences."""

    def __init__(self, tables: FixedTables, replay: Callable[[int], None]) -> None:
        self.max_pages = tables.max_pages
        self._tables = tables
        self._replay = replay

    def bind(self, spans: Sequence[Sequence[Span]]) -> None:
        self._tables.bind(spans)

    def __call__(self, shift: int) -> None:
        self._replay(shift)


class _TritonFusedMoe:
    """The GPU's `FusedMoe`, for decode. The matmuls read the router's choices on the GPU, so the host never waits."""

    def __init__(
        self,
        backend: TritonBackend,
        gate_up: list[MatmulLaunch],
        down: list[MatmulLaunch],
        gate: Gate,
        interleaved: bool,
        cached: _CachedExperts | None,
    ) -> None:
        self._backend = backend
        self._gate_up_launches = gate_up
        self._down_launches = down
        self._gate = gate
        self._interleaved = interleaved
        self._cached = cached

    def supports(self, phases: GpuPhases) -> bool:
        if self._cached:
            slots, layer = self._cached
            max_chosen = min(len(phases.decode) * layer.top_k, layer.experts)
            if max_chosen > slots.usable(layer):
                return False
        return phases.all_decode

    def __call__(
        self,
        router_inputs: RouterInputs,
        x: Activation,
        gate_up: Activation,
        expert_outputs: Activation,
        scratch: Region,
        out: Activation,
    ) -> None:
        backend = self._backend
        experts, weights = backend._choose_experts(router_inputs)
        token_rows, choice_rows = backend._choice_rows(x.tokens, router_inputs.router.top)
        expert_starts = None
        if self._cached:
            slots, layer = self._cached
            expert_starts = slots.fetch(layer, experts)

        matmul = partial(backend._matmuls.matmul, scratch=scratch.start, starts=expert_starts)
        from_tokens = RowEntries(decode=True, sources=token_rows, targets=choice_rows, groups=experts)
        for launch in self._gate_up_launches:
            matmul(x.array, from_tokens, launch, out=gate_up.array)
        backend.gate(gate_up, self._gate, self._interleaved)
        from_choices = RowEntries(decode=True, sources=choice_rows, targets=choice_rows, groups=experts)
        for launch in self._down_launches:
            matmul(gate_up.array, from_choices, launch, out=expert_outputs.array)
        backend._combine(expert_outputs.array, weights, out.array)
