"""Orthonormal bases, [dim, width], on which a page's tokens are written."""

from functools import cache

import numpy as np

from tightfit.kv.quantizers import Floats


@cache
def hadamard(dim: int, block: int) -> Floats:
    """Walsh-Hadamard transforms of consecutive blocks, the last one padded.

    Fixed, patternless signs come first. Without them a constant row would land on one axis.
    """
    axes = np.arange(-(-dim // block) * block)
    rows = axes[:dim, None]
    flips = np.bitwise_count(rows & axes & block - 1) + ((rows + 1) ** 3 * 2654435761 >> 19)
    return np.where(rows // block == axes // block, (1 - flips % 2 * 2) / np.sqrt(block), 0).astype(np.float32)


@cache
def cosines(dim: int) -> Floats:
    """The DCT-II, from its lowest frequency."""
    waves = np.cos(np.pi / dim * np.outer(np.arange(dim) + 0.5, np.arange(dim)))
    return np.asarray(waves / np.linalg.norm(waves, axis=0), np.float32)


def principal(x: Floats, rank: int) -> Floats:
    """The directions along which `x` [..., dim, tokens] varies most."""
    return np.linalg.svd(np.nan_to_num(x), full_matrices=rank > x.shape[-1]).U[..., :rank]
