"""Experts in memory: cached whole in slots or, where even two do not fit, streamed in pieces."""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate, islice
from typing import NamedTuple, Protocol

import numpy as np

from tightfit import ops
from tightfit.formats.weight import Weight
from tightfit.memory.decayed_cache import DecayedCache
from tightfit.memory.expert_stats import ExpertStats
from tightfit.memory.weight_chunks import WeightChunk, cut
from tightfit.memory.weight_map import WeightMap
from tightfit.memory.weight_source import PendingWeights, PrefetchRing, WeightSource
from tightfit.platform.arena import Region
from tightfit.platform.files import ReadPriority

HALF_LIFE_TOKENS = 16
_READS_IN_FLIGHT = 8  # more would not speed the disk, and each one evicts an expert
_READS_AHEAD = 4  # enough to span the arithmetic between two layers' reads
_LEAST_RIGHT, _GUESSES_REMEMBERED = 0.6, 200  # a wrong guess takes the disk's time and another expert's slot

Slices = list[list[ops.Slice]]
Load = tuple[int, int]
"""An expert, and its number of tokens."""


class ExpertWave(NamedTuple):
    """Experts that run in one call. Their weights are valid until the next wave is taken."""

    experts: list[int]
    rows: int
    gate_up: ops.Parts
    down: ops.Parts


class ExpertSource(Protocol):
    """Brings experts to where the arithmetic is done. `ExpertCache` says what each method does."""

    @property
    def hits(self) -> int: ...

    @property
    def misses(self) -> int: ...

    def begin_batch(self, tokens: int) -> None: ...

    def lend(self, limit: int) -> None: ...

    def prefetch(self, layer: int, likely: Sequence[int]) -> None: ...

    def bank(self, layer: int, backend: ops.Backend, how: ops.Gate, interleaved: bool) -> ops.FusedMoe | None: ...

    def waves(self, layer: int, loads: Sequence[Load], most_rows: int) -> Iterator[ExpertWave]: ...

    def reset(self) -> None: ...

    def close(self) -> None: ...


class _Resident(NamedTuple):
    gate_up: list[ops.Slice]
    down: list[ops.Slice]
    loading: PendingWeights


_Ready = tuple[Load, list[ops.Slice], list[ops.Slice]]


