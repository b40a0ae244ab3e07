"""Assembles the console's page from its tabs, and mounts it in front of the API."""

import gradio as gr
from starlette.types import ASGIApp

from tightfit.engine.async_engine import AsyncEngine
from tightfit.ui import api_tab, benchmark_tabs, chat_tab, endpoints, html_templates, memory_panel
from tightfit.ui.benchmark_runner import BenchmarkRunner
from tightfit.ui.call_reader import CallReader, ReceiveBody
from tightfit.ui.chat_routes import ChatRoutes
from tightfit.ui.gradio_environment import remove_gradio_folder
from tightfit.ui.gradio_filter import GradioFilter
from tightfit.ui.gradio_host import GradioHost


def with_console(api: ASGIApp, engine: AsyncEngine, *, receive_body: ReceiveBody, requires_key: bool) -> ASGIApp:
    """Returns an app that serves the console, and hands every other request to `api`.

    With `requires_key`, the examples show where the API key goes.
    """
    calls = CallReader(engine, receive_body)
    host = GradioHost(
        _build_page(engine, requires_key=requires_key),
        routers=[ChatRoutes(engine, calls).router, memory_panel.build_router(engine)],
        theme=html_templates.THEME,
        css=html_templates.STYLE,
    )
    remove_gradio_folder()
    return GradioFilter(host, api, calls)


def _build_page(engine: AsyncEngine, *, requires_key: bool) -> gr.Blocks:
    runner = BenchmarkRunner(engine)
    page = gr.Blocks(title="tightfit", analytics_enabled=False, fill_width=True)
    with page:
        html_templates.panel(html_templates.render("heading.html", name=engine.name, context=engine.plan.context))
        with gr.Tab("Chat"):
            chat_tab.build_tab(page, engine)
        with gr.Tab("KV benchmark"):
            benchmark_tabs.build_kv_tab(runner)
        with gr.Tab("Phase attention", elem_id="phase"):
            benchmark_tabs.build_phase_tab(runner)
        with gr.Tab("API"):
            api_tab.build_tab(page, engine, requires_key=requires_key)
        endpoints.add_endpoints(engine, runner)
    return page
