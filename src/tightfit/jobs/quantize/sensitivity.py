"""Measures each matrix's sensitivity: the KL divergence that it alone causes at 4 bits.

A probe runs the source with one unit replaced by its version from a quantized draft. Each probe is a copy of the same
tokens, which forks from the unquantized baseline at that unit. All the copies then pass each later layer together, so
the source is read about once.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from tightfit import ops
from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.formats.resolver import WeightResolver
from tightfit.jobs.quantize.branch_pass import TABLE_MARGIN_BYTES, BranchPass, HiddenStateFile, with_margin
from tightfit.jobs.quantize.calibration import Chunk
from tightfit.jobs.quantize.output_layout import OutputLayout
from tightfit.jobs.quantize.targets import EXPERTS_DOWN, EXPERTS_GATE_UP, QuantTarget
from tightfit.layers.residual import ResidualBranch
from tightfit.memory.weight_map import WeightMap
from tightfit.models.decoder import DecoderModel
from tightfit.ops.linalg import Floats, blocks
from tightfit.runtime.offline_batch_planner import LocalOfflinePlanner

_TOKENS_SCORED_AT_ONCE = 32
_SCORING_STRIDE = 2  # every second token is scored
_LOGIT_COPIES = 5  # that scoring holds at once
_INDEX_COPIES = 4  # of a tensor index, for the draft's own and for the one that overlays it on the source
_MIN_NORM = 1e-30

_Distance = Callable[[Floats], float]
"""Returns how far a probe's outputs are from those of the baseline."""


