"""The expert cache, which keeps whole MoE experts in fixed slots, and its fallback for when not even two slots fit.

A layer's router chooses its experts just before they are needed, so a miss stalls the token. Three things shorten that:

- Experts are evicted by a decayed use count, which starts from the counts of earlier runs.
- Experts run in waves. Those that are cached run first, while the others are read.
- In decode, the runner predicts the next layer's experts, and they are prefetched while the disk would be idle. Once
  that layer has routed, the right prefetches become urgent, and what is left of the wrong ones is cancelled.

None of this changes the result. Each expert's output has rows of its own, which are added up in a fixed order.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice
from typing import NamedTuple, Protocol

import numpy as np

from tightfit import ops
from tightfit.formats.weight import Weight
from tightfit.memory.expert_predictions import ExpertPredictions
from tightfit.memory.expert_stats import ExpertStats
from tightfit.memory.lfu_policy import DecayedCache
from tightfit.memory.slot_layout import SlotLayout
from tightfit.memory.weight_chunks import WeightChunk, split_weights
from tightfit.memory.weight_map import WeightMap
from tightfit.memory.weight_source import PendingWeights, PrefetchRing, WeightSource
from tightfit.platform.arena import Region
from tightfit.platform.files import ReadPriority

HALF_LIFE_TOKENS = 16
"""An expert's use count halves over this many tokens."""

_MAX_READS_IN_FLIGHT = 8  # more would not speed up the disk, and each one evicts an expert
_MAX_PREFETCHES_PER_TOKEN = 8  # of the first layer's experts, while the head runs and a token is sampled

RoutedExpert = tuple[int, int]
"""An expert's number in its layer, and how many of the batch's tokens are routed to it."""

ReadyExpert = tuple[RoutedExpert, list[ops.Slice], list[ops.Slice]]
"""A routed expert that can run now, with its gate and up matrices and its down matrix."""


class ExpertWave(NamedTuple):
    """Experts that run together in one call. Their weights are valid only until the next wave is taken."""

    experts: list[int]
    rows: int
    """The tokens that are routed to them, summed over the experts."""
    gate_up: ops.Parts
    down: ops.Parts


class ExpertSource(Protocol):
    """Brings experts into the memory that the back end computes in."""

    @property
    def hits(self) -> int: ...

    @property
    def misses(self) -> int: ...

    def begin_batch(self, tokens: int) -> None:
        """Announces a batch of this many tokens."""

    def lend(self, limit: int) -> None:
        """Gives up the arena below the address `limit`, and takes back any above it."""

    def prefetch(self, layer: int, likely: Sequence[int]) -> None:
        """Hints at the experts that `layer` will choose, the likeliest first."""

    def fused_moe(self, layer: int, backend: ops.Backend, gate: ops.Gate, interleaved: bool) -> ops.FusedMoe | None:
        """Returns one call that routes and runs a whole layer without Python, if there can be one."""

    def waves(self, layer: int, routed: Sequence[RoutedExpert], max_rows: int) -> Iterator[ExpertWave]:
        """Yields each of the `routed` experts once, in any order, in waves of at most `max_rows` rows."""

    def reset(self) -> None:
        """Recovers from a batch that failed or was interrupted. Reads must have stopped."""

    def close(self) -> None: ...


class _SlotContents(NamedTuple):
    """An expert in a slot. Its matrices may be used once `pending` has been waited for."""

    gate_up: list[ops.Slice]
    down: list[ops.Slice]
    pending: PendingWeights


