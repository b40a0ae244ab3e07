"""Text files of any length, encoded a piece at a time."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from tightfit.errors import TightfitError
from tightfit.sizes import MB
from tightfit.text.tokenizer import Tokenizer

_PIECE = 16_000  # characters
ENCODING_BYTES = 16 * MB
"""The most that encoding a piece takes."""
_LAST_GAP = re.compile(r".*\w(?= \w)", re.DOTALL)  # where no tokenizer would join what comes before and after


@contextmanager
def opened(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except OSError as error:
        raise TightfitError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise TightfitError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def pieces(file: TextIO) -> Iterator[str]:
    """The text, without blank lines at its ends."""
    text = file.read(_PIECE).lstrip("\n")
    while more := file.read(_PIECE):
        yield text[: (end := _last_gap(text))]
        text = text[end:] + more
    yield text.rstrip("\n")


def cut(text: str, tokenizer: Tokenizer) -> Iterator[str]:
    """Never inside a control token."""
    start = 0
    while len(text) - start > _PIECE:
        end = tokenizer.boundary(text, start + _last_gap(text[start : start + _PIECE]))
        yield text[start : (start := end if end > start else start + _PIECE)]
    yield text[start:]


def _last_gap(text: str) -> int:
    return gap.end() if (gap := _LAST_GAP.match(text)) else len(text)


def opening_token(tokenizer: Tokenizer) -> int | None:
    """What the model expects at the start of a text, if anything."""
    first = tokenizer.encode("a")[0]
    return first if first != tokenizer.encode_plain("a")[0] else None
