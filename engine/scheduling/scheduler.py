"""Decides what each step computes.

There is no prefill or decode phase. A sequence has a length and a count of computed positions, and
a step spends its token budget on the difference, most urgent first. Chunking, cache hits,
preemption, forced tokens and the LongRoPE recompute are all that one rule. A step is planned while
the one before it still runs, so a length may count a token whose value only the workers know.

Within one priority, `Turns` says whose prompt comes next, and `Shares` says who gives way.
"""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import chain, takewhile

import numpy as np

from engine.protocol.messages import SCORE, Request
from engine.protocol.steps import Admission, Step, StepResult, TokenChange
from engine.scheduling.cache import Cache, Hit
from engine.scheduling.callers import Callers
from engine.scheduling.drafts import (
    UNSEEN,
    Drafts,
    count_valid,
    draft_lengths,
    drop_wrong_guesses,
    fit_drafts,
)
from engine.scheduling.fetches import make_fetches
from engine.scheduling.hashes import Chain, PromptHashes, Scope
from engine.scheduling.line import Line
from engine.scheduling.plan import Committed, Outline, Plan
from engine.scheduling.pooling import first_unpooled
from engine.scheduling.prompt_scores import PromptScores
from engine.scheduling.regimes import Regimes
from engine.scheduling.seats import Seating
from engine.scheduling.sequence import Sequence, Slots, Urgency
from engine.scheduling.shares import Shares
from engine.scheduling.turns import Turns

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
        max_loras: int = 1,
    ) -> None:
        self.cache = cache
        self.slots = slots
        self.preemptions = 0
        self._callers = Callers()
        pool_tokens = cache.blocks * cache.page_size
        most_running = min(len(slots.vacant), cache.pool.most_states or len(slots.vacant))
        self._shares = Shares(self._callers, slots=most_running, pool_tokens=pool_tokens)
        self.waiting = Line(self._callers, self._shares, turn_tokens=token_budget)
        self._turns = Turns(self.waiting, self._callers, self._shares, slots)
        self.seating = Seating(max_loras, self.waiting, slots)
        self._scores = PromptScores(cache)
        self._states = cache.states
        self.fetches = make_fetches(cache, token_budget)
        self._regimes = Regimes(long_rope_after)
        self._token_budget = token_budget
        self._least_chunk = min(LEAST_CHUNK, token_budget)
        self._prefix_caching = prefix_caching
        self._arrivals = 0
        # Who last found no room. Plain decoding makes none, so they needn't look again meanwhile.
        self._blocked: set[Urgency] = set()
        self._new_tokens: dict[int, list[TokenChange]] = {}  # By slot, for the next step.

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence.slot is not None or sequence in self.waiting

    @property
    def busy(self) -> bool:
        return bool(self.slots.sequences or self.waiting)

    def add(self, request: Request, weights_version: int) -> list[Sequence]:
        """Queue a request that fits the pool, as one sequence for each unfinished choice."""
        self._arrivals += 1
        prompt = np.array(request.prompt, np.int32)
        prompt_hashes = PromptHashes(prompt, self.cache.page_size)
        owner = None if self._prefix_caching else self._arrivals
        adapter = request.adapter_number
        scope = Scope(request.tenant, request.cache_salt, weights_version, owner, adapter=adapter)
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
            sequences.append(sequence)
        self._callers.join(request, sequences)
        for sequence in sequences:
            self.waiting.add(sequence)
            self.seating.join(sequence)
        if self._states:
            self._states.partings.expect(sequences)
        return sequences

    def remove(self, sequence: Sequence) -> None:
        """End a sequence, whether it runs or waits."""
        if sequence.slot is None:
            self.waiting.remove(sequence)
            self._blocked.discard(sequence.urgency)
            if self._states:
                self._states.partings.forget(sequence)
        else:
            self._release(sequence.slot)
        self._callers.leave(sequence)
        self.seating.leave(sequence)

    def append(self, sequence: Sequence, tokens: list[int]) -> None:
        """Commit tokens that were not sampled. Any samples and guesses under way are dropped."""
        if (slot := sequence.slot) is None:
            sequence.tokens = _joined(sequence.tokens, tokens)
            self.waiting.tokens += len(tokens)
            return
        start = int(self.slots.known[slot])
        self.slots.known[slot] = self.slots.length[slot] = start + len(tokens)
        self.slots.computed[slot] = min(self.slots.computed[slot], start)
        self.slots.epoch[slot] += 1
        self._write(slot, start, tokens)

    def postpone(self, sequence: Sequence) -> None:
        """Drop a running sequence's sample under way, so that the next step draws it again."""
        assert sequence.slot is not None
        if self._states:  # Its state has moved on, so it goes back to a snapshot.
            return self._requeue(sequence.slot)
        self.slots.epoch[sequence.slot] += 1
        self.slots.rewind(sequence.slot)

    def restart(self) -> None:
        """Queue every sequence again, with nothing cached. No step may be under way."""
        self._start_over(list(self.slots.sequences))

    def change_version(self, weights_version: int) -> None:
        """Sequences with output may go on from their old pages, which no new request can find.

        The others start over, so that a prompt's scores or embedding come from one version.
        """
        slots = self.slots
        self._start_over([s for s in slots.sequences if slots.known[s] == slots.given_length[s]])
        for sequence in self.waiting:
            sequence.chain.move_to(sequence.chain.scope._replace(weights_version=weights_version))
        if self._states:
            self._states.partings.look_again()

    def confine(self, allowed: set[Sequence] | None) -> None:
        """From now on only these sequences run, and all others wait. None lets all run again."""
        if allowed == self.waiting.allowed:
            return
        self.seating.start_over()
        self.waiting.confine(allowed)
        self._blocked.clear()
        for slot, sequence in list(self.slots.sequences.items()):
            if allowed is not None and sequence not in allowed:
                self._requeue(slot)

    def plan(self, drafts: Drafts) -> Plan | None:
        """The next step. Within one priority, those that are up to date come before prompts."""
        self._tidy_up()
        outline = Outline(self._token_budget, self.slots.order)
        for prefill in (*self.waiting.prefills, *self.fetches.parked):
            outline.unplanned = outline.unplanned[outline.unplanned != prefill.slot]
        while sequence := self._turns.next(outline):
            if ahead := self._count_unplanned(outline, up_to=sequence.request.priority):
                self._continue(outline, drafts, ahead)  # This may change whose turn it is.
            elif not outline.budget and not self._is_packed(outline):
                break
            elif sequence.slot is not None:
                self._catch_up(outline, sequence, sequence.slot)
            elif self.seating.admits(sequence) and not self._admit(outline, sequence):
                outline.refused.append(self._callers.call_of[sequence].tenant)
        for sequence in outline.deferred:
            self.waiting.add(sequence)
        self.waiting.is_short_of_room = bool(outline.refused) or not self.slots.vacant
        self._continue(outline, drafts, len(outline.unplanned))
        if not outline.size and (parked := self.fetches.take_first()):
            self._await_copy(outline, parked)
        return self._finish(outline, drafts) if outline.size else None

    def commit(self, plan: Plan, result: StepResult) -> Iterator[Committed]:
        """Take in a result, a token for each sequence at a time; the caller may end any between."""
        slots = self.slots
        step = plan.step
        plan.score_moves.finish(result.prompt_scores)
        plan.poolings.finish(result.pooled)
        self.fetches.note_copied(result.copied)
        sampled = result.samples["token"][:, 0]
        first_samples = np.cumsum(step.samples) - step.samples
        first_positions = step.first_sampled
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

    def _tidy_up(self) -> None:
        """Before a step is outlined: settle who runs, and free the pages that nobody needs."""
        for slot in self._regimes.outgrown(self.slots):
            self._requeue(slot)
        for slot in map(_slot_of, self.seating.outranked()):
            self.preemptions += 1
            self._requeue(slot)
        self.seating.review()
        self._trim()
        if self._states:
            for slot in self._states.writers:
                self._publish_settled(slot)
            self._states.release_unwanted()
        for sequence in self.fetches.take_ready():  # They now take turns as prefills.
            self.waiting.charge(sequence, 0, is_done=False)

    def _trim(self) -> None:
        """Free the pages that have fallen behind a window."""
        running = self.slots.order
        for slot in running[self.slots.computed[running] >= self.cache.trim_from[running]].tolist():
            self._publish_settled(slot)
            self.cache.trim(slot, int(self.slots.computed[slot]))

    def _count_unplanned(self, outline: Outline, up_to: int) -> int:
        return bisect_right(outline.unplanned, up_to, key=self._priority_at)

    def _continue(self, outline: Outline, drafts: Drafts, size: int) -> None:
        """Plan the `size` most urgent sequences that are past their prefill."""
        if size == 0:
            return
        ranked = outline.unplanned[:size]
        outline.unplanned = outline.unplanned[size:]
        counts = self._share_budget(ranked, outline.budget, drafts)
        short_of_pages = self.slots.computed[ranked] + counts > self.cache.capacity[ranked]
        preemptions = self.preemptions
        for index in np.flatnonzero(short_of_pages).tolist():
            if (slot := int(ranked[index])) in self.slots.sequences:  # Unless it was preempted.
                counts[index] = self._grow(outline, slot, int(counts[index]))
        if self.preemptions > preemptions:
            counts[np.isin(ranked, self.slots.vacant)] = 0
        chosen = np.flatnonzero(counts)
        outline.add(ranked[chosen], counts[chosen])

    def _catch_up(self, outline: Outline, sequence: Sequence, slot: int) -> None:
        """Plan the next chunk of a prefill."""
        count = min(self.slots.behind(sequence), outline.budget)
        if self.slots.computed[slot] + count > self.cache.capacity[slot]:
            count = self._grow(outline, slot, count)
        if sequence.slot is not None:
            self._add_chunk(outline, sequence, slot, count)

    def _await_copy(self, outline: Outline, sequence: Sequence) -> None:
        """Plan a parked sequence, in the pages that it has, since no other would be held up."""
        slot = _slot_of(sequence)
        room = int(self.cache.capacity[slot] - self.slots.computed[slot])
        count = min(self.slots.behind(sequence), room, outline.budget)
        self._add_chunk(outline, sequence, slot, count)

    def _priority_at(self, slot: int) -> int:
        return self.slots.sequences[slot].request.priority

    def _share_budget(self, ranked: np.ndarray, budget: int, drafts: Drafts) -> np.ndarray:
        """Each takes what it wants of what the more urgent have left."""
        slots = self.slots
        length = slots.length[ranked]
        longest = slots.longest[ranked]
        wanted = (
            np.minimum(length + draft_lengths(drafts, ranked), longest) - slots.computed[ranked]
        )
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
            latest = next(self._least_urgent_first(outline))
            self._preempt(outline, _slot_of(self._shares.instead_of(latest, outline.fixed)))
            if slot not in self.slots.sequences:
                return 0
        count = min(count, self.cache.grow(slot, start + count) - start)
        self._callers.grow(self.slots.sequences[slot], start + count)
        return count

    def _least_urgent_first(self, outline: Outline) -> Iterator[Sequence]:
        """The running sequences that this step can still do without."""
        for slot in outline.running[::-1]:
            sequence = self.slots.sequences.get(slot)
            if sequence is not None and sequence not in outline.fixed:
                yield sequence

    # Sequences that wait.

    def _admit(self, outline: Outline, sequence: Sequence) -> bool:
        """Give a waiting sequence a slot and a row, if there is room for all its tokens."""
        if sequence.urgency in self._blocked:
            return False
        if self._states and self._states.is_promised(sequence):
            return self._defer(outline, sequence)
        if (hit := self._make_way(outline, sequence)) is None:
            self._blocked.add(sequence.urgency)
            return False
        self.waiting.remove(sequence)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(hit.length, sequence.prompt_length)
        regime_end = self._regimes.end_of(sequence)
        slot = self.slots.enter(sequence, computed=hit.length, regime_end=regime_end)
        self._callers.hold(sequence)
        self.seating.enter(sequence, slot)
        end = min(len(sequence.tokens), hit.length + outline.budget)
        pages = self.fetches.enter(slot, sequence, hit, end)
        count = min(end, int(self.cache.capacity[slot])) - hit.length
        outline.admissions.append(_admission(sequence, slot, hit.length, pages))
        if sequence in self.fetches.parked:
            outline.fixed.add(sequence)
        else:
            self._add_chunk(outline, sequence, slot, count)
        return True

    def _defer(self, outline: Outline, sequence: Sequence) -> bool:
        """Let others pass one that awaits a snapshot, while there are slots for all that do."""
        if len(outline.deferred) >= len(self.slots.vacant):
            return False
        self.waiting.remove(sequence)
        outline.deferred.append(sequence)
        return True

    def _recall(self, sequence: Sequence) -> Hit:
        """Look a sequence up in the prefix cache. It keeps the scores, even if it can't enter."""
        self._regimes.assign(sequence)
        hashes = sequence.chain.covering(sequence.tokens)
        skippable = min(self._scores.recall(sequence, hashes), first_unpooled(sequence))
        return self.cache.look_up(sequence, hashes[: skippable // self.cache.page_size])

    def _make_way(self, outline: Outline, sequence: Sequence) -> Hit | None:
        """Free a slot and enough pages, or leave all as it is: nobody loses work for nothing."""
        has_place = bool(self.slots.vacant and outline.budget)
        if not (has_place or next(self._victims(outline, sequence), None)):
            return None
        hit = self._recall(sequence)
        if self.fetches.holds_up(sequence, hit):
            return None
        lacking = self.cache.lacking(hit, len(sequence.tokens), self._least_chunk)
        if has_place and lacking <= 0:
            return hit
        victims = map(_slot_of, self._victims(outline, sequence))
        enough = self.cache.enough_to_free(lacking, victims, hit)
        for slot in enough:
            self._preempt(outline, slot)
        return hit if enough else None

    def _victims(self, outline: Outline, claimant: Sequence) -> Iterator[Sequence]:
        """Those of a lower priority, and then those of callers that are over their share."""
        priority = claimant.request.priority
        running = self._least_urgent_first(outline)
        patient = takewhile(lambda sequence: sequence.request.priority > priority, running)
        return chain(patient, self._shares.victims(claimant, spared=outline.fixed))

    def _is_packed(self, outline: Outline) -> bool:
        """Whether the budget is spent at one token each, so that only preemption frees any."""
        return outline.size == len(self.slots.sequences) == self._token_budget

    # The step.

    def _add_chunk(self, outline: Outline, sequence: Sequence, slot: int, count: int) -> None:
        """A row in a prompt also asks for its scores, and offers its pages to later rows."""
        start = int(self.slots.computed[slot])
        if start < sequence.prompt_length:
            end = min(start + count, sequence.prompt_length)
            self._scores.ask(sequence, row=outline.size, end=end)
            outline.poolings.ask(sequence, row=outline.size, end=end)
            self._publish(slot, end)
        self.waiting.charge(sequence, count, is_done=count == self.slots.behind(sequence))
        outline.add_chunk(sequence, slot, count)

    def _finish(self, outline: Outline, drafts: Drafts) -> Plan:
        slots = np.concatenate(outline.slots)
        counts = np.concatenate(outline.counts)
        starts = self.slots.computed[slots]
        lengths = self.slots.length[slots]
        samples = np.maximum(starts + counts - lengths + 1, 0)
        row_drafts = fit_drafts(drafts, slots, samples) if drafts else {}
        for row, draft in row_drafts.items():
            if draft[0] != UNSEEN:
                self._write(int(slots[row]), int(lengths[row]), draft.tolist())
        self.slots.computed[slots] = starts + counts
        self.slots.length[slots] = lengths + samples
        if outline.fixed or self._token_budget - outline.budget > outline.size:  # Not just decodes.
            self._blocked.clear()
        score_moves = self._scores.take_moves()
        without_guesses = np.minimum(starts + counts, lengths)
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
            poolings=outline.poolings.asked,
            adapters=self.seating.adapters_of(slots),
            states=self._states.move(slots, without_guesses) if self._states else None,
            copies=self.fetches.take_copies(),
        )
        self._new_tokens.clear()
        return Plan(step, self.slots.epoch[slots], row_drafts, score_moves, outline.poolings)

    def _write(self, slot: int, start: int, tokens: list[int]) -> None:
        self.slots.tokens[slot, start : start + len(tokens)] = tokens
        changes = self._new_tokens.setdefault(slot, [])
        changes += [TokenChange(slot, at, token) for at, token in enumerate(tokens, start)]

    def _publish(self, slot: int, end: int) -> None:
        if places := self.cache.unpublished(slot, end):
            sequence = self.slots.sequences[slot]
            hashes = sequence.chain.covering(self.slots.tokens[slot, :end])
            self.cache.publish(slot, places, hashes, self._scores.for_pages(sequence, places))

    def _publish_settled(self, slot: int) -> None:
        """All that steps which are launched have computed from committed tokens."""
        end = self.slots.settled(slot)
        self._publish(slot, end)
        if self._states:
            hashes = self.slots.sequences[slot].chain.covering(self.slots.tokens[slot, :end])
            self._states.publish(slot, end, hashes)

    # Giving up a slot.

    def _release(self, slot: int) -> None:
        sequence = self.slots.sequences[slot]
        self._publish_settled(slot)
        self.cache.release(slot)
        self._blocked.clear()
        self.fetches.parked.pop(sequence, None)
        self.waiting.end_prefill(sequence)
        self._callers.release(sequence)
        self.seating.release(sequence)
        self._new_tokens.pop(slot, None)
        self.slots.leave(slot)

    def _requeue(self, slot: int) -> None:
        sequence = self.slots.sequences[slot]
        self._release(slot)
        self.waiting.add(sequence)

    def _start_over(self, running: list[int]) -> None:
        for slot in running:
            self._requeue(slot)
        for sequence in self.waiting:
            sequence.scored = 1
            sequence.pooled_to = 0
            sequence.pooled.clear()
        self._scores.take_moves()
        self.cache.forget()

    def _preempt(self, outline: Outline, slot: int) -> None:
        self.preemptions += 1
        if (row := outline.withdraw(slot)) is not None:
            self._scores.withdraw(row)
            outline.poolings.withdraw(row)
        self._requeue(slot)


def _slot_of(sequence: Sequence) -> int:
    assert sequence.slot is not None
    return sequence.slot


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
