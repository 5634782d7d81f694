"""The sequences that wait for a slot, most urgent first."""

import heapq
from collections.abc import Iterator

from engine.scheduling.sequence import Sequence


class Queue:
    """A removed sequence stays in the heap until it surfaces, so many aborts stay cheap."""

    def __init__(self) -> None:
        self.tokens = 0
        self._heap: list[Sequence] = []
        self._members: set[Sequence] = set()

    def __len__(self) -> int:
        return len(self._members)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._members)

    @property
    def first(self) -> Sequence:
        return self._heap[0]

    def add(self, sequence: Sequence) -> None:
        heapq.heappush(self._heap, sequence)
        self._members.add(sequence)
        self.tokens += len(sequence.tokens)

    def remove(self, sequence: Sequence) -> None:
        """Only the first may be added again later."""
        self._members.remove(sequence)
        self.tokens -= len(sequence.tokens)
        if len(self._heap) > 2 * len(self._members):
            self._heap = sorted(self._members)
        while self._heap and self._heap[0] not in self._members:
            heapq.heappop(self._heap)
