"""Planning for a model that is split over nodes. Both classes stand in for their namesakes in one process."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from tightfit.cluster.membership import Membership
from tightfit.cluster.messages import Setup
from tightfit.cluster.pipeline_runner import PipelineRunner
from tightfit.cluster.placement import Placement, Share
from tightfit.errors import BudgetError
from tightfit.kv.cache_shape import CacheShape
from tightfit.kv.options import EXACT_KV, KVOptions
from tightfit.kv.paged_cache import KVCapacity
from tightfit.memory.planner import SINGLE_USER, ArenaPlanner, MemoryPlan, Workload
from tightfit.memory.weight_map import WeightMap
from tightfit.ops import PAGE_TOKENS
from tightfit.sizes import MB, MIB, round_up

_CHUNK_TOKENS, _LARGEST_CHUNK = 256, 2048
_LOGITS_BYTES = 2 * MIB  # in a reply, unless the running answers need more
_LEAST_DEPTH = 3  # that there is room for, since more machines may join


def _chunk_tokens(weight_map: WeightMap) -> int:
    return min(_LARGEST_CHUNK, _CHUNK_TOKENS * max(1, weight_map.sparsity // 4))


def _logit_rows(weight_map: WeightMap, vocabulary: int, workload: Workload) -> int:
    return max(workload.running, _LOGITS_BYTES // (4 * vocabulary)) if weight_map.has_head else 0


def _setup_for(
    plan: MemoryPlan, *, chunk_tokens: int, logit_rows: int, positions: int | None, depth: int, kv: KVOptions
) -> Setup:
    chunk_tokens = min(plan.context, chunk_tokens)
    return Setup(
        context=plan.context,
        positions=positions,
        pages=plan.kv.pages,
        sequences=plan.sequences,
        chunk_tokens=chunk_tokens,
        max_logits=min(chunk_tokens, logit_rows),
        depth=depth,
        stateless=False,
        kv=kv.arguments(),
    )


def least_client_setup(weight_map: WeightMap, *, vocabulary: int, longest_context: int) -> Setup:
    """Returns what a client with default settings asks of nodes that have no memory to spare."""
    planner = ArenaPlanner(weight_map, EXACT_KV, overhead=0, vocabulary=vocabulary)
    context = planner.default_context(0, longest_context)
    return _setup_for(
        planner.plan(planner.minimum(context), context),
        chunk_tokens=_chunk_tokens(weight_map),
        logit_rows=_logit_rows(weight_map, vocabulary, SINGLE_USER),
        positions=None,
        depth=_LEAST_DEPTH,
        kv=EXACT_KV,
    )


@dataclass(frozen=True)
class ClusterModel:
    membership: Membership
    weight_map: WeightMap
    vocabulary: int
    positions: int | None
    kv: KVOptions

    def planner(self, overhead: int, workload: Workload) -> "ClusterPlanner":
        return ClusterPlanner(self, overhead, workload)

    def part(self, outside: int) -> "ClusterOfflineRunner":
        return ClusterOfflineRunner(self, outside)

    @property
    def depth(self) -> int:
        """The most batches that are under way at once."""
        return max(_LEAST_DEPTH, len({offer.machine for offer in self.membership.offers}))

    def setup(self, context: int, pages: int, sequences: int, chunk_tokens: int, logits: int, passing: bool) -> Setup:
        numbers = context, self.positions, pages, sequences, chunk_tokens, logits, self.depth
        return Setup(*numbers, passing, self.kv.arguments())

    def placement(self, setup: Setup) -> Placement:
        return Placement(self.weight_map, self.vocabulary, setup)

    def shares(self, setup: Setup) -> list[Share]:
        return self.placement(setup).of(self.membership.offers, self.membership.cluster_client.chained)

    def chain(
        self, setup: Setup, capacity: KVCapacity, advance: Callable[[int], None] = lambda tokens: None
    ) -> PipelineRunner:
        self.membership.gather()
        for offer in self.membership.offers:
            if offer.budget_bytes < (least := round_up(offer.opening_bytes, MB)):
                self.shares(setup)  # if the others are too small as well, this says what would do for all
                raise BudgetError(f"{offer.name} needs --memory {least // MB}MB even to open the model.", least)
        return PipelineRunner(self.membership, self.placement(setup), capacity, advance)

    def transit_bytes(self, setup: Setup) -> int:
        return setup.transit_bytes(self.weight_map.needs.width, self.vocabulary)


class _ClientPlan(MemoryPlan):
    """The cache is the nodes' together, and the memory is the client's alone."""

    @property
    def arena(self) -> int:
        return 0


class ClusterPlanner:
    """It chooses the context and the size of the cache as if the nodes' memory were one."""

    def __init__(self, split: ClusterModel, overhead: int, workload: Workload) -> None:
        self._split, weight_map = split, split.weight_map
        workload = workload._replace(bytes_per_cached_token=workload.bytes_per_cached_token + 4)  # the history
        self._whole = ArenaPlanner(weight_map, split.kv, overhead, split.vocabulary, workload=workload)
        self._chunk = _chunk_tokens(weight_map)
        self._logits = _logit_rows(weight_map, split.vocabulary, workload)
        layers = len(weight_map.needs.layers)
        buffers = split.transit_bytes(split.setup(1, 1, 1, self._chunk, self._logits, False))
        buffers += weight_map.scratch_bytes(self._chunk)
        rooms = [max(0, offer.budget_bytes - offer.overhead_bytes - buffers) for offer in split.membership.offers]
        if split.membership.cluster_client.chained:
            counts = (max(1, len(range(*offer.layers or (0, 0)))) for offer in split.membership.offers)
            self._pooled = overhead + min(room * layers // count for room, count in zip(rooms, counts, strict=True))
        else:  # layers are not divided, so each node wastes up to one
            wasted = (len(rooms) - 1) * (weight_map.dense_bytes + weight_map.expert_bytes) // layers
            self._pooled = overhead + max(0, sum(rooms) - wasted)

    def default_context(self, budget: int, limit: int, at_least: int = 0) -> int:
        least, context = (self._whole.default_context(each, limit, at_least) for each in (0, self._pooled))
        while context > least and self.minimum(context) > budget:
            context = max(least, context // (2 * PAGE_TOKENS) * PAGE_TOKENS)
        return context

    def minimum(self, context: int, spilling: bool = True) -> int:
        return self.plan(0, context).peak

    def plan(self, budget: int, context: int) -> MemoryPlan:
        whole = self._whole.plan(max(self._pooled, self._whole.minimum(context)), context)
        return _ClientPlan(
            context=context,
            chunk_tokens=min(context, self._chunk),
            overhead=whole.overhead + self._split.transit_bytes(self._setup(whole)),
            kv=whole.kv,
            state=whole.state,
            running=whole.running,
            scratch=0,
            staging=0,
            vectors=0,
            repack_bytes=0,
            resident_bytes=0,
        )

    def shares(self, plan: MemoryPlan) -> list[Share]:
        return self._split.shares(self._setup(plan))

    def chain(self, plan: MemoryPlan) -> PipelineRunner:
        return self._split.chain(self._setup(plan), plan.capacity)

    def _setup(self, plan: MemoryPlan) -> Setup:
        return _setup_for(
            plan,
            chunk_tokens=self._chunk,
            logit_rows=self._logits,
            positions=self._split.positions,
            depth=self._split.depth,
            kv=self._split.kv,
        )


class ClusterOfflineRunner:
    """`OfflinePlanner`: all of them."""

    def __init__(self, split: ClusterModel, outside: int) -> None:
        """`outside` counts each token's floats that the caller holds."""
        self._split, self._token_bytes = split, 4 * outside
        self.sparsity = split.weight_map.sparsity

    def minimum(self, tokens: int) -> int:
        setup = self._setup(tokens)
        return self._split.transit_bytes(setup) + setup.depth * tokens * self._token_bytes

    def resident(self, room: int, tokens: int) -> bool:
        return all(share.plan.is_resident(share.weight_map) for share in self._split.shares(self._setup(tokens)))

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
    def running(
        self, room: int, tokens: int, advance: Callable[[int], None] = lambda tokens: None
    ) -> Iterator[PipelineRunner]:
        setup = self._setup(tokens)
        capacity = self._split.shares(setup)[0].plan.capacity
        with closing(self._split.chain(setup, capacity, advance)) as chain:
            yield chain

    def _setup(self, tokens: int) -> Setup:
        pages = CacheShape(self._split.weight_map.needs.heads, self._split.kv).pages(tokens, 1)
        return self._split.setup(tokens, pages, 1, tokens, 0, True)
