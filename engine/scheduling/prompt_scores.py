"""Where each prompt token's score comes from: a step, or a cached page that keeps its own.

Scores exist only once their step is committed, and pages are published when it is planned. So
everything here is a promise, which `ScoreMoves.finish` keeps in the order that it was made.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from engine.protocol.steps import PromptScoring
from engine.scheduling.cache import Cache
from engine.scheduling.sequence import Sequence


@dataclass(frozen=True, slots=True)
class ScoreMoves:
    """One step's. They are made even if their sequence has gone, since pages may wait for them."""

    scorings: list[PromptScoring] = field(default_factory=list)
    targets: list[np.ndarray] = field(default_factory=list)  # One for each scoring.
    copies: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)  # (to, from)

    def finish(self, computed: list[np.ndarray]) -> None:
        for target, source in [*zip(self.targets, computed, strict=True), *self.copies]:
            target[:] = source


class PromptScores:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._page_size = cache.page_size
        self._moves = ScoreMoves()

    def take_moves(self) -> ScoreMoves:
        moves, self._moves = self._moves, ScoreMoves()
        return moves

    def recall(self, sequence: Sequence, hashes: list[bytes]) -> int:
        """Take the scores that cached pages have. Returns how many positions a hit may skip."""
        size = self._page_size
        # A token comes from the position before it, so that position must be computed again.
        if (table := sequence.scoring) is None:
            return len(sequence.tokens) - 1
        for place in range(sequence.scored // size, len(table) // size):
            if (kept := self._cache.scores(hashes[place], _candidates(table))) is None:
                break
            sequence.scored = (place + 1) * size
            self._moves.copies.append((table[place * size : sequence.scored], kept))
        return sequence.scored - 1

    def ask(self, sequence: Sequence, row: int, end: int) -> None:
        """Have a step's row, which computes up to `end`, score what is still missing."""
        start = sequence.scored
        stop = min(end + 1, sequence.prompt_length)
        if (table := sequence.scoring) is not None and start < stop:
            sequence.scored = stop
            scoring = PromptScoring(row, start - 1, count=stop - start, k=_candidates(table))
            self._moves.scorings.append(scoring)
            self._moves.targets.append(table[start:stop])

    def withdraw(self, row: int) -> None:
        """A row that scores nothing has left the step, so later ones move up."""
        scorings = self._moves.scorings
        scorings[:] = [replace(s, row=s.row - 1) if s.row > row else s for s in scorings]

    def for_pages(self, sequence: Sequence, places: range) -> dict[int, np.ndarray]:
        """A copy for each page of the prompt. A view would keep the whole table alive."""
        size = self._page_size
        if (table := sequence.scoring) is None:
            return {}
        tables = {}
        for place in range(places.start, min(places.stop, len(table) // size)):
            own = table[place * size : (place + 1) * size]
            tables[place] = np.empty_like(own)
            self._moves.copies.append((tables[place], own))
        return tables


def _candidates(table: np.ndarray) -> int:
    return table.shape[1] - 1
