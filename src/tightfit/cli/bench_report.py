"""Formats the results of `tightfit bench` as a table, and draws them as a plot."""

import math
from pathlib import Path

from tightfit.cli import plot_file
from tightfit.jobs.bench.report_layouts import ReportLayout, ResultRows


def format_results(rows: ResultRows, layout: ReportLayout) -> str:
    """Returns a table whose columns are all aligned right, and the layout's notes under it."""
    lines = layout.cells(rows)
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    table = "\n".join("  ".join(map(str.rjust, line, widths)) for line in lines)
    notes = "\n".join(layout.notes(rows))
    return f"{table}\n\n{notes}" if notes else table


def plot_results(rows: ResultRows, layout: ReportLayout, path: Path) -> None:
    """Draws each of the layout's panels against the context length, with a line for each series."""
    contexts = sorted({row["context"] for row in rows})
    series_names = list(dict.fromkeys(row[layout.series] for row in rows))
    with plot_file.drawing(path, panels=len(layout.panels)) as all_axes:
        for axes, (key, (title, to_number, prefers_log)) in zip(all_axes, layout.panels.items(), strict=True):
            for name in series_names:
                figures = [row[key] for row in rows if row[layout.series] == name]
                values = [None if figure is None else to_number(figure) for figure in figures]
                axes.plot(contexts, [math.nan if value is None else value for value in values], "o-", label=name)
            is_log = prefers_log and any(row[key] for row in rows)
            axes.set(title=title, xlabel="Context, tokens", xscale="log", yscale="log" if is_log else "linear")
            axes.set_xticks(contexts, [f"{context:,}" for context in contexts])
            axes.set_xticks([], minor=True)
            if not is_log:
                axes.set_ylim(bottom=0)
        all_axes[0].legend(fontsize="small")
