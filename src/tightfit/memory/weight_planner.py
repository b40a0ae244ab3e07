"""Gives the weights what a budget has beyond a base plan, and decides how much of that they may have to lend.

The dense weights come first, since every token uses them. Those that do not fit stream through a ring. A dense weight
saves a read on every token and an expert only on some, so slots for experts come next. Last is the embedding table, of
which a token uses one row. They are lent in the opposite order.
"""

from bisect import bisect_right
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from tightfit.memory.plan import BYTES_PER_SLOT, SHORT_CHAT_TOKENS, MemoryPlan
from tightfit.memory.slot_layout import NO_SLOTS, SlotLayout
from tightfit.memory.weight_chunks import split_weights
from tightfit.memory.weight_map import WeightMap
from tightfit.platform.arena import ALIGNMENT
from tightfit.platform.async_reader import EXTRA_THREAD_BYTES, MAX_EXTRA_THREADS
from tightfit.sizes import KIB, MIB, round_up

_CHUNKS_PER_RING = 4
_MIN_CHUNK_BYTES = MIB
_MAX_CHUNKS = 4096
_BYTES_PER_CHUNK = KIB  # its Python objects
_RING_DIVISOR = 16  # the ring gets a sixteenth of the memory for weights
_REMOTE_RING_DIVISOR = 4  # a network needs far more in flight than a disk
_READ_THREADS_DIVISOR = 64  # further threads for reading get at most this small a part of the surplus
_MIN_WORKING_SLOTS = 2  # one expert runs while the next is read

# Where the KV cache wants the same memory, the largest batch gets half. In bulk it gets a sixteenth, since the pages of
# more answers save more passes than longer chunks of their prompts do.
_BATCH_DIVISOR = 2
_BULK_BATCH_DIVISOR = 16

# Cached prefixes may take a sixteenth of the weights' memory, or more if that adds at most a quarter to their reads.
_IDLE_PAGES_DIVISOR = 16
_IDLE_READS_DIVISOR = 4


class DeviceTuning(NamedTuple):
    """The sizes that suit one kind of device."""

    resident_prefill_tokens: int
    """The largest batch that is worth its scratch when all weights are resident, and so there are no reads to share."""
    streaming_prefill_tokens: int
    """A batch of this size hides the reading of dense weights from a disk."""
    resident_chunk_bytes: int | None
    """The size of a weight chunk when no dense weight ever streams. None leaves each matrix whole."""
    streamed_chunk_bytes: int
    """The size of a weight chunk when they may, if the ring is large enough."""
    max_ring_bytes: int


CPU_TUNING = DeviceTuning(
    resident_prefill_tokens=512,
    streaming_prefill_tokens=4096,
    resident_chunk_bytes=None,
    streamed_chunk_bytes=4 * MIB,
    max_ring_bytes=64 * MIB,
)


