"""CSV and TSV as people and spreadsheets save them: where the header is, and what each column is for."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from pathlib import Path
from statistics import multimode
from typing import Any, NamedTuple

from tightfit.errors import TightfitError
from tightfit.jobs.decide.cells import Row, read_rows
from tightfit.jobs.decide.columns import LABEL_PREFIX, AmbiguousColumns, Columns
from tightfit.jobs.decide.lines import Line, plain, read_lines

_SEPARATORS, _NO_SEPARATOR = ",;\t|", "\x1f"
_SAMPLE_ROWS, _MOST_COLUMNS = 20, 16384


class Table:
    def __init__(self, path: Path, questions: Sequence[str], choice: Columns) -> None:
        self._path, self._questions = path, questions
        self._separator, header = _find_header(path, questions, choice.named)
        self._line, self._names = header.line, [plain(cell) for cell in header.cells]
        columns = {name: at for at, name in enumerate(self._names) if name}
        for name, times in Counter(filter(None, self._names)).most_common(1):
            if times > 1:
                raise self._refusal(f"has the column {name!r:.60} twice")
        for name in choice.named:
            if plain(name) not in columns:
                raise self._refusal(f"has no column {name!r:.60}. Its columns are: {', '.join(columns):.300}")
        try:
            roles = choice.roles(columns, questions)
        except AmbiguousColumns as error:
            raise AmbiguousColumns(f"{path} has several columns. {error}") from None
        for question in questions:
            self._check_labels(question, roles.labels.get(question, []), chosen=bool(choice.text))
        self._id = None if roles.id is None else columns[roles.id]
        self._labels = {question: columns[names[0]] for question, names in roles.labels.items()}
        self._state = {name: columns[name] for name in roles.state}
        if not self._state:
            raise self._refusal("has only ids and labels, and no column for the state")
        used = {self._id, *self._labels.values(), *self._state.values()}
        self._unused = [name for name, at in columns.items() if at not in used]

    def __str__(self) -> str:
        state, labels = (", ".join(names) or "none" for names in (self._state, self._labels))
        found = f"The header is on line {self._line}. The state is from: {state:.300}. Labels: {labels:.300}."
        return f"{found} Not used: {', '.join(self._unused):.300}." if self._unused else found

    def rows(self) -> Iterator[Row]:
        """Without the header, which comes again where files were joined."""
        for row in read_rows(self._path, self._separator, self._line - 1):
            if len(row.cells) != len(self._names) or [*map(plain, row.cells)] != self._names:
                yield row

    def id(self, row: Row) -> str:
        return "" if self._id is None else row.cell(self._id)

    def labels(self, row: Row) -> dict[str, str]:
        return {id: row.cell(at) for id, at in self._labels.items()}

    def state(self, row: Row) -> Any:
        if row.error:
            raise TightfitError(row.error)
        if len(row.cells) > len(self._names):
            raise TightfitError(
                f"It has {len(row.cells):,} cells, and the header has {len(self._names):,}. "
                f"Put quotes around a cell that has {self._separator!r} in it."
            )
        state = {name: row.cell(at) for name, at in self._state.items()}
        if not any(state.values()):
            raise TightfitError(f"There is no state: it has nothing under {', '.join(state):.80}.")
        return state if len(state) > 1 else next(iter(state.values()))

    def _check_labels(self, question: str, found: Sequence[str], chosen: bool) -> None:
        """`found` are the columns that could label it. `chosen` says that the user named the state's columns."""
        name = plain(question)
        if len(found) > 1:
            raise self._refusal(f"has two columns of labels for {question!r:.60}")
        if found and [*map(plain, self._questions)].count(name) > 1:
            raise self._refusal(f"has the column {found[0]!r:.60}, which could label two of the questions")
        if not found and not chosen and name in self._names:
            raise self._refusal(f"has the column {name!r}, and a question has that name. Rename the question")

    def _refusal(self, cause: str) -> TightfitError:
        return TightfitError(f"The header on line {self._line} of {self._path} {cause}.")


class _Outline(NamedTuple):
    """Of a row, what tells whether it is the header."""

    line: int
    filled: int
    width: int
    familiar: bool


def _find_header(path: Path, questions: Sequence[str], named: Sequence[str]) -> tuple[str, Row]:
    """The first row that has a familiar name, or is as full as most rows are. Those above it are titles."""
    familiar = {"id", "state", "text", *(lead + plain(id) for id in questions for lead in ("", LABEL_PREFIX))}
    familiar.update(map(plain, named))
    first = next(read_lines(path), Line(1, "", 0)).text.strip('"\n')
    declared = first[4:5] if first.lower().startswith("sep=") else ""
    samples = {each: _sample(path, each, bool(declared), familiar) for each in declared or _SEPARATORS}
    separator = max(samples, key=lambda each: _evidence(samples[each]))
    if not (sample := samples[separator]):
        raise TightfitError(f"{path} has no header that can be read, and no records.")
    usual = max(multimode(row.filled for row in sample)) if any(_evidence(sample)) else 1
    if usual == 1:  # a title is as full as any row
        padded = sample[0].width > 1
        header = next((row for row in sample[:4] if row.familiar or (padded and row.filled > 1)), sample[0])
    else:
        header = next(row for row in sample if row.familiar or row.filled >= usual)
    above = sample[: sample.index(header)]
    if above and not header.familiar and above[-1].width < header.width and above[-1].line == header.line - 1:
        raise TightfitError(
            f"The header of {path} could be on line {above[-1].line} or on line {header.line}. "
            "Remove any title above it, and put quotes around cells that have separators in them."
        )
    separator = separator if header.width > 1 else _NO_SEPARATOR
    row = next(read_rows(path, separator, header.line - 1))
    if not header.familiar and row.cells[0].isdigit():
        raise TightfitError(f"Line {row.line} of {path} looks like a record. Add a header that names the columns.")
    if len(row.cells) > _MOST_COLUMNS:
        raise TightfitError(f"{path} has {len(row.cells):,} columns, and the limit is {_MOST_COLUMNS:,}.")
    return separator, row


def _sample(path: Path, separator: str, after: int, familiar: Collection[str]) -> list[_Outline]:
    rows = (row for row in islice(read_rows(path, separator, after), _SAMPLE_ROWS) if row.cells)
    return [
        _Outline(row.line, len(row.cells), row.width, any(plain(cell) in familiar for cell in row.cells))
        for row in rows
    ]


def _evidence(sample: list[_Outline]) -> tuple[bool, int]:
    """For a separator: that it sets a familiar name apart, and how many rows it cuts alike if it cuts most."""
    widths = Counter(row.width for row in sample if row.width > 1)
    named = next((row.width > 1 for row in sample if row.familiar), False)
    return named, max(widths.values()) if 2 * widths.total() > len(sample) else 0
