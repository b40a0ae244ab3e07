"""Assembles the console's page from its tabs, and mounts it in front of the API."""

import gradio as gr
from starlette.types import ASGIApp

from tightfit.engine.async_engine import AsyncEngine
from tightfit.ui import benchmarks, chat, endpoints, examples, markup, memory_panel
from tightfit.ui.benchmark_runner import BenchmarkRunner
from tightfit.ui.gradio_filter import GradioFilter
from tightfit.ui.gradio_host import GradioHost, temporary_gradio_folder


def with_console(api: ASGIApp, engine: AsyncEngine, *, requires_key: bool) -> ASGIApp:
    """Returns an app that serves the console, and hands every other request to `api`.

    With `requires_key`, the examples show where the API key goes.
    """
    with temporary_gradio_folder():
        page = _build_page(engine, requires_key=requires_key)
        host = GradioHost(page, theme=markup.THEME, css=markup.STYLE)
    memory_panel.add_route(host.app, engine)
    return GradioFilter(host, api)


def _build_page(engine: AsyncEngine, *, requires_key: bool) -> gr.Blocks:
    runner = BenchmarkRunner(engine)
    page = gr.Blocks(title="tightfit", analytics_enabled=False, fill_width=True)
    with page:
        markup.panel(markup.render("heading.html", name=engine.name, context=engine.plan.context))
        with gr.Tab("Chat"):
            chat.build_tab(engine)
        with gr.Tab("KV benchmark"):
            benchmarks.build_kv_tab(runner)
        with gr.Tab("Phase attention", elem_id="phase"):
            benchmarks.build_phase_tab(runner)
        with gr.Tab("API"):
            examples.build_tab(page, engine, requires_key=requires_key)
        endpoints.add_endpoints(engine, runner)
    return page
