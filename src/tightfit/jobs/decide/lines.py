"""A text file, a line at a time, in bounded memory."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from tightfit.errors import TightfitError

LONGEST = 250_000
"""Characters in a record."""
TOO_LONG = f"It is longer than the limit of {LONGEST:,} characters."
BLANK = " \t\n\xa0\ufeff\x1a"
"""With what joining files leaves between them: a byte-order mark, and DOS's end mark."""

_UNDECODED = re.compile("[\udc80-\udcff]")


class Line(NamedTuple):
    number: int
    text: str
    """Only its start, if it is too long."""
    quotes: int
    """In all of it."""

    @property
    def too_long(self) -> bool:
        return len(self.text) - self.text.endswith("\n") > LONGEST

    @property
    def decoded(self) -> bool:
        return not _UNDECODED.search(self.text)


def read_lines(path: Path) -> Iterator[Line]:
    try:
        if path.exists() and not path.is_file():
            raise TightfitError(f"{path} is not a regular file, and it has to be read more than once.")
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for number in count(1):
                if not (text := (piece := file.readline(LONGEST + 1))):
                    return
                if number == 1 and "\0" in text:  # as in a workbook, an archive or UTF-16
                    raise TightfitError(f"{path} is not UTF-8 text. Save it as CSV or JSONL, in UTF-8.")
                quotes = piece.count('"')
                while piece and not piece.endswith("\n"):
                    quotes += (piece := file.readline(LONGEST)).count('"')
                yield Line(number, text, quotes)
    except OSError as error:
        raise TightfitError(f"Cannot read {path}: {error.strerror}.") from error


def parse_json(line: Line) -> Any:
    if line.too_long:
        raise TightfitError(TOO_LONG)
    if not line.decoded:
        raise TightfitError("It is not UTF-8 text. Save the file as UTF-8.")
    try:
        return json.loads(line.text.lstrip("\ufeff").rstrip(BLANK), object_pairs_hook=_object)
    except RecursionError:
        raise TightfitError("It is nested deeper than the limit of 32 levels.") from None
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, " * (error.lineno > 1) + f"column {error.colno}"
        raise TightfitError(f"It is not JSON: {error.msg.removesuffix(' at')} at {place}.") from None
    except ValueError:
        raise TightfitError("It has a number with too many digits.") from None


def plain(name: str) -> str:
    """What the ways to type a name have in common."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).casefold().strip().strip(BLANK))


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise TightfitError(f"It has the key {key!r:.60} twice.")
    return fields
