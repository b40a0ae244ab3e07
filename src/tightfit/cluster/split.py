"""Planning for a model that is split over nodes. Both classes stand in for their namesakes in one process."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from tightfit.base.errors import BudgetError
from tightfit.base.sizes import MB, MIB, round_up
from tightfit.cluster.chain import Chain
from tightfit.cluster.crew import Crew
from tightfit.cluster.messages import Setup
from tightfit.cluster.placement import Placement, Share
from tightfit.kv.options import PLAIN, KvOptions
from tightfit.kv.pages import Capacity
from tightfit.kv.shape import CacheShape
from tightfit.memory.catalog import Catalog
from tightfit.memory.plan import ALONE, Demand, Plan, Planner
from tightfit.ops import PAGE_TOKENS

_CHUNK_TOKENS, _LARGEST_CHUNK = 256, 2048
_LOGITS_BYTES = 2 * MIB  # in a reply, unless the running answers need more
_LEAST_DEPTH = 3  # that there is room for, since more machines may join


def _chunk_tokens(catalog: Catalog) -> int:
    return min(_LARGEST_CHUNK, _CHUNK_TOKENS * max(1, catalog.sparsity // 4))


def _logit_rows(catalog: Catalog, vocabulary: int, demand: Demand) -> int:
    return max(demand.running, _LOGITS_BYTES // (4 * vocabulary)) if catalog.has_head else 0


def _setup_for(
    plan: Plan, *, chunk_tokens: int, logit_rows: int, positions: int | None, depth: int, kv: KvOptions
) -> Setup:
    chunk_tokens = min(plan.context, chunk_tokens)
    return Setup(
        context=plan.context,
        positions=positions,
        pages=plan.kv.pages,
        sequences=plan.sequences,
        chunk_tokens=chunk_tokens,
        most_logits=min(chunk_tokens, logit_rows),
        depth=depth,
        passing=False,
        kv=kv.arguments(),
    )


def least_client_setup(catalog: Catalog, *, vocabulary: int, longest_context: int) -> Setup:
    """Returns what a client with default settings asks of nodes that have no memory to spare."""
    planner = Planner(catalog, PLAIN, overhead=0, vocabulary=vocabulary)
    context = planner.default_context(0, longest_context)
    return _setup_for(
        planner.plan(planner.minimum(context), context),
        chunk_tokens=_chunk_tokens(catalog),
        logit_rows=_logit_rows(catalog, vocabulary, ALONE),
        positions=None,
        depth=_LEAST_DEPTH,
        kv=PLAIN,
    )


@dataclass(frozen=True)
class Split:
    crew: Crew
    catalog: Catalog
    vocabulary: int
    positions: int | None
    kv: KvOptions

    def planner(self, overhead: int, demand: Demand) -> "SplitPlanner":
        return SplitPlanner(self, overhead, demand)

    def part(self, outside: int) -> "SplitPart":
        return SplitPart(self, outside)

    @property
    def depth(self) -> int:
        """The most batches that are under way at once."""
        return max(_LEAST_DEPTH, len({offer.machine for offer in self.crew.offers}))

    def setup(self, context: int, pages: int, sequences: int, chunk_tokens: int, logits: int, passing: bool) -> Setup:
        numbers = context, self.positions, pages, sequences, chunk_tokens, logits, self.depth
        return Setup(*numbers, passing, self.kv.arguments())

    def placement(self, setup: Setup) -> Placement:
        return Placement(self.catalog, self.vocabulary, setup)

    def shares(self, setup: Setup) -> list[Share]:
        return self.placement(setup).of(self.crew.offers, self.crew.peers.chained)

    def chain(self, setup: Setup, capacity: Capacity, advance: Callable[[int], None] = lambda tokens: None) -> Chain:
        self.crew.gather()
        for offer in self.crew.offers:
            if offer.budget_bytes < (least := round_up(offer.opening_bytes, MB)):
                self.shares(setup)  # if the others are too small as well, this says what would do for all
                raise BudgetError(f"{offer.name} needs --memory {least // MB}MB even to open the model.", least)
        return Chain(self.crew, self.placement(setup), capacity, advance)

    def transit_bytes(self, setup: Setup) -> int:
        return setup.transit_bytes(self.catalog.needs.width, self.vocabulary)


class _ClientPlan(Plan):
    """The cache is the nodes' together, and the memory is the client's alone."""

    @property
    def arena(self) -> int:
        return 0


class SplitPlanner:
    """It chooses the context and the size of the cache as if the nodes' memory were one."""

    def __init__(self, split: Split, overhead: int, demand: Demand) -> None:
        self._split, catalog = split, split.catalog
        demand = demand._replace(held_token_bytes=demand.held_token_bytes + 4)  # the history
        self._whole = Planner(catalog, split.kv, overhead, split.vocabulary, demand=demand)
        self._chunk = _chunk_tokens(catalog)
        self._logits = _logit_rows(catalog, split.vocabulary, demand)
        layers = len(catalog.needs.layers)
        buffers = split.transit_bytes(split.setup(1, 1, 1, self._chunk, self._logits, False))
        buffers += catalog.scratch_bytes(self._chunk)
        rooms = [max(0, offer.budget_bytes - offer.overhead_bytes - buffers) for offer in split.crew.offers]
        if split.crew.peers.chained:
            counts = (max(1, len(range(*offer.layers or (0, 0)))) for offer in split.crew.offers)
            self._pooled = overhead + min(room * layers // count for room, count in zip(rooms, counts, strict=True))
        else:  # layers are not divided, so each node wastes up to one
            wasted = (len(rooms) - 1) * (catalog.dense_bytes + catalog.expert_bytes) // layers
            self._pooled = overhead + max(0, sum(rooms) - wasted)

    def default_context(self, budget: int, limit: int, at_least: int = 0) -> int:
        least, context = (self._whole.default_context(each, limit, at_least) for each in (0, self._pooled))
        while context > least and self.minimum(context) > budget:
            context = max(least, context // (2 * PAGE_TOKENS) * PAGE_TOKENS)
        return context

    def minimum(self, context: int, spilling: bool = True) -> int:
        return self.plan(0, context).peak

    def plan(self, budget: int, context: int) -> Plan:
        whole = self._whole.plan(max(self._pooled, self._whole.minimum(context)), context)
        kept: dict[str, Any] = {"context": context, "kv": whole.kv, "state": whole.state, "running": whole.running}
        overhead = whole.overhead + self._split.transit_bytes(self._setup(whole))
        unused = dict.fromkeys(("scratch", "staging", "vectors", "workshop", "pinned"), 0)
        return _ClientPlan(chunk_tokens=min(context, self._chunk), overhead=overhead, **kept, **unused)  # type: ignore[arg-type]

    def shares(self, plan: Plan) -> list[Share]:
        return self._split.shares(self._setup(plan))

    def chain(self, plan: Plan) -> Chain:
        return self._split.chain(self._setup(plan), plan.capacity)

    def _setup(self, plan: Plan) -> Setup:
        return _setup_for(
            plan,
            chunk_tokens=self._chunk,
            logit_rows=self._logits,
            positions=self._split.positions,
            depth=self._split.depth,
            kv=self._split.kv,
        )


class SplitPart:
    """`Layers`: all of them."""

    def __init__(self, split: Split, outside: int) -> None:
        """`outside` counts each token's floats that the caller holds."""
        self._split, self._token_bytes = split, 4 * outside
        self.sparsity = split.catalog.sparsity

    def minimum(self, tokens: int) -> int:
        setup = self._setup(tokens)
        return self._split.transit_bytes(setup) + setup.depth * tokens * self._token_bytes

    def resident(self, room: int, tokens: int) -> bool:
        return all(share.plan.resident(share.catalog) for share in self._split.shares(self._setup(tokens)))

    def batch_size(self, room: int, sizes: range) -> int:
        return sizes[0] if self.resident(room, sizes[0]) else self.largest(room, sizes)

    def largest(self, room: int, sizes: range) -> int:
        """That keeps the weights resident, if they are. Otherwise it leaves them half the room."""
        resident = self.resident(room, sizes[0])

        def too_large(tokens: int) -> bool:
            try:
                return self.minimum(tokens) > room or self.resident(room, tokens * (2 - resident)) < resident
            except BudgetError:
                return True

        sizes = sizes[: max(1, bisect_left(sizes, 2 * _LARGEST_CHUNK + 1))]
        return sizes[max(0, bisect_left(sizes, True, key=too_large) - 1)]

    @contextmanager
    def running(self, room: int, tokens: int, advance: Callable[[int], None] = lambda tokens: None) -> Iterator[Chain]:
        setup = self._setup(tokens)
        capacity = self._split.shares(setup)[0].plan.capacity
        with closing(self._split.chain(setup, capacity, advance)) as chain:
            yield chain

    def _setup(self, tokens: int) -> Setup:
        pages = CacheShape(self._split.catalog.needs.heads, self._split.kv).pages(tokens, 1)
        return self._split.setup(tokens, pages, 1, tokens, 0, True)
