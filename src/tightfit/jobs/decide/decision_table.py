"""A table whose columns hold each record's id, its state and its labels."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tightfit.errors import TightfitError
from tightfit.jobs.decide.column_roles import LABEL_PREFIX, AmbiguousColumnsError, ColumnChoice
from tightfit.jobs.records.csv_rows import CsvRow
from tightfit.jobs.records.csv_table import CsvTable
from tightfit.jobs.records.line_reader import normalize_name


class DecisionTable(CsvTable):
    """A CSV or TSV file of records to decide. Creating it gives each column its role."""

    def __init__(self, path: Path, question_ids: Sequence[str], choice: ColumnChoice) -> None:
        label_names = [prefix + normalize_name(name) for name in question_ids for prefix in ("", LABEL_PREFIX)]
        super().__init__(path, required=choice.named, likely=["id", "state", "text", *label_names])
        self._question_ids = question_ids
        indices = self.indices
        try:
            roles = choice.assign_roles(indices, question_ids)
        except AmbiguousColumnsError as error:
            raise AmbiguousColumnsError(f"{path} has several columns. {error}") from None
        for question_id in question_ids:
            candidates = roles.labels.get(question_id, [])
            self._check_label_columns(question_id, candidates, state_is_named=bool(choice.text))
        if not roles.state:
            raise self.header_error("has only ids and labels, and no column for the state")

        self._id_index = None if roles.id is None else indices[roles.id]
        self._label_indices = {question_id: indices[names[0]] for question_id, names in roles.labels.items()}
        self._state_indices = {name: indices[name] for name in roles.state}
        used = {self._id_index, *self._label_indices.values(), *self._state_indices.values()}
        self._unused_names = [name for name, index in indices.items() if index not in used]

    def describe(self) -> str:
        """Returns a note for the user on how the table was understood."""
        state = ", ".join(self._state_indices)
        labels = ", ".join(self._label_indices) or "none"
        note = f"The header is on line {self.header_line}. The state is from: {state:.300}. Labels: {labels:.300}."
        if self._unused_names:
            note += f" Not used: {', '.join(self._unused_names):.300}."
        return note

    def id(self, row: CsvRow) -> str:
        """Returns a row's id, which is empty if it has none."""
        return "" if self._id_index is None else row.cell(self._id_index)

    def labels(self, row: CsvRow) -> dict[str, str]:
        """Returns a row's labels, by question id."""
        return {question_id: row.cell(index) for question_id, index in self._label_indices.items()}

    def state(self, row: CsvRow) -> Any:
        """Returns a row's state: one cell's text, or several cells by column name. Refuses a malformed row."""
        self.check_row(row)
        state = {name: row.cell(index) for name, index in self._state_indices.items()}
        if not any(state.values()):
            raise TightfitError(f"There is no state: it has nothing under {', '.join(state):.80}.")
        return state if len(state) > 1 else next(iter(state.values()))

    def _check_label_columns(self, question_id: str, candidates: Sequence[str], *, state_is_named: bool) -> None:
        """Refuses a header that leaves it unclear which of the `candidates` holds a question's labels."""
        name = normalize_name(question_id)
        if len(candidates) > 1:
            raise self.header_error(f"has two columns of labels for {question_id!r:.60}")
        if candidates and [normalize_name(other) for other in self._question_ids].count(name) > 1:
            raise self.header_error(f"has the column {candidates[0]!r:.60}, which could label two of the questions")
        if not candidates and not state_is_named and name in self.indices:
            raise self.header_error(f"has the column {name!r}, and a question has that name. Rename the question")
