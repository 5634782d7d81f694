"""Prometheus figures of one engine, in a form that can be merged with other replicas'."""

import time
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from engine.api.call import Call
from engine.protocol.messages import DEFAULT_TENANT, Stats

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 1.5, 2, 3, 5, 7.5)]
_GAUGES = {  # Name: the field of `Stats`, and its meaning.
    "running_sequences": ("running", "Sequences in the batch."),
    "waiting_sequences": ("waiting", "Sequences in the queue."),
    "waiting_tokens": ("waiting_tokens", "Tokens in the queue."),
    "kv_pages": ("pages", "Pages in the KV pool."),
    "kv_free_pages": ("free_pages", "Pages that no sequence holds."),
    "kv_host_pages": ("host_pages", "Pages in the prefix cache's host tier."),
    "kv_host_used_pages": ("host_used_pages", "Those of them that hold something."),
    "weights_version": ("weights_version", "The version of the weights being served."),
    "weights_owed": ("weights_owed", "Weights that an update must replace before requests run."),
}
_COUNTERS = {
    "prompt_tokens": "Prompt tokens, once for each prompt.",
    "cached_tokens": "Prompt tokens found in the prefix cache.",
    "host_cached_tokens": "Tokens that were loaded from the host tier instead of computed.",
    "computed_tokens": "Tokens that went through the model.",
    "generated_tokens": "Output tokens.",
    "forced_tokens": "Output tokens that a grammar left no choice for.",
    "jumped_tokens": "Forced tokens that took no step of their own.",
    "drafts": "Drafts that were checked, one for each sequence and step.",
    "draft_tokens": "The guesses in them.",
    "accepted_tokens": "Guesses that held, and saved a step.",
    "steps": "Steps of the engine.",
    "preemptions": "Sequences that gave up their pages and were computed again.",
    "worker_restarts": "Times that the workers were replaced.",
}


class Metrics:
    """Latencies are observed once for each request, so they cost nothing on the token path."""

    def __init__(self, model: str, stats: Callable[[], Stats]) -> None:
        self._model = model
        self._stats = stats
        self._registry = CollectorRegistry()
        self._first_token = self._histogram(
            "time_to_first_token", "From a request's arrival to its first token."
        )
        self._per_token = self._histogram(
            "time_per_output_token", "A request's mean time between a choice's tokens."
        )
        self._duration = self._histogram("request", "From a request's arrival to its last token.")
        self._requests = self._counter("requests", "Requests, by how they ended.", "outcome")
        self._moved = self._counter("moved_requests", "Requests taken over from a lost replica.")
        self._prompt_tokens = self._counter("tenant_prompt_tokens", "As in `usage`.")
        self._output_tokens = self._counter("tenant_completion_tokens", "As in `usage`.")
        for outcome in ("ok", "refused", "overloaded", "error", "aborted"):
            self._requests.labels(DEFAULT_TENANT, outcome)
        for figure in (self._first_token, self._per_token, self._duration, self._moved):
            figure.labels(DEFAULT_TENANT)

    def count(self, call: Call) -> None:
        """For a call that has ended, in whatever way."""
        tenant = call.tenant.name
        self._requests.labels(tenant, call.tally.outcome).inc()
        self._moved.labels(tenant).inc(call.moves > 0)
        has_run = call.tally.outcome == "ok" or call.tally.completion_tokens > 0
        self._prompt_tokens.labels(tenant).inc((call.tally.prompt_tokens or 0) if has_run else 0)
        self._output_tokens.labels(tenant).inc(call.tally.completion_tokens)

    def observe(self, call: Call, tokens: float) -> None:
        """The times of a call that has just finished, whose choices have `tokens` on average."""
        assert call.first_token_time is not None
        tenant = call.tenant.name
        end = time.monotonic()
        self._first_token.labels(tenant).observe(call.first_token_time - call.arrival)
        self._duration.labels(tenant).observe(end - call.arrival)
        if tokens >= 2:
            self._per_token.labels(tenant).observe((end - call.first_token_time) / (tokens - 1))

    def snapshot(self) -> list[Metric]:
        """The figures now. They pickle, and `render_metrics` writes them."""
        families = [*self._registry.collect(), *self._engine_families()]
        for family in families:
            family.samples = [
                sample._replace(labels=sample.labels | {"model_name": self._model})
                for sample in family.samples
                if not sample.name.endswith("_created")
            ]
        return families

    def _histogram(self, name: str, text: str) -> Histogram:
        buckets = [round(seconds, 4) for seconds in _SECONDS]
        return Histogram(
            f"quire_{name}_seconds", text, ["tenant"], buckets=buckets, registry=self._registry
        )

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(f"quire_{name}", text, ["tenant", *labels], registry=self._registry)

    def _engine_families(self) -> Iterator[Metric]:
        stats = self._stats()
        for name, (field, text) in _GAUGES.items():
            yield GaugeMetricFamily(f"quire_{name}", text, getattr(stats, field))
        used = (stats.pages - stats.free_pages) / max(1, stats.pages)
        yield GaugeMetricFamily("quire_kv_cache_usage_ratio", "Share of the pool in use.", used)
        for name, text in _COUNTERS.items():
            yield CounterMetricFamily(f"quire_{name}", text, getattr(stats, name))


def render_metrics(snapshots: Mapping[str, list[Metric]]) -> bytes:
    """One page for all replicas, each labelled with its key unless that is empty."""
    merged: dict[str, Metric] = {}
    for replica, families in snapshots.items():
        label = {"replica": replica} if replica else {}
        for family in families:
            empty = Metric(family.name, family.documentation, family.type)
            merged.setdefault(family.name, empty).samples += [
                sample._replace(labels=sample.labels | label) for sample in family.samples
            ]
    collector: Any = SimpleNamespace(collect=merged.values)
    return generate_latest(collector)
