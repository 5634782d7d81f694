"""Adapters on two replicas behind a gateway that has another model too, on real Ray."""

import asyncio
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray
import yaml

from cluster import connect
from engine import AdminClient, LoRARequest, RequestError, SamplingParams
from tests.adapters import error_of, load_adapted, save_adapter
from tests.api.test_lora import PROMPT, SCORED, assert_is_pefts, line, parents
from tests.cluster.running import eventually, metric, quire_serve, read_stream, streams_through

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]
STEPS = "quire_steps_total"


@pytest.fixture(scope="module")
def root(checkpoints, tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    shutil.copytree(checkpoints[0], root / "base")
    for seed, name in enumerate("ab"):
        save_adapter(root / "base", root / name, seed=seed)
    return root


@pytest.fixture(scope="module")
def server(root, checkpoints):
    modules = [f"first={root}/a", {"name": "second", "path": f"{root}/b"}]
    modules.append(f"moving={shutil.copytree(root / 'a', root / 'moving')}")
    main = {"served_model_name": "main", "min_replicas": 2, "enable_lora": True, "max_loras": 2}
    other = {"model": checkpoints[1], "served_model_name": "other", "min_replicas": 0}
    models = [main | {"model": f"{root}/base", "lora_modules": modules}, other]
    (root / "quire.yaml").write_text(yaml.safe_dump({"models": models}))
    flags = ["--config", root / "quire.yaml", "--device", "cpu", "--num-gpu-blocks-override", 2048]
    flags += ["--admin-key", "boss", "--weights-root", root]
    with quire_serve(*flags) as server, connect(server.address, model="main") as server.client:
        server.admin = AdminClient(server.url, "boss", model="main")
        eventually(lambda: server.admin.get_world_size() == 2)
        yield server
    ray.shutdown()


def assert_both_serve(server, root, name, folder):
    before = metric(server, STEPS, model_name="main")
    for _ in range(50):
        with ThreadPoolExecutor() as pool:
            for reply in pool.map(lambda _: server.ask(model=name, **SCORED), range(4)):
                assert reply["model"] == name
                assert_is_pefts(reply, root, folder)
        after = metric(server, STEPS, model_name="main")
        if sum(after[each] > before.get(each, 0) for each in after) == 2:
            return
    raise AssertionError("a replica never answered")


def test_the_gateway_lists_and_routes_the_first_adapters(server, root):
    adapters = dict.fromkeys(["first", "second", "moving"], "main")
    assert parents(server) == {"main": None, "other": None} | adapters
    assert_both_serve(server, root, "second", "b")
    assert "'first' or 'second'" in server.post(model="third", **SCORED).text


def test_a_load_reaches_all_replicas_before_it_returns(server, root):
    server.admin.load_lora_adapter("live", "a")
    assert_both_serve(server, root, "live", "a")
    server.admin.load_lora_adapter("live", "b", load_inplace=True)
    assert_both_serve(server, root, "live", "b")
    with pytest.raises(RequestError, match="set load_inplace"):
        server.admin.load_lora_adapter("live", "a")
    with pytest.raises(RequestError, match="'other' is in use"):
        server.admin.load_lora_adapter("other", "a")
    server.admin.unload_lora_adapter("live")
    assert server.post(model="live", **SCORED).status_code == 404


def test_a_batch_may_name_an_adapter_as_soon_as_it_is_loaded(server, root):
    client = server.openai
    content = (line("fresh") + line("main") + line("first")).encode()
    file = client.files.create(file=("in.jsonl", content), purpose="batch")
    server.admin.load_lora_adapter("fresh", "b")
    batch = client.batches.create(
        input_file_id=file.id, endpoint="/v1/completions", completion_window="24h"
    )
    eventually(lambda: client.batches.retrieve(batch.id).status == "completed")
    rows = client.files.content(client.batches.retrieve(batch.id).output_file_id).iter_lines()
    for row, folder in zip(rows, ["b", None, "a"], strict=True):
        assert_is_pefts(json.loads(row)["response"]["body"], root, folder)


def test_a_batch_keeps_no_line_that_ran_after_its_adapter_had_gone(server, root):
    def state():
        return client.batches.retrieve(batch.id)

    client = server.openai
    quick = json.loads(line("policy", max_tokens=1))
    lines = (json.dumps(quick | {"custom_id": str(n)}) for n in range(20_000))
    file = client.files.create(file=("in.jsonl", "\n".join(lines).encode()), purpose="batch")
    server.client.add_lora(LoRARequest("policy", 60, root / "a"))
    batch = client.batches.create(
        input_file_id=file.id, endpoint="/v1/completions", completion_window="24h"
    )
    eventually(lambda: state().request_counts.completed)
    server.client.remove_lora(60)
    server.client.add_lora(LoRARequest("policy", 60, root / "b"))
    eventually(lambda: state().errors)
    client.batches.cancel(batch.id)
    eventually(lambda: state().status == "cancelled")
    rows = client.files.content(state().output_file_id).iter_lines()
    bodies = [json.loads(row)["response"]["body"] for row in rows]
    scores = [body["choices"][0]["logprobs"]["token_logprobs"][0] for body in bodies]
    assert max(scores) - min(scores) < 1e-4
    assert_is_pefts(bodies[-1], root, "a")
    assert state().request_counts.failed == 0


def test_the_python_client_loads_what_its_requests_need(server, root):
    async def ask():
        (whole,) = await client.agenerate(PROMPT, params, lora_request=mine)
        return whole, [piece async for piece in client.astream(PROMPT, params, lora_request=mine)]

    client = server.client
    mine = LoRARequest("mine", 70, root / "b")
    params = SamplingParams(temperature=0, max_tokens=4, logprobs=0, ignore_eos=True)
    results = client.generate([PROMPT] * 2, params, lora_request=[mine, None])
    for result, folder in zip(results, [root / "b", None], strict=True):
        assert error_of(result, load_adapted(root / "base", folder)) < 1e-4
    whole, pieces = asyncio.run(ask())
    for outputs in ([whole], pieces, client.stream(PROMPT, params, lora_request=mine)):
        tokens = [token for each in outputs for token in each.outputs[0].token_ids]
        assert tokens == results[0].outputs[0].token_ids
    assert_is_pefts(server.ask(model="mine", **SCORED), root, "b")
    assert (client.remove_lora(70), 70 in client.list_loras()) == (True, False)


def test_streams_move_and_a_new_replica_has_what_the_others_have(server, root):
    def ready():
        return {name for name, report in server.client.status()["main"].items() if report["ready"]}

    server.admin.load_lora_adapter("kept", shutil.copytree(root / "b", root / "gone"))
    shutil.rmtree(root / "gone")
    server.admin.load_lora_adapter("second", "a", load_inplace=True)
    server.admin.unload_lora_adapter("first")
    shutil.copytree(root / "b", root / "moving", dirs_exist_ok=True)
    before = ready()
    bodies = [{"model": "kept", "prompt": [n] * 300, "max_tokens": 1500} for n in (7, 8, 9, 10)]
    victim = server.running.processes("ray::DriverActor")[0]
    moved = streams_through(server, bodies, victim.kill)
    assert moved == [read_stream(server, body) for body in bodies]
    eventually(lambda: len(ready()) == 2 and ready() != before)
    assert_both_serve(server, root, "kept", "b")
    assert_both_serve(server, root, "second", "a")
    assert "first" not in parents(server)

    # The new replica found other weights in that folder, and serves none of them.
    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(lambda _: server.post(model="moving", **SCORED), range(40)))
    assert {reply.status_code for reply in replies} <= {200, 404}
    for reply in replies:
        if reply.is_success:
            assert_is_pefts(reply.json(), root, "a")
    server.admin.load_lora_adapter("moving", "moving", load_inplace=True)
    assert_both_serve(server, root, "moving", "b")
