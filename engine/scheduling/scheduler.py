"""Decides what each step computes.

There is no prefill or decode phase. A sequence has a length and a count of computed positions, and
a step spends its token budget on the difference. Chunking, cache hits, preemption, forced tokens
and the LongRoPE recompute are all that one rule. A step is planned while the one before it still
runs, so a length may count a token whose value only the workers know.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from engine.protocol.messages import SCORE, Request
from engine.protocol.steps import Admission, PromptScoring, Step, StepResult
from engine.scheduling.pages import PagePool
from engine.scheduling.plan import Committed, Plan
from engine.scheduling.prefixes import Prefixes
from engine.scheduling.queue import Queue
from engine.scheduling.sequence import Sequence, Slots

NEVER = 2**62


class Scheduler:
    def __init__(
        self,
        *,
        pages: int,
        page_size: int,
        slots: int,
        max_length: int,
        token_budget: int,
        prefix_caching: bool = True,
        long_rope_after: int | None = None,
    ) -> None:
        self.pool = PagePool(pages)
        self.slots = Slots(slots, max_length)
        self.waiting = Queue()
        self.preemptions = 0
        self._prefixes = Prefixes(self.pool, page_size, prefix_caching)
        self._page_size = page_size
        self._token_budget = token_budget
        self._long_rope_after = long_rope_after or NEVER
        self._arrivals = 0
        self._new_tokens: dict[int, list[tuple[int, int, int]]] = {}  # By slot, for the next step.

    @property
    def busy(self) -> bool:
        return bool(self.slots.sequences or self.waiting)

    def add(self, request: Request) -> list[Sequence]:
        """Queue a request that fits the pool, as one sequence for each choice."""
        self._arrivals += 1
        prompt = np.array(request.prompt, np.int32)
        hashes: dict[bool, list[bytes]] = {}
        sequences = [
            Sequence(request, choice, (request.priority, self._arrivals, choice), prompt, hashes)
            for choice in range(request.params.n)
        ]
        if (k := request.params.prompt_logprobs) is not None:
            sequences[0].prompt_scores = np.zeros((len(prompt), 1 + k), SCORE)
        for sequence in sequences:
            self.waiting.add(sequence)
        return sequences

    def remove(self, sequence: Sequence) -> None:
        """End a sequence, whether it runs or waits."""
        if sequence.slot is None:
            self.waiting.remove(sequence)
        else:
            self._release(sequence.slot)

    def append(self, sequence: Sequence, tokens: list[int]) -> None:
        """Commit tokens that were not sampled. A sample under way for the first is dropped."""
        slots, slot = self.slots, sequence.slot
        if slot is None:
            sequence.tokens = np.concatenate([sequence.tokens, np.array(tokens, np.int32)])
            self.waiting.tokens += len(tokens)
            return
        start = int(slots.known[slot])
        slots.known[slot] = slots.length[slot] = start + len(tokens)
        self._write(slot, start, tokens)

    def restart(self) -> None:
        """The workers lost their state: queue every sequence again, with nothing cached."""
        for slot in list(self.slots.sequences):
            self._requeue(slot)
        for sequence in self.waiting:
            sequence.scored = 1
        self.pool.forget()

    def plan(self, drafts: Mapping[int, np.ndarray] | None = None) -> Plan | None:
        """The next step. `drafts` guesses, by slot, what follows the committed tokens."""
        slots = self.slots
        self._make_way()
        guesses = np.zeros_like(slots.length)
        for slot, draft in (drafts or {}).items():
            guesses[slot] = len(draft)
        preemptions = self.preemptions
        rows, counts, new_pages = self._continue(guesses)
        admissions: list[Admission] = []
        scorings: list[PromptScoring] = []
        score_rows: list[np.ndarray] = []
        score_copies: list[tuple[np.ndarray, np.ndarray]] = []

        def cover_prompt(row: int, slot: int, count: int) -> None:
            if scoring := self._cover_prompt(row, slot, count):
                scorings.append(scoring[0])
                score_rows.append(scoring[1])

        for row in np.flatnonzero(slots.computed[rows] < slots.prompt_length[rows]).tolist():
            cover_prompt(row, int(rows[row]), int(counts[row]))
        budget = self._token_budget - int(counts.sum())
        # Drafts may have taken the samples of vacant slots, and a preemption leaves no room.
        admitting = not drafts and self.preemptions == preemptions
        while admitting and budget and self.waiting and slots.vacant:
            if (admission := self._admit(score_copies)) is None:
                break
            slot = admission.slot
            count = min(budget, int(slots.length[slot] - slots.computed[slot]))
            cover_prompt(len(rows), slot, count)
            rows, counts, budget = np.append(rows, slot), np.append(counts, count), budget - count
            admissions.append(admission)
        if not len(rows):
            return None

        starts = slots.computed[rows]
        slots.computed[rows] += counts
        samples = np.maximum(starts + counts - slots.length[rows] + 1, 0)
        row_drafts = {}
        for row in np.flatnonzero(samples > 1).tolist():
            assert drafts is not None
            slot = int(rows[row])
            row_drafts[row] = drafts[slot][: samples[row] - 1]
            self._write(slot, int(slots.length[slot]), row_drafts[row].tolist())
        slots.length[rows] += samples
        new_tokens = [write for writes in self._new_tokens.values() for write in writes]
        self._new_tokens.clear()
        guided = slots.guided[rows] & (samples > 0)
        step = Step(
            rows, starts, counts, samples, guided, admissions, new_pages, new_tokens, scorings
        )
        return Plan(step, slots.epoch[rows], row_drafts, score_rows, score_copies)

    def commit(self, plan: Plan, result: StepResult) -> Iterator[Committed]:
        """Take in a result, a token for each sequence at a time; the caller may end any between."""
        slots, step = self.slots, plan.step
        for rows, scores in zip(plan.score_rows, result.prompt_scores, strict=True):
            rows[:] = scores
        for rows, scores in plan.score_copies:
            rows[:] = scores
        sampled = result.samples["token"][:, 0]
        first_sample = np.cumsum(step.samples) - step.samples
        first_position = step.starts + step.counts - step.samples + 1
        rows = np.flatnonzero(step.samples)
        for offset in range(int(step.samples.max())):
            slot, position = step.slots[rows], first_position[rows] + offset
            rows = rows[(slots.epoch[slot] == plan.epochs[rows]) & (slots.known[slot] == position)]
            slot, index = step.slots[rows], first_sample[rows] + offset
            slots.tokens[slot, slots.known[slot]] = sampled[index]
            slots.known[slot] += 1
            yield Committed(slot, sampled[index], index)
            # A later sample counts only if the guess that it followed was the token just drawn.
            rows = np.array(
                [
                    row
                    for row in (rows.tolist() if plan.drafts else ())
                    if offset < len(plan.drafts.get(row, ()))
                    and plan.drafts[row][offset] == sampled[first_sample[row] + offset]
                ],
                np.int64,
            )
        for row in plan.drafts:
            if slots.epoch[slot := step.slots[row]] == plan.epochs[row]:
                slots.length[slot] = slots.known[slot]
                slots.computed[slot] = slots.known[slot] - 1

    def _make_way(self) -> None:
        """Requeue sequences that outgrew their RoPE regime, and one that blocks a more urgent."""
        slots = self.slots
        if self._long_rope_after != NEVER:
            order = slots.order
            for slot in order[slots.known[order] > slots.regime_end[order]].tolist():
                self._requeue(slot)
        if self.waiting and slots.sequences:
            first, last = self.waiting.first, int(slots.order[-1])
            blocked = not slots.vacant or self.pool.free < self._pages_for(len(first.tokens))
            if blocked and first.request.priority < slots.sequences[last].request.priority:
                self._preempt(last)

    def _continue(
        self, guesses: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, list[tuple[int, int, int]]]:
        """Share the budget among running sequences and give them pages, preempting if need be."""
        slots, order = self.slots, self.slots.order
        length = slots.length[order]
        # The longest it may be when it samples: past that, it has ended or changes its regime.
        longest = np.minimum(slots.limit[order] - 1, slots.regime_end[order])
        wanted = np.minimum(length + guesses[order], longest) - slots.computed[order]
        wanted[length > longest] = 0
        counts = np.minimum(wanted, self._token_budget - (np.cumsum(wanted) - wanted))
        ends = slots.computed[order] + counts
        alive, new_pages = len(order), []
        for row in np.flatnonzero((counts > 0) & (ends > slots.capacity[order])).tolist():
            if row >= alive:
                break
            slot = int(order[row])
            pages = slots.sequences[slot].pages
            missing = self._pages_for(int(ends[row])) - len(pages)
            while row < alive and (fresh := self.pool.acquire([], missing)) is None:
                alive -= 1
                self._preempt(int(order[alive]))
            if fresh is not None:
                new_pages += [(slot, len(pages) + i, page) for i, page in enumerate(fresh)]
                pages += fresh
                slots.capacity[slot] = len(pages) * self._page_size
        running = np.flatnonzero(counts[:alive] > 0)
        return order[running], counts[running], new_pages

    def _admit(self, score_copies: list[tuple[np.ndarray, np.ndarray]]) -> Admission | None:
        """Give the first waiting sequence a slot, and pages for all its tokens."""
        sequence = self.waiting.first
        length, request = len(sequence.tokens), sequence.request
        long_rope = length > self._long_rope_after
        hit = self._prefixes.lookup(sequence, long_rope)
        pages = self.pool.acquire(hit.pages, self._pages_for(length) - len(hit.pages))
        if pages is None:
            return None
        self.waiting.remove(sequence)
        score_copies += hit.scores
        sequence.pages, sequence.published, sequence.scored = pages, len(hit.pages), hit.scored
        computed = len(hit.pages) * self._page_size
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(computed, sequence.prompt_length)
        regime_end = NEVER if long_rope else self._long_rope_after
        slot = self.slots.enter(sequence, computed, len(pages) * self._page_size, regime_end)
        # Under a grammar, the masks decide when a sequence may stop.
        bans_stops = request.params.min_tokens > 0 and request.grammar is None
        return Admission(
            slot=slot,
            tokens=sequence.tokens,
            computed=computed,
            pages=list(pages),
            prompt_length=sequence.prompt_length,
            params=request.params,
            key=sequence.key,
            early_stop_ids=sorted(request.stop_ids) if bans_stops else [],
            long_rope=long_rope,
            guided=sequence.guided,
        )

    def _cover_prompt(
        self, row: int, slot: int, count: int
    ) -> tuple[PromptScoring, np.ndarray] | None:
        """Publish the prompt pages that a row fills, and ask for the scores still missing."""
        sequence = self.slots.sequences[slot]
        end = min(int(self.slots.computed[slot]) + count, sequence.prompt_length)
        self._publish(slot, end)
        table, start = sequence.scoring, sequence.scored
        stop = min(end + 1, sequence.prompt_length)
        if table is None or stop <= start:
            return None
        sequence.scored = stop
        return PromptScoring(row, start - 1, stop - start, table.shape[1] - 1), table[start:stop]

    def _publish(self, slot: int, end: int) -> None:
        long_rope = bool(self.slots.regime_end[slot] != self._long_rope_after)
        self._prefixes.publish(self.slots.sequences[slot], self.slots.tokens[slot, :end], long_rope)

    def _write(self, slot: int, start: int, tokens: list[int]) -> None:
        self.slots.tokens[slot, start : start + len(tokens)] = tokens
        writes = self._new_tokens.setdefault(slot, [])
        writes += [(slot, position, token) for position, token in enumerate(tokens, start)]

    def _release(self, slot: int) -> None:
        slots, sequence = self.slots, self.slots.sequences[slot]
        # The last position may have been computed for a wrong guess, if the sequence has output.
        trusted = max(slots.known[slot] - 1, sequence.prompt_length)
        self._publish(slot, min(slots.computed[slot], trusted))
        self.pool.release(sequence.pages)
        sequence.pages = []
        self._new_tokens.pop(slot, None)
        slots.leave(slot)

    def _preempt(self, slot: int) -> None:
        self.preemptions += 1
        self._requeue(slot)

    def _requeue(self, slot: int) -> None:
        sequence = self.slots.sequences[slot]
        self._release(slot)
        self.waiting.add(sequence)

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._page_size)
