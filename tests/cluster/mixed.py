"""Seeded streams that use every feature with state, and what a client makes of their events."""

import json
from collections import defaultdict

import pytest

SCHEMA = {
    "type": "object",
    "properties": {"word": {"type": "string", "pattern": "^[a-k]{%d}$"}, "ok": {"type": "boolean"}},
    "required": ["word", "ok"],
    "additionalProperties": False,
}


def mixed_bodies(count, length):
    """Each choice of each runs for about `length` tokens."""
    schema = json.loads(json.dumps(SCHEMA) % length)
    tool = {"type": "function", "function": {"name": "note", "parameters": schema}}
    plain = {"max_tokens": length, "ignore_eos": True}
    guided = {"max_tokens": 2 * length + 60}
    completions = [
        plain | {"temperature": 0},
        plain | {"n": 3, "logprobs": 2},
        plain | {"echo": True, "logprobs": 1, "n": 2},
        plain | {"prompt": [[5, 6, 7], [5, 6, 8, 9]], "prompt_logprobs": 1},
        plain | {"frequency_penalty": 0.5, "repetition_penalty": 1.2, "stop": ["eeeeeeeee"]},
        guided | {"guided_regex": f"(ab|c|é){{{length // 2 + 5}}}", "n": 2},
    ]
    chats = [
        plain | {"logprobs": True, "top_logprobs": 2, "top_k": 20},
        guided | {"guided_json": schema},
        guided
        | {"tools": [tool], "tool_choice": {"type": "function", "function": {"name": "note"}}},
        guided | {"tools": [tool], "tool_choice": "required", "parallel_tool_calls": False, "n": 2},
    ]
    kinds = [{"prompt": "Once upon a time"} | body for body in completions]
    kinds += [{"messages": [{"role": "user", "content": "Hello"}]} | body for body in chats]
    common = {"stream": True, "stream_options": {"include_usage": True}, "return_token_ids": True}
    return [common | {"seed": seed} | kinds[seed % len(kinds)] for seed in range(count)]


def route_of(body):
    return "/v1/chat/completions" if "messages" in body else "/v1/completions"


def read_events(server, body, on_event=lambda: None):
    text = ""
    with server.http.stream("POST", route_of(body), json=body, timeout=280) as response:
        assert response.status_code == 200, response.read()
        for piece in response.iter_text():
            text += piece
            on_event()
    return text


def joined(text):
    """All that a stream said, however it was cut into events. It must have ended well."""
    *events, done, rest = text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    *chunks, last = [json.loads(event.removeprefix("data: ")) for event in events]
    assert len({(chunk["id"], chunk["created"]) for chunk in [*chunks, last]}) == 1
    said = defaultdict(list)
    for chunk in chunks:
        for choice in chunk["choices"]:
            _gather(choice, (choice.pop("index"),), said)
    del last["usage"]["prompt_tokens_details"]  # What is cached depends on who came first.
    return {path: _whole(path, values) for path, values in said.items()} | last["usage"]


def assert_same(got, wanted):
    assert got.keys() == wanted.keys()
    for path, value in wanted.items():
        is_score = isinstance(value, list) and any(isinstance(each, float) for each in value)
        assert got[path] == (pytest.approx(value, abs=1e-3) if is_score else value), path


def _gather(value, path, said):
    if isinstance(value, dict):
        for name, inner in value.items():
            _gather(inner, (*path, name), said)
    elif isinstance(value, list):
        for inner in value:
            _gather(inner, path, said)
    elif value not in (None, ""):
        said[path].append(value)


def _whole(path, values):
    if path[-1] in ("text", "content", "arguments"):
        return "".join(values)
    if path[-2:] == ("tool_calls", "id"):  # They are random, but each call gets only one.
        return len(values)
    return set(values) if path[-2:] == ("tool_calls", "index") else values
