"""A file of records: JSONL, or a table."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tightfit.base.errors import TightfitError
from tightfit.decide.cells import Row
from tightfit.decide.lines import BLANK, LONGEST, Line, parse_json, plain, read_lines
from tightfit.decide.questions import Question, Record, parse_questions, text_of
from tightfit.decide.table import LABEL, Table

_FIELDS = ("id", "state", "questions", "labels")
_MEDIA = ("assets", "images", "videos")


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

    def __init__(self, path: Path, questions: Sequence[Question] | None) -> None:
        self.path, self.questions = path, questions
        first, suffix = next(self._lines(), Line(1, "", 0)).text.strip(BLANK), path.suffix.lower()
        if first == "[" or (suffix == ".json" and (first == "{" or first.startswith("["))):
            raise TightfitError(f"{path} is one JSON value, and must be JSONL: a whole record on each line.")
        lines = suffix in (".jsonl", ".ndjson", ".json") or (suffix not in (".csv", ".tsv") and first.startswith("{"))
        if not lines and not questions:
            raise TightfitError(f"{path} is read as a table, since it is not JSONL, and so it needs --questions FILE.")
        self.table = None if lines else Table(path, [question.id for question in questions or ()])

    def __iter__(self) -> Iterator[Entry]:
        if table := self.table:
            return (self._from_row(table, row, number) for number, row in enumerate(table.rows(), 1))
        return (self._from_line(line, number) for number, line in enumerate(self._lines(), 1))

    def _lines(self) -> Iterator[Line]:
        return (line for line in read_lines(self.path) if line.text.strip(BLANK) or line.too_long)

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
        except TightfitError as error:  # made anew, since its traceback would keep the line
            return Entry(id, line.number, size, TightfitError(str(error)))

    def _fields(self, value: Any) -> dict[str, Any]:
        if not isinstance(value, dict):
            if not self.questions:
                raise TightfitError('It must be an object with "state" and "questions".')
            return {"state": value}
        named = {key: name for key in value if (name := plain(key)) in _FIELDS}
        if len(fields := {name: value[key] for key, name in named.items()}) < len(named):
            raise TightfitError(f"It has a key twice, among {', '.join(named):.80}.")
        if "state" in fields or "questions" in fields or not self.questions:
            for media in (key for key, each in value.items() if each and plain(key) in _MEDIA):
                raise TightfitError(f"It has {media}, and tightfit reads only text.")
            return fields
        return _as_row({key: each for key, each in value.items() if key not in named}, self.questions) | fields

    def _record(self, fields: dict[str, Any]) -> Record:
        if (state := fields.get("state")) is None:
            raise TightfitError("There is no state.")
        if fields.get("questions") is not None:
            return Record.of(state, fields["questions"])
        if not self.questions:
            raise TightfitError('It has no "questions", and there is no --questions FILE.')
        text_of(state, "The state")
        return Record(state, self.questions)


def _as_row(value: dict[str, Any], questions: Sequence[Question]) -> dict[str, Any]:
    """Keys have the parts that a table's columns would, so that no label is shown to the model."""
    asked, state, labels = {plain(question.id) for question in questions}, {}, {}
    for key, each in value.items():
        if (name := plain(key).removeprefix(LABEL)) in asked:
            labels[name] = each
        elif not plain(key).startswith(LABEL):
            state[key] = each
    if not any(each.strip(BLANK) if isinstance(each, str) else each is not None for each in state.values()):
        state.clear()
    return {"state": state if len(state) > 1 else next(iter(state.values()), None), "labels": labels}
