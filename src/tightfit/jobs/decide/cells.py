"""The rows of a CSV file. One that is bad or too long costs no other."""

import csv
import sys
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from tightfit.errors import TightfitError
from tightfit.jobs.decide.lines import BLANK, LONGEST, TOO_LONG, Line, read_lines

_MOST_LINES = 10_000
_STRAY_QUOTE = 'It has a stray quote. Inside a quoted cell, write " as "".'

csv.field_size_limit(sys.maxsize)  # the limit is on whole rows


class Row(NamedTuple):
    line: int
    cells: list[str]
    """Without the empty ones at its end."""
    width: int = 0
    """With them."""
    error: str = ""

    def cell(self, at: int) -> str:
        return self.cells[at] if at < len(self.cells) else ""


def read_rows(path: Path, separator: str, after: int = 0) -> Iterator[Row]:
    """Those that are not blank, `after` a line."""
    lines, again = _lines_after(path, after), deque[Line]()
    taken: list[Line] = []  # by the row that is being read

    def next_line() -> Line | None:
        return again.popleft() if again else next(lines, None)

    def feed() -> Iterator[str]:
        size = 0
        while line := next_line():
            if not line.decoded:
                raise TightfitError(f'Line {line.number:,} of {path} is not UTF-8. Save the file as "CSV UTF-8".')
            taken.append(line)
            if (size := size + len(line.text)) > LONGEST or len(taken) > _MOST_LINES:
                raise OverflowError(TOO_LONG if size > LONGEST else f"It has more than {_MOST_LINES:,} lines.")
            yield line.text

    while True:
        taken.clear()
        try:
            cells = next(csv.reader(feed(), delimiter=separator, skipinitialspace=True, strict=True), None)
        except csv.Error:
            again.extendleft(reversed(taken[1:]))  # the records that a stray quote swallowed
            yield Row(taken[0].number, [], error=_STRAY_QUOTE)
        except OverflowError as error:
            last, quotes = taken[-1], sum(line.quotes for line in taken)
            while quotes % 2 and (line := next_line()):
                last, quotes = line, quotes + line.quotes
            if quotes % 2 and last is not taken[0]:  # it is never closed, so what follows it are records
                lines = _lines_after(path, taken[0].number)
                yield Row(taken[0].number, [], error=_STRAY_QUOTE)
            else:
                reach = f" Its quotes run on to line {last.number:,}." * (last is not taken[0])
                yield Row(taken[0].number, [], error=f"{error}{reach}")
        else:
            if cells is None:
                return
            filled = [cell.strip(BLANK) for cell in cells]
            while filled and not filled[-1]:
                filled.pop()
            if filled:
                yield Row(taken[0].number, filled, len(cells))


def _lines_after(path: Path, number: int) -> Iterator[Line]:
    return islice(read_lines(path), number, None)
