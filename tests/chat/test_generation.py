"""Replies of a tiny model, through Python and through the `openai` client."""

import json
import logging

import jsonschema
import pytest
import transformers

from engine import LLM, RequestError, SamplingParams, StartupError, StructuredOutputsParams
from engine.frontend.chat_reader import ChatReader
from engine.frontend.chats import chat_requests
from engine.frontend.collect import Collector
from engine.frontend.intake import Intake
from engine.frontend.model_info import ModelInfo
from engine.protocol.messages import Delta
from engine.text.formats import FORMATS
from tests.chat.families import SMALL, tool
from tests.grammar.test_schema import OK
from tests.servers import NAME, EngineThread
from tests.text.test_stream import sentencepiece
from tests.tiny import CHAT_TEMPLATE, save_tiny, tiny_tokenizer

HELLO = [{"role": "user", "content": "Lamp on, please."}]
LAMP = tool("set_lamp", OK)
SPECIAL = ["[THINK]", "[/THINK]", "<tool_call>", "</tool_call>"]
# Qwen3-Coder's calls, with Mistral's thinking.
TEMPLATE = "{{ note }}" + (
    SMALL["qwen3_coder"].replace("<think>\n", "[THINK]").replace("\n</think>\n\n", "[/THINK]")
)


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(SPECIAL, special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    return tokenizer


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tokenizer):
    folder = save_tiny(tmp_path_factory.mktemp("model"), max_position_embeddings=2048)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    defaults = {"note": "Default."}
    with LLM(folder, num_gpu_blocks_override=256, default_chat_template_kwargs=defaults) as llm:
        yield llm


@pytest.fixture(scope="module")
def client(folder):
    with EngineThread(folder) as thread, thread.serve() as server:
        yield server.openai


def saying(tokenizer, text):
    """Settings under which the model writes `text`, where it may, and then stops."""
    tokens = [*tokenizer.encode(text), tokenizer.eos_token_id]

    def prefer(output, logits):
        logits[tokens[min(len(output), len(tokens) - 1)]] += 1000
        return logits

    return SamplingParams(max_tokens=200, temperature=0, logits_processors=[prefer])


def only(results):
    return results[0].outputs[0]


def test_chat_returns_reasoning_from_between_special_tokens(llm, tokenizer):
    reply = only(llm.chat(HELLO, saying(tokenizer, "[THINK]maybe[/THINK]Yes<|im_start|>")))
    assert (reply.reasoning, reply.content, reply.tool_calls) == ("maybe", "Yes", [])
    assert reply.text == "maybeYes"


def test_chat_returns_calls_that_the_next_turn_finds_in_the_cache(llm):
    def set_lamp(ok: bool):
        """Switches the lamp.

        Args:
            ok: Whether it is lit.
        """

    params = SamplingParams(max_tokens=200, seed=0, thinking_token_budget=0)
    options = {"tools": [set_lamp], "tool_choice": "required", "parallel_tool_calls": False}
    (first,) = llm.chat(HELLO, params, **options)
    (call,) = first.outputs[0].tool_calls
    assert (call.name, type(json.loads(call.arguments)["ok"])) == ("set_lamp", bool)
    turn = [
        {"role": "assistant", "tool_calls": [call.as_openai()]},
        {"role": "tool", "tool_call_id": call.id, "content": "lit"},
    ]
    (second,) = llm.chat(HELLO + turn, SamplingParams(max_tokens=1), tools=[set_lamp])
    assert second.num_cached_tokens >= len(first.prompt_token_ids) // 16 * 16


def test_chat_leaves_calls_of_an_unknown_format_in_the_text_unless_told_to_choose(llm, caplog):
    options = {"tools": [LAMP], "chat_template": "{{ tools }}" + CHAT_TEMPLATE}
    with caplog.at_level(logging.WARNING, "quire"):
        assert only(llm.chat(HELLO, SamplingParams(max_tokens=2), **options)).tool_calls == []
    assert "tool calls stay in the text" in caplog.text
    with pytest.raises(RequestError, match="isn't known"):
        llm.chat(HELLO, tool_choice="auto", **options)


def test_a_python_stream_gives_each_piece_of_a_call_its_id(llm):
    intake = Intake(ModelInfo.load(llm.config), 2048)
    ((prompt, request, plan),) = chat_requests(intake, HELLO, None, tools=[LAMP], stream=True)
    reader = ChatReader(plan, request, intake.tokenizer)
    calls = []
    for text in FORMATS["qwen3_coder"].write([("set_lamp", {"ok": True})]).splitlines(True):
        collector = Collector(request, prompt, intake.tokenizer, reader)
        collector.add(Delta(request.id, 0, text=text))
        calls += collector.output.outputs[0].tool_calls
    assert (len(calls) > 1, len({(call.id, call.name) for call in calls})) == (True, 1)
    assert "".join(call.arguments for call in calls) == '{"ok": true}'


