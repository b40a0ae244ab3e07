"""Finds the budget from which a model's weights stay in memory, so that nothing streams."""

from bisect import bisect_left
from collections.abc import Callable
from copy import copy

from tightfit.engine.memory_planner import MemoryPlanner
from tightfit.engine.task_loan import full_task_bytes
from tightfit.memory.cost_model import read_bytes_per_token
from tightfit.memory.plan import BYTES_PER_BATCH_TOKEN, SHORT_CHAT_TOKENS, MemoryPlan
from tightfit.memory.weight_map import WeightMap
from tightfit.sizes import MB

HIGHLIGHTING_BYTES = 10 * MB
"""What `run` borrows to colour code at a terminal: Pygments and all the lexers that it uses, measured at 7.5 MB."""

CommandReserves = Callable[[MemoryPlanner], MemoryPlanner]
"""Adds what a command needs beside the engine. That may depend on the planner's budget."""

_UNLIMITED_BYTES = 1 << 44


def with_highlighting(planner: MemoryPlanner) -> MemoryPlanner:
    return planner.with_reserve(HIGHLIGHTING_BYTES, loanable=True)


def find_resident_budget(
    planner: MemoryPlanner, *, tokens: int = SHORT_CHAT_TOKENS, reserves: CommandReserves = with_highlighting
) -> int | None:
    """Returns the smallest budget, in whole MB, in which a text of `tokens` displaces no weight and spills nothing.

    The result is None if no budget will do, as with a GPU that is too small.
    """
    tokens = min(tokens, planner.context())

    def is_resident(size: int) -> bool:
        resized = copy(planner)
        resized.budget = copy(planner.budget)
        resized.budget.bytes = size
        resized = reserves(resized)
        context = resized.context()  # with a KV limit, it grows with the budget
        if context < tokens or not resized.fits(context):
            return False
        return _keeps_weights(resized.plan(), planner.spec.weight_map, tokens)

    sizes = range(MB, _UNLIMITED_BYTES, MB)
    index = bisect_left(sizes, True, key=is_resident)
    return planner.budget.with_tolerance(sizes[index]) if index < len(sizes) else None


def _keeps_weights(plan: MemoryPlan, weight_map: WeightMap, tokens: int) -> bool:
    """Returns whether the weights stay in memory even while a prompt of `tokens` is encoded and computed."""
    if read_bytes_per_token(weight_map, plan):
        return False
    if not plan.is_elastic:  # its KV cache, its scratch and its loans are set aside already
        return True
    kv_bytes = plan.sequence_bytes(tokens)
    batch_tokens = min(tokens, plan.chunk_tokens)
    batch_bytes = weight_map.scratch_bytes(batch_tokens) + batch_tokens * BYTES_PER_BATCH_TOKEN
    loan_bytes = min(plan.loanable_bytes, full_task_bytes(tokens) + plan.draft_loan_bytes + HIGHLIGHTING_BYTES)
    needed_bytes = kv_bytes + batch_bytes + loan_bytes + plan.table_bytes(tokens)
    # An embedding that makes way is read a row at a time, which is too little to count as streaming.
    free_bytes = plan.heap_bytes + plan.scratch_bytes + plan.spare_bytes + plan.embedding_bytes
    return kv_bytes <= plan.max_unspilled_bytes and needed_bytes <= free_bytes
