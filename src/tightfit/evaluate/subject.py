"""One model under evaluation. Its layers and its head run apart, with the hidden states waiting on disk between."""

from collections.abc import Callable
from dataclasses import replace
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from tightfit import ops
from tightfit.checkpoint import Checkpoint
from tightfit.engine.batch import Batch, Segment
from tightfit.engine.part import Part
from tightfit.engine.stage import Stage
from tightfit.formats import Formats
from tightfit.kv.options import PLAIN, KvOptions
from tightfit.memory.catalog import Catalog
from tightfit.models import build_network, other_task


class Subject:
    def __init__(self, checkpoint: Checkpoint, chunk_tokens: int, threads: int, kv: KvOptions) -> None:
        self.name, self._kv = checkpoint.source.name, kv
        self.positions = min(chunk_tokens, kv.limit.tokens) if kv.limit else chunk_tokens
        self.network = network = build_network(checkpoint.config, self.positions)
        self._formats = Formats(checkpoint)
        self.checkpoint = self._formats.checkpoint
        self._cpu = ops.Cpu(ops.instruction_set(network.routed), threads)
        self._layers = range(len(network.layers))
        whole = Catalog(network.needs(self._layers), self._formats)
        whole.check_adapters()
        self.has_head = whole.has_head and not other_task(checkpoint.config)

    def body(self, normed: bool) -> Part:
        return self._part(self._layers, normed, self.network.width)

    def head(self) -> Part:
        end = len(self._layers)
        return self._part(range(end, end), True, self.network.width + self.network.vocabulary)

    def _part(self, layers: range, with_head: bool, output_width: int) -> Part:
        needs = self.network.needs(layers)
        catalog = Catalog(needs if with_head else replace(needs, head=None), self._formats)
        return Part(self.network, layers, catalog, self._cpu, output_width, kv=self._kv if layers else PLAIN)


def write_states(
    stage: Stage, chunks: NDArray[np.int32], scored: slice, normed: bool, out: BinaryIO, advance: Callable[[int], None]
) -> None:
    """Runs chunks as one batch, and appends the hidden states of their scored tokens. Tells of each layer's tokens."""
    count, length = chunks.shape
    final = np.empty((chunks.size, stage.network.width), np.float32) if normed else None
    segments, ids = [Segment(None, 0, length)] * count, chunks.ravel().tolist()
    batch = Batch(
        segments, [False] * chunks.size, ids, want_hidden=not normed, finals=[] if final is None else [(0, final)]
    )
    hidden = stage.run(batch, lambda: advance(chunks.size)).hidden
    states = hidden if final is None else final
    assert states is not None
    for chunk in states.reshape(count, length, -1):
        out.write(chunk[scored].data)


def read_outputs(head: Stage | None, states: BinaryIO, tokens: int, width: int) -> NDArray[np.float32]:
    """The next tokens' hidden states or, through a head, their logits."""
    hidden = np.frombuffer(states.read(4 * tokens * width), np.float32).reshape(tokens, width)
    return head.logits(hidden) if head else hidden
