"""Experts that all fit in the host's memory, of which the GPU caches some.

In decode the GPU chooses the slots and reads its misses from the host by itself, so the whole step can be one graph.
For a prompt, the host asks it which experts are missing, and copies them while the others run.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from tightfit import ops
from tightfit.memory.expert_cache import HALF_LIFE_TOKENS, ExpertWave, Load, expert_columns, take_wave
from tightfit.memory.expert_stats import ExpertStats
from tightfit.memory.host_cache import HostWeightSource
from tightfit.memory.weight_map import WeightMap
from tightfit.ops.gpu.expert_slots import ExpertLayer

if TYPE_CHECKING:
    from tightfit.ops.gpu.triton_backend import TritonBackend


class OffloadedExperts:
    def __init__(
        self, weight_map: WeightMap, tiers: HostWeightSource, backend: "TritonBackend", slots: Sequence[int]
    ) -> None:
        """Reads every expert into the host's memory. `slots` are places in the GPU's arena, in rising order."""
        self._backend, self._slot_starts = backend, slots
        self._expert_stats = ExpertStats(weight_map)
        self._layers: dict[int, ExpertLayer] = {}
        self._on_host = tiers.keep_experts(
            (weights, expert_columns(weights))
            for experts in weight_map.experts.values()
            for weights in map(experts.weights, range(experts.count))
        )
        first_key = 0
        for layer, experts in weight_map.experts.items():
            largest = max(each.image.size for each in self._on_host[first_key : first_key + experts.count])
            self._layers[layer] = ExpertLayer(first_key, experts.count, experts.needs.top_k, largest)
            first_key += experts.count
        self._slots = backend.expert_slots(
            slot_starts=slots,
            host_starts=[each.start for each in self._on_host],
            counts=self._expert_stats.shares * HALF_LIFE_TOKENS,
            most_experts=max(layer.experts for layer in self._layers.values()),
        )

    @property
    def hits(self) -> int:
        return self._slots.hits_and_misses()[0]

    @property
    def misses(self) -> int:
        return self._slots.hits_and_misses()[1]

    def begin_batch(self, tokens: int) -> None:
        """Starts a batch. As in `ExpertCache`, a long prompt counts for no more than a half-life."""
        time = min(tokens, HALF_LIFE_TOKENS)
        self._slots.begin(decay=0.5 ** (time / HALF_LIFE_TOKENS), amount=time / tokens)
        self._expert_stats.tokens += time

    def lend(self, limit: int) -> None:
        """Keeps out of the arena below `limit`."""
        self._slots.lend(sum(start < limit for start in self._slot_starts))

    def prefetch(self, layer: int, likely: Sequence[int]) -> None:
        """Nothing is prefetched, since the host does not learn what a decode step chooses."""

    def reset(self) -> None:
        """Empties the cache after a failure, when a slot may have an owner that was never copied to it."""
        self._backend.link.drain()
        self._slots.clear()

    def close(self) -> None:
        if self.misses:
            self._expert_stats.uses += self._slots.total_uses()
            self._expert_stats.save()

    def bank(self, layer: int, backend: ops.Backend, how: ops.Gate, interleaved: bool) -> ops.FusedMoe | None:
        """Returns one call for all of a layer's experts, if the kernels can take them."""
        own = self._layers[layer]
        slices = [each.image.slices(0) for each in self._on_host[own.first_key : own.first_key + own.experts]]
        gate_up, down = [each[:-1] for each in slices], [each[-1:] for each in slices]
        return self._backend.bank(gate_up, down, how, interleaved, cached=(self._slots, own))

    def waves(self, layer: int, loads: Sequence[Load], most_rows: int) -> Iterator[ExpertWave]:
        """Yields every expert in `loads` once. Those in the cache run while the others are copied."""
        own, link, step = self._layers[layer], self._backend.link, self._slots.usable
        on_host = self._on_host[own.first_key : own.first_key + own.experts]
        for first in range(0, len(loads), step):
            group = loads[first : first + step]
            starts, missing = self._slots.reserve(own, group)
            hits_first = sorted(group, key=lambda load: load[0] in missing)
            slices = (on_host[expert].image.slices(starts[expert]) for expert, _ in hits_first)
            ready = deque((load, each[:-1], each[-1:]) for load, each in zip(hits_first, slices, strict=True))
            under_way = []
            while ready:
                wave = take_wave(ready, most_rows)
                copied = missing.intersection(wave.experts)
                runs = [(on_host[expert].start, starts[expert], on_host[expert].image.size) for expert in copied]
                under_way.append((wave, link.upload(runs)))
            for wave, copy in under_way:
                copy.precede()
                yield wave
