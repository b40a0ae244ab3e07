"""The console's API tab, which shows one request to this server in four languages."""

import json
import re
import shlex
from typing import Literal

import gradio as gr

from tightfit.engine.async_engine import AsyncEngine
from tightfit.ui import html_templates
from tightfit.ui.handler_helpers import PRIVATE_HANDLER

_HIGHLIGHTING: dict[str, Literal["shell", "python", "javascript"]] = {
    "curl": "shell",
    "PowerShell": "shell",
    "Python": "python",
    "JavaScript": "javascript",
}
# Behind a proxy, only the browser knows the server's URL.
_SERVER_URL_JS = "() => (location.origin + location.pathname).replace(/\\/$/, '')"


def render_examples(server_url: str, model: str, requires_key: bool, has_template: bool) -> dict[str, str]:
    """Returns the example's code in each language. The code takes the API key from the environment."""
    route = "chat/completions" if has_template else "completions"
    values = {
        "base_url": f"{server_url}/v1",
        "url": f"{server_url}/v1/{route}",
        "model": model,
        "requires_key": requires_key,
        "has_template": has_template,
        "prompt": "Why is the sky blue?" if has_template else "The sky is blue because",
    }
    quoting = {"shell": shlex.quote, "powershell": _quote_powershell, "json": _quote_json}
    return {
        language: html_templates.render(f"examples/{language}.txt", **values, **quoting) for language in _HIGHLIGHTING
    }


def build_tab(page: gr.Blocks, engine: AsyncEngine, *, requires_key: bool) -> None:
    """Adds a box for each language. They are filled in when the page loads."""

    async def fill(server_url: str) -> list[str]:
        has_template = bool(engine.planner.prompts.template)
        code = render_examples(str(server_url), engine.name, requires_key=requires_key, has_template=has_template)
        return list(code.values())

    note = "Any OpenAI client works with this server."
    if requires_key:
        note += " Put its key in the variable TIGHTFIT_API_KEY."
    html_templates.panel(html_templates.render("note.html", text=note))
    with gr.Column(elem_classes="examples"):
        boxes = [
            gr.Code(label=language, language=syntax, interactive=False, show_line_numbers=False, buttons=["copy"])
            for language, syntax in _HIGHLIGHTING.items()
        ]
    page.load(fill, inputs=gr.Textbox(visible=False), outputs=boxes, js=_SERVER_URL_JS, **PRIVATE_HANDLER)


def _quote_json(text: str) -> str:
    """Returns a JSON string, which is also a literal in Python and JavaScript."""
    return json.dumps(text, ensure_ascii=False)


def _quote_powershell(text: str) -> str:
    """Returns a PowerShell literal. Typographic single quotes are doubled too, since they would also end it."""
    return "'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", text) + "'"
