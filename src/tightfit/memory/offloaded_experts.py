"""The expert source for a GPU that caches some of the experts, when the host's memory holds all of them.

In decode, the GPU chooses the slots and fetches its misses from the host by itself, so a whole step can be one decode
graph. In prefill, the host asks the GPU which experts are missing, and copies those while the others run.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from tightfit import ops
from tightfit.formats.weight import Weight
from tightfit.memory.expert_cache import (
    HALF_LIFE_TOKENS,
    ExpertWave,
    ReadyExpert,
    RoutedExpert,
    counted_tokens,
    expert_columns,
    take_wave,
)
from tightfit.memory.expert_stats import ExpertStats
from tightfit.memory.host_cache import HostCachedWeights, HostWeightSource
from tightfit.memory.slot_layout import SlotLayout
from tightfit.memory.weight_map import WeightMap
from tightfit.ops.gpu.expert_slots import ExpertLayer

if TYPE_CHECKING:
    from tightfit.ops.gpu.triton_backend import TritonBackend


class OffloadedExperts:
    """An `ExpertSource` whose slots and use counts are kept by the GPU, in an `ExpertSlots`."""

    def __init__(
        self,
        weight_map: WeightMap,
        host_source: HostWeightSource,
        backend: "TritonBackend",
        slots: SlotLayout,
        slot_addresses: Sequence[int],
    ) -> None:
        """Reads every expert into the host's memory. `slot_addresses` are in the GPU's arena, in rising order."""
        self._backend = backend
        self._slot_addresses = slot_addresses
        self._expert_stats = ExpertStats(weight_map)
        all_on_host = host_source.cache_all_experts(_all_experts(weight_map))

        self._layers: dict[int, ExpertLayer] = {}
        self._on_host: dict[int, list[HostCachedWeights]] = {}
        """By layer, and then by expert."""
        first_slots = weight_map.first_fitting_slots(slots)
        for layer, first_key in weight_map.first_expert_keys().items():
            experts = weight_map.experts[layer]
            self._on_host[layer] = all_on_host[first_key : first_key + experts.count]
            largest_bytes = max(cached.pack.size for cached in self._on_host[layer])
            self._layers[layer] = ExpertLayer(
                first_key, experts.count, experts.needs.top_k, largest_bytes, first_slot=first_slots[layer]
            )

        self._slots = backend.expert_slots(
            slot_starts=slot_addresses,
            host_starts=[cached.address for cached in all_on_host],
            counts=self._expert_stats.shares * HALF_LIFE_TOKENS,
            most_experts=max(layer.experts for layer in self._layers.values()),
        )

    @property
    def hits(self) -> int:
        hits, _ = self._slots.hits_and_misses()
        return hits

    @property
    def misses(self) -> int:
        _, misses = self._slots.hits_and_misses()
        return misses

    def begin_batch(self, tokens: int) -> None:
        """Decays the use counts, as `ExpertCache` does."""
        elapsed_tokens = counted_tokens(tokens)
        self._slots.begin(decay=0.5 ** (elapsed_tokens / HALF_LIFE_TOKENS), amount=elapsed_tokens / tokens)
        self._expert_stats.tokens += elapsed_tokens

    def lend(self, limit: int) -> None:
        """Stops using the slots that begin below `limit`."""
        self._slots.lend(sum(address < limit for address in self._slot_addresses))

    def prefetch(self, layer: int, likely: Sequence[int]) -> None:
        """Does nothing, since the host does not learn which experts a decode step chooses."""

    def fused_moe(self, layer: int, backend: ops.Backend, gate: ops.Gate, interleaved: bool) -> ops.FusedMoe | None:
        """Returns one call for a whole layer, which fetches its own misses, if the kernels support these experts."""
        all_slices = [cached.pack.slices(0) for cached in self._on_host[layer]]  # the kernels add each slot's address
        gate_up = [slices[:-1] for slices in all_slices]
        down = [slices[-1:] for slices in all_slices]
        return self._backend.fused_moe(gate_up, down, gate, interleaved, cached=(self._slots, self._layers[layer]))

    def waves(self, layer: int, routed: Sequence[RoutedExpert], max_rows: int) -> Iterator[ExpertWave]:
        """Yields each of the `routed` experts once, in groups of as many as there are slots for them."""
        group_size = self._slots.usable(self._layers[layer])
        for start in range(0, len(routed), group_size):
            yield from self._group_waves(layer, routed[start : start + group_size], max_rows)

    def reset(self) -> None:
        """Empties the cache, because after a failure a slot may belong to an expert that was never copied to it."""
        self._backend.transfers.drain()
        self._slots.clear()

    def close(self) -> None:
        """Saves the use counts for the next run."""
        if self.misses:
            self._expert_stats.uses += self._slots.total_uses()
            self._expert_stats.save()

    def _group_waves(self, layer: int, group: Sequence[RoutedExpert], max_rows: int) -> Iterator[ExpertWave]:
        """Yields the waves of experts that all fit in the slots at once. The hits run while the misses are copied."""
        on_host = self._on_host[layer]
        addresses, missing = self._slots.reserve(self._layers[layer], group)
        ready: deque[ReadyExpert] = deque()
        hits_first = sorted(group, key=lambda routed_expert: routed_expert[0] in missing)
        for expert, tokens in hits_first:
            slices = on_host[expert].pack.slices(addresses[expert])
            ready.append(((expert, tokens), slices[:-1], slices[-1:]))

        # A copy waits for the arithmetic that is queued before it, so all of them start before the first wave runs.
        waves_and_copies = []
        while ready:
            wave = take_wave(ready, max_rows)
            runs = [
                (on_host[expert].address, addresses[expert], on_host[expert].pack.size)
                for expert in missing.intersection(wave.experts)
            ]
            waves_and_copies.append((wave, self._backend.transfers.upload(runs)))
        for wave, copy in waves_and_copies:
            copy.wait_on_gpu()
            yield wave


def _all_experts(weight_map: WeightMap) -> Iterator[tuple[list[Weight], list[int]]]:
    """Yields each expert's weights and their output columns, in the order of the experts' keys."""
    for experts in weight_map.experts.values():
        for expert in range(experts.count):
            weights = experts.weights(expert)
            yield weights, expert_columns(weights)
