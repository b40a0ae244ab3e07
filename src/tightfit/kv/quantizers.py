"""The scalar quantizers of the KV codecs, and the packing of their codes into 32-bit words.

Each quantizer takes floats of shape [..., groups, group, tokens].
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Quantized = tuple[NDArray[Any], dict[str, NDArray[Any]], float]
"""The codes, the other fields that are stored with them by name, and an estimate of the squared error."""

PACKED_CODES = 32
"""Codes are packed this many at a time, which fills a whole number of words at any bit width."""

_WORD_BITS = 32
_FLOAT16_MAX = 65504
_ZERO_POINT_STEPS = 255  # a zero point is one byte
_LLOYD_STEPS = 6

# By bit width, the levels with the least squared error on a unit Gaussian, and that error (Max, 1960).
_POSITIVE_LEVELS = {
    2: (0.453, 1.510),
    3: (0.245, 0.756, 1.344, 2.152),
    4: (0.128, 0.388, 0.657, 0.942, 1.256, 1.618, 2.069, 2.733),
}
GAUSSIAN_LEVELS = {
    bits: np.array([-level for level in reversed(positive)] + list(positive), np.float32)
    for bits, positive in _POSITIVE_LEVELS.items()
}
GAUSSIAN_ERROR = {2: 0.1175, 3: 0.0345, 4: 0.0095}


def to_float16(x: NDArray[Any]) -> NDArray[np.float16]:
    """Converts to float16, and saturates where that would overflow."""
    return x.clip(-_FLOAT16_MAX, _FLOAT16_MAX).astype(np.float16)


def uniform_offsets(scales: NDArray[Any], zeros: NDArray[Any] | None, bits: int) -> Floats:
    """Returns the value that code 0 stands for.

    A zero point says where 0 lies in the range of the codes, in 255ths. Without `zeros`, it lies in the middle.
    """
    zero_points = np.asarray(_ZERO_POINT_STEPS / 2 if zeros is None else zeros, np.float32)
    offsets_in_codes = zero_points * np.float32((1 - 2**bits) / _ZERO_POINT_STEPS)
    return np.asarray(scales.astype(np.float32) * offsets_in_codes)


def quantize_uniform(x: Floats, bits: int, symmetric: bool) -> Quantized:
    """Quantizes to `code * scale + offset`, with a scale for each group of each token. Overwrites `x`."""
    max_code = 2**bits - 1
    low = x.min(-2, initial=0)
    high = x.max(-2, initial=0)
    span = 2 * np.maximum(high, -low) if symmetric else high - low
    fields: dict[str, NDArray[Any]] = {"scales": to_float16(np.abs(span) / max_code)}
    if not symmetric:
        fields["zeros"] = np.rint(-_ZERO_POINT_STEPS * low * _reciprocal(span)).astype(np.uint8)

    scales = fields["scales"].astype(np.float32)
    offsets = uniform_offsets(scales, fields.get("zeros"), bits)
    x -= (offsets - scales / 2)[..., None, :]  # the half step makes the cast below round to nearest
    x *= _reciprocal(scales)[..., None, :]
    codes = x.clip(0, max_code, out=x).astype(np.uint8)
    error = float(np.square(scales).sum()) * x.shape[-2] / 12  # rounding has a variance of step**2 / 12
    return codes, fields, error


def quantize_gaussian(x: Floats, bits: int) -> Quantized:
    """Quantizes to `level * scale`, with Gaussian levels and a scale that keeps the norm of each token's group."""
    levels = GAUSSIAN_LEVELS[bits]
    squared_norms = np.square(x).sum(-2)
    rms = np.sqrt(squared_norms / x.shape[-2])
    codes = _nearest_level(x * _reciprocal(rms)[..., None, :], levels)
    scales = np.sqrt(squared_norms / np.square(levels).take(codes).sum(-2))
    error = float(squared_norms.sum()) * GAUSSIAN_ERROR[bits]
    return codes, {"scales": to_float16(scales)}, error


