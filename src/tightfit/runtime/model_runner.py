"""A range of layers in this process. Every token of a batch passes a layer before any goes on to the next."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from tightfit import ops
from tightfit.kv.paged_cache import KVUsage
from tightfit.layers.block import ForwardContext
from tightfit.memory.weight_store import WeightStore
from tightfit.models.decoder import DecoderModel
from tightfit.runtime.batch import Batch, BatchResult, IOCounters, Segment
from tightfit.runtime.decode_graph import DecodeGraphCache
from tightfit.runtime.decode_replay import DecodeReplay


class ModelRunner:
    """A `Runner`, for one caller at a time. `store` holds the weights of exactly these layers."""

    pipeline_depth = 1

    def __init__(
        self,
        decoder: DecoderModel,
        layers: range,
        store: WeightStore,
        advance: Callable[[int], None] = lambda tokens: None,
    ) -> None:
        """`advance` is told of the tokens that have passed each layer."""
        self.decoder, self.layers, self.store, self._advance = decoder, layers, store, advance
        self.capacity = store.plan.capacity
        self.chunk_tokens = self.max_logits = store.plan.chunk_tokens
        self._repeats = DecodeReplay()
        self._graphs = DecodeGraphCache(store) if store.is_settled and store.backend.captures_graphs else None

    def run(self, batch: Batch, layers: range | None = None) -> BatchResult:
        """Through all its layers, or some. A sequence must keep to the same ones."""
        if not 0 < len(batch.decode) <= self.chunk_tokens:
            raise ValueError(f"a batch must have from 1 to {self.chunk_tokens} tokens")
        try:
            with self.store.batch(len(batch.decode)):
                return self.finish(batch, self._through(batch, layers or self.layers))
        except BaseException:
            self._repeats.forget()
            raise

    def submit(self, batch: Batch) -> BatchResult:
        return self.run(batch)

    def logits(self, hidden: NDArray[np.float32]) -> NDArray[np.float32]:
        """For a stage that is the head alone: from the last layer's states [tokens, width]."""
        count, logits = len(hidden), np.empty((len(hidden), self.decoder.vocab_size), np.float32)
        self.run(Batch([Segment(None, 0, count)], [False] * count, (), hidden, range(count), logits))
        return logits

    def begin(self, batch: Batch) -> ForwardContext:
        hidden, states = self._input(batch), self.store.states
        return ForwardContext(
            hidden, self.store.kv.for_batch(batch.segments), states.for_batch(batch.segments, batch.tentative)
        )

    def run_layer(self, layer: int, forward_context: ForwardContext, guessing: bool = False) -> None:
        """If `guessing`, the next layer's router sees the states early, so that its experts can be on their way."""
        layers, blocks, block = self.decoder.layers, self.store.blocks, layer - self.layers.start
        layers[layer].run_attention(forward_context, blocks[block])
        if (
            guessing
            and layer + 1 in self.layers
            and (likely := layers[layer + 1].route(forward_context, blocks[block + 1]))
        ):
            self.store.experts.prefetch(block + 1, likely)
        layers[layer].run_mlp(forward_context, blocks[block])

    def finish(self, batch: Batch, hidden: ops.Activation) -> BatchResult:
        logits, last = None, self.layers.stop == len(self.decoder.layers)
        for first, into in batch.final_states if last else ():
            self.decoder.final_norm(ops.rows(hidden, slice(first, first + len(into))), self.store.blocks[-1], into)
        if last and batch.logits_for:
            logits = batch.logits_into
            if logits is None:
                logits = np.empty((len(batch.logits_for), self.decoder.vocab_size), np.float32)
            self.decoder.head(ops.select(hidden, batch.logits_for, batch.decode), self.store.blocks[-1], logits)
        return BatchResult(logits, ops.export(hidden) if batch.want_hidden else None)

    def fork(self, parent: int, child: int) -> None:
        self._repeats.forget()
        self.store.states.fork(parent, child)
        self.store.kv.fork(parent, child)

    def truncate(self, sequence: int, length: int) -> None:
        if not self.capacity.can_truncate and 0 < length < self.store.kv.length(sequence):
            raise ValueError("this state cannot be rewound")
        self._repeats.forget()
        self.store.kv.truncate(sequence, length)

    def free(self, sequence: int) -> None:
        self._repeats.forget()
        self.store.states.free(sequence)
        self.store.kv.free(sequence)

    def usage(self, sequence: int) -> KVUsage:
        size, bits = self.store.kv.usage(sequence)
        return KVUsage(size + self.store.plan.state, bits)

    def head_rows(self, ids: Sequence[int]) -> NDArray[np.float32]:
        return self.store.head_rows(ids)

    def io_counters(self) -> IOCounters:
        store = self.store
        return IOCounters(store.reader.bytes_read, store.source.bytes_fetched, store.experts.hits, store.experts.misses)

    def close(self) -> None:
        self._repeats.forget()
        if self._graphs:
            self._graphs.clear()
        self.store.close()

    def _input(self, batch: Batch) -> ops.Activation:
        hidden = ops.start(self.store.backend, self.decoder.hidden_size, batch.decode, batch.hidden)
        if batch.hidden is None:
            self.decoder.embed(batch.token_ids, hidden, self.store.embedding)
        return hidden

    def _through(self, batch: Batch, layers: range) -> ops.Activation:
        store, tokens = self.store, len(batch.decode)
        if self._repeats.follows(batch):
            hidden = self._input(batch)
            self._move_ends(batch, [1] * tokens)
            self._repeats.play(batch)
            return hidden
        self._repeats.forget()
        forward_context, guessing = self.begin(batch), store.prefetches_experts and all(batch.decode)

        def run() -> None:
            for layer in layers:
                self.run_layer(layer, forward_context, guessing)
                self._advance(tokens)

        replay: Callable[[int], None] | None = None
        if self._graphs and layers == self.layers and self._graphs.suits(batch):
            replay = self._graphs.run(batch, forward_context.kv_cache, forward=run)
        elif store.is_settled and DecodeReplay.suits(batch):
            replay = store.backend.record(run)
        else:
            run()
        if replay and DecodeReplay.suits(batch):
            self._repeats.keep(batch, replay)
        self._move_ends(batch, [-count for count in batch.tentative])
        return forward_context.hidden

    def _move_ends(self, batch: Batch, moves: Sequence[int]) -> None:
        for segment, tokens in zip(batch.segments, moves, strict=False):
            if tokens and segment.sequence is not None:
                self.store.kv.move_end(segment.sequence, tokens)
