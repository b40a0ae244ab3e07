"""The two benchmarks' tabs."""

from collections.abc import AsyncIterator

import gradio as gr

from tightfit.jobs.bench import layouts
from tightfit.jobs.bench.layouts import Layout
from tightfit.ui import markup
from tightfit.ui.charts import charts
from tightfit.ui.trials import Laboratory, Measure, Trial
from tightfit.ui.watching import PRIVATE, watching

CACHE_CONTEXTS, PHASE_CONTEXTS = "128,512,2048", "1000,4000,16000,64000"
TICK_SECONDS = 0.5

_LABEL = "Context lengths"


def caches_tab(laboratory: Laboratory) -> None:
    about = "One text goes through each KV cache. KL and cosine compare a cache's outputs with the exact one's."
    _tab(laboratory, laboratory.caches, layouts.CACHES, CACHE_CONTEXTS, about)


def phase_tab(laboratory: Laboratory) -> None:
    about = "One untrained layer of phase attention against one of standard attention. A dash: too large or too slow."
    _tab(laboratory, laboratory.phase, layouts.PHASE, PHASE_CONTEXTS, about)


def _tab(laboratory: Laboratory, measure: Measure, layout: Layout, usual: str, about: str) -> None:
    async def run(lengths: str) -> AsyncIterator[tuple[str, str]]:
        trial = Trial()
        with watching(laboratory.run(measure, trial, f"'{_LABEL}'", lengths), TICK_SECONDS, in_page=True) as ticks:
            async for _ in ticks:
                rows = list(trial.rows)
                results = markup.render("results.html", cells=layout.cells(rows), charts=list(charts(rows, layout)))
                yield markup.render("progress.html", trial=trial), results

    markup.panel(markup.render("note.html", text=f"{about} The model lends its memory, so answers wait meanwhile."))
    with gr.Row():
        lengths = gr.Textbox(usual, label=_LABEL, container=False, placeholder=_LABEL, max_lines=1, scale=4)
        start, stop = gr.Button("Run", variant="primary"), gr.Button("Stop")
    progress, results = markup.panel(""), markup.panel("")
    running = gr.on([lengths.submit, start.click], run, lengths, [progress, results], **PRIVATE)
    stop.click(None, cancels=running, **PRIVATE)
    for cut_short in (stop.click, running.failure):
        cut_short(None, None, progress, js="() => ''", **PRIVATE)
