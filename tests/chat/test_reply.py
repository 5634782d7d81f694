import functools
import json

import jsonschema
import pytest
import tokenizers

from engine.api.openai.chat_messages import DeltaWriter, whole_message
from engine.chat.events import Text, Thought, gather
from engine.chat.reply import ReplyPlanner
from engine.errors import RequestError, StartupError
from engine.grammar.limits import MAX_TOOLS
from engine.params import StructuredOutputsParams
from engine.text.chat import plain_conversation
from engine.text.tokenizer import Tokenizer
from tests.chat.families import MARKERS
from tests.grammar.test_schema import OK
from tests.grammar.walker import EOS, Walker
from tests.tiny import CHAT_TEMPLATE, tiny_tokenizer

NOTE = {"properties": {"text": {"type": "string"}}, "required": ["text"]}
SCHEMAS = {"set": OK, "set_note": NOTE}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": schema}}
    for name, schema in SCHEMAS.items()
]
LAMP, TRICKY = '{"ok": true}', '{"text": "}\\" </tool_call> \\\\", "more": {"a": "{"}}'
CALLS = [("set", LAMP), ("set_note", TRICKY)]
SIGNS = {
    "hermes": "<tool_call>",
    "llama": '"parameters": ',
    "mistral": "[TOOL_CALLS]",
    "mistral_args": "[TOOL_CALLS][ARGS]",
}
# Both calls, as each family's models write them.
WRITTEN = {
    "hermes": f'<tool_call>\n{{"name": "set", "arguments": {LAMP}}}\n</tool_call>\n'
    f'<tool_call>\n{{"name": "set_note", "arguments": {TRICKY}}}\n</tool_call>',
    "llama": f'<|python_tag|>{{"name": "set", "parameters": {LAMP}}}; '
    f'{{"name": "set_note", "parameters": {TRICKY}}}',
    "mistral": f'[TOOL_CALLS] [{{"name": "set", "arguments": {LAMP}}}, '
    f'{{"name": "set_note", "arguments": {TRICKY}}}]',
    "mistral_args": f"[TOOL_CALLS]set[ARGS]{LAMP}[TOOL_CALLS]set_note[ARGS]{TRICKY}",
}
each_format = pytest.mark.parametrize("family", list(SIGNS))


@functools.cache
def vocabulary(markers):
    pretrained = tiny_tokenizer()
    if markers != "spelled":
        special = markers == "special"
        added = [tokenizers.AddedToken(text, special=special, normalized=False) for text in MARKERS]
        pretrained.add_tokens(added, special_tokens=special)
    return pretrained, Walker(pretrained.backend_tokenizer)


def planner_for(markers="spelled", template=CHAT_TEMPLATE, parser=None):
    pretrained, walker = vocabulary(markers)
    return ReplyPlanner(Tokenizer(pretrained, template), walker.compiler, parser)


@pytest.fixture(params=["spelled", "added", "special"])
def markers(request):
    return request.param


class Reply:
    """A plan, and the means to try texts on it."""

    def __init__(self, markers, sign, prompt="Hi", tools=TOOLS, **request):
        self.walker = vocabulary(markers)[1]
        template = CHAT_TEMPLATE + ("{{ tools }}" + sign if sign else "")
        self.plan = planner_for(markers, template).plan(prompt, tools, **request)
        if self.plan.grammar:
            self.grammar = self.walker.compiler.compile(self.plan.grammar, frozenset([EOS]))

    def accepts(self, text):
        # Inside a JSON string, a marker is spelled out.
        before, inner, after = text.partition(" </tool_call> ")
        encode = self.walker.encode
        tokens = encode(before) + [t for c in inner for t in encode(c)] + encode(after)
        return self.walker.accepts(self.grammar, tokens)

    def read(self, text):
        """(reasoning, content, calls), checked to be the same however the text is cut."""
        results = []
        for size in (1, 2, 7, len(text) + 1):
            parser = self.plan.parser()
            pushes = [parser.push(text[at : at + size]) for at in range(0, len(text), size)]
            pushes.append(parser.push("", last=True))
            deltas = list(map(DeltaWriter().delta, pushes))
            message, calls = whole_message(event for events in pushes for event in events), []
            for call in (call for delta in deltas for call in delta.get("tool_calls", ())):
                if call["index"] == len(calls):
                    assert (call["type"], bool(call["id"])) == ("function", True)
                    calls.append((call["function"]["name"], ""))
                name, arguments = calls[call["index"]]
                calls[call["index"]] = name, arguments + call["function"]["arguments"]
            assert calls == [tuple(c["function"].values()) for c in message.get("tool_calls", ())]
            for key in ("content", "reasoning_content"):
                assert "".join(d.get(key, "") for d in deltas) == (message.get(key) or "")
            results.append((message.get("reasoning_content"), message["content"], calls))
            self.finish_reason = parser.finish_reason("stop")
        assert results == results[:1] * 4
        return results[0]


