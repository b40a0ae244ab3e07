"""The API tab: one request in four languages."""

import json
import re
import shlex
from typing import Literal

import gradio as gr

from tightfit.engine.async_engine import AsyncEngine
from tightfit.ui import markup
from tightfit.ui.watching import PRIVATE

_SYNTAX: dict[str, Literal["shell", "python", "javascript"]]
_SYNTAX = {"curl": "shell", "PowerShell": "shell", "Python": "python", "JavaScript": "javascript"}


def examples(address: str, name: str, keyed: bool, chats: bool) -> dict[str, str]:
    """They take the key from the environment."""
    values = {
        "base": f"{address}/v1",
        "url": f"{address}/v1/{'chat/' * chats}completions",
        "name": name,
        "keyed": keyed,
        "chats": chats,
        "words": "Why is the sky blue?" if chats else "The sky is blue because",
    }
    quoting = {"shell": shlex.quote, "powershell": _powershell, "json": _json}
    return {language: markup.render(f"examples/{language}.txt", **values, **quoting) for language in _SYNTAX}


def tab(page: gr.Blocks, engine: AsyncEngine, keyed: bool) -> None:
    async def fill(address: str) -> list[str]:
        return list(examples(str(address), engine.name, keyed, bool(engine.planner.prompts.template)).values())

    about = "Any OpenAI client works with this server." + " Put its key in the variable TIGHTFIT_API_KEY." * keyed
    markup.panel(markup.render("note.html", text=about))
    with gr.Column(elem_classes="examples"):
        boxes = [
            gr.Code(label=name, language=syntax, interactive=False, show_line_numbers=False, buttons=["copy"])
            for name, syntax in _SYNTAX.items()
        ]
    # Behind a proxy, only the browser knows its address.
    address = "() => (location.origin + location.pathname).replace(/\\/$/, '')"
    page.load(fill, gr.Textbox(visible=False), boxes, js=address, **PRIVATE)


def _json(text: str) -> str:
    """A literal in Python and JavaScript too."""
    return json.dumps(text, ensure_ascii=False)


def _powershell(text: str) -> str:
    """It takes typographic single quotes for the plain one."""
    return "'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", text) + "'"
