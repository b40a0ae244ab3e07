"""The orthonormal bases that codecs rotate or project a page's tokens onto. Each is [dim, width]."""

from functools import cache

import numpy as np

from tightfit.kv.quantizers import Floats

_HASH_MULTIPLIER = 2654435761  # Knuth's multiplicative hash
_HASH_SHIFT = 19


@cache
def hadamard(dim: int, block: int) -> Floats:
    """Returns a block-diagonal Walsh-Hadamard basis. Its width is `dim` rounded up to a whole number of blocks.

    Each row is multiplied by a fixed pseudo-random sign. Without the signs, a constant vector would land on one axis.
    """
    columns = np.arange(-(-dim // block) * block)
    rows = columns[:dim, None]
    hadamard_flips = np.bitwise_count(rows & columns & (block - 1))
    random_flips = ((rows + 1) ** 3 * _HASH_MULTIPLIER) >> _HASH_SHIFT
    signs = 1 - (hadamard_flips + random_flips) % 2 * 2
    same_block = rows // block == columns // block
    return np.where(same_block, signs / np.sqrt(block), 0).astype(np.float32)


@cache
def dct(dim: int) -> Floats:
    """Returns the DCT-II basis, lowest frequency first."""
    waves = np.cos(np.pi / dim * np.outer(np.arange(dim) + 0.5, np.arange(dim)))
    return np.asarray(waves / np.linalg.norm(waves, axis=0), np.float32)


def principal_components(x: Floats, rank: int) -> Floats:
    """Returns the `rank` directions along which `x` [..., dim, tokens] varies most."""
    return np.linalg.svd(np.nan_to_num(x), full_matrices=rank > x.shape[-1]).U[..., :rank]
