"""Lays a benchmark's results out as small SVG charts, because Gradio's own plots have no logarithmic scale."""

import math
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from tightfit.jobs.bench.report_layouts import ReportLayout, ResultRows

_MAX_TICKS = 6
_MIN_TICK_DISTANCE = 1 / (_MAX_TICKS + 2)  # as a fraction of the axis


class Axis(NamedTuple):
    """One axis of a chart: its scale, and the values that get a label."""

    place: Callable[[float], float]
    """Maps a value to its position, from 0 at the start of the axis to 1 at its end."""
    ticks: list[float]


class Chart(NamedTuple):
    """One figure of a benchmark, plotted against the context length. `page/results.html` draws it."""

    title: str
    x: Axis
    y: Axis
    lines: dict[str, list[tuple[int, float]]]
    """The points of each series. Every chart has every series in the same order, so that their colours agree."""


def build_charts(rows: ResultRows, layout: ReportLayout) -> Iterator[Chart]:
    """Yields a chart for each of the layout's panels that has a point which its scale can show."""
    for key, (title, to_number, is_logarithmic) in layout.panels.items():
        lines: dict[str, list[tuple[int, float]]] = {row[layout.series]: [] for row in rows}
        for row in rows:
            value = None if row[key] is None else to_number(row[key])
            if value is None or not math.isfinite(value) or (is_logarithmic and value <= 0):
                continue
            lines[row[layout.series]].append((row["context"], value))

        values = [value for points in lines.values() for _, value in points]
        if values:
            x_axis = _context_axis({row["context"] for row in rows})
            y_axis = _log_axis(values) if is_logarithmic else _linear_axis(values)
            yield Chart(title, x_axis, y_axis, lines)


def _context_axis(contexts: Collection[int]) -> Axis:
    """Returns a logarithmic axis with a tick at each context that is far enough from the tick before."""
    shortest = min(contexts)
    log_span = math.log(max(contexts) / shortest)

    def position(context: float) -> float:
        return math.log(context / shortest) / log_span if log_span else 0.5

    ticks: list[float] = [shortest]
    for context in sorted(contexts):
        if position(context) - position(ticks[-1]) >= _MIN_TICK_DISTANCE:
            ticks.append(context)
    return Axis(position, ticks)


def _log_axis(values: Collection[float]) -> Axis:
    """Returns a logarithmic axis that begins and ends at powers of ten."""
    low = math.floor(math.log10(min(values)))
    high = math.floor(math.log10(max(values))) + 1
    decades_per_tick = math.ceil((high + 1 - low) / _MAX_TICKS)
    ticks = [10.0**power for power in range(low, high + 1, decades_per_tick)]
    return Axis(lambda value: (math.log10(value) - low) / (high - low), ticks)


def _linear_axis(values: Collection[float]) -> Axis:
    """Returns a linear axis from zero, with ticks at round numbers."""
    largest = max(values) or 1
    magnitude = 10.0 ** math.floor(math.log10(largest))
    round_steps = [magnitude * factor for factor in (0.2, 0.5, 1, 2)]
    step = next(step for step in round_steps if largest <= step * (_MAX_TICKS - 1))
    step_count = math.ceil(largest / step)
    ticks = [step * index for index in range(step_count + 1)]
    return Axis(lambda value: value / (step_count * step), ticks)
