"""The memory planner: a pure function from a model's needs and a budget to a `MemoryPlan`.

A budget is spent in this order:

1. What no budget can do without: the overhead outside the arena, the scratch for a short batch, the norms, one
   sequence's state, the least KV heap, the loans, and a ring to stream weights through. That is the minimum.
2. A share for the state of more sequences and, on a server, for the block tables of more KV pages.
3. The weights, which `WeightPlanner` places. They also get the memory of the loans, for as long as nobody borrows it.
"""

from bisect import bisect_right
from dataclasses import replace
from functools import cache, cached_property

from tightfit import ops
from tightfit.kv.cache_config import KVCacheConfig
from tightfit.kv.cache_shape import CacheShape
from tightfit.kv.eviction import pages_for
from tightfit.kv.options import KVOptions
from tightfit.kv.recurrent_state import sequence_bytes
from tightfit.memory.plan import BYTES_PER_BATCH_TOKEN, MemoryPlan
from tightfit.memory.row_reader import split_adapters
from tightfit.memory.weight_chunks import max_footprint_bytes
from tightfit.memory.weight_map import WeightMap
from tightfit.memory.weight_planner import CPU_TUNING, WeightPlanner
from tightfit.memory.workload import SINGLE_USER, DraftBytes, Workload
from tightfit.platform.arena import ALIGNMENT
from tightfit.sizes import KIB, MIB, round_up

_MIN_PREFILL_TOKENS = 64  # every plan has the scratch for a batch of this many
_STAGED_ROWS = 16
_MIN_EXACT_SEQUENCES = 2  # so that a conversation can go on from its last prompt
_MAX_BASE_TABLE_BYTES = 4 * MIB  # what the smallest budget gives the block tables of any further sequences

# Shares of the memory above the minimum.
_EXTRA_SEQUENCES_SHARE = 1 / 16  # for the state of further sequences
_SECOND_SEQUENCE_SHARE = 1 / 4  # for the second alone, which lets a conversation go on from its last prompt
_CONCURRENT_PAGES_SHARE = 1 / 2  # that a server's requests may fill together, before one is preempted
_DRAFT_HEAP_DIVISOR = 4  # a draft model's KV cache may grow to a quarter

_SERVED_TOKENS_PER_REQUEST = 1024  # the most that a fixed heap gives a running request at the weights' expense

# Python objects and temporaries, which are outside the arena.
_BYTES_PER_STATELESS_TOKEN = 3 * KIB  # the text that it came from, and its id, phase and routes
_BYTES_PER_LOGIT = 4
_BYTES_PER_VOCABULARY_ENTRY = 48  # the sampler's sorting
_HOLE_EDGE_BYTES = 128 * KIB  # the system takes back only whole pages, which may be of 64 KiB


