"""Chooses the draft tokens that each step verifies, from their chances and their measured cost.

The likeliest tokens are taken first, from any depth of any request's tree, for as long as one more raises the step's
expected tokens per second. When the weights stream, a step takes as long for dozens of tokens as for one, and so trees
grow large. Lookup proposes tokens everywhere, since it costs almost nothing. A draft model is asked about the best
nodes, several in each of its passes, for as long as another pass pays.
"""

import heapq
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import NamedTuple, Protocol

from tightfit.runtime.batch import Batch
from tightfit.runtime.request import Request
from tightfit.runtime.speculation.calibration import Calibration, Candidates
from tightfit.runtime.speculation.draft_memory import DraftMemory
from tightfit.runtime.speculation.draft_tree import TokenPath, TreeLayout
from tightfit.runtime.speculation.lookup import look_up
from tightfit.runtime.speculation.step_times import StepTimeModel

MAX_DRAFT_DEPTH = 32
"""The most tokens by which a draft goes beyond its request's text."""
MAX_PROPOSED_NODES = 8
"""The most nodes that a proposer is asked about at once."""

_LOOKUP_WEIGHT = 0.15  # how far lookup overrules a proposer
# What to hope for from a node that the proposer has not been asked about, if it is reached.
_BEST_CHILD_CHANCE = 0.9
_DESCENDANT_TOKENS = 1.6
_MAX_SLOWDOWN = 2  # a proposer's time counts as at most this multiple of its mean
_PROPOSAL_TIMING_WINDOW = 8  # the calls of the proposer that its moving average spans
_PROPOSAL_TIMING_DECAY = 1 - 1 / 256  # at each step, so that a proposer that was slow is tried again


class TreeNode(NamedTuple):
    """A place in a request's tree of draft tokens."""

    request: Request
    path: TokenPath


class Proposer(Protocol):
    """A model that says which tokens are likely to follow the nodes of a tree.

    Where trees are chains, it is asked about each request's root, and then always about a child of the last node.
    """

    def propose(self, nodes: Sequence[TreeNode]) -> list[Candidates]:
        """Returns the candidates for the token after each node. The first call has all the roots, and only those."""

    def reset(self) -> None:
        """Ends the current trees. The next ones start from the requests' own tokens."""


BatchWatcher = Callable[[Batch, Sequence[Request], Sequence[Request]], None]
"""Takes a batch before it is submitted, the request of each of its segments, and all the running requests."""


class Draft(NamedTuple):
    """One request's draft for one step."""

    layout: TreeLayout
    looked_up: Mapping[TokenPath, Candidates]
    proposed: Mapping[TokenPath, Candidates]
    """What lookup and the proposer expected after each node, even if the step does not verify it."""


class _GrowingTree:
    """What is known so far of the tokens that may follow one request's text."""

    def __init__(self, request: Request, *, max_depth: int, lookup: Calibration, proposer: Calibration) -> None:
        self.max_depth = max_depth
        self.looked_up: dict[TokenPath, Candidates] = {}
        self.proposed: dict[TokenPath, Candidates] = {}
        self._tokens = request.tokens
        self._lookup_calibration = lookup
        self._proposer_calibration = proposer
        self._children: dict[TokenPath, list[tuple[int, float]]] = {}

    def children(self, path: TokenPath) -> list[tuple[int, float]]:
        """Returns the tokens after a node, the likeliest first, each with its chance if that node is reached."""
        if path not in self._children:
            if path not in self.looked_up:
                self.looked_up[path] = look_up(self._tokens, path)
            chances = _blend(
                looked_up=self._lookup_calibration.calibrate(self.looked_up[path]),
                proposed=self._proposer_calibration.calibrate(self.proposed.get(path, {})),
            )
            self._children[path] = sorted(chances.items(), key=lambda child: -child[1])
        return self._children[path]

    def add_proposal(self, path: TokenPath, candidates: Candidates) -> None:
        self.proposed[path] = candidates
        self._children.pop(path, None)


