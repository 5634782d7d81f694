"""OpenTelemetry traces: a span for each call, with its counts and times and none of its text."""

import time
from urllib.parse import urlsplit

from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from engine.api.call import Call


class Traces:
    """Spans are sent from a thread, so a slow collector delays no request."""

    def __init__(self, endpoint: str, model: str) -> None:
        self._model = model
        resource = Resource.create({"service.name": "quire"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer = self._provider.get_tracer("quire")

    def record(self, call: Call) -> None:
        """For a call that has just ended. The names are vLLM's, where it has one."""
        seconds = time.monotonic() - call.arrival
        first = call.first_token_time
        attributes = {
            "http.route": call.url[:100],
            "gen_ai.request.id": call.id,
            "gen_ai.request.model": self._model,
            "gen_ai.usage.prompt_tokens": call.tally.prompt_tokens,
            "gen_ai.usage.completion_tokens": call.tally.completion_tokens,
            "gen_ai.latency.time_to_first_token": first and first - call.arrival,
            "gen_ai.latency.e2e": seconds,
            "quire.tenant": call.tenant.name,
            "quire.outcome": call.tally.outcome,
            "quire.moves": call.moves,
        }
        span = self._tracer.start_span(
            "llm_request",
            TraceContextTextMapPropagator().extract({"traceparent": call.traceparent}),
            SpanKind.SERVER,
            {name: value for name, value in attributes.items() if value is not None},
            start_time=time.time_ns() - round(seconds * 1e9),
        )
        if call.tally.outcome == "error":
            span.set_status(StatusCode.ERROR)  # Without the message, which may quote the request.
        span.end()

    def close(self) -> None:
        """Blocks while the last spans are sent."""
        self._provider.shutdown()


def _exporter(endpoint: str) -> SpanExporter:
    url = urlsplit(endpoint)
    if url.scheme == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter(url.netloc, insecure=True)
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter(
        url._replace(path=url.path.rstrip("/") or "/v1/traces").geturl()
    )
