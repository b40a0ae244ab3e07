"""Follows each task's prompts through the layers, and estimates the time that they still need."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import NamedTuple

from tightfit.kv.eviction import KVLimit
from tightfit.memory.layer_needs import BlockNeeds, ModelNeeds
from tightfit.ops import PAGE_TOKENS
from tightfit.runtime.request import Request

_SLOW_SECONDS = 2.0


class PromptProgress(NamedTuple):
    """How far a task's prompts have got, added up."""

    total_tokens: int
    cached_tokens: int
    processed_tokens: int
    """With the cached tokens. A chunk that has passed half of the layers counts for half of its tokens."""
    seconds: float
    """Since the first chunk began."""
    seconds_left: float | None
    """None until there is a speed to estimate it from."""

    @property
    def is_slow(self) -> bool:
        """Whether the prompt is unfinished, and has taken long enough for a person to want to see its progress."""
        return self.processed_tokens < self.total_tokens and self.seconds >= _SLOW_SECONDS

    def describe(self) -> str:
        """Returns a phrase such as `1,500 of 6,000 tokens (640 cached), 0:01:12 left`."""
        text = f"{self.processed_tokens:,} of {self.total_tokens:,} tokens"
        if self.cached_tokens:
            text += f" ({self.cached_tokens:,} cached)"
        if self.seconds_left is not None:
            text += f", {timedelta(seconds=max(1, round(self.seconds_left)))} left"
        return text


class PrefillCost:
    """Counts a prompt's multiply-adds. The weights cost the same for each token, and attention grows with position."""

    def __init__(self, needs: ModelNeeds, kv_limit: KVLimit | None) -> None:
        self._per_token = sum(map(_active_weights, needs.layers))
        self._per_key_by_window = Counter[int]()  # a window of 0 is the whole sequence
        limit_tokens = kv_limit.pages * PAGE_TOKENS if kv_limit else 0
        for heads in needs.heads:
            window = min(filter(None, (heads.window, limit_tokens)), default=0)
            self._per_key_by_window[window] += 2 * heads.queries * heads.dim  # for the scores, and for the values

    def between(self, start: int, end: int) -> float:
        """Returns the cost of the tokens from position `start` up to `end`."""
        attention = sum(
            per_key * (_attended_keys(end, window) - _attended_keys(start, window))
            for window, per_key in self._per_key_by_window.items()
        )
        return (end - start) * self._per_token + attention


class PromptMeter:
    """Measures one task's prompts. The engine's thread updates it, and any thread may read `progress`."""

    def __init__(self, requests: Sequence[Request]) -> None:
        """`requests` has one request for each prompt."""
        self.progress: PromptProgress | None = None
        """None until the first chunk has begun."""
        self._requests = requests
        self._started_at: float | None = None

    @property
    def is_complete(self) -> bool:
        return self.progress is not None and self.progress.processed_tokens == self.progress.total_tokens

    def update(self, cost: PrefillCost, *, layers_share: float, step_began: float) -> None:
        """Takes a new reading. The chunks that are in flight have passed `layers_share` of the layers."""
        requests = self._requests
        if self._started_at is None:
            if all(request.scheduled_tokens == request.cached_tokens for request in requests):
                return
            self._started_at = step_began

        processed_tokens = 0
        cost_done = cost_left = 0.0
        for request in requests:
            start = _visible_position(request, request.computed_tokens)
            end = _visible_position(request, request.scheduled_tokens)
            chunk_cost_done = layers_share * cost.between(start, end)
            processed_tokens += start + int(layers_share * (end - start))
            cost_done += cost.between(request.cached_tokens, start) + chunk_cost_done
            cost_left += cost.between(start, request.prompt_tokens) - chunk_cost_done

        if self.progress and processed_tokens < self.progress.processed_tokens:
            return  # it was preempted, and has yet to catch up
        seconds = time.monotonic() - self._started_at
        self.progress = PromptProgress(
            total_tokens=sum(request.prompt_tokens for request in requests),
            cached_tokens=sum(request.cached_tokens for request in requests),
            processed_tokens=processed_tokens,
            seconds=seconds,
            seconds_left=seconds * cost_left / cost_done if cost_done else None,
        )


class PrefillTracker:
    """Updates an engine's meters after each layer and each step. A cluster reports no layers, so only steps count."""

    def __init__(self, needs: ModelNeeds, kv_limit: KVLimit | None) -> None:
        self._cost = PrefillCost(needs, kv_limit)
        self._layers = len(needs.layers)
        self._meters: list[PromptMeter] = []
        self._layers_done = 0
        self._step_began = 0.0

    @contextmanager
    def measuring(self, meters: Sequence[PromptMeter]) -> Iterator[None]:
        """Updates `meters` while the block runs one step."""
        self._meters = [meter for meter in meters if not meter.is_complete]
        self._layers_done = 0
        self._step_began = time.monotonic()
        try:
            yield
            self._update(layers_share=0.0)
        finally:
            self._meters = []

    def on_layer_done(self, tokens: int) -> None:
        self._layers_done += 1
        self._update(layers_share=min(1.0, self._layers_done / self._layers))

    def _update(self, *, layers_share: float) -> None:
        for meter in self._meters:
            meter.update(self._cost, layers_share=layers_share, step_began=self._step_began)


def _visible_position(request: Request, position: int) -> int:
    """Rounds a position inside the prompt down to a page.

    A chunk gets what other requests leave of a batch, so its exact end would tell the length of their prompts.
    """
    if position >= request.prompt_tokens or request.generated_tokens:
        return request.prompt_tokens
    return max(request.cached_tokens, position - position % PAGE_TOKENS)


def _active_weights(layer: BlockNeeds) -> int:
    """Counts the weights of a layer that one token is multiplied by."""
    weights = sum(matrix.rows * matrix.columns for linear in layer.linears.values() for matrix in linear)
    if experts := layer.experts:
        weights += experts.top_k * 3 * experts.hidden_size * experts.intermediate_size  # gate, up and down
    return weights


def _attended_keys(tokens: int, window: int) -> float:
    """Returns how many keys a sequence's first `tokens` attend to, in all."""
    growing = min(tokens, window or tokens)
    return growing * growing / 2 + (tokens - growing) * window
