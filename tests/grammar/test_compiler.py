import dataclasses
import enum
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Literal

import psutil
import pydantic
import pytest

from engine.errors import RequestError
from engine.grammar.limits import MAX_DEPTH, MAX_TEXT
from engine.params import StructuredOutputsParams
from tests.grammar.walker import EOS, Walker

# Each use of the template calls for another, so expanding it never ends.
ENDLESS_TEMPLATE = 'start: t{"a"}\nt{x}: x | t{u{x}}\nu{x}: x'


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    friend: "Dog | None" = None


class Home(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    walls: dict[Colour, bool]


@dataclasses.dataclass
class Point:
    x: int


def compiled(walker, given):
    return walker.compiler.compile(walker.compiler.translate(given), frozenset([EOS]))


@pytest.mark.parametrize("given", [Home, StructuredOutputsParams(json=Home)])
def test_outputs_of_a_pydantic_model_validate(walker, given):
    homes = [Home.model_validate_json(text) for text in walker.outputs(compiled(walker, given))]
    assert {type(home.pet) for home in homes} == {Cat, Dog}


def test_outlines_and_python_types_are_constraints(walker):
    from outlines import types

    cases = [
        (types.Regex("a+"), "aa", "b"),
        (StructuredOutputsParams(regex=types.Regex("a") + types.digit), "a1", "a"),
        (types.Choice(["a.b", "c d"]), "c d", "axb"),
        (StructuredOutputsParams(choice=types.Choice(["x"])), "x", "y"),
        (types.CFG('start: "(" start? ")"'), "(())", "(()"),
        (types.JsonSchema(Point, whitespace_pattern=" ?"), '{ "x":1}', '{"x":"1"}'),
        (StructuredOutputsParams(json=Point), '{"x": 1}', "{}"),
        (StructuredOutputsParams(json=list[Colour]), '["red"]', "[red]"),
        (Literal["yes", "no"], "no", "maybe"),
        (Colour, "red", "RED"),
        (int, "-12", "1.5"),
        (dict, '{"a": [1]}', '{"a"}'),
    ]
    for given, good, bad in cases:
        grammar = compiled(walker, given)
        assert (walker.accepts(grammar, good), walker.accepts(grammar, bad)) == (True, False), given


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("a+", "StructuredOutputsParams"),
        ({"type": "object"}, "StructuredOutputsParams"),
        (object(), "can't be used as a constraint"),
        (StructuredOutputsParams(choice=[]), "one or more strings"),
        (StructuredOutputsParams(choice=[1]), "one or more strings"),
        (StructuredOutputsParams(choice="ab"), "list of strings"),
        (StructuredOutputsParams(regex=5), "take a string"),
        (StructuredOutputsParams(regex="a", whitespace_pattern=" "), "only to json"),
        (StructuredOutputsParams(regex="a" * MAX_TEXT), "longer than the limit"),
        (StructuredOutputsParams(json="[" * 100_000), f"{MAX_DEPTH} deep"),
        (StructuredOutputsParams(json=json.loads('{"not":' * 200 + "{}" + "}" * 200)), "deep"),
        (StructuredOutputsParams(regex="(" * 9000 + ")" * 9000), "nested too deeply"),
    ],
)
def test_what_is_no_constraint_or_too_large_is_refused(walker, given, cause):
    with pytest.raises(RequestError, match=cause):
        walker.compiler.translate(given)


def test_a_schema_just_inside_the_depth_limit_compiles(walker):
    schema = {"type": "null"}
    for _ in range(MAX_DEPTH - 1):
        schema = {"type": "array", "items": schema}
    assert walker.accepts(walker.grammar(json=schema), "[[[]]]")


def test_a_slow_grammar_is_stopped_and_holds_up_no_other(walker):
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(walker.grammar, grammar=ENDLESS_TEMPLATE)
        assert walker.accepts(walker.grammar(regex="quick+"), "quickk")
        assert not slow.done()
        with pytest.raises(RequestError, match="more than 3 s"):
            slow.result()
    assert walker.accepts(walker.grammar(regex="later+"), "later")


def test_a_dead_child_is_replaced_and_children_end_with_their_compiler():
    def started():
        return set(psutil.Process().children()) - before

    before, walker = set(psutil.Process().children()), Walker()
    walker.grammar(regex="a")
    (child,) = started()
    child.kill()
    child.wait()
    walker.grammar(regex="a")
    assert not started()  # The cache answered.
    assert walker.accepts(walker.grammar(regex="b"), "b")
    assert len(started()) == 1
    del walker
    assert not started()
