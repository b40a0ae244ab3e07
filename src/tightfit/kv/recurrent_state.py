"""The state of recurrent layers: one block for each sequence and layer, whose size does not grow with the sequence."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from tightfit import ops
from tightfit.errors import TightfitError
from tightfit.platform.arena import Region

BRANCH_DEPTH = 4
"""The most stateless segments that may continue one another. Each keeps its state of the current layer."""

Segments = Sequence[tuple[int | None, int, int, int]]
"""A batch's segments: (sequence or None, first position, tokens, tokens of the system prompt)."""


class RecurrentStates:
    """A pool of recurrent state, in which each sequence has one slot that holds a block for every recurrent layer."""

    def __init__(self, backend: ops.Backend, region: Region, layers: int, state_bytes: int, sequences: int) -> None:
        self._backend = backend
        self._pool = backend.array(region.start, (sequences, layers, state_bytes // 4), "float32")
        self._has_state = layers > 0
        self._slots: dict[int, int] = {}
        """By sequence."""

    def for_batch(self, segments: Segments, tentative: Sequence[int] = ()) -> "BatchStates | BranchingStates":
        """Returns a batch's view of the states. A segment at position 0 starts its state afresh.

        `tentative` gives, for each segment, how many of its last tokens are tentative and so stay out of its state.
        """
        if any(sequence is None and position > 0 for sequence, position, _, _ in segments):
            if self._slots or any(sequence is not None for sequence, _, _, _ in segments):
                raise ValueError("Stateless segments may branch only while no sequence keeps its state.")
            return BranchingStates(self._pool, segments)

        tentative = tentative or [0] * len(segments)
        state_rows = []
        for (sequence, position, tokens, _), tentative_tokens in zip(segments, tentative, strict=True):
            slot = self._slot(sequence) if self._has_state and sequence is not None else None
            state_rows.append((tokens, position, slot, tentative_tokens))
        return BatchStates(self._backend.states(self._pool, state_rows))

    def graph_key(self, segments: Segments, tentative: Sequence[int]) -> Hashable:
        """Returns a key that two batches share only if their rows use the same states in the same way."""
        if not self._has_state:
            return None
        slots = tuple(None if sequence is None else self._slots[sequence] for sequence, _, _, _ in segments)
        lengths = tuple(tokens for _, _, tokens, _ in segments)
        return slots, lengths, tuple(tentative)

    def fork(self, parent: int, child: int) -> None:
        """Gives `child` a copy of the state of `parent`."""
        if parent in self._slots:
            self._pool[self._slot(child)] = self._pool[self._slots[parent]]

    def floats(self, sequence: int) -> ops.Array:
        """Returns a flat view of a sequence's state in all layers. A new sequence gets a slot."""
        return self._pool[self._slot(sequence) if self._has_state else 0].reshape(-1)

    def free(self, sequence: int) -> None:
        self._slots.pop(sequence, None)

    def _slot(self, sequence: int) -> int:
        """Returns a sequence's slot, and gives it the lowest free one if it has none."""
        if sequence not in self._slots:
            free_slots = set(range(len(self._pool))) - set(self._slots.values())
            if not free_slots:
                raise TightfitError(
                    f"This budget holds the state of {len(self._pool)} sequences, and all are in use. "
                    "Run fewer at once, or use more --memory."
                )
            self._slots[sequence] = min(free_slots)
        return self._slots[sequence]


class BatchStates(NamedTuple):
    """One batch's view of the recurrent states, which is what the recurrent blocks use."""

    states: ops.States

    def run_recurrence(self, layer: int, recurrence: ops.DeltaNetOp) -> ops.Activation:
        """Runs one layer's recurrence over every row of the batch, and updates the states."""
        recurrence.add(slice(None), self.states, layer)
        return recurrence.out


class BranchingStates(NamedTuple):
    """The view for a batch of stateless segments that form a tree, in depth-first order.

    No state outlives a layer, so the pool's first slot has a block for each depth of the tree, and not for each layer.
    """

    pool: ops.Array
    segments: Segments

    def run_recurrence(self, layer: int, recurrence: ops.DeltaNetOp) -> ops.Activation:
        """Runs one layer's recurrence over each segment in order, from a copy of its parent's state."""
        first_row = 0
        branch_points = [0]  # for each depth, the position at which a segment of that depth begins
        for _, position, tokens, _ in self.segments:
            depth = branch_points.index(position)
            branch_points[depth + 1 :] = [position + tokens]
            if depth > 0:
                self.pool[0, depth] = self.pool[0, depth - 1]
            states = recurrence.out.backend.states(self.pool, [(tokens, position, 0, 0)])  # slot 0, none tentative
            recurrence.add(slice(first_row, first_row + tokens), states, depth)
            first_row += tokens
        return recurrence.out
