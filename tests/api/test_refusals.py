"""Bad requests get a 4xx in OpenAI's shape that names the cause, and harm nobody."""

import gc
import gzip
import json
import socket
import tracemalloc

import openai
import pytest

from engine.api import limits
from engine.api.openai.parsing import parse
from engine.api.openai.schemas import Completion, Tokenize
from engine.errors import RequestError
from tests.servers import wait_until

HI = [{"role": "user", "content": "Hi"}]
MANY_ARGUMENTS = {"function": {"name": "f", "arguments": "[]," * 2_000_001}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
BAD_PATTERN = {"name": "t", "strict": True, "schema": {"type": "string", "pattern": "^[a-z"}}

# The body (with a prompt added unless it has one, or messages), its param, words of the message.
REFUSED = [
    ({"prompt": ""}, "prompt", "empty"),
    ({"prompt": []}, "prompt", "empty"),
    ({"prompt": [[]]}, "prompt", "empty"),
    ({"prompt": ["Hi", ""]}, "prompt", "empty"),
    ({"prompt": None}, "prompt", "required"),
    ({"prompt": [1, "a"]}, "prompt", "list of token ids"),
    ({"prompt": [True]}, "prompt", "list of token ids"),
    ({"prompt": [301]}, "prompt", "301"),
    ({"prompt": [301, 5], "truncate_prompt_tokens": 1}, "prompt", "301"),
    ({"prompt": [-1]}, "prompt", "-1"),
    ({"prompt": [2**70]}, "prompt", "token id"),
    ({"prompt": [5] * 8193}, "prompt", "8192"),
    ({"prompt": "word " * 2_000_000}, "prompt", "8192"),
    ({"prompt": ["a"] * (limits.MAX_PROMPTS + 1)}, "prompt", "4,096"),
    ({"prompt": ["a"] * 5, "n": 4096}, "n", "16,384"),
    ({"prompt": [5] * 8000, "n": 4096, "echo": True}, "prompt", "16,000,000"),
    ({"prompt": [5] * 8000, "n": 24, "prompt_logprobs": 20}, "prompt", "4,000,000"),
    ({"prompt": [5] * 8000, "n": 12, "prompt_logprobs": 20, "echo": True, "logprobs": 20},
     "prompt", "4,000,000"),
    ({"prompt": [1] * 3000, "n": 4096, "echo": True}, "echo", "134,217,728"),
    ({"messages": [{"role": "assistant", "content": "a" * 4_000_000}], "echo": True, "n": 800,
      "truncate_prompt_tokens": 8}, "echo", "134,217,728"),
    ({"messages": [{"role": "assistant", "content": "\0" * 40_000}], "echo": True, "n": 800,
      "truncate_prompt_tokens": 8}, "echo", "134,217,728"),
    ({"guided_choice": ["a" * 70_000], "n": 4096}, "n", "268,435,456"),
    ({"messages": HI, "guided_choice": ["a" * 70_000], "n": 4096}, "n", "268,435,456"),
    ({"messages": [{"role": "assistant", "tool_calls": [MANY_ARGUMENTS]}]}, "messages", "commas"),
    ({"max_tokens": 8192}, "max_tokens", "8192"),
    ({"max_tokens": -1}, "max_tokens", "at least 0"),
    ({"max_completion_tokens": -1}, "max_completion_tokens", "at least 0"),
    ({"messages": HI, "max_completion_tokens": 9000}, "max_completion_tokens", "8192"),
    ({"messages": HI, "max_tokens": None, "min_tokens": 9000}, "min_tokens", "8192"),
    ({"max_tokens": 1.5}, "max_tokens", "integer"),
    ({"n": 0}, "n", "at least 1"),
    ({"n": True}, "n", "integer"),
    ({"temperature": "hot"}, "temperature", "number"),
    ({"temperature": -1}, "temperature", "at least 0"),
    ({"temperature": 1e308}, "temperature", "at most"),
    ({"top_p": 0}, "top_p", "above 0"),
    ({"top_k": 2**40}, "top_k", "less than"),
    ({"seed": 2**64}, "seed", "at most"),
    ({"response_format": {"type": "json_object", "schema": {}}}, "response_format", "json_schema"),
    ({"stop": [""]}, "stop", "characters"),
    ({"stop": 5}, "stop", "list of strings"),
    ({"stop": ["a"] * 257}, "stop", "256"),
    ({"stop_token_ids": [999]}, "stop_token_ids", "999"),
    ({"logit_bias": {"cat": 1}}, "logit_bias", "token ids"),
    ({"logit_bias": {"999": 1}}, "logit_bias", "999"),
    ({"logit_bias": {"5": 101}}, "logit_bias", "100"),
    ({"logit_bias": dict.fromkeys(range(2049), 1)}, "logit_bias", "2,048"),
    (dict.fromkeys(map(str, range(257)), 1), None, "256"),
    ({"logprobs": 21, "echo": True}, "logprobs", "20"),
    ({"prompt_logprobs": 21}, "prompt_logprobs", "20"),
    ({"suffix": "end"}, "suffix", "not supported"),
    ({"best_of": 3}, "best_of", "equals n"),
    ({"use_beam_search": True}, "use_beam_search", "not supported"),
    ({"logits_processors": ["a.b"]}, "logits_processors", "not supported"),
    ({"tools": [{"type": "function"}]}, "tools", "not supported"),
    ({"guided_regex": "(ab"}, "guided_regex", ""),
    ({"guided_json": {"type": "object", "properties": {"size": 12}}}, "guided_json", "size"),
    ({"guided_whitespace_pattern": " "}, "guided_whitespace_pattern", "constraint"),
    ({"guided_json": False}, "guided_json", ""),
    ({"guided_choice": []}, "guided_choice", ""),
    ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_regex", "combined"),
    ({"structured_outputs": {}}, "structured_outputs", "exactly one"),
    ({"structured_outputs": {"regexp": "a"}}, "structured_outputs", "regexp"),
    ({"response_format": {"type": "json_schema"}}, "response_format", "json_schema"),
    ({"response_format": {"type": "json_schema", "json_schema": BAD_PATTERN}},
     "response_format", ""),
    ({"messages": []}, "messages", "at least one"),
    ({"messages": [{"role": "", "content": "a"}]}, "messages", "role"),
    ({"messages": [{"role": "user"}]}, "messages", "content"),
    ({"messages": [{"role": "user", "content": 5}]}, "messages", "text"),
    ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages", "image_url"),
    ({"messages": [{"role": "user", "content": "a" * 9000}]}, "messages", "8192"),
    ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages", "function"),
    ({"messages": HI, "top_logprobs": 2}, "top_logprobs", "logprobs"),
    ({"messages": HI, "logprobs": True, "top_logprobs": 21}, "top_logprobs", "20"),
    ({"messages": HI, "chat_template": "{{ 1 }}"}, "chat_template", "not supported"),
    ({"messages": HI, "chat_template_kwargs": {"chat_template": "a"}}, "chat_template_kwargs", ""),
    ({"messages": HI, "reasoning_effort": "high"}, "reasoning_effort", "template"),
    ({"messages": HI, "tool_choice": "required"}, "tool_choice", ""),
    ({"messages": HI, "tools": [{"type": "function"}]}, "tools", ""),
    ({"messages": HI, "guided_regex": "(ab"}, "guided_regex", ""),
]  # fmt: skip


def error_of(response, status):
    assert response.status_code == status, response.text[:500]
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


@pytest.mark.parametrize(("body", "param", "words"), REFUSED, ids=[row[1] for row in REFUSED])
def test_a_bad_field_is_named_before_any_stream_opens(server, body, param, words):
    body = body if "messages" in body else {"prompt": "a"} | body
    error = error_of(server.post(**body, stream=True), 400)
    assert error["param"] == param
    assert words in error["message"]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "is empty"),
        (gzip.compress(b'{"prompt": "a"}', mtime=0), "compressed with gzip"),
        ('{"prompt": "a"}'.encode("utf-16"), "UTF-16"),
        (b'{"prompt": "a"', "valid JSON"),
        (b'{"prompt": "\xff"}', "another encoding"),
        (b'{"prompt": "\\ud800"}', "\\ud800, a lone surrogate"),
        (b'{"prompt": "\\ud83d\\ude00 \\uDC00 and on", "n": 1}', "\\uDC00, a lone surrogate"),
        (b'{"prompt": "\\ud83d and on and on and on", "n": 1}', "\\ud83d, a lone surrogate"),
        (b'{"prompt": "\\\\ud800",}', "trailing comma"),
        (b'{"prompt": "a", "temperature": -Infinity}', "Infinity"),
        (b'{"prompt": "a", "temperature": NaN}', "NaN"),
        (b"[]", "object"),
        (b'{"user": ' + b"[" * 100_000, "deep"),
        (b'{"user": [' + b"[]," * 300_000, "arrays"),
        (b'{"user": [' + b'"",' * 400_000, "strings"),
        (b'{"prompt": [' + b"1," * 4_000_001, "values"),
        (b'{"prompt": [' + b"1," * 1_200_000, "numbers"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_body_that_is_not_a_sound_object_is_refused(server, data, words):
    error = error_of(server.http.post("/v1/completions", content=data), 400)
    assert words in error["message"]


@pytest.mark.parametrize("fault", [{}, {"suffix": "a"}, {"n": "two"}, {"model": "other"}])
def test_a_refused_body_is_freed_without_the_cycle_collector(engine_thread, server, fault):
    data = json.dumps({"prompt": [5] * 250_000} | fault).encode()
    gc.disable()
    tracemalloc.start()
    try:
        assert engine_thread.run(server.service.answer("/v1/completions", data))[0] in (400, 404)
        wait_until(lambda: tracemalloc.get_traced_memory()[0] < 2**20, seconds=10)
    finally:
        tracemalloc.stop()
        gc.enable()


@pytest.mark.parametrize("last", ["", "word " * 1_000_000], ids=["empty", "huge"])
def test_a_refusal_tokenizes_little_of_what_it_refuses(server, monkeypatch, last):
    tokenizer, lengths = server.service.engine.intake.tokenizer, []
    encode = tokenizer.encode

    def counted(text, add_special_tokens):
        lengths.append(len(text))
        return encode(text, add_special_tokens)

    monkeypatch.setattr(tokenizer, "encode", counted)
    error_of(server.post(prompt=["word " * 100] * 1000 + [last]), 400)
    assert 0 < len(lengths) <= 2
    assert sum(lengths) < 100_000


@pytest.mark.parametrize(("name", "context"), [("server", 8192), ("odd_server", 256)])
def test_a_refusal_renders_little_of_a_huge_conversation(request, monkeypatch, name, context):
    server = request.getfixturevalue(name)
    tokenizer, counts = server.service.engine.intake.tokenizer, []
    render = tokenizer.render_chat
    monkeypatch.setattr(
        tokenizer, "render_chat", lambda m, **options: counts.append(len(m)) or render(m, **options)
    )
    body = {"messages": [{"role": "user", "content": "word " * 200}] * 2000, "max_tokens": 1}
    error = error_of(server.post(**body), 400)
    assert (error["param"], str(context) in error["message"]) == ("messages", True)
    assert 0 < sum(counts) < 200
    assert server.ask(**body, truncate_prompt_tokens=50)["usage"]["prompt_tokens"] == 50


def test_the_tokens_of_all_prompts_are_bounded(server, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PROMPT_TOKENS", 20)
    assert server.ask(prompt=["a" * 10] * 2, max_tokens=1)["usage"]["prompt_tokens"] == 20
    error = error_of(server.post(prompt=["a" * 10] * 2 + ["a"]), 400)
    assert (error["param"], "limit is 20" in error["message"]) == ("prompt", True)


def test_a_huge_conversation_that_the_template_cuts_down_is_answered(server, monkeypatch):
    templates = server.service.engine.intake.tokenizer._templates
    monkeypatch.setitem(templates, "default", "{{ messages[-1].content }}")
    messages = [{"role": "user", "content": "word " * 30_000}] * 5 + HI
    assert server.ask(messages=messages, max_tokens=1)["usage"]["prompt_tokens"] < 5


def test_a_huge_text_is_truncated_to_the_end_of_its_own_tokens(server, hf_tokenizer):
    text = " ".join(map(str, range(50_000)))
    reply = server.ask(prompt=text, truncate_prompt_tokens=50, max_tokens=1, return_token_ids=True)
    assert reply["choices"][0]["prompt_token_ids"] == hf_tokenizer(text).input_ids[-50:]


def test_a_grammar_that_fails_midway_is_not_an_error_to_retry(server, hf_tokenizer):
    body = {"prompt": "a", "guided_regex": "xyz", "stop_token_ids": hf_tokenizer("y").input_ids}
    assert error_of(server.post(**body), 400)["code"] == "grammar_failed"
    assert '"grammar_failed"' in server.post(**body, stream=True).text.split("data: ")[-1]


@pytest.mark.parametrize(
    "prompt",
    [
        *["[[1, 2], [3]]", "[ [], [1180591620717411303424] ]", "[1, 2]", '["a"]', '"[["', "null"],
        *["[[1], 2]", '[[1], ["a"]]', "[[true]]", "[[1.0]]", "[[[1]]]", "[[1], [2]"],
        pytest.param(json.dumps([[1]] * (limits.MAX_PROMPTS + 1)), id="too many"),
    ],
)
@pytest.mark.parametrize("kind", [Completion, Tokenize])
def test_a_large_body_is_read_as_a_small_one_is(prompt, kind):
    def outcome(padding):
        try:
            return parse(f'{{"prompt": {prompt}, "n": 2{padding}}}'.encode(), kind)
        except RequestError as error:
            return str(error)[:34], error.param

    assert outcome(" " * 2**20) == outcome("")


def test_brackets_inside_strings_are_not_nesting():
    prompt = '\\"[{' * 300_000 + "\\"
    nested = json.loads("[" * 199 + "]" * 199)
    assert (
        parse(json.dumps({"prompt": prompt, "user": nested}).encode(), Completion).prompt == prompt
    )
    with pytest.raises(RequestError, match="deep"):
        parse(json.dumps({"prompt": prompt, "user": [nested]}).encode(), Completion)


def test_a_body_declared_too_large_is_refused_before_it_is_sent(server):
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as connection:
        head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: {2**40}\r\n\r\n"
        connection.sendall(head.encode())
        assert connection.recv(4096).startswith(b"HTTP/1.1 413")


def test_a_chunked_body_is_refused_at_the_limit(server):
    chunks = (b" " * 2**20 for _ in range(33))
    assert "32 MiB" in error_of(server.http.post("/tokenize", content=chunks), 413)["message"]


def test_an_unknown_model_or_route_is_a_404_and_a_wrong_method_a_405(server):
    with pytest.raises(openai.NotFoundError, match="tiny") as caught:
        server.openai.completions.create(model="other", prompt="a")
    assert caught.value.code == "model_not_found"
    error_of(server.http.get("/v1/models/other"), 404)
    error_of(server.http.get("/tokenizer_info"), 404)
    error_of(server.http.get("/v1/completions"), 405)
    assert server.http.put("/v1/files").headers["allow"] == "GET, POST"


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/tokenize", {}),
        ("/tokenize", {"prompt": "a", "messages": HI}),
        ("/detokenize", {"tokens": [301]}),
    ],
)
def test_the_tokenizer_routes_check_their_input(server, route, body):
    error_of(server.http.post(route, json=body), 400)


def test_defaults_nulls_and_harmless_fields_are_accepted(server):
    nulls = dict.fromkeys(Completion.model_fields)
    neutral = {"suffix": "", "best_of": 1, "use_beam_search": False, "max_tokens": 2.0, "stop": []}
    harmless = {"user": "u", "metadata": {"a": "b"}, "store": True}
    response = server.post(**nulls | neutral | harmless | {"prompt": "a", "ignore_eos": True})
    assert response.json()["usage"]["completion_tokens"] == 2
    assert "x-quire-unknown-fields" not in response.headers


def test_an_unknown_field_is_named_in_a_header_and_logged_once(server, caplog):
    odd = {"temprature": 0, "é\r\nX: y": 1, "stream_options": {"verbose": True, "regex": "a"}}
    for streamed in (False, True):
        response = server.post(prompt="a", max_tokens=1, stream=streamed, **odd)
        names = "temprature, %C3%A9%0D%0AX%3A%20y, stream_options.verbose, stream_options.regex"
        assert (response.status_code, response.headers["x-quire-unknown-fields"]) == (200, names)
    assert caplog.text.count("temprature") == 1
    assert "\r" not in caplog.text
