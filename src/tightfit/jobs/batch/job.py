"""The `batch` job: reads records, and writes a row with the answer to each, in order. A stopped job can be resumed.

A job's identity is stored in its journal and compared on resuming, so its keys and hashes are an on-disk format.
"""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import asdict
from itertools import islice
from pathlib import Path

import xxhash

from tightfit.config import EngineConfig, SamplingParams
from tightfit.engine.engine import Engine
from tightfit.engine.incremental_json import encode_incrementally
from tightfit.engine.input_processor import Chat, InputProcessor, needs_grammar
from tightfit.engine.memory_planner import MemoryPlanner
from tightfit.errors import TightfitError
from tightfit.jobs.batch.inputs import open_records
from tightfit.jobs.batch.pending_results import PendingResults, open_pending_results
from tightfit.jobs.batch.planning import BYTES_PER_ANSWER, grammar_slots_needed, plan_for_batch
from tightfit.jobs.batch.prompt_records import PromptOptions
from tightfit.jobs.batch.record_format import RecordFormat
from tightfit.jobs.batch.request import BatchRequest, BufferedAnswer, RecordError
from tightfit.jobs.batch.runner import BatchRunner
from tightfit.jobs.batch.sources import SourceRecord
from tightfit.jobs.batch.summary import BatchSummary, RunFigures
from tightfit.jobs.records.job_identity import contents_digest, model_identity, tokenizer_identity
from tightfit.jobs.records.journal import (
    JobIdentity,
    OutputJournal,
    open_journal,
    records_changed_error,
    refuse_output_among,
)
from tightfit.jobs.records.line_errors import LineErrors
from tightfit.jobs.records.line_reader import PARSED_BYTES_PER_CHAR, normalize_name
from tightfit.progress import Progress
from tightfit.sizes import MB

_STANDING_BYTES = 7 * MB  # SQLite with its caches, a line that is too long, and the rows of one write
_BYTES_PER_PLACEHOLDER_CHAR = 8
# While a row is made, its answer is text, JSON, and the journal's JSON of that.
_ROW_BYTES_PER_TOKEN = 256
_ROW_BYTES_PER_LOGPROB = 1500
_STEPS_PER_RECORD = 100  # of the progress bar, which would stand still for minutes if it counted whole records
_WRITE_SECONDS = 1.0  # each write waits for the disk three times

# Every other option of the model or of a request may change an answer.
_NEUTRAL_OPTIONS = {"model", "revision", "subfolder", "adapter", "draft", "memory", "disk", "prompt_cache"}
_NEUTRAL_OPTIONS |= {"threads", "device", "gpu_memory", "cluster"}


