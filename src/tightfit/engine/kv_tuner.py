"""`--kv auto`: the smallest codecs that keep a model within a KL of its exact cache.

Each layer's keys and values are probed alone, for how far their error moves the hidden states. That orders the ways
of spending a further bit. How many of them are needed is then found by measuring KL itself.
"""

import json
import os
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from tempfile import NamedTemporaryFile

import numpy as np
import xxhash

from tightfit import ops
from tightfit.checkpoint.config import Config
from tightfit.engine.memory_planner import MemoryPlanner
from tightfit.errors import TightfitError
from tightfit.kv.codecs import EXACT, Codec, CodecPair
from tightfit.kv.options import KVOptions
from tightfit.kv.quantizers import GAUSSIAN_ERROR, Floats
from tightfit.memory.weight_map import WeightMap
from tightfit.models.decoder import DecoderModel
from tightfit.platform.folders import cache_folder
from tightfit.progress import Progress
from tightfit.runtime.batch import Batch, Segment
from tightfit.runtime.divergence import DivergenceTally
from tightfit.runtime.offline_runner import OfflineRunner
from tightfit.sizes import MB, round_up
from tightfit.text import corpus, sample_text
from tightfit.text.tokenizer import Tokenizer

_VERSION = 1
_SHARE = 0.4  # of the limit. Other and longer texts do about twice the damage
_TOKENS, _SCORED_AT_ONCE = 1024, 16
# Each codec, its bits, and its relative squared error.
_LADDER = [
    *((Codec("rotated", bits), bits, error) for bits, error in GAUSSIAN_ERROR.items()),
    (Codec("int", 8), 8, 0.0),
]
_PROBE = _LADDER[1][0]
WIDEST = CodecPair(_LADDER[-1][0], _LADDER[-1][0])


def resolve_auto_kv(planner: MemoryPlanner, kv: KVOptions, *, progress: Progress | None) -> KVOptions:
    """Returns `kv` with its codecs chosen, if they are `auto`. Without `progress`, only a remembered choice will do."""
    if not kv.auto:
        return kv
    spec = planner.spec
    spec.require_generation()
    tuner = KVTuner(spec.decoder, spec.weight_map, spec.device, kv)
    if remembered := tuner.remembered():
        return remembered
    if progress is None:
        ending = ", without --cluster." if planner.membership else "."
        raise TightfitError(
            f"--kv auto has not measured this model yet, and that reads weights. Use it in `run` once{ending}"
        )

    ids = tuner.sample(planner.prompts.require_tokenizer())
    widest = planner.with_kv(KVOptions((WIDEST,), kv.limit))
    minimum = max(round_up(planner.overhead + tuner.minimum(ids), MB), widest.minimum(widest.min_context()))
    if planner.budget.bytes < minimum:
        remedy = "That lets --kv auto measure the model. A long text may then need more."
        raise planner.budget.too_small_error(minimum, remedy)
    spec.checkpoint.download()
    return tuner.run(ids, planner.budget.bytes - planner.overhead, progress)


