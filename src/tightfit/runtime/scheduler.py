"""Turns requests into batches. One request is `generate`; several share each pass over the weights.

A request starts once its prompt and a page more fit. If the answers then outgrow the cache, the youngest gives its
pages back, waits, and is computed again. Each token keeps its phase, so no answer can tell.

No request's error ends another. When a batch fails, its requests are computed again one at a time, and only one that
fails alone ends, with the error in `Request.error`. Weights that cannot be read end all the requests in their batch.

A runner that spans machines has several batches under way, so answers and prompts are then spread over as many.

With speculation, an answer's guessed tokens follow its last one in the batch. A guess stays only if it is the token
that is chosen from the logits before it. State that cannot be rewound keeps none, and computes right ones again.
"""

import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tightfit.errors import CheckpointError
from tightfit.ops import PAGE_TOKENS
from tightfit.runtime.batch import Batch, PendingResult, Runner, Segment
from tightfit.runtime.block_manager import BlockManager, CachedPrefix
from tightfit.runtime.request import Request
from tightfit.runtime.speculation.speculator import MAX_DRAFT_TOKENS, DraftToken, Speculator

_WORTH_WAITING = 64  # tokens of a prompt that another request is about to compute

Shares = list[tuple[Request, int]]
"""The tokens that each request has in a batch."""
Drafts = Mapping[Request, Sequence[DraftToken]]


class _Flight(NamedTuple):
    """A batch that is under way."""

    pending: PendingResult
    shares: dict[Request, tuple[int, int]]
    """With the row of its logits, if it has one. A request that stops is taken out."""
    requests: Sequence[Request]
    """All that were sent in it."""
    drafts: Drafts
    began: float | None
    """When it was sent, if speculation is to learn from its time."""


