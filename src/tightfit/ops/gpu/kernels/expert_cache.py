"""Triton kernels for an expert cache that the GPU manages by itself, so that a decode step never waits for the host.

An expert's key is its number among all the layers' experts. A slot's priority is its owner's decayed count of uses, -1
if it is empty, or infinite if it may not be taken. The lowest priority is evicted first. `DecayedCache` has the same
policy on the host.
"""

import triton
import triton.language as tl

_LOCKED = tl.constexpr(float("inf"))


@triton.jit(do_not_specialize=["choices", "first_key", "first_slot", "slots"])
def assign_slots(
    chosen: tl.tensor,
    token_counts: tl.tensor,
    uses_per_choice: tl.tensor,
    choices: tl.tensor,
    first_key: tl.tensor,
    counts: tl.tensor,
    total_uses: tl.tensor,
    slot_of: tl.tensor,
    priorities: tl.tensor,
    owners: tl.tensor,
    slot_starts: tl.tensor,
    first_slot: tl.tensor,
    slots: tl.tensor,
    hits_and_misses: tl.tensor,
    starts: tl.tensor,
    misses: tl.tensor,
    CHOICES: tl.constexpr,
    EXPERTS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """Counts the uses of one layer's `chosen` experts, and gives the lowest-priority slots to those that have none.

    A choice counts as `uses_per_choice`, times its entry in `token_counts` if that is given. `starts` gets each chosen
    expert's offset in the arena. `misses` gets the number of experts that must be copied there, and then those experts.
    No slot before `first_slot` is given.
    """
    expert = tl.arange(0, EXPERTS)
    uses = tl.zeros((EXPERTS,), tl.float32)
    for first in range(0, choices, CHOICES):
        choice = first + tl.arange(0, CHOICES)
        matches = tl.load(chosen + choice, choice < choices, -1)[:, None] == expert[None, :]
        if token_counts is not None:
            uses += tl.sum(tl.where(matches, tl.load(token_counts + choice, choice < choices, 0)[:, None], 0), 0)
        else:
            uses += tl.sum(matches.to(tl.float32), 0)
    used = uses > 0
    key = first_key + expert
    count = tl.load(counts + key, used, 0) + uses * uses_per_choice
    total = tl.load(total_uses + key, used, 0) + uses * uses_per_choice
    slot = tl.load(slot_of + key, used, 0)
    missing = slot < 0
    miss_number = tl.cumsum(missing.to(tl.int32), 0)  # from 1
    miss_count = tl.max(miss_number)

    if miss_count > 0:
        tl.store(priorities + slot, _LOCKED, used & (slot >= 0))
        tl.debug_barrier()
        every_slot = tl.arange(0, SLOTS)
        candidates = tl.load(priorities + every_slot, (every_slot >= first_slot) & (every_slot < slots), _LOCKED)
        for earlier in range(miss_count):
            victim = tl.argmin(candidates, 0)
            candidates = tl.where(every_slot == victim, _LOCKED, candidates)
            slot = tl.where(missing & (miss_number == earlier + 1), victim, slot)
    evicted = tl.load(owners + slot, missing, -1)

    # Several threads may hold copies of one element, so all of them read before any writes.
    tl.debug_barrier()
    tl.store(slot_of + evicted, -1, evicted >= 0)
    tl.store(slot_of + key, slot, missing)
    tl.store(owners + slot, key, missing)
    tl.store(counts + key, count, used)
    tl.store(total_uses + key, total, used)
    tl.store(priorities + slot, count, used)
    tl.store(starts + expert, tl.load(slot_starts + slot, used, 0), used)
    tl.store(misses, miss_count)
    tl.store(misses + miss_number, expert, missing)
    tl.atomic_add(hits_and_misses, (tl.sum(used.to(tl.int32)) - miss_count).to(tl.int64), sem="relaxed")
    tl.atomic_add(hits_and_misses + 1, miss_count.to(tl.int64), sem="relaxed")


@triton.jit(do_not_specialize=["first_key"])
def fetch_experts(
    host: tl.tensor,
    host_starts: tl.tensor,
    first_key: tl.tensor,
    misses: tl.tensor,
    memory: tl.tensor,
    starts: tl.tensor,
    WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Copies the `misses` from page-locked `host` memory to their slots.

    Each expert is WORDS 32-bit words. The programs take blocks of BLOCK words, round robin.
    """
    blocks = (WORDS + BLOCK - 1) // BLOCK
    for item in range(tl.program_id(0), tl.load(misses).to(tl.int32) * blocks, tl.num_programs(0)):
        expert = tl.load(misses + 1 + item // blocks)
        source = host + tl.multiple_of(tl.load(host_starts + first_key + expert) // 4, 4)
        destination = memory + tl.multiple_of(tl.load(starts + expert) // 4, 4)
        word = item % blocks * BLOCK + tl.arange(0, BLOCK)
        tl.store(destination + word, tl.load(source + word, word < WORDS), word < WORDS)
