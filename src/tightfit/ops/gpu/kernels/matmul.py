"""Triton matmul kernels on stored weights of any type, for one matrix or for all of a layer's experts in one launch.

Weights are read as 32-bit words. The codes that have the same position in their words form a plane, which one shift and
one mask convert to floats. The input is prepared by planes too, so nothing is ever interleaved. GGUF's blocks
are widened to words of bytes as they are loaded: see gguf_blocks.py.

A `table` [groups, slices, FIELDS] says where each slice is. An entry, as in `RowEntries`, is one input row with its
group and its output row.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tightfit.formats.gguf import BLOCK_TYPES
from tightfit.ops.gpu.kernels.gguf_blocks import BLOCK_LOADERS
from tightfit.ops.gpu_layout import GpuSlice, GpuWeightType

FIELDS = tl.constexpr(7)
_DATA, _SCALES, _OFFSETS, _BIAS, _ROWS, _COLUMN, _SKIPPED = (tl.constexpr(field) for field in range(7))
EMPTY_ENTRY = (0,) * 7

_WORD_TYPES = {"f32", "f16", "bf16", "u4", "u8", "i8", "e4m3", "e2m1"}
_QUAD_BYTES = 16


def supports(weight_type: GpuWeightType) -> bool:
    """Returns whether the kernels can multiply by a weight of this type."""
    if weight_type.global_role or weight_type.scale_type == "e4m3":
        return False
    if weight_type.type in _WORD_TYPES:
        return weight_type.row_bytes % _QUAD_BYTES == 0
    return weight_type.type in BLOCK_LOADERS


def table_entry(slice: GpuSlice, first_column: int) -> tuple[int, ...]:
    """Returns a slice's FIELDS integers in a table, for an output that begins at `first_column`."""
    layout = slice.layout
    return (
        slice.offset_of("data"),
        slice.offset_of("scales"),
        slice.offset_of("offsets"),
        slice.offset_of("bias"),
        layout.rows,
        layout.column - first_column,
        layout.skipped,
    )


class WeightTypeConstexpr(NamedTuple):
    """A `GpuWeightType` as a constexpr, which the kernels are compiled for."""

    code: str
    """The type of its values or codes."""
    planes: int
    """The values or codes in a word."""
    words: int
    """The words in a row."""
    group: int
    groups: int
    span: int
    offset: str
    zero: float
    """The integer code that stands for 0, once it is unsigned."""
    scaled: bool
    """Whether it has scales, in a table or in its blocks."""
    block_quads: int
    """For a GGUF type, the quads that a block is widened to. Otherwise 0."""
    block_bytes: int

    @classmethod
    def of(cls, weight_type: GpuWeightType) -> "WeightTypeConstexpr":
        block = BLOCK_TYPES.get(weight_type.type)
        code = "u8" if block else weight_type.type
        zero = {"u4": 8, "u8": 128, "i8": 128}.get(code, 0)
        planes = 32 // weight_type.bits
        return cls(
            code=code,
            planes=planes,
            words=weight_type.columns // planes,
            group=weight_type.group,
            groups=weight_type.groups,
            span=weight_type.span,
            offset=weight_type.offset,
            zero=zero,
            scaled=bool(block or weight_type.scale_type),
            block_quads=block.weights // _QUAD_BYTES if block else 0,
            block_bytes=block.bytes if block else 0,
        )


