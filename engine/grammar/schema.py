"""A JSON schema of any draft, checked and cut down to the keywords that constrain a value."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012, specification_with

from engine.grammar.regex import Regex

Schema = Any  # A dict, or a boolean.

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
# llguidance enforces these. Any other format is an annotation, as the standard has it.
_FORMATS = (
    "date",
    "date-time",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "time",
    "uri",
    "uuid",
)
DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
# The keywords that hold one subschema, a list of them, and a map of them.
_ONE = ("additionalProperties", "items", "not", "if", "then", "else", "propertyNames")
_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
_MAPS = ("properties", "patternProperties", *DEPENDENCIES)
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_UNEVALUATED = ("unevaluatedItems", "unevaluatedProperties")
_REFUSED = ("contains", *_UNEVALUATED, "$dynamicRef", "$recursiveRef")
_SHAPES: dict[str, Any] = {
    **dict.fromkeys(_ONE, dict | bool),
    **dict.fromkeys([*_LISTS, "enum", "required"], list),
    **dict.fromkeys(_MAPS, dict),
    **dict.fromkeys(_COUNTS + _BOUNDS, int | float),
    **dict.fromkeys(["$ref", "pattern", "format"], str),
    **dict.fromkeys([*_REFUSED, "const"], object),
    "type": str | list,
    "uniqueItems": bool,
}
KEYWORDS = frozenset(_SHAPES)


def map_subschemas(schema: dict[str, Any], change: Callable[[Schema, str], Schema]) -> Schema:
    """A copy of `schema` with `change(subschema, relative path)` in each subschema's place."""
    copy = dict(schema)
    for key, value in schema.items():
        if key in _ONE:
            copy[key] = change(value, key)
        elif key in _LISTS:
            copy[key] = [change(item, f"{key}/{index}") for index, item in enumerate(value)]
        elif key in _MAPS:
            copy[key] = {name: change(item, f"{key}/{name}") for name, item in value.items()}
    return copy


def read_schema(document: Schema) -> tuple[Schema, dict[str, Schema], dict[str, str]]:
    """The root, the targets of its `$ref`s, and each `$ref` as the user wrote it.

    Every `$ref` becomes a key of the two tables. Nothing outside the document is looked up.
    """
    dialect = document.get("$schema") if isinstance(document, dict) else None
    draft = specification_with(str(dialect), default=DRAFT202012)
    definitions: dict[str, Schema] = {}
    written: dict[str, str] = {}
    keys: dict[int, str] = {}
    waiting = []

    def read(schema: Schema, path: str, resolver: Any) -> Schema:
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            raise ValueError(
                f"{path} must be a schema (an object or a boolean); got {schema!r:.40}"
            )
        if isinstance(schema.get("$id", schema.get("id")), str):
            resolver = resolver.in_subresource(draft.create_resource(schema))
        schema = _keywords(schema, path)
        if "$ref" in schema:
            try:
                target = resolver.lookup(schema["$ref"])
            except (Unresolvable, AttributeError, TypeError, ValueError):
                raise ValueError(
                    f"{path}: $ref {schema['$ref']!r:.100} is not in this schema, "
                    "and nothing is fetched"
                ) from None
            if id(target.contents) not in keys:
                key = keys[id(target.contents)] = f"#/$defs/{len(keys)}"
                written[key] = schema["$ref"]
                waiting.append((key, target))
            schema["$ref"] = keys[id(target.contents)]
        return map_subschemas(schema, lambda part, step: read(part, f"{path}/{step}", resolver))

    resource = draft.create_resource(document if isinstance(document, dict) else {})
    root = read(document, "#", Registry().resolver_with_root(resource))
    for key, target in waiting:
        definitions[key] = read(target.contents, written[key], target.resolver)
    return root, definitions, written


