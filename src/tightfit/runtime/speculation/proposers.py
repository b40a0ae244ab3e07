"""Proposes draft tokens with a small model. A wrong draft costs time, but changes no answer."""

from array import array
from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from tightfit.ops import PAGE_TOKENS
from tightfit.runtime.batch import Batch, Segment
from tightfit.runtime.model_runner import ModelRunner
from tightfit.runtime.request import Request
from tightfit.runtime.scheduler import Scheduler
from tightfit.runtime.speculation.calibration import Candidates
from tightfit.runtime.speculation.candidates import likely_tokens
from tightfit.runtime.speculation.draft_tree import TokenPath, TreeLayout, shared_depth
from tightfit.runtime.speculation.speculator import MAX_DRAFT_DEPTH, TreeNode

_MAX_DECODED_TOKENS = 16  # so few new tokens run faster through the decode kernels than through the prefill ones


class DraftModelProposer:
    """A `Proposer` that runs a small model.

    Each tree's root is a new request to that model's own scheduler, whose prefix cache holds the text from the tree
    before. That request then pauses, and the deeper nodes are computed in its sequence.
    """

    def __init__(self, runner: ModelRunner, *, target_vocab_size: int, target_can_branch: bool) -> None:
        self.can_branch = target_can_branch and runner.can_branch
        self._runner = runner
        self._scheduler = Scheduler(runner)
        self._target_vocab_size = target_vocab_size
        self._shared_vocab_size = min(target_vocab_size, runner.decoder.vocab_size)
        # Branches must be taken back after each pass, if the draft's state cannot be truncated later.
        self._is_tentative = self.can_branch and not runner.capacity.can_truncate
        # These are by the target model's request.
        self._draft_requests: dict[Request, Request] = {}
        self._stored_paths: dict[Request, TokenPath] = {}
        self._proposals: dict[TreeNode, Candidates] = {}

    def propose(self, nodes: Sequence[TreeNode]) -> list[Candidates]:
        self._proposals.clear()
        try:
            self._run_roots([node.request for node in nodes if not node.path])
            self._run_nodes([node for node in nodes if node.path and self._can_reach(node)])
        except BaseException:  # the sequences may be anywhere
            self._scheduler.drain()
            raise
        return [self._proposals.get(node, {}) for node in nodes]

    def reset(self) -> None:
        for draft_request in self._draft_requests.values():
            draft_request.cancel()
        self._draft_requests.clear()
        self._stored_paths.clear()

    def _run_roots(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self._start_draft(request)
        while len(self._proposals) < len(requests) and self._scheduler.step():
            pass
        for request in requests:
            if error := self._draft_requests[request].error:
                request.fail(error)

    def _start_draft(self, request: Request) -> None:
        ids = self._known_ids(request.tokens)
        draft_request = Request(
            ids,
            max_tokens=min(MAX_DRAFT_DEPTH, request.max_tokens - request.generated_tokens),
            select_token=partial(self._finish_root, request),
            use_prefix_cache=True,
            snapshot_lengths={len(ids)},
            system_tokens=request.system_tokens,
            owner=request.owner,
        )
        draft_request.decode_start = max(request.prompt_tokens, len(ids) - _MAX_DECODED_TOKENS)
        self._draft_requests[request] = draft_request
        self._stored_paths[request] = ()
        self._scheduler.add(draft_request)

    def _finish_root(self, request: Request, logits: NDArray[np.float32], *_: object) -> int:
        """Takes the logits after a request's text. The token that it returns is never computed."""
        self._draft_requests[request].paused = True
        self._record(TreeNode(request, ()), logits)
        return 0

    def _can_reach(self, node: TreeNode) -> bool:
        """Returns whether a node's text is computed and has not been preempted, and its path can be taken back."""
        draft_request = self._draft_requests[node.request]
        if self._is_tentative and len(node.path) > -draft_request.prompt_tokens % PAGE_TOKENS:
            return False
        return draft_request.paused and not draft_request.finish_reason and draft_request in self._scheduler.running

    def _run_nodes(self, nodes: Sequence[TreeNode]) -> None:
        """Computes some nodes in one batch, with those of their ancestors that other branches have overwritten."""
        segments: list[Segment] = []
        token_ids: list[int] = []
        tentative: list[int] = []
        rows: dict[TreeNode, int] = {}
        for request in dict.fromkeys(node.request for node in nodes):
            stored = self._stored_paths[request]
            paths = [node.path for node in nodes if node.request is request]
            paths.sort(key=lambda path: (-min(shared_depth(stored, path), len(path) - 1), path))
            layout = TreeLayout(paths, stored=stored)
            if len(token_ids) + len(layout) > self._runner.chunk_tokens:
                continue
            draft_request = self._draft_requests[request]
            text_end = Segment(draft_request.sequence, draft_request.prompt_tokens, 0, draft_request.system_tokens)
            if layout.branches[0].start < len(stored):
                self._runner.truncate(draft_request.sequence, text_end.position + layout.branches[0].start)
            rows |= {TreeNode(request, path): len(token_ids) + layout.rows[path] for path in paths}
            segments += layout.segments(text_end)
            token_ids += layout.token_ids
            if self._is_tentative:
                tentative += layout.tentative()
            else:
                self._stored_paths[request] = layout.last_path
        if not rows:
            return
        batch = Batch(
            segments,
            decode=[True] * len(token_ids),
            token_ids=list(self._known_ids(token_ids)),
            logits_for=list(rows.values()),
            tentative=tentative,
        )
        logits = self._runner.submit(batch).logits
        assert logits is not None
        for node, row in zip(rows, logits, strict=True):
            self._record(node, row)

    def _known_ids(self, tokens: Sequence[int]) -> Sequence[int]:
        """Replaces the ids that the draft model lacks. A list of a long text's would take ten times the memory."""
        ids = array("i", tokens)
        view = np.asarray(ids)
        np.minimum(view, self._shared_vocab_size - 1, out=view)
        return ids

    def _record(self, node: TreeNode, logits: NDArray[np.float32]) -> None:
        # The sampler may name any id of the target's, as in a bias. The draft model never proposes one that it lacks.
        logits = logits[: self._shared_vocab_size]
        if missing_ids := self._target_vocab_size - self._shared_vocab_size:
            logits = np.pad(logits, (0, missing_ids), constant_values=-np.inf)
        self._proposals[node] = likely_tokens(node.request, logits, node.path)