class SensitivityProbes:
    """One probe for each unit of the layers, which measures what quantizing that unit as in `draft` costs."""

    def __init__(self, draft: OutputLayout, decoder: DecoderModel, device: ops.Device, chunks: Sequence[Chunk]) -> None:
        self._draft = draft
        self._decoder = decoder
        self._chunks = chunks
        self._tokens = sum(map(len, chunks))
        self._source_weights = draft.weight_map.formats
        # Rounding activations to bfloat16 would drown a probe's effect.
        self._device = device._replace(instruction_set=ops.instruction_set(sensitive=True))
        self._branches = [branch for layer in decoder.layers for branch in layer.branches]
        self._units_by_branch = _group_units_by_branch(draft.targets.all, decoder)
        self.units = [unit for units in self._units_by_branch for unit in units]

        # A probe takes a step for its own branch, one for each later branch, and one to be scored.
        num_branches = len(self._branches)
        self.num_steps = sum(
            len(units) * (num_branches - index + 1) for index, units in enumerate(self._units_by_branch)
        )
        self.disk_bytes = 4 * decoder.state_width * self._tokens * (1 + len(self.units))

        self._head: LocalOfflinePlanner | None = None
        if draft.weight_map.has_head:
            head_only = range(len(decoder.layers), len(decoder.layers))
            weight_map = WeightMap(decoder.needs(head_only), self._source_weights)
            self._head = LocalOfflinePlanner(
                decoder,
                head_only,
                weight_map,
                self._device,
                _LOGIT_COPIES * decoder.vocab_size + _SCORING_STRIDE * decoder.state_width,
            )

    def min_gpu_bytes(self) -> int:
        pass_bytes = max(self._pass(branch, self._source_weights).min_gpu_bytes for branch in self._branches)
        scoring_bytes = self._head.gpu_minimum(_TOKENS_SCORED_AT_ONCE) if self._head else 0
        return max(pass_bytes, scoring_bytes)

    def min_host_bytes(self) -> int:
        passes = [self._pass(branch, self._source_weights) for branch in self._branches]
        passes.append(self._embedding_pass())
        pass_bytes = with_margin(max(branch_pass.min_host_bytes for branch_pass in passes)) + TABLE_MARGIN_BYTES
        scoring_bytes = self._head.minimum(_TOKENS_SCORED_AT_ONCE) if self._head else 0
        return max(pass_bytes, scoring_bytes) + _INDEX_COPIES * self._draft.source.tensors.own_bytes

    def run(self, draft_folder: Path, available_bytes: int, advance: Callable[[int], None]) -> dict[str, float]:
        """Returns each unit's cost. The draft must have been written to `draft_folder`."""
        draft = Checkpoint(draft_folder, config=self._draft.config)
        available_bytes -= _INDEX_COPIES * draft.tensors.own_bytes
        # The file holds the baseline's tokens, and then a copy of them for each probe that has forked.
        states = HiddenStateFile(draft_folder.with_suffix(".probes"), self._decoder.state_width)
        self._embedding_pass().forward(available_bytes, inputs=None, outputs=states)
        copies = 1
        for branch, units in zip(self._branches, self._units_by_branch, strict=True):
            for copy, targets in enumerate(units.values(), start=copies):
                fork = states._replace(base=copy * self._tokens)
                probe_weights = self._overlay_draft(draft, targets)
                self._pass(branch, probe_weights).forward(available_bytes, inputs=states, outputs=fork)
            source_pass = self._pass(branch, self._source_weights, copies=copies)
            source_pass.forward(available_bytes, inputs=states, outputs=states)
            copies += len(units)
            advance(copies - 1)
        costs = self._score(states, available_bytes)
        advance(len(self.units))
        states.path.unlink()
        return dict(zip(self.units, costs, strict=True))

    def _pass(self, branch: ResidualBranch, weights: WeightResolver, *, copies: int = 1) -> BranchPass:
        chunks = list(self._chunks) * copies
        return BranchPass(self._decoder, branch, weights=weights, device=self._device, chunks=chunks)

    def _embedding_pass(self) -> BranchPass:
        return BranchPass.for_embedding(
            self._decoder, weights=self._source_weights, device=self._device, chunks=self._chunks
        )

    def _overlay_draft(self, draft: Checkpoint, targets: list[QuantTarget]) -> WeightResolver:
        """Returns the source's weights, with `targets` taken from the draft instead."""
        modules = {target.module for target in targets}
        source_modules = {target.source_module for target in targets}
        added = [draft.tensors[name] for module in modules for name, _, _ in self._draft.writer.entries(module)]
        removed = [name for module in source_modules for name in self._draft.replaced_tensors[module]]
        return WeightResolver(self._draft.source.with_overlay(added, draft.source, draft.tensors.files, removed))

    def _score(self, states: HiddenStateFile, available_bytes: int) -> list[float]:
        """Returns each probe's distance from the baseline: by KL or, if there is no head, by the hidden states."""
        if self._head is None:
            hidden_size = self._decoder.hidden_size
            return self._sum_distances(states, lambda rows: _normalize(rows[:, :hidden_size]), _squared_distance_from)
        with self._head.load_runner(available_bytes, _TOKENS_SCORED_AT_ONCE) as head:
            return self._sum_distances(states, head.logits, _kl_divergence_from)

    def _sum_distances(
        self,
        states: HiddenStateFile,
        to_outputs: Callable[[Floats], Floats],
        distance_from: Callable[[Floats], _Distance],
    ) -> list[float]:
        def outputs_of(copy: int, tokens: slice) -> Floats:
            hidden = states.read(copy * self._tokens + tokens.start, tokens.stop - tokens.start)
            return to_outputs(hidden[::-_SCORING_STRIDE])

        costs = [0.0] * len(self.units)
        for tokens in blocks(self._tokens, _TOKENS_SCORED_AT_ONCE * _SCORING_STRIDE):
            distance = distance_from(outputs_of(copy=0, tokens=tokens))
            for probe in range(len(costs)):
                costs[probe] += distance(outputs_of(copy=1 + probe, tokens=tokens))
        return costs


def _group_units_by_branch(targets: Sequence[QuantTarget], decoder: DecoderModel) -> list[dict[str, list[QuantTarget]]]:
    """Returns, for each branch of each layer, the targets of each of its units."""
    by_layer: list[list[dict[str, list[QuantTarget]]]] = [
        [defaultdict(list) for _ in layer.branches] for layer in decoder.layers
    ]
    for target in targets:
        if target.site and target.module.role != "head":
            block, linear, _ = target.site
            for branch, units in zip(decoder.layers[block].branches, by_layer[block], strict=True):
                if linear in branch.needs.linears or (
                    branch.needs.experts and linear in (EXPERTS_GATE_UP, EXPERTS_DOWN)
                ):
                    units[target.unit].append(target)
    return [units for by_branch in by_layer for units in by_branch]


def _normalize(hidden: Floats) -> Floats:
    normalized: Floats = hidden / np.linalg.norm(hidden, axis=1, keepdims=True).clip(_MIN_NORM)
    return normalized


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
