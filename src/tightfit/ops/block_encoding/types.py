"""The block types that can be encoded: what each can represent. `BlockCode` in csrc/encoder_kernels.h has the words."""

from collections.abc import Callable
from typing import NamedTuple

from tightfit.ops._native import Codebook
from tightfit.ops.block_encoding import packing


class BlockType(NamedTuple):
    """One of GGUF's block types."""

    pack: Callable[[packing.BlockFields], packing.Parts]
    values: tuple[int, int]
    """The lowest and highest that a code stands for."""
    multipliers: tuple[int, int] = (0, 0)
    """The lowest and highest, if a block has several groups."""
    group: int = 32
    has_offset: bool = False
    codebook: Codebook = Codebook.integers
    unit: float = 1
    half: float = 0
    entry: int = 1
    """The weights in an entry of its grid."""
    even_signs: bool = False


def _grid_type(
    pack: Callable[[packing.BlockFields], packing.Parts],
    *,
    largest: int,
    group: int,
    unit: float,
    entry: int,
    even_signs: bool,
) -> BlockType:
    return BlockType(
        pack,
        values=(-largest, largest),
        multipliers=(0, 15),
        group=group,
        codebook=Codebook.grid,
        unit=unit,
        half=0.5,
        entry=entry,
        even_signs=even_signs,
    )


BLOCK_TYPES = {
    # Q8_0 leaves out -128, which llama.cpp's kernels cannot negate.
    "Q8_0": BlockType(packing.q8_0, values=(-127, 127)),
    "Q4_0": BlockType(packing.q4_0, values=(-8, 7)),
    "Q4_1": BlockType(packing.q4_1, values=(0, 15), has_offset=True),
    "Q5_0": BlockType(packing.q5_0, values=(-16, 15)),
    "Q5_1": BlockType(packing.q5_1, values=(0, 31), has_offset=True),
    "Q2_K": BlockType(packing.q2_k, values=(0, 3), multipliers=(0, 15), group=16, has_offset=True),
    "Q3_K": BlockType(packing.q3_k, values=(-4, 3), multipliers=(-32, 31), group=16),
    "Q4_K": BlockType(packing.q4_k, values=(0, 15), multipliers=(0, 63), has_offset=True),
    "Q5_K": BlockType(packing.q5_k, values=(0, 31), multipliers=(0, 63), has_offset=True),
    "Q6_K": BlockType(packing.q6_k, values=(-32, 31), multipliers=(-128, 127), group=16),
    "IQ4_NL": BlockType(packing.q4_0, values=(-127, 113), codebook=Codebook.iq4),
    "IQ4_XS": BlockType(packing.iq4_xs, values=(-127, 113), multipliers=(-32, 31), codebook=Codebook.iq4),
    "IQ3_S": _grid_type(packing.iq3_s, largest=15, group=32, unit=2, entry=4, even_signs=False),
    "IQ3_XXS": _grid_type(packing.iq3_xxs, largest=62, group=32, unit=0.5, entry=4, even_signs=True),
    "IQ2_S": _grid_type(packing.iq2_s, largest=43, group=16, unit=0.25, entry=8, even_signs=False),
    "IQ2_XS": _grid_type(packing.iq2_xs, largest=43, group=16, unit=0.25, entry=8, even_signs=True),
    "IQ2_XXS": _grid_type(packing.iq2_xxs, largest=43, group=32, unit=0.25, entry=8, even_signs=True),
}
