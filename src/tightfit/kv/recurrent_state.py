"""The state of recurrent layers: blocks for each sequence, whose sizes do not grow with the sequence."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple, Protocol

from tightfit import ops
from tightfit.errors import TightfitError
from tightfit.platform.arena import Region

BRANCH_DEPTH = 4
"""The most stateless segments that may continue one another. Each keeps its copy of the block that is in use."""

Segments = Sequence[tuple[int | None, int, int, int]]
"""A batch's segments: (sequence or None, first position, tokens, tokens of the system prompt)."""

_FLOAT_BYTES = 4


class Recurrence(Protocol):
    """An operation that takes a batch's tokens through one block of state each, such as `ops.DeltaNetOp`."""

    out: ops.Activation

    def add(self, tokens: slice, states: ops.States, layer: int) -> None:
        """Fills these rows of `out`, and advances the block `layer` of their sequences' `states`."""


def sequence_bytes(block_bytes: Sequence[int], *, stateless: bool) -> int:
    """Returns what one sequence takes, given the size of each of its blocks.

    Stateless segments need only the block that is in use, but they need a copy for each depth that they may branch to.
    """
    return BRANCH_DEPTH * max(block_bytes, default=0) if stateless else sum(block_bytes)


def branch_depths(segments: Segments) -> list[int]:
    """Returns the depth of each segment in a tree of stateless segments, which are in depth-first order."""
    depths = []
    branch_points = [0]  # for each depth, the position at which a segment of that depth begins
    for _, position, tokens, _ in segments:
        depth = branch_points.index(position)
        branch_points[depth + 1 :] = [position + tokens]
        depths.append(depth)
    return depths


def has_branches(segments: Segments) -> bool:
    """Returns whether a stateless segment continues another."""
    return any(sequence is None and position > 0 for sequence, position, _, _ in segments)


class _BlockPlace(NamedTuple):
    """Where a block is: the pool of its size, and its index among that pool's blocks."""

    pool: int
    block: int


class RecurrentStates:
    """The recurrent state of every sequence. Each has one slot, in a pool [slots, blocks, floats] for each size."""

    def __init__(
        self, backend: ops.Backend, region: Region, block_bytes: Sequence[int], *, sequences: int, stateless: bool
    ) -> None:
        """`block_bytes` has the size of each block. The `region` has `sequence_bytes` for each of `sequences`."""
        self._backend = backend
        self._region = region
        self._block_bytes = block_bytes
        self._sequences = sequences
        self._slots: dict[int, int] = {}
        """By sequence."""

        counts = Counter(block_bytes)
        self._places = [
            _BlockPlace(pool=list(counts).index(size), block=block_bytes[:index].count(size))
            for index, size in enumerate(block_bytes)
        ]
        self._pools = []
        address = region.start
        for size, count in counts.items():
            shape = (0 if stateless else sequences, count, size // _FLOAT_BYTES)
            self._pools.append(backend.array(address, shape, "float32"))
            address += shape[0] * count * size

    def for_batch(self, segments: Segments, tentative: Sequence[int] = ()) -> "BatchStates | BranchingStates":
        """Returns a batch's view of the states. A segment at position 0 starts its state afresh.

        `tentative` gives, for each segment, how many of its last tokens are tentative and so stay out of its state.
        """
        if has_branches(segments):
            if self._slots or any(sequence is not None for sequence, _, _, _ in segments):
                raise ValueError("Stateless segments may branch only while no sequence keeps its state.")
            return BranchingStates(self._region, self._block_bytes, segments)

        tentative = tentative or [0] * len(segments)
        state_rows = []
        for (sequence, position, tokens, _), tentative_tokens in zip(segments, tentative, strict=True):
            slot = self._slot(sequence) if self._pools and sequence is not None else None
            state_rows.append((tokens, position, slot, tentative_tokens))
        return BatchStates([self._backend.states(pool, state_rows) for pool in self._pools], self._places)

    def graph_key(self, segments: Segments, tentative: Sequence[int]) -> Hashable:
        """Returns a key that two batches share only if their rows use the same states in the same way."""
        if not self._pools:
            return None
        slots = tuple(None if sequence is None else self._slots[sequence] for sequence, _, _, _ in segments)
        lengths = tuple(tokens for _, _, tokens, _ in segments)
        return slots, lengths, tuple(tentative)

    def fork(self, parent: int, child: int) -> None:
        """Gives `child` a copy of the state of `parent`."""
        if parent in self._slots:
            for pool in self._pools:
                pool[self._slot(child)] = pool[self._slots[parent]]

    def floats(self, sequence: int) -> list[ops.Array]:
        """Returns flat views that together are a sequence's state. A new sequence gets a slot."""
        return [pool[self._slot(sequence)].reshape(-1) for pool in self._pools]

    def free(self, sequence: int) -> None:
        self._slots.pop(sequence, None)

    def _slot(self, sequence: int) -> int:
        """Returns a sequence's slot, and gives it the lowest free one if it has none."""
        if sequence not in self._slots:
            free_slots = set(range(self._sequences)) - set(self._slots.values())
            if not free_slots:
                raise TightfitError(
                    f"This budget holds the state of {self._sequences} sequences, and all are in use. "
                    "Run fewer at once, or use more --memory."
                )
            self._slots[sequence] = min(free_slots)
        return self._slots[sequence]


class BatchStates(NamedTuple):
    """One batch's view of the recurrent states, which is what the recurrent blocks use."""

    pools: Sequence[ops.States]
    places: Sequence[_BlockPlace]

    def run_recurrence(self, state_index: int, recurrence: Recurrence) -> ops.Activation:
        """Runs a recurrence over every row of the batch, and updates the sequences' blocks that have this index."""
        pool, block = self.places[state_index]
        recurrence.add(slice(None), self.pools[pool], block)
        return recurrence.out


class BranchingStates(NamedTuple):
    """The view for a batch of stateless segments that form a tree, in depth-first order.

    No state outlives its recurrence, so the region holds one block for each depth of the tree.
    """

    region: Region
    block_bytes: Sequence[int]
    segments: Segments

    def run_recurrence(self, state_index: int, recurrence: Recurrence) -> ops.Activation:
        """Runs a recurrence over each segment in order, from a copy of its parent's state."""
        backend = recurrence.out.backend
        size = self.block_bytes[state_index]
        depths = branch_depths(self.segments)
        blocks = 1 + max(depths)
        if blocks * size > self.region.size:
            raise ValueError(f"This plan has no memory for stateless segments that are {blocks} deep.")
        pool = backend.array(self.region.start, (1, blocks, size // _FLOAT_BYTES), "float32")
        first_row = 0
        for (_, position, tokens, _), depth in zip(self.segments, depths, strict=True):
            if depth > 0:
                pool[0, depth] = pool[0, depth - 1]
            states = backend.states(pool, [(tokens, position, 0, 0)])  # slot 0, none tentative
            recurrence.add(slice(first_row, first_row + tokens), states, depth)
            first_row += tokens
        return recurrence.out
