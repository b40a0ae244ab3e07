"""How a budget is spent: a pure function of what the model needs and how much there is.

The arena is laid out as

    workshop | scratch | spare expert slots | pinned pieces | working expert room | ring | staging | vectors | state

A long prompt grows the scratch over what follows it, which is read back afterwards. So a chunk is as large as the
budget allows, and decoding does not pay for that.
"""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from tightfit import ops
from tightfit.formats.weight import Weight
from tightfit.kv.cache_shape import CacheShape
from tightfit.kv.eviction import pages_for
from tightfit.kv.options import KVOptions
from tightfit.kv.paged_cache import KVCacheConfig, KVCapacity
from tightfit.memory.row_reader import without_adapters
from tightfit.memory.weight_chunks import cut, room_anywhere
from tightfit.memory.weight_map import WeightMap
from tightfit.platform.arena import ALIGNMENT
from tightfit.sizes import KIB, MIB, round_up
from tightfit.text.corpus import ENCODING_BYTES

TEXT_BYTES_PER_TOKEN = 12
"""The most text, for each token of the context, that there is room to encode. Prose has about 4."""

_LEAST_CHUNK = 64
_LEAST_CONTEXT, _USUAL_CONTEXT, _AMPLE_CONTEXT = 512, 4096, 32768
ENDLESS_CONTEXT = 1 << 22
"""The most with a limit on the cache."""
_LIMITED_CHUNK = 4096
_RING_PIECES, _LEAST_PIECE = 4, MIB
_MOST_PIECES = 4096
_STAGED_ROWS = 16
_STATE_SHARE = 1 / 16  # of the room above the minimum, for the state of further sequences
_SECOND_SHARE = 1 / 4  # for the second alone, which lets a conversation go on from its last prompt
_SERVED_TOKENS = 1024  # for each running request, at most, at the weights' expense
_UNSPILLED_SHARE = 1 / 2  # for layers of a KV cache that does not fit

# Python objects and temporaries, which are outside the arena.
_PER_PIECE = _PER_SLOT = KIB
_PER_CONTEXT_TOKEN = 3 * KIB  # encoding TEXT_BYTES_PER_TOKEN of the prompt; then its ids, phases and routes
_PER_LIMITED_TOKEN = 400  # a prompt is then encoded in pieces, which leaves its text and ids, or the answer's
_PER_VOCABULARY_ENTRY = 48  # the sampler's sorting


class FixedAllocation(NamedTuple):
    """What every stage of a chain keeps room for, exactly, whatever its budget."""

    pages: int
    sequences: int
    chunk_tokens: int


class Workload(NamedTuple):
    """How many requests a plan is for, and what they and their server take outside the arena."""

    running: int = 4
    sequences: int = 4
    """With the prefixes that are kept."""
    serving: bool = False
    """Whether the KV cache is worth more than one context. Without room there, requests cannot share their reads."""
    bytes_per_context_token: int = 0
    """For each token of the context."""
    bytes_per_cached_token: int = 0
    """For each token that the cache can hold."""
    allocation: FixedAllocation | None = None
    """For a stage whose requests another process schedules."""
    draft_bytes: Callable[[int, int], int] | None = None
    """What a draft takes, by the pages and the sequences of this model's cache."""


SINGLE_USER = Workload()


class HostPlan(NamedTuple):
    """What is in the host's memory when the arena is on a card."""

    overhead: int
    workshop: int
    staging: int
    transit: int
    """Pinned, like the next two: for weights on their way from the files to the card."""
    dense: int = 0
    """For matrices that the card streams."""
    expert_bytes: int = 0
    slots: int = 0
    keeps_all: bool = False
    """Whether `dense` is for the card's pinned matrices too, whose room a long prompt borrows."""

    @property
    def arena(self) -> int:
        return self.workshop + self.staging + self.transit + self.dense + self.expert_bytes

    @property
    def peak(self) -> int:
        return self.overhead + self.arena