@each_format
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_parallel_calls_are_allowed_and_read(markers, family, choice):
    reply = Reply(markers, SIGNS[family], tool_choice=choice)
    assert reply.accepts(WRITTEN[family])
    assert reply.read(WRITTEN[family]) == (None, None, CALLS)
    assert reply.finish_reason == "tool_calls"
    assert bool(reply.plan.kept_tokens) == (markers == "special")
    assert reply.accepts("Just text.") == (choice == "auto")


@each_format
def test_under_auto_a_call_that_opens_is_held_to_its_tool(markers, family):
    reply = Reply(markers, SIGNS[family])
    for right, wrong in (("true", "12"), ("set_note", "other")):
        assert not reply.accepts(WRITTEN[family].replace(right, wrong))
    for text in ("a < b [1] {", '{"names": 1}', "Trailing <tool_c", "space \n"):
        assert reply.accepts(text)
        assert reply.read(text) == (None, text, [])
        assert reply.finish_reason == "stop"


@pytest.mark.parametrize("family", ["hermes", "mistral"])
def test_text_may_come_before_calls(markers, family):
    reply, text = Reply(markers, SIGNS[family]), "I will <look>.\n" + WRITTEN[family]
    assert reply.accepts(text)
    assert reply.read(text) == (None, "I will <look>.", CALLS)


def test_a_marker_spelled_out_opens_a_call_as_its_token_does():
    reply = Reply("special", SIGNS["hermes"])
    spelled = [token for c in "<tool_call>" for token in reply.walker.encode(c)]
    call = f'\n{{"name": "set", "arguments": {LAMP}}}\n</tool_call>'
    assert reply.walker.accepts(reply.grammar, spelled + reply.walker.encode(call))
    assert not reply.walker.accepts(reply.grammar, spelled + reply.walker.encode("\nanything"))


@pytest.mark.parametrize("opening", ["{", '{"type": "function", '])
def test_llama_calls_need_no_tag(markers, opening):
    reply, text = Reply(markers, SIGNS["llama"]), f'{opening}"name": "set", "parameters": {LAMP}}}'
    assert reply.accepts(text)
    assert not reply.accepts(text.replace("true", "12"))
    assert reply.read(text) == (None, None, CALLS[:1])


@pytest.mark.parametrize("sign", [*SIGNS.values(), None], ids=[*SIGNS, "no tools in the template"])
@pytest.mark.parametrize(
    "options",
    [
        {"tool_choice": "required", "parallel_tool_calls": True},
        {"tool_choice": "required", "parallel_tool_calls": False},
        {"tool_choice": {"type": "function", "function": {"name": "set_note"}}},
    ],
    ids=["parallel", "single", "named"],
)
def test_every_forced_reply_is_valid_calls(sign, options):
    reply, counts, names = Reply("special", sign, **options), set(), set()
    for text in reply.walker.outputs(reply.grammar, 16, favour='"}'):
        _, content, calls = reply.read(text)
        assert content is None
        counts.add(len(calls))
        for name, arguments in calls:
            names.add(name)
            jsonschema.validate(json.loads(arguments), SCHEMAS[name])
    assert min(counts) == 1
    assert (max(counts) > 1) == options.get("parallel_tool_calls", False)
    assert names == (set(SCHEMAS) if options["tool_choice"] == "required" else {"set_note"})


def test_a_model_without_a_tool_format_makes_one_call_unless_asked_for_more():
    reply = Reply("spelled", None, tool_choice="required")
    assert reply.accepts(WRITTEN["hermes"].partition("\n<tool_call>")[0])
    assert not reply.accepts(WRITTEN["hermes"])


@each_format
def test_under_none_no_call_can_open(markers, family):
    reply = Reply(markers, SIGNS[family], tool_choice="none")
    assert reply.accepts("Just text.")
    assert not reply.accepts(WRITTEN[family])


