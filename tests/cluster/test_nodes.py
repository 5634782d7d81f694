"""Several local nodes under Ray's real autoscaler: scaling, faults, updates and `ray://`."""

import itertools
import json
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import ray

from cluster import connect
from cluster.ray_support.embedded import CLIENT_ATTEMPTS
from engine import SamplingParams
from tests.cluster.links import reset_link
from tests.cluster.mixed import assert_same, joined, mixed_bodies, read_events
from tests.cluster.running import (
    Running,
    environment,
    eventually,
    free_port,
    greedy_tokens,
    metric,
    quiet_ray,
    quire,
    read_stream,
    streams_through,
    through,
)
from tests.servers import Server

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
PROMPT = [5, 17, 200, 41, 9]
STREAMS = [{"prompt": [*PROMPT, index], "max_tokens": 600} for index in range(32)]
LENGTH = 250
MIXED = mixed_bodies(32, LENGTH)
TWO = ["--min-replicas", 2, "--hang-timeout-s", 8]
PROVIDER = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"


class Cluster(Server):
    """A head without CPUs, and up to four nodes with room for one rank each."""

    def __init__(self, folder, model):
        self._folder, self._model, self._port = folder, model, free_port()
        super().__init__(f"http://127.0.0.1:{self._port}")
        self.address, self.client_port = f"127.0.0.1:{free_port()}", free_port()
        node = {"resources": {"CPU": 1, "object_store_memory": 2**27}, "node_config": {}}
        config = {
            "cluster_name": "test",
            "max_workers": 4,
            "idle_timeout_minutes": 0.2,
            "provider": {
                "type": "external",
                "module": PROVIDER,
                "gcs_address": self.address,
                "use_node_id_as_ip": True,
                "disable_node_updaters": True,
                "disable_launch_config_check": True,
            },
            "head_node_type": "ray.head.default",
            "available_node_types": {
                "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
                "worker": node | {"min_workers": 0, "max_workers": 4},
            },
            "auth": {},
            "upscaling_speed": 10,
            "file_mounts": {},
            "cluster_synced_files": [],
            "file_mounts_sync_continuously": False,
        }
        for stage in ("initialization", "setup", "head_setup", "worker_setup"):
            config[f"{stage}_commands"] = []
        config |= {"head_start_ray_commands": [], "worker_start_ray_commands": []}
        (folder / "nodes.yaml").write_text(json.dumps(config))
        command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--head", "--block"]
        command += ["--port", self.address.split(":")[1], "--num-cpus", 0, "--num-gpus", 0]
        command += ["--ray-client-server-port", self.client_port, "--include-dashboard", "false"]
        command += ["--dashboard-agent-listen-port", 0, "--temp-dir", folder / "ray"]
        command += ["--min-worker-port", 0, "--max-worker-port", 0]
        command += ["--autoscaling-config", folder / "nodes.yaml"]
        variables = {"RAY_FAKE_CLUSTER": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
        self.running = Running(command, **quiet_ray(folder), **variables, RAY_worker_niceness="0")

    def deploy(self, *flags):
        usual = ["--address", self.address, "--port", self._port, "--device", "cpu"]
        usual += ["--batch-dir", self._folder / "batches", "--num-gpu-blocks-override", 4096]
        return quire("serve", self._model, *usual, *flags)

    def serve(self, replicas, *flags):
        result = self.deploy(*flags)
        assert result.returncode == 0, result.stderr
        eventually(lambda: self.replicas() == replicas and self.http.get("/health").is_success)
        return result.stderr

    def replicas(self):
        return len(metric(self, "quire_kv_pages")) if self.http.get("/metrics").is_success else 0

    def nodes(self):
        """The raylets of the nodes that the autoscaler added."""
        raylets = [p for p in self.running.processes("raylet") if p.name() == "raylet"]
        return sorted(raylets, key=lambda process: process.create_time())[1:]


@pytest.fixture(scope="module")
def cluster(checkpoints):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # Short, for Ray's sockets.
        cluster = Cluster(Path(folder), checkpoints[0])
        with cluster.running:
            cluster.running.printed("Ray runtime started")
            yield cluster
            ray.shutdown()
            for log in Path(folder).glob("ray/session_latest/logs/worker-*.err"):
                if ":actor_name:DriverActor" in (text := log.read_text()):
                    print(text)
            cluster.running.process.kill()  # On SIGTERM, the head would drain for 30 s.


def test_load_adds_replicas_and_nodes_and_no_request_fails(cluster, checkpoints):
    scaling = ["--max-replicas", 3, "--upscale-delay-s", 2, "--downscale-delay-s", 5]
    assert "waiting for its autoscaler" in cluster.serve(1, "--max-num-seqs", 4, *scaling)
    with connect(cluster.address) as client:  # Later replicas must get these weights too.
        assert client.update_weights(checkpoints[1]) == 1
    wanted, senders, endings = greedy_tokens(checkpoints[1], PROMPT, 8), [16], []
    over = threading.Event()

    def keep_sending(index):
        while index < senders[0] and not over.is_set():
            ending, tokens = read_stream(cluster, {"prompt": PROMPT, "max_tokens": 300})
            endings.append((ending, len(tokens), tokens[:8] == wanted))

    def all_have_worked():
        done = metric(cluster, "quire_requests_total", outcome="ok")
        return len(done) == 3 and all(done.values())

    with ThreadPoolExecutor(16) as pool:
        sending = pool.map(keep_sending, range(16))
        try:
            eventually(all_have_worked, 900)
            assert len(cluster.nodes()) == 3
            senders[0] = 2
            eventually(lambda: cluster.replicas() == 1 and len(cluster.nodes()) == 1, 600)
        finally:
            over.set()
        list(sending)
    print("autoscaling:", Counter(endings))
    assert set(endings) == {("finished", 300, True)}


@pytest.fixture(scope="module")
def undisturbed(cluster):
    cluster.serve(2, *TWO)
    return [joined(text) for text in through(cluster, read_events, MIXED, fault=None)]


class Victim:
    """The processes of one replica, on a node of its own."""

    def __init__(self, cluster):
        self.rank = cluster.running.processes("ray::Rank")[0]
        self.node = self.rank.parent()
        self.driver, self.replica = (
            next(p for p in cluster.running.processes(title) if p.ppid() == self.node.pid)
            for title in ("ray::DriverActor", "ray::ServeReplica")
        )

    def kill_node(self):
        """With only its raylet gone, a replica lives on for long enough to finish its streams."""
        for process in [self.node, *self.node.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


RESTARTS, MOVES = "quire_worker_restarts_total", "quire_moved_requests_total"
FAULTS = {  # With the figure that shows the recovery.
    "kill a rank": (lambda victim: victim.rank.kill(), RESTARTS),
    "stop a rank": (lambda victim: victim.rank.suspend(), RESTARTS),
    "reset a link": (lambda victim: reset_link(victim.rank), RESTARTS),
    "kill a driver": (lambda victim: victim.driver.kill(), MOVES),
    "kill a replica": (lambda victim: victim.replica.kill(), MOVES),
    "stop a replica": (lambda victim: victim.replica.suspend(), MOVES),
    "kill a node": (Victim.kill_node, MOVES),
    "send SIGTERM to a node": (lambda victim: victim.node.terminate(), None),
}


@pytest.mark.fault
@pytest.mark.parametrize("fault", FAULTS)
def test_every_stream_finishes_with_the_tokens_of_an_undisturbed_run(cluster, undisturbed, fault):
    def is_whole():
        reports = [report for model in client.status().values() for report in model.values()]
        ranks = cluster.running.processes("ray::Rank")
        return [report["ready"] for report in reports] == [True, True] and len(ranks) == 2

    def python_tokens(_, seed, on_piece):
        params = SamplingParams(seed=seed, max_tokens=LENGTH, ignore_eos=True)
        pieces = client.stream(PROMPT, params)
        return [token for piece in pieces for token in on_piece() or piece.outputs[0].token_ids]

    def read(server, asked, on_event):
        return (read_events if isinstance(asked, dict) else python_tokens)(server, asked, on_event)

    strike, figure = FAULTS[fault]
    with connect(cluster.address) as client:
        eventually(is_whole, 600)
        # A new replica's first grammar takes as long as a whole stream.
        through(cluster, read_events, [body | {"max_tokens": 1} for body in MIXED], fault=None)
        seeds = [0, 1, 2, 3]
        wanted = through(cluster, python_tokens, seeds, fault=None)
        victim, before = Victim(cluster), metric(cluster, figure)
        got = through(cluster, read, MIXED + seeds, lambda: strike(victim))
        for text, same in zip(got, undisturbed, strict=False):
            assert_same(joined(text), same)
        assert got[len(MIXED) :] == wanted
        after = metric(cluster, figure)
        assert not figure or any(after[name] > before.get(name, 0) for name in after)
        eventually(lambda: not victim.rank.is_running() or victim.rank.status() == "zombie")
        eventually(is_whole, 600)


def test_a_rolling_update_cuts_no_stream_and_refuses_no_request(cluster, tmp_path):
    cluster.serve(2, "--min-replicas", 2)
    old, endings = set(metric(cluster, "quire_kv_pages")), []
    (gateway,) = cluster.running.processes("QuireGateway")
    changes = ["--max-num-seqs", 64, "--batch-dir", tmp_path]  # For the replicas, and the gateway.

    def update():
        with ThreadPoolExecutor() as pool:
            updating = pool.submit(cluster.serve, 2, "--min-replicas", 2, *changes)
            for index in itertools.takewhile(lambda _: not updating.done(), itertools.count()):
                endings.append(read_stream(cluster, {"prompt": [index % 200], "max_tokens": 50})[0])
            updating.result()

    results = streams_through(
        cluster, [body | {"max_tokens": 2000} for body in STREAMS[:8]], update
    )
    endings += [ending for ending, _ in results]
    print("rolling update:", Counter(endings))
    assert set(endings) == {"finished"}
    assert not old & set(metric(cluster, "quire_kv_pages"))
    eventually(lambda: gateway not in cluster.running.processes("QuireGateway"))


@pytest.mark.fault
def test_an_update_outlives_a_replica_that_dies_while_starting(cluster):
    cluster.serve(1)
    old = set(cluster.running.processes("QuireReplica"))
    with ThreadPoolExecutor() as pool:
        updating = pool.submit(cluster.serve, 1, "--max-num-seqs", 48)
        eventually(lambda: set(cluster.running.processes("QuireReplica")) - old)
        (starting,) = set(cluster.running.processes("QuireReplica")) - old
        starting.kill()
        updating.result()
    eventually(lambda: not old & set(cluster.running.processes("QuireReplica")))
    assert read_stream(cluster, {"prompt": PROMPT, "max_tokens": 5})[0] == "finished"


def test_an_update_that_cannot_start_says_why_and_an_old_replica_serves_on(cluster, tmp_path):
    cluster.serve(2, "--min-replicas", 2)
    result = cluster.deploy("--min-replicas", 2, "--tokenizer", tmp_path)
    assert result.returncode == 1
    assert "quire: can't load a tokenizer" in result.stderr
    assert read_stream(cluster, {"prompt": PROMPT, "max_tokens": 5})[0] == "finished"


def test_ranks_on_two_nodes_serve_a_remote_client(cluster, checkpoints):
    cluster.serve(1, "--tensor-parallel-size", 2)
    eventually(lambda: len(cluster.running.processes("ray::Rank")) == 2)
    assert len({rank.ppid() for rank in cluster.running.processes("ray::Rank")}) == 2
    program = f"""
import asyncio, sys, time
from cluster import connect
from engine import RequestError, SamplingParams

with connect("ray://127.0.0.1:{cluster.client_port}") as client:
    params = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True)
    print(asyncio.run(client.agenerate({PROMPT}, params))[0].outputs[0].token_ids)
    print([t for piece in client.stream({PROMPT}, params) for t in piece.outputs[0].token_ids])
    stream = client.stream("Hi", SamplingParams(max_tokens=8000, ignore_eos=True))
    next(stream)
    stream.close()
    try:
        client.generate([9999])
    except RequestError as error:
        print(error.param)
    time.sleep(3)
    while any(r["running"] for model in client.status().values() for r in model.values()):
        time.sleep(0.5)
assert "torch" not in sys.modules
"""
    result = subprocess.run(
        [sys.executable, "-c", program], env=environment(), capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    wanted = greedy_tokens(checkpoints[0], PROMPT, 40)
    assert result.stdout.splitlines() == [str(wanted), str(wanted), "prompt"]
    assert sum(metric(cluster, "quire_generated_tokens_total").values()) < 8000

    with connect(cluster.address) as client:  # The far rank's node dies, and the driver lives.
        driver = cluster.running.processes("ray::DriverActor")[0]
        (far,) = [r for r in cluster.running.processes("ray::Rank") if r.ppid() != driver.ppid()]
        stream = client.stream(
            PROMPT, SamplingParams(temperature=0, max_tokens=400, ignore_eos=True)
        )
        tokens = next(stream).outputs[0].token_ids
        body = {"prompt": PROMPT, "max_tokens": 400}
        victims = [far.parent(), far]
        (over_http,) = streams_through(cluster, [body], lambda: [each.kill() for each in victims])
        tokens += [token for piece in stream for token in piece.outputs[0].token_ids]
    assert (len(tokens), tokens[:40]) == (400, wanted)
    assert over_http == ("finished", tokens)
    # No node had room, so the replica gave it up. With no other there, it came back.
    assert set(metric(cluster, MOVES).values()) == {1}
    assert set(metric(cluster, "quire_worker_restarts_total").values()) == {1}


@pytest.mark.parametrize("deaths", [1, CLIENT_ATTEMPTS])
def test_a_remote_client_tries_again_when_its_server_dies_while_starting(cluster, deaths):
    cluster.serve(1)
    address = f"ray://127.0.0.1:{cluster.client_port}"
    program = f"import cluster; print(len(cluster.connect({address!r}).status()))"
    seen = set(cluster.running.processes("specific-server"))
    with ThreadPoolExecutor() as pool:
        command = [sys.executable, "-c", program]
        client = pool.submit(
            subprocess.run, command, env=environment(), capture_output=True, text=True
        )
        killed = 0
        while killed < deaths and not client.done():
            for process in set(cluster.running.processes("specific-server")) - seen:
                seen.add(process)
                killed += 1
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        result = client.result()
    assert killed
    if deaths < CLIENT_ATTEMPTS:
        assert result.stdout == "1\n", result.stderr
    else:
        assert "ray_client_server" in result.stderr.splitlines()[-1]  # The log that says why.
