"""A range of layers in this process. Every token of a batch passes a layer before any goes on to the next."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from tightfit import ops
from tightfit.engine.batch import Batch, Result, Segment, Work
from tightfit.kv.pages import Usage
from tightfit.memory.store import Store
from tightfit.models.block import Flow
from tightfit.models.decoder import Network


class Stage:
    """A `Runner`, for one caller at a time. `store` holds the weights of exactly these layers."""

    depth = 1

    def __init__(
        self, network: Network, layers: range, store: Store, advance: Callable[[int], None] = lambda tokens: None
    ) -> None:
        """`advance` is told of the tokens that have passed each layer."""
        self.network, self.layers, self.store, self._advance = network, layers, store, advance
        self.capacity = store.plan.capacity
        self.chunk_tokens = self.most_logits = store.plan.chunk_tokens

    def run(self, batch: Batch, layers: range | None = None) -> Result:
        """Through all its layers, or some. A sequence must keep to the same ones."""
        if not 0 < len(batch.decode) <= self.chunk_tokens:
            raise ValueError(f"a batch must have from 1 to {self.chunk_tokens} tokens")
        with self.store.batch(len(batch.decode)):
            flow = self.begin(batch)
            for layer in layers or self.layers:
                self.run_layer(layer, flow)
                self._advance(len(batch.decode))
            return self.finish(batch, flow)

    def submit(self, batch: Batch) -> Result:
        return self.run(batch)

    def logits(self, hidden: NDArray[np.float32]) -> NDArray[np.float32]:
        """For a stage that is the head alone: from the last layer's states [tokens, width]."""
        count, logits = len(hidden), np.empty((len(hidden), self.network.vocabulary), np.float32)
        self.run(Batch([Segment(None, 0, count)], [False] * count, (), hidden, range(count), logits))
        return logits

    def begin(self, batch: Batch) -> Flow:
        hidden = ops.start(self.store.backend, self.network.width, batch.decode, batch.hidden)
        if batch.hidden is None:
            self.network.embed(batch.token_ids, hidden, self.store.embedding)
        return Flow(hidden, self.store.kv.paging(batch.segments), self.store.states.places(batch.segments))

    def run_layer(self, layer: int, flow: Flow) -> None:
        self.network.layers[layer](flow, self.store.blocks[layer - self.layers.start])

    def finish(self, batch: Batch, flow: Flow) -> Result:
        logits, last = None, self.layers.stop == len(self.network.layers)
        for first, into in batch.finals if last else ():
            self.network.final_norm(ops.rows(flow.hidden, slice(first, first + len(into))), self.store.blocks[-1], into)
        if last and batch.logits_for:
            logits = batch.logits_into
            if logits is None:
                logits = np.empty((len(batch.logits_for), self.network.vocabulary), np.float32)
            self.network.head(ops.select(flow.hidden, batch.logits_for, batch.decode), self.store.blocks[-1], logits)
        return Result(logits, ops.export(flow.hidden) if batch.want_hidden else None)

    def fork(self, parent: int, child: int) -> None:
        self.store.states.fork(parent, child)
        self.store.kv.fork(parent, child)

    def truncate(self, sequence: int, length: int) -> None:
        if not self.capacity.rewinds and 0 < length < self.store.kv.length(sequence):
            raise ValueError("this state cannot be rewound")
        self.store.kv.truncate(sequence, length)

    def free(self, sequence: int) -> None:
        self.store.states.free(sequence)
        self.store.kv.free(sequence)

    def usage(self, sequence: int) -> Usage:
        size, bits = self.store.kv.usage(sequence)
        return Usage(size + self.store.plan.state, bits)

    def head_rows(self, ids: Sequence[int]) -> NDArray[np.float32]:
        return self.store.head_rows(ids)

    def work(self) -> Work:
        store = self.store
        return Work(store.reader.bytes_read, store.source.bytes_fetched, store.experts.hits, store.experts.misses)

    def close(self) -> None:
        self.store.close()
