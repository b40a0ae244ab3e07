"""`DECODERS`, the table from each quantized type to the function that decodes its bytes in eager torch.

A decoder takes uint8 [units, bytes] and returns float32 [units, values]. A unit is one block of a GGUF type, and any
run of whole codes of another type, whose scales are in a table of their own and are not applied here.

GGUF's decoders multiply in the order that the `gguf` package does, and so give the same floats. No decoder waits for
the GPU, or uploads anything after its first call, so a CUDA graph can hold them.
"""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
import torch
from gguf import quants
from numpy.typing import ArrayLike
from torch import Tensor

from tightfit.formats.gguf import load_grid
from tightfit.ops.gpu.arena import to_device

_BYTES = np.arange(256)
_E2M1_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_IQ1_DELTA = 0.125


class _LookupTable:
    """A table of floats, or of rows of floats. It is made and uploaded when a device first uses it."""

    def __init__(self, make: Callable[[], ArrayLike]) -> None:
        self._on_device = cache(lambda device: to_device(make(), np.float32, device))

    def __call__(self, indices: Tensor) -> Tensor:
        return self._on_device(indices.device)[indices.int()]


def _ue4m3_values() -> ArrayLike:
    """Returns what each scale byte of GGUF's NVFP4 stands for. The top bit is ignored, and 0x7F is 0 and not NaN."""
    exponents = _BYTES >> 3 & 15
    mantissas = _BYTES & 7
    values = np.where(exponents == 0, mantissas / 512, (8 + mantissas) * 2.0 ** (exponents - 10))
    return np.where(_BYTES == 0x7F, 0, values)


def _sign_rows(patterns: ArrayLike) -> ArrayLike:
    """Returns eight signs for each pattern of eight bits. A set bit is -1."""
    return np.where(np.reshape(patterns, (-1, 1)) >> np.arange(8) & 1, -1, 1)


_e2m1 = _LookupTable(lambda: np.concatenate([_E2M1_MAGNITUDES, -_E2M1_MAGNITUDES]))
_e4m3 = _LookupTable(lambda: torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy())
_ue4m3 = _LookupTable(_ue4m3_values)
_half_e8m0 = _LookupTable(lambda: 2.0 ** (_BYTES - 128))
_iq4_levels = _LookupTable(lambda: quants.IQ4_NL.kvalues)
_powers_of_3 = _LookupTable(lambda: 3 ** np.arange(5))
_signs = _LookupTable(lambda: _sign_rows(_BYTES))
_parity_signs = _LookupTable(lambda: _sign_rows([bits | bits.bit_count() % 2 << 7 for bits in range(128)]))
"""Eight signs for seven bits. The last sign makes the number of negative ones even."""
_iq1_grid = _LookupTable(partial(load_grid, "iq1_s"))
_iq2_xxs_grid = _LookupTable(partial(load_grid, "iq2_xxs"))
_iq2_xs_grid = _LookupTable(partial(load_grid, "iq2_xs"))
_iq2_s_grid = _LookupTable(partial(load_grid, "iq2_s"))
_iq3_xxs_grid = _LookupTable(partial(load_grid, "iq3_xxs"))
_iq3_s_grid = _LookupTable(partial(load_grid, "iq3_s"))


# Reading a block's fields.


def _parts(blocks: Tensor, *sizes: int) -> list[Tensor]:
    """Divides blocks into their fields, which have these sizes in bytes."""
    return list(blocks.split_with_sizes(sizes, dim=1))