@each_format
def test_with_a_response_format_a_reply_is_calls_or_matches_it(markers, family):
    schema = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
    reply = Reply(markers, SIGNS[family], structured_outputs=StructuredOutputsParams(json=schema))
    calls, answer = WRITTEN[family].removeprefix("<|python_tag|>"), '{"name": "set", "age": 3}'
    assert [reply.accepts(text) for text in (calls, answer, "text")] == [True, True, False]
    assert reply.read(calls) == (None, None, CALLS)
    assert reply.read(answer) == (None, answer, [])


def test_a_call_cut_short_is_no_tool_calls_finish():
    reply = Reply("spelled", SIGNS["hermes"])
    assert reply.read(WRITTEN["hermes"][:48]) == (None, None, [("set", '{"ok": ')])
    assert reply.finish_reason == "stop"
    assert reply.read(WRITTEN["hermes"][:20]) == (None, WRITTEN["hermes"][:20], [])


def test_a_tool_without_parameters_takes_an_empty_object():
    reply = Reply("spelled", None, tools=[{"function": {"name": "ping"}}], tool_choice="required")
    for text in reply.walker.outputs(reply.grammar, 4):
        assert set(reply.read(text)[2]) == {("ping", "{}")}


def test_the_most_tools_allowed_work_together():
    tools = [{"function": {"name": f"t{n}", "parameters": OK}} for n in range(MAX_TOOLS)]
    reply = Reply("special", SIGNS["llama"], tools=tools)
    assert reply.accepts(f'{{"name": "t{MAX_TOOLS - 1}", "parameters": {LAMP}}}')


@pytest.mark.parametrize("constraint", [{"json": OK}, {"grammar": 'start: /{"ok": true}/'}])
@pytest.mark.parametrize(("prompt", "opening"), [("Hi", "<think>"), ("Hi<think>\n", "")])
def test_the_grammar_starts_after_thinking(markers, constraint, prompt, opening):
    output = StructuredOutputsParams(**constraint)
    reply = Reply(markers, "</think>", prompt, None, structured_outputs=output)
    thought = f"{opening}Hm, {{ </thin k>\n</think>\n\n"
    assert reply.accepts(thought + LAMP)
    assert not reply.accepts(thought + "text")
    assert not reply.accepts(opening + "no end")
    assert reply.accepts(LAMP) == bool(opening)
    assert reply.read(thought + LAMP) == ("Hm, { </thin k>\n", LAMP, [])
    assert bool(reply.plan.kept_tokens) == (markers == "special")


@pytest.mark.parametrize(
    ("sign", "prompt"), [("</think>", "<think>\n\n</think>\n\n"), (None, "Hi")]
)
def test_a_constraint_leaves_no_room_for_thinking_that_is_off_or_unknown(sign, prompt):
    output = StructuredOutputsParams(regex="<think>a</think>b|c")
    reply = Reply("spelled", sign, prompt, None, structured_outputs=output)
    assert not reply.accepts("<think>x</think>\n\nc")
    assert reply.read("<think>a</think>b") == (None, "<think>a</think>b", [])


@each_format
def test_calls_follow_thinking_and_do_not_open_inside_it(markers, family):
    reply, thought = Reply(markers, SIGNS[family]), '{"name": <tool_call> x'
    spelled = [token for c in thought for token in reply.walker.encode(c)]
    for calls, valid in ((WRITTEN[family], True), (WRITTEN[family].replace("true", "1"), False)):
        rest = reply.walker.encode("</think>\n\n" + calls.replace("</tool_call> \\", "\\"))
        tokens = reply.walker.encode("<think>") + spelled + rest
        assert reply.walker.accepts(reply.grammar, tokens) == valid
    assert reply.read(f"<think>{thought}</think>\n\n{WRITTEN[family]}") == (thought, None, CALLS)


@pytest.mark.parametrize(
    ("text", "reasoning", "content"),
    [
        ("<think>a</think>b", "a", "b"),
        ("<think>a</think>\n\n\nb</think>", "a", "\nb</think>"),
        ("<think>cut </thi", "cut </thi", None),
        ("<thin", None, "<thin"),
        ("\nSay <think>a</think>", None, "\nSay <think>a</think>"),
        ("", None, ""),
    ],
)
def test_a_plain_reply_has_no_grammar_and_its_thinking_is_split_off(text, reasoning, content):
    reply = Reply("spelled", None, tools=None)
    assert reply.plan.grammar is None
    assert reply.read(text) == (reasoning, content, [])


