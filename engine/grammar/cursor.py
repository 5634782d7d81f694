"""A compiled grammar, each sequence's place in it, and the masks of a batch."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from itertools import takewhile

import numpy as np
from llguidance import LLMatcher
from llguidance.numpy import fill_next_token_bitmask_par

from engine.errors import GrammarError
from engine.grammar.thought_meter import ThoughtMeter
from engine.grammar.vocabulary import Vocabulary
from engine.protocol.messages import ThoughtBudget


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
        "_grammar",
        "_matcher",
        "_meter",
        "_taken",
        "error",
        "is_finished",
        "next_forced",
    )

    def __init__(self, grammar: Grammar, matcher: LLMatcher, forced: list[int]) -> None:
        self._grammar = grammar
        self._matcher = matcher
        self._forced = forced  # Never changed, so cursors may share it.
        self._taken = 0  # Of those.
        self.next_forced = forced[0] if forced else None  # If the next token is known to be.
        self.error: str | None = None  # Once set, the sequence must end with this error.
        self.is_finished = matcher.is_stopped()  # The output matches, and nothing may follow.
        self._meter = ThoughtMeter(grammar.budget) if grammar.budget else None
        self._keep_budget()

    @property
    def is_complete(self) -> bool:
        """Whether the output so far matches."""
        return self.error is None and self._matcher.is_accepting()

    def fork(self) -> Cursor:
        """A copy that goes its own way."""
        fork = copy.copy(self)
        fork._matcher = self._matcher.deep_copy()
        fork._meter = copy.copy(self._meter)
        return fork

    def advance(self, token: int) -> None:
        """Move past a committed token, which is not a stop id."""
        if self.error is None and not self.is_finished:
            self._settle(token, consumed=self._matcher.consume_token(token))
        if self.error is not None:
            raise GrammarError(self.error)

    def forced_tokens(self, most: int | None = None) -> list[int]:
        """The tokens that the next masks would leave no choice about. The cursor stays put."""
        if self.next_forced is None:
            stops = self._grammar.early_stops
            run = self._matcher.compute_ff_tokens()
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
            self._meter.add(self._grammar.vocabulary.spell(token))
            self._keep_budget()
        self.is_finished = self._matcher.is_stopped() or (
            not self._grammar.stop_ids and self._can_only_end()
        )

    def _keep_budget(self) -> None:
        """Force the end of thinking. In the middle of a character, that has to wait."""
        budget = self._grammar.budget
        if budget and self._meter and self._meter.is_spent and self.next_forced is None:
            closing = list(budget.closing_ids)
            if self._matcher.validate_tokens(closing) == len(closing):
                self._forced = closing
                self._skip_to(0)

    def _can_only_end(self) -> bool:
        """Some ends show only in the mask, which without stop ids would have no token to offer."""
        matcher = self._matcher
        end = self._grammar.vocabulary.end
        return (
            matcher.is_accepting()
            and int.from_bytes(matcher.compute_bitmask(), "little") == 1 << end
            and not matcher.is_error()
        )

    def _fail(self, cause: str | None = None) -> None:
        cause = cause or self._matcher.get_error().partition("\n")[0]
        self.error = f"the output can't be held to its grammar: {cause:.300}"

    def _settle_stops(self, mask: np.ndarray, may_stop: bool) -> None:
        """Put the request's stop ids, or none, in place of llguidance's end token."""
        grammar = self._grammar
        matcher = self._matcher
        end = grammar.vocabulary.end
        if matcher.is_error():
            self._fail()
            return
        complete = matcher.is_accepting()
        _set_bits(mask, (end, *grammar.early_stops), allowed=False)
        if complete and may_stop:
            _set_bits(mask, grammar.stop_ids, allowed=True)
        if mask.any() or (not complete and self._respell(mask)):
            return
        if complete:
            self.is_finished = True
        else:
            self._fail("only a stop token could continue it")
        _set_bits(mask, grammar.stop_ids or (end,), allowed=True)  # A sampler needs one at least.

    def _respell(self, mask: np.ndarray) -> bool:
        """Allow other spellings of forced text whose usual first token is a stop id."""
        grammar = self._grammar
        forced = self._matcher.compute_ff_bytes()
        tokens = [
            token
            for token in grammar.vocabulary.starting_with.get(forced[:1], ())
            if token not in grammar.stop_ids and self._matcher.validate_tokens([token])
        ]
        _set_bits(mask, tokens, allowed=True)
        return bool(tokens)


def advance_all(moves: Sequence[tuple[Cursor, int]]) -> None:
    """`advance` for a batch, on several threads. A cursor that fails has `error` set."""
    moves = [move for move in moves if move[0].error is None and not move[0].is_finished]
    if moves:
        executor = moves[0][0]._grammar.vocabulary.executor
        consumed = executor.consume_token_par([(cursor._matcher, token) for cursor, token in moves])
        for (cursor, token), fits in zip(moves, consumed, strict=True):
            cursor._settle(token, consumed=fits)


def fill_masks(cursors: Sequence[Cursor], may_stop: Sequence[bool], out: np.ndarray) -> None:
    """Write each cursor's allowed tokens into `out`: [cursors, ceil(vocab_size / 32)] int32.

    Stop ids are allowed where the output is complete and `may_stop`. No row is left empty: a
    cursor that turns out to have no way on has `error` or `is_finished` set.
    """
    if not cursors:
        return
    vocabulary = cursors[0]._grammar.vocabulary
    masks = out if out.flags.c_contiguous else np.empty(out.shape, np.int32)
    words = masks.view(np.uint32)
    unknown = [(each._matcher, row) for row, each in enumerate(cursors) if each.next_forced is None]
    if len(unknown) < len(cursors):
        for row, cursor in enumerate(cursors):
            if cursor.next_forced is not None:
                words[row] = 0
                _set_bits(words[row], [cursor.next_forced], allowed=True)
    if unknown:
        fill_next_token_bitmask_par(vocabulary.executor, unknown, masks)
    # The end token is also all that a failed matcher allows.
    may_end = (words[:, vocabulary.end >> 5] >> (vocabulary.end & 31) & 1).tolist()
    for _, row in unknown:
        if may_end[row] or cursors[row]._grammar.early_stops:
            cursors[row]._settle_stops(words[row], may_stop[row])
    if masks is not out:
        out[:] = masks


def _set_bits(mask: np.ndarray, tokens: Iterable[int], *, allowed: bool) -> None:
    words = mask.data
    for token in tokens:
        bit = 1 << (token & 31)
        words[token >> 5] = words[token >> 5] | bit if allowed else words[token >> 5] & ~bit
