"""Reads CSV and TSV as people and spreadsheets save them: finds the separator and the header."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from statistics import multimode
from typing import NamedTuple

from tightfit.errors import TightfitError
from tightfit.jobs.records.csv_rows import CsvRow, read_csv_rows
from tightfit.jobs.records.line_reader import normalize_name, read_first_line

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # for a table of one column, whose cells may hold any of the separators unquoted
_SEPARATOR_DECLARATION = "sep="  # Excel's way to name the separator, on a line above the header
_SAMPLE_ROWS = 20
_MAX_TITLE_ROWS = 3  # above the header of a table whose rows have one cell filled
MAX_COLUMNS = 16384


class CsvTable:
    """A CSV or TSV file of records. Creating it finds and checks the header."""

    def __init__(self, path: Path, *, required: Sequence[str], likely: Iterable[str]) -> None:
        """The header must have the `required` columns. Those and the `likely` ones help to tell it from a title."""
        self._path = path
        self._separator, header = _find_header(path, {normalize_name(name) for name in (*required, *likely)})
        self.header_line = header.line
        self._header_names = [normalize_name(cell) for cell in header.cells]
        self._written_names = [cell or f"(column {number})" for number, cell in enumerate(header.cells, start=1)]
        self._check_no_duplicates()

        self.indices = {name: index for index, name in enumerate(self._header_names) if name}
        """Each column's index, by its normalized name."""
        for name in required:
            if normalize_name(name) not in self.indices:
                raise self.header_error(f"has no column {name!r:.60}. Its columns are: {', '.join(self.indices):.300}")

    def rows(self) -> Iterator[CsvRow]:
        """Yields the records' rows. The header is skipped wherever it appears, since concatenated files repeat it."""
        for row in read_csv_rows(self._path, self._separator, skip_lines=self.header_line - 1):
            if not self._is_header(row):
                yield row

    def columns(self, row: CsvRow) -> dict[str, str]:
        """Returns a row's cells, under their columns' names as the header spells them."""
        return {name: row.cell(index) for index, name in enumerate(self._written_names)}

    def check_row(self, row: CsvRow) -> None:
        """Refuses a malformed row."""
        if row.error:
            raise TightfitError(row.error)
        if len(row.cells) > len(self._header_names):
            raise TightfitError(
                f"It has {len(row.cells):,} cells, and the header has {len(self._header_names):,}. "
                f"Put quotes around a cell that has {self._separator!r} in it."
            )

    def header_error(self, problem: str) -> TightfitError:
        return TightfitError(f"The header on line {self.header_line} of {self._path} {problem}.")

    def _is_header(self, row: CsvRow) -> bool:
        if len(row.cells) != len(self._header_names):
            return False
        return [normalize_name(cell) for cell in row.cells] == self._header_names

    def _check_no_duplicates(self) -> None:
        counts = Counter(name for name in self._header_names if name)
        for name, count in counts.most_common(1):
            if count > 1:
                raise self.header_error(f"has the column {name!r:.60} twice")


class _RowOutline(NamedTuple):
    """The features of a row that tell whether it is the header."""

    line: int
    filled: int
    """The number of cells up to the last one that is not empty."""
    width: int
    """The number of all cells."""
    has_known_name: bool
    """Whether a cell holds a name that a header is likely to have."""


def _find_header(path: Path, known_names: Collection[str]) -> tuple[str, CsvRow]:
    """Returns the file's separator and its header row."""
    separator, sample = _detect_separator(path, known_names)
    if not sample:
        raise TightfitError(f"{path} has no header that can be read, and no records.")
    header = _choose_header(sample)

    # A narrower row right above could be the real header, over a record that has an unquoted separator.
    titles = sample[: sample.index(header)]
    if titles and not header.has_known_name:
        above = titles[-1]
        if above.width < header.width and above.line == header.line - 1:
            raise TightfitError(
                f"The header of {path} could be on line {above.line} or on line {header.line}. "
                "Remove any title above it, and put quotes around cells that have separators in them."
            )

    if header.width <= 1:
        separator = _NO_SEPARATOR
    row = next(read_csv_rows(path, separator, skip_lines=header.line - 1))
    if not header.has_known_name and row.cells[0].isdigit():
        raise TightfitError(f"Line {row.line} of {path} looks like a record. Add a header that names the columns.")
    if len(row.cells) > MAX_COLUMNS:
        raise TightfitError(f"{path} has {len(row.cells):,} columns, and the limit is {MAX_COLUMNS:,}.")
    return separator, row


def _detect_separator(path: Path, known_names: Collection[str]) -> tuple[str, list[_RowOutline]]:
    """Returns the declared separator, or else the likeliest, with the outlines of the first rows as it splits them."""
    first_line = read_first_line(path).strip('"\n')
    declared = ""
    if first_line.lower().startswith(_SEPARATOR_DECLARATION):
        declared = first_line[len(_SEPARATOR_DECLARATION) :][:1]
    samples = {
        separator: _sample_rows(path, separator, known_names, skip_lines=1 if declared else 0)
        for separator in declared or _SEPARATORS
    }
    best = max(samples, key=lambda separator: _separator_evidence(samples[separator]))
    return best, samples[best]


def _choose_header(sample: list[_RowOutline]) -> _RowOutline:
    """Returns the first row that has a known name, or is as full as most rows are. The rows above it are titles."""
    is_split = any(_separator_evidence(sample))
    usual_filled = max(multimode(row.filled for row in sample)) if is_split else 1
    if usual_filled > 1:
        return next(row for row in sample if row.has_known_name or row.filled >= usual_filled)

    # A title is as full as the usual row, so fullness tells only if the first row was padded with empty cells.
    is_padded = sample[0].width > 1
    for row in sample[: _MAX_TITLE_ROWS + 1]:
        if row.has_known_name or (is_padded and row.filled > 1):
            return row
    return sample[0]


def _sample_rows(path: Path, separator: str, known_names: Collection[str], *, skip_lines: int) -> list[_RowOutline]:
    return [
        _RowOutline(
            line=row.line,
            filled=len(row.cells),
            width=row.width,
            has_known_name=any(normalize_name(cell) in known_names for cell in row.cells),
        )
        for row in islice(read_csv_rows(path, separator, skip_lines=skip_lines), _SAMPLE_ROWS)
        if row.cells
    ]


def _separator_evidence(sample: list[_RowOutline]) -> tuple[bool, int]:
    """Returns how well a separator explains the sample, as a key to sort by.

    The first part says whether it splits the first row that has a known name. The second is the largest number of
    rows that it splits into equally many cells, or 0 unless it splits most of the rows.
    """
    splits_known_name = next((row.width > 1 for row in sample if row.has_known_name), False)
    width_counts = Counter(row.width for row in sample if row.width > 1)
    splits_most_rows = 2 * width_counts.total() > len(sample)
    return splits_known_name, max(width_counts.values()) if splits_most_rows else 0
