"""Reads what is typed into a chat, with editing, completion, and a history that lasts from one run to the next.

The history is `history.json` in the user's data folder: `{"version": 1, "entries": [...]}`. readline's own file could
not hold a message of several lines, and is neither private nor replaced atomically.
"""

import glob
import json
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from tightfit.cli.terminal_text import note
from tightfit.errors import TightfitError
from tightfit.platform.folders import data_folder
from tightfit.platform.private_files import replacing_private_file
from tightfit.sizes import KIB

QUOTES = '"""'
"""Begins and ends a message of several lines."""

_VERSION = 1
_MAX_ENTRIES = 500
_MAX_ENTRY_BYTES = 4 * KIB  # a longer one was pasted, and is seldom wanted again
_MAX_HISTORY_BYTES = 128 * KIB


class InputHistory:
    """The latest messages and commands. Nothing is added to a file that is damaged, or of another version."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.is_usable = True

    @classmethod
    def of_user(cls) -> "InputHistory | None":
        folder = data_folder()
        return cls(folder / "history.json") if folder else None

    def entries(self) -> list[str]:
        try:
            return self._read()
        except (OSError, ValueError) as error:
            self._give_up(error)
            return []

    def add(self, entry: str) -> None:
        """Adds to what the file holds by now, which another chat may have changed."""
        if not self.is_usable or len(json.dumps(entry)) > _MAX_ENTRY_BYTES:
            return
        try:
            with replacing_private_file(self.path) as file:
                entries = [*(earlier for earlier in self._read() if earlier != entry), entry][-_MAX_ENTRIES:]
                while len(encoded := _encode(entries)) > _MAX_HISTORY_BYTES:
                    del entries[0]
                file.write(encoded)
        except (OSError, ValueError) as error:
            self._give_up(error)

    def erase(self) -> None:
        """Empties the file, also one that is damaged."""
        try:
            with replacing_private_file(self.path) as file:
                file.write(_encode([]))
        except OSError as error:
            raise TightfitError(f"Cannot erase {self.path}: {error.strerror}.") from error
        self.is_usable = True

    def _read(self) -> list[str]:
        stored: object = None
        try:
            with self.path.open(encoding="utf-8-sig") as file, suppress(ValueError, RecursionError):
                stored = json.loads(file.read(_MAX_HISTORY_BYTES))
        except FileNotFoundError:
            return []
        match stored:
            case {"version": version, "entries": list(entries)} if version == _VERSION:
                return [entry for entry in entries if isinstance(entry, str)]
        raise ValueError(f"it is damaged, or not of format {_VERSION}")

    def _give_up(self, error: Exception) -> None:
        self.is_usable = False
        note(f"No history is kept in {self.path}: {getattr(error, 'strerror', None) or error}.")


def _encode(entries: list[str]) -> bytes:
    return json.dumps({"version": _VERSION, "entries": entries}).encode()


class LineInput:
    """Asks for messages. `complete` returns the whole lines that an unfinished one may become."""

    def __init__(self, history: InputHistory | None, complete: Callable[[str], list[str]]) -> None:
        self._history = history
        try:
            import readline  # gives `input` editing and history
        except ImportError:
            return
        if sys.stdout.isatty():
            readline.parse_and_bind("set enable-bracketed-paste on")  # so that pasted lines are one message
        for entry in history.entries() if history else ():
            with suppress(ValueError):  # the locale cannot encode it
                readline.add_history(entry)

        def nth_completion(_: str, index: int) -> str | None:
            lines = complete(readline.get_line_buffer()[: readline.get_endidx()])
            return lines[index][readline.get_begidx() :] if index < len(lines) else None

        readline.set_completer_delims(" ")
        readline.set_completer(nth_completion)
        readline.parse_and_bind("tab: complete")

    def forget(self) -> None:
        """Empties what the up arrow recalls."""
        with suppress(ImportError):
            import readline

            readline.clear_history()

    def read(self) -> str | None:
        """Returns the next message with any quotes around it, or None at the end of the input."""
        try:
            lines = [_ask("> ")]
            if lines[0].lstrip().startswith(QUOTES) and lines[0].count(QUOTES) == 1:
                lines.append(_ask("... "))
                while not lines[-1].rstrip().endswith(QUOTES):
                    lines.append(_ask("... "))
        except KeyboardInterrupt:
            note("\nCtrl-D leaves.")
            return ""
        except EOFError:
            note("")
            return None
        text = "\n".join(lines)
        if self._history and text.strip() and not text.startswith(" "):  # as in a shell, a space keeps it out
            self._history.add(text)
        return text.strip()


def complete_path(start: str) -> list[str]:
    """Returns the paths that begin with `start`, spelled as that is."""
    expanded = os.path.expanduser(start)
    paths = sorted(glob.glob(glob.escape(expanded) + "*"))
    return [start + path[len(expanded) :] + ("/" if os.path.isdir(path) else "") for path in paths]


def _ask(prompt: str) -> str:
    if sys.stdout.isatty():
        return input(prompt)
    print(prompt, end="", file=sys.stderr, flush=True)
    return input()
