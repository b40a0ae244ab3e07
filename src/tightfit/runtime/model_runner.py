"""Runs batches through a range of layers in this process. This is the one forward pass.

It is layer-major: every token of a batch passes a layer before any goes on, so a streamed weight is read once a batch.
"""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from tightfit import ops
from tightfit.errors import TightfitError
from tightfit.kv.masks import MaskRun, check_mask
from tightfit.kv.paged_cache import KVUsage
from tightfit.kv.sequence_export import ExportedPart, PartReader, SequenceExporter
from tightfit.layers.interfaces import EmbeddingContext, ForwardContext, split_state
from tightfit.memory.layer_weights import StoredWeights
from tightfit.memory.loans import Loan, MemoryLoans
from tightfit.memory.plan import MemoryPlan
from tightfit.memory.weight_map import WeightMap
from tightfit.memory.weight_store import WeightStore
from tightfit.models.decoder import DecoderModel
from tightfit.platform import process
from tightfit.platform.files import FileSet
from tightfit.runtime.batch import Batch, BatchResult, InputEmbeddings, IOCounters, Segment
from tightfit.runtime.decode_graph import DecodeGraphCache
from tightfit.runtime.decode_replay import DecodeReplay
from tightfit.runtime.long_sequence import LongSequence, is_long_sequence, split_batch
from tightfit.runtime.preceding_ids import PrecedingIds

Buffer = bytes | memoryview


def _ignore_progress(tokens: int) -> None:
    pass


