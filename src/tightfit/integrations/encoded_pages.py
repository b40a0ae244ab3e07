"""Encoded KV pages as torch tensors, with the matmuls that attention runs on them without decoding.

The format is that of `kv.page_layout`, and `score` and `mix` are the torch versions of those in `kv.reference`.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tightfit.kv import quantizers
from tightfit.kv.page_layout import PageLayout, Records
from tightfit.kv.quantizers import Floats
from tightfit.ops import PAGE_TOKENS

_FLOAT_BITS = 16  # codes of this width are float16 numbers, and are not packed
_WORD_BITS = 32
_ZERO_POINT_STEPS = 255  # a zero point says where 0 lies in the codes' range, in 255ths
_CENTRED_ZERO_POINT = _ZERO_POINT_STEPS / 2


class TorchFactors(NamedTuple):
    """Some pages in factored form: page = mean + basis @ (levels * scales + offsets).

    The shapes are those of `PageFactors`, with [batch, heads, pages] in front. A factor that the codec lacks is None.
    """

    levels: Tensor
    scales: Tensor | None
    offsets: Tensor | None
    basis: Tensor | None
    mean: Tensor | None
    dim: int

    def score(self, queries: Tensor) -> Tensor:
        """Returns queries @ keys.T, as [batch, heads, pages, rows, tokens].

        `queries` is [batch, heads, 1 or pages, rows, dim].
        """
        num_groups, group_size = self.levels.shape[-3:-1]
        if self.basis is None:
            projected = torch.nn.functional.pad(queries, (0, num_groups * group_size - self.dim))
        else:
            projected = queries @ self.basis
        by_group = torch.unflatten(projected, -1, (num_groups, group_size)).transpose(-2, -3)
        dots = by_group @ self.levels
        if self.scales is not None:
            dots *= self.scales[..., None, :]
        scores: Tensor = dots.sum(dim=-3)
        if self.offsets is not None:
            scores += by_group.sum(dim=-1).mT @ self.offsets
        if self.mean is not None:
            scores = scores + queries @ self.mean[..., None]
        return scores

    def mix(self, weights: Tensor) -> Tensor:
        """Returns weights @ values, from [batch, heads, pages, rows, tokens] to [batch, heads, rows, dim]."""
        weights = weights[..., None, :, :]  # the same for each group
        scaled_weights = weights if self.scales is None else weights * self.scales[..., None, :]
        by_group = scaled_weights @ self.levels.mT
        if self.offsets is not None:
            by_group += weights @ self.offsets[..., None]
        over_pages = by_group.sum(dim=2).transpose(-2, -3).flatten(-2)
        if self.basis is None:
            return over_pages[..., : self.dim]
        return over_pages @ self.basis.mT

    def decode(self) -> Tensor:
        """Returns the pages as floats, [batch, heads, tokens, dim]."""
        pages = self.levels
        if self.scales is not None:
            pages = pages * self.scales[..., None, :]
        if self.offsets is not None:
            pages = pages + self.offsets[..., None, :]
        pages = pages.flatten(-3, -2)  # joins the groups
        pages = pages[..., : self.dim, :] if self.basis is None else self.basis @ pages
        if self.mean is not None:
            pages = pages + self.mean[..., None]
        return pages.mT.flatten(2, 3)


class EncodedPages:
    """One layer's encoded keys or values. Each field of the layout's record is a tensor [batch, heads, pages, ...]."""

    def __init__(self, layout: PageLayout, like: Tensor) -> None:
        """Starts with no pages, and with the batch size, the heads and the device of `like`."""
        self.layout = layout
        self.device = like.device
        batch, heads = like.shape[:2]
        self._fields = self._upload_records(np.zeros((batch, heads, 0), layout.dtype))
        self._shared_basis: Tensor | None = None
        """For `basis=shared`, the basis from each sequence's first page: [batch, heads, 1, dim, width]."""
        self._fixed_basis = None if layout.basis is None else self._upload_floats(layout.basis)
        self._gaussian_levels: Tensor | None = None
        if layout.codec.family == "rotated":
            self._gaussian_levels = self._upload_floats(quantizers.GAUSSIAN_LEVELS[layout.bits])

    def __len__(self) -> int:
        """Returns the number of pages."""
        return self._fields["codes"].shape[2]

    @property
    def nbytes(self) -> int:
        basis_bytes = 0 if self._shared_basis is None else self._shared_basis.nbytes
        return basis_bytes + sum(field.nbytes for field in self._fields.values())

    def fit_shared_basis(self, first_page: Tensor) -> None:
        """Derives the basis for all later pages from the first one, if the codec has a shared basis."""
        basis = self.layout.shared_basis(to_numpy_pages(first_page))
        if basis is not None:
            self._shared_basis = self._upload_floats(basis)

    def append(self, x: Tensor) -> None:
        """Encodes and appends whole pages, [batch, heads, tokens, dim]. The encoder runs on the CPU."""
        pages = to_numpy_pages(x)
        records = np.zeros(pages.shape[:3], self.layout.dtype)
        shared_basis = None if self._shared_basis is None else self._shared_basis.cpu().numpy()
        self.layout.encode(pages, records, shared_basis)
        appended = self._upload_records(records)
        self._fields = {name: torch.cat([field, appended[name]], dim=2) for name, field in self._fields.items()}

    def keep_pages(self, indices: Tensor) -> None:
        """Keeps only the pages at `indices`, [batch, kept pages], which may differ from one sequence to the next."""
        sequences = torch.arange(len(indices), device=self.device)[:, None]
        self._fields = {name: field[sequences, :, indices].transpose(1, 2) for name, field in self._fields.items()}

    def map_batch(self, change: Callable[[Tensor], Tensor]) -> None:
        """Applies `change`, which selects or repeats sequences, to every tensor that has a batch dimension."""
        self._fields = {name: change(field) for name, field in self._fields.items()}
        if self._shared_basis is not None:
            self._shared_basis = change(self._shared_basis)

    def factors(self, pages: slice = slice(None)) -> TorchFactors:
        """Unpacks a range of pages to float32 factors."""
        layout = self.layout
        tables = {name: field[:, :, pages].float() for name, field in self._fields.items() if name != "codes"}
        codes = self._grouped_codes(pages)

        levels = codes
        offsets = None
        if "levels" in tables:  # each page has a codebook of its own
            levels = tables["levels"].gather(-1, codes.flatten(-2).long()).view(codes.shape)
        elif self._gaussian_levels is not None:
            levels = self._gaussian_levels[codes]
        elif layout.bits < _FLOAT_BITS:  # evenly spaced levels
            zero_points = tables.get("zeros", _CENTRED_ZERO_POINT)
            offsets = tables["scales"] * (zero_points * ((1 - 2**layout.bits) / _ZERO_POINT_STEPS))

        common_basis = self._fixed_basis if self._shared_basis is None else self._shared_basis
        return TorchFactors(
            levels=levels.float(),
            scales=tables.get("scales"),
            offsets=offsets,
            basis=tables.get("basis", common_basis),
            mean=tables["mean"][..., : layout.dim] if "mean" in tables else None,
            dim=layout.dim,
        )

    def _grouped_codes(self, pages: slice) -> Tensor:
        """Returns the unpacked codes of a range of pages, as [batch, heads, pages, groups, group size, tokens]."""
        layout = self.layout
        codes = self._fields["codes"][:, :, pages]
        if layout.bits < _FLOAT_BITS:
            codes = _unpack_codes(codes)
        if not layout.is_keys:  # values are stored token by token
            codes = codes.mT
        segments = layout.codec.segments
        if segments > 1:  # each segment of tokens has a basis of its own, and coefficients of 0 on the other bases
            segment_of_token = torch.arange(PAGE_TOKENS, device=self.device) * segments // PAGE_TOKENS
            codes = torch.cat([codes * (segment_of_token == segment) for segment in range(segments)], dim=-2)
        return torch.unflatten(codes, -2, (-1, layout.group * segments))

    def _upload_floats(self, values: Floats) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self.device)

    def _upload_records(self, records: Records) -> dict[str, Tensor]:
        fields = {name: records[name].copy() for name in records.dtype.names or ()}
        if self.layout.bits < _FLOAT_BITS:  # torch cannot shift unsigned words
            fields["codes"] = fields["codes"].view(np.int32)
        return {name: torch.from_numpy(field).to(self.device) for name, field in fields.items()}


