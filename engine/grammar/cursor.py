"""A compiled grammar, and each sequence's place in it."""

from __future__ import annotations

import copy
import time
from collections.abc import Iterable
from itertools import takewhile

import numpy as np
from llguidance import LLMatcher

from engine.errors import GrammarError
from engine.grammar.thought_meter import ThoughtMeter
from engine.grammar.vocabulary import Vocabulary
from engine.protocol.messages import ThoughtBudget

# Most tokens and masks take 2 microseconds, so waking threads pays only for what is left by then.
UNAIDED_SECONDS = 0.001


class Grammar:
    """A compiled grammar and the ids that end its outputs. Immutable, so sequences share it."""

    def __init__(
        self,
        start: LLMatcher,
        vocabulary: Vocabulary,
        stop_ids: frozenset[int],
        budget: ThoughtBudget | None = None,
    ) -> None:
        self.budget = budget
        self._start = start
        self.vocabulary = vocabulary
        self.stop_ids = stop_ids
        # Ids that the grammar itself may allow, and that would cut an output short.
        self.early_stops: frozenset[int] = stop_ids - vocabulary.unused
        self._opening = Cursor(self, start.deep_copy(), forced=[]).forced_tokens()

    def cursor(self) -> Cursor:
        """A new cursor, before the first token."""
        return Cursor(self, self._start.deep_copy(), forced=self._opening)


class Cursor:
    """One sequence's place in a grammar.

    It remembers a run of forced tokens, since llguidance would work out all the rest of the run
    again for each mask.
    """

    __slots__ = (
        "_forced",
        "_meter",
        "_taken",
        "error",
        "grammar",
        "is_finished",
        "last_mask",
        "matcher",
        "next_forced",
    )

    def __init__(self, grammar: Grammar, matcher: LLMatcher, forced: list[int]) -> None:
        self.grammar = grammar
        self.matcher = matcher
        self._forced = forced  # Never changed, so cursors may share it.
        self._taken = 0  # Of those.
        self.next_forced = forced[0] if forced else None  # If the next token is known to be.
        self.error: str | None = None  # Once set, the sequence must end with this error.
        self.is_finished = matcher.is_stopped()  # The output matches, and nothing may follow.
        self.last_mask = b""  # Its latest that needed no stop ids.
        self._meter = ThoughtMeter(grammar.budget) if grammar.budget else None
        self._keep_budget()

    @property
    def is_complete(self) -> bool:
        """Whether the output so far matches."""
        return self.error is None and self.matcher.is_accepting()

    def fork(self) -> Cursor:
        """A copy that goes its own way."""
        fork = copy.copy(self)
        fork.matcher = self.matcher.deep_copy()
        fork._meter = copy.copy(self._meter)
        return fork

    def advance(self, token: int) -> None:
        """Move past a committed token, which is not a stop id."""
        if self.error is None and not self.is_finished:
            self._settle(token, consumed=self.matcher.consume_token(token))
        if self.error is not None:
            raise GrammarError(self.error)

    def forced_tokens(self, most: int | None = None) -> list[int]:
        """The tokens that the next masks would leave no choice about. The cursor stays put."""
        if self.next_forced is None:
            stops = self.grammar.early_stops
            run = self.matcher.compute_ff_tokens()
            self._forced = list(takewhile(lambda token: token not in stops, run)) if stops else run
            self._skip_to(0)
        return self._forced[self._taken : None if most is None else self._taken + most]

    def _skip_to(self, taken: int) -> None:
        self._taken = taken
        self.next_forced = self._forced[taken] if taken < len(self._forced) else None

    def _settle(self, token: int, *, consumed: bool) -> None:
        if self.next_forced is not None:
            is_on_run = consumed and token == self.next_forced
            self._skip_to(self._taken + 1 if is_on_run else len(self._forced))
        if not consumed:
            return self._fail()
        if self._meter is not None:
            self._meter.add(self.grammar.vocabulary.spell(token))
            self._keep_budget()
        self.is_finished = self.matcher.is_stopped() or (
            not self.grammar.stop_ids and self._can_only_end()
        )

    def _keep_budget(self) -> None:
        """Force the end of thinking. In the middle of a character, that has to wait."""
        budget = self.grammar.budget
        if budget and self._meter and self._meter.is_spent and self.next_forced is None:
            closing = list(budget.closing_ids)
            if self.matcher.validate_tokens(closing) == len(closing):
                self._forced = closing
                self._skip_to(0)

    def _can_only_end(self) -> bool:
        """Some ends show only in the mask, which without stop ids would have no token to offer."""
        matcher = self.matcher
        end = self.grammar.vocabulary.end
        return (
            matcher.is_accepting()
            and int.from_bytes(matcher.compute_bitmask(), "little") == 1 << end
            and not matcher.is_error()
        )

    def _fail(self, cause: str | None = None) -> None:
        cause = cause or self.matcher.get_error().partition("\n")[0]
        self.error = f"the output can't be held to its grammar: {cause:.300}"

    def settle_stops(self, mask: np.ndarray, may_stop: bool) -> None:
        """Put the request's stop ids, or none, in place of llguidance's end token."""
        grammar = self.grammar
        matcher = self.matcher
        end = grammar.vocabulary.end
        if matcher.is_error():
            self._fail()
            return
        complete = matcher.is_accepting()
        set_bits(mask, (end, *grammar.early_stops), allowed=False)
        if complete and may_stop:
            set_bits(mask, grammar.stop_ids, allowed=True)
        if mask.any() or (not complete and self._respell(mask)):
            return
        if complete:
            self.is_finished = True
        else:
            self._fail("only a stop token could continue it")
        set_bits(mask, grammar.stop_ids or (end,), allowed=True)  # A sampler needs one at least.

    def _respell(self, mask: np.ndarray) -> bool:
        """Allow other spellings of forced text whose usual first token is a stop id."""
        grammar = self.grammar
        forced = self.matcher.compute_ff_bytes()
        tokens = [
            token
            for token in grammar.vocabulary.starting_with.get(forced[:1], ())
            if token not in grammar.stop_ids and self.matcher.validate_tokens([token])
        ]
        set_bits(mask, tokens, allowed=True)
        return bool(tokens)


def advance_all(moves: Iterable[tuple[Cursor, int]]) -> None:
    """`advance` for a batch, on several threads if it is slow. One that fails has `error` set."""
    unaided_until = time.monotonic() + UNAIDED_SECONDS
    late = []
    for cursor, token in moves:
        if cursor.error is not None or cursor.is_finished:
            continue
        if time.monotonic() < unaided_until:
            cursor._settle(token, consumed=cursor.matcher.consume_token(token))
        else:
            late.append((cursor, token))
    if late:
        executor = late[0][0].grammar.vocabulary.executor
        consumed = executor.consume_token_par([(cursor.matcher, token) for cursor, token in late])
        for (cursor, token), fits in zip(late, consumed, strict=True):
            cursor._settle(token, consumed=fits)


def set_bits(mask: np.ndarray, tokens: Iterable[int], *, allowed: bool) -> None:
    words = mask.data
    for token in tokens:
        bit = 1 << (token & 31)
        words[token >> 5] = words[token >> 5] | bit if allowed else words[token >> 5] & ~bit
