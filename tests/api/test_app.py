"""The server around the answers: keys, logs, the queue, disconnects, metrics and shutdown."""

import json
import logging
import pickle
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from engine.api.metrics import render_metrics
from engine.api.standalone import bind, serve_standalone
from engine.config import EngineConfig
from engine.errors import StartupError
from tests.servers import NAME, EngineThread, Server, wait_until

ENDLESS = {"prompt": "Go on", "max_tokens": 8000, "ignore_eos": True, "n": 2}


@contextmanager
def unread_request(server, body):
    """A request whose client reads nothing, and then hangs up."""
    data = json.dumps(body).encode()
    head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: {len(data)}\r\n"
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as connection:
        connection.sendall(f"{head}Authorization: Bearer secret\r\n\r\n".encode() + data)
        yield


def figures(text):
    same = ("model_name", "tenant")
    return {
        (sample.name, *(value for key, value in sample.labels.items() if key not in same)): (
            sample.value
        )
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def test_the_model_is_listed_and_the_server_is_healthy(server):
    (card,) = server.openai.models.list().data
    assert (card.id, card.max_model_len) == (NAME, 8192)
    assert server.openai.models.retrieve(NAME) == card
    assert server.http.get("/health").status_code == server.http.head("/health").status_code == 200


def test_the_key_guards_every_route_but_health(engine_thread, tmp_path):
    with engine_thread.serve(api_key="secret", batch_dir=tmp_path) as server:
        paths = [*server.http.get("/openapi.json").json()["paths"], "/openapi.json", "/nowhere"]
        assert {"/metrics", "/tokenize", "/v1/files"} <= set(paths)
        for key in ({}, {"Authorization": "Bearer secre"}, {"Authorization": "secret"}):
            with httpx.Client(base_url=server.url, headers=key) as client:
                assert [path for path in paths if client.get(path).status_code != 401] == [
                    "/health"
                ]
                assert client.post("/v1/completions").json()["error"]["code"] == "invalid_api_key"
        assert server.openai.completions.create(model=NAME, prompt="a").choices


def test_a_request_id_is_echoed_and_each_request_logs_one_line_without_its_text(server, caplog):
    caplog.set_level(logging.INFO, "quire.requests")
    body = {"prompt": "private", "max_tokens": 3, "ignore_eos": True}
    for _ in range(2):
        response = server.http.post("/v1/completions", json=body, headers={"X-Request-Id": "my-1"})
        assert (response.headers["x-request-id"], response.json()["id"]) == ("my-1", "cmpl-my-1")
    made_up = server.http.get("/a%0Ab").headers["x-request-id"]
    wait_until(lambda: made_up in caplog.text)
    lines = [record.getMessage() for record in caplog.records if record.name == "quire.requests"]
    mine = [line for line in lines if "id=my-1" in line]
    assert len(mine) == 2
    assert mine[0].startswith("POST /v1/completions 200")
    assert mine[0].endswith("completion_tokens=3")
    assert lines[-1].startswith("GET /a%0Ab 404")
    assert "private" not in caplog.text


@pytest.mark.parametrize("streamed", [False, True])
def test_a_disconnect_aborts_the_request_and_frees_its_pages(engine_thread, streamed):
    engine = engine_thread.engine
    with engine_thread.serve(api_key="secret") as server:
        before = engine.stats.generated_tokens
        with unread_request(server, ENDLESS | {"stream": streamed}):
            wait_until(lambda: engine.stats.running == 2)
        wait_until(lambda: engine.stats.free_pages == engine.stats.pages)
        assert engine.stats.generated_tokens - before < 16_000
        assert (engine.stats.running, server.service.in_flight) == (0, 0)
        assert figures(server.http.get("/metrics").text)["quire_requests_total", "aborted"] == 1


def test_a_bad_grammar_and_a_deep_one_leave_others_running(server):
    with unread_request(server, ENDLESS | {"stream": True}):
        wait_until(lambda: server.service.engine.stats.running == 2)
        assert server.post(prompt="a", guided_json={"properties": {"size": 12}}).status_code == 400
        schema = {"type": "null"}
        for _ in range(20):
            inner = {"type": "object", "properties": {"next": schema}, "required": ["next"]}
            schema = {"oneOf": [{"type": "null"}, inner]}
        assert server.post(prompt="a", guided_json=schema, max_tokens=4).status_code in (200, 400)
        assert server.http.get("/health").status_code == 200
        assert server.ask(prompt="a", max_tokens=1)["usage"]["completion_tokens"] == 1
    wait_until(lambda: server.service.in_flight == 0)


def test_a_full_queue_answers_429_and_a_stopped_engine_503(api_model):
    settings = {"max_num_seqs": 1, "skip_tokenizer_init": True}
    endless = ENDLESS | {"prompt": [5]}
    with (
        EngineThread(api_model, **settings) as thread,
        thread.serve(max_queued_requests=1) as server,
    ):
        with unread_request(server, endless), unread_request(server, endless):
            wait_until(lambda: server.service.in_flight == 2)
            full = server.post(prompt=[5])
            assert (full.status_code, full.headers["retry-after"]) == (429, "1")
        wait_until(lambda: server.service.in_flight == 0)
        # Without a tokenizer, ids stand in for text.
        choice = server.ask(prompt=[5], max_tokens=1, logprobs=0)["choices"][0]
        assert choice["logprobs"]["tokens"] == [f"token_id:{choice['token_ids'][0]}"]
        assert server.post(messages=[{"role": "user", "content": "a"}]).status_code == 400

        with server.http.stream("POST", "/v1/completions", json=endless | {"stream": True}) as cut:
            lines = cut.iter_lines()
            next(lines)
            thread.run(thread.engine.close())
            last = [line for line in lines if line][-1]
        assert json.loads(last.removeprefix("data: "))["error"]["type"] == "server_error"
        for response in (server.http.get("/health"), server.post(prompt=[5])):
            assert (response.status_code, response.headers["retry-after"]) == (503, "1")


@pytest.mark.parametrize(("limit", "most"), [("MAX_HELD_SEQUENCES", 3), ("MAX_HELD_BYTES", 100)])
def test_the_queue_is_bounded_in_size_too(engine_thread, monkeypatch, limit, most):
    monkeypatch.setattr(f"engine.api.capacity.{limit}", most)
    short = ENDLESS | {"max_tokens": 1}
    with engine_thread.serve() as server:
        with unread_request(server, ENDLESS):
            wait_until(lambda: engine_thread.engine.stats.running == 2)
            assert server.post(**short).status_code == 429
        wait_until(lambda: server.service.in_flight == 0)
        assert server.post(**short).status_code == 200


@pytest.mark.parametrize("more", [{}, {"stream": True}, {"guided_regex": "abc[a-z]{999}"}])
def test_latencies_split_a_request_at_its_first_token(engine_thread, more):
    with engine_thread.serve() as server:
        server.post(prompt=[5], max_tokens=101, ignore_eos=True, **more)
        found = figures(server.http.get("/metrics").text)
    first, each, whole = (
        found[(f"quire_{name}_seconds_sum",)]
        for name in ("time_to_first_token", "time_per_output_token", "request")
    )
    assert min(first, each) > 0
    assert first + 100 * each == pytest.approx(whole)


def test_metrics_count_requests_and_merge_across_replicas(engine_thread):
    with engine_thread.serve() as server:
        wait_until(lambda: engine_thread.engine.stats.running == 0)
        before = figures(server.http.get("/metrics").text)
        server.stream(prompt=[5, 6, 7], max_tokens=4, ignore_eos=True)
        server.post(prompt=[])
        wait_until(lambda: engine_thread.engine.stats.running == 0)
        after = figures(server.http.get("/metrics").text)
        snapshot = pickle.loads(pickle.dumps(server.service.metrics.snapshot()))
    expected = {
        ("quire_requests_total", "ok"): 1,
        ("quire_requests_total", "refused"): 1,
        ("quire_time_to_first_token_seconds_count",): 1,
        ("quire_time_per_output_token_seconds_count",): 1,
        ("quire_prompt_tokens_total",): 3,
        ("quire_generated_tokens_total",): 4,
    }
    assert {key: after[key] - before[key] for key in expected} == expected
    page = render_metrics({"a": snapshot, "b": snapshot}).decode()
    assert page.count("# TYPE quire_kv_pages ") == 1
    assert figures(page)["quire_kv_pages", "a"] == figures(page)["quire_kv_pages", "b"] == 2048


def test_a_busy_port_is_refused_before_the_model_is_read():
    with bind("127.0.0.1", 0) as taken, pytest.raises(StartupError, match=r"in use.*--port"):
        serve_standalone(EngineConfig(model="/no/such/model"), port=taken.getsockname()[1])


def test_standalone_prints_its_address_and_leaves_no_process_after_sigterm(api_model):
    code = (
        "from engine.api.standalone import *; "
        f"serve_standalone(EngineConfig(model={str(api_model)!r}, device='cpu', "
        "num_gpu_blocks_override=64), port=0)"
    )
    with subprocess.Popen(
        [sys.executable, "-c", code], stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            url = next(line for line in process.stdout if line.startswith("Serving")).split()[-1]
            assert Server(url).ask(prompt="a")["choices"]
            children = psutil.Process(process.pid).children(recursive=True)
        finally:
            process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 0
    assert children
    wait_until(lambda: all(not c.is_running() or c.status() == "zombie" for c in children))
