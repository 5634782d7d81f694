"""Turns committed tokens into deltas."""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import tokenizers

from engine.driver.choice import Choice, NotANumberError
from engine.errors import AbortedError, EngineError, GrammarError
from engine.grammar.cursor import Cursor, advance_all
from engine.protocol.messages import Delta, Request
from engine.protocol.steps import NO_TOKEN, StepResult
from engine.scheduling.plan import Committed, Plan
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.sequence import Sequence


class Reporter:
    """Owns a `Choice` for every sequence that the scheduler holds, and ends both together."""

    def __init__(
        self,
        scheduler: Scheduler,
        tokenizer: tokenizers.Tokenizer | None,
        eos_ids: frozenset[int],
        vocab_size: int,
    ) -> None:
        self.counts: Counter[str] = Counter()  # By field of `Stats`.
        self.weights_version = 0
        self._scheduler = scheduler
        self._slots = scheduler.slots
        self._tokenizer = tokenizer
        self._choices: dict[Sequence, Choice] = {}
        self._requests: dict[str, dict[int, Sequence]] = {}  # Unfinished sequences, by choice.
        self._deltas: list[Delta] = []
        # Its last entry stands for NO_TOKEN.
        self._may_end = np.zeros(vocab_size + 1, bool)
        self._may_end[[*eos_ids, NO_TOKEN]] = True

    @property
    def requests(self) -> list[Request]:
        return list({sequence.request.id: sequence.request for sequence in self._choices}.values())

    def start(self, request: Request, cursors: dict[int, Cursor]) -> list[Choice]:
        sequences = self._scheduler.add(request, self.weights_version)
        self._requests[request.id] = {sequence.choice: sequence for sequence in sequences}
        try:
            choices = [Choice(s, self._tokenizer, cursors.get(s.choice)) for s in sequences]
        except Exception as error:  # Copying the user's logits processors can raise anything.
            self.fail(request.id, EngineError(f"the request could not start: {error}"))
            return []
        self._choices.update(zip(sequences, choices, strict=True))
        return choices

    def choices_in(self, slots: np.ndarray) -> list[Choice]:
        sequences = self._slots.sequences
        return [self._choices[sequences[slot]] for slot in slots.tolist()]

    def drop(self, request_id: str) -> None:
        for sequence in self._requests.pop(request_id, {}).values():
            self._scheduler.remove(sequence)
            self._choices.pop(sequence, None)

    def fail(self, request_id: str, error: EngineError) -> None:
        self.drop(request_id)
        self._deltas.append(Delta.failure(request_id, error))

    def abort(self, request: Request) -> None:
        """End a request with its output so far. It need not have started."""
        if request.pooling:
            return self.fail(request.id, AbortedError())
        if request.id not in self._requests:
            self._deltas += Delta.unstarted(request, self.weights_version)
        for sequence in list(self._requests.get(request.id, {}).values()):
            if choice := self._choices.get(sequence):
                choice.abort(self._output_of(sequence).tolist())
                self._attempt(self._report, choice)

    def change_version(self, version: int) -> None:
        """Tokens that are not yet reported keep the version that sampled them."""
        for sequence, choice in self._choices.items():
            choice.stamp(self.weights_version, len(self._output_of(sequence)))
        self.weights_version = version

    def take_deltas(self) -> list[Delta]:
        deltas, self._deltas = self._deltas, []
        return deltas

    def commit(self, plan: Plan, result: StepResult) -> None:
        if plan.drafts:
            self.counts["drafts"] += len(plan.drafts)
            self.counts["draft_tokens"] += sum(map(len, plan.drafts.values()))
        for depth, new in enumerate(self._scheduler.commit(plan, result)):
            if depth:
                self.counts["accepted_tokens"] += len(new.slots)
            self.counts["generated_tokens"] += len(new.slots)
            self._keep_scores(new, result.samples)
            known = self._slots.known[new.slots]
            is_first = known == self._slots.given_length[new.slots] + 1
            for choice in self.choices_in(new.slots[is_first]):
                choice.first_token_time = time.monotonic()
            may_end = (known >= self._slots.limit[new.slots]) | self._may_end[new.tokens]
            watched = self._slots.watched[new.slots]
            for choice in self.choices_in(new.slots[may_end & ~watched]):
                self._attempt(self._end_if_over, choice)
            if watched.any():
                self._follow(self.choices_in(new.slots[watched]), new.tokens[watched].tolist())

    def force(self, choice: Choice, tokens: list[int]) -> None:
        """Give a choice tokens that its grammar leaves no way around."""
        self._attempt(self._take_forced, choice, tokens)

    def _output_of(self, sequence: Sequence) -> np.ndarray:
        return self._slots.tokens_of(sequence)[sequence.given_length :]

    def _keep_scores(self, new: Committed, table: np.ndarray) -> None:
        if not (scored := self._slots.wants_scores[new.slots]).any():
            return
        data = table.tobytes()
        starts = new.samples[scored] * (table.shape[1] * table.itemsize)
        for choice, start in zip(self.choices_in(new.slots[scored]), starts.tolist(), strict=True):
            choice.score_bytes += data[start : start + choice.score_width]

    def _end_if_over(self, choice: Choice) -> None:
        sequence = choice.sequence
        tokens = self._slots.tokens_of(sequence)
        last = int(tokens[-1])
        if len(tokens) >= sequence.limit or last == NO_TOKEN or last in choice.stop_ids:
            choice.end_with(tokens[sequence.given_length :].tolist())
            self._report(choice)

    def _follow(self, choices: list[Choice], tokens: list[int]) -> None:
        """Give watched sequences their tokens. Their cursors move first, on several threads."""
        news = list(zip(choices, tokens, strict=True))
        advance_all(
            [
                (choice.cursor, token)
                for choice, token in news
                if choice.cursor and token != NO_TOKEN and token not in choice.stop_ids
            ]
        )
        for choice, token in news:
            self._attempt(self._take, choice, token)

    def _take(self, choice: Choice, token: int) -> None:
        if choice.error:
            raise EngineError(choice.error)
        if choice.cursor and choice.cursor.error:
            raise GrammarError(choice.cursor.error)
        choice.push(token)
        if choice.finish_reason or choice.sequence.request.stream:
            self._report(choice)

    def _take_forced(self, choice: Choice, tokens: list[int]) -> None:
        sequence = choice.sequence
        is_running = sequence.slot is not None
        taken = choice.push_forced(tokens)
        self._scheduler.append(sequence, tokens[:taken])
        self.counts["generated_tokens"] += taken
        self.counts["forced_tokens"] += taken
        # The step under way samples a running sequence's first one anyway.
        self.counts["jumped_tokens"] += taken - 1 if is_running else taken
        if choice.finish_reason or (is_running and sequence.request.stream):
            self._report(choice)

    def _attempt(self, action: Callable[..., None], choice: Choice, *arguments: Any) -> None:
        if choice.sequence not in self._choices:  # A failed request takes its other choices along.
            return
        try:
            action(choice, *arguments)
        except EngineError as error:
            self.fail(choice.sequence.request.id, error)
            if isinstance(error, NotANumberError):
                # It may have spread to earlier tokens of its step, whose pages others could find.
                self._scheduler.cache.forget()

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
