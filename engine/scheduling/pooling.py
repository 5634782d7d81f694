"""Adds up a prompt's hidden states across its steps, for embeddings and scores of pairs."""

from dataclasses import dataclass, field, replace

import numpy as np

from engine.protocol.steps import PromptPooling
from engine.scheduling.sequence import Sequence


@dataclass(frozen=True, slots=True)
class Poolings:
    """One step's. A preempted sequence keeps what they add, and doesn't ask for it again."""

    asked: list[PromptPooling] = field(default_factory=list)
    sums: list[list[np.ndarray]] = field(default_factory=list)  # Each one's `Sequence.pooled`.

    def ask(self, sequence: Sequence, row: int, end: int) -> None:
        """Have a step's row, which computes up to `end`, add what is still missing."""
        pooling = sequence.request.pooling
        if pooling is not None and (start := first_unpooled(sequence)) < end:
            self.asked.append(PromptPooling(row, start, end - start, pooling.by_position))
            self.sums.append(sequence.pooled)
            sequence.pooled_to = end

    def withdraw(self, row: int) -> None:
        """A row that adds nothing has left the step, so later ones move up."""
        self.asked[:] = [replace(p, row=p.row - 1) if p.row > row else p for p in self.asked]

    def finish(self, computed: list[np.ndarray]) -> None:
        for parts, part in zip(self.sums, computed, strict=True):
            parts[:] = [sum(parts, part)]


def first_unpooled(sequence: Sequence) -> int:
    """The cache keeps no hidden states, so a hit must end here at the latest."""
    pooling = sequence.request.pooling
    return len(sequence.tokens) if pooling is None else max(pooling.start, sequence.pooled_to)