class ModelRunner:
    """A `Runner` for the layers whose weights `store` holds. It serves one caller at a time."""

    pipeline_depth = 1

    def __init__(
        self,
        decoder: DecoderModel,
        layers: range,
        store: WeightStore,
        on_layer_done: Callable[[int], None] = _ignore_progress,
    ) -> None:
        """`on_layer_done` is called after each layer, with the number of tokens that have passed it."""
        self.decoder = decoder
        self.layers = layers
        self.store = store
        self.capacity = store.plan.capacity
        self.chunk_tokens = store.plan.chunk_tokens
        self.max_logits = store.plan.chunk_tokens
        self.can_branch = can_branch(decoder, store.plan)
        self.on_layer_done = on_layer_done
        self._exporter = SequenceExporter(store.backend, store.kv, store.states)
        lookback = decoder.embedding.lookback if layers.start == 0 else 0
        self._preceding_ids = PrecedingIds(lookback) if lookback else None
        self._replay = DecodeReplay(store.kv)
        self._replay_layout_version = store.layout_version
        keeps_weights = store.can_replay_decode and not store.plan.lending_ring_bytes
        self._graphs = DecodeGraphCache(store) if keeps_weights and store.backend.captures_graphs else None

    @classmethod
    def load(
        cls,
        decoder: DecoderModel,
        layers: range,
        *,
        weight_map: WeightMap,
        plan: MemoryPlan,
        device: ops.Device,
        on_layer_done: Callable[[int], None] = _ignore_progress,
        loans: MemoryLoans | None = None,
        debt: Loan | None = None,
        withheld_bytes: int = 0,
        shards: FileSet | None = None,
    ) -> "ModelRunner":
        """Downloads the weights unless they are here or stay on the Hub, and reads those that stay resident.

        They are read from `shards`, if those are given in place of the checkpoint's own.
        """
        shards = shards or weight_map.formats.checkpoint.open_shards()
        process.return_freed_memory()
        store = WeightStore(weight_map, plan, shards, device, loans=loans, debt=debt, withheld_bytes=withheld_bytes)
        return cls(decoder, layers, store, on_layer_done)

    def submit(self, batch: Batch, layers: range | None = None) -> BatchResult:
        """Runs a batch through all of the runner's layers, or through `layers`. A sequence must keep to the same ones.

        While the weights are resident, a decode step is captured as a graph, and later steps replay it without Python.
        """
        tokens = len(batch.decode)
        layers = layers or self.layers
        if is_long_sequence(batch, self.chunk_tokens):
            return self._run_in_pieces(batch, layers)
        if not 0 < tokens <= self.chunk_tokens:
            raise ValueError(f"a batch must have from 1 to {self.chunk_tokens} tokens")
        is_tentative = any(batch.tentative)
        if is_tentative:  # a replayed step would keep its token
            self._replay.invalidate()
        try:
            with self.store.batch(tokens):
                if self._replay.can_replay(batch):
                    self.store.make_room(tokens, segments=None)
                    if self.store.layout_version == self._replay_layout_version and self._replay.can_replay(batch):
                        return self.finish(batch, self._replay_step(batch))

                state, context = self._begin(batch)
                is_in_place = self.store.layout_version == self._replay_layout_version
                if is_in_place and self._replay.can_rebind(batch, context.kv_cache):
                    self._replay.rebind(context.kv_cache)
                    self._replay.replay(batch)
                    return self.finish(batch, state)
                self._replay.invalidate()

                prefetch_experts = self.store.prefetches_experts and all(batch.decode)
                forward = partial(self.run_layers, layers, context, prefetch_experts=prefetch_experts)
                graph: Callable[[int], None] | None = None
                if context.kv_cache.branches:
                    forward()
                elif self._graphs and layers == self.layers and self._graphs.can_capture(batch):
                    graph = self._graphs.run(batch, context.kv_cache, forward=forward)
                elif self.store.can_replay_decode and DecodeReplay.can_capture(batch):
                    graph = self.store.backend.record(forward)
                else:
                    forward()
                if graph and DecodeReplay.can_capture(batch) and not is_tentative:
                    self._replay.store(batch, graph)
                    self._replay_layout_version = self.store.layout_version

                self._move_sequence_ends(batch, [-count for count in batch.tentative])
                return self.finish(batch, state)
        except BaseException:
            self._replay.invalidate()
            raise

    def run_branch(self, batch: Batch, branch: Callable[[ForwardContext, StoredWeights], None]) -> BatchResult:
        """Runs a batch through `branch` in place of the layers, for a runner that was loaded with only its weights.

        Quantization uses this to step through a model by half layers, and to wrap the weights in an observer.
        """
        with self.store.batch(len(batch.decode)):
            state, context = self._begin(batch)
            branch(context, self.store.blocks[0])
            return self.finish(batch, state)

    def append_piece(self, sequence: LongSequence, piece: Batch) -> None:
        """Embeds the next of the pieces that `split_batch` gives, or takes its hidden states."""
        with self._scratch_for(len(piece.decode)):
            sequence.append(self._embed(piece), piece.mask)

    def run_pieces(self, sequence: LongSequence, layers: range) -> None:
        """Takes a long sequence, which has all its pieces, through `layers`."""
        segment = Segment(sequence=None, position=0, tokens=sequence.tokens)
        self._check_mask(Batch([segment], decode=(), mask=sequence.mask))
        self._replay.invalidate()
        for index in layers:
            sequence.run_layer(self.decoder.layers[index], self.store.blocks[index - self.layers.start])
            self.on_layer_done(sequence.tokens)

    def finish_piece(self, sequence: LongSequence, piece: Batch) -> BatchResult:
        """Computes the outputs that a piece asks for, after `run_pieces`."""
        with self._scratch_for(len(piece.decode)):
            return self.finish(piece, sequence.load(piece.segments[0].position))

    def run_layers(self, layers: range, context: ForwardContext, *, prefetch_experts: bool = False) -> None:
        """Passes the hidden states through `layers`.

        With `prefetch_experts`, the next layer's router sees them early, so that its likely experts are on their way.
        """
        for index in layers:
            prefetch = None
            if prefetch_experts and index + 1 in self.layers:
                prefetch = partial(self._prefetch_experts, index + 1, context)
            self.decoder.layers[index].run(context, self.store.blocks[index - self.layers.start], prefetch)
            self.on_layer_done(context.hidden.tokens)

    def finish(self, batch: Batch, state: ops.Activation) -> BatchResult:
        """Computes the outputs that the batch asks for. Only the model's last runner has logits and final states."""
        hidden, _ = split_state(state, self.decoder.hidden_size)
        logits = None
        if self.layers.stop == len(self.decoder.layers):
            for first, states in batch.final_states:
                rows = ops.rows(hidden, slice(first, first + len(states)))
                self.decoder.final_norm(rows, self.store.blocks[-1], states)
            if batch.logits_for:
                logits = batch.logits_into
                if logits is None:
                    logits = np.empty((len(batch.logits_for), self.decoder.vocab_size), np.float32)
                self.decoder.compute_logits(
                    ops.select(hidden, batch.logits_for, batch.decode), self.store.blocks[-1], logits
                )
        return BatchResult(logits=logits, hidden=ops.export(state) if batch.want_hidden else None)

    def logits(self, hidden: NDArray[np.float32]) -> NDArray[np.float32]:
        """Returns the logits of the last layer's states [tokens, width]. It is for a runner that has only the head."""
        tokens = len(hidden)
        logits = np.empty((tokens, self.decoder.vocab_size), np.float32)
        segment = Segment(sequence=None, position=0, tokens=tokens)
        self.submit(Batch([segment], [False] * tokens, hidden=hidden, logits_for=range(tokens), logits_into=logits))
        return logits

    def head_logits(self, final_states: NDArray[np.float32]) -> NDArray[np.float32]:
        """Returns the logits of states that a final norm has given, [tokens, hidden_size], in the decode phase."""
        tokens = len(final_states)
        logits = np.empty((tokens, self.decoder.vocab_size), np.float32)
        with self._scratch_for(tokens):
            normed = ops.start(self.store.backend, self.decoder.hidden_size, [True] * tokens, final_states)
            self.decoder.apply_head(normed, self.store.blocks[-1], logits)
        return logits

    def fork(self, parent: int, child: int) -> None:
        self._replay.invalidate()
        self.store.states.fork(parent, child)
        if self._preceding_ids:
            self._preceding_ids.fork(parent, child)
        with self.store.lock:
            self.store.kv.fork(parent, child)

    def truncate(self, sequence: int, length: int) -> None:
        if not self.capacity.can_truncate and 0 < length < self.store.kv.length(sequence):
            raise ValueError("this state cannot be rewound")
        self._replay.invalidate()
        with self.store.lock:
            self.store.kv.truncate(sequence, length)

    def free(self, sequence: int) -> None:
        self._replay.invalidate()
        self.store.states.free(sequence)
        if self._preceding_ids:
            self._preceding_ids.free(sequence)
        with self.store.lock:
            self.store.kv.free(sequence)

    def export_sequence(self, sequence: int, length: int) -> list[ExportedPart]:
        if self.capacity.can_truncate:
            parts = self._exporter.export_pages(sequence, length)
        else:
            parts = self._exporter.export_snapshot(sequence)
            if self._preceding_ids:
                parts.insert(0, self._preceding_ids.export_part(sequence))
        return [ExportedPart(size, partial(self._read_locked, read)) for size, read in parts]

    def import_sequence(self, sequence: int, start: int, length: int, parts: Iterable[PartReader]) -> None:
        self._replay.invalidate()
        with self.store.batch(tokens=1):
            self.store.make_room(tokens=1, segments=[Segment(sequence, position=start, tokens=length - start)])
            if self.capacity.can_truncate:
                self._exporter.import_pages(sequence, length, parts)
            else:
                parts = iter(parts)
                if self._preceding_ids:
                    self._preceding_ids.import_part(sequence, next(parts))
                self._exporter.import_snapshot(sequence, length, parts)

    def usage(self, sequence: int) -> KVUsage:
        kv_bytes, bits_per_value = self.store.kv.usage(sequence)
        return KVUsage(kv_bytes + self.store.plan.recurrent_state_bytes, bits_per_value)

    def head_rows(self, ids: Sequence[int]) -> NDArray[np.float32]:
        return self.store.head_rows(ids)

    def io_counters(self) -> IOCounters:
        return IOCounters(
            bytes_read=self.store.reader.bytes_read,
            bytes_fetched=self.store.source.bytes_fetched,
            expert_hits=self.store.experts.hits,
            expert_misses=self.store.experts.misses,
        )

    def close(self) -> None:
        self._replay.invalidate()
        if self._graphs:
            self._graphs.clear()
        self.store.close()

    def _prefetch_experts(self, index: int, context: ForwardContext) -> None:
        block = index - self.layers.start
        if likely_experts := self.decoder.layers[index].predict_experts(context, self.store.blocks[block]):
            self.store.experts.prefetch(block, likely_experts)

    def _read_locked(self, read: Callable[[], Iterable[Buffer]]) -> Iterator[Buffer]:
        """Yields each buffer of an exported part, which is read while no loan can move its page."""
        buffers = iter(read())
        while True:
            with self.store.lock:
                buffer = next(buffers, None)
            if buffer is None:
                return
            yield buffer

    def _begin(self, batch: Batch) -> tuple[ops.Activation, ForwardContext]:
        """Makes room for a batch, embeds it, and finds its sequences' KV pages and recurrent states."""
        if batch.mask:
            self._check_mask(batch)
        if not self.can_branch and _has_branches(batch):
            raise ValueError("This model's state cannot branch within a batch.")
        self.store.make_room(len(batch.decode), batch.segments)
        state = self._embed(batch)
        hidden, carried = split_state(state, self.decoder.hidden_size)
        kv_cache = self.store.kv.for_batch(batch.segments, batch.mask)
        states = self.store.states.for_batch(batch.segments, batch.tentative)
        segment_lengths = [segment.tokens for segment in batch.segments]
        return state, ForwardContext(hidden, carried, kv_cache, states, segment_lengths, batch.decode)

    def _embed(self, batch: Batch) -> ops.Activation:
        """Pushes what the first layer takes, [tokens, state_width]: the batch's hidden states, or its embeddings."""
        decoder = self.decoder
        state = ops.start(self.store.backend, decoder.state_width, batch.decode, batch.hidden)
        if batch.hidden is not None:
            return state
        hidden, carried = split_state(state, decoder.hidden_size)
        if decoder.carried_width or not batch.token_ids:
            ops.fill(state, slice(None), np.zeros(state.width, np.float32))
        if batch.token_ids:
            preceding_ids = self._preceding_ids.advance(batch) if self._preceding_ids else ()
            context = EmbeddingContext(hidden, carried, batch.token_ids, _positions(batch), preceding_ids)
            decoder.embed(context, self.store.embedding)
        elif not batch.embeddings or decoder.embedding.tables:
            raise ValueError("This batch needs token ids.")
        if batch.embeddings:
            self._add_embeddings(state, batch.embeddings, batch.decode)
        return state

    def _check_mask(self, batch: Batch) -> None:
        """Refuses a mask that this batch, model or KV cache cannot have."""
        if any(batch.decode) or any(segment.sequence is not None or segment.position for segment in batch.segments):
            raise ValueError("With a mask, each segment must be a whole sequence: stateless, and in prefill.")
        plan = self.store.plan
        shape = plan.kv.shape
        if plan.recurrent_state_bytes or not shape.is_uniform or any(layer.heads.window for layer in shape.layers):
            raise TightfitError("Tokens can see later tokens only in a model whose layers all have full attention.")
        if not shape.is_exact:
            raise TightfitError("Tokens can see later tokens only in an exact KV cache. Leave out --kv and --kv-limit.")
        longest = max(segment.tokens for segment in batch.segments)
        max_tokens = plan.kv.sequence_pages * ops.PAGE_TOKENS
        if shape.layers and longest > max_tokens:
            raise TightfitError(f"A sequence has {longest:,} tokens, and this KV cache holds {max_tokens:,}.")
        check_mask(batch.mask, [segment.tokens for segment in batch.segments])

    def _run_in_pieces(self, batch: Batch, layers: range) -> BatchResult:
        self._check_mask(batch)
        with closing(LongSequence(self.decoder, self.store)) as sequence:
            for piece in split_batch(batch, self.chunk_tokens):
                self.append_piece(sequence, piece)
            self.run_pieces(sequence, layers)
            for piece in split_batch(batch, self.chunk_tokens):
                if piece.final_states:
                    self.finish_piece(sequence, piece)
        return BatchResult(logits=None, hidden=None)

    @contextmanager
    def _scratch_for(self, tokens: int) -> Iterator[None]:
        """Gives tokens that need no KV pages the use of the store."""
        with self.store.batch(tokens):
            self.store.make_room(tokens, segments=None)
            yield

    def _add_embeddings(self, state: ops.Activation, embeddings: InputEmbeddings, decode: Sequence[bool]) -> None:
        hidden = ops.columns(state, 0, embeddings.table.shape[1])
        added = ops.start(self.store.backend, hidden.width, decode)
        for token, row in zip(range(hidden.tokens), embeddings.rows, strict=True):
            ops.fill(added, token, embeddings.table[row])
        ops.add(hidden, added)

    def _replay_step(self, batch: Batch) -> ops.Activation:
        state = self._embed(batch)
        self._move_sequence_ends(batch, [1] * len(batch.segments))
        self._replay.replay(batch)
        return state

    def _move_sequence_ends(self, batch: Batch, moves: Sequence[int]) -> None:
        """Moves each sequence's end: on over a token that a graph wrote, or back over draft tokens."""
        for segment, tokens in zip(batch.segments, moves, strict=False):
            if tokens and segment.sequence is not None:
                self.store.kv.move_end(segment.sequence, tokens)


def can_branch(decoder: DecoderModel, plan: MemoryPlan) -> bool:
    """Returns whether a batch may have several branches of one sequence.

    Recurrent state cannot go back, and a layer that reads another's keys would find only those of the last branch.
    """
    has_shared_layers = any(layer.is_shared for layer in plan.kv.shape.layers)
    return not (plan.recurrent_state_bytes or decoder.embedding.lookback or has_shared_layers)


def _has_branches(batch: Batch) -> bool:
    return any(one.sequence is not None and one.sequence == other.sequence for one, other in pairwise(batch.segments))


def _positions(batch: Batch) -> Sequence[int]:
    """Returns each token's rotary position."""
    positions = array("i")
    runs: Sequence[MaskRun | Segment] = batch.mask or batch.segments
    for run in runs:
        positions.extend(range(run.position, run.position + run.tokens))
    return positions