def to_numpy_pages(x: Tensor) -> Floats:
    """Copies [batch, heads, tokens, dim] to a new float32 array [batch, heads, pages, dim, tokens of a page]."""
    pages = torch.unflatten(x, 2, (-1, PAGE_TOKENS)).mT
    return pages.cpu().numpy().astype(np.float32, order="C")


def _unpack_codes(words: Tensor) -> Tensor:
    """Reverses `quantizers.pack`, from words [..., lines / 32, bits, lanes] to codes [..., lines, lanes]."""
    bits = words.shape[-2]
    first_bits = words.new_tensor([_WORD_BITS * word + shift for word, shift in quantizers.code_positions(bits)])
    if _WORD_BITS % bits:  # some codes straddle two words, so each word is joined to the next
        word_pairs = (words.long() & 0xFFFFFFFF) | (words.roll(-1, dims=-2).long() << _WORD_BITS)
        shifts = first_bits[:, None] % _WORD_BITS
        codes = (word_pairs[..., first_bits // _WORD_BITS, :] >> shifts).int()
    else:  # every word has its codes at the same shifts
        shifts = first_bits[: _WORD_BITS // bits, None]
        codes = (words[..., None, :] >> shifts).flatten(-3, -2)
    return codes.bitwise_and_(2**bits - 1).flatten(-3, -2)