class ExpertCache:
    """An `ExpertSource` that caches whole experts in slots, which all layers share as far as their experts fit.

    An expert's key is its number among all the model's experts. Its slot is held, and so cannot be evicted, from when
    it is routed to or prefetched until its wave has run.
    """

    def __init__(
        self, weight_map: WeightMap, weight_source: WeightSource, slots: SlotLayout, slot_addresses: Sequence[int]
    ) -> None:
        """`slot_addresses` has each slot's address in the arena. They are in rising order."""
        self.hits = 0
        self.misses = 0
        self._weight_map = weight_map
        self._weight_source = weight_source
        self._slot_addresses = slot_addresses
        self._first_key = weight_map.first_expert_keys()
        self._last_layer = max(self._first_key)
        self._first_slot = weight_map.first_fitting_slots(slots)
        self._slot_sizes = slots.sizes()
        self._first_largest_slot = slots.first_fitting(slots.largest_bytes)
        self._expert_stats = ExpertStats(weight_map) if len(slot_addresses) < weight_map.expert_count else None

        self._contents: dict[int, _SlotContents] = {}
        """By slot. `_policy` says which expert a slot has, and whether it has one."""
        self._resident_layers: dict[int, list[_SlotContents]] = {}
        """Each layer's experts, from `load_all` until a slot is lent. They then bypass `_policy`."""
        self._lent_slots = 0
        self._count_per_token = 1.0
        """What one token of the current batch adds to the use count of each of its experts."""

        self._predictions = ExpertPredictions()
        self._prefetched: dict[int, _SlotContents] = {}
        """By key: the experts that were read on a prediction, and whose slots are still held."""
        self._cancelled: dict[int, _SlotContents] = {}
        """The same, for wrong predictions of which a part may still be in flight."""
        self._is_predicting = False
        """Whether the runner has made a prediction during this batch, which it does only in decode."""
        self.reset()

    @property
    def holds_all(self) -> bool:
        """Whether every expert is in its slot, so that a layer can run without the cache's help."""
        return bool(self._resident_layers)

    @property
    def lends_slots(self) -> bool:
        return self._lent_slots > 0

    def load_all(self) -> None:
        """Reads every expert that is missing. There must be a slot of its own size for each, and none may be lent."""
        self._drop_prefetches()
        slot_of = self._policy.slot_of
        keys_by_layer = {
            layer: range(first_key, first_key + self._weight_map.experts[layer].count)
            for layer, first_key in self._first_key.items()
        }
        for layer, keys in keys_by_layer.items():
            for key in keys:
                if key in slot_of and self._slot_sizes[slot_of[key]] > self._weight_map.slot_bytes[layer]:
                    self._policy.evict(slot_of[key], hold=False)  # a larger expert needs that slot

        resident_layers = {}
        for layer, keys in keys_by_layer.items():
            missing = [key for key in keys if key not in slot_of]
            for key in missing:
                slot = self._policy.claim(key, self._first_slot[layer])  # which is the first empty one
                assert slot is not None
                self._read(layer, key - keys.start, slot)
            for key in missing:
                self._contents[slot_of[key]].pending.wait()
                self._policy.release(key)
            resident_layers[layer] = [self._contents[slot_of[key]] for key in keys]
        self._resident_layers = resident_layers

    def begin_batch(self, tokens: int) -> None:
        """Decays the use counts."""
        elapsed_tokens = counted_tokens(tokens)
        self._policy.advance(elapsed_tokens)
        self._count_per_token = elapsed_tokens / tokens
        self._is_predicting = False
        if self._resident_layers:  # the host may never see the routing, so a batch counts as one token's hits
            self.hits += self._weight_map.experts_per_token
        if self._expert_stats:
            self._expert_stats.tokens += elapsed_tokens

    def lend(self, limit: int) -> None:
        """Evicts and holds the slots that begin below `limit`, and frees those that were lent before and do not."""
        lent_slots = bisect_left(self._slot_addresses, limit)
        if lent_slots == self._lent_slots:
            return
        self._resident_layers = {}
        self._drop_prefetches()
        for slot in range(min(lent_slots, self._lent_slots), max(lent_slots, self._lent_slots)):
            self._policy.evict(slot, hold=slot < lent_slots)
        self._lent_slots = lent_slots

    def prefetch(self, layer: int, likely: Sequence[int]) -> None:
        """Notes the likeliest uncached experts. They are read once the layer before has started all its own reads."""
        first_key = self._first_key[layer]
        self._predictions.add(layer, likely, is_cached=lambda expert: first_key + expert in self._policy.slot_of)
        self._is_predicting = True
        if layer - 1 not in self._first_key:  # that layer has no experts to read
            self._start_prefetches(after_layer=layer - 1)

    def fused_moe(self, layer: int, backend: ops.Backend, gate: ops.Gate, interleaved: bool) -> ops.FusedMoe | None:
        """Returns one call for a whole layer, if all its experts are resident and the back end has such a call."""
        resident = self._resident_layers.get(layer)
        if resident is None:
            return None
        gate_up = [contents.gate_up for contents in resident]
        down = [contents.down for contents in resident]
        return backend.fused_moe(gate_up, down, gate, interleaved)

    def waves(self, layer: int, routed: Sequence[RoutedExpert], max_rows: int) -> Iterator[ExpertWave]:
        """Yields each of the `routed` experts once. Those that are cached run while the others are read."""
        if resident := self._resident_layers.get(layer):
            ready: deque[ReadyExpert] = deque()
            for expert, tokens in routed:
                ready.append(((expert, tokens), resident[expert].gate_up, resident[expert].down))
            while ready:
                yield take_wave(ready, max_rows)
            return

        first_key = self._first_key[layer]
        self._settle_predictions(layer, routed)
        ready, reading, missing = self._look_up(layer, routed)
        has_prefetched = False
        while ready or reading or missing:
            self._start_reads(layer, missing, reading)
            if not missing and not has_prefetched:  # prefetches queue behind this layer's reads, and never delay them
                self._start_prefetches(after_layer=layer)
                has_prefetched = True

            # Take the reads that have finished. Wait for one only if there is nothing else to run.
            while reading:
                routed_expert, contents = reading[0]
                if ready and not contents.pending.ready:
                    break
                reading.popleft()
                contents.pending.wait()
                ready.append((routed_expert, contents.gate_up, contents.down))

            wave = take_wave(ready, max_rows)
            yield wave
            for expert in wave.experts:
                self._policy.release(first_key + expert)

    def reset(self) -> None:
        """Empties the cache, because after a failure any slot may be half written. None is while it holds all."""
        if self.holds_all:
            return
        if self._expert_stats:
            counts = self._expert_stats.shares * HALF_LIFE_TOKENS
        else:
            counts = np.zeros(self._weight_map.expert_count)
        self._policy = DecayedCache(counts, slots=len(self._slot_addresses), half_life=HALF_LIFE_TOKENS)
        self._lent_slots = 0
        self._prefetched.clear()
        self._cancelled.clear()
        self._predictions.clear()

    def close(self) -> None:
        """Saves the use counts for the next run."""
        if self._expert_stats and self.misses:
            self._expert_stats.save()

    def _look_up(
        self, layer: int, routed: Sequence[RoutedExpert]
    ) -> tuple[deque[ReadyExpert], deque[tuple[RoutedExpert, _SlotContents]], deque[RoutedExpert]]:
        """Counts the experts' uses, and sorts them into those that are ready, being prefetched, and missing."""
        first_key = self._first_key[layer]
        ready: deque[ReadyExpert] = deque()
        reading: deque[tuple[RoutedExpert, _SlotContents]] = deque()
        missing: deque[RoutedExpert] = deque()
        for routed_expert in routed:
            expert, tokens = routed_expert
            key = first_key + expert
            uses = tokens * self._count_per_token
            self._policy.use(key, uses)
            if self._expert_stats:
                self._expert_stats.uses[key] += uses

            slot = self._policy.slot_of.get(key)
            if key in self._prefetched:
                reading.append((routed_expert, self._prefetched.pop(key)))
            elif slot is None:
                missing.append(routed_expert)
            else:
                contents = self._contents[slot]
                ready.append((routed_expert, contents.gate_up, contents.down))
        self.hits += len(ready)
        self.misses += len(reading) + len(missing)
        return ready, reading, missing

    def _start_reads(
        self, layer: int, missing: deque[RoutedExpert], reading: deque[tuple[RoutedExpert, _SlotContents]]
    ) -> None:
        """Moves experts from `missing` to `reading`, until enough reads are in flight or no slot is left."""
        while missing and len(reading) < _MAX_READS_IN_FLIGHT:
            expert, _ = missing[0]
            slot = self._policy.claim(self._first_key[layer] + expert, self._first_slot[layer])
            if slot is None and self._cancelled:
                self._release_cancelled(list(self._cancelled))
                continue
            if slot is None:
                return
            reading.append((missing.popleft(), self._read(layer, expert, slot)))

    def _start_prefetches(self, *, after_layer: int) -> None:
        """Starts to read the experts that are likely to be needed next.

        Prefetches hold at most half as many slots as there are of the largest size, so any layer can still claim one.
        """
        layer, prefetches = self._next_prefetches(after_layer)
        max_held = (len(self._slot_addresses) - max(self._lent_slots, self._first_largest_slot)) // 2
        for expert, priority in prefetches:
            key = self._first_key[layer] + expert
            if len(self._prefetched) + len(self._cancelled) >= max_held or key in self._policy.slot_of:
                continue
            slot = self._policy.claim(key, self._first_slot[layer])
            if slot is not None:
                self._prefetched[key] = self._read(layer, expert, slot, priority)

    def _next_prefetches(self, after_layer: int) -> tuple[int, list[tuple[int, ReadPriority]]]:
        """Returns the layer that routes next, and the uncached experts to prefetch for it, with their priorities.

        The next token is not known during the last layer, so the first layer's use counts stand in for a prediction.
        """
        if after_layer == self._last_layer and self._is_predicting:
            layer = min(self._first_key)
            first_key = self._first_key[layer]
            keys = self._policy.most_used_missing(range(first_key, first_key + self._weight_map.experts[layer].count))
            return layer, [(key - first_key, ReadPriority.SPECULATIVE) for key in keys[:_MAX_PREFETCHES_PER_TOKEN]]
        return after_layer + 1, self._predictions.worth_reading(after_layer + 1)

    def _settle_predictions(self, layer: int, routed: Sequence[RoutedExpert]) -> None:
        """Scores a layer's predictions against its routing, expedites the right prefetches and cancels the others."""
        self._predictions.score(layer, {expert for expert, _ in routed})
        first_key = self._first_key[layer]
        routed_keys = {first_key + expert for expert, _ in routed}
        for key, contents in list(self._prefetched.items()):
            if key in routed_keys and not contents.pending.failed:  # it may have failed long ago, between two answers
                contents.pending.expedite()
            else:
                self._cancel(key)
        self._release_cancelled(
            [key for key, contents in self._cancelled.items() if key in routed_keys or contents.pending.ready]
        )

    def _cancel(self, key: int) -> None:
        self._cancelled[key] = self._prefetched.pop(key)
        self._cancelled[key].pending.cancel()

    def _release_cancelled(self, keys: list[int]) -> None:
        """Waits for cancelled prefetches. One that was read whole becomes an ordinary entry, and any other is gone."""
        for key in keys:
            if self._cancelled.pop(key).pending.settle():
                self._policy.release(key)
            else:
                self._policy.evict(self._policy.slot_of[key], hold=False)

    def _drop_prefetches(self) -> None:
        """Cancels every prefetch, and returns once none holds a slot."""
        for key in list(self._prefetched):
            self._cancel(key)
        self._release_cancelled(list(self._cancelled))

    def _read(self, layer: int, expert: int, slot: int, priority: ReadPriority = ReadPriority.NOW) -> _SlotContents:
        """Starts to bring an expert into a slot, from the host cache if there is one that has it, or else from disk."""
        key = self._first_key[layer] + expert
        address = self._slot_addresses[slot]
        pending = self._weight_source.load_cached(key, address)
        if pending is None:
            weights = self._weight_map.experts[layer].weights(expert)
            pending = self._weight_source.load(weights, expert_columns(weights), address, priority, key)
        self._contents[slot] = _SlotContents(gate_up=pending.slices[:-1], down=pending.slices[-1:], pending=pending)
        return self._contents[slot]


