"""KV pages on a card, and attention over them in plain torch. csrc/kernels.h gives their layout."""

from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tightfit.ops._native import PAGE_TOKENS, Coding, Heads
from tightfit.ops.gpu.arena import BLOCK_FLOATS, uploaded
from tightfit.ops.linalg import blocks
from tightfit.sizes import round_up

_PAGES_AT_ONCE = 8
LARGEST_HALF = 65504


class PageFormat(NamedTuple):
    """How keys or values are stored. The last four are places in a head's record, or -1."""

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
        return cls(16, dim, dim, 0), cls(16, round_up(dim, 16), round_up(dim, 16), 2 * PAGE_TOKENS * dim)


class GpuPages(NamedTuple):
    """A sequence's, in one layer."""

    heads: Heads
    shelves: tuple[Tensor, Tensor]
    """Exact and encoded, [slots, heads, bytes]."""
    codings: tuple[Coding, Coding]
    """Of the encoded keys and values."""
    lines: tuple[int, ...]
    """For each page, twice its slot, and 1 more if it is encoded."""


def attend(qkv: Tensor, pages: GpuPages, position: int, sinks: Tensor | None, out: Tensor) -> None:
    """For consecutive tokens of one sequence."""
    heads = pages.heads
    most = BLOCK_FLOATS // (heads.queries * max(heads.dim, _PAGES_AT_ONCE * PAGE_TOKENS))
    for rows in blocks(len(qkv), max(1, most)):
        tokens, first = qkv[rows], position + rows.start
        positions = torch.arange(first, first + len(tokens), device=qkv.device)
        own = tokens[:, : heads.queries * heads.dim * (1 + heads.gated)].view(len(tokens), heads.queries, -1)
        keys, *values = tokens[:, own[0].numel() :].view(len(tokens), -1, heads.kv, heads.dim).unbind(1)
        _append(pages, first, _turned(keys, heads, positions), *values)
        mixed = _mix(pages, _turned(own[..., : heads.dim], heads, positions) * heads.scale, first, positions, sinks)
        out[rows] = (mixed * own[..., heads.dim :].sigmoid() if heads.gated else mixed).flatten(1)


def _turned(x: Tensor, heads: Heads, positions: Tensor) -> Tensor:
    """[tokens, heads, dim]"""
    first, pairs = heads.latent, len(heads.frequencies)
    angles = positions[:, None, None] * uploaded(heads.frequencies, np.float32, x.device)
    cos, sin, out = angles.cos() * heads.amplitude, angles.sin() * heads.amplitude, x.clone()
    end = first + 2 * pairs
    one, other = (
        (slice(first, end, 2), slice(first + 1, end, 2))
        if heads.adjacent
        else (slice(first, first + pairs), slice(first + pairs, end))
    )
    out[..., one], out[..., other] = x[..., one] * cos - x[..., other] * sin, x[..., other] * cos + x[..., one] * sin
    return out


