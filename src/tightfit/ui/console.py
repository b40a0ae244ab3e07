"""The tabs, put together in front of the API."""

import gradio as gr
from starlette.types import ASGIApp

from tightfit.api.service import Service
from tightfit.ui import benchmarks, chat, endpoints, examples, gauges, hosting, markup
from tightfit.ui.gradio_filter import Door
from tightfit.ui.trials import Laboratory


def with_console(api: ASGIApp, service: Service, keyed: bool) -> ASGIApp:
    """Whatever is not the console's goes to `api`. With `keyed`, the examples show where the key goes."""
    with hosting.building():
        host = hosting.Host(_page(service, keyed), markup.THEME, markup.STYLE)
    gauges.serve(host.app, service)
    return Door(host, api)


def _page(service: Service, keyed: bool) -> gr.Blocks:
    laboratory = Laboratory(service)
    page = gr.Blocks(title="tightfit", analytics_enabled=False, fill_width=True)
    with page:
        markup.panel(markup.render("heading.html", name=service.name, context=service.plan.context))
        with gr.Tab("Chat"):
            chat.tab(service)
        with gr.Tab("KV benchmark"):
            benchmarks.caches_tab(laboratory)
        with gr.Tab("Phase attention", elem_id="phase"):
            benchmarks.phase_tab(laboratory)
        with gr.Tab("API"):
            examples.tab(page, service, keyed)
        endpoints.add(service, laboratory)
    return page
