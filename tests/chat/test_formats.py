"""Every format against the templates that teach it."""

import json
import re

import pytest

from engine.chat.reply import ReplyPlanner
from engine.errors import RequestError
from engine.grammar.limits import MAX_TOOLS
from engine.params import StructuredOutputsParams
from engine.text.formats import FORMATS
from engine.text.tokenizer import Tokenizer
from tests.chat.families import REAL, SMALL, Model, model_of, read, template_of, tool
from tests.grammar.test_schema import OK
from tests.grammar.walker import Walker
from tests.tiny import CHAT_TEMPLATE, tiny_tokenizer


def described(**schema):
    return schema | {"description": "Something."}


EDIT = {
    "type": "object",
    "properties": {
        "path": described(type="string"),
        "code": described(type="string"),
        "line": described(type="integer", minimum=1),
        "dry": described(type="boolean"),
        "note": described(type=["string", "null"]),
        "tags": described(type="array", items={"type": "string"}),
        "where": described(type="object", properties={"x": described(type="number")}),
    },
    "required": ["path", "line"],
}
TOOLS = [tool("edit", EDIT), tool("edit_all", {"type": "object", "properties": {}})]
ARGUMENTS = {
    "path": "12",
    "code": " if a < b:\n\tprint(\"é}\", '\\')\n",
    "line": 7,
    "dry": True,
    "note": None,
    "tags": ["a,b", "]"],
    "where": {"x": -1.5},
}
QUESTION = [{"role": "user", "content": "Fix it."}]
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}
# What ends a turn in the templates. The model writes it as a stop token, which is never parsed.
END_OF_TURN = re.compile(
    r"<\|(im_end|eot_id|eot|call|return|endoftext|observation)\|>|<\|tool_response>|<turn\|>"
    r"|<｜end▁of▁sentence｜>|\[e~\[|$(?!\n)"
)
each_template = pytest.mark.parametrize("name", [*SMALL, *REAL])
each_vocabulary = pytest.mark.parametrize("markers", ["spelled", "special"])


def call(name, arguments, id="a1b2c3d4e"):
    function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
    return {"id": id, "type": "function", "function": function}


def results(calls):
    return [{"role": "tool", "tool_call_id": c["id"], "content": "Done."} for c in calls]


def as_written(model, message):
    """A prompt, and the reply with which the template would have the model say `message`."""
    prompt = model.render(QUESTION, TOOLS, **THINKING)
    whole = model.render([*QUESTION, message], TOOLS, add_generation_prompt=False, **THINKING)
    if not whole.startswith(prompt):  # This template leaves thinking out of past turns.
        prompt = model.render(QUESTION, TOOLS)
        whole = model.render([*QUESTION, message], TOOLS, add_generation_prompt=False)
    assert whole.startswith(prompt)
    return prompt, END_OF_TURN.split(whole.removeprefix(prompt))[0]


@each_template
def test_the_format_is_recognised(name):
    assert model_of(name).tokenizer.dialect().call_format == FORMATS[REAL.get(name, name)]


def test_every_format_has_a_small_template():
    assert SMALL.keys() == FORMATS.keys()


@each_template
@each_vocabulary
def test_calls_that_the_template_writes_are_allowed_read_back_and_found_again(name, markers):
    model = model_of(name, markers)
    dialect = model.tokenizer.dialect()
    calls = [call("edit", ARGUMENTS), call("edit_all", {}, id="f5g6h7i8j")]
    calls = calls if dialect.takes_several_calls else calls[:1]
    message = {"role": "assistant", "reasoning_content": "Hm, <a> or b?", "tool_calls": calls}
    prompt, reply = as_written(model, message)

    for choice in ("required", "auto"):
        plan = model.planner.plan(prompt, TOOLS, choice)
        assert model.accepts(plan, reply)
        assert not model.accepts(plan, reply.replace("7", "0"))
        parsed = read(plan, reply, sizes=range(1, 12))
        assert [(c.name, json.loads(c.arguments)) for c in parsed.calls] == [
            (c["function"]["name"], json.loads(c["function"]["arguments"])) for c in calls
        ]
        assert parsed.content == ""
        assert parsed.reasoning.strip() == ("Hm, <a> or b?" if "Hm," in reply else "")
    assert not model.accepts(model.planner.plan(prompt, TOOLS, "none"), reply)

    # The next turn, as a client sends it. Only ids that the model made up may have changed.
    sent = [parsed_call.as_openai() for parsed_call in parsed.calls]
    again = {"role": "assistant", "reasoning_content": parsed.reasoning, "tool_calls": sent}
    options = THINKING if prompt == model.render(QUESTION, TOOLS, **THINKING) else {}
    following = model.render([*QUESTION, again, *results(sent)], TOOLS, **options)
    for old, new in zip(calls, sent, strict=True):
        reply = reply.replace(old["id"], new["id"])
    last, following = map(model.tokenizer.encode, (prompt + reply, following))
    assert following[: len(last)] == last


