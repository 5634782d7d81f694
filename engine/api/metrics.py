"""Prometheus figures of one engine, in a form that can be merged with other replicas'."""

from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from engine.protocol.messages import Stats

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 1.5, 2, 3, 5, 7.5)]
_GAUGES = {  # Name: the field of `Stats`, and its meaning.
    "running_sequences": ("running", "Sequences in the batch."),
    "waiting_sequences": ("waiting", "Sequences in the queue."),
    "waiting_tokens": ("waiting_tokens", "Tokens in the queue."),
    "kv_pages": ("pages", "Pages in the KV pool."),
    "kv_free_pages": ("free_pages", "Pages that no sequence holds."),
    "weights_version": ("weights_version", "The version of the weights being served."),
}
_COUNTERS = {
    "prompt_tokens": "Prompt tokens, once for each prompt.",
    "cached_tokens": "Prompt tokens found in the prefix cache.",
    "computed_tokens": "Tokens that went through the model.",
    "generated_tokens": "Output tokens.",
    "forced_tokens": "Output tokens that a grammar left no choice for.",
    "jumped_tokens": "Forced tokens that took no step of their own.",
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
        self.requests = Counter(
            "quire_requests", "Requests, by how they ended.", ["outcome"], registry=self._registry
        )
        for outcome in ("ok", "refused", "overloaded", "error", "aborted"):
            self.requests.labels(outcome)

    def observe(self, arrival: float, first: float, end: float, tokens: float) -> None:
        """The times of a finished request, whose choices have `tokens` on average."""
        self._first_token.observe(first - arrival)
        self._duration.observe(end - arrival)
        if tokens >= 2:
            self._per_token.observe((end - first) / (tokens - 1))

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
        return Histogram(f"quire_{name}_seconds", text, buckets=buckets, registry=self._registry)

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
