"""The task of generating answers to one or more prompts."""

import time
from collections import deque
from collections.abc import Iterable
from dataclasses import replace

from tightfit.config import SamplingParams
from tightfit.engine.grammar_slots import GrammarSlots
from tightfit.engine.input_processor import ProcessedInput
from tightfit.engine.output_processor import OutputProcessor, RequestOutput
from tightfit.engine.prompt_progress import PromptMeter, PromptProgress
from tightfit.engine.task import HeadRows, Task, raise_if_failed
from tightfit.engine.task_loan import HELD_TOKEN_BYTES, OUTPUT_BYTES
from tightfit.errors import TightfitError
from tightfit.ops import PAGE_TOKENS
from tightfit.runtime.block_manager import shareable_snapshot_lengths
from tightfit.runtime.request import SOLE_OWNER, CacheOwner, Request
from tightfit.runtime.sampler import Sampler
from tightfit.runtime.scheduler import Scheduler
from tightfit.sizes import round_up

_SEED_RANGE = 1 << 64


class GenerationTask(Task):
    """A task that generates answers to one or more prompts.

    Its answers are numbered in the order in which they were added. The caller takes them with `take_outputs`.
    """

    prompt_meter: PromptMeter

    def __init__(
        self,
        *,
        context: int,
        grammar_slots: GrammarSlots,
        owner: CacheOwner = SOLE_OWNER,
        use_prefix_cache: bool = True,
        max_backlog: int | None = None,
        scores_prompts: bool = False,
        generates: bool = True,
    ) -> None:
        """The task is paused while more than `max_backlog` outputs wait to be taken.

        With `scores_prompts`, an answer's logprobs begin with those of its prompt. Unless the task `generates`, each
        answer ends where its prompt does.
        """
        super().__init__()
        self.answers: list[OutputProcessor] = []
        self.max_active: int | None = None
        """The most answers that may be in the scheduler at once. The others hold no tokens of their own."""
        self.scores_prompts = scores_prompts
        self._generates = generates
        self._context = context
        self._grammar_slots = grammar_slots
        self._owner = owner
        self._use_prefix_cache = use_prefix_cache
        self._max_backlog = max_backlog
        self._first_requests: list[Request] = []  # of each prompt
        self.prompt_meter = PromptMeter(self._first_requests)
        self._limited_by_context: list[OutputProcessor] = []
        self._outputs: deque[RequestOutput] = deque()
        self._unstarted: deque[OutputProcessor] = deque()
        self._active: list[OutputProcessor] = []
        self._delivered_answers = 0

    def add_prompt(self, processed: ProcessedInput, params: SamplingParams, sampler: Sampler, *, n: int = 1) -> None:
        """Adds `n` answers to one prompt. The second has the next seed, and so on."""
        tokens_left = self._context - len(processed.ids)
        max_tokens = params.max_tokens or processed.default_max_tokens
        for number in range(n):
            answer = OutputProcessor(
                processed,
                index=len(self.answers),
                sampler=replace(sampler, seed=(int(sampler.seed) + number) % _SEED_RANGE, stop_ids=processed.stop_ids),
                max_tokens=min(max_tokens or tokens_left, tokens_left) if self._generates else 0,
                top_logprobs=params.top_logprobs,
                outputs=self._outputs,
                scores_prompt=self.scores_prompts,
            )
            answer.request.owner = self._owner
            if self._use_prefix_cache:
                answer.request.use_prefix_cache = True
                answer.request.snapshot_lengths = self._snapshot_lengths(processed)
            self.answers.append(answer)
            self._unstarted.append(answer)
            self.needs_grammar |= answer.needs_grammar
        if processed.extra_grammar_bytes:
            self.is_validated = False
        if max_tokens is None or max_tokens > tokens_left:
            self._limited_by_context += self.answers[-n:]
        self._first_requests.append(self.answers[-n].request)
        self.queue_slots = len(self.answers)

    # For the caller

    def take_outputs(self) -> list[RequestOutput]:
        """Returns the outputs that have come since the last call. Once none is left, it raises the task's error."""
        outputs = [self._outputs.popleft() for _ in range(len(self._outputs))]
        if not outputs and self.error:
            raise self.error
        if outputs and self.first_token_seconds is None:
            self.first_token_seconds = time.monotonic() - self.created_at
        self._delivered_answers += sum(output.finish_reason is not None for output in outputs)
        self.is_delivered = self._delivered_answers == len(self.answers)
        return outputs

    @property
    def has_output(self) -> bool:
        return bool(self._outputs) or self.is_done

    @property
    def prompt_progress(self) -> PromptProgress | None:
        """How far the prompts have got, or None while they wait to begin. Any thread may ask, even during a step."""
        return self.prompt_meter.progress

    @property
    def filled_context(self) -> bool:
        """Whether an answer has ended for lack of context, before it reached any `max_tokens`."""
        return any(answer.request.finish_reason == "length" for answer in self._limited_by_context)

    @property
    def prompt_tokens(self) -> int:
        return sum(request.prompt_tokens for request in self._first_requests)

    @property
    def cached_tokens(self) -> int:
        return sum(request.cached_tokens for request in self._first_requests)

    @property
    def generated_tokens(self) -> int:
        return sum(answer.generated_tokens for answer in self.answers)

    @property
    def reasoning_tokens(self) -> int:
        return sum(answer.parser.reasoning_tokens for answer in self.answers)

    @property
    def kv_bytes(self) -> int:
        return sum(answer.request.kv_usage.bytes for answer in self.answers)

    def token_counts(self) -> dict[str, int]:
        return {
            "prompt_tokens": self.prompt_tokens,
            "cached_tokens": self.cached_tokens,
            "generated_tokens": self.generated_tokens,
            "drafted_tokens": sum(answer.request.drafted_tokens for answer in self.answers),
            "accepted_tokens": sum(answer.request.accepted_tokens for answer in self.answers),
        }

    # For the engine

    @property
    def requests(self) -> Iterable[Request]:
        return [answer.request for answer in self._active]

    @property
    def loan_bytes(self) -> int:
        """For an engine that has one user. A server borrows for its own requests."""
        tokens = sum(answer.request.prompt_tokens + answer.generated_tokens for answer in self.answers)
        held_bytes = round_up(tokens + PAGE_TOKENS, PAGE_TOKENS) * HELD_TOKEN_BYTES
        return held_bytes + round_up(len(self._outputs) + 1, PAGE_TOKENS) * OUTPUT_BYTES

    def before_step(self, scheduler: Scheduler) -> None:
        while self._unstarted and len(self._active) != self.max_active:
            answer = self._unstarted.popleft()
            answer.start()
            self._active.append(answer)
            scheduler.add(answer.request)
        is_backlogged = self._max_backlog is not None and len(self._outputs) > self._max_backlog
        for answer in self._active:
            request = answer.request
            request.paused = is_backlogged
            if answer.needs_grammar and not is_backlogged:
                request.paused = not self._grammar_slots.acquire(
                    request, prefix_tokens=answer.grammar_prefix_tokens, extra_bytes=answer.extra_grammar_bytes
                )
                if answer.extra_grammar_bytes and not request.paused:
                    self._compile_large_grammar(answer)

    def after_step(self, head_rows: HeadRows) -> bool:
        for answer in [answer for answer in self._active if answer.request.finish_reason]:
            raise_if_failed(answer.request)
            answer.finish()
            answer.release()
            self._active.remove(answer)
        return not self._active and not self._unstarted

    def cancel(self) -> None:
        super().cancel()
        for answer in self.answers:
            answer.release()

    def _compile_large_grammar(self, answer: OutputProcessor) -> None:
        """Nothing has validated it yet, for lack of memory. If it is invalid, it fails before the prompt runs."""
        try:
            answer.compile_grammar()
        except TightfitError as error:
            self.refusal = error
            raise
        self.is_validated = True

    def _snapshot_lengths(self, processed: ProcessedInput) -> set[int]:
        if self._owner is SOLE_OWNER:
            return set(processed.snapshot_lengths)
        return shareable_snapshot_lengths(processed.snapshot_lengths, len(processed.ids))
