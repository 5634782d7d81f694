"""The sequences of one call that wait for a slot, most urgent first."""

import heapq

from engine.scheduling.sequence import Sequence


class Queue:
    """A removed sequence stays in the heap until it surfaces, so many aborts stay cheap."""

    def __init__(self) -> None:
        self._heap: list[Sequence] = []
        self._members: set[Sequence] = set()

    def __len__(self) -> int:
        return len(self._members)

    @property
    def first(self) -> Sequence:
        return self._heap[0]

    def add(self, sequence: Sequence) -> None:
        heapq.heappush(self._heap, sequence)
        self._members.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        self._members.remove(sequence)
        if len(self._heap) > 2 * len(self._members):
            self._heap = sorted(self._members)
        while self._heap and self._heap[0] not in self._members:
            heapq.heappop(self._heap)
