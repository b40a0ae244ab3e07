"""Carries out a plan: divides the arena, and hands each block its weights."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import TYPE_CHECKING, cast

import numpy as np
from numpy.typing import NDArray

from tightfit import ops
from tightfit.base.arena import Arena, Region, Space
from tightfit.base.files import Files, Priority
from tightfit.base.reads import Reader
from tightfit.kv.pages import PagedCache
from tightfit.kv.states import RecurrentStates
from tightfit.memory.catalog import Catalog
from tightfit.memory.dense import DenseStream
from tightfit.memory.embedding import EmbeddingTable
from tightfit.memory.experts import ExpertCache, ExpertSource, ExpertStream
from tightfit.memory.loader import Loader, Supply
from tightfit.memory.pieces import cut
from tightfit.memory.plan import Plan
from tightfit.memory.rows import RowReader
from tightfit.memory.tiers import Tiers
from tightfit.memory.weights import StoredWeights

if TYPE_CHECKING:
    from tightfit.ops.gpu.fused import TritonBackend


class Store:
    backend: ops.Backend
    experts: ExpertSource
    _dense: DenseStream
    _limit: int
    """Where the scratch ends, with all that has been lent to it."""

    def __init__(self, catalog: Catalog, plan: Plan, shards: Files, device: ops.Device) -> None:
        self.plan, self.source = plan, catalog.formats.checkpoint.source
        self._arena = Arena(plan.host.arena if plan.host else plan.arena)
        self.backend = self._host = ops.CpuBackend(self._arena, device)
        self.reader = Reader(shards, self._arena)
        self._scratch_bytes = lru_cache(64)(catalog.scratch_bytes)
        self._interrupted, self._closing = False, ExitStack()
        self.settled = plan.resident(catalog) and not (plan.remote and catalog.experts)
        """Whether a decode step needs the host to bring no weight or page, so that it can be replayed."""
        self.guesses = (
            plan.spare_slots > 0 and not plan.remote and not (plan.host and plan.host.slots == catalog.expert_count)
        )
        """Whether it is of use to `expect` experts."""
        try:
            self._furnish(catalog, device.card)
        except BaseException:
            self.close()
            raise

    @contextmanager
    def batch(self, tokens: int) -> Iterator[None]:
        """Makes room for a batch's activations. If the last batch did not finish, its reads are forgotten first."""
        if self._interrupted or self._dense.failed:
            self._dense.restart()
        if self._interrupted:
            self.experts.restart()
        limit = max(self._scratch.end, self._scratch.start + self._scratch_bytes(tokens))
        lend = self._interrupted or limit != self._limit
        self._interrupted, self._limit = True, limit
        if lend:
            self._dense.lend(limit)
            self.experts.lend(limit)
        self.experts.begin(tokens)
        self.backend.begin(Region(self._scratch.start, limit))
        with self.backend.active():
            yield
        self._interrupted = False

    def head_rows(self, ids: Sequence[int]) -> NDArray[np.float32]:
        """[ids, width], between batches."""
        assert self._head
        return self._rows.adapted(self._head, ids)

    def claim(self) -> None:
        """Takes from the system now what would otherwise be taken bit by bit: the scratch, and the sequences' state."""
        for region in () if self.plan.host else (self._scratch, self._kept):
            self._arena.touch(region)

    def close(self) -> None:
        self._closing.close()
        self.reader.close()
        self._host.close()
        self._arena.release()

    def _furnish(self, catalog: Catalog, card: ops.Card | None) -> None:
        plan, take, needs = self.plan, self._arena.take, catalog.needs
        loader = Loader(self.reader, self._host, take((plan.host or plan).workshop))
        supply: Supply = loader
        if card and plan.host:
            from tightfit.ops.gpu import open_backend

            self.backend = on_card = open_backend(card, plan.arena, self._host)
            self._closing.callback(on_card.close)
            supply, take = Tiers(catalog, plan.host, self._arena, loader, on_card.link), Space(plan.arena).take
        self._scratch = take(plan.scratch)
        self._limit = self._scratch.end
        slots = [take(plan.slot_bytes).start for _ in range(plan.spare_slots)]
        pinned = take(plan.pinned)
        slots += [take(plan.slot_bytes).start for _ in range(plan.working_slots)]
        self.experts = self._expert_source(catalog, supply, slots, take(plan.expert_ring))
        self._closing.callback(self.experts.close)
        linears = [{name: cut(parts, plan.piece_bytes) for name, parts in block.items()} for block in catalog.linears]
        table = cut([catalog.embedding], plan.piece_bytes) if catalog.embedding and plan.embedding_resident else []
        cycle = table + [piece for block in linears for pieces in block.values() for piece in pieces]
        self._dense = DenseStream(supply, cycle, pinned, take(plan.ring))

        self._head, self._rows = catalog.head, RowReader(loader, self._arena.take((plan.host or plan).staging))
        vectors = _read_vectors(catalog, self._rows, self.backend, take(plan.vectors))
        pages, states = take(plan.kv.bytes), take(plan.sequences * plan.state)
        self._kept = Region(pages.start, states.end)
        self.kv = PagedCache(self.backend, pages, plan.kv)
        self._closing.callback(self.kv.close)
        blocks = needs.states.blocks(plan.kv.passing)
        self.states = RecurrentStates(self.backend, states, blocks, needs.states.bytes, plan.sequences)
        self.blocks = [
            StoredWeights(catalog, index, linears[index], vectors[index], self._dense, self.experts)
            for index in range(len(needs.blocks))
        ]
        if catalog.embedding:
            pieces = next(iter(linears[-1].values())) if catalog.tied else table
            self.embedding = EmbeddingTable(catalog.embedding, pieces, self._rows)

        # What streams is read by the first batch, in passing. The rest is read now, but for remote experts.
        if not plan.ring:
            list(self._dense.parts(table))
            for block in self.blocks:
                block.keep()
        if isinstance(self.experts, ExpertCache) and plan.slots == catalog.expert_count and not plan.remote:
            self.experts.fill()

    def _expert_source(self, catalog: Catalog, supply: Supply, slots: list[int], ring: Region) -> ExpertSource:
        plan = self.plan
        if not slots:
            return ExpertStream(catalog, supply, ring, plan.piece_bytes)
        all_on_host = plan.host and plan.host.slots == catalog.expert_count and not plan.remote
        if all_on_host and self.backend.captures_graphs:
            from tightfit.memory.offloaded_experts import OffloadedExperts

            self.settled = not plan.ring
            return OffloadedExperts(catalog, cast(Tiers, supply), cast("TritonBackend", self.backend), slots)
        return ExpertCache(catalog, supply, slots)


def _read_vectors(
    catalog: Catalog, reader: RowReader, backend: ops.Backend, home: Region
) -> list[dict[str, ops.Activation]]:
    """Norms and the like, widened to float32."""
    rows = reader.whole(catalog.all_vectors(), Priority.AHEAD)
    blocks: list[dict[str, ops.Activation]] = []
    top = home.start
    for block in catalog.vectors:
        blocks.append({})
        for name, (weight, addend) in block.items():
            vector = blocks[-1][name] = backend.place(top, 1, weight.columns)
            ops.fill(vector, 0, next(rows) + np.float32(addend))
            top = vector.end
    return blocks
