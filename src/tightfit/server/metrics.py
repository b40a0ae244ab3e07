"""The Prometheus metrics of `/metrics`, and the line that is logged when a request ends."""

import logging
import time
from collections.abc import Iterator
from http import HTTPStatus

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tightfit.engine.async_engine import AsyncEngine
from tightfit.engine.task import Task
from tightfit.platform import process

_LATENCY_BUCKETS = [0.025 * 2**power for power in range(16)]
_COUNTER_HELP = {
    "prompt_tokens": "Counts the prompt tokens of requests that have ended.",
    "cached_tokens": "Counts the prompt tokens that were reused from the prefix cache.",
    "generated_tokens": "Counts the tokens that were generated for requests that have ended.",
    "drafted_tokens": "Counts the draft tokens that the model checked.",
    "accepted_tokens": "Counts the draft tokens that the model accepted.",
    "preemptions": "Counts the times that a sequence gave up its KV pages and had to be computed again.",
    "read_bytes": "Counts the bytes of weights that were read from disk.",
}
_GAUGE_HELP = {
    "requests_running": "Reports how many sequences are in the running batch.",
    "requests_waiting": "Reports how many sequences are waiting in the queue.",
    "places": "Reports the number of queue slots, which is the most sequences that may be running or waiting.",
    "kv_used_bytes": "Reports the bytes of KV cache that running sequences hold.",
    "kv_kept_bytes": "Reports the bytes of KV cache that only the prefix cache holds.",
    "kv_spilled_bytes": "Reports the bytes that spilled KV pages take on disk.",
    "kv_capacity_bytes": "Reports the size of the whole KV cache in bytes.",
    "memory_bytes": "Reports the resident size of the process in bytes.",
    "memory_peak_bytes": "Reports the peak resident size of the process in bytes.",
    "memory_budget_bytes": "Reports the memory budget of the process in bytes.",
}

_log = logging.getLogger("tightfit")


class Metrics(Collector):
    """A server's metrics. Requests are recorded as they end, and the engine's figures are read at each scrape."""

    def __init__(self, engine: AsyncEngine) -> None:
        self._engine = engine
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self._requests = Counter(
            "tightfit_requests",
            "Counts requests by their outcome: answered, cancelled, failed, busy or refused.",
            labelnames=["outcome"],
            registry=self._registry,
        )
        self._first_token_seconds = Histogram(
            "tightfit_first_token_seconds",
            "Measures the seconds from when a request joins the queue to its first token.",
            buckets=_LATENCY_BUCKETS,
            registry=self._registry,
        )
        self._request_seconds = Histogram(
            "tightfit_request_seconds",
            "Measures the seconds from when a request joins the queue to its end.",
            buckets=_LATENCY_BUCKETS,
            registry=self._registry,
        )

    def record_refusal(self, status: int) -> None:
        """Counts a request that never reached the engine."""
        is_busy = status in (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)
        self._requests.labels("busy" if is_busy else "refused").inc()

    def record_task(self, task: Task) -> None:
        """Counts and logs a task that has ended."""
        seconds = time.monotonic() - task.created_at
        if task.error:
            outcome = "failed"
        elif task.is_delivered:
            outcome = "answered"
        else:
            outcome = "cancelled"
        self._requests.labels(outcome).inc()
        self._request_seconds.observe(seconds)
        if task.first_token_seconds is not None:
            self._first_token_seconds.observe(task.first_token_seconds)

        counts = task.token_counts()
        prompt = f"prompt {counts.get('prompt_tokens', 0):,} tokens ({counts.get('cached_tokens', 0):,} cached)"
        answer = f"answer {counts.get('generated_tokens', 0):,}"
        _log.info("%s: %s | %s | %.1f s", outcome, prompt, answer, seconds)

    def collect(self) -> Iterator[Metric]:
        """Yields the engine's counters and gauges. The registry calls this at each scrape."""
        totals = self._engine.totals
        for name, help_text in _COUNTER_HELP.items():
            yield CounterMetricFamily(f"tightfit_{name}", help_text, totals[name])
        for name, value in self._read_gauges().items():
            yield GaugeMetricFamily(f"tightfit_{name}", _GAUGE_HELP[name], value)

    def render(self) -> bytes:
        """Returns all the metrics in Prometheus's text format."""
        return generate_latest(self._registry)

    def _read_gauges(self) -> dict[str, int]:
        engine = self._engine
        stats = engine.stats
        return {
            "requests_running": stats.running,
            "requests_waiting": max(0, engine.used_slots - stats.running),
            "places": engine.queue_slots,
            "kv_used_bytes": stats.kv_bytes,
            "kv_kept_bytes": stats.prefix_cache_bytes,
            "kv_spilled_bytes": stats.spilled_bytes,
            "kv_capacity_bytes": engine.plan.max_kv_bytes,
            "memory_bytes": process.resident_bytes(),
            "memory_peak_bytes": process.peak_resident_bytes(),
            "memory_budget_bytes": engine.planner.budget.bytes,
        }
