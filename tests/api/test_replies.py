"""Completions and chat, as the `openai` client and other readers see them."""

import asyncio
import json
import re

import jsonschema
import lark
import numpy as np
import openai
import pydantic
import pytest
import transformers
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from engine.api.openai import schemas
from engine.api.openai.footprint import Repeats
from engine.api.openai.replies import CompletionReply
from engine.api.openai.scores import Echo
from engine.params import SamplingParams
from engine.protocol.messages import SCORE, Delta, Scores
from tests.servers import NAME

HI = [{"role": "user", "content": "Hi"}]
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
LAMP = {"type": "function", "function": {"name": "set_lamp", "parameters": SCHEMA}}


def choices_of(chunks, index):
    return [c for chunk in chunks for c in chunk["choices"] if c["index"] == index]


def first_appearances(chunks):
    return list(dict.fromkeys(c["index"] for chunk in chunks for c in chunk["choices"]))


def text_of(reply):
    return reply["choices"][0]["text"]


def test_a_greedy_completion_is_transformers(server, reference, hf_tokenizer):
    ids = hf_tokenizer.encode("Once upon a time")
    length = len(ids)
    for _ in range(16):
        ids.append(int(reference(ids)[-1, : len(hf_tokenizer)].argmax()))
    reply = server.ask(prompt="Once upon a time", temperature=0, ignore_eos=True, max_tokens=None)
    choice = Completion.model_validate(reply).choices[0]
    assert choice.text == hf_tokenizer.decode(ids[length:], skip_special_tokens=True)
    assert (choice.finish_reason, reply["model"]) == ("length", NAME)
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["total_tokens"]) == (length, len(ids))


def test_every_form_of_prompt_gives_the_same_choice(server, hf_tokenizer):
    ids = hf_tokenizer.encode("the rain")
    forms = ["the rain", ids, ["the rain"], [ids]]
    assert len({text_of(server.ask(prompt=form, temperature=0)) for form in forms}) == 1


def test_choices_are_numbered_by_prompt_then_choice_and_prompts_count_once(server):
    reply = server.ask(prompt=[[5, 6], [7, 8, 9]], n=3, max_tokens=2, return_token_ids=True, seed=1)
    assert [c["index"] for c in reply["choices"]] == list(range(6))
    assert [c["prompt_token_ids"] for c in reply["choices"]] == [[5, 6]] * 3 + [[7, 8, 9]] * 3
    assert reply["usage"]["prompt_tokens"] == 5
    assert reply["usage"]["completion_tokens"] == sum(len(c["token_ids"]) for c in reply["choices"])


@pytest.mark.parametrize("echo", [False, True])
def test_joined_completion_chunks_equal_the_whole_reply(server, echo):
    body = {"prompt": ["é long " * 150, "b"], "n": 2, "seed": 3, "logprobs": 2, "echo": echo}
    whole = server.ask(**body, cache_salt=f"whole {echo}")
    *chunks, last = server.stream(
        **body, cache_salt=f"stream {echo}", stream_options={"include_usage": True}
    )
    assert (last["choices"], last["usage"]) == ([], whole["usage"])
    assert all(chunk["usage"] is None for chunk in chunks)
    assert first_appearances(chunks) == [0, 1, 2, 3]
    for choice in whole["choices"]:
        parts = choices_of(chunks, choice["index"])
        assert "".join(part["text"] for part in parts) == choice["text"]
        reasons = [part["finish_reason"] for part in parts]
        assert reasons == [None] * (len(parts) - 1) + [choice["finish_reason"]]
        for key in ("tokens", "text_offset", "token_logprobs"):
            joined = [value for part in parts for value in part["logprobs"][key]]
            assert joined == pytest.approx(choice["logprobs"][key], abs=1e-4)


