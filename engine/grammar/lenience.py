"""Finds the keywords to leave out of a schema so that the rest of it can be enforced."""

from collections.abc import Callable, Collection
from typing import Any

from engine.grammar.schema import KEYWORDS, Schema

Place = tuple[str | int, ...]  # The path to a keyword, or to something that should be a schema.

_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_PARTS = (
    "items",
    "prefixItems",
    "additionalProperties",
    "allOf",
    "anyOf",
    "oneOf",
    "then",
    "else",
    "additionalItems",
)
# Leaving out a keyword inside `not` or `if` could forbid more, so those go whole.
_FRAMEWORK: dict[str, Any] = {
    "properties": dict,
    "items": dict | list | bool,
    **dict.fromkeys(["prefixItems", "allOf", "anyOf"], list),
    **dict.fromkeys(["then", "else"], dict | bool),
}
# These can be enforced or not depending on the others, so they are the ones to go.
_LAST = ("oneOf", "not", "if", "minProperties", "maxProperties", "patternProperties", "uniqueItems")


def relaxed(schema: Schema, compiles: Callable[[Schema], bool]) -> tuple[Schema, list[str]]:
    """A schema that admits all that `schema` does, and the keywords that it lacks for that."""
    # The outermost type comes back first, so a tool's arguments stay an object.
    places = sorted(
        dict.fromkeys(_places(schema, ())),
        key=lambda place: (place != ("type",), place[-1] in _LAST),
    )
    left_out = set(places)

    def restore(some: list[Place]) -> None:
        if compiles(_without(schema, left_out.difference(some), ())):
            left_out.difference_update(some)
        elif len(some) > 1:
            restore(some[: len(some) // 2])
            restore(some[len(some) // 2 :])

    if not compiles(_without(schema, left_out, ())):
        return schema, []
    restore(places)
    keywords = dict.fromkeys(str(place[-1]) for place in places if place in left_out)
    return _without(schema, left_out, ()), list(keywords)


def _places(schema: Schema, path: Place) -> list[Place]:
    places: list[Place] = []

    def note(part: Schema, inner: Place) -> Schema:
        places.extend(_places(part, inner))
        return part

    if not isinstance(schema, dict):
        return [] if isinstance(schema, bool) else [path]
    _mapped(schema, path, note)
    return [(*path, key) for key, value in schema.items() if _may_go(key, value)] + places


def _may_go(key: str, value: Any) -> bool:
    """Go writes an empty map as null, and PHP as a list."""
    return key in KEYWORDS and not (key in _FRAMEWORK and isinstance(value, _FRAMEWORK[key]))


def _without(schema: Schema, places: Collection[Place], path: Place) -> Schema:
    if not isinstance(schema, dict):
        return True if path in places else schema
    schema = _mapped(schema, path, lambda part, inner: _without(part, places, inner))
    kept = {key: value for key, value in schema.items() if (*path, key) not in places}
    if (*path, "patternProperties") in places:
        kept.pop("additionalProperties", None)  # It would now apply to the patterns' keys.
    if (*path, "oneOf") in places and isinstance(schema["oneOf"], list) and schema["oneOf"]:
        kept.setdefault("anyOf", schema["oneOf"])
    return kept


def _mapped(
    schema: dict[str, Any], path: Place, change: Callable[[Schema, Place], Schema]
) -> dict[str, Any]:
    """For a schema as its author wrote it, which may be malformed."""
    copy = dict(schema)
    for key, value in schema.items():
        if key in _MAPS and isinstance(value, dict):
            copy[key] = {name: change(part, (*path, key, name)) for name, part in value.items()}
        elif key in _PARTS and isinstance(value, list):
            copy[key] = [change(part, (*path, key, n)) for n, part in enumerate(value)]
        elif key in _PARTS:
            copy[key] = change(value, (*path, key))
    return copy
