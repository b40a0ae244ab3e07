"""The rows of an output file, as JSONL or as CSV: written, and read back to be scored."""

import csv
import io
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any, NamedTuple

from tightfit.errors import TightfitError
from tightfit.jobs.decide.cells import read_rows
from tightfit.jobs.decide.lines import BLANK, parse_json, read_lines
from tightfit.jobs.decide.questions import Question

_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?")
# Where a spreadsheet is set to split at semicolons, a cell can begin in the middle of ours.
_FORMULA = re.compile(r"""^(?=[\t\r\n])|(?:^|(?<=[;\t\r\n]))(?=[ "]*[-=+@\uff0d\uff1d\uff0b\uff20])""")


class Written(NamedTuple):
    """A row that was read back."""

    id: Any
    error: str | None
    answers: Mapping[str, Any]

    def probabilities(self, question: Question) -> list[float]:
        """In the order of its options. Raises a LookupError, TypeError or ValueError if it was not what was asked."""
        answer = self.answers[question.id]
        if question.type == "noul":
            found = [float(answer["noul"]), 1 - float(answer["noul"])]
        else:
            found = [float(answer["probabilities"][option]) for option in question.options]
        if not (abs(sum(found) - 1) < 0.01 and min(found) >= 0):
            raise ValueError("not probabilities")
        return found


class Jsonl:
    header = ""

    def text(self, row: Mapping[str, Any]) -> str:
        return json.dumps(row) + "\n"

    def read(self, path: Path, ours: bool) -> Iterator[Written]:
        """A file that is known to be `ours` is trusted, since a row can be longer than the limit for a record."""
        if ours:
            with path.open(encoding="utf-8") as file:
                yield from (Written(row["id"], row.get("error"), row.get("answers")) for row in map(json.loads, file))
            return
        for line in (line for line in read_lines(path) if line.text.strip(BLANK)):
            try:
                row = parse_json(line)
            except TightfitError as error:
                raise TightfitError(f"Line {line.number:,} of {path}: {error}") from None
            if not isinstance(row, dict) or "id" not in row or not row.keys() & {"answers", "error"}:
                raise TightfitError(f"Line {line.number:,} of {path} is not a row that `decide` wrote.")
            yield Written(row["id"], row.get("error"), row.get("answers", {}))


class Csv:
    """Each number or choice has a column, named by its path in the JSON: `team.probabilities.billing`."""

    def __init__(self, questions: Sequence[Question], logits: bool) -> None:
        self._paths = [(question.id, *path) for question in questions for path in _paths(question, logits)]
        self._names = [cell(".".join(path)) for path in self._paths]
        if len(set(self._names)) < len(self._names):
            raise TightfitError("The questions' names would give two columns one name. Take the dots out of them.")
        self.header = _line(["id", *self._names, "line", "error"])

    def text(self, row: Mapping[str, Any]) -> str:
        values = ("" if "error" in row else reduce(getitem, path, row["answers"]) for path in self._paths)
        return _line([row["id"], *values, row.get("line", ""), row.get("error", "")])

    def read(self, path: Path, ours: bool) -> Iterator[Written]:
        with path.open(encoding="utf-8", newline="") as file:
            rows = csv.reader(file) if ours else (row.cells for row in read_rows(path, ","))
            header = [name.strip() for name in next(rows, [])]
            for cells in rows:
                named, answers = dict(zip(header, cells, strict=False)), dict[str, Any]()
                for (*outer, last), name in zip(self._paths, self._names, strict=True):
                    reduce(lambda inner, key: inner.setdefault(key, {}), outer, answers)[last] = named.get(name.strip())
                yield Written(named.get("id"), named.get("error") or None, answers)


def form_of(path: Path, questions: Sequence[Question] | None, logits: bool = False) -> Jsonl | Csv:
    if path.suffix.lower() != ".csv":
        return Jsonl()
    if not questions:
        raise TightfitError(f"{path} is CSV, which needs the same questions for every record: --questions FILE.")
    return Csv(questions, logits)


def cell(value: Any) -> str:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if _NUMBER.fullmatch(text) else _FORMULA.sub("'", text)


def _paths(question: Question, logits: bool) -> list[tuple[str, ...]]:
    graded = question.type != "noul"
    fields, tables = [question.type] + ["confidence"] * graded, ["probabilities"] * graded + ["logits"] * logits
    return [(field,) for field in fields] + [(table, option) for table in tables for option in question.options]


def _line(values: Sequence[Any]) -> str:
    csv.writer(text := io.StringIO()).writerow(map(cell, values))
    return text.getvalue()
