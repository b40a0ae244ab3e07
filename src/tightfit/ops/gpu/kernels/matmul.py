"""Activations times stored weights of any type, for one matrix or for all of a layer's experts in a launch.

Weights are read as 32-bit words. The codes that have the same place in their words are a plane, which one shift and
one mask turn into floats. The input is prepared by planes too, so nothing is ever interleaved.

A `table` [groups, slices, FIELDS] says where each slice is.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tightfit.ops.gpu_layout import GpuSlice, GpuWeightType

FIELDS = tl.constexpr(7)
_DATA, _SCALES, _OFFSETS, _BIAS, _ROWS, _COLUMN, _SKIPPED = (tl.constexpr(field) for field in range(7))
ABSENT = (0,) * 7


def fields(slice: GpuSlice, first_column: int) -> tuple[int, ...]:
    form, at = slice.form, slice.at
    return at("data"), at("scales"), at("offsets"), at("bias"), form.rows, form.column - first_column, form.skipped


class StoredWeight(NamedTuple):
    """A `GpuWeightType`, as kernels take it."""

    code: str
    """The type of its values or codes."""
    planes: int
    words: int
    """In a row."""
    group: int
    groups: int
    span: int
    offset: str
    zero: float
    """The integer code that stands for 0, once it is unsigned."""

    @classmethod
    def of(cls, kind: GpuWeightType) -> "StoredWeight":
        zero = {"u4": 8, "u8": 128, "i8": 128}.get(kind.type, 0)
        planes = 32 // kind.bits
        return cls(kind.type, planes, kind.columns // planes, kind.group, kind.groups, kind.span, kind.offset, zero)


@triton.jit
def prepare(
    x: tl.tensor, stride: tl.tensor, sources: tl.tensor, order: tl.tensor, out: tl.tensor, PLANES: tl.constexpr,
    WORDS: tl.constexpr, BLOCK: tl.constexpr, FOR_SUBNORMALS: tl.constexpr,
) -> None:  # fmt: skip
    """To [entries, planes, words]. With an `order`, a column meets the input that it names.

    `FOR_SUBNORMALS` scales each plane so that its product with `_subnormal_plane` is 2^-49 times the true one.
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
def _moved(words: tl.tensor, FROM: tl.constexpr, TO: tl.constexpr) -> tl.tensor:
    if TO >= FROM:
        return words << (TO - FROM)
    else:
        return words >> (FROM - TO)


@triton.jit
def _plane(words: tl.tensor, PLANE: tl.constexpr, AS: tl.constexpr) -> tl.tensor:
    """Codes are moved into the bits of a float32, since converting them is four times as slow.

    An integer code comes out as twice `AS.zero` more than its unsigned value.
    """
    if AS.code == "f32":
        values = words.to(tl.float32, bitcast=True)
    elif AS.code == "bf16":
        values = (_moved(words, 16 * PLANE, 16) & -65536).to(tl.float32, bitcast=True)
    elif AS.code == "f16":
        values = (words >> 16 * PLANE).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif AS.code == "u4":
        values = (_moved(words, 4 * PLANE, 19) & 0x00780000 | 0x41800000).to(tl.float32, bitcast=True)
    elif AS.code == "u8":
        values = (_moved(words, 8 * PLANE, 15) & 0x007F8000 | 0x43800000).to(tl.float32, bitcast=True)
    elif AS.code == "i8":
        values = (_moved(words, 8 * PLANE, 15) & 0x007F8000 ^ 0x43C00000).to(tl.float32, bitcast=True)
    elif AS.code == "e4m3":  # the shift to the right copies the sign into the exponent, and the mask clears it there
        values = (_moved(words, 8 * PLANE, 24) >> 4 & -0x78100000).to(tl.float32, bitcast=True) * 2.0**120
    else:
        values = (_moved(words, 4 * PLANE, 28) >> 6 & -0x7E400000).to(tl.float32, bitcast=True) * 2.0**126
    return values