class ArenaPlanner:
    """Makes the plans of one model and workload, for any budget and context. Budgets are in bytes.

    It reads no weight and measures nothing, so the same arguments give the same plan on any machine. Every plan starts
    from a base plan, which holds no weights. `_plan_state` chooses its pages and its sequences.
    """

    # The planner for a GPU overrides these.
    tuning = CPU_TUNING
    is_on_gpu = False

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
        self._is_elastic = not self.is_on_gpu and not stateless
        self._workload = workload
        self._cache_shape = CacheShape(weight_map.needs.attention_specs, kv)
        self._recurrent_bytes = sequence_bytes(weight_map.needs.recurrent_bytes, stateless=stateless)
        self._weights = WeightPlanner(weight_map, self.tuning, remote=remote, is_bulk=workload.is_bulk)
        self._cheap_sequences = cache(self._count_cheap_sequences)

        sampler_bytes = vocab_size * (_BYTES_PER_LOGIT * workload.running + _BYTES_PER_VOCABULARY_ENTRY)
        self._fixed_overhead_bytes = overhead_bytes + sampler_bytes + self._weights.overhead_bytes

    def minimum(self, context: int) -> int:
        """Returns the smallest budget for a context."""
        return self._weights.minimum(self._base_plan(context))

    def plan(self, budget: int, context: int) -> MemoryPlan:
        """Returns the plan for a budget, which must be at least `minimum(context)`."""
        base = self._plan_state(budget, context)
        if self._is_elastic:
            base = self._with_draft_heap(base, budget)
        has_fixed_chunk = self._is_stateless or self._workload.allocation is not None
        max_chunk_tokens = base.chunk_tokens if has_fixed_chunk else context
        if self._workload.longest_unsplit:  # such prompts take no pages, so a batch may have more than one context
            max_chunk_tokens = max(context, self._weights.streaming_prefill_tokens)
        return self._weights.plan(base, budget, max_chunk_tokens=max_chunk_tokens)

    # The state of sequences.

    def _plan_state(self, budget: int, context: int) -> MemoryPlan:
        """Returns the base plan with as many pages and sequences as this budget should give it."""
        base = self._base_plan(context)
        surplus_bytes = budget - self._weights.minimum(base)
        if self._workload.allocation or self._is_stateless:
            return base
        if self._workload.serving:
            return self._plan_server_state(base, budget, surplus_bytes)

        # Where each further sequence needs state of its own, take as many as their share holds.
        for sequences in range(self._workload.sequences, base.sequences, -1):
            larger = self._base_plan(context, sequences=sequences)
            share = _SECOND_SEQUENCE_SHARE if sequences == 2 else _EXTRA_SEQUENCES_SHARE
            if larger.peak_bytes - base.peak_bytes <= surplus_bytes * share:
                return larger
        return base

    def _plan_server_state(self, base: MemoryPlan, budget: int, surplus_bytes: int) -> MemoryPlan:
        """Plans a server's KV cache, which gets more sequences and more pages than one context needs."""
        context = base.context
        has_limit = self._cache_shape.limit is not None
        free_bytes = budget - base.peak_bytes
        extra_bytes = min(surplus_bytes, self._kv_share_bytes(free_bytes + base.kv_bytes, context) - base.kv_bytes)

        def cost_bytes(sequences: int) -> int:
            return self._base_plan(context, sequences=sequences).peak_bytes - base.peak_bytes

        # Sequences may take half of the extra memory. With a limit they may take it all, since it has no shared pages.
        sequence_bytes = max(extra_bytes if has_limit else extra_bytes / 2, surplus_bytes * _EXTRA_SEQUENCES_SHARE)
        larger_counts = range(base.sequences + 1, self._workload.sequences + 1)
        sequences = base.sequences + bisect_right(larger_counts, sequence_bytes, key=cost_bytes)
        if sequences == 1 and cost_bytes(sequences=2) <= surplus_bytes * _SECOND_SEQUENCE_SHARE:
            sequences = 2
        if has_limit:
            return self._base_plan(context, sequences=sequences)

        def filled_cost_bytes(pages: int) -> int:
            plan = self._base_plan(context, sequences=sequences, pages=pages)
            return plan.peak_bytes - base.peak_bytes + plan.kv.max_bytes - plan.heap_bytes

        # Pages beyond one context are there only if they need not spill, and only for the running requests.
        tokens_per_request = context
        if self._workload.is_bulk:
            extra_bytes = surplus_bytes + base.loanable_bytes
        elif self._is_elastic:
            extra_bytes = max(extra_bytes, surplus_bytes * _CONCURRENT_PAGES_SHARE)
        elif free_bytes < self._weights.all_weights_bytes:
            tokens_per_request = min(context, _SERVED_TOKENS_PER_REQUEST)
        page_counts = range(1, self._workload.running * pages_for(tokens_per_request) + 1)
        pages = bisect_right(page_counts, extra_bytes, key=filled_cost_bytes)
        return self._base_plan(context, sequences=sequences, pages=pages)

    def _kv_share_bytes(self, shared_bytes: int, context: int) -> float:
        """Returns how much of the memory that it shares with the weights may be set aside for the sequences' state."""
        if not self._workload.serving:
            return shared_bytes / 4
        # A server's cache gets an eighth at least. It takes all that the weights leave or, if they do not fit, as much
        # as they lack, so that their reads at most double. That never goes beyond half.
        scratch_bytes = self._weights.scratch_bytes(min(context, self.tuning.resident_prefill_tokens))
        spare_bytes = shared_bytes - self._weights.all_weights_bytes - scratch_bytes
        if spare_bytes > 0:
            return max(shared_bytes / 8, spare_bytes)
        return max(shared_bytes / 8, min(-spare_bytes, shared_bytes / 2))

    def _with_draft_heap(self, base: MemoryPlan, budget: int) -> MemoryPlan:
        """Lets a draft model borrow more than its least, so that its KV cache spills later."""
        draft = self._draft_bytes(base.kv.pages, base.sequences)
        share_bytes = (budget - self._weights.minimum(base)) // _DRAFT_HEAP_DIVISOR // ALIGNMENT * ALIGNMENT
        more_bytes = min(draft.max_loan - draft.min_loan, share_bytes)
        return replace(
            base,
            spare_bytes=base.spare_bytes + more_bytes,
            loanable_bytes=base.loanable_bytes + more_bytes,
            draft_loan_bytes=base.draft_loan_bytes + more_bytes,
        )

    # The base plan.

    def _base_plan(self, context: int, *, sequences: int = 1, pages: int = 0) -> MemoryPlan:
        """Returns a plan with everything but the matrices: no resident weight, no ring and no expert slot.

        It has at least this many `sequences` and `pages`. If it is elastic, its heap is the least that works, and its
        spare memory is what the largest hole takes.
        """
        shape = self._cache_shape
        workload = self._workload
        if workload.allocation:
            pages, sequences, chunk_tokens = workload.allocation
        else:
            min_chunk_tokens = max(_MIN_PREFILL_TOKENS, workload.longest_unsplit)
            chunk_tokens = context if self._is_stateless else min(context, min_chunk_tokens)
            if shape.is_exact and not self._recurrent_bytes:
                alone = KVCacheConfig(shape, pages=pages_for(context), sequences=1, stateless=self._is_stateless)
                sequences = max(sequences, self._cheap_sequences(context))
                # With sliding layers, a snapshot of the prompt must fit beside an answer that fills the context.
                pages = max(pages, alone.pages if alone.can_truncate else shape.min_pages(context, sequences))
            else:
                pages = max(pages, shape.min_pages(context, sequences))
        pages = max(pages, pages_for(workload.longest_masked))
        longest = max(context, workload.longest_masked)
        kv = KVCacheConfig(shape, pages=pages, sequences=sequences, stateless=self._is_stateless, context=longest)
        heap_bytes = round_up(kv.min_bytes if self._is_elastic else kv.max_bytes, ALIGNMENT)

        cached_tokens = sequences * context if shape.limit else pages * ops.PAGE_TOKENS
        set_aside_bytes, loanable_bytes, task_loan_bytes = (
            reserve.bytes(context=context, cached_tokens=cached_tokens)
            for reserve in (workload.set_aside, workload.loanable, workload.for_tasks)
        )
        draft = self._draft_bytes(pages, sequences)
        plan = MemoryPlan(
            context=context,
            chunk_tokens=chunk_tokens,
            overhead_bytes=self._fixed_overhead_bytes + set_aside_bytes + draft.fixed,
            scratch_bytes=self._weights.scratch_bytes(chunk_tokens),
            staging_bytes=self._staging_bytes,
            vector_bytes=self._vector_bytes,
            repack_bytes=round_up(self._weight_map.repack_bytes, ALIGNMENT),
            kv=kv,
            heap_bytes=heap_bytes,
            max_heap_bytes=heap_bytes,
            recurrent_state_bytes=round_up(self._recurrent_bytes, ALIGNMENT),
            is_elastic=self._is_elastic,
            is_remote=self._is_remote,
            running=workload.running,
            loanable_bytes=loanable_bytes + task_loan_bytes + draft.min_loan,
            task_loan_bytes=task_loan_bytes,
            draft_loan_bytes=draft.min_loan,
        )
        if not self._is_elastic:
            return replace(plan, overhead_bytes=plan.overhead_bytes + self._unlent_bytes(plan))
        table_bytes = kv.overhead_bytes() - plan.max_table_bytes
        return replace(
            plan,
            overhead_bytes=plan.overhead_bytes + table_bytes + _HOLE_EDGE_BYTES,
            spare_bytes=round_up(plan.max_hole_bytes(chunk_tokens), ALIGNMENT),
        )

    def _count_cheap_sequences(self, context: int) -> int:
        """Returns how many sequences even the smallest budget has, if they share all but their block tables."""
        most = self._workload.sequences
        if not self._is_elastic:
            return most
        alone = KVCacheConfig(self._cache_shape, pages=pages_for(context), sequences=1, context=context)
        affordable = bisect_right(
            range(1, most + 1),
            alone.overhead_bytes() + _MAX_BASE_TABLE_BYTES,
            key=lambda sequences: alone._replace(sequences=sequences).overhead_bytes(),
        )
        return max(affordable, min(most, _MIN_EXACT_SEQUENCES))

    def _unlent_bytes(self, base: MemoryPlan) -> int:
        """Returns what a plan that is not elastic sets aside, in place of a hole."""
        if self._is_stateless:
            batch_bytes = base.chunk_tokens * _BYTES_PER_STATELESS_TOKEN
        elif self._workload.allocation:
            batch_bytes = base.chunk_tokens * BYTES_PER_BATCH_TOKEN
        else:
            batch_bytes = min(base.context, self._weights.streaming_prefill_tokens) * BYTES_PER_BATCH_TOKEN
        return base.loanable_bytes + base.kv.overhead_bytes(on_gpu=self.is_on_gpu) + batch_bytes

    def _draft_bytes(self, pages: int, sequences: int) -> DraftBytes:
        return self._workload.draft_bytes(pages, sequences) if self._workload.draft_bytes else DraftBytes()

    @cached_property
    def _staging_bytes(self) -> int:
        """The size of a buffer that holds several of the largest vector, or of the largest row that is read alone."""
        weight_map = self._weight_map
        read_by_row = [weight_map.embedding] if weight_map.embedding else []
        read_by_row += weight_map.table_parts()
        if weight_map.head and not weight_map.head.unsplittable:
            read_by_row += split_adapters(weight_map.head)
        rows = weight_map.all_vectors() + [weight.slice_rows(0, 1) for weight in read_by_row]
        return _STAGED_ROWS * max((max_footprint_bytes([row]) for row in rows), default=0)

    @cached_property
    def _vector_bytes(self) -> int:
        sizes = (ops.activation_bytes(1, vector.columns) for vector in self._weight_map.all_vectors())
        return round_up(sum(sizes), ALIGNMENT)
