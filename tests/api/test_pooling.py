"""/v1/embeddings through OpenAI's SDK, and /score and /v1/rerank as vLLM's clients send them."""

import json

import pytest
from torch.nn.functional import normalize

from engine.text.tokenizer import Tokenizer
from tests.pooling import hidden_states, save_embedder, save_reranker
from tests.servers import NAME, EngineThread, wait_until

TEXTS = ["snow", "the rain in the north", "a"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_embedder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="module")
def embedder(folder, tmp_path_factory):
    batches = tmp_path_factory.mktemp("batches")
    with EngineThread(folder) as thread, thread.serve(batch_dir=batches) as server:
        yield server


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    folder = save_reranker(tmp_path_factory.mktemp("reranker"))
    with EngineThread(folder) as thread, thread.serve() as server:
        yield server


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}, {"dimensions": 8}], ids=str)
def test_the_sdk_gets_transformers_embeddings(embedder, folder, options):
    """It asks for base64 unless told otherwise."""
    ids = [
        embedder.http.post("/tokenize", json={"prompt": text}).json()["tokens"] for text in TEXTS
    ]
    size = options.get("dimensions", 64)
    expected = [normalize(hidden_states(folder, own)[-1, :size], dim=0).tolist() for own in ids]
    for given, count in (TEXTS, 3), (ids, 3), (TEXTS[0], 1), (ids[0], 1):
        reply = embedder.openai.embeddings.create(model=NAME, input=given, **options)
        assert [item.index for item in reply.data] == list(range(count))
        for item in reply.data:
            assert item.embedding == pytest.approx(expected[item.index], abs=1e-4)
        assert reply.usage.total_tokens == sum(map(len, ids[:count]))


@pytest.mark.parametrize(
    ("url", "body", "key"),
    [
        ("/v1/embeddings", {"input": TEXTS}, "data"),
        ("/v1/score", {"queries": "a", "documents": TEXTS}, "data"),
        ("/v1/rerank", {"query": "a", "documents": TEXTS}, "results"),
    ],
    ids=["embeddings", "score", "rerank"],
)
def test_a_batch_file_embeds_and_scores(embedder, url, body, key):
    line = {"custom_id": "a", "method": "POST", "url": url}
    data = json.dumps(line | {"body": {"model": NAME} | body}).encode()
    client = embedder.openai
    file = client.files.create(file=("in.jsonl", data), purpose="batch")
    batch = client.batches.create(input_file_id=file.id, endpoint=url, completion_window="24h")
    output = wait_until(lambda: client.batches.retrieve(batch.id).output_file_id)
    assert len(client.files.content(output).json()["response"]["body"][key]) == 3


@pytest.mark.parametrize("server_name", ["embedder", "reranker"])
def test_reranking_sorts_the_scores(request, server_name):
    http = request.getfixturevalue(server_name).http
    scored = http.post("/score", json={"text_1": "rain", "text_2": TEXTS})
    assert "x-quire-unknown-fields" not in scored.headers
    scores = [item["score"] for item in scored.json()["data"]]
    body = {"query": "rain", "documents": [*TEXTS[:2], {"text": TEXTS[2]}], "top_n": 2}
    results = http.post("/v1/rerank", json=body).json()["results"]
    assert [each["relevance_score"] for each in results] == pytest.approx(
        sorted(scores)[:0:-1], 1e-4
    )
    for each in results:
        assert each["document"] == {"text": TEXTS[each["index"]]}
        assert each["relevance_score"] == pytest.approx(scores[each["index"]], 1e-4)


@pytest.mark.parametrize(
    ("url", "body", "words"),
    [
        ("/v1/embeddings", {"input": ["a"] * 99 + ["a" * 600]}, "set truncate_prompt_tokens"),
        ("/v1/rerank", {"query": "a", "documents": ["a"] * 99 + ["a" * 600]}, "an input has"),
        ("/v1/rerank", {"query": "a" * 9000, "documents": ["a"] * 4000}, "characters in all pairs"),
    ],
    ids=["embeddings", "pairs", "repeated query"],
)
def test_a_refusal_waits_for_no_other_input(embedder, reranker, monkeypatch, url, body, words):
    encoded = []
    encode = Tokenizer.encode
    monkeypatch.setattr(Tokenizer, "encode", lambda *given: encoded.append(given) or encode(*given))
    response = (reranker if "rerank" in url else embedder).http.post(url, json=body)
    assert words in response.json()["error"]["message"]
    assert len(encoded) <= 1


@pytest.mark.parametrize(
    ("url", "body", "param"),
    [
        ("/v1/embeddings", {"input": []}, "input"),
        ("/v1/embeddings", {"input": ["a", ""]}, "input"),
        ("/v1/embeddings", {"input": [999]}, "input"),
        ("/v1/embeddings", {"input": ["a"] * 5000}, "input"),
        ("/v1/embeddings", {"input": "a" * 600}, "input"),
        ("/v1/embeddings", {"input": "a" * 6_000_000}, "input"),
        ("/v1/embeddings", {"input": "a", "dimensions": 65}, "dimensions"),
        ("/v1/embeddings", {"input": "a", "prompt_name": "other"}, "prompt_name"),
        ("/v1/embeddings", {"input": "a", "normalize": False}, "normalize"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 1}, "truncate_prompt_tokens"),
        ("/v1/embeddings", {"input": "☃", "truncate_prompt_tokens": 2}, "truncate_prompt_tokens"),
        ("/v1/embeddings", {"input": [5], "prompt_name": "query"}, "prompt_name"),
        ("/score", {"queries": ["a", "b"], "documents": TEXTS}, "queries"),
        ("/v1/rerank", {"query": "a", "documents": []}, "documents"),
        ("/v1/completions", {"prompt": "a"}, "model"),
    ],
    ids=lambda value: f"{value!s:.40}",
)
def test_a_bad_request_names_its_field(embedder, url, body, param):
    response = embedder.http.post(url, json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
