"""What clients that were written for vLLM or OpenAI look for in replies and refusals."""

import json
import pickle

import openai
import pytest

from engine import LLM, RequestError, SamplingParams
from tests.servers import NAME

HI = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(("name", "context"), [("server", 8192), ("odd_server", 256)])
@pytest.mark.parametrize(("characters", "max_tokens"), [(9000, 1), (400_000, 1), (1, 9000)])
def test_every_overflow_has_openais_code_and_words(request, name, context, characters, max_tokens):
    client = request.getfixturevalue(name).openai
    text = "x" * characters
    for create, body in [
        (client.completions.create, {"prompt": text}),
        (client.chat.completions.create, {"messages": [{"role": "user", "content": text}]}),
    ]:
        with pytest.raises(openai.BadRequestError) as refusal:
            create(model=NAME, max_tokens=max_tokens, **body)
        assert refusal.value.code == "context_length_exceeded"
        words = f"This model's maximum context length is {context} tokens"
        assert refusal.value.body["message"].startswith(words)


def test_an_overflow_reaches_a_python_client_whole(server):
    with pytest.raises(RequestError) as refusal:
        server.service.engine.intake.request([5] * 9000, SamplingParams())
    copy = pickle.loads(pickle.dumps(refusal.value))
    assert (str(copy), copy.param) == (str(refusal.value), "prompt")


@pytest.mark.parametrize("repeats", [20, 30_000])
@pytest.mark.parametrize(
    ("side", "kept"), [("right", slice(7)), ("left", slice(-7, None)), (None, slice(-7, None))]
)
def test_truncation_cuts_the_side_that_is_named(server, hf_tokenizer, repeats, side, kept):
    text = "First, " + "the sea " * repeats + "at last."
    body = {"truncate_prompt_tokens": 7, "truncation_side": side, "return_token_ids": True}
    (choice,) = server.ask(prompt=text, max_tokens=1, **body)["choices"]
    assert choice["prompt_token_ids"] == hf_tokenizer.encode(text)[kept]


def test_thinking_has_both_of_vllms_names(server):
    messages = [*HI, {"role": "assistant", "content": "<think>"}]
    body = {"messages": messages, "continue_final_message": True, "max_tokens": 4}
    body["logit_bias"] = {"70": 100}
    assert server.ask(**body)["choices"][0]["message"]["reasoning"] == "dddd"
    deltas = [chunk["choices"][0]["delta"] for chunk in server.stream(**body)]
    assert "".join(delta.get("reasoning", "") for delta in deltas) == "dddd"


def test_processed_scores_under_vllms_name_for_a_request_or_an_engine(server, api_model):
    body = {"prompt": "Hi", "max_tokens": 1, "logprobs": 0, "top_k": 1}
    reply = server.ask(**body, logprobs_mode="processed_logprobs")
    assert reply["choices"][0]["logprobs"]["token_logprobs"] == [0]
    params = [
        SamplingParams(max_tokens=1, logprobs=0, top_k=1, **mode)
        for mode in ({}, {"logprobs_mode": "raw"})
    ]
    settings = {"device": "cpu", "num_gpu_blocks_override": 8}
    with LLM(api_model, logprobs_mode="processed_logprobs", **settings) as llm:
        unset, raw = (out.outputs[0].cumulative_logprob for out in llm.generate(["Hi"] * 2, params))
    assert unset == 0 > raw


def test_what_was_not_asked_for_is_null(server):
    (choice,) = server.ask(prompt="Hi", max_tokens=1)["choices"]
    chat = server.ask(messages=HI, max_tokens=1)
    assert choice["prompt_logprobs"] is choice["token_ids"] is chat["prompt_logprobs"] is None


def test_a_role_of_its_own_reaches_the_template_unless_that_would_drop_it(server, monkeypatch):
    tokenizer = server.service.engine.intake.tokenizer
    messages = [{"role": "wizard", "content": "Abracadabra"}, *HI]
    reply = server.ask(messages=messages, max_tokens=1, return_token_ids=True)
    assert "wizard\nAbracadabra" in tokenizer.decode(reply["prompt_token_ids"])
    users_only = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    monkeypatch.setitem(tokenizer._templates, "default", users_only)
    assert "the role 'wizard'" in server.post(messages=messages).json()["error"]["message"]


def test_a_json_schema_without_a_schema_asks_for_any_object(server, hf_tokenizer):
    wanted = {"type": "json_schema", "json_schema": {"name": "any"}}
    bias = {hf_tokenizer.convert_tokens_to_ids(mark): 100 for mark in "{}"}
    reply = server.ask(messages=HI, response_format=wanted, logit_bias=bias)
    assert json.loads(reply["choices"][0]["message"]["content"]) == {}


def test_running_usage_counts_only_the_tokens_that_were_sent(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"max_tokens": 3, "n": 2, "ignore_eos": True, "return_token_ids": True}
    sent = 0
    for chunk in server.stream(messages=HI, stream_options=options, **body):
        sent += sum(len(choice.get("token_ids", ())) for choice in chunk["choices"])
        assert chunk["usage"]["completion_tokens"] == sent
    assert sent == 6


def test_a_compression_that_has_no_mark_is_named_by_its_header(server):
    headers = {"Content-Encoding": "br"}
    response = server.http.post("/v1/completions", content=b"\x1b\x0f\x00", headers=headers)
    assert (response.status_code, "compressed with br" in response.text) == (400, True)
