"""Says which of a benchmark's figures go in its table and its plots. The command and the console both draw them."""

from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from statistics import fmean
from typing import Any, NamedTuple

from tightfit.ops import PAGE_TOKENS
from tightfit.sizes import MB, format_size

_EXACT_TOKENS = 3 * PAGE_TOKENS  # the first page and the newest two

ResultRows = Sequence[Mapping[str, Any]]
"""A benchmark's results, as `--json` prints them."""


class ReportColumn(NamedTuple):
    """One column of a benchmark's table."""

    heading: str
    format: Callable[[Any], str]


class ReportPanel(NamedTuple):
    """One plot of a figure against the context."""

    title: str
    value: Callable[[Any], float | None]
    """Converts the figure to the height of its point. It returns None to leave the point out."""
    logarithmic: bool


class ReportLayout(NamedTuple):
    """The table and the plots of one benchmark. `columns` and `panels` are keyed by the figure that they show."""

    series: str
    """The key that tells apart the rows of one context. Each of its values is a line in the plots."""
    columns: dict[str, ReportColumn]
    panels: dict[str, ReportPanel]
    notes: Callable[[ResultRows], list[str]] = lambda rows: []
    """Returns the sentences that go under the table."""

    def cells(self, rows: ResultRows) -> list[list[str]]:
        """Returns the table as text, with the headings as its first row."""
        columns = {
            "context": ReportColumn("Context", "{:,}".format),
            self.series: ReportColumn(self.series.title(), str),
            **self.columns,
        }
        table = [[column.heading for column in columns.values()]]
        for row in rows:
            table.append(["-" if row[key] is None else column.format(row[key]) for key, column in columns.items()])
        return table


def _format_seconds(seconds: float) -> str:
    return f"{seconds:.2f} s"


def _format_milliseconds(seconds: float) -> str:
    return f"{_to_milliseconds(seconds):.2f} ms"


def _format_recall(recall_by_depth: Mapping[int, float]) -> str:
    return " ".join(f"{recall:4.0%}" for recall in recall_by_depth.values())


def _to_milliseconds(seconds: float) -> float:
    return 1000 * seconds


def _to_megabytes(size: int) -> float:
    return size / MB


def _mean_recall_percent(recall_by_depth: Mapping[int, float]) -> float | None:
    return 100 * fmean(recall_by_depth.values()) if recall_by_depth else None


def _note_uncompressed_caches(rows: ResultRows) -> list[str]:
    """Returns a note for each context at which some cache is still as large as the exact one, which comes first."""
    notes = []
    for context, group in groupby(rows, key=lambda row: row["context"]):
        exact, *others = group
        names = [row["cache"] for row in others if row["kv_bytes"] == exact["kv_bytes"]]
        if names:
            which = "" if len(names) == len(others) else f" by {', '.join(names)}"
            notes.append(f"At {context:,} tokens, nothing is compressed or dropped yet{which}.")
    if notes:
        notes.append(
            f"A codec begins after {_EXACT_TOKENS} tokens, and an eviction policy beyond its limit. "
            "Only longer contexts show what they save and lose."
        )
    return notes


KV_CACHE_LAYOUT = ReportLayout(
    series="cache",
    columns={
        "kv_bytes": ReportColumn("Size", format_size),
        "kv_bits_per_value": ReportColumn("Bits", "{:.2f}".format),
        "peak_memory_bytes": ReportColumn("Peak", format_size),
        "prefill_seconds": ReportColumn("Prefill", _format_seconds),
        "first_token_seconds": ReportColumn("First token", _format_seconds),
        "seconds_per_token": ReportColumn("Per token", _format_milliseconds),
        "kl": ReportColumn("KL", "{:.4f}".format),
        "cosine": ReportColumn("Cosine", "{:.4f}".format),
        "needle_recall": ReportColumn("Recall, oldest first", _format_recall),
    },
    panels={
        "kv_bytes": ReportPanel("The cache, MB", _to_megabytes, logarithmic=True),
        "seconds_per_token": ReportPanel("Milliseconds a token", _to_milliseconds, logarithmic=False),
        "kl": ReportPanel("KL from the exact cache", lambda kl: kl or None, logarithmic=True),  # 0 has no logarithm
        "needle_recall": ReportPanel("Needles recalled, %", _mean_recall_percent, logarithmic=False),
    },
    notes=_note_uncompressed_caches,
)
PHASE_LAYOUT = ReportLayout(
    series="attention",
    columns={
        "state_bytes": ReportColumn("State", format_size),
        "prefill_seconds": ReportColumn("Prefill", _format_seconds),
        "seconds_per_token": ReportColumn("Per token", _format_milliseconds),
    },
    panels={
        "state_bytes": ReportPanel("State, MB", _to_megabytes, logarithmic=True),
        "prefill_seconds": ReportPanel("Prefill, seconds", float, logarithmic=True),
        "seconds_per_token": ReportPanel("Milliseconds a token", _to_milliseconds, logarithmic=True),
    },
)
