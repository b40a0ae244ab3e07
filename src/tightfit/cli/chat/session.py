"""The loop of an interactive chat, and its commands."""

import os
import re
import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from tightfit.cli.chat.line_input import QUOTES, InputHistory, LineInput, complete_path
from tightfit.cli.chat.saved_chats import ResumedChat, SavedChat, chats_folder, list_chats
from tightfit.cli.prompt_input import join_prompt, read_attachments
from tightfit.cli.status_note import StatusNote
from tightfit.cli.tables import format_table, format_time
from tightfit.cli.terminal_chat import TerminalChat
from tightfit.cli.terminal_text import note
from tightfit.engine.engine import Engine
from tightfit.engine.prompt_encoder import ContextLengthError
from tightfit.errors import TightfitError

# A path such as /etc/hosts, or a comment such as /* this */, is not a command.
_COMMAND = re.compile(r"(?P<name>/[^\s/*]*)(?:\s+(?P<argument>.*))?", re.DOTALL)
_ALIASES = {"/?": "/help", "/bye": "/exit", "/quit": "/exit"}
_RECALLED_MESSAGES = 4
_RECALLED_CHARACTERS = 300
_KEYS_HELP = f"""
{QUOTES} begins and ends a message of several lines. Ctrl-C stops an answer.
Tab completes a command. The up arrow and Ctrl-R recall earlier input.
Input that begins with a space is not kept for later runs."""


class _Command(NamedTuple):
    run: Callable[..., None]
    help: str
    argument: str = ""
    """What it takes, as the help shows it. Brackets mark an optional one."""


