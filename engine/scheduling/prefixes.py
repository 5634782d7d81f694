"""What a sequence can take from the prefix cache, and what it gives back."""

from dataclasses import dataclass

import numpy as np

from engine.scheduling.pages import PagePool, chain_hashes, root_hash
from engine.scheduling.sequence import Sequence


@dataclass(frozen=True, slots=True)
class Hit:
    pages: list[int]
    scores: list[tuple[np.ndarray, np.ndarray]]  # (the sequence's rows, a page's rows) to copy.
    scored: int  # The sequence's `scored` once they are copied.


class Prefixes:
    """Pages are published as soon as a step that fills them is planned.

    A layer writes all of a step's keys before it attends, so a sequence admitted later in the same
    step can read them. That is how the choices of a request, and requests that arrive together,
    compute what they share once.
    """

    def __init__(self, pool: PagePool, page_size: int, across_requests: bool) -> None:
        self._pool = pool
        self._page_size = page_size
        self._across_requests = across_requests

    def lookup(self, sequence: Sequence, long_rope: bool) -> Hit:
        size, table, scored = self._page_size, sequence.scoring, sequence.scored
        pages, scores = [], []
        for index, digest in enumerate(self._hashes(sequence, sequence.tokens, long_rope)):
            page, end = self._pool.find(digest), (index + 1) * size
            if page is None:
                break
            if table is not None and scored < min(end, len(table)):
                kept = self._pool.scores(page, table.shape[1] - 1)
                if kept is None or end > len(table):
                    break
                scores.append((table[end - size : end], kept))
                scored = end
            pages.append(page)
        # A token comes from the position before it, so that position must be computed again.
        unscored = table is not None and scored < len(table)
        first_needed = (scored if unscored else len(sequence.tokens)) - 1
        return Hit(pages[: first_needed // size], scores, scored)

    def publish(self, sequence: Sequence, tokens: np.ndarray, long_rope: bool) -> None:
        """Offer the full pages of `tokens`, all of which are committed and computed."""
        size, table = self._page_size, sequence.scoring
        full = len(tokens) // size
        if full <= sequence.published:
            return
        hashes = self._hashes(sequence, tokens, long_rope)
        for index in range(sequence.published, full):
            end = (index + 1) * size
            scores = table[end - size : end] if table is not None and end <= len(table) else None
            self._pool.publish(sequence.pages[index], hashes[index], scores)
        sequence.published = full

    def _hashes(self, sequence: Sequence, tokens: np.ndarray, long_rope: bool) -> list[bytes]:
        """Hashes for at least the full pages of `tokens`."""
        if long_rope not in sequence.prompt_hashes:
            owner = None if self._across_requests else sequence.rank[1]
            root = root_hash(long_rope, sequence.request.cache_salt, owner)
            prompt = sequence.tokens[: sequence.prompt_length]
            sequence.prompt_hashes[long_rope] = [root, *chain_hashes(root, prompt, self._page_size)]
        chain = sequence.prompt_hashes[long_rope]
        rest = tokens[(len(chain) - 1) * self._page_size :]
        return chain[1:] + chain_hashes(chain[-1], rest, self._page_size)
