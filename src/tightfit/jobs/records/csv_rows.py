"""Reads the rows of a CSV file in bounded memory. A malformed or overlong row does not affect the other rows."""

import csv
import sys
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from tightfit.errors import TightfitError
from tightfit.jobs.records.line_reader import BLANK_CHARS, MAX_RECORD_CHARS, TOO_LONG_MESSAGE, TextLine, read_lines

_MAX_ROW_LINES = 10_000
_STRAY_QUOTE_MESSAGE = 'It has a stray quote. Inside a quoted cell, write " as "".'

csv.field_size_limit(sys.maxsize)  # this module limits whole rows instead


class CsvRow(NamedTuple):
    """One row of a CSV file, or the reason why it could not be read."""

    line: int
    """The number of its first line."""
    cells: list[str]
    """Its stripped cells, without any empty ones at the end."""
    width: int = 0
    """The number of its cells, with the empty ones."""
    error: str = ""

    def cell(self, index: int) -> str:
        return self.cells[index] if index < len(self.cells) else ""


def read_csv_rows(path: Path, separator: str, skip_lines: int = 0) -> Iterator[CsvRow]:
    """Yields the rows that are not blank."""
    parser = _CsvRowParser(path, separator, skip_lines)
    while (row := parser.next_row()) is not None:
        if row.cells or row.error:
            yield row


class _CsvRowParser:
    """Feeds lines to `csv.reader` for one row at a time, and goes back to the lines that a stray quote swallowed."""

    def __init__(self, path: Path, separator: str, skip_lines: int) -> None:
        self._path = path
        self._separator = separator
        self._lines = _lines_after(path, skip_lines)
        self._pushed_back: deque[TextLine] = deque()
        self._row_lines: list[TextLine] = []  # those of the row that is being read

    def next_row(self) -> CsvRow | None:
        """Returns the next row, which may be blank, or None at the end of the file."""
        self._row_lines.clear()
        try:
            cells = next(csv.reader(self._feed(), delimiter=self._separator, skipinitialspace=True, strict=True), None)
        except csv.Error:
            self._pushed_back.extendleft(reversed(self._row_lines[1:]))
            return CsvRow(self._row_lines[0].number, cells=[], error=_STRAY_QUOTE_MESSAGE)
        except OverflowError as error:
            return self._skip_overlong_row(str(error))
        if cells is None:
            return None
        stripped = [cell.strip(BLANK_CHARS) for cell in cells]
        while stripped and not stripped[-1]:
            stripped.pop()
        return CsvRow(self._row_lines[0].number, cells=stripped, width=len(cells))

    def _next_line(self) -> TextLine | None:
        return self._pushed_back.popleft() if self._pushed_back else next(self._lines, None)

    def _feed(self) -> Iterator[str]:
        """Yields the lines of one row. Raises OverflowError once the row is over a limit."""
        row_chars = 0
        while line := self._next_line():
            if not line.is_utf8:
                raise TightfitError(f'Line {line.number:,} of {self._path} is not UTF-8. Save the file as "CSV UTF-8".')
            self._row_lines.append(line)
            row_chars += len(line.text)
            if row_chars > MAX_RECORD_CHARS:
                raise OverflowError(TOO_LONG_MESSAGE)
            if len(self._row_lines) > _MAX_ROW_LINES:
                raise OverflowError(f"It has more than {_MAX_ROW_LINES:,} lines.")
            yield line.text

    def _skip_overlong_row(self, message: str) -> CsvRow:
        """Reads on to where the row's quotes close, and returns the row as an error."""
        first = self._row_lines[0]
        last = self._row_lines[-1]
        quotes = sum(line.quotes for line in self._row_lines)
        while quotes % 2:
            line = self._next_line()
            if line is None:
                break
            last = line
            quotes += line.quotes

        if last is not first:
            if quotes % 2:  # the quote is never closed, so the lines after the first are rows of their own
                self._lines = _lines_after(self._path, first.number)
                message = _STRAY_QUOTE_MESSAGE
            else:
                message += f" Its quotes run on to line {last.number:,}."
        return CsvRow(first.number, cells=[], error=message)


def _lines_after(path: Path, line_number: int) -> Iterator[TextLine]:
    return islice(read_lines(path), line_number, None)
