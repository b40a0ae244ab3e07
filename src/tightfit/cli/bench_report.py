"""The rows of `bench`, as a table and as a plot."""

from pathlib import Path

from tightfit.cli import plots
from tightfit.jobs.bench.layouts import Layout, Rows


def table(rows: Rows, layout: Layout) -> str:
    lines = layout.cells(rows)
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.rjust, line, widths)) for line in lines)


def plot(rows: Rows, layout: Layout, path: Path) -> None:
    contexts = sorted({row["context"] for row in rows})
    with plots.drawing(path, len(layout.panels)) as panels:
        for axes, (key, (title, value, logarithmic)) in zip(panels, layout.panels.items(), strict=True):
            for name in dict.fromkeys(row[layout.series] for row in rows):
                own = [None if row[key] is None else value(row[key]) for row in rows if row[layout.series] == name]
                axes.plot(contexts, [float("nan") if each is None else each for each in own], "o-", label=name)
            logarithmic &= any(row[key] for row in rows)
            axes.set(title=title, xlabel="Context, tokens", xscale="log", yscale="log" if logarithmic else "linear")
            axes.set_xticks(contexts, [f"{context:,}" for context in contexts])
            axes.set_xticks([], minor=True)
            if not logarithmic:
                axes.set_ylim(bottom=0)
        panels[0].legend(fontsize="small")
