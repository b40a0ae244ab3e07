"""Continuous batching: each step schedules a batch from all running requests, runs it, and samples their tokens.

A request is admitted once its prompt and one more page fit the KV cache. If the answers then outgrow the cache, the
youngest is preempted: it gives its pages back, waits, and is computed again. Each token keeps its phase, prefill or
decode, so the result has the same bits.

No request's error ends another. When a batch fails, its requests are computed again one at a time, and only one that
fails alone ends, with the error in `Request.error`. Weights that cannot be read end all the requests in their batch.

With a prompt cache, a request also looks on disk when it is admitted, and its prompt is saved as it is computed.

A prompt that is scored needs logits for each token, so it advances by as many tokens as there is memory for rows.

A prompt with a mask is never split, since its tokens see later ones. It shares a batch only with others of its kind.

A runner that spans machines keeps several batches in flight, so answers and prompts are spread over that many.

With speculative decoding, a request's tree of draft tokens follows its last token in the batch. A draft token is
accepted only if it is the token that is sampled from its parent's logits. The sequence keeps only the tree's likeliest
branch, and state that cannot be truncated keeps none. The next batch computes the other accepted tokens again.
"""

import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tightfit.errors import CheckpointError
from tightfit.ops import PAGE_TOKENS
from tightfit.runtime.batch import Batch, IOCounters, PendingResult, Runner, Segment
from tightfit.runtime.block_manager import BlockManager, CachedPrefix
from tightfit.runtime.masked_prompt import MAX_OUTPUT_ROWS, masked_batch
from tightfit.runtime.prompt_cache.cache import PromptCache
from tightfit.runtime.request import Request
from tightfit.runtime.speculation.draft_tree import NO_DRAFT, TokenPath, TreeLayout, shared_depth
from tightfit.runtime.speculation.speculator import MAX_DRAFT_DEPTH, Draft, Speculator

_MIN_SHARED_TOKENS = 64
"""A shorter common prefix is worth neither waiting for nor a snapshot."""

Drafts = Mapping[Request, Draft]


@dataclass
class _ScheduledBatch:
    """A batch, and each request's part in it."""

    batch: Batch
    token_counts: dict[Request, int]
    """Without draft tokens. A request that is retired while the batch is in flight is taken out."""
    logit_rows: dict[Request, int]
    """Each request's first row in the batch's logits, after any that score its prompt.

    This keeps every request that was sent.
    """
    drafts: Drafts
    only_decodes: bool
    submitted_at: float


