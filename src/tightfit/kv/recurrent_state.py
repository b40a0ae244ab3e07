"""Recurrent state: for each sequence and layer, one block whose size does not depend on the length."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from tightfit import ops
from tightfit.errors import TightfitError
from tightfit.platform.arena import Region

BRANCH_DEPTH = 4
"""The most passing segments that may continue one another. Each keeps its state of the current layer."""

Spans = Sequence[tuple[int | None, int, int, int]]


class RecurrentStates:
    def __init__(self, backend: ops.Backend, region: Region, layers: int, state_bytes: int, sequences: int) -> None:
        self._pool = backend.array(region.start, (sequences, layers, state_bytes // 4), "float32")
        self._backend, self._kept = backend, layers > 0
        self._slots: dict[int, int] = {}

    def for_batch(self, spans: Spans, tentative: Sequence[int] = ()) -> "BatchStates | BranchingStates":
        """Finds the state of each of a batch's segments. Position 0 starts it afresh."""
        kept = self._kept
        if any(sequence is None and at for sequence, at, *_ in spans):
            if self._slots or any(sequence is not None for sequence, *_ in spans):
                raise ValueError("passing texts may branch only where no sequence is kept")
            return BranchingStates(self._pool, spans)
        slots = [self._slot(sequence) if kept and sequence is not None else None for sequence, *_ in spans]
        ends = tentative or [0] * len(spans)
        stretches = [(tokens, at, slot, end) for (_, at, tokens, _), slot, end in zip(spans, slots, ends, strict=True)]
        return BatchStates(self._backend.states(self._pool, stretches))

    def layout(self, spans: Spans, tentative: Sequence[int]) -> Hashable:
        """Returns a value that two batches share only if their rows use the same states in the same way."""
        if not self._kept:
            return None
        slots = (None if sequence is None else self._slots[sequence] for sequence, *_ in spans)
        return tuple(slots), tuple(tokens for _, _, tokens, _ in spans), tuple(tentative)

    def fork(self, parent: int, child: int) -> None:
        if parent in self._slots:
            self._pool[self._slot(child)] = self._pool[self._slots[parent]]

    def free(self, sequence: int) -> None:
        self._slots.pop(sequence, None)

    def _slot(self, sequence: int) -> int:
        if sequence not in self._slots:
            free = set(range(len(self._pool))) - set(self._slots.values())
            if not free:
                raise TightfitError(f"This budget holds the state of {len(self._pool)} sequences, and all are in use.")
            self._slots[sequence] = min(free)
        return self._slots[sequence]


class BatchStates(NamedTuple):
    """A batch's view of the states."""

    states: ops.States

    def mix(self, layer: int, recurrence: ops.DeltaNetOp) -> ops.Activation:
        recurrence.add(slice(None), self.states, layer)
        return recurrence.out


class BranchingStates(NamedTuple):
    """The same for passing texts that branch. The pool has a block for each depth, where it would for each layer."""

    pool: ops.Array
    spans: Spans

    def mix(self, layer: int, recurrence: ops.DeltaNetOp) -> ops.Activation:
        first, ends = 0, [0]
        for _, position, tokens, _ in self.spans:
            depth = ends.index(position)
            ends[depth + 1 :] = [position + tokens]
            if depth:
                self.pool[0, depth] = self.pool[0, depth - 1]
            states = recurrence.out.backend.states(self.pool, [(tokens, position, 0, 0)])
            recurrence.add(slice(first, first + tokens), states, depth)
            first += tokens
        return recurrence.out
