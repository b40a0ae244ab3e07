"""Attention on encoded pages in plain numpy. The engine stores the same bytes, and its kernels must match this.

Leading dimensions, such as heads, broadcast as in `numpy.matmul`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tightfit.errors import TightfitError
from tightfit.kv.codecs import Codec
from tightfit.kv.page_layout import PageFactors, PageLayout, Records
from tightfit.kv.quantizers import Floats, halved
from tightfit.ops import PAGE_TOKENS


@dataclass(frozen=True)
class Page:
    """Up to 64 tokens' keys or values, encoded. Made by `encode_page`."""

    tokens: int
    _layout: PageLayout
    _records: Records
    _shared: Floats | None

    @property
    def arrays(self) -> dict[str, NDArray[Any]]:
        """All that is stored, by name."""
        return {name: self._records[name] for name in self._records.dtype.names or ()}

    @property
    def nbytes(self) -> int:
        return self._records.nbytes

    @property
    def bits_per_value(self) -> float:
        """Of a full page."""
        return 8 * self._records.itemsize / (PAGE_TOKENS * self._layout.dim)

    def _factors(self) -> PageFactors:
        whole = self._layout.factors(self._records, self._shared)
        return PageFactors(*(each[..., : self.tokens] for each in whole[:3]), whole.basis, whole.mean)  # type: ignore[call-arg]


def encode_page(x: ArrayLike, codec: str = "affine4", *, kind: str = "keys", first: Page | None = None) -> Page:
    """Encodes `x` [..., tokens, dim], which is `keys` or `values`. `basis=shared` takes the `first` page's basis."""
    x = np.asarray(x, np.float32)
    if kind not in ("keys", "values"):
        raise TightfitError(f"kind must be keys or values, not {kind!r:.40}.")
    if x.ndim < 2 or not x.size or x.shape[-2] > PAGE_TOKENS:
        raise TightfitError(f"A page is [..., tokens, dim] with 1 to {PAGE_TOKENS} tokens, not {list(x.shape)}.")
    if not np.isfinite(x).all():
        raise TightfitError("A page must not hold a NaN or an infinity.")
    *heads, tokens, dim = x.shape
    layout = PageLayout(Codec.parse(codec), dim, kind == "keys")
    page = halved(x).mT[..., np.arange(PAGE_TOKENS) % tokens].astype(np.float32, "C")  # a partial page repeats itself
    records, shared = np.zeros(heads, layout.dtype), layout.shared_basis(page)
    if shared is not None and first is not None:
        if first._shared is None or first._shared.shape != shared.shape:
            raise TightfitError("The first page must have the same codec and the same heads.")
        shared = first._shared
    layout.encode(page, records, shared)
    return Page(tokens, layout, records, shared)


def decode_page(page: Page) -> Floats:
    """[..., tokens, dim]"""
    return page._layout.decode(page._records, page._shared).mT[..., : page.tokens, :]


def score(page: Page, queries: ArrayLike) -> Floats:
    """`queries @ keys.T`, from the codes: [..., queries, dim] gives [..., queries, tokens]. One row may be 1-D."""
    q = np.asarray(queries, np.float32)
    if q.ndim == 1:
        return score(page, q[None])[..., 0, :]
    levels, scales, offsets, basis, mean = page._factors()
    turned = q @ basis
    by_group = turned.reshape(*turned.shape[:-1], *levels.shape[-3:-1]).swapaxes(-2, -3)
    dots = (by_group @ levels) * scales[..., None, :] + by_group.sum(-1, keepdims=True) * offsets[..., None, :]
    return np.asarray(dots.sum(-3) + q @ mean[..., None])


def mix(page: Page, weights: ArrayLike) -> Floats:
    """`weights @ values`, from the codes: [..., queries, tokens] gives [..., queries, dim]. One row may be 1-D."""
    w = np.asarray(weights, np.float32)
    if w.ndim == 1:
        return mix(page, w[None])[..., 0, :]
    levels, scales, offsets, basis, mean = page._factors()
    each = w[..., None, :, :]
    by_group = ((each * scales[..., None, :]) @ levels.mT + each @ offsets[..., None]).swapaxes(-2, -3)
    return np.asarray(by_group.reshape(*by_group.shape[:-2], -1) @ basis.mT + w.sum(-1)[..., None] * mean[..., None, :])


def attend(queries: ArrayLike, keys: Sequence[Page], values: Sequence[Page], scale: float | None = None) -> Floats:
    """Every query attends to every token, with one running softmax across the pages. `scale` is 1 / sqrt(dim)."""
    q = np.asarray(queries, np.float32)
    if not keys or [page.tokens for page in keys] != [page.tokens for page in values]:
        raise TightfitError("There must be pages of keys, and for each a page of as many values.")
    if q.ndim == 1:
        return attend(q[None], keys, values, scale)[..., 0, :]
    peak: Any = -np.inf
    total: Any = 0
    mixed: Any = 0
    for key_page, value_page in zip(keys, values, strict=True):
        scores = score(key_page, q) * (q.shape[-1] ** -0.5 if scale is None else scale)
        before, peak = peak, np.maximum(peak, scores.max(-1, keepdims=True))
        decay, weights = np.exp(before - peak), np.exp(scores - peak)
        total, mixed = total * decay + weights.sum(-1, keepdims=True), mixed * decay + mix(value_page, weights)
    return np.asarray(mixed / total)
