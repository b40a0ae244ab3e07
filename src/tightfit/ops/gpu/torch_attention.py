"""KV pages on a GPU, and attention over them in eager torch. `Coding` in csrc/kernels.h gives their layout."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tightfit.ops._native import PAGE_TOKENS, Coding, Entries, Heads
from tightfit.ops.gpu.arena import rows_per_block, to_device
from tightfit.ops.gpu.torch_rowwise import soft_cap
from tightfit.ops.linalg import blocks
from tightfit.ops.operands import AttentionOptions, Span
from tightfit.sizes import round_up

_PAGES_AT_ONCE = 8
FLOAT16_MAX = 65504
_LOWEST_SCORE = -1e30  # finite, so that subtracting it from a masked score gives no NaN


class PageFormat(NamedTuple):
    """How a page's keys or values are stored. The last four fields are byte offsets in a head's record, or -1."""

    bits: int
    width: int
    group: int
    codes: int
    mean: int = -1
    scales: int = -1
    zeros: int = -1

    @classmethod
    def of(cls, coding: Coding) -> "PageFormat":
        return cls(*(getattr(coding, name) for name in cls._fields))

    @classmethod
    def exact(cls, dim: int) -> tuple["PageFormat", "PageFormat"]:
        """Returns the formats of an exact page's keys and values, which are float16."""
        padded = round_up(dim, 16)
        keys = cls(bits=16, width=dim, group=dim, codes=0)
        values = cls(bits=16, width=padded, group=padded, codes=2 * PAGE_TOKENS * dim)
        return keys, values


class GpuPages(NamedTuple):
    """The GPU's `Pages`: one sequence's KV pages in one layer."""

    heads: Heads
    pools: tuple[Tensor, Tensor]
    """The exact and the encoded pool, both [slots, heads, bytes]."""
    codings: tuple[Coding, Coding]
    """The codings of the encoded keys and values."""
    block_table: tuple[int, ...]
    """For each page, twice its slot, plus 1 if it is encoded."""

    def slot_of(self, page: int) -> int:
        return self.block_table[page] // 2

    def is_encoded(self, page: int) -> bool:
        return self.block_table[page] % 2 == 1

    def exact_records(self, page: int) -> Tensor:
        """Returns a view [heads, bytes] of a page that is not encoded."""
        exact_pool, _ = self.pools
        return exact_pool[self.slot_of(page)]


class Softmax(NamedTuple):
    """An online softmax for each query, over the keys so far. The last axis of `peak` and of `total` has size 1."""

    peak: Tensor
    total: Tensor
    sums: Tensor

    @classmethod
    def start(cls, queries: Tensor, sinks: Tensor | None) -> "Softmax":
        """Returns the softmax over no keys, or over the sinks, which must broadcast against it."""
        peak = queries.new_full((*queries.shape[:-1], 1), _LOWEST_SCORE)
        if sinks is not None:
            peak = sinks.expand_as(peak)
        return cls(peak, total=torch.full_like(peak, 0 if sinks is None else 1), sums=queries.new_zeros(()))

    def add(self, scores: Tensor, values: Tensor) -> "Softmax":
        """Returns the softmax with more keys, given their scores [..., keys] and their values [..., keys, dim]."""
        peak = torch.maximum(self.peak, scores.amax(-1, keepdim=True))
        weights = (scores - peak).exp_()
        rescale = (self.peak - peak).exp()
        return Softmax(
            peak, self.total * rescale + weights.sum(-1, keepdim=True), self.sums * rescale + weights @ values
        )


