"""Carries a record's own columns over to its row of the output."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from tightfit.errors import TightfitError
from tightfit.jobs.records.csv_table import MAX_COLUMNS
from tightfit.jobs.records.line_reader import MAX_RECORD_CHARS, TOO_DEEP_MESSAGE, normalize_name
from tightfit.text.chat_template import map_texts

_PREFIX = "input."


class ColumnNames:
    """The names of all the records' columns, in the order in which they first appear. A CSV header needs them."""

    def __init__(self) -> None:
        self._names: dict[str, None] = {}
        self.chars = 0

    def add(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._names:
                self._names[name] = None
                self.chars += len(name) + 1
        if len(self._names) > MAX_COLUMNS or self.chars > MAX_RECORD_CHARS:
            raise TightfitError("The records have too many different keys for the columns of CSV. Make --out JSONL.")

    def as_list(self) -> list[str]:
        return list(self._names)


def columns_to_keep(columns: Mapping[str, Any], *, id_name: str) -> dict[str, Any]:
    """Returns a record's columns without one called `id`, which the row has already. Refuses deep nesting.

    `id_name` is the normalized name of the column that identifies the record.
    """
    kept = {name: value for name, value in columns.items() if not normalize_name(name) == id_name == "id"}
    try:
        for value in kept.values():
            map_texts(value, str)
    except TightfitError:
        raise TightfitError(TOO_DEEP_MESSAGE) from None
    return kept


def output_name(name: str, *, taken: Collection[str]) -> str:
    """Returns a column's name in the output. One that the output has `taken` for itself gets `input.` in front.

    So does one that has that prefix already, as in the output of an earlier job, so that no two get one name.
    """
    bare_name = name
    while bare_name not in taken and bare_name.startswith(_PREFIX):
        bare_name = bare_name.removeprefix(_PREFIX)
    return _PREFIX + name if bare_name in taken else name
