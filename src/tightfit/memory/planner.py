"""The memory planner: a pure function from a model's needs and a budget to a `MemoryPlan`.

A budget is spent in this order:

1. What no budget can do without: the overhead outside the arena, the scratch for a short batch, the norms, one
   sequence's state, one layer of the KV cache, and a ring to stream weights through. That is the minimum.
2. The rest of the KV cache. Layers that do not fit spill to disk.
3. A share for the state of more sequences and, on a server, for more KV pages.
4. The dense weights, which every token uses. Those that do not fit stream through the ring.
5. Slots for experts. A dense weight saves a read on every token and an expert only on some, so experts come later.
6. The embedding table, of which a token uses one row, and last a larger scratch.

`WeightStore` lays the arena out like this:

    repack buffer | scratch | spare expert slots | resident weights | working expert slots or the experts' ring
    | ring | staging buffer | vectors | KV pages | recurrent state

The order matters because a long prompt borrows memory. Its scratch grows over the spare expert slots or the resident
weights that follow it, and those are read back afterwards. So a prompt runs in chunks as large as the budget allows,
and decode does not pay for that with a smaller cache.
"""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from tightfit import ops
from tightfit.formats.weight import Weight
from tightfit.kv.cache_config import KVCacheConfig
from tightfit.kv.cache_shape import CacheShape
from tightfit.kv.eviction import pages_for
from tightfit.kv.options import KVOptions
from tightfit.kv.paged_cache import KVCapacity
from tightfit.memory.row_reader import split_adapters
from tightfit.memory.slot_layout import NO_SLOTS, SlotLayout
from tightfit.memory.weight_chunks import max_footprint_bytes, split_weights
from tightfit.memory.weight_map import WeightMap
from tightfit.platform.arena import ALIGNMENT
from tightfit.sizes import KIB, MIB, round_up
from tightfit.text.text_splitter import ENCODING_BYTES

TEXT_BYTES_PER_TOKEN = 12
"""The most text, for each token of the context, that a plan has the memory to tokenize. Prose has about 4."""

MAX_LIMITED_CONTEXT = 1 << 22
"""The longest context with `--kv-limit`, in tokens."""

# The default context.
_MIN_CONTEXT_TOKENS = 512
_USUAL_CONTEXT_TOKENS = 4096  # the most at the weights' expense
_AMPLE_CONTEXT_TOKENS = 32768  # the most when all the weights fit

# The tokens in a batch.
_MIN_PREFILL_TOKENS = 64  # every plan has the scratch for this many
_LIMITED_PREFILL_TOKENS = 4096  # the most with `--kv-limit`, where the context is no bound

# Streaming.
_CHUNKS_PER_RING = 4
_MIN_CHUNK_BYTES = MIB
_MAX_CHUNKS = 4096
_RING_DIVISOR = 16  # the ring gets a sixteenth of the memory for weights
_REMOTE_RING_DIVISOR = 4  # a network needs far more in flight than a disk
_MIN_WORKING_SLOTS = 2  # one expert runs while the next is read
_STAGED_ROWS = 16

# Shares of the memory above the minimum.
_EXTRA_SEQUENCES_SHARE = 1 / 16  # for the state of further sequences
_SECOND_SEQUENCE_SHARE = 1 / 4  # for the second alone, which lets a conversation go on from its last prompt
_RESIDENT_KV_SHARE = 1 / 2  # for the resident layers of a KV cache that spills
_LIMITED_TEXT_DIVISOR = 4  # with `--kv-limit`, a quarter goes to a longer text

_SERVED_TOKENS_PER_REQUEST = 1024  # the most KV cache that a running request gets at the weights' expense

# Python objects and temporaries, which are outside the arena.
_BYTES_PER_CHUNK = KIB
_BYTES_PER_SLOT = KIB
_BYTES_PER_PROMPT_TOKEN = 3 * KIB  # tokenizing TEXT_BYTES_PER_TOKEN of a prompt, and then its ids, phases and routes
_BYTES_PER_LIMITED_TOKEN = 400  # the text and ids of a prompt or answer; `--kv-limit` tokenizes a prompt in pieces
_BYTES_PER_LOGIT = 4
_BYTES_PER_VOCABULARY_ENTRY = 48  # the sampler's sorting


