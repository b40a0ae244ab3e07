"""The weight store, which carries out a `MemoryPlan`: it allocates the arena, divides it, and hands out the weights."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from tightfit import ops
from tightfit.kv.paged_cache import PagedKVCache
from tightfit.kv.recurrent_state import RecurrentStates
from tightfit.memory.embedding import EmbeddingTable
from tightfit.memory.expert_cache import ExpertCache, ExpertSource, ExpertStream
from tightfit.memory.host_cache import HostWeightSource
from tightfit.memory.layer_weights import StoredWeights
from tightfit.memory.planner import MemoryPlan
from tightfit.memory.row_reader import RowReader
from tightfit.memory.weight_chunks import WeightChunk, split_weights
from tightfit.memory.weight_map import WeightMap
from tightfit.memory.weight_source import FileWeightSource, WeightSource
from tightfit.memory.weight_streamer import WeightStreamer
from tightfit.platform.arena import Arena, BumpAllocator, Region
from tightfit.platform.async_reader import AsyncReader
from tightfit.platform.files import FileSet, ReadPriority

if TYPE_CHECKING:
    from tightfit.ops.gpu.triton_backend import TritonBackend

_REMEMBERED_BATCH_SIZES = 64


class _ArenaRegions(NamedTuple):
    """Where each part of a plan lies in the arena that the back end computes in."""

    scratch: Region
    slot_addresses: list[int]
    """Those of the spare expert slots, and then those of the working ones."""
    resident_weights: Region
    expert_ring: Region
    ring: Region
    staging: Region
    """On a GPU it is empty, because rows are staged on the host."""
    vectors: Region
    kv_pages: Region
    recurrent_state: Region


class WeightStore:
    """Owns all the memory of a range of layers: their weights, their KV cache and recurrent state, and the scratch.

    The arena is allocated once, at the size that the plan gives, and nothing large is allocated afterwards. That is why
    the budget holds. With a GPU there are two arenas: the back end computes in the GPU's, and the host's has the read
    buffers and the host cache.
    """

    backend: ops.Backend
    blocks: list[StoredWeights]
    """The weights of each layer, and then those of the head."""
    embedding: EmbeddingTable
    """Only the store of a model's first layers has one."""
    experts: ExpertSource
    kv: PagedKVCache
    states: RecurrentStates
    _streamer: WeightStreamer
    _regions: _ArenaRegions
    _scratch_end: int
    """Where the scratch ends, including what it has borrowed."""

    def __init__(self, weight_map: WeightMap, plan: MemoryPlan, shards: FileSet, device: ops.Device) -> None:
        """Allocates the arena and, unless weights stream, reads those that are resident."""
        self.plan = plan
        self.source = weight_map.formats.checkpoint.source
        self._weight_map = weight_map
        self._scratch_bytes = lru_cache(_REMEMBERED_BATCH_SIZES)(weight_map.scratch_bytes)
        self._batch_unfinished = False

        self._host_has_all_experts = plan.host is not None and plan.host.slots.count == weight_map.expert_count
        self.can_replay_decode = plan.is_resident(weight_map) and not (plan.is_remote and weight_map.experts)
        """Whether a decode step needs the host to fetch no weight and no page, so that it can be replayed."""
        self.prefetches_experts = plan.spare_slots > 0 and not plan.is_remote and not self._host_has_all_experts
        """Whether it is worth predicting experts for `ExpertSource.prefetch`."""

        self._host_arena = Arena(plan.host.arena_bytes if plan.host else plan.arena_bytes)
        self._cpu_backend = ops.CpuBackend(self._host_arena, device)
        self.backend = self._cpu_backend
        self.reader = AsyncReader(shards, self._host_arena)
        self._resources = ExitStack()
        try:
            self._build(device.gpu)
        except BaseException:
            self.close()
            raise

    @contextmanager
    def batch(self, tokens: int) -> Iterator[None]:
        """Provides the scratch for one batch, and borrows it from the weights that follow it if the batch is large.

        A batch may fail or be interrupted at any point. The next one then first forgets every read that was in flight.
        """
        recovering = self._batch_unfinished
        if recovering or self._streamer.failed:
            self._streamer.reset()
        if recovering:
            self.experts.reset()

        scratch = self._regions.scratch
        scratch_end = max(scratch.end, scratch.start + self._scratch_bytes(tokens))
        self._batch_unfinished = True
        if recovering or scratch_end != self._scratch_end:
            self._scratch_end = scratch_end
            self._streamer.lend(scratch_end)
            self.experts.lend(scratch_end)

        self.experts.begin_batch(tokens)
        self.backend.begin(Region(scratch.start, scratch_end))
        with self.backend.active():
            yield
        self._batch_unfinished = False

    def head_rows(self, ids: Sequence[int]) -> NDArray[np.float32]:
        """Returns the head's rows for some token ids, as [ids, hidden size]. Call it only between batches."""
        assert self._weight_map.head
        return self._row_reader.read_adapted_rows(self._weight_map.head, ids)

    def touch_pages(self) -> None:
        """Makes the scratch and the sequences' state resident now. Otherwise the system supplies them bit by bit."""
        if self.plan.host:  # they are on the GPU
            return
        regions = self._regions
        self._host_arena.touch(regions.scratch)
        self._host_arena.touch(Region(regions.kv_pages.start, regions.recurrent_state.end))

    def close(self) -> None:
        self._resources.close()
        self.reader.close()
        self._cpu_backend.close()
        self._host_arena.release()

    def _build(self, gpu: ops.Gpu | None) -> None:
        """Divides the arena, and creates the owner of each part."""
        plan = self.plan
        repack_buffer = self._host_arena.allocate((plan.host or plan).repack_bytes)
        file_source = FileWeightSource(self.reader, self._cpu_backend, repack_buffer)
        weight_source: WeightSource
        if gpu and plan.host:
            from tightfit.ops.gpu.discovery import open_backend  # imports torch

            gpu_backend = open_backend(gpu, plan.arena_bytes, self._cpu_backend)
            self.backend = gpu_backend
            self._resources.callback(gpu_backend.close)
            weight_source = HostWeightSource(
                self._weight_map, plan.host, self._host_arena, file_source, transfers=gpu_backend.transfers
            )
            self._regions = _divide_arena(plan, BumpAllocator(plan.arena_bytes))
            staging = self._host_arena.allocate(plan.host.staging_bytes)
        else:
            weight_source = file_source
            self._regions = _divide_arena(plan, self._host_arena)
            staging = self._regions.staging
        self._scratch_end = self._regions.scratch.end
        self._row_reader = RowReader(file_source, staging)

        self._build_state()
        self.experts = self._make_expert_source(weight_source)
        self._resources.callback(self.experts.close)
        self._build_blocks(weight_source)

        # Remote experts are fetched only when they are first used, even if there is a slot for each.
        has_slot_for_each = plan.expert_slots == self._weight_map.expert_count
        if isinstance(self.experts, ExpertCache) and has_slot_for_each and not plan.is_remote:
            self.experts.load_all()

    def _build_state(self) -> None:
        """Creates the KV cache and the pool of recurrent state."""
        self.kv = PagedKVCache(self.backend, self._regions.kv_pages, self.plan.kv)
        self._resources.callback(self.kv.close)
        spec = self._weight_map.needs.states
        self.states = RecurrentStates(
            self.backend,
            self._regions.recurrent_state,
            layers=spec.blocks_per_sequence(stateless=self.plan.kv.stateless),
            state_bytes=spec.bytes,
            sequences=self.plan.sequences,
        )

    def _make_expert_source(self, weight_source: WeightSource) -> ExpertSource:
        plan = self.plan
        slot_addresses = self._regions.slot_addresses
        if not slot_addresses:
            return ExpertStream(self._weight_map, weight_source, self._regions.expert_ring, plan.weight_chunk_bytes)
        if self._host_has_all_experts and not plan.is_remote and self.backend.captures_graphs:
            from tightfit.memory.offloaded_experts import OffloadedExperts  # imports torch

            self.can_replay_decode = not plan.ring_bytes  # the GPU fetches the experts that it misses by itself
            host_source = cast(HostWeightSource, weight_source)
            backend = cast("TritonBackend", self.backend)
            return OffloadedExperts(self._weight_map, host_source, backend, plan.slots, slot_addresses)
        return ExpertCache(self._weight_map, weight_source, plan.slots, slot_addresses)

    def _build_blocks(self, weight_source: WeightSource) -> None:
        """Splits the dense weights into chunks, and creates their streamer, the blocks' handles and the embedding."""
        plan = self.plan
        weight_map = self._weight_map
        block_chunks = [
            {name: split_weights(weights, plan.weight_chunk_bytes) for name, weights in linears.items()}
            for linears in weight_map.linears
        ]
        embedding_chunks: list[WeightChunk] = []
        if weight_map.embedding and plan.embedding_resident:
            embedding_chunks = split_weights([weight_map.embedding], plan.weight_chunk_bytes)

        in_order_of_use = list(embedding_chunks)
        for linears in block_chunks:
            for chunks in linears.values():
                in_order_of_use += chunks
        self._streamer = WeightStreamer(
            weight_source, in_order_of_use, resident=self._regions.resident_weights, ring=self._regions.ring
        )

        self.blocks = [
            StoredWeights(
                weight_map,
                index,
                chunks=block_chunks[index],
                vectors=vectors,
                streamer=self._streamer,
                expert_source=self.experts,
            )
            for index, vectors in enumerate(self._load_vectors())
        ]
        if weight_map.embedding:
            # A tied embedding finds its rows in the head's chunks, where those are resident.
            table_chunks = next(iter(block_chunks[-1].values())) if weight_map.tied else embedding_chunks
            self.embedding = EmbeddingTable(weight_map.embedding, table_chunks, self._row_reader)

        # If dense weights stream, the first batch reads the resident ones as it comes to them. Otherwise read them now.
        if not plan.ring_bytes:
            self._streamer.load(embedding_chunks)
            for block in self.blocks:
                block.load_resident()

    def _load_vectors(self) -> list[dict[str, ops.Activation]]:
        """Reads each block's norms and other small tensors into the arena, as float32."""
        values = self._row_reader.read_vectors(self._weight_map.all_vectors(), ReadPriority.AHEAD)
        address = self._regions.vectors.start
        blocks = []
        for stored_vectors in self._weight_map.vectors:
            vectors = {}
            for name, (weight, decode) in stored_vectors.items():
                vector = self.backend.activation_at(address, 1, weight.columns)
                ops.fill(vector, 0, decode(next(values)))
                vectors[name] = vector
                address = vector.end
            blocks.append(vectors)
        return blocks


def _divide_arena(plan: MemoryPlan, arena: BumpAllocator) -> _ArenaRegions:
    """Takes each part of a plan from an arena. What a long prompt may borrow comes directly after the scratch."""
    scratch = arena.allocate(plan.scratch_bytes)
    slot_sizes = plan.slots.sizes()
    spare_slots = [arena.allocate(size).start for size in slot_sizes[: plan.spare_slots]]
    resident_weights = arena.allocate(plan.resident_bytes)
    working_slots = [arena.allocate(size).start for size in slot_sizes[plan.spare_slots :]]
    return _ArenaRegions(
        scratch=scratch,
        slot_addresses=spare_slots + working_slots,
        resident_weights=resident_weights,
        expert_ring=arena.allocate(plan.expert_ring_bytes),
        ring=arena.allocate(plan.ring_bytes),
        staging=arena.allocate(plan.staging_bytes),
        vectors=arena.allocate(plan.vector_bytes),
        kv_pages=arena.allocate(plan.kv_heap_bytes),
        recurrent_state=arena.allocate(plan.sequences * plan.recurrent_state_bytes),
    )
