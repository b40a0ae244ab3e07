"""Many records at once. Their paths are packed into chunks without padding, and a chunk reads each layer once."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import takewhile
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from tightfit.engine.task import HeadRows
from tightfit.errors import TightfitError
from tightfit.jobs.decide.case import Decider, DecisionCase, Floats, PromptPath
from tightfit.jobs.decide.questions import Decision, Record
from tightfit.ops import PAGE_TOKENS
from tightfit.runtime.batch import Batch, Segment, run_pipelined
from tightfit.runtime.offline_runner import OfflinePlanner

K = TypeVar("K")

Outcome = Decision | TightfitError

_CHUNK_TOKENS, _AMPLE_CONTEXT = 1024, 16384
_MOST_WAITING = 256  # records, so that a run of bad ones is not held back without end


class BulkDecider(NamedTuple):
    """A model that is ready to `run`. None of its weights has been read."""

    decider: Decider
    part: OfflinePlanner
    width: int
    room: int
    context: int
    """The most tokens in a path."""
    chunk_tokens: int
    """What a chunk is filled to, unless one path is longer."""

    @classmethod
    def fitting(
        cls, decider: Decider, part: OfflinePlanner, width: int, room: int, least: int, longest: int
    ) -> "BulkDecider":
        """The context is from `least` to `longest`. Chunks are no larger than it takes to hide the reading."""
        wanted = _CHUNK_TOKENS * (1 if part.resident(room, least) else 2 * max(1, part.sparsity // 4))
        sizes = range(least, max(least, wanted, min(longest, _AMPLE_CONTEXT)) + 1, PAGE_TOKENS)
        largest = part.largest(room, sizes)
        return cls(decider, part, width, room, min(largest, longest), min(largest, wanted))

    def with_context(self, tokens: int) -> "BulkDecider":
        """Unchanged if so many do not fit."""
        return self._replace(context=tokens) if self.part.minimum(tokens) <= self.room else self

    def run(
        self, records: Iterable[tuple[K, Record | TightfitError]], weight: Callable[[K], int] = lambda _: 1
    ) -> Iterator[list[tuple[K, Outcome]]]:
        """Gives the records that each chunk has completed, in order, with their keys. Errors pass through.

        A record that takes the memory of several while it waits should have the `weight` of as many.
        """
        with self.part.running(self.room, max(self.context, self.chunk_tokens)) as runner:
            for chunk, _ in run_pipelined(runner, ((chunk, chunk.batch()) for chunk in self._chunks(records, weight))):
                yield chunk.decided(runner.head_rows)

    def _chunks(
        self, records: Iterable[tuple[K, Record | TightfitError]], weight: Callable[[K], int]
    ) -> Iterator["_Chunk[K]"]:
        chunk = _Chunk[K](self.width)
        for key, record in records:
            case = self._case(record)
            for number, path in enumerate(() if isinstance(case, TightfitError) else case.paths):
                if chunk.ids and len(chunk.ids) + chunk.cost(path) > self.chunk_tokens:
                    yield chunk
                    chunk = _Chunk(self.width)
                chunk.add(case, number)  # type: ignore[arg-type]
            chunk.completed.append((key, case))
            if sum(weight(key) for key, _ in chunk.completed) >= _MOST_WAITING:
                yield chunk
                chunk = _Chunk(self.width)
        yield chunk

    def _case(self, record: Record | TightfitError) -> DecisionCase | TightfitError:
        try:
            return record if isinstance(record, TightfitError) else self.decider.case(record, self.context)
        except TightfitError as error:
            return error.with_traceback(None)


class _Chunk(Generic[K]):
    def __init__(self, width: int) -> None:
        self._width = width
        self.completed: list[tuple[K, DecisionCase | TightfitError]] = []
        """Records that have no path in a later chunk."""
        self.ids: list[int] = []
        self._segments: list[Segment] = []
        self._leaves: list[tuple[DecisionCase, int]] = []  # with the path's number
        self._finals: list[tuple[int, Floats]] = []
        self._last: tuple[Sequence[int], ...] = ()

    def cost(self, path: PromptPath) -> int:
        return sum(map(len, path.pieces[self._shared(path) :]))

    def add(self, case: DecisionCase, number: int) -> None:
        path = case.paths[number]
        position = path.tokens - self.cost(path)
        for piece in path.pieces[self._shared(path) :]:
            self._segments.append(Segment(None, position, len(piece)))
            self.ids += piece
            position += len(piece)
        self._leaves.append((case, number))
        self._finals.append((len(self.ids) - path.wanted, np.empty((path.wanted, self._width), np.float32)))
        self._last = path.pieces

    def batch(self) -> Batch | None:
        return Batch(self._segments, [False] * len(self.ids), self.ids, final_states=self._finals) if self.ids else None

    def decided(self, head: HeadRows) -> list[tuple[K, Outcome]]:
        """Once its batch has run."""
        for (case, number), (_, states) in zip(self._leaves, self._finals, strict=True):
            case.take(number, states, head)
        self._finals.clear()
        return [(key, case if isinstance(case, TightfitError) else case.decision()) for key, case in self.completed]

    def _shared(self, path: PromptPath) -> int:
        """The last piece is always computed, since its states are wanted."""
        return sum(takewhile(bool, map(operator.eq, self._last, path.pieces[:-1])))