class Scheduler:
    """Decides which tokens of which requests run in each step. It serves one caller at a time."""

    def __init__(
        self,
        runner: Runner,
        step_tokens: int | None = None,
        speculator: Speculator | None = None,
        prompt_cache: PromptCache | None = None,
    ) -> None:
        """`step_tokens` bounds a batch, and so how long running answers wait for someone's prompt."""
        self._runner = runner
        self._capacity = runner.capacity
        self._speculator = speculator
        self._prompt_cache = prompt_cache
        self.step_tokens = min(runner.chunk_tokens, step_tokens or runner.chunk_tokens)
        """The most tokens in a batch, unless one prompt that cannot be split has more."""
        self.extra_logit_rows = 0
        """The rows of logits that the caller has memory for, beside the plan's one for each running request."""
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        """The oldest first."""
        self.block_manager = BlockManager(runner)
        self.preemptions = 0
        self._in_flight: deque[tuple[_ScheduledBatch, PendingResult]] = deque()
        self._counted_io = IOCounters()
        self._interrupted = False

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def step(self) -> bool:
        """Finishes one batch: a token for each answer, and what fits of the prompts. Returns whether there was one."""
        began = time.perf_counter()
        if self._interrupted:
            self._recover_from_interrupt()
        self._interrupted = True

        self._retire_finished()
        self._preempt_until_all_fit()
        self._admit_waiting()

        token_counts: dict[Request, int] = {}
        worked = True
        try:
            while len(self._in_flight) < self._runner.pipeline_depth and (token_counts := self._schedule()):
                scheduled = self._prepare_batch(token_counts)
                self._in_flight.append((scheduled, self._runner.submit(scheduled.batch)))
            worked = bool(self._in_flight)
            if worked:
                self._finish_oldest_batch(step_began=began)
        except Exception as error:
            suspects = set(token_counts).union(*(scheduled.logit_rows for scheduled, _ in self._in_flight))
            if not suspects:
                raise
            self._isolate_failure(suspects, error)

        self._retire_finished()
        self._interrupted = False
        return worked

    def drain(self) -> list[Request]:
        """Frees every sequence, and returns the unfinished requests in their order. They can be computed again."""
        if self._interrupted:
            self._recover_from_interrupt()
        requests = [request for request in (*self.running, *self.waiting) if not request.finish_reason]
        self.waiting.clear()
        self._forget_sequences()
        return requests

    # Admission and preemption

    def _retire_finished(self) -> None:
        for request in [request for request in self.running if request.finish_reason]:
            self._retire(request)

    def _retire(self, request: Request) -> None:
        """Takes a request off the running list. Its prompt goes to the prefix cache, or its pages are freed."""
        self.running.remove(request)
        for scheduled, _ in self._in_flight:
            scheduled.token_counts.pop(request, None)
        if request.use_prefix_cache and request.computed_tokens and self._capacity.can_truncate:
            self.block_manager.cache_prefix(CachedPrefix.from_request(request))
        else:
            self.block_manager.free(request.sequence)

    def _preempt_until_all_fit(self) -> None:
        """Gives each running request pages for its tokens. Paused requests make way first, and then the youngest."""
        for request in list(self.running):
            while request in self.running and not self.block_manager.ensure_capacity(
                request.sequence, len(request.tokens)
            ):
                self._preempt(max(reversed(self.running), key=lambda each: each.paused))

    def _preempt(self, request: Request) -> None:
        self.waiting.appendleft(request)
        self._retire(request)
        self.preemptions += 1

    def _admit_waiting(self) -> None:
        """Starts requests in their order of arrival. Only one that waits for something other than pages is passed."""
        self.waiting = deque(request for request in self.waiting if not request.finish_reason)
        for request in [request for request in self.waiting if not request.paused]:
            if len(self.running) == self._capacity.running:
                return
            parent, cached_tokens = self._find_longest_prefix(request)
            if self._should_wait_for_prefix(request, cached_tokens):
                continue
            sequence, cached_tokens = self._allocate(request, parent, cached_tokens)
            if sequence is None:
                if request.sequence >= 0 and self.running and all(each.paused for each in self.running):
                    self._preempt(self.running[-1])  # they may be waiting for this one to end, and give up its grammar
                    self._admit_waiting()
                return
            if request.sequence < 0:  # and not after a preemption
                request.cached_tokens = cached_tokens
            request.sequence = sequence
            request.computed_tokens = request.scheduled_tokens = cached_tokens
            self.running.append(request)
            self.waiting.remove(request)

    def _allocate(self, request: Request, parent: int | None, cached_tokens: int) -> tuple[int | None, int]:
        """Returns a sequence for a request, or None if none fits, and how many tokens it has already.

        They are the `cached_tokens` of `parent`, unless the prompt cache has more.
        """
        tokens = min(len(request.tokens) + PAGE_TOKENS, request.prompt_tokens + request.max_tokens)
        max_stored_tokens = request.reusable_tokens
        while self._prompt_cache and request.use_prefix_cache:
            stored_tokens = self._prompt_cache.find(
                request, computed_tokens=cached_tokens, max_tokens=max_stored_tokens
            )
            if not stored_tokens:
                break
            start = cached_tokens - cached_tokens % PAGE_TOKENS if self._capacity.can_truncate else 0
            sequence = self.block_manager.allocate(tokens, parent if start else None, start)
            if sequence is None or self._prompt_cache.restore(request, sequence, start=start, length=stored_tokens):
                return sequence, stored_tokens
            self.block_manager.free(sequence)
            max_stored_tokens = stored_tokens - 1
            parent, cached_tokens = self._find_longest_prefix(request)  # the attempt may have evicted the last one
        return self.block_manager.allocate(tokens, parent, cached_tokens), cached_tokens

    def _find_longest_prefix(self, request: Request) -> tuple[int | None, int]:
        """Returns the sequence that a request can start from, and how many of its tokens it can use."""
        if not request.use_prefix_cache:
            return None, 0
        own = CachedPrefix.from_request(request)
        running = [CachedPrefix.from_request(each) for each in self.running if each.use_prefix_cache]
        parent = None
        usable_tokens = longest_common = 0
        for prefix in (*self.block_manager.prefix_cache.candidates(own), *running):
            common = min(prefix.shareable_tokens(own), prefix.length, request.reusable_tokens)
            longest_common = max(longest_common, common)
            is_whole_snapshot = common == prefix.length and prefix.sequence in self.block_manager.prefix_cache
            if (self._capacity.can_truncate or is_whole_snapshot) and common > usable_tokens:
                parent = prefix.sequence
                usable_tokens = common
        if longest_common >= usable_tokens + _MIN_SHARED_TOKENS:
            request.snapshot_lengths.add(longest_common)  # where two prompts have diverged, a third may
        return parent, usable_tokens

    def _should_wait_for_prefix(self, request: Request, cached_tokens: int) -> bool:
        """Whether a running request is about to compute much more of this one's prompt than is cached."""
        if not request.use_prefix_cache:
            return False
        for other in self.running:
            if other.use_prefix_cache and other.computed_tokens < other.prompt_tokens:
                common = min(
                    CachedPrefix.from_request(other).shareable_tokens(CachedPrefix.from_request(request)),
                    request.reusable_tokens,
                )
                if common > other.computed_tokens and common >= cached_tokens + _MIN_SHARED_TOKENS:
                    other.snapshot_lengths.add(common)
                    return True
        return False

    # Scheduling a batch

    def _schedule(self) -> dict[Request, int]:
        """Returns how many tokens of each request the next batch takes. Long prompts are prefilled in chunks."""
        depth = self._runner.pipeline_depth
        max_requests = -(-len(self.running) // depth)
        token_budget = self.step_tokens
        token_counts: dict[Request, int] = {}
        ready = self._ready_requests()[:max_requests]
        if masked := [request for request in ready if request.masked_prompt]:
            return self._schedule_whole(masked)
        spare_rows = min(self._capacity.running + self.extra_logit_rows, self._runner.max_logits) - len(ready)
        for request in ready:
            needs_own_batch = request.logits_out is not None
            if not token_budget or (needs_own_batch and token_counts):
                continue
            chunk = max(PAGE_TOKENS, -(-len(request.tokens) // depth))
            if needs_own_batch:
                chunk = min(chunk, self._runner.max_logits)
            is_scoring = bool(request.positions_to_score(request.scheduled_tokens, len(request.tokens)))
            if is_scoring:
                chunk = min(chunk, 1 + max(0, spare_rows))
            ends = [*self._snapshot_lengths(request), len(request.tokens)]
            if self._prompt_cache:
                ends += self._prompt_cache.snapshot_lengths(request)
            next_end = min(end for end in ends if end > request.scheduled_tokens)
            token_counts[request] = min(token_budget, chunk, next_end - request.scheduled_tokens)
            token_budget = 0 if needs_own_batch else token_budget - token_counts[request]
            if is_scoring:
                spare_rows -= token_counts[request] - 1
        return token_counts

    def _schedule_whole(self, requests: Sequence[Request]) -> dict[Request, int]:
        """Takes the oldest prompt, however long it is, and as many of the next as fit in a batch with it."""
        token_counts: dict[Request, int] = {}
        tokens = 0
        output_rows = 0
        for request in sorted(requests, key=self.running.index):
            assert request.masked_prompt
            tokens += request.prompt_tokens
            output_rows += len(request.masked_prompt.output_rows)
            if token_counts and (tokens > self._runner.chunk_tokens or output_rows > MAX_OUTPUT_ROWS):
                break
            token_counts[request] = request.prompt_tokens
        return token_counts

    def _ready_requests(self) -> list[Request]:
        """Returns the requests that can run now: answers and short prompts first, then long prompts in their order."""
        ready = [request for request in self.running if self._can_run(request)]
        ready.sort(key=lambda request: min(request.remaining_tokens, self.step_tokens // 2))
        if isolated := [request for request in ready if request.isolated]:
            return [] if self._in_flight else isolated[:1]
        if any(request.isolated for scheduled, _ in self._in_flight for request in scheduled.token_counts):
            return []
        return ready

    def _can_run(self, request: Request) -> bool:
        in_flight = request.computed_tokens < request.scheduled_tokens
        awaits_snapshot = in_flight and request.scheduled_tokens in self._snapshot_lengths(request)
        return request.scheduled_tokens < len(request.tokens) and not request.paused and not awaits_snapshot

    def _snapshot_lengths(self, request: Request) -> set[int]:
        """Returns where to copy a request's state. A cache that can be truncated needs no copies."""
        if self._capacity.can_truncate or self._capacity.sequences == 1:
            return set()
        return request.snapshot_lengths

    def _prepare_batch(self, token_counts: dict[Request, int]) -> _ScheduledBatch:
        only_decodes = all(
            request.scheduled_tokens >= request.prompt_tokens and count == request.remaining_tokens
            for request, count in token_counts.items()
        )
        drafts = self._propose_drafts(token_counts) if only_decodes else {}
        batch, logit_rows = _build_batch(token_counts, drafts)
        if not self._capacity.can_truncate and any(draft.layout for draft in drafts.values()):
            batch.tentative = [count for request in token_counts for count in _layout(drafts, request).tentative()]
        if self._speculator and self._speculator.watch:
            self._speculator.watch(batch, list(token_counts), self.running)
        for request, count in token_counts.items():
            request.scheduled_tokens += count
        return _ScheduledBatch(
            batch, dict(token_counts), logit_rows, drafts, only_decodes=only_decodes, submitted_at=time.perf_counter()
        )

    def _propose_drafts(self, token_counts: dict[Request, int]) -> Drafts:
        if not self._speculator:
            return {}
        tokens = sum(token_counts.values())
        logit_rows = min(self._capacity.running + self._speculator.logit_rows, self._runner.max_logits)
        max_total = min(self.step_tokens - tokens, logit_rows - len(token_counts))
        max_depths = {request: self._max_draft_depth(request, max_total) for request in token_counts if request.sampler}
        return self._speculator.propose_drafts(max_depths, tokens, max_total)

    def _max_draft_depth(self, request: Request, max_total: int) -> int:
        """Returns how far a request's draft may reach. It may start a new page only if that can be taken back."""
        length = len(request.tokens)
        depth = min(MAX_DRAFT_DEPTH, max_total, request.max_tokens - request.generated_tokens - 1)
        if self._capacity.can_truncate and self.block_manager.ensure_capacity(request.sequence, length + depth):
            return depth
        return min(depth, -length % PAGE_TOKENS)

    # Processing a batch's output

    def _finish_oldest_batch(self, *, step_began: float) -> None:
        scheduled, pending = self._in_flight[0]
        generated_before = {request: request.generated_tokens for request in self.running if not request.paused}
        self._process_output(scheduled, pending.result().logits)
        self._in_flight.popleft()

        seconds = time.perf_counter() - step_began
        for request, before in generated_before.items():
            if before:
                request.metrics.decode_seconds += seconds
                request.metrics.decoded_tokens += request.generated_tokens - before + (request.finish_reason == "stop")
            else:
                request.metrics.prefill_seconds += seconds
        total_io = self._runner.io_counters()
        step_io = total_io.plus(self._counted_io, -1)
        self._counted_io = total_io
        for request in scheduled.token_counts:
            request.metrics.io = request.metrics.io.plus(step_io)

    def _process_output(self, scheduled: _ScheduledBatch, logits: NDArray[np.float32] | None) -> None:
        if self._speculator and scheduled.only_decodes:
            self._speculator.step_times.add(len(scheduled.batch.decode), time.perf_counter() - scheduled.submitted_at)
        for request, count in scheduled.token_counts.items():
            has_prompt_tokens = request.computed_tokens < request.prompt_tokens
            if logits is not None:
                _score_prompt(request, count, logits[: scheduled.logit_rows[request]])
            request.computed_tokens += count
            if self._prompt_cache and has_prompt_tokens:
                self._prompt_cache.save(request)
            layout = _layout(scheduled.drafts, request)
            may_have_new_page = count > 1 or layout or request.computed_tokens % PAGE_TOKENS == 1
            if (may_have_new_page or not request.kv_usage.bytes) and not request.masked_prompt:
                request.kv_usage = self._runner.usage(request.sequence)
            self._snapshot_if_due(request)
            own_logits = None if logits is None else logits[scheduled.logit_rows[request] :]
            length = len(request.tokens)
            if not request.remaining_tokens:
                _append_next_token(request, own_logits)
            if layout and own_logits is not None:
                self._verify_draft(request, layout, own_logits[1:])
            if self._speculator and request in scheduled.drafts:
                self._speculator.record_sampled(scheduled.drafts[request], request.tokens[length:])

    def _snapshot_if_due(self, request: Request) -> None:
        length = request.computed_tokens
        if length == request.scheduled_tokens and length in self._snapshot_lengths(request):
            copy = self.block_manager.allocate(length, request.sequence, length)
            if copy is not None:
                self.block_manager.cache_prefix(CachedPrefix.from_request(request)._replace(sequence=copy))

    def _verify_draft(self, request: Request, layout: TreeLayout, logits: NDArray[np.float32]) -> None:
        """Follows the sampled tokens down a tree, for as long as it has them. `logits` has a row for each node."""
        accepted: TokenPath = ()
        while not request.finish_reason and (path := (*accepted, request.tokens[-1])) in layout.rows:
            _append_next_token(request, logits[layout.rows[path] :])
            accepted = path
        request.drafted_tokens += len(layout)
        request.accepted_tokens += len(accepted)
        if self._capacity.can_truncate:
            request.computed_tokens += shared_depth(accepted, layout.last_path)
            request.scheduled_tokens = request.computed_tokens
            self._runner.truncate(request.sequence, request.computed_tokens)

    # Failures

    def _isolate_failure(self, suspects: set[Request], error: Exception) -> None:
        """Handles the failure of the batches that `suspects` were in. Every request that goes on is computed again."""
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

    def _recover_from_interrupt(self) -> None:
        """Ends the running requests after a step that was interrupted, perhaps between two changes to one of them."""
        for request in self.running:
            request.cancel()
        self._forget_sequences()

    def _forget_sequences(self) -> None:
        """Frees all sequences. After a step that raised, none of them can be trusted."""
        self.running = []
        self._in_flight.clear()
        self.block_manager.clear()


def _layout(drafts: Drafts, request: Request) -> TreeLayout:
    return drafts[request].layout if request in drafts else NO_DRAFT


def _score_prompt(request: Request, count: int, logits: NDArray[np.float32]) -> None:
    """Scores what a request's next `count` tokens predict of its prompt. Their rows are the last of `logits`."""
    positions = request.positions_to_score(request.computed_tokens, request.computed_tokens + count)
    for position, row in zip(positions, logits[len(logits) - len(positions) :], strict=True):
        assert request.score_token
        request.score_token(row, request.tokens[position + 1])
        request.scored_tokens += 1


def _append_next_token(request: Request, logits: NDArray[np.float32] | None) -> None:
    """Samples a request's next token from the first row of `logits`, if it wants one, and sees whether it has ended."""
    request.isolated = False
    if request.select_token:
        assert logits is not None
        try:
            token = request.select_token(logits[0], request.tokens, request.prompt_tokens)
        except Exception as error:
            request.fail(error)
            return
        if token in request.stop_ids or request.finish_reason:
            request.finish_reason = request.finish_reason or "stop"
            return
        request.tokens.append(token)
    if request.generated_tokens == request.max_tokens:
        request.finish_reason = "length"


def _build_batch(token_counts: Mapping[Request, int], drafts: Drafts) -> tuple[Batch, dict[Request, int]]:
    """Returns the batch, and the row of its logits at which each request's will begin."""
    if prompts := [request.masked_prompt for request in token_counts if request.masked_prompt]:
        states = [request.states_out for request in token_counts if request.states_out is not None]
        return masked_batch(prompts, states), dict.fromkeys(token_counts, 0)

    segments: list[Segment] = []
    token_ids: list[int] = []
    is_decode: list[bool] = []
    logits_for: list[int] = []
    logits_into = None
    final_states = []
    logit_rows = {}
    for request, count in token_counts.items():
        start = request.scheduled_tokens
        end = start + count
        if request.states_out is not None:
            first_wanted = request.prompt_tokens - len(request.states_out)
            if end > first_wanted:
                row = len(token_ids) + max(0, first_wanted - start)
                final_states.append((row, request.states_out[max(0, start - first_wanted) : end - first_wanted]))

        logits_for += (len(token_ids) + position - start for position in request.positions_to_score(start, end))
        layout = _layout(drafts, request)
        token_ids += request.tokens[start:end]
        token_ids += layout.token_ids
        is_decode += (position >= request.decode_start for position in range(start, end + len(layout)))
        segments += layout.segments(Segment(request.sequence, start, count, request.system_tokens))

        logit_rows[request] = len(logits_for)
        if request.logits_out is not None:  # such a request has the batch to itself
            logits_for = list(range(count))
            logits_into = request.logits_out[start:end]
        elif request.select_token and end == len(request.tokens):
            logits_for += range(len(token_ids) - 1 - len(layout), len(token_ids))
    batch = Batch(
        segments, is_decode, token_ids, logits_for=logits_for, logits_into=logits_into, final_states=final_states
    )
    return batch, logit_rows
