"""Which of a benchmark's figures go in its table and its plots, wherever those are drawn."""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from tightfit.sizes import MB, format_size

Rows = Sequence[Mapping[str, Any]]


class Layout(NamedTuple):
    series: str
    """The key that tells a context's rows apart."""
    columns: dict[str, tuple[str, Callable[[Any], str]]]
    panels: dict[str, tuple[str, Callable[[Any], float | None], bool]]
    """Each with whether its scale is logarithmic."""

    def cells(self, rows: Rows) -> list[list[str]]:
        """The headings come first."""
        columns: dict[str, tuple[str, Callable[[Any], str]]]
        columns = {"context": ("Context", "{:,}".format), self.series: (self.series.title(), str), **self.columns}
        lines = [["-" if row[key] is None else show(row[key]) for key, (_, show) in columns.items()] for row in rows]
        return [[label for label, _ in columns.values()], *lines]


def _milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:.2f} ms"


def _recall(by_depth: Mapping[int, float]) -> str:
    return " ".join(f"{share:4.0%}" for share in by_depth.values())


_SECONDS = "{:.2f} s".format
_PER_TOKEN = "Milliseconds a token", lambda seconds: 1000 * seconds
CACHES = Layout(
    "cache",
    {
        "kv_bytes": ("Size", format_size),
        "kv_bits_per_value": ("Bits", "{:.2f}".format),
        "peak_memory_bytes": ("Peak", format_size),
        "prefill_seconds": ("Prefill", _SECONDS),
        "first_token_seconds": ("First token", _SECONDS),
        "seconds_per_token": ("Per token", _milliseconds),
        "kl": ("KL", "{:.4f}".format),
        "cosine": ("Cosine", "{:.4f}".format),
        "needle_recall": ("Recall, oldest first", _recall),
    },
    {
        "kv_bytes": ("The cache, MB", lambda size: size / MB, True),
        "seconds_per_token": (*_PER_TOKEN, False),
        "kl": ("KL from the exact cache", lambda kl: kl or None, True),
        "needle_recall": ("Needles recalled, %", lambda found: 100 * fmean(found.values()) if found else None, False),
    },
)
PHASE = Layout(
    "attention",
    {
        "state_bytes": ("State", format_size),
        "prefill_seconds": ("Prefill", _SECONDS),
        "seconds_per_token": ("Per token", _milliseconds),
    },
    {
        "state_bytes": ("State, MB", lambda size: size / MB, True),
        "prefill_seconds": ("Prefill, seconds", float, True),
        "seconds_per_token": (*_PER_TOKEN, True),
    },
)
