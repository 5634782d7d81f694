"""Turns committed tokens into deltas, and grammar state into the masks of the next sample."""

from collections import Counter
from typing import TYPE_CHECKING

import numpy as np
import tokenizers

from engine.choice import Choice
from engine.errors import EngineError
from engine.grammar.cursor import GrammarError, fill_masks
from engine.messages import Delta, Request
from engine.scheduling.plan import Plan
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.sequence import Sequence
from engine.steps import NO_TOKEN, Guidance, StepResult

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
        # Its last entry stands for NO_TOKEN.
        self._may_end = np.zeros(vocab_size + 1, bool)
        self._may_end[[*eos_ids, NO_TOKEN]] = True
        self._mask_words = -(-sampled_vocab // 32)

    def start(self, request: Request, grammar: "Grammar | None") -> None:
        sequences = self._scheduler.add(request)
        self._requests[request.id] = dict(enumerate(sequences))
        try:
            for sequence in sequences:
                choice = Choice(sequence, self._tokenizer, grammar and grammar.cursor())
                self._choices[sequence] = choice
                self._jump(choice)
                if choice.finish_reason:
                    self._report(choice)
        except Exception as error:  # Copying the user's logits processors can raise anything.
            self.fail(request.id, f"the request could not start: {error}")

    def drop(self, request_id: str) -> None:
        sequences = list(self._requests.pop(request_id, {}).values())
        self._scheduler.remove(sequences)
        for sequence in sequences:
            self._choices.pop(sequence, None)

    def fail(self, request_id: str, reason: str) -> None:
        self.drop(request_id)
        self._deltas.append(Delta(request_id, 0, error=reason))

    def take_deltas(self) -> list[Delta]:
        deltas, self._deltas = self._deltas, []
        return deltas

    def commit(self, plan: Plan, result: StepResult) -> None:
        slots = self._scheduler.slots
        for new in self._scheduler.commit(plan, result):
            self.counts["generated_tokens"] += len(new.slots)
            if (scored := slots.wants_scores[new.slots]).any():
                self._keep_scores(new.slots[scored], result.samples, new.samples[scored])
            full = slots.known[new.slots] >= slots.limit[new.slots]
            due = slots.watched[new.slots] | full | self._may_end[new.tokens]
            for slot, token, is_full, watched in zip(
                new.slots[due].tolist(),
                new.tokens[due].tolist(),
                full[due].tolist(),
                slots.watched[new.slots[due]].tolist(),
                strict=True,
            ):
                # A failed request takes its other choices with it.
                if sequence := slots.sequences.get(slot):
                    try:
                        self._advance(self._choices[sequence], token, is_full, watched)
                    except (EngineError, GrammarError) as error:
                        self.fail(sequence.request.id, str(error))

    def guidance(self, plan: Plan) -> Guidance:
        """Masks and processors for a step whose predecessor is committed."""
        slots, step = self._scheduler.slots, plan.step
        guided = step.slots[step.guided]
        position = (step.starts + step.counts)[step.guided]
        wanted = (slots.epoch[guided] == plan.epochs[step.guided]) & (
            slots.known[guided] == position
        )
        rows, cursors, may_stop, processors = [], [], [], {}
        for row, slot in zip(np.flatnonzero(wanted).tolist(), guided[wanted].tolist(), strict=True):
            choice = self._choices[slots.sequences[slot]]
            if choice.cursor is not None:
                rows.append(row)
                cursors.append(choice.cursor)
                may_stop.append(choice.may_stop)
            if choice.processors:
                output = slots.tokens_of(choice.sequence)[choice.sequence.prompt_length :]
                processors[row] = choice.bind_processors(output.tolist())
        mask_rows = np.full(len(guided), -1, np.int32)
        mask_rows[rows] = np.arange(len(rows))
        masks = np.empty((len(rows), self._mask_words), np.int32)
        if cursors:
            fill_masks(cursors, may_stop, masks)
        return Guidance(masks, mask_rows, processors)

    def _keep_scores(self, slots: np.ndarray, table: np.ndarray, rows: np.ndarray) -> None:
        data, sequences = table.tobytes(), self._scheduler.slots.sequences
        starts = rows * (table.shape[1] * table.itemsize)
        for slot, start in zip(slots.tolist(), starts.tolist(), strict=True):
            choice = self._choices[sequences[slot]]
            choice.score_bytes += data[start : start + choice.score_width]

    def _advance(self, choice: Choice, token: int, full: bool, watched: bool) -> None:
        sequence = choice.sequence
        if watched:
            if error := choice.error or (choice.cursor and choice.cursor.error):
                raise EngineError(error)
            choice.push(token)
            if self._jump(choice):
                # The step under way samples the first of them anyway.
                self.counts["jumped_tokens"] -= 1
        elif full or token == NO_TOKEN or token in sequence.request.stop_ids:
            tokens = self._scheduler.slots.tokens_of(sequence)
            choice.end_with(tokens[sequence.prompt_length :].tolist())
        if choice.finish_reason or sequence.request.stream:
            self._report(choice)

    def _jump(self, choice: Choice) -> bool:
        """Append what the grammar forces. Scores need a sample for each token, so they forgo it."""
        if choice.cursor is None or choice.finish_reason or choice.processors:
            return False
        request = choice.sequence.request
        params = request.params
        if params.logprobs is not None or params.prompt_logprobs is not None:
            return False
        taken = []
        for token in choice.cursor.forced_tokens()[: request.max_tokens - choice.generated]:
            choice.push(token)
            taken.append(token)
            if choice.finish_reason:
                break
        if taken:
            self._scheduler.append(choice.sequence, taken)
            for name in ("generated_tokens", "forced_tokens", "jumped_tokens"):
                self.counts[name] += len(taken)
        return bool(taken)

    def _report(self, choice: Choice) -> None:
        sequence = choice.sequence
        self._deltas.append(choice.delta(self.weights_version))
        if not choice.finish_reason:
            return
        if sequence.choice == 0:
            self.counts["prompt_tokens"] += sequence.prompt_length
            self.counts["cached_tokens"] += sequence.cached_tokens or 0
        self._scheduler.remove([sequence])
        del self._choices[sequence]
        unfinished = self._requests[sequence.request.id]
        del unfinished[sequence.choice]
        if not unfinished:
            del self._requests[sequence.request.id]
