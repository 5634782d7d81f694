"""/v1/responses, through OpenAI's SDK and against its types."""

import json
import re
from typing import Literal

import lark
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.reciter import ANSWER, PREAMBLE, THOUGHT
from tests.servers import NAME, named_events

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "weather", "parameters": CITY, "strict": False}
CLOCK = {"type": "function", "name": "clock", "parameters": None, "strict": False}
SUM = 'start: DIGIT " + " DIGIT\nDIGIT: "1" | "2"'
SCORED = {"include": ["message.output_text.logprobs"], "top_logprobs": 2}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def post(server, **body):
    return server.http.post("/v1/responses", json={"input": "Hi"} | body)


def ask(server, **body):
    response = post(server, **body)
    assert response.status_code == 200, response.text
    Response.model_validate_json(response.text, strict=True)
    return response.json()


def stream(server, **body):
    events = named_events(post(server, stream=True, **body).text)
    for event in events:
        EVENT.validate_json(json.dumps(event), strict=True)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events


def without_ids(response):
    return re.sub(r'"(\w*id|created_at|cached_tokens)": ("\w+"|\d+)', "", json.dumps(response))


def test_thinking_text_and_a_call_are_three_items(agent_server):
    response = agent_server.openai.responses.create(model=NAME, input="Hi", tools=[WEATHER])
    thought, message, call = response.output
    assert (thought.content[0].text, message.content[0].text) == (THOUGHT, PREAMBLE)
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Oslo"})
    assert (response.status, response.tools[0].name) == ("completed", "weather")
    assert response.usage.output_tokens_details.reasoning_tokens == 5  # With its tags and the gap.


def test_the_events_come_in_the_sdks_order(agent_server):
    names = " ".join(event["type"] for event in stream(agent_server, tools=[WEATHER]))
    said = "output_item.added content_part.added ({0}.delta )+{0}.done content_part.done "
    order = (
        "created in_progress "
        + "".join(
            said.format(kind) + "output_item.done " for kind in ("reasoning_text", "output_text")
        )
        + "output_item.added (function_call_arguments.delta )+function_call_arguments.done "
        + "output_item.done completed"
    )
    assert re.fullmatch(order, names.replace("response.", ""))


@pytest.mark.parametrize(
    "body",
    [{}, {"tools": [WEATHER]}, SCORED, SCORED | {"stop": "tod"}, {"max_output_tokens": 2}],
    ids=str,
)
def test_a_stream_adds_up_to_the_whole_response(agent_server, body):
    *events, last = stream(agent_server, **body)
    response = last["response"]
    whole = ask(agent_server, **body)
    for index, item in enumerate(response["output"]):
        own = [event for event in events if event.get("output_index") == index]
        (part,) = item.get("content") or [{"text": item["arguments"]}]
        deltas = [event for event in own if "delta" in event]
        assert "".join(event["delta"] for event in deltas) == part["text"]
        scores = [score for event in deltas for score in event.get("logprobs", ())]
        assert scores == part.get("logprobs", [])
        assert own[-1]["item"] == item
    assert without_ids(response) == without_ids(whole)


def test_scores_are_those_of_the_texts_own_tokens_and_equal_chats(agent_server, server):
    (part,) = ask(agent_server, **SCORED)["output"][1]["content"]
    assert b"".join(bytes(entry["bytes"]) for entry in part["logprobs"]).decode() == ANSWER
    body = {"seed": 3, "logit_bias": dict.fromkeys("012", -100)}
    (part,) = ask(server, max_output_tokens=9, **SCORED, **body)["output"][0]["content"]
    messages = [{"role": "user", "content": "Hi"}]
    chat = server.ask(messages=messages, max_tokens=9, logprobs=True, top_logprobs=2, **body)
    wanted = chat["choices"][0]["logprobs"]["content"]
    assert [entry["bytes"] for entry in part["logprobs"]] == [entry["bytes"] for entry in wanted]
    values = [entry["logprob"] for entry in wanted]
    assert [entry["logprob"] for entry in part["logprobs"]] == pytest.approx(values, abs=1e-4)


