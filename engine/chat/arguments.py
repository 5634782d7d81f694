"""Reads a call's arguments in any notation, and passes them on as JSON while they arrive."""

import json
import re
from typing import NoReturn

from engine.chat.source import Emit, Reading, Source
from engine.text.formats import (
    BRACKETS,
    CONSTANTS,
    JSON,
    OTHER_KEYS,
    WORDS,
    Notation,
    ValueTypes,
    json_text,
)

_WORD = re.compile(r"[\w.+-]*+(?=(?s:.))")
_STRING_PART = re.compile(r'(?:[^"\\]++|\\[^u]|\\u.{4})++|"')
_UNQUOTED_PART = re.compile(r'[^"{}\[\]]++|["{}\[\]]')


class ArgumentsReader:
    def __init__(self, source: Source, notation: Notation, emit: Emit) -> None:
        self._source = source
        self._notation = notation
        self._emit = emit
        before, _, after = map(re.escape, notation.key.partition("$key"))
        separator, closing = map(re.escape, (notation.separator, notation.closing))
        self._next_key = re.compile(f"{closing}|(?:{separator})?{before}(?P<key>(?s:.+?)){after}")

    def arguments(self, types: ValueTypes) -> Reading[None]:
        return self._json() if self._notation == JSON else self._object(types)

    def free_input(self) -> Reading[None]:
        """A custom tool's input, which is passed on as plain text."""
        source = self._source
        before, end, after = self._notation.around_input
        yield from source.skip(before)
        if self._notation.quote == '"':
            while (part := (yield from source.read(_STRING_PART))[0]) != '"':
                self._emit(json.loads(f'"{part}"', strict=False))
        else:
            yield from source.until(end, self._emit)
            source.take(len(end))
        yield from source.skip(after)

    def _object(self, types: ValueTypes) -> Reading[None]:
        yield from self._source.skip(self._notation.opening)
        self._emit("{")
        comma = ""
        while key := (yield from self._source.read(self._next_key))["key"]:
            self._emit(f"{comma}{json_text(key)}: ")
            comma = ", "
            if self._notation.quote:
                yield from self._quoted_value()
            else:
                yield from self._bare_value(types.get(key, types.get(OTHER_KEYS, [])))
            yield from self._source.skip(self._notation.end)
        self._emit("}")

    def _bare_value(self, types: list[str]) -> Reading[None]:
        source = self._source
        end = self._notation.end
        if not types:
            pieces: list[str] = []
            yield from source.until(end, pieces.append)
            return self._emit(_guess("".join(pieces)))
        if (yield from source.upcoming([BRACKETS[name] for name in types if name in BRACKETS])):
            return (yield from self._json())
        if words := "|".join(WORDS[name] for name in types if name in WORDS):
            word = (yield from source.peek(_WORD))[0]
            if re.fullmatch(words, word) and (yield from source.upcoming([word + end])):
                return (yield from self._word())
        yield from self._string(end)

    def _quoted_value(self) -> Reading[None]:
        source = self._source
        quote = self._notation.quote
        start = yield from source.upcoming([quote, *BRACKETS.values()])
        if start is None:
            yield from self._word()
        elif not self._notation.nests:
            yield from self._json()
        elif start == quote:
            source.take(len(quote))
            yield from self._string(quote)
            source.take(len(quote))
        elif start == "{":
            yield from self._object({})
        else:
            self._emit(source.take(1))
            while (sign := (yield from source.upcoming(["]", self._notation.separator]))) != "]":
                if sign:
                    source.take(len(sign))
                    self._emit(", ")
                yield from self._quoted_value()
            self._emit(source.take(1))

    def _string(self, end: str) -> Reading[None]:
        self._emit('"')
        yield from self._source.until(end, lambda text: self._emit(json_text(text)[1:-1]))
        self._emit('"')

    def _word(self) -> Reading[None]:
        # Text that no grammar allowed must still be used up, or a loop above would never end.
        word = (yield from self._source.read(_WORD))[0] or self._source.take(1)
        self._emit(json_text(CONSTANTS[word]) if word in CONSTANTS else word)

    def _json(self) -> Reading[None]:
        """An object, an array or a string, which is passed on as it is."""
        depth = 0
        while True:
            part = (yield from self._source.read(_UNQUOTED_PART))[0]
            self._emit(part)
            depth += (part in ("{", "[")) - (part in ("}", "]"))
            if part == '"':
                while (inner := (yield from self._source.read(_STRING_PART))[0]) != '"':
                    self._emit(inner)
                self._emit('"')
            if depth == 0:
                return


def _guess(text: str) -> str:
    """Bare text of no known type: the value that it spells, or else a string."""

    def refuse(_: str) -> NoReturn:
        raise ValueError

    try:
        json.loads(text, parse_constant=refuse)
    except (ValueError, RecursionError):
        return json_text(CONSTANTS.get(text, text))
    return text
