"""The engine: a loaded model, its scheduler, and the tasks that they work on.

Python's `Model` and `tightfit run` call `step` themselves. The server and the console use `AsyncEngine`, which calls it
on a thread of its own.
"""

import threading
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from typing import NamedTuple

from tightfit.config import SamplingParams
from tightfit.engine.generation import GenerationTask
from tightfit.engine.grammar_slots import GRAMMAR_SLOT_BYTES, GrammarSlots, slots_for_grammar
from tightfit.engine.input_processor import Chat, InputProcessor, ProcessedInput, needs_grammar
from tightfit.engine.memory_planner import MemoryPlanner
from tightfit.engine.prompt_cache_options import model_key
from tightfit.engine.prompt_encoder import Prompt
from tightfit.engine.prompt_progress import PrefillTracker
from tightfit.engine.task import Task, cut_off_error
from tightfit.engine.text_memory import max_encoding_bytes, measure_texts
from tightfit.errors import BudgetError, TightfitError
from tightfit.memory.loans import MemoryLoans
from tightfit.memory.plan import MemoryPlan
from tightfit.platform import process
from tightfit.runtime.encoder_scheduler import EncoderScheduler
from tightfit.runtime.model_runner import ModelRunner
from tightfit.runtime.prompt_cache.cache import PromptCache
from tightfit.runtime.request import Request
from tightfit.runtime.scheduler import Scheduler
from tightfit.sizes import MB


class SchedulerStats(NamedTuple):
    """How full the engine is."""

    running: int = 0
    waiting: int = 0
    kv_bytes: int = 0
    """The part of the KV cache that running requests hold."""
    prefix_cache_bytes: int = 0
    """The further part that holds earlier prompts."""
    spilled_bytes: int = 0
    """What the KV cache takes on this machine's disk."""


