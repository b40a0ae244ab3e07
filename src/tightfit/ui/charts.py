"""Where a benchmark's points go on small SVG plots. Gradio's own plots have no logarithmic scale."""

import math
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from tightfit.jobs.bench.layouts import Layout, Rows

_MOST_TICKS = 6


class Axis(NamedTuple):
    place: Callable[[float], float]
    """From 0 at its start to 1 at its end."""
    ticks: list[float]


class Chart(NamedTuple):
    title: str
    x: Axis
    y: Axis
    lines: dict[str, list[tuple[int, float]]]
    """Every series, in the same order in every chart."""


def charts(rows: Rows, layout: Layout) -> Iterator[Chart]:
    for key, (title, value, logarithmic) in layout.panels.items():
        lines: dict[str, list[tuple[int, float]]] = {row[layout.series]: [] for row in rows}
        for row in rows:
            height = None if row[key] is None else value(row[key])
            if height is not None and math.isfinite(height) and (height > 0 or not logarithmic):
                lines[row[layout.series]].append((row["context"], height))
        if heights := [height for line in lines.values() for _, height in line]:
            scale = _decades if logarithmic else _from_zero
            yield Chart(title, _contexts({row["context"] for row in rows}), scale(heights), lines)


def _contexts(contexts: Collection[int]) -> Axis:
    least, span = min(contexts), math.log(max(contexts) / min(contexts))

    def place(context: float) -> float:
        return math.log(context / least) / span if span else 0.5

    ticks: list[float] = [least]
    for context in sorted(contexts):
        if place(context) - place(ticks[-1]) >= 1 / (_MOST_TICKS + 2):
            ticks.append(context)
    return Axis(place, ticks)


def _decades(heights: Collection[float]) -> Axis:
    low, high = math.floor(math.log10(min(heights))), math.floor(math.log10(max(heights))) + 1
    powers = range(low, high + 1, math.ceil((high + 1 - low) / _MOST_TICKS))
    return Axis(lambda height: (math.log10(height) - low) / (high - low), [10.0**power for power in powers])


def _from_zero(heights: Collection[float]) -> Axis:
    most = max(heights) or 1
    unit = 10.0 ** math.floor(math.log10(most))
    step = next(unit * factor for factor in (0.2, 0.5, 1, 2) if most <= unit * factor * (_MOST_TICKS - 1))
    steps = math.ceil(most / step)
    return Axis(lambda height: height / (steps * step), [step * number for number in range(steps + 1)])