@each_template
def test_an_answer_that_the_template_writes_is_read_back(name):
    model = model_of(name)
    message = {"role": "assistant", "reasoning_content": "Hm.", "content": '{"ok": true}'}
    prompt, reply = as_written(model, message)
    output = StructuredOutputsParams(json=OK)
    for options in ({}, {"structured_outputs": output}):
        for tools in (None, TOOLS):
            plan = model.planner.plan(prompt, tools, **options)
            assert plan.grammar is None or model.accepts(plan, reply)
            parsed = read(plan, reply)
            assert (parsed.content, parsed.calls) == ('{"ok": true}', [])
            assert parsed.reasoning.strip() == ("Hm." if "Hm." in reply else "")
    assert not model.accepts(plan, reply.replace("true", "1"))


@each_template
def test_history_from_another_client_is_rendered_with_calls_and_results_paired(name):
    bare = {"type": "function", "function": {"name": "ping"}}
    vague = {"properties": {"list": {"type": "array"}, "any": {}, "map": {"type": "object"}}}
    tools = [bare, {"type": "function", "function": {"name": "vague", "parameters": vague}}]
    calls = [call("ping", {}, id="call_0"), call("vague", {"any": "second call"}, id="call_1")]
    cut_short = {"id": "toolu_2", "function": {"name": "vague", "arguments": '{"any": "thi'}}
    conversation = [
        *QUESTION,
        {"role": "assistant", "content": "I'll look.", "reasoning": "Hm.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "call_0", "content": "first result"},
        {"role": "tool", "tool_call_id": "call_1", "content": "second result"},
        {"role": "assistant", "content": None, "tool_calls": [cut_short]},
        {"role": "tool", "tool_call_id": "toolu_2", "content": "third result"},
    ]
    model = model_of(name)
    prompt = model.render(conversation, tools)
    for shown in ("ping", "second call", "first result", "second result", "thi", "third result"):
        assert shown in prompt
    assert "I'll look." in prompt or model.tokenizer.dialect().text_of_calls == "nowhere"
    if name in ("mistral", "mistralai-Mistral-Nemo-Instruct-2407"):
        ids = re.findall(r'"id": "(\w{9})"', prompt)
        assert len(set(ids)) == 3
        assert all(prompt.count(id) == 2 for id in ids)
        assert prompt.startswith(model.render(conversation[:4], tools, add_generation_prompt=False))
    if REAL.get(name, name) == "kimi_k2":
        assert re.search(r"first result.{0,40}functions.ping:0|functions.ping:0\S+first", prompt)


@pytest.mark.parametrize(
    "name",
    [
        "CohereForAI-c4ai-command-r7b-12-2024-tool_use",
        "ByteDance-Seed-OSS",
        "wrapped",
        "deepseek-ai-DeepSeek-V3.2",
        "NVIDIA-Nemotron-Nano-v2",
        "other keys",
    ],
)
def test_an_unknown_format_is_refused_and_not_taken_for_another(name):
    made_up = {
        "wrapped": SMALL["llama3_json"].replace('{"name"', '<call>{"name"'),
        "other keys": SMALL["hermes"].replace('"name"', '"tool_name"'),
    }
    planner = Model(made_up.get(name) or template_of(name)).planner
    with pytest.raises(RequestError, match="format of tool calls isn't known"):
        planner.plan("Hi", TOOLS)
    assert planner.plan("Hi", TOOLS, "required").grammar


@pytest.mark.parametrize(
    "name",
    ["HuggingFaceTB-SmolLM3-3B", "trl-phi4_mini", "trl-gemma3", "trl-olmo3_think", "xml_tools"],
)
def test_a_template_that_ignores_past_calls_is_given_them_as_text(name):
    made_up = "{{ xml_tools }} Call in <tool_call> tags." + CHAT_TEMPLATE
    model = Model(made_up if name == "xml_tools" else template_of(name))
    calls = [call("edit", ARGUMENTS)]
    conversation = [*QUESTION, {"role": "assistant", "tool_calls": calls}, *results(calls)]
    prompt = model.render(conversation, TOOLS)
    plan = model.planner.plan("Hi", TOOLS)
    written = plan.shape.form.write([("edit", ARGUMENTS)])
    assert (prompt.count("edit_all"), written in prompt, "Done." in prompt) == (1, True, True)
    assert model.accepts(plan, written)
    assert not model.accepts(model.planner.plan("Hi", TOOLS, "none"), written)


@each_vocabulary
def test_harmony_as_the_model_writes_it(markers):
    model = model_of("openai", markers)
    plan = model.planner.plan(model.render(QUESTION, TOOLS), TOOLS)
    reply = (
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
        "<|channel|>commentary<|message|>I'll edit.<|end|><|start|>assistant"
        "<|channel|>commentary to=functions.edit_all <|constrain|>json<|message|>{}"
    )
    assert model.accepts(plan, reply)
    parsed = read(plan, reply)
    assert (parsed.reasoning, parsed.content) == ("Hm.", "I'll edit.")
    assert [(call.name, call.arguments) for call in parsed.calls] == [("edit_all", "{}")]


@pytest.mark.parametrize("name", ["openai", "muse_glimmer", "gemma4", "mistral_args"])
def test_a_reply_cut_at_any_token_shows_no_marker(name):
    model = model_of(name)
    calls = [call("edit", {"path": "a", "line": 1})]
    message = {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": calls}
    prompt, reply = as_written(model, message)
    plan, tokens = model.planner.plan(prompt, TOOLS), model.tokenizer.encode(reply)
    for count in range(len(tokens)):
        parsed = read(plan, model.tokenizer.decode(tokens[:count]), sizes=())
        assert (parsed.content, "Hm.\n".startswith(parsed.reasoning)) == ("", True)


@pytest.mark.parametrize("name", ["openai", "muse_glimmer", "hermes"])
def test_a_prefilled_answer_goes_on_as_text(name):
    model = model_of(name)
    begun = [*QUESTION, {"role": "assistant", "content": "Well,"}]
    prompt = model.render(begun, TOOLS, add_generation_prompt=False, continue_final_message=True)
    plan = model.planner.plan(prompt, TOOLS, continued="Well,")
    assert model.accepts(plan, " yes.")
    assert read(plan, " yes.").content == " yes."
    assert not plan.opens_text


def test_thinking_is_known_by_its_special_tokens_where_the_template_never_mentions_it():
    pretrained = tiny_tokenizer()
    pretrained.add_tokens(["[THINK]", "[/THINK]"], special_tokens=True)
    planner = ReplyPlanner(Tokenizer(pretrained), Walker(pretrained.backend_tokenizer).compiler)
    plan = planner.plan("Hi")
    parsed = read(plan, "[THINK]maybe[/THINK]Yes")
    assert (parsed.reasoning, parsed.content, len(plan.kept_tokens)) == ("maybe", "Yes", 2)


def test_muse_has_no_way_to_call_a_tool_named_user():
    with pytest.raises(RequestError, match="a tool named user"):
        model_of("muse_glimmer").planner.plan("Hi", [tool("user")])


@pytest.mark.parametrize("name", ["openai", "glm45"])
def test_the_most_tools_allowed_work_together(name):
    model = model_of(name)
    tools = [tool(f"t{number}", OK) for number in range(MAX_TOOLS)]
    plan = model.planner.plan("Hi", tools, "required")
    assert model.accepts(plan, FORMATS[name].write([(f"t{MAX_TOOLS - 1}", {"ok": True})]))
