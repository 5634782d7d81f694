"""Admits sequences beside the host tier's copies, so that no step has to wait for one.

A sequence takes its slot and its pages at once. If those are still being loaded, or saved for their
last owner, it is parked: it has no row until the workers report that copy.
"""

from dataclasses import replace
from typing import NamedTuple

from engine.protocol.steps import NO_PAGE, NO_STATE, Copies
from engine.scheduling.cache import Cache, Hit
from engine.scheduling.sequence import Sequence
from engine.scheduling.tier import TieredPool


class Wait(NamedTuple):
    copy: int
    tokens: int  # Those that it will then compute.
    next_page: bytes | None  # The hash of their first page, if they fill it.


class NoFetches:
    """Without a host tier, a sequence enters the cache at once."""

    def __init__(self, cache: Cache) -> None:
        self.parked: dict[Sequence, Wait] = {}
        self.counts: dict[str, int] = {}
        self.enter = cache.enter

    def holds_up(self, sequence: Sequence, hit: Hit) -> bool:
        return False

    def take_ready(self) -> list[Sequence]:
        return []

    def take_first(self) -> Sequence | None:
        return None

    def take_copies(self) -> Copies | None:
        return None

    def note_copied(self, number: int) -> None:
        pass


class Fetches:
    def __init__(self, cache: Cache, pool: TieredPool, token_budget: int) -> None:
        self.parked: dict[Sequence, Wait] = {}
        self._copies = pool.copies
        self._found_tokens = 0
        self._cache = cache
        self._pool = pool
        self._token_budget = token_budget

    @property
    def counts(self) -> dict[str, int]:
        """By field of `Stats`."""
        host = self._pool.host
        groups = self._pool.size // self._cache.blocks
        return {
            "host_pages": host.size // groups,
            "host_used_pages": (host.size - host.blank) // groups,
            "host_cached_tokens": self._found_tokens,
        }

    def holds_up(self, sequence: Sequence, hit: Hit) -> bool:
        """Whether the parked ones will compute what it could share, or fill a step before it."""
        priority = sequence.request.priority
        waits = [wait for other, wait in self.parked.items() if other.request.priority <= priority]
        next_page = self._next_page(sequence, hit)
        if next_page is not None and any(wait.next_page == next_page for wait in waits):
            return True
        return sum(wait.tokens for wait in waits) >= self._token_budget

    def enter(self, slot: int, sequence: Sequence, hit: Hit, end: int) -> list[list[int]]:
        """`Cache.enter` for a hit in either tier. It may leave the sequence parked."""
        pool = self._pool
        self._copies.advance(self._copies.take_due())  # What the step's rows have taken so far.
        self._found_tokens += self._tokens_in_host(hit)
        slack = -self._cache.lacking(hit, end, chunk=end - hit.length)
        by_place = [page for pages in zip(*hit.pages, strict=True) for page in pages]
        found = [page for page in by_place if page != NO_PAGE]
        if hit.snapshot != NO_STATE:
            found.insert(0, hit.snapshot)
        pool.hold(found)
        # The pages that are ready first are left to those that decode, since they can't be parked.
        spare = pool.take(max(min(slack, self._cache.held_slots * len(hit.pages)), 0))
        held = pool.load(found)
        pages = self._cache.enter(slot, sequence, self._moved(hit, found, held), end)
        pool.release(held + spare)
        if (due := self._copies.take_due()) > self._copies.done:
            tokens = len(sequence.tokens) - hit.length
            self.parked[sequence] = Wait(due, tokens, self._next_page(sequence, hit))
        return pages

    def take_ready(self) -> list[Sequence]:
        """Begin a step. Returns those that needn't wait any longer."""
        self._pool.save_ahead()
        ready = [each for each, wait in self.parked.items() if wait.copy <= self._copies.done]
        for sequence in ready:
            del self.parked[sequence]
        return ready

    def take_first(self) -> Sequence | None:
        """The parked one whose copy ends first. The step will wait for that."""
        if not self.parked:
            return None
        first = min(self.parked, key=lambda sequence: self.parked[sequence].copy)
        self._copies.advance(self.parked.pop(first).copy)
        return first

    def take_copies(self) -> Copies:
        """For a step that has all its pages."""
        return self._copies.take()

    def note_copied(self, number: int) -> None:
        """The workers report that copy as over."""
        self._copies.advance(number)

    def _moved(self, hit: Hit, found: list[int], held: list[int]) -> Hit:
        moves = dict(zip(found, held, strict=True))
        pages = [[moves.get(page, NO_PAGE) for page in own] for own in hit.pages]
        snapshot = moves.get(hit.snapshot, NO_STATE)
        if self._cache.states and snapshot != hit.snapshot:
            self._cache.states.announce(snapshot)
        return replace(hit, pages=pages, held=[moves[page] for page in hit.held], snapshot=snapshot)

    def _tokens_in_host(self, hit: Hit) -> int:
        """Those with a page there. A snapshot counts as one of its last tokens' pages."""
        is_in_host = self._pool.is_in_host
        places = [any(map(is_in_host, pages)) for pages in zip(*hit.pages, strict=True)]
        if is_in_host(hit.snapshot):
            places[-1] = True
        return sum(places) * self._cache.page_size

    def _next_page(self, sequence: Sequence, hit: Hit) -> bytes | None:
        size = self._cache.page_size
        if hit.length + size >= len(sequence.tokens):  # Its last token is always computed.
            return None
        return sequence.chain.covering(sequence.tokens)[hit.length // size]


def make_fetches(cache: Cache, token_budget: int) -> Fetches | NoFetches:
    pool = cache.pool
    return Fetches(cache, pool, token_budget) if isinstance(pool, TieredPool) else NoFetches(cache)