class BatchJob:
    """A job over one file or folder of records. Creating it checks them in every way that needs no model."""

    def __init__(
        self,
        records: Path,
        out: Path,
        options: PromptOptions,
        *,
        id_column: str | None,
        openai_lines: Callable[[], RecordFormat],
    ) -> None:
        """`openai_lines` creates the format of OpenAI's Batch API, if the records turn out to have it."""
        refuse_output_among([records], out)
        self._out = out
        self._options = options
        self._id_column = id_column
        self._source, self._format = open_records(records, out, options, id_column=id_column, openai_lines=openai_lines)

        self._record_count = 0
        self._bad_records = LineErrors()
        self._answer_count = 0
        self._min_grammars = 0
        self._last_grammar_options: object = None
        self._max_record_chars = 0
        self._max_record_answers = 1
        self._max_row_bytes = 0  # of the answers that have a `max_tokens`
        self._row_bytes_per_context_token = 0  # of the others
        self._most_token_bytes = 0  # of them all
        for record in self._source:
            self._inspect(record)
        self._last_grammar_options = None  # or it would take memory for the whole job
        if not self._record_count:
            raise TightfitError(f"{records} has no records.")
        if self._bad_records.count == self._record_count:
            raise TightfitError(f"No record in {records} can be answered. {self._bad_records.first[0]}")

    def run(
        self, config: EngineConfig, planner: MemoryPlanner, progress: Progress, tell: Callable[[str], None]
    ) -> BatchSummary:
        """Answers the records that have no row yet, and returns the summary. `tell` shows a note to the user."""
        planner.spec.require_generation()
        planner.prompts.require_tokenizer()
        planner = plan_for_batch(self._reserve(planner), answers=self._answer_count, min_grammars=self._min_grammars)
        context = planner.plan().context
        self._check_flags(planner, context)

        summary = BatchSummary()
        identity = self._identity(config, planner)
        with open_journal(self._out, identity, context) as journal:
            with open_pending_results(journal.path, identity) as pending:
                pending.discard_before(journal.rows)
                if journal.rows < self._record_count:
                    summary.this_run = self._answer_rest(planner, journal, pending, progress=progress, tell=tell)
            journal.finish()
            summary.add_rows(self._source, self._format.read_rows(journal.path))
        return summary

    # Before the model is loaded

    def _request(self, record: SourceRecord, *, expects_chat: bool) -> BatchRequest | RecordError:
        if record.error:
            return RecordError(record.error)
        try:
            request = self._format.request(record, expects_chat=expects_chat)
            needs_grammar(request.params)  # which refuses malformed tools
        except TightfitError as error:
            return RecordError.from_exception(error)
        return request

    def _inspect(self, record: SourceRecord) -> None:
        """Counts a record, and notes the memory that it needs and anything that is wrong with it."""
        self._record_count += 1
        self._max_record_chars = max(self._max_record_chars, record.chars)
        request = self._request(record, expects_chat=True)
        if isinstance(request, RecordError):
            self._bad_records.add_at(record.location, request.message)
            self._format.inspect(record, None)
            return
        self._format.inspect(record, request)
        params = request.params
        self._answer_count += request.answers
        self._max_record_answers = max(self._max_record_answers, request.answers)
        self._inspect_grammar(params)
        logprobs = 0 if params.top_logprobs is None else 1 + params.top_logprobs
        token_bytes = request.answers * (_ROW_BYTES_PER_TOKEN + logprobs * _ROW_BYTES_PER_LOGPROB)
        if params.max_tokens:
            self._max_row_bytes = max(self._max_row_bytes, params.max_tokens * token_bytes)
        else:
            self._row_bytes_per_context_token = max(self._row_bytes_per_context_token, token_bytes)
        self._most_token_bytes = max(self._most_token_bytes, token_bytes)

    def _inspect_grammar(self, params: SamplingParams) -> None:
        """Notes the grammar slots that a record needs. A schema that repeats is measured only once."""
        options = (params.schema, params.tools, params.tool_choice)
        if options != self._last_grammar_options:
            self._last_grammar_options = options
            self._min_grammars = max(self._min_grammars, grammar_slots_needed(params))

    def _reserve(self, planner: MemoryPlanner) -> MemoryPlanner:
        """Returns a planner that sets aside what reading the largest record and writing the largest row take."""
        template = self._options.template
        option_chars = len(json.dumps([asdict(self._options.params), self._options.system, template and template.text]))
        parsed_chars = self._max_record_chars + option_chars + len(self._format.header)
        size = _STANDING_BYTES + PARSED_BYTES_PER_CHAR * parsed_chars
        if template:
            size += _BYTES_PER_PLACEHOLDER_CHAR * len(template.names) * self._max_record_chars
        size += min(self._max_row_bytes, planner.max_context * self._most_token_bytes)
        size += 2 * (self._max_record_answers - 1) * BYTES_PER_ANSWER  # one such record runs, and one waits
        return planner.with_reserve(size, per_context_token=self._row_bytes_per_context_token)

    def _check_flags(self, planner: MemoryPlanner, context: int) -> None:
        """Refuses flags that would give every record an error row, such as a schema that cannot be enforced."""
        options = self._options
        inputs = InputProcessor(planner.prompts, context=context, kv_limit=planner.kv.limit, wants_snapshots=False)
        inputs.sampler(options.params)
        system = [{"role": "system", "content": options.system}] if options.system else []
        is_chat = bool(system) or (planner.prompts.expects_chat and not options.raw)
        prompt = Chat([*system, {"role": "user", "content": "a"}]) if is_chat else "a"
        if self._min_grammars:
            inputs.process(prompt, options.params)
        else:
            inputs.check_without_grammar(prompt, options.params)

    def _identity(self, config: EngineConfig, planner: MemoryPlanner) -> JobIdentity:
        """Returns the identity that the output must have been begun with, if it is to be resumed."""
        options = self._options
        settings = asdict(config) | asdict(options.params)
        settings |= {
            "template": options.template and options.template.text,
            "system": options.system,
            "raw": options.raw,
            "id_column": self._id_column and normalize_name(self._id_column),
        }
        settings["schema"] = settings.pop("response_format")
        if config.chat_template and os.path.isfile(config.chat_template):
            settings["chat_template"] = contents_digest(Path(config.chat_template))
        checkpoint = planner.spec.checkpoint
        return {
            "the command": "batch",
            **model_identity(checkpoint),
            **tokenizer_identity(checkpoint),
            "the records": self._source.digest(),
            **{
                f"--{name.replace('_', '-')}": None if value is None else _digest(value)
                for name, value in settings.items()
                if name not in _NEUTRAL_OPTIONS
            },
        }

    # Answering

    def _answer_rest(
        self,
        planner: MemoryPlanner,
        journal: OutputJournal,
        pending: PendingResults,
        *,
        progress: Progress,
        tell: Callable[[str], None],
    ) -> RunFigures:
        answered = journal.rows + len(pending)
        if answered:
            tell(f"Resuming {journal.path} after {answered:,} of {self._record_count:,} records.")
        if self._bad_records:
            tell(f"Records that cannot be read: {self._bad_records.count:,}. {self._bad_records.first[0]}")

        # The records are read a second time for their rows, so that those that run or wait need not be held.
        unwritten = islice(self._source, journal.rows, None)
        requests = self._requests(journal.rows, pending, expects_chat=planner.prompts.expects_chat)
        plan = planner.enlarge(planner.plan())
        if plan.context != journal.context:
            tell(
                f"This run has a context of {plan.context:,} tokens, and the job began with {journal.context:,}. "
                "So it may cut off or refuse other records than it would have."
            )
        started_at = written_at = time.monotonic()
        total_steps = _STEPS_PER_RECORD * (self._record_count - answered)
        with closing(Engine(planner, plan)) as engine, progress("Answering", total_steps) as advance:
            runner = BatchRunner(engine, BufferedAnswer)
            ended_count = 0
            shown_steps = 0
            for ended in runner.run(requests):
                if ended:
                    self._source.require_unchanged()
                    pending.add((index, self._result(outcome, planner)) for index, outcome in ended)
                    ended_count += len(ended)
                steps = int(_STEPS_PER_RECORD * (ended_count + runner.records_under_way))
                if steps > shown_steps:
                    advance(steps - shown_steps)
                    shown_steps = steps
                if time.monotonic() - written_at >= _WRITE_SECONDS:
                    self._write_ready_rows(journal, pending, unwritten)
                    written_at = time.monotonic()
            counters = engine.counters()
        self._write_ready_rows(journal, pending, unwritten)
        if journal.rows != self._record_count:
            raise records_changed_error(self._source.path)
        return RunFigures(
            seconds=time.monotonic() - started_at,
            completion_tokens=runner.counts.generated_tokens,
            passes=runner.counts.passes,
            most_running=runner.counts.most_running,
            preemptions=counters["preemptions"],
            bytes_read=counters["read_bytes"],
        )

    def _requests(
        self, start: int, pending: PendingResults, *, expects_chat: bool
    ) -> Iterator[tuple[int, BatchRequest | RecordError]]:
        """Yields the requests from the index `start` on, but for those that an earlier run has answered."""
        for index, record in islice(enumerate(self._source), start, None):
            if index not in pending and index >= pending.discarded_before:
                yield index, self._request(record, expects_chat=expects_chat)

    def _result(self, outcome: BufferedAnswer | RecordError, planner: MemoryPlanner) -> str:
        if isinstance(outcome, RecordError):
            return json.dumps(self._format.error_result(outcome))
        with closing(outcome):
            return "".join(encode_incrementally(self._format.answer_result(outcome, planner), json.JSONEncoder()))

    def _write_ready_rows(
        self, journal: OutputJournal, pending: PendingResults, unwritten: Iterator[SourceRecord]
    ) -> None:
        """Moves the results that no longer wait for an earlier record to the output."""

        def rows() -> Iterator[str]:
            for result, record in zip(pending.consecutive_from(journal.rows), unwritten, strict=False):
                self._source.require_unchanged()
                yield self._format.format_row(record, json.loads(result))

        journal.append_rows(rows(), header="" if journal.rows else self._format.header)
        pending.discard_before(journal.rows)


def _digest(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, default=str).encode())
