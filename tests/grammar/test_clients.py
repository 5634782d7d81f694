"""Structured output, tools and reasoning as the `openai` client meets them."""

import json
import re
from pathlib import Path
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from tests.chat.families import MARKERS
from tests.conftest import SMALL_MODEL
from tests.grammar.test_schema import OK
from tests.servers import NAME, EngineThread
from tests.tiny import save_tiny, tiny_tokenizer

TEMPLATE = (
    "{% if tools %}Call with <tool_call>: {{ tools | map(attribute='function.name') | list }}"
    "{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content.split('</think>')[-1] }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n{% if think %}<think>\n{% else %}<think></think>{% endif %}"
)
HELLO = [{"role": "user", "content": "Lamp on, please."}]
LAMP = {"type": "function", "function": {"name": "set_lamp", "parameters": OK}}


class Lamp(pydantic.BaseModel):
    colour: Literal["red", "green"]
    watts: int = pydantic.Field(ge=1, le=60)
    dimmed: bool | None


@pytest.fixture(scope="module")
def tokenizer():
    """Its markers are special tokens, which decoding drops unless told to keep them."""
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(list(MARKERS), special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    return tokenizer


@pytest.fixture(scope="module")
def model(tmp_path_factory, tokenizer):
    folder = save_tiny(tmp_path_factory.mktemp("model"), max_position_embeddings=2048)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def server(model):
    with EngineThread(model) as thread, thread.serve() as server:
        yield server


@pytest.fixture
def chat(server):
    return server.openai.chat.completions


def favour(tokenizer, *texts):
    return {str(tokenizer.convert_tokens_to_ids(text)): 100 for text in texts}


def test_parse_returns_the_pydantic_model(chat):
    reply = chat.parse(model=NAME, messages=HELLO, response_format=Lamp, n=4, max_tokens=100)
    assert [type(choice.message.parsed) for choice in reply.choices] == [Lamp] * 4
    tool = openai.pydantic_function_tool(Lamp)
    named = {"type": "function", "function": {"name": "Lamp"}}
    reply = chat.parse(model=NAME, messages=HELLO, tools=[tool], tool_choice=named)
    (call,) = reply.choices[0].message.tool_calls
    assert type(call.function.parsed_arguments) is Lamp


def test_a_streamed_tool_call_loop_under_auto(chat, tokenizer):
    request = {"model": NAME, "messages": HELLO, "tools": [LAMP], "temperature": 0}
    request |= {"logit_bias": favour(tokenizer, "<tool_call>"), "parallel_tool_calls": False}
    chunks = list(chat.create(**request, stream=True))
    deltas = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    first, arguments = deltas[0], "".join(delta.function.arguments for delta in deltas)
    assert (first.index, first.type, first.function.name) == (0, "function", "set_lamp")
    assert chunks[-1].choices[0].finish_reason == "tool_calls"
    jsonschema.validate(json.loads(arguments), OK)

    whole = chat.create(**request)
    message = whole.choices[0].message
    assert (message.content, message.tool_calls[0].function.arguments) == (None, arguments)

    result = {"role": "tool", "tool_call_id": first.id, "content": "lit"}
    request |= {"messages": [*HELLO, message, result], "tool_choice": "none", "max_tokens": 8}
    answer = chat.create(**request)
    assert answer.choices[0].message.tool_calls is None
    assert answer.usage.prompt_tokens > whole.usage.prompt_tokens + len(arguments)


def test_the_stream_helper_joins_parallel_calls_of_several_choices(chat):
    tool = openai.pydantic_function_tool(Lamp)
    request = {"model": NAME, "messages": HELLO, "tools": [tool], "tool_choice": "required"}
    with chat.stream(**request, n=6, seed=0, temperature=10) as stream:
        choices = stream.get_final_completion().choices
    assert max(len(choice.message.tool_calls) for choice in choices) > 1
    for choice in choices:
        assert choice.finish_reason == "tool_calls"
        assert {type(c.function.parsed_arguments) for c in choice.message.tool_calls} == {Lamp}


def test_thinking_that_the_template_opens_comes_before_the_constrained_answer(chat, tokenizer):
    request = {"model": NAME, "messages": HELLO, "seed": 0, "max_tokens": 400}
    request["logit_bias"] = dict.fromkeys(favour(tokenizer, "</think>"), 3)
    request["extra_body"] = {"chat_template_kwargs": {"think": True}, "guided_json": OK}
    message = chat.create(**request).choices[0].message
    assert message.reasoning_content
    assert message.content in ('{"ok": true}', '{"ok": false}')
    deltas = [chunk.choices[0].delta for chunk in chat.create(**request, stream=True)]
    for key in ("reasoning_content", "content"):
        assert "".join(getattr(delta, key, "") or "" for delta in deltas) == getattr(message, key)


def run_examples(page, server, model):
    text = (Path(__file__).parents[2] / "docs" / page).read_text()
    code = "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
    code = code.replace("http://127.0.0.1:8000", server.url).replace(SMALL_MODEL, str(model))
    names = {"__name__": __name__}
    exec(code, names)
    return names


def test_the_examples_of_structured_output_run(server, model):
    names = run_examples("structured-output.md", server, model)
    assert type(names["review"]) is names["Review"]
    assert [query[:7] for query in names["queries"]] == ["SELECT "] * 10
    assert re.fullmatch("[1-5] stars", names["stars"])
    assert len(set(names["unrepeated"])) == len(names["unrepeated"])


def test_the_examples_of_tool_calls_run(server, model):
    names = run_examples("tools.md", server, model)
    for arguments in (names["call"].function.arguments, names["rating"].arguments):
        jsonschema.validate(json.loads(arguments), names["schema"])
    assert names["answer"].choices[0].message.tool_calls is None
