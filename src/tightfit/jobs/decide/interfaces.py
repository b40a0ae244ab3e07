"""The interfaces between a way of deciding and the code that runs the model.

A `Decider` turns a record into a `DecisionCase`, which holds a tree of prompts. The caller runs each prompt through
the model and hands the final hidden states back to the case, which turns them into a `Decision`.
"""

from array import array
from collections.abc import Sequence
from contextlib import AbstractContextManager
from itertools import chain
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tightfit.engine.task import HeadRows
from tightfit.jobs.decide.questions import Decision, DecisionRecord
from tightfit.kv.masks import MaskRun
from tightfit.runtime.batch import InputEmbeddings
from tightfit.runtime.masked_prompt import MaskedPrompt

Floats = NDArray[np.float32]


class PathMask(NamedTuple):
    """How a prompt runs if its attention is not causal. It then shares no piece with another."""

    runs: Sequence[MaskRun]
    piece_embeddings: Floats
    """[pieces, hidden_size]: what is added to the embedding of each token of a piece."""
    output_rows: Sequence[int]
    """The indices of the tokens whose final hidden states are needed."""


class PromptPath(NamedTuple):
    """One prompt, as a path from the root of a prefix tree to a leaf.

    Leading pieces that neighbouring paths have in common are computed only once.
    """

    pieces: tuple[Sequence[int], ...]
    """The token ids. No piece is empty, and there are at most `kv.recurrent_state.BRANCH_DEPTH` pieces."""
    output_tokens: int = 1
    """How many tokens need their final hidden states. Without a `mask`, they are at the end of the last piece."""
    mask: PathMask | None = None

    @property
    def tokens(self) -> int:
        return sum(map(len, self.pieces))

    def masked_prompt(self) -> MaskedPrompt:
        """Returns a path that has a `mask` in the form that a runner takes."""
        assert self.mask
        piece_of_token = array("B", (index for index, piece in enumerate(self.pieces) for _ in piece))
        return MaskedPrompt(
            token_ids=array("i", chain(*self.pieces)),
            mask=self.mask.runs,
            embeddings=InputEmbeddings(self.mask.piece_embeddings, piece_of_token),
            output_rows=self.mask.output_rows,
        )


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


class ResidentHead(Protocol):
    """A decision head whose weights can stay in memory, rather than be read for each prompt."""

    @property
    def resident_bytes(self) -> int:
        """The further memory that this takes."""

    def kept_resident(self) -> AbstractContextManager[None]:
        """Keeps them in memory for a `with` block."""


class Decider(Protocol):
    """A way to put questions to a model: by the logits of labels, or by a decision head."""

    fixed_bytes: int
    """The fixed part of the memory that `DecisionCase.add_states` needs while it runs."""
    bytes_per_token: int
    """The further memory that it needs for each token of the path."""

    @property
    def head_runner(self) -> ResidentHead | None:
        """What runs its decision head, if it has one."""

    def build_case(self, record: DecisionRecord, context: int) -> DecisionCase:
        """Tokenizes a record. Refuses it if any of its prompts has more than `context` tokens."""