def attend(qkv: Tensor, spans: Sequence[Span], sinks: Tensor | None, out: Tensor, options: AttentionOptions) -> None:
    """Applies RoPE and appends keys and values for all the spans, and then attends."""
    heads = spans[0][0].heads
    chunk_rows = rows_per_block(heads.queries * max(heads.dim, _PAGES_AT_ONCE * PAGE_TOKENS))
    chunks = [
        (pages, slice(first + rows.start, first + rows.stop), position + rows.start)
        for pages, first, count, position in spans
        for rows in blocks(count, chunk_rows)
    ]
    for pages, rows, position in chunks if options.stores else ():
        positions = to_device(_mask_of(heads, rows, position, options)[:, 0], np.int64, qkv.device)
        keys_and_values = qkv[rows, heads.query_width :].view(len(positions), -1, heads.kv, heads.dim)
        keys = apply_rope(keys_and_values[:, 0], heads, positions, start=heads.latent)
        _append(pages, position, keys, values=None if heads.latent else keys_and_values[:, 1])

    for pages, rows, position in chunks if options.attends else ():
        mask = _mask_of(heads, rows, position, options)
        positions = to_device(mask[:, 0], np.int64, qkv.device)
        queries_and_gates = qkv[rows, : heads.query_width].view(len(mask), heads.queries, -1)
        queries = apply_rope(queries_and_gates[..., : heads.dim], heads, positions, start=heads.latent) * heads.scale
        if heads.query_growth:
            queries *= 1 + heads.query_growth * (positions // heads.growth_period).log1p()[:, None, None]
        attended = _attend_to_pages(pages, queries, rows, mask, sinks, options)
        if heads.rotated_values:
            attended = apply_rope(attended, heads, -positions, start=heads.latent)
        if heads.gated:
            attended = attended * queries_and_gates[..., heads.dim :].sigmoid()
        out[rows] = attended.flatten(1)


def attend_all(
    queries: Tensor, keys: Tensor, values: Tensor, *, heads: int, scale: float, lengths: Sequence[int], out: Tensor
) -> None:
    """Attends with no cache and no positions: to all the keys, or within each run of `lengths` rows."""
    by_head = [torch.unflatten(x, 1, (heads, -1)).transpose(0, 1) for x in (queries, keys, values, out)]
    texts = (
        zip(*(x.split_with_sizes(list(lengths), dim=1) for x in by_head), strict=True) if lengths else [tuple(by_head)]
    )
    for own_queries, own_keys, own_values, own_out in texts:
        for rows in blocks(own_queries.shape[1], rows_per_block(max(heads * own_keys.shape[1], out.shape[1]))):
            own_out[:, rows] = (own_queries[:, rows] @ own_keys.mT * scale).softmax(-1) @ own_values


def _mask_of(heads: Heads, rows: slice, position: int, options: AttentionOptions) -> NDArray[np.integer]:
    """Returns the mask of some rows, as `AttentionOp` describes it. The first row is at `position`."""
    if options.mask is not None:
        return options.mask[rows]
    positions = np.arange(position, position + rows.stop - rows.start)
    nothing = np.zeros_like(positions)
    first = np.maximum(0, positions + 1 - heads.window) if heads.window else nothing
    return np.stack([positions, nothing, first, positions], axis=1)


def apply_rope(x: Tensor, rope: Heads | Entries, positions: Tensor, *, start: int) -> Tensor:
    """Returns a copy of `x` [tokens, heads, dim] whose dimensions are rotated from `start` on."""
    pairs = len(rope.frequencies)
    end = start + 2 * pairs
    if rope.adjacent:
        first = slice(start, end, 2)
        second = slice(start + 1, end, 2)
    else:
        first = slice(start, start + pairs)
        second = slice(start + pairs, end)
    angles = positions[:, None, None] * to_device(rope.frequencies, np.float32, x.device)
    cos = angles.cos() * rope.amplitude
    sin = angles.sin() * rope.amplitude
    out = x.clone()
    out[..., first] = x[..., first] * cos - x[..., second] * sin
    out[..., second] = x[..., second] * cos + x[..., first] * sin
    return out


def is_chosen(chosen: Tensor, groups: Tensor) -> Tensor:
    """Returns whether each of `groups` is in each row of an indexer's output, as [tokens, groups]."""
    ascending = chosen.where(chosen >= 0, torch.inf)
    wanted = groups.to(chosen.dtype).expand(len(chosen), -1).contiguous()
    places = torch.searchsorted(ascending, wanted).clamp_(max=chosen.shape[1] - 1)
    return ascending.gather(1, places) == wanted


def _append(pages: GpuPages, position: int, keys: Tensor, values: Tensor | None) -> None:
    """Writes keys and values [tokens, heads, dim] to exact pages, from `position` on. MLA has no values."""
    dim = pages.heads.dim
    key_format, value_format = PageFormat.exact(dim)
    end = position + len(keys)
    for page_start in range(position - position % PAGE_TOKENS, end, PAGE_TOKENS):
        first = max(page_start, position)
        stop = min(page_start + PAGE_TOKENS, end)
        in_page = slice(first - page_start, stop - page_start)
        in_batch = slice(first - position, stop - position)
        records = pages.exact_records(page_start // PAGE_TOKENS)
        _float16_view(records, key_format, are_keys=True)[:, :dim, in_page] = _as_stored(keys[in_batch])
        if values is not None:
            _float16_view(records, value_format, are_keys=False)[:, :dim, in_page] = _as_stored(values[in_batch])


def _as_stored(x: Tensor) -> Tensor:
    """Converts [tokens, heads, dim] to [heads, dim, tokens], within the range of float16."""
    return x.permute(1, 2, 0).clamp(-FLOAT16_MAX, FLOAT16_MAX)


def _attend_to_pages(
    pages: GpuPages,
    queries: Tensor,
    rows: slice,
    mask: NDArray[np.integer],
    sinks: Tensor | None,
    options: AttentionOptions,
) -> Tensor:
    """Attends to a few pages at a time, with an online softmax. `queries` and the result are [tokens, heads, dim]."""
    heads = pages.heads
    tokens, query_heads, dim = queries.shape

    def by_kv_head(x: Tensor) -> Tensor:
        """Returns a view [KV heads, group, tokens, dim]."""
        return x.view(tokens, heads.kv, query_heads // heads.kv, -1).permute(1, 2, 0, 3)

    queries = by_kv_head(queries)
    softmax = Softmax.start(queries, None if sinks is None else sinks.view(heads.kv, -1, 1, 1))
    if options.prior:
        prior = options.prior.array[rows]
        peak, total = by_kv_head(prior[:, heads.outputs :]).chunk(2, dim=-1)
        softmax = Softmax(peak, total, sums=by_kv_head(prior[:, : heads.outputs]))

    _, prefix, first, last = to_device(mask.T[..., None], np.int64, queries.device)
    first_visible = 0 if mask[:, 1].any() else int(mask[:, 2].min())
    end = int(mask[:, 3].max()) + 1
    visible_pages = range(first_visible // PAGE_TOKENS, -(-end // PAGE_TOKENS))
    for (encoded, _), group in groupby(visible_pages, lambda page: (pages.is_encoded(page), page // _PAGES_AT_ONCE)):
        run = list(group)
        start = run[0] * PAGE_TOKENS
        pool = pages.pools[1] if encoded else pages.pools[0]
        records = pool[[pages.slot_of(page) for page in run]]
        key_format, value_format = map(PageFormat.of, pages.codings) if encoded else PageFormat.exact(dim)
        keys = _join_pages(_decode(records, key_format, dim, are_keys=True), end - start)
        if heads.latent:
            values = keys[:, :, : heads.outputs // query_heads]
        else:
            values = _join_pages(_decode(records, value_format, dim, are_keys=False), end - start)

        slots = torch.arange(start, start + keys.shape[-1], device=queries.device)
        seen = (slots < prefix) | ((first <= slots) & (slots <= last))
        if options.selection:
            chosen, ratio, tail = options.selection
            in_tail = tail & (slots >= (last + 1) // ratio * ratio)
            seen &= is_chosen(chosen.array[rows], slots // ratio) | in_tail
        scores = queries @ keys
        if heads.softcap:
            soft_cap(scores, heads.softcap)
        softmax = softmax.add(scores.masked_fill_(~seen, -torch.inf), values.mT)
    attended = softmax.sums / softmax.total.where(softmax.total != 0, 1)
    return attended.permute(2, 0, 1, 3).reshape(tokens, query_heads, -1)


def _join_pages(decoded: Tensor, max_tokens: int) -> Tensor:
    """Converts [pages, heads, dim, PAGE_TOKENS] to [heads, 1, dim, tokens], and keeps the first `max_tokens`."""
    return decoded.permute(1, 2, 0, 3).flatten(2)[:, None, :, :max_tokens]


def _split_last(x: Tensor, *sizes: int) -> Tensor:
    return torch.unflatten(x, -1, sizes)


def _float16_view(records: Tensor, format: PageFormat, are_keys: bool) -> Tensor:
    """Returns a view of 16-bit keys or values as [..., width, tokens]."""
    stored = records[..., format.codes : format.codes + 2 * format.width * PAGE_TOKENS].view(torch.float16)
    if are_keys:
        return _split_last(stored, -1, PAGE_TOKENS)
    return _split_last(stored, PAGE_TOKENS, -1).mT


def _decode(records: Tensor, format: PageFormat, dim: int, are_keys: bool) -> Tensor:
    """Decodes the keys or the values of `records` [..., bytes] to float32 [..., dim, tokens]."""
    if format.bits == 16:
        return _float16_view(records, format, are_keys)[..., :dim, :].float()

    def table(offset: int, count: int, dtype: torch.dtype) -> Tensor:
        return records[..., offset : offset + count * dtype.itemsize].view(dtype)

    # Each 32 lines of codes are `bits` lines of words. A line is a dimension of the keys, or a token of the values.
    bits = format.bits
    max_code = 2**bits - 1
    words = table(format.codes, format.width * PAGE_TOKENS * bits // 32, torch.int32).long() & 0xFFFFFFFF
    words = _split_last(words, -1, bits, PAGE_TOKENS if are_keys else format.width)
    line = torch.arange(32, device=records.device)
    # 4-bit codes fill a word's low nibbles first, and then its high ones.
    first_bit = line // 8 * 32 + line % 4 * 8 + line % 8 // 4 * 4 if bits == 4 else line * bits
    # A 3-bit code may run on into the low two bits of the next word.
    extended = words | ((words.roll(-1, -2) & 3) << 32)
    codes = (extended[..., first_bit // 32, :] >> (first_bit % 32)[:, None]) & max_code
    codes = codes.flatten(-3, -2)
    codes = torch.unflatten(codes if are_keys else codes.mT, -2, (-1, format.group))

    # A zero says where 0 lies in the codes' range, in 255ths. Without a table of them, it is the middle.
    entries = format.width // format.group * PAGE_TOKENS
    scales = _split_last(table(format.scales, entries, torch.float16).float(), -1, 1, PAGE_TOKENS)
    zeros = table(format.zeros, entries, torch.uint8).view_as(scales).float() if format.zeros >= 0 else 127.5
    decoded: Tensor = ((codes.float() - zeros * (max_code / 255)) * scales).flatten(-3, -2)[..., :dim, :]
    if format.mean >= 0:
        return decoded + table(format.mean, dim, torch.float16)[..., None]
    return decoded
