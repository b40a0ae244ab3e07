"""The host cache, which is the `WeightSource` of a GPU.

A weight is read into a page-locked transfer buffer on the host and unpacked there. If it will be wanted again and the
host cache has space, it is packed into the cache, from which one copy takes it to the GPU, now and every later time.
Otherwise it is copied to the GPU straight from the transfer buffer.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tightfit import ops
from tightfit.errors import TightfitError
from tightfit.formats.weight import Weight
from tightfit.memory.lfu_policy import DecayedCache
from tightfit.memory.plan import HostPlan
from tightfit.memory.weight_chunks import WeightChunk, footprint_bytes, plan_weight_reads
from tightfit.memory.weight_map import WeightMap
from tightfit.memory.weight_source import CacheKey, FileWeightSource, PendingRead
from tightfit.ops.gpu_layout import CopyRange, GpuWeightPack
from tightfit.platform.arena import Arena, Region, RingAllocator
from tightfit.platform.files import ReadPriority

if TYPE_CHECKING:  # this module imports torch, which a run on the CPU must not
    from tightfit.ops.gpu.transfers import HostTransfers, Transfer

_HALF_LIFE_TOKENS = 64


@dataclass(slots=True)
class HostCachedWeights:
    """A weight chunk or an expert in the host cache, laid out as it will be on the GPU."""

    key: CacheKey
    pack: GpuWeightPack
    address: int
    """In the host's arena."""
    last_copy: "Transfer | None" = None
    """The latest copy to the GPU, which must finish before this memory is reused."""


@dataclass(eq=False, slots=True)
class _Upload:
    """`PendingWeights` for the GPU. It has a `read` until it is sent, and after that a `copy` or an `error`.

    One that was cancelled before it was read whole has neither.
    """

    source: "HostWeightSource"
    pack: GpuWeightPack
    destination: int | None
    """Its address in the GPU's arena, or None if it is only to be cached on the host."""
    slices: list[ops.Slice]
    key: CacheKey | None = None
    read: PendingRead | None = None
    runs: Sequence[CopyRange] = ()
    """The copies that build the pack: (address in the transfer buffer, offset in the pack, bytes)."""
    copy: "Transfer | None" = None
    error: TightfitError | None = None

    @property
    def ready(self) -> bool:
        return self.read is None or self.read.ready

    @property
    def failed(self) -> bool:
        return self.read.failed if self.read else self.error is not None

    def wait(self) -> list[ops.Slice]:
        """Waits for the read and starts the copy. Only the GPU waits for the copy, and not the host."""
        self.source.send(self)
        if self.error:
            raise self.error
        assert self.copy
        self.copy.wait_on_gpu()
        return self.slices

    def expedite(self) -> None:
        if self.read:
            self.read.expedite()

    def cancel(self) -> None:
        if self.read:
            self.read.cancel()

    def settle(self) -> bool:
        self.source.send(self)
        if self.copy:
            self.copy.wait_on_gpu()
        return self.copy is not None


