"""The pool of KV pages, which is also the prefix cache: a free page stays findable until reused."""

from collections import OrderedDict

import numpy as np


class PagePool:
    """Counts the holders of each page, and evicts the least recently released."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders = [0] * size
        self._blank = list(reversed(range(size)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # Published and unheld, oldest first.
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._scores: dict[int, np.ndarray] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def find(self, digest: bytes) -> int | None:
        return self._page_of.get(digest)

    def scores(self, page: int, k: int) -> np.ndarray | None:
        """The prompt scores of the page's tokens, if it keeps them with at least k candidates."""
        table = self._scores.get(page)
        return table[:, : 1 + k] if table is not None and table.shape[1] > k else None

    def holders(self, page: int) -> int:
        return self._holders[page]

    def count_idle(self, pages: list[int]) -> int:
        """How many of them count as free."""
        return sum(page in self._idle for page in pages)

    def hold(self, found: list[int]) -> None:
        for page in found:
            self._idle.pop(page, None)
            self._holders[page] += 1

    def take(self, count: int) -> list[int]:
        """Hold `count` fresh pages, which must be free."""
        pages = [self._blank.pop() if self._blank else self._evict() for _ in range(count)]
        for page in pages:
            self._holders[page] = 1
        return pages

    def release(self, pages: list[int]) -> None:
        # Last page first, so that a prefix outlives what follows it.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page] == 0:
                if page in self._hash_of:
                    self._idle[page] = None
                else:
                    self._blank.append(page)

    def publish(self, page: int, digest: bytes, scores: np.ndarray | None) -> None:
        """Make a held page findable. If its twin is cached already, that one gets the scores."""
        page = self._page_of.setdefault(digest, page)
        self._hash_of[page] = digest
        if scores is not None and self.scores(page, scores.shape[1] - 1) is None:
            self._scores[page] = scores

    def forget(self) -> None:
        """Empty the prefix cache. Pages in use stay with their holders."""
        self._blank.extend(self._idle)
        for index in (self._idle, self._page_of, self._hash_of, self._scores):
            index.clear()

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._page_of[self._hash_of.pop(page)]
        self._scores.pop(page, None)
        return page
