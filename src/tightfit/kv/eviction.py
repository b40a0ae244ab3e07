"""A cache of constant size: what it keeps, and the arithmetic of its policies.

Its pages are, in order: pinned (the first, or the system prompt's), the middle, and the window of the newest tokens.
When it is full and a page begins, the policy makes room in the middle. Positions count within the cache.
"""

from dataclasses import dataclass, replace

import numpy as np

from tightfit.errors import TightfitError, check_integer
from tightfit.kv.quantizers import Floats
from tightfit.ops import PAGE_TOKENS

POLICIES = ("window", "salient", "spectral")
RECENT_PAGES = 2
"""The newest pages, which no codec touches: the one being filled, and the one before."""
_STANDOUTS = 4  # of a page's keys
_COLUMNS_AT_ONCE = 16


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(frozen=True)
class KVLimit:
    """In pages."""

    pages: int
    policy: str
    asked_window: int | None
    asked_bands: int | None

    @classmethod
    def of(cls, tokens: int | None, policy: str | None, window: int | None, bands: int | None) -> "KVLimit | None":
        """From the options, which are in tokens."""
        if tokens is None:
            for flag, value in {"--kv-policy": policy, "--kv-window": window, "--kv-bands": bands}.items():
                if value is not None:
                    raise TightfitError(f"{flag} says what a cache of constant size keeps. Add --kv-limit TOKENS.")
            return None
        pages = check_integer("--kv-limit", tokens, 1) // PAGE_TOKENS
        policy = "window" if policy is None else str(policy).strip().lower()
        if policy not in POLICIES:
            raise TightfitError(f"There is no --kv-policy {policy!r:.40}. There are: {', '.join(POLICIES)}.")
        if bands is not None and policy != "spectral":
            raise TightfitError("--kv-bands is for --kv-policy spectral.")
        asked = {"--kv-window": window, "--kv-bands": bands}
        limit = cls(
            pages, policy, *(None if n is None else pages_for(check_integer(flag, n, 1)) for flag, n in asked.items())
        )
        limit.sink_pages(0)
        return limit

    @property
    def tokens(self) -> int:
        return self.pages * PAGE_TOKENS

    @property
    def window_pages(self) -> int:
        """The window, with the page that is being filled."""
        if self.asked_window:
            return 1 + self.asked_window
        return RECENT_PAGES if self.policy == "window" else max(RECENT_PAGES, self.pages // 4)

    def sink_pages(self, system_tokens: int) -> int:
        """The pages that stay for good. Refuses a system prompt that leaves the policy no room."""
        pinned = max(1, pages_for(system_tokens))
        middle = {"window": 0, "salient": 1, "spectral": self.asked_bands or 1}[self.policy]
        if (least := pinned + middle + self.window_pages) > self.pages:
            while least < (needed := pinned + middle + replace(self, pages=least).window_pages):
                least = needed  # since the default window grows with the limit
            start = f"the system prompt ({system_tokens:,} tokens)" if system_tokens else "the first 64 tokens"
            raise TightfitError(
                f"--kv-limit is too small for {start}, a window of {(self.window_pages - 1) * PAGE_TOKENS:,} tokens"
                f"{' and the older ones that the policy keeps' * bool(middle)}, in pages of {PAGE_TOKENS}. "
                f"Use --kv-limit {least * PAGE_TOKENS} or more."
            )
        return pinned

    def bands(self, pinned: int) -> int:
        """What `spectral` merges the middle into. By default that is half of it."""
        return self.asked_bands or max(1, (self.pages - pinned - self.window_pages) // 2)


def salience(keys: Floats) -> float:
    """How far a page's most distinct keys point from its mean key (KeyDiff, arXiv 2504.15364). [heads, dim, tokens]"""
    mean = keys.mean(-1, keepdims=True)
    lengths = np.sqrt(np.square(keys).sum(-2) * np.square(mean).sum(-2)).clip(1e-30)
    return -float(np.sort((keys * mean).sum(-2) / lengths)[..., :_STANDOUTS].mean())


def merged(x: Floats, bands: int) -> Floats:
    """[dim, tokens] to [dim, bands]: the lowest bands of a DCT along time, as that many tokens (arXiv 2505.00570).

    A DCT is the Fourier transform of the signal and its mirror image, but for a phase of half a step.
    """
    tokens, out = x.shape[-1], np.empty((len(x), bands), np.float32)
    rephased = np.exp(0.5j * np.pi * np.arange(bands) * (1 / bands - 1 / tokens)) * bands / tokens
    for first in range(0, len(x), _COLUMNS_AT_ONCE):
        rows = x[first : first + _COLUMNS_AT_ONCE]
        spectrum = np.fft.rfft(np.concatenate([rows, rows[:, ::-1]], -1))[:, :bands]
        out[first : first + _COLUMNS_AT_ONCE] = np.fft.irfft(spectrum * rephased, 2 * bands)[:, :bands]
    return out
