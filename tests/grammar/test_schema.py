import datetime
import json
import random
import socket

import jsonschema
import pydantic
import pytest

from engine.errors import RequestError

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
OK = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
AB = {"type": "object", "properties": {"a": INTEGER, "b": INTEGER}}
OBJECTS = [{}, {"a": 1}, {"a": 7}, {"b": 2}, {"a": 1, "b": 2}, {"a": 7, "b": 2}, {"a": "x"}]
VALUES = [None, True, False, 0, 1, 7, -2, "", "x", "xy", "y\n", [], [1], [1, "x"], *OBJECTS]
FORMATS = jsonschema.FormatChecker()
DRAFT_4, DRAFT_7 = (f"http://json-schema.org/draft-0{n}/schema#" for n in (4, 7))


def tagged(tag):
    return {"type": "object", "properties": {"a": {"const": tag}}, "required": ["a"]}


EXACT = {
    "not a type": {"not": {"type": ["string", "null"]}},
    "not values": {"not": {"enum": [True, 1, 7, "x", "xyz", None]}},
    "not not": {"not": {"not": AB}},
    "not required": AB | {"not": {"required": ["a", "b"]}},
    "not bounds": {"not": {"minimum": 1, "maxLength": 1, "minItems": 1}},
    "oneOf required": AB | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
    "oneOf overlapping": {"type": "integer", "oneOf": [{"minimum": 0}, {"maximum": 1}]},
    "oneOf repeats": {"oneOf": [{"enum": ["x", 1]}, {"enum": ["xy", 1]}]},
    "oneOf refs": {
        "oneOf": [{"$ref": "#/$defs/one"}, {"$ref": "#/$defs/seven"}],
        "$defs": {"one": tagged(1), "seven": tagged(7)},
    },
    "oneOf patterns": STRING | {"oneOf": [{"pattern": "^x"}, {"maxLength": 0}]},
    "oneOf and anyOf": {"anyOf": [INTEGER, STRING], "oneOf": [{"enum": [1, None]}, STRING]},
    "if": AB | {"if": tagged(1), "then": {"required": ["b"]}, "else": {"required": ["a"]}},
    "dependencies": AB | {"$schema": DRAFT_7, "dependencies": {"a": ["b"]}},
    "dependentSchemas": {"dependentSchemas": {"b": tagged(7)}},
    "minProperties": AB | {"minProperties": 1},
    "maxProperties": AB | {"maxProperties": 3},
    "propertyNames enum": {"propertyNames": {"enum": ["a"]}},
    "propertyNames pattern": {"propertyNames": {"type": "string", "pattern": "^b"}},
    "unknown format": STRING | {"format": "colour"},
    "harmless uniqueItems": {"uniqueItems": True, "maxItems": 1},
    "old bounds": {"$schema": DRAFT_4, "minimum": 1, "exclusiveMinimum": True},
    "old tuples": {"$schema": DRAFT_7, "items": [INTEGER], "additionalItems": False},
    "anchor": {"$ref": "#n", "$defs": {"n": {"$anchor": "n", "type": "null"}}},
    "own id": {"$id": "urn:a", "$ref": "urn:b", "$defs": {"b": {"$id": "urn:b"} | STRING}},
    "recursion": {"anyOf": [INTEGER, {"type": "array", "items": {"$ref": "#"}}]},
    "keywords as names": {"properties": {"not": INTEGER, "a": {"const": {"$ref": "x"}}}},
    "true is not 1 in an array": {"const": [True], "enum": [[1], [True]]},
    "true is not 1 in an object": {"const": {"a": 1}, "enum": [{"a": True}, {"a": 1}]},
    "anything": {},
}


@pytest.mark.parametrize("schema", EXACT.values(), ids=list(EXACT))
def test_masks_agree_with_jsonschema(walker, schema):
    grammar = walker.grammar(json=schema)
    validator = jsonschema.validators.validator_for(schema)(schema)
    for value in VALUES:
        assert walker.accepts(grammar, json.dumps(value)) == validator.is_valid(value), value
    for output in walker.outputs(grammar, 8):
        validator.validate(json.loads(output))


