"""The pool of KV pages, which is also the prefix cache: a free page stays findable until reused."""

from collections import OrderedDict

import numpy as np


class PagePool:
    """Counts the holders of each page, and evicts the least recently released.

    A recurrent state is many pages under one number, from `size` up. It is held, published and
    evicted as one page is.
    """

    def __init__(self, size: int, state_pages: int = 0) -> None:
        self.most_states = states = size // state_pages if state_pages else 0
        self.size = size
        self.state_pages = state_pages
        self._holders = [0] * (size + states)
        self._unused_states = list(reversed(range(size, size + states)))
        self._pages_of: dict[int, list[int]] = {}  # By state.
        self._blank = list(reversed(range(size)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # Published and unheld, oldest first.
        self._idle_pages = 0
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._scores: dict[int, np.ndarray] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + self._idle_pages

    @property
    def blank(self) -> int:
        """The free pages that hold nothing."""
        return len(self._blank)

    def weight(self, page: int) -> int:
        """How many pages it stands for."""
        return 1 if page < self.size else self.state_pages

    def find(self, digest: bytes) -> int | None:
        return self._page_of.get(digest)

    def locate(self, digest: bytes) -> int | None:
        """Like `find`, but a pool with a second tier looks there too."""
        return self.find(digest)

    def label(self, page: int) -> tuple[bytes, np.ndarray | None]:
        """The hash and the scores that it was published with."""
        return self._hash_of[page], self._scores.get(page)

    def pages_in(self, pages: list[int]) -> list[int]:
        """With each state's own pages in its place."""
        return [part for page in pages for part in self._pages_of.get(page, (page,))]

    def scores_of(self, digest: bytes, k: int) -> np.ndarray | None:
        page = self.find(digest)
        return None if page is None else self.scores(page, k)

    def scores(self, page: int, k: int) -> np.ndarray | None:
        """The prompt scores of the page's tokens, if it keeps them with at least k candidates."""
        table = self._scores.get(page)
        return table[:, : 1 + k] if table is not None and table.shape[1] > k else None

    def holders(self, page: int) -> int:
        return self._holders[page]

    def count_idle(self, pages: list[int]) -> int:
        """How much of them counts as free."""
        return sum(self.weight(page) for page in pages if page in self._idle)

    def hold(self, found: list[int]) -> None:
        for page in found:
            if page in self._idle:
                self._end_idling(page)
            self._holders[page] += 1

    def take(self, count: int) -> list[int]:
        """Hold `count` fresh pages, which must be free."""
        pages = self._take_blank(count)
        for page in pages:
            self._holders[page] = 1
        return pages

    def take_state(self) -> int:
        """Hold a fresh state, whose pages must be free."""
        pages = self._take_blank(self.state_pages)
        state = self._unused_states.pop()
        self._pages_of[state] = pages
        self._holders[state] = 1
        return state

    def release(self, pages: list[int]) -> None:
        # Last page first, so that a prefix outlives what follows it.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page] == 0:
                if page in self._hash_of:
                    self._idle[page] = None
                    self._idle_pages += self.weight(page)
                else:
                    self._blank_out(page)

    def publish(self, page: int, digest: bytes, scores: np.ndarray | None) -> None:
        """Make a held page findable. If its twin is cached already, that one gets the scores."""
        page = self._page_of.setdefault(digest, page)
        self._hash_of[page] = digest
        self.refresh(digest)
        if scores is not None and self.scores(page, scores.shape[1] - 1) is None:
            self._scores[page] = scores

    def refresh(self, digest: bytes) -> None:
        """Make it the last to be evicted, if it is cached."""
        if (page := self.find(digest)) is not None and page in self._idle:
            self._idle.move_to_end(page)

    def mark_fleeting(self, digest: bytes) -> None:
        """It will soon be discarded, so no second tier should save it unless it is refreshed."""

    def discard(self, digest: bytes) -> None:
        """Evict it now, if it is cached and nobody holds it."""
        if (page := self.find(digest)) is not None and page in self._idle:
            self._evict(page)

    def forget(self) -> None:
        """Empty the prefix cache. Pages in use stay with their holders."""
        for page in list(self._idle):
            self._evict(page)
        for index in (self._page_of, self._hash_of, self._scores):
            index.clear()

    def _take_blank(self, count: int) -> list[int]:
        while len(self._blank) < count:
            self._evict(next(iter(self._idle)))
        first = len(self._blank) - count
        pages = self._blank[first:]
        del self._blank[first:]
        return pages

    def _evict(self, page: int) -> None:
        self._end_idling(page)
        del self._page_of[self._hash_of.pop(page)]
        self._scores.pop(page, None)
        self._blank_out(page)

    def _end_idling(self, page: int) -> None:
        del self._idle[page]
        self._idle_pages -= self.weight(page)

    def _blank_out(self, page: int) -> None:
        if page < self.size:
            self._blank.append(page)
        else:
            self._blank += self._pages_of.pop(page)
            self._unused_states.append(page)
