"""The public numpy reference for the KV codecs: encoding a page, decoding it, and attending on its codes.

The engine stores the same bytes, and its kernels are tested against these functions. Leading dimensions, such as
heads, broadcast as in `numpy.matmul`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tightfit.errors import TightfitError
from tightfit.kv.codecs import Codec
from tightfit.kv.page_layout import PageFactors, PageLayout, Records
from tightfit.kv.quantizers import Floats, to_float16
from tightfit.ops import PAGE_TOKENS


@dataclass(frozen=True)
class Page:
    """The encoded keys or values of up to 64 tokens, as `encode_page` returns them."""

    tokens: int
    _layout: PageLayout
    _records: Records
    _shared_basis: Floats | None

    @property
    def arrays(self) -> dict[str, NDArray[Any]]:
        """Everything that is stored, by name."""
        return {name: self._records[name] for name in self._records.dtype.names or ()}

    @property
    def nbytes(self) -> int:
        return self._records.nbytes

    @property
    def bits_per_value(self) -> float:
        """The rate of a full page, counting its scales and means."""
        return 8 * self._records.itemsize / (PAGE_TOKENS * self._layout.dim)

    def _factors(self) -> PageFactors:
        """Returns the page's factors, without the tokens that pad a partial page."""
        full = self._layout.factors(self._records, self._shared_basis)
        return full._replace(
            levels=full.levels[..., : self.tokens],
            scales=full.scales[..., : self.tokens],
            offsets=full.offsets[..., : self.tokens],
        )


def encode_page(x: ArrayLike, codec: str = "affine4", *, kind: str = "keys", first: Page | None = None) -> Page:
    """Encodes `x` [..., tokens, dim], whose `kind` is "keys" or "values".

    With `basis=shared`, the page uses the basis of the page `first`, if that is given.
    """
    x = np.asarray(x, np.float32)
    if kind not in ("keys", "values"):
        raise TightfitError(f"kind must be keys or values, not {kind!r:.40}.")
    if x.ndim < 2 or not x.size or x.shape[-2] > PAGE_TOKENS:
        raise TightfitError(f"A page is [..., tokens, dim] with 1 to {PAGE_TOKENS} tokens, not {list(x.shape)}.")
    if not np.isfinite(x).all():
        raise TightfitError("A page must not hold a NaN or an infinity.")

    *heads, tokens, dim = x.shape
    layout = PageLayout(Codec.parse(codec), dim, keys=kind == "keys")
    repeated_tokens = np.arange(PAGE_TOKENS) % tokens  # a partial page is filled by repeating it
    page = to_float16(x).mT[..., repeated_tokens].astype(np.float32, "C")

    shared_basis = layout.shared_basis(page)
    if shared_basis is not None and first is not None:
        if first._shared_basis is None or first._shared_basis.shape != shared_basis.shape:
            raise TightfitError("The first page must have the same codec and the same heads.")
        shared_basis = first._shared_basis

    records = np.zeros(heads, layout.dtype)
    layout.encode(page, records, shared_basis)
    return Page(tokens, layout, records, shared_basis)


def decode_page(page: Page) -> Floats:
    """Returns the keys or values that a page stands for, [..., tokens, dim]."""
    return page._layout.decode(page._records, page._shared_basis).mT[..., : page.tokens, :]


def score(page: Page, queries: ArrayLike) -> Floats:
    """Computes `queries @ keys.T` on the codes, from [..., queries, dim] to [..., queries, tokens].

    A single query may be 1-D.
    """
    q = np.asarray(queries, np.float32)
    if q.ndim == 1:
        return score(page, q[None])[..., 0, :]
    levels, scales, offsets, basis, mean = page._factors()
    groups, group = levels.shape[-3:-1]
    rotated = q @ basis
    by_group = rotated.reshape(*rotated.shape[:-1], groups, group).swapaxes(-2, -3)  # [..., groups, queries, group]
    from_levels = (by_group @ levels) * scales[..., None, :]
    from_offsets = by_group.sum(-1, keepdims=True) * offsets[..., None, :]
    return np.asarray((from_levels + from_offsets).sum(-3) + q @ mean[..., None])


def mix(page: Page, weights: ArrayLike) -> Floats:
    """Computes `weights @ values` on the codes, from [..., queries, tokens] to [..., queries, dim].

    A single row of weights may be 1-D.
    """
    w = np.asarray(weights, np.float32)
    if w.ndim == 1:
        return mix(page, w[None])[..., 0, :]
    levels, scales, offsets, basis, mean = page._factors()
    group_weights = w[..., None, :, :]  # the same for every group
    from_levels = (group_weights * scales[..., None, :]) @ levels.mT
    from_offsets = group_weights @ offsets[..., None]
    by_group = (from_levels + from_offsets).swapaxes(-2, -3)  # [..., queries, groups, group]
    coefficients = by_group.reshape(*by_group.shape[:-2], -1)
    return np.asarray(coefficients @ basis.mT + w.sum(-1)[..., None] * mean[..., None, :])


def attend(queries: ArrayLike, keys: Sequence[Page], values: Sequence[Page], scale: float | None = None) -> Floats:
    """Computes attention of every query to every token, with one running softmax across the pages and no mask.

    `scale` multiplies the scores, and is 1 / sqrt(dim) by default.
    """
    q = np.asarray(queries, np.float32)
    if not keys or [page.tokens for page in keys] != [page.tokens for page in values]:
        raise TightfitError("There must be at least one page of keys, and for each a page of as many values.")
    if q.ndim == 1:
        return attend(q[None], keys, values, scale)[..., 0, :]
    if scale is None:
        scale = q.shape[-1] ** -0.5

    max_score: Any = -np.inf
    weight_sum: Any = 0
    weighted_values: Any = 0
    for key_page, value_page in zip(keys, values, strict=True):
        scores = score(key_page, q) * scale
        new_max_score = np.maximum(max_score, scores.max(-1, keepdims=True))
        rescale = np.exp(max_score - new_max_score)
        weights = np.exp(scores - new_max_score)
        weight_sum = weight_sum * rescale + weights.sum(-1, keepdims=True)
        weighted_values = weighted_values * rescale + mix(value_page, weights)
        max_score = new_max_score
    return np.asarray(weighted_values / weight_sum)
