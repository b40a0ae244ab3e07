"""The interface of a kind of record: what it asks of the model, and what its row of the output looks like."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tightfit.engine.memory_planner import MemoryPlanner
from tightfit.jobs.batch.request import BatchRequest, BufferedAnswer, RecordError
from tightfit.jobs.batch.sources import SourceRecord

Json = dict[str, Any]


class RowSummary(NamedTuple):
    """What a job's summary takes from a row that was read back."""

    error: str | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0
    is_cut_off: bool = False


class RecordFormat(ABC):
    """Turns records into requests, and answers into rows.

    A row is made in two steps, since it may have to wait for the rows before it: first the record's result, which is
    stored as JSON, and then the row, from that and the record.
    """

    header = ""
    """What comes before the first row."""

    @abstractmethod
    def request(self, record: SourceRecord, *, expects_chat: bool) -> BatchRequest:
        """Returns what a record asks, or raises a TightfitError. A model `expects_chat` if it has a chat template."""

    @abstractmethod
    def answer_result(self, answer: BufferedAnswer, model: MemoryPlanner) -> Json:
        """Returns the result of a record that was answered. It may hold what `encode_incrementally` takes."""

    @abstractmethod
    def error_result(self, error: RecordError) -> Json:
        """Returns the result of a record that has no answer."""

    @abstractmethod
    def format_row(self, record: SourceRecord, result: Json) -> str:
        """Returns a record's row, with its line's end."""

    @abstractmethod
    def read_rows(self, path: Path) -> Iterator[RowSummary]:
        """Reads back an output that was written in this format."""

    def inspect(self, record: SourceRecord, request: BatchRequest | None) -> None:  # noqa: B027
        """Sees each record once before any row is written, with its request unless that was refused."""
