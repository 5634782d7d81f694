"""Every way to state a constraint, reduced to plain data of a checked size."""

import json
import re
from typing import Any, Literal, NamedTuple

from engine.errors import RequestError
from engine.grammar.limits import MAX_DEPTH, MAX_TEXT
from engine.params import StructuredOutputsParams
from engine.text.formats import Notation, ValueTypes

PARAM = "structured_outputs"


class Calls(NamedTuple):
    """How a model writes the arguments of a call."""

    notation: Notation
    control_ids: dict[str, int]


class Constraint(NamedTuple):
    """One constraint as JSON data; `param` is the request field that a refusal names."""

    kind: Literal["json", "regex", "choice", "grammar"]
    value: Any
    whitespace_pattern: str | None = None
    param: str = PARAM
    subject: str | None = None  # What a refusal calls it, if its kind doesn't say enough.
    calls: Calls | None = None  # If it is a tool's: a function's schema or a custom tool's grammar.
    lenient: bool = False  # A schema's keywords that can't be enforced are left out and named.


class Translation(NamedTuple):
    """llguidance's text for some constraints, with notes on them by name."""

    grammar: str
    unenforced: dict[str, list[str]]
    types: dict[str, ValueTypes]


def read_constraint(given: Any) -> Constraint:
    """The constraint in anything that `SamplingParams.structured_outputs` takes."""
    if isinstance(given, Constraint):
        return given
    if isinstance(given, str | dict | list):
        raise RequestError(
            f"structured_outputs can't tell what a {type(given).__name__} stands for; "
            "pass StructuredOutputsParams(json=...), (regex=...), (choice=...) or (grammar=...)",
            PARAM,
        )
    if not isinstance(given, StructuredOutputsParams):
        return _from_type(given, None)
    whitespace = given.whitespace_pattern
    if not isinstance(whitespace, str | None):
        raise RequestError("whitespace_pattern must be a string", PARAM)
    if given.json_object:
        return Constraint("json", {"type": "object"}, whitespace)
    if given.json is not None:
        if isinstance(given.json, str | dict | bool | list | int | float):
            return schema_constraint(given.json, whitespace)
        return _from_type(given.json, whitespace, as_json=True)
    if whitespace is not None:
        raise RequestError("whitespace_pattern applies only to json and json_object", PARAM)
    if isinstance(given.choice, list | tuple):
        if not given.choice or not all(isinstance(text, str) for text in given.choice):
            raise RequestError("choice must be a list of one or more strings", PARAM)
        return Constraint("choice", list(given.choice))
    if isinstance(given.regex, str | re.Pattern):
        return Constraint("regex", _pattern_text(given.regex))
    if isinstance(given.grammar, str):
        return Constraint("grammar", given.grammar)
    (value,) = (v for v in (given.regex, given.choice, given.grammar) if v is not None)
    if isinstance(value, str | dict | list | int | float):
        raise RequestError("regex and grammar take a string, and choice a list of strings", PARAM)
    return _from_type(value, None)


def schema_constraint(schema: Any, whitespace: str | None = None, param: str = PARAM) -> Constraint:
    """A JSON schema, given as data or as text."""
    too_deep = RequestError(f"the JSON schema is nested more than {MAX_DEPTH} deep", param)
    if isinstance(schema, str):
        check_size(len(schema), param)
        try:
            schema = json.loads(schema)
        except RecursionError:
            raise too_deep from None
        except ValueError as error:
            raise RequestError(f"the JSON schema is not JSON: {error}", param) from None
    level = [schema]
    values = 0
    for _ in range(MAX_DEPTH + 1):
        level = [
            child
            for node in level
            if isinstance(node, dict | list | tuple)
            for child in (node.values() if isinstance(node, dict) else node)
        ]
        if not level:
            return Constraint("json", schema, whitespace, param)
        values += len(level)
        check_size(values, param)
    raise too_deep


def check_size(characters: int, param: str) -> None:
    """Refuse a constraint that is too long."""
    if characters > MAX_TEXT:
        raise RequestError(f"the constraint is longer than the limit, {MAX_TEXT} characters", param)


def _pattern_text(pattern: str | re.Pattern[str]) -> str:
    if isinstance(pattern, str):
        return pattern
    known = {"a": re.ASCII, "i": re.IGNORECASE, "s": re.DOTALL, "x": re.VERBOSE}
    flags = "".join(letter for letter, flag in known.items() if pattern.flags & flag)
    return f"(?{flags}){pattern.pattern}" if flags else pattern.pattern


def _from_type(given: Any, whitespace: str | None, *, as_json: bool = False) -> Constraint:
    try:
        if hasattr(given, "model_json_schema"):
            return schema_constraint(given.model_json_schema(), whitespace)
        # outlines takes seconds to import, and only callers that bring Python types need it.
        from outlines.types import dsl
        from pydantic import TypeAdapter

        if as_json and not isinstance(given, dsl.JsonSchema):
            return schema_constraint(TypeAdapter(given).json_schema(), whitespace)
        term = dsl.python_types_to_terms(given)
        if isinstance(term, dsl.JsonSchema):
            own = term.whitespace_pattern
            return schema_constraint(term.schema, own if whitespace is None else whitespace)
        if isinstance(term, dsl.CFG):
            return Constraint("grammar", term.definition)
        if isinstance(term, dsl.Regex):
            return Constraint("regex", term.pattern)
        return Constraint("regex", dsl.to_regex(term))
    except RequestError:
        raise
    except Exception as error:  # Pydantic's and outlines' errors share no base.
        message = f"{given!r:.80} can't be used as a constraint: {error!s:.300}"
        raise RequestError(message, PARAM) from error
