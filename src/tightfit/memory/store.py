"""Carries out a plan: divides the arena, and hands each block its weights."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from tightfit import ops
from tightfit.base.arena import Arena, Region
from tightfit.base.files import Files, Priority
from tightfit.base.reads import Reader
from tightfit.kv.pages import PagedCache
from tightfit.kv.states import RecurrentStates
from tightfit.memory.catalog import Catalog
from tightfit.memory.dense import DenseStream
from tightfit.memory.embedding import EmbeddingTable
from tightfit.memory.experts import ExpertCache, ExpertStream
from tightfit.memory.head import read_rows
from tightfit.memory.loader import Loader
from tightfit.memory.pieces import cut
from tightfit.memory.plan import Plan
from tightfit.memory.weights import StoredWeights


class Store:
    experts: ExpertCache | ExpertStream
    _dense: DenseStream
    _limit: int
    """Where the scratch ends, with all that has been lent to it."""

    def __init__(self, catalog: Catalog, plan: Plan, shards: Files, cpu: ops.Cpu) -> None:
        self.plan, self.source = plan, catalog.formats.checkpoint.source
        self._arena = Arena(plan.arena)
        self.backend = ops.Backend(self._arena, cpu)
        self.reader = Reader(shards, self._arena)
        self._scratch_bytes = lru_cache(64)(catalog.scratch_bytes)
        self._interrupted, self._closing = False, ExitStack()
        self.settled = plan.resident(catalog) and not (plan.remote and catalog.experts)
        """Whether every weight and page is in memory for good."""
        self.guesses = plan.spare_slots > 0 and not plan.remote
        """Whether it is of use to `expect` experts."""
        try:
            self._furnish(catalog)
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
        yield
        self._interrupted = False

    def head_rows(self, ids: Sequence[int]) -> NDArray[np.float32]:
        """[ids, width], between batches."""
        assert self._head
        return read_rows(self._head, ids, self._loader, self._staging)

    def claim(self) -> None:
        """Takes from the system now what would otherwise be taken bit by bit: the scratch, and the sequences' state."""
        for region in (self._scratch, self._kept):
            self._arena.touch(region)

    def close(self) -> None:
        self._closing.close()
        self.reader.close()
        self.backend.close()
        self._arena.release()

    def _furnish(self, catalog: Catalog) -> None:
        plan, take, needs = self.plan, self._arena.take, catalog.needs
        loader = Loader(self.reader, self.backend, take(plan.workshop))
        self._scratch = take(plan.scratch)
        self._limit = self._scratch.end
        slots = [take(plan.slot_bytes).start for _ in range(plan.spare_slots)]
        pinned = take(plan.pinned)
        slots += [take(plan.slot_bytes).start for _ in range(plan.working_slots)]
        self.experts = (
            ExpertCache(catalog, loader, slots)
            if slots
            else ExpertStream(catalog, loader, take(plan.expert_ring), plan.piece_bytes)
        )

        self._closing.callback(self.experts.close)
        linears = [{name: cut(parts, plan.piece_bytes) for name, parts in block.items()} for block in catalog.linears]
        table = cut([catalog.embedding], None) if catalog.embedding and plan.embedding_resident else []
        cycle = table + [piece for block in linears for pieces in block.values() for piece in pieces]
        self._dense = DenseStream(loader, cycle, pinned, take(plan.ring))

        staging = take(plan.staging)
        self._head, self._loader, self._staging = catalog.head, loader, staging
        vectors = _read_vectors(catalog, loader, staging, take(plan.vectors))
        pages, states = take(plan.kv.bytes), take(plan.sequences * plan.state)
        self._kept = Region(pages.start, states.end)
        self.kv = PagedCache(self._arena.bytes[slice(*pages)], plan.kv)
        self._closing.callback(self.kv.close)
        blocks = needs.states.blocks(plan.kv.passing)
        self.states = RecurrentStates(self._arena, states, blocks, needs.states.bytes, plan.sequences)
        self.blocks = [
            StoredWeights(catalog, index, linears[index], vectors[index], self._dense, self.experts)
            for index in range(len(needs.blocks))
        ]
        if catalog.embedding:
            pieces = next(iter(linears[-1].values())) if catalog.tied else table
            self.embedding = EmbeddingTable(catalog.embedding, pieces, loader, staging)

        # What streams is read by the first batch, in passing. The rest is read now, but for remote experts.
        if not plan.ring:
            list(self._dense.parts(table))
            for block in self.blocks:
                block.keep()
        if isinstance(self.experts, ExpertCache) and plan.slots == catalog.expert_count and not plan.remote:
            self.experts.fill()


def _read_vectors(catalog: Catalog, loader: Loader, staging: Region, home: Region) -> list[dict[str, ops.Activation]]:
    """Norms and the like, widened to float32."""
    rows = loader.rows(catalog.all_vectors(), staging, Priority.AHEAD)
    blocks: list[dict[str, ops.Activation]] = []
    top = home.start
    for block in catalog.vectors:
        blocks.append({})
        for name, (weight, addend) in block.items():
            vector = blocks[-1][name] = loader.backend.place(top, 1, weight.columns)
            ops.expand(next(rows), 0, vector, 0)
            ops.shift(vector, addend)
            top = vector.end
    return blocks
