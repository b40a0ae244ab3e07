"""Decides whether one more record should run beside those that are running.

A pass reads the same weights however many answers share it, so KV pages are usually worth more than the resident
weights that they displace. The scheduler would admit prompts until the cache spills, and preempt them as their answers
grow. A batch can afford to wait instead, so it admits by the size that the answers are expected to reach.
"""

from collections import deque
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from tightfit.engine.engine import Engine
from tightfit.engine.generation import GenerationTask
from tightfit.engine.grammar_slots import GRAMMAR_SLOT_BYTES
from tightfit.engine.text_memory import ID_BYTES
from tightfit.jobs.batch.planning import HELD_BYTES_PER_ANSWER
from tightfit.kv.eviction import pages_for
from tightfit.memory.cost_model import decode_pass_seconds
from tightfit.ops import PAGE_TOKENS
from tightfit.runtime.request import Request
from tightfit.text.structured_output import MATCHER_BYTES, MATCHER_TOKEN_BYTES

_FIRST_GUESS_TOKENS = 256  # of an answer's length, until some have ended
_FIRST_GUESS_WEIGHT = 4  # as so many answers, since the first to end are the shortest
_RECENT_ANSWERS = 64
_TOLERATED_SLOWDOWN = 0.99


class PreparedRecord(NamedTuple):
    """A record whose prompts are tokenized."""

    task: GenerationTask
    options_bytes: int
    """What it holds of its own options, such as its tools."""


class _Demand(NamedTuple):
    """What some records are expected to take together, once their answers are at their longest."""

    answers: int
    grammars: int
    pages: int
    kv_bytes: int
    matcher_bytes: int
    held_bytes: int


class AdmissionPolicy:
    """Admits records to one engine, and learns how long their answers are."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._recent_lengths = deque([_FIRST_GUESS_TOKENS] * _FIRST_GUESS_WEIGHT, maxlen=_RECENT_ANSWERS)

    def record_finished(self, task: GenerationTask) -> None:
        self._recent_lengths += (answer.generated_tokens for answer in task.answers)

    def share_done(self, task: GenerationTask) -> float:
        """Returns the share of its expected tokens that a task has generated."""
        usual_length = self._usual_length()
        return task.generated_tokens / sum(_expected_length(answer.request, usual_length) for answer in task.answers)

    def admits(self, candidate: PreparedRecord, running: Sequence[PreparedRecord]) -> bool:
        """Returns whether `candidate` should start now. One that would run alone always should."""
        if not running:
            return True
        if len(running) >= self._engine.plan.capacity.running:
            return False
        after = self._demand([*running, candidate])
        if not self._fits(after):
            return False
        if not self._engine.plan.is_elastic:  # its KV cache displaces no weights
            return True
        return self._tokens_per_s(after) >= _TOLERATED_SLOWDOWN * self._tokens_per_s(self._demand(running))

    def _usual_length(self) -> int:
        return round(fmean(self._recent_lengths))

    def _fits(self, demand: _Demand) -> bool:
        plan = self._engine.plan
        capacity = plan.capacity
        return (
            demand.answers <= capacity.running
            and demand.grammars <= self._engine.planner.max_grammars
            and demand.matcher_bytes <= self._engine.planner.max_grammars * GRAMMAR_SLOT_BYTES
            and demand.pages <= capacity.pages
            and demand.kv_bytes <= self._unspilled_bytes(demand)
            and demand.held_bytes <= capacity.running * HELD_BYTES_PER_ANSWER + plan.kv.pages * PAGE_TOKENS * ID_BYTES
        )

    def _unspilled_bytes(self, demand: _Demand) -> int:
        """Returns how much of the KV cache stays in memory, while every loan is taken but those of unused grammars."""
        plan = self._engine.plan
        unused_bytes = max(0, self._engine.planner.max_grammars * GRAMMAR_SLOT_BYTES - demand.matcher_bytes)
        heap_bytes = plan.heap_limit(plan.loanable_bytes + plan.max_table_bytes - unused_bytes)
        return plan.max_unspilled_bytes - (plan.max_heap_bytes - heap_bytes)

    def _tokens_per_s(self, demand: _Demand) -> float:
        spec = self._engine.planner.spec
        seconds = decode_pass_seconds(
            spec.weight_map,
            self._engine.plan,
            rows=demand.answers,
            state_bytes=demand.kv_bytes + demand.matcher_bytes,
            threads=spec.device.threads,
        )
        return demand.answers / seconds

    def _demand(self, records: Sequence[PreparedRecord]) -> _Demand:
        plan = self._engine.plan
        shares_pages = plan.capacity.can_truncate
        usual_length = self._usual_length()
        shared_pages: set[bytes] = set()
        answers = 0
        grammars = 0
        own_pages = 0
        matcher_bytes = 0
        held_bytes = sum(record.options_bytes for record in records)
        for answer in (answer for record in records for answer in record.task.answers):
            request = answer.request
            length = _expected_length(request, usual_length)
            answers += 1
            held_bytes += (request.prompt_tokens + length) * ID_BYTES
            own_pages += pages_for(request.prompt_tokens + length)
            if shares_pages:
                reusable_pages = request.reusable_tokens // PAGE_TOKENS
                shared_pages.update(request.page_hashes[1 : reusable_pages + 1])
                own_pages -= reusable_pages
            if answer.needs_grammar:
                grammars += 1
                matcher_bytes += MATCHER_BYTES + answer.extra_grammar_bytes + length * MATCHER_TOKEN_BYTES
        pages = own_pages + len(shared_pages)
        return _Demand(
            answers=answers,
            grammars=grammars,
            pages=pages,
            kv_bytes=plan.kv._replace(pages=pages, sequences=answers).max_bytes,
            matcher_bytes=matcher_bytes,
            held_bytes=held_bytes,
        )


def _expected_length(request: Request, usual_length: int) -> int:
    """Returns the tokens to expect of an answer in all. One that is longer than usual gets a page more than it has."""
    return min(request.max_tokens, max(usual_length, request.generated_tokens + PAGE_TOKENS))
