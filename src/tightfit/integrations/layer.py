"""One layer's table of pages: the pinned ones, the encoded middle, and the window of the newest."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from tightfit.errors import TightfitError
from tightfit.integrations.codes import EncodedPages, as_pages
from tightfit.integrations.rotary import turned
from tightfit.kv.codecs import CodecPair
from tightfit.kv.eviction import RECENT_PAGES, KVLimit, merged, salience
from tightfit.kv.page_layout import PageLayout
from tightfit.ops import PAGE_TOKENS

_LARGEST_HALF = torch.finfo(torch.float16).max


class PagedLayer(CacheLayerMixin):
    def __init__(
        self,
        codecs: CodecPair,
        window: int | None = None,
        limit: KVLimit | None = None,
        system_tokens: int = 0,
        frequencies: Tensor | None = None,
    ) -> None:
        """`window` is the model's own sliding window. Of that and the limit, the layer follows the smaller."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.codecs, self.is_sliding = codecs, window is not None
        self.limit = limit if limit and (window is None or window >= limit.tokens) else None
        self.window = None if self.limit else window
        self.frequencies = torch.zeros(0) if frequencies is None else frequencies
        self._system_tokens = system_tokens
        self.reset()

    def reset(self) -> None:
        self.is_initialized, self.seen = False, 0
        self.gone = 0
        """Tokens by which the table is shorter than the text."""
        self.pinned = PAGE_TOKENS * (self.limit.sink_pages(self._system_tokens) if self.limit else 1)
        """In tokens."""
        self.exact: list[Tensor] = []
        """Keys and values, float16 [batch, heads, tokens, dim]: the pinned pages and then the window."""
        self.middle: list[EncodedPages] = []
        """Keys and values."""
        self.shifts = self._saliences = torch.zeros(0)
        """[batch, middle pages], on the CPU. A query turned by its shift sees a page where it lies in the table."""

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        both = key_states, value_states
        layouts = (
            PageLayout(self.codecs.keys, both[0].shape[-1], True),
            PageLayout(self.codecs.values, both[1].shape[-1], False),
        )
        self.middle = [EncodedPages(layout, x) for layout, x in zip(layouts, both, strict=True)]
        self.exact = [x.new_empty((*x.shape[:2], 0, x.shape[-1]), dtype=torch.float16) for x in both]
        self.shifts = torch.zeros(len(key_states), 0, dtype=torch.long, device="cpu")
        self._saliences = self.shifts.float()
        self.is_initialized = True

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """For ordinary attention: the whole table decoded, and then all the new tokens, exact."""
        new = self._accepted(key_states, value_states)
        decoded = []
        for exact, codes, x in zip(self.exact, self.middle, new, strict=True):
            middle = [codes.factors().decode()] if len(codes) else []
            parts = exact[:, :, : self.pinned], *middle, exact[:, :, self.pinned :], x
            decoded.append(torch.cat([part.to(key_states.dtype) for part in parts], 2))
        for _ in self.extend(*new):
            pass
        return decoded[0], decoded[1]

    def extend(self, keys: Tensor, values: Tensor) -> Iterator[slice]:
        """Takes tokens a page at a time, and yields each page's while the table is as their queries must see it."""
        new, done = self._accepted(keys, values), 0
        while done < keys.shape[2]:
            piece = slice(done, min(keys.shape[2], done + PAGE_TOKENS - self.seen % PAGE_TOKENS))
            self.exact = [torch.cat([old, x[:, :, piece]], 2) for old, x in zip(self.exact, new, strict=True)]
            self.seen, done = self.seen + piece.stop - done, piece.stop
            yield piece
            if self.seen % PAGE_TOKENS == 0:
                self._begin_page()

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.exact) + sum(codes.nbytes for codes in self.middle)

    def get_seq_length(self) -> int:
        return self.seen

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.seen - self.gone + query_length, self.gone

    def get_max_length(self) -> int:
        return -1

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        self._change_batch(lambda x: x[torch.as_tensor(indices, device=x.device)])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._change_batch(lambda x: x.repeat_interleave(repeats, 0))

    def _change_batch(self, change: Callable[[Tensor], Tensor]) -> None:
        if self.is_initialized:
            self.exact = [change(x) for x in self.exact]
            self.shifts, self._saliences = change(self.shifts), change(self._saliences)
            for codes in self.middle:
                codes.change_batch(change)

    def _accepted(self, keys: Tensor, values: Tensor) -> list[Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
        if len(keys) != len(self.exact[0]):
            raise TightfitError(
                f"This cache holds a batch of {len(self.exact[0])}, not {len(keys)}. Make a new one, or call reset()."
            )
        return [x.detach().float().clamp(-_LARGEST_HALF, _LARGEST_HALF).half() for x in (keys, values)]

    def _begin_page(self) -> None:
        if self.seen == PAGE_TOKENS:
            self.middle[0].share_basis(self.exact[0])
        recent = self.limit.window_pages if self.limit else RECENT_PAGES
        if self.exact[0].shape[2] == self.pinned + recent * PAGE_TOKENS:
            self._encode_oldest()
        if self.limit and self.seen - self.gone == self.limit.tokens:
            self._make_room(self.limit)
        while self.window and self.gone + PAGE_TOKENS <= self.seen - self.window + 1:
            if self.pinned or not len(self.middle[0]):
                self.exact, self.pinned = [x[:, :, PAGE_TOKENS:].clone() for x in self.exact], 0
            else:
                self._drop(torch.zeros_like(self.shifts[:, :1]))
            self.gone += PAGE_TOKENS

    def _encode_oldest(self) -> None:
        start, stop = self.pinned, self.pinned + PAGE_TOKENS
        scores = [0.0] * len(self.shifts)  # among equals, the oldest page goes
        if self.limit and self.limit.policy == "salient":
            scores = [salience(keys[:, 0]) for keys in as_pages(self.exact[0][:, :, start:stop])]
        self._saliences = torch.cat([self._saliences, self._saliences.new_tensor(scores)[:, None]], 1)
        self.shifts = torch.nn.functional.pad(self.shifts, (0, 1))
        for codes, x in zip(self.middle, self.exact, strict=True):
            codes.append(x[:, :, start:stop])
        self.exact = [torch.cat([x[:, :, :start], x[:, :, stop:]], 2) for x in self.exact]

    def _make_room(self, limit: KVLimit) -> None:
        before = len(self.middle[0])
        if limit.policy == "spectral":
            self._merge(limit.bands(self.pinned // PAGE_TOKENS))
        else:
            self._drop(self._saliences.argmin(1, keepdim=True))
        self.gone += (before - len(self.middle[0])) * PAGE_TOKENS

    def _drop(self, page: Tensor) -> None:
        """[batch, 1]. The pages before it come a page nearer to the query."""
        places = torch.arange(self.shifts.shape[1] - 1, device="cpu")
        kept = places + (places >= page)
        self.shifts = self.shifts.gather(1, kept) - PAGE_TOKENS * (places < page)
        self._saliences = self._saliences.gather(1, kept)
        for codes in self.middle:
            codes.keep_pages(kept.to(codes.device))

    def _merge(self, bands: int) -> None:
        """Keys are turned to where they end up, just before the window, so their shifts stay 0."""
        keys, values = (codes.factors().decode().cpu() for codes in self.middle)
        places, tokens = torch.arange(keys.shape[2], device="cpu"), bands * PAGE_TOKENS
        keys = turned(_merged(turned(keys, -places, self.frequencies), tokens), places[-tokens:], self.frequencies)
        for codes, x in zip(self.middle, (keys, _merged(values, tokens)), strict=True):
            codes.keep_pages(self.shifts[:, :0].to(codes.device))
            codes.append(x)
        self.shifts, self._saliences = self.shifts[:, :bands], self._saliences[:, :bands]


def _merged(x: Tensor, tokens: int) -> Tensor:
    """[batch, heads, tokens, dim], as fewer tokens."""
    rows = merged(np.ascontiguousarray(x.mT.flatten(0, 2).numpy()), tokens)
    return torch.from_numpy(rows).view(*x.shape[:2], -1, tokens).mT
