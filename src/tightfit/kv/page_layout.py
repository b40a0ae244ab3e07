"""The bytes of a page: how a codec stores one head's keys or values, as a numpy record that the kernels read too.

Every codec is this one formula with some of its terms left out, so one kernel reads them all:

    page = mean + basis @ (levels[codes] * scales + offsets)

In this file, a page of floats is [..., dim, tokens].
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tightfit.errors import TightfitError
from tightfit.kv import quantizers, rotation_bases
from tightfit.kv.codecs import Codec
from tightfit.kv.quantizers import PACKED_CODES, Floats, to_float16
from tightfit.ops import PAGE_TOKENS
from tightfit.sizes import round_up

Records = NDArray[np.void]
"""An array of a layout's records, usually one for each head."""

VECTOR_LANES = 16
"""Rows that the kernels read with vector loads are padded to a multiple of this."""

_FLOAT16_BITS = 16
_MAX_ROTATION_GROUP = 128


class PageFactors(NamedTuple):
    """The terms of the formula above for one page, as float32. A term that the codec leaves out is its identity."""

    levels: Floats
    """[..., groups, group, tokens]: the level that each code stands for."""
    scales: Floats
    """[..., groups, tokens]"""
    offsets: Floats
    """[..., groups, tokens]"""
    basis: Floats
    """[..., dim, groups * group]"""
    mean: Floats
    """[..., dim]"""


