"""A tool's schema as a grammar for its arguments, in a notation that isn't JSON."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from engine.grammar.alternatives import Alternative, alternatives
from engine.grammar.builder import ANYTHING, LarkBuilder, without
from engine.grammar.regex import Regex, literal
from engine.grammar.schema import Schema, same
from engine.grammar.strings import string_terminal
from engine.text.formats import BRACKETS, CONSTANTS, KEY, OTHER_KEYS, WORDS, Notation, ValueTypes

_TRACKED = 64  # Keys of one object whose presence llguidance can keep in a rule's parameter.
_UNSUPPORTED = ("patternProperties", "minProperties", "maxProperties")


class ArgumentsGrammar:
    """Keys come in any order, and each at most once."""

    def __init__(
        self,
        schema: dict[str, Any],
        notation: Notation,
        control_ids: Mapping[str, int],
        json_options: dict[str, Any],
        matches_something: Callable[[str], bool],
    ) -> None:
        """`schema` is one that `enforceable_schema` has rewritten."""
        self._definitions = schema["$defs"]
        self._notation = notation
        self._json_options = json_options
        self._matches_something = matches_something
        self._lark = LarkBuilder(control_ids)
        self._values: dict[tuple[object, ...], str] = {}  # Rules, by what they were made from.
        self._count = 0
        objects = [each for each in self._alternatives([schema]) if "object" in each.types]
        self.types = self._value_types(objects) if not notation.quote else {}
        start = " | ".join(filter(None, (self._object(each, self.types) for each in objects)))
        if not start:
            raise ValueError("no output matches it")
        self.lark = "\n".join([f"start: {start}", *self._lark.lines])

    def _alternatives(self, schemas: Sequence[Schema]) -> list[Alternative]:
        return alternatives(schemas, self._definitions)

    def _value_types(self, objects: list[Alternative]) -> ValueTypes:
        """The parser can't know which alternative it is reading, so these are those of all."""
        keys = {OTHER_KEYS, *(key for each in objects for key in _keys(each))}
        options: dict[str, list[Alternative]] = defaultdict(list)
        for key in sorted(keys):
            for each in objects:
                options[key] += self._alternatives(each.property(key))
        return {
            key: []
            if all(option.is_free for option in options[key])
            else sorted({name for option in options[key] for name in option.types})
            for key in options
        }

    def _object(self, schema: Alternative, types: ValueTypes) -> str | None:
        """None if no object fits."""
        for keyword in _UNSUPPORTED:
            if schema.values(keyword):
                raise ValueError(f"{keyword} can't be enforced in this model's format of calls")
        if schema.enum is not None:
            raise ValueError("an enum of objects can't be enforced in this model's format of calls")
        required = list(dict.fromkeys(key for keys in schema.values("required") for key in keys))
        if len(required) > _TRACKED:
            raise ValueError(f"more than {_TRACKED} required keys can't be enforced")
        named = list(dict.fromkeys([*required, *_keys(schema)]))
        members = []
        for key in named:
            value = self._value(schema.property(key), types.get(key))
            if value and self._can_write(key):
                members.append(self._member(literal(key), value))
            elif key in required:
                return None
        tracked, untracked = members[:_TRACKED], members[_TRACKED:]
        # Where other keys are merely not forbidden, a model that writes one has gone wrong.
        if schema.values("additionalProperties") or not named:
            taken = [*named, *filter(None, types)]
            key = f"/{Regex(KEY).text}/" + "".join(f" & ~{literal(name)}" for name in taken)
            if value := self._value(schema.property(OTHER_KEYS), types.get(OTHER_KEYS)):
                untracked.append(self._member(self._lark.terminal(key), value))
        opening, closing = map(self._lark.text, (self._notation.opening, self._notation.closing))
        return f"{opening} {self._any_order(tracked, len(required), untracked)} {closing}"

    def _can_write(self, key: str) -> bool:
        after = self._notation.key.partition("$key")[2]
        return bool(key) and after not in key and not key.startswith(self._notation.closing)

    def _member(self, key: str, value: str) -> str:
        return f"{self._lark.text(self._notation.key, key=key)} {value}"

    def _any_order(self, tracked: list[str], required: int, untracked: list[str]) -> str:
        """The rules' parameter has a bit for each of `tracked`, whose first are `required`."""
        if not tracked and not untracked:
            return ""
        one, more = self._name(), self._name()
        options = [f"{m} {more}::set_bit({n}) %if bit_clear({n})" for n, m in enumerate(tracked)]
        options += [f"{member} {more}::_" for member in untracked]
        may_end = f" %if is_ones([0:{required}])" if required else ""
        may_go_on = "" if untracked else f" %if not(is_ones([0:{len(tracked)}]))"
        separator = literal(self._notation.separator) if self._notation.separator else ""
        self._lark.lines.append(f"{one}::_ : {' | '.join(options)}")
        self._lark.lines.append(f'{more}::_ : ""{may_end} | {separator} {one}::_{may_go_on}')
        return f"{one}::0x0" if required else f"({one}::0x0)?"

    def _value(self, schemas: list[Schema], read_as: list[str] | None) -> str | None:
        """A value and the notation's `end`, or None if nothing fits.

        `read_as` are the types that the parser tells apart, if the value is bare.
        """
        schemas = list({id(schema): schema for schema in schemas if schema is not True}.values())
        known = (*map(id, schemas), str(read_as))
        if known not in self._values:
            self._values[known] = name = self._name()  # Before its body, which may refer to it.
            ways = self._ways(schemas, read_as)
            if ways:
                self._lark.lines.append(f"{name}: {' | '.join(ways)}")
            else:
                self._values[known] = ""
        return self._values[known] or None

    def _ways(self, schemas: list[Schema], read_as: list[str] | None) -> list[str]:
        options = self._alternatives(schemas)
        notation = self._notation
        if read_as == []:  # Any text is some value.
            return [self._string([Alternative(())], [])] if options else []
        types = {name for option in options for name in option.types}
        ways = []
        if notation.quote != '"' and "string" in types:
            ways.append(self._string([o for o in options if "string" in o.types], read_as or []))
            types.remove("string")
        others = [
            literal(word)
            for word, value in CONSTANTS.items()
            if any(_allows(option, value) for option in options)
        ]
        types -= {"boolean", "null"}
        if notation.nests:
            others += [self._object(o, {}) or "" for o in options if "object" in o.types]
            others += [self._array(o) or "" for o in options if "array" in o.types]
            types -= BRACKETS.keys()
        if types:
            others.append(self._json({"allOf": [*schemas, {"type": sorted(types)}]}))
        ways += [f"{other} {self._lark.text(notation.end)}" for other in others if other]
        return [way for way in ways if way]

    def _string(self, options: list[Alternative], read_as: list[str]) -> str:
        notation = self._notation
        end = notation.quote + notation.end
        allowed = " | ".join(f"({string_terminal(option)})" for option in options)
        # A bare string must not begin as the value of another type does.
        banned = [f"({literal(BRACKETS[name])} {ANYTHING})" for name in read_as if name in BRACKETS]
        banned += [
            f"(/{WORDS[name]}/ ({literal(end[0])} {ANYTHING})?)"
            for name in read_as
            if name in WORDS
        ]
        terminal = f"({allowed}) & {without(end)}" + "".join(f" & ~{ban}" for ban in banned)
        if allowed != f"({ANYTHING})" and not self._matches_something(terminal):
            return ""
        return self._lark.text(f"{notation.quote}$value{end}", value=self._lark.terminal(terminal))

    def _array(self, schema: Alternative) -> str | None:
        if schema.enum is not None:
            raise ValueError("an enum of arrays can't be enforced in this model's format of calls")
        least = max(schema.values("minItems"), default=0)
        most = min(schema.values("maxItems"), default=None)
        fixed = max([1, *map(len, schema.values("prefixItems"))])
        items = []  # The last stands for all later ones.
        for index in range(fixed + 1):
            if index == most or not (item := self._value(schema.item(index), None)):
                most = index
                break
            items.append(f"{literal(self._notation.separator)} {item}" if index else item)
        if most is not None and least > most:
            return None
        rest = ""
        if len(items) > fixed:
            counts = f"{max(least - fixed, 0)},{'' if most is None else most - fixed}"
            rest = f"({items.pop()}){{{counts}}}"
        for index, item in reversed(list(enumerate(items))):
            rest = f"({item} {rest}){'' if index < least else '?'}"
        return f'"[" {rest} "]"'

    def _json(self, schema: dict[str, Any]) -> str:
        needed: dict[str, Schema] = {}
        waiting = [schema]
        for part in waiting:
            for name in re.findall(r'"\$ref": "#/\$defs/(\d+)"', json.dumps(part)):
                if name not in needed and name in self._definitions:
                    needed[name] = self._definitions[name]
                    waiting.append(needed[name])
        name = self._name()
        whole = schema | {"$defs": needed, "x-guidance": self._json_options}
        self._lark.lines.append(f"{name}: %json {json.dumps(whole)}")
        return name

    def _name(self) -> str:
        self._count += 1
        return f"r{self._count}"


def _keys(schema: Alternative) -> list[str]:
    groups = (*schema.values("properties"), *schema.values("required"))
    return [key for group in groups for key in group]


def _allows(option: Alternative, value: bool | None) -> bool:
    listed = option.enum is None or any(same(value, other) for other in option.enum)
    return listed and ("null" if value is None else "boolean") in option.types
