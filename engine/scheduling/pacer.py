"""Chooses the length of drafts: the one that gives the most tokens a second at the present load.

It measures how often a guess holds, and how long steps take. What it has not seen for a while it
assumes to be favourable, so it tries that again.
"""

import math
from collections import defaultdict, deque
from dataclasses import dataclass, field
from statistics import median

import numpy as np

from engine.config import FULL_BATCH

HOPED_RATE = 0.6  # It weighs as much as one guess.
MEMORY = 0.99  # The share of what it knows of guesses that outlasts a step with some,
IDLE_MEMORY = 0.998  # and a step with none.
TIMES = 3  # Steps that make a measurement.
TIMES_LAST = 1024  # Steps.
LOADS_AN_OCTAVE = 2
LEAST_COST = 0.04  # Of a guess for one sequence, in plain steps.


@dataclass(slots=True)
class Timing:
    seconds: deque[float] = field(default_factory=lambda: deque(maxlen=TIMES))
    step: int = 0  # The latest's.


class DraftPacer:
    def __init__(self) -> None:
        self._steps = 0
        self._tried = 0.0  # Guesses that followed no wrong one.
        self._held = 0.0
        self._timings: dict[int, dict[int, Timing]] = defaultdict(dict)  # By load and length.

    def note_guesses(self, lengths: np.ndarray, held: np.ndarray) -> None:
        """After every step: each draft's length, and how much of it held."""
        self._steps += 1
        memory = MEMORY if lengths.any() else IDLE_MEMORY
        self._tried = memory * self._tried + int(np.minimum(held + 1, lengths).sum())
        self._held = memory * self._held + int(held.sum())

    def note_time(self, sequences: int, length: int, seconds: float) -> None:
        """Of a step that read no prompt, with the time that its drafts took."""
        timings = self._timings[_load(sequences)]
        if length not in timings or self._is_old(timings[length]):
            timings[length] = Timing()
        timings[length].seconds.append(seconds)
        timings[length].step = self._steps

    def choose(self, sequences: int, longest: int) -> int:
        rate = (self._held + HOPED_RATE) / (self._tried + 1)
        known = {
            length: median(timing.seconds)
            for length, timing in self._timings[_load(sequences)].items()
            if len(timing.seconds) == TIMES and not self._is_old(timing)
        }
        slope = LEAST_COST + sequences / (4 * FULL_BATCH)

        def speed(length: int) -> float:
            tokens = sum(rate**depth for depth in range(length + 1))
            return tokens / (known.get(length) or _least_seconds(length, known, slope))

        return max(range(longest + 1), key=speed)

    def _is_old(self, timing: Timing) -> bool:
        return self._steps - timing.step > TIMES_LAST


def _load(sequences: int) -> int:
    return round(LOADS_AN_OCTAVE * math.log2(sequences))


def _least_seconds(length: int, known: dict[int, float], slope: float) -> float:
    """A guess adds `slope` plain steps at least, and a whole one at most."""

    def bound(other: int) -> float:
        each = slope if other < length else 1
        return known[other] * (1 + each * length) / (1 + each * other)

    return max(map(bound, known), default=1 + slope * length)