def _append(pages: GpuPages, position: int, *halves: Tensor) -> None:
    dim, end = pages.heads.dim, position + len(halves[0])
    for start in range(position - position % PAGE_TOKENS, end, PAGE_TOKENS):
        first, last = max(start, position), min(start + PAGE_TOKENS, end)
        records = pages.shelves[0][pages.lines[start // PAGE_TOKENS] // 2]
        for half, values, keys in zip(PageFormat.exact(dim), halves, (True, False), strict=False):
            stored = _floats(records, half, keys)[:, :dim, first - start : last - start]
            stored[:] = values[first - position : last - position].permute(1, 2, 0).clamp(-LARGEST_HALF, LARGEST_HALF)


def _mix(pages: GpuPages, queries: Tensor, first: int, positions: Tensor, sinks: Tensor | None) -> Tensor:
    """Some pages at a time, with a running softmax. [tokens, heads, dim]"""
    heads, (tokens, count, dim) = pages.heads, queries.shape
    queries, end = queries.view(tokens, heads.kv, -1, dim).permute(1, 2, 0, 3), first + tokens
    best = queries.new_full((*queries.shape[:3], 1), -1e30)
    best = best if sinks is None else sinks.view(heads.kv, -1, 1, 1).expand_as(best)
    total, sums = torch.full_like(best, sinks is not None), queries.new_zeros(())
    lowest = max(0, first + 1 - heads.window) if heads.window else 0
    numbers = range(lowest // PAGE_TOKENS, -(-end // PAGE_TOKENS))
    for (encoded, _), group in groupby(numbers, lambda page: (pages.lines[page] % 2, page // _PAGES_AT_ONCE)):
        run = list(group)
        start, records = run[0] * PAGE_TOKENS, pages.shelves[encoded][[pages.lines[page] // 2 for page in run]]
        halves = map(PageFormat.of, pages.codings) if encoded else PageFormat.exact(dim)
        keys, values = (
            _decode(records, half, are_keys, dim).permute(1, 2, 0, 3).flatten(2)[:, None, :, : end - start]
            if are_keys or not heads.latent
            else queries
            for half, are_keys in zip(halves, (True, False), strict=True)
        )
        behind = positions[:, None] - torch.arange(start, start + keys.shape[-1], device=queries.device)
        scores = (queries @ keys).masked_fill_((behind < 0) | (behind >= (heads.window or end)), -torch.inf)
        before, best = best, torch.maximum(best, scores.amax(-1, keepdim=True))
        shares, fading = (scores - best).exp_(), (before - best).exp()
        total = total * fading + shares.sum(-1, keepdim=True)
        sums = sums * fading + shares @ (keys[:, :, : heads.latent] if heads.latent else values).mT
    return (sums / total).permute(2, 0, 1, 3).reshape(tokens, count, -1)


def _divided(x: Tensor, *sizes: int) -> Tensor:
    return torch.unflatten(x, -1, sizes)


def _floats(records: Tensor, half: PageFormat, keys: bool) -> Tensor:
    """A view of 16-bit codes as [..., width, tokens]."""
    codes = records[..., half.codes : half.codes + 2 * half.width * PAGE_TOKENS].view(torch.float16)
    return _divided(codes, -1, PAGE_TOKENS) if keys else _divided(codes, PAGE_TOKENS, -1).mT


def _decode(records: Tensor, half: PageFormat, keys: bool, dim: int) -> Tensor:
    """From [..., bytes] to [..., dim, tokens]."""
    if half.bits == 16:
        return _floats(records, half, keys)[..., :dim, :].float()

    def table(place: int, count: int, dtype: torch.dtype) -> Tensor:
        return records[..., place : place + count * dtype.itemsize].view(dtype)

    bits, top, count = half.bits, 2**half.bits - 1, half.width // half.group * PAGE_TOKENS
    words = table(half.codes, half.width * PAGE_TOKENS * bits // 32, torch.int32).long() & 0xFFFFFFFF
    words = _divided(words, -1, bits, PAGE_TOKENS if keys else half.width)
    line = torch.arange(32, device=records.device)
    bit = line // 8 * 32 + line % 4 * 8 + line % 8 // 4 * 4 if bits == 4 else line * bits
    pairs = words | (words.roll(-1, -2) & 3) << 32  # since a code of 3 bits may run on into the next word
    codes = (pairs[..., bit // 32, :] >> (bit % 32)[:, None] & top).flatten(-3, -2)
    codes = torch.unflatten(codes if keys else codes.mT, -2, (-1, half.group))
    scales = _divided(table(half.scales, count, torch.float16).float(), -1, 1, PAGE_TOKENS)
    zeros = table(half.zeros, count, torch.uint8).view_as(scales).float() if half.zeros >= 0 else 127.5
    numbers: Tensor = ((codes.float() - zeros * (top / 255)) * scales).flatten(-3, -2)[..., :dim, :]
    return numbers + table(half.mean, dim, torch.float16)[..., None] if half.mean >= 0 else numbers