class ChatSession:
    """Answers each message that is typed, and carries out each command."""

    def __init__(self, chat: TerminalChat, engine: Engine, *, attachments: Sequence[str], keeps_history: bool) -> None:
        """The `attachments` go with the first message."""
        self._chat = chat
        self._conversation = chat.conversation
        self._engine = engine
        self._attachments = list(attachments)
        self._history = InputHistory.of_user() if keeps_history else None
        self._input = LineInput(self._history, self._complete)
        self._is_over = False
        self._commands = {
            "/file": _Command(self._attach, "Send a text file with the next message", argument="PATH"),
            "/system": _Command(self._system, "Show the system message, or set it", argument="[TEXT]"),
            "/save": _Command(self._save, "Save this conversation, now and after each answer", argument="NAME"),
            "/load": _Command(self._load, "Go on with a saved conversation", argument="NAME"),
            "/chats": _Command(self._list, "List the saved conversations"),
            "/delete": _Command(self._delete, "Delete a saved conversation", argument="NAME"),
            "/clear": _Command(self._clear, "Begin a new conversation"),
            "/forget": _Command(self._forget, "Erase the input history, of this chat and of all earlier ones"),
            "/help": _Command(self._help, "Show this list"),
            "/exit": _Command(self._exit, "Leave, as /bye and Ctrl-D do"),
        }

    def run(self) -> None:
        note(f"A context of {self._engine.plan.context:,} tokens. /help lists the commands, and Ctrl-D leaves.")
        if self._history and self._history.is_usable:
            note(f"What you type is kept in {self._history.path}. /forget erases it, and --no-history keeps none.")
        if self._conversation.saved:
            self._recall(self._chat.resumed)
        while not self._is_over and (line := self._input.read()) is not None:
            try:
                if command := _COMMAND.fullmatch(line):
                    self._run_command(command["name"].lower(), command["argument"] or "")
                elif message := _unquoted(line):
                    self._send(message)
            except KeyboardInterrupt:
                note("\nStopped.")
            except TightfitError as error:
                note(f"tightfit: {error}")

    def _send(self, message: str) -> None:
        try:
            with StatusNote(self._engine.planner.spec.checkpoint) as status:
                turn = self._chat.print_answer(self._engine, join_prompt(*self._attachments, message), status)
        except KeyboardInterrupt:
            files = " Its files go with the next message." if self._attachments else ""
            note(f"\nStopped. That turn is left out of the conversation.{files}")
        except ContextLengthError as error:
            left_out = "That message and its files are" if self._attachments else "That message is"
            self._attachments.clear()
            note(f"tightfit: {error} {left_out} left out of the conversation.")
        except TightfitError as error:
            note(f"tightfit: {error} /clear starts over.")
        else:
            self._attachments.clear()
            self._conversation.add_turn(turn)

    def _run_command(self, name: str, argument: str) -> None:
        command = self._commands.get(_ALIASES.get(name, name))
        if command is None:
            raise TightfitError(
                f"There is no command {name:.40}, and nothing was sent. /help lists the commands. "
                f"To send such a line, put {QUOTES} around it."
            )
        if argument and not command.argument:
            raise TightfitError(f"{name} takes nothing after it.")
        if not argument and command.argument[:1].isalpha():
            raise TightfitError(f"Write {name} {command.argument}.")
        if command.argument:
            command.run(argument)
        else:
            command.run()

    def _complete(self, start: str) -> list[str]:
        name, space, argument = start.partition(" ")
        if not space:
            return [command for command in self._commands if start and command.startswith(start)]
        if name == "/file":
            return [f"{name} {path}" for path in complete_path(argument)]
        if name in ("/load", "/delete"):
            return [f"{name} {chat.name}" for chat in list_chats() if chat.name.startswith(argument)]
        return []

    def _attach(self, argument: str) -> None:
        """Takes a path as it is typed, or as a terminal quotes one that is dragged into it."""
        paths = [argument]
        if not os.path.exists(os.path.expanduser(argument)):
            with suppress(ValueError):
                paths = shlex.split(argument)
        self._attachments += read_attachments(paths, context=self._engine.plan.context, earlier=self._attachments)
        note(f"Your next message will include {', '.join(paths)}.")

    def _system(self, text: str) -> None:
        if not text:
            note(self._conversation.system or "No system message is set, so the model's own applies.")
            return
        self._chat.require_template("/system")
        self._conversation.set_system(_unquoted(text) or None)
        self._conversation.flush()
        note("The system message is set.")

    def _save(self, name: str) -> None:
        self._chat.require_template("/save")
        if self._is_current(name):
            self._conversation.flush()
        else:
            self._conversation.save_as(SavedChat(name))
        note(f"Saved, as each further answer will be. Go on with it later by --chat {shlex.quote(name)}.")

    def _load(self, name: str) -> None:
        self._chat.require_template("/load")
        self._recall(self._conversation.resume(_existing_chat(name), context=self._engine.plan.context))

    def _list(self) -> None:
        rows = [(chat.name, chat.model, format_time(chat.modified)) for chat in list_chats()]
        if not rows:
            note("No conversation is saved. /save NAME saves this one.")
            return
        note(f"{format_table(('Name', 'Model', 'Modified'), rows, text_columns=2)}\n\nThey are in {chats_folder()}.")

    def _delete(self, name: str) -> None:
        _existing_chat(name).delete()
        if self._is_current(name):
            self._conversation.forget_name()
        note(f"Deleted {name}. Whatever the input history has of it stays until /forget.")

    def _clear(self) -> None:
        saved = self._conversation.saved
        self._conversation.clear()
        self._attachments.clear()
        note(
            f"This is a new conversation, and {saved.name} stays as it was." if saved else "This is a new conversation."
        )

    def _forget(self) -> None:
        history = self._history or InputHistory.of_user()  # also with --no-history, for what earlier chats kept
        if history and os.path.exists(history.path):
            history.erase()
        self._input.forget()
        note("The input history is erased. Saved conversations stay.")

    def _help(self) -> None:
        for name, command in self._commands.items():
            note(f"  {f'{name} {command.argument}':<16}{command.help}")
        note(_KEYS_HELP)

    def _exit(self) -> None:
        self._is_over = True

    def _is_current(self, name: str) -> bool:
        return self._conversation.saved is not None and self._conversation.saved.name == name

    def _recall(self, resumed: ResumedChat | None) -> None:
        """Says which conversation this is, and shows the start of its last few messages."""
        assert self._conversation.saved
        name = self._conversation.saved.name
        if resumed is None:
            note(f"{name} is a new conversation. It is saved after each answer.")
            return
        note(f"Going on with {name}, which ended:")
        for message in resumed.messages[-_RECALLED_MESSAGES:]:
            text = message["content"]
            if len(text) > _RECALLED_CHARACTERS:
                text = f"{text[:_RECALLED_CHARACTERS]} [...]"
            note(f"\n> {text}" if message["role"] == "user" else text)
        note("")


def _existing_chat(name: str) -> SavedChat:
    saved = SavedChat(name)
    if not saved.exists():
        raise TightfitError(f"No conversation is saved as {name}. /chats lists those that are.")
    return saved


def _unquoted(text: str) -> str:
    """Removes the quotes around a message of several lines. The indentation of its first line stays."""
    if len(text) < 2 * len(QUOTES) or not (text.startswith(QUOTES) and text.endswith(QUOTES)):
        return text
    return text[len(QUOTES) : -len(QUOTES)].lstrip("\n").rstrip()
