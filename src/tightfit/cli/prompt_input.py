"""Reads the prompt of `tightfit run` from its argument, its standard input and its files."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from tightfit.errors import TightfitError
from tightfit.memory.workload import TEXT_BYTES_PER_TOKEN
from tightfit.platform import pipes
from tightfit.sizes import MB

_STDIN = 0
_MAX_INPUT_CHARACTERS = 2 * MB
_IDLE_SECONDS = 1.0


@contextmanager
def reading_prompt(argument: str | None, *, may_be_empty: bool = False) -> Iterator[str | None]:
    """Yields the text on standard input followed by the argument. None means that someone is at the terminal.

    A pipe that a parent process holds open and does not write to is not waited for. If text does arrive on it while
    the block runs, the answer was made without it, and that is an error.
    """

    def join(*parts: str) -> str:
        prompt = join_prompt(*parts)
        if not prompt and not may_be_empty:
            raise TightfitError("The prompt is empty.")
        return prompt

    if argument is None:
        is_interactive = sys.stdin and sys.stdin.isatty()
        yield None if is_interactive else join(_read_input())
    elif sys.stdin is None or not pipes.is_redirected(_STDIN):
        yield join(argument)
    elif pipes.is_ready(_STDIN, _IDLE_SECONDS):
        yield join(_read_input(), argument)
    elif not pipes.is_held_by_ancestor(_STDIN):
        print("Waiting for standard input. To use only the argument, add </dev/null.", file=sys.stderr)
        yield join(_read_input(), argument)
    else:
        print("Standard input is open but has no text, so only the argument is used.", file=sys.stderr)
        yield join(argument)
        if pipes.is_ready(_STDIN, 0) and os.read(_STDIN, 1):
            raise TightfitError(
                "Standard input arrived too late, and the answer was made without it. "
                "Write it at once, or send the whole prompt there and give no PROMPT."
            )


def join_prompt(*parts: str) -> str:
    return "\n\n".join(part for part in parts if part.strip())


def read_attachments(names: Iterable[str], *, context: int, earlier: Sequence[str] = ()) -> list[str]:
    """Returns each text file as a part of a message. With the `earlier` parts, they must have a chance to fit."""
    characters_left = min(context * TEXT_BYTES_PER_TOKEN, _MAX_INPUT_CHARACTERS) - sum(map(len, earlier))
    attachments = []
    for name in names:
        text = _read_text(os.path.expanduser(name), name=name, max_characters=max(0, characters_left))
        if text is None:
            raise TightfitError(
                f"{name} is too long: one message holds {context:,} tokens, and at most {_MAX_INPUT_CHARACTERS:,} "
                "characters. Send a part of it."
            )
        attachments.append(_fenced(name, text))
        characters_left -= len(attachments[-1])
    return attachments


def _fenced(name: str, text: str) -> str:
    """Returns a file's name, and then its text in a fence."""
    if "\0" in text:
        raise TightfitError(f"{name} is not UTF-8 text. Only text can be given to the model.")
    if not text.strip():
        raise TightfitError(f"{name} is empty.")
    longest_backticks = max((len(run[0]) for run in re.finditer("`+", text)), default=0)
    fence = "`" * max(3, longest_backticks + 1)
    return f"{os.path.basename(name)}:\n{fence}\n{text}\n{fence}"


def _read_input() -> str:
    text = _read_text(_STDIN, name="Standard input", max_characters=_MAX_INPUT_CHARACTERS)
    if text is None:
        raise TightfitError(f"Standard input is longer than the limit of {_MAX_INPUT_CHARACTERS:,} characters.")
    return text


def _read_text(file: str | int, *, name: str, max_characters: int) -> str | None:
    """Returns a text without the blank lines at its ends, or None if it has more than `max_characters`."""
    try:
        with open(file, encoding="utf-8-sig", closefd=file != _STDIN) as stream:
            text = stream.read(max_characters + 1)
    except OSError as error:
        raise TightfitError(f"{name} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise TightfitError(f"{name} is not UTF-8 text. Save it as UTF-8.") from error
    return None if len(text) > max_characters else text.strip("\n")