class KVTuner:
    def __init__(self, decoder: DecoderModel, weight_map: WeightMap, device: ops.Device, asked: KVOptions) -> None:
        self._decoder, self._formats, self._device, self._asked = decoder, weight_map.formats, device, asked
        self._heads, self._layers = weight_map.needs.heads, range(len(decoder.layers))
        checkpoint = weight_map.formats.checkpoint
        stamps = [checkpoint.source.stamp(["config.json", *checkpoint.tensors.files]), str(asked.auto)]
        stamps += [adapter.source.stamp([adapter.file]) for adapter in checkpoint.adapters]
        key = xxhash.xxh3_128_hexdigest(repr(stamps).encode())
        folder = cache_folder()
        self._path = folder / "kv-auto" / f"{key}.json" if folder else None

    def remembered(self) -> KVOptions | None:
        """A file that is damaged, or of a later version, counts as none."""
        if self._path is None:
            return None
        with suppress(TightfitError):
            saved = Config.read(self._path)
            codecs = KVOptions.parse(saved.text("kv")).codecs
            if saved.values.get("version") == _VERSION and len(codecs) == len(self._heads):
                return KVOptions(codecs, self._asked.limit)
        return None

    def sample(self, tokenizer: Tokenizer) -> list[int]:
        ids = [] if (opening := corpus.opening_token(tokenizer)) is None else [opening]
        pieces = sample_text.pieces()
        while len(ids) < _TOKENS:
            ids += tokenizer.encode_plain(next(pieces))
        return ids[: min(_TOKENS, self._decoder.max_context)]

    def minimum(self, ids: Sequence[int]) -> int:
        tried = {EXACT, WIDEST, *(pair for heads in self._heads for pair in _probes(heads))}
        body = max(self._part(self._layers, [pair]).minimum(len(ids)) for pair in tried)
        return max(body, self._head().minimum(2 * _SCORED_AT_ONCE)) + self._outside(ids)

    def run(self, ids: Sequence[int], room: int, progress: Progress) -> KVOptions:
        room -= self._outside(ids)
        trials = (len(_LADDER) * 2 * len(self._heads)).bit_length()
        with progress("Measuring the KV cache", (4 + trials) * len(self._layers)) as advance:
            reference, costs = self._probe(ids, room, advance)
            candidates, found = self._candidates(costs), dict[int, float]()

            def measure(number: int) -> float:
                states = self._states(self._layers, candidates[number], ids, None, room)
                found[number] = self._divergence(reference, states, room)
                advance(len(self._layers))
                return found[number]

            # The widest shows what any change at all costs, where activations are rounded.
            last, limit = len(candidates) - 1, self._asked.auto or 0
            most = min(limit, measure(last) + _SHARE * limit)
            best = bisect_left(range(last), True, key=lambda number: measure(number) <= most)
        codecs, kl = (candidates[best], found[best]) if found[best] <= most else ((EXACT,) * len(self._heads), 0.0)
        self._remember(codecs, kl)
        return KVOptions(codecs, self._asked.limit)

    def _probe(self, ids: Sequence[int], room: int, advance: Callable[[int], None]) -> tuple[Floats, list[list[float]]]:
        """The last hidden states with an exact cache; and each layer's costs for keys and values, or latents."""
        states: Floats | None = None
        costs = []
        for number, layer in enumerate(self._decoder.layers):
            alone, heads = range(number, number + 1), layer.needs.heads
            before, states = states, self._states(alone, [EXACT], ids, states, room)
            if heads:
                probed = (self._states(alone, [pair], ids, before, room) for pair in _probes(heads))
                costs.append([_moved(states, each) for each in probed])
            advance(3)
        assert states is not None
        return states, costs

    def _candidates(self, costs: list[list[float]]) -> list[tuple[CodecPair, ...]]:
        """From the smallest up. Each widens the codec that removes most error for its bytes."""
        steps = [
            (
                -cost * (error - _LADDER[rung + 1][2]) / (_LADDER[rung + 1][1] - bits) / (heads.kv * heads.dim),
                layer,
                half,
            )
            for layer, heads in enumerate(self._heads)
            for half, cost in enumerate(costs[layer])
            for rung, (_, bits, error) in enumerate(_LADDER[:-1])
        ]
        rungs = [[0] * len(each) for each in costs]

        def codecs() -> tuple[CodecPair, ...]:
            return tuple(CodecPair(_LADDER[each[0]][0], _LADDER[each[-1]][0]) for each in rungs)

        candidates = [codecs()]
        for _, layer, half in sorted(steps):
            rungs[layer][half] += 1
            candidates.append(codecs())
        return candidates

    def _states(
        self, layers: range, codecs: Sequence[CodecPair], ids: Sequence[int], before: Floats | None, room: int
    ) -> Floats:
        with self._part(layers, codecs).running(room, len(ids)) as stage:
            batch = Batch([Segment(None, 0, len(ids))], [False] * len(ids), ids, before, want_hidden=True)
            states = stage.submit(batch).hidden
        assert states is not None
        return states

    def _divergence(self, reference: Floats, states: Floats, room: int) -> float:
        """Over the second half of the text."""
        tally = DivergenceTally()
        with self._head().running(room, 2 * _SCORED_AT_ONCE) as head:
            for first in range(len(states) // 2, len(states), _SCORED_AT_ONCE):
                both = np.concatenate([each[first : first + _SCORED_AT_ONCE] for each in (states, reference)])
                for ours, theirs in zip(*np.split(head.logits(both), 2), strict=True):
                    tally.add_logits(0, ours, theirs)
        return tally.scores(1).kl or 0.0

    def _part(self, layers: range, codecs: Sequence[CodecPair]) -> OfflineRunner:
        weight_map = WeightMap(replace(self._decoder.needs(layers), head=None), self._formats)
        return OfflineRunner(self._decoder, layers, weight_map, self._device, 0, kv=KVOptions(tuple(codecs)))

    def _head(self) -> OfflineRunner:
        end = range(self._layers.stop, self._layers.stop)
        weight_map = WeightMap(self._decoder.needs(end), self._formats)
        return OfflineRunner(self._decoder, end, weight_map, self._device, 2 * self._decoder.vocab_size)

    def _outside(self, ids: Sequence[int]) -> int:
        return 5 * 4 * len(ids) * self._decoder.hidden_size + 48 * self._decoder.vocab_size

    def _remember(self, codecs: Sequence[CodecPair], kl: float) -> None:
        """Where nothing can be written, the model is measured again next time."""
        if self._path is None:
            return
        name = self._formats.checkpoint.source.name
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with NamedTemporaryFile("w", dir=self._path.parent, delete=False) as file:
                json.dump({"version": _VERSION, "model": name, "kl": kl, "kv": ",".join(map(str, codecs))}, file)
            os.replace(file.name, self._path)


def _probes(heads: ops.Heads) -> list[CodecPair]:
    return [CodecPair(_PROBE, _PROBE)] if heads.latent else [CodecPair(keys=_PROBE), CodecPair(values=_PROBE)]


def _moved(exact: Floats, other: Floats) -> float:
    """The relative squared error, by a mean of roots, which a router's rare change of mind does not dominate."""
    other -= exact
    return float(np.mean(np.linalg.norm(other, axis=1) / np.linalg.norm(exact, axis=1).clip(1e-30))) ** 2