def function(**fields):
    return {"type": "function", "function": fields}


@pytest.mark.parametrize(
    ("options", "param", "cause"),
    [
        ({"tools": [function(name='a"b')]}, "tools", "name"),
        ({"tools": [{"type": "web_search"}]}, "tools", "must be a function"),
        ({"tools": TOOLS * 2}, "tools", "two tools are named set"),
        ({"tools": TOOLS * MAX_TOOLS}, "tools", "at most"),
        ({"tools": [function(name="f", parameters={"type": "array"})]}, "tools", "an object"),
        (
            {
                "tools": [function(name="f", parameters={"contains": {}}, strict=True)],
                "tool_choice": "required",
            },
            "tools",
            "tool f .* contains",
        ),
        ({"tools": None, "tool_choice": "required"}, "tool_choice", "needs tools"),
        ({"tool_choice": function(name="other")}, "tool_choice", "other"),
        ({"tool_choice": "any"}, "tool_choice", "any"),
        ({"tool_choice": "auto"}, "tool_choice", "tool_call_parser"),
    ],
)
def test_bad_tools_are_refused_by_field(options, param, cause):
    with pytest.raises(RequestError, match=cause) as caught:
        Reply("spelled", "an unknown format", **options)
    assert caught.value.param == param


def test_tool_call_parser_overrides_the_template():
    parser = planner_for(parser="mistral").plan("Hi", TOOLS).parser()
    first, second = gather(parser.push(WRITTEN["mistral"], last=True)).calls
    assert first.id != second.id
    assert (len(first.id), first.id.isalnum()) == (9, True)
    with pytest.raises(StartupError, match="hermes"):
        planner_for(parser="pythonic")


def test_a_template_without_tools_is_shown_them_with_past_calls_and_results():
    tokenizer, planner = Tokenizer(tiny_tokenizer()), planner_for()
    calls = [function(name=name, arguments=arguments) for name, arguments in CALLS]
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Lamp on"}]},
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "content": "lit"},
        {"role": "tool", "content": "noted"},
    ]
    prepared = planner.prepare(messages, TOOLS)
    assert [message["role"] for message in prepared] == ["user", "assistant", "user"]
    prompt = tokenizer.render_chat(prepared, tools=TOOLS)
    for shown in (json.dumps(OK), "Lamp on", WRITTEN["hermes"], "lit", "noted"):
        assert shown in prompt
    assert planner.prepare(messages[:1], TOOLS, "none") == [{"role": "user", "content": "Lamp on"}]
    template = "{{ tools }}{{ messages }}"
    assert planner.prepare(messages, TOOLS, chat_template=template) == plain_conversation(messages)


@pytest.mark.parametrize(
    ("start", "is_described"),
    [
        ("{% if 'tools' in message and message['tools'] is not none %}{% endif %}", True),
        ("{{ messages[0].tools }}{{ 'You have no tools.' }}{# {{ tools }} #}", True),
        ("{{ '{' + tools | tojson + '}' }}<tool_call>", False),
    ],
)
def test_tools_are_described_unless_the_template_reads_their_variable(start, is_described):
    planner = planner_for("spelled", start + CHAT_TEMPLATE)
    (message,) = planner.prepare([{"role": "user", "content": "Hi"}], TOOLS)
    assert ("set_note" in message["content"]) == is_described
    assert planner.plan("Hi", TOOLS).shape.tools.keys() == SCHEMAS.keys()


def test_a_stop_id_that_the_format_needs_is_refused_up_front():
    closer = vocabulary("special")[0].convert_tokens_to_ids("</tool_call>")
    with pytest.raises(RequestError, match="stop_token_ids holds </tool_call>"):
        Reply("special", SIGNS["hermes"], stop_ids=[closer])
    assert Reply("special", SIGNS["hermes"], tools=None, stop_ids=[closer]).plan.grammar is None


def test_a_continued_reply_goes_on_thinking():
    begun = "<think>\nLet me"
    parser = planner_for().plan("Hi" + begun, continued=begun).parser()
    assert parser.push(" see</think>\n\nYes", True) == [Thought(" see"), Text("Yes")]


def test_a_parser_with_the_same_key_gives_its_calls_the_same_ids():
    plan = planner_for().plan("Hi", TOOLS)
    first, again, other = (gather(plan.parser(key).push(WRITTEN["hermes"])) for key in "aab")
    assert first == again
    assert first.calls[0].id != other.calls[0].id
