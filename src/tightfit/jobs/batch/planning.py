"""Plans an engine for a batch: the most answers that may run at once, and what they hold outside the arena."""

from bisect import bisect_left

from tightfit.config import SamplingParams
from tightfit.engine.grammar_slots import slots_for_grammar
from tightfit.engine.memory_planner import MemoryPlanner
from tightfit.engine.task_loan import FULL_TASK_RESERVE
from tightfit.engine.text_memory import ID_BYTES
from tightfit.errors import BudgetError, TightfitError
from tightfit.memory.cost_model import rows_that_hide_reads
from tightfit.memory.gpu_planner import GpuPlanner
from tightfit.memory.planner import ArenaPlanner
from tightfit.memory.workload import Workload
from tightfit.sizes import KIB
from tightfit.text.grammar_builder import GrammarBuilder
from tightfit.text.tools import Tool, ToolPolicy

HELD_BYTES_PER_ANSWER = 96 * KIB
"""What a running answer may hold on average for its prompt's ids and its tools."""
BYTES_PER_ANSWER = HELD_BYTES_PER_ANSWER + 64 * KIB
"""That, and its parser and its buffers."""

_MAX_RUNNING = 256
_MAX_RUNNING_ELSEWHERE = 64  # on a GPU or a cluster, whose speed the cost model does not know
_CACHED_PREFIXES = 2
_CHAT_RULES_BYTES = 128 * KIB  # what a chat's rules for reasoning and calls add to a large grammar

# Shares of the budget above the minimum that the answers may take outside the arena.
_ANSWERS_SHARE = 1 / 4
_GRAMMARS_SHARE = 3 / 4  # a grammar's memory is a loan, so the KV cache has whatever of this is not in use


def plan_for_batch(planner: MemoryPlanner, *, answers: int, min_grammars: int) -> MemoryPlanner:
    """Returns a planner for a batch of so many `answers`. If the budget is too small, its `plan` refuses it.

    `min_grammars` is how many grammar slots one answer needs, or 0 if none follows a grammar.
    """
    smallest = _with_running(planner, 1, min_grammars=min_grammars)
    context = smallest.context()
    minimum_bytes = smallest.minimum(context)
    share = _GRAMMARS_SHARE if min_grammars else _ANSWERS_SHARE
    allowed_bytes = minimum_bytes + share * (planner.budget.bytes - minimum_bytes)

    def is_too_many(running: int) -> bool:
        larger = _with_running(planner, running, min_grammars=min_grammars)
        return larger.minimum(context) > allowed_bytes or not _fits_everywhere(larger, context)

    larger_counts = range(2, min(answers, most_running(planner)) + 1)
    running = 1 + bisect_left(larger_counts, True, key=is_too_many)
    return _with_running(planner, running, min_grammars=min_grammars)


def grammar_slots_needed(params: SamplingParams) -> int:
    """Returns how many grammar slots an answer needs, or 0 if it follows no grammar. It needs no model."""
    tools = [Tool.parse(entry) for entry in params.tools or ()]
    policy = ToolPolicy.parse(tools, params.tool_choice or "auto", parallel=True, schema=params.schema)
    if not policy.needs_grammar:
        return 0
    schemas = [tool.parameters for tool in policy.tools.values()]
    if policy.schema is not None:
        schemas.append(policy.schema)
    builder = GrammarBuilder(marker_ids={})
    try:
        for schema in schemas:
            builder.json_value(builder.limits.validate(schema))
    except TightfitError:  # the engine will refuse it, and take no memory for it
        return 1
    extra_bytes = builder.limits.extras.memory_bytes
    return slots_for_grammar(extra_bytes + _CHAT_RULES_BYTES if extra_bytes else 0)


def most_running(planner: MemoryPlanner) -> int:
    """Returns the number of answers in a pass beyond which arithmetic is the limit, at any budget."""
    spec = planner.spec
    if planner.membership or spec.device.gpu:
        return _MAX_RUNNING_ELSEWHERE
    if spec.checkpoint.is_remote:
        return _MAX_RUNNING
    return min(_MAX_RUNNING, rows_that_hide_reads(spec.weight_map, threads=spec.device.threads))


def _with_running(planner: MemoryPlanner, running: int, *, min_grammars: int) -> MemoryPlanner:
    is_local = not planner.membership and not planner.spec.device.gpu
    workload = Workload(running=running, sequences=running + _CACHED_PREFIXES, serving=True, is_bulk=is_local)
    planner = planner.with_workload(workload).with_task_reserve(FULL_TASK_RESERVE)
    # One prompt waits for its turn, and those that run have a token for each that the KV cache holds.
    planner = planner.with_reserve(running * BYTES_PER_ANSWER, per_context_token=ID_BYTES, per_cached_token=ID_BYTES)
    return planner.with_grammars(max(running, min_grammars)) if min_grammars else planner


def _fits_everywhere(planner: MemoryPlanner, context: int) -> bool:
    """Returns whether the plan fits this process, and any GPU or cluster."""
    if not planner.fits(context):
        return False
    if not isinstance(planner.arena_planner, ArenaPlanner | GpuPlanner):
        try:
            planner.arena_planner.assign_stages(planner.plan(context))
        except BudgetError:
            return False
    return True
