"""/v1/messages and its count of tokens, through Anthropic's SDK and against its types."""

import json
import re
from typing import Literal

import anthropic
import httpx
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent

from engine.api.drain import Drain
from engine.api.tenants import Keys, Tenant
from tests.reciter import ANSWER, PREAMBLE, THOUGHT
from tests.servers import NAME, EngineThread, named_events

HI = [{"role": "user", "content": "Hi"}]
USUAL = {"model": NAME, "messages": HI, "max_tokens": 200}
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
WEATHER = {"name": "weather", "input_schema": CITY}
CLOCK = {"name": "clock", "input_schema": {"type": "object"}}
THINKING = {"type": "adaptive"}
CACHED = {"cache_control": {"type": "ephemeral"}}
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)


def post(server, **body):
    return server.http.post("/v1/messages", json=USUAL | body)


def ask(server, **body):
    response = post(server, **body)
    assert response.status_code == 200, response.text
    return Message.model_validate_json(response.text, strict=True)


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def error_of(response, status):
    assert response.status_code == status, response.text
    return ErrorResponse.model_validate_json(response.text, strict=True).error


def test_the_sdks_streamed_tool_loop_calls_and_then_answers(agent_server):
    @anthropic.beta_tool
    def weather(city: Literal["Oslo"]) -> str:
        """Tells the weather."""
        asked.append(city)
        return "Sun"

    asked = []
    runner = agent_server.anthropic.beta.messages.tool_runner(
        **USUAL, tools=[weather], thinking=THINKING, stream=True
    )
    first, second = [stream.get_final_message() for stream in runner]
    assert (first.content[0].thinking, first.content[1].text) == (THOUGHT, PREAMBLE)
    assert (first.stop_reason, asked) == ("tool_use", ["Oslo"])
    assert (second.content[-1].text, second.stop_reason) == (ANSWER, "end_turn")
    assert second.usage.cache_read_input_tokens >= prompt_tokens(first) // 16 * 16


def test_a_structured_answer_is_parsed_by_the_sdk(agent_server):
    class Sky(pydantic.BaseModel):
        warm: bool

    message = agent_server.anthropic.messages.parse(**USUAL, output_format=Sky)
    assert message.parsed_output == Sky(warm=True)


def test_the_events_come_in_the_sdks_order(agent_server):
    events = named_events(post(agent_server, stream=True, tools=[WEATHER], thinking=THINKING).text)
    for event in events:
        EVENT.validate_json(json.dumps(event), strict=True)
    names = " ".join(event.get("delta", {}).get("type") or event["type"] for event in events)
    assert re.fullmatch(
        "message_start start (thinking_delta )+signature_delta stop start (text_delta )+stop "
        "start (input_json_delta )+stop message_delta message_stop",
        names.replace("content_block_", ""),
    )


@pytest.mark.parametrize(
    ("body", "reason", "last"),
    [
        ({}, "end_turn", {"text": ANSWER}),
        ({"stop_sequences": ["x", " tod"]}, "stop_sequence", {"text": "Sunny é"}),
        ({"thinking": THINKING, "max_tokens": 2}, "max_tokens", {"thinking": "Hmm,"}),
        ({"tools": [WEATHER]}, "tool_use", {"input": {"city": "Oslo"}}),
        ({"tools": [WEATHER], "max_tokens": 36}, "max_tokens", {"input": {}}),
        ({"messages": [*HI, {"role": "assistant", "content": "Café"}]}, "end_turn", {"text": ""}),
        (
            {"messages": [*HI, {"role": "assistant", "content": "©"}]},
            "end_turn",
            {"text": " today."},
        ),
    ],
)
def test_a_stream_adds_up_to_the_whole_message(agent_server, body, reason, last):
    client = agent_server.anthropic.messages
    settings = USUAL | body | {"extra_body": {"temperature": 0}}
    with client.stream(**settings) as stream:
        messages = [stream.get_final_message(), client.create(**settings)]
    contents = [
        [block.model_dump(exclude={"id"}, exclude_none=True) for block in m.content]
        for m in messages
    ]
    assert contents[0] == contents[1]
    assert last.items() <= contents[0][-1].items()
    for message in messages:
        assert message.stop_reason == reason
        assert message.stop_sequence == (" tod" if reason == "stop_sequence" else None)
    assert len({(prompt_tokens(m), m.usage.output_tokens) for m in messages}) == 1


