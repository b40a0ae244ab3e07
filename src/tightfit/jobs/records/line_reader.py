"""Reads a text file line by line in bounded memory, parses lines as JSON, and normalizes the names found in them."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from tightfit.errors import TightfitError

MAX_RECORD_CHARS = 250_000
"""The most characters in a record."""
PARSED_BYTES_PER_CHAR = 204
"""The memory that a job needs for each character of its longest record.

Nested empty lists take 44 bytes a character once parsed, and four copies can be alive at once: the record, its checked
copy, the record before it, and the one whose row is being written.
"""
TOO_LONG_MESSAGE = f"It is longer than the limit of {MAX_RECORD_CHARS:,} characters."
TOO_DEEP_MESSAGE = "It is nested deeper than the limit of 32 levels."
BLANK_CHARS = " \t\n\xa0\ufeff\x1a"
"""White space, and what concatenating files leaves between them: a byte-order mark and DOS's end-of-file mark."""

_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")  # what `surrogateescape` makes of a byte that is not UTF-8


class TextLine(NamedTuple):
    """One line of a file."""

    number: int
    text: str
    """The line with its newline, or only its start if it is too long."""
    quotes: int = 0
    """The number of double quotes in the whole line, even if `text` is only its start."""

    @property
    def is_too_long(self) -> bool:
        newline_chars = 1 if self.text.endswith("\n") else 0
        return len(self.text) - newline_chars > MAX_RECORD_CHARS

    @property
    def is_utf8(self) -> bool:
        return not _ESCAPED_BYTE.search(self.text)


def read_lines(path: Path) -> Iterator[TextLine]:
    """Yields a file's lines, numbered from 1. The rest of an overlong line is skipped without being kept."""
    try:
        if path.exists() and not path.is_file():
            raise TightfitError(f"{path} is not a regular file, and it has to be read more than once.")
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for number in count(1):
                text = file.readline(MAX_RECORD_CHARS + 1)
                if not text:
                    return
                if number == 1 and "\0" in text:  # as in a workbook, an archive or UTF-16
                    raise TightfitError(f"{path} is not UTF-8 text. Save it as CSV or JSONL, in UTF-8.")
                quotes = text.count('"')
                piece = text
                while piece and not piece.endswith("\n"):
                    piece = file.readline(MAX_RECORD_CHARS)
                    quotes += piece.count('"')
                yield TextLine(number, text, quotes)
    except OSError as error:
        raise TightfitError(f"Cannot read {path}: {error.strerror}.") from error


def read_nonblank_lines(path: Path) -> Iterator[TextLine]:
    return (line for line in read_lines(path) if line.text.strip(BLANK_CHARS) or line.is_too_long)


def is_jsonl(path: Path) -> bool:
    """Tells JSONL from a table by the suffix, or else by the first line. Refuses a file that is one JSON value."""
    first_line = next(read_nonblank_lines(path), None)
    start = first_line.text.strip(BLANK_CHARS) if first_line else ""
    suffix = path.suffix.lower()
    if start == "[" or (suffix == ".json" and (start == "{" or start.startswith("["))):
        raise TightfitError(f"{path} is one JSON value, and must be JSONL: a whole record on each line.")
    if suffix in (".jsonl", ".ndjson", ".json"):
        return True
    return suffix not in (".csv", ".tsv") and start.startswith("{")


def require_keys(path: Path, names: Iterable[str]) -> None:
    """Refuses a key that the user named and no line of a JSONL file has, since that is a misspelling."""
    missing = {normalize_name(name): name for name in names}
    for line in read_nonblank_lines(path):
        if not missing:
            return
        with suppress(TightfitError):  # such a line gets an error row
            value = parse_json(line)
            if isinstance(value, dict):
                for key in value:
                    missing.pop(normalize_name(key), None)
    if missing:
        name = next(iter(missing.values()))
        raise TightfitError(f"No record in {path} has the key {name!r:.60}.")


def read_first_line(path: Path) -> str:
    """Returns the text of a file's first line, which is empty if the file is."""
    line = next(read_lines(path), None)
    return line.text if line else ""


def parse_json(line: TextLine) -> Any:
    """Parses a line as JSON, and refuses duplicate keys. The caller adds the line's number to any error."""
    if line.is_too_long:
        raise TightfitError(TOO_LONG_MESSAGE)
    if not line.is_utf8:
        raise TightfitError("It is not UTF-8 text. Save the file as UTF-8.")
    try:
        return json.loads(line.text.lstrip("\ufeff").rstrip(BLANK_CHARS), object_pairs_hook=_dict_without_duplicates)
    except RecursionError:
        raise TightfitError(TOO_DEEP_MESSAGE) from None
    except json.JSONDecodeError as error:
        location = f"column {error.colno}"
        if error.lineno > 1:
            location = f"line {error.lineno}, {location}"
        raise TightfitError(f"It is not JSON: {error.msg.removesuffix(' at')} at {location}.") from None
    except ValueError:
        raise TightfitError("It has a number with too many digits.") from None


def normalize_name(name: str) -> str:
    """Returns a name without the differences in how people type it: `Ticket No` and `ticket-no` give `ticket_no`."""
    folded = unicodedata.normalize("NFKC", name).casefold()
    return re.sub(r"[\s_-]+", "_", folded.strip().strip(BLANK_CHARS))


def _dict_without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        duplicate, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise TightfitError(f"It has the key {duplicate!r:.60} twice.")
    return fields
