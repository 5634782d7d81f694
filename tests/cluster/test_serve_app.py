"""The other ways in: Ray's own `serve run`, a RayService's applications, and no HAProxy."""

import signal
import sys
from contextlib import contextmanager, suppress

import httpx
import pytest
import yaml

from cluster.ray_support.environment import private_places
from engine import AdminClient
from tests.certificates import make_certificate
from tests.cluster.running import (
    ROOT,
    Running,
    eventually,
    free_port,
    greedy_tokens,
    quire_serve,
    read_stream,
    streams_through,
)
from tests.servers import Server

pytestmark = pytest.mark.timeout(900)
SMALL = {"device": "cpu", "num_gpu_blocks_override": 1024}


@pytest.fixture
def tls(tmp_path, monkeypatch):
    """Serve's HTTP options for a certificate that the test's clients trust."""
    certfile, keyfile = make_certificate(tmp_path)
    monkeypatch.setenv("SSL_CERT_FILE", certfile)
    return {"ssl_certfile": certfile, "ssl_keyfile": keyfile}


@contextmanager
def serve_run(folder, port, tls, *words, **variables):
    def is_healthy():
        assert running.process.poll() is None, running.output
        with suppress(httpx.TransportError):
            return server.http.get("/health").is_success

    http_options = {"host": "127.0.0.1", "port": port} | tls
    # Serve is started first because `serve run` has no flag for its port.
    program = f"""
from ray import serve
from ray.serve.scripts import cli
from cluster.ray_support.embedded import embedded_ray
with embedded_ray(2):
    serve.start("HeadOnly", {http_options})
    cli()
"""
    command = [sys.executable, "-c", program, "run", *words]
    with Running(command, folder, **variables | private_places()) as running:
        server = Server(f"{'https' if tls else 'http'}://127.0.0.1:{port}", api_key="key")
        server.running = running
        eventually(is_healthy)
        yield server


def tokens_of(server, **body):
    return read_stream(server, {"prompt": [5, 6], "max_tokens": 5} | body)[1]


def test_serve_run_serves_one_model(checkpoints, tmp_path, tls):
    settings = SMALL | {"model": checkpoints[0], "served_model_name": "tiny", "api_key": "key"}
    arguments = [f"{name}={value}" for name, value in settings.items()] + ["admin_key=boss"]
    with serve_run(tmp_path, free_port(), tls, "serve_app:build", *arguments) as server:
        assert [model.id for model in server.openai.models.list()] == ["tiny"]
        assert AdminClient(server.url, "boss").get_world_size() == 1
        assert tokens_of(server) == greedy_tokens(checkpoints[0], [5, 6], 5)
        assert httpx.get(f"{server.url}/v1/models").status_code == 401


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["configs", "tests/released/7f16b24"])
def test_the_ray_services_applications_serve(checkpoints, tmp_path, tls, folder):
    """Its Serve configuration and its pods' environment, on one local node."""
    tls = tls if folder == "configs" else {}
    spec = yaml.safe_load((ROOT / folder / "rayservice.yaml").read_text())["spec"]
    pod = spec["rayClusterConfig"]["headGroupSpec"]["template"]["spec"]["containers"][0]
    variables = {entry["name"]: entry.get("value", "key") for entry in pod["env"]}
    config, port = yaml.safe_load(spec["serveConfigV2"]), free_port()
    config["http_options"] = {"host": "127.0.0.1", "port": port} | tls
    for application in config["applications"]:
        if application["import_path"] == "serve_app:build":
            application["args"] |= SMALL | {"model": checkpoints[0], "tensor_parallel_size": 1}
        application.get("args", {}).pop("batch_dir", None)
    (tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))
    with serve_run(tmp_path, port, tls, "serve.yaml", **variables) as server:
        assert tokens_of(server) == greedy_tokens(checkpoints[0], [5, 6], 5)
        assert httpx.get(f"{server.url}/v1/models").status_code == 401
        assert server.running.haproxies()


@pytest.mark.slow
def test_without_haproxy_the_gateway_serves_several_models(checkpoints, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_SERVE_ENABLE_HA_PROXY", "0")
    models = [{"model": model, "served_model_name": model[-1]} for model in checkpoints]
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(SMALL | {"models": models}))
    with quire_serve("--config", tmp_path / "c.yaml") as server:
        assert not server.running.haproxies()
        for model in checkpoints:
            assert tokens_of(server, model=model[-1]) == greedy_tokens(model, [5, 6], 5)
        (replica,) = server.running.processes("ServeReplica:quire-0")
        body = {"model": "0", "prompt": "Hi", "max_tokens": 600}
        ((ending, tokens),) = streams_through(server, [body], replica.kill)
        assert (ending, len(tokens)) == ("finished", 600)


@pytest.mark.slow
@pytest.mark.fault
def test_nothing_outlives_a_server_that_is_killed(checkpoints):
    with quire_serve(checkpoints[0], "--device", "cpu") as server:
        assert server.running.haproxies()
        server.running.stop(signal.SIGKILL)
        eventually(lambda: not server.running.processes())