class ExpertStream:
    """An `ExpertSource` that caches nothing. Each expert passes through a ring, one weight chunk at a time.

    A model without experts has one too, with an empty ring.
    """

    def __init__(
        self, weight_map: WeightMap, weight_source: WeightSource, ring: Region, chunk_bytes: int | None
    ) -> None:
        self.hits = 0
        self.misses = 0
        self._weight_map = weight_map
        self._chunk_bytes = chunk_bytes
        self._ring = PrefetchRing(weight_source, ring, ReadPriority.NOW)

    def begin_batch(self, tokens: int) -> None:
        """Does nothing, since there are no counts to decay."""

    def lend(self, limit: int) -> None:
        """Does nothing, since the ring is never lent."""

    def prefetch(self, layer: int, likely: Sequence[int]) -> None:
        """Does nothing, since there is nowhere to keep a prefetched expert."""

    def fused_moe(self, layer: int, backend: ops.Backend, gate: ops.Gate, interleaved: bool) -> None:
        """Returns None, since a layer's experts are never in memory together."""

    def waves(self, layer: int, routed: Sequence[RoutedExpert], max_rows: int) -> Iterator[ExpertWave]:
        """Yields one wave for each expert. Its `gate_up` and then its `down` must be consumed before the next."""
        self.misses += len(routed)

        def all_chunks() -> Iterator[WeightChunk]:
            for expert, _ in routed:
                gate_up, down = self._split(layer, expert)
                yield from gate_up
                yield from down

        arriving = self._ring.stream(all_chunks())

        def next_parts(count: int) -> ops.Parts:
            return ([[weight_slice]] for _, weight_slice in islice(arriving, count))

        for expert, tokens in routed:
            gate_up, down = self._split(layer, expert)
            yield ExpertWave([expert], rows=tokens, gate_up=next_parts(len(gate_up)), down=next_parts(len(down)))
        next(arriving, None)  # frees the last chunk's space in the ring

    def reset(self) -> None:
        self._ring.clear()

    def close(self) -> None:
        """Does nothing, since there are no counts to save."""

    def _split(self, layer: int, expert: int) -> tuple[list[WeightChunk], list[WeightChunk]]:
        """Returns the chunks of an expert's gate and up matrices, and those of its down matrix."""
        *gate_up, down = self._weight_map.experts[layer].weights(expert)
        return split_weights(gate_up, self._chunk_bytes), split_weights([down], self._chunk_bytes)


def counted_tokens(batch_tokens: int) -> int:
    """Returns how many tokens a batch counts as: at most a half-life, so that no prompt dominates the cache."""
    return min(batch_tokens, HALF_LIFE_TOKENS)


def expert_columns(weights: Sequence[Weight]) -> list[int]:
    """Returns the first output column of each of an expert's matrices. Gate and up share an output, side by side."""
    gate_up = weights[:-1]
    gate_up_columns = accumulate((weight.rows for weight in gate_up[:-1]), initial=0)
    return [*gate_up_columns, 0]


def take_wave(ready: deque[ReadyExpert], max_rows: int) -> ExpertWave:
    """Takes experts from the front of `ready`, for as long as their tokens add up to at most `max_rows`."""
    experts = []
    gate_up = []
    down = []
    rows = 0
    while ready:
        (expert, tokens), expert_gate_up, expert_down = ready[0]
        if rows + tokens > max_rows:
            break
        ready.popleft()
        experts.append(expert)
        gate_up.append(expert_gate_up)
        down.append(expert_down)
        rows += tokens
    return ExpertWave(experts, rows, (gate_up,), (down,))
