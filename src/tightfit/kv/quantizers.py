"""From numbers to codes of a few bits, and how the codes are packed. Inputs are [..., groups, group, tokens]."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Fitted = tuple[NDArray[Any], dict[str, NDArray[Any]], float]
"""The codes, what is stored with them, and about their squared error."""

BLOCK = 32
"""Codes that fill a whole number of words at any width."""
_LARGEST_HALF = 65504
_LLOYD_STEPS = 6

# The levels with the least squared error on a unit Gaussian, and that error (Max, 1960).
_UPPER = {
    2: (0.453, 1.510),
    3: (0.245, 0.756, 1.344, 2.152),
    4: (0.128, 0.388, 0.657, 0.942, 1.256, 1.618, 2.069, 2.733),
}
GAUSSIAN = {bits: np.array([*(-x for x in upper[::-1]), *upper], np.float32) for bits, upper in _UPPER.items()}
GAUSSIAN_ERROR = {2: 0.1175, 3: 0.0345, 4: 0.0095}


def halved(x: NDArray[Any]) -> NDArray[np.float16]:
    return x.clip(-_LARGEST_HALF, _LARGEST_HALF).astype(np.float16)


def offsets(scales: NDArray[Any], zeros: NDArray[Any] | None, bits: int) -> Floats:
    """A zero says where 0 lies in the codes' range, in 255ths. Without one, it lies in the middle."""
    steps = np.asarray(127.5 if zeros is None else zeros, np.float32) * np.float32((1 - 2**bits) / 255)
    return np.asarray(scales.astype(np.float32) * steps)


def uniform(x: Floats, bits: int, symmetric: bool) -> Fitted:
    """value = code * scale + offset, for each token's group. It overwrites `x`."""
    top, low, high = 2**bits - 1, x.min(-2, initial=0), x.max(-2, initial=0)
    span = 2 * np.maximum(high, -low) if symmetric else high - low
    stored: dict[str, NDArray[Any]] = {"scales": halved(np.abs(span) / top)}
    if not symmetric:
        stored["zeros"] = np.rint(-255 * low * _inverse(span)).astype(np.uint8)
    scales = stored["scales"].astype(np.float32)
    x -= (offsets(scales, stored.get("zeros"), bits) - scales / 2)[..., None, :]  # so that truncating rounds
    x *= _inverse(scales)[..., None, :]
    return x.clip(0, top, out=x).astype(np.uint8), stored, float(np.square(scales).sum()) * x.shape[-2] / 12


def gaussian(x: Floats, bits: int) -> Fitted:
    """value = level * scale, with the scale that gives each token's group its length back."""
    levels, squares = GAUSSIAN[bits], np.square(x).sum(-2)
    codes = _nearest(x * _inverse(np.sqrt(squares / x.shape[-2]))[..., None, :], levels)
    scales = np.sqrt(squares / np.square(levels).take(codes).sum(-2))
    return codes, {"scales": halved(scales)}, float(squares.sum()) * GAUSSIAN_ERROR[bits]


def codebook(x: Floats, bits: int) -> Fitted:
    """value = level, fitted to each group over all its tokens: by Lloyd's method, from quantiles."""
    flat = x.reshape(*x.shape[:-2], -1)
    ordered, count = np.sort(flat), flat.shape[-1]
    sums = np.cumsum(np.insert(ordered, 0, 0, -1), -1, np.float64)
    levels = ordered[..., count >> bits + 1 :: count >> bits]
    for _ in range(_LLOYD_STEPS):
        edges = np.insert((levels[..., :-1] + levels[..., 1:]) / 2, (0, 2**bits - 1), (-np.inf, np.inf), -1)
        rows = zip(ordered.reshape(-1, count), edges.reshape(-1, 2**bits + 1), strict=True)
        ends = np.reshape([row.searchsorted(between) for row, between in rows], edges.shape)
        members, totals = np.diff(ends), np.diff(np.take_along_axis(sums, ends, -1))
        levels = np.sort(np.where(members, totals / members.clip(1), levels).astype(np.float32))
    levels = halved(levels).astype(np.float32)
    codes = _nearest(flat, levels)
    error = float(np.square(np.take_along_axis(levels, codes, -1) - flat).sum())
    return codes.reshape(x.shape), {"levels": levels}, error


def pack(codes: NDArray[Any], bits: int) -> NDArray[np.uint32]:
    """From [..., lines, lanes] to words [..., lines / 32, bits, lanes]."""
    blocks = codes.reshape(*codes.shape[:-2], -1, BLOCK, codes.shape[-1])
    words = np.zeros((bits, *blocks.shape[:-2], codes.shape[-1]), np.uint32)
    for line, (word, shift) in enumerate(places(bits)):
        block = blocks[..., line, :].astype(np.uint32)
        words[word] |= block << shift
        if shift + bits > 32:
            words[word + 1] |= block >> 32 - shift
    return np.moveaxis(words, 0, -2)


def unpack(words: NDArray[np.uint32]) -> NDArray[np.uint8]:
    bits = words.shape[-2]
    word, shift = np.array(places(bits), np.uint64).T
    pairs = words.astype(np.uint64) | np.roll(words, -1, -2).astype(np.uint64) << 32
    codes: NDArray[np.uint8] = (pairs[..., word, :] >> shift[:, None] & 2**bits - 1).astype(np.uint8)
    return codes.reshape(*words.shape[:-3], -1, words.shape[-1])


def places(bits: int) -> list[tuple[int, int]]:
    """The word and the lowest bit of each line's code. Nibbles go so that one mask leaves four lines, in order."""
    if bits == 4:
        return [(line // 8, line % 4 * 8 + line % 8 // 4 * 4) for line in range(BLOCK)]
    return [divmod(line * bits, 32) for line in range(BLOCK)]


def _nearest(x: Floats, levels: Floats) -> NDArray[np.uint8]:
    codes = np.zeros(x.shape, np.uint8)
    for edge in np.moveaxis(levels[..., :-1] + levels[..., 1:], -1, 0) / 2:
        codes += x > edge[..., None]
    return codes


def _inverse(x: Floats) -> Floats:
    return np.divide(1, x, np.zeros_like(x), where=x > 1e-30)
