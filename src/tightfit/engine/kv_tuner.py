"""`--kv auto`: finds the smallest KV codecs that keep a model within a KL divergence of its exact cache.

Each layer's keys and values are first quantized alone, to see how far their error moves the hidden states. That ranks
the ways of spending one more bit. A binary search, which measures the KL divergence itself, then finds how many of them
are needed. The result is saved in the cache folder, so a model is measured only once.
"""

import json
import os
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import NamedTuple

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
from tightfit.runtime.divergence import DivergenceAccumulator
from tightfit.runtime.offline_batch_planner import LocalOfflinePlanner
from tightfit.sizes import MB, round_up
from tightfit.text import sample_text, text_splitter
from tightfit.text.tokenizer import Tokenizer


class _CodecLevel(NamedTuple):
    """A codec that the search may choose."""

    codec: Codec
    bits: int
    error: float
    """Its relative squared error."""


_LEVELS = [
    *(_CodecLevel(Codec("rotated", bits), bits, error) for bits, error in GAUSSIAN_ERROR.items()),
    _CodecLevel(Codec("int", 8), bits=8, error=0.0),
]
_PROBE_CODEC = _LEVELS[1].codec
_WIDEST = CodecPair(_LEVELS[-1].codec, _LEVELS[-1].codec)

_RECORD_VERSION = 1
_KL_SHARE = 0.4  # of the limit is spent on the sample. Other and longer texts diverge about twice as much
_SAMPLE_TOKENS = 1024
_SCORED_TOKENS = 16  # at once
_HEAD_BATCH_TOKENS = 2 * _SCORED_TOKENS  # a candidate's and the reference's
_PROBE_PASSES = 3  # over each layer: exact, with quantized keys, and with quantized values
_HELD_STATE_ARRAYS = 5  # float32 arrays of the sample's hidden states that exist at once
_SCORING_BYTES_PER_LOGIT = 48  # the float64 temporaries of one token's KL divergence
_MIN_NORM = 1e-30


def resolve_auto_kv(planner: MemoryPlanner, kv: KVOptions, *, progress: Progress | None) -> KVOptions:
    """Returns `kv` with its codecs chosen, if they are `auto`. Without `progress`, only a saved choice will do."""
    if not kv.auto_max_kl:
        return kv
    spec = planner.spec
    spec.require_generation()
    tuner = KVTuner(spec.decoder, spec.weight_map, spec.device, kv)
    if saved := tuner.load_saved():
        return saved
    if progress is None:
        ending = ", without --cluster." if planner.membership else "."
        raise TightfitError(
            f"--kv auto has not measured this model yet, and that reads weights. Use it in `run` once{ending}"
        )

    ids = tuner.sample_ids(planner.prompts.require_tokenizer())
    widest = planner.with_kv(KVOptions((_WIDEST,), kv.limit))
    tuning_minimum = round_up(planner.overhead + tuner.minimum(ids), MB)
    minimum = max(tuning_minimum, widest.minimum(widest.min_context()))
    if planner.budget.bytes < minimum:
        remedy = "That lets --kv auto measure the model. A long text may then need more."
        raise planner.budget.too_small_error(minimum, remedy)
    spec.checkpoint.download()
    return tuner.run(ids, planner.budget.bytes - planner.overhead, progress)


