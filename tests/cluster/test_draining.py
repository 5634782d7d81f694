"""SIGTERM to a real `quire serve`, with and without Ray."""

import json
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest
import ray

from cluster import connect
from engine import SamplingParams
from engine.errors import EngineError
from tests.certificates import make_certificate
from tests.cluster.mixed import assert_same, joined, mixed_bodies, read_events
from tests.cluster.running import eventually, metric, quire_serve, streams_through, through

pytestmark = [pytest.mark.timeout(900), pytest.mark.filterwarnings("ignore::DeprecationWarning")]
SMALL = ["--device", "cpu", "--num-gpu-blocks-override", 4096]
ENDLESS = {"prompt": [5], "max_tokens": 8000, "n": 4}
ON_RAY = pytest.param(["--min-replicas", 2], marks=[pytest.mark.slow, pytest.mark.fault], id="ray")
WAYS = [pytest.param(["--standalone"], id="standalone"), ON_RAY]


def await_drain(server):
    eventually(lambda: server.http.get("/health").status_code == 503)


def start_batch(server, lines):
    body = {"prompt": "Hi", "max_tokens": 40, "ignore_eos": True}
    rows = [{"custom_id": str(n), "url": "/v1/completions", "body": body} for n in range(lines)]
    text = "\n".join(map(json.dumps, rows))
    file = server.openai.files.create(file=("in.jsonl", text.encode()), purpose="batch")
    asked = {"input_file_id": file.id, "endpoint": "/v1/completions", "completion_window": "24h"}
    return server.openai.batches.create(**asked).id


@contextmanager
def python_stream(server):
    """On Ray, a Python client's stream must finish too, and its next request be refused."""
    if not hasattr(server, "address"):
        yield lambda: None
        return
    params = SamplingParams(max_tokens=300, ignore_eos=True)

    def refused():
        with pytest.raises(EngineError, match="shutting down"):
            client.generate("Hi")

    try:
        with ThreadPoolExecutor() as pool:
            client = connect(server.address)
            pieces = client.stream("Hi", params)
            first, rest = next(pieces), pool.submit(list, pieces)
            yield refused
            assert sum(len(piece.outputs[0].token_ids) for piece in [first, *rest.result()]) == 300
    finally:
        ray.shutdown()


@pytest.mark.parametrize("flags", WAYS)
def test_sigterm_finishes_what_runs_and_refuses_the_rest(checkpoints, flags):
    def drain():
        server.running.process.terminate()
        await_drain(server)
        refusal = server.post(prompt="Hi")
        assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
        assert refusal.json()["error"]["code"] == "shutting_down"
        assert server.http.get("/metrics").is_success
        check_python_refusal()

    bodies = mixed_bodies(32, length=150)
    with quire_serve(checkpoints[0], *SMALL, *flags) as server:
        wanted = through(server, read_events, bodies, fault=None)
        with python_stream(server) as check_python_refusal:
            got = through(server, read_events, bodies, drain)
        for one, other in zip(got, wanted, strict=True):
            assert_same(joined(one), joined(other))
        assert server.running.process.wait(60) == 0
        assert server.running.processes() == []
        assert "Traceback" not in server.running.output


@pytest.mark.parametrize("flags", WAYS)
def test_a_second_ctrl_c_stops_at_once_and_a_batch_keeps_its_place(checkpoints, tmp_path, flags):
    def stop():
        server.running.press_ctrl_c()
        await_drain(server)
        before = generated()
        eventually(lambda: generated() > before + 100, 60)
        server.running.press_ctrl_c()
        assert server.running.process.wait(60) == 0

    def generated():
        return sum(metric(server, "quire_generated_tokens_total").values())

    def batch():
        return server.openai.batches.retrieve(batch_id)

    words = [checkpoints[0], *SMALL, "--max-num-seqs", 8, "--batch-dir", tmp_path]
    with quire_serve(*words, *flags) as server:
        batch_id = start_batch(server, lines=80)
        eventually(lambda: batch().request_counts.completed)
        ((ending, _),) = streams_through(server, [ENDLESS], stop)
        assert ending in ("error event", "cut")
        assert server.running.processes() == []
    with quire_serve(*words, "--standalone") as server:
        assert batch().status == "in_progress"
        output = eventually(lambda: batch().output_file_id)
        rows = map(json.loads, server.openai.files.content(output).text.splitlines())
        assert sorted(int(row["custom_id"]) for row in rows) == list(range(80))
        assert batch().error_file_id is None


def test_a_drain_over_tls_ends_at_its_timeout(checkpoints, tmp_path):
    certfile, keyfile = make_certificate(tmp_path)
    tls = ["--ssl-certfile", certfile, "--ssl-keyfile", keyfile]
    with quire_serve(
        checkpoints[0], *SMALL, *tls, "--standalone", "--drain-timeout-s", 1
    ) as server:
        with pytest.raises(httpx.ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
            server.http.get("/health")
        trusting = ssl.create_default_context(cafile=certfile)
        server.http = httpx.Client(base_url=server.url, verify=trusting)
        ((ending, _),) = streams_through(server, [ENDLESS], server.running.process.terminate)
        assert (ending, server.running.process.wait(60)) == ("error event", 0)
