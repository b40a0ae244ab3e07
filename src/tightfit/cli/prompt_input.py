"""Reads the prompt of `tightfit run` from its argument and its standard input."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tightfit.errors import TightfitError
from tightfit.platform import pipes
from tightfit.sizes import MB

_STDIN = 0
_MAX_INPUT_CHARACTERS = 2 * MB
_IDLE_SECONDS = 1.0


@contextmanager
def reading_prompt(argument: str | None) -> Iterator[str | None]:
    """Yields the text on standard input followed by the argument. None means that someone is at the terminal.

    A pipe that a parent process holds open and does not write to is not waited for. If text does arrive on it while
    the block runs, the answer was made without it, and that is an error.
    """
    if argument is None:
        is_interactive = sys.stdin and sys.stdin.isatty()
        yield None if is_interactive else _join_prompt(_read_input())
    elif sys.stdin is None or not pipes.is_redirected(_STDIN):
        yield _join_prompt(argument)
    elif pipes.is_ready(_STDIN, _IDLE_SECONDS):
        yield _join_prompt(_read_input(), argument)
    elif not pipes.is_held_by_ancestor(_STDIN):
        print("Waiting for standard input. To use only the argument, add </dev/null.", file=sys.stderr)
        yield _join_prompt(_read_input(), argument)
    else:
        print("Standard input is open but has no text, so only the argument is used.", file=sys.stderr)
        yield _join_prompt(argument)
        if pipes.is_ready(_STDIN, 0) and os.read(_STDIN, 1):
            raise TightfitError(
                "Standard input arrived too late, and the answer was made without it. "
                "Write it at once, or send the whole prompt there and give no PROMPT."
            )


def _join_prompt(*parts: str) -> str:
    prompt = "\n\n".join(part for part in parts if part.strip())
    if not prompt:
        raise TightfitError("The prompt is empty.")
    return prompt


def _read_input() -> str:
    try:
        with open(_STDIN, encoding="utf-8-sig", closefd=False) as stream:
            text = stream.read(_MAX_INPUT_CHARACTERS + 1)
    except OSError as error:
        raise TightfitError(f"Cannot read standard input: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise TightfitError("Standard input is not UTF-8 text. Save the prompt as UTF-8.") from error
    if len(text) > _MAX_INPUT_CHARACTERS:
        raise TightfitError(f"Standard input is longer than the limit of {_MAX_INPUT_CHARACTERS:,} characters.")
    return text.strip("\n")
