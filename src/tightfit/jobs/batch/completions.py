"""`Model.batch`: answers a list of prompts on an engine that was loaded for one user."""

from collections.abc import Sequence
from contextlib import closing

from tightfit.config import SamplingParams
from tightfit.engine.engine import Engine
from tightfit.engine.generation import GenerationTask
from tightfit.engine.input_processor import Chat, needs_grammar
from tightfit.engine.memory_planner import MemoryPlanner
from tightfit.engine.prompt_encoder import Prompt
from tightfit.engine.stream import Completion, Stream
from tightfit.errors import TightfitError
from tightfit.jobs.batch.planning import most_running, plan_for_batch
from tightfit.jobs.batch.request import BatchRequest, RecordError
from tightfit.jobs.batch.runner import BatchRunner


class _StreamedAnswer:
    """Collects one answer into a `Stream`, without ever making that step the engine."""

    def __init__(self, engine: Engine, task: GenerationTask) -> None:
        self.stream = Stream(engine, task)
        self._task = task
        self._taken_tokens = 0

    def collect(self) -> None:
        # The last token stays, since a stream may want to see what follows it.
        while self._taken_tokens < self._task.generated_tokens - 1:
            next(self.stream, None)
            self._taken_tokens += 1


def complete_all(
    engine: Engine, prompts: Sequence[Prompt | Chat], params: SamplingParams, *, first_planner: MemoryPlanner
) -> list[Completion]:
    """Returns each prompt's answer, in order. `first_planner` is the one that the engine was created with."""
    first_planner.spec.require_generation()
    for index, prompt in enumerate(prompts):
        with engine.encoding(prompt, params.tools, params.template_variables):
            try:
                engine.inputs.check_without_grammar(prompt, params)
            except TightfitError as error:
                error.args = (f"Prompt {index}: {error}",)
                raise
    if not prompts:
        return []
    _widen_plan(engine, first_planner, answers=len(prompts), has_grammars=needs_grammar(params))
    if needs_grammar(params) and not engine.planner.max_grammars:
        # The budget has no room for a batch's plan. A single request finds what room there is, or says what it needs.
        return [Stream(engine, engine.generate(prompt, params)).completion() for prompt in prompts]

    completions = {}
    runner = BatchRunner(engine, lambda request, task: _StreamedAnswer(engine, task))
    with closing(runner.run(enumerate(BatchRequest([prompt], params) for prompt in prompts))) as passes:
        for ended in passes:
            for index, answer in ended:
                if isinstance(answer, RecordError):
                    raise TightfitError(f"Prompt {index}: {answer.message}")
                completions[index] = answer.stream.completion()
    return [completions[index] for index in range(len(prompts))]


def _widen_plan(engine: Engine, first_planner: MemoryPlanner, *, answers: int, has_grammars: bool) -> None:
    """Gives the engine a plan for a batch, if that runs more answers at once than its present one.

    The plan stays, so that the weights are loaded again only once. Its KV cache takes memory only while it is in use.
    """
    with engine.lock:
        context = engine.plan.context
        running = engine.plan.capacity.running
        if has_grammars:
            running = min(running, engine.planner.max_grammars)
        if answers <= running:
            return
        keeps_grammars = has_grammars or engine.planner.max_grammars > 0
        min_grammars = max(1, engine.planner.max_grammars) if keeps_grammars else 0
        planner = plan_for_batch(first_planner, answers=most_running(first_planner), min_grammars=min_grammars)
        if not planner.fits(context):
            return
        could_take_schema = not keeps_grammars and first_planner.with_grammars(1).fits(context)
        if could_take_schema and not planner.with_grammars(1).fits(context):
            return  # or a later request with a schema would be refused because of this batch
        plan = planner.plan(context)
        if plan.capacity.running > running:
            engine.replan(planner, plan)
