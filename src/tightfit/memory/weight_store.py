"""The weight store, which carries out a `MemoryPlan`: it allocates the arena, divides it, and hands out the weights."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from tightfit import ops
from tightfit.kv.paged_cache import PagedKVCache
from tightfit.kv.recurrent_state import RecurrentStates, Segments
from tightfit.memory.elastic_region import ElasticRegion
from tightfit.memory.embedding import EmbeddingTable
from tightfit.memory.expert_cache import ExpertCache, ExpertSource, ExpertStream
from tightfit.memory.hole import ArenaHole
from tightfit.memory.host_cache import HostWeightSource
from tightfit.memory.layer_weights import StoredWeights
from tightfit.memory.loans import Loan, MemoryLoans
from tightfit.memory.plan import MemoryPlan
from tightfit.memory.resident_weights import ResidentWeights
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

    kv_heap: Region
    """As far as it may grow, and so over the parts that follow."""
    scratch: Region
    lowest_weight: int
    """The lowest address that a weight may have."""
    embedding: Region
    slot_addresses: list[int]
    """Those of the spare expert slots, and then those of the working ones."""
    dense_weights: Region
    """With their ring."""
    expert_ring: Region
    staging: Region
    """On a GPU it is empty, because rows are staged on the host."""
    vectors: Region
    recurrent_state: Region


class WeightStore:
    """Owns all the memory of a range of layers: their weights, their KV cache and recurrent state, and the scratch.

    The arena is allocated once, at the size that the plan gives, and nothing large is allocated afterwards. That is why
    the budget holds. With a GPU there are two arenas: the back end computes in the GPU's, and the host's has the read
    buffers and the host cache.

    One thread at a time runs batches. Any other may borrow from `loans`, which moves the weights' boundary in between.
    """

    backend: ops.Backend
    blocks: list[StoredWeights]
    """The weights of each layer, and then those of the head."""
    embedding: EmbeddingTable
    """Only the store of a model's first layers has one."""
    experts: ExpertSource
    kv: PagedKVCache
    states: RecurrentStates
    _weights: ResidentWeights
    _regions: _ArenaRegions

    def __init__(
        self,
        weight_map: WeightMap,
        plan: MemoryPlan,
        shards: FileSet,
        device: ops.Device,
        *,
        loans: MemoryLoans | None = None,
        debt: Loan | None = None,
        withheld_bytes: int = 0,
    ) -> None:
        """Allocates the arena and, unless weights stream, reads those that are resident. See `ArenaHole` for `debt`.

        `withheld_bytes` is a part of the plan's overhead that dense weights which stream may have at times. The store
        begins as if `withhold` had been called with it.
        """
        if withheld_bytes:
            assert plan.is_elastic and plan.ring_bytes
            plan = replace(
                plan, dense_bytes=plan.dense_bytes + withheld_bytes, overhead_bytes=plan.overhead_bytes - withheld_bytes
            )
        self.plan = plan
        self.source = weight_map.formats.checkpoint.source
        self._weight_map = weight_map
        self._scratch_bytes = lru_cache(_REMEMBERED_BATCH_SIZES)(weight_map.scratch_bytes)
        self._loans = loans or MemoryLoans(plan.loanable_bytes)
        self._elastic: ElasticRegion | None = None
        self.lock = threading.RLock()
        """Hold it to use `kv` outside a batch, since a borrower may make pages spill."""
        self._turnstile = threading.Lock()  # a borrower holds it while it waits, so the next batch cannot overtake
        self._needs_recovery = False
        self._host_has_all_experts = plan.host is not None and plan.host.slots.count == weight_map.expert_count

        self._host_arena = Arena(plan.host.arena_bytes if plan.host else plan.arena_bytes)
        self._cpu_backend = ops.CpuBackend(self._host_arena, device)
        self.backend = self._cpu_backend
        self.reader = AsyncReader(shards, self._host_arena, extra_threads=plan.extra_read_threads)
        self._resources = ExitStack()
        try:
            with self.lock:
                self._build(device.gpu)
                if plan.is_elastic:
                    self._open_elastic_region(debt, withheld_bytes)
                self._weights.load()
        except BaseException:
            self.close()
            raise

    @property
    def layout_version(self) -> int:
        """It rises when resident weights are lent or read back, or a loan moves the scratch. That ends a graph."""
        return self._weights.version + (self._elastic.version if self._elastic else 0)

    @property
    def can_replay_decode(self) -> bool:
        """Whether a decode step now needs the host to fetch no weight, so that it can be replayed."""
        return not self._weights.dense_needs_host and not self._weights.experts_need_host

    @property
    def prefetches_experts(self) -> bool:
        """Whether it is worth predicting experts for `ExpertSource.prefetch` now."""
        if not self._weights.experts_need_host or self.plan.is_remote or self._host_has_all_experts:
            return False
        spare_slots = self.plan.spare_slots
        return spare_slots > 0 and self._regions.slot_addresses[spare_slots - 1] >= self._weights.lent_below

    @contextmanager
    def batch(self, tokens: int) -> Iterator[None]:
        """Gives one batch the use of the store. It must call `make_room` before it computes."""
        with self._turnstile:
            pass
        with self.lock, self._changing(), self.backend.active():
            self._weights.begin_batch(tokens)
            yield

    def make_room(self, tokens: int, segments: Segments | None) -> None:
        """Provides a batch's KV pages and its scratch, from the memory of weights if need be, and takes back the rest.

        `segments` is None for a step that goes on in the same pages as the last one.
        """
        if self._elastic:
            scratch_start = self._elastic.place_batch(tokens, segments)
        else:
            if segments is not None:
                self.kv.reserve(segments)
            scratch_start = self._regions.scratch.start
            self._weights.lend(scratch_start + self._scratch_bytes(tokens))
        self._weights.load()
        self.backend.begin(Region(scratch_start, scratch_start + self._scratch_bytes(tokens)))

    def withhold(self, size: int) -> None:
        """Gives `size` bytes of the weights' memory back to the system, until the next call. Call it between batches.

        This is how two models take turns with the same memory. Weights that all fit again are read now.
        """
        assert self._elastic
        with self.lock, self._changing():
            self._elastic.withhold(size)
            self._weights.load()

    def head_rows(self, ids: Sequence[int]) -> NDArray[np.float32]:
        """Returns the head's rows for some token ids, as [ids, hidden size]. Call it only between batches."""
        assert self._weight_map.head
        with self.lock:
            return self._row_reader.read_adapted_rows(self._weight_map.head, ids)

    def close(self) -> None:
        with self.lock:
            self._resources.close()
            self.reader.close()
            self._cpu_backend.close()
            self._host_arena.release()

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Surrounds work that may fail or be interrupted at any point. The next such work then first recovers."""
        if self._needs_recovery:
            self._weights.recover()
        self._needs_recovery = True
        yield
        self._needs_recovery = False

    def _pay_for_loans(self) -> None:
        """Makes the hole large enough for the loans. It runs on a borrower's thread, as soon as no batch does."""
        with self._turnstile, self.lock:
            if self._elastic:
                with self._changing():
                    self._elastic.place_loans()

    # Construction

    def _build(self, gpu: ops.Gpu | None) -> None:
        """Divides the arena, and creates the owner of each part."""
        plan = self.plan
        self._regions = _divide_arena(plan, BumpAllocator(plan.arena_bytes) if plan.host else self._host_arena)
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
            staging = self._host_arena.allocate(plan.host.staging_bytes)
        else:
            weight_source = file_source
            staging = self._regions.staging
        self._row_reader = RowReader(file_source, staging)

        self._build_state()
        self.experts = self._make_expert_source(weight_source)
        self._resources.callback(self.experts.close)
        self._build_blocks(weight_source)

    def _open_elastic_region(self, debt: Loan | None, withheld_bytes: int) -> None:
        hole = ArenaHole(
            self._host_arena, self._loans, self._weights, loanable_bytes=self.plan.loanable_bytes, debt=debt
        )
        self._elastic = ElasticRegion(self.plan, self._host_arena, self.kv, hole, self._scratch_bytes)
        self._resources.callback(self._close_elastic_region)
        self._loans.attach(self._pay_for_loans)
        self._elastic.withhold(withheld_bytes)

    def _close_elastic_region(self) -> None:
        self._elastic = None
        self._loans.detach()

    @property
    def _gpu_fetches_experts(self) -> bool:
        """Whether the GPU takes the experts that it misses from the host's memory by itself."""
        can_fetch = self._host_has_all_experts and not self.plan.is_remote and self.backend.captures_graphs
        return can_fetch and self.plan.expert_slots > 0

    def _build_state(self) -> None:
        """Creates the KV cache and the pool of recurrent state."""
        self.kv = PagedKVCache(self.backend, self._regions.kv_heap, self.plan.kv)
        self._resources.callback(self.kv.close)
        self.states = RecurrentStates(
            self.backend,
            self._regions.recurrent_state,
            self._weight_map.needs.recurrent_bytes,
            sequences=self.plan.sequences,
            stateless=self.plan.kv.stateless,
        )

    def _make_expert_source(self, weight_source: WeightSource) -> ExpertSource:
        plan = self.plan
        slot_addresses = self._regions.slot_addresses
        if not slot_addresses:
            return ExpertStream(self._weight_map, weight_source, self._regions.expert_ring, plan.weight_chunk_bytes)
        if self._gpu_fetches_experts:
            from tightfit.memory.offloaded_experts import OffloadedExperts  # imports torch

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
        if weight_map.embedding and plan.embedding_bytes:
            embedding_chunks = split_weights([weight_map.embedding], plan.weight_chunk_bytes)

        embedding_streamer = WeightStreamer(
            weight_source, embedding_chunks, region=self._regions.embedding, ring_bytes=0
        )
        in_order_of_use = [chunk for linears in block_chunks for chunks in linears.values() for chunk in chunks]
        streamer = WeightStreamer(
            weight_source, in_order_of_use, region=self._regions.dense_weights, ring_bytes=plan.lending_ring_bytes
        )

        self.blocks = [
            StoredWeights(
                weight_map,
                index,
                chunks=block_chunks[index],
                vectors=vectors,
                streamer=streamer,
                expert_source=self.experts,
            )
            for index, vectors in enumerate(self._load_vectors())
        ]
        self._weights = ResidentWeights(
            start=self._regions.lowest_weight,
            embedding=embedding_streamer,
            experts=self.experts,
            dense=streamer,
            blocks=self.blocks,
            experts_need_host=bool(weight_map.experts) and not self._gpu_fetches_experts,
            # Remote experts are fetched only when they are first used, even if there is a slot for each.
            loads_all_experts=plan.expert_slots == weight_map.expert_count and not plan.is_remote,
        )
        if weight_map.embedding:
            # A tied embedding finds its rows in the head's chunks, where those are resident.
            table_chunks = next(iter(block_chunks[-1].values())) if weight_map.tied else embedding_chunks
            self.embedding = EmbeddingTable(weight_map.embedding, table_chunks, self._row_reader, weight_map.tables)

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
    """Takes each part of a plan from an arena, in the order in which they are lent."""
    heap_start = arena.allocate(plan.heap_bytes).start
    scratch = arena.allocate(plan.scratch_bytes)
    arena.allocate(plan.spare_bytes)
    embedding = arena.allocate(plan.embedding_bytes)
    slot_sizes = plan.slots.sizes()
    spare_slots = [arena.allocate(size).start for size in slot_sizes[: plan.spare_slots]]
    dense_weights = arena.allocate(plan.ring_bytes + plan.dense_bytes)
    lowest_weight = embedding.start
    if plan.is_elastic and plan.ring_bytes:
        # The dense weights lack memory, so they also get that of the heap and the scratch, until it is needed.
        lowest_weight = heap_start
        dense_weights = Region(heap_start, dense_weights.end)
    working_slots = [arena.allocate(size).start for size in slot_sizes[plan.spare_slots :]]
    return _ArenaRegions(
        kv_heap=Region(heap_start, heap_start + plan.max_heap_bytes),
        scratch=scratch,
        lowest_weight=lowest_weight,
        embedding=embedding,
        slot_addresses=spare_slots + working_slots,
        dense_weights=dense_weights,
        expert_ring=arena.allocate(plan.expert_ring_bytes),
        staging=arena.allocate(plan.staging_bytes),
        vectors=arena.allocate(plan.vector_bytes),
        recurrent_state=arena.allocate(plan.sequences * plan.recurrent_state_bytes),
    )
