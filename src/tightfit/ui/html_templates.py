"""The console's theme, style sheet and HTML templates. The HTML templates in page/ escape every value."""

from importlib.resources import files
from typing import Any

import gradio as gr
import jinja2

from tightfit.sizes import format_size

# These fonts are on the user's machine. Gradio would fetch any other from the internet.
THEME = gr.themes.Default(
    primary_hue="teal",
    neutral_hue="slate",
    font=[gr.themes.Font(name) for name in ("system-ui", "sans-serif")],
    font_mono=[gr.themes.Font(name) for name in ("ui-monospace", "monospace")],
).set(button_primary_background_fill="*primary_700", button_primary_background_fill_hover="*primary_600")
STYLE = (files("tightfit.ui") / "page/style.css").read_text("utf-8")

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("tightfit.ui", "page"),
    autoescape=jinja2.select_autoescape(),
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
    undefined=jinja2.StrictUndefined,
)
_templates.filters.update(size=format_size, count="{:,}".format)


def render(template: str, **values: object) -> str:
    """Renders a template from page/."""
    return _templates.get_template(template).render(values)


def script(*names: str) -> str:
    """Returns these files from page/ as one script."""
    return "\n".join((files("tightfit.ui") / "page" / name).read_text("utf-8") for name in names)


def panel(html: str, js_on_load: str | None = None, **options: Any) -> gr.HTML:
    """Returns a component that shows our own HTML, without Gradio's styles."""
    return gr.HTML(html, js_on_load=js_on_load, apply_default_css=False, **options)