class PageLayout:
    """The record in which one codec stores one head's keys or values of a page, with its encoder and decoder.

    Keys have their page's mean subtracted before they are encoded, and are stored [width, tokens]. Values are stored
    [tokens, width].
    """

    def __init__(self, codec: Codec, dim: int, keys: bool) -> None:
        self.codec = codec if keys else codec.for_values()
        self.dim = dim
        self.is_keys = keys
        self.is_uniform = codec.family in ("int", "affine", "symmetric")
        """Whether its levels are evenly spaced."""

        self.bits: int
        """The bits of a code. At 16, the codes are float16 numbers."""
        self.width: int
        """How many codes stand for a token."""
        self.group: int
        """How many of those share a scale."""
        if codec.family == "exact":
            self.bits = _FLOAT16_BITS
            self.width = self.group = dim if keys else round_up(dim, VECTOR_LANES)
        elif codec.keys_only:
            _check_rank(codec, dim)
            self.bits = _FLOAT16_BITS
            self.width = self.group = codec.number
        else:
            self.bits = codec.number
            self.group = codec.group or _default_group(codec, dim)
            self.width = round_up(dim, self.group)

        self.basis = self._fixed_basis()
        """The basis of every page, if the codec has one. A sequence's shared basis takes its place."""
        self.dtype = np.dtype(self._fields())

    def shared_basis(self, page: Floats) -> Floats | None:
        """Returns the basis that `basis=shared` fits to a sequence's first page, for all its pages. Otherwise None."""
        if self.codec.basis != "shared":
            return None
        return rotation_bases.principal_components(page - page.mean(-1, keepdims=True), self.width)

    def encode(self, page: Floats, into: Records, shared: Floats | None = None) -> float:
        """Encodes `page` into the records `into`, and returns an estimate of the squared error. Overwrites `page`."""
        fields: dict[str, NDArray[Any]] = {}
        if "mean" in (self.dtype.names or ()):
            mean = to_float16(page.mean(-1, np.float64).astype(np.float32))
            fields["mean"] = pad_axis(mean, VECTOR_LANES, axis=-1)
            page -= mean.astype(np.float32)[..., None]

        basis = self.basis if shared is None else shared
        if self.codec.family == "sketch":
            fields["basis"], coefficients = self._sketch(page)
        elif basis is None:
            coefficients = pad_axis(page, self.group, axis=-2)
        else:
            coefficients = basis.mT @ page

        if self.bits == _FLOAT16_BITS:
            fields["codes"] = to_float16(coefficients if self.is_keys else coefficients.mT)
            error = 0.0
            if self.codec.keys_only:
                error = _projection_error(page, coefficients)
        else:
            by_group = coefficients.reshape(*coefficients.shape[:-2], -1, self.group, PAGE_TOKENS)
            codes, tables, error = self._quantize(by_group)
            codes = codes.reshape(coefficients.shape)
            fields |= tables
            fields["codes"] = quantizers.pack(codes if self.is_keys else codes.mT, self.bits)

        for name, values in fields.items():
            into[name] = values
        return error

    def factors(self, records: Records, shared: Floats | None = None) -> PageFactors:
        """Unpacks records into the terms of the formula."""
        fields: dict[str, Any] = {name: records[name] for name in self.dtype.names or ()}
        codes = fields["codes"] if self.bits == _FLOAT16_BITS else quantizers.unpack(fields["codes"])
        if not self.is_keys:
            codes = codes.mT
        segments = self.codec.segments
        if segments > 1:  # a token has coefficients of 0 on the bases of the other segments
            segment_of_token = np.arange(PAGE_TOKENS) * segments // PAGE_TOKENS
            codes = np.concatenate([codes * (segment_of_token == segment) for segment in range(segments)], -2)

        levels = codes.reshape(*records.shape, -1, self.group, PAGE_TOKENS)
        scales = fields.get("scales", np.ones_like(levels[..., 0, :]))
        offsets = np.zeros(scales.shape, np.float32)
        if self.codec.family == "codebook":
            levels = np.take_along_axis(fields["levels"][..., None, :], levels, -1)
        elif self.codec.family == "rotated":
            levels = quantizers.GAUSSIAN_LEVELS[self.bits][levels]
        elif self.is_uniform:
            offsets = quantizers.uniform_offsets(scales, fields.get("zeros"), self.bits)

        basis = fields.get("basis", self.basis if shared is None else shared)
        if basis is None:
            basis = np.eye(self.dim, self.width)
        mean = fields.get("mean", np.zeros((*records.shape, self.dim)))[..., : self.dim]
        return PageFactors(*(np.asarray(term, np.float32) for term in (levels, scales, offsets, basis, mean)))

    def decode(self, records: Records, shared: Floats | None = None) -> Floats:
        """Returns the page that the records stand for, [..., dim, tokens]."""
        levels, scales, offsets, basis, mean = self.factors(records, shared)
        coefficients = levels * scales[..., None, :] + offsets[..., None, :]
        return np.asarray(mean[..., None] + basis @ coefficients.reshape(*records.shape, -1, PAGE_TOKENS))

    def _fixed_basis(self) -> Floats | None:
        if self.codec.family == "rotated":
            return rotation_bases.hadamard(self.dim, self.group)
        if self.codec.family != "projected":
            return None
        if self.codec.basis == "dct":
            full = rotation_bases.dct(self.dim)
        else:
            next_power_of_two = 1 << (self.dim - 1).bit_length()
            full = rotation_bases.hadamard(self.dim, next_power_of_two)
        return np.linalg.qr(full[:, : self.width]).Q  # Hadamard vectors cut short at `dim` are no longer orthonormal

    def _sketch(self, page: Floats) -> tuple[NDArray[np.float16], Floats]:
        """Fits a basis to each segment of a page. Returns the bases side by side, and the tokens' coefficients."""
        own_bases = []
        coefficients = []
        for segment in np.split(page, self.codec.segments, -1):
            basis = to_float16(rotation_bases.principal_components(segment, self.width))
            own_bases.append(basis)
            coefficients.append(basis.mT @ segment)
        return np.concatenate(own_bases, -1), np.concatenate(coefficients, -1)

    def _quantize(self, x: Floats) -> quantizers.Quantized:
        if self.codec.family == "rotated":
            return quantizers.quantize_gaussian(x, self.bits)
        if self.codec.family == "codebook":
            return quantizers.quantize_codebook(x, self.bits)
        return quantizers.quantize_uniform(x, self.bits, symmetric=self.codec.family != "affine")

    def _fields(self) -> list[tuple[str, str, tuple[int, ...]]]:
        """Returns the name, type and shape of each field of the record, in the order that they are stored."""
        family = self.codec.family
        groups = self.width // self.group
        lines, lanes = (self.width, PAGE_TOKENS) if self.is_keys else (PAGE_TOKENS, self.width)

        fields: list[tuple[str, str, tuple[int, ...]]] = []
        if self.is_keys and family != "exact":
            fields.append(("mean", "<f2", (round_up(self.dim, VECTOR_LANES),)))
        if family == "sketch":
            fields.append(("basis", "<f2", (self.dim, self.codec.segments * self.width)))
        if self.bits == _FLOAT16_BITS:
            fields.append(("codes", "<f2", (lines, lanes)))
            return fields

        if family == "codebook":
            fields.append(("levels", "<f2", (groups, 2**self.bits)))
        else:
            fields.append(("scales", "<f2", (groups, PAGE_TOKENS)))
        if family == "affine":
            fields.append(("zeros", "u1", (groups, PAGE_TOKENS)))
        fields.append(("codes", "<u4", (lines // PACKED_CODES, self.bits, lanes)))
        return fields


def pad_axis(x: NDArray[Any], multiple: int, axis: int) -> NDArray[Any]:
    """Returns `x` with zeros appended along `axis`, up to a multiple. If none are needed, it returns `x` itself."""
    missing = -x.shape[axis] % multiple
    return np.insert(x, [x.shape[axis]] * missing, 0, axis) if missing else x


def _default_group(codec: Codec, dim: int) -> int:
    padded_dim = round_up(dim, PACKED_CODES)
    if codec.family == "int":
        return padded_dim  # one scale for each token
    if codec.family == "rotated":
        largest_power_of_two_factor = padded_dim & -padded_dim
        return min(largest_power_of_two_factor, _MAX_ROTATION_GROUP)
    return PACKED_CODES


def _check_rank(codec: Codec, dim: int) -> None:
    """Refuses a rank above the head's size or, for a sketch, above the tokens of a segment."""
    max_rank = min(dim, PAGE_TOKENS // codec.segments) if codec.family == "sketch" else dim
    if codec.number > max_rank:
        raise TightfitError(f"{codec.family}{codec.number} has too high a rank. The most here is {max_rank}.")


def _projection_error(page: Floats, coefficients: Floats) -> float:
    """Returns the energy that a projection drops, but no less than the noise of its float16 basis.

    Below that, the difference has an arbitrary size and sign, and a page that fits perfectly could seem to fit badly.
    """
    energy = float(np.square(page).sum())
    dropped = energy - float(np.square(coefficients).sum())
    return max(dropped, energy * float(np.finfo(np.float16).eps))
