"""A cluster after `quire serve --address` has returned: HTTPS, the proxy and the Hub.

The tests share one deployment of a private model.
"""

import os
import secrets
import ssl
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

import httpx
import psutil
import pytest
import ray

from cluster.ray_support.core import serve_controller
from cluster.ray_support.embedded import attach
from tests.certificates import make_certificate
from tests.cluster.running import (
    PATIENCE_S,
    Running,
    environment,
    eventually,
    free_port,
    greedy_tokens,
    quiet_ray,
    quire,
)
from tests.hub import local_hub

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
MODEL = "org/private"
PROMPT = [5, 17, 200, 41, 9]
GREEDY = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}


class Site:
    """One node. Left to itself, it asks an empty Hub, with no token and a cache of its own."""

    def __init__(self, folder, hub, empty_hub):
        self.folder = folder
        self.hub = hub
        self.port = free_port()
        self.address = f"127.0.0.1:{free_port()}"
        self.certfile, self.keyfile = make_certificate(folder / "tls")
        self.tls = ["--ssl-certfile", self.certfile, "--ssl-keyfile", self.keyfile]
        self.said = ""
        self.shell = {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": str(folder / "user"),
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": hub.token,
            "NCCL_DEBUG": "WARN",
            "NCCL_IB_HCA": "the shell's",
        }
        command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--head", "--block"]
        command += ["--port", self.address.split(":")[1], "--num-cpus", 4, "--num-gpus", 0]
        command += ["--ray-client-server-port", free_port(), "--include-dashboard", "false"]
        command += ["--dashboard-agent-listen-port", 0, "--temp-dir", folder / "ray"]
        command += ["--min-worker-port", 0, "--max-worker-port", 0]
        variables = {"HF_ENDPOINT": empty_hub.url, "HF_HOME": str(folder / "node"), "HF_TOKEN": ""}
        variables |= {"NCCL_IB_HCA": "the node's"}
        variables |= {"RAY_worker_niceness": "0", "RAY_enable_worker_prestart": "0"}
        self.running = Running(command, **quiet_ray(folder), **variables)

    def deploy(self, *flags):
        usual = ["--address", self.address, "--port", self.port, "--device", "cpu"]
        usual += ["--batch-dir", self.folder / "batches", "--num-gpu-blocks-override", 256]
        result = quire("serve", MODEL, *usual, *flags, **self.shell)
        self.said += result.stdout + result.stderr
        return result

    def serve(self, *flags):
        result = self.deploy(*flags)
        assert result.returncode == 0, result.stderr
        self.url = result.stdout.split()[-1]
        eventually(lambda: self.status() == 200)

    def client(self):
        trust = ssl.create_default_context(cafile=self.certfile)
        return httpx.Client(base_url=self.url, verify=trust, timeout=PATIENCE_S)

    def status(self):
        with suppress(httpx.TransportError), self.client() as http:
            return http.get("/health").status_code
        return None

    def tokens(self):
        body = {"model": MODEL, "prompt": PROMPT, "return_token_ids": True} | GREEDY
        with self.client() as http:
            response = http.post("/v1/completions", json=body)
        return response.is_success and response.json()["choices"][0]["token_ids"]

    def kill(self, title):
        victims = self.running.haproxies() if title == "haproxy" else self.running.processes(title)
        assert victims
        for victim in victims:
            with suppress(psutil.NoSuchProcess):
                victim.kill()
        eventually(lambda: not any(map(is_alive, victims)))


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.fixture(scope="module")
def site(checkpoints):
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,  # Short, for Ray's sockets.
        local_hub(f"hf_{secrets.token_hex()}") as hub,
        local_hub() as empty_hub,
    ):
        hub.push(MODEL, checkpoints[0])
        site = Site(Path(folder), hub, empty_hub)
        with site.running:
            try:
                site.running.printed("Ray runtime started")
                site.serve(*site.tls)
                attach(site.address, log_to_driver=False)
                yield site
            finally:
                ray.shutdown()
                site.running.process.kill()  # On SIGTERM, the head would drain for 30 s.


@pytest.fixture(scope="module")
def wanted(checkpoints):
    return [greedy_tokens(folder, PROMPT, GREEDY["max_tokens"]) for folder in checkpoints]


def assert_https_only_and_confined(site):
    assert site.url == f"https://127.0.0.1:{site.port}"
    with pytest.raises(httpx.TransportError):
        httpx.get(f"http://127.0.0.1:{site.port}/-/healthz")
    addresses = set()
    for process in site.running.haproxies() + site.running.processes("HAProxyManager"):
        with suppress(psutil.NoSuchProcess):
            addresses |= {c.laddr for c in process.net_connections() if c.status == "LISTEN"}
    assert ("127.0.0.1", site.port) in addresses
    assert all(ip_address(ip.removeprefix("::ffff:")).is_loopback for ip, _ in addresses)