def test_a_constraint_in_python_starts_at_the_first_token_unless_there_is_a_budget(llm, tokenizer):
    settings = {"max_tokens": 50, "structured_outputs": StructuredOutputsParams(json=OK)}
    settings["logit_bias"] = {tokenizer.convert_tokens_to_ids("[THINK]"): 100}
    jsonschema.validate(json.loads(only(llm.chat(HELLO, SamplingParams(**settings))).text), OK)
    reply = only(llm.chat(HELLO, SamplingParams(**settings, thinking_token_budget=5, seed=0)))
    assert reply.reasoning
    jsonschema.validate(json.loads(reply.content), OK)


def test_a_plain_prompt_may_have_begun_the_thinking_that_a_budget_ends(llm, tokenizer):
    letter, closing = tokenizer.convert_tokens_to_ids(["x", "[/THINK]"])
    params = SamplingParams(max_tokens=5, thinking_token_budget=3, logit_bias={letter: 100})
    begun, closed = llm.generate(["[THINK]So", "[THINK]So[/THINK]"], params)
    assert begun.outputs[0].token_ids == [letter] * 3 + [closing, letter]
    assert closed.outputs[0].token_ids == [letter] * 5


def test_a_request_overrides_the_default_template_variables(llm, folder):
    params = SamplingParams(max_tokens=1)
    assert llm.chat(HELLO, params)[0].prompt.startswith("Default.")
    assert llm.chat(HELLO, params, chat_template_kwargs={"note": "Own."})[0].prompt[:4] == "Own."
    with pytest.raises(StartupError, match="default_chat_template_kwargs can't set tokenize"):
        LLM(folder, default_chat_template_kwargs={"tokenize": True})


def test_the_chat_route_streams_budgeted_thinking_and_a_call_that_is_not_json(client, tokenizer):
    bias = {str(tokenizer.convert_tokens_to_ids("[THINK]")): 100}
    bias[str(tokenizer.convert_tokens_to_ids("x"))] = 50
    with client.chat.completions.stream(
        model=NAME,
        messages=HELLO,
        tools=[tool("set_lamp", OK, strict=True)],
        tool_choice={"type": "function", "function": {"name": "set_lamp"}},
        logit_bias=bias,
        extra_body={"thinking_token_budget": 4},
    ) as stream:
        (choice,) = stream.get_final_completion().choices
    assert (choice.message.reasoning_content, choice.finish_reason) == ("xxxx", "tool_calls")
    jsonschema.validate(choice.message.tool_calls[0].function.parsed_arguments, OK)


def test_the_chat_route_calls_a_custom_tool(client):
    grammar = {"syntax": "regex", "definition": '"[1-5]" stars'}
    rate = {"name": "rate", "format": {"type": "grammar", "grammar": grammar}}
    reply = client.chat.completions.create(
        model=NAME,
        messages=HELLO,
        tools=[{"type": "custom", "custom": rate}],
        tool_choice={"type": "custom", "custom": {"name": "rate"}},
        extra_body={"thinking_token_budget": 0},
    )
    (call,) = reply.choices[0].message.tool_calls
    assert call.custom.input in [f'"{stars}" stars' for stars in range(1, 6)]


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_may_be_a_special_token(client, stream):
    request = {"model": NAME, "prompt": "Hi", "logit_bias": {"1": 100}, "stop": ["<|im_start|>"]}
    reply = client.completions.create(**request, stream=stream)
    (choice,) = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    assert (choice.text, choice.finish_reason, choice.stop_reason) == ("", "stop", "<|im_start|>")


def test_a_chat_reply_loses_sentencepieces_opening_space_and_a_completion_keeps_it(tmp_path):
    folder = save_tiny(tmp_path, tokenizer=False, eos_token_id=0)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=sentencepiece(), eos_token="<|im_end|>", chat_template=CHAT_TEMPLATE
    )
    tokenizer.save_pretrained(folder)
    params = SamplingParams(max_tokens=2, logit_bias={tokenizer.convert_tokens_to_ids("▁the"): 100})
    begun = [*HELLO, {"role": "assistant", "content": "At"}]
    going_on = {"continue_final_message": True, "add_generation_prompt": False}
    with LLM(folder, num_gpu_blocks_override=64) as llm:
        assert only(llm.chat(HELLO, params)).text == "the the"
        assert only(llm.chat(HELLO, params, tools=[tool("f")])).content == "the the"
        assert only(llm.chat(begun, params, **going_on)).text == " the the"
        assert only(llm.generate("At", params)).text == " the the"
