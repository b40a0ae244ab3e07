"""Runs an `Engine` on a thread of its own, for callers on an event loop: the server and the console."""

import asyncio
import logging
import threading
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

from tightfit.config import SamplingParams
from tightfit.engine.engine import Engine, SchedulerStats
from tightfit.engine.generation import GenerationTask
from tightfit.engine.grammar_slots import GRAMMAR_SLOT_BYTES, slots_for_grammar
from tightfit.engine.input_processor import Chat, ProcessedInput, needs_grammar
from tightfit.engine.loan_pools import AsyncLoans, LoanPool, PoolLoan
from tightfit.engine.memory_planner import MemoryPlanner
from tightfit.engine.output_processor import RequestOutput
from tightfit.engine.prompt_encoder import Prompt
from tightfit.engine.request_memory import (
    ANSWER_TOKEN_BYTES,
    CACHED_TOKEN_BYTES,
    GRAMMAR_SHARE,
    LOGIT_BYTES,
    MAX_SCORED_ROWS,
    PROMPT_TOKEN_BYTES,
    QUEUE_SLOT_BYTES,
    SCORED_TOKEN_BYTES,
)
from tightfit.engine.task import Task
from tightfit.errors import TightfitError
from tightfit.memory.plan import MemoryPlan
from tightfit.platform import process
from tightfit.runtime.request import CacheOwner
from tightfit.sizes import MB, format_size

T = TypeVar("T")

_STEP_TOKENS = 256  # enough arithmetic to hide the reading of a dense model's weights
_ENCODER_STEP_TOKENS = 1024
_MAX_BACKLOG = 64  # outputs that may wait for a client, before its task is paused
_COMPILATION_LINGER_SECONDS = 0.5
_POLL_SECONDS = 0.05

_log = logging.getLogger("tightfit")


class QueueFullError(TightfitError):
    """Every slot of the queue is taken."""


class ShuttingDownError(TightfitError):
    """The engine takes no more requests."""


