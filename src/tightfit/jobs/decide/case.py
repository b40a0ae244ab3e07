"""A record as a tree of tokens, and the means to turn the model's states at its leaves into a decision."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tightfit.engine.task import HeadRows
from tightfit.jobs.decide.questions import Decision, Record

Floats = NDArray[np.float32]


class PromptPath(NamedTuple):
    """One prompt, from the root to a leaf. Pieces that neighbouring paths begin with alike are computed once."""

    pieces: tuple[Sequence[int], ...]
    """None is empty, and there are at most `kv.states.BRANCH_DEPTH`."""
    wanted: int = 1
    """The tokens at the end of the last piece whose final hidden states are needed."""

    @property
    def tokens(self) -> int:
        return sum(map(len, self.pieces))


class DecisionCase(Protocol):
    @property
    def paths(self) -> Sequence[PromptPath]: ...

    def take(self, path: int, states: Floats, head: HeadRows) -> None:
        """Is given each path's states [wanted, width] once, in any order, and keeps none of them."""

    def decision(self) -> Decision: ...


class Decider(Protocol):
    """A way to ask a model."""

    wants_every_token: bool
    """Whether a path wants the states of all its tokens, or only of the last."""
    own_bytes: int
    token_bytes: int
    """What `take` needs while it runs: so much, and so much more for each token of the path."""

    def case(self, record: Record, context: int) -> DecisionCase:
        """Refuses a record with a path longer than `context`."""
