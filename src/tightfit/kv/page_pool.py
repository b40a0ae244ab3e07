"""The page pool, which is one layer's part of the KV cache: its block tables, and the format of their pages."""

from array import array
from collections.abc import Hashable, Sequence

import numpy as np

from tightfit import ops
from tightfit.kv.block_table import BlockTable
from tightfit.kv.cache_shape import LayerShape
from tightfit.kv.eviction import pages_for
from tightfit.kv.page_layout import Records
from tightfit.kv.page_store import PageStore
from tightfit.kv.quantizers import Floats


class PagePool:
    """One layer's block tables. Their pages belong to the `PageStore`, which all layers share.

    A table lets go of a page before the store is told, so an interruption can never leave it naming a free page.
    """

    def __init__(self, shape: LayerShape, backend: ops.Backend, store: PageStore, *, slides: bool) -> None:
        self.shape = shape
        self.store = store
        self.slides = slides
        """Whether it frees a sequence's pages once they are behind the layer's window."""
        self.block_tables: dict[Hashable, BlockTable] = {}
        """By sequence."""
        self._backend = backend
        self._exact_slots = store.slots(shape.exact_kind, shape.heads.kv)
        self._encoded_slots = store.slots(shape.encoded_kind, shape.heads.kv)
        if not shape.encodes:
            self._encoded_slots = self._encoded_slots[:0]

    # One page, resident or spilled.

    def is_encoded(self, page: int) -> bool:
        return self.store.kind(page) != self.shape.exact_kind

    def read_records(self, page: int, heads: slice = slice(None)) -> Records:
        """Returns a copy of a page's records, one for each of `heads`."""
        dtype = (self.shape.encoded if self.is_encoded(page) else self.shape.exact).dtype
        first, end, _ = heads.indices(self.shape.heads.kv)
        records: Records = self.store.read(page, slice(first * dtype.itemsize, end * dtype.itemsize)).view(dtype)
        return records

    def add_page(self, records: Records, *, encoded: bool) -> int:
        """Returns a new page that holds `records`, which the caller must put in one block table."""
        return self.store.add(self.shape.encoded_kind if encoded else self.shape.exact_kind, records.view(np.uint8))

    def read_floats(self, page: int, kind: str, block_table: BlockTable, heads: slice = slice(None)) -> Floats:
        """Returns a page's keys or values as float32, [heads, dim, tokens]. `kind` is "keys" or "values"."""
        records = self.read_records(page, heads)[kind]
        if self.is_encoded(page):
            shared_basis = None
            if kind == "keys" and block_table.shared_basis is not None:
                shared_basis = block_table.shared_basis[heads]
            return self.shape.encoded.layouts[kind].decode(records, shared_basis)
        stored = records["codes"]
        if kind == "values":
            stored = stored[..., : self.shape.heads.dim].mT
        return stored.astype(np.float32, "C")

    def encode_uniform(self, page: int, is_keys: bool, records: Records) -> float:
        """Encodes the keys or the values of an exact page with the back end's encoder for uniform codecs.

        Writes into `records` the same bytes as `PageLayout.encode` would, and returns the squared error.
        """
        self.store.make_resident(page)
        alone = self.native_table(BlockTable(pages=array("i", [page])))
        return self._backend.encode_evenly(alone, 0, is_keys, records.view(np.uint8))

    # Block tables.

    def append_pages(self, block_table: BlockTable, count: int) -> None:
        """Adds exact pages to the end of a table, for attention to write."""
        block_table.native = None
        for _ in range(count):
            block_table.pages.append(self.store.allocate(self.shape.exact_kind))
        if self.shape.limit:
            block_table.shifts += (block_table.shifts[-1:] or [0]) * count
            block_table.saliences += [0.0] * count

    def replace_pages(self, block_table: BlockTable, indices: slice, pages: Sequence[int] = ()) -> None:
        """Puts new pages, or none, in place of some of a table's."""
        replaced = block_table.pages[indices]
        block_table.native = None
        block_table.pages[indices] = array("i", pages)
        self.store.release(replaced)

    def make_last_page_writable(self, block_table: BlockTable) -> None:
        """Brings a table's last page into the heap. If another table has it too, this one gets a copy."""
        last = block_table.pages[-1]
        if self.store.is_shared(last):
            self.replace_pages(block_table, slice(-1, None), [self.add_page(self.read_records(last), encoded=False)])
        elif self.store.may_spill:
            self.store.make_resident(last)

    def free_pages_behind_window(self, block_table: BlockTable, position: int) -> None:
        """Frees the pages that no token sees from the page of `position` on."""
        first_seen = self.shape.first_page_seen(position - position % ops.PAGE_TOKENS)
        if first_seen > block_table.freed_pages:
            behind = block_table.pages[block_table.freed_pages : first_seen]
            block_table.native = None
            block_table.freed_pages = first_seen
            self.store.release(behind)

    def truncate(self, block_table: BlockTable, length: int) -> None:
        """Drops every token from `length` on. The table's pages must all be there, as they were written."""
        block_table.length = length
        if pages_for(length) < len(block_table.pages):
            self.replace_pages(block_table, slice(pages_for(length), None))

    def fork(self, parent: Hashable, child: Hashable) -> None:
        """Gives `child` a table that shares all the pages of that of `parent`."""
        self.block_tables[child] = self.block_tables[parent].copy()
        self.store.share(self.block_tables[child].held_pages())

    def free(self, sequence: Hashable) -> None:
        if block_table := self.block_tables.pop(sequence, None):
            self.store.release(block_table.pages[block_table.freed_pages :])

    def count_encoded(self, block_table: BlockTable) -> int:
        return int(np.count_nonzero(self.store.kinds(block_table.held_pages()) != self.shape.exact_kind))

    def native_table(self, block_table: BlockTable) -> ops.Pages:
        """Returns a block table in the form that the kernels read. It is rebuilt only after pages change or move."""
        if block_table.native is None or block_table.native_version != self.store.version:
            block_table.native = self._build_native_table(block_table)
            block_table.native_version = self.store.version
        return block_table.native

    def _build_native_table(self, block_table: BlockTable) -> ops.Pages:
        held_pages = block_table.held_pages()
        if self.shape.entries:
            return self._backend.entry_pages(self.shape.entries, self._exact_slots, self.store.heap_slots(held_pages))
        table = np.zeros((len(block_table.pages), 3), np.int32)
        encoded, slots, shifts = table.T
        encoded[block_table.freed_pages :] = self.store.kinds(held_pages) != self.shape.exact_kind
        slots[: block_table.freed_pages] = -1
        slots[block_table.freed_pages :] = self.store.heap_slots(held_pages)
        shifts[:] = block_table.shifts or 0
        if block_table.shared_basis is None:
            key_coding, value_coding = self.shape.encoded.codings
        else:
            key_coding, value_coding = self.shape.encoded.codings_with(block_table.shared_basis)
        return self._backend.pages(
            self.shape.heads, self._exact_slots, self._encoded_slots, key_coding, value_coding, table
        )
