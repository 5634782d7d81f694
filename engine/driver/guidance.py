"""The driver's say in a step's samples: grammar masks, forced text and logits processors.

A short grammar can force megabytes of text on thousands of choices, so a turn takes only so much of
it. A choice that is left over waits for the next turn, and its output stays the same.
"""

import time
from collections import Counter, defaultdict

import numpy as np

from engine.arithmetic import ceil_div
from engine.driver.choice import Choice
from engine.driver.guess_masks import Walk, mask_guesses
from engine.driver.reporter import Reporter
from engine.grammar.cursor import Cursor, fill_masks
from engine.protocol.steps import MASK_BITS, Guidance, WorkerSetup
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
        words = ceil_div(setup.sampled_vocab, MASK_BITS)
        # Kept from step to step, since fresh memory would cost a fault for each page.
        self._masks = np.empty((setup.slots + setup.max_guesses, words), np.int32)

    def begin_turn(self) -> None:
        self._allowance = self._full_allowance

    def open(self, choices: list[Choice]) -> None:
        """Text that a grammar begins with is computed along with the prompt."""
        for choice in choices:
            if choice.cursor is not None and choice.cursor.next_forced is not None:
                self._jump(choice, choice.cursor)

    def guidance(self, plan: Plan) -> tuple[Guidance, list[Choice]]:
        """For a step whose predecessor is committed. Also returns the owners of the masks."""
        awaited = self._awaited(plan)
        masked: list[int] = []
        deadline = time.monotonic() + PATIENCE_SECONDS
        for rows in _in_rounds(awaited):
            if masked and time.monotonic() > deadline:
                for row in rows:
                    self._scheduler.postpone(awaited.pop(row).sequence)
                continue
            choices = [awaited[row] for row in rows]
            cursors = [choice.cursor for choice in choices if choice.cursor]
            may_stop = [choice.may_stop for choice in choices]
            fill_masks(cursors, may_stop, self._masks[len(masked) :][: len(rows)])
            masked += rows
        samples = plan.step.samples[plan.step.guided]
        firsts = np.cumsum(samples) - samples
        mask_rows = np.full(samples.sum(), -1, np.int32)
        mask_rows[firsts[masked]] = np.arange(len(masked))
        used = len(masked)
        if plan.drafts:
            rows = np.flatnonzero(plan.step.guided).tolist()
            walks = [
                Walk(awaited[row], cursor, plan.drafts[rows[row]], int(firsts[row]))
                for row in masked
                if samples[row] > 1 and (cursor := awaited[row].cursor)
            ]
            used = mask_guesses(walks, self._masks, mask_rows, used, deadline)
        processors = {
            int(firsts[row]): choice.bind_processors(
                self._scheduler.slots.tokens_of(choice.sequence)
            )
            for row, choice in awaited.items()
            if choice.processors
        }
        guidance = Guidance(self._masks[:used], mask_rows, processors)
        return guidance, [awaited[row] for row in masked]

    def jump_forward(self, plan: Plan, masked: list[Choice], masks: np.ndarray) -> None:
        """Append forced tokens, which only a mask with a single token can begin."""
        masks = masks[: len(masked)]
        drafts = {int(plan.step.slots[row]): draft for row, draft in plan.drafts.items()}
        sparse = np.flatnonzero(np.count_nonzero(masks[:, :SIEVE_WORDS], axis=1) <= 1)
        deadline = time.monotonic() + PATIENCE_SECONDS
        for index in sparse[np.count_nonzero(masks[sparse], axis=1) == 1].tolist():
            cursor = masked[index].cursor
            if cursor and (cursor.next_forced is not None or time.monotonic() <= deadline):
                self._jump(masked[index], cursor, drafts.get(masked[index].sequence.slot or 0))

    def _awaited(self, plan: Plan) -> dict[int, Choice]:
        """By place among the guided rows, the choices whose sample will still be wanted."""
        step = plan.step
        is_awaited = plan.is_awaited(self._scheduler.slots, step.first_sampled)
        rows = np.flatnonzero(is_awaited[step.guided])
        choices = self._reporter.choices_in(step.slots[step.guided][rows])
        return dict(zip(rows.tolist(), choices, strict=True))

    def _jump(self, choice: Choice, cursor: Cursor, draft: np.ndarray | None = None) -> None:
        """Even a cursor that takes none remembers its forced tokens, and needs no mask for them."""
        forced = cursor.forced_tokens(most=self._allowance if choice.jumps else 0)
        is_guessed = draft is not None and draft[: len(forced) - 1].tolist() == forced[:-1]
        if forced and not is_guessed:  # A jump would cost it its draft.
            self._allowance -= len(forced)
            self._reporter.force(choice, forced)


def _in_rounds(choices: dict[int, Choice]) -> list[list[int]]:
    """The rows that need a mask. The first round has some of every grammar."""
    grammars = {row: choice.grammar for row, choice in choices.items() if choice.grammar}
    if max(Counter(grammars.values()).values(), default=0) <= ROUND:
        return [list(grammars)]
    rounds: dict[int, list[int]] = defaultdict(list)
    seen: dict[str, int] = defaultdict(int)
    for row, grammar in grammars.items():
        rounds[seen[grammar] // ROUND].append(row)
        cursor = choices[row].cursor
        if cursor and cursor.next_forced is None:  # A mask that is known costs nothing.
            seen[grammar] += 1
    return list(rounds.values())
