"""The page pool, which holds one layer's KV pages for all sequences."""

from collections.abc import Hashable, Iterable, Iterator
from itertools import filterfalse, islice

import numpy as np

from tightfit import ops
from tightfit.errors import TightfitError
from tightfit.kv.block_table import BlockTable, BlockTableEntry
from tightfit.kv.cache_shape import LayerShape
from tightfit.kv.page_layout import Records
from tightfit.kv.quantizers import Floats
from tightfit.kv.spill import ByteRanges
from tightfit.platform.arena import Region


class PagePool:
    """One layer's numbered slots for exact pages, followed by its numbered slots for encoded pages.

    There is no free list and no reference count. A slot is in use exactly while some block table names it, so a batch
    that is interrupted cannot leak one.
    """

    def __init__(self, shape: LayerShape, backend: ops.Backend, region: Region, slot_counts: tuple[int, int]) -> None:
        """`slot_counts` is (exact, encoded). The slots lie at the start of `region`, and need not fill it."""
        self.shape = shape
        self.memory = backend.array(region.start, (region.size,), "uint8")
        """The region as bytes, which the spill file reads into and writes from."""
        self.block_tables: dict[Hashable, BlockTable] = {}
        """By sequence."""
        self.dirty_pages: set[BlockTableEntry] = set()
        """The pages that the current batch has written."""
        self._backend = backend

        # These three are pairs, (exact, encoded), so that a page's `encoded` flag indexes them.
        self._page_shapes = shape.exact, shape.encoded
        self._offsets = 0, slot_counts[0] * shape.exact.bytes
        self._slots = [
            backend.array(region.start + offset, (count, shape.heads.kv, page_shape.dtype.itemsize), "uint8")
            for page_shape, count, offset in zip(self._page_shapes, slot_counts, self._offsets, strict=True)
        ]

    def free_slots(self, *, encoded: bool) -> Iterator[int]:
        """Returns the slots that no block table names, lowest first, so that a large pool stays mostly untouched."""
        used = {page.slot for table in self.block_tables.values() for page in table.pages if page.encoded == encoded}
        return filterfalse(used.__contains__, range(len(self._slots[encoded])))

    def require_free_slots(self, *, encoded: bool, count: int) -> list[int]:
        """Returns the `count` lowest free slots, or raises if there are fewer."""
        slots = list(islice(self.free_slots(encoded=encoded), count))
        if len(slots) < count:
            raise TightfitError("The KV cache is full. Load the model with a larger context.")
        return slots

    def allocate(self, *, encoded: bool, count: int = 1) -> list[int]:
        """Returns free slots that are about to be written. They stay free until the caller puts them in a table."""
        slots = self.require_free_slots(encoded=encoded, count=count)
        self.dirty_pages.update(BlockTableEntry(encoded, slot) for slot in slots)
        return slots

    def copy_last_page_if_shared(self, block_table: BlockTable) -> None:
        """Copy on write: gives a table its own copy of its last page, if another table has that page too."""
        last = block_table.pages[-1]
        other_pages = (page for table in self.block_tables.values() if table is not block_table for page in table.pages)
        if any(page.slot == last.slot and page.encoded == last.encoded for page in other_pages):
            (slot,) = self.allocate(encoded=False)
            exact_slots, _ = self._slots
            exact_slots[slot] = exact_slots[last.slot]
            block_table.pages[-1] = last._replace(slot=slot)
            block_table.native = None

    def read_records(self, page: BlockTableEntry, heads: slice = slice(None)) -> Records:
        """Returns a copy of a page's records, one for each of `heads`."""
        stored = self._backend.read(self._slots[page.encoded][page.slot][heads])
        records: Records = stored.view(self._page_shapes[page.encoded].dtype)[:, 0]
        return records

    def write_records(self, page: BlockTableEntry, records: Records) -> None:
        self._backend.write(self._slots[page.encoded][page.slot], records.view(np.uint8).reshape(len(records), -1))

    def read_floats(
        self, page: BlockTableEntry, kind: str, block_table: BlockTable, heads: slice = slice(None)
    ) -> Floats:
        """Returns a page's keys or values as float32, [heads, dim, tokens]. `kind` is "keys" or "values"."""
        records = self.read_records(page, heads)[kind]
        if page.encoded:
            shared_basis = None
            if kind == "keys" and block_table.shared_basis is not None:
                shared_basis = block_table.shared_basis[heads]
            return self.shape.encoded.layouts[kind].decode(records, shared_basis)
        stored = records["codes"]
        if kind == "values":
            stored = stored[..., : self.shape.heads.dim].mT
        return stored.astype(np.float32, "C")

    def encode_uniform(self, block_table: BlockTable, index: int, is_keys: bool, records: Records) -> float:
        """Encodes the keys or the values of a table's page with the back end's encoder for uniform codecs.

        Writes into `records` the same bytes as `PageLayout.encode` would, and returns the squared error.
        """
        return self._backend.encode_evenly(self.native_table(block_table), index, is_keys, records.view(np.uint8))

    def native_table(self, block_table: BlockTable) -> ops.Pages:
        """Returns a block table in the form that the kernels read, which is rebuilt only after its pages change."""
        if block_table.native is None:
            entries = np.array([(page.encoded, page.slot, page.shift) for page in block_table.pages], np.int32)
            if block_table.shared_basis is None:
                key_coding, value_coding = self.shape.encoded.codings
            else:
                key_coding, value_coding = self.shape.encoded.codings_with(block_table.shared_basis)
            exact_slots, encoded_slots = self._slots
            block_table.native = self._backend.pages(
                self.shape.heads, exact_slots, encoded_slots, key_coding, value_coding, entries
            )
            block_table.encoded_pages = int(entries[:, 0].sum())
            block_table.escaped_pages = sum(page.escaped for page in block_table.pages)
        return block_table.native

    def byte_ranges(self, pages: Iterable[BlockTableEntry]) -> ByteRanges:
        """Returns where these pages lie in `memory`, in order, with adjacent ones joined."""
        ranges: ByteRanges = []
        for encoded, slot in sorted({(page.encoded, page.slot) for page in pages}):
            page_bytes = self._page_shapes[encoded].bytes
            start = self._offsets[encoded] + slot * page_bytes
            end = start + page_bytes
            if ranges and ranges[-1][1] == start:
                start, _ = ranges.pop()
            ranges.append((start, end))
        return ranges