def random_schema(rng, depth):
    def part():
        return random_schema(rng, depth - 1)

    names = ["null", "boolean", "integer", "number", "string", "array", "object", "object"]
    keywords = {
        "type": lambda: rng.choice(names),
        "enum": lambda: rng.sample(VALUES[:11], 4),
        "required": lambda: rng.sample("ab", rng.randint(1, 2)),
        "pattern": lambda: rng.choice(["^x", "y$"]),
        "additionalProperties": lambda: False,
    }
    for key in ("minimum", "exclusiveMaximum", "maxLength", "minItems", "minProperties"):
        keywords[key] = lambda: rng.randint(0, 2)
    keywords["maxProperties"] = lambda: rng.randint(0, 3)
    if depth:
        keywords |= dict.fromkeys(["not", "if", "then", "else", "items"], part)
        keywords |= dict.fromkeys(["oneOf", "anyOf", "allOf"], lambda: [part(), part()])
        keywords |= dict.fromkeys(["properties", "dependentSchemas"], lambda: {"a": part()})
    return {key: keywords[key]() for key in rng.sample(list(keywords), rng.randint(1, 2 + depth))}


def test_no_mix_of_keywords_admits_an_invalid_value(walker):
    compiled = accepted = 0
    for seed in range(400):
        schema = random_schema(random.Random(seed), 2)
        try:
            grammar = walker.grammar(json=schema)
        except RequestError:
            continue
        compiled += 1
        validator = jsonschema.Draft202012Validator(schema)
        for value in [*VALUES, 1.5]:
            if walker.accepts(grammar, json.dumps(value)):
                accepted += 1
                assert validator.is_valid(value), (schema, value)
    assert compiled > 200
    assert accepted > 2000


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "object", "properties": {"size": 12}}, "#/properties/size must be a schema"),
        ({"type": "string", "pattern": "^[a-z"}, "unterminated character set"),
        ({"type": "text"}, "'text' is not a valid value of type"),
        ({"minLength": -1}, "minLength"),
        ({"items": {"uniqueItems": True}}, "#/items: the keyword uniqueItems"),
        ({"contains": INTEGER}, "contains"),
        ({"not": {"pattern": "a"}}, "not can't be enforced over pattern"),
        (STRING | {"oneOf": [{"pattern": "a"}, {"pattern": "b"}]}, "oneOf"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "Unsatisfiable"),
        ({"type": "string", "pattern": "^a{3}$", "maxLength": 2}, "Unsatisfiable"),
        ({"enum": []}, "Unsatisfiable"),
        (False, "Unsatisfiable"),
        ({"$ref": "#"}, "must contain itself"),
        (AB | {"properties": {"a": {"$ref": "#"}}, "required": ["a"]}, "must contain itself"),
        ({"$ref": "#/$defs/missing"}, "not in this schema"),
        ({"const": 2**53 + 1}, "9007199254740993"),
        ({"const": float("nan")}, "not JSON data"),
        ('{"type": ', "not JSON"),
        ([], "must be a schema"),
        (
            {"patternProperties": {'^[^"]+$': {}}, "additionalProperties": {"type": "null"}},
            "negated class in patternProperties",
        ),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_with_its_cause(walker, schema, cause):
    with pytest.raises(RequestError, match=cause) as caught:
        walker.grammar(json=schema)
    assert caught.value.param == "structured_outputs"


def test_huge_bounds_are_never_passed(walker):
    for kind, bound in (("integer", 2**53 + 3), ("integer", 2**63), ("number", 1.79e308)):
        grammar = walker.grammar(json={"type": kind, "minimum": -bound, "maximum": bound})
        for sign in (1, -1):
            assert walker.accepts(grammar, str(sign * 2**53))
            assert not walker.accepts(grammar, str(sign * (int(bound) + 1)))


def test_dates_and_times_exist(walker):
    dates = walker.grammar(json={"type": "string", "format": "date"})
    for year in (0, 4, 1900, 2000, 2023, 2024):
        for day in ("02-28", "02-29", "04-31", "12-31"):
            text = f"{year:04}-{day}"
            assert walker.accepts(dates, f'"{text}"') == FORMATS.conforms(text, "date"), text
    for kind in (datetime.datetime, datetime.time):
        adapter = pydantic.TypeAdapter(kind)
        for text in walker.outputs(walker.grammar(json=kind), 40):
            adapter.validate_json(text)


