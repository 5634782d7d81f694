"""Arguments in each notation are held to their schema, and custom tools' input to its grammar."""

import json
import random
import re

import jsonschema
import lark
import pytest

from engine.errors import RequestError
from engine.text.formats import FORMATS
from tests.chat.families import model_of, read, tool
from tests.outside import outside_text

# One format for each kind of notation.
NOTATIONS = ["qwen3_coder", "glm47", "minimax_m2", "gemma4", "olmo3"]
each_notation = pytest.mark.parametrize("name", NOTATIONS)
each_vocabulary = pytest.mark.parametrize("markers", ["spelled", "special"])


def holding(**properties):
    return {"properties": properties, "required": list(properties)}


TREE = {"properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2}}}
# A schema, with arguments that it allows and arguments that it doesn't.
CASES = {
    "strings": (
        holding(a={"type": "string", "minLength": 2, "maxLength": 4}, b={"enum": ["x", "x\ny"]}),
        [{"a": "12", "b": "x\ny"}, {"b": "x", "a": '"\\é'}],
        [{"a": "1", "b": "x"}, {"a": "12345", "b": "x"}, {"a": "12", "b": "y"}, {"a": "12"}],
    ),
    "patterns": (
        holding(a={"type": "string", "pattern": "^[a-c]+$"}, b={"type": "string", "pattern": "c"}),
        [{"a": "abc", "b": "a c!"}],
        [{"a": "abd", "b": "c"}, {"a": "a", "b": "ab"}],
    ),
    "mixed types": (
        holding(
            a={"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 5}, {"type": "null"}]},
            b={"type": ["string", "array"], "items": {"type": "boolean"}, "maxItems": 2},
        ),
        [{"a": 5, "b": [True]}, {"a": None, "b": "no"}, {"a": "3 pears", "b": "true"}],
        [{"a": 3, "b": []}, {"a": 5, "b": [1]}],
    ),
    "constants": (
        holding(a={"enum": [1, True, "one"]}, b={"const": False}),
        [{"a": 1, "b": False}, {"a": True, "b": False}, {"a": "one", "b": False}],
        [{"a": 2, "b": False}, {"a": 1, "b": True}],
    ),
    "nested": (
        holding(a={"$ref": "#/$defs/tree"}) | {"$defs": {"tree": TREE | {"type": "object"}}},
        [{"a": {"kids": [{}, {"kids": []}]}}],
        [{"a": {"kids": [{}, {}, {}]}}, {"a": {"kids": [1]}}],
    ),
    "tuples": (
        holding(
            a={"type": "array", "prefixItems": [{"const": 1}, {"const": "b"}], "items": False},
            b={"type": "array", "items": {"type": "null"}, "minItems": 2, "maxItems": 3},
        ),
        [{"a": [1, "b"], "b": [None] * 2}, {"a": [], "b": [None] * 3}],
        [{"a": [1, "b", 1], "b": [None] * 2}, {"a": [], "b": [None]}, {"a": [], "b": [None] * 4}],
    ),
    "one of": (
        {"oneOf": [holding(k={"const": "n"}, v={"type": "integer"}), holding(k={"const": "s"})]},
        [{"k": "n", "v": 1}, {"k": "s"}],
        [{"k": "n"}, {"k": "n", "v": 1.5}],
    ),
    "other keys": (
        {"properties": {"a": {"type": "string"}}, "additionalProperties": {"type": "boolean"}},
        [{}, {"x y": True, "a": "true", "b": False}],
        [{"b": 1}],
    ),
    "anything": ({"type": "object"}, [{"a": 1, "b": "NaN", "c": [{"d": None}], "e": "x y"}], []),
    "dependent": (
        {"properties": {k: {"type": "null"} for k in "ab"}, "dependentRequired": {"a": ["b"]}},
        [{}, {"b": None}, {"a": None, "b": None}],
        [{"a": None}],
    ),
}


def plan_for(model, tools):
    return model.planner.plan("Hi<think></think>\n", tools, "required", parallel_tool_calls=False)


def random_replies(model, plan, count):
    """The walks that ended. Those that come upon the start of a marker often go on with it."""
    form, walker, grammar = plan.shape.form, model.walker, model.grammar(plan)
    ends = [model.tokenizer.encode(text) for text in (form.notation.quote, form.notation.end)]
    ends = [end for end in ends if end] + [model.tokenizer.encode(c) for c in '"]})=:>']
    for seed in range(count):
        rng, cursor, tokens, wanted = random.Random(seed), grammar.cursor(), [], []
        while not cursor.is_complete and len(tokens) < 600:
            allowed = walker.allowed(cursor)
            assert cursor.error is None
            wanted = wanted or (list(rng.choice(ends)) if rng.random() < 0.4 else [])
            if wanted and wanted[0] in allowed:
                tokens.append(wanted.pop(0))
            else:
                wanted = []
                tokens.append(rng.choice(allowed))
            cursor.advance(tokens[-1])
        if cursor.is_complete:
            yield model.tokenizer.decode(tokens)


@each_notation
@each_vocabulary
@pytest.mark.parametrize("case", CASES)
def test_arguments_are_allowed_if_valid_and_read_back_with_their_types(name, markers, case):
    schema, valid, invalid = CASES[case]
    model = model_of(name, markers)
    plan = plan_for(model, [tool("f", schema, strict=True)])
    for arguments in valid:
        jsonschema.validate(arguments, schema)
        text = FORMATS[name].write([("f", arguments)])
        assert model.accepts(plan, text), text
        assert read(plan, text).calls[0].arguments == json.dumps(arguments, ensure_ascii=False)
    for arguments in invalid:
        assert not jsonschema.Draft202012Validator(schema).is_valid(arguments)
        assert not model.accepts(plan, FORMATS[name].write([("f", arguments)])), arguments
    replies = list(random_replies(model, plan, 5))
    assert replies
    for text in replies:
        (call,) = read(plan, text, sizes=[1]).calls
        jsonschema.validate(json.loads(call.arguments), schema)


@each_notation
def test_a_key_comes_once_at_most(name):
    model, form = model_of(name), FORMATS[name]
    plan = plan_for(model, [tool("f", {"properties": {k: {"type": "null"} for k in "xy"}})])
    text = form.write([("f", {"y": None, "x": None})])
    twice = text.replace(
        form.notation.key.replace("$key", "y"), form.notation.key.replace("$key", "x")
    )
    assert (model.accepts(plan, text), model.accepts(plan, twice)) == (True, False)


def test_a_tool_may_have_more_keys_than_a_rule_can_track():
    model, keys = model_of("qwen3_coder"), {f"k{n}": {"type": "null"} for n in range(70)}
    plan = plan_for(model, [tool("f", {"properties": keys, "required": ["k69"]}, strict=True)])
    for arguments, valid in ((dict.fromkeys(keys), True), ({"k68": None}, False)):
        assert model.accepts(plan, FORMATS["qwen3_coder"].write([("f", arguments)])) == valid


@pytest.mark.parametrize(
    ("format", "right", "wrong"),
    [
        ("date", "2024-02-29", "2023-02-29"),
        ("date-time", "2024-12-31T23:59:59.5+01:00", "2024-04-31T00:00:00Z"),
        ("time", "23:59:59Z", "24:00:00Z"),
        ("duration", "P1Y2MT3H", "PT"),
        ("email", "a.b@example.com", "a..b@example.com"),
        ("hostname", "a-b.example.com", "-a.com"),
        ("ipv4", "192.0.2.255", "192.0.2.256"),
        ("ipv6", "2001:db8::1", "1::2::3"),
        ("uri", "https://example.com:80/a%20b?c=/#d", "no scheme"),
        ("uuid", "123e4567-e89b-12d3-a456-426614174000", "123e4567"),
    ],
)
def test_a_bare_string_is_held_to_its_format(format, right, wrong):
    model, schema = model_of("glm47"), holding(a={"type": "string", "format": format})
    plan = plan_for(model, [tool("f", schema, strict=True)])
    for value in (right, wrong):
        assert model.accepts(plan, FORMATS["glm47"].write([("f", {"a": value})])) == (
            value == right
        )
    for text in random_replies(model, plan, 5):
        arguments = json.loads(read(plan, text, sizes=()).calls[0].arguments)
        jsonschema.validate(
            arguments, schema, format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER
        )


def test_a_long_string_is_streamed_while_it_is_written():
    model = model_of("qwen3_coder")
    parser = plan_for(model, [tool("f", holding(a={"type": ["string", "null"]}))]).parser()
    events = parser.push("<tool_call>\n<function=f>\n<parameter=a>\nnull is\na")
    assert events[-1].text == '{"a": "null is\\na'
    assert parser.finish_reason("stop") == "stop"


UNENFORCEABLE = {
    "properties": {
        "tags": {"type": "array", "items": {"type": "integer"}, "uniqueItems": True},
        "word": {"type": "string", "pattern": "^(?!x)", "maxLength": 3},
        "code": {"type": "string", "pattern": "^[a-z]$"},
        "uniqueItems": {"$ref": "#/nowhere"},
    },
    "required": ["tags"],
}


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "gemma4"])
def test_a_tool_that_is_not_strict_keeps_all_that_can_be_enforced(name):
    model = model_of(name)
    plan = plan_for(model, [tool("fine"), tool("f", UNENFORCEABLE)])
    assert set(plan.unenforced) == {"f: uniqueItems", "f: pattern", "f: $ref"}

    def accepts(**arguments):
        return model.accepts(plan, FORMATS[name].write([("f", arguments)]))

    assert accepts(tags=[1, 1], word="x", code="a", uniqueItems=1)
    assert not any([accepts(), accepts(tags=["a"]), accepts(tags=[], word="long")])
    assert not accepts(tags=[], code="A")
    with pytest.raises(RequestError, match=r"tool f is refused.*uniqueItems"):
        plan_for(model, [tool("f", UNENFORCEABLE, strict=True)])


