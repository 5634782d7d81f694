"""Guessed tokens in a step (speculative decoding), wherever they came from.

A row that ends in a draft samples after each of its tokens. A guess is kept only where it equals
the token that was sampled, so it never changes the output.
"""

from collections.abc import Mapping

import numpy as np

from engine.scheduling.plan import Plan
from engine.scheduling.sequence import Slots

Drafts = Mapping[int, np.ndarray]  # By slot: what may follow its committed tokens.
UNSEEN = -2  # Stands for a guess that only the device knows. No sample equals it.


def draft_lengths(drafts: Drafts, slots: np.ndarray) -> np.ndarray | int:
    return np.array([len(drafts.get(slot, ())) for slot in slots.tolist()]) if drafts else 0


def fit_drafts(drafts: Drafts, slots: np.ndarray, samples: np.ndarray) -> dict[int, np.ndarray]:
    """By row, the part of its draft that the step had room for."""
    rows = np.flatnonzero(samples > 1).tolist()
    return {row: drafts[int(slots[row])][: samples[row] - 1] for row in rows}


def count_valid(plan: Plan, sampled: np.ndarray, first_samples: np.ndarray) -> np.ndarray:
    """For each row, how many of its samples count: the first, and those after a right guess."""
    valid = plan.step.samples.copy()
    for row, draft in plan.drafts.items():
        is_right = draft == sampled[first_samples[row] :][: len(draft)]
        valid[row] = 1 + is_right.cumprod().sum()
    return valid


def count_held(plan: Plan, slots: Slots) -> tuple[np.ndarray, np.ndarray]:
    """After a commit: the rows with a draft whose sequences go on, and how much of each held."""
    step = plan.step
    rows = np.flatnonzero((step.samples > 1) & (slots.epoch[step.slots] == plan.epochs))
    return rows, slots.known[step.slots[rows]] - step.first_sampled[rows] - 1


def drop_wrong_guesses(plan: Plan, slots: Slots) -> None:
    """After a commit. What was computed for them will be overwritten.

    A recurrent state has taken in no guess, so the next step computes the right ones again.
    """
    step = plan.step
    for row, draft in plan.drafts.items():
        slot = step.slots[row]
        if slots.epoch[slot] == plan.epochs[row]:
            slots.rewind(slot)
            if step.states is not None:
                slots.computed[slot] = step.starts[row] + step.counts[row] - len(draft)
