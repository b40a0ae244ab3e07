"""The size of a cache and of its records, which follow from the heads and the options."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from tightfit import ops
from tightfit.errors import TightfitError
from tightfit.kv.codecs import EXACT, GROUPS, CodecPair
from tightfit.kv.eviction import RECENT_PAGES, pages_for
from tightfit.kv.options import KVOptions
from tightfit.kv.page_layout import VECTOR, PageLayout, padded
from tightfit.kv.quantizers import GAUSSIAN, Floats
from tightfit.ops import PAGE_TOKENS
from tightfit.platform.arena import ALIGNMENT
from tightfit.sizes import MB, round_up

PAGES_PER_ESCAPE = 32
_PER_PAGE, _PER_TRACK = 256, 1536
_ENCODING_COPIES = 8  # of a page's keys, as floats
_LINEAR_ALGEBRA = 8 * MB  # the code and buffers of BLAS, LAPACK and the FFT


class PageShape:
    """One page of one layer: a record for each head. A latent has keys alone."""

    def __init__(self, heads: int, dim: int, latent: bool, codecs: CodecPair) -> None:
        if latent and (codecs.keys.keys_only or codecs.keys != codecs.values):
            raise TightfitError("This model's keys and values are one latent. Give --kv one codec, such as affine4.")
        self.halves = {"keys": PageLayout(codecs.keys, dim, True)}
        if not latent:
            self.halves["values"] = PageLayout(codecs.values, dim, False)
        self.dtype = np.dtype([(name, layout.dtype) for name, layout in self.halves.items()])
        self.bytes, self.values = heads * self.dtype.itemsize, heads * dim * PAGE_TOKENS * len(self.halves)
        self.codings = self.codings_with(None)

    def codings_with(self, shared: Floats | None) -> tuple[ops.Coding, ops.Coding]:
        """The keys' and the values', for the kernels."""
        keys = _coding(self.halves["keys"], 0, shared)
        values = self.halves.get("values")
        return keys, _coding(values, self.halves["keys"].dtype.itemsize, None) if values else keys


_page_shape = cache(PageShape)


class LayerShape:
    def __init__(self, heads: ops.Heads, codecs: CodecPair, options: KVOptions) -> None:
        self.heads, self.limit, self.encodes = heads, options.limit, codecs != EXACT
        self.exact, self.encoded = (
            _page_shape(heads.kv, heads.dim, heads.latent > 0, each) for each in (EXACT, codecs)
        )
        self.recent = self.limit.window_pages if self.limit else RECENT_PAGES
        self.exact_first = max(4, self.limit.pages // 8) if self.limit else 1
        """The most pinned pages that stay exact. A longer system prompt is kept, but encoded."""
        self.is_exact = not self.encodes and not self.limit
        """Whether every page stays as it was written."""

    def slots(self, pages: int, sequences: int) -> tuple[int, int]:
        """Of exact pages and of encoded ones, for sequences that have so many pages together."""
        if not self.encodes:
            return pages, 0
        exact = sequences * (self.exact_first + self.recent + 1) + pages // PAGES_PER_ESCAPE
        return min(exact, pages), max(0, pages - 1 - self.recent)

    def bytes(self, pages: int, sequences: int) -> int:
        exact, encoded = self.slots(pages, sequences)
        return round_up(exact * self.exact.bytes + encoded * self.encoded.bytes, ALIGNMENT)


class CacheShape:
    def __init__(self, heads: Sequence[ops.Heads], options: KVOptions) -> None:
        """`heads` are those of the layers that attend."""
        if len(options.codecs) not in (1, len(heads)):
            raise TightfitError(
                f"--kv lists {len(options.codecs)} codecs, and {len(heads)} layers of this model attend."
            )
        codecs = options.codecs * (len(heads) // len(options.codecs))
        self.layers = [LayerShape(each, pair, options) for each, pair in zip(heads, codecs, strict=True)]
        self.limit = options.limit
        self.is_exact = all(layer.is_exact for layer in self.layers)
        self.private_pages = 0 if self.is_exact else RECENT_PAGES
        """See `KVCapacity`."""

    def pages(self, context: int, sequences: int) -> int:
        """The fewest: sequences share one context and a fork's end but, with a limit, each has room of its own."""
        if self.limit:
            return sequences * min(pages_for(context), self.limit.pages)
        return pages_for(context) + (sequences > 1) * (1 + self.private_pages)

    def sizes(self, pages: int, sequences: int) -> list[int]:
        return [layer.bytes(pages, sequences) for layer in self.layers]

    def overhead(self, pages: int, sequences: int) -> int:
        """What the tracks, encoding and the policies take outside the arena."""
        size = len(self.layers) * (pages * _PER_PAGE + sequences * _PER_TRACK)
        if self.is_exact:
            return size
        floats, dim = max(4 * each.exact.values for each in self.layers), max(each.heads.dim for each in self.layers)
        size += _LINEAR_ALGEBRA + _ENCODING_COPIES * floats + 32 * dim * dim
        if self.limit and self.limit.policy == "spectral":
            size += self.limit.pages * (floats // 2 + 32 * PAGE_TOKENS * (dim + 32))
        for layer in self.layers:
            if (keys := layer.encoded.halves["keys"]).codec.basis == "shared":
                size += sequences * 12 * layer.heads.kv * round_up(dim, VECTOR) * round_up(keys.width, VECTOR)
        return size


def attention_bytes(heads: ops.Heads) -> int:
    """What each thread takes, with any codec."""
    return ops.attention_bytes(round_up(heads.dim, max(GROUPS)))


def _coding(layout: PageLayout, start: int, shared: Floats | None) -> ops.Coding:
    names = {"basis": "own_basis", "levels": "own_levels"}
    places = {names.get(name, name): start + field[1] for name, field in (layout.dtype.fields or {}).items()}
    arrays = {"levels": GAUSSIAN[layout.bits]} if layout.codec.family == "rotated" else {}
    if (basis := layout.basis if shared is None else shared) is not None:
        by_head = basis.reshape(-1, *basis.shape[-2:])
        for name, matrix in (("basis", by_head), ("back", by_head.mT)):
            arrays[name] = np.ascontiguousarray(padded(matrix, VECTOR, -1))
    return ops.Coding(layout.bits, layout.width, layout.group, layout.codec.segments, **places, **arrays)  # type: ignore[arg-type]
