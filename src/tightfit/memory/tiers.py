"""The `Supply` of a card: weights are read and unpacked on the host, kept there as far as they fit, and copied up."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tightfit import ops
from tightfit.base.arena import Arena, Circle
from tightfit.base.decayed import DecayedCache
from tightfit.base.errors import TightfitError
from tightfit.base.files import Priority
from tightfit.formats.weight import Weight
from tightfit.memory.catalog import Catalog
from tightfit.memory.loader import Key, Loader, Loading
from tightfit.memory.pieces import Piece, layout_of, room_of
from tightfit.memory.plan import Host
from tightfit.ops.image import Image, Run

if TYPE_CHECKING:
    from tightfit.ops.gpu.link import Copy, Link

_HALF_LIFE_TOKENS = 64


@dataclass(slots=True)
class Kept:
    """An image in the host's memory, which one copy takes to the card."""

    key: Key
    image: Image
    start: int
    last: "Copy | None" = None


@dataclass(eq=False, slots=True)
class _Upload:
    """`Arriving` on the card. Until it is sent, it has a `reading`."""

    tiers: "Tiers"
    image: Image
    destination: int | None
    """None if it is only to be kept on the host."""
    slices: list[ops.Slice]
    key: Key | None = None
    reading: Loading | None = None
    runs: Sequence[Run] = ()
    copy: "Copy | None" = None
    error: TightfitError | None = None

    @property
    def ready(self) -> bool:
        return not self.reading or self.reading.ready

    @property
    def failed(self) -> bool:
        return self.reading.failed if self.reading else self.error is not None

    def wait(self) -> list[ops.Slice]:
        """Only the card waits for the copy."""
        self.tiers.send(self)
        if self.error:
            raise self.error
        assert self.copy
        self.copy.precede()
        return self.slices


class Tiers:
    def __init__(self, catalog: Catalog, host: Host, arena: Arena, loader: Loader, link: "Link") -> None:
        self._loader, self._link, self._bytes, self._keeps_all = loader, link, arena.bytes, host.keeps_all
        transit, self._dense, self._slots = map(arena.take, (host.transit, host.dense, host.expert_bytes))
        link.pin(self._bytes, transit._replace(end=self._slots.end))
        self._transit, self._in_transit, self._unsent = Circle(transit), deque[_Upload](), list[_Upload]()
        self._pieces: dict[Key, Kept] = {}
        self._experts: dict[int, Kept] = {}  # by slot
        # Only the card's misses are counted, so what stays on the card fades from here.
        half_life = _HALF_LIFE_TOKENS * max(1, catalog.experts_per_token)
        self._cache = DecayedCache(np.zeros(catalog.expert_count), host.slots, half_life)
        self._slot_bytes = catalog.slot_bytes

    def recall(self, key: Key, destination: int) -> _Upload | None:
        kept = self._pieces.get(key) if isinstance(key, Piece) else self._use(key)
        if not kept or kept.key != key:
            return None
        return _Upload(
            self, kept.image, destination, kept.image.slices(destination), copy=self._copy(kept, destination)
        )

    def keep_experts(self, experts: Iterable[tuple[Sequence[Weight], Sequence[int]]]) -> list[Kept]:
        """Reads every expert, given as its weights and their columns, into the host's cache, which must hold all."""
        uploads = [
            self.load(weights, columns, None, Priority.NOW, key) for key, (weights, columns) in enumerate(experts)
        ]
        for upload in uploads:
            self.send(upload)
            if upload.error:
                raise upload.error
        return [self._experts[self._cache.slot_of[key]] for key in range(len(uploads))]

    def load(
        self,
        weights: Sequence[Weight],
        columns: Sequence[int],
        destination: int | None,
        priority: Priority,
        key: Key | None,
    ) -> _Upload:
        size, layout = room_of(weights), layout_of(weights)
        while (start := self._transit.take(size)) is None:
            self.send(oldest := self._in_transit[0])
            if oldest.copy:
                oldest.copy.wait()
            self._in_transit.popleft()
            self._transit.taken.popleft()
        image, runs = Image.of(weights, columns, (start + place for place in layout.places), start + layout.size)
        reading = self._loader.load(weights, columns, start, priority)
        upload = _Upload(self, image, destination, image.slices(destination or 0), key, reading, runs)
        self._unsent.append(upload)
        self._in_transit.append(upload)
        return upload

    def send(self, needed: _Upload | None) -> None:
        """Starts the copy of this one, and of all others that have been read."""
        for upload in [each for each in self._unsent if each is needed or each.ready]:
            try:
                self._send(upload)
            except TightfitError as error:
                upload.error = error
            upload.reading = None
            self._unsent.remove(upload)

    def settle(self) -> None:
        self._loader.settle()
        self.send(None)
        self._link.drain()
        self._in_transit.clear()
        self._transit.taken.clear()

    def _send(self, upload: _Upload) -> None:
        for form, slice in zip(upload.image.forms, upload.reading.wait() if upload.reading else (), strict=False):
            form.reordered = slice.reordered
        kept = None if upload.key is None else self._keep(upload.key, upload.image, upload.runs)
        if upload.destination is None:
            return
        if kept:
            upload.copy = self._copy(kept, upload.destination)
        else:
            upload.copy = self._link.upload([(at, upload.destination + to, size) for at, to, size in upload.runs])

    def _copy(self, kept: Kept, destination: int) -> "Copy":
        kept.last = self._link.upload([(kept.start, destination, kept.image.size)])
        return kept.last

    def _use(self, key: int) -> Kept | None:
        self._cache.advance(1)
        self._cache.use(key, 1)
        if (slot := self._cache.slot_of.get(key)) is None:
            return None
        self._cache.release(key)
        return self._experts.get(slot)

    def _keep(self, key: Key, image: Image, runs: Sequence[Run]) -> Kept | None:
        """Pieces come in a cycle, so the first to come stay. Experts are evicted as they are on the card."""

        def written(start: int) -> Kept:
            for at, to, size in runs:
                self._bytes[start + to : start + to + size] = self._bytes[at : at + size]
            return Kept(key, image, start)

        if isinstance(key, Piece):
            if image.size > self._dense.size or (key.home is not None and not self._keeps_all):
                return None
            start, self._dense = self._dense.start, self._dense._replace(start=self._dense.start + image.size)
            self._pieces[key] = written(start)
            return self._pieces[key]
        if not self._slots.size or key in self._cache.slot_of or (slot := self._cache.claim(key)) is None:
            return None
        self._cache.release(key)
        if (evicted := self._experts.pop(slot, None)) and evicted.last:
            evicted.last.wait()
        self._experts[slot] = written(self._slots.start + slot * self._slot_bytes)
        return self._experts[slot]
