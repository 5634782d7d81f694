"""How much work one engine's queue takes before it answers 429."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from engine.api.errors import ApiError
from engine.api.limits import MAX_HELD_BYTES, MAX_HELD_SEQUENCES


class Capacity:
    """Counts requests, and also their sizes: a queue of the largest would exhaust memory."""

    def __init__(self, requests: int) -> None:
        self._most = {
            "requests": requests,
            "bytes": MAX_HELD_BYTES,
            "sequences": MAX_HELD_SEQUENCES,
        }
        self._held: Counter[str] = Counter()

    @contextmanager
    def holding(self, **amounts: int) -> Iterator[None]:
        for what, amount in amounts.items():
            if self._held[what] + amount > self._most[what]:
                message = f"the queue is full, at {self._most[what]:,} {what}; try again shortly"
                raise ApiError(429, message, code="queue_full")
        self._held.update(amounts)
        try:
            yield
        finally:
            self._held.subtract(amounts)
