"""Splits text files of any length into pieces, so that they can be tokenized in constant memory."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from tightfit.errors import TightfitError
from tightfit.sizes import MB
from tightfit.text.tokenizer import Tokenizer

ENCODING_BYTES = 16 * MB
"""The peak memory that encoding one piece takes."""

_PIECE = 16_000  # the length of a piece, in characters
# Matches up to the last space between two words. No tokenizer merges tokens across that point.
_UP_TO_LAST_WORD_BREAK = re.compile(r".*\w(?= \w)", re.DOTALL)


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Opens a UTF-8 text file. A failure to open, read or decode it is raised as a `TightfitError`."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except OSError as error:
        raise TightfitError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise TightfitError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def read_pieces(file: TextIO) -> Iterator[str]:
    """Yields the file's text in pieces that are split between words, without the blank lines at its two ends."""
    text = file.read(_PIECE).lstrip("\n")
    while more := file.read(_PIECE):
        end = _last_word_break(text)
        yield text[:end]
        text = text[end:] + more
    yield text.rstrip("\n")


def start_token_id(tokenizer: Tokenizer) -> int | None:
    """Returns the token that the model expects at the start of a text, usually BOS, or None if it expects none."""
    first = tokenizer.encode("a")[0]
    return first if first != tokenizer.encode_ordinary("a")[0] else None


def _last_word_break(text: str) -> int:
    """Returns the offset of the last space between two words, or the text's length if there is none."""
    match = _UP_TO_LAST_WORD_BREAK.match(text)
    return match.end() if match else len(text)
