"""`SlotLayout`, the sizes of an expert cache's slots.

Layers may differ in type, and so their experts in size. A cache has slots of each size, in the proportions in which the
model has experts of that size. An expert may take any slot that is large enough, so the layers still compete by use
count, and a few slots of the largest size are enough to run every layer.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple


class SizeClass(NamedTuple):
    """Slots of one size."""

    slot_bytes: int
    slots: int


@dataclass(frozen=True)
class SlotLayout:
    """How many slots a cache has of each size. They are numbered, and lie in memory, from the smallest up."""

    classes: tuple[SizeClass, ...]
    """In rising order of size. None is empty."""

    @classmethod
    def of(cls, classes: Iterable[SizeClass]) -> "SlotLayout":
        """Returns the layout of these slots, which may come in any order and may repeat a size."""
        totals: Counter[int] = Counter()
        for slot_bytes, slots in classes:
            totals[slot_bytes] += slots
        return cls(tuple(SizeClass(slot_bytes, slots) for slot_bytes, slots in sorted(totals.items()) if slots))

    @property
    def count(self) -> int:
        return sum(slots for _, slots in self.classes)

    @property
    def bytes(self) -> int:
        return sum(slot_bytes * slots for slot_bytes, slots in self.classes)

    @property
    def largest_bytes(self) -> int:
        """The size of the largest slot, or 0 if there is none."""
        return self.classes[-1].slot_bytes if self.classes else 0

    def sizes(self) -> list[int]:
        """Returns the size of each slot."""
        return [slot_bytes for slot_bytes, slots in self.classes for _ in range(slots)]

    def addresses(self, start: int) -> list[int]:
        """Returns the address of each slot, if they lie back to back from `start`."""
        return list(accumulate(self.sizes(), initial=start))[:-1]

    def first_fitting(self, size_bytes: int) -> int:
        """Returns the number of the first slot that holds `size_bytes`. So does every later one."""
        return sum(slots for slot_bytes, slots in self.classes if slot_bytes < size_bytes)

    def scaled(self, count: int, *, min_largest: int) -> "SlotLayout":
        """Returns `count` slots in this layout's proportions, but with at least `min_largest` of the largest size.

        Rounding favours the larger slots, since they can hold the smaller experts too.
        """
        classes = []
        own_slots = 0  # both of these count the slots of the current size or larger
        scaled_slots = 0
        for slot_bytes, slots in reversed(self.classes):
            own_slots += slots
            wanted_slots = min(count, max(min_largest, -(-count * own_slots // self.count)))
            classes.append(SizeClass(slot_bytes, wanted_slots - scaled_slots))
            scaled_slots = wanted_slots
        return SlotLayout.of(classes)

    def scaled_to_fit(self, max_bytes: int, *, min_largest: int, overhead_per_slot: int = 0) -> "SlotLayout":
        """Returns the largest `scaled` layout that takes at most `max_bytes`. It has no more slots than this one."""

        def cost_bytes(count: int) -> int:
            return self.scaled(count, min_largest=min_largest).bytes + count * overhead_per_slot

        count = bisect_right(range(1, self.count + 1), max_bytes, key=cost_bytes)
        return self.scaled(count, min_largest=min_largest)


NO_SLOTS = SlotLayout(classes=())
