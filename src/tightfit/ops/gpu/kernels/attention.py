"""Attention on exact and evenly coded pages, where they lie.

`lines` has each sequence's pages, as in `GpuPages`. A block of queries is five numbers: its first row, that row's
position, its sequence's place in `lines`, and its first and last query but one. Queries count through rows, and
within a row through the heads that share a KV head.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tightfit.ops._native import PAGE_TOKENS, Heads

PAGE = tl.constexpr(PAGE_TOKENS)


class AttentionShape(NamedTuple):
    """`Heads`, as kernels take them."""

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

    @classmethod
    def of(cls, heads: Heads) -> "AttentionShape":
        sizes = heads.queries, heads.kv, heads.dim, heads.latent or heads.dim, heads.latent, heads.window
        return cls(
            *sizes, len(heads.frequencies), heads.adjacent, heads.gated, heads.dim * (1 + heads.gated), heads.inputs
        )


@triton.jit
def _as_half(values: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(values, -65504.0), 65504.0).to(tl.float16)


@triton.jit(do_not_specialize_on_alignment=["tokens", "lines"])
def turn_and_append(
    qkv: tl.tensor, tokens: tl.tensor, lines: tl.tensor, shift: tl.tensor, frequencies: tl.tensor, amplitude: tl.tensor,
    shelf: tl.tensor, HEADS: tl.constexpr, RECORD: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program has a query or a key of one token. `tokens` [count, 3] has the first three numbers of a block."""
    token, head, at = tokens + tl.program_id(0) * 3, tl.program_id(1), tl.arange(0, BLOCK)
    row, position = qkv + tl.load(token).to(tl.int64) * HEADS.inputs, tl.load(token + 1) + tl.load(shift)
    own = row + head * HEADS.dim + tl.minimum(head, HEADS.queries) * (HEADS.query_stride - HEADS.dim)
    turning = (at >= HEADS.latent) & (at < HEADS.latent + 2 * HEADS.pairs)
    if HEADS.adjacent:
        pair, second, apart = (at - HEADS.latent) // 2, (at - HEADS.latent) % 2 == 1, 1
    else:
        pair, second, apart = (at - HEADS.latent) % HEADS.pairs, at - HEADS.latent >= HEADS.pairs, HEADS.pairs
    values, partners = (
        tl.load(own + at, at < HEADS.dim, 0),
        tl.load(own + tl.where(second, at - apart, at + apart), turning, 0),
    )
    angle = position.to(tl.float32) * tl.load(frequencies + pair, turning, 0)
    turned = (values * tl.cos(angle) + tl.where(second, partners, -partners) * tl.sin(angle)) * amplitude
    values = tl.where(turning, turned, values)
    tl.debug_barrier()
    if head < HEADS.queries:
        tl.store(own + at, values, turning)
    else:
        slot = tl.load(lines + tl.load(token + 2) + position // PAGE).to(tl.int64) // 2
        record = (shelf + (slot * HEADS.kv + head - HEADS.queries) * RECORD).to(tl.pointer_type(tl.float16))
        tl.store(record + at * PAGE + position % PAGE, _as_half(values), at < HEADS.dim)
        if HEADS.latent == 0:
            value = _as_half(tl.load(own + HEADS.kv * HEADS.dim + at, at < HEADS.dim, 0))
            tl.store(
                record + HEADS.dim * PAGE + position % PAGE * ((HEADS.dim + 15) // 16 * 16) + at, value, at < HEADS.dim
            )


@triton.jit
def _numbers(
    record: tl.tensor, dims: tl.tensor, tokens: tl.tensor, mask: tl.tensor, HALF: tl.constexpr, KEYS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Keys or values in float16, without their mean, in the shape that `dims` and `tokens` broadcast to."""
    if KEYS:
        line, lane, lanes = dims, tokens, PAGE
    else:
        line, lane, lanes = tokens, dims, HALF.width
    if HALF.bits == 16:
        return tl.load((record + HALF.codes).to(tl.pointer_type(tl.float16)) + line * lanes + lane, mask, 0)
    else:
        bit = line // 8 * 32 + line % 4 * 8 + line % 8 // 4 * 4 if HALF.bits == 4 else line * HALF.bits
        word, bit = (
            (record + HALF.codes).to(tl.pointer_type(tl.uint32)) + bit // 32 * lanes + lane,
            (bit % 32).to(tl.uint32),
        )
        codes, top = tl.load(word, mask, 0) >> bit, (1 << HALF.bits) - 1
        if HALF.bits == 3:
            codes |= tl.load(word + lanes, mask & (bit > 29), 0) << (31 - bit) << 1
        group = dims // HALF.group * PAGE + tokens
        scales = tl.load((record + HALF.scales).to(tl.pointer_type(tl.float16)) + group, mask, 0).to(tl.float32)
        zeros = tl.load(record + HALF.zeros + group, mask, 0).to(tl.float32) if HALF.zeros >= 0 else 127.5
        return (((codes & top).to(tl.float32) - zeros * (top / 255)) * scales).to(tl.float16)


@triton.jit
def _mean(record: tl.tensor, dims: tl.tensor, mask: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    return tl.load((record + HALF.mean).to(tl.pointer_type(tl.float16)) + dims, mask, 0).to(tl.float32)


@triton.jit
def _page(
    record: tl.tensor, queries: tl.tensor, scale: tl.tensor, seen: tl.tensor, written: tl.tensor, dims: tl.tensor,
    best: tl.tensor, total: tl.tensor, sums: tl.tensor, HEADS: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
    DIMS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Adds a page to a running softmax. What has not been `written` may be anything, and is not read."""
    tokens, scores = tl.arange(0, PAGE), tl.zeros(seen.shape, tl.float32)
    for first in range(0, HEADS.dim, DIMS):
        at = first + tl.arange(0, DIMS)
        query = tl.load(queries[:, None] + at[None, :], at[None, :] < HEADS.dim, 0) * scale
        keys = _numbers(record, at[:, None], tokens[None, :], at[:, None] < HEADS.dim, KEYS, True)
        scores = tl.dot(_as_half(query), keys, scores)
        if KEYS.mean >= 0:
            scores += tl.sum(query * _mean(record, at, at < HEADS.dim, KEYS)[None, :], 1)[:, None]
    scores = tl.where(seen, scores, -float("inf"))
    higher = tl.maximum(best, tl.max(scores, 1))
    shares, fading = tl.exp(scores - higher[:, None]), tl.exp(best - higher)
    mask, added = written[:, None] & (dims[None, :] < HEADS.value_dim), tl.sum(shares, 1)
    sums *= fading[:, None]
    if HEADS.latent > 0:
        values = _numbers(record, dims[None, :], tokens[:, None], mask, KEYS, True)
        if KEYS.mean >= 0:
            sums += added[:, None] * _mean(record, dims, dims < HEADS.value_dim, KEYS)[None, :]
    else:
        values = _numbers(record, dims[None, :], tokens[:, None], mask, VALUES, False)
    return higher, total * fading + added, tl.dot(shares.to(tl.float16), values, sums)


@triton.jit
def _finish(
    qkv: tl.tensor, sinks: tl.tensor, out: tl.tensor, rows: tl.tensor, heads: tl.tensor, dims: tl.tensor,
    mask: tl.tensor, best: tl.tensor, total: tl.tensor, sums: tl.tensor, HEADS: tl.constexpr,
) -> None:  # fmt: skip
    if sinks is not None:
        total += tl.exp(tl.load(sinks + heads) - best)
    found = sums / total
    if HEADS.gated:
        found *= tl.sigmoid(tl.load(qkv + rows * HEADS.inputs + heads * HEADS.query_stride + HEADS.dim + dims, mask, 0))
    tl.store(out + (rows * HEADS.queries + heads) * HEADS.value_dim + dims, found, mask)


@triton.jit
def _partials(
    partials: tl.tensor, block: tl.tensor, head: tl.tensor, query: tl.tensor, split: tl.tensor, HEADS: tl.constexpr,
    QUERIES: tl.constexpr, SPLITS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Each is a query's sums over its share of the pages, then its best score and its total."""
    kept = min(QUERIES, HEADS.queries // HEADS.kv)
    return partials + (((block * HEADS.kv + head) * kept + query) * SPLITS + split) * (HEADS.value_dim + 2)


@triton.jit(do_not_specialize_on_alignment=["blocks", "lines"])
def attend(
    qkv: tl.tensor, blocks: tl.tensor, lines: tl.tensor, shift: tl.tensor, scale: tl.tensor, exact: tl.tensor,
    encoded: tl.tensor, sinks: tl.tensor, partials: tl.tensor, out: tl.tensor, HEADS: tl.constexpr,
    EXACT_KEYS: tl.constexpr, EXACT_VALUES: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
    RECORDS: tl.constexpr, QUERIES: tl.constexpr, DIMS: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """A program has a block, a KV head, DIMS of its values, and every SPLITSth page."""
    block, split, sharing = blocks + tl.program_id(0) * 5, tl.program_id(2), HEADS.queries // HEADS.kv
    head, dims = tl.program_id(1) % HEADS.kv, tl.program_id(1) // HEADS.kv * DIMS + tl.arange(0, DIMS)
    start, begin, end = tl.load(block + 1) + tl.load(shift), tl.load(block + 3), tl.load(block + 4)
    query = tl.minimum(begin + tl.arange(0, QUERIES), end - 1)
    rows, heads = (tl.load(block) + query // sharing).to(tl.int64), head * sharing + query % sharing
    queries, positions = qkv + rows * HEADS.inputs + heads * HEADS.query_stride, start + query // sharing
    lowest = tl.maximum(start + begin // sharing + 1 - HEADS.window, 0) // PAGE if HEADS.window else 0
    last, own_lines = start + (end - 1) // sharing, lines + tl.load(block + 2)

    best, total = tl.full((QUERIES,), -1e30, tl.float32), tl.zeros((QUERIES,), tl.float32)
    sums = tl.zeros((QUERIES, DIMS), tl.float32)
    for page in range(lowest + split, last // PAGE + 1, SPLITS):
        line, places = tl.load(own_lines + page), tl.arange(0, PAGE) + page * PAGE
        seen = places[None, :] <= positions[:, None]
        if HEADS.window:
            seen &= places[None, :] > positions[:, None] - HEADS.window
        number = (line // 2).to(tl.int64) * HEADS.kv + head
        if encoded is not None and line % 2 == 1:
            best, total, sums = _page(
                encoded + number * RECORDS[1], queries, scale, seen, places <= last, dims, best, total, sums,
                HEADS, KEYS, VALUES, DIMS,
            )  # fmt: skip
        else:
            best, total, sums = _page(
                exact + number * RECORDS[0], queries, scale, seen, places <= last, dims, best, total, sums,
                HEADS, EXACT_KEYS, EXACT_VALUES, DIMS,
            )  # fmt: skip

    wanted = begin + tl.arange(0, QUERIES) < end
    mask = wanted[:, None] & (dims[None, :] < HEADS.value_dim)
    if SPLITS == 1:
        _finish(
            qkv,
            sinks,
            out,
            rows[:, None],
            heads[:, None],
            dims[None, :],
            mask,
            best[:, None],
            total[:, None],
            sums,
            HEADS,
        )
    else:
        own = _partials(partials, tl.program_id(0), head, tl.arange(0, QUERIES), split, HEADS, QUERIES, SPLITS)
        tl.store(own[:, None] + dims[None, :], sums, mask)
        tl.store(own + HEADS.value_dim, best, wanted)
        tl.store(own + HEADS.value_dim + 1, total, wanted)


@triton.jit(do_not_specialize_on_alignment=["blocks"])
def merge(
    qkv: tl.tensor, blocks: tl.tensor, sinks: tl.tensor, partials: tl.tensor, out: tl.tensor, HEADS: tl.constexpr,
    QUERIES: tl.constexpr, DIMS: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """A program has one query of a block of one row, and adds up its partials."""
    block, head, dims = blocks + tl.program_id(0) * 5, tl.program_id(1), tl.arange(0, DIMS)
    query = tl.load(block + 3) + tl.program_id(2)
    if query < tl.load(block + 4):
        own = _partials(
            partials, tl.program_id(0), head, tl.program_id(2), tl.arange(0, SPLITS), HEADS, QUERIES, SPLITS
        )
        bests = tl.load(own + HEADS.value_dim)
        shares, mask = tl.exp(bests - tl.max(bests)), dims < HEADS.value_dim
        sums = tl.sum(tl.load(own[:, None] + dims[None, :], mask[None, :], 0) * shares[:, None], 0)
        total, heads = tl.sum(tl.load(own + HEADS.value_dim + 1) * shares), head * (HEADS.queries // HEADS.kv) + query
        _finish(qkv, sinks, out, tl.load(block).to(tl.int64), heads, dims, mask, tl.max(bests), total, sums, HEADS)
