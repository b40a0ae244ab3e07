"""One model under evaluation. Its layers and its head run apart, with the hidden states waiting on disk between."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
from numpy.typing import NDArray

from tightfit import ops
from tightfit.checkpoint import Checkpoint
from tightfit.engine.batch import Batch, Runner, Segment, in_turn
from tightfit.engine.part import Layers, Part
from tightfit.engine.stage import Stage
from tightfit.formats import Formats
from tightfit.kv.options import PLAIN, KvOptions
from tightfit.memory.catalog import Catalog
from tightfit.models import build_network, other_task

if TYPE_CHECKING:
    from tightfit.cluster.peers import Peers


class Subject:
    def __init__(
        self, checkpoint: Checkpoint, chunk_tokens: int, threads: int, kv: KvOptions, card: ops.Card | None
    ) -> None:
        self.name, self._kv = checkpoint.source.name, kv
        self.positions = min(chunk_tokens, kv.limit.tokens) if kv.limit else chunk_tokens
        self.network = network = build_network(checkpoint.config, self.positions)
        self._formats = Formats(checkpoint)
        self.checkpoint, self._plain = self._formats.checkpoint, checkpoint
        self._device = ops.Device(ops.instruction_set(network.routed), threads, card)
        self._layers = range(len(network.layers))
        whole = Catalog(network.needs(self._layers), self._formats)
        self.has_head = whole.has_head and not other_task(checkpoint.config)

    def body(self, normed: bool, peers: "Peers | None") -> Layers:
        network = self.network
        if peers is None:
            return self._part(self._layers, normed, network.width, 0)
        from tightfit.cluster.crew import Crew
        from tightfit.cluster.split import Split

        catalog = Catalog(network.needs(self._layers, logits=False), self._formats)
        return Split(Crew(peers, self._plain), catalog, network.vocabulary, self.positions, self._kv).part(
            network.width
        )

    def head(self, beside: int = 0) -> Part:
        """`beside` is what another takes of the card meanwhile."""
        end = len(self._layers)
        return self._part(range(end, end), True, self.network.width + self.network.vocabulary, beside)

    def _part(self, layers: range, with_head: bool, output_width: int, beside: int) -> Part:
        needs = self.network.needs(layers)
        catalog = Catalog(needs if with_head else replace(needs, head=None), self._formats)
        return Part(
            self.network, layers, catalog, self._device.beside(beside), output_width, kv=self._kv if layers else PLAIN
        )


def write_states(
    runner: Runner, width: int, groups: Iterable[NDArray[np.int32]], scored: slice, normed: bool, out: BinaryIO
) -> None:
    """Runs each group of chunks as one batch, and appends the hidden states of their scored tokens."""

    def job(chunks: NDArray[np.int32]) -> tuple[Batch, Batch]:
        segments, ids = [Segment(None, 0, chunks.shape[1])] * len(chunks), chunks.ravel().tolist()
        finals = [(0, np.empty((chunks.size, width), np.float32))] if normed else []
        batch = Batch(segments, [False] * chunks.size, ids, want_hidden=not normed, finals=finals)
        return batch, batch

    for batch, result in in_turn(runner, map(job, groups)):
        states = batch.finals[0][1] if normed else result.hidden
        assert states is not None
        out.writelines(chunk[scored].data for chunk in states.reshape(len(batch.segments), -1, width))
        del batch, result, states  # before the next are made


def read_outputs(head: Stage | None, states: BinaryIO, tokens: int, width: int) -> NDArray[np.float32]:
    """The next tokens' hidden states or, through a head, their logits."""
    hidden = np.frombuffer(states.read(4 * tokens * width), np.float32).reshape(tokens, width)
    return head.logits(hidden) if head else hidden