class AsyncEngine:
    """A bounded queue in front of an `Engine`. Apart from `__init__` and `close`, it is used on one event loop."""

    def __init__(
        self,
        name: str,
        planner: MemoryPlanner,
        plan: MemoryPlan,
        *,
        embedding_name: str | None = None,
        chat_defaults: SamplingParams | None = None,
    ) -> None:
        """`planner` must have `request_pools`. `embedding_name` is the name of its `guest`, if it has one.

        `chat_defaults` has the reasoning budget and the template's variables for chats that do not set their own.
        """
        assert planner.request_pools
        self.name = name
        self.embedding_name = embedding_name or name
        self.planner = planner
        self.plan = plan
        self.pools = planner.request_pools
        self.queue_slots = self.pools.queue_slots
        """The most answers that are running or waiting at once."""
        self.is_closing = False
        self.stats = SchedulerStats()
        self.tasks: dict[Task, asyncio.Event] = {}
        """The tasks that have not been released, each with the event that tells of its new output."""

        self._chat_defaults = chat_defaults or SamplingParams()
        self._token_counts = Counter[str]()
        self._engine_counts = Counter[str]()
        self._arrivals: deque[tuple[Task, Engine]] = deque()
        self._exclusive_work: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._work_between_steps: deque[tuple[Callable[[], None], Future[None]]] = deque()
        self._task_loans: dict[Task, PoolLoan] = {}
        self._compilations = 0
        self._compilation_loan: Future[None] | None = None
        self._wake = threading.Event()
        self._is_stopped = False

        self._engine = Engine(planner, plan, step_tokens=_step_tokens(planner, plan))
        self._engines = [self._engine]
        if planner.guest:
            try:
                self._engines.append(Engine(planner.guest, planner.guest.plan(), step_tokens=_STEP_TOKENS))
            except BaseException:
                self._engine.close()
                raise
        self.embedding_engine = self._engines[-1]
        """The engine that embedding tasks are for. Both engines take their steps in turn, on one thread."""
        self.loans = AsyncLoans(self._engine.loans)
        self._cached_prompts_loan = self._engine.loans.borrow(0)
        self._logits_loan = self._engine.loans.borrow(0)
        self._queue_pool = LoanPool(self.loans, self.pools.queue_bytes(plan.context))
        for engine in self._engines:
            if tokenizer := engine.planner.prompts.tokenizer:
                tokenizer.enable_gil_release()
        self._encoder = ThreadPoolExecutor(1, "encoder")
        self._thread = threading.Thread(target=self._run_engine, name="engine", daemon=True)
        self._thread.start()

    @property
    def used_slots(self) -> int:
        return sum(task.queue_slots for task in self.tasks)

    @property
    def totals(self) -> Counter[str]:
        """The token counts of the released tasks, and the engine's own counters."""
        return self._token_counts + self._engine_counts

    def check_capacity(self, answers: int = 1) -> None:
        """Raises unless the queue can take so many more answers now."""
        if self.is_closing:
            raise ShuttingDownError("The server is shutting down.")
        if answers > self.queue_slots:
            raise TightfitError(f"That asks for {answers} answers, and this server takes {self.queue_slots} at once.")
        if self.used_slots + answers > self.queue_slots:
            raise QueueFullError(
                f"The queue is full: {self.used_slots} answers are running or waiting. Try again shortly."
            )

    async def generate(
        self,
        prompts: Sequence[Prompt | Chat],
        params: SamplingParams,
        *,
        cache_scope: bytes,
        n: int = 1,
        response_bytes: int = 0,
        scores_prompts: bool = False,
        generates: bool = True,
    ) -> GenerationTask:
        """Submits `n` answers to each prompt. The caller must `release` the task.

        Only requests with the same `cache_scope` reuse each other's prompts. The task's loan includes
        `response_bytes` for the caller, who must have borrowed the memory for encoding the prompts.
        `scores_prompts` and `generates` are as in `GenerationTask`.
        """
        answers = n * len(prompts)
        self.check_capacity(answers)
        self.planner.spec.require_generation()
        task = GenerationTask(
            context=self.plan.context,
            grammar_slots=self._engine.grammar_slots,
            owner=CacheOwner.new_group(cache_scope),
            max_backlog=_MAX_BACKLOG,
            scores_prompts=scores_prompts,
            generates=generates,
        )
        sampler = await self.encode(lambda: self._engine.inputs.sampler(params))
        inputs = await self._process_prompts(prompts, params)

        self._check_grammar_bytes(max(processed.extra_grammar_bytes for processed in inputs))

        # If the queue cannot hold the tokens of all the answers, they take turns.
        shared_bytes = sum(len(processed.ids) for processed in inputs) * PROMPT_TOKEN_BYTES + response_bytes
        shared_bytes += sum(processed.large_grammar_text_bytes for processed in inputs)
        answer_bytes = max(self._token_bytes(processed, params) for processed in inputs)
        if scores_prompts:
            answer_bytes += min(MAX_SCORED_ROWS, max(len(processed.ids) for processed in inputs)) * SCORED_TOKEN_BYTES
        self._check_queued_bytes(answers * QUEUE_SLOT_BYTES + shared_bytes + answer_bytes)
        free_bytes = self._queue_pool.capacity - answers * QUEUE_SLOT_BYTES - shared_bytes
        task.max_active = min(answers, free_bytes // answer_bytes)

        def add_prompts() -> None:
            for processed in inputs:
                task.add_prompt(processed, params, sampler, n=n)

        async with self._holding(task, answers * QUEUE_SLOT_BYTES + shared_bytes + task.max_active * answer_bytes):
            await self.encode(add_prompts)
            self.submit(task)
        return task

    def admitting(self, task: Task, *, size: int) -> AbstractAsyncContextManager[None]:
        """Waits for memory for a task's slots and `size` more bytes, which it keeps if the block submits it."""
        size += task.queue_slots * QUEUE_SLOT_BYTES
        self._check_queued_bytes(size)
        return self._holding(task, size)

    async def wait_for_grammars(self) -> None:
        """Returns once no answer follows a grammar. Their memory is then idle, until the next one is submitted."""
        while any(task.needs_grammar and not task.is_done for task in self.tasks):
            await asyncio.sleep(_POLL_SECONDS)

    async def wait_for_validation(self, task: Task) -> None:
        """Returns once the engine has checked all of a task's request, or has failed it. See `Task.refusal`."""
        while not (task.is_validated or task.is_done or task.error):
            await asyncio.sleep(_POLL_SECONDS)

    def count_tokens(self, prompt: str | Chat, params: SamplingParams, *, within_context: bool = True) -> int:
        """Returns a prompt's length, as `InputProcessor.count_tokens` does. It is for work that `encode` runs."""
        params = self._with_defaults(prompt, params)
        return self._engine.inputs.count_tokens(prompt, params, within_context=within_context)

    def render(self, chat: Chat, params: SamplingParams) -> str:
        """Returns the prompt for a chat of any length. It is for work that `encode` runs."""
        return self._engine.inputs.render_any_length(chat, self._with_defaults(chat, params))

    def submit(self, task: Task, *, to: Engine | None = None) -> None:
        """Queues a task, for the main engine or `to` the `embedding_engine`. The caller must `release` it."""
        self.check_capacity(task.queue_slots)
        self._loop = asyncio.get_running_loop()
        self.tasks[task] = asyncio.Event()
        self._arrivals.append((task, to or self._engine))
        self._wake.set()

    async def next_outputs(self, task: GenerationTask) -> list[RequestOutput]:
        """Waits for new outputs of a task that has not been delivered. Cancelling the wait loses none."""
        await self._wait_for_output(task)
        outputs = task.take_outputs()
        self._wake.set()  # it may have been paused for its backlog
        return outputs

    async def wait(self, task: Task) -> None:
        """Waits for a task that has one result. Raises its error, if it fails."""
        await self._wait_for_output(task)
        if task.error:
            raise task.error
        task.is_delivered = True

    def release(self, task: Task) -> None:
        """Frees a task's slots in the queue, and aborts whatever of it is still under way."""
        if self.tasks.pop(task, None):
            self._token_counts.update(task.token_counts())
        if loan := self._task_loans.pop(task, None):
            loan.release()
        task.is_aborted = True
        self._wake.set()

    async def encode(self, work: Callable[[], T]) -> T:
        """Runs `work` on the tokenizer's thread, which encodes one text at a time."""
        return await asyncio.wrap_future(self._encoder.submit(work))

    async def run_exclusively(self, work: Callable[[], T]) -> T:
        """Runs `work` with the model unloaded, once running answers have ended. Later requests wait for it."""
        future: Future[T] = Future()
        self._exclusive_work.append((lambda: self._encoder.submit(work).result(), future))
        self._wake.set()
        return await asyncio.wrap_future(future)

    def close(self) -> None:
        """Stops after the step that is under way."""
        for engine in self._engines:
            engine.planner.spec.checkpoint.source.cancel_requests()
        self._is_stopped = True
        self._wake.set()
        self._thread.join()
        self._encoder.shutdown(cancel_futures=True)
        self.loans.close()

    def _check_grammar_bytes(self, extra_bytes: int) -> None:
        lacking_slots = slots_for_grammar(extra_bytes) - self.planner.max_grammars
        if extra_bytes and lacking_slots > 0:
            budget = self.planner.budget.bytes + (lacking_slots + 1) * GRAMMAR_SLOT_BYTES / GRAMMAR_SHARE
            raise TightfitError(
                f"So large a schema takes {format_size(extra_bytes)}, which this server's budget lacks. "
                f"Use a smaller one, or start the server with --memory {int(budget // MB)}MB."
            )

    def _check_queued_bytes(self, size: int) -> None:
        limit = self.pools.max_queued_bytes(self.plan.context)
        if size > limit:
            raise TightfitError(
                f"This request would hold {format_size(size)} in the queue, and the limit is {format_size(limit)}. "
                "Send fewer prompts at once, or ask for fewer answers."
            )

    @asynccontextmanager
    async def _holding(self, task: Task, size: int) -> AsyncIterator[None]:
        self._task_loans[task] = await self._queue_pool.borrow(size)
        try:
            yield
        finally:
            if task not in self.tasks:
                self._task_loans.pop(task).release()

    async def _process_prompts(self, prompts: Sequence[Prompt | Chat], params: SamplingParams) -> list[ProcessedInput]:
        """Tokenizes the prompts and compiles their grammars."""
        async with self._compiling() if needs_grammar(params) else nullcontext():
            return [
                await self.encode(partial(self._engine.inputs.process, prompt, self._with_defaults(prompt, params)))
                for prompt in prompts
            ]

    def _with_defaults(self, prompt: Prompt | Chat, params: SamplingParams) -> SamplingParams:
        return params.with_chat_defaults(self._chat_defaults) if isinstance(prompt, Chat) else params

    @asynccontextmanager
    async def _compiling(self) -> AsyncIterator[None]:
        """Holds the memory for compiling a grammar, and a little longer, so that a burst waits for one step only."""
        if self._compilation_loan is None:
            self._compilation_loan = self._between_steps(self._engine.grammar_slots.begin_compilation)
        self._compilations += 1
        try:
            await asyncio.shield(asyncio.wrap_future(self._compilation_loan))
            yield
        finally:
            asyncio.get_running_loop().call_later(_COMPILATION_LINGER_SECONDS, self._end_compilation)

    def _end_compilation(self) -> None:
        self._compilations -= 1
        if not self._compilations and not self._is_stopped:
            self._compilation_loan = None
            # It goes by way of the tokenizer's thread, which may still be compiling for a caller that has left.
            self._encoder.submit(self._between_steps, self._engine.grammar_slots.end_compilation)

    def _token_bytes(self, processed: ProcessedInput, params: SamplingParams) -> int:
        """Returns the most memory that the tokens of one answer and its prompt can take."""
        tokens_left = self.plan.context - len(processed.ids)
        answer_tokens = min(params.max_tokens or tokens_left, tokens_left)
        return len(processed.ids) * PROMPT_TOKEN_BYTES + answer_tokens * ANSWER_TOKEN_BYTES

    def _between_steps(self, work: Callable[[], None]) -> Future[None]:
        """Has the engine's thread run `work` before its next step."""
        future: Future[None] = Future()
        self._work_between_steps.append((work, future))
        self._wake.set()
        return future

    async def _wait_for_output(self, task: Task) -> None:
        updated = self.tasks[task]
        while not task.has_output:
            updated.clear()
            await updated.wait()

    def _notify(self, tasks: list[Task]) -> None:
        for task in tasks:
            if task in self.tasks:
                self.tasks[task].set()

    # The rest runs on the engine's thread.

    def _run_engine(self) -> None:
        while not self._is_stopped:
            self._wake.clear()
            try:
                self._run_work_between_steps()
                if self._exclusive_work and not any(engine.tasks for engine in self._engines):
                    self._run_exclusive_work(*self._exclusive_work.popleft())
                elif not self._step():
                    self._wake.wait()
            except Exception as error:  # the thread must live on, or every later request would hang
                _log_error(error)
                self._fail_all_tasks(error)
                self._wake.wait()
        for engine in self._engines:
            engine.unload()
            engine.close()

    def _run_work_between_steps(self) -> None:
        while self._work_between_steps:
            work, future = self._work_between_steps.popleft()
            try:
                work()
                future.set_result(None)
            except Exception as error:
                future.set_exception(error)

    def _step(self) -> bool:
        while self._arrivals and not self._exclusive_work:
            task, engine = self._arrivals.popleft()
            engine.submit(task)
        tasks = [task for engine in self._engines for task in engine.tasks]
        self._borrow_for_cached_prompts()
        self._borrow_for_logits()
        worked = False
        for engine in self._engines:
            worked |= engine.step()
        self._engine_counts = sum((engine.counters() for engine in self._engines), Counter[str]())
        self.stats = self._engine.scheduler_stats()

        for error in {task.error for task in tasks if task.error and not task.refusal}:
            _log_error(error)
        self._notify_from_engine([task for task in tasks if task.has_output])
        return worked

    def _borrow_for_cached_prompts(self) -> None:
        """Covers the ids that the prefix cache may hold after the next step."""
        scheduler = self._engine.scheduler
        tokens = scheduler.block_manager.prefix_cache.tokens
        tokens += sum(request.prompt_tokens for request in (*scheduler.running, *scheduler.waiting))
        max_tokens = self.pools.cached_tokens(self.plan.context)
        self._cached_prompts_loan.resize(min(tokens, max_tokens) * CACHED_TOKEN_BYTES)

    def _borrow_for_logits(self) -> None:
        """Covers more rows of logits, for as long as a task scores its prompts."""
        is_scoring = any(isinstance(task, GenerationTask) and task.scores_prompts for task in self._engine.tasks)
        size = self.pools.extra_logit_bytes if is_scoring else 0
        if size < self._logits_loan.size:
            process.return_freed_memory()
        if size != self._logits_loan.size:
            self._logits_loan.resize(size)
        self._engine.scheduler.extra_logit_rows = size // (LOGIT_BYTES * self.planner.spec.decoder.vocab_size)

    def _fail_all_tasks(self, error: Exception) -> None:
        tasks = [task for engine in self._engines for task in engine.tasks]
        for engine in self._engines:
            engine.tasks = []
        for task in tasks:
            task.error = error
            task.cancel()
            task.is_done = True
        self._notify_from_engine(tasks)

    def _notify_from_engine(self, tasks: list[Task]) -> None:
        if tasks and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._notify, tasks)

    def _run_exclusive_work(self, work: Callable[[], Any], future: Future[Any]) -> None:
        if not future.set_running_or_notify_cancel():
            return
        try:
            self._engine.unload()
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)


def _log_error(error: Exception) -> None:
    _log.error("%s", error, exc_info=None if isinstance(error, TightfitError) else error)


def _step_tokens(planner: MemoryPlanner, plan: MemoryPlan) -> int:
    """Returns the most tokens in a batch. Sparse experts that stream need more tokens to hide their reading."""
    if planner.spec.decoder.is_encoder:  # no answer waits for its next token
        return _ENCODER_STEP_TOKENS
    weight_map = planner.spec.weight_map
    streams_experts = plan.expert_slots < weight_map.expert_count
    return _STEP_TOKENS * max(1, weight_map.sparsity // 4) if streams_experts else _STEP_TOKENS
