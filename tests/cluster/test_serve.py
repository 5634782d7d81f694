"""One real `quire serve` with two models, used as a client, an operator and a trainer would."""

import asyncio
import gzip
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address
from pathlib import Path

import httpx
import openai
import psutil
import pytest
import ray
import safetensors.torch
import torch
import yaml

from cluster import connect
from engine import (
    LLM,
    AdminClient,
    GroupSender,
    RequestError,
    SamplingParams,
    StructuredOutputsParams,
)
from tests.cluster.running import (
    PATIENCE_S,
    QUIRE,
    ROOT,
    environment,
    eventually,
    greedy_tokens,
    metric,
    quire,
    quire_serve,
    read_stream,
    streams_through,
)

pytestmark = [pytest.mark.timeout(900), pytest.mark.filterwarnings("ignore::DeprecationWarning")]
KEY = "open sesame"
PROMPT = [5, 17, 200, 41, 9]
HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
ENDLESS = {"model": "main", "prompt": PROMPT, "max_tokens": 8000, "ignore_eos": True, "n": 2}


@pytest.fixture(scope="module")
def server(checkpoints, tmp_path_factory):
    """It runs in a folder whose own `engine.py` and `cluster.py` must not hide our packages."""
    folder = tmp_path_factory.mktemp("work")
    for name in ("engine.py", "cluster.py"):
        (folder / name).write_text("raise SystemExit('the user's module was imported')")
    sleeper = {"served_model_name": "org/sleeper", "min_replicas": 0, "downscale_delay_s": 5}
    settings = {
        "api_key": KEY,
        "admin_key": "boss",
        "allowed_origins": ["https://chat.example"],
        "device": "cpu",
        "num_gpu_blocks_override": 2048,
        "max_num_seqs": 32,
        "max_queued_requests": 4,
        "models": [
            {"model": checkpoints[0], "served_model_name": ["main", "alias"]},
            {"model": checkpoints[1], **sleeper},
        ],
    }
    (folder / "quire.yaml").write_text(yaml.safe_dump(settings))
    with quire_serve("--config", "quire.yaml", api_key=KEY, command=QUIRE, cwd=folder) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with connect(server.address, model="main") as client:
        yield client
    ray.shutdown()


@pytest.fixture(scope="module")
def llm(checkpoints):
    with LLM(checkpoints[0], device="cpu", num_gpu_blocks_override=256) as llm:
        yield llm


def tokens_of(server, model="main"):
    ending, tokens = read_stream(server, {"model": model, "prompt": PROMPT, "max_tokens": 12})
    assert ending == "finished"
    return tokens


def is_idle(server):
    pages = metric(server, "quire_kv_pages", model_name="main")
    return pages and metric(server, "quire_kv_free_pages", model_name="main") == pages


def listeners(server):
    return [
        (process, connection.laddr)
        for process in server.running.processes()
        for connection in process.net_connections("tcp")
        if connection.status == psutil.CONN_LISTEN
    ]


def test_start_up_prints_only_our_own_lines(server):
    ours = re.compile(r"\d\d:\d\d:\d\d |Serving main, org/sleeper at http://127\.0\.0\.1:")
    assert [line for line in server.running.output.splitlines() if not ours.match(line)] == []