@triton.jit
def prepare(
    x: tl.tensor,
    stride: tl.tensor,
    sources: tl.tensor,
    order: tl.tensor,
    out: tl.tensor,
    PLANES: tl.constexpr,
    WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
    FOR_SUBNORMALS: tl.constexpr,
) -> None:
    """Gathers the input rows `sources` into `out` [entries, planes, words].

    With an `order`, each stored column takes the input column that it names. `FOR_SUBNORMALS` scales each plane so that
    multiplying it by `_subnormal_plane` gives 2^-49 times the true result.
    """
    entry, word = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    plane = tl.arange(0, PLANES)[None, :]
    column = word * PLANES + plane
    if order is not None:
        column = tl.load(order + column, word < WORDS, 0)
    values = tl.load(x + tl.load(sources + entry).to(tl.int64) * stride + column, word < WORDS)
    if FOR_SUBNORMALS:
        values *= ((127 + 100 - plane * (32 // PLANES) % 16) << 23).to(tl.float32, bitcast=True)
    tl.store(out + (entry * PLANES + plane) * WORDS + word, values, word < WORDS)


@triton.jit
def _move_bits(words: tl.tensor, FROM: tl.constexpr, TO: tl.constexpr) -> tl.tensor:
    """Shifts words so that bit FROM lands on bit TO."""
    if TO >= FROM:
        return words << (TO - FROM)
    else:
        return words >> (FROM - TO)


@triton.jit
def _decode_plane(words: tl.tensor, PLANE: tl.constexpr, STORED: tl.constexpr) -> tl.tensor:
    """Returns one plane of `words` as float32.

    Codes are moved into the bits of a float32, since converting them is four times as slow. An integer code comes out
    as its unsigned value plus 2 * `STORED.zero`.
    """
    if STORED.code == "f32":
        values = words.to(tl.float32, bitcast=True)
    elif STORED.code == "bf16":
        values = (_move_bits(words, 16 * PLANE, 16) & -65536).to(tl.float32, bitcast=True)
    elif STORED.code == "f16":
        values = (words >> 16 * PLANE).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif STORED.code == "u4":
        values = (_move_bits(words, 4 * PLANE, 19) & 0x00780000 | 0x41800000).to(tl.float32, bitcast=True)
    elif STORED.code == "u8":
        values = (_move_bits(words, 8 * PLANE, 15) & 0x007F8000 | 0x43800000).to(tl.float32, bitcast=True)
    elif STORED.code == "i8":
        values = (_move_bits(words, 8 * PLANE, 15) & 0x007F8000 ^ 0x43C00000).to(tl.float32, bitcast=True)
    elif (
        STORED.code == "e4m3"
    ):  # the shift to the right copies the sign into the exponent, and the mask clears it there
        values = (_move_bits(words, 8 * PLANE, 24) >> 4 & -0x78100000).to(tl.float32, bitcast=True) * 2.0**120
    else:
        values = (_move_bits(words, 4 * PLANE, 28) >> 6 & -0x7E400000).to(tl.float32, bitcast=True) * 2.0**126
    return values


@triton.jit
def _subnormal_plane(words: tl.tensor, PLANE: tl.constexpr, STORED: tl.constexpr) -> tl.tensor:
    """Returns one plane's unsigned codes as subnormal floats.

    They stay where they are in their half of a word, so this takes only a mask.
    """
    bits: tl.constexpr = 32 // STORED.planes
    if STORED.code == "i8":
        words ^= -0x7F7F7F80  # the top bit of each byte
    half = words >> (PLANE * bits // 16 * 16)
    return (half & (((1 << bits) - 1) << (PLANE * bits % 16))).to(tl.float32, bitcast=True)


@triton.jit
def _advance_bytes(table: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Returns a pointer that is `size` bytes further on."""
    return table + size // (table.dtype.element_ty.primitive_bitwidth // 8)


@triton.jit
def _load_floats(table: tl.tensor, address: tl.tensor, index: tl.tensor, mask: tl.tensor = True) -> tl.tensor:
    """Loads scales, offsets or biases as float32, from a table at the byte `address`. A uint8 table is e8m0."""
    stored = tl.load(_advance_bytes(table, address) + index, mask, 0)
    if stored.dtype == tl.uint8:
        return (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    else:
        return stored.to(tl.float32)


@triton.jit
def _load_scale_and_shift(
    scales: tl.tensor, slice_entry: tl.tensor, rows: tl.tensor, quads: tl.tensor, STORED: tl.constexpr
) -> tl.tuple:
    """Returns (scale, shift) [rows, quads], such that weight = unsigned code * scale + shift.

    A quad is four words, and lies within one quantization group.
    """
    group = quads[None, :] // ((STORED.group + 4 * STORED.planes - 1) // (4 * STORED.planes))
    index = ((tl.load(slice_entry + _SKIPPED).to(tl.int32) + rows) // STORED.span * STORED.groups)[:, None] + group
    inside = quads[None, :] < STORED.words // 4
    scale = _load_floats(scales, tl.load(slice_entry + _SCALES), index, inside)
    if STORED.offset == "bias":
        shift = _load_floats(scales, tl.load(slice_entry + _OFFSETS), index, inside)
        if STORED.code == "i8":
            shift -= STORED.zero * scale
    elif STORED.offset == "steps":
        shift = (_load_floats(scales, tl.load(slice_entry + _OFFSETS), index, inside) - STORED.zero) * scale
    else:
        shift = -STORED.zero * scale
    return scale, shift


@triton.jit
def _by_word(by_quad: tl.tensor) -> tl.tensor:
    """Repeats each value of [rows, quads] for the four words of its quad."""
    rows: tl.constexpr = by_quad.shape[0]
    quads: tl.constexpr = by_quad.shape[1]
    return tl.reshape(tl.broadcast_to(by_quad[:, :, None], (rows, quads, 4)), (rows, 4 * quads))


@triton.jit
def _row_pointers(memory: tl.tensor, slice_entry: tl.tensor, rows: tl.tensor, STORED: tl.constexpr) -> tl.tensor:
    """Returns the address of each row's first word, or of its first byte if it is made of blocks, as [rows, 1]."""
    data = tl.load(slice_entry + _DATA)
    wide_rows = rows.to(tl.int64)[:, None]
    if STORED.block_quads > 0:
        row_bytes: tl.constexpr = STORED.words // 4 // STORED.block_quads * STORED.block_bytes
        pointers = memory.to(tl.pointer_type(tl.uint8)) + data + wide_rows * row_bytes
    else:
        pointers = memory + tl.multiple_of(data // 4, 4) + wide_rows * STORED.words
    return pointers


@triton.jit
def _load_step(
    weights: tl.tensor,
    scales: tl.tensor,
    slice_entry: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    STORED: tl.constexpr,
    LOAD_BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tuple:
    """Returns STEP words of each row from the word `start` on, with each quad's scale and shift if it is `scaled`.

    What it returns for the words past a row's end is finite, and is multiplied by inputs of 0.
    """
    quads = start // 4 + tl.arange(0, STEP // 4)
    if STORED.block_quads > 0:
        inside = tl.minimum(quads, STORED.words // 4 - 1)[None, :]
        blocks = weights + inside // STORED.block_quads * STORED.block_bytes
        quad_in_block = tl.broadcast_to(inside % STORED.block_quads, blocks.shape)
        # The loader gets one axis. Given two, Triton 3.6 spreads a warp over the rows, and not along a row.
        by_quad, flat_scale, flat_shift = LOAD_BLOCK(tl.ravel(blocks), tl.ravel(quad_in_block))
        stored = tl.reshape(by_quad, (rows.shape[0], STEP))
        scale = tl.reshape(flat_scale, blocks.shape)
        shift = tl.reshape(flat_shift, blocks.shape)
    else:
        word = start + tl.arange(0, STEP)[None, :]
        stored = tl.load(weights + word, word < STORED.words, 0)
        if STORED.scaled:
            scale, shift = _load_scale_and_shift(scales, slice_entry, rows, quads, STORED)
        else:
            scale, shift = 1.0, 0.0
    return stored, scale, shift


@triton.jit(do_not_specialize=["entries", "stride"], do_not_specialize_on_alignment=["targets", "groups", "out"])
def matmul_decode(
    memory: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    table: tl.tensor,
    x: tl.tensor,
    targets: tl.tensor,
    groups: tl.tensor,
    entries: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    STORED: tl.constexpr,
    LOAD_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    starts: tl.tensor = None,
) -> None:
    """The matmul for decode. A program multiplies one entry by ROWS rows of one slice.

    Programs that read the same rows are neighbours, and so share the cache. With `starts`, a group's offsets in the
    table count from its value there. LOAD_BLOCK is a GGUF type's entry in `BLOCK_LOADERS`, and otherwise None.
    """
    entry, first = tl.program_id(0) % entries, tl.program_id(0) // entries * ROWS
    group = tl.load(groups + entry)
    slice_entry = table + (group * tl.num_programs(1) + tl.program_id(1)) * FIELDS
    if starts is not None:
        origin = tl.load(starts + group)
        memory += tl.multiple_of(origin // 4, 4)
        if scales is not None:
            scales = _advance_bytes(scales, origin)
        if bias is not None:
            bias = _advance_bytes(bias, origin)
    count = tl.load(slice_entry + _ROWS).to(tl.int32)
    if first < count:
        rows = tl.minimum(first + tl.arange(0, ROWS), count - 1)
        weights, inputs = (
            _row_pointers(memory, slice_entry, rows, STORED),
            x + entry.to(tl.int64) * (STORED.planes * STORED.words),
        )
        totals = tl.zeros((ROWS, STEP // 4), tl.float32)  # a thread has four words of each row, with one scale
        for start in range(0, STORED.words, STEP):
            word = start + tl.arange(0, STEP)[None, :]
            stored, scale, shift = _load_step(weights, scales, slice_entry, rows, start, STORED, LOAD_BLOCK, STEP)
            dots, sums = tl.zeros((ROWS, STEP), tl.float32), tl.zeros((1, STEP), tl.float32)
            for plane in tl.static_range(tl.constexpr(STORED.planes)):
                values = tl.load(inputs + plane * STORED.words + word, word < STORED.words, 0)
                if STORED.zero > 0:
                    dots += _subnormal_plane(stored, plane, STORED) * values
                    sums += values * 2.0 ** (plane * (32 // STORED.planes) % 16 - 100)
                else:
                    dots += _decode_plane(stored, plane, STORED) * values
            dots = tl.sum(tl.reshape(dots, (ROWS, STEP // 4, 4)), 2)
            if STORED.zero > 0:
                dots = dots * 2.0**49 * scale + shift * tl.sum(tl.reshape(sums, (1, STEP // 4, 4)), 2)
            elif STORED.scaled:
                dots *= scale
            totals += dots
        result = tl.sum(totals, 1)
        if bias is not None:
            result += _load_floats(bias, tl.load(slice_entry + _BIAS), rows)
        address = (
            tl.load(targets + entry).to(tl.int64) * stride + tl.load(slice_entry + _COLUMN) + first + tl.arange(0, ROWS)
        )
        tl.store(out + address, result, first + tl.arange(0, ROWS) < count)


@triton.jit(do_not_specialize=["tile_count", "stride"], do_not_specialize_on_alignment=["targets", "tiles", "out"])
def matmul_prefill(
    memory: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    table: tl.tensor,
    x: tl.tensor,
    targets: tl.tensor,
    tiles: tl.tensor,
    tile_count: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    STORED: tl.constexpr,
    LOAD_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """The matmul for prefill. A program multiplies a tile of entries by ROWS rows of one slice.

    It runs on the tensor cores, in the type that `x` has.
    """
    tile, first = tiles + tl.program_id(0) % tile_count * 3, tl.program_id(0) // tile_count * ROWS
    slice_entry = table + (tl.load(tile) * tl.num_programs(1) + tl.program_id(1)) * FIELDS
    count, tokens = tl.load(slice_entry + _ROWS).to(tl.int32), tl.load(tile + 2)
    if first < count:
        rows, entries = (
            tl.minimum(first + tl.arange(0, ROWS), count - 1),
            tl.load(tile + 1) + tl.minimum(tl.arange(0, TOKENS), tokens - 1),
        )
        weights, inputs = (
            _row_pointers(memory, slice_entry, rows, STORED),
            x + entries.to(tl.int64)[None, :] * (STORED.planes * STORED.words),
        )
        result = tl.zeros((ROWS, TOKENS), tl.float32)
        for start in range(0, STORED.words, STEP):
            word = start + tl.arange(0, STEP)
            stored, scale, shift = _load_step(weights, scales, slice_entry, rows, start, STORED, LOAD_BLOCK, STEP)
            if STORED.scaled:
                scale, shift = _by_word(scale), _by_word(shift - 2 * STORED.zero * scale)
            for plane in tl.static_range(tl.constexpr(STORED.planes)):
                values = tl.load(inputs + plane * STORED.words + word[:, None], word[:, None] < STORED.words, 0)
                decoded = _decode_plane(stored, plane, STORED)
                if STORED.scaled:
                    decoded = decoded * scale + shift
                result = tl.dot(decoded.to(values.dtype), values, result, input_precision="tf32x3")
        if bias is not None:
            result += _load_floats(bias, tl.load(slice_entry + _BIAS), rows)[:, None]
        column = first + tl.arange(0, ROWS)[:, None]
        address = tl.load(targets + entries).to(tl.int64)[None, :] * stride + tl.load(slice_entry + _COLUMN) + column
        tl.store(out + address, result, (column < count) & (tl.arange(0, TOKENS)[None, :] < tokens))
