"""Runs tokens through half a layer at a time. Between passes, their hidden states wait in a file."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tightfit import ops
from tightfit.errors import TightfitError
from tightfit.formats.resolver import WeightResolver
from tightfit.jobs.quantize.calibration import Chunk
from tightfit.memory.layer_weights import LayerWeights, StoredWeights
from tightfit.memory.needs import ModelNeeds
from tightfit.memory.weight_map import WeightMap
from tightfit.models.decoder import DecoderModel, ResidualBranch
from tightfit.ops.linalg import Floats
from tightfit.runtime.batch import Batch, Segment
from tightfit.runtime.offline_runner import OfflineRunner
from tightfit.sizes import MIB, round_up


class Seen(Exception):
    """Ends a batch early, once it has shown what the pass was for."""


class Spill(NamedTuple):
    """The hidden states of consecutive tokens, from token `first` of a file on."""

    path: Path
    width: int
    first: int = 0

    def read(self, first: int, count: int) -> Floats:
        values = np.fromfile(self.path, np.float32, count * self.width, offset=self._offset(first))
        if len(values) < count * self.width:
            raise TightfitError(f"{self.path} was cut short. Remove {self.path.parent} to start over.")
        return values.reshape(count, self.width)

    def write(self, first: int, values: Floats) -> None:
        self.path.touch()
        with self.path.open("r+b") as file:
            file.seek(self._offset(first))
            file.write(values.data)

    def _offset(self, token: int) -> int:
        return 4 * self.width * (self.first + token)


def branches(decoder: DecoderModel, block: int) -> Sequence[ResidualBranch]:
    """A layer's two or, after the last layer, one for the head. That can be watched, but not finished."""
    if block < len(decoder.layers):
        return decoder.layers[block].branches
    head = decoder.needs(range(block, block)).head
    assert head
    return [ResidualBranch(head, lambda forward_context, weights: decoder.head(forward_context.hidden, weights, None))]


class Pass:
    def __init__(
        self,
        decoder: DecoderModel,
        branch: ResidualBranch,
        formats: WeightResolver,
        device: ops.Device,
        chunks: Sequence[Chunk],
        embeds: bool = False,
    ) -> None:
        """If it `embeds`, it can begin from token ids."""
        embedding = decoder.needs(range(0)).embedding if embeds else None
        weight_map = WeightMap(ModelNeeds(decoder.hidden_size, embedding, (branch.needs,), None), formats)
        self._part = OfflineRunner(decoder, range(0), weight_map, device, 2 * decoder.hidden_size, lazy=not embeds)
        self._branch, self._chunks = branch, chunks
        self._pages = [round_up(len(chunk), ops.PAGE_TOKENS) for chunk in chunks]  # each begins a page of its own

    @cached_property
    def minimum(self) -> int:
        return self._part.minimum(max(self._pages))

    @property
    def gpu_minimum(self) -> int:
        """With a margin, since the output has more tables than the source that stands in for it."""
        return self._part.gpu_minimum(max(self._pages)) + 4 * MIB

    @classmethod
    def embedding(
        cls, decoder: DecoderModel, formats: WeightResolver, device: ops.Device, chunks: Sequence[Chunk]
    ) -> "Pass":
        idle = decoder.layers[0].branches[0]._replace(run=lambda forward_context, weights: None)
        return cls(decoder, idle, formats, device, chunks, embeds=True)

    def run(
        self,
        room: int,
        before: Spill | None,
        after: Spill | None,
        tap: Callable[[StoredWeights], LayerWeights] = lambda weights: weights,
    ) -> None:
        """From the states `before`, or else from the ids, to those `after`, which may be the same."""
        room, sizes = max(room, self.minimum), range(max(self._pages), sum(self._pages) + 1, ops.PAGE_TOKENS)
        size, first = self._part.batch_size(room, sizes), 0
        with self._part.running(room, size) as stage:
            weights = tap(stage.store.blocks[0])
            for chunks in self._batches(size):
                count, segments = sum(map(len, chunks)), [Segment(None, 0, len(chunk)) for chunk in chunks]
                if before:
                    batch = Batch(segments, [False] * count, hidden=before.read(first, count))
                else:
                    batch = Batch(segments, [False] * count, np.concatenate(chunks).tolist())
                with stage.store.batch(count), suppress(Seen):
                    self._branch.run(forward_context := stage.begin(batch), weights)
                    if after:
                        after.write(first, ops.export(forward_context.hidden))
                first += count
                del batch  # before the next is read

    def _batches(self, size: int) -> Iterator[Sequence[Chunk]]:
        first = taken = 0
        for place, pages in enumerate(self._pages):
            if taken + pages > size:
                yield self._chunks[first:place]
                first, taken = place, 0
            taken += pages
        yield self._chunks[first:]
