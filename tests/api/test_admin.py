"""A trainer's routes on one engine: who may call them, and what they do."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
from safetensors.torch import load_file

from cluster.keys import load_keys
from cluster.settings import load_server
from engine import AdminClient, GroupSender, RequestError, StartupError
from engine.api.admin.routes import QUESTIONS, ROUTES
from engine.api.drain import Drain
from engine.transfer import buckets
from tests.cluster.running import greedy_tokens, metric
from tests.servers import EngineThread, named_events, wait_until
from tests.tiny import save_tiny

PROMPT = [5, 17, 200, 41, 9]
GREEDY = {"prompt": PROMPT, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
ENDLESS = GREEDY | {"max_tokens": 8000}
HELLO = [{"role": "user", "content": "Hello"}]
INDEX = "model.safetensors.index.json"
AS_ADMIN = {"Authorization": "Bearer boss"}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    for seed, name in enumerate(["old", "new"]):
        save_tiny(root / name, seed=seed, max_position_embeddings=8192)
    return root


@pytest.fixture(scope="module")
def thread(root):
    with EngineThread(root / "old", enable_sleep_mode=True) as thread:
        yield thread


@pytest.fixture(scope="module")
def started(thread, root):
    keys = load_keys("user", None, admin_key="boss", root=str(root))
    with thread.serve(api_key="user", keys=keys) as server:
        yield server


@pytest.fixture
def server(started):
    started.admin = AdminClient(started.url, "boss")
    started.version = started.admin.update_weights("old")
    started.admin.resume_generation()
    return started


def order(server, path, **options):
    return server.http.post(path, headers=AS_ADMIN, **options)


def served(server):
    (choice,) = server.ask(**GREEDY, max_tokens=6)["choices"]
    return choice["token_versions"], choice["token_ids"]


def wait_for_steps(server):
    engine = server.service.engine
    before = engine.stats.steps
    wait_until(lambda: engine.stats.steps > before + 3)


def wait_for(server, **stats):
    engine = server.service.engine
    wait_until(lambda: all(getattr(engine.stats, name) == n for name, n in stats.items()))


def test_the_routes_need_the_admin_key_and_are_absent_without_one(server, thread):
    keyless = load_keys(None, None, admin_key="boss")
    with thread.serve() as plain, thread.serve(keys=keyless) as open_server:
        for path, route in ROUTES.items():
            method = "GET" if route in QUESTIONS else "POST"
            assert plain.http.request(method, path, headers=AS_ADMIN).status_code == 404
            for guarded in (server, open_server):
                assert guarded.http.request(method, path).status_code == 401
        assert open_server.post(prompt="Hi").status_code == 200
        with pytest.raises(RequestError, match="start it with weights_root"):
            AdminClient(open_server.url, "boss").update_weights("new")
    in_url = server.url.replace("//", "//trainer:boss@")
    assert httpx.get(f"{in_url}/is_paused").json() == {"is_paused": False}
    assert httpx.get(f"{in_url}/v1/models").status_code == 200
    assert httpx.get(f"{in_url}/is_paused".replace("boss", "user")).status_code == 401


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"api_key": "same", "admin_key": "same"}, "must differ"),
        ({"admin_key": " "}, "admin_key is empty"),
        ({"admin_key": 12}, "admin_key must be text"),
        ({"weights_root": "."}, "needs admin_key"),
        ({"admin_key": "k", "weights_root": "absent"}, "not a folder"),
    ],
)
def test_wrong_settings_stop_the_start(settings, message):
    with pytest.raises(StartupError, match=message):
        load_server(settings)


def test_the_key_may_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("QUIRE_ADMIN_KEY", "boss")
    assert load_server({}).keys == load_keys(None, None, admin_key="boss")


def test_the_client_takes_a_key_as_it_is_read_from_a_file(server):
    assert not AdminClient(server.url, "boss\n").is_paused()


def test_a_folder_is_read_only_under_the_root(server, root, tmp_path):
    outside = shutil.copytree(root / "new", tmp_path / "outside")
    (root / "link").symlink_to(outside)
    for name in ("linked", "indexed"):
        shutil.copytree(outside, root / name, ignore=shutil.ignore_patterns("*.safetensors"))
    weights = outside / "model.safetensors"
    (root / "linked" / weights.name).symlink_to(weights)
    index = {"weight_map": dict.fromkeys(load_file(weights), str(weights))}
    (root / "indexed" / INDEX).write_text(json.dumps(index))
    for given in (outside, os.path.relpath(outside, root), "link", "linked", "indexed"):
        with pytest.raises(RequestError, match="outside weights_root"):
            server.admin.update_weights(given)
    for given in ("org/absent", "a\0b", ""):
        with pytest.raises(RequestError, match="can't use"):
            server.admin.update_weights(given)
    assert server.admin.update_weights(root / "new") == server.version + 1
    assert served(server) == ([server.version + 1] * 6, greedy_tokens(root / "new", PROMPT, 6))


@pytest.mark.parametrize(
    ("name", "text"),
    [("config.json", "[" * 100_000), (INDEX, "[" * 100_000), (INDEX, '{"weight_map": {"a": 5}}')],
    ids=["config", "index", "shard"],
)
def test_a_damaged_folder_is_refused_and_the_engine_goes_on(server, root, tmp_path, name, text):
    folder = shutil.copytree(root / "new", root / tmp_path.name)
    (folder / name).write_text(text)
    if name == INDEX:
        (folder / "model.safetensors").unlink()
    with pytest.raises(RequestError, match=folder.name):
        server.admin.update_weights(folder)
    assert served(server)[0] == [server.version] * 6


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/pause?mode=stop", None, "mode must be one of"),
        ("/pause?clear_cache=perhaps", None, "clear_cache"),
        ("/pause?wait_for_inflight_requests=true", None, "no field 'wait_for_inflight_requests'"),
        ("/pause?model=other", None, "is not served here"),
        ("/abort_requests", {"request_ids": "one"}, "request_ids"),
        ("/abort_requests", [], "JSON"),
        ("/init_weight_transfer_engine", {"init_info": {}}, "master_address"),
        ("/update_weights", {}, "update_info"),
        ("/update_weights", {"update_info": {"ipc_handles_pickled": "gAQ="}}, "unknown field"),
        ("/finish_weight_update", {}, "no update is open"),
    ],
)
def test_a_wrong_order_is_refused_by_name_and_changes_nothing(server, path, body, message):
    response = order(server, path, json=body)
    assert (response.status_code // 100, message in response.text) == (4, True), response.text
    assert served(server)[0] == [server.version] * 6


def test_a_stream_is_kept_through_an_update_by_a_group(server, root):
    with ThreadPoolExecutor() as pool, GroupSender(server.admin, backend="gloo") as sender:
        chunks = pool.submit(server.stream, **ENDLESS, request_id="mine")
        wait_for(server, running=1)
        wait_for_steps(server)
        assert order(server, "/pause?mode=keep&clear_cache=false").json() == {"status": "paused"}
        assert sender.send(load_file(root / "new" / "model.safetensors"), "7") == server.version + 1
        assert (server.admin.is_paused(), server.admin.get_weight_version()) == (True, "7")
        server.admin.resume_generation()
        server.admin.reset_prefix_cache(reset_running_requests=True)
        wait_for_steps(server)
        assert server.admin.abort("cmpl-mine") == 1
    choices = [chunk["choices"][0] for chunk in chunks.result()]
    versions = [version for choice in choices for version in choice["token_versions"]]
    assert len(versions) == sum(len(choice["token_ids"]) for choice in choices)
    assert (versions, set(versions)) == (sorted(versions), {server.version, server.version + 1})
    assert choices[-1]["finish_reason"] == "abort"


def test_half_an_update_gives_503_and_leaves_the_way_to_mend_it(server, root, monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 1)
    tensors = load_file(root / "new" / "model.safetensors")

    def interrupted():
        yield from tensors.items()
        raise KeyboardInterrupt

    with GroupSender(server.admin, backend="gloo") as sender:
        with pytest.raises(KeyboardInterrupt):
            sender.send(interrupted())
        refusal = server.post(**GREEDY)
        assert (refusal.status_code, refusal.json()["error"]["code"]) == (503, "weights_incomplete")
        assert server.http.get("/health").status_code == 200
        assert min(metric(server, "quire_weights_owed").values()) > 0
        sender.send(tensors)
    assert served(server)[1] == greedy_tokens(root / "new", PROMPT, 6)


def test_every_protocol_says_that_a_request_was_aborted(server):
    server.admin.pause_generation()
    bodies = {
        "/v1/completions": {"prompt": PROMPT, "echo": True, "logprobs": 1, "n": 2},
        "/v1/chat/completions": {"messages": HELLO, "logprobs": True},
        "/v1/responses": {"input": "Hello", "store": False, "stream": True},
        "/v1/messages": {"messages": HELLO, "max_tokens": 9, "model": "tiny"},
    }
    with ThreadPoolExecutor(len(bodies)) as pool:
        asked = [
            pool.submit(server.http.post, url, json=body, headers={"X-Request-Id": url})
            for url, body in bodies.items()
        ]
        wait_for(server, waiting=5)
        assert server.admin.abort(["/v1/messages", "/v1/responses"]) == 2
        assert order(server, "/abort_requests").json() == {"status": "aborted", "aborted": 2}
    completion, chat, response, message = (each.result() for each in asked)
    for choice in completion.json()["choices"]:
        assert choice["finish_reason"] == "abort"
        assert {len(column) for column in choice["logprobs"].values()} == {len(PROMPT)}
    assert chat.json()["choices"][0]["finish_reason"] == "abort"
    assert named_events(response.text)[-1]["type"] == "response.incomplete"
    assert message.json()["stop_reason"] == "pause_turn"


def test_a_batch_runs_an_aborted_line_again(server, thread, tmp_path):
    line = {"custom_id": "a", "method": "POST", "url": "/v1/completions"}
    line["body"] = GREEDY | {"max_tokens": 6}
    server.admin.pause_generation()
    with thread.serve(batch_dir=tmp_path) as keeping:
        client = keeping.openai
        file = client.files.create(file=("in.jsonl", json.dumps(line).encode()), purpose="batch")
        batch = client.batches.create(
            input_file_id=file.id, endpoint=line["url"], completion_window="24h"
        )
        wait_for(server, waiting=1)
        server.admin.pause_generation(mode="abort")
        server.admin.resume_generation()
        wait_until(lambda: client.batches.retrieve(batch.id).status == "completed")
        row = client.files.content(client.batches.retrieve(batch.id).output_file_id).json()
    assert row["response"]["body"]["choices"][0]["token_ids"] == served(server)[1]


def test_an_abort_passes_a_pause_that_waits(server):
    with ThreadPoolExecutor() as pool:
        first = pool.submit(server.ask, **ENDLESS)
        wait_for(server, running=1)
        pause = pool.submit(server.admin.pause_generation, mode="wait")
        wait_until(lambda: server.service.engine._answers)
        behind = pool.submit(server.ask, **ENDLESS, request_id="behind")
        wait_until(lambda: server.admin.abort("behind"))
        assert behind.result()["choices"][0]["token_ids"] == []
        assert (pause.done(), server.admin.is_paused()) == (False, False)
        order(server, "/abort_requests")
    assert (first.result()["choices"][0]["finish_reason"], server.admin.is_paused()) == (
        "abort",
        True,
    )


def test_a_draining_server_can_still_be_resumed(server, thread):
    drain = Drain()
    drain.has_begun = True
    server.admin.pause_generation()
    with thread.serve(keys=load_keys(None, None, admin_key="boss"), drain=drain) as draining:
        assert draining.post(prompt="Hi").status_code == 503
        AdminClient(draining.url, "boss").resume_generation()
    assert not server.admin.is_paused()


def test_a_request_waits_through_vllms_round_of_sleep(server, root):
    with ThreadPoolExecutor() as pool, GroupSender(server.admin, backend="gloo") as sender:
        running = pool.submit(server.ask, **ENDLESS)
        wait_for_steps(server)
        assert order(server, "/sleep?level=2").status_code == 200
        assert running.result()["choices"][0]["finish_reason"] == "abort"
        waiting = pool.submit(served, server)
        wait_for(server, waiting=1)
        assert (server.http.get("/health").status_code, server.admin.is_sleeping()) == (200, True)
        assert order(server, "/wake_up?tags=weights").json() == {"status": "sleeping"}
        version = sender.send(load_file(root / "new" / "model.safetensors"))
        assert order(server, "/wake_up?tags=weights&tags=kv_cache").json() == {"status": "awake"}
        assert waiting.result() == ([version] * 6, greedy_tokens(root / "new", PROMPT, 6))


def test_a_reload_mends_what_level_2_dropped(server):
    expected = served(server)
    server.admin.sleep(2)
    server.admin.wake_up()
    assert server.post(**GREEDY).json()["error"]["code"] == "weights_incomplete"
    server.admin.reload_weights()
    assert served(server) == expected


def test_a_trainer_that_was_overtaken_has_no_part_in_the_others_update(server, root, monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 50_000)
    other = AdminClient(server.url, "boss")

    def overtaken():
        for index, pair in enumerate(load_file(root / "new" / "model.safetensors").items()):
            if index == 1:  # No bucket is full yet.
                other.start_weight_update(trainer_id="second")
            yield pair

    with GroupSender(server.admin, backend="gloo") as sender:
        with pytest.raises(RequestError, match="the open update is another trainer's"):
            sender.send(overtaken())
        with pytest.raises(RequestError, match="the open update is another trainer's"):
            other.finish_weight_update()
        version = other.finish_weight_update(trainer_id="second")
        assert served(server) == ([version] * 6, greedy_tokens(root / "old", PROMPT, 6))


def test_a_bucket_is_never_taken_from_another_trainers_group(server, root):
    tensors = load_file(root / "new" / "model.safetensors")
    first, second = (GroupSender(server.admin, backend="gloo") for _ in range(2))
    with first, second:
        first.send(tensors)
        second.send(tensors)
        with pytest.raises(RequestError, match="the joined group is another trainer's"):
            first.send(tensors)
        second.send(tensors)


def test_trls_clients_drive_it_as_far_as_they_need_no_vllm(server, root, monkeypatch):
    trl = pytest.importorskip("trl.generation.vllm_client")
    from accelerate import PartialState
    from trl.generation.async_vllm_client import AsyncVLLMClient

    url = server.url.replace("//", "//trl:boss@")
    with pytest.raises(ImportError, match="vLLM is not installed"):
        trl.VLLMClient(url)
    monkeypatch.setattr(trl, "is_vllm_available", lambda: True)
    client = trl.VLLMClient(url)
    made = client.generate([PROMPT], n=2, temperature=0, max_tokens=6)
    assert made["completion_ids"] == [greedy_tokens(root / "old", PROMPT, 6)] * 2
    whole = PROMPT + made["completion_ids"][0]
    scored = client.get_sequence_logprobs([whole], [len(PROMPT)], top_logprobs=1)
    assert np.allclose(scored["actual_logprobs"][0], made["logprobs"][0], rtol=0, atol=1e-4)
    assert len(client.chat([HELLO], max_tokens=3)["completion_ids"][0]) == 3
    client.reset_prefix_cache()
    with client.weight_update():
        assert client.get_world_size() == 1
    assert served(server)[0] == [server.version + 1] * 6
    with pytest.raises(RuntimeError, match="has no weight-transfer engine"):
        client.init_communicator()

    PartialState(cpu=True)  # Its log needs that.
    steering = AsyncVLLMClient(url)
    steering.wait_for_server_ready()
    steering.pause()
    assert (server.admin.is_paused(), steering.get_dtype()) == (True, "torch.float32")

    class ThroughTrl(AdminClient):
        """TRL's calls, with our sender in the place of vLLM's."""

        def init_weight_transfer_engine(self, request, trainer_id):
            steering.init_weight_transfer_engine(request["init_info"])

        def start_weight_update(self, trainer_id):
            steering.start_weight_update()

        def update_weights(self, weights, trainer_id):
            steering.update_weights(weights["update_info"])

        def finish_weight_update(self, weight_version, trainer_id):
            steering.finish_weight_update()

    with GroupSender(ThroughTrl(server.url, "boss"), backend="gloo") as sender:
        sender.send(load_file(root / "new" / "model.safetensors"))
    steering.resume()
    assert served(server) == ([server.version + 2] * 6, greedy_tokens(root / "new", PROMPT, 6))
