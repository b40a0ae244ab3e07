"""Groups slices by the Triton matmul kernel that can take them, chooses tile sizes, and launches the kernels."""

from collections import defaultdict
from functools import cache, lru_cache, partial
from typing import NamedTuple

import numpy as np
from torch import Tensor
from triton import JITFunction

from tightfit.ops.gpu.arena import GpuArena, to_device
from tightfit.ops.gpu.graph_recorder import GraphRecorder
from tightfit.ops.gpu.kernels import matmul
from tightfit.ops.gpu.kernels.gguf_blocks import BLOCK_LOADERS
from tightfit.ops.gpu.row_maps import TILE_FIELDS, RowEntries
from tightfit.ops.gpu_layout import GpuSlice, GpuWeightType
from tightfit.ops.operands import Slices

TILE_TOKENS = 64
"""The tokens in a tile of the prefill kernel."""
# The weight rows that one program takes.
_DECODE_ROWS = 8
_PREFILL_ROWS = 64
_PREPARED_WORDS = 128  # the words' worth of columns that one program of `prepare` takes
_WORDS_PER_WARP = 128  # in decode, each of a warp's 32 threads takes 16 bytes of a row at a step
_CACHED_TABLES = 2048
_INTERPRETED = not isinstance(matmul.prepare, JITFunction)


class MatmulLaunch(NamedTuple):
    """Slices that one kernel launch can take, because they have the same type and column order."""

    weight_type: GpuWeightType
    table: Tensor
    """Where each slice is, [groups, max_slices, FIELDS]. See kernels/matmul.py."""
    max_slices: int
    """The most slices in any group."""
    max_rows: int
    """The most rows in any slice."""
    order: Tensor | None
    """The input column for each stored column, if the weight is reordered."""


class Tiling(NamedTuple):
    """How a matmul kernel divides its work."""

    rows: int
    """The weight rows that a program takes."""
    step: int
    """The words of each row that it takes at a time."""
    warps: int


@cache
def _choose_tiling(stored: matmul.WeightTypeConstexpr, decode: bool) -> Tiling:
    """Returns a tiling that depends only on the weight's type and width and on the phase, never on the batch."""
    if not decode:
        return Tiling(_PREFILL_ROWS, step=16 if stored.planes > 2 else 32, warps=4)
    # Take the most warps that leave few threads idle at the end of a row.
    for warps in (4, 2):
        step = _WORDS_PER_WARP * warps
        idle_words = -stored.words % step
        if idle_words <= stored.words // 8:
            return Tiling(_DECODE_ROWS, step, warps)
    return Tiling(_DECODE_ROWS, _WORDS_PER_WARP, warps=1)


_stored_weight = cache(matmul.WeightTypeConstexpr.of)


def has_kernel(slice: GpuSlice) -> bool:
    """Returns whether the kernels can multiply by a slice. If not, eager torch must."""
    return matmul.supports(slice.layout.weight_type)


class MatmulLauncher:
    """Launches the Triton matmul kernels on weights in the GPU's arena."""

    def __init__(self, memory: GpuArena, recorder: GraphRecorder) -> None:
        self._memory = memory
        self._recorder = recorder
        self._upload_table = lru_cache(_CACHED_TABLES)(partial(to_device, type=np.int64, device=memory.device))

    def plan(self, slices: Slices, first_column: int = 0) -> list[MatmulLaunch]:
        """Returns the launches that cover the slices, for an output that begins at `first_column`.

        A reordered slice gets a launch of its own. Slices for which `has_kernel` is false are left out.
        """
        by_launch: dict[tuple[GpuWeightType, GpuSlice | None], list[list[GpuSlice]]]
        by_launch = defaultdict(lambda: [[] for _ in slices])
        for group, group_slices in enumerate(slices):
            for slice in filter(has_kernel, group_slices):
                reordered = slice if slice.layout.reordered else None
                by_launch[slice.layout.weight_type, reordered][group].append(slice)

        launches = []
        for (weight_type, reordered), groups in by_launch.items():
            max_slices = max(map(len, groups))
            max_rows = max(slice.layout.rows for group_slices in groups for slice in group_slices)
            table = []
            for group_slices in groups:
                table += [matmul.table_entry(slice, first_column) for slice in group_slices]
                table += [matmul.EMPTY_ENTRY] * (max_slices - len(group_slices))
            order = None
            if reordered:
                order = self._memory.view(reordered.offset_of("order"), (weight_type.columns,), "i32")
            launches.append(MatmulLaunch(weight_type, self._upload_table(tuple(table)), max_slices, max_rows, order))
        return launches

    def matmul(
        self,
        x: Tensor,
        entries: RowEntries,
        launch: MatmulLaunch,
        scratch: int,
        out: Tensor,
        starts: Tensor | None = None,
    ) -> None:
        """Multiplies the rows of `x` that `entries` names. Their prepared copy goes at the arena's offset `scratch`.

        In decode, `starts` may give each group's offset in the arena, from which its slices' offsets then count.
        """
        weight_type = launch.weight_type
        stored = _stored_weight(weight_type)
        tiling = _choose_tiling(stored, entries.decode)
        prepared = self._prepare(x, entries, launch, scratch)

        if entries.tiles is None:
            kernel = matmul.matmul_decode
            work_items = entries.groups
            work_count = len(entries.sources)
            last_argument: Tensor | int | None = starts
        else:
            kernel = matmul.matmul_prefill
            work_items = entries.tiles
            work_count = len(entries.tiles) // TILE_FIELDS
            last_argument = TILE_TOKENS
        arena_as = self._memory.typed
        row_tiles = -(-launch.max_rows // tiling.rows)
        self._recorder.launch(
            kernel,
            (work_count * row_tiles, launch.max_slices),
            arena_as["i32"],
            arena_as[weight_type.scale_type] if weight_type.scale_type else None,
            arena_as[weight_type.bias_type] if weight_type.bias_type else None,
            launch.table,
            prepared,
            entries.targets,
            work_items,
            work_count,
            out,
            out.stride(0),
            stored,
            BLOCK_LOADERS.get(weight_type.type),
            tiling.rows,
            tiling.step,
            last_argument,
            num_warps=tiling.warps,
        )

    def _prepare(self, x: Tensor, entries: RowEntries, launch: MatmulLaunch, scratch: int) -> Tensor:
        """Gathers the input rows into scratch, in the order and the type that the matmul kernel reads."""
        weight_type = launch.weight_type
        stored = _stored_weight(weight_type)
        count = len(entries.sources)
        # Prefill is in bfloat16, unless the weights are more precise than that. Triton's interpreter gets it wrong.
        in_bfloat16 = not (entries.decode or _INTERPRETED) and weight_type.type not in ("f32", "f16")
        prepared = self._memory.view(scratch, (count * weight_type.columns,), "bf16" if in_bfloat16 else "f32")
        self._recorder.launch(
            matmul.prepare,
            (count, -(-stored.words // _PREPARED_WORDS)),
            x,
            x.stride(0),
            entries.sources,
            launch.order,
            prepared,
            PLANES=stored.planes,
            WORDS=stored.words,
            BLOCK=_PREPARED_WORDS,
            FOR_SUBNORMALS=entries.decode and stored.zero > 0,
        )
        return prepared
