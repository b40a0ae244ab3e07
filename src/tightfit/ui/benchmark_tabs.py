"""The console's two benchmark tabs: KV caches, and phase attention."""

from collections.abc import AsyncIterator

import gradio as gr

from tightfit.jobs.bench import report_layouts
from tightfit.jobs.bench.report_layouts import ReportLayout
from tightfit.ui import html_templates
from tightfit.ui.benchmark_runner import BenchmarkFunction, BenchmarkRunner, BenchmarkState
from tightfit.ui.charts import build_charts
from tightfit.ui.handler_helpers import PRIVATE_HANDLER, run_with_ticks

DEFAULT_KV_CONTEXTS = "128,512,2048"
DEFAULT_PHASE_CONTEXTS = "1000,4000,16000,64000"
TICK_SECONDS = 0.5

_CONTEXTS_LABEL = "Context lengths"


def build_kv_tab(runner: BenchmarkRunner) -> None:
    _build_tab(
        runner,
        runner.compare_kv_caches,
        layout=report_layouts.KV_CACHE_LAYOUT,
        default_contexts=DEFAULT_KV_CONTEXTS,
        description="One text goes through each KV cache. KL and cosine compare its outputs with the exact cache's.",
    )


def build_phase_tab(runner: BenchmarkRunner) -> None:
    _build_tab(
        runner,
        runner.profile_phase_attention,
        layout=report_layouts.PHASE_LAYOUT,
        default_contexts=DEFAULT_PHASE_CONTEXTS,
        description=(
            "This compares one untrained layer of phase attention with one of standard attention. "
            "A dash marks a run that is too large or too slow."
        ),
    )


def _build_tab(
    runner: BenchmarkRunner,
    benchmark: BenchmarkFunction,
    *,
    layout: ReportLayout,
    default_contexts: str,
    description: str,
) -> None:
    """Adds a box for the context lengths, the Run and Stop buttons, and panels for the progress and the results."""

    async def run(contexts_text: str) -> AsyncIterator[tuple[str, str]]:
        state = BenchmarkState()
        work = runner.run(benchmark, state, contexts_text, argument_name=f"'{_CONTEXTS_LABEL}'")
        with run_with_ticks(work, tick_seconds=TICK_SECONDS, escape_errors=True) as ticks:
            async for _ in ticks:
                rows = list(state.rows)
                results = html_templates.render(
                    "results.html",
                    cells=layout.cells(rows),
                    notes=layout.notes(rows),
                    charts=list(build_charts(rows, layout)),
                )
                yield html_templates.render("progress.html", state=state), results

    note = f"{description} The benchmark borrows the model's memory, so other requests wait until it ends."
    html_templates.panel(html_templates.render("note.html", text=note))
    with gr.Row():
        contexts_box = gr.Textbox(
            default_contexts, label=_CONTEXTS_LABEL, container=False, placeholder=_CONTEXTS_LABEL, max_lines=1, scale=4
        )
        run_button = gr.Button("Run", variant="primary")
        stop_button = gr.Button("Stop")
    progress_panel = html_templates.panel("")
    results_panel = html_templates.panel("")

    running = gr.on(
        [contexts_box.submit, run_button.click],
        run,
        inputs=contexts_box,
        outputs=[progress_panel, results_panel],
        **PRIVATE_HANDLER,
    )
    stop_button.click(None, cancels=running, **PRIVATE_HANDLER)
    for on_interruption in (stop_button.click, running.failure):
        on_interruption(None, inputs=None, outputs=progress_panel, js="() => ''", **PRIVATE_HANDLER)