class HostWeightSource:
    """A `WeightSource` that brings weights to a GPU, and caches them in the host's memory on the way."""

    def __init__(
        self,
        weight_map: WeightMap,
        host: HostPlan,
        arena: Arena,
        file_source: FileWeightSource,
        transfers: "HostTransfers",
    ) -> None:
        """Takes the transfer buffer and both caches from the host's `arena`, and page-locks them."""
        self._file_source = file_source
        self._transfers = transfers
        self._host_memory = arena.bytes
        self._caches_resident_weights = host.caches_resident_weights

        transfer_region = arena.allocate(host.transfer_bytes)
        self._free_dense_region = arena.allocate(host.dense_bytes)
        expert_region = arena.allocate(host.slots.bytes)
        transfers.page_lock(self._host_memory, Region(transfer_region.start, expert_region.end))

        self._slot_addresses = host.slots.addresses(expert_region.start)
        self._first_slot: list[int] = []
        """By key: the first slot that is large enough for the expert."""
        for layer, first_slot in weight_map.first_fitting_slots(host.slots).items():
            self._first_slot += [first_slot] * weight_map.experts[layer].count

        self._transfer_buffer = RingAllocator(transfer_region)
        self._in_transfer_buffer: deque[_Upload] = deque()
        self._unsent: list[_Upload] = []

        self._chunks: dict[CacheKey, HostCachedWeights] = {}
        self._experts: dict[int, HostCachedWeights] = {}
        """By slot."""
        # This cache sees only the GPU's misses, and its time is counted in those. So an expert that stays on the GPU
        # fades from here, and the two caches come to hold different experts.
        half_life = _HALF_LIFE_TOKENS * max(1, weight_map.experts_per_token)
        self._policy = DecayedCache(np.zeros(weight_map.expert_count), slots=host.slots.count, half_life=half_life)

    def load_cached(self, key: CacheKey, destination: int) -> _Upload | None:
        """Starts to copy cached weights to the GPU. Returns None if they are not cached."""
        cached = self._chunks.get(key) if isinstance(key, WeightChunk) else self._use_expert(key)
        if cached is None or cached.key != key:
            return None
        slices = cached.pack.slices(destination)
        return _Upload(self, cached.pack, destination, slices, copy=self._copy_to_gpu(cached, destination))

    def load(
        self,
        weights: Sequence[Weight],
        columns: Sequence[int],
        destination: int | None,
        priority: ReadPriority,
        key: CacheKey | None,
    ) -> _Upload:
        """Starts to read weights into the transfer buffer. `send` takes them on from there."""
        address = self._reserve_transfer_space(footprint_bytes(weights))
        layout = plan_weight_reads(weights)
        table_addresses = (address + offset for offset in layout.offsets)
        pack, runs = GpuWeightPack.of(weights, columns, table_addresses, address + layout.size)
        read = self._file_source.load(weights, columns, address, priority)
        upload = _Upload(self, pack, destination, pack.slices(destination or 0), key=key, read=read, runs=runs)
        self._unsent.append(upload)
        self._in_transfer_buffer.append(upload)
        return upload

    def cache_all_experts(self, experts: Iterable[tuple[Sequence[Weight], Sequence[int]]]) -> list[HostCachedWeights]:
        """Reads every expert, given as its weights and their columns, into the host cache, which must hold them all."""
        gpu_destination = None
        uploads = [
            self.load(weights, columns, gpu_destination, ReadPriority.NOW, key)
            for key, (weights, columns) in enumerate(experts)
        ]
        for upload in uploads:
            self.send(upload)
            if upload.error:
                raise upload.error
        return [self._experts[self._policy.slot_of[key]] for key in range(len(uploads))]

    def send(self, needed: _Upload | None) -> None:
        """Starts the copy of every upload whose read has finished, and of `needed` after waiting for its read.

        A read that failed leaves its error in its upload, to be raised if that upload is waited for.
        """
        sendable = [upload for upload in self._unsent if upload is needed or upload.ready]
        for upload in sendable:
            try:
                self._send_one(upload)
            except TightfitError as error:
                upload.error = error
            upload.read = None
            self._unsent.remove(upload)

    def wait_idle(self) -> None:
        """Waits for every read and every copy, and empties the transfer buffer."""
        self._file_source.wait_idle()
        self.send(needed=None)
        self._transfers.drain()
        self._in_transfer_buffer.clear()
        self._transfer_buffer.allocations.clear()

    def _reserve_transfer_space(self, size_bytes: int) -> int:
        """Returns an address in the transfer buffer, after finishing as many of the oldest uploads as that takes."""
        while (address := self._transfer_buffer.allocate(size_bytes)) is None:
            oldest = self._in_transfer_buffer[0]
            self.send(oldest)
            if oldest.copy:
                oldest.copy.wait_on_host()
            self._in_transfer_buffer.popleft()
            self._transfer_buffer.allocations.popleft()
        return address

    def _send_one(self, upload: _Upload) -> None:
        if upload.read:
            if upload.read.future.is_cancelled and not upload.read.settle():
                return
            host_slices = upload.read.wait()
            for layout, host_slice in zip(upload.pack.layouts, host_slices, strict=False):
                layout.reordered = host_slice.reordered  # which is known only once the weight is unpacked

        cached = None
        if isinstance(upload.key, WeightChunk):
            cached = self._cache_chunk(upload.key, upload)
        elif upload.key is not None:
            cached = self._cache_expert(upload.key, upload)

        if upload.destination is None:
            return
        if cached:
            upload.copy = self._copy_to_gpu(cached, upload.destination)
        else:
            runs = [(source, upload.destination + offset, size_bytes) for source, offset, size_bytes in upload.runs]
            upload.copy = self._transfers.upload(runs)

    def _copy_to_gpu(self, cached: HostCachedWeights, destination: int) -> "Transfer":
        cached.last_copy = self._transfers.upload([(cached.address, destination, cached.pack.size)])
        return cached.last_copy

    def _use_expert(self, key: int) -> HostCachedWeights | None:
        """Counts a use of an expert, and returns what its slot holds, if it has a slot."""
        self._policy.advance(time=1)
        self._policy.use(key, amount=1)
        slot = self._policy.slot_of.get(key)
        if slot is None:
            return None
        self._policy.release(key)
        return self._experts.get(slot)

    def _cache_chunk(self, chunk: WeightChunk, upload: _Upload) -> HostCachedWeights | None:
        """Caches a dense chunk if there is space. Chunks are used in a cycle, so the first to come stay for good."""
        free = self._free_dense_region
        is_resident_on_gpu = chunk.address is not None
        if upload.pack.size > free.size or (is_resident_on_gpu and not self._caches_resident_weights):
            return None
        self._free_dense_region = Region(free.start + upload.pack.size, free.end)
        self._chunks[chunk] = self._write_pack(chunk, upload, free.start)
        return self._chunks[chunk]

    def _cache_expert(self, key: int, upload: _Upload) -> HostCachedWeights | None:
        """Caches an expert that is not cached yet. It evicts by decayed use count, as the GPU's cache does."""
        if not self._slot_addresses or key in self._policy.slot_of:
            return None
        slot = self._policy.claim(key, self._first_slot[key])
        if slot is None:
            return None
        self._policy.release(key)
        evicted = self._experts.pop(slot, None)
        if evicted and evicted.last_copy:
            evicted.last_copy.wait_on_host()
        self._experts[slot] = self._write_pack(key, upload, self._slot_addresses[slot])
        return self._experts[slot]

    def _write_pack(self, key: CacheKey, upload: _Upload, address: int) -> HostCachedWeights:
        """Builds an upload's pack at `address`, from its tables in the transfer buffer."""
        memory = self._host_memory
        for source, offset, size_bytes in upload.runs:
            target = address + offset
            memory[target : target + size_bytes] = memory[source : source + size_bytes]
        return HostCachedWeights(key, upload.pack, address)
