"""Turns weights on disk into slices in the arena."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, Protocol

from tightfit import ops
from tightfit.formats.weight import Weight
from tightfit.memory.weight_chunks import WeightChunk, layout_of
from tightfit.platform.arena import Region, RingAllocator
from tightfit.platform.async_reader import AsyncReader, ReadFuture
from tightfit.platform.files import ReadPriority

Key = WeightChunk | int
"""Of what will be wanted again: a piece that every token uses, or an expert's number among all."""


class PendingWeights(Protocol):
    """Weights on their way to where they will be used."""

    @property
    def slices(self) -> list[ops.Slice]: ...

    @property
    def ready(self) -> bool:
        """Whether `wait` would not have to."""

    @property
    def failed(self) -> bool: ...

    def wait(self) -> list[ops.Slice]:
        """The slices, ready for use."""


class WeightSource(Protocol):
    """The tiers below the memory that a back end computes in."""

    def load(
        self,
        weights: Sequence[Weight],
        columns: Sequence[int],
        destination: int,
        priority: ReadPriority,
        key: Key | None,
    ) -> PendingWeights: ...

    def load_cached(self, key: Key, destination: int) -> PendingWeights | None:
        """What was loaded under this key, if a tier has kept it."""

    def wait_idle(self) -> None:
        """Returns once nothing is on its way."""


class PendingRead(NamedTuple):
    """`PendingWeights` from files."""

    ticket: ReadFuture
    slices: list[ops.Slice]
    unpack: list[Callable[[], None]]

    @property
    def ready(self) -> bool:
        return not self.ticket.remaining

    @property
    def failed(self) -> bool:
        return self.ticket.error is not None

    def wait(self) -> list[ops.Slice]:
        self.ticket.wait()
        for unpack in self.unpack:
            unpack()
        return self.slices


class FileWeightSource:
    """The `WeightSource` of the host's memory."""

    def __init__(self, reader: AsyncReader, backend: ops.CpuBackend, workshop: Region) -> None:
        """Packed weights pass through the `workshop` when they are waited for."""
        self.reader, self.backend, self._workshop = reader, backend, workshop

    def load(
        self,
        weights: Sequence[Weight],
        columns: Sequence[int],
        destination: int,
        priority: ReadPriority,
        key: Key | None = None,
    ) -> PendingRead:
        layout = layout_of(weights)
        loading = PendingRead(self.reader.read(layout, destination, priority), [], [])
        places, spare = (destination + place for place in layout.places), destination + layout.size
        for weight, column in zip(weights, columns, strict=True):
            loading.slices.append(slice := self.backend.slice(weight, places, column, spare))
            if weight.packed:
                loading.unpack.append(partial(self.backend.unpack, weight, slice, self._workshop))
                spare += weight.spare_bytes
        return loading

    def load_cached(self, key: Key, destination: int) -> None:
        """Only files are below."""

    def wait_idle(self) -> None:
        self.reader.wait_idle()


class PrefetchRing:
    """A circular buffer of pieces in flight, which leave in the order that they came."""

    def __init__(self, weight_source: WeightSource, region: Region, priority: ReadPriority) -> None:
        self._weight_source, self._circle, self._priority = weight_source, RingAllocator(region), priority
        self.queue: deque[tuple[WeightChunk, PendingWeights]] = deque()

    def offer(self, piece: WeightChunk, home: int | None = None, recurring: bool = False) -> bool:
        """Starts reading a piece, to its `home` or else into the ring. False if there is no room yet."""
        place, weight_source = self._circle.take(piece.size) if home is None else home, self._weight_source
        if place is None:
            return False
        key = piece if recurring else None
        arriving = weight_source.load_cached(piece, place) or weight_source.load(
            [piece.weight], [piece.column], place, self._priority, key
        )
        self.queue.append((piece, arriving))
        return True

    def pop(self, *, at_home: bool = False) -> None:
        self.queue.popleft()
        if not at_home:
            self._circle.taken.popleft()

    def stream(self, pieces: Iterable[WeightChunk]) -> Iterator[tuple[WeightChunk, ops.Slice]]:
        """Passes pieces through the empty ring, reading ahead. Each is valid until the next is taken."""
        upcoming = iter(pieces)
        waiting = next(upcoming, None)
        while waiting or self.queue:
            while waiting and self.offer(waiting):
                waiting = next(upcoming, None)
            piece, loading = self.queue[0]
            yield piece, loading.wait()[0]
            self.pop()

    def clear(self) -> None:
        self._weight_source.wait_idle()
        self.queue.clear()
        self._circle.taken.clear()