class Scheduler:
    """For one caller at a time."""

    def __init__(self, runner: Runner, step_tokens: int | None = None, speculation: Speculator | None = None) -> None:
        """`step_tokens` bounds a batch, and so how long the answers wait for someone's prompt."""
        self._runner, self._capacity, self._speculation = runner, runner.capacity, speculation
        self._step_tokens = min(runner.chunk_tokens, step_tokens or runner.chunk_tokens)
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        """The oldest first."""
        self.block_manager = BlockManager(runner)
        self.preemptions = 0
        self._flying: deque[_Flight] = deque()
        self._interrupted = False

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def step(self) -> bool:
        """Finishes one batch, if there is anything to run: a token for each answer, and what fits of the prompts."""
        if self._interrupted:
            self._recover()
        self._interrupted = True
        self._retire()
        self._make_room()
        self._admit()
        worked = self._run_batches()
        self._retire()
        self._interrupted = False
        return worked

    def _run_batches(self) -> bool:
        """Submits batches until the runner is full, and finishes the oldest. Returns whether there was one."""
        shares: Shares = []
        try:
            while len(self._flying) < self._runner.pipeline_depth and (shares := self._share_out()):
                self._send(shares)
            if not self._flying:
                return False
            self._land(self._flying[0])
            self._flying.popleft()
        except Exception as error:
            suspects = {request for request, _ in shares}.union(*(flight.requests for flight in self._flying))
            if not suspects:
                raise
            self._isolate(suspects, error)
        return True

    def _isolate(self, suspects: set[Request], error: Exception) -> None:
        """Handles the failure of the batches that `suspects` were in. Whoever goes on is computed again."""
        for request in suspects:
            if request.finish_reason:
                continue
            # No request causes a CheckpointError, and each retry could wait out the same outage again.
            if len(suspects) == 1 or isinstance(error, CheckpointError):
                request.fail(error)
            else:
                request.isolated = True
        self.waiting.extendleft(reversed(self.running))
        self._forget_sequences()

    def _recover(self) -> None:
        """Ends the running requests after a step that was interrupted, perhaps between two changes to one of them."""
        for request in self.running:
            request.finish_reason = request.finish_reason or "cancelled"
        self._forget_sequences()

    def _forget_sequences(self) -> None:
        """A step that raised, wherever it did, leaves no sequence that can be trusted."""
        self.running = []
        self._flying.clear()
        self.block_manager.clear()

    def _retire(self) -> None:
        for request in [request for request in self.running if request.finish_reason]:
            self._stop(request)

    def _stop(self, request: Request) -> None:
        self.running.remove(request)
        for flight in self._flying:
            flight.shares.pop(request, None)
        if request.use_prefix_cache and request.computed_tokens and self._capacity.can_truncate:
            self.block_manager.keep(CachedPrefix.of(request))
        else:
            self.block_manager.free(request.sequence)

    def _make_room(self) -> None:
        for request in list(self.running):
            while request in self.running and not self.block_manager.grow(request.sequence, len(request.tokens)):
                youngest = max(reversed(self.running), key=lambda each: each.paused)
                self.waiting.appendleft(youngest)
                self._stop(youngest)
                self.preemptions += 1

    def _admit(self) -> None:
        """In order of arrival, but for those that wait for something other than room."""
        self.waiting = deque(request for request in self.waiting if not request.finish_reason)
        for request in [request for request in self.waiting if not request.paused]:
            if len(self.running) == self._capacity.running:
                return
            parent, length = self._longest_prefix(request)
            if self._follows_another(request, length):
                continue
            room = min(len(request.tokens) + PAGE_TOKENS, request.prompt_tokens + request.max_tokens)
            if (sequence := self.block_manager.open(room, parent, length)) is None:
                return
            request.cached_tokens = length if request.sequence < 0 else request.cached_tokens
            request.sequence, request.computed_tokens, request.scheduled_tokens = sequence, length, length
            self.running.append(request)
            self.waiting.remove(request)

    def _longest_prefix(self, request: Request) -> tuple[int | None, int]:
        """The sequence to start from, and its tokens that are of use."""
        if not request.use_prefix_cache:
            return None, 0
        own, parent, length, longest = CachedPrefix.of(request), None, 0, 0
        running = [CachedPrefix.of(each) for each in self.running if each.use_prefix_cache]
        for prefix in (*self.block_manager.kept.values(), *running):
            common = min(prefix.shared_with(own), prefix.length, request.reusable_tokens)
            longest = max(longest, common)
            usable = self._capacity.can_truncate or (
                common == prefix.length and prefix.sequence in self.block_manager.kept
            )
            if usable and common > length:
                parent, length = prefix.sequence, common
        if longest >= length + _WORTH_WAITING:
            request.snapshot_lengths.add(longest)  # where two have parted, a third may
        return parent, length

    def _follows_another(self, request: Request, length: int) -> bool:
        """Whether a running request is about to compute much more of this one's prompt."""
        for other in self.running:
            if request.use_prefix_cache and other.use_prefix_cache and other.computed_tokens < other.prompt_tokens:
                common = min(CachedPrefix.of(other).shared_with(CachedPrefix.of(request)), request.reusable_tokens)
                if common > other.computed_tokens and common >= length + _WORTH_WAITING:
                    other.snapshot_lengths.add(common)
                    return True
        return False

    def _share_out(self) -> Shares:
        """Answers and short prompts come first, and long prompts in their order."""
        shares: Shares = []
        room, depth = self._step_tokens, self._runner.pipeline_depth
        ready = sorted(
            filter(self._can_go_on, self.running), key=lambda each: min(each.remaining_tokens, self._step_tokens // 2)
        )
        if isolated := [request for request in ready if request.isolated]:
            ready = [] if self._flying else isolated[:1]
        elif any(request.isolated for flight in self._flying for request in flight.shares):
            ready = []
        for request in ready[: -(-len(self.running) // depth)]:
            if room and (request.logits_out is None or not shares):
                ends = (
                    end - request.scheduled_tokens
                    for end in (*self._marks(request), len(request.tokens))
                    if end > request.scheduled_tokens
                )
                most = max(PAGE_TOKENS, -(-len(request.tokens) // depth))
                most = most if request.logits_out is None else min(most, self._runner.max_logits)
                shares.append((request, min(room, most, *ends)))
                room = room - shares[-1][1] if request.logits_out is None else 0
        return shares

    def _can_go_on(self, request: Request) -> bool:
        """At a mark it waits for its state to be copied."""
        at_mark = request.computed_tokens < request.scheduled_tokens and request.scheduled_tokens in self._marks(
            request
        )
        return request.scheduled_tokens < len(request.tokens) and not request.paused and not at_mark

    def _marks(self, request: Request) -> set[int]:
        return set() if self._capacity.can_truncate or self._capacity.sequences == 1 else request.snapshot_lengths

    def _send(self, shares: Shares) -> None:
        answering = all(
            request.scheduled_tokens >= request.prompt_tokens and count == request.remaining_tokens
            for request, count in shares
        )
        drafts = self._draft(shares) if answering else {}
        batch, rows = _batch(shares, drafts)
        if not self._capacity.can_truncate and any(drafts.values()):
            batch.tentative = [len(drafts.get(request, ())) for request, _ in shares]
        began = time.perf_counter() if drafts else None
        requests = [request for request, _ in shares]
        self._flying.append(flight := _Flight(self._runner.submit(batch), {}, requests, drafts, began))
        for (request, count), row in zip(shares, rows, strict=True):
            request.scheduled_tokens += count
            flight.shares[request] = count, row

    def _draft(self, shares: Shares) -> Drafts:
        if not self._speculation:
            return {}
        tokens = sum(count for _, count in shares)
        most = min(MAX_DRAFT_TOKENS, self._step_tokens - tokens, self._runner.max_logits - len(shares))
        rooms = {request: self._room_to_guess(request, most) for request, _ in shares if request.sampler}
        return self._speculation.draft(rooms, tokens, most)

    def _room_to_guess(self, request: Request, most: int) -> int:
        length = len(request.tokens)
        room = min(most, request.prompt_tokens + request.max_tokens - length - 1)
        beyond_page = self._capacity.can_truncate and self.block_manager.grow(request.sequence, length + room)
        return room if beyond_page else min(room, -length % PAGE_TOKENS)

    def _land(self, flight: _Flight) -> None:
        logits = flight.pending.result().logits
        if self._speculation and flight.began and flight.shares:
            tokens = sum(count + len(flight.drafts.get(each, ())) for each, (count, _) in flight.shares.items())
            self._speculation.times.add(tokens, time.perf_counter() - flight.began)
        for request, (count, row) in flight.shares.items():
            request.computed_tokens += count
            draft = flight.drafts.get(request, ())
            if (
                count > 1 or draft or request.computed_tokens % PAGE_TOKENS == 1 or not request.kv_usage.bytes
            ):  # a new page?
                request.kv_usage = self._runner.usage(request.sequence)
            if request.computed_tokens == request.scheduled_tokens and request.computed_tokens in self._marks(request):
                copy = self.block_manager.open(request.computed_tokens, request.sequence, request.computed_tokens)
                if copy is not None:
                    self.block_manager.keep(CachedPrefix.of(request)._replace(sequence=copy))
            if not request.remaining_tokens:
                _advance(request, None if logits is None else logits[row : row + 1])
            if draft and logits is not None:
                self._check(request, draft, logits[row + 1 :])

    def _check(self, request: Request, draft: Sequence[DraftToken], logits: NDArray[np.float32]) -> None:
        """The token in the first guess's place has been chosen. `logits` are those that follow each guess."""
        accepted = 0
        while accepted < len(draft) and not request.finish_reason and request.tokens[-1] == draft[accepted].token:
            _advance(request, logits[accepted:])
            accepted += 1
        request.drafted_tokens, request.accepted_tokens = (
            request.drafted_tokens + len(draft),
            request.accepted_tokens + accepted,
        )
        if self._speculation and not request.finish_reason:
            self._speculation.score(draft, accepted)
        if self._capacity.can_truncate:
            request.computed_tokens = request.scheduled_tokens = request.computed_tokens + accepted
            self._runner.truncate(request.sequence, request.computed_tokens)


def _advance(request: Request, logits: NDArray[np.float32] | None) -> None:
    """Chooses its next token from the first row, if it wants one, and sees whether it has ended."""
    request.isolated = False
    if request.choose:
        assert logits is not None
        try:
            token = request.choose(logits[0], request.tokens, request.prompt_tokens)
        except Exception as error:
            request.fail(error)
            return
        if token in request.stop_ids or request.finish_reason:
            request.finish_reason = request.finish_reason or "stop"
            return
        request.tokens.append(token)
    if len(request.tokens) == request.prompt_tokens + request.max_tokens:
        request.finish_reason = "length"


def _batch(shares: Shares, drafts: Drafts) -> tuple[Batch, list[int]]:
    """With where each request's logits will be."""
    ids: list[int] = []
    decode: list[bool] = []
    wanted: list[int] = []
    into, finals, rows, segments = None, [], [], []
    for request, count in shares:
        start, end = request.scheduled_tokens, request.scheduled_tokens + count
        rows.append(len(wanted))
        if request.states_out is not None and end > (first := request.prompt_tokens - len(request.states_out)):
            finals.append((len(ids) + max(0, first - start), request.states_out[max(0, start - first) : end - first]))
        guessed = [guess.token for guess in drafts.get(request, ())]
        ids += (*request.tokens[start:end], *guessed)
        decode += (position >= request.decode_start for position in range(start, end + len(guessed)))
        segments.append(Segment(request.sequence, start, count + len(guessed), request.system_tokens))
        if request.logits_out is not None:  # such a request has the batch to itself
            wanted, into = list(range(count)), request.logits_out[start:end]
        elif request.choose and end == len(request.tokens):
            wanted += range(len(ids) - 1 - len(guessed), len(ids))
    return Batch(segments, decode, ids, logits_for=wanted, logits_into=into, final_states=finals), rows