class FixedAllocation(NamedTuple):
    """Sizes that a plan must have exactly, whatever its budget, such as those that all stages of a pipeline share."""

    pages: int
    sequences: int
    chunk_tokens: int


class Workload(NamedTuple):
    """How many requests a plan is for, and what they and their server take outside the arena."""

    running: int = 4
    """The most requests in one batch."""
    sequences: int = 4
    """The most sequences to keep, counting cached prefixes."""
    serving: bool = False
    """Whether the KV cache should hold more than one context. Requests share reads only if they fit in it together."""
    bytes_per_context_token: int = 0
    """Overhead for each token of the context."""
    bytes_per_cached_token: int = 0
    """Overhead for each token that the KV cache can hold."""
    allocation: FixedAllocation | None = None
    """For a runner whose requests are scheduled elsewhere, such as a stage of a pipeline."""
    draft_bytes: Callable[[int, int], int] | None = None
    """Returns what a draft model takes, given the pages and the sequences of this model's KV cache."""


SINGLE_USER = Workload()


class HostPlan(NamedTuple):
    """How the host's budget is spent when the model runs on a GPU."""

    overhead_bytes: int
    """Outside the host's arena."""
    repack_bytes: int
    staging_bytes: int
    transfer_bytes: int
    """For weights on their way from the files to the GPU. It is page-locked, like the two caches that follow."""
    dense_bytes: int = 0
    """The cache of the dense weights that the GPU streams."""
    slots: SlotLayout = NO_SLOTS
    """The cache of experts."""
    caches_resident_weights: bool = False
    """Whether the dense cache also holds the GPU's resident weights, whose memory a long prompt borrows."""

    @property
    def arena_bytes(self) -> int:
        return self.repack_bytes + self.staging_bytes + self.transfer_bytes + self.dense_bytes + self.slots.bytes

    @property
    def peak_bytes(self) -> int:
        return self.overhead_bytes + self.arena_bytes


@dataclass(frozen=True)
class MemoryPlan:
    """How a budget is spent: the size of each part of the arena, and of the overhead outside it.

    If there is a `host`, these are the sizes on the GPU.
    """

    context: int
    """The most tokens in a sequence."""
    chunk_tokens: int
    """The most tokens in a batch. A longer prompt is prefilled in chunks of this size."""
    overhead_bytes: int
    """Everything outside the arena."""
    scratch_bytes: int
    """For activations. A batch that needs more borrows it."""
    staging_bytes: int
    """For vectors and single rows of weights, between being read and being converted to float32."""
    vector_bytes: int
    """For norms and other small tensors, as float32."""
    repack_bytes: int
    """For rearranging packed weights, such as GPTQ's, once they are read."""
    kv: KVCacheConfig
    kv_heap_bytes: int
    """For KV pages. Those that do not fit spill to disk."""
    recurrent_state_bytes: int
    """The recurrent state of one sequence."""
    resident_bytes: int
    """For the dense weights that stay in memory. The rest of them stream through the ring."""
    ring_bytes: int = 0
    """It is 0 if all the dense weights are resident."""
    weight_chunk_bytes: int | None = None
    """The size of the chunks that matrices are split into, or None if they are not split."""
    slots: SlotLayout = NO_SLOTS
    """The cache of experts."""
    spare_slots: int = 0
    """How many of the first slots a long prompt may borrow. The others, the working slots, are never lent."""
    expert_ring_bytes: int = 0
    """A ring that experts stream through in place of slots, when they are too large to hold whole."""
    embedding_resident: bool = False
    """Whether `resident_bytes` includes an embedding table that is not tied to the head."""
    is_remote: bool = False
    """Whether a read may have to cross the network, in which case nothing is read that might not be used."""
    running: int = 1
    """The most requests in one batch."""
    loanable_bytes: int = 0
    """How much `MemoryLoans` can lend at once, for use outside the arena."""
    host: HostPlan | None = None

    @property
    def sequences(self) -> int:
        """The most sequences whose state can be kept."""
        return self.kv.sequences

    @property
    def capacity(self) -> KVCapacity:
        """What the scheduler may ask of a runner with this plan."""
        shape = self.kv.shape
        # The scheduler counts a sequence's pages by its length, and with a limit each can grow to the whole context.
        pages = self.sequences * pages_for(self.context) if shape.limit else self.kv.pages
        return KVCapacity(
            pages=pages,
            private_pages=shape.private_pages,
            sequences=self.sequences,
            running=min(self.running, self.sequences),
            can_truncate=self.kv.can_truncate and not self.recurrent_state_bytes,
        )

    @property
    def expert_slots(self) -> int:
        return self.slots.count

    @property
    def buffer_bytes(self) -> int:
        """The parts of the arena that hold only temporary data."""
        return self.scratch_bytes + self.ring_bytes + self.expert_ring_bytes + self.repack_bytes + self.staging_bytes

    @property
    def kv_bytes(self) -> int:
        """The state of all sequences: KV pages and recurrent state."""
        return self.kv_heap_bytes + self.sequences * self.recurrent_state_bytes

    @property
    def kv_spilled_bytes(self) -> int:
        """About how much of a full KV cache is on disk."""
        return max(0, self.kv.max_bytes - self.kv_heap_bytes)

    @property
    def arena_bytes(self) -> int:
        weight_bytes = self.resident_bytes + self.slots.bytes + self.vector_bytes
        return self.buffer_bytes + weight_bytes + self.kv_bytes

    @property
    def peak_bytes(self) -> int:
        """The most memory that the plan uses, which is never more than its budget."""
        return self.overhead_bytes + self.arena_bytes + self.expert_slots * _BYTES_PER_SLOT

    def is_resident(self, weight_map: WeightMap) -> bool:
        """Returns whether the arena holds all the dense weights, all the experts and the whole KV cache."""
        return not self.ring_bytes and self.expert_slots == weight_map.expert_count and not self.kv_spilled_bytes


