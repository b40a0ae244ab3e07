"""`BLOCK_LOADERS`, the table from a GGUF type to the Triton function by which the matmul kernels read its blocks.

A loader makes its type look like u8 with a scale and a shift for each quad, which is four words and so 16 columns. It
takes `block` [quads], a byte pointer to each quad's block, and `quad` [quads], each quad's number in its block. It
returns (words [quads, 4], scale [quads], shift [quads]), such that weight = byte of a word * scale + shift.

A GPU faults on a load that is not aligned to its size. A block is aligned only as far as its own size is, to 16 bytes
for Q4_K and Q5_K, not at all for MXFP4, and to 2 or more for the rest.
"""

import triton
import triton.language as tl
from gguf import quants


def _pack_levels(levels: tuple[int, ...]) -> tuple[tl.constexpr, tl.constexpr, tl.constexpr]:
    """Returns 16 levels as (zero, first eight, last eight). Each eight are the bytes of an int64, with `zero` added."""
    zero = -min(levels)
    unsigned = bytes(level + zero for level in levels)
    first, last = (int.from_bytes(half, "little", signed=True) for half in (unsigned[:8], unsigned[8:]))
    return tl.constexpr(zero), tl.constexpr(first), tl.constexpr(last)


_IQ4_ZERO, _IQ4_FIRST, _IQ4_LAST = _pack_levels(quants.IQ4_NL.kvalues)
_FP4_ZERO, _FP4_FIRST, _FP4_LAST = _pack_levels(quants.MXFP4.kvalues)  # which are twice E2M1's values


