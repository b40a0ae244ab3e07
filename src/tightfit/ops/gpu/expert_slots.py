"""Which expert is in which slot of the GPU's cache. The tables are on the GPU, and kernels keep them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from triton import next_power_of_2

from tightfit.ops.gpu.arena import GpuArena, uploaded
from tightfit.ops.gpu.graph_recorder import GraphRecorder
from tightfit.ops.gpu.kernels import expert_cache
from tightfit.ops.gpu.transfers import HostTransfers
from tightfit.sizes import round_up

_EMPTY, _HELD = -1.0, np.inf
_CHOICES_AT_ONCE = 8
_FETCH_PROGRAMS, _FETCH_WORDS = 64, 4096


class ExpertLayer(NamedTuple):
    first_key: int
    """Its first expert's number among all the layers' experts."""
    experts: int
    top_k: int
    """The experts that each token goes to."""
    largest_bytes: int


class ExpertSlots:
    def __init__(
        self,
        memory: GpuArena,
        recorder: GraphRecorder,
        link: HostTransfers,
        *,
        slot_starts: Sequence[int],
        host_starts: Sequence[int],
        counts: NDArray[np.float64],
        most_experts: int,
    ) -> None:
        """`host_starts` and `counts` have each expert's place in the host's arena, and its uses to begin with."""
        device = memory.device
        self._memory, self._recorder = memory, recorder
        self._host = link.page_locked.view(torch.int32)
        self._host_starts = uploaded(np.subtract(host_starts, int(link.page_locked.storage_offset())), np.int64, device)
        self._slot_starts = uploaded(slot_starts, np.int64, device)
        self._decaying = uploaded(np.append(counts, [_EMPTY] * len(slot_starts)), np.float32, device)
        self._counts, self._ranks = self._decaying.split_with_sizes([len(counts), len(slot_starts)])
        self._slot_of = torch.full((len(counts),), -1, dtype=torch.int32, device=device)
        self._owners = torch.full((len(slot_starts),), -1, dtype=torch.int32, device=device)
        self._total_uses = torch.zeros(len(counts), dtype=torch.float64, device=device)
        self._hits_and_misses = torch.zeros(2, dtype=torch.int64, device=device)
        self._starts = torch.zeros(most_experts, dtype=torch.int64, device=device)
        self._misses = torch.zeros(1 + most_experts, dtype=torch.int32, device=device)
        self._lent = 0
        self._amount = 1.0

    @property
    def usable(self) -> int:
        """The most experts that one call can place."""
        return len(self._owners) - self._lent

    def begin(self, *, decay: float, amount: float) -> None:
        """Starts a batch: multiplies every count by `decay`. In this batch, each token's choice counts as `amount`."""
        self._decaying.mul_(decay)
        self._amount = amount

    def lend(self, count: int) -> None:
        """Empties the first `count` slots and keeps out of them. Any others that were lent are used again."""
        evicted = self._owners[:count]
        self._slot_of[evicted[evicted >= 0].long()] = -1
        evicted.fill_(-1)
        self._ranks[: self._lent] = _EMPTY
        self._ranks[:count] = _HELD
        self._lent = count

    def clear(self) -> None:
        self.lend(len(self._owners))
        self.lend(0)

    def fetch(self, layer: ExpertLayer, chosen: Tensor) -> Tensor:
        """Brings the `chosen` experts into the cache, without the host. Returns each expert's place in the arena."""
        self._assign(layer, chosen, amounts=None)
        self._recorder.launch(
            expert_cache.fetch_experts,
            (_FETCH_PROGRAMS,),
            *(self._host, self._host_starts, layer.first_key, self._misses, self._memory.typed["i32"], self._starts),
            WORDS=round_up(layer.largest_bytes, 16) // 4,
            BLOCK=_FETCH_WORDS,
            num_warps=8,
        )
        return self._starts

    def reserve(self, layer: ExpertLayer, loads: Sequence[tuple[int, int]]) -> tuple[list[int], set[int]]:
        """Finds a slot for each (expert, its number of tokens).

        Returns each expert's place in the arena, and the experts that the caller must copy there.
        """
        experts, tokens = zip(*loads, strict=True)
        device = self._memory.device
        self._assign(layer, uploaded(experts, np.int32, device), amounts=uploaded(tokens, np.float32, device))
        count, *misses = self._misses.tolist()
        return self._starts.tolist(), set(misses[:count])

    def hits_and_misses(self) -> list[int]:
        return self._hits_and_misses.tolist()

    def total_uses(self) -> NDArray[np.float64]:
        return self._total_uses.cpu().numpy()

    def _assign(self, layer: ExpertLayer, chosen: Tensor, amounts: Tensor | None) -> None:
        slots = len(self._owners)
        self._recorder.launch(
            expert_cache.assign_slots,
            (1,),
            *(chosen, amounts, self._amount, chosen.numel(), layer.first_key),
            *(self._counts, self._total_uses, self._slot_of, self._ranks, self._owners, self._slot_starts, slots),
            *(self._hits_and_misses, self._starts, self._misses),
            CHOICES=_CHOICES_AT_ONCE,
            EXPERTS=next_power_of_2(layer.experts),
            SLOTS=next_power_of_2(slots),
            num_warps=min(32, max(4, next_power_of_2(slots) // 512)),
        )
