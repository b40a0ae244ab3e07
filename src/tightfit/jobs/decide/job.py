"""A file of records, decided into a file of rows."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from hashlib import file_digest
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from tightfit.checkpoint.adapter import CONFIG_FILE, WEIGHTS_FILE
from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.errors import TightfitError
from tightfit.jobs.decide.bulk import BulkDecider, Outcome
from tightfit.jobs.decide.columns import Columns
from tightfit.jobs.decide.journal import Identity, Journal, journalled, saved_identity, version_of
from tightfit.jobs.decide.lines import plain
from tightfit.jobs.decide.output import Csv, Jsonl, Written, form_of
from tightfit.jobs.decide.questions import Record
from tightfit.jobs.decide.records import Entry, Records, read_questions
from tightfit.jobs.decide.summary import Faults, Summary, check_reference, truths
from tightfit.progress import Progress
from tightfit.runtime.model_loader import DECISION_HEAD_CONFIG, DECISION_HEAD_WEIGHTS
from tightfit.sizes import KIB, MB
from tightfit.text.tokenizer_files import Templates, find_templates, read_templates

_WAITING_BYTES = 8 * MB  # records that wait for their chunk, and then their rows
_PER_CHARACTER = 160  # nested empty lists take 44 once parsed: the record, its checked copy, and the one before
_MODEL_FILES = (
    *("config.json", "tokenizer.json", "tiktoken.model", "tokenizer_config.json", "special_tokens_map.json"),
    *("chat_template.jinja", DECISION_HEAD_CONFIG, DECISION_HEAD_WEIGHTS, "joint_schema_model.py"),
)
# The first release had no --text-column. It showed the model every column that was not named after a question.
_FIRST_RELEASE_COLUMNS = Columns(join_ambiguous=True, show_unnamed_labels=True)


class DecidingModel(NamedTuple):
    """A model that fits the budget."""

    checkpoint: Checkpoint
    bulk: BulkDecider


class _Key(NamedTuple):
    id: Any
    line: int
    weight: int
    """One, and one more for each KiB of text that it keeps while it waits."""


class _Pass(NamedTuple):
    label: str
    subject: DecidingModel
    journal: Journal
    form: Jsonl | Csv
    logits: bool


class DecideJob:
    """The files, checked in every way that needs no model."""

    def __init__(
        self,
        records: Path,
        questions: Path | None,
        out: Path,
        logits: bool,
        earlier: Path | None,
        columns: Columns | None = None,
    ) -> None:
        """`earlier` is an output to compare with."""
        for given in filter(None, (records, questions, earlier)):
            if out.exists() and given.exists() and out.samefile(given):
                raise TightfitError(f"--out is {given}, which this job reads. Choose another file.")
        self._version = version_of(records)
        self._columns = columns or Columns()
        joins = _is_from_first_release(out)  # then the columns were settled when the job began
        asked = read_questions(questions) if questions else None
        self._records = Records(records, asked, replace(self._columns, join_ambiguous=joins))
        self._out, self._logits, self._earlier = out, logits, earlier
        self._form = form_of(out, self._records.questions, logits)
        self._count, self._longest, self._bad, self._bad_labels = 0, 0, Faults(), Faults()
        for entry in self._records:
            self._survey(entry)
        if not self._count:
            raise TightfitError(f"{records} has no records.")
        self._earlier_rows()
        self.reserved = _WAITING_BYTES + _PER_CHARACTER * (self._longest + len(json.dumps(self._records.questions)))
        """The memory that reading and writing take."""

    def run(
        self, subjects: Sequence[DecidingModel], context: int | None, progress: Progress, tell: Callable[[str], None]
    ) -> Summary:
        """`subjects` are the model and perhaps a reference, whose rows go beside its own. `context` is as asked."""
        kept = self._out.parent / f"{self._out.stem}.reference.jsonl"
        plans = [("Deciding", self._out, self._form, self._logits), ("Asking the reference", kept, Jsonl(), False)]
        with ExitStack() as stack:
            passes = []
            for subject, (label, out, form, logits) in zip(subjects, plans, strict=False):
                checkpoint = subject.checkpoint
                job = self._identity(checkpoint, logits, context)
                if _is_from_first_release(out):
                    self._require_first_release_states(out)
                    used, models_own = find_templates(checkpoint), read_templates(checkpoint.source)
                    if _template_digest(used) != _template_digest(models_own):
                        job = {**job, **_text_identity(checkpoint)}  # that release ignored an adapter's template
                else:
                    job = {**job, **self._later_identity(), **_text_identity(checkpoint)}
                journal = stack.enter_context(journalled(out, job, subject.bulk.context))
                passes.append(_Pass(label, subject, journal, form, logits))
            if unfinished := [each for each in passes if each.journal.rows < self._count]:
                self._warn(tell)
            for each in unfinished:
                each.subject.checkpoint.download()
            for each in passes:
                if each.journal.rows < self._count:
                    self._decide(each, progress, tell)
                each.journal.finish()
            rows, *others = (each.form.read(each.journal.path, ours=True) for each in passes)
            return Summary.of(self._records, rows, others[0] if others else self._earlier_rows())

    def _earlier_rows(self) -> Iterator[Written] | None:
        """Checked before the work, and again after it."""
        if not (path := self._earlier):
            return None
        form = form_of(path, self._records.questions)
        check_reference(self._records, path, form.read(path, ours=False))
        return form.read(path, ours=False)

    def _survey(self, entry: Entry) -> None:
        self._count, self._longest = self._count + 1, max(self._longest, entry.size)
        truths(entry, self._bad_labels)
        if isinstance(entry.record, TightfitError):
            self._bad.add(entry.line, entry.record)
        elif isinstance(self._form, Csv) and entry.record.questions != self._records.questions:
            raise TightfitError(f"Line {entry.line:,} has questions of its own, so --out must be JSONL and not CSV.")

    def _warn(self, tell: Callable[[str], None]) -> None:
        """Of what the user may want to put right before waiting."""
        if self._records.table:
            tell(str(self._records.table))
        for faults, what in ((self._bad, "Records that cannot be read"), (self._bad_labels, "Labels that are no use")):
            if faults.count:
                tell(f"{what}: {faults.count:,}. {faults.first[0]}")

    def _identity(self, checkpoint: Checkpoint, logits: bool, context: int | None) -> Identity:
        source = checkpoint.source
        files = [*(file for file in _MODEL_FILES if source.size(file) is not None), *checkpoint.tensors.files]
        adapters = [
            each.source.stamp([each.file, each.file.replace(WEIGHTS_FILE, CONFIG_FILE)]) for each in checkpoint.adapters
        ]
        with self._records.path.open("rb") as file:
            records = file_digest(file, xxhash.xxh3_128).hexdigest()
        asked = self._records.questions
        questions = [(each.id, each.type, each.instructions, each.options) for each in asked] if asked else None
        return {
            "the model": source.stamp(files),
            "the adapter": str(adapters),
            "the records": records + " as a table" * bool(self._records.table),
            "--questions": xxhash.xxh3_128_hexdigest(json.dumps(questions).encode()),
            "--logits": logits,
            "--context": context,
        }

    def _later_identity(self) -> Identity:
        """The part of a job's identity that the first release did not record."""
        return {
            "--text-column": json.dumps(sorted({plain(name) for name in self._columns.text})),
            "--id-column": self._columns.id_name,
            "the questions' null descriptions": json.dumps([each.omitted for each in self._records.questions or ()]),
        }

    def _require_first_release_states(self, out: Path) -> None:
        """Refuses to add rows to the first release's output unless the model sees what it saw then."""
        records = self._records
        for now, then in zip(records, Records(records.path, records.questions, _FIRST_RELEASE_COLUMNS), strict=False):
            if isinstance(then.record, Record) and (now.id, now.record) != (then.id, then.record):
                state = then.record.state
                shown = f": {', '.join(state):.300}" if isinstance(state, dict) else ""
                raise TightfitError(
                    f"An earlier version of tightfit began {out}, and showed the model other columns{shown}. "
                    "If one of them gives the answer away, choose another --out. "
                    "Otherwise name each with --text-column, without --id-column, and the job goes on."
                )

    def _decide(self, work: _Pass, progress: Progress, tell: Callable[[str], None]) -> None:
        journal = work.journal
        bulk = work.subject.bulk.with_context(journal.context)  # so that the same records are too long
        if journal.rows:
            tell(f"Resuming {journal.path} after {journal.rows:,} of {self._count:,} records.")
        if bulk.context < journal.context:
            tell(f"This budget takes records of {bulk.context:,} tokens. The job began with {journal.context:,}.")
        with progress(work.label, self._count - journal.rows) as advance:
            for done in filter(None, bulk.run(self._keyed(journal.rows), lambda key: key.weight)):
                if version_of(self._records.path) != self._version:
                    raise TightfitError(f"{self._records.path} was changed while it was being read.")
                text = "".join(work.form.text(_row(key, outcome, work.logits)) for key, outcome in done)
                journal.append(text if journal.rows else work.form.header + text, len(done))
                advance(len(done))
        if journal.rows != self._count:
            raise TightfitError(f"{self._records.path} was changed while it was being read.")

    def _keyed(self, start: int) -> Iterator[tuple[_Key, Record | TightfitError]]:
        for entry in islice(self._records, start, None):
            kept = json.dumps([entry.id, entry.record.questions if isinstance(entry.record, Record) else None])
            yield _Key(entry.id, entry.line, 1 + len(kept) // KIB), entry.record


def _text_identity(checkpoint: Checkpoint) -> Identity:
    """The part of a job's identity that an adapter may bring in place of the model's."""
    adapter = checkpoint.asked_adapter
    stamp = adapter.stamp([file for file in _MODEL_FILES if adapter.size(file) is not None]) if adapter else None
    return {"the chat template": _template_digest(find_templates(checkpoint)), "the adapter's tokenizer": stamp}


def _template_digest(templates: Templates | None) -> str | None:
    return xxhash.xxh3_128_hexdigest(templates.default.encode(errors="replace")) if templates else None


def _is_from_first_release(out: Path) -> bool:
    job = saved_identity(out)
    return job is not None and "--text-column" not in job


def _row(key: _Key, outcome: Outcome, logits: bool) -> dict[str, Any]:
    try:
        if not isinstance(outcome, TightfitError):
            return {"id": key.id, "answers": outcome.answers(logits), "input_tokens": outcome.input_tokens}
    except TightfitError as error:
        outcome = error
    return {"id": key.id, "line": key.line, "error": str(outcome)}