def test_blocks_make_the_prompt_that_chat_makes(agent_server):
    """The second request finds all of the first in the cache, but for its last page."""
    call = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    chat = [
        {"role": "system", "content": "Be brief.\n\nBe kind."},
        {"role": "user", "content": "One\n\nNotes\nTwo"},
        {"role": "assistant", "content": "So.", "reasoning_content": "Well."}
        | {"tool_calls": [{"id": "a", "type": "function", "function": call}]},
        {"role": "tool", "tool_call_id": "a", "content": "Error: Rain"},
        {"role": "user", "content": "Go on"},
    ]
    notes = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Two"}}
    said = [
        {"type": "thinking", "thinking": "Well.", "signature": "any"},
        {"type": "text", "text": "So."},
        {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "Oslo"}},
    ]
    result = {"type": "tool_result", "tool_use_id": "a", "is_error": True}
    result["content"] = [{"type": "text", "text": "Rain"}]
    billing = "x-anthropic-billing-header: cch=1a2b;"
    system = [billing, f"{billing}\nBe brief.", "Be kind."]
    body = {
        "system": [{"type": "text", "text": text} | CACHED for text in system],
        "tools": [WEATHER | CACHED],
        "thinking": THINKING,
        "messages": [
            {"role": "user", "content": "One"},
            {"role": "user", "content": [notes]},
            {"role": "assistant", "content": said},
            {"role": "user", "content": [{"type": "text", "text": "Go on"}, result | CACHED]},
        ],
    }
    tool = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
    tokens = agent_server.ask(messages=chat, tools=[tool], cache_salt="b")["usage"]["prompt_tokens"]
    message = ask(agent_server, **body, cache_salt="b")
    assert prompt_tokens(message) == tokens
    assert message.usage.cache_read_input_tokens == (tokens - 1) // 16 * 16
    assert agent_server.anthropic.messages.count_tokens(model=NAME, **body).input_tokens == tokens


@pytest.mark.parametrize(
    ("choice", "tools", "called"),
    [
        ({"type": "tool", "name": "clock"}, [WEATHER, CLOCK], "clock"),
        ({"type": "any", "disable_parallel_tool_use": True}, [WEATHER], "weather"),
        ({"type": "none"}, [WEATHER], None),
    ],
)
def test_tool_choice_decides_which_tool_is_called(agent_server, choice, tools, called):
    (block,) = ask(agent_server, tools=tools, tool_choice=choice).content
    assert getattr(block, "name", None) == called


@pytest.mark.parametrize(("budget", "thought"), [(1, "Hmm,"), (1024, THOUGHT)])
def test_thinking_ends_at_its_budget(agent_server, budget, thought):
    thinking, text = ask(
        agent_server, thinking={"type": "enabled", "budget_tokens": budget}
    ).content
    assert (thinking.thinking.strip(), text.text) == (thought, ANSWER)


def test_thinking_that_can_not_be_continued_is_named(agent_server):
    begun = {"role": "assistant", "content": [{"type": "thinking", "thinking": "Well"}]}
    response = post(agent_server, messages=[*HI, begun])
    assert response.headers["x-quire-unenforced"] == "prefilled thinking"


def test_the_server_may_turn_thinking_on_for_those_who_do_not_say(agent_thread):
    folder = agent_thread.engine.config.model
    with (
        EngineThread(folder, default_chat_template_kwargs={"enable_thinking": True}) as thread,
        thread.serve() as server,
    ):
        assert ask(server).content[0].type == "thinking"
        assert ask(server, thinking={"type": "disabled"}).content[0].type == "text"