@triton.jit
def _load_as(address: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    return tl.load(address.to(tl.pointer_type(TYPE)))


@triton.jit
def _load_f16(address: tl.tensor) -> tl.tensor:
    return _load_as(address, tl.float16).to(tl.float32)


@triton.jit
def _load_byte(address: tl.tensor) -> tl.tensor:
    return tl.load(address).to(tl.int32)


@triton.jit
def _load_aligned_quad(address: tl.tensor) -> tl.tensor:
    """Loads the four words at each address, which must be a multiple of 16."""
    first_word = tl.multiple_of(address.to(tl.pointer_type(tl.int32)), 16)
    return tl.load(first_word[:, None] + tl.arange(0, 4)[None, :])


@triton.jit
def _funnel_shift(low: tl.tensor, high: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """Returns the word that begins `bits` into a pair of unsigned words."""
    return ((high.to(tl.uint64) << 32 | low.to(tl.uint64)) >> bits.to(tl.uint64)).to(tl.int32)


@triton.jit
def _load_quad(address: tl.tensor) -> tl.tensor:
    """Loads the 16 bytes at each address as four words, from the four or five aligned words that they lie in."""
    skipped = address.to(tl.int64).to(tl.int32) & 3
    aligned = (address - skipped).to(tl.pointer_type(tl.uint32))
    word0 = tl.load(aligned)
    word1 = tl.load(aligned + 1)
    word2 = tl.load(aligned + 2)
    word3 = tl.load(aligned + 3)
    word4 = tl.load(aligned + 4, skipped > 0, 0)  # which could otherwise be past the arena's end
    bits = 8 * skipped
    even = tl.join(_funnel_shift(word0, word1, bits), _funnel_shift(word2, word3, bits))
    odd = tl.join(_funnel_shift(word1, word2, bits), _funnel_shift(word3, word4, bits))
    return tl.reshape(tl.join(even, odd), (address.shape[0], 4))


@triton.jit
def _field(words: tl.tensor, number: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Reduces each byte to one of its fields of BITS bits. Each quad has its own `number`, and 0 is the lowest."""
    return words >> (number * BITS)[:, None] & ((1 << BITS) - 1) * 0x01010101


@triton.jit
def _look_up(codes: tl.tensor, FIRST: tl.constexpr, LAST: tl.constexpr) -> tl.tensor:
    """Replaces each byte, which is a code below 16, by its level. See `_pack_levels`."""
    levels = tl.zeros_like(codes)
    for byte in tl.static_range(4):
        code = codes >> 8 * byte
        eight = tl.where(code & 8 == 0, tl.full((), FIRST, tl.int64), tl.full((), LAST, tl.int64))
        levels |= ((eight >> 8 * (code & 7)).to(tl.int32) & 255) << 8 * byte
    return levels


@triton.jit
def _q8_0(block: tl.tensor, quad: tl.tensor) -> tl.tuple:
    """An f16 scale, and 32 signed bytes."""
    scale = _load_f16(block)
    unsigned = _load_quad(block + 2 + 16 * quad) ^ -0x7F7F7F80  # the top bit of each byte
    return unsigned, scale, -128 * scale


@triton.jit
def _q4_0(block: tl.tensor, quad: tl.tensor) -> tl.tuple:
    """An f16 scale, and 16 bytes whose low nibbles are the first 16 codes."""
    scale = _load_f16(block)
    return _field(_load_quad(block + 2), quad, 4), scale, -8 * scale


@triton.jit
def _q5_0(block: tl.tensor, quad: tl.tensor) -> tl.tuple:
    """An f16 scale, each code's fifth bit, and 16 bytes of nibbles."""
    scale = _load_f16(block)
    fifth_bits = _load_as(block + 2 + 2 * quad, tl.uint16).to(tl.int32)
    by_word = fifth_bits[:, None] >> 4 * tl.arange(0, 4)[None, :] & 15
    by_byte = by_word * 0x02040810 & 0x10101010  # bit i moves to bit 4 of byte i
    return _field(_load_quad(block + 6), quad, 4) | by_byte, scale, -16 * scale


@triton.jit
def _mxfp4(block: tl.tensor, quad: tl.tensor) -> tl.tuple:
    """An E8M0 scale, and 16 bytes of nibbles."""
    exponent = _load_byte(block)
    half_scale = tl.where(exponent < 2, 0x00200000 << (exponent & 1), exponent - 1 << 23).to(tl.float32, bitcast=True)
    codes = _field(_load_quad(block + 1), quad, 4)
    return _look_up(codes, _FP4_FIRST, _FP4_LAST), half_scale, -half_scale * _FP4_ZERO


@triton.jit
def _iq4_xs(block: tl.tensor, quad: tl.tensor) -> tl.tuple:
    """An f16 scale, the high two bits and the low four of a factor for each 32 weights, and their nibbles."""
    group = quad // 2
    high = _load_byte(block + 2 + group // 4) >> 2 * (group % 4) & 3
    low = _load_byte(block + 4 + group // 2) >> 4 * (group % 2) & 15
    scale = _load_f16(block) * ((low | high << 4) - 32)
    codes = _field(_load_quad(block + 8 + 16 * group), quad % 2, 4)
    return _look_up(codes, _IQ4_FIRST, _IQ4_LAST), scale, -scale * _IQ4_ZERO


@triton.jit
def _load_k_nibbles(nibbles: tl.tensor, quad: tl.tensor) -> tl.tensor:
    """Loads the nibbles of Q4_K or Q5_K. Each 32 bytes hold 32 codes in their low nibbles, and 32 in their high."""
    return _field(_load_aligned_quad(nibbles + 32 * (quad // 4) + 16 * (quad % 2)), quad // 2 % 2, 4)


@triton.jit
def _load_k_scale_and_shift(block: tl.tensor, quad: tl.tensor) -> tl.tuple:
    """Reads the 16 bytes that begin Q4_K and Q5_K: two f16 scales, and a 6-bit factor of each for each 32 weights.

    The first four factors of each kind have a byte each, whose top two bits belong to the other four.
    """
    group = quad // 2
    factor_byte = _load_byte(block + 4 + group % 4)
    min_byte = _load_byte(block + 8 + group % 4)
    nibbles = _load_byte(block + 12 + group % 4)
    factor = tl.where(group < 4, factor_byte & 63, nibbles & 15 | factor_byte >> 6 << 4)
    min_factor = tl.where(group < 4, min_byte & 63, nibbles >> 4 | min_byte >> 6 << 4)
    return _load_f16(block) * factor, -_load_f16(block + 2) * min_factor


@triton.jit
def _q4_k(block: tl.tensor, quad: tl.tensor) -> tl.tuple:
    """The scales, and 128 bytes of nibbles."""
    scale, shift = _load_k_scale_and_shift(block, quad)
    return _load_k_nibbles(block + 16, quad), scale, shift


@triton.jit
def _q5_k(block: tl.tensor, quad: tl.tensor) -> tl.tuple:
    """The scales, 32 bytes in which bit i is the fifth bit of a code in group i, and 128 bytes of nibbles."""
    scale, shift = _load_k_scale_and_shift(block, quad)
    high = _field(_load_aligned_quad(block + 16 + 16 * (quad % 2)), quad // 2, 1)
    return _load_k_nibbles(block + 48, quad) | high << 4, scale, shift


@triton.jit
def _q6_k(block: tl.tensor, quad: tl.tensor) -> tl.tuple:
    """For each half, 64 bytes of nibbles; for each half, 32 bytes of high bits; 16 signed factors; and an f16 scale."""
    half = quad // 8
    low = _field(_load_quad(block + 64 * half + 16 * (quad % 4)), quad // 4 % 2, 4)
    high = _field(_load_quad(block + 128 + 32 * half + 16 * (quad % 2)), quad // 2 % 4, 2)
    scale = _load_f16(block + 208) * _load_as(block + 192 + quad, tl.int8).to(tl.float32)
    return low | high << 4, scale, -32 * scale


BLOCK_LOADERS = {
    "q8_0": _q8_0,
    "q4_0": _q4_0,
    "q5_0": _q5_0,
    "mxfp4": _mxfp4,
    "iq4_xs": _iq4_xs,
    "q4_k": _q4_k,
    "q5_k": _q5_k,
    "q6_k": _q6_k,
}
