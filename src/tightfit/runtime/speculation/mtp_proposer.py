"""Proposes draft tokens with a checkpoint's own multi-token-prediction head.

The head's input at a position is the model's final state there, and the token that follows. Each further token of a
draft takes the head's own output in place of that state.

Only the model's latest states are kept, and the head catches up on them when it is asked for a draft. So it costs
almost nothing while drafts do not pay, and it needs nothing from a cached prefix. Its own KV cache is a window over the
text, which starts again from those states when it is full.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, count

import numpy as np
from numpy.typing import NDArray

from tightfit.runtime.batch import Batch, InputEmbeddings, Runner, Segment
from tightfit.runtime.request import Request
from tightfit.runtime.speculation.calibration import Candidates
from tightfit.runtime.speculation.candidates import likely_tokens
from tightfit.runtime.speculation.draft_tree import TokenPath
from tightfit.runtime.speculation.speculator import MAX_DRAFT_DEPTH, TreeNode

Floats = NDArray[np.float32]

WINDOW_TOKENS = 2048
"""The most positions that the head attends to."""
CHUNK_TOKENS = 32
"""The most tokens in a batch of the head's."""

_KEPT_STATES = 256
_MAX_HEAD_DEPTH = 16  # beyond this, only lookup extends a draft
_MAX_DECODED_TOKENS = 16  # the decode kernels are quicker for so few
_RING_ROWS = _KEPT_STATES + MAX_DRAFT_DEPTH  # the states of draft tokens overwrite the oldest
_BATCH_COPIES = 5  # of a batch's states: gathered, in a table of twice their width, and the head's output


def host_bytes(hidden_size: int, requests: int) -> int:
    """Returns the memory of the states that are kept for so many requests, and of those on their way to the head."""
    return 4 * hidden_size * (requests * _RING_ROWS + _BATCH_COPIES * CHUNK_TOKENS)


class _FollowedRequest:
    """The model's latest final states for one request, and the head's sequence for it."""

    def __init__(self, sequence: int, hidden_size: int) -> None:
        self.sequence = sequence
        self.ring = np.empty((_RING_ROWS, hidden_size), np.float32)
        """A position's state is in the row of that position, modulo the rows."""
        self.known = range(0)
        """The positions whose states the model has written, if a draft token's may yet prove wrong."""
        self.cached = range(0)
        """The positions that the head's sequence has, not counting a draft's."""
        self.draft: TokenPath = ()
        """The draft tokens that it has after those."""
        self.output: Floats | None = None
        """The head's output for the draft's last token."""


