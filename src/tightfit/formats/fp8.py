"""Reads FP8 (E4M3) weights.

A value is the code in `weight` times a scale, which is in `weight_scale`, in `scale` or, despite the name, in
`weight_scale_inv`. One scale covers the tensor, a row, or a block. Blocks at the edges may be partial.
"""

import re
from collections.abc import Iterable

from tightfit.checkpoint.config import Config
from tightfit.formats.stored_module import StoredModule
from tightfit.formats.weight import EVERY_ROW, FLOATS, GROUP, Weight

BlockShape = tuple[int, int]
"""The numbers of rows and of columns that share a scale."""

_DEFAULT_BLOCK = (128, 128)
_SHARD = re.compile(r".*\.shard_\d+")  # the parts of Qwen4's n-gram table, which has one scale for all of them
_BLOCK_SCALE_KINDS = ("weight_scale_inv", "scale")
_SCALE_TYPES = {**FLOATS, "F8_E8M0": "e8m0"}
_NAMES_OF_E4M3 = ("e4m3", "float8_e4m3fn")


def declared_block(settings: Config, key: str) -> list[BlockShape]:
    """Returns a list of the block shape under `key`, which is empty if there is none."""
    sizes = settings.list_of(key, int)
    if not sizes:
        return []
    if len(sizes) != 2 or min(sizes) < 1 or sizes[1] % GROUP:
        raise settings.unsupported(key, f"Blocks whose width is a multiple of {GROUP} are supported.")
    height, width = sizes
    return [(height, width)]


class Fp8Format:
    """The `WeightFormat` of FP8. The shape of a module's scales says what each of them covers."""

    def __init__(self, settings: Config, other_blocks: Iterable[BlockShape]) -> None:
        """`other_blocks` are the block shapes that a compressed-tensors config declares."""
        if settings.text("fmt", "e4m3").lower() not in _NAMES_OF_E4M3:
            raise settings.unsupported("fmt", "e4m3 is supported.")
        declared = declared_block(settings, "weight_block_size")
        self._declares_block = bool(declared)
        self._blocks = [*declared, *other_blocks] or [_DEFAULT_BLOCK]

    def read(self, module: StoredModule) -> Weight | None:
        if module.dtype("weight") != "F8_E4M3":
            return None
        rows, columns = module.rows, module.columns
        codes = module.table("weight", (rows, columns), {"F8_E4M3": "e4m3"})
        if _SHARD.fullmatch(module.name):
            module.inherit("weight_scale")
        scale_kind = next((kind for kind in _BLOCK_SCALE_KINDS if kind in module.tensors), "weight_scale")

        block_of_scale_shape: dict[tuple[int, ...], BlockShape] = {}
        for height, width in self._blocks:
            block_of_scale_shape[-(-rows // height), -(-columns // width)] = (height, width)
        must_be_blocks = self._declares_block and scale_kind in _BLOCK_SCALE_KINDS
        if not must_be_blocks:
            for per_row in ((rows,), (rows, 1)):
                block_of_scale_shape[per_row] = (1, columns)
            for per_tensor in ((), (1,), (1, 1)):
                block_of_scale_shape[per_tensor] = (EVERY_ROW, columns)

        scale_shape = module.shape(scale_kind)
        if scale_shape not in block_of_scale_shape:
            blocks = "blocks of " + " or ".join(f"{height}x{width}" for height, width in self._blocks)
            raise module.division_error(scale_kind, blocks if must_be_blocks else f"rows, or {blocks}")
        height, width = block_of_scale_shape[scale_shape]
        scales = module.table(scale_kind, scale_shape, _SCALE_TYPES, span=height)
        return Weight(rows, columns, {"data": codes, "scales": scales}, group=width)
