"""Plans the steps of an engine whose workers draft: who gets a draft, and how long it is."""

import time
from dataclasses import replace

import numpy as np

from engine.protocol.speculation import Speculation
from engine.protocol.steps import Drafting, Step
from engine.scheduling.drafts import UNSEEN, Drafts, count_held
from engine.scheduling.pacer import DraftPacer
from engine.scheduling.plan import Plan
from engine.scheduling.scheduler import Scheduler


class Speculator:
    def __init__(
        self, scheduler: Scheduler, speculation: Speculation, max_guesses: int, max_length: int
    ) -> None:
        self._scheduler = scheduler
        self._slots = scheduler.slots
        self._longest = speculation.num_speculative_tokens
        self._speculation = speculation
        self._max_guesses = max_guesses
        self._max_length = max_length
        self._pacer = DraftPacer()
        self._drafted: dict[int, int] = {}  # The epoch of each slot with a draft on the device.
        self._drafted_length = 0
        self._committed_at = 0.0

    def awaits(self, flying: Plan) -> bool:
        """Whether the next step can be planned only once that one is committed."""
        return bool(flying.drafts or flying.step.drafting)

    def plan(self, *, is_settled: bool) -> Plan | None:
        """`is_settled` says that no step is in flight, as `awaits` ensures after any drafts."""
        drafts = self._take_drafts() if is_settled else {}
        length = self._choose_length()
        if length:
            self._reserve_pages(length + (self._drafted_length if drafts else 0))
        plan = self._scheduler.plan(drafts)
        if plan and length and len(rows := self._rows_to_draft(plan.step, length)):
            return replace(plan, step=replace(plan.step, drafting=Drafting(rows, length)))
        return plan

    def review(self, plan: Plan) -> None:
        """After a commit."""
        step = plan.step
        before, self._committed_at = self._committed_at, time.perf_counter()
        if drafting := step.drafting:
            pairs = step.slots[drafting.rows].tolist(), plan.epochs[drafting.rows].tolist()
            self._drafted = dict(zip(*pairs, strict=True))
            self._drafted_length = drafting.length
        rows, held = count_held(plan, self._slots)
        self._pacer.note_guesses(step.samples[rows] - 1, held)
        reads_no_prompt = not step.admissions and step.counts.max() <= 2 * self._longest + 1
        if reads_no_prompt and step.samples.all():
            length = int(step.samples.max()) - 1
            self._pacer.note_time(len(step.slots), length, self._committed_at - before)

    def _take_drafts(self) -> Drafts:
        """Those that the last step left on the device, for sequences that went on as it sampled."""
        drafted, self._drafted = self._drafted, {}
        unseen = np.full(self._drafted_length, UNSEEN)
        return {slot: unseen for slot, epoch in drafted.items() if self._slots.epoch[slot] == epoch}

    def _choose_length(self) -> int:
        sequences = max(len(self._slots.sequences), 1)
        longest = min(self._longest, self._max_guesses // sequences)
        if (fixed := self._speculation.fixed_length(sequences)) is not None:
            return min(fixed, longest)
        return self._pacer.choose(sequences, longest) if longest else 0

    def _reserve_pages(self, beyond: int) -> None:
        """The drafter writes past the step's end. Nobody is preempted for that."""
        slots = self._slots
        cache = self._scheduler.cache
        running = slots.order
        ends = np.minimum(slots.length[running] + beyond, self._max_length)
        is_decoding = slots.length[running] > slots.prompt_length[running]
        is_near = slots.length[running] - slots.computed[running] <= self._longest + 1
        lacking = is_decoding & is_near & (ends > cache.capacity[running])
        for slot, end in zip(running[lacking].tolist(), ends[lacking].tolist(), strict=True):
            cache.grow(slot, end)

    def _rows_to_draft(self, step: Step, length: int) -> np.ndarray:
        slots = self._slots
        ends = step.starts + step.counts
        room = np.minimum(self._scheduler.cache.capacity[step.slots], self._max_length)
        goes_on = step.first_sampled + 1 < slots.longest[step.slots]
        is_fit = (step.samples > 0) & goes_on & (ends + length <= room)
        for row in np.flatnonzero(step.guided).tolist():  # Theirs must see each token once.
            is_fit[row] &= not slots.sequences[step.slots[row]].request.params.logits_processors
        return np.flatnonzero(is_fit)[: self._max_guesses // length]
