"""Encodes float32 weights in GGUF's types, by GPTQ or round-to-nearest. No result depends on threads or batching."""

from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tightfit.ops import _native
from tightfit.ops._native import BlockCode, Codebook, EncodingSearch, GridIndex, Rows, Type
from tightfit.ops.block_encoding.grid_index import grid_index
from tightfit.ops.block_encoding.packing import BlockFields, Bytes
from tightfit.ops.block_encoding.searches import SEARCHES
from tightfit.ops.block_encoding.types import BLOCK_TYPES
from tightfit.ops.linalg import Floats, LinearAlgebra, blocks

__all__ = ["ENCODABLE_TYPES", "BlockShape", "encode_blocks", "encoding_bytes"]

_FLOAT_TYPES = ("F32", "F16", "BF16")
_LARGEST_F16 = 65504
_LARGEST_BF16 = float.fromhex("0x1.fep127")
_SIGN_RUN = 8
_WEIGHTS_PACKED_AT_ONCE = 2**17


class BlockShape(NamedTuple):
    """The size of a type's block, and what the type asks of the order of the columns."""

    block_weights: int
    block_bytes: int
    nested: tuple[int, ...]
    """The lengths of the aligned runs of columns that `order` must keep together, the longest first."""


def _shape(type: str) -> BlockShape:
    weights, size = _native.block_size(Type[type.lower()])
    if type in _FLOAT_TYPES:
        return BlockShape(weights, size, nested=(1,))
    block_type = BLOCK_TYPES[type]
    runs = {weights, block_type.group, block_type.entry, _SIGN_RUN if block_type.even_signs else 1}
    return BlockShape(weights, size, nested=tuple(sorted(runs - {1}, reverse=True)))


ENCODABLE_TYPES: Mapping[str, BlockShape] = {type: _shape(type) for type in (*_FLOAT_TYPES, *BLOCK_TYPES)}


def encoding_bytes(columns: int, type: str) -> int:
    """Returns each thread's scratch. Besides that, `encode_blocks` takes up to 5 bytes a weight.

    The first use of an I-quant of 2 or 3 bits also imports `gguf`, and keeps an index of about 200 kB.
    """
    return 0 if type in _FLOAT_TYPES else _native.encoding_bytes(columns)


def encode_blocks(
    algebra: LinearAlgebra,
    weights: Floats,
    type: str,
    *,
    factor: Floats | None = None,
    order: NDArray[np.int32] | None = None,
    thorough: bool = True,
) -> Bytes | None:
    """Returns each row's bytes, and overwrites `weights` with their errors. Returns None if a weight is not finite.

    Given the `factor` of a Hessian whose columns are in `order`, this is GPTQ; floats have too little error to need it.
    Unless `thorough`, few scales are tried. A weight beyond the type's range becomes the nearest that the type holds.
    """
    if type in _FLOAT_TYPES:
        return _encode_floats(weights, type)
    rows, columns = weights.shape
    block_weights, block_bytes, _ = ENCODABLE_TYPES[type]
    block_type = BLOCK_TYPES[type]
    count = weights.size // block_weights
    codes = np.empty((count, block_weights), np.uint16)
    multipliers = np.empty((count, block_weights // block_type.group, 2), np.float32)
    block_scales = np.empty((count, 2), np.float32)
    code, grid, search = _encoder(type, thorough=thorough)
    finite = algebra.machine.encode_blocks(
        code=code,
        grid=grid,
        search=search,
        weights=Rows(weights),
        factor=None if factor is None else Rows(factor),
        order=np.arange(columns, dtype=np.int32) if order is None else order,
        codes=codes,
        multipliers=multipliers,
        block_scales=block_scales,
    )
    if not finite:
        return None

    packed = np.empty((count, block_bytes), np.uint8)
    for part in blocks(count, _WEIGHTS_PACKED_AT_ONCE // block_weights):
        integers = multipliers[part].astype(np.int8).view(np.uint8)
        fields = BlockFields(
            codes=codes[part],
            scale=block_scales[part, :1].astype(np.float16),
            minimum=block_scales[part, 1:].astype(np.float16),
            scale_multipliers=integers[:, :, 0],
            minimum_multipliers=integers[:, :, 1],
        )
        np.concatenate([field.view(np.uint8) for field in block_type.pack(fields)], axis=1, out=packed[part])
    return packed.reshape(rows, columns // block_weights * block_bytes)


@cache
def _encoder(type: str, *, thorough: bool) -> tuple[BlockCode, GridIndex | None, EncodingSearch]:
    block_type = BLOCK_TYPES[type]
    code = BlockCode(
        block=ENCODABLE_TYPES[type].block_weights,
        group=block_type.group,
        codebook=block_type.codebook,
        lowest=block_type.values[0],
        highest=block_type.values[1],
        has_offset=block_type.has_offset,
        lowest_multiplier=block_type.multipliers[0],
        highest_multiplier=block_type.multipliers[1],
        unit=block_type.unit,
        half=block_type.half,
    )
    grid = grid_index(type, even_signs=block_type.even_signs) if block_type.codebook == Codebook.grid else None
    search = SEARCHES[type] if thorough else SEARCHES[type].quick()
    return code, grid, search.native()


def _encode_floats(weights: Floats, type: str) -> Bytes | None:
    rows, columns = weights.shape
    packed = np.empty((rows, columns * ENCODABLE_TYPES[type].block_bytes), np.uint8)
    for part in blocks(rows, 1 + _WEIGHTS_PACKED_AT_ONCE // (4 * columns)):
        values = weights[part]
        if not np.isfinite(values).all():
            return None
        if type == "BF16":  # numpy has no such type
            bits = values.clip(-_LARGEST_BF16, _LARGEST_BF16).view(np.uint32)
            halves = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
            packed[part] = halves.view(np.uint8)
            values -= (halves.astype(np.uint32) << 16).view(np.float32)
        else:
            stored = values if type == "F32" else values.clip(-_LARGEST_F16, _LARGEST_F16).astype(np.float16)
            packed[part] = stored.view(np.uint8)
            values -= stored
    return packed
