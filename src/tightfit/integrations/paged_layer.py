"""One layer of a `TightfitCache`: its pages, and the rules that encode and evict them."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from tightfit.errors import TightfitError
from tightfit.integrations.encoded_pages import EncodedPages, to_numpy_pages
from tightfit.integrations.rotary import rotate
from tightfit.kv.codecs import CodecPair
from tightfit.kv.eviction import RECENT_PAGES, KVLimit, merge_low_bands, salience
from tightfit.kv.page_layout import PageLayout
from tightfit.ops import PAGE_TOKENS

_FLOAT16_MAX = torch.finfo(torch.float16).max
_UNLIMITED_LENGTH = -1  # as transformers spells it


class PagedLayer(CacheLayerMixin):
    """One layer's keys and values, in pages of 64 tokens.

    In the order of the text, it holds the sink pages (exact), the middle pages (encoded) and the recent pages (exact).
    Pages are encoded and evicted only when a page fills, so the result does not depend on how the text is chunked.

    Args:
        sliding_window: The model's own window for this layer. Of that and `limit`, the layer follows the smaller.
        system_tokens: With a limit, the sink pages cover this many tokens.
        frequencies: The layer's RoPE frequencies, which a limit needs.
    """

    def __init__(
        self,
        codecs: CodecPair,
        *,
        sliding_window: int | None = None,
        limit: KVLimit | None = None,
        system_tokens: int = 0,
        frequencies: Tensor | None = None,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.is_sliding = sliding_window is not None
        window_is_smaller = limit is not None and sliding_window is not None and sliding_window < limit.tokens
        self.limit = None if window_is_smaller else limit
        self.frequencies = torch.zeros(0) if frequencies is None else frequencies
        self._window_tokens = None if self.limit else sliding_window
        self._codecs = codecs
        self._system_tokens = system_tokens
        self.reset()

    def reset(self) -> None:
        self.is_initialized = False
        self.seen_tokens = 0
        self.evicted_tokens = 0
        """How many tokens shorter the cache is than the text."""
        sink_pages = self.limit.sink_pages(self._system_tokens) if self.limit else 1
        self.sink_tokens = sink_pages * PAGE_TOKENS
        self.exact: list[Tensor] = []
        """The keys and the values of the sink pages and then the recent pages: float16 [batch, heads, tokens, dim]."""
        self.encoded: list[EncodedPages] = []
        """The keys and the values of the middle pages."""
        self.position_shifts = torch.zeros(0)
        """[batch, middle pages], on the CPU. A query rotated by a page's shift sees it at its position in the cache."""
        self._saliences = torch.zeros(0)
        """[batch, middle pages], on the CPU. The page with the lowest is evicted first."""

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """Creates the empty tensors, once the first tokens show their shapes and device."""
        key_layout = PageLayout(self._codecs.keys, key_states.shape[-1], keys=True)
        value_layout = PageLayout(self._codecs.values, value_states.shape[-1], keys=False)
        self.encoded = [EncodedPages(key_layout, like=key_states), EncodedPages(value_layout, like=value_states)]
        self.exact = [
            states.new_empty((*states.shape[:2], 0, states.shape[-1]), dtype=torch.float16)
            for states in (key_states, value_states)
        ]
        self.position_shifts = torch.zeros(len(key_states), 0, dtype=torch.long, device="cpu")
        self._saliences = self.position_shifts.float()
        self.is_initialized = True

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Appends tokens, and returns keys and values for ordinary attention: the cache decoded, then the new tokens.

        All the new tokens are returned exact, even those that this call encodes.
        """
        incoming = self._prepare(key_states, value_states)
        decoded = []
        for exact, encoded, new in zip(self.exact, self.encoded, incoming, strict=True):
            parts = [exact[:, :, : self.sink_tokens]]
            if len(encoded):
                parts.append(encoded.factors().decode())
            parts += [exact[:, :, self.sink_tokens :], new]
            decoded.append(torch.cat([part.to(key_states.dtype) for part in parts], dim=2))
        for _ in self.append_by_page(*incoming):
            pass
        keys, values = decoded
        return keys, values

    def append_by_page(self, keys: Tensor, values: Tensor) -> Iterator[slice]:
        """Appends tokens up to one page boundary at a time, and yields the slice of the input that it just appended.

        At each yield, the cache is as the queries of those tokens must see it.
        """
        incoming = self._prepare(keys, values)
        num_tokens = keys.shape[2]
        start = 0
        while start < num_tokens:
            free_in_page = PAGE_TOKENS - self.seen_tokens % PAGE_TOKENS
            stop = min(num_tokens, start + free_in_page)
            self.exact = [
                torch.cat([old, new[:, :, start:stop]], dim=2) for old, new in zip(self.exact, incoming, strict=True)
            ]
            self.seen_tokens += stop - start
            yield slice(start, stop)
            if self.seen_tokens % PAGE_TOKENS == 0:
                self._begin_page()
            start = stop

    @property
    def nbytes(self) -> int:
        return sum(states.nbytes for states in self.exact) + sum(pages.nbytes for pages in self.encoded)

    def get_seq_length(self) -> int:
        return self.seen_tokens

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        """Returns how many keys the next call's mask covers, and the position of the first."""
        return self.seen_tokens - self.evicted_tokens + query_length, self.evicted_tokens

    def get_max_length(self) -> int:
        return _UNLIMITED_LENGTH

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        self._map_batch(lambda x: x[torch.as_tensor(indices, device=x.device)])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._map_batch(lambda x: x.repeat_interleave(repeats, dim=0))

    def _map_batch(self, change: Callable[[Tensor], Tensor]) -> None:
        """Applies `change`, which selects or repeats sequences, to every tensor that has a batch dimension."""
        if not self.is_initialized:
            return
        self.exact = [change(states) for states in self.exact]
        self.position_shifts = change(self.position_shifts)
        self._saliences = change(self._saliences)
        for pages in self.encoded:
            pages.map_batch(change)

    def _prepare(self, keys: Tensor, values: Tensor) -> list[Tensor]:
        """Initializes the layer if need be, checks the batch size, and returns the keys and the values as float16."""
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
        batch = len(self.exact[0])
        if len(keys) != batch:
            raise TightfitError(
                f"This cache holds a batch of {batch}, not {len(keys)}. Make a new one, or call reset()."
            )
        return [states.detach().float().clamp(-_FLOAT16_MAX, _FLOAT16_MAX).half() for states in (keys, values)]

    def _begin_page(self) -> None:
        """Encodes and evicts older pages as needed, after one page has filled and before the next begins."""
        if self.seen_tokens == PAGE_TOKENS:
            self.encoded[0].fit_shared_basis(self.exact[0])
        recent_pages = self.limit.window_pages if self.limit else RECENT_PAGES
        if self.exact[0].shape[2] == self.sink_tokens + recent_pages * PAGE_TOKENS:
            self._encode_oldest_recent_page()
        if self.limit and self.seen_tokens - self.evicted_tokens == self.limit.tokens:
            self._evict_by_policy(self.limit)
        if self._window_tokens:
            self._evict_pages_before(self.seen_tokens - self._window_tokens + 1)

    def _encode_oldest_recent_page(self) -> None:
        """Moves the oldest of the recent pages to the end of the middle."""
        start = self.sink_tokens
        stop = start + PAGE_TOKENS
        saliences = [0.0] * len(self.position_shifts)  # among equals, the oldest page is evicted
        if self.limit and self.limit.policy == "salient":
            key_pages = to_numpy_pages(self.exact[0][:, :, start:stop])
            saliences = [salience(sequence[:, 0]) for sequence in key_pages]
        self._saliences = torch.cat([self._saliences, self._saliences.new_tensor(saliences)[:, None]], dim=1)
        self.position_shifts = torch.nn.functional.pad(self.position_shifts, (0, 1))
        for pages, states in zip(self.encoded, self.exact, strict=True):
            pages.append(states[:, :, start:stop])
        self.exact = [torch.cat([states[:, :, :start], states[:, :, stop:]], dim=2) for states in self.exact]

    def _evict_pages_before(self, position: int) -> None:
        """Evicts the pages that lie wholly before `position`, where a sliding window begins. The sink page goes too."""
        while self.evicted_tokens + PAGE_TOKENS <= position:
            oldest_is_exact = self.sink_tokens > 0 or len(self.encoded[0]) == 0
            if oldest_is_exact:
                self.exact = [states[:, :, PAGE_TOKENS:].clone() for states in self.exact]
                self.sink_tokens = 0
            else:
                first_page = torch.zeros_like(self.position_shifts[:, :1])
                self._drop_middle_page(first_page)
            self.evicted_tokens += PAGE_TOKENS

    def _evict_by_policy(self, limit: KVLimit) -> None:
        """Shrinks the middle of a full cache."""
        pages_before = len(self.encoded[0])
        if limit.policy == "spectral":
            self._merge_middle(limit.band_pages(self.sink_tokens // PAGE_TOKENS))
        else:
            self._drop_middle_page(self._saliences.argmin(dim=1, keepdim=True))
        self.evicted_tokens += (pages_before - len(self.encoded[0])) * PAGE_TOKENS

    def _drop_middle_page(self, dropped: Tensor) -> None:
        """Drops each sequence's page at index `dropped`, [batch, 1]. Earlier pages move a page nearer to the query."""
        new_indices = torch.arange(self.position_shifts.shape[1] - 1, device="cpu")
        old_indices = torch.where(new_indices < dropped, new_indices, new_indices + 1)
        moved_by = torch.where(new_indices < dropped, PAGE_TOKENS, 0)
        self.position_shifts = self.position_shifts.gather(1, old_indices) - moved_by
        self._saliences = self._saliences.gather(1, old_indices)
        for pages in self.encoded:
            pages.keep_pages(old_indices.to(pages.device))

    def _merge_middle(self, num_pages: int) -> None:
        """Merges the middle into `num_pages` pages, by the `spectral` policy.

        Keys are merged without their RoPE. They are then rotated to where they end up, just before the recent pages,
        so their position shifts stay 0.
        """
        keys, values = (pages.factors().decode().cpu() for pages in self.encoded)
        positions = torch.arange(keys.shape[2], device="cpu")
        num_tokens = num_pages * PAGE_TOKENS
        keys = rotate(keys, -positions, self.frequencies)
        keys = _merge_tokens(keys, num_tokens)
        keys = rotate(keys, positions[-num_tokens:], self.frequencies)
        values = _merge_tokens(values, num_tokens)

        no_pages = self.position_shifts[:, :0]
        for pages, states in zip(self.encoded, (keys, values), strict=True):
            pages.keep_pages(no_pages.to(pages.device))
            pages.append(states)
        self.position_shifts = self.position_shifts[:, :num_pages]
        self._saliences = self._saliences[:, :num_pages]


def _merge_tokens(x: Tensor, num_tokens: int) -> Tensor:
    """Shortens [batch, heads, tokens, dim] to `num_tokens` tokens, which keep its lowest frequencies along time."""
    batch, heads = x.shape[:2]
    rows = np.ascontiguousarray(x.mT.flatten(0, 2).numpy())  # [batch * heads * dim, tokens]
    return torch.from_numpy(merge_low_bands(rows, num_tokens)).view(batch, heads, -1, num_tokens).mT
