"""Measures the KL divergence that quantizing each unit causes, in a time that is linear in the model's depth.

A probe is a copy of the same few tokens, which runs through the source beside an undisturbed baseline. One for each
unit would take a time that grows with the square of the depth. So units of one kind, such as `o_proj`, share a probe
with those in nearby layers. The probe takes on the change that each of them makes to the hidden states, and its KL at
the end is divided among them by the sizes of those changes. The number of probes does not depend on the depth.

All the probes pass each layer together, so the source is read about once.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tightfit import ops
from tightfit.formats.resolver import WeightResolver
from tightfit.jobs.quantize.branch_pass import TABLE_MARGIN_BYTES, BranchPass, HiddenStateFile, with_margin
from tightfit.jobs.quantize.calibration import Chunk
from tightfit.jobs.quantize.probe_scorer import ProbeScorer
from tightfit.jobs.quantize.source_matrices import EXPERTS_DOWN, EXPERTS_GATE_UP
from tightfit.jobs.quantize.targets import QuantizedDraft, QuantTarget
from tightfit.layers.residual import ResidualBranch
from tightfit.memory.weight_map import WeightMap
from tightfit.models.decoder import DecoderModel
from tightfit.ops.linalg import blocks

_MIDDLE_SPANS = 3
"""The layers between the first and the last are divided into this many runs. Those two have probes of their own."""
_INDEX_COPIES = 4  # of a tensor index, for the draft's own and for the one that overlays it on the source
_TOKENS_COMPARED_AT_ONCE = 32
_MIN_SQUARED_NORM = 1e-30

_Units = dict[str, list[QuantTarget]]
_ProbeKey = tuple[int, str]
"""A span of layers, and the name of a unit without its layer's number."""


@dataclass
class _Probe:
    states: HiddenStateFile
    changes: dict[str, float] = field(default_factory=dict)
    """For each of its units so far, the squared change that it made to the hidden states, relative to those."""


