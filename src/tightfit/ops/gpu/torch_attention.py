"""KV pages on a GPU, and attention over them in eager torch. `Coding` in csrc/kernels.h gives their layout."""

from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tightfit.ops._native import PAGE_TOKENS, Coding, Heads
from tightfit.ops.gpu.arena import rows_per_block, to_device
from tightfit.ops.linalg import blocks
from tightfit.sizes import round_up

_PAGES_AT_ONCE = 8
_FLOAT16_MAX = 65504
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


def attend(qkv: Tensor, pages: GpuPages, position: int, sinks: Tensor | None, out: Tensor) -> None:
    """Applies RoPE, appends keys and values, and attends, for one sequence's tokens from `position` on."""
    heads = pages.heads
    query_columns = heads.queries * heads.dim * (2 if heads.gated else 1)
    floats_per_token = heads.queries * max(heads.dim, _PAGES_AT_ONCE * PAGE_TOKENS)
    for rows in blocks(len(qkv), rows_per_block(floats_per_token)):
        chunk = qkv[rows]
        tokens = len(chunk)
        first = position + rows.start
        positions = torch.arange(first, first + tokens, device=qkv.device)
        queries_and_gates = chunk[:, :query_columns].view(tokens, heads.queries, -1)
        keys_and_values = chunk[:, query_columns:].view(tokens, -1, heads.kv, heads.dim)
        keys = _apply_rope(keys_and_values[:, 0], heads, positions)
        _append(pages, first, keys, values=None if heads.latent else keys_and_values[:, 1])
        queries = _apply_rope(queries_and_gates[..., : heads.dim], heads, positions) * heads.scale
        attended = _attend_to_pages(pages, queries, first, positions, sinks)
        if heads.gated:
            attended = attended * queries_and_gates[..., heads.dim :].sigmoid()
        out[rows] = attended.flatten(1)


def _apply_rope(x: Tensor, heads: Heads, positions: Tensor) -> Tensor:
    """Returns a rotated copy of `x` [tokens, heads, dim]."""
    pairs = len(heads.frequencies)
    start = heads.latent
    end = start + 2 * pairs
    if heads.adjacent:
        first = slice(start, end, 2)
        second = slice(start + 1, end, 2)
    else:
        first = slice(start, start + pairs)
        second = slice(start + pairs, end)
    angles = positions[:, None, None] * to_device(heads.frequencies, np.float32, x.device)
    cos = angles.cos() * heads.amplitude
    sin = angles.sin() * heads.amplitude
    out = x.clone()
    out[..., first] = x[..., first] * cos - x[..., second] * sin
    out[..., second] = x[..., second] * cos + x[..., first] * sin
    return out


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
    return x.permute(1, 2, 0).clamp(-_FLOAT16_MAX, _FLOAT16_MAX)


def _attend_to_pages(pages: GpuPages, queries: Tensor, first: int, positions: Tensor, sinks: Tensor | None) -> Tensor:
    """Attends to a few pages at a time, with an online softmax. `queries` and the result are [tokens, heads, dim]."""
    heads = pages.heads
    tokens, query_heads, dim = queries.shape
    end = first + tokens
    queries = queries.view(tokens, heads.kv, -1, dim).permute(1, 2, 0, 3)  # [KV heads, group, tokens, dim]
    max_score = queries.new_full((*queries.shape[:3], 1), _LOWEST_SCORE)
    if sinks is not None:
        max_score = sinks.view(heads.kv, -1, 1, 1).expand_as(max_score)
    total = torch.full_like(max_score, 0 if sinks is None else 1)
    sums = queries.new_zeros(())

    first_visible = max(0, first + 1 - heads.window) if heads.window else 0
    visible_pages = range(first_visible // PAGE_TOKENS, -(-end // PAGE_TOKENS))
    for (encoded, _), group in groupby(visible_pages, lambda page: (pages.is_encoded(page), page // _PAGES_AT_ONCE)):
        run = list(group)
        start = run[0] * PAGE_TOKENS
        pool = pages.pools[1] if encoded else pages.pools[0]
        records = pool[[pages.slot_of(page) for page in run]]
        key_format, value_format = map(PageFormat.of, pages.codings) if encoded else PageFormat.exact(dim)
        keys = _join_pages(_decode(records, key_format, dim, are_keys=True), end - start)
        if heads.latent:
            values = keys[:, :, : heads.latent]
        else:
            values = _join_pages(_decode(records, value_format, dim, are_keys=False), end - start)

        distance = positions[:, None] - torch.arange(start, start + keys.shape[-1], device=queries.device)
        masked = (distance < 0) | (distance >= (heads.window or end))
        scores = (queries @ keys).masked_fill_(masked, -torch.inf)
        previous_max = max_score
        max_score = torch.maximum(max_score, scores.amax(-1, keepdim=True))
        weights = (scores - max_score).exp_()
        rescale = (previous_max - max_score).exp()
        total = total * rescale + weights.sum(-1, keepdim=True)
        sums = sums * rescale + weights @ values.mT
    return (sums / total).permute(2, 0, 1, 3).reshape(tokens, query_heads, -1)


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