@pytest.mark.parametrize(
    ("schema", "keyword", "valid"),
    [
        ({"oneOf": [{"type": "string", "pattern": "a"}, {"pattern": "b"}]}, "oneOf", "a"),
        ({"if": {"type": "array"}, "then": {"uniqueItems": True}}, "uniqueItems", [1]),
        ({"not": {"pattern": "a"}}, "not", "b"),
        ({"type": "int", "minimum": 0}, "type", 1),
        (
            {"patternProperties": {"(?=a)": {}}, "additionalProperties": False},
            "patternProperties",
            {"a": 1},
        ),
    ],
)
def test_leaving_a_keyword_out_forbids_nothing_more(schema, keyword, valid):
    model = model_of("hermes")
    plan = plan_for(model, [tool("f", holding(a=schema))])
    assert plan.unenforced == (f"f: {keyword}",)
    assert model.accepts(plan, FORMATS["hermes"].write([("f", {"a": valid})]))


PATCH = r"""
start: "*** Begin" LF line+ "*** End" LF?
line: ("+" | "-") /(.+)/ LF
%import common.LF
"""
SUMS = """
start: term ("+" term)*
term: /[0-9]+/ | "(" start ")" | "\\"" /[a-z]/ "\\""
%ignore /[ \\t]/
"""
INPUTS = {
    "text": ({"type": "text"}, 'any "text"\\n\n\té</', None),
    "regex": (("regex", r'(?i)"[^a]+"\s\\n'), '"\n"b"\t\\N', '"a" \\n'),
    "lark": (("lark", PATCH), '*** Begin\n+a "b"\n-\\\n*** End\n', "*** Begin\n*** End"),
    "recursive": (("lark", SUMS), '1 +\t("a"+ 2)', "1 + (2"),
}