class ExpertCache:
    def __init__(self, weight_map: WeightMap, weight_source: WeightSource, slots: Sequence[int]) -> None:
        """`slots` are places in the arena, in rising order."""
        self.hits = self.misses = 0
        self._weight_map, self._weight_source, self._places = weight_map, weight_source, slots
        counts = (experts.count for experts in weight_map.experts.values())
        self._first_key = dict(zip(weight_map.experts, accumulate(counts, initial=0), strict=False))
        self._expert_stats = ExpertStats(weight_map) if len(slots) < weight_map.expert_count else None
        self._contents: dict[int, _Resident] = {}  # by slot
        self._everything: dict[int, tuple[Slices, Slices]] = {}  # by layer, if all experts fit
        self._expected: dict[int, list[int]] = {}  # by layer
        self._ahead: dict[int, _Resident] = {}  # by key: read on a guess, and held
        self._right, self._weight, self._lent = 1.0, 1.0, 0
        self.reset()

    def fill(self) -> None:
        """Reads every expert. There must be a slot for each."""
        for layer, experts in self._weight_map.experts.items():
            first = self._first_key[layer]
            every = [self._read(layer, expert, first + expert) for expert in range(experts.count)]
            for resident in every:
                resident.loading.wait()
            self._everything[layer] = [each.gate_up for each in every], [each.down for each in every]

    def bank(self, layer: int, backend: ops.Backend, how: ops.Gate, interleaved: bool) -> ops.FusedMoe | None:
        """Returns one call for all of a layer's experts, if they have been read for good."""
        return backend.bank(*self._everything[layer], how, interleaved) if layer in self._everything else None

    def prefetch(self, layer: int, likely: Sequence[int]) -> None:
        """The likeliest that are missing are read once the layer before has all that it needs."""
        missing = [expert for expert in likely if self._first_key[layer] + expert not in self._cache.slot_of]
        self._expected[layer] = missing[:_READS_AHEAD]

    def begin_batch(self, tokens: int) -> None:
        """Starts a batch. A long prompt counts for no more than a half-life, or it would rule the cache for ages."""
        time = min(tokens, HALF_LIFE_TOKENS)
        self._cache.advance(time)
        self._weight = time / tokens
        self.hits += self._weight_map.experts_per_token if self._everything else 0
        if self._expert_stats:
            self._expert_stats.tokens += time

    def lend(self, limit: int) -> None:
        """Keeps out of the arena below `limit`."""
        self._let_go(self._ahead.keys())
        lent = sum(place < limit for place in self._places)
        for slot in range(min(lent, self._lent), max(lent, self._lent)):
            self._cache.empty(slot, hold=slot < lent)
        self._lent = lent

    def reset(self) -> None:
        """After a failure, when any slot may be half written."""
        counts = (
            self._expert_stats.shares * HALF_LIFE_TOKENS
            if self._expert_stats
            else np.zeros(self._weight_map.expert_count)
        )
        self._cache, self._lent = DecayedCache(counts, len(self._places), HALF_LIFE_TOKENS), 0
        self._ahead.clear()
        self._expected.clear()

    def close(self) -> None:
        if self._expert_stats and self.misses:
            self._expert_stats.save()

    def waves(self, layer: int, loads: Sequence[Load], most_rows: int) -> Iterator[ExpertWave]:
        """Every expert in `loads`, once. Those in the cache run while the others are read."""
        if everything := self._everything.get(layer):
            ready = deque([(load, everything[0][load[0]], everything[1][load[0]]) for load in loads])
            while ready:
                yield take_wave(ready, most_rows)
            return
        cache, first = self._cache, self._first_key[layer]
        ready, reading, missing = self._sort_out(layer, loads)
        guessed = False
        while ready or reading or missing:
            while (
                missing and len(reading) < _READS_IN_FLIGHT and (slot := cache.claim(first + missing[0][0])) is not None
            ):
                load = missing.popleft()
                reading.append((load, self._read(layer, load[0], slot)))
            if not guessed and not missing:  # they wait behind this layer's reads, for a disk that would be idle
                self._read_ahead(layer + 1)
                guessed = True
            while reading and (not ready or reading[0][1].loading.ready):
                load, (gate_up, down, loading) = reading.popleft()
                loading.wait()
                ready.append((load, gate_up, down))
            wave = take_wave(ready, most_rows)
            yield wave
            for expert in wave.experts:
                cache.release(first + expert)

    def _sort_out(
        self, layer: int, loads: Sequence[Load]
    ) -> tuple[deque[_Ready], deque[tuple[Load, _Resident]], deque[Load]]:
        """Counts the uses. Gives the experts that are here, those that are on their way, and the others."""
        cache, first = self._cache, self._first_key[layer]
        ready, reading, missing = deque[_Ready](), deque[tuple[Load, _Resident]](), deque[Load]()
        for load in loads:
            cache.use(key := first + load[0], amount := load[1] * self._weight)
            if self._expert_stats:
                self._expert_stats.uses[key] += amount
            if key in self._ahead:
                reading.append((load, self._ahead.pop(key)))
            elif (slot := cache.slot_of.get(key)) is None:
                missing.append(load)
            else:
                ready.append((load, self._contents[slot].gate_up, self._contents[slot].down))
        self.hits += len(ready)
        self.misses += len(reading) + len(missing)
        for expert in self._expected.pop(layer, ()):
            self._right += (any(load[0] == expert for load in loads) - self._right) / _GUESSES_REMEMBERED
        self._let_go([key for key, each in self._ahead.items() if each.loading.ready])
        return ready, reading, missing

    def _read_ahead(self, layer: int) -> None:
        """Guesses are scored even while they are too poor to act on. They may hold no more than half the slots."""
        for expert in self._expected.get(layer, ()) if self._right >= _LEAST_RIGHT else ():
            key, room = self._first_key[layer] + expert, len(self._ahead) < (len(self._places) - self._lent) // 2
            if room and key not in self._cache.slot_of and (slot := self._cache.claim(key)) is not None:
                self._ahead[key] = self._read(layer, expert, slot, ReadPriority.AHEAD)

    def _let_go(self, keys: Collection[int]) -> None:
        """Wrong guesses become ordinary entries."""
        for key in list(keys):
            self._ahead.pop(key).loading.wait()
            self._cache.release(key)

    def _read(self, layer: int, expert: int, slot: int, priority: ReadPriority = ReadPriority.NOW) -> _Resident:
        key, place = self._first_key[layer] + expert, self._places[slot]
        if not (loading := self._weight_source.load_cached(key, place)):
            weights = self._weight_map.experts[layer].weights(expert)
            loading = self._weight_source.load(weights, expert_columns(weights), place, priority, key)
        self._contents[slot] = _Resident(loading.slices[:-1], loading.slices[-1:], loading)
        return self._contents[slot]


