"""A range of layers in this process. Every token of a batch passes a layer before any goes on to the next."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from tightfit import ops
from tightfit.engine.batch import Batch, Result, Segment, Work
from tightfit.engine.decode_graphs import DecodeGraphs
from tightfit.engine.repeats import Repeats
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
        self._repeats = Repeats()
        self._graphs = DecodeGraphs(store) if store.settled and store.backend.captures_graphs else None

    def run(self, batch: Batch, layers: range | None = None) -> Result:
        """Through all its layers, or some. A sequence must keep to the same ones."""
        if not 0 < len(batch.decode) <= self.chunk_tokens:
            raise ValueError(f"a batch must have from 1 to {self.chunk_tokens} tokens")
        try:
            with self.store.batch(len(batch.decode)):
                return self.finish(batch, self._through(batch, layers or self.layers))
        except BaseException:
            self._repeats.forget()
            raise

    def submit(self, batch: Batch) -> Result:
        return self.run(batch)

    def logits(self, hidden: NDArray[np.float32]) -> NDArray[np.float32]:
        """For a stage that is the head alone: from the last layer's states [tokens, width]."""
        count, logits = len(hidden), np.empty((len(hidden), self.network.vocabulary), np.float32)
        self.run(Batch([Segment(None, 0, count)], [False] * count, (), hidden, range(count), logits))
        return logits

    def begin(self, batch: Batch) -> Flow:
        hidden, states = self._input(batch), self.store.states
        return Flow(hidden, self.store.kv.paging(batch.segments), states.places(batch.segments, batch.tentative))

    def run_layer(self, layer: int, flow: Flow, guessing: bool = False) -> None:
        """If `guessing`, the next layer's router sees the states early, so that its experts can be on their way."""
        layers, blocks, block = self.network.layers, self.store.blocks, layer - self.layers.start
        layers[layer].mix(flow, blocks[block])
        if guessing and layer + 1 in self.layers and (likely := layers[layer + 1].route(flow, blocks[block + 1])):
            self.store.experts.expect(block + 1, likely)
        layers[layer].feed(flow, blocks[block])

    def finish(self, batch: Batch, hidden: ops.Activation) -> Result:
        logits, last = None, self.layers.stop == len(self.network.layers)
        for first, into in batch.finals if last else ():
            self.network.final_norm(ops.rows(hidden, slice(first, first + len(into))), self.store.blocks[-1], into)
        if last and batch.logits_for:
            logits = batch.logits_into
            if logits is None:
                logits = np.empty((len(batch.logits_for), self.network.vocabulary), np.float32)
            self.network.head(ops.select(hidden, batch.logits_for, batch.decode), self.store.blocks[-1], logits)
        return Result(logits, ops.export(hidden) if batch.want_hidden else None)

    def fork(self, parent: int, child: int) -> None:
        self._repeats.forget()
        self.store.states.fork(parent, child)
        self.store.kv.fork(parent, child)

    def truncate(self, sequence: int, length: int) -> None:
        if not self.capacity.rewinds and 0 < length < self.store.kv.length(sequence):
            raise ValueError("this state cannot be rewound")
        self._repeats.forget()
        self.store.kv.truncate(sequence, length)

    def free(self, sequence: int) -> None:
        self._repeats.forget()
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
        self._repeats.forget()
        if self._graphs:
            self._graphs.clear()
        self.store.close()

    def _input(self, batch: Batch) -> ops.Activation:
        hidden = ops.start(self.store.backend, self.network.width, batch.decode, batch.hidden)
        if batch.hidden is None:
            self.network.embed(batch.token_ids, hidden, self.store.embedding)
        return hidden

    def _through(self, batch: Batch, layers: range) -> ops.Activation:
        store, tokens = self.store, len(batch.decode)
        if self._repeats.follows(batch):
            hidden = self._input(batch)
            self._move_ends(batch, [1] * tokens)
            self._repeats.play(batch)
            return hidden
        self._repeats.forget()
        flow, guessing = self.begin(batch), store.guesses and all(batch.decode)

        def run() -> None:
            for layer in layers:
                self.run_layer(layer, flow, guessing)
                self._advance(tokens)

        replay: Callable[[int], None] | None = None
        if self._graphs and layers == self.layers and self._graphs.suits(batch):
            replay = self._graphs.run(batch, flow.paging, forward=run)
        elif store.settled and Repeats.suits(batch):
            replay = store.backend.record(run)
        else:
            run()
        if replay and Repeats.suits(batch):
            self._repeats.keep(batch, replay)
        self._move_ends(batch, [-count for count in batch.tentative])
        return flow.hidden

    def _move_ends(self, batch: Batch, moves: Sequence[int]) -> None:
        for segment, tokens in zip(batch.segments, moves, strict=False):
            if tokens and segment.sequence is not None:
                self.store.kv.move_end(segment.sequence, tokens)
