"""`MemoryPlan`, which says how a budget is spent, and so how the arena is laid out:

    KV heap | scratch | spare | embedding | spare expert slots | dense weights and their ring | fixed parts

The sizes are those during a short chat. Everything before the fixed parts is one elastic region. The heap grows at its
low end and pushes the scratch ahead of it, and a hole above the scratch pays for what is in use outside the arena. They
take the spare memory first, then the embedding, cached experts and dense weights, which are read back afterwards.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tightfit.kv.cache_config import KVCacheConfig
from tightfit.kv.eviction import pages_for
from tightfit.kv.paged_cache import KVCapacity
from tightfit.kv.spill_window import window_bytes
from tightfit.memory.slot_layout import NO_SLOTS, SlotLayout
from tightfit.memory.weight_map import WeightMap
from tightfit.sizes import KIB, MIB, round_up

SHORT_CHAT_TOKENS = 256
"""The length of the sequence that a plan's sizes are for."""

# Python objects and temporaries, which are outside the arena.
BYTES_PER_SLOT = KIB
BYTES_PER_BATCH_TOKEN = KIB  # its id, its phase and its routes

_OVERDRAFT_STEP_BYTES = MIB  # so that the end of the heap seldom moves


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
    """What is outside the arena at all times."""
    scratch_bytes: int
    """For activations. A batch that needs more borrows it."""
    staging_bytes: int
    """For vectors and single rows of weights, between being read and being converted to float32."""
    vector_bytes: int
    """For norms and other small tensors, as float32."""
    repack_bytes: int
    """For rearranging packed weights, such as GPTQ's, once they are read."""
    kv: KVCacheConfig
    heap_bytes: int
    """For the KV cache's pages."""
    max_heap_bytes: int
    """How far the heap may grow. Further pages spill to disk."""
    recurrent_state_bytes: int
    """The recurrent state of one sequence."""
    is_elastic: bool
    """Whether the heap grows and the arena lends. If not, the heap has its full size and loans are in the overhead."""
    heap_overdraft_bytes: int = 0
    """The part of `max_heap_bytes` that loans and block tables may claim. Pages then spill to make way."""
    spare_bytes: int = 0
    """What no weight needs. It stays with the system until the heap, the scratch or a loan wants it."""
    embedding_bytes: int = 0
    """For an embedding table that is resident, and is not tied to the head."""
    dense_bytes: int = 0
    """For the dense weights that stay in memory. The rest of them stream through the ring."""
    ring_bytes: int = 0
    """It is 0 if all the dense weights are resident."""
    lending_ring_bytes: int = 0
    """The size of the ring while dense weights are lent. If `ring_bytes` is 0, it takes the place of some of them."""
    weight_chunk_bytes: int | None = None
    """The size of the chunks that matrices are split into, or None if they are not split."""
    slots: SlotLayout = NO_SLOTS
    """The cache of experts."""
    spare_slots: int = 0
    """How many of the first slots may be lent. The others, the working slots, never are."""
    expert_ring_bytes: int = 0
    """A ring that experts stream through in place of slots, when they are too large to hold whole."""
    extra_read_threads: int = 0
    """Beyond the few that every reader has. Their memory is part of `overhead_bytes`."""
    idle_pages: int | None = None
    """The most pages that cached prefixes may hold, or None if they cost the weights nothing."""
    is_remote: bool = False
    """Whether a read may have to cross the network, in which case nothing is read that might not be used."""
    running: int = 1
    """The most requests in one batch."""
    loanable_bytes: int = 0
    """How much `MemoryLoans` can lend at once, for use outside the arena."""
    task_loan_bytes: int = 0
    """The part of that which is for the engine's tasks."""
    draft_loan_bytes: int = 0
    """The part of that which is for a draft model."""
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
            idle_pages=self.idle_pages,
        )

    @property
    def expert_slots(self) -> int:
        return self.slots.count

    @property
    def resident_bytes(self) -> int:
        """The dense weights and the embedding that stay in memory."""
        return self.dense_bytes + self.embedding_bytes

    @property
    def buffer_bytes(self) -> int:
        """The parts of the arena that hold only temporary data."""
        return self.scratch_bytes + self.ring_bytes + self.expert_ring_bytes + self.repack_bytes + self.staging_bytes

    @property
    def kv_bytes(self) -> int:
        """The state of all sequences during a short chat: KV pages and recurrent state."""
        return self.heap_bytes + self.sequences * self.recurrent_state_bytes

    @property
    def max_kv_bytes(self) -> int:
        """The state of all sequences when the cache is full, in memory and on disk."""
        return self.kv.max_bytes + self.sequences * self.recurrent_state_bytes

    @property
    def max_unspilled_bytes(self) -> int:
        """The most KV pages that stay in memory. A heap that may spill also has the window that reads them back."""
        if self.max_heap_bytes >= self.kv.max_bytes:
            return self.max_heap_bytes
        return self.max_heap_bytes - window_bytes(self.kv.shape, spare_bytes=self.max_heap_bytes - self.kv.min_bytes)

    @property
    def arena_bytes(self) -> int:
        weight_bytes = self.resident_bytes + self.slots.bytes + self.vector_bytes
        return self.buffer_bytes + weight_bytes + self.kv_bytes + self.spare_bytes

    @property
    def peak_bytes(self) -> int:
        """The most memory that the plan uses, which is never more than its budget."""
        return self.overhead_bytes + self.arena_bytes + self.expert_slots * BYTES_PER_SLOT

    def is_resident(self, weight_map: WeightMap) -> bool:
        """Returns whether the arena holds all the dense weights and all the experts during a short chat."""
        return not self.ring_bytes and self.expert_slots == weight_map.expert_count

    def table_bytes(self, longest: int) -> int:
        """Returns what the block tables take beyond those of one sequence, if none has more than `longest` tokens."""
        kv = self.kv._replace(context=min(longest, self.context))
        return max(0, kv.overhead_bytes() - kv._replace(sequences=1).overhead_bytes())

    @cached_property
    def max_table_bytes(self) -> int:
        return self.table_bytes(self.context)

    def max_hole_bytes(self, batch_tokens: int) -> int:
        """Returns the most that the arena may have to give back to the system during a batch of this size."""
        if not self.is_elastic:
            return 0
        return self.loanable_bytes + self.max_table_bytes + batch_tokens * BYTES_PER_BATCH_TOKEN

    def heap_limit(self, claimed_bytes: int) -> int:
        """Returns how far the heap may grow while loans and block tables take `claimed_bytes`."""
        unclaimed_bytes = self.loanable_bytes + self.max_table_bytes - claimed_bytes
        lacking_bytes = round_up(max(0, self.heap_overdraft_bytes - unclaimed_bytes), _OVERDRAFT_STEP_BYTES)
        return self.max_heap_bytes - min(self.heap_overdraft_bytes, lacking_bytes)

    def sequence_bytes(self, tokens: int) -> int:
        """Returns the size of the KV pages of one sequence of this length."""
        return self.kv._replace(pages=self.kv.shape.min_pages(tokens, 1), sequences=1).max_bytes