class Engine:
    """Owns a loaded model and its scheduler, and advances every submitted task by one batch at each `step`.

    Threads may share an engine, and their requests then share each pass over the weights.
    """

    def __init__(
        self,
        planner: MemoryPlanner,
        plan: MemoryPlan,
        *,
        step_tokens: int | None = None,
        resources: ExitStack | None = None,
    ) -> None:
        """Loads the weights. `step_tokens` bounds a batch. Closing the engine also closes `resources`."""
        self.planner = planner
        self.plan = plan
        self.loans = MemoryLoans(plan.loanable_bytes)
        self._task_loan = self.loans.borrow(0)
        self.inputs = InputProcessor(
            planner.prompts,
            context=plan.context,
            kv_limit=planner.kv.limit,
            wants_snapshots=not plan.capacity.can_truncate,
        )
        self.grammar_slots = GrammarSlots(
            self.loans,
            count=planner.max_grammars,
            max_running=plan.capacity.running,
            vocab_size=planner.spec.decoder.vocab_size,
        )
        if planner.max_grammars and planner.prompts.has_compiled_grammars:
            self.grammar_slots.hold_index()
        self.lock = threading.RLock()
        """Held during a step, and while the tokenizer is used from a caller's thread."""
        self.tasks: list[Task] = []
        self._step_tokens = step_tokens
        self._suspended_requests: list[Request] = []  # while the model is unloaded
        self._prefill_tracker = PrefillTracker(planner.spec.weight_map.needs, planner.kv.limit)
        self._earlier_counts = Counter[str]()  # of the runners that were unloaded
        self._model_key = model_key(planner.spec, planner.kv, plan.kv) if planner.prompt_cache else b""

        self._loaded = ExitStack()
        self.is_loaded = False
        with resources or ExitStack() as owned:
            owned.callback(self._loaded.close)
            self.load()
            self._close = weakref.finalize(self, owned.pop_all().close)
        self._close.atexit = False

    def generate(self, prompt: Prompt | Chat, params: SamplingParams) -> GenerationTask:
        """Submits one request of this process's own user, and returns its task."""
        self.planner.spec.require_generation()
        inputs = (prompt, params.tools, params.template_variables)
        with self.encoding(*inputs):
            sampler = self.inputs.sampler(params)
            if needs_grammar(params) and not self.planner.max_grammars:
                self.inputs.check_without_grammar(prompt, params)  # before the weights may be loaded again
                self._reserve_grammar_memory(count=1)
        with self.encoding(*inputs):
            task = GenerationTask(
                context=self.plan.context,
                grammar_slots=self.grammar_slots,
                use_prefix_cache=isinstance(prompt, Chat) or self.planner.prompt_cache is not None,
            )
            with self.grammar_slots.compiling() if needs_grammar(params) else nullcontext():
                processed = self.inputs.process(prompt, params)
            task.add_prompt(processed, params, sampler)
        self.reserve_for_large_grammar(processed)
        self.submit(task)
        return task

    def reserve_for_large_grammar(self, processed: ProcessedInput) -> None:
        """Plans again if a request's grammar is larger than the plan has memory for."""
        count = slots_for_grammar(processed.extra_grammar_bytes)
        with self.lock:
            if processed.extra_grammar_bytes and count > self.planner.max_grammars:
                self._reserve_grammar_memory(count=count)

    @contextmanager
    def encoding(self, *inputs: object) -> Iterator[None]:
        """Gives the caller the tokenizer, and the memory to render and tokenize the texts in `inputs`.

        Near the smallest budget, a long text may need more than the arena can lend. The model is then unloaded until
        the next step.
        """
        with self.lock:
            self.require_open()
            context = self.plan.context
            size = measure_texts(inputs, self.planner.prompts.tokenizer, context=context)
            encoding_bytes = min(size.encoding_bytes(context), max_encoding_bytes(context))  # a larger one is refused
            is_covered = self._borrow_for_tasks(more_bytes=encoding_bytes)
            if not is_covered and self.plan.task_loan_bytes and self.planner.unloads_to_encode:
                self.unload()
            yield

    def submit(self, task: Task) -> None:
        with self.lock:
            self.require_open()
            self.tasks.append(task)

    def step(self) -> bool:
        """Runs one batch for the tasks. Returns whether anything happened: a batch ran, or a task ended.

        No task's error is raised here. It ends that task, and is left in `Task.error`. If nothing happened though a
        task is neither done nor paused, an interrupt has lost its request.
        """
        with self.lock:
            self.require_open()
            if not self.is_loaded:
                self._load_or_fail_tasks()
            worked = False
            if self.is_loaded:
                self._start_requests()
                meters = [task.prompt_meter for task in self.tasks if task.prompt_meter]
                try:
                    self._borrow_for_tasks()
                    with self._prefill_tracker.measuring(meters):
                        worked = self.scheduler.step()
                except Exception as error:
                    self._fail_running_tasks(error)
            return self._finish_tasks() or worked

    def run(self, task: Task) -> None:
        """Submits a task, and steps until it is done. Raises its error, if it fails."""
        self.submit(task)
        try:
            while not task.is_done:
                if not self.step() and not task.is_done:
                    raise cut_off_error()
        finally:
            task.is_aborted = True
        if task.error:
            raise task.error

    def load(self) -> None:
        """Loads the model and any draft, as the plan says."""
        with ExitStack() as loading:
            self.runner = loading.enter_context(closing(self.planner.load_runner(self.plan, self.loans)))
            if isinstance(self.runner, ModelRunner):
                self.runner.on_layer_done = self._prefill_tracker.on_layer_done
            draft = self.planner.draft
            speculator = loading.enter_context(draft.load(self.runner, self.plan, self.loans)) if draft else None
            if self.planner.embedder:
                self.planner.embedder.pooler.load()
            scheduler_type = EncoderScheduler if self.planner.spec.decoder.is_encoder else Scheduler
            self.scheduler = scheduler_type(self.runner, self._step_tokens, speculator, self._open_prompt_cache())
            self.scheduler.block_manager.max_cached_tokens = self.planner.max_cached_tokens(self.plan.context)
            self._loaded.enter_context(loading.pop_all())
        while self._suspended_requests:
            self.scheduler.add(self._suspended_requests.pop(0))
        self.is_loaded = True

    def unload(self) -> None:
        """Gives back the memory of the weights and the KV cache. The next step loads them again.

        Requests that are under way are then computed again, which changes none of their tokens.
        """
        if self.is_loaded:
            self._earlier_counts = self.counters()
            self.is_loaded = False
            self._suspended_requests = self.scheduler.drain()
            self._loaded.close()
            process.return_freed_memory()

    def replan(self, planner: MemoryPlanner, plan: MemoryPlan) -> None:
        """Changes to another plan for the same model and context. The next step loads the weights as it says."""
        with self.lock:
            self.require_open()
            self.unload()
            self.planner = planner
            self.plan = plan
            self.loans.loanable_bytes = plan.loanable_bytes
            self._borrow_for_tasks()
            self.grammar_slots.count = planner.max_grammars
            self.grammar_slots.max_running = plan.capacity.running

    def counters(self) -> Counter[str]:
        """Returns the `preemptions` and the `read_bytes` since the engine was made."""
        if not self.is_loaded:
            return self._earlier_counts
        current = Counter(preemptions=self.scheduler.preemptions, read_bytes=self.runner.io_counters().bytes_read)
        return self._earlier_counts + current

    def scheduler_stats(self) -> SchedulerStats:
        block_manager = self.scheduler.block_manager
        running_bytes = (
            self.plan.max_kv_bytes * block_manager.count_pages(include_cached=False) // self.plan.capacity.pages
        )
        all_bytes = self.plan.max_kv_bytes * block_manager.count_pages(include_cached=True) // self.plan.capacity.pages
        return SchedulerStats(
            running=len(self.scheduler.running),
            waiting=len(self.scheduler.waiting),
            kv_bytes=running_bytes,
            prefix_cache_bytes=all_bytes - running_bytes,
            spilled_bytes=self.runner.store.kv.spilled_bytes if isinstance(self.runner, ModelRunner) else 0,
        )

    def require_open(self) -> None:
        if not self._close.alive:
            raise TightfitError("This model is closed.")

    def close(self) -> None:
        with self.lock:
            self._close()
            for task in self.tasks:
                task.cancel()
            self.tasks = []

    def _open_prompt_cache(self) -> PromptCache | None:
        options = self.planner.prompt_cache
        if options is None:
            return None
        return PromptCache(self.runner, options.open_store(self.planner.spec), model_key=self._model_key)

    def _borrow_for_tasks(self, more_bytes: int = 0) -> bool:
        """Makes the tasks' loan what they need now and `more_bytes`. Returns whether the plan has so much for it."""
        needed_bytes = sum(task.loan_bytes for task in self.tasks) + more_bytes
        size = min(needed_bytes, self.plan.task_loan_bytes)
        if size != self._task_loan.size:
            self._task_loan.resize(size)
        return size == needed_bytes

    def _start_requests(self) -> None:
        for task in self.tasks:
            with _failing_alone(task):
                if task.is_aborted:
                    task.cancel()
                else:
                    task.before_step(self.scheduler)

    def _finish_tasks(self) -> bool:
        """Collects each task's results, and drops the tasks that have ended. Returns whether there were any."""
        for task in self.tasks:
            with _failing_alone(task):
                if task.is_aborted or task.error or task.after_step(self.runner.head_rows):
                    task.cancel()
                    task.is_done = True
        self.grammar_slots.release_finished()
        count = len(self.tasks)
        self.tasks = [task for task in self.tasks if not task.is_done]
        return len(self.tasks) < count

    def _fail_running_tasks(self, error: Exception) -> None:
        """Handles an error of the scheduler's own, outside any batch. Tasks that only waited are none the worse."""
        running = set(self.scheduler.running)
        affected = [task for task in self.tasks if running.intersection(task.requests)]
        for task in affected or self.tasks:
            task.error = error

    def _load_or_fail_tasks(self) -> None:
        try:
            self.load()
        except Exception as error:
            if not self.tasks:
                raise
            for task in self.tasks:
                task.error = error

    def _reserve_grammar_memory(self, *, count: int) -> None:
        """Plans again, with `count` slots for grammars. A program pays for them only from its first use of one.

        If the weights must give up some of theirs, the model is unloaded, and the next step loads it as the new plan
        says.
        """
        planner = self.planner if self.planner.max_grammars else self.planner.with_grammars(1)
        planner = planner.with_reserve((count - planner.max_grammars) * GRAMMAR_SLOT_BYTES, loanable=True)
        planner.max_grammars = count
        try:
            plan = planner.plan(self.plan.context)
        except BudgetError as error:
            size = error.minimum_bytes
            message = (
                "A schema or a forced tool needs more memory. "
                f"Load the model with memory='{size // MB}MB' and context={self.plan.context}."
            )
            raise BudgetError(message, size) from error
        more_bytes = planner.arena_planner.minimum(plan.context) - self.planner.arena_planner.minimum(plan.context)
        if (self.plan.host or self.plan).peak_bytes + more_bytes > planner.budget.bytes:
            self.unload()
            self.plan = plan
        self.planner = planner
        other_loans_bytes = plan.loanable_bytes - plan.draft_loan_bytes - plan.task_loan_bytes
        self.loans.loanable_bytes = other_loans_bytes + self.plan.draft_loan_bytes + self.plan.task_loan_bytes
        self.grammar_slots.count = planner.max_grammars


@contextmanager
def _failing_alone(task: Task) -> Iterator[None]:
    """Makes an error in the block the end of `task`, and of no other."""
    try:
        yield
    except Exception as error:
        task.error = error
        task.cancel()
        task.is_done = True
