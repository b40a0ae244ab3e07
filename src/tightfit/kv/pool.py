"""The room for one layer's pages: exact ones and encoded ones, each in numbered slots."""

from collections.abc import Hashable, Iterable, Iterator
from itertools import filterfalse, islice

import numpy as np

from tightfit import ops
from tightfit.base.arena import Region
from tightfit.base.errors import TightfitError
from tightfit.kv.grids import Floats
from tightfit.kv.layout import Records
from tightfit.kv.shape import LayerShape
from tightfit.kv.spill import Extents
from tightfit.kv.track import Entry, Track


class Pool:
    """A slot is in use while a track names it, so a batch that is cut off can lose none."""

    def __init__(self, shape: LayerShape, backend: ops.Backend, room: Region, slots: tuple[int, int]) -> None:
        self.shape, self._backend, self._kinds = shape, backend, (shape.exact, shape.encoded)
        self.room = backend.array(room.start, (room.size,), "uint8")
        self._starts = 0, slots[0] * shape.exact.bytes
        self._shelves = [
            backend.array(room.start + start, (count, shape.heads.kv, kind.dtype.itemsize), "uint8")
            for kind, count, start in zip(self._kinds, slots, self._starts, strict=True)
        ]
        self.tracks: dict[Hashable, Track] = {}
        self.written: set[Entry] = set()
        """The pages that the current batch has changed."""

    def free(self, encoded: bool) -> Iterator[int]:
        used = {page.slot for track in self.tracks.values() for page in track.pages if page.encoded == encoded}
        return filterfalse(used.__contains__, range(len(self._shelves[encoded])))

    def vacant(self, encoded: bool, count: int) -> list[int]:
        """The lowest free slots, so that a large pool stays mostly untouched."""
        slots = list(islice(self.free(encoded), count))
        if len(slots) < count:
            raise TightfitError("The KV cache is full. Load the model with a larger context.")
        return slots

    def take(self, encoded: bool, count: int = 1) -> list[int]:
        slots = self.vacant(encoded, count)
        self.written.update(Entry(encoded, slot) for slot in slots)
        return slots

    def records(self, page: Entry, heads: slice = slice(None)) -> Records:
        """[heads], as a copy."""
        stored = self._backend.read(self._shelves[page.encoded][page.slot][heads])
        records: Records = stored.view(self._kinds[page.encoded].dtype)[:, 0]
        return records

    def store(self, page: Entry, records: Records) -> None:
        self._backend.write(self._shelves[page.encoded][page.slot], records.view(np.uint8).reshape(len(records), -1))

    def encode_evenly(self, track: Track, index: int, keys: bool, records: Records) -> float:
        """Encodes the keys or the values of a track's page into `records`, and returns the error."""
        return self._backend.encode_evenly(self.native(track), index, keys, records.view(np.uint8))

    def floats(self, page: Entry, half: str, track: Track, heads: slice = slice(None)) -> Floats:
        """[heads, dim, tokens]"""
        records = self.records(page, heads)[half]
        if page.encoded:
            shared = track.shared[heads] if half == "keys" and track.shared is not None else None
            return self.shape.encoded.halves[half].decode(records, shared)
        codes = records["codes"] if half == "keys" else records["codes"][..., : self.shape.heads.dim].mT
        return codes.astype(np.float32, "C")

    def own_last_page(self, track: Track) -> None:
        """Before it is added to."""
        last, others = track.pages[-1], (each for each in self.tracks.values() if each is not track)
        if any(page[:2] == last[:2] for each in others for page in each.pages):
            (slot,) = self.take(encoded=False)
            self._shelves[False][slot] = self._shelves[False][last.slot]
            track.pages[-1], track.native = last._replace(slot=slot), None

    def native(self, track: Track) -> ops.Pages:
        if track.native is None:
            kind, table = self.shape.encoded, np.array([page[:3] for page in track.pages], np.int32)
            codings = kind.codings if track.shared is None else kind.codings_with(track.shared)
            track.native = self._backend.pages(self.shape.heads, self._shelves[0], self._shelves[1], *codings, table)
            track.encoded, track.escaped = int(table[:, 0].sum()), sum(page.escaped for page in track.pages)
        return track.native

    def extents(self, pages: Iterable[Entry]) -> Extents:
        """Where they are in the room, with neighbours joined."""
        found: Extents = []
        for encoded, slot in sorted({(page.encoded, page.slot) for page in pages}):
            size = self._kinds[encoded].bytes
            start = self._starts[encoded] + slot * size
            found.append((found.pop()[0] if found and found[-1][1] == start else start, start + size))
        return found
