"""Scores answers of several tokens, with the logits of only the tokens at which they differ.

The answers form a prefix tree. An answer's probability is that of a model which may write nothing but these answers:
the product of a softmax at each fork on its way. Tokens between forks are forced, so a long answer is not penalized.
"""

import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tightfit.jobs.decide.interfaces import Floats
from tightfit.jobs.decide.questions import log_softmax
from tightfit.runtime.block_manager import common_prefix_length

END = -1
"""In place of a token id: the branch of an answer that ends where a longer one goes on, such as 1 beside 10."""


class Fork(NamedTuple):
    """A point at which answers part."""

    lead: "array[int]"
    """The tokens between the tree's `stem` and this point."""
    branches: "array[int]"
    """Each branch's first token, or `END`, in ascending order."""
    answers: bytes
    """The indices of the answers that pass this point."""
    branch_of_answer: bytes
    """For each of those, the index of its branch."""


class AnswerTree:
    """The prefix tree of up to 256 answers. It does not depend on their order. Equal answers share a probability."""

    def __init__(self, answers: Sequence[Sequence[int]]) -> None:
        ended = [array("i", [*answer, END]) for answer in answers]
        root_depth = _fork_depth(ended)
        self.stem = ended[0][:root_depth]
        """The tokens that all the answers begin with."""
        self.forks = list(_find_forks(ended, root_depth=root_depth))
        """The first one directly follows the stem. There is one even if there is only one answer."""
        copies = Counter(answer.tobytes() for answer in ended)
        self._log_copies = np.array([math.log(copies[answer.tobytes()]) for answer in ended])

    def answer_logits(self, fork_logits: Sequence[Floats]) -> Floats:
        """Returns each answer's logit, given the logits of each fork's branches.

        With one fork they are the model's own logits. With several, they are logprobs.
        """
        totals = -self._log_copies
        for fork, logits in zip(self.forks, fork_logits, strict=True):
            scores = log_softmax(logits) if len(self.forks) > 1 else logits
            totals[list(fork.answers)] += scores[list(fork.branch_of_answer)]
        return totals.astype(np.float32)


def _find_forks(answers: Sequence["array[int]"], *, root_depth: int) -> Iterator[Fork]:
    """Yields the forks of answers that each end in `END`, depth first."""
    groups = [list(range(len(answers)))]
    while groups:
        group = groups.pop()
        depth = _fork_depth([answers[index] for index in group])
        by_token: dict[int, list[int]] = defaultdict(list)
        for index in group:
            by_token[answers[index][depth]].append(index)
        branches = sorted(by_token)
        yield Fork(
            lead=answers[group[0]][root_depth:depth],
            branches=array("i", branches),
            answers=bytes(group),
            branch_of_answer=bytes(branches.index(answers[index][depth]) for index in group),
        )
        for token in branches:
            members = by_token[token]
            if any(answers[index] != answers[members[0]] for index in members):
                groups.append(members)


def _fork_depth(answers: Sequence["array[int]"]) -> int:
    """Returns the position at which some answers first differ. If none does, it is that of their `END`."""
    shared = min(common_prefix_length(answers[0], answer) for answer in answers)
    return min(shared, len(answers[0]) - 1)
