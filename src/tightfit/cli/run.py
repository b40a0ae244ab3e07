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
    files: Annotated[
        list[str] | None, Option("--file", metavar="PATH", help="Send this text file first. It may be repeated.")
    ] = None,
    chat_name: Annotated[
        str | None,
        Option("--chat", metavar="NAME", help="Go on with the conversation of this name, or begin it, and save it."),
    ] = None,
    no_history: Annotated[
        bool,
        Option("--no-history", envvar="TIGHTFIT_NO_HISTORY", help="Neither recall nor keep what is typed into chats."),
    ] = False,
    plain: Annotated[bool, Option("--plain", help="Print Markdown as it is written, even at a terminal.")] = False,
    raw: Annotated[bool, Option("--raw", help="Continue the prompt as it is, without the chat template.")] = False,
    json: Json = False,
) -> None:
    """Answer a prompt, or chat."""
    from contextlib import closing

    from tightfit.cli.chat.saved_chats import SavedChat
    from tightfit.cli.prompt_input import join_prompt, read_attachments, reading_prompt
    from tightfit.cli.status_note import StatusNote
    from tightfit.cli.terminal_chat import TerminalChat
    from tightfit.engine.loader import create_planner, open_hardware

    if raw and system is not None:
        raise TightfitError("--system goes through the chat template, which --raw leaves out. Use one of them.")
    if params.top_logprobs is not None and not json:
        raise TightfitError("--logprobs are printed only as JSON. Add --json.")

    saved = None if chat_name is None else SavedChat(chat_name)

    with (
        reading_prompt(prompt, may_be_empty=bool(files)) as text,
        open_hardware(config, whole_process=True) as hardware,
    ):
        planner = create_planner(config, hardware, progress=progress_bar)
        attachments = read_attachments(files or (), context=planner.context())
        chat = TerminalChat(planner, params, system=system, raw=raw, as_json=json, plain=plain, saved=saved)
        if text is not None:
            text = join_prompt(*attachments, text)
            with StatusNote(planner.spec.checkpoint) as status, closing(chat.load_engine(text)) as engine:
                turn = chat.print_answer(engine, text, status, is_last=True)
                chat.conversation.add_turn(turn)
            return

        from tightfit.cli.chat.session import ChatSession

        with StatusNote(planner.spec.checkpoint):
            engine = chat.load_engine(prompt=None)
        with closing(engine):
            ChatSession(chat, engine, attachments=attachments, keeps_history=not no_history).run()