def custom(format):
    if isinstance(format, tuple):
        format = {"type": "grammar", "grammar": {"syntax": format[0], "definition": format[1]}}
    return {"type": "custom", "custom": {"name": "f", "format": format}}


@pytest.mark.parametrize("name", ["hermes", *NOTATIONS])
@each_vocabulary
@pytest.mark.parametrize("case", INPUTS)
def test_a_custom_tools_input_is_held_to_its_grammar_and_read_as_plain_text(name, markers, case):
    format, right, wrong = INPUTS[case]
    model = model_of(name, markers)
    plan = plan_for(model, [custom(format)])
    text = FORMATS[name].write([("f", {"input": right})])
    assert model.accepts(plan, text)
    (call,) = read(plan, text).calls
    assert (call.custom, call.arguments) == (True, right)
    conversation = [{"role": "user", "content": "Go."}]
    conversation.append({"role": "assistant", "tool_calls": [call.as_openai()]})
    assert text in model.render(conversation, [custom(format)])
    if wrong is not None:
        assert not model.accepts(plan, FORMATS[name].write([("f", {"input": wrong})]))
        syntax, definition = format
        oracle = (
            re.compile(definition).fullmatch if syntax == "regex" else lark.Lark(definition).parse
        )
        for reply in random_replies(model, plan, 3):
            assert oracle(read(plan, reply, sizes=[1]).calls[0].arguments)


@pytest.mark.parametrize(
    ("format", "cause"),
    [(("ebnf", "a"), "'lark' or 'regex'"), (("regex", "(?=a)"), "tool f .*lookaround")],
)
def test_a_custom_tool_with_a_bad_grammar_is_refused(format, cause):
    with pytest.raises(RequestError, match=cause):
        plan_for(model_of("hermes"), [custom(format)])


@pytest.mark.parametrize("name", ["qwen3_coder", "gemma4"])
def test_real_schemas_admit_no_invalid_arguments(name):
    model, checked = model_of(name), 0
    for line in outside_text("cases/json-schemas.jsonl").splitlines()[::10]:
        schema = json.loads(line)["schema"]
        try:
            plan = plan_for(model, [tool("f", schema, strict=True)])
        except RequestError:
            continue
        for text in random_replies(model, plan, 2):
            jsonschema.validate(json.loads(read(plan, text, sizes=[5]).calls[0].arguments), schema)
            checked += 1
    assert checked > 20
