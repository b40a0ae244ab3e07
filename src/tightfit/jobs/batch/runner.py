"""Feeds a stream of requests to the engine, as many at once as pays, and yields their answers as they end."""

import json
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from tightfit.config import SamplingParams
from tightfit.engine.engine import Engine
from tightfit.engine.generation import GenerationTask
from tightfit.engine.input_processor import needs_grammar
from tightfit.engine.task import cut_off_error
from tightfit.errors import BudgetError, TightfitError
from tightfit.jobs.batch.admission import AdmissionPolicy, PreparedRecord
from tightfit.jobs.batch.request import BatchRequest, RecordError
from tightfit.runtime.request import TokenSelector

_MAX_REFUSALS_PER_STEP = 256
_PARSED_BYTES_PER_CHAR = 44  # of JSON, at the worst


class Collector(Protocol):
    """Takes a task's outputs as they come, so that they do not pile up."""

    def collect(self) -> None: ...


AnswerT = TypeVar("AnswerT", bound=Collector)


@dataclass
class BatchCounts:
    """What a runner has done so far."""

    passes: int = 0
    generated_tokens: int = 0
    most_running: int = 0
    """The most answers that ran at once."""


@dataclass(eq=False)
class _Record(Generic[AnswerT]):
    """A record from when it is tokenized until its answers have ended."""

    index: int
    prepared: PreparedRecord
    answer: AnswerT
    sampling_errors: list[RecordError] = field(default_factory=list)


class BatchRunner(Generic[AnswerT]):
    """Runs one batch on an engine. What a record is to blame for ends that record, and any other error the batch."""

    def __init__(self, engine: Engine, open_answer: Callable[[BatchRequest, GenerationTask], AnswerT]) -> None:
        """`open_answer` returns what collects the outputs of a request's task."""
        self.counts = BatchCounts()
        self._engine = engine
        self._open_answer = open_answer
        self._admission = AdmissionPolicy(engine)
        self._running: list[_Record[AnswerT]] = []
        self._waiting: _Record[AnswerT] | None = None

    def run(
        self, requests: Iterable[tuple[int, BatchRequest | RecordError]]
    ) -> Generator[list[tuple[int, AnswerT | RecordError]], None, None]:
        """Yields what has ended after each pass, under the indices of `requests`. It reads one request ahead."""
        remaining = iter(requests)
        try:
            while True:
                ended: list[tuple[int, AnswerT | RecordError]] = [*self._admit(remaining)]
                if not ended and not self._running:
                    return
                if self._running:
                    self._step()
                    ended += self._take_ended()
                yield ended
        finally:
            for record in self._running:
                record.prepared.task.is_aborted = True

    @property
    def records_under_way(self) -> float:
        """How many records the running ones add up to, if each counts by the share of its answer that is written."""
        return sum(self._admission.share_done(record.prepared.task) for record in self._running)

    def _admit(self, requests: Iterator[tuple[int, BatchRequest | RecordError]]) -> list[tuple[int, RecordError]]:
        """Submits requests until one has to wait. Returns those that were refused on the way."""
        refused: list[tuple[int, RecordError]] = []
        while len(refused) < _MAX_REFUSALS_PER_STEP:
            if self._waiting is None:
                item = next(requests, None)
                if item is None:
                    break
                index, request = item
                record = request if isinstance(request, RecordError) else self._prepare(index, request)
                if isinstance(record, RecordError):
                    refused.append((index, record))
                    continue
                self._waiting = record
            with self._engine.lock:  # another thread's step may be changing the running requests
                if not self._admission.admits(self._waiting.prepared, [each.prepared for each in self._running]):
                    break
                self._engine.submit(self._waiting.prepared.task)
            self._running.append(self._waiting)
            self._waiting = None
        return refused

    def _prepare(self, index: int, request: BatchRequest) -> _Record[AnswerT] | RecordError:
        self._engine.require_open()
        try:
            task = self._create_task(request)
        except BudgetError:  # a larger budget would answer this record, so it gets no error row
            raise
        except TightfitError as error:
            return RecordError.from_exception(error)
        prepared = PreparedRecord(task, options_bytes=_options_bytes(request.params))
        record = _Record(index, prepared, self._open_answer(request, task))
        for answer in task.answers:
            assert answer.request.select_token
            answer.request.select_token = _noting_errors(answer.request.select_token, record.sampling_errors)
            if not self._engine.planner.prompt_cache:
                # No conversation goes on. The scheduler still keeps a prefix that it finds two prompts to share.
                answer.request.snapshot_lengths.clear()
        return record

    def _create_task(self, request: BatchRequest) -> GenerationTask:
        engine = self._engine
        params = request.params
        task = GenerationTask(context=engine.plan.context, grammar_slots=engine.grammar_slots)
        for prompt in request.prompts:
            with engine.encoding(prompt, params.tools, params.template_variables):
                sampler = engine.inputs.sampler(params)
                with engine.grammar_slots.compiling() if needs_grammar(params) else nullcontext():
                    processed = engine.inputs.process(prompt, params)
                    task.add_prompt(processed, params, sampler, n=request.n)
            engine.reserve_for_large_grammar(processed)
        return task

    def _step(self) -> None:
        with self._engine.lock:
            worked = self._engine.step()
            if self._engine.is_loaded and self._engine.plan.capacity.can_truncate:
                # Finished prompts would hold pages that admission counts as free. A common start is still shared from
                # a running request, or else from the newest that has ended.
                scheduler = self._engine.scheduler
                scheduler.block_manager.evict_cached(keep=0 if scheduler.running else 1)
        tasks = [record.prepared.task for record in self._running]
        if not worked and not any(task.is_done for task in tasks):
            raise cut_off_error()
        self.counts.passes += 1
        self.counts.most_running = max(self.counts.most_running, sum(len(task.answers) for task in tasks))

    def _take_ended(self) -> list[tuple[int, AnswerT | RecordError]]:
        ended: list[tuple[int, AnswerT | RecordError]] = []
        for record in list(self._running):
            task = record.prepared.task
            is_done = task.is_done  # before the outputs are taken, in case another thread is stepping
            if not task.error:
                record.answer.collect()
            if not is_done:
                continue
            if task.error and not record.sampling_errors:
                raise task.error
            self._running.remove(record)
            self._admission.record_finished(task)
            self.counts.generated_tokens += task.generated_tokens
            ended.append((record.index, record.sampling_errors[0] if task.error else record.answer))
        return ended


def _noting_errors(select_token: TokenSelector, errors: list[RecordError]) -> TokenSelector:
    """Returns `select_token`, with its errors also added to `errors`.

    Those are a record's own, such as a schema that no token fits. A disk or a node that fails also ends a request,
    but the record must then be asked again when the job resumes.
    """

    def select(logits: NDArray[np.float32], tokens: Sequence[int], prompt_tokens: int) -> int:
        try:
            return select_token(logits, tokens, prompt_tokens)
        except TightfitError as error:
            errors.append(RecordError.from_exception(error))
            raise

    return select


def _options_bytes(params: SamplingParams) -> int:
    """Returns about the most that a running request holds of the options that have no limit on their size."""
    sized = [params.tools, params.logit_bias, params.bad_words, params.stop, params.stop_token_ids]
    return _PARSED_BYTES_PER_CHAR * len(json.dumps(sized, default=str, skipkeys=True))
