"""The profile of phase attention, inside the budget."""

from collections.abc import Sequence
from typing import Any

from tightfit import integrations
from tightfit.memory.budget import Budget
from tightfit.platform import process
from tightfit.sizes import MB, round_up

_LEAST_ROOM = 64 * MB


def profile_phase(
    contexts: Sequence[int], budget: Budget, threads: int | None, afterwards: int = 0
) -> list[dict[str, Any]]:
    threads = process.thread_count(threads)
    overhead = budget.overhead_bytes(threads=threads, on_hub=False, remote=0) + integrations.IMPORT_BYTES
    if budget.bytes < (least := round_up(overhead + max(_LEAST_ROOM, afterwards), MB)):
        raise budget.too_small_error(least, "Most of that is for torch.")
    from tightfit.integrations.phase_attention_timing import profile

    return profile(contexts, threads, budget.bytes - overhead)
