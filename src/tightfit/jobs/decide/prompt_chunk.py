"""Packs prompts into one offline batch, without padding, and hands the results back to their cases."""

from collections.abc import Sequence
from typing import Generic, TypeVar

import numpy as np

from tightfit.engine.task import HeadRows
from tightfit.errors import TightfitError
from tightfit.jobs.decide.interfaces import DecisionCase, Floats, PromptPath
from tightfit.jobs.decide.questions import Decision
from tightfit.runtime.batch import Batch, Segment
from tightfit.runtime.masked_prompt import masked_batch

Key = TypeVar("Key")

Outcome = Decision | TightfitError


class PromptChunk(Generic[Key]):
    """The prompts of one batch. A causal one shares its leading pieces with the one before it, where they are equal."""

    def __init__(self, hidden_size: int) -> None:
        self.completed: list[tuple[Key, DecisionCase | TightfitError]] = []
        """The records that have no prompt in a later chunk."""
        self.tokens = 0
        self._hidden_size = hidden_size
        self._paths: list[PromptPath] = []
        self._owners: list[tuple[DecisionCase, int]] = []  # each path's case, and its index there
        self._states: list[Floats] = []

    def new_tokens(self, path: PromptPath) -> int:
        """Returns the number of tokens that adding `path` would add to the batch."""
        return sum(map(len, _new_pieces(path, after=self._paths[-1] if self._paths else None)))

    def add(self, case: DecisionCase, path_index: int) -> None:
        path = case.paths[path_index]
        self.tokens += self.new_tokens(path)
        self._paths.append(path)
        self._owners.append((case, path_index))

    def batch(self) -> Batch | None:
        """Returns the batch to run, or None if the chunk holds no prompt."""
        if not self._paths:
            return None
        self._states = [np.empty((path.output_tokens, self._hidden_size), np.float32) for path in self._paths]
        if self._paths[0].mask:
            return masked_batch([path.masked_prompt() for path in self._paths], self._states)
        return _tree_batch(self._paths, self._states)

    def outcomes(self, head_rows: HeadRows) -> list[tuple[Key, Outcome]]:
        """Hands the hidden states to their cases, and returns the completed records. The batch must have run."""
        for (case, path_index), states in zip(self._owners, self._states, strict=True):
            case.add_states(path_index, states, head_rows)
        self._states.clear()
        return [(key, case if isinstance(case, TightfitError) else case.decision()) for key, case in self.completed]


def _tree_batch(paths: Sequence[PromptPath], states: Sequence[Floats]) -> Batch:
    """Returns the batch of causal prompts, in which each branches off from the one before it."""
    segments = []
    token_ids: list[int] = []
    final_states = []
    for previous, path, path_states in zip([None, *paths], paths, states, strict=False):
        pieces = _new_pieces(path, after=previous)
        position = path.tokens - sum(map(len, pieces))
        for piece in pieces:
            segments.append(Segment(sequence=None, position=position, tokens=len(piece)))
            token_ids += piece
            position += len(piece)
        final_states.append((len(token_ids) - path.output_tokens, path_states))
    return Batch(segments, decode=[False] * len(token_ids), token_ids=token_ids, final_states=final_states)


def _new_pieces(path: PromptPath, *, after: PromptPath | None) -> tuple[Sequence[int], ...]:
    """Returns the pieces that must be computed. The last is always among them, since its states are needed."""
    if after is None or path.mask:
        return path.pieces
    shared = 0
    for previous, piece in zip(after.pieces, path.pieces[:-1], strict=False):
        if previous != piece:
            break
        shared += 1
    return path.pieces[shared:]