@dataclass(frozen=True)
class MemoryPlan:
    """Sizes are in bytes. With a `host`, they are those on the card."""

    context: int
    chunk_tokens: int
    """The most tokens in a batch."""
    overhead: int
    scratch: int
    staging: int
    vectors: int
    repack_bytes: int
    kv: KVCacheConfig
    state: int
    """Recurrent, for one sequence."""
    resident_bytes: int
    """For matrices that every token uses; the rest of them pass through the ring."""
    ring_bytes: int = 0
    piece_bytes: int | None = None
    """None if no matrix is cut."""
    slot_bytes: int = 0
    spare_slots: int = 0
    working_slots: int = 0
    expert_ring: int = 0
    """In place of slots, when experts are too large to hold whole."""
    embedding_resident: bool = False
    is_remote: bool = False
    """Whether a read may have to cross the network, so that nothing is read which might not be used."""
    running: int = 1
    host: HostPlan | None = None

    @property
    def sequences(self) -> int:
        """The most whose state can be kept."""
        return self.kv.sequences

    @property
    def capacity(self) -> KVCapacity:
        cache = self.kv.shape
        pages = self.sequences * pages_for(self.context) if cache.limit else self.kv.pages
        rewinds = cache.is_exact and not self.state
        return KVCapacity(pages, cache.private_pages, self.sequences, min(self.running, self.sequences), rewinds)

    @property
    def expert_slots(self) -> int:
        return self.spare_slots + self.working_slots

    @property
    def buffers(self) -> int:
        return self.scratch + self.ring_bytes + self.expert_ring + self.repack_bytes + self.staging

    @property
    def kv_bytes(self) -> int:
        """For the state of sequences."""
        return self.kv.bytes + self.sequences * self.state

    @property
    def arena(self) -> int:
        return self.buffers + self.resident_bytes + self.expert_slots * self.slot_bytes + self.vectors + self.kv_bytes

    def is_resident(self, weight_map: WeightMap) -> bool:
        """Whether a token reads nothing from disk."""
        return not self.ring_bytes and self.expert_slots == weight_map.expert_count and not self.kv.spilled_bytes

    @property
    def peak(self) -> int:
        return self.overhead + self.arena + self.expert_slots * _PER_SLOT


