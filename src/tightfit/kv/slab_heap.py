"""The allocator of the KV heap, which holds the pages of all layers and keeps them at its low end.

Pages of one size and format are of one kind. Each kind sees the whole heap as an array of its own slots, which is how
the kernels address a page. To keep the kinds apart, the heap is cut into slabs. A slab serves one kind at a time, with
the slots that lie wholly inside it.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

_PAGES_PER_SLAB = 8  # of the largest kind; a smaller kind loses about one page in each slab

# The states of a slot.
_FOREIGN = 0  # its slab does not serve this kind
_FREE = 1
_USED = 2

_FREE_SLAB = 0


class SlabLayout:
    """The sizes of the kinds of pages, and of the slabs that they share."""

    def __init__(self, page_bytes: Sequence[int]) -> None:
        self.page_bytes = tuple(page_bytes)
        """By kind."""
        self.slab_bytes = max(page_bytes, default=1) * (_PAGES_PER_SLAB if len(page_bytes) > 1 else 1)

    def slots_in(self, slab: int, kind: int) -> slice:
        size = self.page_bytes[kind]
        return slice(-(-slab * self.slab_bytes // size), (slab + 1) * self.slab_bytes // size)

    def slab_of(self, kind: int, slot: int) -> int:
        return slot * self.page_bytes[kind] // self.slab_bytes

    def slabs_for(self, kind: int, pages: int) -> int:
        """Returns how many slabs hold this many pages, wherever the slabs lie."""
        slots, remainder = divmod(self.slab_bytes, self.page_bytes[kind])
        if remainder:
            slots -= 1
        return -(-pages // slots)

    def bytes_for(self, counts: Sequence[int]) -> int:
        """Returns the size of a heap that holds so many pages of each kind."""
        return self.slab_bytes * sum(self.slabs_for(kind, pages) for kind, pages in enumerate(counts))


class PageMove(NamedTuple):
    """A page that has been given a lower slot, and whose bytes have yet to follow."""

    page: int
    kind: int
    old_slot: int
    new_slot: int


class SlabHeap:
    """Hands out the heap's slots, lowest first, and knows which page is in each. It never touches their bytes."""

    def __init__(self, layout: SlabLayout, slabs: int) -> None:
        self.layout = layout
        self.slabs = slabs
        self.slab_limit = 0
        """How many of the slabs may be used for now."""
        self.slot_counts = [slabs * layout.slab_bytes // size for size in layout.page_bytes]
        self._pages = [np.zeros(count, np.int32) for count in self.slot_counts]  # by kind and slot
        self.clear()

    def clear(self) -> None:
        """Frees every slot."""
        self._slab_kinds = bytearray(self.slabs)  # 1 + the kind that it serves, or _FREE_SLAB
        self._states = [bytearray(count) for count in self.slot_counts]

    def allocate(self, kind: int, page: int) -> int | None:
        """Gives a page a slot, or returns None if there is none within `slab_limit`."""
        slot = self._states[kind].find(_FREE)
        if slot < 0:
            slab = self._slab_kinds.find(_FREE_SLAB, 0, self.slab_limit)
            if slab < 0:
                return None
            slot = self.layout.slots_in(slab, kind).start
        self.occupy(kind, slot, page)
        return slot

    def occupy(self, kind: int, slot: int, page: int) -> None:
        """Records that a page is in a slot, whose slab must be free or serve its kind."""
        slab = self.layout.slab_of(kind, slot)
        if self._slab_kinds[slab] == _FREE_SLAB:
            self._slab_kinds[slab] = 1 + kind
            self._mark_slab(slab, kind, _FREE)
        self._states[kind][slot] = _USED
        self._pages[kind][slot] = page

    def release(self, kind: int, slot: int) -> None:
        """Frees a slot, and its slab if no other page is in it."""
        self._states[kind][slot] = _FREE
        slab = self.layout.slab_of(kind, slot)
        if _USED not in self._states[kind][self.layout.slots_in(slab, kind)]:
            self._mark_slab(slab, kind, _FOREIGN)
            self._slab_kinds[slab] = _FREE_SLAB

    def slab_mates(self, kind: int, slot: int) -> list[int]:
        """Returns all the pages in a slot's slab."""
        slots = self.layout.slots_in(self.layout.slab_of(kind, slot), kind)
        states = self._states[kind][slots]
        return [page for page, state in zip(self._pages[kind][slots].tolist(), states, strict=True) if state == _USED]

    def slabs_with(self, more_pages: Sequence[int]) -> int:
        """Returns the most slabs that are in use, while there are at most so many more pages of each kind."""
        total = 0
        for kind, more in enumerate(more_pages):
            slabs = self._slab_kinds.count(1 + kind)
            if more:
                slabs = max(slabs, self.layout.slabs_for(kind, self._states[kind].count(_USED) + more))
            total += slabs
        return total

    def compact(self) -> Iterator[PageMove]:
        """Moves pages down until no free slab is below one in use. The caller carries out each move as it comes."""
        for kind in range(len(self._states)):
            yield from self._fill_free_slots(kind)
        while True:
            lowest_free = self._slab_kinds.find(_FREE_SLAB)
            highest_used = max((self._slab_kinds.rfind(1 + kind) for kind in range(len(self._states))), default=-1)
            if not 0 <= lowest_free < highest_used:
                return
            kind = self._slab_kinds[highest_used] - 1
            yield self._move(kind, self._states[kind].rfind(_USED), self.layout.slots_in(lowest_free, kind).start)
            yield from self._fill_free_slots(kind)

    def _fill_free_slots(self, kind: int) -> Iterator[PageMove]:
        """Moves a kind's highest pages into the free slots of its lower slabs."""
        states = self._states[kind]
        while (lowest_free := states.find(_FREE)) >= 0:
            highest_used = states.rfind(_USED)
            if self.layout.slab_of(kind, lowest_free) >= self.layout.slab_of(kind, highest_used):
                return
            yield self._move(kind, highest_used, lowest_free)

    def _move(self, kind: int, old_slot: int, new_slot: int) -> PageMove:
        page = int(self._pages[kind][old_slot])
        self.occupy(kind, new_slot, page)
        self.release(kind, old_slot)
        return PageMove(page, kind, old_slot, new_slot)

    def _mark_slab(self, slab: int, kind: int, state: int) -> None:
        slots = self.layout.slots_in(slab, kind)
        self._states[kind][slots] = bytes([state]) * (slots.stop - slots.start)
