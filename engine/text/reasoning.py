"""A streaming reader for the thinking that a model writes between `<think>` tags."""

from enum import Enum

THINK = "<think>"
END_THINK = "</think>"
GAP = "\n\n"  # Between the closing tag and the answer; it belongs to neither.


class Thinking(Enum):
    """Whether a reply starts with thinking."""

    NEVER = "never"
    MAYBE = "maybe"  # If its first text is the opening tag.
    OPENED = "opened"  # The prompt ends with the opening tag.


class ReasoningReader:
    """Splits a stream of text into thinking and answer."""

    def __init__(self, thinking: Thinking) -> None:
        self._thinking = thinking
        self._held = ""
        self._gap = ""  # What of the gap may still come.

    def push(self, text: str, last: bool) -> tuple[str, str]:
        """The thinking and the answer that `text` completes."""
        text = self._held + text
        self._held = thought = ""
        if self._thinking is Thinking.MAYBE:
            if text.startswith(THINK):
                text = text[len(THINK) :]
                self._thinking = Thinking.OPENED
            elif THINK.startswith(text) and not last:
                self._held = text
                text = ""
            else:
                self._thinking = Thinking.NEVER
        if self._thinking is Thinking.OPENED:
            thought, closed, text = text.partition(END_THINK)
            if closed:
                self._thinking = Thinking.NEVER
                self._gap = GAP
            elif not last:
                safe = len(thought) - partial_marker(thought, END_THINK)
                thought, self._held = thought[:safe], thought[safe:]
        while self._gap and text:
            matches = text[0] == self._gap[0]
            text, self._gap = (text[1:], self._gap[1:]) if matches else (text, "")
        return thought, text


def partial_marker(text: str, marker: str) -> int:
    """How many of the last characters of `text` may be the start of `marker`."""
    start = text.rfind(marker[0], -len(marker))  # No marker repeats its first character.
    return len(text) - start if start >= 0 and marker.startswith(text[start:]) else 0
