"""Counts the tokens of a reply's thinking, and says when its budget is spent."""

from engine.protocol.messages import ThoughtBudget


class ThoughtMeter:
    """It reads text, since a model may spell a marker out."""

    def __init__(self, budget: ThoughtBudget) -> None:
        self._left = budget.tokens
        self._openings = [opening.encode() for opening in budget.openings]
        self._closing = budget.closing.encode()
        self._is_thinking = not budget.openings
        self._seen = b""  # All before the thinking, and then only the end of it.

    @property
    def is_spent(self) -> bool:
        return self._is_thinking and self._left <= 0

    def add(self, token: bytes) -> None:
        if self._is_thinking:
            self._left -= 1
            self._seen = self._seen[-len(self._closing) :] + token
            self._is_thinking = self._closing not in self._seen
        elif self._openings:
            self._seen += token
            self._is_thinking = any(map(self._seen.startswith, self._openings))
            possible = [each for each in self._openings if each.startswith(self._seen)]
            self._openings = [] if self._is_thinking else possible