class MtpProposer:
    """A `Proposer` that must also `watch` each of the model's batches. It drafts only chains."""

    def __init__(self, runner: Runner, *, hidden_size: int, head_logits: Callable[[Floats], Floats]) -> None:
        """`runner` has the head's decoder. `head_logits` multiplies normed states by the language-model head."""
        self._runner = runner
        self._hidden_size = hidden_size
        self._head_logits = head_logits
        self._followed: dict[Request, _FollowedRequest] = {}
        self._sequence_numbers = count()

    def watch(self, batch: Batch, requests: Sequence[Request], running: Sequence[Request]) -> None:
        """Makes a batch, whose segments are those of `requests`, leave their latest final states here."""
        for request in [request for request in self._followed if request not in running]:
            self._runner.free(self._followed.pop(request).sequence)
        first_rows = accumulate((segment.tokens for segment in batch.segments), initial=0)
        final_states = list(batch.final_states)
        for request, segment, first_row in zip(requests, batch.segments, first_rows, strict=False):
            start = max(segment.position, len(request.tokens) - _KEPT_STATES)
            stop = segment.position + segment.tokens
            followed = self._follow(request) if request.sampler and start < stop else None
            if followed is None:
                continue
            is_continued = followed.known.start <= start <= followed.known.stop
            followed.known = range(followed.known.start if is_continued else start, stop)
            while start < stop:
                rows = followed.ring[start % _RING_ROWS :][: stop - start]
                final_states.append((first_row + start - segment.position, rows))
                start += len(rows)
        batch.final_states = final_states

    def propose(self, nodes: Sequence[TreeNode]) -> list[Candidates]:
        ready = [node for node in nodes if len(node.path) < _MAX_HEAD_DEPTH and self._has_states(node.request)]
        proposals = self._extend_drafts(ready)
        return [proposals.get(node, {}) for node in nodes]

    def reset(self) -> None:
        for followed in self._followed.values():
            if followed.draft:
                self._runner.truncate(followed.sequence, len(followed.cached))
            followed.draft = ()

    def _follow(self, request: Request) -> _FollowedRequest | None:
        """Returns what is kept for a request, or None if the head has no sequence to spare for it."""
        if request not in self._followed and len(self._followed) < self._runner.capacity.sequences:
            self._followed[request] = _FollowedRequest(next(self._sequence_numbers), self._hidden_size)
        return self._followed.get(request)

    def _extend_drafts(self, nodes: Sequence[TreeNode]) -> dict[TreeNode, Candidates]:
        if not nodes:
            return {}
        outputs = []
        try:
            for request, path in nodes:
                followed = self._followed[request]
                followed.draft = path
                followed.output = self._advance(request, followed)
                outputs.append(followed.output)
        except BaseException:  # the head's sequences may be anywhere
            for request, _ in nodes:
                self._runner.free(self._followed.pop(request).sequence)
            raise
        rows = zip(nodes, self._head_logits(np.stack(outputs)), strict=True)
        return {node: likely_tokens(node.request, logits, node.path) for node, logits in rows}

    def _has_states(self, request: Request) -> bool:
        """Returns whether the state from which the request's last token was sampled is here."""
        return request in self._followed and len(request.tokens) - 2 in self._followed[request].known

    def _advance(self, request: Request, followed: _FollowedRequest) -> Floats:
        """Runs the head up to the end of a request's draft, and returns its output there."""
        if followed.draft:
            assert followed.output is not None
            position = len(followed.cached) + len(followed.draft) - 1
            return self._run(followed.sequence, position, followed.draft[-1:], followed.output[None])

        end = len(request.tokens) - 1  # the last token has no state yet
        oldest = max(followed.known.start, end + 1 - _KEPT_STATES)
        start = min(followed.cached.stop, end - 1)  # the last position runs again if no token has come since
        first = followed.cached.start
        if start < max(first, oldest) or end - first + _MAX_HEAD_DEPTH > WINDOW_TOKENS:
            first = start = oldest
        if start < followed.cached.stop or first != followed.cached.start:
            self._runner.truncate(followed.sequence, start - first)
        followed.cached = range(first, end)
        for chunk_start in range(start, end, CHUNK_TOKENS):
            chunk_end = min(end, chunk_start + CHUNK_TOKENS)
            states = followed.ring[np.arange(chunk_start, chunk_end) % _RING_ROWS]
            next_ids = request.tokens[chunk_start + 1 : chunk_end + 1]
            output = self._run(followed.sequence, chunk_start - first, next_ids, states)
        return output

    def _run(self, sequence: int, position: int, next_ids: Sequence[int], states: Floats) -> Floats:
        """Appends states and the tokens that follow them to a sequence, and returns the head's output for the last."""
        tokens = len(states)
        output = np.empty((1, self._hidden_size), np.float32)
        carried = np.pad(states, ((0, 0), (self._hidden_size, 0)))
        batch = Batch(
            [Segment(sequence, position, tokens)],
            decode=[tokens <= _MAX_DECODED_TOKENS] * tokens,
            token_ids=list(next_ids),
            embeddings=InputEmbeddings(carried, rows=range(tokens)),
            final_states=[(tokens - 1, output)],
        )
        self._runner.submit(batch).result()
        return output[0]  # type: ignore[no-any-return]