def test_the_openai_client_gets_transformers_tokens(server, checkpoints):
    assert [model.id for model in server.openai.models.list()] == ["main", "alias", "org/sleeper"]
    assert tokens_of(server, "alias") == greedy_tokens(checkpoints[0], PROMPT, 12)
    ask = {"model": "main", "messages": HELLO, "max_tokens": 20, "temperature": 0}
    whole = server.openai.chat.completions.create(**ask).choices[0].message.content
    chunks = server.openai.chat.completions.create(**ask, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole != ""


def test_the_request_id_comes_once(server):
    body, headers = {"model": "main", "prompt": "Hi"}, {"X-Request-Id": "direct"}
    response = server.http.post("/v1/completions", json=body, headers=headers)
    assert response.headers["x-request-id"] == "direct"
    assert server.http.get("/health", headers=headers).headers["x-request-id"] == "direct"


def test_a_request_is_logged_once_with_its_tokens(server):
    body = {"model": "main", "prompt": PROMPT, "max_tokens": 2, "ignore_eos": True}
    server.http.post("/v1/completions", json=body, headers={"X-Request-Id": "counted"})
    server.http.get("/v1/models", headers={"X-Request-Id": "later"})
    server.running.printed("id=later")
    server.running.printed("id=counted outcome=ok prompt_tokens=5 completion_tokens=2")
    assert server.running.output.count("id=counted") == 1


@pytest.mark.parametrize("start", [b'{"model": "main",', b'\xef\xbb\xbf{"model": "main",'])
def test_the_model_is_read_from_a_body_with_a_bom_too(server, start):
    assert server.http.post("/v1/completions", content=start + b'"prompt": "a"}').status_code == 200


def test_refusals_have_openais_shape(server):
    with pytest.raises(openai.NotFoundError, match="'main' or 'alias' or 'org/sleeper'"):
        server.openai.completions.create(model="other", prompt="Hi")
    with pytest.raises(openai.BadRequestError, match="temperature"):
        server.openai.completions.create(model="main", prompt="Hi", temperature=-1)
    assert server.post(prompt="Hi").json()["error"]["param"] == "model"
    for body in (b"{", b"[]", b'{"model": 3}', b"\xff"):
        response = server.http.post("/v1/completions", content=body)
        assert response.status_code == 400
        assert re.search("JSON|object|model", response.json()["error"]["message"])


def test_a_body_that_names_no_model_because_it_cannot_be_read_is_told_so(server):
    response = server.http.post("/v1/messages", content=gzip.compress(b'{"model": "main"}'))
    assert (response.json()["type"], "compressed with gzip" in response.text) == ("error", True)


def test_responses_and_messages_say_what_chat_says(server):
    greedy = {"model": "main", "extra_body": {"temperature": 0}}
    responses = server.openai.responses
    wanted = server.ask(model="main", messages=HELLO, max_tokens=9, temperature=0)
    text = wanted["choices"][0]["message"]["content"]
    with server.anthropic.messages.stream(messages=HELLO, max_tokens=9, **greedy) as stream:
        assert stream.get_final_text() == text
    *_, last = responses.create(input="Hello", max_output_tokens=9, stream=True, **greedy)
    assert responses.retrieve(last.response.id).output_text == text
    follows = {"input": "More", "previous_response_id": last.response.id, "max_output_tokens": 1}
    whole = [*HELLO, {"role": "assistant", "content": text}, {"role": "user", "content": "More"}]
    counted = responses.input_tokens.count(model="main", input=whole).input_tokens
    assert responses.create(**follows, **greedy).usage.input_tokens == counted
    assert responses.with_raw_response.delete(last.response.id).status_code == 200


def test_a_web_page_may_ask_through_the_gateway(server):
    headers = {"Origin": "https://chat.example", "Access-Control-Request-Method": "POST"}
    response = httpx.options(f"{server.url}/v1/messages", headers=headers)
    assert response.headers["access-control-allow-origin"] == headers["Origin"]


def test_a_large_body_still_finds_its_model(server):
    body = json.dumps({"prompt": "Hi", "max_tokens": 1})[:-1] + " " * 2**21 + ', "model": "main"}'
    assert server.http.post("/v1/completions", content=body).json()["model"] == "main"


def test_the_openapi_document_describes_the_requests(server):
    assert "Chat" in server.http.get("/openapi.json").json()["components"]["schemas"]


def test_no_answer_shows_an_internal_path(server):
    assert "servers" not in server.http.get("/openapi.json").json()
    for path in ("/nowhere", "/v1/models/x/", "/v1/files/"):
        response = server.http.get(path)
        assert (response.status_code, "/-/" in response.text) == (404, False)


def test_every_port_is_on_loopback(server):
    found = listeners(server)
    assert len(found) > 10
    for process, address in found:
        assert ip_address(address.ip.removeprefix("::ffff:")).is_loopback, process.cmdline()


def test_the_key_guards_every_way_to_a_model_and_a_stranger_wakes_none(server):
    routes = httpx.get(f"{server.url}/-/routes").json()
    (prefix,) = [route for route in routes if route.startswith("/-/main")]
    ports = [
        address.port
        for process, address in listeners(server)
        if re.search("ServeReplica.*main|ProxyActor", process.cmdline()[0])
    ]
    body, statuses = {"model": "main", "prompt": "Hi", "max_tokens": 1}, []
    for url in [server.url, *(f"http://127.0.0.1:{port}" for port in ports)]:
        try:
            statuses.append(httpx.post(f"{url}{prefix}/v1/completions", json=body).status_code)
        except httpx.TransportError:
            continue  # One of Ray's own gRPC ports.
    assert statuses == [401] * 3  # HAProxy, Serve's Python proxy and the replica itself.
    for path in ("/v1/models", "/metrics", "/v1/batches"):
        assert httpx.get(server.url + path).status_code == 401
    for model in ("main", "org/sleeper"):
        asked = httpx.post(f"{server.url}/v1/completions", json=body | {"model": model})
        assert asked.status_code == 401
    assert httpx.get(f"{server.url}/health").status_code == 200
    assert metric(server, "quire_kv_pages", model_name="org/sleeper") == {}


def test_a_request_wakes_a_model_which_then_sleeps_again(server, checkpoints):
    assert tokens_of(server, "org/sleeper") == greedy_tokens(checkpoints[1], PROMPT, 12)
    assert set(
        metric(server, "quire_generated_tokens_total", model_name="org/sleeper").values()
    ) == {12}
    eventually(lambda: len(server.running.processes("ray::Rank")) == 1)
    assert server.http.get("/health").status_code == 200


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("padding", [0, 2**21], ids=["small", "large"])
def test_a_disconnect_frees_the_pages(server, stream, padding):
    async def late(body):
        await asyncio.sleep(0.1)  # A proxy treats a body that comes after its headers differently.
        yield body

    async def ask_and_leave():
        async with httpx.AsyncClient(headers=server.http.headers, timeout=PATIENCE_S) as http:
            body = b" " * padding + json.dumps(ENDLESS | {"stream": stream}).encode()
            sent = {"content": late(body), "headers": {"Content-Length": str(len(body))}}
            asking = asyncio.create_task(http.post(f"{server.url}/v1/completions", **sent))
            await asyncio.to_thread(eventually, lambda: not is_idle(server))
            asking.cancel()

    (before,) = metric(server, "quire_generated_tokens_total", model_name="main").values()
    asyncio.run(ask_and_leave())
    eventually(lambda: is_idle(server))
    (after,) = metric(server, "quire_generated_tokens_total", model_name="main").values()
    assert after - before < 2 * ENDLESS["max_tokens"]


def test_past_the_queue_a_request_gets_a_429(server):
    ask = {"model": "main", "prompt": PROMPT, "max_tokens": 8000, "stream": True}
    held = [
        server.openai.completions.create(**ask, extra_body={"ignore_eos": True}) for _ in range(36)
    ]
    with pytest.raises(openai.RateLimitError) as refusal:
        server.openai.completions.create(**ask)
    assert refusal.value.response.headers["retry-after"] == "1"
    for stream in held:
        stream.close()
    eventually(lambda: is_idle(server))


def test_streams_go_on_when_a_worker_is_killed(server, llm):
    bodies = [{"model": "main", "prompt": [*PROMPT, i], "max_tokens": 400} for i in range(32)]
    bodies[0] |= {"guided_regex": "(ab|c){900}", "ignore_eos": False}
    (rank,) = server.running.processes("ray::Rank")
    results = streams_through(server, bodies, rank.kill)
    assert [(ending, len(tokens)) for ending, tokens in results] == [("finished", 400)] * 32
    assert set(metric(server, "quire_worker_restarts_total", model_name="main").values()) == {1}
    pattern = StructuredOutputsParams(regex=bodies[0]["guided_regex"])
    guided = SamplingParams(temperature=0, max_tokens=400, structured_outputs=pattern)
    assert results[0][1] == llm.generate(bodies[0]["prompt"], guided)[0].outputs[0].token_ids


def test_batches_run_through_the_gateway(server):
    body = {"model": "main", "prompt": "Hi", "max_tokens": 3, "ignore_eos": True}
    line = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": body}
    file = server.openai.files.create(file=("in.jsonl", json.dumps(line).encode()), purpose="batch")
    batch = server.openai.batches.create(
        input_file_id=file.id, endpoint="/v1/completions", completion_window="24h"
    )
    output = eventually(lambda: server.openai.batches.retrieve(batch.id).output_file_id)
    row = json.loads(server.openai.files.content(output).text)
    assert row["response"]["body"]["usage"]["completion_tokens"] == 3


def test_run_batch_uses_the_cluster(server, tmp_path):
    lines = [
        {"custom_id": model, "method": "POST", "url": "/v1/completions"}
        | {"body": {"model": model, "prompt": "Hi"}}
        for model in ("main", "other")
    ]
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\n".join(map(json.dumps, lines)))
    result = quire("run-batch", "-i", source, "-o", target, "--address", server.address)
    assert result.returncode == 0, result.stderr
    rows = map(json.loads, target.read_text().splitlines())
    assert {r["custom_id"]: r["response"]["status_code"] for r in rows} == {
        "main": 200,
        "other": 404,
    }


def test_status_lists_models_and_replicas(server):
    shown = quire("status", "--address", server.address).stdout
    assert re.search(r"^main +\w+ +ready +0 +0 +0% +0\.00 +0", shown, re.M), shown
    assert re.search(r"^org/sleeper +- +no replicas", shown, re.M)


def test_chat_keeps_the_conversation(server):
    words = ["chat", "--url", server.url, "--max-tokens", 2]
    assert "API key" in quire(*words, "-q", "Hi").stderr
    before = sum(metric(server, "quire_prompt_tokens_total").values())
    result = quire(*words, input="Hello\nHello\n", QUIRE_API_KEY=KEY)
    assert result.returncode == 0, result.stderr
    used = sum(metric(server, "quire_prompt_tokens_total").values()) - before
    once = server.ask(model="main", messages=HELLO, max_tokens=1)["usage"]["prompt_tokens"]
    assert used >= 3 * once


def test_the_python_client_gives_what_llm_gives(client, llm):
    scored = SamplingParams(n=2, seed=3, max_tokens=8, logprobs=2, prompt_logprobs=1)
    prompts, params = (
        ["Hello there", PROMPT, {"prompt_token_ids": PROMPT}],
        [scored, GREEDY, GREEDY],
    )
    ours = client.generate(prompts, params) + client.chat(HELLO, scored)
    theirs = llm.generate(prompts, params) + llm.chat(HELLO, scored)
    for got, wanted in zip(ours, theirs, strict=True):
        assert (got.prompt, got.prompt_token_ids) == (wanted.prompt, wanted.prompt_token_ids)
        for one, other in zip(got.outputs, wanted.outputs, strict=True):
            assert (one.text, one.token_ids) == (other.text, other.token_ids)
            assert one.cumulative_logprob == pytest.approx(other.cumulative_logprob, abs=1e-3)
    assert client.generate([]) == []
    with pytest.raises(RequestError, match="token id 9999") as refusal:
        client.generate(["fine", [9999]])
    assert refusal.value.param == "prompt"
    with pytest.raises(RequestError, match="logits_processors"):
        client.generate("Hi", SamplingParams(logits_processors=[lambda _, logits: logits]))


def test_the_python_client_streams_and_cancels(server, client):
    long = SamplingParams(temperature=0, max_tokens=100, ignore_eos=True)
    pieces = list(client.stream(HELLO, long))
    assert [piece.finished for piece in pieces] == [False] * (len(pieces) - 1) + [True]
    assert len(pieces) > 1
    (whole,) = asyncio.run(client.achat(HELLO, long))
    assert "".join(piece.outputs[0].text for piece in pieces) == whole.outputs[0].text

    async def cancel_both():
        endless = SamplingParams(max_tokens=8000, ignore_eos=True)
        waiting = asyncio.create_task(client.agenerate(["a", "b"], endless))
        stream = client.astream("Hi", endless)
        await anext(stream)
        await asyncio.to_thread(eventually, lambda: running() == 3)
        waiting.cancel()
        await stream.aclose()

    def running():
        return sum(metric(server, "quire_running_sequences").values())

    before = sum(metric(server, "quire_generated_tokens_total").values())
    asyncio.run(cancel_both())
    eventually(lambda: is_idle(server))
    assert sum(metric(server, "quire_generated_tokens_total").values()) - before < 8000


def test_the_documented_client_runs_without_torch(server):
    text = (ROOT / "docs/cluster.md").read_text()
    example = re.search(r"```python\n(from cluster import connect.*?)```", text, re.S)[1]
    program = example.replace('"auto"', f'"{server.address}", model="main"')
    program += "import sys; assert 'torch' not in sys.modules"
    result = subprocess.run([sys.executable, "-c", program], env=environment(), capture_output=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.strip()


def test_reset_prefix_cache_forgets_prefixes(client):
    def cached():
        return client.generate(list(range(10, 74)), GREEDY)[0].num_cached_tokens

    assert [cached(), cached()] == [0, 48]
    client.reset_prefix_cache()
    assert cached() == 0


def test_new_weights_reach_ranks_and_replicas_that_start_later(server, client, checkpoints):
    def served():
        (output,) = client.generate(PROMPT, GREEDY)
        return output.weights_version, output.outputs[0].token_ids

    old, new = (greedy_tokens(folder, PROMPT, 12) for folder in checkpoints)
    tensors = safetensors.torch.load_file(Path(checkpoints[0], "model.safetensors"))
    head = {"lm_head.weight": tensors.pop("lm_head.weight")}
    with pytest.raises(RequestError, match="shape"):
        client.update_weights(head | {"model.norm.weight": torch.ones(3)})
    assert served() == (0, old)
    with ThreadPoolExecutor() as pool:  # A running request ends on the weights that it began with.
        pieces = client.stream(PROMPT, SamplingParams(max_tokens=300, ignore_eos=True))
        first, update = next(pieces), pool.submit(client.update_weights, checkpoints[1])
        assert {piece.weights_version for piece in [first, *pieces]} == {0}
        assert update.result() == 1
    assert served() == (1, new)
    assert [client.update_weights(head), client.update_weights(tensors)] == [2, 3]
    assert served() == (3, old)
    assert client.update_weights(checkpoints[1]) == 4
    assert [client.update_weights(head), client.update_weights(tensors)] == [5, 6]

    server.running.processes("ray::Rank")[0].kill()
    assert served() == (6, old)

    (replica,) = client.status()["main"]
    doomed = server.running.processes("ray::Rank")
    body = {"model": "main", "prompt": PROMPT, "max_tokens": 600}
    driver = server.running.processes("ray::DriverActor")[0]
    ((ending, tokens),) = streams_through(server, [body], driver.kill)
    assert (ending, len(tokens), tokens[:12]) == ("finished", 600, old)  # On its replacement.
    eventually(lambda: replica not in client.status()["main"])
    assert served() == (6, old)
    assert not any(process.is_running() for process in doomed)


def test_a_trainer_pauses_one_model_and_sends_its_weights_to_the_ranks(server, client, checkpoints):
    with pytest.raises(RequestError, match="needs the admin key"):
        AdminClient(server.url, KEY, model="main").pause_generation()
    with pytest.raises(RequestError, match="name a model"):
        AdminClient(server.url, "boss").pause_generation()
    admin = AdminClient(server.url, "boss", model="main")
    pieces = client.stream(PROMPT, SamplingParams(max_tokens=8000, ignore_eos=True))
    next(pieces)
    admin.pause_generation()
    assert [piece.outputs[0].finish_reason for piece in pieces][-1] == "abort"
    with GroupSender(admin, backend="gloo") as sender:
        version = sender.send(safetensors.torch.load_file(f"{checkpoints[1]}/model.safetensors"))
    client.resume_generation()
    (output,) = client.generate(PROMPT, GREEDY)[0].outputs
    assert output.token_ids == greedy_tokens(checkpoints[1], PROMPT, 12)
    assert output.token_versions == [version] * 12


def test_sigterm_stops_everything(server):
    ray.shutdown()
    assert server.running.stop() == 0
    assert server.running.processes() == []
    assert "Traceback" not in server.running.output