class KVTuner:
    """Chooses a pair of codecs for each attention layer of one model."""

    def __init__(self, decoder: DecoderModel, weight_map: WeightMap, device: ops.Device, options: KVOptions) -> None:
        """`options` has the limit on the KL divergence."""
        self._decoder = decoder
        self._resolver = weight_map.formats
        self._device = device
        self._options = options
        self._attention_heads = [layer.heads for layer in weight_map.needs.layers if layer.heads]
        self._layers = range(len(decoder.layers))
        self._record_path = self._find_record_path()

    def load_saved(self) -> KVOptions | None:
        """Returns an earlier run's choice. A record that is damaged, or of a later version, counts as none."""
        if self._record_path is None:
            return None
        with suppress(TightfitError):
            record = Config.read(self._record_path)
            codecs = KVOptions.parse(record.text("kv")).codecs
            if record.values.get("version") == _RECORD_VERSION and len(codecs) == len(self._attention_heads):
                return KVOptions(codecs, self._options.limit)
        return None

    def sample_ids(self, tokenizer: Tokenizer) -> list[int]:
        """Returns the tokens of the built-in text that the model is measured on."""
        start_id = text_splitter.start_token_id(tokenizer)
        ids = [] if start_id is None else [start_id]
        pieces = sample_text.pieces()
        while len(ids) < _SAMPLE_TOKENS:
            ids += tokenizer.encode_ordinary(next(pieces))
        return ids[: min(_SAMPLE_TOKENS, self._decoder.max_context)]

    def minimum(self, ids: Sequence[int]) -> int:
        """Returns the smallest budget with which `run` works."""
        pairs = {EXACT, _WIDEST}
        for heads in self._attention_heads:
            pairs.update(_probe_pairs(heads))
        layers_minimum = max(self._layers_planner(self._layers, [pair]).minimum(len(ids)) for pair in pairs)
        head_minimum = self._head_planner().minimum(_HEAD_BATCH_TOKENS)
        return max(layers_minimum, head_minimum) + self._own_bytes(ids)

    def run(self, ids: Sequence[int], budget: int, progress: Progress) -> KVOptions:
        """Measures the model on `ids` within `budget` bytes, and saves and returns the choice."""
        budget -= self._own_bytes(ids)
        search_passes = (len(_LEVELS) * 2 * len(self._attention_heads)).bit_length()
        passes = _PROBE_PASSES + 1 + search_passes  # the one is for the widest candidate
        measured_kl: dict[int, float] = {}  # by the candidate's index
        with progress("Measuring the KV cache", passes * len(self._layers)) as advance:
            reference, sensitivities = self._probe_layers(ids, budget, advance)
            candidates = self._rank_candidates(sensitivities)

            def measure(index: int) -> float:
                states = self._forward(self._layers, candidates[index], ids=ids, hidden=None, budget=budget)
                measured_kl[index] = self._kl_divergence(reference, states, budget)
                advance(len(self._layers))
                return measured_kl[index]

            # Where activations are rounded, any change at all costs some KL. The widest candidate shows how much.
            widest = len(candidates) - 1
            kl_limit = self._options.auto_max_kl or 0
            max_kl = min(kl_limit, measure(widest) + _KL_SHARE * kl_limit)
            best = bisect_left(range(widest), True, key=lambda index: measure(index) <= max_kl)

        if measured_kl[best] <= max_kl:
            codecs = candidates[best]
            kl = measured_kl[best]
        else:
            codecs = (EXACT,) * len(self._attention_heads)
            kl = 0.0
        self._save(codecs, kl)
        return KVOptions(codecs, self._options.limit)

    def _probe_layers(
        self, ids: Sequence[int], budget: int, advance: Callable[[int], None]
    ) -> tuple[Floats, list[list[float]]]:
        """Returns the last hidden states with an exact cache, and each attention layer's sensitivities.

        A layer has one sensitivity for its keys and one for its values, or a single one for MLA's latents.
        """
        outputs: Floats | None = None
        sensitivities = []
        for index, layer in enumerate(self._decoder.layers):
            one_layer = range(index, index + 1)
            inputs = outputs
            outputs = self._forward(one_layer, [EXACT], ids=ids, hidden=inputs, budget=budget)
            if layer.needs.heads:
                errors = [
                    _relative_error(outputs, self._forward(one_layer, [pair], ids=ids, hidden=inputs, budget=budget))
                    for pair in _probe_pairs(layer.needs.heads)
                ]
                sensitivities.append(errors)
            advance(_PROBE_PASSES)
        assert outputs is not None
        return outputs, sensitivities

    def _rank_candidates(self, sensitivities: list[list[float]]) -> list[tuple[CodecPair, ...]]:
        """Returns choices of codecs, the smallest first. Each widens the codec that removes most error for its size."""
        upgrades = []
        for layer, heads in enumerate(self._attention_heads):
            for tensor, sensitivity in enumerate(sensitivities[layer]):  # the keys, and then the values
                for level, wider in pairwise(_LEVELS):
                    error_per_bit = sensitivity * (level.error - wider.error) / (wider.bits - level.bits)
                    gain = error_per_bit / (heads.kv * heads.dim)
                    upgrades.append((-gain, layer, tensor))

        levels = [[0] * len(of_layer) for of_layer in sensitivities]
        candidates = [_codecs_at(levels)]
        for _, layer, tensor in sorted(upgrades):
            levels[layer][tensor] += 1
            candidates.append(_codecs_at(levels))
        return candidates

    def _forward(
        self, layers: range, codecs: Sequence[CodecPair], *, ids: Sequence[int], hidden: Floats | None, budget: int
    ) -> Floats:
        """Loads `layers` with these codecs, and returns their output for `hidden`, or else for the embedded `ids`."""
        segment = Segment(sequence=None, position=0, tokens=len(ids))
        batch = Batch([segment], decode=[False] * len(ids), token_ids=ids, hidden=hidden, want_hidden=True)
        with self._layers_planner(layers, codecs).load_runner(budget, len(ids)) as runner:
            outputs = runner.submit(batch).hidden
        assert outputs is not None
        return outputs

    def _kl_divergence(self, reference: Floats, states: Floats, budget: int) -> float:
        """Returns the mean KL divergence of the logits of two sets of hidden states, over the text's second half."""
        divergence = DivergenceAccumulator()
        with self._head_planner().load_runner(budget, _HEAD_BATCH_TOKENS) as head:
            for first in range(len(states) // 2, len(states), _SCORED_TOKENS):
                rows = slice(first, first + _SCORED_TOKENS)
                both = np.concatenate([states[rows], reference[rows]])
                for logits, reference_logits in zip(*np.split(head.logits(both), 2), strict=True):
                    divergence.add_logits(0, logits, reference_logits)  # the KL divergence needs no target token
        return divergence.scores(chunks=1).kl or 0.0

    def _layers_planner(self, layers: range, codecs: Sequence[CodecPair]) -> LocalOfflinePlanner:
        weight_map = WeightMap(replace(self._decoder.needs(layers), head=None), self._resolver)
        return LocalOfflinePlanner(
            self._decoder, layers, weight_map, self._device, outside=0, kv=KVOptions(tuple(codecs))
        )

    def _head_planner(self) -> LocalOfflinePlanner:
        no_layers = range(self._layers.stop, self._layers.stop)
        weight_map = WeightMap(self._decoder.needs(no_layers), self._resolver)
        return LocalOfflinePlanner(
            self._decoder, no_layers, weight_map, self._device, outside=2 * self._decoder.vocab_size
        )

    def _own_bytes(self, ids: Sequence[int]) -> int:
        """Returns the memory of the tuner's own arrays, which lie outside any runner."""
        state_bytes = 4 * len(ids) * self._decoder.state_width
        return _HELD_STATE_ARRAYS * state_bytes + _SCORING_BYTES_PER_LOGIT * self._decoder.vocab_size

    def _find_record_path(self) -> Path | None:
        """Returns the file of the saved choice. Its name is a hash of the model's files, the limit and the adapters."""
        checkpoint = self._resolver.checkpoint
        identity = [checkpoint.fingerprint(), str(self._options.auto_max_kl)]
        identity += [adapter.source.fingerprint([adapter.file]) for adapter in checkpoint.adapters]
        key = xxhash.xxh3_128_hexdigest(repr(identity).encode())
        folder = cache_folder()
        return folder / "kv-auto" / f"{key}.json" if folder else None

    def _save(self, codecs: Sequence[CodecPair], kl: float) -> None:
        """Writes the record. If it cannot be written, the model is measured again next time."""
        if self._record_path is None:
            return
        record = {
            "version": _RECORD_VERSION,
            "model": self._resolver.checkpoint.source.name,
            "kl": kl,
            "kv": ",".join(map(str, codecs)),
        }
        with suppress(OSError):
            self._record_path.parent.mkdir(parents=True, exist_ok=True)
            with NamedTemporaryFile("w", dir=self._record_path.parent, delete=False) as file:
                json.dump(record, file)
            os.replace(file.name, self._record_path)


def _probe_pairs(heads: ops.Heads) -> list[CodecPair]:
    """Returns the codecs that quantize only a layer's keys, and only its values. MLA's latents serve as both."""
    if heads.latent:
        return [CodecPair(_PROBE_CODEC, _PROBE_CODEC)]
    return [CodecPair(keys=_PROBE_CODEC), CodecPair(values=_PROBE_CODEC)]


def _codecs_at(levels: list[list[int]]) -> tuple[CodecPair, ...]:
    """Returns each layer's codecs, from its indices into `_LEVELS`: the keys' and the values', or one for both."""
    return tuple(CodecPair(_LEVELS[of_layer[0]].codec, _LEVELS[of_layer[-1]].codec) for of_layer in levels)


def _relative_error(exact: Floats, approximate: Floats) -> float:
    """Returns the relative squared error of hidden states [tokens, hidden_size]. It overwrites `approximate`.

    The mean is taken before the square, so that the rare token whose router picks another expert does not dominate.
    """
    approximate -= exact
    errors = np.linalg.norm(approximate, axis=1) / np.linalg.norm(exact, axis=1).clip(_MIN_NORM)
    return float(np.mean(errors)) ** 2