class ArenaPlanner:
    resident_chunk, usual_piece, largest_ring = 512, 4 * MIB, 64 * MIB
    resident_piece: int | None = None

    def __init__(
        self,
        weight_map: WeightMap,
        kv: KVOptions,
        overhead: int,
        vocabulary: int,
        remote: bool = False,
        passing: bool = False,
        workload: Workload = SINGLE_USER,
    ) -> None:
        """If `passing`, no batch is continued: each fills the context at once, and all layers use the same KV pages."""
        self._weight_map, self._remote, self._passing, self._workload = weight_map, remote, passing, workload
        self._cache = CacheShape(weight_map.needs.heads, kv)
        matrices = sum(1 for _ in weight_map.dense_weights())
        self._least_piece = max(
            min(_LEAST_PIECE, weight_map.largest_matrix // 4),
            weight_map.dense_bytes // _MOST_PIECES,
            weight_map.largest_row,
        )
        pieces = matrices + 2 * weight_map.dense_bytes // self._least_piece
        self._overhead = overhead + vocabulary * (4 * workload.running + _PER_VOCABULARY_ENTRY) + pieces * _PER_PIECE
        self._all_dense = sum(map(self._room_at_home, weight_map.dense_weights()))
        self._slot_cost = weight_map.slot_bytes + _PER_SLOT
        self._all_weights = self._all_dense + weight_map.expert_count * self._slot_cost
        least = _RING_PIECES * (round_up(self._least_piece, ALIGNMENT) + weight_map.slack)
        self._least_ring = max(least, 2 * weight_map.largest_whole)

    def minimum(self, context: int, spilling: bool = True) -> int:
        return self._least(self._fixed(context, resident=0 if spilling else None))

    def default_context(self, budget: int, limit: int, at_least: int = 0) -> int:
        """What is left over once the weights fit, or else a share of the budget's room, within set bounds."""
        least = min(limit, max(_LEAST_CONTEXT, at_least))
        if self._cache.limit:
            least = max(least, min(limit, _LIMITED_CHUNK), self._cache.limit.tokens)
            more = max(0, budget - self.minimum(least, spilling=False)) // 4
            return min(limit, least + more // (_PER_LIMITED_TOKEN + self._workload.bytes_per_context_token))
        room = budget - self._fixed(least).peak
        spare = room - self._all_weights

        def longest(most: int, extra: float) -> int:
            sizes = range(round_up(least, ops.PAGE_TOKENS), most + 1, ops.PAGE_TOKENS)
            base = self._fixed(least).peak
            fitting = bisect_right(sizes, extra, key=lambda size: self._fixed(size).peak - base)
            return sizes[fitting - 1] if fitting else least

        kv = self._fixed(least).kv.bytes
        share = min(self._kv_share(room + kv, least) - kv, budget - self.minimum(least, spilling=False))
        return min(limit, max(longest(_USUAL_CONTEXT, share), longest(_AMPLE_CONTEXT, spare / 2)))

    def plan(self, budget: int, context: int) -> MemoryPlan:
        """`budget` is at least the minimum."""
        weight_map, fixed = self._weight_map, self._with_state(budget, context)
        free = budget - fixed.peak
        top = max((experts.needs.top_k for experts in weight_map.experts.values()), default=0)
        working = min(weight_map.expert_count, max(2, top))

        # Weights that every token uses come before any cached expert, and the embedding, used by the row, comes last.
        if free >= self._all_dense + working * self._slot_cost:
            free -= self._all_dense
            slots = min(weight_map.expert_count, free // self._slot_cost)
            free -= slots * self._slot_cost
            if slots < weight_map.expert_count:
                plan = replace(
                    fixed, resident_bytes=self._all_dense, spare_slots=slots - working, working_slots=working
                )
                return self._with_chunk(plan, lendable=plan.spare_slots * weight_map.slot_bytes)
            table = self._room_at_home(weight_map.embedding) if weight_map.embedding and not weight_map.tied else 0
            table = table if table <= free and not (self._remote or self._passing) else 0
            ample = max(fixed.scratch, self._scratch(min(context, self.resident_chunk)))
            scratch = min(fixed.scratch + _whole_blocks(free - table), ample)
            plan = replace(
                fixed,
                scratch=scratch,
                resident_bytes=self._all_dense + table,
                working_slots=slots,
                embedding_resident=table > 0,
            )
            return self._with_chunk(plan, lendable=0)

        share = 4 if self._remote else 16  # a network needs far more in flight than a disk
        ring = max(self._least_ring, _whole_blocks(min(free // share, self.largest_ring)))
        piece = max(self._least_piece, min(self.usual_piece, _whole_blocks(ring // _RING_PIECES) - weight_map.slack))
        free -= ring
        working = min(working, free // 2 // self._slot_cost)
        working, expert_ring = (working, 0) if working >= 2 or not weight_map.experts else (0, ring)
        free -= working * self._slot_cost + expert_ring
        every_piece = sum(piece_.size for piece_ in cut(list(weight_map.dense_weights()), piece))
        pinned = min(_whole_blocks(free), every_piece)
        plan = replace(
            fixed,
            resident_bytes=pinned,
            ring_bytes=ring,
            piece_bytes=piece,
            working_slots=working,
            expert_ring=expert_ring,
        )
        return self._with_chunk(plan, lendable=pinned)

    def _room_at_home(self, weight: Weight) -> int:
        return sum(piece.size for piece in cut([weight], self.resident_piece))

    def _least(self, fixed: MemoryPlan) -> int:
        return fixed.peak + self._least_ring * (2 if self._weight_map.experts else 1)

    def _with_state(self, budget: int, context: int) -> MemoryPlan:
        """The KV cache spills only if it must. Further sequences that need state of their own get a share."""
        fixed = self._fixed(context)
        room = budget - self._least(fixed)
        if room < 0:
            least, layers = self.minimum(context), range(len(self._cache.layers))
            share = least + _UNSPILLED_SHARE * (budget - least)
            resident = bisect_right(layers, share, key=lambda count: self._least(self._fixed(context, resident=count)))
            return self._fixed(context, resident=resident - 1)
        if self._workload.allocation:
            return fixed
        if self._workload.serving:
            return self._for_many(fixed, budget, room)
        for sequences in range(self._workload.sequences, fixed.sequences, -1) if not self._passing else ():
            larger = self._fixed(context, sequences)
            if larger.peak - fixed.peak <= room * (_SECOND_SHARE if sequences == 2 else _STATE_SHARE):
                return larger
        return fixed

    def _kv_share(self, room: int, context: int) -> float:
        """Of the room for the KV cache and the weights, what the cache may take unasked."""
        if not self._workload.serving:
            return room / 4
        # What the weights leave or else, so that their reads at most double, as much as they lack.
        spare = room - self._all_weights - self._scratch(min(context, self.resident_chunk))
        return max(room / 8, spare if spare > 0 else min(-spare, room / 2))

    def _for_many(self, fixed: MemoryPlan, budget: int, room: int) -> MemoryPlan:
        """A server's cache, beyond one context."""
        context, workload, cache = fixed.context, self._workload, self._cache
        extra = min(room, self._kv_share(budget - fixed.peak + fixed.kv_bytes, context) - fixed.kv_bytes)
        resident = budget - fixed.peak >= self._all_weights
        most = workload.running * pages_for(context if resident else min(context, _SERVED_TOKENS))

        def cost(sequences: int, pages: int = 0) -> int:
            return self._fixed(context, sequences, pages=pages).peak - fixed.peak

        # State and pages go halves. A limit has no pages but its sequences' own.
        counts = range(fixed.sequences + 1, workload.sequences + 1)
        states = max(extra if cache.limit else extra / 2, room * _STATE_SHARE)
        sequences = fixed.sequences + bisect_right(counts, states, key=cost)
        if sequences == 1 and cost(2) <= room * _SECOND_SHARE:
            sequences = 2
        pages = 0 if cache.limit else bisect_right(range(1, most + 1), extra, key=lambda n: cost(sequences, n))
        return self._fixed(context, sequences, pages=pages)

    def _fixed(self, context: int, sequences: int = 1, resident: int | None = None, pages: int = 0) -> MemoryPlan:
        """A plan with all that no budget can do without, but for room to read matrices into."""
        chunk, states = context if self._passing else min(context, _LEAST_CHUNK), self._weight_map.needs.states
        cache, rewinds = self._cache, self._cache.is_exact and not states.layers
        resident = 0 if self._passing else len(cache.layers) if resident is None else resident
        tokens = self._longest_chunk(context) * _PER_CONTEXT_TOKEN
        tokens += context * _PER_LIMITED_TOKEN + ENCODING_BYTES if cache.limit else 0
        tokens += context * self._workload.bytes_per_context_token
        pages = max(pages, cache.pages(context, 1 if rewinds else sequences))
        sequences = self._workload.sequences if rewinds else sequences
        tokens += (
            sequences * context if cache.limit else pages * ops.PAGE_TOKENS
        ) * self._workload.bytes_per_cached_token
        tokens += self._workload.draft_bytes(pages, sequences) if self._workload.draft_bytes else 0
        if self._workload.allocation:
            pages, sequences, chunk = self._workload.allocation
            tokens = chunk * _PER_CONTEXT_TOKEN
        return MemoryPlan(
            context=context,
            chunk_tokens=chunk,
            overhead=self._overhead + tokens + cache.overhead(pages, sequences),
            scratch=self._scratch(chunk),
            staging=self._staging,
            vectors=self._vectors,
            repack_bytes=round_up(self._weight_map.workshop_bytes, ALIGNMENT),
            kv=KVCacheConfig(cache, pages, sequences, resident, self._passing),
            state=round_up(states.blocks(self._passing) * states.bytes, ALIGNMENT),
            resident_bytes=0,
            piece_bytes=self.resident_piece,
            slot_bytes=self._weight_map.slot_bytes,
            is_remote=self._remote,
            running=self._workload.running,
        )

    def _with_chunk(self, plan: MemoryPlan, lendable: int) -> MemoryPlan:
        tokens = range(1, self._longest_chunk(plan.context) + 1)
        return replace(plan, chunk_tokens=bisect_right(tokens, plan.scratch + lendable, key=self._scratch))

    def _scratch(self, tokens: int) -> int:
        return round_up(self._weight_map.scratch_bytes(tokens), ALIGNMENT)

    def _longest_chunk(self, context: int) -> int:
        if self._workload.allocation:
            return self._workload.allocation.chunk_tokens
        return min(context, _LIMITED_CHUNK) if self._cache.limit and not self._passing else context

    @cached_property
    def _staging(self) -> int:
        """Room to read vectors and single rows into, on their way to being widened."""
        weight_map = self._weight_map
        head = without_adapters(weight_map.head) if weight_map.head and not weight_map.head.whole else []
        tables = [weight_map.embedding, *head]
        rows = weight_map.all_vectors() + [table.cut(0, 1) for table in tables if table]
        return _STAGED_ROWS * max(room_anywhere([row]) for row in rows)

    @cached_property
    def _vectors(self) -> int:
        sizes = (ops.activation_bytes(1, vector.columns) for vector in self._weight_map.all_vectors())
        return round_up(sum(sizes), ALIGNMENT)


def _whole_blocks(size: int) -> int:
    return size - size % ALIGNMENT
