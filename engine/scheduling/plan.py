"""A step while it is being filled, and then with what it takes to commit its result."""

from dataclasses import dataclass

import numpy as np

from engine.protocol.steps import Admission, Step
from engine.scheduling.prompt_scores import ScoreMoves
from engine.scheduling.sequence import Slots


class Outline:
    """The rows so far. Only a sequence that is still `unplanned` may be preempted."""

    def __init__(self, budget: int, running: np.ndarray) -> None:
        self.budget = budget  # Tokens left.
        self.unplanned = running  # Slots, most urgent first.
        self.slots: list[np.ndarray] = []
        self.counts: list[np.ndarray] = []
        self.size = 0
        self.admissions: list[Admission] = []

    def add(self, slots: np.ndarray, counts: np.ndarray) -> None:
        self.slots.append(slots)
        self.counts.append(counts)
        self.size += len(slots)
        self.budget -= int(counts.sum())

    def drop_least_urgent(self) -> int:
        slot = int(self.unplanned[-1])
        self.unplanned = self.unplanned[:-1]
        return slot


@dataclass(frozen=True, slots=True)
class Plan:
    step: Step
    epochs: np.ndarray  # [rows]
    drafts: dict[int, np.ndarray]  # By row: the guessed tokens that end it.
    score_moves: ScoreMoves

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
