"""Carries out a plan: divides the arena, and hands each block its weights."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import TYPE_CHECKING, cast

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
from tightfit.memory.weight_chunks import cut
from tightfit.memory.weight_map import WeightMap
from tightfit.memory.weight_source import FileWeightSource, WeightSource
from tightfit.memory.weight_streamer import WeightStreamer
from tightfit.platform.arena import Arena, BumpAllocator, Region
from tightfit.platform.async_reader import AsyncReader
from tightfit.platform.files import FileSet, ReadPriority

if TYPE_CHECKING:
    from tightfit.ops.gpu.triton_backend import TritonBackend


class WeightStore:
    backend: ops.Backend
    experts: ExpertSource
    _dense: WeightStreamer
    _limit: int
    """Where the scratch ends, with all that has been lent to it."""

    def __init__(self, weight_map: WeightMap, plan: MemoryPlan, shards: FileSet, device: ops.Device) -> None:
        self.plan, self.source = plan, weight_map.formats.checkpoint.source
        self._arena = Arena(plan.host.arena if plan.host else plan.arena)
        self.backend = self._host = ops.CpuBackend(self._arena, device)
        self.reader = AsyncReader(shards, self._arena)
        self._scratch_bytes = lru_cache(64)(weight_map.scratch_bytes)
        self._interrupted, self._closing = False, ExitStack()
        self.is_settled = plan.is_resident(weight_map) and not (plan.is_remote and weight_map.experts)
        """Whether a decode step needs the host to bring no weight or page, so that it can be replayed."""
        self.prefetches_experts = (
            plan.spare_slots > 0
            and not plan.is_remote
            and not (plan.host and plan.host.slots == weight_map.expert_count)
        )
        """Whether it is of use to `expect` experts."""
        try:
            self._furnish(weight_map, device.gpu)
        except BaseException:
            self.close()
            raise

    @contextmanager
    def batch(self, tokens: int) -> Iterator[None]:
        """Makes room for a batch's activations. If the last batch did not finish, its reads are forgotten first."""
        if self._interrupted or self._dense.failed:
            self._dense.restart()
        if self._interrupted:
            self.experts.reset()
        limit = max(self._scratch.end, self._scratch.start + self._scratch_bytes(tokens))
        lend = self._interrupted or limit != self._limit
        self._interrupted, self._limit = True, limit
        if lend:
            self._dense.lend(limit)
            self.experts.lend(limit)
        self.experts.begin_batch(tokens)
        self.backend.begin(Region(self._scratch.start, limit))
        with self.backend.active():
            yield
        self._interrupted = False

    def head_rows(self, ids: Sequence[int]) -> NDArray[np.float32]:
        """[ids, width], between batches."""
        assert self._head
        return self._rows.adapted(self._head, ids)

    def touch_pages(self) -> None:
        """Takes from the system now what would otherwise be taken bit by bit: the scratch, and the sequences' state."""
        for region in () if self.plan.host else (self._scratch, self._kept):
            self._arena.touch(region)

    def close(self) -> None:
        self._closing.close()
        self.reader.close()
        self._host.close()
        self._arena.release()

    def _furnish(self, weight_map: WeightMap, gpu: ops.Gpu | None) -> None:
        plan, take, needs = self.plan, self._arena.take, weight_map.needs
        loader = FileWeightSource(self.reader, self._host, take(plan.host.workshop if plan.host else plan.repack_bytes))
        weight_source: WeightSource = loader
        if gpu and plan.host:
            from tightfit.ops.gpu.discovery import open_backend

            self.backend = on_gpu = open_backend(gpu, plan.arena, self._host)
            self._closing.callback(on_gpu.close)
            weight_source, take = (
                HostWeightSource(weight_map, plan.host, self._arena, loader, on_gpu.link),
                BumpAllocator(plan.arena).take,
            )
        self._scratch = take(plan.scratch)
        self._limit = self._scratch.end
        slots = [take(plan.slot_bytes).start for _ in range(plan.spare_slots)]
        pinned = take(plan.resident_bytes)
        slots += [take(plan.slot_bytes).start for _ in range(plan.working_slots)]
        self.experts = self._expert_source(weight_map, weight_source, slots, take(plan.expert_ring))
        self._closing.callback(self.experts.close)
        linears = [
            {name: cut(parts, plan.piece_bytes) for name, parts in block.items()} for block in weight_map.linears
        ]
        table = (
            cut([weight_map.embedding], plan.piece_bytes) if weight_map.embedding and plan.embedding_resident else []
        )
        cycle = table + [piece for block in linears for pieces in block.values() for piece in pieces]
        self._dense = WeightStreamer(weight_source, cycle, pinned, take(plan.ring_bytes))

        self._head, self._rows = weight_map.head, RowReader(loader, self._arena.take((plan.host or plan).staging))
        vectors = _read_vectors(weight_map, self._rows, self.backend, take(plan.vectors))
        pages, states = take(plan.kv.bytes), take(plan.sequences * plan.state)
        self._kept = Region(pages.start, states.end)
        self.kv = PagedKVCache(self.backend, pages, plan.kv)
        self._closing.callback(self.kv.close)
        blocks = needs.states.blocks(plan.kv.stateless)
        self.states = RecurrentStates(self.backend, states, blocks, needs.states.bytes, plan.sequences)
        self.blocks = [
            StoredWeights(weight_map, index, linears[index], vectors[index], self._dense, self.experts)
            for index in range(len(needs.blocks))
        ]
        if weight_map.embedding:
            pieces = next(iter(linears[-1].values())) if weight_map.tied else table
            self.embedding = EmbeddingTable(weight_map.embedding, pieces, self._rows)

        # What streams is read by the first batch, in passing. The rest is read now, but for remote experts.
        if not plan.ring_bytes:
            list(self._dense.parts(table))
            for block in self.blocks:
                block.keep()
        if (
            isinstance(self.experts, ExpertCache)
            and plan.expert_slots == weight_map.expert_count
            and not plan.is_remote
        ):
            self.experts.fill()

    def _expert_source(
        self, weight_map: WeightMap, weight_source: WeightSource, slots: list[int], ring: Region
    ) -> ExpertSource:
        plan = self.plan
        if not slots:
            return ExpertStream(weight_map, weight_source, ring, plan.piece_bytes)
        all_on_host = plan.host and plan.host.slots == weight_map.expert_count and not plan.is_remote
        if all_on_host and self.backend.captures_graphs:
            from tightfit.memory.offloaded_experts import OffloadedExperts

            self.is_settled = not plan.ring_bytes
            return OffloadedExperts(
                weight_map, cast(HostWeightSource, weight_source), cast("TritonBackend", self.backend), slots
            )
        return ExpertCache(weight_map, weight_source, slots)


def _read_vectors(
    weight_map: WeightMap, reader: RowReader, backend: ops.Backend, home: Region
) -> list[dict[str, ops.Activation]]:
    """Norms and the like, widened to float32."""
    rows = reader.whole(weight_map.all_vectors(), ReadPriority.AHEAD)
    blocks: list[dict[str, ops.Activation]] = []
    top = home.start
    for block in weight_map.vectors:
        blocks.append({})
        for name, (weight, addend) in block.items():
            vector = blocks[-1][name] = backend.place(top, 1, weight.columns)
            ops.fill(vector, 0, next(rows) + np.float32(addend))
            top = vector.end
    return blocks
