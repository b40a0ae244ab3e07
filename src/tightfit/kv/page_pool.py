"""The room for one layer's pages: exact ones and encoded ones, each in numbered slots."""

from collections.abc import Hashable, Iterable, Iterator
from itertools import filterfalse, islice

import numpy as np

from tightfit import ops
from tightfit.errors import TightfitError
from tightfit.kv.block_table import BlockTable, BlockTableEntry
from tightfit.kv.cache_shape import LayerShape
from tightfit.kv.page_layout import Records
from tightfit.kv.quantizers import Floats
from tightfit.kv.spill import Extents
from tightfit.platform.arena import Region


class PagePool:
    """A slot is in use while a track names it, so a batch that is cut off can lose none."""

    def __init__(self, shape: LayerShape, backend: ops.Backend, room: Region, slots: tuple[int, int]) -> None:
        self.shape, self._backend, self._kinds = shape, backend, (shape.exact, shape.encoded)
        self.room = backend.array(room.start, (room.size,), "uint8")
        self._starts = 0, slots[0] * shape.exact.bytes
        self._shelves = [
            backend.array(room.start + start, (count, shape.heads.kv, kind.dtype.itemsize), "uint8")
            for kind, count, start in zip(self._kinds, slots, self._starts, strict=True)
        ]
        self.block_tables: dict[Hashable, BlockTable] = {}
        self.written: set[BlockTableEntry] = set()
        """The pages that the current batch has changed."""

    def free(self, encoded: bool) -> Iterator[int]:
        used = {
            page.slot
            for block_table in self.block_tables.values()
            for page in block_table.pages
            if page.encoded == encoded
        }
        return filterfalse(used.__contains__, range(len(self._shelves[encoded])))

    def free_slots(self, encoded: bool, count: int) -> list[int]:
        """The lowest free slots, so that a large pool stays mostly untouched."""
        slots = list(islice(self.free(encoded), count))
        if len(slots) < count:
            raise TightfitError("The KV cache is full. Load the model with a larger context.")
        return slots

    def take(self, encoded: bool, count: int = 1) -> list[int]:
        slots = self.free_slots(encoded, count)
        self.written.update(BlockTableEntry(encoded, slot) for slot in slots)
        return slots

    def records(self, page: BlockTableEntry, heads: slice = slice(None)) -> Records:
        """[heads], as a copy."""
        stored = self._backend.read(self._shelves[page.encoded][page.slot][heads])
        records: Records = stored.view(self._kinds[page.encoded].dtype)[:, 0]
        return records

    def store(self, page: BlockTableEntry, records: Records) -> None:
        self._backend.write(self._shelves[page.encoded][page.slot], records.view(np.uint8).reshape(len(records), -1))

    def encode_evenly(self, block_table: BlockTable, index: int, keys: bool, records: Records) -> float:
        """Encodes the keys or the values of a track's page into `records`, and returns the error."""
        return self._backend.encode_evenly(self.native(block_table), index, keys, records.view(np.uint8))

    def floats(self, page: BlockTableEntry, half: str, block_table: BlockTable, heads: slice = slice(None)) -> Floats:
        """[heads, dim, tokens]"""
        records = self.records(page, heads)[half]
        if page.encoded:
            shared = block_table.shared[heads] if half == "keys" and block_table.shared is not None else None
            return self.shape.encoded.halves[half].decode(records, shared)
        codes = records["codes"] if half == "keys" else records["codes"][..., : self.shape.heads.dim].mT
        return codes.astype(np.float32, "C")

    def own_last_page(self, block_table: BlockTable) -> None:
        """Before it is added to."""
        last, others = block_table.pages[-1], (each for each in self.block_tables.values() if each is not block_table)
        if any(page[:2] == last[:2] for each in others for page in each.pages):
            (slot,) = self.take(encoded=False)
            self._shelves[False][slot] = self._shelves[False][last.slot]
            block_table.pages[-1], block_table.native = last._replace(slot=slot), None

    def native(self, block_table: BlockTable) -> ops.Pages:
        if block_table.native is None:
            kind, table = self.shape.encoded, np.array([page[:3] for page in block_table.pages], np.int32)
            codings = kind.codings if block_table.shared is None else kind.codings_with(block_table.shared)
            block_table.native = self._backend.pages(
                self.shape.heads, self._shelves[0], self._shelves[1], *codings, table
            )
            block_table.encoded, block_table.escaped = (
                int(table[:, 0].sum()),
                sum(page.escaped for page in block_table.pages),
            )
        return block_table.native

    def extents(self, pages: Iterable[BlockTableEntry]) -> Extents:
        """Where they are in the room, with neighbours joined."""
        found: Extents = []
        for encoded, slot in sorted({(page.encoded, page.slot) for page in pages}):
            size = self._kinds[encoded].bytes
            start = self._starts[encoded] + slot * size
            found.append((found.pop()[0] if found and found[-1][1] == start else start, start + size))
        return found
