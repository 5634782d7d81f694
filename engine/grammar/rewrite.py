"""JSON schema keywords that llguidance lacks, restated with those it has.

A rewrite never admits a value that the schema forbids. It loses no valid value either, save where
a comment says so; what can't be restated is refused.
"""

import math
import re
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any

from engine.grammar.regex import UNWRITABLE, Regex
from engine.grammar.schema import (
    DEPENDENCIES,
    TYPES,
    Schema,
    allowed_types,
    common_values,
    map_subschemas,
    property_schema,
    read_schema,
    type_of,
)

_OPPOSITES = {  # keyword: (the type it applies to, its opposite, what to add to the value)
    "minimum": ("number", "exclusiveMaximum", 0),
    "maximum": ("number", "exclusiveMinimum", 0),
    "exclusiveMinimum": ("number", "maximum", 0),
    "exclusiveMaximum": ("number", "minimum", 0),
    "minLength": ("string", "maxLength", -1),
    "maxLength": ("string", "minLength", 1),
    "minItems": ("array", "maxItems", -1),
    "maxItems": ("array", "minItems", 1),
}
_OUTWARDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_OBJECT = {"type": ["object"]}
_APPLICATORS = {"$ref", "allOf", "anyOf", "oneOf"}
_OF_STRINGS = {"enum", "pattern", "format", "minLength", "maxLength"}
_PROOF_DEPTH = 6
_EXACT = 2**53  # llguidance holds numbers as doubles,
_LARGEST = 9e18  # and integers in 64 bits.
# llguidance's formats allow 29 February and a 60th second at any time, and the year 0.
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURS = "(?:0[48]|[2468][048]|[13579][26])"
_DATE = f"(?:{_YEAR}-(?:02-(?:[01].|2[0-8])|(?:0[^2]|1.)-..)|(?:..{_FOURS}|{_FOURS}00)-02-29)"
_CALENDAR = {"date": f"^{_DATE}$", "time": "^.{6}[0-5]", "date-time": f"^{_DATE}.{{7}}[0-5]"}


class _NoComplement(ValueError):
    """The values that fail this keyword can't be described."""


def enforceable_schema(
    document: Schema, is_unsatisfiable: Callable[[Schema], bool]
) -> dict[str, Any]:
    """A schema for llguidance that admits only values valid under `document`.

    `is_unsatisfiable` is llguidance's verdict on a schema, asked about strings.
    """
    root, definitions, written = read_schema(document)
    rewriter = _Rewriter(definitions, is_unsatisfiable)
    if endless := rewriter.endless():
        ref = written[endless[0]]
        raise ValueError(f"no value matches $ref {ref!r:.100}: it must contain itself")
    targets = {key.split("/")[-1]: rewriter.lower(target) for key, target in definitions.items()}
    return {"allOf": [rewriter.lower(root)], "$defs": targets}


