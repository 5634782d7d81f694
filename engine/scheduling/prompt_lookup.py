"""Guesses the next tokens by finding a sequence's last few earlier in the same sequence.

Checking a guess costs the overlap of host and device, so a sequence whose guesses fail pauses.
"""

import numpy as np

from engine.protocol.speculation import Speculation
from engine.scheduling.drafts import Drafts, count_held
from engine.scheduling.plan import Plan
from engine.scheduling.scheduler import Scheduler

MOST_RUNNING = 16  # In a larger batch, extra tokens are no longer nearly free.
LEAST_GAIN = 2  # A draft makes the device wait twice, so one that saves fewer steps is a miss.
LONGEST_PAUSE = 64
LOOK_BACK = 32768
LEAST_MATCHING = 0.25  # The share of the sequences for which the device may wait.


class PromptLookup:
    def __init__(self, scheduler: Scheduler, speculation: Speculation, max_samples: int) -> None:
        self._scheduler = scheduler
        self._slots = scheduler.slots
        self._longest = speculation.num_speculative_tokens
        self._match_lengths = speculation.match_lengths
        self._max_samples = max_samples
        self._awaited: dict[int, int] = {}  # The epoch of each slot that the device waits for.

    def awaits(self, flying: Plan) -> bool:
        """A guess needs the sequence's latest token, so the step in flight is committed first."""
        return bool(flying.drafts) or (not self._scheduler.waiting and self._is_promising())

    def plan(self, *, is_settled: bool) -> Plan | None:
        may_guess = is_settled and not self._scheduler.waiting
        return self._scheduler.plan(self._guess() if may_guess else {})

    def review(self, plan: Plan) -> None:
        """After a commit, note how far each draft held."""
        for row, held in zip(*count_held(plan, self._slots), strict=True):
            missed = held < min(LEAST_GAIN, len(plan.drafts[row]))
            self._note(int(plan.step.slots[row]), missed=missed)

    def _is_promising(self) -> bool:
        """Whether enough sequences repeat themselves to pay for waiting on the step in flight."""
        slots = self._slots
        matches = self._matches()
        enough = len(matches) >= LEAST_MATCHING * max(len(slots.sequences), 1)
        self._awaited = {slot: slots.epoch[slot] for slot in matches} if enough else {}
        return enough

    def _guess(self) -> Drafts:
        """No step may be in flight."""
        slots = self._slots
        matches = self._matches()
        while self._awaited:  # A wait that ends in no match has cost as much as a miss.
            slot, epoch = self._awaited.popitem()
            if slots.epoch[slot] == epoch and slot not in matches:
                self._note(slot, missed=True)
        # Every slot may sample in this step, and each guess adds a sample.
        spare = self._max_samples - len(slots.sequences)
        length = min(spare // max(len(matches), 1), self._longest)
        return {
            slot: np.resize(slots.tokens[slot, start : slots.known[slot]][:length], length)
            for slot, start in matches.items()
            if length > 0 and slots.known[slot] - slots.computed[slot] <= 1 + self._longest
        }

    def _note(self, slot: int, *, missed: bool) -> None:
        """Each miss in a row quadruples a sequence's pause."""
        sequence = self._slots.sequences[slot]
        sequence.pause = min(4 * sequence.pause + 2, LONGEST_PAUSE) if missed else 0
        sequence.guess_from = int(self._slots.known[slot]) + sequence.pause

    def _matches(self) -> dict[int, int]:
        """By slot, where the continuation of its latest earlier match begins."""
        slots = self._slots
        found = {}
        if len(slots.sequences) > MOST_RUNNING:
            return {}
        for slot, sequence in slots.sequences.items():
            known = int(slots.known[slot])
            if known <= max(sequence.guess_from - 1, slots.prompt_length[slot]) or sequence.guided:
                continue
            first = max(known - LOOK_BACK, 0)
            data = slots.tokens[slot, first:known].tobytes()
            width = slots.tokens.itemsize
            for length in self._match_lengths:
                at = data.rfind(data[-width * length :], 0, -width)
                if at >= 0 and at % width == 0:
                    found[slot] = first + at // width + length
                    break
        return found
