"""Reads the input files of `decide`: the records, as JSONL or as a table, and the default questions."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tightfit.errors import TightfitError
from tightfit.jobs.decide.column_roles import AmbiguousColumnsError, ColumnChoice
from tightfit.jobs.decide.decision_table import DecisionTable
from tightfit.jobs.decide.questions import DecisionRecord, Question, check_json, parse_questions
from tightfit.jobs.records.csv_rows import CsvRow
from tightfit.jobs.records.input_columns import columns_to_keep
from tightfit.jobs.records.line_reader import (
    BLANK_CHARS,
    MAX_RECORD_CHARS,
    TextLine,
    is_jsonl,
    normalize_name,
    parse_json,
    read_lines,
    read_nonblank_lines,
    require_keys,
)

_RECORD_FIELDS = ("id", "state", "questions", "labels")
_MEDIA_FIELDS = ("assets", "images", "videos")
_DEFAULT_COLUMNS = ColumnChoice()


class RecordEntry(NamedTuple):
    """One record of a file, with its id, its location and its labels."""

    id: Any
    """The record's own id, or else its number among the records, from 1."""
    line: int
    chars: int
    """The number of characters that were parsed."""
    record: DecisionRecord | TightfitError
    """The record, or the reason why it could not be read."""
    labels: Any = None
    columns: Mapping[str, Any] = {}
    """What its row of the output keeps of it."""


def read_questions(path: Path) -> list[Question]:
    """Reads a JSON file that holds either a request's `questions` object or a whole request."""
    text = ""
    for line in read_lines(path):
        text += line.text
        if len(text) > MAX_RECORD_CHARS + 1:  # too long even without a final newline, so `parse_json` refuses it
            break
    try:
        value = parse_json(TextLine(number=1, text=text))
        inner = value.get("questions") if isinstance(value, dict) else None
        is_whole_request = isinstance(inner, dict) and all(isinstance(question, dict) for question in inner.values())
        return parse_questions(inner if is_whole_request else value)
    except TightfitError as error:
        raise TightfitError(f"{path}: {error}") from None


