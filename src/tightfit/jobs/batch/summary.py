"""The summary of a finished batch."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from tightfit.jobs.batch.record_format import RowSummary
from tightfit.jobs.batch.sources import SourceRecord
from tightfit.jobs.records.line_errors import LineErrors


@dataclass
class RunFigures:
    """What one run of the command did, without what earlier runs had done. The fields are keys of `--json`."""

    seconds: float = 0.0
    """From the first weight that is loaded to the last row."""
    completion_tokens: int = 0
    passes: int = 0
    most_running: int = 0
    preemptions: int = 0
    bytes_read: int = 0


@dataclass
class BatchSummary:
    """The counts of the whole output. The fields are the keys of `--json`."""

    records: int = 0
    errors: LineErrors = field(default_factory=LineErrors)
    cut_off: int = 0
    """The records with an answer that ended at `max_tokens` or at the end of the context."""
    prompt_tokens: int = 0
    completion_tokens: int = 0
    this_run: RunFigures = field(default_factory=RunFigures)

    def add_rows(self, records: Iterable[SourceRecord], rows: Iterable[RowSummary]) -> None:
        for record, row in zip(records, rows, strict=False):
            self.records += 1
            self.cut_off += row.is_cut_off
            self.prompt_tokens += row.prompt_tokens
            self.completion_tokens += row.completion_tokens
            if row.error:
                self.errors.add_at(record.location, row.error)
