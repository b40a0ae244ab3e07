"""`tightfit run`."""

from typing import Annotated

from typer import Argument, Option

from tightfit.cli.options import Flags, Json
from tightfit.cli.progress import progress_bar
from tightfit.config import EngineConfig, SamplingParams
from tightfit.errors import TightfitError


def run(
    config: Annotated[EngineConfig, Flags()],
    params: Annotated[SamplingParams, Flags()],
    prompt: Annotated[
        str | None, Argument(metavar="PROMPT", help="What to ask, after any text on standard input. Omit both to chat.")
    ] = None,
    system: Annotated[str | None, Option(metavar="TEXT", help="A system message.")] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the prompt as it is, without the chat template.")] = False,
    json: Json = False,
) -> None:
    """Answer a prompt, or chat."""
    from contextlib import closing

    from tightfit.cli.prompt_input import reading_prompt
    from tightfit.cli.status_note import StatusNote
    from tightfit.cli.terminal_chat import TerminalChat
    from tightfit.engine.loader import create_planner, open_hardware

    if raw and system is not None:
        raise TightfitError("--system goes through the chat template, which --raw leaves out. Use one of them.")
    if params.top_logprobs is not None and not json:
        raise TightfitError("--logprobs are printed only as JSON. Add --json.")

    with reading_prompt(prompt) as text, open_hardware(config, whole_process=True) as hardware:
        planner = create_planner(config, hardware, progress=progress_bar)
        chat = TerminalChat(planner, params, system=system, raw=raw, as_json=json)
        if text is None:
            chat.converse()
            return
        with StatusNote(planner.spec.checkpoint) as status, closing(chat.load_engine(text)) as engine:
            chat.answer(engine, text, status, is_last=True)
