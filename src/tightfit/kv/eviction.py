"""The limit of a constant-size KV cache (`--kv-limit`), and the arithmetic of its eviction policies.

A limited cache has three parts, in this order:

    sink pages (the first page, or the system prompt) | the middle | the window of the newest tokens

When it is full and a new page begins, the policy frees pages in the middle. Positions count within the cache, and not
within the text.
"""

from dataclasses import dataclass, replace

import numpy as np

from tightfit.errors import TightfitError, check_integer
from tightfit.kv.quantizers import Floats
from tightfit.ops import PAGE_TOKENS

POLICIES = ("window", "salient", "spectral")
RECENT_PAGES = 2
"""The newest pages, which no codec touches: the one being filled, and the one before it."""

_DEFAULT_WINDOW_DIVISOR = 4  # `salient` and `spectral` give the window a quarter of the limit
_SALIENT_KEYS = 4  # how many of a page's keys, in each head, decide its salience
_FFT_ROWS = 16  # rows that are transformed at once, which bounds the temporaries


def pages_for(tokens: int) -> int:
    """Returns how many pages hold this many tokens."""
    return -(-tokens // PAGE_TOKENS)


@dataclass(frozen=True)
class KVLimit:
    """The most pages that a sequence may keep in each layer, and the policy that holds it to them."""

    pages: int
    policy: str
    requested_window_pages: int | None
    """From `--kv-window`, if it was given."""
    requested_band_pages: int | None
    """From `--kv-bands`, if it was given."""

    @classmethod
    def from_options(
        cls, tokens: int | None, policy: str | None, window: int | None, bands: int | None
    ) -> "KVLimit | None":
        """Checks the options, whose sizes are in tokens, and returns their limit. None means that there is no limit."""
        if tokens is None:
            for flag, value in {"--kv-policy": policy, "--kv-window": window, "--kv-bands": bands}.items():
                if value is not None:
                    raise TightfitError(f"{flag} applies only to a cache of constant size. Add --kv-limit TOKENS.")
            return None

        pages = check_integer("--kv-limit", tokens, 1) // PAGE_TOKENS
        policy = "window" if policy is None else str(policy).strip().lower()
        if policy not in POLICIES:
            raise TightfitError(f"There is no --kv-policy {policy!r:.40}. There are: {', '.join(POLICIES)}.")
        if bands is not None and policy != "spectral":
            raise TightfitError("--kv-bands is only for --kv-policy spectral. Use that policy, or leave the flag out.")
        limit = cls(
            pages=pages,
            policy=policy,
            requested_window_pages=_optional_pages("--kv-window", window),
            requested_band_pages=_optional_pages("--kv-bands", bands),
        )
        limit.sink_pages(system_tokens=0)  # refuses a limit that is too small even without a system prompt
        return limit

    @property
    def tokens(self) -> int:
        return self.pages * PAGE_TOKENS

    @property
    def window_pages(self) -> int:
        """The pages of the window, including the one that is being filled."""
        if self.requested_window_pages:
            return 1 + self.requested_window_pages
        if self.policy == "window":
            return RECENT_PAGES
        return max(RECENT_PAGES, self.pages // _DEFAULT_WINDOW_DIVISOR)

    def sink_pages(self, system_tokens: int) -> int:
        """Returns how many leading pages are never evicted. Refuses a system prompt that leaves too few others."""
        sink_pages = max(1, pages_for(system_tokens))
        if sink_pages + self._min_middle_pages + self.window_pages > self.pages:
            raise self._too_small_error(system_tokens, sink_pages)
        return sink_pages

    def band_pages(self, sink_pages: int) -> int:
        """Returns how many pages `spectral` merges the middle into. The default is half of the middle."""
        return self.requested_band_pages or max(1, (self.pages - sink_pages - self.window_pages) // 2)

    @property
    def _min_middle_pages(self) -> int:
        if self.policy == "window":
            return 0
        return self.requested_band_pages or 1

    def _too_small_error(self, system_tokens: int, sink_pages: int) -> TightfitError:
        # The default window grows with the limit, so raise the limit until it holds its own window.
        enough = self
        while (needed_pages := sink_pages + self._min_middle_pages + enough.window_pages) > enough.pages:
            enough = replace(self, pages=needed_pages)

        sink = f"the system prompt ({system_tokens:,} tokens)" if system_tokens else f"the first {PAGE_TOKENS} tokens"
        contents = f"{sink}, a window of {(self.window_pages - 1) * PAGE_TOKENS:,} tokens"
        if self._min_middle_pages:
            contents += " and the older ones that the policy keeps"
        return TightfitError(
            f"--kv-limit is too small for {contents}, in pages of {PAGE_TOKENS}. "
            f"Use --kv-limit {enough.tokens} or more."
        )


def _optional_pages(flag: str, tokens: int | None) -> int | None:
    """Checks a flag that counts tokens, and rounds it up to pages."""
    return None if tokens is None else pages_for(check_integer(flag, tokens, 1))


def salience(keys: Floats) -> float:
    """Scores a page by how far its most distinct keys point from its mean key (KeyDiff, arXiv 2504.15364).

    `keys` is [heads, dim, tokens]. The score is minus the mean of each head's lowest cosines.
    """
    mean = keys.mean(-1, keepdims=True)
    norms = np.sqrt(np.square(keys).sum(-2) * np.square(mean).sum(-2)).clip(1e-30)
    cosines = (keys * mean).sum(-2) / norms
    return -float(np.sort(cosines)[..., :_SALIENT_KEYS].mean())


def merge_low_bands(x: Floats, bands: int) -> Floats:
    """Shrinks `x` [dim, tokens] to [dim, bands] by keeping the lowest bands of a DCT along time (arXiv 2505.00570).

    The DCT is computed as the Fourier transform of the signal followed by its mirror image. The two differ only by a
    phase of half a step, which `correction` moves from the old length to the new.
    """
    tokens = x.shape[-1]
    correction = np.exp(0.5j * np.pi * np.arange(bands) * (1 / bands - 1 / tokens)) * bands / tokens
    out = np.empty((len(x), bands), np.float32)
    for start in range(0, len(x), _FFT_ROWS):
        rows = x[start : start + _FFT_ROWS]
        spectrum = np.fft.rfft(np.concatenate([rows, rows[:, ::-1]], -1))[:, :bands]
        out[start : start + _FFT_ROWS] = np.fft.irfft(spectrum * correction, 2 * bands)[:, :bands]
    return out
