"""Launches the product kernels."""

from collections import defaultdict
from functools import cache, lru_cache, partial
from typing import NamedTuple

import numpy as np
from torch import Tensor
from triton import JITFunction

from tightfit.ops.backend import Slices
from tightfit.ops.gpu.arena import GpuArena, uploaded
from tightfit.ops.gpu.graph_recorder import GraphRecorder
from tightfit.ops.gpu.kernels import matmul
from tightfit.ops.gpu.row_maps import RowEntries
from tightfit.ops.gpu_layout import GpuSlice, GpuWeightType

TILE_TOKENS = 64
_DECODE_ROWS, _PREFILL_ROWS, _PREPARED_WORDS = 8, 64, 128
_MOST_TABLES = 2048
_INTERPRETED = not isinstance(matmul.prepare, JITFunction)


class MatmulLaunch(NamedTuple):
    """Slices that one kernel takes."""

    kind: GpuWeightType
    table: Tensor
    width: int
    """The most slices of a group."""
    rows: int
    """The most of a slice."""
    order: Tensor | None


class Tiling(NamedTuple):
    rows: int
    step: int
    warps: int


@cache
def tiling(stored: matmul.StoredWeight, decode: bool) -> Tiling:
    """In decode each thread takes 16 bytes of a row at a step, and few threads should be left over at its end."""
    if not decode:
        return Tiling(_PREFILL_ROWS, 16 if stored.planes > 2 else 32, 4)
    warps = next(count for count in (4, 2, 1) if -stored.words % (128 * count) <= stored.words // 8 or count == 1)
    return Tiling(_DECODE_ROWS, 128 * warps, warps)


_stored = cache(matmul.StoredWeight.of)


class MatmulLauncher:
    def __init__(self, memory: GpuArena, recorder: GraphRecorder) -> None:
        self._memory, self._recorder = memory, recorder
        self._table = lru_cache(_MOST_TABLES)(partial(uploaded, type=np.int64, device=memory.device))

    def launches(self, slices: Slices, first_column: int = 0) -> list[MatmulLaunch] | None:
        """None if their rows are not whole multiples of 16 bytes. One with an order of its own goes alone."""
        kinds: dict[tuple[GpuWeightType, GpuSlice | None], list[list[GpuSlice]]] = defaultdict(
            lambda: [[] for _ in slices]
        )
        for group, own in enumerate(slices):
            for slice in own:
                kinds[slice.form.kind, slice if slice.form.reordered else None][group].append(slice)
        if any(kind.columns * kind.bits % 128 for kind, _ in kinds):
            return None
        found = []
        for (kind, alone), groups in kinds.items():
            width, rows = max(map(len, groups)), max(slice.form.rows for own in groups for slice in own)
            lines = (
                matmul.fields(own[at], first_column) if at < len(own) else matmul.ABSENT
                for own in groups
                for at in range(width)
            )
            order = self._memory.view(alone.at("order"), (kind.columns,), "i32") if alone else None
            found.append(MatmulLaunch(kind, self._table(tuple(lines)), width, rows, order))
        return found

    def matmul(
        self,
        x: Tensor,
        entries: RowEntries,
        launch: MatmulLaunch,
        scratch: int,
        out: Tensor,
        starts: Tensor | None = None,
    ) -> None:
        """In decode, `starts` may give each group's place in the arena, from which its slices' places then count."""
        kind, typed, count = launch.kind, self._memory.typed, len(entries.sources)
        stored = _stored(kind)
        rows, step, warps = tiling(stored, entries.decode)
        # The interpreter gets bfloat16 wrong, and weights that are more exact than it deserve better.
        narrow = not (entries.decode or _INTERPRETED) and kind.type not in ("f32", "f16")
        prepared = self._memory.view(scratch, (count * kind.columns,), "bf16" if narrow else "f32")
        inputs = x, x.stride(0), entries.sources, launch.order, prepared, stored.planes, stored.words, _PREPARED_WORDS
        for_subnormals = entries.decode and stored.zero > 0
        self._recorder.launch(matmul.prepare, (count, -(-stored.words // _PREPARED_WORDS)), *inputs, for_subnormals)

        kernel, work, tile = matmul.multiply_decode, entries.groups, [rows, step, starts]
        if entries.tiles is not None:
            kernel, work, tile = matmul.multiply_prefill, entries.tiles, [rows, step, TILE_TOKENS]
            count = len(work) // 3
        scales, bias = (typed[type] if type else None for type in (kind.scale_type, kind.bias_type))
        arguments = typed["i32"], scales, bias, launch.table, prepared, entries.targets, work, count, out, out.stride(0)
        grid = count * -(-launch.rows // rows), launch.width
        self._recorder.launch(kernel, grid, *arguments, stored, *tile, num_warps=warps)
