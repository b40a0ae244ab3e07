"""A file of records: JSONL, or a table."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from tightfit.errors import TightfitError
from tightfit.jobs.decide.cells import Row
from tightfit.jobs.decide.columns import AmbiguousColumns, Columns
from tightfit.jobs.decide.lines import BLANK, LONGEST, Line, parse_json, plain, read_lines
from tightfit.jobs.decide.questions import Question, Record, parse_questions, text_of
from tightfit.jobs.decide.table import Table

_FIELDS = ("id", "state", "questions", "labels")
_MEDIA = ("assets", "images", "videos")
_DEFAULT_COLUMNS = Columns()


class Entry(NamedTuple):
    id: Any
    """Its own, or else its number among the records, from 1."""
    line: int
    size: int
    """The characters that were parsed."""
    record: Record | TightfitError
    labels: Any = None


def read_questions(path: Path) -> list[Question]:
    """The object that a request has under `questions`, or a whole request."""
    text = ""
    for line in read_lines(path):
        if len(text := text + line.text) > LONGEST + 1:  # too long, even without its line's end
            break
    try:
        found = parse_json(Line(1, text, 0))
        inner = found.get("questions") if isinstance(found, dict) else None
        wrapped = isinstance(inner, dict) and all(isinstance(each, dict) for each in inner.values())
        return parse_questions(inner if wrapped else found)
    except TightfitError as error:
        raise TightfitError(f"{path}: {error}") from None


class Records:
    """Can be gone through any number of times. `questions` are for the records that have none."""

    def __init__(self, path: Path, questions: Sequence[Question] | None, columns: Columns = _DEFAULT_COLUMNS) -> None:
        self.path, self.questions, self._columns = path, questions, columns
        first, suffix = next(self._lines(), Line(1, "", 0)).text.strip(BLANK), path.suffix.lower()
        if first == "[" or (suffix == ".json" and (first == "{" or first.startswith("["))):
            raise TightfitError(f"{path} is one JSON value, and must be JSONL: a whole record on each line.")
        lines = suffix in (".jsonl", ".ndjson", ".json") or (suffix not in (".csv", ".tsv") and first.startswith("{"))
        if not lines and not questions:
            raise TightfitError(f"{path} is read as a table, since it is not JSONL, and so it needs --questions FILE.")
        self._question_ids = [question.id for question in questions or ()]
        self.table = None if lines else Table(path, self._question_ids, columns)
        if lines:
            self._require_named_keys()

    def __iter__(self) -> Iterator[Entry]:
        if table := self.table:
            return (self._from_row(table, row, number) for number, row in enumerate(table.rows(), 1))
        return (self._from_line(line, number) for number, line in enumerate(self._lines(), 1))

    def _lines(self) -> Iterator[Line]:
        return (line for line in read_lines(self.path) if line.text.strip(BLANK) or line.too_long)

    def _require_named_keys(self) -> None:
        """Refuses a key that the user named and no record has, since that is a misspelling."""
        missing = {plain(name): name for name in self._columns.named}
        for line in self._lines():
            if not missing:
                return
            with suppress(TightfitError):  # such a line gets an error row
                value = parse_json(line)
                for key in value if isinstance(value, dict) else ():
                    missing.pop(plain(key), None)
        for name in missing.values():
            raise TightfitError(f"No record in {self.path} has the key {name!r:.60}.")

    def _from_row(self, table: Table, row: Row, number: int) -> Entry:
        id, size = table.id(row) or number, row.width + sum(map(len, row.cells))
        try:
            return Entry(id, row.line, size, Record(table.state(row), self.questions or ()), table.labels(row))
        except TightfitError as error:
            return Entry(id, row.line, size, TightfitError(str(error)))

    def _from_line(self, line: Line, number: int) -> Entry:
        id, size = number, 0 if line.too_long else len(line.text)
        try:
            fields = self._fields(parse_json(line))
            text_of(fields.get("id"), "The id")
            id = fields.get("id", number)
            return Entry(id, line.number, size, self._record(fields), fields.get("labels"))
        except AmbiguousColumns as error:
            raise AmbiguousColumns(f"Line {line.number:,} of {self.path} has several keys. {error}") from None
        except TightfitError as error:  # made anew, since its traceback would keep the line
            return Entry(id, line.number, size, TightfitError(str(error)))

    def _fields(self, value: Any) -> dict[str, Any]:
        if not isinstance(value, dict):
            if not self.questions:
                raise TightfitError('It must be an object with "state" and "questions".')
            return {"state": value}
        keys = {plain(key): key for key in value}
        fields = {name: value[keys[name]] for name in _FIELDS if name in keys}
        if self._columns.id_name in keys:
            fields["id"] = value[keys[self._columns.id_name]]
        is_request = "state" in fields or "questions" in fields or not self.questions
        reads_columns = bool(self._columns.text) or not is_request
        for key in value:
            if keys[plain(key)] != key and (reads_columns or plain(key) in (*_FIELDS, self._columns.id_name)):
                raise TightfitError(f"It has a key twice, as {key!r:.40} and {keys[plain(key)]!r:.40}.")
        if is_request:
            for media in (key for key, each in value.items() if each and plain(key) in _MEDIA):
                raise TightfitError(f"It has {media}, and tightfit reads only text.")
        if reads_columns:
            return fields | self._as_row(value, keys)
        if self.questions and "questions" not in fields:
            # In an export of tickets, `state` is "open" or "closed", and the text is under another key.
            others = [name for name, key in keys.items() if name not in _MEDIA and _is_filled(value[key])]
            self._columns.roles(others, self._question_ids)
        return fields

    def _as_row(self, value: dict[str, Any], keys: dict[str, str]) -> dict[str, Any]:
        """The state and labels of an object whose keys are read as a table's columns. `keys` are by plain name."""
        if not any(map(_is_filled, value.values())):
            return {"state": None}
        by_question = "labels" in keys and (
            self._columns.show_unnamed_labels or isinstance(value[keys["labels"]], dict)
        )
        names = [name for name in keys if not (name == "labels" and by_question)]
        roles = self._columns.roles(names, self._question_ids)
        state = {keys[name]: value[keys[name]] for name in roles.state}
        if not any(map(_is_filled, state.values())):
            state.clear()
        labels = {question: value[keys[columns[0]]] for question, columns in roles.labels.items()}
        return {
            "state": state if len(state) > 1 else next(iter(state.values()), None),
            "labels": value[keys["labels"]] if by_question else labels,
        }

    def _record(self, fields: dict[str, Any]) -> Record:
        if (state := fields.get("state")) is None:
            raise TightfitError("There is no state.")
        if fields.get("questions") is not None:
            return Record.of(state, fields["questions"])
        if not self.questions:
            raise TightfitError('It has no "questions", and there is no --questions FILE.')
        text_of(state, "The state")
        return Record(state, self.questions)


def _is_filled(value: Any) -> bool:
    return bool(value.strip(BLANK)) if isinstance(value, str) else value is not None
