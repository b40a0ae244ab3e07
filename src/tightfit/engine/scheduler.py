"""Turns requests into batches. One request is `generate`; several share each pass over the weights.

A request starts once its prompt and a page more fit. If the answers then outgrow the cache, the youngest gives its
pages back, waits, and is computed again. Each token keeps its phase, so no answer can tell.

A runner that spans machines has several batches under way, so answers and prompts are then spread over as many.
"""

from collections import deque
from typing import NamedTuple

from tightfit.engine.batch import Batch, Pending, Runner, Segment
from tightfit.engine.request import Request
from tightfit.engine.sequences import Prefix, Sequences
from tightfit.ops import PAGE_TOKENS

_WORTH_WAITING = 64  # tokens of a prompt that another request is about to compute

Shares = list[tuple[Request, int]]
"""The tokens that each request has in a batch."""


class _Flight(NamedTuple):
    """A batch that is under way."""

    pending: Pending
    shares: dict[Request, tuple[int, int]]
    """With the row of its logits, if it has one. A request that stops is taken out."""


class Scheduler:
    """For one caller at a time."""

    def __init__(self, runner: Runner, step_tokens: int | None = None) -> None:
        """`step_tokens` bounds a batch, and so how long the answers wait for someone's prompt."""
        self._runner, self._capacity = runner, runner.capacity
        self._step_tokens = min(runner.chunk_tokens, step_tokens or runner.chunk_tokens)
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        """The oldest first."""
        self.sequences = Sequences(runner)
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
        while len(self._flying) < self._runner.depth and (shares := self._share_out()):
            self._send(shares)
        if worked := bool(self._flying):
            self._land(self._flying.popleft())
            self._retire()
        self._interrupted = False
        return worked

    def _recover(self) -> None:
        """A step that raised, wherever it did, leaves no sequence that can be trusted."""
        for request in self.running:
            request.finish_reason = request.finish_reason or "cancelled"
        self.running = []
        self._flying.clear()
        self.sequences.clear()

    def _retire(self) -> None:
        for request in [request for request in self.running if request.finish_reason]:
            self._stop(request)

    def _stop(self, request: Request) -> None:
        self.running.remove(request)
        for flight in self._flying:
            flight.shares.pop(request, None)
        if request.shares and request.computed and self._capacity.rewinds:
            self.sequences.keep(_computed(request))
        else:
            self.sequences.free(request.sequence)

    def _make_room(self) -> None:
        for request in list(self.running):
            while request in self.running and not self.sequences.grow(request.sequence, len(request.tokens)):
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
            if (sequence := self.sequences.open(room, parent, length)) is None:
                return
            request.cached = length if request.sequence < 0 else request.cached
            request.sequence, request.computed, request.sent = sequence, length, length
            self.running.append(request)
            self.waiting.remove(request)

    def _longest_prefix(self, request: Request) -> tuple[int | None, int]:
        """The sequence to start from, and its tokens that are of use."""
        if not request.shares:
            return None, 0
        prompt, parent, length, longest = request.reusable, None, 0, 0
        running = [_computed(each) for each in self.running if each.shares]
        for prefix in (*self.sequences.kept.values(), *running):
            longest = max(longest, common := prefix.common(prompt, request.system))
            usable = self._capacity.rewinds or (common == len(prefix.tokens) and prefix.sequence in self.sequences.kept)
            if usable and common > length:
                parent, length = prefix.sequence, common
        if longest >= length + _WORTH_WAITING:
            request.marks.add(longest)  # where two have parted, a third may
        return parent, length

    def _follows_another(self, request: Request, length: int) -> bool:
        """Whether a running request is about to compute much more of this one's prompt."""
        for other in self.running:
            if request.shares and other.shares and other.computed < other.prompt_tokens:
                whole = Prefix(other.sequence, other.tokens[: other.prompt_tokens], other.system)
                common = whole.common(request.reusable, request.system)
                if common > other.computed and common >= length + _WORTH_WAITING:
                    other.marks.add(common)
                    return True
        return False

    def _share_out(self) -> Shares:
        """Answers and short prompts come first, and long prompts in their order."""
        shares: Shares = []
        room, depth = self._step_tokens, self._runner.depth
        ready = sorted(filter(self._can_go_on, self.running), key=lambda each: min(each.left, self._step_tokens // 2))
        for request in ready[: -(-len(self.running) // depth)]:
            if room and (request.into is None or not shares):
                ends = (
                    end - request.sent for end in (*self._marks(request), len(request.tokens)) if end > request.sent
                )
                most = max(PAGE_TOKENS, -(-len(request.tokens) // depth))
                most = most if request.into is None else min(most, self._runner.most_logits)
                shares.append((request, min(room, most, *ends)))
                room = room - shares[-1][1] if request.into is None else 0
        return shares

    def _can_go_on(self, request: Request) -> bool:
        """At a mark it waits for its state to be copied."""
        at_mark = request.computed < request.sent and request.sent in self._marks(request)
        return request.sent < len(request.tokens) and not request.paused and not at_mark

    def _marks(self, request: Request) -> set[int]:
        return set() if self._capacity.rewinds or self._capacity.sequences == 1 else request.marks

    def _send(self, shares: Shares) -> None:
        batch, rows = _batch(shares)
        self._flying.append(flight := _Flight(self._runner.submit(batch), {}))
        for (request, count), row in zip(shares, rows, strict=True):
            request.sent += count
            flight.shares[request] = count, row

    def _land(self, flight: _Flight) -> None:
        logits = flight.pending.result().logits
        for request, (count, row) in flight.shares.items():
            request.computed += count
            if count > 1 or request.computed % PAGE_TOKENS == 1 or not request.usage.bytes:  # a page may have begun
                request.usage = self._runner.usage(request.sequence)
            if request.computed == request.sent and request.computed in self._marks(request):
                copy = self.sequences.open(request.computed, request.sequence, request.computed)
                if copy is not None:
                    self.sequences.keep(_computed(request)._replace(sequence=copy))
            if request.left:
                continue
            if request.choose:
                assert logits is not None
                token = request.choose(logits[row], request.tokens, request.prompt_tokens)
                if token in request.stop_ids or request.finish_reason:
                    request.finish_reason = request.finish_reason or "stop"
                    continue
                request.tokens.append(token)
            if len(request.tokens) == request.prompt_tokens + request.max_tokens:
                request.finish_reason = "length"


def _computed(request: Request) -> Prefix:
    return Prefix(request.sequence, request.tokens[: min(request.computed, request.prompt_tokens)], request.system)


def _batch(shares: Shares) -> tuple[Batch, list[int]]:
    """With where each request's logits will be."""
    ids: list[int] = []
    decode: list[bool] = []
    wanted: list[int] = []
    into, finals, rows = None, [], []
    for request, count in shares:
        start, end = request.sent, request.sent + count
        rows.append(len(wanted))
        if request.states is not None and end > (first := request.prompt_tokens - len(request.states)):
            finals.append((len(ids) + max(0, first - start), request.states[max(0, start - first) : end - first]))
        ids += request.tokens[start:end]
        decode += (position >= request.prompt_tokens for position in range(start, end))
        if request.into is not None:  # such a request has the batch to itself
            wanted, into = list(range(count)), request.into[start:end]
        elif request.choose and end == len(request.tokens):
            wanted.append(len(ids) - 1)
    segments = [Segment(request.sequence, request.sent, count, request.system) for request, count in shares]
    return Batch(segments, decode, ids, logits_for=wanted, logits_into=into, finals=finals), rows
