"""The summary of a finished job: its errors, its scores and the counts of its answers.

It is computed from the files alone, so it is the same however often the job was stopped and resumed.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import repeat, zip_longest
from pathlib import Path
from typing import Any

from tightfit.errors import TightfitError
from tightfit.jobs.decide.output_formats import OutputRow
from tightfit.jobs.decide.questions import DecisionRecord
from tightfit.jobs.decide.record_reader import RecordEntry, RecordFile
from tightfit.jobs.decide.scores import DecisionScorer, option_index
from tightfit.jobs.records.csv_cells import to_csv_cell
from tightfit.jobs.records.line_errors import LineErrors
from tightfit.jobs.records.line_reader import normalize_name


@dataclass
class DecideSummary:
    """The errors and scores of a finished job. The fields are the keys of `--json`."""

    records: int
    errors: LineErrors
    bad_labels: LineErrors
    reference_errors: LineErrors
    overall: dict[str, float | None]
    questions: dict[str, dict[str, Any]]

    @classmethod
    def compute(
        cls, records: RecordFile, rows: Iterable[OutputRow], reference_rows: Iterable[OutputRow] | None
    ) -> "DecideSummary":
        """Scores the output's rows against the records' labels, and against a reference's rows if there are any."""
        count = 0
        errors = LineErrors()
        bad_labels = LineErrors()
        reference_errors = LineErrors()
        tally = DecisionScorer()
        references: Iterable[OutputRow | None] = repeat(None) if reference_rows is None else reference_rows
        for entry, row, reference in zip(records, rows, references, strict=False):
            count += 1
            if row.error or not isinstance(entry.record, DecisionRecord):
                errors.add(entry.line, row.error)
                continue
            if reference and reference.error:
                reference_errors.add(entry.line, f"{reference.error!s:.300}")
                reference = None
            labels = label_indices(entry, bad_labels)
            for question in entry.record.questions:
                tally.add(
                    question,
                    row.probabilities(question),
                    label=labels.get(question.id),
                    reference=reference.probabilities(question) if reference else None,
                )
        return cls(
            records=count, errors=errors, bad_labels=bad_labels, reference_errors=reference_errors, **tally.scores()
        )


def label_indices(entry: RecordEntry, errors: LineErrors) -> dict[str, int]:
    """Returns the index of the correct option for each question that has a valid label. Bad labels go to `errors`."""
    if not isinstance(entry.record, DecisionRecord) or not entry.labels:
        return {}
    if not isinstance(entry.labels, dict):
        errors.add(entry.line, "Its labels must be an object, by question.")
        return {}

    by_name = {normalize_name(question.id): question for question in entry.record.questions}
    by_name |= {question.id: question for question in entry.record.questions}  # an exact id takes precedence
    indices = {}
    for name, label in entry.labels.items():
        if label in (None, ""):
            continue
        question = by_name.get(name) or by_name.get(normalize_name(name))
        if question is None:
            errors.add(entry.line, f"There is a label for {name!r:.60}, which is not a question.")
            continue
        try:
            indices[question.id] = option_index(label, question)
        except TightfitError as error:
            errors.add(entry.line, error)
    return indices


def check_reference(records: RecordFile, path: Path, rows: Iterable[OutputRow]) -> None:
    """Refuses an earlier output unless it answers these records' questions, in the same order."""
    mismatch = f"{path} is not an output for the same records and questions"
    for entry, row in zip_longest(records, rows):
        if entry is None or row is None:
            raise TightfitError(f"{mismatch}: it has {'fewer' if entry else 'more'} rows.")
        if (
            to_csv_cell(entry.id).split() != to_csv_cell(row.id).split()
        ):  # as CSV cells, since that format loses types and spaces
            raise TightfitError(f"{mismatch}: it has the id {row.id!r:.60} in place of {entry.id!r:.60}.")
        if row.error or not isinstance(entry.record, DecisionRecord):
            continue
        for question in entry.record.questions:
            try:
                row.probabilities(question)
            except (LookupError, TypeError, ValueError, OverflowError):
                raise TightfitError(f"{mismatch}: it does not answer {question.id!r:.60} for {row.id!r:.60}.") from None
