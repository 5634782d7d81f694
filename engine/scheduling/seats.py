"""Lets no more LoRA adapters run at once than the device has seats for.

A sequence whose adapter has no seat steps out of the line, so that others pass it. For each adapter
that waits so, one that sits is *closed*: it finishes what it had been sent, up to a batch, and then
gives its seat up. So nobody waits for ever, and a seat doesn't change hands for every request.
"""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from engine.protocol.adapters import NO_ADAPTER
from engine.scheduling.line import Line
from engine.scheduling.sequence import Sequence, Slots


@dataclass(eq=False, slots=True)
class Party:
    """The unfinished sequences of one adapter."""

    size: int = 0
    running: set[Sequence] = field(default_factory=set)
    aside: dict[Sequence, None] = field(default_factory=dict)  # Out of the line.
    called: set[Sequence] = field(default_factory=set)  # A seat is kept until one of them starts.
    priorities: Counter[int] = field(default_factory=Counter)  # Of all of them.
    since: int = 0  # The latest arrival when it got its seat, or began to wait for one.
    passed: int = 0  # Sequences that it has started while it was closed.

    @property
    def priority(self) -> int:
        return min(self.priorities)


class Seating:
    def __init__(self, count: int, line: Line, slots: Slots) -> None:
        self.parties: dict[int, Party] = {}  # By the adapter's number.
        self._count = count
        self._line = line
        self._batch = len(slots.vacant)
        self._seated: dict[Party, None] = {}  # Both with the earliest first.
        self._waiting: dict[Party, None] = {}
        self._by_slot = np.full(len(slots.vacant), NO_ADAPTER)
        self._latest_arrival = 0

    def adapters_of(self, slots: np.ndarray) -> np.ndarray | None:
        """The numbers for a step's rows, unless it has only the base model."""
        if not self._seated:
            return None
        numbers = self._by_slot[slots]
        return numbers if (numbers != NO_ADAPTER).any() else None

    def join(self, sequence: Sequence) -> None:
        self._latest_arrival = sequence.urgency.arrival
        if (number := sequence.request.adapter_number) != NO_ADAPTER:
            party = self.parties.get(number) or self.parties.setdefault(number, Party())
            party.size += 1
            party.priorities[sequence.request.priority] += 1

    def leave(self, sequence: Sequence) -> None:
        """It has ended, and is neither in a slot nor in the line."""
        if (party := self._party_of(sequence)) is None:
            return
        party.size -= 1
        party.priorities -= Counter([sequence.request.priority])
        party.aside.pop(sequence, None)
        party.called.discard(sequence)
        if not party.size:
            del self.parties[sequence.request.adapter_number]

    def admits(self, sequence: Sequence) -> bool:
        """Whether one that is next in line may start. If not, it is set aside until it may."""
        if (party := self._party_of(sequence)) is None:
            return True
        if party in self._seated:
            if not self._is_closed_to(party, sequence):
                return True
        elif len(self._seated) < self._count and not self._waiting:
            return True
        elif party not in self._waiting:
            self._wait(party)
        party.aside[sequence] = None
        self._line.set_aside(sequence)
        return False

    def enter(self, sequence: Sequence, slot: int) -> None:
        self._by_slot[slot] = sequence.request.adapter_number
        if (party := self._party_of(sequence)) is None:
            return
        if party not in self._seated:
            self._seat(party)
        party.passed += self._successor(party) is not None
        party.called.clear()
        party.running.add(sequence)

    def release(self, sequence: Sequence) -> None:
        if party := self._party_of(sequence):
            party.running.remove(sequence)

    def outranked(self) -> list[Sequence]:
        """Running sequences that must make way for a more urgent one's adapter."""
        pairs = [
            (sitter, waiter) for sitter, waiter in self._pairs() if sitter.size and waiter.size
        ]
        losers = [sitter for sitter, waiter in pairs if waiter.priority < sitter.priority]
        for party in losers:
            party.called.clear()
        return sorted(sequence for party in losers for sequence in party.running)

    def review(self) -> None:
        """Before a step is planned, hand the idle seats to those that wait."""
        idle = [party for party in self._seated if not (party.running or party.called)]
        gone = [party for party in self._waiting if not party.aside]
        if not (idle or gone):
            return
        for party in gone:
            del self._waiting[party]
        for party in idle:
            del self._seated[party]
            if party.aside:
                self._wait(party)
        for party in self._by_urgency()[: self._count - len(self._seated)]:
            del self._waiting[party]
            self._seat(party)
            party.called.update(party.aside)
        for party in self._seated:  # It may be open again.
            self._bring_back(party)

    def start_over(self) -> None:
        """Keep no seat for anyone, and put all back in line."""
        self._waiting.clear()
        for party in self.parties.values():
            party.called.clear()
            self._bring_back(party)

    def _party_of(self, sequence: Sequence) -> Party | None:
        return self.parties.get(sequence.request.adapter_number)

    def _seat(self, party: Party) -> None:
        self._seated[party] = None
        party.since = self._latest_arrival
        party.passed = 0

    def _wait(self, party: Party) -> None:
        self._waiting[party] = None
        party.since = self._latest_arrival

    def _bring_back(self, party: Party) -> None:
        for sequence in party.aside:
            self._line.bring_back(sequence)
        party.aside.clear()

    def _by_urgency(self) -> list[Party]:
        return sorted((party for party in self._waiting if party.size), key=lambda p: p.priority)

    def _pairs(self) -> list[tuple[Party, Party]]:
        """The least urgent that has sat longest makes way for the most urgent that waits."""
        if not self._waiting:
            return []
        sitters = sorted((party for party in self._seated if party.size), key=lambda p: -p.priority)
        return list(zip(sitters, self._by_urgency(), strict=False))

    def _successor(self, party: Party) -> Party | None:
        return next((waiter for sitter, waiter in self._pairs() if sitter is party), None)

    def _is_closed_to(self, party: Party, sequence: Sequence) -> bool:
        waiter = self._successor(party)
        if waiter is None or party.called or sequence.request.priority < waiter.priority:
            return False
        is_late = sequence.urgency.arrival > max(party.since, waiter.since)
        return is_late or party.passed >= self._batch or sequence.request.priority > waiter.priority
