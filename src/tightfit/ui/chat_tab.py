"""The console's chat tab."""

from collections.abc import AsyncIterator

import gradio as gr

from tightfit.engine.async_engine import AsyncEngine
from tightfit.engine.chat_window import describe_drop, describe_full_context
from tightfit.errors import TightfitError, check_integer
from tightfit.ui import conversation_html, html_templates, memory_panel
from tightfit.ui.generation import LiveGeneration
from tightfit.ui.handler_helpers import PRIVATE_HANDLER, check_text, run_with_ticks

_TICK_SECONDS = 0.1
_DEFAULT_MAX_TOKENS = 1024

_ChatOutputs = tuple[str, int, str]
"""The conversation's HTML, how many of the user's messages were accepted, and the speed panel's HTML."""


def build_tab(engine: AsyncEngine) -> None:
    """Adds the chat's components and handlers to the page that is being built."""
    has_template = engine.planner.prompts.expects_chat

    async def reply(
        history_html: str,
        accepted: int,
        message: str,
        system_prompt: str,
        temperature: float,
        max_tokens: int,
        request: gr.Request,
    ) -> AsyncIterator[_ChatOutputs]:
        """Streams the answer. The message stays in its box until the engine accepts it, so a refusal loses nothing."""
        generation = LiveGeneration(engine, request)

        async def generate() -> None:
            check_integer("The count of messages", accepted, 0)
            if not check_text("The message", message).strip():
                raise TightfitError("The message is empty.")
            messages = []
            if check_text("The system prompt", system_prompt).strip():
                messages.append({"role": "system", "content": system_prompt})
            messages += conversation_html.parse_history(check_text("The conversation", history_html))
            messages.append({"role": "user", "content": message})
            await generation.run(messages, max_tokens=max_tokens, temperature=temperature)

        with run_with_ticks(generate(), tick_seconds=_TICK_SECONDS, escape_errors=True) as ticks:
            async for _ in ticks:
                if generation.task:
                    new_html = _render_conversation(engine, history_html, message, generation)
                    yield new_html, accepted + 1, _render_speed(generation)
                else:
                    yield history_html, accepted, _render_speed(generation)

    async def clear() -> _ChatOutputs:
        return "", 0, _render_speed(None)

    with gr.Row():
        with gr.Column(scale=2, min_width=360):
            history_panel = html_templates.panel("", elem_id="conversation", autoscroll=True, max_height=478)
            hint = "Send a message" if has_template else "This model has no chat template, so it continues your text"
            message_box = gr.Textbox(label="Message", placeholder=hint, container=False, max_lines=8, autofocus=True)
            with gr.Row():
                send_button = gr.Button("Send", variant="primary")
                stop_button = gr.Button("Stop")
                clear_button = gr.Button("New chat")
        with gr.Column(scale=1, min_width=340):
            speed_panel = html_templates.panel(_render_speed(None))
            memory_panel.build_panel(engine)
            system_box = gr.Textbox("", label="System prompt", max_lines=6, visible=has_template)
            with gr.Row():
                default_temperature = engine.planner.prompts.default_temperature
                temperature_box = gr.Number(
                    default_temperature, label="Temperature", step=0.1, minimum=0, min_width=120
                )
                default_max_tokens = min(_DEFAULT_MAX_TOKENS, engine.plan.context)
                max_tokens_box = gr.Number(default_max_tokens, label="Max tokens", minimum=1, min_width=120)

    # A hidden counter empties the message box. If the box were an output, Gradio would rebuild it at every tick.
    accepted_messages = gr.Number(0, visible="hidden")
    accepted_messages.change(None, inputs=None, outputs=message_box, js="() => ''", **PRIVATE_HANDLER)

    inputs = [history_panel, accepted_messages, message_box, system_box, temperature_box, max_tokens_box]
    outputs = [history_panel, accepted_messages, speed_panel]
    replying = gr.on([message_box.submit, send_button.click], reply, inputs, outputs, **PRIVATE_HANDLER)
    stop_button.click(None, cancels=replying, **PRIVATE_HANDLER)
    clear_button.click(clear, inputs=None, outputs=outputs, cancels=replying, **PRIVATE_HANDLER)


def _render_conversation(engine: AsyncEngine, history_html: str, message: str, generation: LiveGeneration) -> str:
    """Returns the conversation with its new exchange, and with a notice wherever the context was too short."""
    context = engine.plan.context
    shown = history_html
    if turns := generation.dropped_turns:
        shown = conversation_html.drop_turns(shown, turns)
        shown += conversation_html.notice(describe_drop(turns, context=context))
    shown += conversation_html.paragraphs(user=message, reasoning=generation.reasoning, assistant=generation.content)
    if generation.filled_context:
        model_limit = engine.planner.spec.decoder.max_context
        shown += conversation_html.notice(describe_full_context(context, model_limit=model_limit))
    return shown


def _render_speed(generation: LiveGeneration | None) -> str:
    task = generation.task if generation else None
    progress = task.prompt_progress if task else None
    return html_templates.render("speed.html", generation=generation, task=task, progress=progress)
