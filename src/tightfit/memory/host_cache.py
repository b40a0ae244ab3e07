"""The `WeightSource` of a card: weights are read and unpacked on the host, kept there as far as they fit, and copied up."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tightfit import ops
from tightfit.errors import TightfitError
from tightfit.formats.weight import Weight
from tightfit.memory.decayed_cache import DecayedCache
from tightfit.memory.planner import HostPlan
from tightfit.memory.weight_chunks import WeightChunk, layout_of, room_of
from tightfit.memory.weight_map import WeightMap
from tightfit.memory.weight_source import FileWeightSource, Key, PendingRead
from tightfit.ops.gpu_layout import GpuWeightPack, Run
from tightfit.platform.arena import Arena, RingAllocator
from tightfit.platform.files import ReadPriority

if TYPE_CHECKING:
    from tightfit.ops.gpu.transfers import HostTransfers, Transfer

_HALF_LIFE_TOKENS = 64


@dataclass(slots=True)
class HostCachedWeights:
    """An image in the host's memory, which one copy takes to the card."""

    key: Key
    image: GpuWeightPack
    start: int
    last: "Transfer | None" = None


@dataclass(eq=False, slots=True)
class _Upload:
    """`PendingWeights` on the card. Until it is sent, it has a `reading`."""

    tiers: "HostWeightSource"
    image: GpuWeightPack
    destination: int | None
    """None if it is only to be kept on the host."""
    slices: list[ops.Slice]
    key: Key | None = None
    reading: PendingRead | None = None
    runs: Sequence[Run] = ()
    copy: "Transfer | None" = None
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


class HostWeightSource:
    def __init__(
        self, weight_map: WeightMap, host: HostPlan, arena: Arena, loader: FileWeightSource, link: "HostTransfers"
    ) -> None:
        self._loader, self._link, self._bytes, self._keeps_all = loader, link, arena.bytes, host.keeps_all
        transit, self._dense, self._slots = map(arena.take, (host.transit, host.dense, host.expert_bytes))
        link.pin(self._bytes, transit._replace(end=self._slots.end))
        self._transit, self._in_transit, self._unsent = RingAllocator(transit), deque[_Upload](), list[_Upload]()
        self._pieces: dict[Key, HostCachedWeights] = {}
        self._experts: dict[int, HostCachedWeights] = {}  # by slot
        # Only the card's misses are counted, so what stays on the card fades from here.
        half_life = _HALF_LIFE_TOKENS * max(1, weight_map.experts_per_token)
        self._cache = DecayedCache(np.zeros(weight_map.expert_count), host.slots, half_life)
        self._slot_bytes = weight_map.slot_bytes

    def load_cached(self, key: Key, destination: int) -> _Upload | None:
        kept = self._pieces.get(key) if isinstance(key, WeightChunk) else self._use(key)
        if not kept or kept.key != key:
            return None
        return _Upload(
            self, kept.image, destination, kept.image.slices(destination), copy=self._copy(kept, destination)
        )

    def keep_experts(self, experts: Iterable[tuple[Sequence[Weight], Sequence[int]]]) -> list[HostCachedWeights]:
        """Reads every expert, given as its weights and their columns, into the host's cache, which must hold all."""
        uploads = [
            self.load(weights, columns, None, ReadPriority.NOW, key) for key, (weights, columns) in enumerate(experts)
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
        priority: ReadPriority,
        key: Key | None,
    ) -> _Upload:
        size, layout = room_of(weights), layout_of(weights)
        while (start := self._transit.take(size)) is None:
            self.send(oldest := self._in_transit[0])
            if oldest.copy:
                oldest.copy.wait()
            self._in_transit.popleft()
            self._transit.taken.popleft()
        image, runs = GpuWeightPack.of(
            weights, columns, (start + place for place in layout.places), start + layout.size
        )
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

    def wait_idle(self) -> None:
        self._loader.wait_idle()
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

    def _copy(self, kept: HostCachedWeights, destination: int) -> "Transfer":
        kept.last = self._link.upload([(kept.start, destination, kept.image.size)])
        return kept.last

    def _use(self, key: int) -> HostCachedWeights | None:
        self._cache.advance(1)
        self._cache.use(key, 1)
        if (slot := self._cache.slot_of.get(key)) is None:
            return None
        self._cache.release(key)
        return self._experts.get(slot)

    def _keep(self, key: Key, image: GpuWeightPack, runs: Sequence[Run]) -> HostCachedWeights | None:
        """Pieces come in a cycle, so the first to come stay. Experts are evicted as they are on the card."""

        def written(start: int) -> HostCachedWeights:
            for at, to, size in runs:
                self._bytes[start + to : start + to + size] = self._bytes[at : at + size]
            return HostCachedWeights(key, image, start)

        if isinstance(key, WeightChunk):
            if image.size > self._dense.size or (key.address is not None and not self._keeps_all):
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
