"""The console's chat tab. Its components are Gradio's, and page/chat.js drives them in the browser."""

import json

import gradio as gr

from tightfit.engine.async_engine import AsyncEngine
from tightfit.ui import html_templates, memory_panel
from tightfit.ui.chat_routes import render_speed
from tightfit.ui.handler_helpers import BROWSER_HANDLER

_DEFAULT_MAX_TOKENS = 1024
# The page escapes an answer's HTML before the Markdown is parsed. Should a tag slip through, Gradio's sanitizer removes
# only what runs code. So these, which load something or take input, are also turned into text after the parsing.
_TAGS_SHOWN_AS_TEXT = ["img", "image", "source", "video", "audio", "track", "form", "textarea", "select", "dialog"]


def build_tab(page: gr.Blocks, engine: AsyncEngine) -> None:
    """Adds the chat's components to the page that is being built."""
    has_template = engine.planner.prompts.expects_chat
    hint = "Send a message" if has_template else "This model has no chat template, so it continues your text"
    with gr.Row():
        with gr.Column(scale=2, min_width=300, elem_id="chat"):
            chatbot = gr.Chatbot(
                elem_id="conversation",
                show_label=False,
                height=None,
                buttons=["copy"],
                latex_delimiters=[],
                allow_tags=_TAGS_SHOWN_AS_TEXT,
                group_consecutive_messages=False,
                autoscroll=False,  # it scrolls 0.3 s after each update, even if the reader has scrolled up by then
            )
            controller = html_templates.panel(
                '<p id="chat-alert" role="alert"></p>',
                js_on_load=html_templates.script("chat_markdown.js", "chat.js"),
                storage_key=f"tightfit:chat:{engine.name}",
                idle_speed_html=render_speed(None),
            )
            message_box = gr.Textbox(
                label="Message", placeholder=hint, container=False, max_lines=8, autofocus=True, elem_id="message"
            )
            with gr.Row():
                send_button = gr.Button("Send", variant="primary", min_width=60)
                stop_button = gr.Button("Stop", min_width=60)
                clear_button = gr.Button("New chat", min_width=100)
        with gr.Column(scale=1, min_width=300):
            speed_panel = html_templates.panel(render_speed(None))
            memory_panel.build_panel(engine)
            settings = _build_settings(page, engine)

    page.load(None, js="() => tightfitChat.restore()", **BROWSER_HANDLER)
    gr.on(
        [message_box.submit, send_button.click],
        None,
        inputs=[message_box, *settings],
        outputs=message_box,
        js="(...values) => tightfitChat.send(...values)",
        **BROWSER_HANDLER,
    )
    stop_button.click(None, js="() => { tightfitChat.stop(); }", **BROWSER_HANDLER)
    clear_button.click(None, js="() => tightfitChat.clear()", **BROWSER_HANDLER)
    controller.change(None, outputs=[chatbot, speed_panel], js="() => tightfitChat.view()", **BROWSER_HANDLER)
    controller.undo(
        None, inputs=message_box, outputs=message_box, js="draft => tightfitChat.withUnsent(draft)", **BROWSER_HANDLER
    )


def _build_settings(page: gr.Blocks, engine: AsyncEngine) -> list[gr.components.Component]:
    """Adds the boxes for the system prompt, the temperature and the most tokens, which the browser remembers."""
    prompts = engine.planner.prompts
    system_box = gr.Textbox("", label="System prompt", max_lines=6, visible=prompts.expects_chat)
    with gr.Row():
        temperature_box = gr.Number(
            prompts.default_temperature, label="Temperature", step=0.1, minimum=0, min_width=120
        )
        default_max_tokens = min(_DEFAULT_MAX_TOKENS, engine.plan.context)
        max_tokens_box = gr.Number(default_max_tokens, label="Max tokens", minimum=1, min_width=120)
    boxes: dict[str, gr.Textbox | gr.Number] = {
        "system": system_box,
        "temperature": temperature_box,
        "max_tokens": max_tokens_box,
    }

    # Only what the user has changed is stored, so the other settings follow the server's defaults. Gradio sends the
    # secret with the page, so it hides nothing, and a random one would lose the settings at each restart.
    for name, box in boxes.items():
        stored = gr.BrowserState(storage_key=f"tightfit:settings:1:{name}:{engine.name}", secret="tightfit")
        box.change(None, inputs=box, outputs=stored, js="value => ({value})", **BROWSER_HANDLER)
        restore_js = f"stored => stored?.value ?? {json.dumps(box.value)}"
        page.load(None, inputs=stored, outputs=box, js=restore_js, **BROWSER_HANDLER)
    return list(boxes.values())
