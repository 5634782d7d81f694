"""Python's regular expressions, rewritten in the syntax that llguidance reads.

The two dialects read some patterns differently without a word (`[a&&b]`, `\\w`, `\\S`), so a
pattern goes through Python's own parser and comes out with nothing left to interpretation.
"""

import json
import re
import warnings
from collections.abc import Iterable
from re import _compiler, _parser  # type: ignore[attr-defined]
from typing import Any

# The characters that JSON can write only with \u, which outputs never use.
UNWRITABLE = re.compile(r"[\x00-\x07\x0b\x0e-\x1f\x7f]")
# Each class as (ASCII, Python's Unicode).
_CLASSES = {
    "DIGIT": ("0-9", r"\p{Nd}"),
    "SPACE": (r"\x20\t\n\r", r"\s\x1c-\x1f"),
    "WORD": ("0-9A-Za-z_", r"\p{L}\p{N}_"),
}
_UNSUPPORTED = {
    "ASSERT": "lookaround",
    "ASSERT_NOT": "lookaround",
    "FAILURE": "lookaround",
    "AT": r"a word boundary (\b)",
    "GROUPREF": "a backreference",
    "GROUPREF_EXISTS": "a conditional group",
    "ATOMIC_GROUP": "an atomic group",
    "POSSESSIVE_REPEAT": "a possessive quantifier",
}
_ANCHORS = {"AT_BEGINNING": "^", "AT_BEGINNING_STRING": "^", "AT_END": "$", "AT_END_STRING": "$"}
# Escapes, and the openings of JavaScript's named groups.
_FOREIGN = re.compile(
    r"(\\[pP](?:\{[\w =:.&-]+\}|[A-Za-z]))|\\.|\[\^?\]?|\]|\(\?<(?=\w)", re.DOTALL
)
_NEEDS_ESCAPE = r'[\x00-\x1f"\\\x7f]'
_ESCAPABLE = '\b\f\n\r\t"\\'
_STAND_INS = range(0xF0001, 0xFFFFE)  # Private-use characters.
_SURROGATES = range(0xD800, 0xE000)  # They are no characters of UTF-8 text.
_NOTHING = r"[^\s\S]"


