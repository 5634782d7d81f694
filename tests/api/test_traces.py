"""Traces, as OpenTelemetry's own protocol delivers them to a collector."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as services

from tests.servers import wait_until

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


@contextmanager
def http_collector(exports):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            body = self.rfile.read(int(self.headers["Content-Length"]))
            exports.append(messages.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@contextmanager
def grpc_collector(exports):
    class Collector(services.TraceServiceServicer):
        def Export(self, request, context):
            exports.append(request)
            return messages.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    services.add_TraceServiceServicer_to_server(Collector(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield f"grpc://127.0.0.1:{port}"
    server.stop(None)


def spans_of(exports):
    groups = [group for export in exports for group in export.resource_spans]
    return [span for group in groups for scope in group.scope_spans for span in scope.spans]


def attributes(span):
    values = {pair.key: pair.value for pair in span.attributes}
    return {name: getattr(value, value.WhichOneof("value")) for name, value in values.items()}


@pytest.mark.parametrize("collector", [http_collector, grpc_collector])
def test_a_span_has_its_callers_trace_and_counts_and_no_text(engine_thread, monkeypatch, collector):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "50")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    exports = []
    with collector(exports) as endpoint, engine_thread.serve(traces_endpoint=endpoint) as server:
        body = {"prompt": "private", "guided_choice": ["secret answer"], "user": "private"}
        headers = {"traceparent": f"00-{TRACE}-{PARENT}-01"}
        usage = server.http.post("/v1/completions", json=body, headers=headers).json()["usage"]
        server.post(prompt="a", model="private")
        wait_until(lambda: len(spans_of(exports)) == 2)
    answered, refused = spans_of(exports)
    assert (answered.trace_id.hex(), answered.parent_span_id.hex()) == (TRACE, PARENT)
    found = attributes(answered)
    assert found["gen_ai.usage.prompt_tokens"] == usage["prompt_tokens"]
    assert found["gen_ai.usage.completion_tokens"] == usage["completion_tokens"]
    assert 0 < found["gen_ai.latency.time_to_first_token"] <= found["gen_ai.latency.e2e"]
    assert (refused.parent_span_id, attributes(refused)["quire.outcome"]) == (b"", "refused")
    sent = b"".join(export.SerializeToString() for export in exports)
    assert b"private" not in sent
    assert b"secret" not in sent