def quantize_codebook(x: Floats, bits: int) -> Quantized:
    """Quantizes to levels that are fitted to each group, over all its tokens."""
    samples = x.reshape(*x.shape[:-2], -1)
    levels = to_float16(_fit_levels(samples, bits)).astype(np.float32)
    codes = _nearest_level(samples, levels)
    error = float(np.square(np.take_along_axis(levels, codes, -1) - samples).sum())
    return codes.reshape(x.shape), {"levels": levels}, error


def pack(codes: NDArray[Any], bits: int) -> NDArray[np.uint32]:
    """Packs codes [..., lines, lanes] along the lines, into words [..., lines / 32, bits, lanes]."""
    lanes = codes.shape[-1]
    blocks = codes.reshape(*codes.shape[:-2], -1, PACKED_CODES, lanes)
    words = np.zeros((bits, *blocks.shape[:-2], lanes), np.uint32)
    for line, (word, shift) in enumerate(code_positions(bits)):
        line_codes = blocks[..., line, :].astype(np.uint32)
        words[word] |= line_codes << shift
        if shift + bits > _WORD_BITS:  # the code straddles two words
            words[word + 1] |= line_codes >> (_WORD_BITS - shift)
    return np.moveaxis(words, 0, -2)


def unpack(words: NDArray[np.uint32]) -> NDArray[np.uint8]:
    """Undoes `pack`."""
    bits, lanes = words.shape[-2:]
    word, shift = np.array(code_positions(bits), np.uint64).T
    next_words = np.roll(words, -1, -2)
    word_pairs = words.astype(np.uint64) | (next_words.astype(np.uint64) << _WORD_BITS)
    codes: NDArray[np.uint8] = ((word_pairs[..., word, :] >> shift[:, None]) & (2**bits - 1)).astype(np.uint8)
    return codes.reshape(*words.shape[:-3], -1, lanes)


def code_positions(bits: int) -> list[tuple[int, int]]:
    """Returns the word and the lowest bit of each of the 32 codes that are packed together.

    Codes follow one another, except at 4 bits. There a word's low nibbles hold four consecutive codes and its high
    nibbles the next four, so that one mask gives a kernel four codes in order.
    """
    if bits != 4:
        return [divmod(line * bits, _WORD_BITS) for line in range(PACKED_CODES)]
    positions = []
    for line in range(PACKED_CODES):
        word, index_in_word = divmod(line, 8)
        nibble, byte = divmod(index_in_word, 4)
        positions.append((word, 8 * byte + 4 * nibble))
    return positions


def _fit_levels(samples: Floats, bits: int) -> Floats:
    """Fits `2**bits` levels to each row of `samples` by Lloyd's method, starting from evenly spaced quantiles."""
    count = samples.shape[-1]
    ordered = np.sort(samples)
    prefix_sums = np.cumsum(np.insert(ordered, 0, 0, axis=-1), axis=-1, dtype=np.float64)
    samples_per_level = count >> bits
    levels = ordered[..., samples_per_level // 2 :: samples_per_level]
    for _ in range(_LLOYD_STEPS):
        # Each level moves to the mean of the samples nearest to it, which are one run of `ordered`.
        midpoints = (levels[..., :-1] + levels[..., 1:]) / 2
        edges = np.insert(midpoints, (0, 2**bits - 1), (-np.inf, np.inf), axis=-1)
        rows = zip(ordered.reshape(-1, count), edges.reshape(-1, 2**bits + 1), strict=True)
        run_ends = np.reshape([row.searchsorted(row_edges) for row, row_edges in rows], edges.shape)
        run_lengths = np.diff(run_ends)
        run_sums = np.diff(np.take_along_axis(prefix_sums, run_ends, -1))
        levels = np.sort(np.where(run_lengths, run_sums / run_lengths.clip(1), levels).astype(np.float32))
    return levels


def _nearest_level(x: Floats, levels: Floats) -> NDArray[np.uint8]:
    """Returns the index of the level nearest to each value. `levels` are sorted."""
    codes = np.zeros(x.shape, np.uint8)
    for midpoint in np.moveaxis(levels[..., :-1] + levels[..., 1:], -1, 0) / 2:
        codes += x > midpoint[..., None]
    return codes


def _reciprocal(x: Floats) -> Floats:
    """Returns 1 / x, or 0 where x is all but 0."""
    return np.divide(1, x, np.zeros_like(x), where=x > 1e-30)
