"""Writes llguidance's Lark for text that has control tokens in it."""

import re
from collections.abc import Mapping

from engine.grammar.regex import literal

ANYTHING = "/(?s:.*)/"
_SLOT = re.compile(r"(\$name|\$id|\$key|\$value)")


class LarkBuilder:
    """Collects definitions. Each method returns an expression for what it describes."""

    def __init__(self, control_ids: Mapping[str, int]) -> None:
        self.lines: list[str] = []
        self._ids = control_ids
        longest_first = sorted(control_ids, key=len, reverse=True)
        self._controls = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._terminals: dict[str, str] = {}  # By definition.

    def terminal(self, definition: str) -> str:
        if definition not in self._terminals:
            self._terminals[definition] = f"L{len(self._terminals)}"
            self.lines.append(f"{self._terminals[definition]}: {definition}")
        return self._terminals[definition]

    def has_control(self, text: str) -> bool:
        return self._controls.search(text) is not None

    def text(self, text: str, **slots: str) -> str:
        """Each marker as its control token, if there is one, and each stretch between as a lexeme.

        `slots` are the terminals for `$name` and its like.
        """
        items = []
        for place, piece in enumerate(self._controls.split(text)):
            if place % 2:
                items.append(f"<[{self._ids[piece]}]>")
            elif piece:
                parts = [part for part in _SLOT.split(piece) if part]
                written = [slots[p[1:]] if _SLOT.fullmatch(p) else literal(p) for p in parts]
                items.append(written[0] if len(parts) == 1 else self.terminal(" ".join(written)))
        return " ".join(items) or '""'

    def any_of(self, texts: tuple[str, ...], **slots: str) -> str:
        return f"({' | '.join(self.text(text, **slots) for text in texts)})"


def without(marker: str) -> str:
    """Any text that doesn't hold `marker`, whose first character must occur in it only once.

    It is spelt without `~`, which beside a bound on length would exhaust llguidance's lexer.
    """
    first, *rest = (f"\\x{{{ord(character):x}}}" for character in marker)
    other = f"[^{first}]*"
    tail = f"(?:[^{first}{rest[-1]}]{other})?"  # What may follow `first`, up to the next one.
    for character in reversed(rest[:-1]):
        tail = f"(?:[^{first}{character}]{other}|{character}{tail})?"
    return f"/{other}(?:{first}{tail})*/"
