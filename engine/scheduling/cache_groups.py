"""The policies of cache groups: which pages a group's layers still read, and what is a hit."""

from abc import ABC, abstractmethod

from engine.protocol.steps import NO_PAGE
from engine.scheduling.pages import PagePool
from engine.scheduling.sequence import NEVER


class CacheGroup(ABC):
    def __init__(self, pool: PagePool, number: int, page_size: int) -> None:
        self._pool = pool
        self._tag = number.to_bytes(2)
        self._page_size = page_size

    def key(self, digest: bytes) -> bytes:
        """What the pool knows this group's page by. Other groups have pages of the same tokens."""
        return digest + self._tag

    @abstractmethod
    def first_read(self, position: int) -> int:
        """The place of the first page that a token at `position` reads."""

    @abstractmethod
    def unread_from(self, place: int) -> int:
        """The first position that no longer reads the page at `place`."""

    @abstractmethod
    def look_up(self, hashes: list[bytes]) -> list[int]:
        """The pages of the longest prefix that a sequence can go on from."""


class FullGroup(CacheGroup):
    """Layers that read every earlier token."""

    def first_read(self, position: int) -> int:
        return 0

    def unread_from(self, place: int) -> int:
        return NEVER

    def look_up(self, hashes: list[bytes]) -> list[int]:
        pages = []
        for digest in hashes:
            if (page := self._pool.locate(self.key(digest))) is None:
                break
            pages.append(page)
        return pages


class WindowGroup(CacheGroup):
    """Layers with a sliding window. A hit needs only the pages inside it."""

    def __init__(self, pool: PagePool, number: int, page_size: int, window: int) -> None:
        super().__init__(pool, number, page_size)
        self._window = window

    def first_read(self, position: int) -> int:
        return max(position + 1 - self._window, 0) // self._page_size

    def unread_from(self, place: int) -> int:
        return (place + 1) * self._page_size + self._window - 1

    def look_up(self, hashes: list[bytes]) -> list[int]:
        """Walks back from the end. A missing page means that the hit must end before it."""
        end = place = len(hashes)
        found: list[int] = []
        while place > self.first_read(end * self._page_size):
            place -= 1
            if (page := self._pool.locate(self.key(hashes[place]))) is None:
                end = place
                found.clear()
            else:
                found.append(page)
        return [NO_PAGE] * place + found[::-1]
