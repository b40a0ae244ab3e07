"""What a job came to. It is worked out from the files alone, so it is the same however often the job was stopped."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import repeat, zip_longest
from pathlib import Path

from tightfit.errors import TightfitError
from tightfit.jobs.decide.lines import plain
from tightfit.jobs.decide.output import Written, cell
from tightfit.jobs.decide.questions import Record
from tightfit.jobs.decide.records import Entry, Records
from tightfit.jobs.decide.scores import Tally, option_of

_NAMED = 5


@dataclass
class Faults:
    count: int = 0
    first: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return self.count > 0

    def add(self, line: int, cause: object) -> None:
        self.count += 1
        if len(self.first) < _NAMED:
            self.first.append(f"Line {line:,}: {cause}")


@dataclass
class Summary:
    records: int
    errors: Faults
    bad_labels: Faults
    reference_errors: Faults
    overall: dict[str, float | None]
    questions: dict[str, dict[str, float | None]]

    @classmethod
    def of(cls, records: Records, rows: Iterable[Written], reference: Iterable[Written] | None) -> "Summary":
        count, errors, bad_labels, reference_errors, tally = 0, Faults(), Faults(), Faults(), Tally()
        others: Iterable[Written | None] = repeat(None) if reference is None else reference
        for entry, row, other in zip(records, rows, others, strict=False):
            count += 1
            if row.error or not isinstance(entry.record, Record):
                errors.add(entry.line, row.error)
                continue
            if other and other.error:
                reference_errors.add(entry.line, f"{other.error!s:.300}")
            labelled = truths(entry, bad_labels)
            for question in entry.record.questions:
                theirs = other.probabilities(question) if other and not other.error else None
                tally.add(question.id, row.probabilities(question), labelled.get(question.id), theirs)
        return cls(count, errors, bad_labels, reference_errors, **tally.scores())


def truths(entry: Entry, faults: Faults) -> dict[str, int]:
    """The place of the right option, for each question that has a good label."""
    if not isinstance(entry.record, Record) or not entry.labels:
        return {}
    if not isinstance(entry.labels, dict):
        faults.add(entry.line, "Its labels must be an object, by question.")
        return {}
    questions, found = entry.record.questions, {}
    by_name = {plain(each.id): each for each in questions} | {each.id: each for each in questions}
    for name, label in entry.labels.items():
        if label in (None, ""):
            continue
        try:
            if not (question := by_name.get(name) or by_name.get(plain(name))):
                raise TightfitError(f"There is a label for {name!r:.60}, which is not a question.")
            found[question.id] = option_of(label, question)
        except TightfitError as error:
            faults.add(entry.line, error)
    return found


def check_reference(records: Records, path: Path, rows: Iterable[Written]) -> None:
    """Refuses an earlier output unless it answers these records' questions, in their order."""
    refusal = f"{path} is not an output for the same records and questions"
    for entry, row in zip_longest(records, rows):
        if entry is None or row is None:
            raise TightfitError(f"{refusal}: it has {'fewer' if entry else 'more'} rows.")
        if cell(entry.id).split() != cell(row.id).split():
            raise TightfitError(f"{refusal}: it has the id {row.id!r:.60} in place of {entry.id!r:.60}.")
        for question in entry.record.questions if isinstance(entry.record, Record) and not row.error else ():
            try:
                row.probabilities(question)
            except (LookupError, TypeError, ValueError, OverflowError):
                raise TightfitError(f"{refusal}: it does not answer {question.id!r:.60} for {row.id!r:.60}.") from None
