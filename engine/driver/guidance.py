"""The driver's say in a step's samples: grammar masks, forced text and logits processors.

A short grammar can force megabytes of text on thousands of choices, so a turn takes only so much of
it. A choice that is left over waits for the next turn, and its output stays the same.
"""

import time
from collections import Counter, defaultdict

import numpy as np

from engine.driver.choice import Choice
from engine.driver.guess_masks import Walk, mask_guesses
from engine.driver.reporter import Reporter
from engine.grammar.cursor import Cursor
from engine.grammar.masks import MaskTable
from engine.protocol.steps import Guidance
from engine.protocol.worker_setup import WorkerSetup
from engine.scheduling.plan import Plan
from engine.scheduling.scheduler import Scheduler

LEAST_ALLOWANCE = 64  # Forced tokens a turn. Otherwise half of a step, which leaves others room.
ROUND = 32  # Cursors of one grammar that are served between two looks at the clock.
PATIENCE_SECONDS = 0.1  # For a step's masks, and as long again for the search for forced text.
SIEVE_WORDS = 32


class Guide:
    def __init__(self, scheduler: Scheduler, reporter: Reporter, setup: WorkerSetup) -> None:
        self._scheduler = scheduler
        self._reporter = reporter
        self._full_allowance = max(setup.token_budget // 2, LEAST_ALLOWANCE)
        self._allowance = self._full_allowance
        self._table = MaskTable(setup.slots + setup.max_guesses, setup.sampled_vocab)

    def begin_turn(self) -> None:
        self._allowance = self._full_allowance

    def open(self, choices: list[Choice]) -> None:
        """Text that a grammar begins with is computed along with the prompt."""
        for choice in choices:
            if choice.cursor is not None and choice.cursor.next_forced is not None:
                self._jump(choice, choice.cursor)

    def guidance(self, plan: Plan) -> tuple[Guidance, dict[Choice, int]]:
        """For a step whose predecessor is committed. Also returns each choice's row of masks.

        A place is a row's number among the step's guided rows.
        """
        step = plan.step
        awaited = self._awaited(plan)
        deadline = time.monotonic() + PATIENCE_SECONDS
        masked, table_rows = self._fill_table(awaited, deadline)
        samples = step.samples[step.guided]
        firsts = np.cumsum(samples) - samples
        mask_rows = np.full(samples.sum(), -1, np.int32)
        mask_rows[firsts[masked]] = table_rows
        if plan.drafts:
            rows = np.flatnonzero(step.guided).tolist()
            walks = [
                Walk(awaited[place], cursor, plan.drafts[rows[place]], int(firsts[place]))
                for place in masked
                if samples[place] > 1 and (cursor := awaited[place].cursor)
            ]
            mask_guesses(walks, self._table, mask_rows, deadline)
        tokens_of = self._scheduler.slots.tokens_of
        processors = {
            int(firsts[place]): choice.bind_processors(tokens_of(choice.sequence))
            for place, choice in awaited.items()
            if choice.processors
        }
        by_choice = {awaited[place]: row for place, row in zip(masked, table_rows, strict=True)}
        return Guidance(self._table.masks, mask_rows, processors), by_choice

    def jump_forward(self, plan: Plan, masked: dict[Choice, int], masks: np.ndarray) -> None:
        """Append forced tokens, which only a mask with a single token can begin."""
        sparse = np.flatnonzero(np.count_nonzero(masks[:, :SIEVE_WORDS], axis=1) <= 1)
        if not (singles := {row for row in sparse.tolist() if np.count_nonzero(masks[row]) == 1}):
            return
        drafts: dict[int | None, np.ndarray] = {
            int(plan.step.slots[row]): draft for row, draft in plan.drafts.items()
        }
        deadline = time.monotonic() + PATIENCE_SECONDS
        for choice in [choice for choice, row in masked.items() if row in singles]:
            cursor = choice.cursor
            if cursor and (cursor.next_forced is not None or time.monotonic() <= deadline):
                self._jump(choice, cursor, drafts.get(choice.sequence.slot))

    def _awaited(self, plan: Plan) -> dict[int, Choice]:
        """By place among the guided rows, the choices whose sample will still be wanted."""
        step = plan.step
        is_awaited = plan.is_awaited(self._scheduler.slots, step.first_sampled)
        places = np.flatnonzero(is_awaited[step.guided])
        choices = self._reporter.choices_in(step.slots[step.guided][places])
        return dict(zip(places.tolist(), choices, strict=True))

    def _fill_table(
        self, awaited: dict[int, Choice], deadline: float
    ) -> tuple[list[int], list[int]]:
        """Returns the places that got a mask, and each one's row of the table.

        Those that the deadline cuts off are postponed, and leave `awaited`.
        """
        masked: list[int] = []
        table_rows: list[int] = []
        self._table.clear()
        for places in _in_rounds(awaited):
            if masked and time.monotonic() > deadline:
                for place in places:
                    self._scheduler.postpone(awaited.pop(place).sequence)
                continue
            choices = [awaited[place] for place in places]
            cursors = [choice.cursor for choice in choices if choice.cursor]
            may_stop = [choice.may_stop for choice in choices]
            table_rows += self._table.add(cursors, may_stop)
            masked += places
        return masked, table_rows

    def _jump(self, choice: Choice, cursor: Cursor, draft: np.ndarray | None = None) -> None:
        """Even a cursor that takes none remembers its forced tokens, and needs no mask for them."""
        forced = cursor.forced_tokens(most=self._allowance if choice.jumps else 0)
        is_guessed = draft is not None and draft[: len(forced) - 1].tolist() == forced[:-1]
        if forced and not is_guessed:  # A jump would cost it its draft.
            self._allowance -= len(forced)
            self._reporter.force(choice, forced)


def _in_rounds(choices: dict[int, Choice]) -> list[list[int]]:
    """The places that need a mask. The first round has some of every grammar."""
    grammars = {place: choice.grammar for place, choice in choices.items() if choice.grammar}
    if max(Counter(grammars.values()).values(), default=0) <= ROUND:
        return [list(grammars)]
    rounds: dict[int, list[int]] = defaultdict(list)
    seen: dict[str, int] = defaultdict(int)
    for place, grammar in grammars.items():
        rounds[seen[grammar] // ROUND].append(place)
        cursor = choices[place].cursor
        if cursor and cursor.next_forced is None:  # A mask that is known costs nothing.
            seen[grammar] += 1
    return list(rounds.values())