class _Rewriter:
    def __init__(
        self, definitions: dict[str, Schema], is_unsatisfiable: Callable[[Schema], bool]
    ) -> None:
        self._definitions = definitions
        self._is_unsatisfiable = is_unsatisfiable

    def lower(self, schema: Schema, _path: str = "") -> Schema:
        """`schema` without the keywords that llguidance refuses."""
        if isinstance(schema, bool):
            return schema
        schema = dict(schema)
        extra: list[Schema] = []
        if "oneOf" in schema:
            rest = {key: value for key, value in schema.items() if key != "oneOf"}
            options = self._exclusive(schema["oneOf"], rest)
            if "anyOf" in schema:
                schema = rest
                extra = [{"anyOf": options}]
            else:  # In place, because the order of keywords sets the order of properties.
                schema["oneOf"] = options
                schema = {"anyOf" if k == "oneOf" else k: v for k, v in schema.items()}
        if "not" in schema:
            extra.append(self._complement(schema.pop("not"), "not"))
        has_test = "if" in schema
        test, then, otherwise = (schema.pop(key, True) for key in ("if", "then", "else"))
        if has_test and (then, otherwise) != (True, True):
            failing = self._complement(test, "if")
            extra.append({"anyOf": [{"allOf": [test, then]}, {"allOf": [failing, otherwise]}]})
        for keyword in DEPENDENCIES:
            for key, needed in schema.pop(keyword, {}).items():
                present = {"allOf": [_OBJECT | {"required": [key]}, needed]}
                extra.append({"anyOf": [{"properties": {key: False}}, present]})
        if "propertyNames" in schema:
            extra.append(self._named(schema.pop("propertyNames")))
        if schema.get("format") in _CALENDAR:
            extra.append({"pattern": _CALENDAR[schema["format"]]})
        _round_inwards(schema)
        _check_constants(schema)
        counted = _counted(schema)
        schema = map_subschemas(schema, self.lower)
        extra = [*counted, *map(self.lower, extra)]
        return {"allOf": [schema, *extra]} if extra else schema

    def _exclusive(self, options: list[Schema], context: Schema) -> list[Schema]:
        """Each option of a `oneOf`, less the values that another one matches too."""
        # A long list of titled constants is common, and needs no comparison of each pair.
        names = [o.get("enum", [None]) if isinstance(o, dict) else [None] for o in options]
        words = [word for name in names for word in name]
        if all(type(word) in (str, int) for word in words) and len(set(words)) == len(words):
            return options
        narrowed = []
        for index, option in enumerate(options):
            parts = [option]
            for other in options[:index] + options[index + 1 :]:
                if self._is_empty([context, option, other]):
                    continue
                scalar = any(self._is_empty([context, one, _OBJECT]) for one in (option, other))
                if not scalar and self._is_empty([context, option, other, _OBJECT]):
                    # Loses values that are no objects, but of a type that `other` also allows.
                    shared = allowed_types(self._conjuncts([other])) - {"object"}
                    parts.append({"type": _other_types(shared)})
                else:
                    parts.append(self._complement(other, "oneOf with options that may overlap"))
            narrowed.append({"allOf": parts} if parts[1:] else option)
        return narrowed

    def _named(self, names: Schema) -> Schema:
        """`propertyNames`, where it is a list of names or a pattern."""
        if names is False:
            return {"additionalProperties": False}
        rules = [
            (key, value)
            for part in self._conjuncts([names])
            for key, value in part.items()
            if key not in ("$ref", "allOf") and not (key == "type" and "string" in value)
        ]
        match rules:
            case []:
                return True
            case [("enum", values)]:
                allowed = {name: True for name in values if isinstance(name, str)}
                return {"properties": allowed, "additionalProperties": False}
            case [("pattern", pattern)]:
                return {"patternProperties": {pattern: True}, "additionalProperties": False}
        raise ValueError("propertyNames can be enforced only as one enum or one pattern")

    def _complement(self, schema: Schema, purpose: str) -> Schema:
        try:
            return self._negate(schema, ())
        except _NoComplement as error:
            raise ValueError(f"{purpose} can't be enforced over {error}") from None

    def _negate(self, schema: Schema, within: tuple[str, ...]) -> Schema:
        """The values that fail `schema`: those that fail any one of its keywords."""
        if isinstance(schema, bool):
            return not schema
        ways: list[Schema] = []
        for key, value in schema.items():
            if key == "type":  # The complement of "integer" loses fractions.
                ways.append({"type": _other_types(value)})
            elif key == "enum":
                ways += _other_values(value)
            elif key == "required":
                ways += [_OBJECT | {"properties": {name: False}} for name in value]
            elif key == "properties":
                ways += [
                    _OBJECT | {"properties": {name: self._negate(part, within)}, "required": [name]}
                    for name, part in value.items()
                ]
            elif key in _OPPOSITES:
                kind, opposite, shift = _OPPOSITES[key]
                if shift >= 0 or value > 0:
                    ways.append({"type": [kind], opposite: value + shift})
            elif key == "not":
                ways.append(value)
            elif key == "allOf":
                ways += [self._negate(part, within) for part in value]
            elif key == "anyOf":
                ways.append({"allOf": [self._negate(part, within) for part in value]})
            elif key == "$ref" and value not in within:
                ways.append(self._negate(self._definitions[value], (*within, value)))
            elif value not in (True, {}) or key not in ("items", "additionalProperties"):
                raise _NoComplement("a recursive $ref" if key == "$ref" else key)
        return {"anyOf": ways} if ways else False

    def _conjuncts(self, schemas: Iterable[Schema]) -> list[dict[str, Any]]:
        """All that a value must satisfy, through `allOf` and `$ref`."""
        waiting = list(schemas)
        seen = set()
        found = []
        for schema in waiting:
            if schema is not True and id(schema) not in seen:
                seen.add(id(schema))
                found.append({"type": []} if schema is False else schema)
                waiting += found[-1].get("allOf", ())
                if "$ref" in found[-1]:
                    waiting.append(self._definitions[schema["$ref"]])
        return found

    def _is_empty(self, schemas: list[Schema], depth: int = _PROOF_DEPTH) -> bool:
        """Whether it is certain that no value satisfies all of `schemas`."""
        parts = self._conjuncts(schemas)
        types = allowed_types(parts)
        if enums := [part["enum"] for part in parts if "enum" in part]:
            types &= {type_of(value) for value in common_values(enums)}
        if not types or not depth:
            return not types
        if types == {"string"} and any(part.keys() & {"pattern", "format"} for part in parts):
            strings = [{k: part[k] for k in part.keys() & _OF_STRINGS} for part in parts]
            if self._is_unsatisfiable({"type": "string", "allOf": strings}):
                return True
        if types == {"object"}:
            for name in {name for part in parts for name in part.get("required", ())}:
                if self._is_empty([property_schema(part, name) for part in parts], depth - 1):
                    return True
        bare = [{k: part[k] for k in part.keys() - _APPLICATORS} for part in parts]
        unions = [part[key] for part in parts for key in ("anyOf", "oneOf") if key in part]
        return any(
            all(self._is_empty([*bare, option], depth - 1) for option in union) for union in unions
        )

    def endless(self) -> list[str]:
        """The definitions that no finite value satisfies, which would never let an output end."""
        endless = dict(reversed(self._definitions.items()))

        def ends(schema: Schema) -> bool:
            if isinstance(schema, bool):
                return True
            needed = list(schema.get("allOf", ()))
            if schema.get("type") == ["object"]:
                needed += [property_schema(schema, name) for name in schema.get("required", ())]
            if schema.get("type") == ["array"] and (count := schema.get("minItems")):
                needed += [*schema.get("prefixItems", ()), schema.get("items", True)][:count]
            unions = (schema[key] for key in ("anyOf", "oneOf") if schema.get(key))
            return (
                schema.get("$ref") not in endless
                and all(map(ends, needed))
                and all(any(map(ends, union)) for union in unions)
            )

        while found := [key for key, schema in endless.items() if ends(schema)]:
            for key in found:
                del endless[key]
        return list(endless)


