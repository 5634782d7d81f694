"""A step while it is being filled, and then with what it takes to commit its result."""

from dataclasses import dataclass

import numpy as np

from engine.protocol.steps import Admission, Step
from engine.scheduling.callers import TenantCaller
from engine.scheduling.pooling import Poolings
from engine.scheduling.prompt_scores import ScoreMoves
from engine.scheduling.sequence import Sequence, Slots


class Outline:
    """The rows so far."""

    def __init__(self, budget: int, running: np.ndarray) -> None:
        self.budget = budget  # Tokens left.
        self.running = running  # The slots that were occupied at first, most urgent first.
        self.unplanned = running  # Those of them that are still to `continue`.
        # Others may count on the pages of their rows, so these can't be preempted in this step.
        self.fixed: set[Sequence] = set()
        self.refused: list[TenantCaller] = []  # Their next sequence found no room.
        self.deferred: list[Sequence] = []  # Out of the line for this step, to await a snapshot.
        self.slots: list[np.ndarray] = []
        self.counts: list[np.ndarray] = []
        self.size = 0
        self.admissions: list[Admission] = []
        self.poolings = Poolings()

    def add(self, slots: np.ndarray, counts: np.ndarray) -> None:
        self.slots.append(slots)
        self.counts.append(counts)
        self.size += len(slots)
        self.budget -= int(counts.sum())

    def add_chunk(self, sequence: Sequence, slot: int, count: int) -> None:
        self.fixed.add(sequence)
        self.slots.append(np.array([slot]))
        self.counts.append(np.array([count]))
        self.size += 1
        self.budget -= count

    def withdraw(self, slot: int) -> int | None:
        """Leave a slot out of the step. Returns its row, if it had one."""
        self.unplanned = self.unplanned[self.unplanned != slot]
        first_row = 0
        for part, slots in enumerate(self.slots):
            for index in np.flatnonzero(slots == slot).tolist():
                self.budget += int(self.counts[part][index])
                self.size -= 1
                self.slots[part] = np.delete(slots, index)
                self.counts[part] = np.delete(self.counts[part], index)
                return first_row + index
            first_row += len(slots)
        return None


@dataclass(frozen=True, slots=True)
class Plan:
    step: Step
    epochs: np.ndarray  # [rows]
    drafts: dict[int, np.ndarray]  # By row: the guessed tokens that end it.
    score_moves: ScoreMoves
    poolings: Poolings

    def is_awaited(self, slots: Slots, positions: np.ndarray) -> np.ndarray:
        """By row, whether its sequence is still there and its next token is at `positions`."""
        rows = self.step.slots
        return (slots.epoch[rows] == self.epochs) & (slots.known[rows] == positions)


@dataclass(frozen=True, slots=True)
class Committed:
    """One new token for each of some running sequences."""

    slots: np.ndarray
    tokens: np.ndarray
    samples: np.ndarray  # Their places in `StepResult.samples`.
