"""What lasts as long as one run of Serve: its endpoint, its keeper and its deployments' commits.

The replicas here have no engine, so that Serve can be started and stopped many times.
"""

import os
import re
import socket
import time
import uuid

import numpy as np
import psutil
import pytest
import ray
from ray import serve

import serve_app
from cluster.keeper import SWEEP_S, start_keeper
from cluster.link.server import LinkServer
from cluster.ray_support.core import serve_controller
from cluster.ray_support.embedded import embedded_ray
from cluster.ray_support.endpoint import ProxyOptions, open_endpoint
from cluster.ray_support.environment import CONTROLLER_HOOK, HAPROXY, private_places
from cluster.routing.model import DEPLOYMENT
from cluster.weights import (
    StoredTensors,
    agree_on_commits,
    find_keeper,
    read_version,
    write_version,
)
from engine.config import EngineConfig
from engine.errors import RequestError, StartupError
from tests.certificates import make_certificate
from tests.cluster.running import eventually, quire
from tests.hub import local_hub

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
TENSORS = {"norm": ("uint8", (4,), np.ones(4, np.uint8))}


@pytest.fixture(scope="module", autouse=True)
def _ray(_private_ray):
    with embedded_ray(2):
        yield


@pytest.fixture(autouse=True)
def _no_serve_is_left():
    yield
    serve.shutdown()


def start_serve(variables=None, **http_options):
    options = {"runtime_env": {"env_vars": variables or {}}}
    serve.start("Disabled", http_options or None, controller_options=options)


def deploy_model():
    """Returns the deployment's origin."""

    @serve.deployment(
        name=DEPLOYMENT,
        user_config={"name": "m", "checkpoint": "m", "max_held": 8},
        ray_actor_options={"num_cpus": 0},
        graceful_shutdown_wait_loop_s=0.1,
    )
    class Replica:
        def __init__(self, origin):
            self.origin = origin

        def reconfigure(self, _):
            pass

        def record_routing_stats(self):
            return {"ready": True, "room": 1}

        async def endpoint(self):
            self.link = LinkServer(answer=None)
            await self.link.start("127.0.0.1")
            return self.link.endpoint

        def catch_up(self):
            return read_version(self.origin)

        def adopt(self, version):
            write_version(self.origin, version)

    origin = uuid.uuid4().hex
    serve.run(Replica.bind(origin), name="model")
    return origin


def update(origin):
    """Returns the key of the tensors."""
    assert ray.get(start_keeper().update.remote("m", TENSORS), timeout=120) == 1
    return read_version(origin).tensors


def is_kept(key):
    try:
        return list(StoredTensors(key)) == list(TENSORS)
    except RequestError:
        return False


@pytest.mark.fault
def test_tensors_last_as_long_as_their_deployment_and_the_keeper_as_long_as_serve():
    start_serve()
    key = update(deploy_model())
    ray.kill(serve_controller(), no_restart=False)
    ray.get(serve_controller().__ray_call__.options(max_task_retries=-1).remote(lambda _: None))
    time.sleep(2 * SWEEP_S)
    assert is_kept(key)

    origin = deploy_model()
    eventually(lambda: not is_kept(key), 60)

    update(origin)
    pid = ray.get(find_keeper().__ray_call__.remote(lambda _: os.getpid()))
    serve.shutdown()
    start_serve()
    assert is_kept(update(deploy_model()))
    eventually(lambda: not psutil.pid_exists(pid), 60)


def test_a_deployments_first_replica_chooses_the_commit_for_all(checkpoints, tmp_path):
    with local_hub() as hub:
        variables = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        agree = ray.remote(runtime_env={"env_vars": variables})(agree_on_commits).remote
        config = EngineConfig(model="org/model")
        first = hub.push("org/model", checkpoints[0])
        assert first in ray.get(agree("old", config)).revision
        second = hub.push("org/model", checkpoints[1])
        assert first in ray.get(agree("old", config)).revision
        assert second in ray.get(agree("new", config)).revision


def test_tls_is_refused_where_serve_would_speak_plain_http(tmp_path):
    certfile, keyfile = make_certificate(tmp_path)
    tls = {"ssl_certfile": certfile, "ssl_keyfile": keyfile}
    config = tmp_path / "c.yaml"
    config.write_text(f"model: m\nssl_certfile: {certfile}\nssl_keyfile: {keyfile}")

    def assert_refused(arguments, model_arguments, reason):
        with pytest.raises(StartupError, match=reason):
            serve_app.build(model_arguments)
        for build in (serve_app.gateway, serve_app.router):
            with pytest.raises(StartupError, match=reason):
                build(arguments)

    assert_refused(tls, tls | {"model": "m"}, "ssl_certfile is Ray Serve's to set")
    start_serve(host="127.0.0.1", port=8000)
    assert_refused(tls, {"config": str(config)}, "ssl_certfile is Ray Serve's to set")
    with pytest.raises(StartupError, match="without TLS already"):
        open_endpoint(ProxyOptions("127.0.0.1", 8000, certfile, keyfile))

    serve.shutdown()
    start_serve({"RAY_SERVE_ENABLE_HA_PROXY": "1"}, **tls)
    assert_refused({}, {"model": "m"}, f"{CONTROLLER_HOOK}={HAPROXY[CONTROLLER_HOOK]}")


def test_a_busy_port_ends_in_one_line_and_leaves_no_serve_behind(checkpoints):
    address = ray.get_runtime_context().gcs_address
    with socket.create_server(("127.0.0.1", 0)) as busy:
        flags = ["--address", address, "--port", busy.getsockname()[1], "--device", "cpu"]
        result = quire("serve", checkpoints[0], *flags, **private_places())
    assert "Traceback" not in result.stderr, result.stderr
    assert re.fullmatch(r"quire: .*already in use.*", result.stderr.splitlines()[-1])
    with pytest.raises(ValueError, match="SERVE_CONTROLLER_ACTOR"):
        serve_controller()
