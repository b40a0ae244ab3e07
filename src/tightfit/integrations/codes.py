"""Encoded pages on a torch device, and the twins of `kv.reference`'s `score` and `mix`."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tightfit.kv import quantizers
from tightfit.kv.page_layout import PageLayout, Records
from tightfit.kv.quantizers import Floats
from tightfit.ops import PAGE_TOKENS


class TorchFactors(NamedTuple):
    """As in `kv.layout`, of [batch, heads, pages]. What a codec leaves out is None."""

    levels: Tensor
    scales: Tensor | None
    offsets: Tensor | None
    basis: Tensor | None
    mean: Tensor | None
    dim: int

    def score(self, queries: Tensor) -> Tensor:
        """[batch, heads, 1 or pages, rows, dim] gives [batch, heads, pages, rows, tokens]."""
        groups, group = self.levels.shape[-3:-1]
        if self.basis is None:
            turned = torch.nn.functional.pad(queries, (0, groups * group - self.dim))
        else:
            turned = queries @ self.basis
        by_group = torch.unflatten(turned, -1, (groups, group)).transpose(-2, -3)
        dots = by_group @ self.levels
        if self.scales is not None:
            dots *= self.scales[..., None, :]
        scores: Tensor = dots.sum(-3)
        if self.offsets is not None:
            scores += by_group.sum(-1).mT @ self.offsets
        return scores if self.mean is None else scores + queries @ self.mean[..., None]

    def mix(self, weights: Tensor) -> Tensor:
        """Of values: [batch, heads, pages, rows, tokens] gives [batch, heads, rows, dim]."""
        each = weights[..., None, :, :]
        by_group = (each if self.scales is None else each * self.scales[..., None, :]) @ self.levels.mT
        if self.offsets is not None:
            by_group += each @ self.offsets[..., None]
        mixed = by_group.sum(2).transpose(-2, -3).flatten(-2)
        return mixed[..., : self.dim] if self.basis is None else mixed @ self.basis.mT

    def decode(self) -> Tensor:
        """[batch, heads, tokens, dim]"""
        numbers = self.levels if self.scales is None else self.levels * self.scales[..., None, :]
        numbers = (numbers if self.offsets is None else numbers + self.offsets[..., None, :]).flatten(-3, -2)
        pages = numbers[..., : self.dim, :] if self.basis is None else self.basis @ numbers
        return (pages if self.mean is None else pages + self.mean[..., None]).mT.flatten(2, 3)


class EncodedPages:
    """One layer's keys or values: a tensor [batch, heads, pages, ...] for each field of the layout's record."""

    def __init__(self, layout: PageLayout, like: Tensor) -> None:
        self.layout, self.device = layout, like.device
        self.fields = self._uploaded(np.zeros((*like.shape[:2], 0), layout.dtype))
        self.shared: Tensor | None = None
        """[batch, heads, 1, dim, width]"""
        self._basis = None if layout.basis is None else self._constant(layout.basis)
        self._gaussian = self._constant(quantizers.GAUSSIAN[layout.bits]) if layout.codec.family == "rotated" else None

    def __len__(self) -> int:
        return self.fields["codes"].shape[2]

    @property
    def nbytes(self) -> int:
        return sum(field.nbytes for field in self.fields.values()) + (0 if self.shared is None else self.shared.nbytes)

    def share_basis(self, first_page: Tensor) -> None:
        if (shared := self.layout.shared_basis(as_pages(first_page))) is not None:
            self.shared = self._constant(shared)

    def append(self, x: Tensor) -> None:
        """Whole pages, as [batch, heads, tokens, dim]. They visit the CPU, where the one encoder is."""
        pages = as_pages(x)
        records = np.zeros(pages.shape[:3], self.layout.dtype)
        self.layout.encode(pages, records, None if self.shared is None else self.shared.cpu().numpy())
        self.fields = {name: torch.cat([self.fields[name], new], 2) for name, new in self._uploaded(records).items()}

    def keep_pages(self, pages: Tensor) -> None:
        """[batch, kept]"""
        rows = torch.arange(len(pages), device=self.device)[:, None]
        self.fields = {name: field[rows, :, pages].transpose(1, 2) for name, field in self.fields.items()}

    def change_batch(self, change: Callable[[Tensor], Tensor]) -> None:
        self.fields = {name: change(field) for name, field in self.fields.items()}
        self.shared = None if self.shared is None else change(self.shared)

    def factors(self, pages: slice = slice(None)) -> TorchFactors:
        layout, fields = self.layout, {name: field[:, :, pages] for name, field in self.fields.items()}
        codes = fields.pop("codes")
        tables = {name: field.float() for name, field in fields.items()}
        codes = codes if layout.bits == 16 else _unpacked(codes)
        codes = codes if layout.keys else codes.mT
        if (segments := layout.codec.segments) > 1:  # each has coefficients of 0 on the others' bases
            owners = torch.arange(PAGE_TOKENS, device=self.device) * segments // PAGE_TOKENS
            codes = torch.cat([codes * (owners == segment) for segment in range(segments)], -2)
        levels, offsets = torch.unflatten(codes, -2, (-1, layout.group * segments)), None
        if "levels" in tables:
            levels = tables["levels"].gather(-1, levels.flatten(-2).long()).view(levels.shape)
        elif self._gaussian is not None:
            levels = self._gaussian[levels]
        elif layout.bits < 16:
            offsets = tables["scales"] * (tables.get("zeros", 127.5) * ((1 - 2**layout.bits) / 255))
        basis = tables.get("basis", self._basis if self.shared is None else self.shared)
        mean = tables["mean"][..., : layout.dim] if "mean" in tables else None
        return TorchFactors(levels.float(), tables.get("scales"), offsets, basis, mean, layout.dim)

    def _constant(self, values: Floats) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self.device)

    def _uploaded(self, records: Records) -> dict[str, Tensor]:
        fields = {name: records[name].copy() for name in records.dtype.names or ()}
        if self.layout.bits < 16:  # torch cannot shift unsigned words
            fields["codes"] = fields["codes"].view(np.int32)
        return {name: torch.from_numpy(field).to(self.device) for name, field in fields.items()}


def as_pages(x: Tensor) -> Floats:
    """From [batch, heads, tokens, dim] to a new array [batch, heads, pages, dim, tokens]."""
    return torch.unflatten(x, 2, (-1, PAGE_TOKENS)).mT.cpu().numpy().astype(np.float32, "C")


def _unpacked(words: Tensor) -> Tensor:
    """The inverse of `grids.pack`."""
    bits = words.shape[-2]
    starts = words.new_tensor([32 * word + shift for word, shift in quantizers.places(bits)])
    if 32 % bits:  # some codes lie across two words
        pairs = words.long() & 0xFFFFFFFF | words.roll(-1, -2).long() << 32
        codes = (pairs[..., starts // 32, :] >> starts[:, None] % 32).int()
    else:
        codes = (words[..., None, :] >> starts[: 32 // bits, None]).flatten(-3, -2)
    return codes.bitwise_and_(2**bits - 1).flatten(-3, -2)
