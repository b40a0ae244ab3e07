"""How a codec stores one head's keys or values of a page, as a numpy record that the kernels read too.

Every codec is the same chain, with some links left out. Pages are [..., dim, tokens] here.

    page = mean + basis @ (levels[codes] * scales + offsets)
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tightfit.errors import TightfitError
from tightfit.kv import bases, quantizers
from tightfit.kv.codecs import Codec
from tightfit.kv.quantizers import BLOCK, Floats, halved
from tightfit.ops import PAGE_TOKENS
from tightfit.sizes import round_up

Records = NDArray[np.void]
VECTOR = 16
"""Rows that the kernels read by the vector are padded to a multiple of this."""


class PageFactors(NamedTuple):
    levels: Floats
    """[..., groups, group, tokens]"""
    scales: Floats
    offsets: Floats
    """[..., groups, tokens], like the scales."""
    basis: Floats
    """[..., dim, groups * group]"""
    mean: Floats
    """[..., dim]"""


class PageLayout:
    def __init__(self, codec: Codec, dim: int, keys: bool) -> None:
        """Keys lose their page's mean first, and lie with their tokens side by side. Values lie token after token."""
        self.codec, self.dim, self.keys = codec if keys else codec.for_values(), dim, keys
        family, whole = codec.family, round_up(dim, BLOCK)
        self.bits = 16 if family == "exact" or codec.keys_only else codec.number
        self.group = codec.group or {"int": whole, "rotated": min(whole & -whole, 128)}.get(family, BLOCK)
        self.width = round_up(dim, self.group)
        """How many numbers stand for a token."""
        self.basis = bases.hadamard(dim, self.group) if family == "rotated" else None
        """The basis that all pages have, if the codec fixes one. A shared one takes its place."""
        if self.bits == 16:
            self.group = self.width = codec.number or (dim if keys else round_up(dim, VECTOR))
        if codec.keys_only and codec.number > (
            most := min(dim, PAGE_TOKENS // codec.segments if family == "sketch" else dim)
        ):
            raise TightfitError(f"{family}{codec.number} has too high a rank. The most here is {most}.")
        if family == "projected":
            square = bases.cosines(dim) if codec.basis == "dct" else bases.hadamard(dim, 1 << (dim - 1).bit_length())
            self.basis = np.linalg.qr(square[:, : self.width]).Q  # since padding has cut the vectors short
        self.even = family in ("int", "affine", "symmetric")
        """Whether its levels are evenly spaced."""
        self.dtype = np.dtype(self._fields())

    def shared_basis(self, page: Floats) -> Floats | None:
        """What `basis=shared` takes from a sequence's first page, for all later ones."""
        if self.codec.basis != "shared":
            return None
        return bases.principal(page - page.mean(-1, keepdims=True), self.width)

    def encode(self, page: Floats, into: Records, shared: Floats | None = None) -> float:
        """Gives about the squared error. It overwrites `page`."""
        family, stored = self.codec.family, {}
        if "mean" in (self.dtype.names or ()):
            stored["mean"] = padded(mean := halved(page.mean(-1, np.float64).astype(np.float32)), VECTOR, -1)
            page -= mean.astype(np.float32)[..., None]
        basis = self.basis if shared is None else shared
        if family == "sketch":
            parts = np.split(page, self.codec.segments, -1)
            own = [halved(bases.principal(part, self.width)) for part in parts]
            stored["basis"] = np.concatenate(own, -1)
            x = np.concatenate([each.mT @ part for each, part in zip(own, parts, strict=True)], -1)
        else:
            x = padded(page, self.group, -2) if basis is None else basis.mT @ page
        if self.bits == 16:
            error = float(np.square(page).sum() - np.square(x).sum()) if self.codec.keys_only else 0.0
            stored["codes"] = halved(x if self.keys else x.mT)
        else:
            codes, tables, error = self._fit(x.reshape(*x.shape[:-2], -1, self.group, PAGE_TOKENS))
            codes = codes.reshape(x.shape)
            stored |= {**tables, "codes": quantizers.pack(codes if self.keys else codes.mT, self.bits)}
        for name, values in stored.items():
            into[name] = values
        return error

    def factors(self, records: Records, shared: Floats | None = None) -> PageFactors:
        fields: dict[str, Any] = {name: records[name] for name in self.dtype.names or ()}
        codes = fields["codes"] if self.bits == 16 else quantizers.unpack(fields["codes"])
        codes = codes if self.keys else codes.mT
        if (segments := self.codec.segments) > 1:  # each has coefficients of 0 on the others' bases
            owners = np.arange(PAGE_TOKENS) * segments // PAGE_TOKENS
            codes = np.concatenate([codes * (owners == segment) for segment in range(segments)], -2)
        levels = codes.reshape(*records.shape, -1, self.group, PAGE_TOKENS)
        scales = fields.get("scales", np.ones_like(levels[..., 0, :]))
        offsets = np.zeros(scales.shape, np.float32)
        if self.codec.family == "codebook":
            levels = np.take_along_axis(fields["levels"][..., None, :], levels, -1)
        elif self.codec.family == "rotated":
            levels = quantizers.GAUSSIAN[self.bits][levels]
        elif self.even:
            offsets = quantizers.offsets(scales, fields.get("zeros"), self.bits)
        basis = fields.get("basis", self.basis if shared is None else shared)
        basis = np.eye(self.dim, self.width) if basis is None else basis
        mean = fields.get("mean", np.zeros((*records.shape, self.dim)))[..., : self.dim]
        return PageFactors(*(np.asarray(each, np.float32) for each in (levels, scales, offsets, basis, mean)))

    def decode(self, records: Records, shared: Floats | None = None) -> Floats:
        levels, scales, offsets, basis, mean = self.factors(records, shared)
        numbers = levels * scales[..., None, :] + offsets[..., None, :]
        return np.asarray(mean[..., None] + basis @ numbers.reshape(*records.shape, -1, PAGE_TOKENS))

    def _fit(self, x: Floats) -> quantizers.Fitted:
        if self.codec.family == "rotated":
            return quantizers.gaussian(x, self.bits)
        if self.codec.family == "codebook":
            return quantizers.codebook(x, self.bits)
        return quantizers.uniform(x, self.bits, symmetric=self.codec.family != "affine")

    def _fields(self) -> list[tuple[str, str, tuple[int, ...]]]:
        family, groups = self.codec.family, self.width // self.group
        lines, lanes = (self.width, PAGE_TOKENS) if self.keys else (PAGE_TOKENS, self.width)

        fields: list[tuple[bool, str, str, tuple[int, ...]]] = [
            (self.keys and family != "exact", "mean", "<f2", (round_up(self.dim, VECTOR),)),
            (family == "sketch", "basis", "<f2", (self.dim, self.codec.segments * self.width)),
            (family == "codebook", "levels", "<f2", (groups, 2**self.bits)),
            (self.bits < 16 and family != "codebook", "scales", "<f2", (groups, PAGE_TOKENS)),
            (family == "affine", "zeros", "u1", (groups, PAGE_TOKENS)),
            (self.bits < 16, "codes", "<u4", (lines // BLOCK, self.bits, lanes)),
            (self.bits == 16, "codes", "<f2", (lines, lanes)),
        ]
        return [field[1:] for field in fields if field[0]]


def padded(x: NDArray[Any], multiple: int, axis: int) -> NDArray[Any]:
    missing = -x.shape[axis] % multiple
    return np.insert(x, [x.shape[axis]] * missing, 0, axis) if missing else x
