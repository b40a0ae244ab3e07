"""Takes a sequence that has a mask, and more tokens than a batch, through the layers in pieces.

Its tokens may see later ones, so all of them must pass a layer before any goes on. Each piece therefore passes a layer
twice: first to store its keys and values, and then to attend. In between, its hidden states wait in a temporary file.
A row's result does not depend on the other rows, so the bits are those of a single batch.
"""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tightfit import ops
from tightfit.kv.masks import MaskRun, slice_mask
from tightfit.kv.paged_cache import MaskedPass
from tightfit.kv.spill import SpillFiles
from tightfit.layers.interfaces import ForwardContext, split_state
from tightfit.memory.layer_weights import LayerWeights
from tightfit.memory.weight_store import WeightStore
from tightfit.models.decoder import DecoderLayer, DecoderModel
from tightfit.platform.arena import Region
from tightfit.runtime.batch import Batch, Segment
from tightfit.sizes import KIB

_SLOT_BYTES = 64 * KIB  # of hidden states, on their way to or from the file
_FLOAT_BYTES = 4
_ONLY_KIND = 0  # of the slots in `SpillFiles`


def is_long_sequence(batch: Batch, chunk_tokens: int) -> bool:
    """Returns whether a batch is one sequence with a mask, which a runner must take in pieces."""
    return bool(batch.mask) and len(batch.segments) == 1 and len(batch.decode) > chunk_tokens


def split_batch(batch: Batch, piece_tokens: int) -> Iterator[Batch]:
    """Yields the pieces of a long sequence. Each has its part of the inputs, the mask and the final states."""
    if batch.logits_for or batch.want_hidden:
        raise ValueError(f"A sequence of more than {piece_tokens} tokens with a mask gives only final states.")
    tokens = len(batch.decode)
    for start in range(0, tokens, piece_tokens):
        stop = min(tokens, start + piece_tokens)
        rows = slice(start, stop)
        yield replace(
            batch,
            segments=[Segment(sequence=None, position=start, tokens=stop - start)],
            decode=batch.decode[rows],
            token_ids=batch.token_ids[rows],
            hidden=None if batch.hidden is None else batch.hidden[rows],
            embeddings=batch.embeddings and batch.embeddings._replace(rows=batch.embeddings.rows[rows]),
            mask=list(slice_mask(batch.mask, start, stop)),
            final_states=[
                (max(0, first - start), states[max(0, start - first) : stop - first])
                for first, states in batch.final_states
                if first < stop and first + len(states) > start
            ],
        )


@dataclass
class _Piece:
    tokens: int
    mask: Sequence[MaskRun]
    slots: Sequence[int]
    """Where its hidden states are in the file."""


class LongSequence:
    """The hidden states of one such sequence, in pieces. Close it to delete their file."""

    def __init__(self, decoder: DecoderModel, store: WeightStore) -> None:
        self.tokens = 0
        """In the pieces so far."""
        self._decoder = decoder
        self._store = store
        row_bytes = _FLOAT_BYTES * decoder.state_width
        self._slot_rows = max(1, _SLOT_BYTES // row_bytes)
        self._files = SpillFiles([self._slot_rows * row_bytes])
        self._pieces: dict[int, _Piece] = {}  # by their first tokens

    @property
    def mask(self) -> list[MaskRun]:
        return [run for piece in self._pieces.values() for run in piece.mask]

    def append(self, state: ops.Activation, mask: Sequence[MaskRun]) -> None:
        """Adds the next piece."""
        if sum(run.tokens for run in mask) != state.tokens:
            raise ValueError("The mask of a piece must have as many tokens as the piece.")
        self._pieces[self.tokens] = _Piece(state.tokens, mask, self._write(state))
        self.tokens += state.tokens

    def run_layer(self, layer: DecoderLayer, weights: LayerWeights) -> None:
        """Takes all the pieces through a layer."""
        store = self._store
        piece_tokens = max(piece.tokens for piece in self._pieces.values())
        attention_branch = max((n for n, branch in enumerate(layer.branches) if branch.needs.states), default=None)
        if attention_branch is None:
            raise ValueError("A layer that has no KV cache cannot take a sequence in pieces.")
        with store.batch(piece_tokens):
            store.make_room(piece_tokens, [Segment(sequence=None, position=0, tokens=self.tokens)])
            try:
                for _, _, context in self._contexts(MaskedPass.STORE):
                    for branch in layer.branches[: attention_branch + 1]:
                        branch.run(context, weights)
                for piece, state, context in self._contexts(MaskedPass.ATTEND):
                    layer.run(context, weights)
                    for slot in piece.slots:
                        self._files.release(_ONLY_KIND, slot)
                    piece.slots = self._write(state)
            finally:
                store.kv.free_pieces()

    def load(self, first_token: int) -> ops.Activation:
        """Pushes the hidden states of the piece that begins at this token."""
        piece = self._pieces[first_token]
        width = self._decoder.state_width
        state = ops.start(self._store.backend, width, decode=[False] * piece.tokens)
        for slot, rows in zip(piece.slots, self._slot_slices(piece.tokens), strict=True):
            values = self._files.read_page(_ONLY_KIND, slot).view(np.float32).reshape(-1, width)
            ops.fill(state, rows, values[: rows.stop - rows.start])
        return state

    def close(self) -> None:
        self._files.close()

    def _contexts(self, masked_pass: MaskedPass) -> Iterator[tuple[_Piece, ops.Activation, ForwardContext]]:
        """Yields each piece with its hidden states and its context. It has the stack to itself."""
        store = self._store
        scratch = Region(store.backend.stack_top, store.backend.stack_limit)
        for first_token, piece in self._pieces.items():
            state = self.load(first_token)
            hidden, carried = split_state(state, self._decoder.hidden_size)
            kv_cache = store.kv.for_piece(first_token, piece.mask, masked_pass)
            yield piece, state, ForwardContext(hidden, carried, kv_cache, store.states.for_batch([]), [piece.tokens])
            store.backend.begin(scratch)

    def _write(self, state: ops.Activation) -> Sequence[int]:
        parts = (ops.export(ops.rows(state, rows)) for rows in self._slot_slices(state.tokens))
        return array("i", (self._files.write_page(_ONLY_KIND, part.view(np.uint8)) for part in parts))

    def _slot_slices(self, tokens: int) -> list[slice]:
        return [slice(start, min(tokens, start + self._slot_rows)) for start in range(0, tokens, self._slot_rows)]
