"""Mixed types for a GGUF's `--size`: gives each unit the type that makes the whole file's KL divergence least."""

import heapq
from collections.abc import Mapping
from statistics import median
from typing import NamedTuple

from tightfit.errors import TightfitError
from tightfit.jobs.quantize.gguf.conversion import GgufConversion
from tightfit.jobs.quantize.gguf.layout import GgufDraftLayout, GgufLayout
from tightfit.jobs.quantize.recipe import Recipe
from tightfit.memory.weight_map import WeightMap
from tightfit.ops.block_encoding import ENCODABLE_TYPES
from tightfit.sizes import MB, format_size, round_up

_DRAFT_TYPE = "Q4_1"  # any width that is quantized suits it

_RELATIVE_ERRORS = {
    "IQ2_XXS": 23.2,
    "IQ2_XS": 17.3,
    "IQ2_S": 12.9,
    "IQ3_XXS": 5.98,
    "IQ3_S": 3.39,
    "IQ4_XS": 1.14,
    "IQ4_NL": 1.11,
    "Q4_K": 1.0,
    "Q4_1": 0.95,
    "Q5_0": 0.37,
    "Q5_K": 0.249,
    "Q5_1": 0.222,
    "Q6_K": 0.062,
    "Q8_0": 0.0052,
}
"""Each type's error with error feedback, as a multiple of Q4_K's. A unit's KL is taken to be in proportion to it.

They are tr(E H E') on four of granite-3.1-1b-a400m's matrices. Q2_K, Q3_K and Q4_0 are left out, since IQ2_S, IQ3_S and
IQ4_NL have less error in no more bytes. A stopped job chooses its types again, so a change here needs a new version of
the journal.
"""


class TypeChoice(NamedTuple):
    """A type that a unit may have."""

    bytes: int
    error: float
    type: str


class TypeAllocator:
    """The `Allocator` of a GGUF."""

    def __init__(
        self, conversion: GgufConversion, weight_map: WeightMap, recipe: Recipe, *, file_name: str, target_bytes: int
    ) -> None:
        self.target_bytes = target_bytes
        self._conversion = conversion
        self._weight_map = weight_map
        self._recipe = recipe
        self._file_name = file_name

        widths = conversion.unit_widths
        self._choices = {unit: _type_choices(conversion, unit, columns) for unit, columns in widths.items()}
        self._min_bytes = self._file_bytes({unit: choices[0].type for unit, choices in self._choices.items()})
        if self._min_bytes > target_bytes:
            nearest = f"{round_up(self._min_bytes, MB) // MB}MB"
            raise TightfitError(
                f"--size {format_size(target_bytes)} is too small for this model as a GGUF. The least is {nearest}."
            )
        self.largest_layout = self._layout({unit: choices[-1].type for unit, choices in self._choices.items()})
        if self.largest_layout.weight_bytes < target_bytes:
            self.largest_layout.notes.append(
                f"The most that --size fills is {format_size(self.largest_layout.weight_bytes)}, with Q8_0 throughout."
            )
        self.draft = GgufDraftLayout(conversion, weight_map, recipe, type=_DRAFT_TYPE)
        self.probed_targets = self.draft.targets

    def allocate(self, costs: Mapping[str, float]) -> GgufLayout:
        costs = self._with_unprobed_units(costs)
        spare_bytes = self.target_bytes - self._min_bytes
        while True:
            types = choose_types(self._choices, costs, spare_bytes)
            excess_bytes = self._file_bytes(types) - self.target_bytes  # padding and splits can add a little
            if excess_bytes <= 0:
                return self._layout(types)
            spare_bytes -= excess_bytes

    def _with_unprobed_units(self, costs: Mapping[str, float]) -> dict[str, float]:
        """Gives each table that no probe measures, such as a per-layer embedding, the usual cost for its size."""
        sizes = {unit: self._conversion.unit_bytes(unit, "F16") for unit in self._choices}
        usual_cost = median(cost / sizes[unit] for unit, cost in costs.items())
        return {unit: costs.get(unit, usual_cost * size) for unit, size in sizes.items()}

    def _file_bytes(self, types: Mapping[str, str]) -> int:
        return self._conversion.files(types, file_name=self._file_name, type_name=None).total_bytes

    def _layout(self, types: Mapping[str, str]) -> GgufLayout:
        return GgufLayout(self._conversion, self._weight_map, self._recipe, types=types, file_name=self._file_name)


def choose_types(
    choices: Mapping[str, list[TypeChoice]], costs: Mapping[str, float], spare_bytes: int
) -> dict[str, str]:
    """Spends `spare_bytes` on upgrades from each unit's first choice, those that save most KL for a byte first."""
    chosen = {unit: unit_choices[0] for unit, unit_choices in choices.items()}
    upgrades: list[tuple[float, str, TypeChoice]] = []  # a heap, with each unit's best

    def offer_upgrade(unit: str) -> None:
        current = chosen[unit]
        offers = [
            (costs[unit] * (choice.error - current.error) / (choice.bytes - current.bytes), unit, choice)
            for choice in choices[unit]
            if 0 < choice.bytes - current.bytes <= spare_bytes
        ]
        if offers:
            heapq.heappush(upgrades, min(offers))

    for unit in choices:
        offer_upgrade(unit)
    while upgrades:
        _, unit, choice = heapq.heappop(upgrades)
        extra_bytes = choice.bytes - chosen[unit].bytes
        if extra_bytes <= spare_bytes:
            chosen[unit] = choice
            spare_bytes -= extra_bytes
        offer_upgrade(unit)
    return {unit: choice.type for unit, choice in chosen.items()}


def _type_choices(conversion: GgufConversion, unit: str, columns: int) -> list[TypeChoice]:
    """Returns the types that suit a width, by rising size. It leaves out any that a type no larger beats."""
    suitable = [
        TypeChoice(conversion.unit_bytes(unit, type), error, type)
        for type, error in _RELATIVE_ERRORS.items()
        if columns % ENCODABLE_TYPES[type].block_weights == 0
    ]
    choices: list[TypeChoice] = []
    for choice in sorted(suitable):
        if not choices or choice.error < choices[-1].error:
            choices.append(choice)
    return choices or [TypeChoice(conversion.unit_bytes(unit, "F16"), error=0.0, type="F16")]
