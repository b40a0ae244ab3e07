"""The last few token ids of each sequence, for a model whose embedding looks up n-grams."""

import json
from collections.abc import Sequence

from tightfit.kv.sequence_export import ExportedPart, PartReader
from tightfit.runtime.batch import Batch


class PrecedingIds:
    """Keeps each sequence's last `lookback` ids, the latest first. Like recurrent state, they cannot be rewound."""

    def __init__(self, lookback: int) -> None:
        self._lookback = lookback
        self._by_sequence: dict[int, tuple[int, ...]] = {}

    def advance(self, batch: Batch) -> list[Sequence[int]]:
        """Returns the ids before each token of a batch, and moves its sequences on, though not over tentative ones."""
        preceding: list[Sequence[int]] = []
        by_branch_point: dict[int, tuple[int, ...]] = {}  # of the stateless segments, by the position where each ends
        tentative = batch.tentative or [0] * len(batch.segments)
        for (sequence, position, tokens, _), tentative_tokens in zip(batch.segments, tentative, strict=True):
            ids: tuple[int, ...] = ()
            if position > 0:
                ids = by_branch_point[position] if sequence is None else self._by_sequence[sequence]
            first_row = len(preceding)
            for token_id in batch.token_ids[first_row : first_row + tokens]:
                preceding.append(ids)
                ids = (token_id, *ids)[: self._lookback]
            if sequence is None:
                by_branch_point[position + tokens] = ids
            else:
                self._by_sequence[sequence] = tuple(preceding[-tentative_tokens]) if tentative_tokens else ids
        return preceding

    def fork(self, parent: int, child: int) -> None:
        self._by_sequence[child] = self._by_sequence.get(parent, ())

    def free(self, sequence: int) -> None:
        self._by_sequence.pop(sequence, None)

    def export_part(self, sequence: int) -> ExportedPart:
        text = json.dumps(self._by_sequence[sequence]).encode()
        return ExportedPart(len(text), lambda: [text])

    def import_part(self, sequence: int, part: PartReader) -> None:
        self._by_sequence[sequence] = tuple(json.loads(part.read(part.remaining)))
