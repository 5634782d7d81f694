"""A trainer against two replicas of two ranks each, on real Ray, while ranks and replicas die."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import ray
from safetensors.torch import load_file

from cluster import connect
from engine import AdminClient, GroupSender, RequestError
from engine.transfer import buckets
from tests.cluster.running import eventually, greedy_tokens, metric, quire_serve

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]
PROMPT = [5, 17, 200, 41, 9]
GREEDY = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
STEPS = "quire_steps_total"
HEAD = "lm_head.weight"


@pytest.fixture(scope="module")
def server(checkpoints):
    flags = ["--device", "cpu", "--num-gpu-blocks-override", 2048, "--min-replicas", 2, "-tp", 2]
    flags += ["--admin-key", "boss", "--weights-root", Path(checkpoints[0]).parent]
    flags += ["--enable-sleep-mode"]
    with quire_serve(checkpoints[0], *flags) as server, connect(server.address) as server.client:
        server.admin = AdminClient(server.url, "boss")
        eventually(lambda: server.admin.get_world_size() == 4)
        yield server
    ray.shutdown()


@pytest.fixture(scope="module")
def tensors(checkpoints):
    return [load_file(Path(folder, "model.safetensors")) for folder in checkpoints]


@pytest.fixture(autouse=True)
def _small_buckets(monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 100_000)


def replicas(server):
    (found,) = server.client.status().values()
    return found


def assert_serves(server, folder, version, busy_replicas=2):
    """Asks until that many replicas have answered."""
    before = metric(server, STEPS)
    for turn in range(50):
        prompts = [[turn + 10, index + 10] * 200 for index in range(4)]
        with ThreadPoolExecutor() as pool:
            replies = pool.map(lambda p: server.ask(prompt=p, max_tokens=4, **GREEDY), prompts)
        for prompt, reply in zip(prompts, replies, strict=True):
            (choice,) = reply["choices"]
            assert choice["token_ids"] == greedy_tokens(folder, prompt, 4)
            assert choice["token_versions"] == [version] * 4
        after = metric(server, STEPS)
        if sum(after[name] > before.get(name, 0) for name in after) == busy_replicas:
            return
    raise AssertionError("a replica never answered")


def test_requests_are_kept_while_every_rank_gets_the_weights(server, checkpoints, tensors):
    def wait_for_steps():
        before = metric(server, STEPS)
        eventually(lambda: all(n > before[name] + 3 for name, n in metric(server, STEPS).items()))

    with ThreadPoolExecutor() as pool, GroupSender(server.admin, backend="gloo") as sender:
        bodies = [{"prompt": [n] * 300, "max_tokens": 7000, "request_id": str(n)} for n in (7, 8)]
        replies = [pool.submit(server.ask, **body, **GREEDY) for body in bodies]
        eventually(lambda: all(report["running"] for report in replicas(server).values()))
        wait_for_steps()
        server.admin.pause_generation(mode="keep")
        assert (sender.send(tensors[1], "first"), server.client.is_paused()) == (1, True)
        server.client.resume_generation()
        wait_for_steps()
        assert server.admin.abort(["7", "8"]) == 2
    for reply in replies:
        (choice,) = reply.result()["choices"]
        assert (choice["finish_reason"], set(choice["token_versions"])) == ("abort", {0, 1})
    assert server.admin.get_weight_version() == "first"
    assert_serves(server, checkpoints[1], 1)


def test_a_refusal_by_one_rank_is_every_replicas(server, checkpoints, tensors):
    head = tensors[0][HEAD].clone()
    head[-1] = float("nan")  # Among the last rank's rows.
    with GroupSender(server.client, backend="gloo") as sender:
        with pytest.raises(RequestError, match=f"{HEAD} holds a NaN"):
            sender.send({name: t for name, t in tensors[0].items() if name != HEAD} | {HEAD: head})
        assert server.post(prompt=PROMPT).status_code == 503
        assert sender.send(tensors[0]) == 2
    assert_serves(server, checkpoints[0], 2)


def test_kept_tensors_never_come_back_over_a_trainers(server, checkpoints, tensors):
    assert server.client.update_weights({HEAD: tensors[0][HEAD]}) == 3
    with GroupSender(server.admin, backend="gloo") as sender:
        assert sender.send(tensors[1]) == 4
    assert server.client.update_weights({"model.norm.weight": tensors[1]["model.norm.weight"]}) == 5
    assert_serves(server, checkpoints[1], 5)


@pytest.mark.parametrize(("victim", "version"), [("ray::Rank", 6), ("ray::DriverActor", 8)])
def test_a_replacement_serves_nothing_until_the_next_update(
    server, checkpoints, tensors, victim, version
):
    def owing():
        reports = replicas(server).values()
        return sorted(bool(report["weights_owed"]) for report in reports if report["ready"])

    with GroupSender(server.admin, backend="gloo") as sender:
        assert sender.send(tensors[0]) == version
        server.admin.pause_generation()
        server.running.processes(victim)[0].kill()
        eventually(lambda: owing() == [False, True])
        eventually(lambda: server.admin.get_world_size() == 4)
        assert server.admin.is_paused()
        server.admin.resume_generation()
        assert_serves(server, checkpoints[0], version, busy_replicas=1)
        with pytest.raises(RequestError, match="call init_weight_transfer_engine again"):
            sender.send(tensors[1])
        assert sender.send(tensors[1]) == version + 1
    assert_serves(server, checkpoints[1], version + 1)


def test_a_replica_that_starts_later_knows_what_kept_tensors_lack(server, checkpoints, tensors):
    assert server.client.update_weights({HEAD: tensors[1][HEAD]}) == 10
    owed = {len(tensors[1]) - 1, 0}
    server.running.processes("ray::DriverActor")[0].kill()
    eventually(lambda: {r["weights_owed"] for r in replicas(server).values() if r["ready"]} == owed)
    assert_serves(server, checkpoints[1], 10, busy_replicas=1)


def test_a_folder_under_the_root_reaches_all(server, checkpoints):
    assert server.admin.update_weights(Path(checkpoints[0]).name) == 11
    assert_serves(server, checkpoints[0], 11)


def test_a_sleep_outlasts_the_loss_of_a_rank_and_of_a_replica(server, checkpoints, tensors):
    def are_both_asleep():
        reports = [report for report in replicas(server).values() if report["ready"]]
        return len(reports) == 2 and all(report["weights_owed"] for report in reports)

    server.admin.sleep(2)
    eventually(are_both_asleep)
    before = replicas(server).keys()
    server.running.processes("ray::DriverActor")[0].kill()
    eventually(lambda: replicas(server).keys() != before and are_both_asleep())
    eventually(lambda: server.admin.get_world_size() == 4)
    server.running.processes("ray::Rank")[0].kill()
    eventually(lambda: len(server.running.processes("ray::Rank")) == 2)
    with pytest.raises(RequestError, match="the weights are asleep"):
        server.admin.update_weights(Path(checkpoints[1]).name)
    with ThreadPoolExecutor() as pool, GroupSender(server.admin, backend="gloo") as sender:
        waiting = pool.submit(server.ask, prompt=PROMPT, max_tokens=4, **GREEDY)
        server.client.wake_up(["weights"])
        version = sender.send(tensors[1])
        assert server.client.is_sleeping()
        server.client.wake_up(["kv_cache"])
        assert waiting.result()["choices"][0]["token_versions"] == [version] * 4
    assert_serves(server, checkpoints[1], version)


def test_an_update_does_not_wait_for_a_replica_that_is_gone(server, tensors):
    with GroupSender(server.admin, backend="gloo") as sender:
        sender.send(tensors[1])
        before = replicas(server).keys()
        server.running.processes("ray::DriverActor")[0].kill()
        eventually(lambda: replicas(server).keys() != before)
        with pytest.raises(RequestError, match="call init_weight_transfer_engine again"):
            sender.send(tensors[0])
