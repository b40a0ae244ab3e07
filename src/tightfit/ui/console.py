"""The tabs, put together in front of the API."""

import gradio as gr
from starlette.types import ASGIApp

from tightfit.engine.async_engine import AsyncEngine
from tightfit.ui import benchmarks, chat, endpoints, examples, gauges, hosting, markup
from tightfit.ui.gradio_filter import Door
from tightfit.ui.trials import Laboratory


def with_console(api: ASGIApp, engine: AsyncEngine, keyed: bool) -> ASGIApp:
    """Whatever is not the console's goes to `api`. With `keyed`, the examples show where the key goes."""
    with hosting.building():
        host = hosting.Host(_page(engine, keyed), markup.THEME, markup.STYLE)
    gauges.serve(host.app, engine)
    return Door(host, api)


def _page(engine: AsyncEngine, keyed: bool) -> gr.Blocks:
    laboratory = Laboratory(engine)
    page = gr.Blocks(title="tightfit", analytics_enabled=False, fill_width=True)
    with page:
        markup.panel(markup.render("heading.html", name=engine.name, context=engine.plan.context))
        with gr.Tab("Chat"):
            chat.tab(engine)
        with gr.Tab("KV benchmark"):
            benchmarks.caches_tab(laboratory)
        with gr.Tab("Phase attention", elem_id="phase"):
            benchmarks.phase_tab(laboratory)
        with gr.Tab("API"):
            examples.tab(page, engine, keyed)
        endpoints.add(engine, laboratory)
    return page
