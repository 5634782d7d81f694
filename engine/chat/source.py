"""Text that arrives in pieces, for parsers that are written as if they had it all.

A parser is a generator that reads from a `Source` with `yield from`. It is suspended whenever it
needs more text, so where the text was cut makes no difference to it.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Emit = Callable[[str], None]


class EndOfText(Exception):
    """The reply ended where more was needed. What was not read is still in `Source.text`."""


class Source:
    def __init__(self) -> None:
        self.text = ""  # Arrived, and not yet read.
        self.has_ended = False

    def more(self) -> Reading[None]:
        if self.has_ended:
            raise EndOfText
        yield

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        return taken

    def peek(self, pattern: re.Pattern[str]) -> Reading[re.Match[str]]:
        """Waits until the text starts with a match."""
        while not (found := pattern.match(self.text)):
            yield from self.more()
        return found

    def read(self, pattern: re.Pattern[str]) -> Reading[re.Match[str]]:
        found = yield from self.peek(pattern)
        self.take(found.end())
        return found

    def upcoming(self, texts: Sequence[str]) -> Reading[str | None]:
        """Which of `texts` comes next, if any. It stays unread."""
        while texts := [t for t in texts if self.text.startswith(t) or t.startswith(self.text)]:
            if whole := next(filter(self.text.startswith, texts), None):
                return whole
            yield from self.more()
        return None

    def skip(self, text: str) -> Reading[None]:
        """Reads as much of `text` as comes next."""
        for character in text:
            if not (yield from self.upcoming([character])):
                return
            self.take(1)

    def until(self, marker: str, emit: Emit, *, trim: bool = False) -> Reading[None]:
        """Passes on the text before `marker`, which stays unread.

        With `trim`, whitespace just before the marker is dropped.
        """
        while (start := self.text.find(marker)) < 0:
            safe = len(self.text) - _overlap(self.text, marker)
            emit(self.take(len(self.text[:safe].rstrip()) if trim else safe))
            yield from self.more()
        emit(self.take(start).rstrip() if trim else self.take(start))

    def rest(self, emit: Emit) -> Reading[None]:
        while True:
            emit(self.take(len(self.text)))
            yield from self.more()


def _overlap(text: str, marker: str) -> int:
    """How many of the last characters of `text` may be the start of `marker`."""
    start = text.find(marker[0], max(len(text) - len(marker), 0))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return len(text) - start if start >= 0 else 0
