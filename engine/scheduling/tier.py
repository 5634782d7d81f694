"""A pool with a second tier in host memory (KV offloading), which keeps what the first evicts.

A page is saved shortly before it would be evicted, so that its next holder needn't wait. It stays
in the tier when it is loaded back, and so needs no second copy out.
"""

from collections import OrderedDict

import numpy as np

from engine.scheduling.copies import CopyQueue
from engine.scheduling.pages import PagePool

SAVES_IN_MARGIN = 16


class TieredPool(PagePool):
    """The tier's pages and states have numbers of their own, after all of the pool's."""

    def __init__(self, size: int, state_pages: int, host_size: int, margin: int) -> None:
        """`margin` is how many pages should be ready to take without a copy."""
        super().__init__(size, state_pages)
        self.host = PagePool(host_size, state_pages)
        self._margin = min(margin, host_size // 2)  # More would push the first ones out again.
        self.copies = CopyQueue(size, host_size, longest_save=self._margin // SAVES_IN_MARGIN)
        self._host_start = size + self.most_states
        self._unsaved: OrderedDict[int, None] = OrderedDict()  # Idle ones, oldest first.
        self._unsaved_pages = 0
        self._fleeting: set[int] = set()

    def is_in_host(self, page: int) -> bool:
        return page >= self._host_start

    def locate(self, digest: bytes) -> int | None:
        if (page := self.find(digest)) is not None:
            return page
        host_page = self.host.find(digest)
        return None if host_page is None else self._host_start + host_page

    def scores_of(self, digest: bytes, k: int) -> np.ndarray | None:
        scores = super().scores_of(digest, k)
        return self.host.scores_of(digest, k) if scores is None else scores

    def count_idle(self, pages: list[int]) -> int:
        """Those in the tier count too, since they will take free pages."""
        return super().count_idle(pages) + sum(map(self.host.weight, self._in_host(pages)))

    def hold(self, found: list[int]) -> None:
        super().hold([page for page in found if not self.is_in_host(page)])
        self.host.hold(self._in_host(found))

    def load(self, held: list[int]) -> list[int]:
        """Exchange those in the tier for free pages of the pool. `held` lists states first."""
        self.copies.note_reads(self.pages_in([p for p in held if not self.is_in_host(p)]))
        if not (sources := self._in_host(held)):
            return held
        states = sum(source >= self.host.size for source in sources)
        targets = [self.take_state() for _ in range(states)] + self.take(len(sources) - states)
        for source, target in zip(sources, targets, strict=True):
            self.publish(target, *self.host.label(source))
        pages = self.pages_in(targets)
        self.copies.load(pages, self.host.pages_in(sources))
        self.copies.note_reads(pages)
        self.host.release(sources)
        loaded = iter(targets)
        return [next(loaded) if self.is_in_host(page) else page for page in held]

    def save_ahead(self) -> None:
        """Save what is next to be evicted."""
        while self._unsaved and self.free - self._unsaved_pages < self._margin:
            self._save(next(iter(self._unsaved)))

    def release(self, pages: list[int]) -> None:
        super().release(pages)
        for page in reversed(pages):
            self._line_up(page)

    def refresh(self, digest: bytes) -> None:
        super().refresh(digest)
        if (page := self.find(digest)) is not None:
            self._fleeting.discard(page)
            self._line_up(page)

    def mark_fleeting(self, digest: bytes) -> None:
        if (page := self.find(digest)) is not None:
            self._fleeting.add(page)
            self._leave_line(page)

    def forget(self) -> None:
        super().forget()
        self.host.forget()
        self._fleeting.clear()
        self.copies.await_all()  # New workers would never report those of lost ones.

    def _in_host(self, pages: list[int]) -> list[int]:
        """By the tier's own numbers."""
        return [page - self._host_start for page in pages if self.is_in_host(page)]

    def _save(self, page: int) -> None:
        self._leave_line(page)
        digest, scores = self.label(page)
        if (kept := self.host.find(digest)) is not None:
            self.host.hold([kept])
        elif self.host.free >= self.weight(page):
            kept = self.host.take(1)[0] if page < self.size else self.host.take_state()
            self.copies.save(self.pages_in([page]), self.host.pages_in([kept]))
        else:  # A load holds the rest.
            return
        self.host.publish(kept, digest, scores)
        self.host.release([kept])

    def _line_up(self, page: int) -> None:
        self._leave_line(page)
        if page in self._idle and page not in self._fleeting:
            self._unsaved[page] = None
            self._unsaved_pages += self.weight(page)

    def _leave_line(self, page: int) -> None:
        if page in self._unsaved:
            del self._unsaved[page]
            self._unsaved_pages -= self.weight(page)

    def _take_blank(self, count: int) -> list[int]:
        while len(self._blank) < count:
            oldest = next(iter(self._idle))
            if oldest in self._unsaved:
                self._save(oldest)
            self._evict(oldest)
        pages = super()._take_blank(count)
        self.copies.note_writes(pages)
        return pages

    def _evict(self, page: int) -> None:
        self._fleeting.discard(page)
        super()._evict(page)

    def _end_idling(self, page: int) -> None:
        self._leave_line(page)
        super()._end_idling(page)
