"""Reads GBNF, with what llama.cpp and xgrammar each add to its syntax."""

import re
from typing import NoReturn

from engine.grammar.expressions import (
    NOTHING,
    Expression,
    Reference,
    Rules,
    chars,
    concat,
    either,
    references,
    repeat,
    simplified,
)
from engine.grammar.lexemes import write_lark

ROOT = "root"
_SPACE = re.compile(r"(?:\s+|#[^\r\n]*)*+")
_NAME = r"[\w-]++(?:\.[\w-]++)*+"
_HEAD = re.compile(rf"({_NAME})\s*::=")
_REFERENCE = re.compile(_NAME)
_STRING = re.compile(r'"((?:[^"\\]|\\.)*+)"', re.DOTALL)
_CLASS = re.compile(r"\[(\^?)((?:[^\]\\]|\\.)*+)\]", re.DOTALL)
_COUNTS = re.compile(r"\{\s*([0-9]+)\s*(?:(,)\s*([0-9]*)\s*)?\}")
_CHARACTER = r"\\x[0-9A-Fa-f]{2}|\\u[0-9A-Fa-f]{4}|\\U[0-9A-Fa-f]{8}|\\.|."
_RANGE = re.compile(f"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)
_ESCAPES = dict(zip("0abtnvfre", "\0\a\b\t\n\v\f\r\x1b", strict=True))
_REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


def is_gbnf(text: str) -> bool:
    return re.search(rf"^[^\S\n]*{ROOT}\s*::=", text, re.MULTILINE) is not None


def translate_gbnf(text: str) -> str:
    """The same language in llguidance's Lark."""
    rules = simplified(_Reader(text).rules(), ROOT)
    if rules[ROOT] == NOTHING:
        raise ValueError("no output matches it")
    return write_lark(rules, ROOT)


class _Reader:
    """A rule runs until the next one's head, so line ends are only space."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._at = 0
        self._move_to(0)

    def rules(self) -> Rules:
        rules: Rules = {}
        while self._at < len(self._text):
            head = self._take(_HEAD) or self._fail("expected an item or a rule")
            if head[1] in rules:
                raise ValueError(f"the GBNF grammar defines {head[1]} twice")
            rules[head[1]] = self._either()
        for name in (ROOT, *(name for body in rules.values() for name in references(body))):
            if name not in rules:
                raise ValueError(f"the GBNF grammar has no definition of {name}")
        return rules

    def _either(self) -> Expression:
        options = [self._concat()]
        while self._skip("|"):
            options.append(self._concat())
        return either(options)

    def _concat(self) -> Expression:
        items = []
        while (item := self._item()) is not None:
            while counts := self._counts():
                item = repeat(item, *counts)
            items.append(item)
        return concat(items)

    def _item(self) -> Expression | None:
        if self._skip("(="):  # xgrammar's hint of what follows a rule. It changes no language.
            self._rest_of_group()
            return concat([])
        if self._skip("("):
            return self._rest_of_group()
        if self._skip("."):
            return chars([], negated=True)
        if found := self._take(_STRING):
            codes = map(self._code, re.findall(_CHARACTER, found[1], re.DOTALL))
            return concat(chars([(code, code)]) for code in codes)
        if found := self._take(_CLASS):
            ranges = [(self._code(a), self._code(b or a)) for a, b in _RANGE.findall(found[2])]
            if any(low > high for low, high in ranges):
                self._fail(f"a range in {found[0]:.40} runs backwards")
            return chars(ranges, negated=bool(found[1]))
        if self._text.startswith(("<", "!<"), self._at):
            self._fail("a grammar matches text, and can't name tokens")
        if not _HEAD.match(self._text, self._at) and (found := self._take(_REFERENCE)):
            return Reference(found[0])
        return None

    def _rest_of_group(self) -> Expression:
        inner = self._either()
        return inner if self._skip(")") else self._fail("expected )")

    def _counts(self) -> tuple[int, int | None] | None:
        for sign, counts in _REPEATS.items():
            if self._skip(sign):
                return counts
        if not (found := self._take(_COUNTS)):
            return None
        first, comma, second = found.groups()
        least = int(first)
        if not comma:
            return least, least
        most = int(second) if second else None
        if most is not None and most < least:
            self._fail(f"the counts {found[0]} run backwards")
        return least, most

    def _code(self, written: str) -> int:
        if len(written) > 2:
            return int(written[2:], 16)
        if len(written) == 2 and written[1].isalnum():
            return ord(_ESCAPES.get(written[1]) or self._fail(f"unknown escape {written}"))
        return ord(written[-1])

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._text, self._at):
            self._move_to(found.end())
        return found

    def _skip(self, sign: str) -> bool:
        if is_next := self._text.startswith(sign, self._at):
            self._move_to(self._at + len(sign))
        return is_next

    def _move_to(self, position: int) -> None:
        space = _SPACE.match(self._text, position)
        assert space is not None
        self._at = space.end()

    def _fail(self, cause: str) -> NoReturn:
        line = self._text.count("\n", 0, min(self._at, len(self._text.rstrip()))) + 1
        rest = self._text[self._at : self._at + 20]
        raise ValueError(f"the GBNF grammar is malformed at line {line}, before {rest!r}: {cause}")
