"""LoRA adapters over HTTP, against PEFT's scores."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
import yaml

from cluster.cli.run_batch import _identity
from cluster.keys import load_keys
from cluster.settings import load_settings
from engine import LLM, AdminClient, RequestError, StartupError
from engine.config import EngineConfig
from engine.lora_modules import LoraModule
from tests.adapters import load_adapted, peft_scores, save_adapter
from tests.cluster.running import quire
from tests.servers import NAME, EngineThread, wait_until
from tests.tiny import save_tiny

PROMPT = [5, 17, 200, 41, 9]
SCORED = {"prompt": PROMPT, "max_tokens": 4, "ignore_eos": True, "logprobs": 0}
SCORED |= {"temperature": 0, "return_token_ids": True}
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    save_tiny(root / "base")
    for seed, name in enumerate("ab"):
        save_adapter(root / "base", root / name, seed=seed, r=4 + 4 * seed)
    return root


@pytest.fixture(scope="module")
def server(root, tmp_path_factory):
    second = {"name": "second", "path": str(root / "b"), "base_model_name": "org/base"}
    settings = {"enable_lora": True, "max_loras": 3, "lora_modules": [f"first={root}/a", second]}
    keys = load_keys("user", None, admin_key="boss", root=str(root))
    with (
        EngineThread(root / "base", **settings) as thread,
        thread.serve(api_key="user", keys=keys, batch_dir=tmp_path_factory.mktemp("b")) as server,
    ):
        server.admin = AdminClient(server.url, "boss")
        yield server


def assert_is_pefts(reply, root, adapter):
    (choice,) = reply["choices"]
    model = load_adapted(root / "base", adapter and root / adapter)
    expected = peft_scores(model, PROMPT + choice["token_ids"])[len(PROMPT) - 1 :]
    assert (torch.tensor(choice["logprobs"]["token_logprobs"]) - expected).abs().max() < 1e-4


def line(model, **body):
    body = SCORED | body | ({"model": model} if model else {})
    fields = {"custom_id": str(model), "method": "POST", "url": "/v1/completions", "body": body}
    return json.dumps(fields) + "\n"


def parents(server):
    return {model.id: model.parent for model in server.openai.models.list()}


def test_a_name_chooses_the_adapter_and_comes_back_in_the_reply(server, root):
    assert parents(server) == {NAME: None, "first": NAME, "second": "org/base"}
    assert server.openai.models.retrieve("first").max_model_len == 512
    for name, folder in {"first": "a", NAME: None, "second": "b"}.items():
        reply = server.ask(model=name, **SCORED)
        assert reply["model"] == name
        assert_is_pefts(reply, root, folder)
    assert "'tiny' or 'first' or 'second'" in server.post(model="third", **SCORED).text


def test_every_protocol_runs_under_the_adapter(server):
    def texts(model):
        greedy = {"model": model, "temperature": 0}
        chunks = server.stream(messages=HELLO, max_tokens=12, **greedy)
        response = server.openai.responses.create(input=HELLO, max_output_tokens=12, **greedy)
        body = {"messages": HELLO, "max_tokens": 12, **greedy}
        message = server.http.post("/v1/messages", json=body).json()
        assert {chunks[0]["model"], response.model, message["model"]} == {model}
        streamed = "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)
        return {streamed, response.output_text, message["content"][0]["text"]}

    assert len(texts("first")) == 1
    assert texts("first") != texts(NAME)
    assert server.http.post("/tokenize", json={"model": "first", "prompt": "Hi"}).is_success


def test_an_embedding_is_the_adapters(root):
    settings = {"enable_lora": True, "lora_modules": f"first={root}/a", "runner": "pooling"}
    with EngineThread(root / "base", **settings) as thread, thread.serve() as server:
        reply = server.openai.embeddings.create(model="first", input=[PROMPT])
    model = load_adapted(root / "base", root / "a")
    last = model(input_ids=torch.tensor([PROMPT]), output_hidden_states=True).hidden_states[-1][
        0, -1
    ]
    assert reply.model == "first"
    assert (torch.tensor(reply.data[0].embedding) - last / last.norm()).abs().max() < 1e-4


def test_an_adapter_is_loaded_replaced_and_unloaded(server, root):
    server.admin.load_lora_adapter("live", "a")
    assert_is_pefts(server.ask(model="live", **SCORED), root, "a")
    with pytest.raises(RequestError, match="set load_inplace"):
        server.admin.load_lora_adapter("live", root / "b")
    server.admin.load_lora_adapter("live", root / "b", load_inplace=True)
    assert_is_pefts(server.ask(model="live", **SCORED), root, "b")
    server.admin.unload_lora_adapter("live")
    assert server.post(model="live", **SCORED).json()["error"]["code"] == "model_not_found"
    with pytest.raises(RequestError, match="no adapter named 'live'"):
        server.admin.unload_lora_adapter("live")
    config = server.http.get("/server_info", headers={"Authorization": "Bearer boss"}).json()
    assert config["vllm_config"]["lora_config"] == {"max_lora_rank": 16, "max_loras": 3}


def test_a_wrong_load_is_refused_and_changes_nothing(server, root, tmp_path):
    outside = shutil.copytree(root / "a", tmp_path / "outside")
    linked = shutil.copytree(root / "a", root / "linked")
    (linked / "adapter_model.safetensors").unlink()
    (linked / "adapter_model.safetensors").symlink_to(outside / "adapter_model.safetensors")
    before = parents(server)
    for name, path, message in [
        ("x", outside, "lies outside weights_root"),
        ("x", "linked", "lies outside weights_root"),
        ("x", "org/on-the-hub", "No such file"),
        ("x", "base", "has no adapter_config.json"),
        ("", "a", "lora_name must be printable text"),
        (NAME, "a", "the model's own name"),
    ]:
        with pytest.raises(RequestError, match=message):
            server.admin.load_lora_adapter(name, path)
    assert parents(server) == before


def test_a_stored_batch_mixes_adapters_with_lines_that_name_no_model(server, root):
    client = server.openai
    content = (line("first") + line(None) + line("second")).encode()
    file = client.files.create(file=("in.jsonl", content), purpose="batch")
    batch = client.batches.create(
        input_file_id=file.id, endpoint="/v1/completions", completion_window="24h"
    )
    wait_until(lambda: client.batches.retrieve(batch.id).status == "completed")
    rows = client.files.content(client.batches.retrieve(batch.id).output_file_id).iter_lines()
    for row, folder in zip(rows, ["a", None, "b"], strict=True):
        assert_is_pefts(json.loads(row)["response"]["body"], root, folder)


@pytest.mark.slow
def test_run_batch_takes_lora_modules(root, tmp_path):
    (tmp_path / "in").write_text(line("first") + line("second"))
    second = json.dumps({"name": "second", "path": str(root / "b")})
    flags = ["--enable-lora", "--lora-modules", f"first={root}/a", second, "--device", "cpu"]
    assert not quire(
        "run-batch", root / "base", "-i", tmp_path / "in", "-o", tmp_path / "out", *flags
    ).returncode
    for row, folder in zip((tmp_path / "out").read_text().splitlines(), "ab", strict=True):
        assert_is_pefts(json.loads(row)["response"]["body"], root, folder)


def test_run_batch_goes_on_only_under_the_same_adapter_weights(root, tmp_path):
    def identity(folder):
        return _identity(EngineConfig(model="m", enable_lora=True, lora_modules=f"x={folder}"))

    before = identity(shutil.copytree(root / "a", tmp_path, dirs_exist_ok=True))
    assert identity(root / "a") == before
    assert identity(shutil.copytree(root / "b", tmp_path, dirs_exist_ok=True)) != before


def test_a_file_takes_both_forms(tmp_path):
    entries = ["a=/x=y", {"name": "b=c", "path": "/z", "base_model_name": "org/m"}]
    path = tmp_path / "quire.yaml"
    path.write_text(yaml.safe_dump({"model": "m", "enable-lora": True, "lora-modules": entries}))
    (model,) = load_settings({"config": str(path)}).models
    assert model.engine.first_adapters == [
        LoraModule("a", "/x=y"),
        LoraModule("b=c", "/z", "org/m"),
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora_modules": "a"}, "must be NAME=PATH"),
        ({"lora_modules": '{"name": "a", "folder": "b"}'}, "unknown field `folder`"),
        ({"lora_modules": [3]}, "lora_modules must be"),
        ({"lora_modules": ["a=x", "a=y"]}, "are named 'a'"),
        ({"lora_modules": "m=x"}, "are named 'm'"),
        ({"lora_modules": "a=x", "enable_lora": False}, "lora_modules needs enable_lora"),
    ],
)
def test_wrong_lora_modules_stop_the_start(settings, message):
    with pytest.raises(StartupError, match=message):
        load_settings({"model": "m", "enable_lora": True} | settings)


def test_an_llm_loads_them_too_or_says_why_not(root):
    settings = {"enable_lora": True, "device": "cpu", "num_gpu_blocks_override": 64}
    with LLM(root / "base", lora_modules=[f"a={root}/a", f"b={root}/b"], **settings) as llm:
        assert llm.list_loras() == {1, 2}
    with pytest.raises(StartupError, match="lora_modules: can't load adapter 'b'"):
        LLM(root / "base", lora_modules=f"b={root}/b", max_lora_rank=4, **settings)


def test_trl_finds_that_it_may_send_only_the_adapter_and_does(server, root):
    trainer = pytest.importorskip("trl.trainer.async_grpo_trainer")
    from accelerate import Accelerator, PartialState

    PartialState(cpu=True)  # Its log needs that.
    client = trainer.AsyncVLLMClient(server.url.replace("//", "//trl:boss@"))
    model = load_adapted(root / "base", root / "b")
    arguments = SimpleNamespace(max_staleness=1)
    assert trainer.select_adapter_sync(client.get_server_info(), model, arguments)
    trainer.save_lora_adapter(model, Accelerator(cpu=True), "default", str(root / "policy-v1"))
    client.load_lora_adapter("policy-v1", str(root / "policy-v1"))
    assert_is_pefts(server.ask(model="policy-v1", **SCORED), root, "b")
    client.unload_lora_adapter("policy-v1")
    assert "policy-v1" not in parents(server)
