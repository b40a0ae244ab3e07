"""The interfaces between a way of deciding and the code that runs the model.

A `Decider` turns a record into a `DecisionCase`, which holds a tree of prompts. The caller runs each prompt through
the model and hands the final hidden states back to the case, which turns them into a `Decision`.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tightfit.engine.task import HeadRows
from tightfit.jobs.decide.questions import Decision, DecisionRecord

Floats = NDArray[np.float32]


class PromptPath(NamedTuple):
    """One prompt, as a path from the root of a prefix tree to a leaf.

    Leading pieces that neighbouring paths have in common are computed only once.
    """

    pieces: tuple[Sequence[int], ...]
    """The token ids. No piece is empty, and there are at most `kv.recurrent_state.BRANCH_DEPTH` pieces."""
    output_tokens: int = 1
    """How many tokens, at the end of the last piece, need their final hidden states."""

    @property
    def tokens(self) -> int:
        return sum(map(len, self.pieces))


class DecisionCase(Protocol):
    """One record while it is being decided: its prompts, and the results that have arrived so far."""

    @property
    def paths(self) -> Sequence[PromptPath]: ...

    @property
    def working_bytes(self) -> int:
        """The memory that `add_states` needs while it runs."""

    def add_states(self, path_index: int, states: Floats, head_rows: HeadRows) -> None:
        """Consumes one path's final hidden states [tokens, hidden_size], and keeps no reference to them.

        It is called once for each path, in any order.
        """

    def decision(self) -> Decision:
        """Returns the decision, once every path's states have been added."""


class Decider(Protocol):
    """A way to put questions to a model: by the logits of labels, or by a decision head."""

    fixed_bytes: int
    """The fixed part of the memory that `DecisionCase.add_states` needs while it runs."""
    bytes_per_token: int
    """The further memory that it needs for each token of the path."""

    def build_case(self, record: DecisionRecord, context: int) -> DecisionCase:
        """Tokenizes a record. Refuses it if any of its prompts has more than `context` tokens."""