class _Selection(NamedTuple):
    """The nodes that a step would verify, if nothing more were proposed."""

    chances: dict[TreeNode, float]
    """Of being reached, with the roots. Each node comes after all likelier ones."""
    tokens_per_second: float
    min_chance: float
    """What one more token would need, to earn a place."""


class _ProposerPass(NamedTuple):
    """The nodes for one call of the proposer."""

    nodes: list[TreeNode]
    gain_seconds: float
    """The time that it is expected to save, less the time that it takes."""


class Speculator:
    """Grows the trees of draft tokens that are worth verifying."""

    def __init__(
        self,
        proposer: Proposer | None = None,
        *,
        logit_rows: int,
        can_branch: bool,
        watch: BatchWatcher | None = None,
        memory: DraftMemory | None = None,
    ) -> None:
        """Without a `proposer`, it drafts by lookup alone. Unless both models `can_branch`, each tree is a chain.

        `watch` is for a proposer that needs outputs of the model's own batches, and may add to what they ask for.
        `memory` is for one that gives its memory to the model while it is not asked.
        """
        self._proposer = proposer
        self._memory = memory
        self._can_branch = can_branch
        self.logit_rows = logit_rows
        """The rows of logits that there is memory for, beside the plan's one for each running request."""
        self.watch = watch
        self.step_times = StepTimeModel()
        self._lookup_calibration = Calibration()
        self._proposer_calibration = Calibration()
        self._proposal_seconds = 0.0

    def propose_drafts(self, max_depths: Mapping[Request, int], tokens: int, max_total: int) -> dict[Request, Draft]:
        """Returns each request's draft, within its depth, for a step that has `tokens` and takes `max_total` more."""
        if not self.step_times.has_samples or not max_depths or max_total <= 0:
            return {}
        self._lookup_calibration.decay()
        self._proposer_calibration.decay()
        self._proposal_seconds *= _PROPOSAL_TIMING_DECAY
        trees = {
            request: _GrowingTree(
                request, max_depth=max_depth, lookup=self._lookup_calibration, proposer=self._proposer_calibration
            )
            for request, max_depth in max_depths.items()
        }
        max_tokens = max(tokens, min(tokens + max_total, self.step_times.max_tokens))
        selection = self._grow(trees, self.step_times.predict_seconds(range(tokens, max_tokens + 1)))

        chances: dict[Request, dict[TokenPath, float]] = {request: {} for request in trees}
        for (request, path), chance in selection.chances.items():
            if path:
                chances[request][path] = chance
        return {
            request: Draft(TreeLayout.likeliest_last(chances[request]), tree.looked_up, tree.proposed)
            for request, tree in trees.items()
        }

    def record_sampled(self, draft: Draft, sampled: Sequence[int]) -> None:
        """Learns from the tokens that the model sampled in the step that had this draft."""
        for depth, token in enumerate(sampled):
            path = tuple(sampled[:depth])
            self._lookup_calibration.record(draft.looked_up.get(path, {}), token)
            self._proposer_calibration.record(draft.proposed.get(path, {}), token)

    def _grow(self, trees: Mapping[Request, _GrowingTree], step_seconds: Sequence[float]) -> _Selection:
        """Asks the proposer for as long as that pays. `step_seconds` is by the step's number of draft tokens."""
        selection = self._select(trees, step_seconds, drafting_seconds=0)
        if self._proposer is None or len(step_seconds) == 1:
            return selection
        next_pass = self._plan_pass(trees, selection)
        if not self._should_start(next_pass, step_seconds=step_seconds[0]):
            return selection
        rounds = 0
        try:
            while next_pass.gain_seconds > 0:
                nodes = next_pass.nodes
                began = time.perf_counter()
                for (request, path), candidates in zip(nodes, self._proposer.propose(nodes), strict=True):
                    trees[request].add_proposal(path, candidates)
                # A first round may have a whole prompt to prefill, which says little about the next.
                if rounds or self._proposal_seconds or all(node.request.drafted_tokens for node in nodes):
                    self._time_proposal(time.perf_counter() - began)
                rounds += 1
                selection = self._select(trees, step_seconds, drafting_seconds=rounds * self._proposal_seconds)
                next_pass = self._plan_pass(trees, selection)
        finally:
            self._proposer.reset()
        return selection

    def _should_start(self, first_pass: _ProposerPass, *, step_seconds: float) -> bool:
        """Returns whether the proposer runs in this step. Its memory changes hands here, if that is due."""
        if first_pass.gain_seconds > 0:
            return self._memory is None or self._memory.claim(gain_seconds=first_pass.gain_seconds)
        if self._memory:
            self._memory.record_idle(step_seconds=step_seconds, reliability=self._proposer_calibration.reliability)
        return False

    def _select(
        self, trees: Mapping[Request, _GrowingTree], step_seconds: Sequence[float], *, drafting_seconds: float
    ) -> _Selection:
        """Takes nodes best first. One pays if its chance exceeds what the step yields on average in its time."""
        chances: dict[TreeNode, float] = {}
        queue: list[tuple[float, int, TreeNode]] = []
        order = count()

        def take(node: TreeNode, chance: float) -> None:
            chances[node] = chance
            tree = trees[node.request]
            if len(node.path) < tree.max_depth:
                for token, probability in tree.children(node.path)[: None if self._can_branch else 1]:
                    child = TreeNode(node.request, (*node.path, token))
                    heapq.heappush(queue, (-chance * probability, next(order), child))

        for request in trees:
            take(TreeNode(request, ()), 1.0)
        expected_tokens = float(len(trees))
        for size, seconds in enumerate(step_seconds):
            tokens_per_second = expected_tokens / (seconds + drafting_seconds)
            if size + 1 == len(step_seconds):
                min_chance = min(chances.values()) if size else 1.0
                break
            min_chance = (step_seconds[size + 1] - seconds) * tokens_per_second
            if not queue or -queue[0][0] <= min_chance:
                break
            negated_chance, _, node = heapq.heappop(queue)
            take(node, -negated_chance)
            expected_tokens -= negated_chance
        return _Selection(chances, tokens_per_second, min_chance)

    def _plan_pass(self, trees: Mapping[Request, _GrowingTree], selection: _Selection) -> _ProposerPass:
        """Returns the best nodes that the proposer has not been asked about, and what asking would gain."""
        reliability = min(1, self._proposer_calibration.reliability)
        gains: dict[TreeNode, float] = {}
        is_first_round = not any(tree.proposed for tree in trees.values())
        # These requests' nodes must wait for an ancestor. A root that missed the first round is never asked about.
        waiting = set() if is_first_round else {request for request, tree in trees.items() if not tree.proposed}
        for node, chance in selection.chances.items():
            tree = trees[node.request]
            if node.path in tree.proposed or len(node.path) >= tree.max_depth or node.request in waiting:
                continue
            if not node.path or not self._can_branch:
                waiting.add(node.request)
            elif chance * reliability * _BEST_CHILD_CHANCE <= selection.min_chance:
                continue
            gains[node] = max(0, chance * reliability * _DESCENDANT_TOKENS - selection.min_chance)
            if len(gains) == MAX_PROPOSED_NODES:
                break
        gain_seconds = sum(gains.values()) / selection.tokens_per_second - self._proposal_seconds
        return _ProposerPass(list(gains), gain_seconds)

    def _time_proposal(self, seconds: float) -> None:
        if mean := self._proposal_seconds:
            self._proposal_seconds += (min(seconds, _MAX_SLOWDOWN * mean) - mean) / _PROPOSAL_TIMING_WINDOW
        else:
            self._proposal_seconds = seconds


def _blend(*, looked_up: Candidates, proposed: Candidates) -> dict[int, float]:
    """Returns the chances of both sources' candidates. Lookup has what the proposer leaves, and a share of the rest."""
    lookup_scale = 1 - (1 - _LOOKUP_WEIGHT) * sum(proposed.values())
    proposer_scale = 1 - _LOOKUP_WEIGHT * sum(looked_up.values())
    chances = {token: chance * proposer_scale for token, chance in proposed.items()}
    for token, chance in looked_up.items():
        chances[token] = chances.get(token, 0) + chance * lookup_scale
    return chances
