"""Many records at once. Their paths are packed into chunks without padding, and a chunk reads each layer once."""

import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import takewhile
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from tightfit.base.errors import TightfitError
from tightfit.decide.case import Case, Decider, Path
from tightfit.decide.questions import Decision, Record
from tightfit.engine.batch import Batch, Segment
from tightfit.engine.part import Part
from tightfit.engine.stage import Stage
from tightfit.ops import PAGE_TOKENS

K = TypeVar("K")

Outcome = Decision | TightfitError

_CHUNK_TOKENS, _AMPLE_CONTEXT = 1024, 16384
_MOST_WAITING = 256  # records, so that a run of bad ones is not held back without end


class Bulk(NamedTuple):
    """A model that is ready to `run`. None of its weights has been read."""

    decider: Decider
    part: Part
    room: int
    context: int
    """The most tokens in a path."""
    chunk_tokens: int
    """What a chunk is filled to, unless one path is longer."""

    @classmethod
    def fitting(cls, decider: Decider, part: Part, room: int, least: int, longest: int) -> "Bulk":
        """The context is from `least` to `longest`. Chunks are no larger than it takes to hide the reading."""
        wanted = _CHUNK_TOKENS * (1 if part.resident(room, least) else 2 * max(1, part.sparsity // 4))
        sizes = range(least, max(least, wanted, min(longest, _AMPLE_CONTEXT)) + 1, PAGE_TOKENS)
        largest = part.largest(room, sizes)
        return cls(decider, part, room, min(largest, longest), min(largest, wanted))

    def with_context(self, tokens: int) -> "Bulk":
        """Unchanged if so many do not fit."""
        return self._replace(context=tokens) if self.part.minimum(tokens) <= self.room else self

    def run(
        self, records: Iterable[tuple[K, Record | TightfitError]], weight: Callable[[K], int] = lambda _: 1
    ) -> Iterator[list[tuple[K, Outcome]]]:
        """Gives the records that each chunk has completed, in order, with their keys. Errors pass through.

        A record that takes the memory of several while it waits should have the `weight` of as many.
        """
        with self.part.running(self.room, max(self.context, self.chunk_tokens)) as stage:
            chunk, waiting = _Chunk(stage), _Waiting[K]()
            for key, record in records:
                case = self._case(record)
                for number, path in enumerate(() if isinstance(case, TightfitError) else case.paths):
                    if chunk.ids and len(chunk.ids) + chunk.cost(path) > self.chunk_tokens:
                        chunk = chunk.run()
                        yield waiting.decided()
                    chunk.add(case, number)  # type: ignore[arg-type]
                waiting.append((key, case))
                if sum(weight(key) for key, _ in waiting) >= _MOST_WAITING:
                    chunk = chunk.run()
                    yield waiting.decided()
            chunk.run()
            yield waiting.decided()

    def _case(self, record: Record | TightfitError) -> Case | TightfitError:
        try:
            return record if isinstance(record, TightfitError) else self.decider.case(record, self.context)
        except TightfitError as error:
            return error.with_traceback(None)


class _Waiting(deque[tuple[K, Case | TightfitError]], Generic[K]):
    """Records whose paths have all been put in chunks."""

    def decided(self) -> list[tuple[K, Outcome]]:
        done = [(key, case if isinstance(case, TightfitError) else case.decision()) for key, case in self]
        self.clear()
        return done


class _Chunk:
    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self.ids: list[int] = []
        self._segments: list[Segment] = []
        self._leaves: list[tuple[Case, int, int]] = []  # with the path's number, and the row after its last
        self._last: tuple[Sequence[int], ...] = ()

    def cost(self, path: Path) -> int:
        return sum(map(len, path.pieces[self._shared(path) :]))

    def add(self, case: Case, number: int) -> None:
        path = case.paths[number]
        position = path.tokens - self.cost(path)
        for piece in path.pieces[self._shared(path) :]:
            self._segments.append(Segment(None, position, len(piece)))
            self.ids += piece
            position += len(piece)
        self._leaves.append((case, number, len(self.ids)))
        self._last = path.pieces

    def run(self) -> "_Chunk":
        """Gives the next, which is empty."""
        stage, finals = self._stage, []
        for case, number, end in self._leaves:
            wanted = case.paths[number].wanted
            finals.append((end - wanted, np.empty((wanted, stage.network.width), np.float32)))
        if self.ids:
            stage.run(Batch(self._segments, [False] * len(self.ids), self.ids, finals=finals))
        for (case, number, _), (_, states) in zip(self._leaves, finals, strict=True):
            case.take(number, states, stage.store.head_rows)
        return _Chunk(stage)

    def _shared(self, path: Path) -> int:
        """The last piece is always computed, since its states are wanted."""
        return sum(takewhile(bool, map(operator.eq, self._last, path.pieces[:-1])))
