"""Log-probabilities over HTTP, against transformers."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from engine.api.openai.scores import ScoreWriter
from engine.protocol.messages import SCORE, Scores

HI = [{"role": "user", "content": "Hi"}]


def own_scores(reference, ids):
    table = reference(ids)
    return pytest.approx([None, *(float(table[at, id]) for at, id in enumerate(ids[1:]))], abs=1e-4)


def prompt_values(choice):
    pairs = zip(choice["prompt_token_ids"], choice["prompt_logprobs"], strict=True)
    return [entry and entry[str(id)]["logprob"] for id, entry in pairs]


def test_lm_evals_request_gets_transformers_scores_and_greedy_flags(server, reference):
    prompts = [[5, 9, 200, 31], [7]]
    body = {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0, "seed": 1234}
    reply = server.ask(prompt=prompts, return_token_ids=True, **body)
    for prompt, choice in zip(prompts, reply["choices"], strict=True):
        ids, logprobs = prompt + choice["token_ids"], choice["logprobs"]
        assert logprobs["token_logprobs"] == own_scores(reference, ids)
        assert logprobs["top_logprobs"][0] is None
        pairs = zip(logprobs["token_logprobs"][1:], logprobs["top_logprobs"][1:], strict=True)
        greedy = [value == max(top.values()) for value, top in pairs]
        best = reference(ids).argmax(-1).tolist()
        assert greedy == [id == best[at] for at, id in enumerate(ids[1:])]
        assert greedy[-1]


def test_prompt_logprobs_hold_value_rank_and_text(server, reference, hf_tokenizer):
    ids = hf_tokenizer.encode("the rain")
    choice = server.ask(prompt=ids, prompt_logprobs=2, logprobs=4, echo=True)["choices"][0]
    assert choice["prompt_logprobs"][0] is None
    for id, row, entry in zip(
        ids[1:], reference(ids)[:-1], choice["prompt_logprobs"][1:], strict=True
    ):
        assert set(map(int, entry)) == {id, *row.topk(2).indices.tolist()}
        for key, score in entry.items():
            assert score["logprob"] == pytest.approx(float(row[int(key)]), abs=1e-4)
            assert score["rank"] == int((row >= row[int(key)]).sum())
            assert score["decoded_token"] == hf_tokenizer.decode([int(key)])


@pytest.mark.parametrize("mode", ["raw", "processed"])
def test_a_sampling_filter_changes_no_prompt_score(server, reference, hf_tokenizer, mode):
    prompt = "Purple spoons argue daily"
    body = {"echo": True, "logprobs": 3, "top_k": 2, "temperature": 0.9, "max_tokens": 2}
    reply = server.ask(prompt=prompt, logprobs_mode=mode, return_tokens_as_token_ids=True, **body)
    ids, logprobs = hf_tokenizer.encode(prompt), reply["choices"][0]["logprobs"]
    assert logprobs["token_logprobs"][: len(ids)] == own_scores(reference, ids)
    assert logprobs["tokens"][: len(ids)] == [f"token_id:{id}" for id in ids]
    assert (min(logprobs["top_logprobs"][-1].values()) == -9999) == (mode == "processed")


def test_a_cache_hit_skips_no_prompt_score(server, reference):
    ids = random.Random(0).choices(range(3, 280), k=100)
    server.ask(prompt=ids, max_tokens=1)
    for _ in range(2):
        reply = server.ask(prompt=ids, prompt_logprobs=2, max_tokens=1, return_token_ids=True)
        assert prompt_values(reply["choices"][0]) == own_scores(reference, ids)


def test_preemption_loses_and_repeats_no_score(odd_server, reference):
    prompts = [random.Random(seed).choices(range(3, 280), k=63 + seed % 3) for seed in range(8)]
    body = {"prompt_logprobs": 1, "logprobs": 1, "max_tokens": 80, "ignore_eos": True}
    before = odd_server.service.engine.stats.preemptions
    with ThreadPoolExecutor(8) as pool:
        replies = list(
            pool.map(lambda ids: odd_server.ask(prompt=ids, return_token_ids=True, **body), prompts)
        )
    assert odd_server.service.engine.stats.preemptions > before
    for prompt, reply in zip(prompts, replies, strict=True):
        choice = reply["choices"][0]
        values = prompt_values(choice) + choice["logprobs"]["token_logprobs"]
        assert len(choice["token_ids"]) == 80
        assert values == own_scores(reference, prompt + choice["token_ids"])


@pytest.mark.parametrize("streamed", [False, True])
def test_a_prompt_is_scored_with_nothing_generated(server, reference, hf_tokenizer, streamed):
    body = {"prompt": "Snow is cold", "echo": True, "logprobs": 1, "max_tokens": 0, "n": 2}
    body["stream_options"] = {"include_usage": True}
    chunks = server.stream(**body) if streamed else [server.ask(**body)]
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    assert [(c["text"], c["finish_reason"]) for c in choices] == [("Snow is cold", "length")] * 2
    expected = own_scores(reference, hf_tokenizer.encode("Snow is cold"))
    assert [choice["logprobs"]["token_logprobs"] for choice in choices] == [expected] * 2
    assert chunks[-1]["usage"]["completion_tokens"] == 0


@pytest.mark.parametrize("streamed", [False, True])
def test_chat_scores_its_prompt(server, reference, streamed):
    body = {"messages": HI, "prompt_logprobs": 0, "max_tokens": 0, "return_token_ids": True}
    first = server.stream(**body)[0] if streamed else server.ask(**body)
    assert prompt_values(first) == own_scores(reference, first["prompt_token_ids"])


def test_chat_gives_exactly_k_candidates_with_their_true_bytes(server, reference):
    body = {"logprobs": True, "top_logprobs": 20, "max_tokens": 8, "seed": 2, "ignore_eos": True}
    reply = server.ask(messages=HI, return_token_ids=True, skip_special_tokens=False, **body)
    choice = reply["choices"][0]
    content = choice["logprobs"]["content"]
    rows = reference(reply["prompt_token_ids"] + choice["token_ids"])[-9:-1]
    for position, row in zip(content, rows, strict=True):
        top = position["top_logprobs"]
        assert [c["logprob"] for c in top] == pytest.approx(row.topk(20).values.tolist(), abs=1e-4)
        spelt = [bytes(c["bytes"]) for c in top if c["bytes"]]  # Rows past the tokenizer have none.
        assert len(set(spelt)) == len(spelt)
        assert len({c["token"] for c in top}) < 20
    joined = b"".join(bytes(position["bytes"]) for position in content)
    assert joined.decode(errors="replace") == choice["message"]["content"]


def test_the_better_value_keeps_a_shared_key(server, reference, hf_tokenizer):
    reply = server.ask(prompt=[5], logprobs=20, max_tokens=8, seed=0, return_token_ids=True)
    choice = reply["choices"][0]
    rows = reference([5, *choice["token_ids"]])[:-1]
    for own, row, top in zip(
        choice["token_ids"], rows, choice["logprobs"]["top_logprobs"], strict=True
    ):
        worst_first = sorted({own, *row.topk(20).indices.tolist()}, key=lambda id: row[id])
        expected = {hf_tokenizer.decode([id]): float(row[id]) for id in worst_first}
        assert len(expected) < 20
        assert top == pytest.approx(expected, abs=1e-4)


def test_offsets_point_into_the_text_past_a_bos_and_split_characters(odd_server):
    body = {"prompt": "a🙂 the", "guided_regex": "ü the end", "echo": True, "logprobs": 0}
    choice = odd_server.ask(**body)["choices"][0]
    assert choice["text"] == "a🙂 theü the end"
    assert choice["logprobs"]["text_offset"][:8] == [0, 0, 1, 1, 1, 2, 6, 6]
    pairs = zip(choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"], strict=True)
    for token, offset in pairs:
        assert "\ufffd" in token or "<|" in token or choice["text"].startswith(token, offset)


def test_minus_infinity_is_written_as_a_number():
    scores = Scores(1, np.array([(4, -np.inf, 9), (5, -0.5, 1)], SCORE).tobytes())
    writer = ScoreWriter(None, as_ids=False)
    assert writer.completion(scores, 1)["top_logprobs"] == [
        {"token_id:5": -0.5, "token_id:4": -9999}
    ]
    assert json.loads(bytes(writer.chat(scores, 1)["content"][0]))["logprob"] == -9999
    assert b'"logprob":-9999' in bytes(writer.prompt(scores, 0)[1])
