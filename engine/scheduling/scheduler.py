"""Decides what each step computes.

There is no prefill or decode phase. A sequence has a length and a count of computed positions, and
a step spends its token budget on the difference, most urgent first. Chunking, cache hits,
preemption, forced tokens and the LongRoPE recompute are all that one rule. A step is planned while
the one before it still runs, so a length may count a token whose value only the workers know.
"""

from bisect import bisect_right
from collections.abc import Iterator

import numpy as np

from engine.protocol.messages import SCORE, Request
from engine.protocol.steps import Admission, Step, StepResult, TokenChange
from engine.scheduling.cache import Cache, Hit
from engine.scheduling.drafts import (
    Drafts,
    count_valid,
    draft_lengths,
    drop_wrong_guesses,
    fit_drafts,
)
from engine.scheduling.hashes import Chain, PromptHashes, Scope
from engine.scheduling.plan import Committed, Outline, Plan
from engine.scheduling.prompt_scores import PromptScores
from engine.scheduling.queue import Queue
from engine.scheduling.regimes import Regimes
from engine.scheduling.sequence import Sequence, Slots, Urgency

LEAST_CHUNK = 512  # A prompt's chunk shrinks to the free pages, but below this a step is wasteful.


class Scheduler:
    def __init__(
        self,
        cache: Cache,
        slots: Slots,
        *,
        token_budget: int,
        prefix_caching: bool = True,
        long_rope_after: int | None = None,
    ) -> None:
        self.cache = cache
        self.slots = slots
        self.waiting = Queue()
        self.preemptions = 0
        self._scores = PromptScores(cache)
        self._regimes = Regimes(long_rope_after)
        self._token_budget = token_budget
        self._least_chunk = min(LEAST_CHUNK, token_budget)
        self._prefix_caching = prefix_caching
        self._arrivals = 0
        # Who last found no room. Plain decoding makes none, so it needn't look again meanwhile.
        self._blocked: Urgency | None = None
        self._new_tokens: dict[int, list[TokenChange]] = {}  # By slot, for the next step.

    @property
    def busy(self) -> bool:
        return bool(self.slots.sequences or self.waiting)

    def add(self, request: Request, weights_version: int) -> list[Sequence]:
        """Queue a request that fits the pool, as one sequence for each unfinished choice."""
        self._arrivals += 1
        prompt = np.array(request.prompt, np.int32)
        prompt_hashes = PromptHashes(prompt, self.cache.page_size)
        owner = None if self._prefix_caching else self._arrivals
        scope = Scope(request.cache_salt, weights_version, owner)
        sequences = []
        for choice, output in request.choices.items():
            sequence = Sequence(
                request,
                choice,
                Urgency(request.priority, self._arrivals, choice),
                tokens=_joined(prompt, output) if output else prompt,
                chain=Chain(prompt_hashes, scope),
                resumed=len(output),
            )
            # Prompt scores go out with the first token of choice 0.
            if (k := request.params.prompt_logprobs) is not None and choice == 0 and not output:
                sequence.prompt_scores = np.zeros((len(prompt), 1 + k), SCORE)
            self.waiting.add(sequence)
            sequences.append(sequence)
        return sequences

    def remove(self, sequence: Sequence) -> None:
        """End a sequence, whether it runs or waits."""
        if sequence.slot is None:
            self.waiting.remove(sequence)
        else:
            self._release(sequence.slot)

    def append(self, sequence: Sequence, tokens: list[int]) -> None:
        """Commit tokens that were not sampled. A sample under way for the first is dropped."""
        if (slot := sequence.slot) is None:
            sequence.tokens = _joined(sequence.tokens, tokens)
            self.waiting.tokens += len(tokens)
            return
        start = int(self.slots.known[slot])
        self.slots.known[slot] = self.slots.length[slot] = start + len(tokens)
        self._write(slot, start, tokens)

    def postpone(self, sequence: Sequence) -> None:
        """Drop a running sequence's sample under way, so that the next step draws it again."""
        assert sequence.slot is not None
        self.slots.epoch[sequence.slot] += 1
        self.slots.rewind(sequence.slot)

    def restart(self) -> None:
        """The workers lost their state: queue every sequence again, with nothing cached."""
        for slot in list(self.slots.sequences):
            self._requeue(slot)
        for sequence in self.waiting:
            sequence.scored = 1
        self._scores.take_moves()
        self.cache.forget()

    def plan(self, drafts: Drafts) -> Plan | None:
        """The next step. Within one priority, those that run come before those that wait."""
        for slot in self._regimes.outgrown(self.slots):
            self._requeue(slot)
        self._trim()
        outline = Outline(self._token_budget, self.slots.order)
        while self.waiting and not drafts:  # Drafts may have taken the samples of vacant slots.
            self._continue(outline, drafts, up_to=self.waiting.first.request.priority)
            if not (outline.budget and self._admit(outline)):
                break
        self._continue(outline, drafts)
        return self._finish(outline, drafts) if outline.size else None

    def commit(self, plan: Plan, result: StepResult) -> Iterator[Committed]:
        """Take in a result, a token for each sequence at a time; the caller may end any between."""
        slots = self.slots
        step = plan.step
        plan.score_moves.finish(result.prompt_scores)
        sampled = result.samples["token"][:, 0]
        first_samples = np.cumsum(step.samples) - step.samples
        first_positions = step.starts + step.counts - step.samples + 1
        valid = count_valid(plan, sampled, first_samples)
        for offset in range(int(valid.max())):
            is_awaited = plan.is_awaited(slots, first_positions + offset)
            rows = np.flatnonzero(is_awaited & (valid > offset))
            samples = first_samples[rows] + offset
            new = Committed(step.slots[rows], sampled[samples], samples)
            slots.tokens[new.slots, slots.known[new.slots]] = new.tokens
            slots.known[new.slots] += 1
            yield new
        drop_wrong_guesses(plan, slots)

    # Sequences that run.

    def _trim(self) -> None:
        """Free the pages that have fallen behind a window."""
        running = self.slots.order
        for slot in running[self.slots.computed[running] >= self.cache.trim_from[running]].tolist():
            self._publish(slot, self.slots.settled(slot))
            self.cache.trim(slot, int(self.slots.computed[slot]))

    def _continue(self, outline: Outline, drafts: Drafts, up_to: int | None = None) -> None:
        """Plan the running sequences whose priority is `up_to` or more urgent, or all."""
        size = len(outline.unplanned)
        if up_to is not None:
            size = bisect_right(outline.unplanned, up_to, key=self._priority_at)
        if size == 0:
            return
        # The tier stays at the front of `unplanned` while it grows, so that its own last
        # sequences can be preempted once all of a lower priority have been.
        tier = outline.unplanned[:size]
        counts = self._share_budget(tier, outline.budget, drafts)
        short_of_pages = self.slots.computed[tier] + counts > self.cache.capacity[tier]
        for index in np.flatnonzero(short_of_pages).tolist():
            if index < len(outline.unplanned):  # Otherwise it has been preempted.
                counts[index] = self._grow(outline, int(tier[index]), int(counts[index]))
        survivors = counts[: len(outline.unplanned)]
        chosen = np.flatnonzero(survivors)
        outline.unplanned = outline.unplanned[size:]
        self._add_rows(outline, tier[chosen], counts[chosen])

    def _priority_at(self, slot: int) -> int:
        return self.slots.sequences[slot].request.priority

    def _share_budget(self, tier: np.ndarray, budget: int, drafts: Drafts) -> np.ndarray:
        """Each takes what it wants of what the more urgent have left."""
        slots = self.slots
        length = slots.length[tier]
        longest = slots.longest[tier]
        wanted = np.minimum(length + draft_lengths(drafts, tier), longest) - slots.computed[tier]
        wanted[length > longest] = 0
        left = budget - (np.cumsum(wanted) - wanted)
        return np.minimum(wanted, np.maximum(left, 0))

    def _grow(self, outline: Outline, slot: int, count: int) -> int:
        """Find pages for up to `count` tokens, preempting if need be. Returns for how many."""
        start = int(self.slots.computed[slot])
        least = start + min(count, self._least_chunk)
        while self.cache.reach(slot) < least:
            if len(self.slots.sequences) == 1:  # What is left then always covers a token.
                self.cache.give_up_parting(slot)
                break
            victim = outline.drop_least_urgent()
            self._preempt(victim)
            if victim == slot:
                return 0
        return min(count, self.cache.grow(slot, start + count) - start)

    # Sequences that wait.

    def _admit(self, outline: Outline) -> bool:
        """Give the first waiting sequence a slot and a row, if there is room for all its tokens."""
        sequence = self.waiting.first
        if sequence.urgency == self._blocked or not (self.slots.vacant or len(outline.unplanned)):
            return False
        hit = self._recall(sequence)
        if not self._make_way(outline, hit, len(sequence.tokens)):
            self._blocked = sequence.urgency
            return False
        self.waiting.remove(sequence)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(hit.length, sequence.prompt_length)
        regime_end = self._regimes.end_of(sequence)
        slot = self.slots.enter(sequence, computed=hit.length, regime_end=regime_end)
        end = min(len(sequence.tokens), hit.length + outline.budget)
        pages = self.cache.enter(slot, hit, end, keep_parting=hit.parting <= sequence.prompt_length)
        count = min(end, int(self.cache.capacity[slot])) - hit.length
        outline.admissions.append(_admission(sequence, slot, hit.length, pages))
        self._add_rows(outline, np.array([slot]), np.array([count]))
        return True

    def _recall(self, sequence: Sequence) -> Hit:
        """Look a sequence up in the prefix cache. It keeps the scores, even if it can't enter."""
        self._regimes.assign(sequence)
        hashes = sequence.chain.covering(sequence.tokens)
        skippable = self._scores.recall(sequence, hashes)
        return self.cache.look_up(hashes[: skippable // self.cache.page_size])

    def _make_way(self, outline: Outline, hit: Hit, length: int) -> bool:
        """Free a slot and enough pages. All that are still unplanned have a lower priority."""
        lacking = self.cache.lacking(hit, length, self._least_chunk)
        if lacking > 0 and lacking > self.cache.count_freed(outline.unplanned.tolist(), hit):
            return False  # They would lose their work for nothing.
        while lacking > 0 or not self.slots.vacant:
            if not len(outline.unplanned):
                return False
            self._preempt(outline.drop_least_urgent())
            lacking = self.cache.lacking(hit, length, self._least_chunk)
        return True

    # The step.

    def _add_rows(self, outline: Outline, slots: np.ndarray, counts: np.ndarray) -> None:
        """Rows in a prompt also ask for their scores, and offer their pages to later rows."""
        starts = self.slots.computed[slots]
        for index in np.flatnonzero(starts < self.slots.prompt_length[slots]).tolist():
            slot = int(slots[index])
            sequence = self.slots.sequences[slot]
            end = min(int(starts[index] + counts[index]), sequence.prompt_length)
            self._scores.ask(sequence, row=outline.size + index, end=end)
            self._publish(slot, end)
        outline.add(slots, counts)

    def _finish(self, outline: Outline, drafts: Drafts) -> Plan:
        slots = np.concatenate(outline.slots)
        counts = np.concatenate(outline.counts)
        starts = self.slots.computed[slots]
        lengths = self.slots.length[slots]
        samples = np.maximum(starts + counts - lengths + 1, 0)
        row_drafts = fit_drafts(drafts, slots, samples) if drafts else {}
        for row, draft in row_drafts.items():
            self._write(int(slots[row]), int(lengths[row]), draft.tolist())
        self.slots.computed[slots] = starts + counts
        self.slots.length[slots] = lengths + samples
        if self._token_budget - outline.budget > outline.size:  # Some row has several tokens.
            self._blocked = None
        score_moves = self._scores.take_moves()
        step = Step(
            slots=slots,
            starts=starts,
            counts=counts,
            samples=samples,
            guided=self.slots.guided[slots] & (samples > 0),
            admissions=outline.admissions,
            new_pages=self.cache.take_changes(),
            new_tokens=[change for changes in self._new_tokens.values() for change in changes],
            scorings=score_moves.scorings,
        )
        self._new_tokens.clear()
        return Plan(step, self.slots.epoch[slots], row_drafts, score_moves)

    def _write(self, slot: int, start: int, tokens: list[int]) -> None:
        self.slots.tokens[slot, start : start + len(tokens)] = tokens
        changes = self._new_tokens.setdefault(slot, [])
        changes += [TokenChange(slot, at, token) for at, token in enumerate(tokens, start)]

    def _publish(self, slot: int, end: int) -> None:
        if places := self.cache.unpublished(slot, end):
            sequence = self.slots.sequences[slot]
            hashes = sequence.chain.covering(self.slots.tokens[slot, :end])
            self.cache.publish(slot, places, hashes, self._scores.for_pages(sequence, places))

    # Giving up a slot.

    def _release(self, slot: int) -> None:
        self._publish(slot, self.slots.settled(slot))
        self.cache.release(slot)
        self._blocked = None
        self._new_tokens.pop(slot, None)
        self.slots.leave(slot)

    def _requeue(self, slot: int) -> None:
        sequence = self.slots.sequences[slot]
        self._release(slot)
        self.waiting.add(sequence)

    def _preempt(self, slot: int) -> None:
        self.preemptions += 1
        self._requeue(slot)


def _admission(sequence: Sequence, slot: int, computed: int, pages: list[list[int]]) -> Admission:
    request = sequence.request
    # Under a grammar, the masks decide when a sequence may stop.
    bans_stops = request.params.min_tokens > 0 and request.grammar is None
    return Admission(
        slot=slot,
        tokens=sequence.tokens,
        computed=computed,
        pages=pages,
        prompt_length=sequence.prompt_length,
        params=request.params,
        key=sequence.key,
        early_stop_ids=sorted(request.stop_ids) if bans_stops else [],
        long_rope=sequence.chain.scope.long_rope,
        guided=sequence.guided,
    )


def _joined(tokens: np.ndarray, more: list[int]) -> np.ndarray:
    return np.concatenate([tokens, np.array(more, np.int32)])