class WeightPlanner:
    """Completes the base plans of one model."""

    def __init__(self, weight_map: WeightMap, tuning: DeviceTuning, *, remote: bool, is_bulk: bool = False) -> None:
        self._weight_map = weight_map
        self._tuning = tuning
        self._is_remote = remote
        self._batch_divisor = _BULK_BATCH_DIVISOR if is_bulk else _BATCH_DIVISOR
        self._dense_bytes = cache(self._measure_dense_bytes)

        # A weight chunk holds at least one row, and is large enough that a huge model does not have too many.
        self.min_chunk_bytes = max(
            min(_MIN_CHUNK_BYTES, weight_map.largest_matrix_bytes // _CHUNKS_PER_RING),
            weight_map.dense_bytes // _MAX_CHUNKS,
            weight_map.largest_row_bytes,
        )
        ring_entry_bytes = round_up(self.min_chunk_bytes, ALIGNMENT) + weight_map.chunk_slack_bytes
        self._min_ring_bytes = max(_CHUNKS_PER_RING * ring_entry_bytes, 2 * weight_map.largest_unsplittable_bytes)

        max_chunks = len(list(weight_map.dense_weights())) + 2 * weight_map.dense_bytes // self.min_chunk_bytes
        self.overhead_bytes = max_chunks * _BYTES_PER_CHUNK
        self.all_weights_bytes = self._dense_bytes(tuning.resident_chunk_bytes) + _cost_bytes(weight_map.all_slots)
        """What it costs to make the dense weights and the experts resident."""
        slowness = max(1, weight_map.sparsity // 4) * (4 if remote else 1)
        self.streaming_prefill_tokens = tuning.streaming_prefill_tokens * slowness
        """The largest useful batch. Sparse experts and a network both need more tokens to hide their reads."""

        # Working slots hold the experts that one token uses in any one layer, so they are of the largest size.
        top_k = max((experts.needs.top_k for experts in weight_map.experts.values()), default=0)
        self._working_slots = min(weight_map.expert_count, max(_MIN_WORKING_SLOTS, top_k))

    def minimum(self, base: MemoryPlan) -> int:
        """Returns the smallest budget for a base plan: that, a ring for the dense weights, and one for any experts."""
        all_slots = self._weight_map.all_slots
        if not all_slots.count:
            return base.peak_bytes + self._min_ring_bytes
        # Experts fill whatever is lendable, but the objects that describe their slots cannot be lent.
        lendable_bytes = base.heap_bytes + base.spare_bytes + 2 * self._min_ring_bytes if base.is_elastic else 0
        slots = min(all_slots.count, -(-lendable_bytes // all_slots.classes[0].slot_bytes))
        return base.peak_bytes + 2 * self._min_ring_bytes + round_up(slots * BYTES_PER_SLOT, ALIGNMENT)

    def scratch_bytes(self, tokens: int) -> int:
        return round_up(self._weight_map.scratch_bytes(tokens), ALIGNMENT)

    def plan(self, base: MemoryPlan, budget: int, *, max_chunk_tokens: int) -> MemoryPlan:
        """Returns the whole plan for a budget of at least `minimum(base)`."""
        resident_chunk_tokens = max(base.chunk_tokens, min(max_chunk_tokens, self._tuning.resident_prefill_tokens))
        if plan := self._plan_without_lending(base, budget, chunk_tokens=resident_chunk_tokens):
            return plan

        base = self._with_read_threads(base, budget)
        surplus_bytes = budget - self.minimum(base)
        short_chat = replace(base, heap_bytes=self._short_chat_heap_bytes(base, surplus_bytes // 4), spare_bytes=0)
        plan = self._place_weights(short_chat, budget - short_chat.peak_bytes, surplus_bytes)
        if plan.is_resident(self._weight_map):
            max_chunk_tokens = resident_chunk_tokens
        else:
            max_chunk_tokens = max(base.chunk_tokens, min(max_chunk_tokens, self.streaming_prefill_tokens))
        if not plan.is_elastic:
            return self._with_chunk_tokens(plan, self._elastic_bytes(plan) - plan.heap_bytes, max_chunk_tokens)
        plan = replace(plan, spare_bytes=_align_down(budget - plan.peak_bytes))
        return self._with_limits(plan, min_heap_bytes=base.heap_bytes, max_chunk_tokens=max_chunk_tokens)

    # A budget that holds everything at once.

    def _plan_without_lending(self, base: MemoryPlan, budget: int, *, chunk_tokens: int) -> MemoryPlan | None:
        """Returns a plan in which the weights never lend, or None if the budget is too small for that.

        A plan that is not elastic gives up its resident embedding and its larger batches first.
        """
        chunk_bytes = self._tuning.resident_chunk_bytes
        plan = replace(
            base,
            dense_bytes=self._dense_bytes(chunk_bytes),
            weight_chunk_bytes=chunk_bytes,
            slots=self._weight_map.all_slots,
        )
        embedding_bytes = self._embedding_bytes(base, chunk_bytes)
        if plan.is_elastic:
            max_heap_bytes = round_up(plan.kv.max_bytes, ALIGNMENT)
            heap_bytes = self._short_chat_heap_bytes(base, max_heap_bytes)
            max_used_bytes = max_heap_bytes + self._batch_bytes(plan, chunk_tokens)
            plan = replace(
                plan,
                chunk_tokens=chunk_tokens,
                heap_bytes=heap_bytes,
                max_heap_bytes=max_heap_bytes,
                spare_bytes=max_used_bytes - heap_bytes - plan.scratch_bytes,
                embedding_bytes=embedding_bytes,
            )
            return plan if plan.peak_bytes <= budget else None

        if plan.peak_bytes > budget:
            return None
        if plan.peak_bytes + embedding_bytes <= budget:
            plan = replace(plan, embedding_bytes=embedding_bytes)
        scratch_bytes = min(
            plan.scratch_bytes + _align_down(budget - plan.peak_bytes), self.scratch_bytes(chunk_tokens)
        )
        return self._with_chunk_tokens(replace(plan, scratch_bytes=scratch_bytes), scratch_bytes, chunk_tokens)

    # The weights during a short chat.

    def _with_read_threads(self, base: MemoryPlan, budget: int) -> MemoryPlan:
        """Spends a little of the surplus on threads, so that a fast disk can be given a deep queue."""
        if not base.is_elastic or self._is_remote:
            return base
        share_bytes = _align_down((budget - self.minimum(base)) // _READ_THREADS_DIVISOR)
        thread_bytes = min(share_bytes, MAX_EXTRA_THREADS * EXTRA_THREAD_BYTES)
        return replace(
            base,
            overhead_bytes=base.overhead_bytes + thread_bytes,
            extra_read_threads=thread_bytes // EXTRA_THREAD_BYTES,
        )

    def _short_chat_heap_bytes(self, base: MemoryPlan, max_extra_bytes: int) -> int:
        """Returns the heap for a short chat, which is at most `max_extra_bytes` more than that of `base`."""
        if not base.is_elastic:
            return base.heap_bytes
        wanted_bytes = round_up(base.sequence_bytes(min(base.context, SHORT_CHAT_TOKENS)), ALIGNMENT)
        return min(wanted_bytes, base.heap_bytes + _align_down(max_extra_bytes))

    def _place_weights(self, plan: MemoryPlan, free_bytes: int, surplus_bytes: int) -> MemoryPlan:
        """Gives `free_bytes` to the weights. `surplus_bytes` is what the budget has beyond the minimum.

        Rings and working slots are never lent, so they may grow only by shares of the surplus.
        """
        weight_map = self._weight_map
        ring_divisor = _REMOTE_RING_DIVISOR if self._is_remote else _RING_DIVISOR
        wanted_ring_bytes = min(min(free_bytes, self.all_weights_bytes) // ring_divisor, self._tuning.max_ring_bytes)
        max_ring_bytes = self._min_ring_bytes + surplus_bytes // 4
        ring_bytes = max(self._min_ring_bytes, _align_down(min(wanted_ring_bytes, max_ring_bytes)))
        fitting_chunk_bytes = _align_down(ring_bytes // _CHUNKS_PER_RING) - weight_map.chunk_slack_bytes
        chunk_bytes = max(self.min_chunk_bytes, min(self._tuning.streamed_chunk_bytes, fitting_chunk_bytes))
        plan = replace(plan, lending_ring_bytes=ring_bytes, weight_chunk_bytes=chunk_bytes)

        if not plan.is_elastic:  # its dense weights lend only if they stream anyway
            whole_bytes = self._dense_bytes(self._tuning.resident_chunk_bytes)
            slots = self._slots_within(free_bytes - whole_bytes)
            if slots.count and slots.count >= self._working_slots:
                return replace(
                    plan,
                    dense_bytes=whole_bytes,
                    lending_ring_bytes=0,
                    weight_chunk_bytes=self._tuning.resident_chunk_bytes,
                    slots=slots,
                    spare_slots=slots.count - self._working_slots,
                )

        # Working slots may take half of the weights' memory, or all that the dense weights leave. If that is too few of
        # them, experts stream through a ring of their own.
        dense_bytes = self._dense_bytes(chunk_bytes)
        working_bytes = max((free_bytes - ring_bytes) // 2, free_bytes - ring_bytes - dense_bytes)
        working_bytes = min(working_bytes, self._min_ring_bytes + surplus_bytes * 3 // 4)
        working_slots = min(self._working_slots, self._slots_within(working_bytes).count)
        slots = NO_SLOTS
        if working_slots >= _MIN_WORKING_SLOTS:
            slots = weight_map.all_slots.scaled(working_slots, min_largest=working_slots)
        elif weight_map.experts:
            plan = replace(plan, expert_ring_bytes=ring_bytes)
            free_bytes -= ring_bytes

        if dense_bytes + _cost_bytes(slots) > free_bytes:
            dense_bytes = _align_down(free_bytes - _cost_bytes(slots) - ring_bytes)
            return replace(plan, dense_bytes=dense_bytes, ring_bytes=ring_bytes, slots=slots)
        if slots.count:
            slots = self._slots_within(free_bytes - dense_bytes)
            plan = replace(plan, slots=slots, spare_slots=slots.count - working_slots)
        embedding_bytes = self._embedding_bytes(plan, chunk_bytes)
        if dense_bytes + _cost_bytes(weight_map.all_slots) + embedding_bytes <= free_bytes:
            plan = replace(plan, embedding_bytes=embedding_bytes)
        return replace(plan, dense_bytes=dense_bytes)

    def _slots_within(self, max_bytes: int) -> SlotLayout:
        """Returns the most expert slots that `max_bytes` pays for. The working slots come first."""
        return self._weight_map.all_slots.scaled_to_fit(
            max_bytes, min_largest=self._working_slots, overhead_per_slot=BYTES_PER_SLOT
        )

    def _measure_dense_bytes(self, chunk_bytes: int | None) -> int:
        chunks = split_weights(list(self._weight_map.dense_weights()), chunk_bytes)
        return sum(chunk.footprint_bytes for chunk in chunks)

    def _embedding_bytes(self, plan: MemoryPlan, chunk_bytes: int | None) -> int:
        """Returns what a resident embedding table takes, or 0 if there is none that is worth keeping."""
        weight_map = self._weight_map
        if not weight_map.embedding or weight_map.tied or self._is_remote or plan.kv.stateless:
            return 0
        return sum(chunk.footprint_bytes for chunk in split_weights([weight_map.embedding], chunk_bytes))

    # What the weights lend.

    def _elastic_bytes(self, plan: MemoryPlan) -> int:
        """Returns how much the heap, the scratch and the hole may take together."""
        spare_slot_bytes = sum(plan.slots.sizes()[: plan.spare_slots])
        total = plan.heap_bytes + plan.scratch_bytes + plan.spare_bytes + plan.embedding_bytes + spare_slot_bytes
        if plan.lending_ring_bytes:
            total += max(0, plan.dense_bytes + plan.ring_bytes - plan.lending_ring_bytes)
        return total

    def _with_limits(self, plan: MemoryPlan, *, min_heap_bytes: int, max_chunk_tokens: int) -> MemoryPlan:
        """Divides the elastic region between the largest batch and the largest heap.

        If both cannot have all they want, the batch may take its share. That costs decoding little: a KV page that
        spills for lack of that memory leaves it to weights, which need not be read. The heap may also grow into
        whatever of the hole's reserve is not in use.
        """
        elastic_bytes = self._elastic_bytes(plan)
        full_heap_bytes = round_up(plan.kv.max_bytes, ALIGNMENT)
        min_batch_bytes = self._batch_bytes(plan, plan.chunk_tokens)
        contested_bytes = elastic_bytes - min_heap_bytes - min_batch_bytes
        max_batch_bytes = max(min_batch_bytes + contested_bytes // self._batch_divisor, elastic_bytes - full_heap_bytes)
        plan = self._with_chunk_tokens(plan, max_batch_bytes, max_chunk_tokens)
        certain_heap_bytes = min(full_heap_bytes, elastic_bytes - self._batch_bytes(plan, plan.chunk_tokens))
        claimable_bytes = _align_down(plan.loanable_bytes + plan.max_table_bytes)
        overdraft_bytes = min(full_heap_bytes - certain_heap_bytes, claimable_bytes)

        weight_bytes = plan.dense_bytes + plan.slots.bytes
        lacking_bytes = max(0, min(weight_bytes, self.all_weights_bytes - weight_bytes))
        idle_bytes = plan.heap_bytes + plan.spare_bytes + plan.embedding_bytes
        idle_bytes += max(weight_bytes // _IDLE_PAGES_DIVISOR, lacking_bytes // _IDLE_READS_DIVISOR)
        idle_pages = plan.capacity.pages * idle_bytes // max(1, full_heap_bytes)
        return replace(
            plan,
            max_heap_bytes=certain_heap_bytes + overdraft_bytes,
            heap_overdraft_bytes=overdraft_bytes,
            idle_pages=idle_pages,
        )

    def _with_chunk_tokens(self, plan: MemoryPlan, max_batch_bytes: int, max_tokens: int) -> MemoryPlan:
        """Sets `chunk_tokens` to the largest batch that takes at most `max_batch_bytes`."""
        batch_sizes = range(1, max_tokens + 1)
        chunk_tokens = bisect_right(batch_sizes, max_batch_bytes, key=lambda tokens: self._batch_bytes(plan, tokens))
        return replace(plan, chunk_tokens=chunk_tokens)

    def _batch_bytes(self, plan: MemoryPlan, tokens: int) -> int:
        """Returns the most that a batch needs above the heap: its scratch, and the hole."""
        return self.scratch_bytes(tokens) + round_up(plan.max_hole_bytes(tokens), ALIGNMENT)


def _cost_bytes(slots: SlotLayout) -> int:
    """Returns what expert slots take, inside the arena and outside it."""
    return slots.bytes + slots.count * BYTES_PER_SLOT


def _align_down(size_bytes: int) -> int:
    return size_bytes - size_bytes % ALIGNMENT