def test_items_make_the_prompt_that_chat_makes(agent_server):
    """The second request finds all of the first in the cache, but for its last page."""
    call = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    messages = [
        {"role": "system", "content": "Be brief.\n\nBe kind."},
        {"role": "user", "content": "One\nTwo"},
        {"role": "assistant", "content": "So.", "reasoning_content": "Well."}
        | {"tool_calls": [{"id": "a", "type": "function", "function": call}]},
        {"role": "tool", "tool_call_id": "a", "content": "Rain"},
    ]
    items = [
        {"role": "developer", "content": "Be kind."},
        {"role": "user", "content": [{"type": "input_text", "text": t} for t in ("One", "Two")]},
        {
            "type": "reasoning",
            "summary": [],
            "content": [{"type": "reasoning_text", "text": "Well."}],
        },
        {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "output_text", "text": "So."}],
        },
        {"type": "function_call", "call_id": "a", **call},
        {"type": "function_call_output", "call_id": "a", "output": "Rain"},
    ]
    tool = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
    tokens = agent_server.ask(messages=messages, tools=[tool], cache_salt="i")["usage"][
        "prompt_tokens"
    ]
    body = {"input": items, "instructions": "Be brief.", "tools": [WEATHER]}
    usage = ask(agent_server, **body, cache_salt="i")["usage"]
    assert usage["input_tokens"] == tokens
    assert usage["input_tokens_details"]["cached_tokens"] == (tokens - 1) // 16 * 16
    assert agent_server.openai.responses.input_tokens.count(**body).input_tokens == tokens


def test_thinking_comes_back_from_encrypted_content_alone(agent_server):
    thought, message = ask(agent_server, include=["reasoning.encrypted_content"])["output"]

    def tokens(**changes):
        items = [{"role": "user", "content": "Hi"}, thought | changes, message]
        response = post(agent_server, input=items)
        return response.json()["usage"]["input_tokens"], response.headers.get("x-quire-unenforced")

    assert tokens(content=None) == tokens()
    foreign = tokens(content=None, encrypted_content="gAAAA")
    assert (foreign[0] < tokens()[0], foreign[1]) == (True, "encrypted_content")


def test_a_structured_answer_is_parsed_by_the_sdk(agent_server):
    class Sky(pydantic.BaseModel):
        state: Literal["clear"]
        warm: bool

    with agent_server.openai.responses.stream(model=NAME, input="Hi", text_format=Sky) as events:
        assert events.get_final_response().output_parsed == Sky(state="clear", warm=True)


@pytest.mark.parametrize(
    ("choice", "called"),
    [
        ({"type": "function", "name": "clock"}, "clock"),
        ({"type": "allowed_tools", "mode": "required", "tools": [WEATHER]}, "weather"),
        ("none", None),
    ],
)
def test_tool_choice_decides_which_tool_is_called(agent_server, choice, called):
    output = ask(agent_server, tools=[WEATHER, CLOCK], tool_choice=choice)["output"]
    assert output[-1].get("name") == called


@pytest.mark.parametrize(
    ("syntax", "definition", "matches"),
    [
        ("regex", r'"[ab]{3}\n\\', re.compile(r'"[ab]{3}\n\\').fullmatch),
        ("lark", SUM, lark.Lark(SUM).parse),
    ],
    ids=["regex", "lark"],
)
def test_a_custom_tools_input_keeps_to_its_grammar(agent_server, syntax, definition, matches):
    form = {"type": "grammar", "syntax": syntax, "definition": definition}
    tools = [{"type": "custom", "name": "run", "format": form}]
    *events, last = stream(agent_server, tools=tools, tool_choice={"type": "custom", "name": "run"})
    call = last["response"]["output"][-1]
    assert (call["type"], call["name"], call["status"]) == ("custom_tool_call", "run", "completed")
    assert matches(call["input"])
    deltas = [event for event in events if event["type"].endswith("custom_tool_call_input.delta")]
    assert "".join(event["delta"] for event in deltas) == call["input"]
    result = {"type": "custom_tool_call_output", "call_id": call["call_id"], "output": "3"}
    after = ask(
        agent_server, input=[result], tools=tools, previous_response_id=last["response"]["id"]
    )
    assert after["output"][-1]["content"][0]["text"] == ANSWER