def statuses_until_healthy(site):
    seen = set()
    started = time.monotonic()
    while 200 not in seen:
        assert time.monotonic() - started < PATIENCE_S
        seen.add(site.status())
        time.sleep(0.02)
    print(f"Healthy after {time.monotonic() - started:.1f} s")
    return seen


@pytest.mark.fault
def test_a_private_model_is_served_over_https_alone(site, wanted):
    assert site.tokens() == wanted[0]
    assert_https_only_and_confined(site)


@pytest.mark.fault
def test_replicas_have_the_deployers_settings_but_their_own_cache(site):
    actors = ray.util.list_named_actors(all_namespaces=True)
    (replica,) = [ray.get_actor(**actor) for actor in actors if "QuireReplica" in actor["name"]]
    variables = ray.get(replica.__ray_call__.remote(lambda _: dict(os.environ)))
    assert variables["NCCL_DEBUG"] == "WARN"
    assert variables["NCCL_IB_HCA"] == "the node's"
    assert variables["HF_HOME"] == str(site.folder / "node")


@pytest.mark.fault
def test_a_killed_haproxy_is_restarted_by_its_manager_with_its_routes(site, wanted):
    managers = site.running.processes("ray::HAProxyManager")
    site.kill("haproxy")
    assert statuses_until_healthy(site) <= {None, 200}
    assert site.running.processes("ray::HAProxyManager") == managers
    assert site.tokens() == wanted[0]
    assert_https_only_and_confined(site)


@pytest.mark.fault
@pytest.mark.parametrize("with_controller", [False, True])
def test_a_killed_manager_is_replaced_by_its_like(site, wanted, with_controller):
    if with_controller:
        site.kill("ray::ServeController")
        ray.get(serve_controller().get_routing_config_version.remote())
    orphans = site.running.haproxies()
    site.kill("ray::HAProxyManager")
    eventually(lambda: not any(map(is_alive, orphans)))
    assert statuses_until_healthy(site) <= {None, 200}
    assert site.tokens() == wanted[0]
    assert_https_only_and_confined(site)


@pytest.mark.fault
def test_a_renewed_certificate_is_served_and_a_broken_one_is_not(site):
    trusted = site.client()
    Path(site.keyfile).write_text("half written")
    for _ in range(10):
        assert trusted.get("/health").status_code == 200
        time.sleep(0.1)
    make_certificate(site.folder / "tls")
    eventually(lambda: site.status() == 200)  # It trusts only the new one.
    assert_https_only_and_confined(site)


@pytest.mark.fault
def test_a_deployment_without_tls_is_refused_in_one_line(site):
    result = site.deploy()
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert "with TLS from" in line
    assert site.status() == 200


@pytest.mark.fault
def test_a_replica_that_starts_after_a_push_has_the_deployed_weights(site, checkpoints, wanted):
    site.hub.push(MODEL, checkpoints[1])
    site.kill("QuireReplica")
    assert eventually(site.tokens) == wanted[0]


def test_llm_gives_its_token_to_ranks_on_the_cluster(site, checkpoints, wanted):
    site.hub.push("org/other", checkpoints[1])
    program = f"""
from engine import LLM, SamplingParams
llm = LLM("org/other", tensor_parallel_size=2, device="cpu", num_gpu_blocks_override=64)
print(list(llm.generate([{PROMPT}], SamplingParams(**{GREEDY}))[0].outputs[0].token_ids))
"""
    result = subprocess.run(
        [sys.executable, "-c", program],
        env=environment(RAY_ADDRESS=site.address, **site.shell),
        capture_output=True,
        text=True,
        timeout=PATIENCE_S,
    )
    site.said += result.stdout + result.stderr
    assert str(wanted[1]) in result.stdout, result.stderr


@pytest.mark.fault
def test_no_log_or_file_of_the_proxy_holds_the_key_or_the_token(site):
    (haproxy, *_) = site.running.haproxies()
    words = haproxy.cmdline()
    folders = [site.folder / "ray/session_latest/logs", Path(words[words.index("-f") + 1]).parent]
    files = [file for folder in folders for file in folder.rglob("*")]
    texts = {f: f.read_text(errors="replace") for f in files if f.is_file() and not f.is_symlink()}
    assert len(texts) > 20
    texts["terminal"] = site.said + site.running.output
    for secret in (site.hub.token, "PRIVATE KEY", Path(site.keyfile).read_text().splitlines()[1]):
        assert [place for place, text in texts.items() if secret in text] == []
