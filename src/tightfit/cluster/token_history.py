"""The client's record of every sequence's tokens, from which nodes recompute a KV cache that was lost."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tightfit.cluster.messages import SequenceEdit
from tightfit.runtime.batch import Batch, Segment
from tightfit.runtime.block_manager import common_prefix_length


class _SequenceHistory(NamedTuple):
    """One sequence's tokens."""

    system_tokens: int
    tagged_ids: "array[int]"
    """For each token, twice its id, plus 1 if its phase is decode."""


class TokenHistory:
    """Mirrors the sequences that a runner holds, as token ids with their phases."""

    def __init__(self) -> None:
        self._sequences: dict[int, _SequenceHistory] = {}

    def edit(self, edits: Iterable[SequenceEdit]) -> None:
        """Applies forks, truncations and frees, as the nodes do."""
        for kind, sequence, argument in edits:
            history = self._sequences.get(sequence)
            if history is None:
                continue
            if kind == "fork":
                self._sequences[argument] = history._replace(tagged_ids=history.tagged_ids[:])
            elif kind == "truncate" and argument > 0:
                del history.tagged_ids[argument:]
            else:
                del self._sequences[sequence]

    def add(self, batch: Batch) -> None:
        """Appends a finished batch's tokens, except the tentative ones, which leave no state behind."""
        start = 0
        for index, (sequence, position, tokens, system_tokens) in enumerate(batch.segments):
            if sequence is not None:
                tentative = batch.tentative[index] if index < len(batch.tentative) else 0
                rows = range(start, start + tokens)
                history = self._sequences.setdefault(sequence, _SequenceHistory(system_tokens, array("i")))
                del history.tagged_ids[position:]  # a branch goes back
                history.tagged_ids.extend(2 * batch.token_ids[row] + batch.decode[row] for row in rows)
                del history.tagged_ids[position + tokens - tentative :]
            start += tokens

    def replay(self, chunk_tokens: int) -> Iterator[tuple[list[SequenceEdit], Batch | None]]:
        """Yields the steps that rebuild every sequence: each is some edits, and then a batch or None.

        It walks the sequences' prefix tree, a level at a time. A common prefix is computed once and then forked, so
        sequences share at least the pages that they shared before, and no state has to be truncated.
        """
        # A branch is a position, and sequences that agree up to it. Only the first of them exists on the nodes yet.
        by_system_prompt = _group_by_key(
            (history.system_tokens, sequence) for sequence, history in self._sequences.items()
        )
        branches = [(0, group) for group in by_system_prompt]
        while branches:
            segments = []
            forks = []
            next_branches = []
            for start, sequences in branches:
                leader = sequences[0]
                end = self._common_prefix_length(sequences)
                segments.append(Segment(leader, start, end - start, self._sequences[leader].system_tokens))
                for group in _group_by_key((self._branch_key(sequence, end), sequence) for sequence in sequences):
                    group_leader = group[0]
                    if group_leader != leader:
                        forks.append(SequenceEdit("fork", leader, group_leader))
                    if len(self._sequences[group_leader].tagged_ids) > end:
                        next_branches.append((end, group))
            for batch_segments in _pack_segments(segments, chunk_tokens):
                yield [], self._build_batch(batch_segments)
            if forks:
                yield forks, None
            branches = next_branches

    def _common_prefix_length(self, sequences: Sequence[int]) -> int:
        first, *others = (self._sequences[sequence].tagged_ids for sequence in sequences)
        return min((common_prefix_length(first, other) for other in others), default=len(first))

    def _branch_key(self, sequence: int, position: int) -> int:
        """Returns a key that is equal for sequences with the same token at `position`, and unique if it has ended."""
        tagged_ids = self._sequences[sequence].tagged_ids
        return tagged_ids[position] if position < len(tagged_ids) else -1 - sequence

    def _build_batch(self, segments: Sequence[Segment]) -> Batch:
        tagged_ids = array("i")
        for sequence, position, tokens, _ in segments:
            assert sequence is not None
            tagged_ids += self._sequences[sequence].tagged_ids[position : position + tokens]
        return Batch(
            segments,
            decode=[bool(tagged % 2) for tagged in tagged_ids],
            token_ids=[tagged // 2 for tagged in tagged_ids],
        )


def _group_by_key(keyed_sequences: Iterable[tuple[int, int]]) -> list[list[int]]:
    """Groups the sequences of (key, sequence) pairs, keeping their order."""
    groups: dict[int, list[int]] = {}
    for key, sequence in keyed_sequences:
        groups.setdefault(key, []).append(sequence)
    return list(groups.values())


def _pack_segments(segments: Iterable[Segment], max_tokens: int) -> Iterator[list[Segment]]:
    """Yields batches of at most `max_tokens`, splitting segments where a batch is full."""
    batch = []
    free_tokens = max_tokens
    for segment in segments:
        position = segment.position
        end = position + segment.tokens
        while position < end:
            tokens = min(free_tokens, end - position)
            batch.append(segment._replace(position=position, tokens=tokens))
            position += tokens
            free_tokens -= tokens
            if free_tokens == 0:
                yield batch
                batch = []
                free_tokens = max_tokens
    if batch:
        yield batch
