"""The copies between the pool and the host tier, and how many of them a step must wait for.

They run one after another beside the steps, so they never race each other. A step's copies start
once the steps before it have ended. That leaves one hazard, a step that uses a page whose copy is
not over, and so each page remembers its last one.
"""

from collections.abc import Iterable

from engine.protocol.steps import Copies, PageCopy


class CopyQueue:
    """Copies are numbered from 1."""

    def __init__(self, pages: int, host_pages: int, longest_save: int) -> None:
        self.done = 0  # Up to this one they are over, or the next step waits until they are.
        self._last = 0
        self._longest_save = longest_save  # Whoever needs one of its pages waits for them all.
        self._unsent: list[PageCopy] = []
        self._last_copy = [0] * pages
        self._last_load = [0] * pages
        self._last_host_copy = [0] * host_pages
        self._due = 0

    def save(self, pages: list[int], host_pages: list[int]) -> None:
        if not self._can_extend_save(host_pages):
            self._begin(to_host=True)
        self._extend(pages, host_pages)

    def load(self, pages: list[int], host_pages: list[int]) -> None:
        self._begin(to_host=False)
        self._extend(pages, host_pages)
        for page in pages:
            self._last_load[page] = self._last

    def note_reads(self, pages: Iterable[int]) -> None:
        self._due = max([self._due, *(self._last_load[page] for page in pages)])

    def note_writes(self, pages: Iterable[int]) -> None:
        self._due = max([self._due, *(self._last_copy[page] for page in pages)])

    def take_due(self) -> int:
        """The copy that the reads and writes noted since the last call must wait for."""
        due, self._due = self._due, 0
        return due

    def advance(self, number: int) -> None:
        """That copy is over, or the next step is to wait for it."""
        self.done = max(self.done, number)

    def await_all(self) -> None:
        self.advance(self._last)

    def take(self) -> Copies:
        """For a step that has all its pages."""
        self.advance(self.take_due())
        unsent, self._unsent = self._unsent, []
        return Copies(unsent, awaited=self.done)

    def _can_extend_save(self, host_pages: list[int]) -> bool:
        if not self._unsent or self._last <= self.done:
            return False
        last = self._unsent[-1]
        # The pages of one copy move side by side, so it may write none twice.
        is_rewrite = any(self._last_host_copy[page] == last.number for page in host_pages)
        return last.to_host and len(last.pages) < self._longest_save and not is_rewrite

    def _begin(self, *, to_host: bool) -> None:
        self._last += 1
        self._unsent.append(PageCopy(self._last, to_host, pages=[], host_pages=[]))

    def _extend(self, pages: list[int], host_pages: list[int]) -> None:
        copy = self._unsent[-1]
        copy.pages.extend(pages)
        copy.host_pages.extend(host_pages)
        for page, host_page in zip(pages, host_pages, strict=True):
            self._last_copy[page] = self._last_host_copy[host_page] = copy.number
