"""The chat tab."""

from collections.abc import AsyncIterator

import gradio as gr

from tightfit.engine.async_engine import AsyncEngine
from tightfit.errors import TightfitError
from tightfit.ui import conversation, gauges, markup
from tightfit.ui.answer import Answer
from tightfit.ui.watching import PRIVATE, text, watching

_TICK_SECONDS = 0.1
_USUAL_TOKENS = 1024

_Outputs = tuple[str, int, str]


def tab(engine: AsyncEngine) -> None:
    chats, context = bool(engine.planner.prompts.template), engine.plan.context

    async def reply(
        shown: str, words: str, system: str, temperature: float, max_tokens: int, request: gr.Request
    ) -> AsyncIterator[_Outputs]:
        """The message stays in its box until the engine has taken it, so a refusal loses nothing."""
        answer = Answer(engine, request)

        async def ask() -> None:
            if not text("The message", words).strip():
                raise TightfitError("The message is empty.")
            turns = [("system", system)] if text("The system prompt", system).strip() else []
            turns += [*conversation.turns(text("The conversation", shown)), ("user", words)]
            await answer.run(turns, max_tokens, temperature)

        with watching(ask(), _TICK_SECONDS, in_page=True) as ticks:
            async for _ in ticks:
                new = conversation.paragraphs(user=words, reasoning=answer.reasoning, assistant=answer.content)
                whole = shown + new if answer.job else shown
                yield whole, conversation.messages(whole), markup.render("speed.html", answer=answer, job=answer.job)

    async def forget() -> _Outputs:
        return "", 0, markup.render("speed.html")

    with gr.Row():
        with gr.Column(scale=2, min_width=360):
            shown = markup.panel("", elem_id="conversation", autoscroll=True, max_height=478)
            hint = "Send a message" if chats else "This model has no chat template, so it continues your text"
            words = gr.Textbox(label="Message", placeholder=hint, container=False, max_lines=8, autofocus=True)
            with gr.Row():
                send, stop, clear = gr.Button("Send", variant="primary"), gr.Button("Stop"), gr.Button("New chat")
        with gr.Column(scale=1, min_width=340):
            speed = markup.panel(markup.render("speed.html"))
            gauges.panel(engine)
            system = gr.Textbox("", label="System prompt", max_lines=6, visible=chats)
            with gr.Row():
                usual = engine.planner.prompts.default_temperature
                temperature = gr.Number(usual, label="Temperature", step=0.1, minimum=0, min_width=120)
                longest = gr.Number(min(_USUAL_TOKENS, context), label="Max tokens", minimum=1, min_width=120)

    # Were the box an output, Gradio would rebuild it at every tick only to leave it as it is.
    taken = gr.Number(0, visible="hidden")
    taken.change(None, None, words, js="() => ''", **PRIVATE)
    inputs, outputs = [shown, words, system, temperature, longest], [shown, taken, speed]
    replying = gr.on([words.submit, send.click], reply, inputs, outputs, **PRIVATE)
    stop.click(None, cancels=replying, **PRIVATE)
    clear.click(forget, None, outputs, cancels=replying, **PRIVATE)
