"""What `/metrics` tells Prometheus, and the line that the log has for each answer."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tightfit.engine.async_engine import AsyncEngine
from tightfit.engine.task import Task
from tightfit.platform import process

_SECONDS = [0.025 * 2**power for power in range(16)]
_TOTALS = {
    "prompt_tokens": "Tokens in the prompts of requests that have ended.",
    "cached_tokens": "Those of them that an earlier request had computed.",
    "generated_tokens": "Tokens in their answers.",
    "drafted_tokens": "Guesses of a draft that were checked for them.",
    "accepted_tokens": "Those that were right.",
    "preemptions": "Times that an answer gave its KV pages back and was computed again.",
    "read_bytes": "Weights read from disk.",
}

_log = logging.getLogger("tightfit")


class Metrics(Collector):
    def __init__(self, engine: AsyncEngine) -> None:
        self._engine, self._registry = engine, CollectorRegistry()
        self._registry.register(self)
        ours = {"namespace": "tightfit", "registry": self._registry}
        self._requests = Counter("requests", "Requests by how they ended.", ["outcome"], **ours)  # type: ignore[arg-type]
        self._first, self._whole = (
            Histogram(name, f"From joining the queue to {until}.", buckets=_SECONDS, **ours)  # type: ignore[arg-type]
            for name, until in (("first_token_seconds", "the first token"), ("request_seconds", "the end"))
        )

    def refused(self, status: int) -> None:
        self._requests.labels("busy" if status in (429, 503) else "refused").inc()

    def ended(self, task: Task) -> None:
        seconds, first = time.monotonic() - task.created_at, task.first_token_seconds
        outcome = "failed" if task.error else "answered" if task.is_delivered else "cancelled"
        self._requests.labels(outcome).inc()
        self._whole.observe(seconds)
        if first is not None:
            self._first.observe(first)
        counts = defaultdict(int, task.token_counts())
        prompt = f"prompt {counts['prompt_tokens']:,} tokens ({counts['cached_tokens']:,} cached)"
        figures = f"{prompt} | answer {counts['generated_tokens']:,}"
        _log.info("%s: %s | %.1f s", outcome, figures, seconds)

    def collect(self) -> Iterator[Metric]:
        engine, load = self._engine, self._engine.stats
        for name, meaning in _TOTALS.items():
            yield CounterMetricFamily(f"tightfit_{name}", meaning, engine.totals[name])
        for name, meaning, value in (
            ("requests_running", "Answers in the batch.", load.running),
            ("requests_waiting", "Answers in the queue.", max(0, engine.used_slots - load.running)),
            ("places", "The most that may be running or waiting.", engine.queue_slots),
            ("kv_used_bytes", "The KV cache that running answers hold.", load.kv_bytes),
            ("kv_kept_bytes", "The KV cache that holds earlier prompts.", load.prefix_cache_bytes),
            ("kv_capacity_bytes", "The whole KV cache.", engine.plan.kv_bytes),
            ("memory_bytes", "The process's resident size.", process.resident_bytes()),
            ("memory_peak_bytes", "The most that it has been.", process.peak_resident_bytes()),
            ("memory_budget_bytes", "The most that it may be.", engine.planner.budget.bytes),
        ):
            yield GaugeMetricFamily(f"tightfit_{name}", meaning, value)

    def text(self) -> bytes:
        return generate_latest(self._registry)