def test_joined_chat_chunks_equal_the_whole_reply(server):
    body = {"messages": HI, "n": 3, "seed": 5, "max_completion_tokens": 12, "logprobs": True}
    whole = ChatCompletion.model_validate(server.ask(**body))
    chunks = server.stream(**body)
    assert len({ChatCompletionChunk.model_validate(chunk).id for chunk in chunks}) == 1
    assert first_appearances(chunks) == [0, 1, 2]
    with server.openai.chat.completions.stream(model=NAME, **body) as stream:
        list(stream)
        joined = stream.current_completion_snapshot
    for mine, theirs in zip(whole.choices, joined.choices, strict=True):
        parts = choices_of(chunks, mine.index)
        assert ["role" in part["delta"] for part in parts] == [True] + [False] * (len(parts) - 1)
        assert sum(part["finish_reason"] is not None for part in parts) == 1
        assert (theirs.message.role, theirs.message.content) == ("assistant", mine.message.content)
        assert [t.bytes for t in theirs.logprobs.content] == [
            t.bytes for t in mine.logprobs.content
        ]


def test_continuous_usage_counts_up_in_every_chunk(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = server.stream(prompt="a", max_tokens=6, ignore_eos=True, stream_options=options)
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert counts == sorted(counts)
    assert counts[-2:] == [6, 6]


def test_concurrent_async_streams_each_get_their_own_text(server):
    async def text(client, seed):
        stream = await client.completions.create(model=NAME, prompt="a", seed=seed, stream=True)
        return "".join([chunk.choices[0].text async for chunk in stream])

    async def main():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
            return await asyncio.gather(*(text(client, seed) for seed in range(8)))

    assert asyncio.run(main()) == [text_of(server.ask(prompt="a", seed=s)) for s in range(8)]


def test_cached_tokens_are_reported_and_a_salt_keeps_tenants_apart(server):
    def cached(salt):
        usage = server.ask(prompt=list(range(3, 43)), max_tokens=1, cache_salt=salt)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached("one"), cached("one"), cached("two")] == [0, 32, 0]


@pytest.mark.parametrize(("keep", "expected"), [(False, "one t"), (True, "one two thr")])
def test_no_part_of_a_stop_string_leaks(server, keep, expected):
    body = {"prompt": "Count:", "guided_regex": "one two three four", "stop": ["wo thr"]}
    body |= {"max_tokens": 30, "include_stop_str_in_output": keep}
    parts = choices_of(server.stream(**body), 0)
    assert "".join(part["text"] for part in parts) == text_of(server.ask(**body)) == expected
    assert (parts[-1]["finish_reason"], parts[-1]["stop_reason"]) == ("stop", "wo thr")


def test_a_stop_id_is_counted_but_not_written(server):
    reply = server.ask(prompt="a", stop_token_ids=[70], logit_bias={"70": 100}, logprobs=0)
    choice = reply["choices"][0]
    assert (choice["text"], choice["stop_reason"], len(choice["logprobs"]["tokens"])) == ("", 70, 1)


@pytest.mark.parametrize("text", ["the rain in Spain", "the rain in Spain " * 20_000], ids=len)
def test_truncation_keeps_the_last_tokens(server, hf_tokenizer, text):
    reply = server.ask(prompt=text, truncate_prompt_tokens=5, max_tokens=0, echo=True)
    assert text_of(reply) == hf_tokenizer.decode(hf_tokenizer.encode(text[-100:])[-5:])


def test_chat_has_one_bos_and_completions_have_theirs(odd_server):
    tokenizer = transformers.AutoTokenizer.from_pretrained(odd_server.service.engine.config.model)
    expected = tokenizer.apply_chat_template(HI, add_generation_prompt=True)["input_ids"]
    reply = odd_server.ask(messages=HI, prompt_logprobs=0, max_tokens=1, return_token_ids=True)
    assert reply["prompt_token_ids"] == expected
    assert expected.count(0) == 1
    assert reply["usage"]["prompt_tokens"] == len(reply["prompt_logprobs"]) == len(expected)
    assert odd_server.http.post("/tokenize", json={"messages": HI}).json()["tokens"] == expected
    assert odd_server.http.post("/tokenize", json={"prompt": "a"}).json()["tokens"][0] == 0
    assert odd_server.ask(prompt="", max_tokens=1)["usage"]["prompt_tokens"] == 1


def test_chat_runs_to_the_context_limit(odd_server):
    assert odd_server.ask(messages=HI, ignore_eos=True)["usage"]["total_tokens"] == 256


