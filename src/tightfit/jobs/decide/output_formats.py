"""The formats of the output file, JSONL and CSV. Each formats rows, and reads them back to be scored."""

import csv
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tightfit.errors import TightfitError
from tightfit.jobs.decide.questions import Question
from tightfit.jobs.records.csv_cells import is_csv_output, to_csv_cell, to_csv_line
from tightfit.jobs.records.csv_rows import read_csv_rows
from tightfit.jobs.records.input_columns import output_name
from tightfit.jobs.records.json_lines import to_json_line
from tightfit.jobs.records.line_reader import BLANK_CHARS, parse_json, read_lines

_ROW_KEYS = ("id", "answers", "input_tokens", "line", "error")
_PROBABILITY_SUM_TOLERANCE = 0.01

_KeyPath = tuple[str, ...]
"""The keys that lead to one value in nested JSON objects."""


class OutputRow(NamedTuple):
    """A row that was read back from an output file."""

    id: Any
    error: str | None
    answers: Mapping[str, Any]

    def probabilities(self, question: Question) -> list[float]:
        """Returns the probabilities of a question's options, in their order.

        Raises a LookupError, TypeError or ValueError if the row does not answer that question.
        """
        answer = self.answers[question.id]
        if question.type == "noul":
            probability_true = float(answer["noul"])
            probabilities = [probability_true, 1 - probability_true]
        else:
            probabilities = [float(answer["probabilities"][option]) for option in question.options]
        sums_to_one = abs(sum(probabilities) - 1) < _PROBABILITY_SUM_TOLERANCE
        if not sums_to_one or min(probabilities) < 0:
            raise ValueError("The values are not probabilities.")
        return probabilities


class JsonlOutput:
    """The output format with one JSON object on each line."""

    header = ""

    def format_row(self, row: Mapping[str, Any], columns: Mapping[str, Any]) -> str:
        """Returns a row's line. The input's `columns` come between its id and its answers."""
        kept = {output_name(name, taken=_ROW_KEYS): value for name, value in columns.items()}
        return to_json_line({"id": row["id"], **kept, **row})

    def read(self, path: Path, *, trusted: bool) -> Iterator[OutputRow]:
        """Yields a file's rows. This job's own output is `trusted`, since a row can be longer than a record may be."""
        return self._read_trusted(path) if trusted else self._read_checked(path)

    def _read_trusted(self, path: Path) -> Iterator[OutputRow]:
        with path.open(encoding="utf-8") as file:
            for row in map(json.loads, file):
                yield OutputRow(id=row["id"], error=row.get("error"), answers=row.get("answers"))

    def _read_checked(self, path: Path) -> Iterator[OutputRow]:
        for line in read_lines(path):
            if not line.text.strip(BLANK_CHARS):
                continue
            try:
                row = parse_json(line)
            except TightfitError as error:
                raise TightfitError(f"Line {line.number:,} of {path}: {error}") from None
            if not isinstance(row, dict) or "id" not in row or not row.keys() & {"answers", "error"}:
                raise TightfitError(f"Line {line.number:,} of {path} is not a row that `decide` wrote.")
            yield OutputRow(id=row["id"], error=row.get("error"), answers=row.get("answers", {}))


class CsvOutput:
    """The output format with a column for each number or choice.

    A column is named after the value's path in the JSON format, such as `team.probabilities.billing`.
    """

    def __init__(self, questions: Sequence[Question], *, with_logits: bool, input_columns: Sequence[str]) -> None:
        self._input_columns = input_columns
        self._key_paths = [keys for question in questions for keys in _key_paths(question, with_logits=with_logits)]
        self._column_names = [to_csv_cell(".".join(keys)) for keys in self._key_paths]
        if len(set(self._column_names)) < len(self._column_names):
            raise TightfitError("The questions' names would give two columns one name. Take the dots out of them.")
        taken = {"id", *map(".".join, self._key_paths), "line", "error"}
        kept_names = [output_name(name, taken=taken) for name in input_columns]
        self.header = to_csv_line(["id", *kept_names, *self._column_names, "line", "error"])

    def format_row(self, row: Mapping[str, Any], columns: Mapping[str, Any]) -> str:
        """Returns a row's line. The input's `columns` come between its id and its answers."""
        if "error" in row:
            values = [""] * len(self._key_paths)
        else:
            values = [_get_nested(row["answers"], keys) for keys in self._key_paths]
        kept = map(columns.get, self._input_columns)
        return to_csv_line(
            ["null" if row["id"] is None else row["id"], *kept, *values, row.get("line"), row.get("error")]
        )

    def read(self, path: Path, *, trusted: bool) -> Iterator[OutputRow]:
        """Yields a file's rows. This job's own output is `trusted`, since a row can be longer than a record may be."""
        with path.open(encoding="utf-8", newline="") as file:
            rows = csv.reader(file) if trusted else (row.cells for row in read_csv_rows(path, ","))
            header = [name.strip() for name in next(rows, [])]
            for cells in rows:
                by_column = dict(zip(header, cells, strict=False))
                answers: dict[str, Any] = {}
                for keys, name in zip(self._key_paths, self._column_names, strict=True):
                    _set_nested(answers, keys, by_column.get(name.strip()))
                yield OutputRow(id=by_column.get("id"), error=by_column.get("error") or None, answers=answers)


OutputFormat = JsonlOutput | CsvOutput


def output_format_for(
    path: Path, questions: Sequence[Question] | None, *, with_logits: bool = False, input_columns: Sequence[str] = ()
) -> OutputFormat:
    """Returns the format that a file's suffix calls for: CSV for `.csv`, and JSONL for any other."""
    if not is_csv_output(path):
        return JsonlOutput()
    if not questions:
        raise TightfitError(f"{path} is CSV, which needs the same questions for every record: --questions FILE.")
    return CsvOutput(questions, with_logits=with_logits, input_columns=input_columns)


def _key_paths(question: Question, *, with_logits: bool) -> list[_KeyPath]:
    """Returns where each of a question's columns is found in a row's `answers`."""
    paths: list[_KeyPath] = [(question.id, question.type)]
    if question.type != "noul":
        paths.append((question.id, "confidence"))
        paths += [(question.id, "probabilities", option) for option in question.options]
    if with_logits:
        paths += [(question.id, "logits", option) for option in question.options]
    return paths


def _get_nested(value: Any, keys: _KeyPath) -> Any:
    for key in keys:
        value = value[key]
    return value


def _set_nested(target: dict[str, Any], keys: _KeyPath, value: Any) -> None:
    for key in keys[:-1]:
        target = target.setdefault(key, {})
    target[keys[-1]] = value
