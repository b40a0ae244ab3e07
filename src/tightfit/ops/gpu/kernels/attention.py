"""Triton kernels for paged attention, which read exact and evenly quantized KV pages in place.

`block_tables` has each sequence's block table, as in `GpuPages`, one after another. A token is three integers: its row,
its position, and where its sequence starts in `block_tables`. A block of queries is five: those of its first token, and
the begin and end of its range of queries. Queries count through rows, and within a row through the heads that share a
KV head.

`shift` is added to every position, so that a captured step can be replayed for later tokens.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tightfit.ops._native import PAGE_TOKENS, Heads

PAGE = tl.constexpr(PAGE_TOKENS)


class AttentionShape(NamedTuple):
    """`Heads` as a constexpr, which the kernels are compiled for."""

    queries: int
    kv: int
    dim: int
    value_dim: int
    latent: int
    window: int
    pairs: int
    adjacent: bool
    gated: bool
    query_stride: int
    inputs: int
    softcap: float
    query_growth: float
    growth_period: int

    @classmethod
    def of(cls, heads: Heads) -> "AttentionShape":
        return cls(
            queries=heads.queries,
            kv=heads.kv,
            dim=heads.dim,
            value_dim=heads.latent or heads.dim,
            latent=heads.latent,
            window=heads.window,
            pairs=len(heads.frequencies),
            adjacent=heads.adjacent,
            gated=heads.gated,
            query_stride=2 * heads.dim if heads.gated else heads.dim,
            inputs=heads.inputs,
            softcap=heads.softcap,
            query_growth=heads.query_growth,
            growth_period=heads.growth_period,
        )


@triton.jit
def _to_float16(values: tl.tensor) -> tl.tensor:
    """Converts to float16, and saturates at its largest value."""
    return tl.minimum(tl.maximum(values, -65504.0), 65504.0).to(tl.float16)


@triton.jit(do_not_specialize_on_alignment=["tokens", "block_tables"])
def rotate_and_append(
    qkv: tl.tensor,
    tokens: tl.tensor,
    block_tables: tl.tensor,
    shift: tl.tensor,
    frequencies: tl.tensor,
    amplitude: tl.tensor,
    pool: tl.tensor,
    HEADS: tl.constexpr,
    RECORD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Applies RoPE to the queries in place, and writes the rotated keys and the values to their exact pages.

    A program takes one query head or one KV head of one token. RECORD is the bytes of one head's page.
    """
    token, head, at = tokens + tl.program_id(0) * 3, tl.program_id(1), tl.arange(0, BLOCK)
    row, position = qkv + tl.load(token).to(tl.int64) * HEADS.inputs, tl.load(token + 1) + tl.load(shift)
    pointer = row + head * HEADS.dim + tl.minimum(head, HEADS.queries) * (HEADS.query_stride - HEADS.dim)
    rotating = (at >= HEADS.latent) & (at < HEADS.latent + 2 * HEADS.pairs)
    if HEADS.adjacent or HEADS.pairs == 0:
        pair, second, partner_distance = (at - HEADS.latent) // 2, (at - HEADS.latent) % 2 == 1, 1
    else:
        pair, second, partner_distance = (
            (at - HEADS.latent) % HEADS.pairs,
            at - HEADS.latent >= HEADS.pairs,
            HEADS.pairs,
        )
    values, partners = (
        tl.load(pointer + at, at < HEADS.dim, 0),
        tl.load(pointer + tl.where(second, at - partner_distance, at + partner_distance), rotating, 0),
    )
    angle = position.to(tl.float32) * tl.load(frequencies + pair, rotating, 0)
    rotated = (values * tl.cos(angle) + tl.where(second, partners, -partners) * tl.sin(angle)) * amplitude
    values = tl.where(rotating, rotated, values)
    tl.debug_barrier()
    if head < HEADS.queries:
        if HEADS.query_growth != 0:
            values *= 1 + HEADS.query_growth * tl.log(1 + (position // HEADS.growth_period).to(tl.float32))
        tl.store(pointer + at, values, at < HEADS.dim)
    else:
        slot = tl.load(block_tables + tl.load(token + 2) + position // PAGE).to(tl.int64) // 2
        record = (pool + (slot * HEADS.kv + head - HEADS.queries) * RECORD).to(tl.pointer_type(tl.float16))
        tl.store(record + at * PAGE + position % PAGE, _to_float16(values), at < HEADS.dim)
        if HEADS.latent == 0:
            value = _to_float16(tl.load(pointer + HEADS.kv * HEADS.dim + at, at < HEADS.dim, 0))
            tl.store(
                record + HEADS.dim * PAGE + position % PAGE * ((HEADS.dim + 15) // 16 * 16) + at, value, at < HEADS.dim
            )


@triton.jit
def _load_kv(
    record: tl.tensor,
    dims: tl.tensor,
    tokens: tl.tensor,
    mask: tl.tensor,
    FORMAT: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tensor:
    """Loads keys or values as float16, without their mean, in the shape that `dims` and `tokens` broadcast to."""
    if KEYS:
        line, lane, lanes = dims, tokens, PAGE
    else:
        line, lane, lanes = tokens, dims, FORMAT.width
    if FORMAT.bits == 16:
        return tl.load((record + FORMAT.codes).to(tl.pointer_type(tl.float16)) + line * lanes + lane, mask, 0)
    else:
        bit = line // 8 * 32 + line % 4 * 8 + line % 8 // 4 * 4 if FORMAT.bits == 4 else line * FORMAT.bits
        word, bit = (
            (record + FORMAT.codes).to(tl.pointer_type(tl.uint32)) + bit // 32 * lanes + lane,
            (bit % 32).to(tl.uint32),
        )
        codes, max_code = tl.load(word, mask, 0) >> bit, (1 << FORMAT.bits) - 1
        if FORMAT.bits == 3:
            codes |= tl.load(word + lanes, mask & (bit > 29), 0) << (31 - bit) << 1
        group = dims // FORMAT.group * PAGE + tokens
        scales = tl.load((record + FORMAT.scales).to(tl.pointer_type(tl.float16)) + group, mask, 0).to(tl.float32)
        zeros = tl.load(record + FORMAT.zeros + group, mask, 0).to(tl.float32) if FORMAT.zeros >= 0 else 127.5
        return (((codes & max_code).to(tl.float32) - zeros * (max_code / 255)) * scales).to(tl.float16)


@triton.jit
def _load_mean(record: tl.tensor, dims: tl.tensor, mask: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    return tl.load((record + FORMAT.mean).to(tl.pointer_type(tl.float16)) + dims, mask, 0).to(tl.float32)


@triton.jit
def _attend_to_page(
    record: tl.tensor,
    queries: tl.tensor,
    scale: tl.tensor,
    visible: tl.tensor,
    written: tl.tensor,
    dims: tl.tensor,
    max_score: tl.tensor,
    total: tl.tensor,
    sums: tl.tensor,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    DIMS: tl.constexpr,
) -> tl.tuple:
    """Adds one page to an online softmax, and returns the new (max_score, total, sums).

    Slots that have not been `written` may hold anything. Their scores are masked, and their values are not read.
    """
    tokens, scores = tl.arange(0, PAGE), tl.zeros(visible.shape, tl.float32)
    for first in range(0, HEADS.dim, DIMS):
        at = first + tl.arange(0, DIMS)
        query = tl.load(queries[:, None] + at[None, :], at[None, :] < HEADS.dim, 0) * scale
        keys = _load_kv(record, at[:, None], tokens[None, :], at[:, None] < HEADS.dim, KEYS, True)
        scores = tl.dot(_to_float16(query), keys, scores)
        if KEYS.mean >= 0:
            scores += tl.sum(query * _load_mean(record, at, at < HEADS.dim, KEYS)[None, :], 1)[:, None]
    if HEADS.softcap != 0:  # by tanh(x) = 2 sigmoid(2x) - 1
        scores = HEADS.softcap * (2 * tl.sigmoid(scores * (2 / HEADS.softcap)) - 1)
    scores = tl.where(visible, scores, -float("inf"))
    new_max = tl.maximum(max_score, tl.max(scores, 1))
    weights, rescale = tl.exp(scores - new_max[:, None]), tl.exp(max_score - new_max)
    mask, page_total = written[:, None] & (dims[None, :] < HEADS.value_dim), tl.sum(weights, 1)
    sums *= rescale[:, None]
    if HEADS.latent > 0:
        values = _load_kv(record, dims[None, :], tokens[:, None], mask, KEYS, True)
        if KEYS.mean >= 0:
            sums += page_total[:, None] * _load_mean(record, dims, dims < HEADS.value_dim, KEYS)[None, :]
    else:
        values = _load_kv(record, dims[None, :], tokens[:, None], mask, VALUES, False)
    return new_max, total * rescale + page_total, tl.dot(weights.to(tl.float16), values, sums)


@triton.jit
def _write_output(
    qkv: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    heads: tl.tensor,
    dims: tl.tensor,
    mask: tl.tensor,
    max_score: tl.tensor,
    total: tl.tensor,
    sums: tl.tensor,
    HEADS: tl.constexpr,
) -> None:
    """Normalizes the sums, with any attention sinks, applies any output gate, and stores the result."""
    if sinks is not None:
        total += tl.exp(tl.load(sinks + heads) - max_score)
    result = sums / total
    if HEADS.gated:
        result *= tl.sigmoid(
            tl.load(qkv + rows * HEADS.inputs + heads * HEADS.query_stride + HEADS.dim + dims, mask, 0)
        )
    tl.store(out + (rows * HEADS.queries + heads) * HEADS.value_dim + dims, result, mask)


@triton.jit
def _partial_pointer(
    partials: tl.tensor,
    block: tl.tensor,
    head: tl.tensor,
    query: tl.tensor,
    split: tl.tensor,
    HEADS: tl.constexpr,
    QUERIES: tl.constexpr,
    SPLITS: tl.constexpr,
) -> tl.tensor:
    """Returns the address of a split's result for one query: its sums, then its maximum score, then its total."""
    block_queries = min(QUERIES, HEADS.queries // HEADS.kv)
    return partials + (((block * HEADS.kv + head) * block_queries + query) * SPLITS + split) * (HEADS.value_dim + 2)


@triton.jit(do_not_specialize_on_alignment=["blocks", "block_tables"])
def attend(
    qkv: tl.tensor,
    blocks: tl.tensor,
    block_tables: tl.tensor,
    shift: tl.tensor,
    scale: tl.tensor,
    exact: tl.tensor,
    encoded: tl.tensor,
    sinks: tl.tensor,
    partials: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    EXACT_KEYS: tl.constexpr,
    EXACT_VALUES: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    RECORDS: tl.constexpr,
    QUERIES: tl.constexpr,
    DIMS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Attends to a sequence's pages. With more than one split, it writes partial results for `merge`.

    A program takes one block of queries, one KV head, DIMS of the value dimensions, and every SPLITSth page. RECORDS
    has the bytes of one head's exact page and encoded page.
    """
    block, split, group_size = blocks + tl.program_id(0) * 5, tl.program_id(2), HEADS.queries // HEADS.kv
    head, dims = tl.program_id(1) % HEADS.kv, tl.program_id(1) // HEADS.kv * DIMS + tl.arange(0, DIMS)
    start, begin, end = tl.load(block + 1) + tl.load(shift), tl.load(block + 3), tl.load(block + 4)
    query = tl.minimum(begin + tl.arange(0, QUERIES), end - 1)
    rows, heads = (tl.load(block) + query // group_size).to(tl.int64), head * group_size + query % group_size
    queries, positions = qkv + rows * HEADS.inputs + heads * HEADS.query_stride, start + query // group_size
    first_page = tl.maximum(start + begin // group_size + 1 - HEADS.window, 0) // PAGE if HEADS.window else 0
    last, block_table = start + (end - 1) // group_size, block_tables + tl.load(block + 2)

    max_score, total = tl.full((QUERIES,), -1e30, tl.float32), tl.zeros((QUERIES,), tl.float32)
    sums = tl.zeros((QUERIES, DIMS), tl.float32)
    for page in range(first_page + split, last // PAGE + 1, SPLITS):
        line, key_positions = tl.load(block_table + page), tl.arange(0, PAGE) + page * PAGE
        visible = key_positions[None, :] <= positions[:, None]
        if HEADS.window:
            visible &= key_positions[None, :] > positions[:, None] - HEADS.window
        record_index = (line // 2).to(tl.int64) * HEADS.kv + head
        if encoded is not None and line % 2 == 1:
            max_score, total, sums = _attend_to_page(
                encoded + record_index * RECORDS[1],
                queries,
                scale,
                visible,
                key_positions <= last,
                dims,
                max_score,
                total,
                sums,
                HEADS,
                KEYS,
                VALUES,
                DIMS,
            )
        else:
            max_score, total, sums = _attend_to_page(
                exact + record_index * RECORDS[0],
                queries,
                scale,
                visible,
                key_positions <= last,
                dims,
                max_score,
                total,
                sums,
                HEADS,
                EXACT_KEYS,
                EXACT_VALUES,
                DIMS,
            )

    in_block = begin + tl.arange(0, QUERIES) < end
    mask = in_block[:, None] & (dims[None, :] < HEADS.value_dim)
    if SPLITS == 1:
        _write_output(
            qkv,
            sinks,
            out,
            rows[:, None],
            heads[:, None],
            dims[None, :],
            mask,
            max_score[:, None],
            total[:, None],
            sums,
            HEADS,
        )
    else:
        pointer = _partial_pointer(
            partials, tl.program_id(0), head, tl.arange(0, QUERIES), split, HEADS, QUERIES, SPLITS
        )
        tl.store(pointer[:, None] + dims[None, :], sums, mask)
        tl.store(pointer + HEADS.value_dim, max_score, in_block)
        tl.store(pointer + HEADS.value_dim + 1, total, in_block)


@triton.jit(do_not_specialize_on_alignment=["blocks"])
def merge(
    qkv: tl.tensor,
    blocks: tl.tensor,
    sinks: tl.tensor,
    partials: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    QUERIES: tl.constexpr,
    DIMS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Combines the splits' partial results.

    A program takes one query of a block, whose queries are all of one token.
    """
    block, head, dims = blocks + tl.program_id(0) * 5, tl.program_id(1), tl.arange(0, DIMS)
    query = tl.load(block + 3) + tl.program_id(2)
    if query < tl.load(block + 4):
        pointer = _partial_pointer(
            partials, tl.program_id(0), head, tl.program_id(2), tl.arange(0, SPLITS), HEADS, QUERIES, SPLITS
        )
        max_scores = tl.load(pointer + HEADS.value_dim)
        weights, mask = tl.exp(max_scores - tl.max(max_scores)), dims < HEADS.value_dim
        sums = tl.sum(tl.load(pointer[:, None] + dims[None, :], mask[None, :], 0) * weights[:, None], 0)
        total, heads = (
            tl.sum(tl.load(pointer + HEADS.value_dim + 1) * weights),
            head * (HEADS.queries // HEADS.kv) + query,
        )
        _write_output(
            qkv, sinks, out, tl.load(block).to(tl.int64), heads, dims, mask, tl.max(max_scores), total, sums, HEADS
        )
