"""The weight streamer, which keeps as many dense weights resident as fit, and prefetches the rest through a ring.

Every token uses every dense weight, in the same order. So the streamer always knows what comes next, and it keeps the
ring full while the arithmetic runs. After the last chunk it goes on with the first, for the next batch.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain

from tightfit import ops
from tightfit.errors import TightfitError
from tightfit.memory.weight_chunks import WeightChunk
from tightfit.memory.weight_source import PrefetchRing, WeightSource
from tightfit.platform.arena import Region
from tightfit.platform.files import ReadPriority

_GOLDEN_RATIO = (1 + 5**0.5) / 2


class WeightStreamer:
    """Supplies the chunks of the dense weights, in the cycle of their use.

    A resident chunk is read like any other the first time, but to its own address and not into the ring. While that
    address is lent, the chunk streams.

    The ring is at the top of the region, where lending never breaks up its huge pages. If all the chunks fit, it takes
    no memory of its own: it displaces the highest of them for as long as any are lent.
    """

    def __init__(
        self, weight_source: WeightSource, chunks: Sequence[WeightChunk], *, region: Region, ring_bytes: int
    ) -> None:
        """`chunks` are in the order of their use. Those that are chosen to be resident get an address in `region`."""
        all_fit = sum(chunk.footprint_bytes for chunk in chunks) <= region.size
        self._ring_start = max(region.start, region.end - ring_bytes)
        self._addresses = _assign_addresses(chunks, region if all_fit else Region(region.start, self._ring_start))
        self._ring_displaces_chunks = all_fit
        self._chunks = chunks
        self._region = region
        self._indices = {chunk: index for index, chunk in enumerate(chunks)}
        self._ring = PrefetchRing(weight_source, Region(self._ring_start, region.end), ReadPriority.AHEAD)
        self._next_index = 0
        """The next chunk to prefetch."""
        self._loaded_linears: dict[WeightChunk, ops.Parts] = {}
        """By their first chunks."""
        self._lent_chunks = 0
        self._resident_region = region
        """A chunk keeps its address only if it lies wholly in here."""

    @property
    def streams(self) -> bool:
        """Whether any chunk has no memory of its own at the moment."""
        return self._lent_chunks != 0 or len(self._addresses) < len(self._chunks)

    def linear_parts(self, chunks: Sequence[WeightChunk]) -> ops.Parts:
        """Returns the `parts` of a linear. Once all its chunks are loaded they are one part, which is remembered."""
        if parts := self._loaded_linears.get(chunks[0]):
            return parts
        if all(chunk.loaded for chunk in chunks):
            self._loaded_linears[chunks[0]] = list(self.parts(chunks))
        return self.parts(chunks)

    def parts(self, chunks: Sequence[WeightChunk]) -> Iterator[list[list[ops.Slice]]]:
        """Yields the slices of a linear's chunks, in parts that are each one matmul.

        Consecutive chunks that are already loaded make one part. A streamed chunk is a part of its own, and is valid
        only until the next part is taken.
        """
        loaded_run: list[ops.Slice] = []
        for chunk in chunks:
            if chunk.loaded is None:
                self._seek(chunk)
                if loaded_run:  # multiply by these while the read finishes
                    yield [loaded_run]
                    loaded_run = []
                _, pending, is_resident = self._ring.queue[0]
                (weight_slice,) = pending.wait()
                if is_resident:
                    chunk.loaded = weight_slice
                else:
                    yield [[weight_slice]]
                self._ring.pop()
                self._prefetch()
            if chunk.loaded is not None:
                loaded_run.append(chunk.loaded)
        if loaded_run:
            yield [loaded_run]

    def load_resident(self) -> None:
        """Reads the chunks that are resident now, rather than at their first use."""
        for _ in self.parts([chunk for chunk in self._chunks if self._resident_address(chunk) is not None]):
            pass

    def lend(self, limit: int) -> None:
        """Gives up the arena below the address `limit`. The chunks there stream until a later call lowers it."""
        lent_chunks = bisect_left(self._addresses, limit)
        if lent_chunks == self._lent_chunks:
            return
        if self._ring_displaces_chunks and 0 in (lent_chunks, self._lent_chunks):  # the ring's memory changes hands
            self.reset()
        self._lent_chunks = -1  # so that the next call starts over, if this one is interrupted
        self._loaded_linears = {}
        self._resident_region = Region(limit, self._ring_start) if lent_chunks else self._region
        for chunk in self._chunks:
            if self._resident_address(chunk) is None:
                chunk.loaded = None
        self._truncate_queue()
        self._lent_chunks = lent_chunks

    @property
    def failed(self) -> bool:
        """Whether a prefetch in the queue has failed, which may have happened long ago, while the model was idle."""
        return any(queued.pending.failed for queued in self._ring.queue)

    def reset(self) -> None:
        """Forgets what was prefetched, except for the resident chunks that have arrived intact."""
        queued = list(self._ring.queue)
        self._ring.clear()
        for chunk, pending, is_resident in queued:
            if is_resident and self._resident_address(chunk) is not None:
                with suppress(TightfitError):  # it will be read again when it is needed, and can fail then
                    (chunk.loaded,) = pending.wait()

    def _truncate_queue(self) -> None:
        """Cuts the queue where lending has made it wrong: at a chunk that it now lacks, or that goes to lent memory.

        The size of batches and the KV cache move the limit all the time, and mostly by chunks that are far off.
        """
        queue = self._ring.queue
        if not queue:
            return
        first_index = self._indices[queue[0].chunk]
        in_order = chain(self._chunks[first_index:], self._chunks[:first_index])
        for length, chunk in enumerate(chunk for chunk in in_order if chunk.loaded is None):
            is_queued = length < len(queue) and queue[length].chunk is chunk
            if not is_queued or (queue[length].is_resident and self._resident_address(chunk) is None):
                self._ring.truncate(length)
                self._next_index = self._indices[chunk]
                return

    def _resident_address(self, chunk: WeightChunk) -> int | None:
        """Returns a chunk's own address, or None if it has none or if that is lent."""
        start, end = self._resident_region
        if chunk.address is None or not start <= chunk.address <= end - chunk.footprint_bytes:
            return None
        return chunk.address

    def _seek(self, chunk: WeightChunk) -> None:
        """Makes a chunk the first in the queue. It already is, unless the cycle skipped something, such as the head."""
        queue = self._ring.queue
        if not queue or queue[0].chunk is not chunk:
            self.reset()
            chunk.loaded = None
            self._next_index = self._indices[chunk]
            self._prefetch()

    def _prefetch(self) -> None:
        """Queues the next chunks that are not loaded, until the ring is full or the queue spans the whole cycle."""
        queue = self._ring.queue
        for _ in range(len(self._chunks)):
            chunk = self._chunks[self._next_index]
            if queue and queue[0].chunk is chunk:  # the cycle has come round to the first in the queue
                return
            if chunk.loaded is None:
                address = self._resident_address(chunk)
                if not self._ring.try_push(chunk, resident_address=address, cacheable=True):
                    return
            self._next_index = (self._next_index + 1) % len(self._chunks)


def _assign_addresses(chunks: Sequence[WeightChunk], region: Region) -> list[int]:
    """Makes as many chunks resident as fit in `region`, spread evenly over the cycle. Returns their rising addresses.

    With an even spread, the disk reads the streamed chunks while the resident ones between them are multiplied. If the
    resident ones all came first, the disk would be idle during those, and the arithmetic idle during the rest.

    The lowest addresses are lent first, and the highest may go to the ring, so those must be spread evenly too, however
    many they are. The fractions of the golden ratio's multiples give such an order.
    """
    total_bytes = sum(chunk.footprint_bytes for chunk in chunks)
    seen_bytes = 0
    resident_bytes = 0
    resident: list[WeightChunk] = []
    for chunk in chunks:
        seen_bytes += chunk.footprint_bytes
        if resident_bytes + chunk.footprint_bytes <= region.size * seen_bytes // total_bytes:
            resident.append(chunk)
            resident_bytes += chunk.footprint_bytes

    addresses = []
    address = region.start
    for index in sorted(range(len(resident)), key=lambda index: index * _GOLDEN_RATIO % 1):
        resident[index].address = address
        addresses.append(address)
        address += resident[index].footprint_bytes
    return addresses
