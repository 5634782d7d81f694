"""Turns committed tokens into deltas, and grammar state into the masks of the next sample."""

import time
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import tokenizers

from engine.driver.choice import Choice, NotANumberError
from engine.errors import EngineError, GrammarError
from engine.grammar.cursor import advance_all, fill_masks
from engine.protocol.messages import Delta, Request
from engine.protocol.steps import NO_TOKEN, Guidance, StepResult
from engine.scheduling.plan import Plan
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.sequence import Sequence

if TYPE_CHECKING:
    from engine.grammar.cursor import Grammar


class Reporter:
    """Owns a `Choice` for every sequence that the scheduler holds, and ends both together."""

    def __init__(
        self,
        scheduler: Scheduler,
        tokenizer: tokenizers.Tokenizer | None,
        eos_ids: frozenset[int],
        vocab_size: int,
        sampled_vocab: int,
    ) -> None:
        self.counts: Counter[str] = Counter()  # By field of `Stats`.
        self.weights_version = 0
        self._scheduler = scheduler
        self._tokenizer = tokenizer
        self._choices: dict[Sequence, Choice] = {}
        self._requests: dict[str, dict[int, Sequence]] = {}  # Unfinished sequences, by choice.
        self._deltas: list[Delta] = []
        self._masked: list[Choice] = []  # The owners of the latest masks.
        # Its last entry stands for NO_TOKEN.
        self._may_end = np.zeros(vocab_size + 1, bool)
        self._may_end[[*eos_ids, NO_TOKEN]] = True
        # Kept from step to step, since fresh memory would cost a fault for each page.
        self._masks = np.empty((len(scheduler.slots.known), -(-sampled_vocab // 32)), np.int32)

    def start(self, request: Request, grammar: "Grammar | None") -> None:
        sequences = self._scheduler.add(request)
        self._requests[request.id] = dict(enumerate(sequences))
        try:
            for sequence in sequences:
                choice = Choice(sequence, self._tokenizer, grammar.cursor() if grammar else None)
                self._choices[sequence] = choice
                if choice.jumps and self._jump(choice) and choice.finish_reason:
                    self._report(choice)
        except Exception as error:  # Copying the user's logits processors can raise anything.
            by_grammar = isinstance(error, GrammarError)
            self.fail(request.id, f"the request could not start: {error}", by_grammar=by_grammar)

    def drop(self, request_id: str) -> None:
        for sequence in self._requests.pop(request_id, {}).values():
            self._scheduler.remove(sequence)
            self._choices.pop(sequence, None)

    def fail(self, request_id: str, reason: str, *, by_grammar: bool = False) -> None:
        self.drop(request_id)
        self._deltas.append(Delta(request_id, 0, error=reason, is_grammars_fault=by_grammar))

    def take_deltas(self) -> list[Delta]:
        deltas, self._deltas = self._deltas, []
        return deltas

    def commit(self, plan: Plan, result: StepResult) -> None:
        slots = self._scheduler.slots
        for new in self._scheduler.commit(plan, result):
            self.counts["generated_tokens"] += len(new.slots)
            if (scored := slots.wants_scores[new.slots]).any():
                self._keep_scores(new.slots[scored], result.samples, new.samples[scored])
            known = slots.known[new.slots]
            for slot in new.slots[known == slots.prompt_length[new.slots] + 1].tolist():
                self._choices[slots.sequences[slot]].first_token_time = time.monotonic()
            full = known >= slots.limit[new.slots]
            watched = slots.watched[new.slots]
            for slot in new.slots[~watched & (full | self._may_end[new.tokens])].tolist():
                # A failed request takes its other choices with it.
                if sequence := slots.sequences.get(slot):
                    self._attempt(self._end_if_over, self._choices[sequence])
            if watched.any():
                self._follow(new.slots[watched].tolist(), new.tokens[watched].tolist())

    def guidance(self, plan: Plan) -> Guidance:
        """Masks and processors for a step whose predecessor is committed."""
        slots, step = self._scheduler.slots, plan.step
        guided = step.slots[step.guided]
        position = (step.starts + step.counts)[step.guided]
        wanted = (slots.epoch[guided] == plan.epochs[step.guided]) & (
            slots.known[guided] == position
        )
        rows, cursors, may_stop, processors = [], [], [], {}
        self._masked = []
        for row, slot in zip(np.flatnonzero(wanted).tolist(), guided[wanted].tolist(), strict=True):
            choice = self._choices[slots.sequences[slot]]
            if choice.cursor is not None:
                self._masked.append(choice)
                rows.append(row)
                cursors.append(choice.cursor)
                may_stop.append(choice.may_stop)
            if choice.processors:
                output = slots.tokens_of(choice.sequence)[choice.sequence.prompt_length :]
                processors[row] = choice.bind_processors(output.tolist())
        mask_rows = np.full(len(guided), -1, np.int32)
        mask_rows[rows] = np.arange(len(rows))
        masks = self._masks[: len(rows)]
        if cursors:
            fill_masks(cursors, may_stop, masks)
        return Guidance(masks, mask_rows, processors)

    def jump_forward(self, masks: np.ndarray) -> None:
        """Append forced tokens, which only a mask with a single token can begin."""
        sparse = np.flatnonzero(np.count_nonzero(masks[:, :32], axis=1) <= 1)  # A quick sieve.
        for row in sparse[np.count_nonzero(masks[sparse], axis=1) == 1].tolist():
            choice = self._masked[row]
            if choice.jumps and choice.sequence.slot is not None:
                self._attempt(self._jump_ahead, choice)

    def _keep_scores(self, slots: np.ndarray, table: np.ndarray, rows: np.ndarray) -> None:
        data, sequences = table.tobytes(), self._scheduler.slots.sequences
        starts = rows * (table.shape[1] * table.itemsize)
        for slot, start in zip(slots.tolist(), starts.tolist(), strict=True):
            choice = self._choices[sequences[slot]]
            choice.score_bytes += data[start : start + choice.score_width]

    def _end_if_over(self, choice: Choice) -> None:
        sequence = choice.sequence
        tokens = self._scheduler.slots.tokens_of(sequence)
        last = int(tokens[-1])
        if len(tokens) >= sequence.limit or last == NO_TOKEN or last in sequence.request.stop_ids:
            choice.end_with(tokens[sequence.prompt_length :].tolist())
            self._report(choice)

    def _follow(self, slots: list[int], tokens: list[int]) -> None:
        """Give watched sequences their tokens. Their cursors move first, on several threads."""
        sequences, choices = self._scheduler.slots.sequences, self._choices
        news = [
            (choices[sequences[slot]], token)
            for slot, token in zip(slots, tokens, strict=True)
            if slot in sequences
        ]
        advance_all(
            [
                (choice.cursor, token)
                for choice, token in news
                if choice.cursor and token != NO_TOKEN and token not in choice.stop_ids
            ]
        )
        for choice, token in news:
            if choice.sequence.slot is not None:
                self._attempt(self._take, choice, token)

    def _take(self, choice: Choice, token: int) -> None:
        if choice.error:
            raise EngineError(choice.error)
        if choice.cursor and choice.cursor.error:
            raise GrammarError(choice.cursor.error)
        choice.push(token)
        if choice.finish_reason or choice.sequence.request.stream:
            self._report(choice)

    def _jump_ahead(self, choice: Choice) -> None:
        if self._jump(choice):
            self.counts["jumped_tokens"] -= 1  # The step under way samples the first one anyway.
            if choice.finish_reason or choice.sequence.request.stream:
                self._report(choice)

    def _attempt(self, action: Callable[..., None], choice: Choice, *arguments: int) -> None:
        try:
            action(choice, *arguments)
        except EngineError as error:
            by_grammar = isinstance(error, GrammarError)
            self.fail(choice.sequence.request.id, str(error), by_grammar=by_grammar)
            if isinstance(error, NotANumberError):
                # It may have spread to earlier tokens of its step, whose pages others could find.
                self._scheduler.pool.forget()

    def _jump(self, choice: Choice) -> bool:
        """Append the tokens that the grammar forces, if there are any."""
        cursor = choice.cursor
        if cursor is None or choice.finish_reason or not (forced := cursor.forced_tokens()):
            return False
        choice.first_token_time = choice.first_token_time or time.monotonic()
        taken = []
        for token in forced:
            cursor.advance(token)
            choice.push(token)
            taken.append(token)
            if choice.finish_reason:
                break
        self._scheduler.append(choice.sequence, taken)
        for name in ("generated_tokens", "forced_tokens", "jumped_tokens"):
            self.counts[name] += len(taken)
        return True

    def _report(self, choice: Choice) -> None:
        sequence = choice.sequence
        self._deltas.append(choice.delta(self.weights_version))
        if not choice.finish_reason:
            return
        if sequence.choice == 0:
            self.counts["prompt_tokens"] += sequence.prompt_length
            self.counts["cached_tokens"] += sequence.cached_tokens or 0
        self._scheduler.remove(sequence)
        del self._choices[sequence]
        unfinished = self._requests[sequence.request.id]
        del unfinished[sequence.choice]
        if not unfinished:
            del self._requests[sequence.request.id]