def _read(data: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns bytes as little-endian values of a wider type. They are copied, since they may not be aligned for it."""
    return data.clone(memory_format=torch.contiguous_format).view(dtype)


def _f16(data: Tensor) -> Tensor:
    return _read(data, torch.float16).float()


def _u16(data: Tensor) -> Tensor:
    return _read(data, torch.int16).int() & 0xFFFF


def _unpack(packed: Tensor, bits: int, *, run: int = 1, count: int | None = None) -> Tensor:
    """Returns the codes of `bits` bits that the integers hold, from the lowest bits up, as int32 [units, codes].

    Each integer holds `count` codes, or else a byte's worth. A `run` of integers yields all of its first codes, then
    all of its second codes, and so on.
    """
    shifts = torch.arange(0, count * bits if count else 8, bits, dtype=torch.int32, device=packed.device)
    runs = packed.int().reshape(len(packed), -1, 1, run)
    return (runs >> shifts[:, None] & (1 << bits) - 1).flatten(1)


def _scaled(values: Tensor, scales: Tensor, offsets: Tensor | None = None) -> Tensor:
    """Returns values * scales + offsets. Each of a block's scales and offsets serves an equal run of its values."""
    result = values.reshape(*scales.shape, -1) * scales[..., None]
    if offsets is not None:
        result += offsets[..., None]
    return result.flatten(1)


# Codes whose scales are in a table of their own.


def _bit_stream(data: Tensor, bits: int) -> Tensor:
    """Decodes unsigned codes that follow one another from the lowest bit up, and may cross from a byte to the next."""
    if 8 % bits == 0:
        return _unpack(data, bits).float()
    pairs = data.int()
    pairs[:, :-1] |= pairs[:, 1:] << 8
    first_bits = torch.arange(0, 8 * data.shape[1], bits, dtype=torch.int32, device=data.device)
    return (pairs[:, first_bits // 8] >> first_bits % 8 & (1 << bits) - 1).float()


# GGUF's blocks of 32 or 64 weights.


def _q8_0(blocks: Tensor) -> Tensor:
    scale, codes = _parts(blocks, 2, 32)
    return _scaled(codes.view(torch.int8), _f16(scale))


def _q4_0(blocks: Tensor) -> Tensor:
    scale, codes = _parts(blocks, 2, 16)
    return _scaled(_unpack(codes, 4, run=16) - 8, _f16(scale))


def _q4_1(blocks: Tensor) -> Tensor:
    scale, offset, codes = _parts(blocks, 2, 2, 16)
    return _scaled(_unpack(codes, 4, run=16), _f16(scale), _f16(offset))


def _q5_0(blocks: Tensor) -> Tensor:
    scale, high, low = _parts(blocks, 2, 4, 16)
    codes = _unpack(low, 4, run=16) | _unpack(high, 1) << 4
    return _scaled(codes - 16, _f16(scale))


def _q5_1(blocks: Tensor) -> Tensor:
    scale, offset, high, low = _parts(blocks, 2, 2, 4, 16)
    codes = _unpack(low, 4, run=16) | _unpack(high, 1) << 4
    return _scaled(codes, _f16(scale), _f16(offset))


def _iq4_nl(blocks: Tensor) -> Tensor:
    scale, codes = _parts(blocks, 2, 16)
    return _scaled(_iq4_levels(_unpack(codes, 4, run=16)), _f16(scale))


def _mxfp4(blocks: Tensor) -> Tensor:
    """The values are doubled and the scale is halved, since float32 cannot hold the largest scale."""
    exponent, codes = _parts(blocks, 1, 16)
    return _scaled(2 * _e2m1(_unpack(codes, 4, run=16)), _half_e8m0(exponent))


def _nvfp4(blocks: Tensor) -> Tensor:
    scales, codes = _parts(blocks, 4, 32)
    return _scaled(_e2m1(_unpack(codes, 4, run=8)), _ue4m3(scales))


# K-quants, and IQ4_XS. A block has 256 weights, and small integers multiply its scale for each 16 or 32 of them.


def _q2_k(blocks: Tensor) -> Tensor:
    factors, codes, scale, min_scale = _parts(blocks, 16, 64, 2, 2)
    return _scaled(_unpack(codes, 2, run=32), _f16(scale) * (factors & 15), -_f16(min_scale) * (factors >> 4))


def _q3_k(blocks: Tensor) -> Tensor:
    high, low, low_factors, high_factors, scale = _parts(blocks, 32, 64, 8, 4, 2)
    codes = _unpack(low, 2, run=32) | _unpack(high, 1, run=32) << 2
    factors = _unpack(low_factors, 4, run=8) | _unpack(high_factors, 2, run=4) << 4
    return _scaled(codes - 4, _f16(scale) * (factors - 32))


def _k_scales_and_offsets(header: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the eight scales and the eight offsets in the 16 bytes that begin a block of Q4_K or Q5_K.

    Their factors have six bits. The first four of each kind have a byte each, whose top two bits belong to the others.
    """
    scale, min_scale, factor_bytes, min_bytes, nibbles = _parts(header, 2, 2, 4, 4, 4)
    factors = torch.cat([factor_bytes & 63, nibbles & 15 | factor_bytes >> 6 << 4], dim=1)
    mins = torch.cat([min_bytes & 63, nibbles >> 4 | min_bytes >> 6 << 4], dim=1)
    return _f16(scale) * factors, -_f16(min_scale) * mins


def _q4_k(blocks: Tensor) -> Tensor:
    header, codes = _parts(blocks, 16, 128)
    return _scaled(_unpack(codes, 4, run=32), *_k_scales_and_offsets(header))


def _q5_k(blocks: Tensor) -> Tensor:
    header, high, low = _parts(blocks, 16, 32, 128)
    codes = _unpack(low, 4, run=32) | _unpack(high, 1, run=32) << 4
    return _scaled(codes, *_k_scales_and_offsets(header))


def _q6_k(blocks: Tensor) -> Tensor:
    low, high, factors, scale = _parts(blocks, 128, 64, 16, 2)
    codes = _unpack(low, 4, run=64) | _unpack(high, 2, run=32) << 4
    return _scaled(codes - 32, _f16(scale) * factors.view(torch.int8))


def _iq4_xs(blocks: Tensor) -> Tensor:
    scale, high_factors, low_factors, codes = _parts(blocks, 2, 2, 4, 128)
    factors = _unpack(low_factors, 4) | _unpack(high_factors, 2) << 4
    return _scaled(_iq4_levels(_unpack(codes, 4, run=16)), _f16(scale) * (factors - 32))


# I-quants of 1 to 3 bits. An index picks 4 or 8 weights at once, which are a point of the type's grid.


def _signed(points: Tensor, signs: Tensor) -> Tensor:
    return points.flatten(1) * signs.flatten(1)


def _xxs_values(points: Tensor, words: Tensor, scale: Tensor, unit: float) -> Tensor:
    """Finishes IQ2_XXS or IQ3_XXS. Each 32 weights have a word, with four 7-bit patterns of signs and then a factor."""
    signs = _parity_signs(_unpack(words, 7, count=4))
    return _scaled(_signed(points, signs), _f16(scale) * ((words >> 28 & 15) + 0.5) * unit)


def _iq2_xxs(blocks: Tensor) -> Tensor:
    scale, body = _parts(blocks, 2, 64)
    index_words, words = _read(body, torch.int32).view(-1, 8, 2).unbind(2)
    return _xxs_values(_iq2_xxs_grid(_unpack(index_words, 8, count=4)), words, scale, unit=0.25)


def _iq3_xxs(blocks: Tensor) -> Tensor:
    scale, indices, words = _parts(blocks, 2, 64, 32)
    return _xxs_values(_iq3_xxs_grid(indices), _read(words, torch.int32), scale, unit=0.5)


def _iq2_scales(scale: Tensor, factors: Tensor) -> Tensor:
    return _f16(scale) * (_unpack(factors, 4) + 0.5) * 0.25


def _iq2_xs(blocks: Tensor) -> Tensor:
    scale, body, factors = _parts(blocks, 2, 64, 8)
    codes = _u16(body)
    return _scaled(_signed(_iq2_xs_grid(codes & 511), _parity_signs(codes >> 9)), _iq2_scales(scale, factors))


def _iq2_s(blocks: Tensor) -> Tensor:
    scale, low, signs, high, factors = _parts(blocks, 2, 32, 32, 8, 8)
    points = _iq2_s_grid(low | _unpack(high, 2) << 8)
    return _scaled(_signed(points, _signs(signs)), _iq2_scales(scale, factors))


def _iq3_s(blocks: Tensor) -> Tensor:
    scale, low, high, signs, factors = _parts(blocks, 2, 64, 8, 32, 4)
    points = _iq3_s_grid(low | _unpack(high, 1) << 8)
    return _scaled(_signed(points, _signs(signs)), _f16(scale) * (2 * _unpack(factors, 4) + 1))


def _iq1_values(indices: Tensor, negative: Tensor, scale: Tensor, factors: Tensor) -> Tensor:
    """Finishes IQ1_S or IQ1_M. Each of the bits in `negative` says which way a run of points is moved by the delta."""
    deltas = _IQ1_DELTA - 2 * _IQ1_DELTA * negative
    values = _iq1_grid(indices).reshape(*deltas.shape, -1) + deltas[..., None]
    return _scaled(values, scale * (2 * factors + 1))


def _iq1_s(blocks: Tensor) -> Tensor:
    scale, low, body = _parts(blocks, 2, 32, 16)
    words = _u16(body)
    indices = low | _unpack(words, 3, count=4) << 8
    return _iq1_values(indices, negative=words >> 15, scale=_f16(scale), factors=words >> 12 & 7)


def _iq1_m(blocks: Tensor) -> Tensor:
    """The f16 scale is spread over the top four bits of four words, each of which also has four factors."""
    low, high, body = _parts(blocks, 32, 16, 8)
    nibbles = _unpack(high, 4)
    words = _u16(body)
    scale_bytes = words[:, ::2] >> 12 | words[:, 1::2] >> 12 << 4
    scale = _f16(scale_bytes.to(torch.uint8))
    return _iq1_values(low | (nibbles & 7) << 8, negative=nibbles >> 3, scale=scale, factors=_unpack(words, 3, count=4))


# Ternary types.


def _trits(data: Tensor, count: int) -> Tensor:
    """Returns the first `count` base-3 digits of bytes that are fractions of 256: all the first digits, and so on."""
    powers = _powers_of_3(torch.arange(count, device=data.device)).int()
    fractions = data[:, None, :] * powers[:, None] & 255
    return (3 * fractions >> 8).flatten(1)


def _tq1_0(blocks: Tensor) -> Tensor:
    first, second, third, scale = _parts(blocks, 32, 16, 4, 2)
    codes = torch.cat([_trits(first, 5), _trits(second, 5), _trits(third, 4)], dim=1)
    return _scaled(codes - 1, _f16(scale))


def _tq2_0(blocks: Tensor) -> Tensor:
    codes, scale = _parts(blocks, 64, 2)
    return _scaled(_unpack(codes, 2, run=32) - 1, _f16(scale))


DECODERS: dict[str, Callable[[Tensor], Tensor]] = {
    **{f"u{bits}": partial(_bit_stream, bits=bits) for bits in (2, 3, 4, 5, 6, 8)},
    "i8": lambda data: data.view(torch.int8).float(),
    "e2m1": lambda data: _e2m1(_unpack(data, 4)),
    "e2m1_by_16": lambda data: _e2m1(_unpack(data, 4)),
    "e4m3": _e4m3,
    "e8m0": lambda data: (data.int() << 23).view(torch.float32),
    "q8_0": _q8_0,
    "q4_0": _q4_0,
    "q4_1": _q4_1,
    "q5_0": _q5_0,
    "q5_1": _q5_1,
    "iq4_nl": _iq4_nl,
    "mxfp4": _mxfp4,
    "nvfp4": _nvfp4,
    "q2_k": _q2_k,
    "q3_k": _q3_k,
    "q4_k": _q4_k,
    "q5_k": _q5_k,
    "q6_k": _q6_k,
    "iq4_xs": _iq4_xs,
    "iq2_xxs": _iq2_xxs,
    "iq3_xxs": _iq3_xxs,
    "iq2_xs": _iq2_xs,
    "iq2_s": _iq2_s,
    "iq3_s": _iq3_s,
    "iq1_s": _iq1_s,
    "iq1_m": _iq1_m,
    "tq1_0": _tq1_0,
    "tq2_0": _tq2_0,
}