def _round_inwards(schema: dict[str, Any]) -> None:
    """Keep the rounding of huge numbers from widening `schema`. Loses values at the very edge."""
    for key in schema.keys() & _OUTWARDS.keys():
        if abs(schema[key]) > _EXACT:
            sign = _OUTWARDS[key]
            if sign * schema[key] < -_LARGEST:
                raise ValueError(f"{key} {schema[key]} is too large to enforce")
            schema[key] = sign * math.nextafter(min(sign * schema[key], _LARGEST), -math.inf)


def _check_constants(schema: dict[str, Any]) -> None:
    values = list(schema.get("enum", ()))
    for value in values:
        if isinstance(value, dict | list):
            values += value.values() if isinstance(value, dict) else value
        elif isinstance(value, int | float) and abs(value) > _EXACT:
            raise ValueError(f"the constant {value} is too large to enforce")
        elif isinstance(value, str) and UNWRITABLE.search(value):
            raise ValueError(f"the constant {value!r:.40} has a character that needs a \\u escape")


def _counted(schema: dict[str, Any]) -> list[Schema]:
    """Take out of `schema` the property counts that llguidance can't keep, and restate them."""
    required = set(schema.get("required", ()))
    optional = [name for name in schema.get("properties", ()) if name not in required]
    most = schema.get("maxProperties")
    if optional and most is not None and most >= len(required) + len(optional):
        # Loses the objects that have keys which the schema doesn't name.
        del schema["maxProperties"]
        closed = {"properties": dict.fromkeys([*optional, *required], True)}
        return [closed | {"additionalProperties": False}, *_counted(schema)]
    missing = schema.get("minProperties", 0) - len(required)
    if missing <= 0:
        schema.pop("minProperties", None)
    elif missing > 1:
        # A grammar can't keep keys distinct, and a repeated key counts once.
        raise ValueError("minProperties can be enforced only up to one above the required keys")
    elif optional and most is None:
        count = schema.pop("minProperties")
        absent = [dict.fromkeys(optional[:index], False) for index in range(len(optional) + 1)]
        ways = [
            {"properties": no, "required": [name]}
            for no, name in zip(absent, optional, strict=False)
        ]
        if schema.get("additionalProperties") is not False or "patternProperties" in schema:
            ways.append({"properties": absent[-1], "minProperties": count})
        return [{"anyOf": ways}]
    return []


def _other_types(types: Iterable[str]) -> list[str]:
    return sorted(allowed_types([]) - allowed_types([{"type": types}]))


def _other_values(values: list[Any]) -> list[Schema]:
    """Schemas that together match every value but `values`."""
    of_type = {name: [value for value in values if type_of(value) == name] for name in TYPES}
    if of_type["array"] or of_type["object"]:
        raise _NoComplement("an enum of arrays or objects")
    ways: list[Schema] = [{"type": _other_types(map(type_of, values))}]
    if of_type["boolean"]:
        ways.append({"enum": [value for value in (True, False) if value not in of_type["boolean"]]})
    if numbers := sorted(set(of_type["number"])):
        for low, high in pairwise([None, *numbers, None]):
            bounds = {"exclusiveMinimum": low, "exclusiveMaximum": high}
            ways.append({"type": ["number"]} | {k: v for k, v in bounds.items() if v is not None})
    if of_type["string"]:
        pattern = Regex(f"^(?s:{_other_strings(set(of_type['string']))})$", in_json=True).text
        ways.append({"type": ["string"], "pattern": pattern})
    return ways


def _other_strings(words: set[str]) -> str:
    """A pattern for every string but `words`: it ends early, or leaves their trie somewhere."""
    firsts = sorted({word[0] for word in words if word})
    ways = [f"[^{''.join(map(re.escape, firsts))}].*" if firsts else ".+"]
    for first in firsts:
        rests = {word[1:] for word in words if word.startswith(first)}
        ways.append(re.escape(first) + _other_strings(rests))
    return f"(?:{'|'.join(ways)}){'' if '' in words else '?'}"