def test_sampling_defaults_come_from_the_model_unless_given(odd_server):
    def texts(**body):
        return {choice["text"] for choice in odd_server.ask(prompt="a", n=4, **body)["choices"]}

    assert texts() == texts(top_k=None) == texts(temperature=0)
    assert len(texts(top_k=0, seed=1)) == 4


def test_parts_developer_and_a_continued_message_reach_the_template(server, hf_tokenizer):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": parts}, {"role": "assistant", "content": "So"}]
    body = {"continue_final_message": True, "echo": True, "return_token_ids": True}
    reply = server.ask(messages=messages, guided_regex=" be it", **body)
    expected = "<|im_start|>system\na\nb<|im_end|>\n<|im_start|>assistant\nSo"
    assert hf_tokenizer.decode(reply["prompt_token_ids"]) == expected
    assert reply["choices"][0]["message"]["content"] == "So be it"


def test_tokenize_and_detokenize_agree_with_transformers(server, hf_tokenizer):
    text = "the café 🙂<|im_end|>"
    reply = server.http.post("/tokenize", json={"prompt": text, "return_token_strs": True}).json()
    assert reply["tokens"] == hf_tokenizer.encode(text)
    assert (reply["count"], reply["max_model_len"]) == (len(reply["token_strs"]), 8192)
    assert reply["token_strs"] == hf_tokenizer.tokenize(text)
    assert reply["token_texts"] == [hf_tokenizer.decode([id]) for id in reply["tokens"]]
    assert server.http.post("/detokenize", json=reply).json() == {"prompt": text}


@pytest.mark.parametrize(
    "field",
    [
        {"guided_json": SCHEMA},
        {"guided_json": json.dumps(SCHEMA)},
        {"structured_outputs": {"json": SCHEMA}},
        {"structured_outputs": {"json": SCHEMA, "disable_any_whitespace": True}},
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "t", "schema": SCHEMA},
            }
        },
    ],
)
def test_a_schema_holds_however_it_comes_and_whitespace_is_bounded(server, hf_tokenizer, field):
    bias = {str(hf_tokenizer.encode(blank)[0]): 100 for blank in " \n"}
    body = field | {"temperature": 0, "max_tokens": 200, "logit_bias": bias}
    plain, chat = (
        server.ask(**body, **p)["choices"][0] for p in ({"prompt": "a"}, {"messages": HI})
    )
    for text in (plain["text"], chat["message"]["content"]):
        jsonschema.validate(json.loads(text), SCHEMA)
        assert " " not in text or "disable_any_whitespace" not in str(field)
    assert plain["finish_reason"] == chat["finish_reason"] == "stop"


@pytest.mark.parametrize(
    ("field", "pattern"),
    [
        ({"guided_choice": ["yes", "no"]}, "yes|no"),
        ({"structured_outputs": {"choice": ["yes", "no"]}}, "yes|no"),
        ({"structured_outputs": {"regex": "[0-9]{3}"}}, "[0-9]{3}"),
        ({"structured_outputs": {"grammar": 'start: "a" "b"'}}, "ab"),
        ({"guided_regex": "[0-9]{2}", "min_tokens": 30, "logprobs": 1}, "[0-9]{2}"),
        ({"response_format": {"type": "json_object"}, "logit_bias": {"95": 100}}, r"\{\s*\}"),
    ],
)
def test_other_constraints_hold(server, field, pattern):
    choice = server.ask(prompt="a", max_tokens=50, temperature=0, **field)["choices"][0]
    assert re.fullmatch(pattern, choice["text"])
    assert choice["finish_reason"] == "stop"


@pytest.mark.parametrize("stop", [{"logit_bias": {"1": 100}}, {"logit_bias": {"70": 100}}])
def test_no_stop_id_ends_json_early(odd_server, stop):
    schema = {"type": "string", "minLength": 5, "maxLength": 12}
    body = {"guided_json": schema, "temperature": 0, "max_tokens": 100, "stop_token_ids": [70]}
    choice = odd_server.ask(prompt="a", **body, **stop)["choices"][0]
    jsonschema.validate(json.loads(choice["text"]), schema)
    assert choice["finish_reason"] == "stop"


