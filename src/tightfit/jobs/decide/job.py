"""The `decide` job: reads a file of records and writes a row of answers for each. A stopped job can be resumed.

A job's identity is stored in its journal and compared on resuming, so its keys and hashes are an on-disk format.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice, repeat
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.errors import TightfitError
from tightfit.jobs.decide.bulk_decider import BulkDecider
from tightfit.jobs.decide.column_roles import ColumnChoice
from tightfit.jobs.decide.output_formats import JsonlOutput, OutputFormat, OutputRow, output_format_for
from tightfit.jobs.decide.prompt_chunk import Outcome
from tightfit.jobs.decide.questions import DecisionRecord
from tightfit.jobs.decide.record_reader import RecordEntry, RecordFile, read_questions
from tightfit.jobs.decide.summary import DecideSummary, check_reference, label_indices
from tightfit.jobs.records.csv_cells import is_csv_output
from tightfit.jobs.records.input_columns import ColumnNames
from tightfit.jobs.records.job_identity import contents_digest, model_identity, template_digest, tokenizer_identity
from tightfit.jobs.records.journal import (
    JobIdentity,
    OutputJournal,
    file_version,
    open_journal,
    records_changed_error,
    refuse_output_among,
    saved_identity,
)
from tightfit.jobs.records.line_errors import LineErrors
from tightfit.jobs.records.line_reader import PARSED_BYTES_PER_CHAR, normalize_name
from tightfit.progress import Progress
from tightfit.sizes import KIB, MB
from tightfit.text.tokenizer_files import find_templates, model_templates

_WAITING_BYTES = 8 * MB  # for the records that wait for their chunk, and then for their rows
_KEEPS_COLUMNS_KEY = "the columns that are kept"
_METHOD_KEY = "how the options are asked"
_METHOD_VERSION = 2  # jobs without this key gave the options letters
# The first release had no --text-column. It showed the model every column that was not named after a question.
_FIRST_RELEASE_COLUMNS = ColumnChoice(join_ambiguous=True, show_unnamed_labels=True)


class DecidingModel(NamedTuple):
    """A model that is planned to fit the budget, and is ready to decide records."""

    checkpoint: Checkpoint
    bulk: BulkDecider


class _RecordKey(NamedTuple):
    """What is kept of a record while it waits for its answers."""

    id: Any
    line: int
    cost: int
    """One, plus one for each KiB of text that the record keeps in memory while it waits."""


class _ModelPass(NamedTuple):
    """One model's pass over the records, and the file that its rows go to."""

    progress_label: str
    model: DecidingModel
    journal: OutputJournal
    output_format: OutputFormat
    with_logits: bool
    keeps_columns: bool


