"""Weight sources, which bring weights from disk into the arena, and the ring that streamed chunks pass through."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple, Protocol

from tightfit import ops
from tightfit.formats.weight import Weight
from tightfit.memory.weight_chunks import WeightChunk, plan_weight_reads
from tightfit.platform.arena import Region, RingAllocator
from tightfit.platform.async_reader import AsyncReader, ReadFuture
from tightfit.platform.files import ReadPriority

CacheKey = WeightChunk | int
"""Names weights that will be wanted again: a dense chunk, or an expert by its number among those of all layers."""


class PendingWeights(Protocol):
    """Weights that are on their way into the arena."""

    @property
    def slices(self) -> list[ops.Slice]:
        """One for each weight. They say where it will be, and must not be used before `wait`."""

    @property
    def ready(self) -> bool:
        """Whether `wait` would return without waiting for a read."""

    @property
    def failed(self) -> bool:
        """Whether `wait` would raise."""

    def wait(self) -> list[ops.Slice]:
        """Returns the slices once they can be used."""

    def expedite(self) -> None:
        """Says that weights which were prefetched are needed now."""

    def cancel(self) -> None:
        """Says that they are not needed after all, so that the rest of the read may be dropped. Call `settle` next."""

    def settle(self) -> bool:
        """Waits until nothing more will be written, and returns whether the weights are whole and can be used."""


class WeightSource(Protocol):
    """The tiers below the memory that a back end computes in: the files and, for a GPU, the host cache."""

    def load(
        self,
        weights: Sequence[Weight],
        columns: Sequence[int],
        destination: int,
        priority: ReadPriority,
        key: CacheKey | None,
    ) -> PendingWeights:
        """Starts to read weights to the address `destination`. With a `key`, a tier may cache them.

        `columns` has the first output column of each weight.
        """

    def load_cached(self, key: CacheKey, destination: int) -> PendingWeights | None:
        """Starts to load what was cached under `key`. Returns None if no tier has it."""

    def wait_idle(self) -> None:
        """Returns once no load is in flight."""


class PendingRead(NamedTuple):
    """`PendingWeights` that come from files."""

    reader: AsyncReader
    future: ReadFuture
    slices: list[ops.Slice]
    unpack_steps: list[Callable[[], None]]
    """One for each packed weight. Running one again does nothing, so `wait` may be called more than once."""

    @property
    def ready(self) -> bool:
        return self.future.ready

    @property
    def failed(self) -> bool:
        return self.future.error is not None

    def wait(self) -> list[ops.Slice]:
        self.future.wait()
        for unpack in self.unpack_steps:
            unpack()
        return self.slices

    def expedite(self) -> None:
        self.reader.expedite(self.future)

    def cancel(self) -> None:
        self.future.cancel()

    def settle(self) -> bool:
        if not self.future.join():
            return False
        self.wait()
        return True


class FileWeightSource:
    """The `WeightSource` that reads from a checkpoint's files into the host's arena."""

    def __init__(self, reader: AsyncReader, backend: ops.CpuBackend, repack_buffer: Region) -> None:
        """Packed weights are rearranged through `repack_buffer` when they are waited for."""
        self.reader = reader
        self.backend = backend
        self._repack_buffer = repack_buffer

    def load(
        self,
        weights: Sequence[Weight],
        columns: Sequence[int],
        destination: int,
        priority: ReadPriority,
        key: CacheKey | None = None,
    ) -> PendingRead:
        layout = plan_weight_reads(weights)
        future = self.reader.read(layout, destination, priority)
        table_addresses = (destination + offset for offset in layout.offsets)  # each slice takes those of its tables
        spare_address = destination + layout.size  # the tables that unpacking adds follow what is read
        slices = []
        unpack_steps: list[Callable[[], None]] = []
        for weight, column in zip(weights, columns, strict=True):
            weight_slice = self.backend.slice(weight, table_addresses, column, spare_address)
            slices.append(weight_slice)
            if weight.needs_unpacking:
                unpack_steps.append(partial(self.backend.unpack, weight, weight_slice, self._repack_buffer))
                spare_address += weight.unpack_extra_bytes
        return PendingRead(self.reader, future, slices, unpack_steps)

    def load_cached(self, key: CacheKey, destination: int) -> None:
        """Returns None, since there is no cache between the files and the host."""

    def wait_idle(self) -> None:
        self.reader.wait_idle()


class QueuedChunk(NamedTuple):
    """A chunk that is being read, or has been."""

    chunk: WeightChunk
    pending: PendingWeights
    is_resident: bool
    """Whether it goes to its own address, and takes no space in the buffer."""


class PrefetchRing:
    """A first-in, first-out queue of the weight chunks that are being read, and the circular buffer that holds them."""

    def __init__(self, weight_source: WeightSource, region: Region, priority: ReadPriority) -> None:
        self.queue: deque[QueuedChunk] = deque()
        self._weight_source = weight_source
        self._allocator = RingAllocator(region)
        self._priority = priority

    def try_push(self, chunk: WeightChunk, *, resident_address: int | None = None, cacheable: bool = False) -> bool:
        """Starts to read a chunk, and queues it. Returns False if the buffer has no space for it yet.

        With a `resident_address`, the chunk is read to that address and takes no space in the buffer. A `cacheable`
        chunk will be wanted again, so the weight source may keep it.
        """
        address = self._allocator.allocate(chunk.footprint_bytes) if resident_address is None else resident_address
        if address is None:
            return False
        pending = self._weight_source.load_cached(chunk, address)
        if pending is None:
            key = chunk if cacheable else None
            pending = self._weight_source.load([chunk.weight], [chunk.column], address, self._priority, key)
        self.queue.append(QueuedChunk(chunk, pending, is_resident=resident_address is not None))
        return True

    def pop(self) -> None:
        """Drops the oldest chunk from the queue. Unless it was read to a resident address, that frees its space."""
        if not self.queue.popleft().is_resident:
            self._allocator.allocations.popleft()

    def truncate(self, length: int) -> None:
        """Drops all but the oldest `length` chunks, once nothing more is written to their memory."""
        for queued in islice(self.queue, length, None):
            queued.pending.cancel()
        while len(self.queue) > length:
            self.queue[-1].pending.settle()
            if not self.queue.pop().is_resident:
                self._allocator.allocations.pop()

    def stream(self, chunks: Iterable[WeightChunk]) -> Iterator[tuple[WeightChunk, ops.Slice]]:
        """Yields each chunk with its slice, while the later ones are read. The ring must be empty at the start.

        A slice is valid only until the next is taken.
        """
        upcoming = iter(chunks)
        unqueued = next(upcoming, None)
        while unqueued or self.queue:
            while unqueued and self.try_push(unqueued):
                unqueued = next(upcoming, None)
            chunk, pending, _ = self.queue[0]
            (weight_slice,) = pending.wait()
            yield chunk, weight_slice
            self.pop()

    def clear(self) -> None:
        """Waits for the reads in flight, and then empties the queue and the buffer."""
        self._weight_source.wait_idle()
        self.queue.clear()
        self._allocator.allocations.clear()