class SensitivityProbes:
    """The probes for all the units of some `targets`."""

    def __init__(
        self,
        targets: Sequence[QuantTarget],
        weight_map: WeightMap,
        decoder: DecoderModel,
        device: ops.Device,
        chunks: Sequence[Chunk],
    ) -> None:
        self._decoder = decoder
        self._chunks = chunks
        self._tokens = sum(map(len, chunks))
        self._source_weights = weight_map.formats
        # Rounding activations to bfloat16 would drown a probe's effect.
        self._device = device._replace(instruction_set=ops.instruction_set(sensitive=True))
        self._embeddings = [target for target in targets if target.role in ("embedding", "tied")]
        self._heads = [target for target in targets if target.role in ("head", "tied")]
        self._branches = _units_by_branch(targets, decoder)
        self._scorer = ProbeScorer(weight_map, decoder, self._device, has_head_probe=bool(self._heads))

        keys: set[_ProbeKey] = set()
        self.num_steps = 0
        """Each probe takes a step for each branch that it passes, and one to be scored."""
        for layer, _, units in self._branches:
            keys |= {self._probe_key(layer, unit) for unit in units}
            self.num_steps += len(self._embeddings) + len(keys)
        self.num_steps += len(self._embeddings) + len(keys)
        copies = 1 + len(self._embeddings) + len(keys) + max(len(units) for _, _, units in self._branches)
        self.disk_bytes = 4 * decoder.state_width * self._tokens * copies

    def min_gpu_bytes(self) -> int:
        pass_bytes = max(self._pass(branch, self._source_weights).min_gpu_bytes for _, branch, _ in self._branches)
        return max(pass_bytes, self._scorer.min_gpu_bytes())

    def min_host_bytes(self) -> int:
        passes = [self._pass(branch, self._source_weights) for _, branch, _ in self._branches]
        passes.append(self._embedding_pass(self._source_weights))
        pass_bytes = with_margin(max(branch_pass.min_host_bytes for branch_pass in passes)) + TABLE_MARGIN_BYTES
        return max(pass_bytes, self._scorer.min_host_bytes()) + self._index_bytes

    def run(
        self, draft: QuantizedDraft, path: Path, available_bytes: int, advance: Callable[[int], None]
    ) -> dict[str, float]:
        """Returns the KL that each unit causes, when it is as in `draft`. The probes are kept in files at `path`."""
        available_bytes -= self._index_bytes
        baseline = HiddenStateFile(path, self._decoder.state_width)  # the probes follow it in the same file
        trials = baseline._replace(path=path.with_suffix(".trials"))
        probes: dict[_ProbeKey, _Probe] = {}

        self._embedding_pass(self._source_weights).forward(available_bytes, inputs=None, outputs=baseline)
        for target in self._embeddings:
            probe = _Probe(self._copy(baseline, 1 + len(probes)), {target.unit: 1.0})
            probes[-1, target.unit] = probe
            self._embedding_pass(draft.overlay([target])).forward(available_bytes, inputs=None, outputs=probe.states)

        for layer, branch, units in self._branches:
            for number, targets in enumerate(units.values()):
                trial_pass = self._pass(branch, draft.overlay(targets))
                trial_pass.forward(available_bytes, inputs=baseline, outputs=self._copy(trials, number))
            source_pass = self._pass(branch, self._source_weights, copies=1 + len(probes))
            source_pass.forward(available_bytes, inputs=baseline, outputs=baseline)
            for number, unit in enumerate(units):
                probe = probes.setdefault(self._probe_key(layer, unit), _Probe(self._copy(baseline, 1 + len(probes))))
                probe.changes[unit] = self._disturb(probe, baseline=baseline, trial=self._copy(trials, number))
            advance(len(probes))

        head_weights = draft.overlay(self._heads) if self._heads else None
        probe_states = [probe.states for probe in probes.values()]
        divergences = self._scorer.score(baseline, probe_states, head_weights, self._tokens, available_bytes)
        advance(len(probes))
        baseline.path.unlink()
        trials.path.unlink(missing_ok=True)

        costs = defaultdict[str, float](float)
        shares = [probe.changes for probe in probes.values()]
        if self._heads:
            shares.append({target.unit: 1.0 for target in self._heads})
        for changes, divergence in zip(shares, divergences, strict=True):
            total_change = sum(changes.values()) or 1
            for unit, change in changes.items():
                costs[unit] += divergence * change / total_change
        return dict(costs)

    @property
    def _index_bytes(self) -> int:
        return _INDEX_COPIES * self._source_weights.checkpoint.tensors.own_bytes

    def _probe_key(self, layer: int, unit: str) -> _ProbeKey:
        middle_layers = len(self._decoder.layers) - 2
        if layer == 0:
            span = 0
        elif layer <= middle_layers:
            span = 1 + (layer - 1) * _MIDDLE_SPANS // middle_layers
        else:
            span = 1 + _MIDDLE_SPANS
        return span, re.sub(r"\.\d+\.", ".", unit, count=1)

    def _disturb(self, probe: _Probe, *, baseline: HiddenStateFile, trial: HiddenStateFile) -> float:
        """Adds a trial's change from the baseline to a probe, and returns its relative squared size."""
        is_activation = np.ones(self._decoder.state_width, bool)
        if selection := self._decoder.selection_columns:  # a sum of changes to tokens' numbers need not be a token's
            first = self._decoder.hidden_size + selection.first
            is_activation[first : first + selection.width] = False

        size = 0.0
        for tokens in blocks(self._tokens, _TOKENS_COMPARED_AT_ONCE):
            count = tokens.stop - tokens.start
            undisturbed = baseline.read(tokens.start, count)
            change = (trial.read(tokens.start, count) - undisturbed) * is_activation
            norms = np.square(undisturbed * is_activation).sum(axis=1).clip(_MIN_SQUARED_NORM)
            size += float((np.square(change).sum(axis=1) / norms).sum())
            before = probe.states.read(tokens.start, count) if probe.changes else undisturbed
            probe.states.write(tokens.start, before + change)
        return size

    def _copy(self, file: HiddenStateFile, number: int) -> HiddenStateFile:
        """Returns the part of a file that holds one of several copies of the tokens."""
        return file._replace(base=number * self._tokens)

    def _pass(self, branch: ResidualBranch, weights: WeightResolver, *, copies: int = 1) -> BranchPass:
        chunks = list(self._chunks) * copies
        return BranchPass(self._decoder, branch, weights=weights, device=self._device, chunks=chunks)

    def _embedding_pass(self, weights: WeightResolver) -> BranchPass:
        return BranchPass.for_embedding(self._decoder, weights=weights, device=self._device, chunks=self._chunks)


def _units_by_branch(targets: Sequence[QuantTarget], decoder: DecoderModel) -> list[tuple[int, ResidualBranch, _Units]]:
    """Returns each branch of the model, with the number of its layer and the targets of each of its units."""
    by_layer: list[list[tuple[int, ResidualBranch, _Units]]] = [
        [(number, branch, defaultdict(list)) for branch in layer.branches]
        for number, layer in enumerate(decoder.layers)
    ]
    for target in targets:
        if target.site and target.role in ("layer", "expert"):
            block, linear, _ = target.site
            is_expert = linear in (EXPERTS_GATE_UP, EXPERTS_DOWN)
            for _, branch, units in by_layer[block]:
                if linear in branch.needs.linears or (is_expert and branch.needs.experts):
                    units[target.unit].append(target)
    return [entry for branches in by_layer for entry in branches]
