"""Scores probes at the end of the model: by the KL divergence of their logits from the baseline's."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack

import numpy as np

from tightfit import ops
from tightfit.formats.resolver import WeightResolver
from tightfit.jobs.quantize.branch_pass import HiddenStateFile, with_margin
from tightfit.memory.weight_map import WeightMap
from tightfit.models.decoder import DecoderModel
from tightfit.ops.linalg import Floats, blocks
from tightfit.runtime.offline_batch_planner import LocalOfflinePlanner

_TOKENS_SCORED_AT_ONCE = 32
_SCORING_STRIDE = 2  # every second token is scored
_LOGIT_COPIES = 5  # that scoring holds at once
_MIN_NORM = 1e-30

_Distance = Callable[[Floats], float]
"""Returns how far a probe's outputs are from those of the baseline."""


class ProbeScorer:
    """Measures how far probes end from the baseline. A model with no head is scored by its last hidden states.

    Args:
        has_head_probe: Whether a quantized head is scored too, which is then loaded beside the source's.
    """

    def __init__(
        self, weight_map: WeightMap, decoder: DecoderModel, device: ops.Device, *, has_head_probe: bool
    ) -> None:
        self._decoder = decoder
        self._device = device
        self._has_head_probe = has_head_probe
        self._head = self._plan_head(weight_map.formats) if weight_map.has_head else None

    def min_gpu_bytes(self) -> int:
        return self._head.gpu_minimum(_TOKENS_SCORED_AT_ONCE) if self._head else 0

    def min_host_bytes(self) -> int:
        head_bytes = self._head.minimum(_TOKENS_SCORED_AT_ONCE) if self._head else 0
        return 2 * with_margin(head_bytes) if self._has_head_probe else head_bytes

    def score(
        self,
        baseline: HiddenStateFile,
        probes: Sequence[HiddenStateFile],
        quantized_head: WeightResolver | None,
        tokens: int,
        available_bytes: int,
    ) -> list[float]:
        """Returns the mean distance of each probe, and then that of any `quantized_head` on the baseline's states."""
        with ExitStack() as runners:

            def load(head: LocalOfflinePlanner) -> Callable[[Floats], Floats]:
                head_bytes = available_bytes // 2 if quantized_head else available_bytes
                return runners.enter_context(head.load_runner(head_bytes, _TOKENS_SCORED_AT_ONCE)).logits

            to_outputs = load(self._head) if self._head else self._normalize
            distance_from = _kl_divergence_from if self._head else _squared_distance_from
            scored = [(probe, to_outputs) for probe in probes]
            if quantized_head:
                scored.append((baseline, load(self._plan_head(quantized_head))))

            totals = np.zeros(len(scored))
            for block in _scored_blocks(tokens):
                distance = distance_from(to_outputs(_read_scored(baseline, block)))
                totals += [distance(outputs_of(_read_scored(states, block))) for states, outputs_of in scored]
            return list((totals * _SCORING_STRIDE / tokens).tolist())

    def _plan_head(self, weights: WeightResolver) -> LocalOfflinePlanner:
        decoder = self._decoder
        head_only = range(len(decoder.layers), len(decoder.layers))
        weight_map = WeightMap(decoder.needs(head_only), weights)
        floats_per_token = _LOGIT_COPIES * decoder.vocab_size + _SCORING_STRIDE * decoder.state_width
        return LocalOfflinePlanner(decoder, head_only, weight_map, self._device, floats_per_token)

    def _normalize(self, states: Floats) -> Floats:
        hidden = states[:, : self._decoder.hidden_size]
        normalized: Floats = hidden / np.linalg.norm(hidden, axis=1, keepdims=True).clip(_MIN_NORM)
        return normalized


def _scored_blocks(tokens: int) -> Iterator[slice]:
    return blocks(tokens, _TOKENS_SCORED_AT_ONCE * _SCORING_STRIDE)


def _read_scored(states: HiddenStateFile, block: slice) -> Floats:
    return states.read(block.start, block.stop - block.start)[::-_SCORING_STRIDE]


def _squared_distance_from(baseline: Floats) -> _Distance:
    return lambda other: float(np.square(other - baseline).sum())


def _kl_divergence_from(logits: Floats) -> _Distance:
    """Returns a function that estimates the KL from `logits` to other logits, which it overwrites.

    A small change in the logits has a KL of half its variance under their distribution.
    """
    probabilities = np.exp(logits - logits.max(axis=1, keepdims=True))
    probabilities /= probabilities.sum(axis=1, keepdims=True)

    def divergence(other: Floats) -> float:
        other -= logits
        other -= np.einsum("tv,tv->t", probabilities, other)[:, None]
        return float(np.einsum("tv,tv,tv->", probabilities, other, other)) / 2

    return divergence