def expert_columns(weights: Sequence[Weight]) -> list[int]:
    """Returns the first output column of each of an expert's matrices. Gate and up share an output."""
    return [*accumulate((weight.rows for weight in weights[:-2]), initial=0), 0]


def take_wave(ready: deque[_Ready], most_rows: int) -> ExpertWave:
    """Takes experts from the front of `ready`, as long as their tokens come to at most `most_rows`."""
    experts, gate_up, down, rows = [], [], [], 0
    while ready and rows + ready[0][0][1] <= most_rows:
        (expert, tokens), first, second = ready.popleft()
        experts.append(expert)
        gate_up.append(first)
        down.append(second)
        rows += tokens
    return ExpertWave(experts, rows, (gate_up,), (down,))


class ExpertStream:
    """Caches nothing: each expert passes through a ring, piece by piece."""

    def __init__(
        self, weight_map: WeightMap, weight_source: WeightSource, ring: Region, piece_bytes: int | None
    ) -> None:
        self.hits = self.misses = 0
        self._weight_map, self._piece_bytes = weight_map, piece_bytes
        self._ring = PrefetchRing(weight_source, ring, ReadPriority.NOW)

    def begin_batch(self, tokens: int) -> None:
        """There are no counts to decay."""

    def lend(self, limit: int) -> None:
        """The ring is never lent."""

    def bank(self, layer: int, backend: ops.Backend, how: ops.Gate, interleaved: bool) -> None:
        """No call takes all of a layer's experts, since they are never in memory together."""

    def prefetch(self, layer: int, likely: Sequence[int]) -> None:
        """There is no room for a guess."""

    def close(self) -> None:
        """There are no counts to keep."""

    def reset(self) -> None:
        self._ring.clear()

    def waves(self, layer: int, loads: Sequence[Load], most_rows: int) -> Iterator[ExpertWave]:
        self.misses += len(loads)

        def halves(expert: int) -> list[list[WeightChunk]]:
            *gate_up, down = self._weight_map.experts[layer].weights(expert)
            return [cut(gate_up, self._piece_bytes), cut([down], self._piece_bytes)]

        def parts(count: int) -> Iterator[list[list[ops.Slice]]]:
            return ([[slice]] for _, slice in islice(arriving, count))

        arriving = self._ring.stream(piece for expert, _ in loads for half in halves(expert) for piece in half)
        for expert, tokens in loads:
            gate_up, down = halves(expert)
            yield ExpertWave([expert], tokens, parts(len(gate_up)), parts(len(down)))
        next(arriving, None)  # lets go of the last piece