def _keywords(given: dict[str, Any], path: str) -> dict[str, Any]:
    """One schema's own keywords, spelled as in draft 2020-12 and in their order."""
    schema = {key: value for key, value in _in_newest_draft(given).items() if key in _SHAPES}
    for key, value in schema.items():
        if not isinstance(value, _SHAPES[key]) or not _is_sensible(key, value):
            raise ValueError(f"{path}: {value!r:.40} is not a valid value of {key}")
        if key in _REFUSED and not (key in _UNEVALUATED and value in (True, {})):
            raise ValueError(f"{path}: the keyword {key} can't be enforced")
        if key in _COUNTS:
            schema[key] = int(value)
        elif key in DEPENDENCIES:
            schema[key] = {k: {"required": v} if type(v) is list else v for k, v in value.items()}
    if schema.pop("uniqueItems", False) and schema.get("maxItems", 2) > 1:
        raise ValueError(f"{path}: the keyword uniqueItems can't be enforced")
    if schema.get("format") not in _FORMATS:
        schema.pop("format", None)
    _translate_patterns(schema, path)
    if isinstance(schema.get("type"), str):
        schema["type"] = [schema["type"]]
    if "const" in schema:
        only = schema.pop("const")
        schema["enum"] = common_values([schema.get("enum", [only]), [only]])
    return {key: value for key, value in schema.items() if key not in _REFUSED}


def _in_newest_draft(given: dict[str, Any]) -> dict[str, Any]:
    """Older drafts give `items` as a list, and make a bound exclusive with a boolean."""
    schema = dict(given)
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema["items"]
        schema["items"] = schema.get("additionalItems", True)
    for strict, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(schema.get(strict), bool) and schema.pop(strict) and bound in schema:
            schema[strict] = schema.pop(bound)
    return schema


def _translate_patterns(schema: dict[str, Any], path: str) -> None:
    """Into llguidance's syntax, in place."""
    if "pattern" in schema:
        schema["pattern"] = Regex(schema["pattern"], in_json=True).text
    if "patternProperties" in schema and schema.get("additionalProperties") is False:
        # Only here, since a key that the narrower pattern misses would escape its schema.
        given = schema["patternProperties"]
        narrowed = {Regex(key, in_json=True).text: part for key, part in given.items()}
        if len(narrowed) < len(given):
            raise ValueError(f"{path}: patternProperties has one pattern twice")
        schema["patternProperties"] = narrowed
    elif isinstance(schema.get("additionalProperties"), dict) and any(
        re.search(r"\[\^|\\P|\\x00|\\u0000", key) for key in schema.get("patternProperties", ())
    ):
        # llguidance would let such a class match `"` and `\`, and give the key the wrong schema.
        raise ValueError(
            f"{path}: a negated class in patternProperties can't be enforced beside a schema for "
            "additionalProperties"
        )


def _is_sensible(key: str, value: Any) -> bool:
    if key == "type":
        return all(name in TYPES for name in ([value] if isinstance(value, str) else value))
    if key == "required":
        return all(isinstance(name, str) for name in value)
    if key in _COUNTS:
        return not isinstance(value, bool) and value >= 0 and value == int(value)
    if key in _BOUNDS:
        return not isinstance(value, bool) and (key != "multipleOf" or value > 0)
    return True


def property_schema(schema: dict[str, Any], name: str) -> Schema:
    """What `schema` is sure to ask of the property `name`."""
    rest = True if "patternProperties" in schema else schema.get("additionalProperties", True)
    return schema.get("properties", {}).get(name, rest)


def allowed_types(parts: Iterable[dict[str, Any]]) -> set[str]:
    """The types that all of `parts` allow, with integers counted as numbers."""
    types = set(TYPES) - {"integer"}
    for part in parts:
        types &= {"number" if name == "integer" else name for name in part.get("type", TYPES)}
    return types


def type_of(value: Any) -> str:
    names = {bool: "boolean", str: "string", list: "array", dict: "object", type(None): "null"}
    return names.get(type(value), "number")


def common_values(enums: list[list[Any]]) -> list[Any]:
    """The values that each of `enums` has, in the order of the first."""
    common = enums[0]
    for enum in enums[1:]:
        common = [value for value in common if any(same(value, other) for other in enum)]
    return common


def same(first: Any, second: Any) -> bool:
    """Whether two JSON values are equal; unlike in Python, `true` is not 1, at any depth."""
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(same, first, second))
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(same(first[k], second[k]) for k in first)
    return first == second and isinstance(first, bool) == isinstance(second, bool)
