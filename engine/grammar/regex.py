"""Python's regular expressions, rewritten in the syntax that llguidance reads.

The two dialects read some patterns differently without a word (`[a&&b]`, `\\w`, `\\S`), so a
pattern goes through Python's own parser and comes out with nothing left to interpretation.
"""

import json
import re
import warnings
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from llguidance import regex_to_lark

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


class Regex:
    """A parsed pattern: `text` is llguidance's form, fit to stand between slashes.

    `\\d` and `\\s` (and `\\w`, with `ascii_words`) produce ASCII only, while their negations
    exclude all that Python counts in. So an output matches under either reading.
    """

    def __init__(self, pattern: str, *, ascii_words: bool = False) -> None:
        self.is_lazy = False
        self._pattern, self._ascii_words = pattern, ascii_words
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = _parser.parse(pattern)
        except (re.error, OverflowError) as error:
            # Unicode properties and JavaScript's named groups, which llguidance knows and `re` not.
            if not re.search(r"\\[pP]|\(\?<\w", pattern):
                raise ValueError(f"the pattern {pattern!r:.100} is malformed: {error}") from None
            self.text = regex_to_lark(pattern, "dw" if ascii_words else "d")
        else:
            self.text = self._group(tree, tree.state.flags, 0, 0, bare=True)

    def _group(self, items: Any, flags: int, added: int, removed: int, bare: bool = False) -> str:
        flags = (flags | added) & ~removed
        body = "".join(self._item(str(kind), value, flags) for kind, value in items)
        if bare:
            return f"(?i:{body})" if flags & re.IGNORECASE else body
        return f"(?{'i' if added & re.I else '-i' if removed & re.I else ''}:{body})"

    def _item(self, kind: str, value: Any, flags: int) -> str:
        match kind:
            case "LITERAL":
                return _character(value)
            case "NOT_LITERAL":
                return f"[^{_character(value)}]"
            case "ANY":
                return "(?s:.)" if flags & re.DOTALL else "."
            case "IN":
                negated = str(value[0][0]) == "NEGATE"
                members = (self._member(str(k), v, negated, flags) for k, v in value[negated:])
                return f"[{'^' * negated}{''.join(members)}]"
            case "BRANCH":
                return f"(?:{'|'.join(self._group(items, flags, 0, 0) for items in value[1])})"
            case "SUBPATTERN":
                return self._group(value[3], flags, value[1], value[2])
            case "MAX_REPEAT" | "MIN_REPEAT":
                least, most, items = value
                self.is_lazy |= kind == "MIN_REPEAT"
                most = "" if most == _parser.MAXREPEAT else most
                return f"{self._group(items, flags, 0, 0)}{{{least},{most}}}"
            case "AT" if str(value) in _ANCHORS:
                return _ANCHORS[str(value)]
        feature = _UNSUPPORTED.get(kind, kind)
        raise ValueError(f"the pattern {self._pattern!r:.100} uses {feature}: it can't be enforced")

    def _member(self, kind: str, value: Any, negated: bool, flags: int) -> str:
        if kind == "LITERAL":
            return _character(value)
        if kind == "RANGE":
            # Surrogates are no characters of UTF-8 text.
            low, high = value
            low, high = (0xE000 if low >> 11 == 27 else low), (0xD7FF if high >> 11 == 27 else high)
            return f"{_character(low)}-{_character(high)}" if low <= high else r"[^\s\S]"
        *_, sign, name = str(value).split("_")
        inverted = sign == "NOT"
        unicode_words = name == "WORD" and not (self._ascii_words or flags & re.ASCII)
        members = _CLASSES[name][negated != inverted or unicode_words]
        return f"[^{members}]" if inverted else members


def _character(code: int) -> str:
    return chr(code) if code < 128 and chr(code).isalnum() else f"\\x{{{code:x}}}"


def literal(text: str) -> str:
    """`text` as a string of llguidance's Lark."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
