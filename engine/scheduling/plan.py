"""A step, with what the scheduler must remember in order to commit its result."""

from dataclasses import dataclass

import numpy as np

from engine.protocol.steps import Step


@dataclass(frozen=True, slots=True)
class Plan:
    step: Step
    epochs: np.ndarray  # [rows]
    drafts: dict[int, np.ndarray]  # By row: the guessed tokens that end it.
    # Where prompt scores go. These are filled even when their sequence has gone, since cached
    # pages refer to the same rows.
    score_rows: list[np.ndarray]  # One for each of `step.scorings`.
    score_copies: list[tuple[np.ndarray, np.ndarray]]  # (to, from), in order.


@dataclass(frozen=True, slots=True)
class Committed:
    """One new token for each of some running sequences."""

    slots: np.ndarray
    tokens: np.ndarray
    samples: np.ndarray  # Their rows of `StepResult.samples`.
