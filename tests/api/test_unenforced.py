"""One keyword that can't be enforced blocks no agent, in any protocol, and is named in a header."""

from urllib.parse import unquote

import pytest

SCHEMA = {"type": "object", "properties": {"ids": {"type": "array", "uniqueItems": True}}}
HI = [{"role": "user", "content": "Hi"}]
BODIES = {
    "/v1/chat/completions": lambda tools: {
        "messages": HI,
        "max_tokens": 1,
        "tools": [{"type": "function", "function": t | {"parameters": SCHEMA}} for t in tools],
    },
    "/v1/responses": lambda tools: {
        "input": HI,
        "max_output_tokens": 1,
        "tools": [tool | {"type": "function", "parameters": SCHEMA} for tool in tools],
    },
    "/v1/messages": lambda tools: {
        "messages": HI,
        "max_tokens": 1,
        "tools": [tool | {"input_schema": SCHEMA} for tool in tools],
    },
}


@pytest.mark.parametrize("url", BODIES)
@pytest.mark.parametrize("stream", [False, True])
def test_it_is_named_unless_the_tool_is_strict(agent_server, url, stream):
    def post(**tool):
        return agent_server.http.post(url, json=BODIES[url]([tool]) | {"stream": stream})

    response = post(name="größe")
    assert response.status_code == 200
    assert unquote(response.headers["x-quire-unenforced"]) == "größe: uniqueItems"
    refusal = post(name="pick", strict=True)
    assert (refusal.status_code, "uniqueItems" in refusal.text) == (400, True)


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"properties": None}, "properties"),
        ({"properties": []}, "properties"),
        ({"properties": {"ids": {"type": "array", "items": None}}}, "items"),
        ({"properties": {"ids": "string"}}, "ids"),
        ({"properties": {"ids": False}, "required": ["ids"]}, "required"),
        ({"type": "dict", "properties": {"ids": {"type": "float"}}}, "type"),
    ],
    ids=str,
)
def test_a_malformed_part_is_named_too_and_arguments_stay_an_object(agent_server, schema, named):
    def post(**tool):
        tools = [{"name": "pick", "input_schema": schema} | tool]
        return agent_server.http.post(
            "/v1/messages", json=BODIES["/v1/messages"]([]) | {"tools": tools}
        )

    assert post().headers["x-quire-unenforced"] == f"pick: {named}"
    assert post(strict=True).status_code == 400


def test_a_long_list_stays_short_enough_for_a_proxy(agent_server):
    tools = [{"name": f"{'the' * 40}{number}"} for number in range(20)]
    response = agent_server.http.post("/v1/messages", json=BODIES["/v1/messages"](tools))
    *named, rest = response.headers["x-quire-unenforced"].split(", ")
    assert (0 < len(named) < 20, rest) == (True, f"and {20 - len(named)} more")