def test_a_tool_in_a_namespace_is_called_under_both_names(agent_server):
    tools = [{"type": "namespace", "name": "sky", "description": "Above.", "tools": [WEATHER]}]
    call = ask(agent_server, tools=tools)["output"][-1]
    assert (call["namespace"], call["name"]) == ("sky", "weather")


def test_effort_reaches_a_template_that_can_use_it_and_is_named_otherwise(agent_server, server):
    output = ask(agent_server, reasoning={"effort": "none"})["output"]
    assert [item["type"] for item in output] == ["message"]
    wishes = {"reasoning": {"effort": "high"}, "text": {"verbosity": "low"}}
    response = post(server, max_output_tokens=1, **wishes)
    assert response.headers["x-quire-unenforced"] == "reasoning.effort, text.verbosity"


def test_a_reply_ends_at_its_limit_or_at_the_contexts(odd_server):
    for limit, total in [(3, None), (9000, 256)]:
        response = ask(odd_server, max_output_tokens=limit, ignore_eos=True)
        assert response["status"] == response["output"][-1]["status"] == "incomplete"
        assert response["incomplete_details"] == {"reason": "max_output_tokens"}
        usage = response["usage"]
        assert usage["total_tokens"] == (total or usage["input_tokens"] + limit)


def test_truncation_drops_the_oldest_turns_and_only_if_asked(odd_server):
    def turns(count):
        return [
            {"role": role, "content": "x" * 20} for role in ["user", "assistant"] * count + ["user"]
        ]

    def tokens(items, **more):
        body = {"instructions": "Be brief.", "max_output_tokens": 20}
        return ask(odd_server, input=items, **body, **more)["usage"]["input_tokens"]

    error = post(odd_server, input=turns(30)).json()["error"]
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input")
    assert tokens(turns(30), truncation="auto") == tokens(turns(2))
    assert tokens(turns(1), truncation="auto") == tokens(turns(1))
    assert post(odd_server, input="x" * 300, truncation="auto").status_code == 400


IMAGE = {"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"tools": [{"type": "web_search"}]}, "tools", "'web_search' is hosted"),
        ({"tools": [{"type": "mcp", "server_label": "a"}]}, "tools", "'mcp' is hosted"),
        ({"tools": [{"type": "function"}]}, "tools", "name"),
        ({"tools": [{"type": "namespace", "name": "a", "tools": [1]}]}, "tools", "needs a name"),
        ({"tools": [{"type": "namespace", "name": "a" * 999, "tools": []}]}, "tools", "can't be"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice", "file_search"),
        ({"tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [CLOCK]}},
         "tool_choice", "'clock'"),
        ({"input": []}, "input", "at least one"),
        ({"input": 5}, "input", "list of items"),
        ({"input": [IMAGE]}, "input", "input_image"),
        ({"input": [{"type": "web_search_call"}]}, "input", "web_search_call"),
        ({"input": [{"type": "function_call", "name": "a"}]}, "input", "lacks a field"),
        ({"input": [{"type": ["message"]}]}, "input", "['message']"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input", "not in the store"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "x"}}}}, "text.format", ""),
        ({"text": {"format": {"type": "json_schema", "json_schema": {"schema": CITY}}}},
         "text.format", "text.format.schema"),
        ({"text": {"format": {"type": "text", "schema": CITY}}}, "text.format", "'json_schema'"),
        ({"tools": [CLOCK | {"input_schema": CITY}]}, "tools", "goes in parameters"),
        ({"input": [{"role": "assistant", "content": "", "tool_calls": [{}]}]},
         "input", "function_call item"),
        ({"background": True}, "background", "not supported"),
        ({"conversation": "conv_1"}, "conversation", "not supported"),
        ({"max_tokens": 5}, "max_tokens", "not supported"),
        ({"guided_regex": "a"}, "guided_regex", "not supported"),
        ({"max_output_tokens": 0}, "max_output_tokens", "1"),
        ({"top_logprobs": 21}, "top_logprobs", "20"),
        ({"temperature": -1}, "temperature", "at least 0"),
    ],
)  # fmt: skip
def test_a_bad_field_is_named_before_any_stream_opens(agent_server, body, param, words):
    response = post(agent_server, stream=True, **body)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param)
    assert words in error["message"]
