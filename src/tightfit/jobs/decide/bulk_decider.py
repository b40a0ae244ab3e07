"""Decides many records at once, in offline batches.

The records' prompts are packed into chunks without padding, and each layer's weights are read once for a chunk. A
record that is longer than the budget's largest batch goes through an engine, whose KV cache can spill. With a prompt
cache every record does, since an offline batch keeps no state that could be saved.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, nullcontext
from itertools import groupby
from typing import NamedTuple

from tightfit.engine.engine import Engine
from tightfit.engine.memory_planner import MemoryPlanner
from tightfit.errors import TightfitError
from tightfit.jobs.decide.engine_task import DecisionTask
from tightfit.jobs.decide.interfaces import Decider, DecisionCase
from tightfit.jobs.decide.option_priors import PriorCancellingDecider
from tightfit.jobs.decide.prompt_chunk import Key, Outcome, PromptChunk
from tightfit.jobs.decide.questions import DecisionRecord
from tightfit.ops import PAGE_TOKENS
from tightfit.runtime.batch import run_pipelined
from tightfit.runtime.offline_batch_planner import OfflinePlanner

_BASE_CHUNK_TOKENS = 1024
_MAX_BATCH_TOKENS = 16384
_MAX_WAITING_RECORDS = 256  # bad records add no tokens, so a long run of them would never fill a chunk


class BulkDecider(NamedTuple):
    """A decider with a memory plan for running it over many records. No weight is read before `run`."""

    decider: Decider
    planner: OfflinePlanner
    hidden_size: int
    available_bytes: int
    context: int
    """The most tokens in one prompt."""
    batch_tokens: int
    """The most tokens in a chunk."""
    chunk_tokens: int
    """The size that a chunk is filled to. A longer prompt gets a chunk to itself."""
    engine_planner: MemoryPlanner | None
    """For prompts that are longer than `batch_tokens`. A GPU has none, so its context is the largest batch."""
    keeps_head: bool = False
    """Whether a decision head's weights stay in memory between offline batches, on top of `available_bytes`."""

    @classmethod
    def plan(
        cls,
        decider: Decider,
        planner: OfflinePlanner,
        *,
        hidden_size: int,
        available_bytes: int,
        min_batch_tokens: int,
        max_context: int,
        engine_planner: MemoryPlanner | None,
    ) -> "BulkDecider":
        """Chooses the sizes of batches. Chunks are no larger than it takes to hide the reading of weights."""
        target_chunk_tokens = _BASE_CHUNK_TOKENS
        if not planner.is_resident(available_bytes, min_batch_tokens):
            target_chunk_tokens *= 2 * max(1, planner.sparsity // 4)
        largest_useful = max(min_batch_tokens, target_chunk_tokens, min(max_context, _MAX_BATCH_TOKENS))
        batch_tokens = planner.max_batch_size(available_bytes, range(min_batch_tokens, largest_useful + 1, PAGE_TOKENS))
        return cls(
            decider=decider,
            planner=planner,
            hidden_size=hidden_size,
            available_bytes=available_bytes,
            context=max_context if engine_planner else min(batch_tokens, max_context),
            batch_tokens=batch_tokens,
            chunk_tokens=min(batch_tokens, target_chunk_tokens),
            engine_planner=engine_planner,
        )

    def with_context(self, tokens: int) -> "BulkDecider":
        """Returns a copy with a context of `tokens`, or this one unchanged if that does not fit in memory."""
        if self.engine_planner:
            return self._replace(context=min(tokens, self.context))
        if self.planner.minimum(tokens) > self.available_bytes:
            return self
        return self._replace(context=tokens, batch_tokens=max(tokens, self.chunk_tokens))

    @property
    def cancels_bias(self) -> bool:
        """Whether it asks a chat model, and cancels its bias. A decision head was trained on a wording of its own."""
        return isinstance(self.decider, PriorCancellingDecider)

    def with_letters(self) -> "BulkDecider":
        """Returns a copy that shows a chat model lettered options in their given order, and cancels no bias."""
        assert isinstance(self.decider, PriorCancellingDecider)
        return self._replace(decider=self.decider.label_decider.with_letters())

    def run(
        self, records: Iterable[tuple[Key, DecisionRecord | TightfitError]], cost_of: Callable[[Key], int] = lambda _: 1
    ) -> Iterator[list[tuple[Key, Outcome]]]:
        """Yields, for each chunk, the keys and outcomes of the records that it completed, in their input order.

        An error in place of a record passes through as its outcome. `cost_of` says how many ordinary records' worth
        of memory a record holds while it waits for its chunk.
        """
        cases = ((key, self._case_or_error(record)) for key, record in records)
        for needs_engine, group in groupby(cases, key=lambda keyed: self._needs_engine(keyed[1])):
            if needs_engine:
                yield from self._run_on_engine(group)
            else:
                yield from self._run_packed(group, cost_of)

    def _needs_engine(self, case: DecisionCase | TightfitError) -> bool:
        if self.engine_planner and self.engine_planner.prompt_cache:
            return True
        return not isinstance(case, TightfitError) and any(path.tokens > self.batch_tokens for path in case.paths)

    def _run_on_engine(
        self, cases: Iterable[tuple[Key, DecisionCase | TightfitError]]
    ) -> Iterator[list[tuple[Key, Outcome]]]:
        """Decides records one at a time, each in as many batches as it takes."""
        assert self.engine_planner
        with closing(Engine(self.engine_planner, self.engine_planner.plan())) as engine:
            for key, case in cases:
                if isinstance(case, TightfitError):
                    yield [(key, case)]
                    continue
                task = DecisionTask(case, hidden_size=self.hidden_size)
                engine.run(task)
                yield [(key, task.decision)]

    def _run_packed(
        self, cases: Iterable[tuple[Key, DecisionCase | TightfitError]], cost_of: Callable[[Key], int]
    ) -> Iterator[list[tuple[Key, Outcome]]]:
        head = self.decider.head_runner
        with (
            head.kept_resident() if head and self.keeps_head else nullcontext(),
            self.planner.load_runner(self.available_bytes, self.batch_tokens) as runner,
        ):
            batches = ((chunk, chunk.batch()) for chunk in self._pack(cases, cost_of))
            for chunk, _ in run_pipelined(runner, batches):
                yield chunk.outcomes(runner.head_rows)

    def _pack(
        self, cases: Iterable[tuple[Key, DecisionCase | TightfitError]], cost_of: Callable[[Key], int]
    ) -> Iterator[PromptChunk[Key]]:
        """Packs the records' prompts into chunks. One record's prompts may span several chunks."""
        chunk = PromptChunk[Key](self.hidden_size)
        for key, case in cases:
            if not isinstance(case, TightfitError):
                for path_index, path in enumerate(case.paths):
                    if chunk.tokens and chunk.tokens + chunk.new_tokens(path) > self.chunk_tokens:
                        yield chunk
                        chunk = PromptChunk(self.hidden_size)
                    chunk.add(case, path_index)
            chunk.completed.append((key, case))
            if sum(cost_of(waiting) for waiting, _ in chunk.completed) >= _MAX_WAITING_RECORDS:
                yield chunk
                chunk = PromptChunk(self.hidden_size)
        yield chunk

    def _case_or_error(self, record: DecisionRecord | TightfitError) -> DecisionCase | TightfitError:
        if isinstance(record, TightfitError):
            return record
        try:
            return self.decider.build_case(record, self.context)
        except TightfitError as error:
            return error.with_traceback(None)  # the traceback would keep the record's text in memory
