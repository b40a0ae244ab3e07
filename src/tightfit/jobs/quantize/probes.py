"""Measures the KL that each matrix costs at 4 bits, by running the source with that one taken from a draft.

Each probe is a copy of the same tokens, which parts from the undisturbed copy at its matrix. All copies then pass
each later layer together, so the source is read about once.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from tightfit import ops
from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.formats.resolver import WeightResolver
from tightfit.jobs.quantize.calibration import Chunk
from tightfit.jobs.quantize.contents import Contents
from tightfit.jobs.quantize.passes import Pass, Spill
from tightfit.jobs.quantize.targets import Target
from tightfit.memory.weight_map import WeightMap
from tightfit.models.decoder import DecoderModel, ResidualBranch
from tightfit.ops.linalg import Floats, blocks
from tightfit.runtime.offline_runner import OfflineRunner
from tightfit.sizes import MIB

_SCORED_AT_ONCE = 32
_SCORED_SHARE = 2  # one token in so many


class Probes:
    def __init__(self, draft: Contents, decoder: DecoderModel, device: ops.Device, chunks: Sequence[Chunk]) -> None:
        self._draft, self._decoder, self._chunks, self._formats = draft, decoder, chunks, draft.weight_map.formats
        # Rounding to bfloat16 would drown a probe's effect.
        self._device = device._replace(instruction_set=ops.instruction_set(sensitive=True))
        self._tokens = sum(map(len, chunks))
        self._branches = [branch for layer in decoder.layers for branch in layer.branches]
        self._units: list[dict[str, list[Target]]] = [defaultdict(list) for _ in self._branches]
        for target in draft.targets.all:
            if target.site and target.output.role != "head":
                block, linear, _ = target.site
                in_mixer = linear in decoder.layers[block].branches[0].needs.linears
                self._units[2 * block + (not in_mixer)][target.unit].append(target)
        self.units = [unit for units in self._units for unit in units]
        self.steps = sum(len(units) * (len(self._units) + 1 - at) for at, units in enumerate(self._units))
        self.disk_bytes = 4 * decoder.hidden_size * self._tokens * (1 + len(self.units))

        end = range(len(decoder.layers), len(decoder.layers))
        weight_map = WeightMap(decoder.needs(end), self._formats) if draft.weight_map.has_head else None
        self._head = (
            OfflineRunner(decoder, end, weight_map, self._device, 5 * decoder.vocab_size) if weight_map else None
        )

    def gpu_minimum(self) -> int:
        passes = (self._pass(branch, self._formats, 1).gpu_minimum for branch in self._branches)
        return max(self._head.gpu_minimum(_SCORED_AT_ONCE) if self._head else 0, *passes)

    def minimum(self) -> int:
        """With a margin for the draft's tables, and for the index that holds both."""
        passes = [self._pass(branch, self._formats, 1) for branch in self._branches]
        most = max(each.minimum for each in [*passes, self._embedding()])
        scoring = self._head.minimum(_SCORED_AT_ONCE) if self._head else 0
        return max(most + most // 8 + 4 * MIB, scoring) + 4 * self._draft.source.tensors.own_bytes

    def run(self, folder: Path, room: int, advance: Callable[[int], None]) -> dict[str, float]:
        """`folder` holds the draft."""
        draft, copies = Checkpoint(folder, config=self._draft.config), 1
        states, room = (
            Spill(folder.with_suffix(".probes"), self._decoder.hidden_size),
            room - 4 * draft.tensors.own_bytes,
        )
        self._embedding().run(room, None, states)
        for branch, units in zip(self._branches, self._units, strict=True):
            for number, targets in enumerate(units.values()):
                parted = states._replace(first=(copies + number) * self._tokens)
                self._pass(branch, self._with_drafted(draft, targets), 1).run(room, states, parted)
            self._pass(branch, self._formats, copies).run(room, states, states)
            copies += len(units)
            advance(copies - 1)
        costs = self._compare(states, room)
        advance(len(self.units))
        states.path.unlink()
        return dict(zip(self.units, costs, strict=True))

    def _pass(self, branch: ResidualBranch, formats: WeightResolver, copies: int) -> Pass:
        return Pass(self._decoder, branch, formats, self._device, [*self._chunks] * copies)

    def _embedding(self) -> Pass:
        return Pass.embedding(self._decoder, self._formats, self._device, self._chunks)

    def _with_drafted(self, draft: Checkpoint, targets: list[Target]) -> WeightResolver:
        outputs, modules = {each.output for each in targets}, {each.source_module for each in targets}
        added = [draft.tensors[name] for output in outputs for name, _, _ in self._draft.writer.entries(output)]
        removed = [name for module in modules for name in self._draft.replaced[module]]
        return WeightResolver(self._draft.source.with_overlay(added, draft.source, draft.tensors.files, removed))

    def _compare(self, states: Spill, room: int) -> list[float]:
        """Each probe's distance from the undisturbed copy: by KL or, with no head, by the hidden states."""
        costs = np.zeros(len(self.units))

        def add_up(
            outputs: Callable[[Floats], Floats], distance: Callable[[Floats], Callable[[Floats], float]]
        ) -> None:
            for block in blocks(self._tokens, _SCORED_AT_ONCE * _SCORED_SHARE):
                firsts = range(block.start, block.start + (1 + len(costs)) * self._tokens, self._tokens)
                copies = (states.read(first, block.stop - block.start)[::-_SCORED_SHARE] for first in firsts)
                measure = distance(outputs(next(copies)))
                costs[:] += [measure(outputs(copy)) for copy in copies]

        if self._head is None:
            add_up(_directions, lambda ours: lambda theirs: float(np.square(theirs - ours).sum()))
        else:
            with self._head.running(room, _SCORED_AT_ONCE) as head:
                add_up(head.logits, _divergence_from)
        return [float(cost) for cost in costs]


def _directions(hidden: Floats) -> Floats:
    directions: Floats = hidden / np.linalg.norm(hidden, axis=1, keepdims=True).clip(1e-30)
    return directions


def _divergence_from(logits: Floats) -> Callable[[Floats], float]:
    """A small change of the logits has a KL of half its variance under their distribution."""
    shares = np.exp(logits - logits.max(1, keepdims=True))
    shares /= shares.sum(1, keepdims=True)

    def divergence(other: Floats) -> float:
        other -= logits
        other -= np.einsum("tv,tv->t", shares, other)[:, None]
        return float(np.einsum("tv,tv,tv->", shares, other, other)) / 2

    return divergence