class RecordFile:
    """A file of records, which can be iterated any number of times. `questions` are for records that have none."""

    def __init__(
        self, path: Path, questions: Sequence[Question] | None, columns: ColumnChoice = _DEFAULT_COLUMNS
    ) -> None:
        self.path = path
        self.questions = questions
        self.table: DecisionTable | None = None
        """None if the file is JSONL."""
        self._columns = columns
        self._question_ids = [question.id for question in questions or ()]
        if is_jsonl(path):
            require_keys(path, columns.named)
        elif questions:
            self.table = DecisionTable(path, self._question_ids, columns)
        else:
            raise TightfitError(f"{path} is read as a table, since it is not JSONL, and so it needs --questions FILE.")

    def __iter__(self) -> Iterator[RecordEntry]:
        if table := self.table:
            return (self._entry_from_row(table, row, number) for number, row in enumerate(table.rows(), start=1))
        lines = read_nonblank_lines(self.path)
        return (self._entry_from_line(line, number) for number, line in enumerate(lines, start=1))

    def _entry_from_row(self, table: DecisionTable, row: CsvRow, number: int) -> RecordEntry:
        record_id = table.id(row) or number
        chars = row.width + sum(map(len, row.cells))
        columns = columns_to_keep(table.columns(row), id_name=self._columns.id_name)
        try:
            record = DecisionRecord(table.state(row), self.questions or ())
        except TightfitError as error:
            return RecordEntry(record_id, line=row.line, chars=chars, record=_without_traceback(error), columns=columns)
        return RecordEntry(
            record_id, line=row.line, chars=chars, record=record, labels=table.labels(row), columns=columns
        )

    def _entry_from_line(self, line: TextLine, number: int) -> RecordEntry:
        record_id = number
        chars = 0 if line.is_too_long else len(line.text)
        columns: dict[str, Any] = {}
        try:
            value = parse_json(line)
            fields = self._extract_fields(value)
            check_json(fields.get("id"), "The id")
            record_id = fields.get("id", number)
            named_value = value if isinstance(value, dict) else {"state": value}
            columns = columns_to_keep(named_value, id_name=self._columns.id_name)
            record = self._build_record(fields)
        except AmbiguousColumnsError as error:
            raise AmbiguousColumnsError(f"Line {line.number:,} of {self.path} has several keys. {error}") from None
        except TightfitError as error:
            return RecordEntry(
                record_id, line=line.number, chars=chars, record=_without_traceback(error), columns=columns
            )
        return RecordEntry(
            record_id, line=line.number, chars=chars, record=record, labels=fields.get("labels"), columns=columns
        )

    def _extract_fields(self, value: Any) -> dict[str, Any]:
        """Returns those of `id`, `state`, `questions` and `labels` that a line's JSON value gives.

        The value is a bare state, a request with those keys, or a flat object whose keys are like a table's columns.
        """
        if not isinstance(value, dict):
            if not self.questions:
                raise TightfitError('It must be an object with "state" and "questions".')
            return {"state": value}

        keys = {normalize_name(key): key for key in value}
        fields = {name: value[keys[name]] for name in _RECORD_FIELDS if name in keys}
        id_name = self._columns.id_name
        if id_name in keys:
            fields["id"] = value[keys[id_name]]
        is_request = "state" in fields or "questions" in fields or not self.questions
        keys_are_columns = bool(self._columns.text) or not is_request

        for key in value:
            name = normalize_name(key)
            is_used = keys_are_columns or name in _RECORD_FIELDS or name == id_name
            if is_used and keys[name] != key:
                raise TightfitError(f"It has a key twice, as {key!r:.40} and {keys[name]!r:.40}.")
        if is_request:
            _refuse_media(value)

        if keys_are_columns:
            return fields | self._fields_from_columns(value, keys)
        if self.questions and "questions" not in fields:
            # Refuse a state that another key competes with. In an export of tickets, `state` is "open" or "closed",
            # and the text is under another key.
            filled = [name for name, key in keys.items() if name not in _MEDIA_FIELDS and _is_filled(value[key])]
            self._columns.assign_roles(filled, self._question_ids)
        return fields

    def _fields_from_columns(self, value: dict[str, Any], keys: dict[str, str]) -> dict[str, Any]:
        """Returns the state and labels of a flat object. `keys` maps each normalized name to the key as written."""
        if not any(map(_is_filled, value.values())):
            return {"state": None}
        has_labels_object = "labels" in keys and (
            self._columns.show_unnamed_labels or isinstance(value[keys["labels"]], dict)
        )
        names = list(keys)
        if has_labels_object:
            names.remove("labels")
        roles = self._columns.assign_roles(names, self._question_ids)

        state: Any = {keys[name]: value[keys[name]] for name in roles.state}
        if not any(map(_is_filled, state.values())):
            state = None
        elif len(state) == 1:
            (state,) = state.values()

        if has_labels_object:
            labels = value[keys["labels"]]
        else:
            labels = {question_id: value[keys[columns[0]]] for question_id, columns in roles.labels.items()}
        return {"state": state, "labels": labels}

    def _build_record(self, fields: dict[str, Any]) -> DecisionRecord:
        state = fields.get("state")
        if state is None:
            raise TightfitError("There is no state.")
        if fields.get("questions") is not None:
            return DecisionRecord.parse(state, fields["questions"])
        if not self.questions:
            raise TightfitError('It has no "questions", and there is no --questions FILE.')
        check_json(state, "The state")
        return DecisionRecord(state, self.questions)


def _refuse_media(request: dict[str, Any]) -> None:
    for key, value in request.items():
        if value and normalize_name(key) in _MEDIA_FIELDS:
            raise TightfitError(f"It has {key}, and tightfit reads only text.")


def _without_traceback(error: TightfitError) -> TightfitError:
    """Returns a new error with the same message. The original's traceback would keep the whole line in memory."""
    return TightfitError(str(error))


def _is_filled(value: Any) -> bool:
    return bool(value.strip(BLANK_CHARS)) if isinstance(value, str) else value is not None
