"""Lays out the bits of GGUF's block types. csrc/kernels/blocks/ describes each layout, and reads it."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Parts = list[NDArray[Any]]
"""The parts of a type's blocks, in the order in which they are stored. Each has a row for each block."""


class BlockFields(NamedTuple):
    """What an encoder chose, with a row for each block."""

    codes: NDArray[np.uint16]
    """One for each weight, counted from the lowest. A grid's is twice the entry, plus 1 if the weight is negative."""
    scale: NDArray[np.float16]
    minimum: NDArray[np.float16]
    """Or the offset, in a block of one group."""
    scale_multipliers: Bytes
    """One for each group. A negative one is in two's complement."""
    minimum_multipliers: Bytes

    def code_bytes(self) -> Bytes:
        return self.codes.astype(np.uint8)

    def entries(self, width: int) -> NDArray[np.uint16]:
        return self.codes[:, ::width] >> np.uint16(1)

    def signs(self) -> Bytes:
        """Returns a byte for each 8 weights, with a bit set for each that is negative."""
        return _bits(self.code_bytes() & 1)


def _bits(flags: NDArray[Any]) -> Bytes:
    return np.packbits(flags, axis=1, bitorder="little")


def _planes(values: NDArray[Any], bits: int, *, run: int = 1) -> Bytes:
    """Packs the low `bits` of each value. Each `run` values share a field of `run` bytes, from the low bits up."""
    fields = values.astype(np.uint8, copy=False).reshape(len(values), -1, 8 // bits, run)
    packed = np.zeros_like(fields[:, :, 0])
    for field in range(8 // bits):
        packed |= (fields[:, :, field] & (2**bits - 1)) * np.uint8(1 << field * bits)
    return packed.reshape(len(values), -1)


def q8_0(block: BlockFields) -> Parts:
    return [block.scale, block.code_bytes() - np.uint8(127)]


def q4_0(block: BlockFields) -> Parts:
    return [block.scale, _planes(block.codes, 4, run=16)]


def q4_1(block: BlockFields) -> Parts:
    return [block.scale, block.minimum, _planes(block.codes, 4, run=16)]


def q5_0(block: BlockFields) -> Parts:
    codes = block.code_bytes()
    return [block.scale, _bits(codes & 16), _planes(codes, 4, run=16)]


def q5_1(block: BlockFields) -> Parts:
    scale, *codes = q5_0(block)
    return [scale, block.minimum, *codes]


def q2_k(block: BlockFields) -> Parts:
    multipliers = block.scale_multipliers | block.minimum_multipliers << 4
    return [multipliers, _planes(block.codes, 2, run=32), block.scale, block.minimum]


def q3_k(block: BlockFields) -> Parts:
    codes = block.code_bytes()
    multipliers = block.scale_multipliers + np.uint8(32)
    return [
        _planes(codes >> 2, 1, run=32),
        _planes(codes, 2, run=32),
        _planes(multipliers, 4, run=8),
        _planes(multipliers >> 4, 2, run=4),
        block.scale,
    ]


def q4_k(block: BlockFields) -> Parts:
    scales = block.scale_multipliers
    minimums = block.minimum_multipliers
    return [
        block.scale,
        block.minimum,
        scales[:, :4] | scales[:, 4:] >> 4 << 6,
        minimums[:, :4] | minimums[:, 4:] >> 4 << 6,
        scales[:, 4:] & 15 | minimums[:, 4:] << 4,
        _planes(block.codes, 4, run=32),
    ]


def q5_k(block: BlockFields) -> Parts:
    *header, nibbles = q4_k(block)
    return [*header, _planes(block.code_bytes() >> 4, 1, run=32), nibbles]


def q6_k(block: BlockFields) -> Parts:
    codes = block.code_bytes()
    return [_planes(codes, 4, run=64), _planes(codes >> 4, 2, run=32), block.scale_multipliers, block.scale]


def iq4_xs(block: BlockFields) -> Parts:
    multipliers = block.scale_multipliers + np.uint8(32)
    return [block.scale, _planes(multipliers >> 4, 2), _planes(multipliers, 4), _planes(block.codes, 4, run=16)]


def _signs_and_multipliers(block: BlockFields) -> NDArray[np.uint32]:
    """Returns a word for each group: seven of each eight signs, and then the multiplier."""
    signs = (block.signs() & 127).astype(np.uint32).reshape(len(block.codes), -1, 4)
    words = block.scale_multipliers.astype(np.uint32) << np.uint32(28)
    for run in range(4):
        words |= signs[:, :, run] << 7 * run
    return words


def iq3_s(block: BlockFields) -> Parts:
    entries = block.entries(4)
    multipliers = _planes(block.scale_multipliers, 4)
    return [block.scale, entries.astype(np.uint8), _bits(entries >> 8), block.signs(), multipliers]


def iq3_xxs(block: BlockFields) -> Parts:
    return [block.scale, block.entries(4).astype(np.uint8), _signs_and_multipliers(block)]


def iq2_s(block: BlockFields) -> Parts:
    entries = block.entries(8)
    multipliers = _planes(block.scale_multipliers, 4)
    return [block.scale, entries.astype(np.uint8), block.signs(), _planes(entries >> 8, 2), multipliers]


def iq2_xs(block: BlockFields) -> Parts:
    return [block.scale, block.entries(8) | block.signs().astype(np.uint16) << 9, _planes(block.scale_multipliers, 4)]


def iq2_xxs(block: BlockFields) -> Parts:
    entries = block.entries(8).astype(np.uint8).view(np.uint32)
    return [block.scale, np.stack([entries, _signs_and_multipliers(block)], axis=2).reshape(len(entries), -1)]