def test_a_ref_is_never_fetched(walker, tmp_path):
    (tmp_path / "schema.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        for ref in (f"http://127.0.0.1:{port}/schema.json", (tmp_path / "schema.json").as_uri()):
            with pytest.raises(RequestError, match="nothing is fetched"):
                walker.grammar(json={"$ref": ref})
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_the_layout_is_fixed_whatever_the_schema_asks_of_llguidance(walker):
    options = {"x-guidance": {"whitespace_pattern": " +", "lenient": True}}
    assert set(walker.outputs(walker.grammar(json=OK | options))) == {
        '{"ok": true}',
        '{"ok": false}',
    }


def test_a_whitespace_pattern_frees_the_layout_within_its_bound(walker):
    grammar = walker.grammar(json=OK, whitespace_pattern=r"\s{1,3}")
    assert walker.accepts(grammar, '{\n  "ok" :true }')
    assert not walker.accepts(grammar, '{    "ok":true}')
    assert walker.accepts(walker.grammar(json=OK, whitespace_pattern=""), '{"ok":true}')
    assert walker.accepts(walker.grammar(json=OK, whitespace_pattern=" ?"), '{"ok": true}')
    with pytest.raises(RequestError, match="whitespace_pattern"):
        walker.grammar(json=OK, whitespace_pattern="[ x]")


def test_a_long_one_of_of_constants_compiles(walker):
    options = [{"const": f"zone {index}", "title": "A zone"} for index in range(1500)]
    assert walker.accepts(walker.grammar(json={"oneOf": options}), '"zone 1499"')


def test_json_object_is_any_object(walker):
    grammar = walker.grammar(json_object=True)
    assert all(isinstance(json.loads(text), dict) for text in walker.outputs(grammar))
    assert walker.accepts(grammar, '{"a": [1, {"b": null}]}')


@pytest.mark.parametrize("depth", [5, 10, 20])
def test_deeply_nested_one_of_compiles(walker, depth):
    schema, value = {"type": "null"}, None
    for _ in range(depth):
        level = {"type": "object", "properties": {"next": schema}, "required": ["next"]}
        schema, value = {"oneOf": [{"type": "null"}, level]}, {"next": value}
    grammar = walker.grammar(json=schema)
    assert walker.accepts(grammar, json.dumps(value))
    assert not walker.accepts(grammar, json.dumps({"next": value}))


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"pattern": '^[^"]+$'}, "a\\\n", 'a"'),
        ({"pattern": r"^[^\\\n]+$"}, 'a"\t', "a\\"),
        ({"pattern": r"^[\x00-\x20]$"}, "\t", '"'),
        ({"pattern": r'^[^"\p{L}]$'}, "1", '"'),
        ({"not": {"const": '"'}}, "\\", '"'),
        ({"propertyNames": {"pattern": '^[^"]+$'}}, {"a": 1}, {'a"': 1}),
        ({"patternProperties": {'^[^"]+$': {}}, "additionalProperties": False}, {"a": 1}, {'"': 1}),
    ],
)
def test_a_class_that_leaves_out_a_quote_or_backslash_bars_its_escape(
    walker, schema, valid, invalid
):
    grammar = walker.grammar(json=schema)
    assert walker.accepts(grammar, json.dumps(valid))
    assert not walker.accepts(grammar, json.dumps(invalid))


@pytest.mark.parametrize("key", [r"\u0061", r"citt\u00e0", r"b\u000a", r"x\u00e9"])
def test_an_extra_key_cannot_spell_a_constrained_one_with_escapes(walker, key):
    named = dict.fromkeys(["a", "città", "b\n"], INTEGER)
    grammar = walker.grammar(json={"properties": named, "patternProperties": {"^x": INTEGER}})
    assert walker.accepts(grammar, '{"città": 1, "other": null}')
    assert not walker.accepts(grammar, f'{{"{key}": null}}')


def test_a_control_character_without_a_short_escape_is_never_dropped(walker):
    for schema in ({"const": "a\x1b"}, {"pattern": r"^a\x1b$"}, {"pattern": r"^a[\x01\x7f]$"}):
        with pytest.raises(RequestError, match=r"needs a \\u|no output matches|Unsatisfiable"):
            walker.grammar(json=STRING | schema)
    grammar = walker.grammar(json=STRING | {"pattern": r"^a(\x1b|[\x00-\x08])$"})
    assert set(walker.outputs(grammar)) == {r'"a\b"'}