class Regex:
    """A parsed pattern: `text` is llguidance's form, fit to stand between slashes.

    `\\d` and `\\s` (and `\\w`, `in_json`) produce ASCII only, while their negations exclude all
    that Python counts in. So an output matches under either reading. With `escaped`, it
    matches the same texts as they are written between JSON's quotes.
    """

    def __init__(self, pattern: str, *, in_json: bool = False, escaped: bool = False) -> None:
        self._escaped = escaped
        self.is_lazy = False
        self._pattern = pattern
        self._in_json = in_json
        self._properties: dict[int, str] = {}  # By the character that stands in for each.
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = _parser.parse(self._for_python(pattern))
        except (re.error, OverflowError) as error:
            raise ValueError(f"the pattern {pattern!r:.100} is malformed: {error}") from None
        body = self._body(tree, tree.state.flags)
        self.text = f"(?i:{body})" if tree.state.flags & re.IGNORECASE else body

    def _for_python(self, pattern: str) -> str:
        """Respell what `re` lacks: Unicode properties, and JavaScript's named groups."""
        spelt = pattern.lower()
        free = (code for code in _STAND_INS if chr(code) not in spelt and f"{code:x}" not in spelt)
        in_class = False

        def respell(found: re.Match[str]) -> str:
            nonlocal in_class
            if found[1]:
                self._properties[code := next(free)] = found[1]
                return chr(code)
            if found[0][0] in "[]":
                in_class = not (found[0] == "]" or (in_class and found[0][-1] == "]"))
            return "(?P<" if found[0] == "(?<" and not in_class else found[0]

        return _FOREIGN.sub(respell, pattern)

    def _body(self, items: Any, flags: int) -> str:
        return "".join(self._written(kind, value, flags) for kind, value in items)

    def _group(self, items: Any, flags: int, *, added: int = 0, removed: int = 0) -> str:
        body = self._body(items, (flags | added) & ~removed)
        return f"(?{'i' if added & re.I else '-i' if removed & re.I else ''}:{body})"

    def _written(self, kind: Any, value: Any, flags: int) -> str:
        text = self._item(str(kind), value, flags)
        if not self._escaped or str(kind) not in ("LITERAL", "NOT_LITERAL", "ANY", "IN"):
            return text
        alone = _compiler.compile(_parser.SubPattern(_parser.State(), [(kind, value)]), flags)
        # Python saw only a stand-in for a Unicode property, so it can't say what that holds.
        has_property = any(name in text for name in self._properties.values())
        members = [c for c in _ESCAPABLE if alone.match(c) and (c.isspace() or not has_property)]
        escapes = ("".join(_character(ord(c)) for c in json.dumps(m)[1:-1]) for m in members)
        plain = r"[\s\S]" if str(kind) == "ANY" else text
        return f"(?:[{plain}--{_NEEDS_ESCAPE}]{''.join(f'|(?-i:{each})' for each in escapes)})"

    def _item(self, kind: str, value: Any, flags: int) -> str:
        match kind:
            case "LITERAL" if self._in_json and UNWRITABLE.match(chr(value)):
                return _NOTHING
            case "LITERAL" if value not in self._properties:
                return _character(value)
            case "LITERAL" | "NOT_LITERAL":
                negated = kind == "NOT_LITERAL"
                return self._class([self._member("LITERAL", value, negated, flags)], negated)
            case "ANY":
                return "(?s:.)" if flags & re.DOTALL else "."
            case "IN":
                negated = str(value[0][0]) == "NEGATE"
                listed = value[1:] if negated else value
                members = (self._member(str(k), v, negated, flags) for k, v in listed)
                return self._class(members, negated)
            case "BRANCH":
                return f"(?:{'|'.join(self._group(items, flags) for items in value[1])})"
            case "SUBPATTERN":
                _, added, removed, items = value
                return self._group(items, flags, added=added, removed=removed)
            case "MAX_REPEAT" | "MIN_REPEAT":
                least, most, items = value
                self.is_lazy |= kind == "MIN_REPEAT"
                most = "" if most == _parser.MAXREPEAT else most
                return f"{self._group(items, flags)}{{{least},{most}}}"
            case "AT" if str(value) in _ANCHORS:
                return _ANCHORS[str(value)]
        feature = _UNSUPPORTED.get(kind, kind)
        raise ValueError(f"the pattern {self._pattern!r:.100} uses {feature}: it can't be enforced")

    def _class(self, members: Iterable[str], negated: bool) -> str:
        text = f"[{'^' * negated}{''.join(members)}]"
        # In a JSON string, llguidance would take an unwritable character for no character, and
        # add `"` and `\` to any class that holds all control characters, as `[^"]` does.
        return f"[{text}--{UNWRITABLE.pattern}]" if self._in_json else text

    def _member(self, kind: str, value: Any, negated: bool, flags: int) -> str:
        if kind == "LITERAL":
            return self._properties.get(value) or _character(value)
        if kind == "RANGE":
            if not self._properties.keys().isdisjoint(value):
                raise ValueError(f"the pattern {self._pattern!r:.100} has \\p in a range")
            low, high = value
            low = _SURROGATES.stop if low in _SURROGATES else low
            high = _SURROGATES.start - 1 if high in _SURROGATES else high
            return f"{_character(low)}-{_character(high)}" if low <= high else _NOTHING
        *_, sign, name = str(value).split("_")
        inverted = sign == "NOT"
        unicode_words = name == "WORD" and not (self._in_json or flags & re.ASCII)
        in_ascii, in_unicode = _CLASSES[name]
        is_excluded = negated != inverted
        members = in_unicode if is_excluded or unicode_words else in_ascii
        return f"[^{members}]" if inverted else members


def _character(code: int) -> str:
    character = chr(code)
    return character if character.isascii() and character.isalnum() else f"\\x{{{code:x}}}"


def literal(text: str) -> str:
    """`text` as a string of llguidance's Lark."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
