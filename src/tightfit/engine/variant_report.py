"""Says what each GGUF model of a folder or a repo would do in a budget, so that the user can choose one."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tightfit.checkpoint.gguf.variants import SeveralVariantsError, Variant
from tightfit.engine.memory_planner import MemoryPlanner
from tightfit.engine.resident_budget import find_resident_budget
from tightfit.errors import TightfitError
from tightfit.memory.budget import Budget
from tightfit.platform import process
from tightfit.sizes import MB, format_size, round_up

_MAX_PLANNED_ON_HUB = 3  # since each header is a download of up to 16 MB
_UNLIMITED_BYTES = 1 << 44


class _Budgets(NamedTuple):
    """The two budgets at which a model's behaviour changes."""

    minimum: int
    resident: int
    """From this one on, no weight is read twice."""
    is_estimate: bool = False


def describe_variants(
    choice: SeveralVariantsError, budget: Budget, *, on_hub: bool, create_planner: Callable[[str], MemoryPlanner]
) -> str:
    """Returns the message of `choice`, with a remark on each variant. `create_planner` takes a model's name.

    On the Hub only a few variants are planned. A repo holds one model, so the others are interpolated by their sizes.
    """
    planned: dict[Variant, _Budgets] = {}
    failures: dict[Variant, str] = {}
    for variant in _spread(choice.variants, _MAX_PLANNED_ON_HUB) if on_hub else choice.variants:
        try:
            planned[variant] = _find_budgets(create_planner(f"{choice.repo}:{variant.label}"))
        except TightfitError as error:
            failures[variant] = str(error)
        process.return_freed_memory()

    def remark(variant: Variant) -> str:
        if variant in failures:
            return "cannot run"
        if not planned:
            return ""
        return _describe(planned.get(variant) or _interpolate(planned, variant), budget)

    remarks = [remark(variant) for variant in choice.variants]
    table = choice.describe(heading=f"In a budget of {format_size(budget.bytes)}:", remarks=remarks)
    return "\n".join([table, *dict.fromkeys(failures.values())])


def _spread(variants: Sequence[Variant], count: int) -> list[Variant]:
    """Returns up to `count` variants: the first, the last, and others at even steps between."""
    positions = np.linspace(0, len(variants) - 1, count).astype(int)
    return [variants[position] for position in sorted(set(positions.tolist()))]


def _find_budgets(planner: MemoryPlanner) -> _Budgets:
    """Returns a model's smallest budget, and the smallest that keeps all its weights in memory."""
    context = planner.min_context()
    if gpu := planner.spec.device.gpu:
        gpu.require(planner.gpu_minimum(context))
    minimum = planner.budget.with_tolerance(planner.minimum(context))
    return _Budgets(minimum=minimum, resident=find_resident_budget(planner) or _UNLIMITED_BYTES)


def _interpolate(planned: dict[Variant, _Budgets], variant: Variant) -> _Budgets:
    sizes = [each.bytes for each in planned]
    minimum = np.interp(variant.bytes, sizes, [budgets.minimum for budgets in planned.values()])
    beyond_file = np.interp(variant.bytes, sizes, [budgets.resident - each.bytes for each, budgets in planned.items()])
    resident = max(minimum, variant.bytes + beyond_file)
    return _Budgets(minimum=round_up(int(minimum), MB), resident=round_up(int(resident), MB), is_estimate=True)


def _describe(budgets: _Budgets, budget: Budget) -> str:
    about = "about " if budgets.is_estimate else ""
    if budgets.resident <= budget.bytes:
        return "fits whole"
    whole = f"fits whole in {about}{budgets.resident // MB}MB"
    if budgets.minimum <= budget.bytes:
        return f"streams from disk; {whole}"
    return f"needs {about or 'at least '}{budgets.minimum // MB}MB; {whole}"