@triton.jit
def _subnormal_plane(words: tl.tensor, PLANE: tl.constexpr, AS: tl.constexpr) -> tl.tensor:
    """Reads unsigned codes as subnormal floats where they lie in their half of a word, which takes only a mask."""
    bits: tl.constexpr = 32 // AS.planes
    if AS.code == "i8":
        words ^= -0x7F7F7F80  # the top bit of each byte
    half = words >> (PLANE * bits // 16 * 16)
    return (half & (((1 << bits) - 1) << (PLANE * bits % 16))).to(tl.float32, bitcast=True)


@triton.jit
def _advanced(table: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Moves a pointer on by `size` bytes."""
    return table + size // (table.dtype.element_ty.primitive_bitwidth // 8)


@triton.jit
def _numbers(table: tl.tensor, place: tl.tensor, index: tl.tensor, mask: tl.tensor = True) -> tl.tensor:
    stored = tl.load(_advanced(table, place) + index, mask, 0)
    if stored.dtype == tl.uint8:
        return (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    else:
        return stored.to(tl.float32)


@triton.jit
def _levels(scales: tl.tensor, line: tl.tensor, rows: tl.tensor, quads: tl.tensor, AS: tl.constexpr) -> tl.tuple:
    """weight = unsigned code * scale + shift, [rows, quads]. A quad is four words, and lies within one group."""
    group = quads[None, :] // ((AS.group + 4 * AS.planes - 1) // (4 * AS.planes))
    index = ((tl.load(line + _SKIPPED).to(tl.int32) + rows) // AS.span * AS.groups)[:, None] + group
    inside = quads[None, :] < AS.words // 4
    scale = _numbers(scales, tl.load(line + _SCALES), index, inside)
    if AS.offset == "bias":
        shift = _numbers(scales, tl.load(line + _OFFSETS), index, inside)
        if AS.code == "i8":
            shift -= AS.zero * scale
    elif AS.offset == "steps":
        shift = (_numbers(scales, tl.load(line + _OFFSETS), index, inside) - AS.zero) * scale
    else:
        shift = -AS.zero * scale
    return scale, shift


@triton.jit
def _by_word(by_quad: tl.tensor) -> tl.tensor:
    rows: tl.constexpr = by_quad.shape[0]
    quads: tl.constexpr = by_quad.shape[1]
    return tl.reshape(tl.broadcast_to(by_quad[:, :, None], (rows, quads, 4)), (rows, 4 * quads))


@triton.jit
def _first_words(memory: tl.tensor, line: tl.tensor, rows: tl.tensor, WORDS: tl.constexpr) -> tl.tensor:
    return memory + tl.multiple_of(tl.load(line + _DATA) // 4, 4) + rows.to(tl.int64)[:, None] * WORDS


@triton.jit(do_not_specialize=["entries", "stride"], do_not_specialize_on_alignment=["targets", "groups", "out"])
def multiply_decode(
    memory: tl.tensor, scales: tl.tensor, bias: tl.tensor, table: tl.tensor, x: tl.tensor, targets: tl.tensor,
    groups: tl.tensor, entries: tl.tensor, out: tl.tensor, stride: tl.tensor, AS: tl.constexpr, ROWS: tl.constexpr,
    STEP: tl.constexpr, starts: tl.tensor = None,
) -> None:  # fmt: skip
    """A program takes one entry through some rows. Those that share rows are neighbours, and so share the cache.

    With `starts`, a group's places in the table count from its entry there.
    """
    entry, first = tl.program_id(0) % entries, tl.program_id(0) // entries * ROWS
    group = tl.load(groups + entry)
    line = table + (group * tl.num_programs(1) + tl.program_id(1)) * FIELDS
    if starts is not None:
        origin = tl.load(starts + group)
        memory += tl.multiple_of(origin // 4, 4)
        if scales is not None:
            scales = _advanced(scales, origin)
        if bias is not None:
            bias = _advanced(bias, origin)
    count = tl.load(line + _ROWS).to(tl.int32)
    if first < count:
        rows = tl.minimum(first + tl.arange(0, ROWS), count - 1)
        weights, inputs = _first_words(memory, line, rows, AS.words), x + entry.to(tl.int64) * (AS.planes * AS.words)
        totals = tl.zeros((ROWS, STEP // 4), tl.float32)  # a thread has four words of each row, with one scale
        for start in range(0, AS.words, STEP):
            word = start + tl.arange(0, STEP)[None, :]
            stored = tl.load(weights + word, word < AS.words, 0)
            if scales is not None:
                scale, shift = _levels(scales, line, rows, start // 4 + tl.arange(0, STEP // 4), AS)
            products, sums = tl.zeros((ROWS, STEP), tl.float32), tl.zeros((1, STEP), tl.float32)
            for plane in tl.static_range(tl.constexpr(AS.planes)):
                values = tl.load(inputs + plane * AS.words + word, word < AS.words, 0)
                if AS.zero > 0:
                    products += _subnormal_plane(stored, plane, AS) * values
                    sums += values * 2.0 ** (plane * (32 // AS.planes) % 16 - 100)
                else:
                    products += _plane(stored, plane, AS) * values
            products = tl.sum(tl.reshape(products, (ROWS, STEP // 4, 4)), 2)
            if AS.zero > 0:
                products = products * 2.0**49 * scale + shift * tl.sum(tl.reshape(sums, (1, STEP // 4, 4)), 2)
            elif scales is not None:
                products *= scale
            totals += products
        found = tl.sum(totals, 1)
        if bias is not None:
            found += _numbers(bias, tl.load(line + _BIAS), rows)
        place = tl.load(targets + entry).to(tl.int64) * stride + tl.load(line + _COLUMN) + first + tl.arange(0, ROWS)
        tl.store(out + place, found, first + tl.arange(0, ROWS) < count)


@triton.jit(do_not_specialize=["count_of_tiles", "stride"], do_not_specialize_on_alignment=["targets", "tiles", "out"])
def multiply_prefill(
    memory: tl.tensor, scales: tl.tensor, bias: tl.tensor, table: tl.tensor, x: tl.tensor, targets: tl.tensor,
    tiles: tl.tensor, count_of_tiles: tl.tensor, out: tl.tensor, stride: tl.tensor, AS: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes a tile of entries through some rows, on the tensor cores, in the type that `x` has."""
    tile, first = tiles + tl.program_id(0) % count_of_tiles * 3, tl.program_id(0) // count_of_tiles * ROWS
    line = table + (tl.load(tile) * tl.num_programs(1) + tl.program_id(1)) * FIELDS
    count, tokens = tl.load(line + _ROWS).to(tl.int32), tl.load(tile + 2)
    if first < count:
        rows, entries = (
            tl.minimum(first + tl.arange(0, ROWS), count - 1),
            tl.load(tile + 1) + tl.minimum(tl.arange(0, TOKENS), tokens - 1),
        )
        weights, inputs = (
            _first_words(memory, line, rows, AS.words),
            x + entries.to(tl.int64)[None, :] * (AS.planes * AS.words),
        )
        found = tl.zeros((ROWS, TOKENS), tl.float32)
        for start in range(0, AS.words, STEP):
            word = start + tl.arange(0, STEP)
            stored = tl.load(weights + word[None, :], word[None, :] < AS.words, 0)
            if scales is not None:
                scale, shift = _levels(scales, line, rows, start // 4 + tl.arange(0, STEP // 4), AS)
                scale, shift = _by_word(scale), _by_word(shift - 2 * AS.zero * scale)
            for plane in tl.static_range(tl.constexpr(AS.planes)):
                values = tl.load(inputs + plane * AS.words + word[:, None], word[:, None] < AS.words, 0)
                decoded = _plane(stored, plane, AS)
                if scales is not None:
                    decoded = decoded * scale + shift
                found = tl.dot(decoded.to(values.dtype), values, found, input_precision="tf32x3")
        if bias is not None:
            found += _numbers(bias, tl.load(line + _BIAS), rows)[:, None]
        column = first + tl.arange(0, ROWS)[:, None]
        place = tl.load(targets + entries).to(tl.int64)[None, :] * stride + tl.load(line + _COLUMN) + column
        tl.store(out + place, found, (column < count) & (tl.arange(0, TOKENS)[None, :] < tokens))