def test_each_choice_has_its_own_place_in_a_lark_grammar(server):
    grammar = 'start: "<" W "," W ">"\nW: /[a-f]{2,6}/'
    for _ in range(2):
        choices = server.ask(prompt="a", guided_grammar=grammar, n=6, max_tokens=40)["choices"]
        assert [choice["finish_reason"] for choice in choices] == ["stop"] * 6
        assert all(lark.Lark(grammar).parse(choice["text"]) for choice in choices)


def test_the_clients_parse_gives_a_model(server):
    class Lamp(pydantic.BaseModel):
        on: bool

    reply = server.openai.chat.completions.parse(model=NAME, messages=HI, response_format=Lamp)
    assert isinstance(reply.choices[0].message.parsed, Lamp)


def test_a_streamed_tool_call_equals_the_unstreamed_one(server, hf_tokenizer):
    named = {"type": "function", "function": {"name": "set_lamp"}}
    body = {"messages": HI, "tools": [LAMP], "tool_choice": named, "temperature": 0}
    whole = ChatCompletion.model_validate(server.ask(**body)).choices[0]
    parts = choices_of(server.stream(**body), 0)
    first = next(call for part in parts for call in part["delta"].get("tool_calls", ()))
    assert (first["index"], first["type"], first["function"]["name"]) == (0, "function", "set_lamp")
    assert first["id"]
    with server.openai.chat.completions.stream(model=NAME, **body) as stream:
        choice = stream.get_final_completion().choices[0]
    (call,) = choice.message.tool_calls
    assert call.function.arguments == whole.message.tool_calls[0].function.arguments
    jsonschema.validate(json.loads(call.function.arguments), SCHEMA)
    assert choice.finish_reason == whole.finish_reason == "tool_calls"

    result = {"role": "tool", "tool_call_id": call.id, "content": "the lamp is lit"}
    reply = server.openai.chat.completions.create(
        model=NAME,
        messages=[*HI, choice.message, result],
        tools=[LAMP],
        max_tokens=2,
        extra_body={"return_token_ids": True},
    )
    assert re.search('"ok".*the lamp is lit', hf_tokenizer.decode(reply.prompt_token_ids), re.S)


def test_thinking_comes_back_as_reasoning_content(server):
    messages = [*HI, {"role": "assistant", "content": "<think>"}]
    body = {"messages": messages, "continue_final_message": True, "max_tokens": 4, "seed": 1}
    body["logit_bias"] = {"70": 100}
    message = server.ask(**body)["choices"][0]["message"]
    deltas = [part["delta"] for part in choices_of(server.stream(**body), 0)]
    assert (message["reasoning_content"], message["content"]) == ("dddd", None)
    assert "".join(delta.get("reasoning_content", "") for delta in deltas) == "dddd"


def test_choices_appear_in_order_and_with_their_echo_whichever_is_ready_first(server):
    body = schemas.Completion(prompt=[[5, 6]] * 2, n=2, echo=True, logprobs=0, stream=True)
    params = SamplingParams(n=2, logprobs=0, prompt_logprobs=0)
    requests = [server.service.engine.intake.request(ids, params) for ids in body.prompt]
    reply = CompletionReply(body, requests, None, "id", NAME, Repeats(), [Echo(b"A"), Echo(b"B")])
    events = b""
    for place, choice in [(1, 1), (1, 0), (0, 1), (0, 0)]:
        scores = None if choice else Scores(0, np.array([(6, -1 - place, 1)], SCORE).tobytes())
        delta = Delta(requests[place].id, choice, finish_reason="length", prompt_scores=scores)
        events += reply.events([delta])
    chunks = [json.loads(event[6:]) for event in events.split(b"\n\n")[:-1]]
    assert first_appearances(chunks) == [0, 1, 2, 3]
    lasts = [choices_of(chunks, index)[-1] for index in range(4)]
    echoes = [(last["text"], last["logprobs"]["token_logprobs"]) for last in lasts]
    assert echoes == [("A", [None, -1])] * 2 + [("B", [None, -2])] * 2
