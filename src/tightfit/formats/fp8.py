"""FP8 (E4M3) in `weight`, times `weight_scale` or, despite the name, `weight_scale_inv`.

A scale covers the tensor, a row, or a block. Blocks at the edges may be partial.
"""

from collections.abc import Iterable

from tightfit.checkpoint.config import Config
from tightfit.formats.stored_module import StoredModule
from tightfit.formats.weight import EVERY_ROW, GROUP, Weight

Block = tuple[int, int]
"""Rows and columns."""

_USUAL_BLOCK = (128, 128)


def declared_block(settings: Config, key: str) -> list[Block]:
    sizes = settings.list_of(key, int)
    if sizes and (len(sizes) != 2 or min(sizes) < 1 or sizes[1] % GROUP):
        raise settings.unsupported(key, f"Blocks whose width is a multiple of {GROUP} are.")
    return [(sizes[0], sizes[1])] if sizes else []


class Fp8Format:
    def __init__(self, settings: Config, other_blocks: Iterable[Block]) -> None:
        if settings.text("fmt", "e4m3").lower() != "e4m3":
            raise settings.unsupported("fmt", "e4m3 is.")
        self._declared = declared_block(settings, "weight_block_size")
        self._blocks = [*self._declared, *other_blocks] or [_USUAL_BLOCK]

    def read(self, module: StoredModule) -> Weight | None:
        if module.dtype("weight") != "F8_E4M3":
            return None
        rows, columns = module.rows, module.columns
        codes = module.table("weight", (rows, columns), {"F8_E4M3": "e4m3"})
        kind = "weight_scale_inv" if module.dtype("weight_scale_inv") else "weight_scale"
        blocks: dict[tuple[int, ...], Block] = {
            (-(-rows // height), -(-columns // width)): (height, width) for height, width in self._blocks
        }
        parts = "blocks of " + " or ".join(f"{height}x{width}" for height, width in self._blocks)
        if not (self._declared and kind == "weight_scale_inv"):
            blocks |= dict.fromkeys([(rows,), (rows, 1)], (1, columns))
            blocks |= dict.fromkeys([(), (1,), (1, 1)], (EVERY_ROW, columns))
            parts = f"rows, or {parts}"
        shape = module.shape(kind)
        if shape not in blocks:
            raise module.misfit(kind, parts)
        span, group = blocks[shape]
        return Weight(rows, columns, {"data": codes, "scales": module.table(kind, shape, span=span)}, group)
