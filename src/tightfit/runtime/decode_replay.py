"""Resident decoding does the same to the same places for every token of a page, so its Python runs once a page."""

from collections.abc import Callable

from tightfit.ops import PAGE_TOKENS
from tightfit.runtime.batch import Batch, Segment


class DecodeReplay:
    """The last batch's way through the layers. Anything else that changes a sequence must `forget` it."""

    def __init__(self) -> None:
        self._play: Callable[[int], None] | None = None
        self._next: list[Segment] = []
        self._shift = 0

    @staticmethod
    def suits(batch: Batch) -> bool:
        """One sampled token for each of some sequences."""
        single = len(batch.segments) == len(batch.decode) and all(batch.decode)
        return single and all(segment.sequence is not None and segment.position for segment in batch.segments)

    def keep(self, batch: Batch, play: Callable[[int], None] | None) -> None:
        self._play, self._shift = play, 0
        self._expect(batch)

    def follows(self, batch: Batch) -> bool:
        return self._play is not None and batch.segments == self._next and all(batch.decode)

    def play(self, batch: Batch) -> None:
        assert self._play
        self._shift += 1
        self._play(self._shift)
        self._expect(batch)

    def forget(self) -> None:
        self._play = None

    def _expect(self, batch: Batch) -> None:
        self._next = [Segment(sequence, position + 1, 1, system) for sequence, position, _, system in batch.segments]
        if not all(segment.position % PAGE_TOKENS for segment in self._next):
            self.forget()