class DecideJob:
    """A job over one file of records. Creating it checks the files in every way that needs no model."""

    def __init__(
        self,
        records: Path,
        questions: Path | None,
        out: Path,
        logits: bool,
        earlier: Path | None,
        columns: ColumnChoice | None = None,
    ) -> None:
        """`logits` adds each option's logit to the rows. `earlier` is an earlier job's output to compare with."""
        refuse_output_among([records, questions, earlier], out)
        self._out = out
        self._with_logits = logits
        self._earlier = earlier
        self._records_version = file_version(records)
        self._columns = columns or ColumnChoice()

        # The columns of a job that the first release began were settled then, so they are not ambiguous now.
        effective_columns = replace(self._columns, join_ambiguous=_is_from_first_release(out))
        default_questions = read_questions(questions) if questions else None
        self._records = RecordFile(records, default_questions, effective_columns)
        output_format_for(out, default_questions, with_logits=logits)  # to refuse it before the records are read
        begun = saved_identity(out)
        self._keeps_columns = begun is None or _KEEPS_COLUMNS_KEY in begun  # an output's rows all have one shape
        self._uses_letters = begun is not None and begun.get(_METHOD_KEY) is None  # and come from one method

        self._column_names = ColumnNames()
        self._record_count = 0
        self._max_record_chars = 0
        self._bad_records = LineErrors()
        self._bad_labels = LineErrors()
        for entry in self._records:
            self._inspect(entry)
        if not self._record_count:
            raise TightfitError(f"{records} has no records.")
        self._output_format = output_format_for(
            out, default_questions, with_logits=logits, input_columns=self._column_names.as_list()
        )
        self._earlier_rows()  # to refuse an unsuitable file before any work is done

        parsed_chars = self._max_record_chars + self._column_names.chars + len(json.dumps(default_questions))
        self.reserved_bytes = _WAITING_BYTES + PARSED_BYTES_PER_CHAR * parsed_chars
        """The bytes of memory that reading records and writing rows take."""

    def run(
        self, models: Sequence[DecidingModel], context: int | None, progress: Progress, tell: Callable[[str], None]
    ) -> DecideSummary:
        """Decides the records that have no row yet, and returns the summary of the whole output.

        `models` are the model and perhaps a reference, whose rows go to a file beside the output. `context` is the
        user's `--context`. `tell` shows a note to the user.
        """
        with ExitStack() as stack:
            passes = self._open_passes(models, context, stack)
            unfinished = [each for each in passes if each.journal.rows < self._record_count]
            if unfinished:
                self._warn_about_input(tell)
            for model_pass in unfinished:
                model_pass.model.checkpoint.download()
            for model_pass in passes:
                if model_pass.journal.rows < self._record_count:
                    self._run_pass(model_pass, progress, tell)
                model_pass.journal.finish()

            outputs = [each.output_format.read(each.journal.path, trusted=True) for each in passes]
            reference_rows = outputs[1] if len(outputs) > 1 else self._earlier_rows()
            return DecideSummary.compute(self._records, outputs[0], reference_rows)

    def _open_passes(self, models: Sequence[DecidingModel], context: int | None, stack: ExitStack) -> list[_ModelPass]:
        """Opens and locks each model's output file, for as long as `stack` is open."""

        def open_pass(
            label: str,
            model: DecidingModel,
            out: Path,
            *,
            output_format: OutputFormat,
            with_logits: bool,
            keeps_columns: bool,
        ) -> _ModelPass:
            identity = self._identity(model.checkpoint, out, with_logits=with_logits, context=context)
            identity = {**identity, _METHOD_KEY: None if self._uses_letters else _METHOD_VERSION}
            if keeps_columns:
                identity = {**identity, _KEEPS_COLUMNS_KEY: "all"}
            return _ModelPass(
                progress_label=label,
                model=model,
                journal=stack.enter_context(open_journal(out, identity, model.bulk.context)),
                output_format=output_format,
                with_logits=with_logits,
                keeps_columns=keeps_columns,
            )

        passes = [
            open_pass(
                "Deciding",
                models[0],
                self._out,
                output_format=self._output_format,
                with_logits=self._with_logits,
                keeps_columns=self._keeps_columns,
            )
        ]
        if len(models) > 1:
            out = self._out.parent / f"{self._out.stem}.reference.jsonl"
            passes.append(
                open_pass(
                    "Asking the reference",
                    models[1],
                    out,
                    output_format=JsonlOutput(),
                    with_logits=False,
                    keeps_columns=False,
                )
            )
        return passes

    def _earlier_rows(self) -> Iterator[OutputRow] | None:
        """Checks the earlier output against the records, and returns its rows. Returns None if there is none."""
        path = self._earlier
        if path is None:
            return None
        output_format = output_format_for(path, self._records.questions)
        check_reference(self._records, path, output_format.read(path, trusted=False))
        return output_format.read(path, trusted=False)

    def _inspect(self, entry: RecordEntry) -> None:
        """Counts a record, and notes its size and anything that is wrong with it."""
        self._record_count += 1
        self._max_record_chars = max(self._max_record_chars, entry.chars)
        label_indices(entry, self._bad_labels)
        if is_csv_output(self._out) and self._keeps_columns:
            self._column_names.add(entry.columns)
        if isinstance(entry.record, TightfitError):
            self._bad_records.add(entry.line, entry.record)
        elif is_csv_output(self._out) and entry.record.questions != self._records.questions:
            raise TightfitError(f"Line {entry.line:,} has questions of its own, so --out must be JSONL and not CSV.")

    def _warn_about_input(self, tell: Callable[[str], None]) -> None:
        """Tells the user what may need fixing, before a long wait."""
        if self._records.table:
            tell(self._records.table.describe())
        problems = {"Records that cannot be read": self._bad_records, "Labels that are no use": self._bad_labels}
        for title, errors in problems.items():
            if errors:
                tell(f"{title}: {errors.count:,}. {errors.first[0]}")

    def _identity(self, checkpoint: Checkpoint, out: Path, *, with_logits: bool, context: int | None) -> JobIdentity:
        """Returns the identity that `out` must have been begun with, if it is to be resumed."""
        identity = self._first_release_identity(checkpoint, with_logits=with_logits, context=context)
        if not _is_from_first_release(out):
            return {**identity, **self._added_identity(), **tokenizer_identity(checkpoint)}

        self._require_first_release_states(out)
        template_in_use = template_digest(find_templates(checkpoint))
        base_template = template_digest(model_templates(checkpoint))
        if template_in_use != base_template:  # the first release ignored an adapter's template
            return {**identity, **tokenizer_identity(checkpoint)}
        return identity

    def _first_release_identity(self, checkpoint: Checkpoint, *, with_logits: bool, context: int | None) -> JobIdentity:
        """Returns the part of a job's identity that every release has recorded."""
        records_digest = contents_digest(self._records.path)
        if self._records.table:
            records_digest += " as a table"

        questions = None
        if self._records.questions:
            questions = [(each.id, each.type, each.instructions, each.options) for each in self._records.questions]
        return {
            **model_identity(checkpoint),
            "the records": records_digest,
            "--questions": xxhash.xxh3_128_hexdigest(json.dumps(questions).encode()),
            "--logits": with_logits,
            "--context": context,
        }

    def _added_identity(self) -> JobIdentity:
        """Returns the options that the first release did not record."""
        return {
            "--text-column": json.dumps(sorted({normalize_name(name) for name in self._columns.text})),
            "--id-column": self._columns.id_name,
            "the questions' null descriptions": json.dumps([each.omitted for each in self._records.questions or ()]),
        }

    def _require_first_release_states(self, out: Path) -> None:
        """Refuses to add rows to the first release's output unless the model sees what it saw then."""
        as_first_read = RecordFile(self._records.path, self._records.questions, _FIRST_RELEASE_COLUMNS)
        for now, then in zip(self._records, as_first_read, strict=False):
            if isinstance(then.record, DecisionRecord) and (now.id, now.record) != (then.id, then.record):
                state = then.record.state
                shown = f": {', '.join(state):.300}" if isinstance(state, dict) else ""
                raise TightfitError(
                    f"An earlier version of tightfit began {out}, and showed the model other columns{shown}. "
                    "If one of them gives the answer away, choose another --out. "
                    "Otherwise name each with --text-column, without --id-column, and the job goes on."
                )

    def _run_pass(self, model_pass: _ModelPass, progress: Progress, tell: Callable[[str], None]) -> None:
        """Decides the records that have no row in the pass's output yet, and appends their rows."""
        journal = model_pass.journal
        output_format = model_pass.output_format
        bulk = model_pass.model.bulk.with_context(journal.context)  # so that the same records are too long
        if journal.rows:
            tell(f"Resuming {journal.path} after {journal.rows:,} of {self._record_count:,} records.")
        if self._uses_letters and bulk.cancels_bias:
            bulk = bulk.with_letters()
            tell(
                f"An earlier version of tightfit began {self._out}, so this job goes on with lettered options in "
                "their given order. To cancel the model's bias for some options, choose another --out."
            )
        if bulk.context < journal.context:
            tell(f"This budget takes records of {bulk.context:,} tokens. The job began with {journal.context:,}.")

        # The records are read a second time for their columns, so that those that wait need not hold them.
        columns: Iterator[Mapping[str, Any]] = repeat({})
        if model_pass.keeps_columns:
            columns = (entry.columns for entry in islice(self._records, journal.rows, None))

        with progress(model_pass.progress_label, self._record_count - journal.rows) as advance:
            for outcomes in bulk.run(self._keyed_records(start=journal.rows), cost_of=lambda key: key.cost):
                if not outcomes:
                    continue
                if file_version(self._records.path) != self._records_version:
                    raise records_changed_error(self._records.path)
                rows = (_build_row(key, outcome, with_logits=model_pass.with_logits) for key, outcome in outcomes)
                journal.append_rows(map(output_format.format_row, rows, columns), header=output_format.header)
                advance(len(outcomes))
        if journal.rows != self._record_count:
            raise records_changed_error(self._records.path)

    def _keyed_records(self, start: int) -> Iterator[tuple[_RecordKey, DecisionRecord | TightfitError]]:
        for entry in islice(self._records, start, None):
            questions = entry.record.questions if isinstance(entry.record, DecisionRecord) else None
            kept_chars = len(json.dumps([entry.id, questions]))
            yield _RecordKey(id=entry.id, line=entry.line, cost=1 + kept_chars // KIB), entry.record


def _is_from_first_release(out: Path) -> bool:
    identity = saved_identity(out)
    return identity is not None and "--text-column" not in identity


def _build_row(key: _RecordKey, outcome: Outcome, *, with_logits: bool) -> dict[str, Any]:
    """Returns a record's output row: its answers, or else its line and its error."""
    if isinstance(outcome, TightfitError):
        return _error_row(key, outcome)
    try:
        answers = outcome.answers(with_logits)
    except TightfitError as error:
        return _error_row(key, error)
    return {"id": key.id, "answers": answers, "input_tokens": outcome.input_tokens}


def _error_row(key: _RecordKey, error: TightfitError) -> dict[str, Any]:
    return {"id": key.id, "line": key.line, "error": str(error)}
