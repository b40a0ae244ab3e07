"""Writes text that is not ours, such as a model's, without letting it control the terminal."""

import os
import re
import sys
from typing import TextIO

# The parameters of the SGR escape sequence.
BOLD = "1"
DIM = "2"
ITALIC = "3"
CYAN = "36"

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def without_controls(text: str) -> str:
    """Removes every control character but the tab and the line feed."""
    return _CONTROLS.sub("", text)


def styled(text: str, *styles: str) -> str:
    """Returns `text` in these styles. They end with it, so an interrupt never leaves one set."""
    return f"\x1b[{';'.join(styles)}m{text}\x1b[0m" if text and styles else text


def supports_styles(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def write_unfiltered(stream: TextIO, text: str) -> None:
    """Writes text as it is, at once and in one piece."""
    stream.buffer.write(text.encode(stream.encoding, "replace"))
    stream.flush()


def write(stream: TextIO, text: str, *styles: str) -> None:
    """Writes text at once. A terminal gets none of its control characters, and nothing else gets the styles."""
    if stream.isatty():
        text = without_controls(text)
    write_unfiltered(stream, styled(text, *styles) if supports_styles(stream) else text)


def note(text: str) -> None:
    """Prints a line on standard error."""
    print(without_controls(text), file=sys.stderr)
