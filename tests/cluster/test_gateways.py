"""Two gateways behind the router, with tenants' keys, on real Ray."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest

from cluster.ray_support.environment import has_haproxy
from tests.cluster.running import eventually, greedy_tokens, metric, quire_serve, read_stream
from tests.servers import Server

pytestmark = [
    pytest.mark.slow,
    pytest.mark.fault,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not has_haproxy(), reason="only HAProxy asks a router"),
]
KEYS = {"free": {"key": "one"}, "limited": {"key": "two", "requests_per_minute": 3}}
PROMPT = [5, 17, 200, 41, 9]


@pytest.fixture(scope="module")
def server(checkpoints, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys.yaml"
    keys.write_text(json.dumps(KEYS))
    flags = ["--device", "cpu", "--num-gpu-blocks-override", 1024, "--api-keys-file", keys]
    with quire_serve(checkpoints[0], *flags, "--gateways", 2, api_key="one") as server:
        yield server


def test_streams_are_spread_over_the_gateways(server, checkpoints):
    def gateways_with_clients():
        def has_many(gateway):
            connections = [c for c in gateway.net_connections() if c.status == "ESTABLISHED"]
            ports = [connection.laddr.port for connection in connections]
            return max(map(ports.count, ports)) >= 8

        return sum(map(has_many, server.running.processes("QuireGateway")))

    bodies = [{"prompt": [*PROMPT, index], "max_tokens": 200} for index in range(32)]
    with ThreadPoolExecutor(len(bodies)) as pool:
        results = pool.map(lambda body: read_stream(server, body), bodies)
        eventually(lambda: gateways_with_clients() == 2, 60)
        endings, tokens = zip(*results, strict=True)
    assert set(endings) == {"finished"}
    assert tokens[0][:8] == greedy_tokens(checkpoints[0], bodies[0]["prompt"], 8)


def test_a_keys_rate_holds_across_the_gateways(server):
    limited = Server(server.url, api_key="two")
    statuses = [limited.post(prompt=f"{n} " * 99, max_tokens=1).status_code for n in range(6)]
    assert statuses == [200] * 3 + [429] * 3
    assert (
        sum(metric(server, "quire_tenant_completion_tokens_total", tenant="limited").values()) == 3
    )
    assert Server(server.url, api_key="wrong").post(prompt="Hi").status_code == 401


def test_a_file_is_its_tenants_at_every_gateway(server):
    file = server.openai.files.create(file=("in.jsonl", b"{}\n"), purpose="batch")
    other = Server(server.url, api_key="two")
    for _ in range(6):
        assert server.http.get(f"/v1/files/{file.id}").status_code == 200
        assert other.http.get(f"/v1/files/{file.id}").status_code == 404


def test_a_response_is_its_tenants_at_every_gateway(server):
    other = Server(server.url, api_key="two")
    for number in range(6):
        body = {"input": f"{number} " * 99, "max_output_tokens": 1}
        id = server.http.post("/v1/responses", json=body).json()["id"]
        assert server.http.post(
            "/v1/responses", json=body | {"previous_response_id": id}
        ).is_success
        assert server.http.get(f"/v1/responses/{id}").status_code == 200
        assert other.http.get(f"/v1/responses/{id}").status_code == 404


def test_killed_gateways_are_replaced_and_leave_no_request_running(server):
    def kill_all():
        for gateway in gateways:
            gateway.kill()
        gateways.clear()

    def is_idle():
        with suppress(httpx.TransportError):
            if server.http.get("/metrics").is_success:
                return set(metric(server, "quire_running_sequences").values()) == {0}

    gateways = server.running.processes("QuireGateway")
    ending, _ = read_stream(server, {"prompt": PROMPT, "max_tokens": 8000, "n": 4}, kill_all)
    assert ending == "cut"
    eventually(is_idle)
    assert sum(metric(server, "quire_requests_total", outcome="aborted").values()) == 1
    eventually(lambda: read_stream(server, {"prompt": PROMPT, "max_tokens": 5})[0] == "finished")