def test_a_request_shaped_as_a_coding_agents(agent_server):
    schema = CITY | {"$schema": "http://json-schema.org/draft-07/schema#"}
    tools = [{"name": f"mcp__sky__{n}", "input_schema": schema} for n in range(40)]
    use = {"type": "tool_use", "id": "toolu_01", "name": "mcp__sky__7", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "toolu_01", "content": "the sea\n" * 300}
    response = agent_server.anthropic.beta.messages.with_raw_response.create(
        model=NAME,
        max_tokens=32000,
        betas=["claude-code-20250219", "interleaved-thinking-2025-05-14"],
        tools=tools,
        messages=[
            *HI,
            {"role": "assistant", "content": [use]},
            {"role": "user", "content": [result]},
        ],
        metadata={"user_id": "someone"},
        thinking=THINKING,
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        stream=True,
    )
    assert response.headers["x-quire-unenforced"] == "context_management"
    assert "x-quire-unknown-fields" not in response.headers
    assert [event.type for event in response.parse()][-1] == "message_stop"


def test_the_context_ends_a_reply_and_refuses_a_prompt_in_anthropics_words(odd_server):
    message = ask(odd_server, max_tokens=32000, ignore_eos=True)
    assert message.stop_reason == "model_context_window_exceeded"
    assert prompt_tokens(message) + message.usage.output_tokens == 256
    long = [{"role": "user", "content": "x" * 300}]
    error = error_of(post(odd_server, messages=long), 400)
    assert re.match(r"prompt is too long: \d+ tokens > 256 maximum", error.message)
    assert odd_server.anthropic.messages.count_tokens(model=NAME, messages=long).input_tokens > 300


def test_refusals_before_the_model_have_anthropics_shape(agent_thread):
    drain = Drain()
    keys = Keys.of({"a": Tenant("ann", requests_per_minute=3)})
    with agent_thread.serve(keys=keys, drain=drain) as server:

        def send(key="a", method="POST", **options):
            headers = {"x-api-key": key, "Authorization": "Bearer another"}
            return httpx.request(method, f"{server.url}/v1/messages", headers=headers, **options)

        assert error_of(send("wrong"), 401).type == "authentication_error"
        assert error_of(send(method="GET"), 405).type == "invalid_request_error"
        assert error_of(send(json=USUAL | {"model": "claude"}), 404).type == "not_found_error"
        assert "is empty" in error_of(send(), 400).message
        assert send(json=USUAL).headers["request-id"]
        assert error_of(send(json=USUAL), 429).type == "rate_limit_error"
        drain.has_begun = True
        assert error_of(send(json=USUAL), 503).type == "overloaded_error"


def test_a_failure_in_a_stream_is_an_error_event(api_model):
    with EngineThread(api_model) as thread, thread.serve() as server:
        body = USUAL | {"max_tokens": 8000, "extra_body": {"ignore_eos": True}}
        events = server.anthropic.messages.create(**body, stream=True)
        assert next(events).type == "message_start"
        thread.run(thread.engine.close())
        with pytest.raises(anthropic.APIStatusError) as failure:
            list(events)
    assert ErrorResponse.model_validate(failure.value.body).error.type == "overloaded_error"


def user(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
REDACTED = {"type": "redacted_thinking", "data": "a"}
USE = {"type": "tool_use", "id": "a", "name": "clock", "input": {}}


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "role"),
        ({"messages": [{"role": "user", "content": 5}]}, "messages.0.content"),
        ({"messages": [{"role": "assistant", "content": ""}]}, "at least one message"),
        ({"messages": [{"role": "assistant", "content": [REDACTED]}]}, "at least one message"),
        ({"tools": [{"name": "a", "parameters": CITY}]}, "goes in input_schema"),
        ({"messages": [*HI, {"role": "assistant", "content": [USE]}]}, "needs a tool_result"),
        (user(IMAGE), "'image'"),
        (user({"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]}), "'image'"),
        (user({"type": "tool_result"}), "lacks a field"),
        (user(USE), "'tool_use'"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "other"}}, "'other'"),
        ({"thinking": {"type": "enabled"}}, "budget_tokens"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers is not supported"),
        ({"stop_sequences": [""]}, "stop"),
    ],
)
def test_a_bad_field_is_named_before_any_stream_opens(agent_server, body, words):
    assert words in error_of(post(agent_server, stream=True, **body), 400).message
