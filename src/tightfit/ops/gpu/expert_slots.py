"""The tables of the GPU's expert cache: which expert is in which slot. They are on the GPU, and kernels update them.

kernels/expert_cache.py explains the keys and the eviction policy.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from triton import next_power_of_2

from tightfit.ops.gpu.arena import GpuArena, to_device
from tightfit.ops.gpu.graph_recorder import GraphRecorder
from tightfit.ops.gpu.kernels import expert_cache
from tightfit.ops.gpu.transfers import HostTransfers
from tightfit.sizes import round_up

# The priorities of a slot that is empty, and of one that may not be taken. The lowest priority is evicted first.
_EMPTY = -1.0
_LOCKED = np.inf
_CHOICES_AT_ONCE = 8
_SLOTS_PER_WARP = 512
_FETCH_PROGRAMS = 64
_FETCH_WORDS = 4096  # that a program copies at a time


class ExpertLayer(NamedTuple):
    """What the cache needs to know about one MoE layer."""

    first_key: int
    """Its first expert's number among all the layers' experts."""
    experts: int
    top_k: int
    """The number of experts that each token goes to."""
    largest_bytes: int
    """The size of its largest expert."""
    first_slot: int = 0
    """The slots before this one are too small for its experts."""


class ExpertSlots:
    """A cache of experts in slots of the GPU's arena, filled from page-locked host memory."""

    def __init__(
        self,
        memory: GpuArena,
        recorder: GraphRecorder,
        transfers: HostTransfers,
        *,
        slot_starts: Sequence[int],
        host_starts: Sequence[int],
        counts: NDArray[np.float64],
        most_experts: int,
    ) -> None:
        """Makes an empty cache, whose slots are at `slot_starts` in the GPU's arena.

        `host_starts` has each expert's offset in the host's arena, and `counts` its initial count of uses.
        `most_experts` is the most experts in any one layer.
        """
        device = memory.device
        keys = len(counts)
        slots = len(slot_starts)
        self._memory = memory
        self._recorder = recorder
        self._host_words = transfers.page_locked.view(torch.int32)
        page_locked_start = int(transfers.page_locked.storage_offset())
        self._host_starts = to_device(np.subtract(host_starts, page_locked_start), np.int64, device)
        self._slot_starts = to_device(slot_starts, np.int64, device)
        # Counts and priorities share a tensor, so that one multiplication decays both.
        self._decaying = to_device(np.append(counts, [_EMPTY] * slots), np.float32, device)
        self._counts, self._priorities = self._decaying.split_with_sizes([keys, slots])
        self._slot_of = torch.full((keys,), -1, dtype=torch.int32, device=device)
        self._owners = torch.full((slots,), -1, dtype=torch.int32, device=device)
        self._total_uses = torch.zeros(keys, dtype=torch.float64, device=device)
        self._hits_and_misses = torch.zeros(2, dtype=torch.int64, device=device)
        # The outputs of `assign_slots`, for the layer that ran last.
        self._expert_starts = torch.zeros(most_experts, dtype=torch.int64, device=device)
        self._misses = torch.zeros(1 + most_experts, dtype=torch.int32, device=device)
        self._lent_slots = 0
        self._uses_per_choice = 1.0

    def usable(self, layer: ExpertLayer) -> int:
        """Returns how many slots fit a layer's experts and are not lent. One call can bring in no more than that."""
        return len(self._owners) - max(self._lent_slots, layer.first_slot)

    def begin(self, *, decay: float, amount: float) -> None:
        """Starts a batch: multiplies every count by `decay`. In this batch, each token's choice counts as `amount`."""
        self._decaying.mul_(decay)
        self._uses_per_choice = amount

    def lend(self, count: int) -> None:
        """Empties the first `count` slots and stops using them. Any others that were lent are used again."""
        evicted = self._owners[:count]
        self._slot_of[evicted[evicted >= 0].long()] = -1
        evicted.fill_(-1)
        self._priorities[: self._lent_slots] = _EMPTY
        self._priorities[:count] = _LOCKED
        self._lent_slots = count

    def clear(self) -> None:
        """Empties every slot."""
        self.lend(len(self._owners))
        self.lend(0)

    def fetch(self, layer: ExpertLayer, chosen: Tensor) -> Tensor:
        """Brings the `chosen` experts into the cache, without the host. Returns each expert's offset in the arena."""
        self._assign_slots(layer, chosen, token_counts=None)
        self._recorder.launch(
            expert_cache.fetch_experts,
            (_FETCH_PROGRAMS,),
            self._host_words,
            self._host_starts,
            layer.first_key,
            self._misses,
            self._memory.typed["i32"],
            self._expert_starts,
            WORDS=round_up(layer.largest_bytes, 16) // 4,
            BLOCK=_FETCH_WORDS,
            num_warps=8,
        )
        return self._expert_starts

    def reserve(self, layer: ExpertLayer, loads: Sequence[tuple[int, int]]) -> tuple[list[int], set[int]]:
        """Finds a slot for each (expert, its number of tokens).

        Returns each expert's offset in the arena, and the experts that the caller must copy there.
        """
        experts, tokens = zip(*loads, strict=True)
        device = self._memory.device
        chosen = to_device(experts, np.int32, device)
        self._assign_slots(layer, chosen, token_counts=to_device(tokens, np.float32, device))
        miss_count, *missing = self._misses.tolist()
        return self._expert_starts.tolist(), set(missing[:miss_count])

    def hits_and_misses(self) -> list[int]:
        return self._hits_and_misses.tolist()

    def total_uses(self) -> NDArray[np.float64]:
        """Returns each expert's uses since the cache was made, without decay."""
        return self._total_uses.cpu().numpy()

    def _assign_slots(self, layer: ExpertLayer, chosen: Tensor, token_counts: Tensor | None) -> None:
        slots = len(self._owners)
        padded_slots = next_power_of_2(slots)
        self._recorder.launch(
            expert_cache.assign_slots,
            (1,),
            chosen,
            token_counts,
            self._uses_per_choice,
            chosen.numel(),
            layer.first_key,
            self._counts,
            self._total_uses,
            self._slot_of,
            self._priorities,
            self._owners,
            self._slot_starts,
            layer.first_slot,
            slots,
            self._hits_and_misses,
            self._expert_starts,
            self._misses,
            CHOICES=_CHOICES_AT_ONCE,
            EXPERTS=next_power_of_2(layer.experts),
            SLOTS=padded_slots,
            num_warps=min(32, max(4, padded_slots // _SLOTS_PER_WARP)),
        )
