"""The page store, which owns every KV page of every layer, whether it is in the heap or spilled.

Block tables name a page by a number that never changes. Only the store knows where its bytes are, so it can move a page
down the heap, spill it and bring it back without touching a table.

A page is written only in the heap. When the heap is full, the page that was used longest ago spills to make room.
"""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from tightfit import ops
from tightfit.errors import TightfitError
from tightfit.kv.slab_heap import SlabHeap
from tightfit.kv.spill import SpillFiles
from tightfit.platform.files import Extent

PageNumbers = NDArray[np.int32]

CACHE_FULL = "The KV cache is full. Load the model with a larger context."

_UNUSED = 255  # in place of a kind
_NEVER = np.iinfo(np.int64).max  # the time of use of a page that is not in the heap, and so cannot be spilled


class PageStore:
    """Numbered pages, each with a count of the block tables that name it.

    The block tables and each page's place are the truth, and all else follows from them. So whatever an error or Ctrl-C
    leaves half done, `rebuild` puts right.
    """

    def __init__(self, backend: ops.Backend, address: int, heap: SlabHeap, max_pages: int) -> None:
        """The heap begins at `address` in the back end's arena."""
        self.heap = heap
        self.files = SpillFiles(heap.layout.page_bytes)
        self.may_spill = False
        """Whether a full heap spills pages. Otherwise it refuses new ones."""
        self.page_count = 0
        self.spilled_count = 0
        self.version = 0
        """Rises whenever a page changes its place."""
        self._backend = backend
        self._slots = [
            backend.array(address, (count, size), "uint8")
            for count, size in zip(heap.slot_counts, heap.layout.page_bytes, strict=True)
        ]
        self._clock = 0
        self._high_water = 0  # no page from this number on has been used

        # By page.
        self._kinds = bytearray([_UNUSED]) * max_pages
        self._places = np.zeros(max_pages, np.int32)  # its slot in the heap, or ~ its slot in a spill file
        self._references = np.zeros(max_pages, np.int32)
        self._used_at = np.zeros(max_pages, np.int64)

    def slots(self, kind: int, heads: int) -> ops.Array:
        """Returns the heap as the kernels see it, [slots, heads, bytes]."""
        slot_count, size = self._slots[kind].shape
        return self._slots[kind].reshape(slot_count, heads, size // heads)

    def kind(self, page: int) -> int:
        return self._kinds[page]

    def kinds(self, pages: PageNumbers) -> NDArray[np.uint8]:
        return np.frombuffer(self._kinds, np.uint8)[pages]

    def heap_slots(self, pages: PageNumbers) -> NDArray[np.int32]:
        """Returns each page's slot in the heap, or -1 if it is spilled."""
        return np.maximum(self._places[pages], -1)

    def spilled(self, pages: PageNumbers) -> PageNumbers:
        """Returns those of `pages` that are spilled."""
        return pages[self._places[pages] < 0]

    def extent(self, page: int) -> Extent:
        """Returns where a spilled page is in `files`."""
        return self.files.extent(self._kinds[page], ~int(self._places[page]))

    def is_shared(self, page: int) -> bool:
        return bool(self._references[page] > 1)

    def allocate(self, kind: int) -> int:
        """Returns a new page in the heap, for one block table to name."""
        page = self._kinds.find(_UNUSED)
        if page < 0:
            raise TightfitError(CACHE_FULL)
        slot = self._find_slot(kind, page, displacing_before=_NEVER)
        if slot is None:
            raise TightfitError(CACHE_FULL)
        self._high_water = max(self._high_water, page + 1)
        self._places[page] = slot
        self._kinds[page] = kind
        self._references[page] = 1
        self._used_at[page] = self.tick()
        self.page_count += 1
        return page

    def share(self, pages: PageNumbers) -> None:
        """Records that one more block table names these pages."""
        self._references[pages] += 1

    def release(self, pages: Sequence[int]) -> None:
        """Records that a block table no longer names these pages, and frees those that no other names."""
        numbers = np.array(pages, np.int32)
        self._references[numbers] -= 1
        for page in numbers[self._references[numbers] == 0].tolist():
            place = int(self._places[page])
            if place >= 0:
                self.heap.release(self._kinds[page], place)
            else:
                self.files.release(self._kinds[page], ~place)
                self.spilled_count -= 1
            self._kinds[page] = _UNUSED
            self._used_at[page] = _NEVER
            self.page_count -= 1

    def read(self, page: int, part: slice = slice(None)) -> NDArray[np.uint8]:
        """Returns a copy of a page's bytes, or of a part of them, wherever the page is."""
        kind = self._kinds[page]
        place = int(self._places[page])
        if place < 0:
            return self.files.read_page(kind, ~place)[part].copy()
        return self._backend.read(self._slots[kind][place][part])

    def add(self, kind: int, data: NDArray[np.uint8]) -> int:
        """Returns a new page that holds these bytes."""
        page = self.allocate(kind)
        self._backend.write(self._slots[kind][int(self._places[page])], data.reshape(-1))
        return page

    def tick(self) -> int:
        """Returns a time that is later than every use so far."""
        self._clock += 1
        return self._clock

    def touch(self, pages: PageNumbers, time: int) -> None:
        """Records a use of these pages, so that others spill first."""
        self._used_at[pages[self._places[pages] >= 0]] = time

    def make_resident(self, page: int, *, displacing_before: int = _NEVER) -> bool:
        """Brings a page into the heap, and returns whether it could. Only pages last used before a time make way."""
        place = int(self._places[page])
        if place < 0:
            kind = self._kinds[page]
            slot = self._find_slot(kind, page, displacing_before)
            if slot is None:
                return False
            self._backend.write(self._slots[kind][slot], self.files.read_page(kind, ~place))
            self._relocate(page, slot)
            self.files.release(kind, ~place)
            self.spilled_count -= 1
        self._used_at[page] = self.tick()
        return True

    def compact(self) -> None:
        """Moves pages down, so that the heap's slabs in use are its lowest."""
        for page, kind, old_slot, new_slot in self.heap.compact():
            self._slots[kind][new_slot] = self._slots[kind][old_slot]
            self._relocate(page, new_slot)

    def shrink(self, slabs: int) -> None:
        """Spills the pages that were used longest ago, until the others lie in the lowest `slabs` slabs."""
        layout = self.heap.layout
        while True:
            self.compact()
            excess_bytes = (self.heap.slabs_with([0] * len(layout.page_bytes)) - slabs) * layout.slab_bytes
            if excess_bytes <= 0:
                return
            for page in self._used_at[: self._high_water].argsort()[: self.page_count - self.spilled_count]:
                excess_bytes -= layout.page_bytes[self._kinds[page]]
                self._spill(int(page))
                if excess_bytes <= 0:
                    break

    def rebuild(self, tables: Iterable[PageNumbers]) -> None:
        """Counts every reference again from the pages of all the block tables, and frees whatever none names."""
        self.version += 1
        self._references[: self._high_water] = 0
        for pages in tables:
            self.share(pages)
        self.heap.clear()
        self.files.clear()
        self.page_count = 0
        self.spilled_count = 0
        self._used_at[: self._high_water] = _NEVER
        for page in range(self._high_water):
            if not self._references[page]:
                self._kinds[page] = _UNUSED
                continue
            self.page_count += 1
            place = int(self._places[page])
            if place >= 0:
                self.heap.occupy(self._kinds[page], place, page)
                self._used_at[page] = 0
            else:
                self.files.occupy(self._kinds[page], ~place)
                self.spilled_count += 1
        self.files.trim()

    def _find_slot(self, kind: int, page: int, displacing_before: int) -> int | None:
        """Gives a page a slot in the heap. If none is free, it spills the page that was used longest ago."""
        slot = self.heap.allocate(kind, page)
        if slot is not None or not self.may_spill or not self._high_water:
            return slot
        oldest = int(self._used_at[: self._high_water].argmin())
        victims = [oldest]
        if self._used_at[oldest] < displacing_before and self._kinds[oldest] != kind:
            victims = self.heap.slab_mates(self._kinds[oldest], int(self._places[oldest]))  # to free the whole slab
        if self._used_at[victims].max() >= displacing_before:
            return None
        for victim in victims:
            self._spill(victim)
        return self.heap.allocate(kind, page)

    def _spill(self, page: int) -> None:
        kind = self._kinds[page]
        slot = int(self._places[page])
        self._relocate(page, ~self.files.write_page(kind, self._slots[kind][slot]))
        self.heap.release(kind, slot)
        self._used_at[page] = _NEVER
        self.spilled_count += 1

    def _relocate(self, page: int, place: int) -> None:
        self._places[page] = place
        self.version += 1
