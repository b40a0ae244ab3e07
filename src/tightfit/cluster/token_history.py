"""The tokens that each sequence holds, from which nodes that have lost its state compute it again."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, repeat
from typing import NamedTuple

from tightfit.cluster.messages import Edit
from tightfit.runtime.batch import Batch, Segment
from tightfit.runtime.block_manager import common_length


class _Text(NamedTuple):
    system: int
    marks: "array[int]"
    """Twice each token's id, and one more if it was sampled."""


class TokenHistory:
    def __init__(self) -> None:
        self._texts: dict[int, _Text] = {}

    def edit(self, edits: Iterable[Edit]) -> None:
        for kind, sequence, other in edits:
            if text := self._texts.get(sequence):
                if kind == "fork":
                    self._texts[other] = text._replace(marks=text.marks[:])
                elif kind == "truncate" and other:
                    del text.marks[other:]
                else:
                    del self._texts[sequence]

    def add(self, batch: Batch) -> None:
        first = 0
        for (sequence, _, tokens, system), tentative in zip(
            batch.segments, chain(batch.tentative, repeat(0)), strict=False
        ):
            rows, first = range(first, first + tokens - tentative), first + tokens
            if sequence is not None:
                marks = self._texts.setdefault(sequence, _Text(system, array("i"))).marks
                marks.extend(2 * batch.token_ids[row] + batch.decode[row] for row in rows)

    def replay(self, chunk_tokens: int) -> Iterator[tuple[list[Edit], Batch | None]]:
        """Edits, each followed by a batch. What sequences begin with alike is computed once and then forked, so they
        share at least the pages that they shared before, and no state has to be rewound."""
        groups = [(0, group) for group in _grouped((text.system, number) for number, text in self._texts.items())]
        while groups:
            segments, forks, later = [], [], []
            for start, (first, *others) in groups:
                system, marks = self._texts[first]
                end = min([len(marks), *(common_length(marks, self._texts[other].marks) for other in others)])
                segments.append(Segment(first, start, end - start, system))
                ways = ((self._way(each, end), each) for each in (first, *others))
                for group in _grouped(ways):
                    forks += [Edit("fork", first, group[0])] * (group[0] != first)
                    later += [(end, group)] * (len(self._texts[group[0]].marks) > end)
            yield from (([], self._batch(each)) for each in _packed(segments, chunk_tokens))
            if forks:
                yield forks, None
            groups = later

    def _way(self, sequence: int, position: int) -> int:
        """Equal for sequences that go on alike from there. One that ends has a way of its own."""
        marks = self._texts[sequence].marks
        return marks[position] if position < len(marks) else -1 - sequence

    def _batch(self, segments: Sequence[Segment]) -> Batch:
        marks = array("i")
        for sequence, position, tokens, _ in segments:
            assert sequence is not None
            marks += self._texts[sequence].marks[position : position + tokens]
        return Batch(segments, [bool(mark % 2) for mark in marks], [mark // 2 for mark in marks])


def _grouped(keyed: Iterable[tuple[int, int]]) -> list[list[int]]:
    groups: dict[int, list[int]] = {}
    for key, sequence in keyed:
        groups.setdefault(key, []).append(sequence)
    return list(groups.values())


def _packed(segments: Iterable[Segment], most: int) -> Iterator[list[Segment]]:
    batch, room = [], most
    for segment in segments:
        while tokens := min(room, segment.tokens):
            batch.append(segment._replace(tokens=tokens))
            segment = segment._replace(position=segment.position + tokens, tokens=segment.tokens - tokens)
            if not (room := room - tokens):
                yield batch
                batch, room = [], most
    if batch:
        yield batch
