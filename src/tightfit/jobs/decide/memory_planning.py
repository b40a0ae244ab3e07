"""Plans the memory for deciding on a file of records, with one model or with two in turn."""

import math
from collections.abc import Sequence

from tightfit.engine.memory_planner import MemoryPlanner
from tightfit.errors import BudgetError, CheckpointError
from tightfit.jobs.decide.bulk_decider import BulkDecider
from tightfit.jobs.decide.decider_factory import choose_decider, reserve_for_decision_head
from tightfit.jobs.decide.interfaces import Decider
from tightfit.jobs.decide.job import DecidingModel
from tightfit.memory.workload import Workload
from tightfit.sizes import MB, round_up
from tightfit.text.windowed_encoding import WINDOW_BYTES

_MIN_BATCH_TOKENS = 512
_RESIDENT_HEAD_SHARE = 1 / 8  # the most of the memory above the minimum that a decision head's weights may take
_LEFT_BEHIND_BYTES = 16 * MB  # what a model leaves in memory after its run, such as thread buffers and connections


def plan_in_turn(planners: Sequence[MemoryPlanner], *, reserved: int) -> list[DecidingModel]:
    """Plans models that run one after another, each with the other's tokenizer and tables still in memory.

    `reserved` is the memory for reading records and writing rows.
    """
    for planner in planners:
        if planner.prompt_cache and planner.spec.has_decision_head:
            raise CheckpointError(
                f"{planner.spec.name}'s decisions read every token's hidden state, which --prompt-cache does not keep. "
                "Leave the flag out."
            )
    deciders = [choose_decider(planner.spec, planner.prompts, in_bulk=True) for planner in planners]
    overheads = [_overhead(planner, decider) for planner, decider in zip(planners, deciders, strict=True)]
    overhead = reserved + WINDOW_BYTES + max(overheads)  # the later planner measured both models
    overhead += sum(_LEFT_BEHIND_BYTES + decider.fixed_bytes for decider in deciders[:-1])

    models = []
    refusals = []
    for planner, decider in zip(planners, deciders, strict=True):
        try:
            models.append(DecidingModel(planner.spec.checkpoint, _plan_bulk(planner, decider, overhead=overhead)))
        except BudgetError as refusal:
            refusals.append(refusal)
    if refusals:
        raise max(refusals, key=lambda refusal: refusal.minimum_bytes)
    return models


def _overhead(planner: MemoryPlanner, decider: Decider) -> int:
    return planner.overhead + decider.fixed_bytes


def _plan_bulk(planner: MemoryPlanner, decider: Decider, *, overhead: int) -> BulkDecider:
    """Plans one model in what `overhead` leaves of the budget, or raises a BudgetError that names the minimum."""
    hidden_size = planner.spec.decoder.hidden_size
    decider_floats_per_token = math.ceil(decider.bytes_per_token / 4)
    offline_planner = planner.offline_planner(floats_per_token=hidden_size + decider_floats_per_token)
    min_tokens = min(planner.max_context, _MIN_BATCH_TOKENS)
    engine_planner = None
    engine_minimum = 0
    max_context = planner.max_context
    if planner.spec.device.gpu and not planner.prompt_cache:
        min_tokens = planner.asked_context or min_tokens
    else:
        engine_planner = reserve_for_decision_head(planner.with_workload(Workload(reserves_own_text=True)))
        engine_planner = engine_planner.with_reserve(overhead - _overhead(planner, decider))
        max_context = engine_planner.context()
        if max_context > min_tokens or planner.prompt_cache:
            engine_minimum = engine_planner.minimum(max_context)

    minimum = round_up(max(overhead + offline_planner.minimum(min_tokens), engine_minimum, planner.opening_peak), MB)
    if planner.budget.bytes < minimum:
        remedy = ""
        if not engine_planner or (planner.spec.has_decision_head and not planner.spec.is_prism):
            tokens = max_context if engine_planner else min_tokens
            remedy = f"That is for records of up to {tokens:,} tokens, which --context sets."
        raise planner.budget.too_small_error(minimum, remedy)

    head_bytes = decider.head_runner.resident_bytes if decider.head_runner else 0
    keeps_head = head_bytes <= _RESIDENT_HEAD_SHARE * (planner.budget.bytes - minimum)
    if keeps_head:
        overhead += head_bytes
    bulk = BulkDecider.plan(
        decider,
        offline_planner,
        hidden_size=hidden_size,
        available_bytes=planner.budget.bytes - overhead,
        min_batch_tokens=min_tokens,
        max_context=max_context,
        engine_planner=engine_planner,
    )
    return bulk._replace(keeps_head=keeps_head)
