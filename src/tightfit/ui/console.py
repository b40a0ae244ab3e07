"""Assembles the console's page from its tabs, and mounts it in front of the API."""

import gradio as gr
from starlette.types import ASGIApp

from tightfit.engine.async_engine import AsyncEngine
from tightfit.ui import api_tab, benchmark_tabs, chat_tab, endpoints, html_templates, memory_panel
from tightfit.ui.benchmark_runner import BenchmarkRunner
from tightfit.ui.gradio_filter import GradioFilter, ReceiveBody
from tightfit.ui.gradio_host import GradioHost, temporary_gradio_folder


def with_console(api: ASGIApp, engine: AsyncEngine, *, receive_body: ReceiveBody, requires_key: bool) -> ASGIApp:
    """Returns an app that serves the console, and hands every other request to `api`.

    With `requires_key`, the examples show where the API key goes.
    """
    with temporary_gradio_folder():
        page = _build_page(engine, requires_key=requires_key)
        host = GradioHost(page, theme=html_templates.THEME, css=html_templates.STYLE)
    memory_panel.add_route(host.app, engine)
    return GradioFilter(host, api, engine, receive_body)


def _build_page(engine: AsyncEngine, *, requires_key: bool) -> gr.Blocks:
    runner = BenchmarkRunner(engine)
    page = gr.Blocks(title="tightfit", analytics_enabled=False, fill_width=True)
    with page:
        html_templates.panel(html_templates.render("heading.html", name=engine.name, context=engine.plan.context))
        with gr.Tab("Chat"):
            chat_tab.build_tab(engine)
        with gr.Tab("KV benchmark"):
            benchmark_tabs.build_kv_tab(runner)
        with gr.Tab("Phase attention", elem_id="phase"):
            benchmark_tabs.build_phase_tab(runner)
        with gr.Tab("API"):
            api_tab.build_tab(page, engine, requires_key=requires_key)
        endpoints.add_endpoints(engine, runner)
    return page