class ArenaPlanner:
    """Makes the plans of one model and workload, for any budget and context. Budgets are in bytes.

    It reads no weight and measures nothing, so the same arguments give the same plan on any machine. Every plan starts
    from a base plan, which holds no weights. `_plan_state` sizes the KV cache and the recurrent state in that, and
    `plan` gives what is left to the weights.
    """

    # The planner for a GPU overrides these.
    resident_prefill_tokens = 512
    """The largest batch that is worth its scratch when all weights are resident, and so there are no reads to share."""
    resident_chunk_bytes: int | None = None
    """The size of a weight chunk when no dense weight streams. None leaves each matrix whole."""
    streamed_chunk_bytes = 4 * MIB
    """The size of a weight chunk when dense weights stream, if the ring is large enough."""
    max_ring_bytes = 64 * MIB

    def __init__(
        self,
        weight_map: WeightMap,
        kv: KVOptions,
        overhead_bytes: int,
        vocab_size: int,
        remote: bool = False,
        stateless: bool = False,
        workload: Workload = SINGLE_USER,
    ) -> None:
        """`overhead_bytes` is what the process takes outside the arena, before what the planner adds itself.

        `vocab_size` is the size of the vocabulary, or 0 if this process does not sample. If `remote`, reads may cross
        the network. If `stateless`, every batch fills the context at once and is never continued, so all the
        layers use the same KV pages.
        """
        self._weight_map = weight_map
        self._is_remote = remote
        self._is_stateless = stateless
        self._workload = workload
        self._cache_shape = CacheShape(weight_map.needs.heads, kv)

        # A weight chunk holds at least one row, and is large enough that a huge model does not have too many.
        self._min_chunk_bytes = max(
            min(_MIN_CHUNK_BYTES, weight_map.largest_matrix_bytes // _CHUNKS_PER_RING),
            weight_map.dense_bytes // _MAX_CHUNKS,
            weight_map.largest_row_bytes,
        )
        ring_entry_bytes = round_up(self._min_chunk_bytes, ALIGNMENT) + weight_map.chunk_slack_bytes
        self._min_ring_bytes = max(_CHUNKS_PER_RING * ring_entry_bytes, 2 * weight_map.largest_unsplittable_bytes)

        dense_weights = list(weight_map.dense_weights())
        max_chunks = len(dense_weights) + 2 * weight_map.dense_bytes // self._min_chunk_bytes
        sampler_bytes = vocab_size * (_BYTES_PER_LOGIT * workload.running + _BYTES_PER_VOCABULARY_ENTRY)
        self._fixed_overhead_bytes = overhead_bytes + sampler_bytes + max_chunks * _BYTES_PER_CHUNK

        # What it costs to make weights resident.
        self._all_dense_bytes = sum(self._bytes_if_resident(weight) for weight in dense_weights)
        self._all_weights_bytes = self._all_dense_bytes + _cost_bytes(weight_map.all_slots)

        # Working slots hold the experts that one token uses in any one layer, so they are of the largest size.
        top_k = max((experts.needs.top_k for experts in weight_map.experts.values()), default=0)
        self._working_slots = min(weight_map.expert_count, max(_MIN_WORKING_SLOTS, top_k))

    def minimum(self, context: int, spilling: bool = True) -> int:
        """Returns the smallest budget for a context. Without `spilling`, that holds the whole KV cache."""
        return self._minimum_for(self._base_plan(context, spilling=spilling))

    def default_context(self, budget: int, limit: int, at_least: int = 0) -> int:
        """Returns the context to use when none is asked for: at most `limit` and, within that, at least `at_least`.

        It is the longer of two: what the KV cache's share of the budget holds, and what half of the memory holds that
        is spare once all the weights are resident. Neither is allowed to make the cache spill.
        """
        shortest = min(limit, max(_MIN_CONTEXT_TOKENS, at_least))
        if kv_limit := self._cache_shape.limit:
            # The cache does not grow with the context, so the context bounds only the text.
            shortest = max(shortest, min(limit, _LIMITED_PREFILL_TOKENS), kv_limit.tokens)
            text_bytes = max(0, budget - self.minimum(shortest, spilling=False)) // _LIMITED_TEXT_DIVISOR
            bytes_per_token = _BYTES_PER_LIMITED_TOKEN + self._workload.bytes_per_context_token
            return min(limit, shortest + text_bytes // bytes_per_token)

        base = self._base_plan(shortest)
        free_bytes = budget - base.peak_bytes
        share_bytes = min(
            self._kv_share_bytes(free_bytes + base.kv_heap_bytes, shortest) - base.kv_heap_bytes,
            budget - self._minimum_for(base),
        )
        spare_bytes = free_bytes - self._all_weights_bytes
        from_share = self._longest_context(base, extra_bytes=share_bytes, max_tokens=_USUAL_CONTEXT_TOKENS)
        from_spare = self._longest_context(base, extra_bytes=spare_bytes / 2, max_tokens=_AMPLE_CONTEXT_TOKENS)
        return min(limit, max(from_share, from_spare))

    def plan(self, budget: int, context: int) -> MemoryPlan:
        """Returns the plan for a budget, which must be at least `minimum(context)`."""
        base = self._plan_state(budget, context)
        free_bytes = budget - base.peak_bytes
        if free_bytes >= self._all_weights_bytes:
            return self._plan_resident(base, free_bytes)
        slots = self._slots_within(free_bytes - self._all_dense_bytes)
        if slots.count and slots.count >= self._working_slots:
            return self._plan_expert_cache(base, slots)
        return self._plan_streaming(base, free_bytes)

    # The weights. `free_bytes` is what the budget has beyond a base plan.

    def _plan_streaming(self, base: MemoryPlan, free_bytes: int) -> MemoryPlan:
        """Plans for a budget in which dense weights stream. Experts get their working slots at most."""
        weight_map = self._weight_map
        ring_divisor = _REMOTE_RING_DIVISOR if self._is_remote else _RING_DIVISOR
        ring_bytes = max(self._min_ring_bytes, _align_down(min(free_bytes // ring_divisor, self.max_ring_bytes)))
        fitting_chunk_bytes = _align_down(ring_bytes // _CHUNKS_PER_RING) - weight_map.chunk_slack_bytes
        chunk_bytes = max(self._min_chunk_bytes, min(self.streamed_chunk_bytes, fitting_chunk_bytes))
        free_bytes -= ring_bytes

        # Slots may take half of what is left. If that is too few of them, experts stream through a ring of their own.
        working_slots = min(self._working_slots, self._slots_within(free_bytes // 2).count)
        expert_ring_bytes = 0
        if weight_map.experts and working_slots < _MIN_WORKING_SLOTS:
            working_slots = 0
            expert_ring_bytes = ring_bytes
        slots = weight_map.all_slots.scaled(working_slots, min_largest=working_slots)
        free_bytes -= _cost_bytes(slots) + expert_ring_bytes

        all_chunks_bytes = sum(
            chunk.footprint_bytes for chunk in split_weights(list(weight_map.dense_weights()), chunk_bytes)
        )
        resident_bytes = min(_align_down(free_bytes), all_chunks_bytes)
        plan = replace(
            base,
            resident_bytes=resident_bytes,
            ring_bytes=ring_bytes,
            weight_chunk_bytes=chunk_bytes,
            slots=slots,
            expert_ring_bytes=expert_ring_bytes,
        )
        return self._with_chunk_tokens(plan, lendable_bytes=resident_bytes)

    def _plan_expert_cache(self, base: MemoryPlan, slots: SlotLayout) -> MemoryPlan:
        """Plans for a budget that holds all the dense weights, and these slots for some of the experts."""
        spare_slots = slots.count - self._working_slots
        plan = replace(base, resident_bytes=self._all_dense_bytes, slots=slots, spare_slots=spare_slots)
        return self._with_chunk_tokens(plan, lendable_bytes=slots.bytes - self._working_slots * slots.largest_bytes)

    def _plan_resident(self, base: MemoryPlan, free_bytes: int) -> MemoryPlan:
        """Plans for a budget that holds all the weights. The rest goes to the embedding, and then to the scratch."""
        weight_map = self._weight_map
        free_bytes -= self._all_weights_bytes

        embedding_bytes = 0
        if weight_map.embedding and not weight_map.tied and not self._is_remote and not self._is_stateless:
            table_bytes = self._bytes_if_resident(weight_map.embedding)
            if table_bytes <= free_bytes:
                embedding_bytes = table_bytes
        free_bytes -= embedding_bytes

        wanted_scratch_bytes = max(base.scratch_bytes, self._resident_scratch_bytes(base.context))
        plan = replace(
            base,
            scratch_bytes=min(base.scratch_bytes + _align_down(free_bytes), wanted_scratch_bytes),
            resident_bytes=self._all_dense_bytes + embedding_bytes,
            slots=weight_map.all_slots,
            embedding_resident=embedding_bytes > 0,
        )
        return self._with_chunk_tokens(plan, lendable_bytes=0)

    def _slots_within(self, max_bytes: int) -> SlotLayout:
        """Returns the most expert slots that `max_bytes` pays for. The working slots come first."""
        return self._weight_map.all_slots.scaled_to_fit(
            max_bytes, min_largest=self._working_slots, overhead_per_slot=_BYTES_PER_SLOT
        )

    def _with_chunk_tokens(self, plan: MemoryPlan, lendable_bytes: int) -> MemoryPlan:
        """Sets `chunk_tokens` to the largest batch whose activations fit in the scratch and what it can borrow."""
        batch_sizes = range(1, self._max_chunk_tokens(plan.context) + 1)
        chunk_tokens = bisect_right(batch_sizes, plan.scratch_bytes + lendable_bytes, key=self._scratch_bytes)
        return replace(plan, chunk_tokens=chunk_tokens)

    # The state of sequences.

    def _plan_state(self, budget: int, context: int) -> MemoryPlan:
        """Returns the base plan with as much KV cache and recurrent state as this budget should give them."""
        base = self._base_plan(context)
        surplus_bytes = budget - self._minimum_for(base)
        if surplus_bytes < 0:
            return self._plan_spilled_state(budget, context)
        if self._workload.allocation:
            return base
        if self._workload.serving:
            return self._plan_server_state(base, budget, surplus_bytes)
        if self._is_stateless:
            return base

        # Where each further sequence needs state of its own, take as many as their share holds.
        for sequences in range(self._workload.sequences, base.sequences, -1):
            larger = self._base_plan(context, sequences=sequences)
            share = _SECOND_SEQUENCE_SHARE if sequences == 2 else _EXTRA_SEQUENCES_SHARE
            if larger.peak_bytes - base.peak_bytes <= surplus_bytes * share:
                return larger
        return base

    def _plan_spilled_state(self, budget: int, context: int) -> MemoryPlan:
        """Plans a KV cache that does not fit. Its heap gets half of the memory above the minimum."""
        base = self._base_plan(context, spilling=True)
        extra_bytes = _align_down(int(_RESIDENT_KV_SHARE * (budget - self._minimum_for(base))))
        return replace(base, kv_heap_bytes=base.kv_heap_bytes + extra_bytes)

    def _plan_server_state(self, base: MemoryPlan, budget: int, surplus_bytes: int) -> MemoryPlan:
        """Plans a server's KV cache, which gets more sequences and more pages than one context needs."""
        context = base.context
        has_limit = self._cache_shape.limit is not None
        free_bytes = budget - base.peak_bytes
        extra_bytes = min(surplus_bytes, self._kv_share_bytes(free_bytes + base.kv_bytes, context) - base.kv_bytes)

        def cost_bytes(sequences: int, pages: int = 0) -> int:
            return self._base_plan(context, sequences=sequences, pages=pages).peak_bytes - base.peak_bytes

        # Sequences may take half of the extra memory. With a limit they may take it all, since it has no shared pages.
        sequence_bytes = max(extra_bytes if has_limit else extra_bytes / 2, surplus_bytes * _EXTRA_SEQUENCES_SHARE)
        larger_counts = range(base.sequences + 1, self._workload.sequences + 1)
        sequences = base.sequences + bisect_right(larger_counts, sequence_bytes, key=cost_bytes)
        if sequences == 1 and cost_bytes(sequences=2) <= surplus_bytes * _SECOND_SEQUENCE_SHARE:
            sequences = 2
        if has_limit:
            return self._base_plan(context, sequences=sequences)

        # Pages take the rest, up to what the running requests can use.
        all_weights_fit = free_bytes >= self._all_weights_bytes
        tokens_per_request = context if all_weights_fit else min(context, _SERVED_TOKENS_PER_REQUEST)
        page_counts = range(1, self._workload.running * pages_for(tokens_per_request) + 1)
        pages = bisect_right(page_counts, extra_bytes, key=lambda count: cost_bytes(sequences, pages=count))
        return self._base_plan(context, sequences=sequences, pages=pages)

    def _kv_share_bytes(self, shared_bytes: int, context: int) -> float:
        """Returns how much of the memory that it shares with the weights the KV cache may take without being asked."""
        if not self._workload.serving:
            return shared_bytes / 4
        # A server's cache gets an eighth at least. It takes all that the weights leave or, if they do not fit, as much
        # as they lack, so that their reads at most double. That never goes beyond half.
        spare_bytes = shared_bytes - self._all_weights_bytes - self._resident_scratch_bytes(context)
        if spare_bytes > 0:
            return max(shared_bytes / 8, spare_bytes)
        return max(shared_bytes / 8, min(-spare_bytes, shared_bytes / 2))

    def _longest_context(self, base: MemoryPlan, extra_bytes: float, max_tokens: int) -> int:
        """Returns the longest context, in whole pages, that costs at most `extra_bytes` more than that of `base`."""
        contexts = range(round_up(base.context, ops.PAGE_TOKENS), max_tokens + 1, ops.PAGE_TOKENS)
        fitting = bisect_right(
            contexts, extra_bytes, key=lambda context: self._base_plan(context).peak_bytes - base.peak_bytes
        )
        return contexts[fitting - 1] if fitting else base.context

    # The base plan.

    def _base_plan(self, context: int, *, sequences: int = 1, pages: int = 0, spilling: bool = False) -> MemoryPlan:
        """Returns a plan with everything but the matrices: no resident weight, no ring and no expert slot.

        It has at least this many `sequences` and `pages`. Unless it is `spilling`, its KV heap holds them all.
        """
        shape = self._cache_shape
        states = self._weight_map.needs.states
        if allocation := self._workload.allocation:
            pages, sequences, chunk_tokens = allocation
            request_bytes = chunk_tokens * _BYTES_PER_PROMPT_TOKEN
        else:
            chunk_tokens = context if self._is_stateless else min(context, _MIN_PREFILL_TOKENS)
            if shape.is_exact and not states.layers:  # a sequence then has nothing of its own, so more cost nothing
                pages = max(pages, shape.min_pages(context, sequences=1))
                sequences = self._workload.sequences
            else:
                pages = max(pages, shape.min_pages(context, sequences))
            request_bytes = self._request_overhead_bytes(context, pages=pages, sequences=sequences)

        kv = KVCacheConfig(shape, pages=pages, sequences=sequences, stateless=self._is_stateless, context=context)
        return MemoryPlan(
            context=context,
            chunk_tokens=chunk_tokens,
            overhead_bytes=self._fixed_overhead_bytes + request_bytes + kv.overhead_bytes(),
            scratch_bytes=self._scratch_bytes(chunk_tokens),
            staging_bytes=self._staging_bytes,
            vector_bytes=self._vector_bytes,
            repack_bytes=round_up(self._weight_map.repack_bytes, ALIGNMENT),
            kv=kv,
            kv_heap_bytes=kv.min_bytes if spilling else kv.max_bytes,
            recurrent_state_bytes=round_up(
                states.blocks_per_sequence(stateless=self._is_stateless) * states.bytes, ALIGNMENT
            ),
            resident_bytes=0,
            weight_chunk_bytes=self.resident_chunk_bytes,
            is_remote=self._is_remote,
            running=self._workload.running,
        )

    def _minimum_for(self, base: MemoryPlan) -> int:
        """Returns the smallest budget for a base plan: that, a ring for the dense weights, and one for any experts."""
        rings = 2 if self._weight_map.experts else 1
        return base.peak_bytes + rings * self._min_ring_bytes

    def _request_overhead_bytes(self, context: int, *, pages: int, sequences: int) -> int:
        """Returns what requests take outside the arena: their text and ids, a server's buffers, and any draft model."""
        workload = self._workload
        total = self._max_chunk_tokens(context) * _BYTES_PER_PROMPT_TOKEN + context * workload.bytes_per_context_token
        if self._cache_shape.limit:
            total += context * _BYTES_PER_LIMITED_TOKEN + ENCODING_BYTES
            cached_tokens = sequences * context
        else:
            cached_tokens = pages * ops.PAGE_TOKENS
        total += cached_tokens * workload.bytes_per_cached_token
        if workload.draft_bytes:
            total += workload.draft_bytes(pages, sequences)
        return total

    def _max_chunk_tokens(self, context: int) -> int:
        """Returns the most tokens that a batch may have at any budget."""
        if self._workload.allocation:
            return self._workload.allocation.chunk_tokens
        if self._cache_shape.limit and not self._is_stateless:
            return min(context, _LIMITED_PREFILL_TOKENS)
        return context

    def _scratch_bytes(self, tokens: int) -> int:
        return round_up(self._weight_map.scratch_bytes(tokens), ALIGNMENT)

    def _resident_scratch_bytes(self, context: int) -> int:
        """Returns the most scratch that is worth having when all the weights are resident."""
        return self._scratch_bytes(min(context, self.resident_prefill_tokens))

    def _bytes_if_resident(self, weight: Weight) -> int:
        return sum(chunk.footprint_bytes for chunk in split_weights([weight], self.resident_chunk_bytes))

    @cached_property
    def _staging_bytes(self) -> int:
        """The size of a buffer that holds several of the largest vector, or of the largest row that is read alone."""
        weight_map = self._weight_map
        read_by_row = [weight_map.embedding] if weight_map.embedding else []
        if weight_map.head and not weight_map.head.unsplittable:
            read_by_row += split_adapters(weight_map.head)
        rows = weight_map.all_vectors() + [weight.slice_rows(0, 1) for weight in read_by_row]
        return _STAGED_ROWS * max(max_footprint_bytes([row]) for row in rows)

    @cached_property
    def _vector_bytes(self) -> int:
        sizes = (ops.activation_bytes(1, vector.columns) for vector in self._weight_map.all_vectors())
        return round_up(sum(sizes), ALIGNMENT)


def _cost_bytes(slots: SlotLayout) -> int:
    """Returns what expert slots take, inside the arena and outside it."""
    return slots.bytes + slots.count * _BYTES_PER_SLOT


def _align_down(size_bytes: int) -> int:
    return size_bytes - size_bytes % ALIGNMENT
